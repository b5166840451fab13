"""Time stores and gets in a DHT whose nodes are separate processes, and check every value."""

import argparse
import contextlib
import functools
import statistics
import time

from benchmarks.process import serve
from benchmarks.systems import add_common_options, addresses_of, report, start_dht, workers


async def store_many(keys, values, expiration, dht, node):
    return await node.store_many(keys, values, expiration)


async def get_many(keys, options, dht, node):
    return await node.get_many(keys, **options)


def timed(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


class Worker:
    def __init__(self, system):
        self.system, self.nodes = system, []

    def join(self, initial_peers=(), count=1):
        for _ in range(count):
            self.nodes.append(
                start_dht(self.system, initial_peers or (addresses_of(self.nodes[0]) if self.nodes else ()))
            )
        return addresses_of(self.nodes[0])

    def measure(self, singles, many, name=""):
        """Write through one node and read through another. Return the seconds that a key takes, each way."""
        writer, reader, seconds = *self.nodes[-2:], {}
        expiration = time.time() + 600

        def check(keys, found):
            assert [result.value for result in found] == [key * 8 for key in keys], "a value was lost or changed"

        keys = [f"single{name} {index}" for index in range(singles)]
        times, stored = zip(*(timed(writer.store, key, key * 8, expiration) for key in keys), strict=True)
        seconds["store, one at a time"] = statistics.median(times)
        times, found = zip(*(timed(reader.get, key, latest=True) for key in keys), strict=True)
        seconds["get with latest=True, one at a time"] = statistics.median(times)
        assert all(stored)
        check(keys, found)

        def wait_for_all(calls):
            return [future.result() for future in [call(return_future=True) for call in calls]]

        keys = [f"future{name} {index}" for index in range(many)]
        total, stored = timed(wait_for_all, [functools.partial(writer.store, key, key * 8, expiration) for key in keys])
        seconds[f"store, {many} futures at once"] = total / many
        total, found = timed(wait_for_all, [functools.partial(reader.get, key, latest=True) for key in keys])
        seconds[f"get with latest=True, {many} futures at once"] = total / many
        assert all(stored)
        check(keys, found)

        keys = [f"bulk{name} {index}" for index in range(many)]
        latest = {"latest": True} if self.system == "covey" else {"sufficient_expiration_time": float("inf")}
        total, stored = timed(
            writer.run_coroutine, functools.partial(store_many, keys, [k * 8 for k in keys], expiration)
        )
        seconds[f"store_many of {many} keys"] = total / many
        total, found = timed(reader.run_coroutine, functools.partial(get_many, keys, latest))
        seconds[f"get_many of {many} keys, latest"] = total / many
        assert all(stored.values())
        check(keys, [found[key] for key in keys])
        return seconds


def measure(system, nodes, singles, many):
    with contextlib.ExitStack() as stack:
        (client,) = stack.enter_context(workers("benchmarks.dht", system, 1))
        if system == "hivemind":  # It forks a process for each node.
            client.call("join", count=nodes)
        else:
            addresses = ()
            for bystander in stack.enter_context(workers("benchmarks.dht", system, nodes - 2)):
                addresses = bystander.call("join", initial_peers=addresses)
            client.call("join", initial_peers=addresses, count=2)
        return client.call("measure", singles=singles, many=many)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=32)
    parser.add_argument("--singles", type=int, default=200, help="keys to store and get one at a time")
    parser.add_argument("--many", type=int, default=256, help="keys to store and get at once")
    add_common_options(parser, ["covey", "hivemind"])
    arguments = parser.parse_args()
    if arguments.worker:
        serve(Worker(arguments.worker))
        return
    results = {
        system: measure(system, arguments.peers, arguments.singles, arguments.many) for system in arguments.systems
    }
    for work in results[arguments.systems[0]]:
        report(f"DHT of {arguments.peers} nodes, for each key: {work}", {name: results[name][work] for name in results})


if __name__ == "__main__":
    main()
