"""What the benchmarks share: the libraries under test, and how results are shown."""

import contextlib
import importlib
import subprocess

from benchmarks.process import Child


def start_dht(system, initial_peers=()):
    # Hivemind would otherwise probe the local network for a router.
    options = {"nat_port_map": False} if system == "hivemind" else {}
    return importlib.import_module(system).DHT(list(initial_peers), start=True, **options)


def addresses_of(dht):
    return [str(address) for address in dht.get_visible_maddrs()]


@contextlib.contextmanager
def workers(module, system, count):
    """Start processes that run `module` as workers. Hivemind's chatter is hidden."""
    stderr = subprocess.DEVNULL if system == "hivemind" else None
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Child("-m", module, "--worker", system, stderr=stderr)) for _ in range(count)]


def add_common_options(parser, systems):
    parser.add_argument("--systems", nargs="+", choices=systems, default=systems)
    parser.add_argument("--worker", help="internal")


def report(title, seconds):
    """Print each system's time, and how many times covey's it is."""
    print(title)
    for system, time in seconds.items():
        ratio = f"  {time / seconds['covey']:6.2f}x covey's time" if system != "covey" and "covey" in seconds else ""
        print(f"  {system:9} {time * 1e3:10.3f} ms{ratio}", flush=True)
