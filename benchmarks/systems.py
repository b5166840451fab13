"""What the benchmarks share: the libraries under test, and how results are shown."""

import contextlib
import importlib
import os
import subprocess

from benchmarks.process import Child


def start_dht(system, initial_peers=(), **options):
    if system == "hivemind":
        options["nat_port_map"] = False  # It would otherwise probe the local network for a router.
    address = os.environ.get("BENCHMARK_ADDRESS", "127.0.0.1")
    library = importlib.import_module(system)
    return library.DHT(list(initial_peers), start=True, host_maddrs=[f"/ip4/{address}/tcp/0"], **options)


def addresses_of(dht):
    return [str(address) for address in dht.get_visible_maddrs()]


@contextlib.contextmanager
def workers(module, system, count, network=None):
    """Start processes that run `module` as workers, on loopback or each on its host. Hivemind's chatter is hidden."""

    def start(host):
        options = {"stderr": subprocess.DEVNULL if system == "hivemind" else None}
        if network:
            options["prefix"] = network.prefix(host)
            options["env"] = {"BENCHMARK_ADDRESS": network.address(host), "GLOO_SOCKET_IFNAME": "eth0"}
        if system == "adapters":  # Hivemind's code, on covey.
            return Child("-m", "covey.compat", "-m", module, "--worker", "hivemind", env={"COVEY_LOGLEVEL": "ERROR"})
        return Child("-m", module, "--worker", system, **options)

    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(start(host)) for host in range(count)]


def add_common_options(parser, systems):
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--worker", help="internal")


def report(title, seconds):
    """Print each system's time, and how many times covey's it is."""
    print(title)
    for system, time in seconds.items():
        ratio = f"  {time / seconds['covey']:6.2f}x covey's time" if system != "covey" and "covey" in seconds else ""
        print(f"  {system:9} {time * 1e3:10.3f} ms{ratio}", flush=True)
