"""Time the survivors of a round in which one peer is killed or frozen, and check that they agree exactly."""

import argparse
import os
import signal
import statistics

import xxhash

from benchmarks import rounds
from benchmarks.process import Child, call_all, serve
from covey.net.links.link import Link


class Worker(rounds.Worker):
    def prepare(self, **options):
        super().prepare(bandwidth=1e6, **options)  # Equal slices, so that each peer's share of the traffic is known.

    def strike(self, signal_name, after_bytes):
        """Send this process a signal from inside its next round, once it has received that many more bytes."""
        host, on_frame = self.dht.node.host, Link.on_frame
        limit = host.bytes_received + after_bytes

        def watch(link, channel, header, payload):
            if payload.nbytes and host.bytes_received >= limit:  # Only a round's frames have payloads.
                Link.on_frame = on_frame
                os.kill(os.getpid(), getattr(signal, signal_name))
            on_frame(link, channel, header, payload)

        Link.on_frame = watch

    def await_everyone(self):
        """Wait until all three others are live."""
        roster = self.averager._peer.matchmaker._pool.roster
        assert self.dht.run_coroutine(lambda *_: roster.changed.until(lambda: len(roster.members) == 3, 60))

    def check(self):
        return {**super().check(), "hash": xxhash.xxh3_128_hexdigest(self.tensor.numpy())}


def start_worker():
    return Child("-m", "benchmarks.faults", "--worker", env={"COVEY_LOGLEVEL": "ERROR"})


def run_round(children, turn, victim=None):
    """Return the time of the slowest survivor, and the members whose mean they all hold."""
    call_all(children, "fill", turn=turn)
    for child in children:
        child.begin("average")
    survivors = [child for child in children if child is not victim]
    seconds = max(child.hear() for child in survivors)
    results = call_all(survivors, "check")
    assert all(result["error"] < 1e-5 for result in results), f"a mean is wrong: {results}"
    assert len({(result["hash"], tuple(result["members"])) for result in results}) == 1, f"they disagree: {results}"
    return seconds, results[0]["members"]


def measure(nbytes, signal_name, shares):
    """Strike a fourth peer after each share of a round's traffic. Yield the usual time and the survivors' time."""
    with start_worker() as a, start_worker() as b, start_worker() as c:
        rounds.start_swarm([a, b, c], "covey", nbytes, 4)
        addresses = a.call("addresses")
        for share in shares:
            with start_worker() as victim:
                victim.call("join", initial_peers=addresses)
                victim.call("prepare", rank=3, nbytes=nbytes, group_size=4)
                children = [a, b, c, victim]
                call_all(children, "await_everyone")
                usual = statistics.median(run_round(children, turn)[0] for turn in range(3))
                victim.call("strike", signal_name=signal_name, after_bytes=round(share * 1.5 * nbytes))
                seconds, members = run_round(children, 3, victim)
                assert members[:3] == [0, 1, 2], f"a survivor was left out: {members}"
                if signal_name == "SIGSTOP":
                    assert len(members) == 3
                    victim.send_signal(signal.SIGCONT)
                    call_all([a, b, c], "await_everyone")
                    call_all([a, b, c], "fill", turn=3)
                    call_all([a, b, c], "average")
                    victim.hear()  # Its step has gone on all the while, with its input untouched.
                    results = call_all(children, "check")
                    assert all(result["members"] == [0, 1, 2, 3] and result["error"] < 1e-5 for result in results), (
                        results
                    )
                else:
                    assert victim.wait() == -signal.SIGKILL
                yield usual, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="100MB")
    parser.add_argument("--worker", action="store_true", help="internal")
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker("covey"))
        return
    for signal_name, shares in [("SIGKILL", [0, 0.3, 0.6, 0.9, 0.97]), ("SIGSTOP", [0.5])]:
        times = measure(rounds.parse_size(arguments.size), signal_name, shares)
        for share, (usual, seconds) in zip(shares, times, strict=True):
            print(f"{signal_name} at {share:4.0%} of the round: survivors took {seconds:.2f} s; usually {usual:.2f} s")


if __name__ == "__main__":
    main()
