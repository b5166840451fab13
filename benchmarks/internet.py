"""What the open internet costs: a round through NAT, by relay and by hole punching, and a round with admission."""

import argparse
import contextlib
import secrets
import statistics
import sys

from benchmarks.namespaces import PUBLIC_SUBNET, Namespaces, why_unavailable
from benchmarks.process import call_all
from benchmarks.roamer import start_roamer

MBIT = 100


def timed_round(peers, key):
    for value, peer in enumerate(peers):
        peer.begin("average", key=key, value=value)
    seconds, members, extremes = zip(*(peer.hear() for peer in peers), strict=True)
    assert all(values == list(range(len(peers))) for values in members), members
    assert all(bounds == [(len(peers) - 1) / 2] * 2 for bounds in extremes), extremes
    return max(seconds)


def through_nat(megabytes=20, count=3, rounds=5):
    """Only the relay's link is shaped, so a round that avoids it is as fast as the processor."""
    with Namespaces(1 + count, PUBLIC_SUBNET) as network, contextlib.ExitStack() as stack:
        routers = range(1, 1 + count)
        relay, *peers = (stack.enter_context(start_roamer(network, h)) for h in (0, *map(network.add_home, routers)))
        network.set_rate(0, MBIT)
        payload = 2 * (count - 1) * megabytes
        for randomises in (True, False):
            for router in routers:
                network.set_nat(router, randomises=randomises)
            relay.call("join", host_maddrs="0.0.0.0:0", secret=secrets.token_hex(16))
            call_all(peers, "join", initial_peers=relay.call("invitation"))
            call_all(peers, "start_averager", key="nat", megabytes=megabytes, peers=count)
            timed_round(peers, "nat")
            before = relay.call("bytes_relayed")
            seconds = statistics.median(timed_round(peers, "nat") for _ in range(rounds))
            relayed = (relay.call("bytes_relayed") - before) / rounds / 1e6
            share = f", {8 * payload / MBIT / seconds:.0%} of the relay's link" if randomises else ""
            kind = "randomising" if randomises else "port-preserving"
            print(f"{count} peers behind {kind} NAT, {megabytes} MB: {seconds:.2f} s, {relayed:.1f} MB relayed{share}")
            call_all([*peers, relay], "leave")


def admission(megabytes=100, count=4, rounds=31):
    """The same processes are in an open swarm and in a private one, which take turns."""
    swarms = {"open": {}, "private": {"secret": secrets.token_hex(16)}}
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(start_roamer(None, host)) for host in range(count)]
        for key, options in swarms.items():
            call_all(peers[1:], "join", initial_peers=peers[0].call("join", **options), **options)
            call_all(peers, "start_averager", key=key, megabytes=megabytes, peers=count)
        _, *turns = [[timed_round(peers, key) for key in swarms] for _ in range(1 + rounds)]
    off, on = map(statistics.median, zip(*turns, strict=True))
    print(
        f"{count} peers on loopback, {megabytes} MB: {off:.3f} s open, {on:.3f} s with admission, {on / off - 1:+.1%}"
    )


def main():
    cases = {"nat": through_nat, "admission": admission}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    chosen = parser.parse_args().cases
    if "nat" in chosen and (reason := why_unavailable()):
        sys.exit(f"This benchmark {reason}.")
    for case in chosen:
        cases[case]()


if __name__ == "__main__":
    main()
