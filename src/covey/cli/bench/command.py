"""The options of `covey bench`."""

import re
from typing import Annotated

import typer

from covey.averaging.round.group import MAX_GROUP_SIZE
from covey.cli.access import choose_access
from covey.cli.bench.plan import LEAST_BYTES, MOST_BYTES, BenchError, Settings
from covey.cli.bootstrap import AnnounceOption, HostOption, PublicOption, split_addresses
from covey.dht import DHT

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


def parse_size(text: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*((?:[kmg]i?)?)b?\s*", text.lower())
    nbytes = round(float(match[1]) * _UNITS[match[2]]) if match else 0
    if not LEAST_BYTES <= nbytes <= MOST_BYTES:
        raise typer.BadParameter(f"{text!r} is not a size from 4kB to 2GB, such as 20MB")
    return nbytes


def bench(
    join: Annotated[
        list[str] | None,
        typer.Option(metavar="ADDRESS", help="What `covey bench` or `covey dht` printed on another machine."),
    ] = None,
    peers: Annotated[int, typer.Option(min=2, max=MAX_GROUP_SIZE, help="How many machines to wait for.")] = 2,
    size: Annotated[
        int | None,
        typer.Option(parser=parse_size, metavar="BYTES", help="Of the fp32 tensor.", show_default="about 2 s a round"),
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=1000, help="Timed rounds for each codec.", show_default="3")
    ] = None,
    device: Annotated[
        str | None,
        typer.Option(help="The torch device that holds the tensor.", show_default="the accelerator, if there is one"),
    ] = None,
    host_maddrs: HostOption = None,
    announce_maddrs: AnnounceOption = None,
    public: PublicOption = False,
    client_mode: Annotated[bool, typer.Option("--client_mode", help="Only dial out, as from behind NAT.")] = False,
    timeout: Annotated[float, typer.Option(min=0.1, help="Seconds to wait for the other machines.")] = 600.0,
) -> None:
    """Time rounds between your own machines, and recommend a codec. Run it on each of them."""
    if client_mode and not join:
        raise BenchError("with --client_mode nobody can reach this machine; pass --join too")
    # Imported here, so that the other commands start without torch.
    from covey.cli.bench.trials import Benchmark, check_device
    from covey.cli.bench.verdict import show_links, show_recommendation, show_trial

    tensor_device = check_device(device)
    initial_peers = split_addresses(join)
    addresses = {"host_maddrs": split_addresses(host_maddrs), "announce_maddrs": split_addresses(announce_maddrs)}
    with (
        choose_access(initial_peers, addresses | {"client_mode": client_mode}, public=public, lasting=False) as access,
        DHT(initial_peers, start=True, **access.options) as dht,
    ):
        if not join:
            own = dht.get_visible_maddrs()
            print("On each of the other machines, run one of:")
            for way in access.ways_in([address for address in own if not address.is_loopback] or own):
                print(f"  covey bench --join {way}" + " --public" * public)
        print(f"Waiting until {peers} machines are here.", flush=True)
        benchmark = Benchmark(dht, tensor_device, Settings(size, rounds), peers, timeout)
        print(f"{len(benchmark.members)} machines average {benchmark.nbytes / 1e6:g} MB of fp32 values.")
        print(f"This one holds them on {tensor_device}.\n", flush=True)
        trials = []
        for trial in benchmark.run_trials():
            trials.append(trial)
            show_trial(trial, trials[0])
        show_links(trials[0], benchmark.me)
        show_recommendation(trials)
