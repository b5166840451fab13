"""Training peers as real processes, watched from outside."""

import contextlib
import json
import threading

from benchmarks.process import Child


class Peer(Child):
    id = address = host = None

    @property
    def latest(self):
        return self.reports[-1] if self.reports else {"epoch": 0, "history": None, "members": []}


class Swarm(contextlib.ExitStack):
    """Peers run on loopback, or each on a host of a `Namespaces`."""

    def __init__(self, network=None, *, batch_seconds=0.05, target_batch_size=256, stderr=None):
        super().__init__()
        self.network, self.peers, self.everyone = network, [], []
        self._options, self._stderr = {"batch_seconds": batch_seconds, "target_batch_size": target_batch_size}, stderr
        self._changed = threading.Condition()

    def add(self, clock_offset=0):
        host = min(set(range(len(self.peers) + 1)) - {peer.host for peer in self.peers})
        options = {
            "initial_peers": [peer.address for peer in self.peers if peer.address],
            "host": self.network.address(host) if self.network else "127.0.0.1",
            "clock_offset": clock_offset,
            **self._options,
        }
        prefix = self.network.prefix(host) if self.network else ()
        peer = Peer("-m", "benchmarks.trainer", json.dumps(options), prefix=prefix, stderr=self._stderr)
        peer.host, peer.reports = host, []
        reader = threading.Thread(target=self._read, args=[peer], daemon=True)
        self.enter_context(peer)
        self.callback(reader.join)
        self.callback(peer.kill)
        reader.start()
        self.peers.append(peer)
        self.everyone.append(peer)
        if len(self.peers) == 1:
            self.until(lambda: peer.address)
        return peer

    def kill(self, peer):
        self.peers.remove(peer)
        peer.kill()

    def dismiss(self, peer):
        self.peers.remove(peer)
        peer.tell("leave")

    def until(self, condition, timeout=120):
        def holds():
            ended = [peer.pid for peer in self.peers if peer.poll() is not None]
            assert not ended, f"the processes {ended} ended by themselves"
            return condition()

        with self._changed:
            assert self._changed.wait_for(holds, timeout), f"after {timeout} s: {[peer.latest for peer in self.peers]}"

    def train(self, epochs, peers=None):
        """Wait until some peers have taken that many more steps, the last of them together and with nobody else."""
        peers = peers or self.peers
        target = max(peer.latest["epoch"] for peer in peers) + epochs

        def is_done():
            if any(peer.id is None or peer.latest["epoch"] < target for peer in peers):
                return False
            steps = {(peer.latest["history"], tuple(peer.latest["members"])) for peer in peers}
            return len(steps) == 1 and set(steps.pop()[1]) == {peer.id for peer in peers}

        self.until(is_done)

    def fingerprints(self):
        """For each history, the fingerprints that peers have reported. More than one is a disagreement."""
        found = {}
        for peer in self.everyone:
            for report in list(peer.reports):
                found.setdefault(report["history"], set()).add(report["fingerprint"])
        return found

    def disagreements(self):
        return sum(len(fingerprints) > 1 for fingerprints in self.fingerprints().values())

    def _read(self, peer):
        for line in peer.stdout:
            with self._changed, contextlib.suppress(json.JSONDecodeError):  # A kill may cut the last line short.
                report = json.loads(line)
                if "address" in report:
                    peer.id, peer.address = report["id"], report["address"]
                else:
                    peer.reports.append(report)
                self._changed.notify_all()
        peer.wait()
        with self._changed:
            self._changed.notify_all()
