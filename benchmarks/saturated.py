"""Train on slow, jittery links that other traffic fills, and count the epochs that go on without a healthy peer."""

import argparse
import contextlib
import random
import socket
import sys
import threading
import time

from benchmarks.namespaces import Namespaces, why_unavailable
from benchmarks.process import Child
from benchmarks.swarm import Swarm

PEERS, MEGABITS, PORT = 4, 5, 9000
DELAY, JITTER = 15, 12  # Milliseconds, each way on each link.
FLOWS = 4


def swallow(address):
    def drain(connection):
        with connection, contextlib.suppress(OSError):
            while connection.recv(1 << 16):
                pass

    with socket.create_server((address, PORT)) as server:
        print(flush=True)
        while True:
            threading.Thread(target=drain, args=[server.accept()[0]], daemon=True).start()


def flood(address, seed):
    """Uploads that start and stop together, as a backup's do."""
    rng = random.Random(seed)

    def upload(until):
        with contextlib.suppress(OSError), socket.create_connection((address, PORT)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)
            while time.monotonic() < until:
                connection.sendall(bytes(1 << 14))

    while True:
        until = time.monotonic() + rng.uniform(5, 30)
        for _ in range(FLOWS):
            threading.Thread(target=upload, args=[until], daemon=True).start()
        time.sleep(until - time.monotonic() + rng.uniform(0, 30))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--swallow", help="internal")
    parser.add_argument("--flood", nargs=2, help="internal")
    arguments = parser.parse_args()
    if arguments.swallow:
        swallow(arguments.swallow)
    if arguments.flood:
        flood(*arguments.flood)
    if reason := why_unavailable():
        sys.exit(f"This benchmark {reason}")
    with Namespaces(PEERS + 1) as network, contextlib.ExitStack() as stack:
        sink = network.address(PEERS)
        stack.enter_context(
            Child("-m", __spec__.name, "--swallow", sink, prefix=network.prefix(PEERS))
        ).stdout.readline()
        for host in range(PEERS):
            network.set_rate(host, MEGABITS)
            network.add_delay(host, DELAY, JITTER)
            stack.enter_context(Child("-m", __spec__.name, "--flood", sink, host, prefix=network.prefix(host)))
        swarm = stack.enter_context(Swarm(network, batch_seconds=0.5, target_batch_size=256))
        for _ in range(PEERS):
            swarm.add()
        swarm.until(lambda: all(len(peer.latest["members"]) == PEERS for peer in swarm.peers), timeout=300)
        firsts = [len(peer.reports) for peer in swarm.peers]
        time.sleep(60 * arguments.minutes)
        reports = [report for peer, first in zip(swarm.peers, firsts, strict=True) for report in peer.reports[first:]]
    epochs = {report["epoch"] for report in reports}
    short = {report["epoch"] for report in reports if len(report["members"]) < PEERS}
    print(f"{len(epochs)} epochs in {arguments.minutes:g} minutes, of which {len(short)} lacked a peer")
    sys.exit(1 if short or not epochs or swarm.disagreements() else 0)


if __name__ == "__main__":
    main()
