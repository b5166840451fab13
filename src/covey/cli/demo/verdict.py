"""What the run achieved, and whether its peers agree."""

import textwrap

from covey.cli.demo.display import Display, describe_size
from covey.cli.demo.errors import DemoError
from covey.cli.demo.messages import Result
from covey.cli.demo.methods import DEFAULT_METHOD
from covey.cli.demo.process import PeerProcess

_SAMPLE_COLUMNS = 76
_SHOWN_HASH_DIGITS = 16


def give_verdict(
    display: Display, first: PeerProcess, survivors: list[PeerProcess], method: str = DEFAULT_METHOD
) -> bool:
    """Print the outcome, and return whether all final hashes, here and on other machines, are equal."""
    results = {peer.name: peer.result for peer in survivors if peer.result}
    result = next(iter(results.values()))
    display.say("")
    if first.joined:
        before, after = first.joined.held_out_loss, result.held_out_loss
        display.say(f"Held-out loss: {before:.2f} before, {after:.2f} after (nats a byte)", "bold")
    if method != DEFAULT_METHOD:
        display.say(_compare_traffic(list(results.values())), "bold")
    display.say("The model writes:", "bold")
    for line in textwrap.wrap(" ".join(result.sample.split()), _SAMPLE_COLUMNS):
        display.say(f"  {line}")

    hashes = {name: own.weights_hash for name, own in results.items()}
    local_ids = {own.peer_id for own in results.values()}
    remote = {id_: hash_ for own in results.values() for id_, hash_ in own.swarm_hashes.items() if id_ not in local_ids}
    hashes |= {f"remote {number}": remote[id_] for number, id_ in enumerate(sorted(remote), 1)}
    if len(hashes) < 2:
        raise DemoError("no other peer published a hash of its weights, so there is nothing to compare")
    display.say("SHA-256 of each peer's final weights:", "bold")
    counted = {peer.name: f"  ({peer.samples_counted:,} of its samples counted)" for peer in survivors}
    for name, hash_ in hashes.items():
        display.say(f"  {name:<9} {hash_[:_SHOWN_HASH_DIGITS]}{counted.get(name, '')}")

    if len(set(hashes.values())) == 1:
        display.say(f"The weights of all {len(hashes)} peers are identical.", "bold green")
        return True
    for peer in survivors:
        display.show_log(peer)
    display.say(f"The weights of the {len(hashes)} peers are NOT identical.", "bold red")
    if remote:
        display.say("Machines with unlike processors or torch builds can differ by rounding.")
    return False


def _compare_traffic(results: list[Result]) -> str:
    sent, full = sum(own.bytes_sent for own in results), sum(own.bytes_of_gradients for own in results)
    return (
        f"Sent: {describe_size(sent)}. Full gradients would have taken about {describe_size(full)}, "
        f"{full / max(sent, 1):.1f} times as much."
    )
