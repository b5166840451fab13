"""The demo's plot. It starts and stops peers; the training needs nothing from it."""

import contextlib
import functools
import math
import os
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from covey.cli.demo import dht_records
from covey.cli.demo.corpus import Corpus
from covey.cli.demo.display import Display
from covey.cli.demo.local_swarm import LocalSwarm
from covey.cli.demo.messages import Assignment, Finish
from covey.cli.demo.methods import DEFAULT_METHOD, METHODS
from covey.cli.demo.process import PeerProcess
from covey.cli.demo.verdict import give_verdict
from covey.dht import DHT
from covey.monitor.watching import Monitor, Options
from covey.monitor.web import WebServer
from covey.net import Invitation, Multiaddr

_PEERS = 4
_KILL_AT_FRACTION = 0.35  # Early enough for a slow machine to start the newcomer in time.


def host_demo(
    corpus: Corpus, method: str, seconds: float, listen_on: str, secret: str | None, save: Path | None, monitor: bool
) -> bool:
    """Run the whole demo, and return whether the peers end with identical weights."""
    display = Display()
    assignment = functools.partial(Assignment, corpus, method, listen_on=listen_on, secret=secret)
    display.say(f"{_PEERS} peers train a byte-level transformer on {_describe(corpus)}.")
    _introduce(display, method)
    with LocalSwarm(display, seconds) as swarm, contextlib.ExitStack() as page:
        first, contact, *others = [swarm.start(f"peer {number + 1}") for number in range(_PEERS)]
        display.say(f"Their process IDs: {' '.join(str(peer.pid) for peer in swarm.peers)}")
        first.tell(assignment([]))
        swarm.watch_until(lambda: first.joined, f"{first.name} to start")
        contact.tell(assignment(_loopback(first), save_to=os.fsencode(save) if save else None))
        for peer in others:
            peer.tell(assignment(_loopback(first)))
        swarm.watch_until(lambda: all(peer.samples_counted for peer in swarm.peers), "all peers to train")
        if monitor:  # Not through the first peer, which may be killed before the monitor has met another.
            page.enter_context(_page(display, _loopback(contact), secret))
        for line in invitation(_addresses(contact), corpus.file_name, secret):
            display.say(line)

        swarm.watch_until_second(swarm.elapsed + _KILL_AT_FRACTION * (seconds - swarm.elapsed))
        first.kill()
        display.say(f"Killed {first.name}, through which the others joined, with SIGKILL.")
        newcomer = swarm.start(f"peer {_PEERS + 1}")
        display.say(f"Started {newcomer.name} (process {newcomer.pid}), which joins through {contact.name}.")
        newcomer.tell(assignment(_loopback(contact)))
        swarm.watch_until(lambda: newcomer.samples_counted, f"{newcomer.name} to train")
        display.say(f"Caught up: the swarm now counts the samples of {newcomer.name}.")

        swarm.watch_until_second(seconds)
        for peer in swarm.survivors:
            peer.tell(Finish())
        swarm.watch_until(lambda: all(peer.result for peer in swarm.survivors), "the last epoch")
        survivors = swarm.survivors
    return give_verdict(display, first, survivors, method)


def join_demo(corpus: Corpus, address: str, save: Path | None, monitor: bool) -> bool:
    """Add one peer to a demo until that ends, and return whether all its peers end with identical weights."""
    digest, method = dht_records.ask_about_demo(address)
    display = Display()
    display.say(f"Joining the demo as a guest that trains on {_describe(corpus)}.")
    _introduce(display, method)
    if digest != corpus.digest:
        display.say("The other peers have another text, so the model learns from both.")
    with LocalSwarm(display, seconds=None) as swarm, _page(display, [address]) if monitor else contextlib.nullcontext():
        guest = swarm.start("guest")
        guest.tell(Assignment(corpus, method, [address], None, os.fsencode(save) if save else None))
        swarm.watch_until(lambda: guest.samples_counted or guest.result, "the guest to train")
        if guest.samples_counted:
            display.say("Caught up: the swarm now counts the samples of the guest.")
        swarm.watch_until(lambda: guest.result, "the demo's end", math.inf)
    return give_verdict(display, guest, [guest], method)


def invitation(addresses: list[Multiaddr], file_name: str | None, secret: str | None = None) -> list[str]:
    """Say how to join: by an invitation, or else with one command for each network that the peer listens on."""
    outward = [address for address in addresses if not address.is_loopback]
    ways: Sequence[object] = [Invitation.to(addresses, secret)] if secret else outward or addresses
    data = [f"--data={file_name}"] if file_name else []
    return [
        "To join from another machine, run:" if outward else "To join from another terminal on this machine, run:",
        *(f"  {shlex.join(['covey', 'demo', '--join', str(way), *data])}" for way in ways),
    ]


@contextlib.contextmanager
def _page(display: Display, initial_peers: list[str], secret: str | None = None) -> Iterator[None]:
    with WebServer("127.0.0.1", 0) as server, DHT(initial_peers, client_mode=True, secret=secret, start=True) as dht:
        monitor = Monitor(dht_records.RUN_ID, Options(period=1.0))
        watching = dht.run_coroutine(lambda _, node: server.watch(node, monitor), return_future=True)
        display.say(f"Watch the run at {server.url}")
        try:
            yield
        finally:
            watching.cancel()


def _introduce(display: Display, method: str) -> None:
    if method != DEFAULT_METHOD:
        display.say(f"Strategy {method}: peers {METHODS[method].summary}.")


def _addresses(peer: PeerProcess) -> list[Multiaddr]:
    return list(map(Multiaddr, peer.joined.addresses)) if peer.joined else []


def _loopback(peer: PeerProcess) -> list[str]:
    address = _addresses(peer)[0]
    return [str(Multiaddr(f"127.0.0.1:{address.port}").with_peer(address.peer_id))]


def _describe(corpus: Corpus) -> str:
    size = len(corpus.training) + len(corpus.held_out)
    return f"{size / 1000:,.0f} kB of " + (corpus.file_name or "Python's help topics")
