"""`covey auth`: an authority, and its tokens."""

import contextlib
import re
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.bootstrap import ProxyOption, split_addresses
from covey.cli.private_node import DEFAULT_FOLDER
from covey.errors import CredentialError, PeerError, UnreachableError
from covey.net import Authority, Host, Identity, PeerID
from covey.net.address import Multiaddr, parse_addresses
from covey.net.auth.gates import named_file, read_invitation
from covey.net.auth.token_gate import TokenGate
from covey.net.auth.tokens import Revocations, Token, show_time
from covey.net.links.linking import DIAL_SECONDS
from covey.utils import environment
from covey.utils.concurrency import loops
from covey.utils.text import printable

auth = typer.Typer(no_args_is_help=True, help="Admit peers by tokens: make an authority, and issue and revoke them.")

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_ERRAND_SECONDS = 3600.0

Folder = Annotated[Path, typer.Option("--authority", metavar="FOLDER", help="Where the authority is kept.")]
_DEFAULT_FOLDER = Path("~/.covey/authority")


@auth.command()
def create(folder: Folder = _DEFAULT_FOLDER) -> None:
    """Make an authority."""
    authority = Authority.create(folder)
    print(f"Made authority {authority.id} in {authority.folder}. Whoever can read that folder can admit peers.")


@auth.command("id")
def peer_id(identity_path: Path) -> None:
    """On a peer: print the ID in an identity file, which is created if missing. The authority needs that ID."""
    print(Identity.load_or_create(identity_path).peer_id)


@auth.command()
def issue(
    peer: Annotated[str, typer.Argument(metavar="PEER_ID", help="From `covey auth id` on that peer.")],
    name: Annotated[str, typer.Option(help="The holder's name, by which you can revoke the token.")] = "",
    valid_for: Annotated[str, typer.Option("--valid_for", help="Its lifetime, such as 90s, 45m, 12h or 30d.")] = "30d",
    follower: Annotated[
        bool, typer.Option("--follower", help="Admit it only to follow, and to send rollouts.")
    ] = False,
    folder: Folder = _DEFAULT_FOLDER,
) -> None:
    """Print a token for one peer's key, to be saved in that peer's token_path."""
    if not (match := re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhd])", valid_for.strip().lower(), re.ASCII)):
        raise typer.BadParameter("--valid_for must be a number and a unit, such as 90s, 45m, 12h or 30d")
    authority, holder = Authority(folder), PeerID.from_base58(peer.strip())
    print(authority.issue(holder, float(match[1]) * _UNITS[match[2]], name, only_follows=follower))


@auth.command()
def follower(
    invitation_path: Annotated[
        Path, typer.Argument(help="A file with the swarm's own invitation. The default is that of `covey dht`.")
    ] = Path(DEFAULT_FOLDER) / "invitation",
) -> None:
    """Print an invitation that admits a peer only to follow runs, and to send them rollouts."""
    print(read_invitation(named_file("covey auth follower", invitation_path)).for_followers())


@auth.command()
def show(
    token_path: Annotated[
        Path | None, typer.Argument(help="A token's file. Without one, show all that the authority has issued.")
    ] = None,
    folder: Folder = _DEFAULT_FOLDER,
) -> None:
    """List tokens with their holders, states and expiry times."""
    if token_path:
        token, revocations = Token.load(named_file("covey auth show", token_path)), None
        with contextlib.suppress(CredentialError):  # Its holder has no authority to ask.
            revocations = Authority(folder).revocations()
        print(f"{_describe(token, revocations)}  from authority {PeerID(token.authority)}")
        return
    authority = Authority(folder)
    revocations = authority.revocations()
    print(*[_describe(token, revocations) for token in authority.issued()] or ["No tokens were issued."], sep="\n")


@auth.command()
def revoke(
    whose: Annotated[
        list[str] | None,
        typer.Argument(help="Names, peer IDs or serials. Without any, send the earlier revocations again."),
    ] = None,
    tell: Annotated[
        list[str] | None, typer.Option(metavar="ADDRESS", help="Any peer of the swarm, which tells all the others.")
    ] = None,
    proxy: ProxyOption = None,
    folder: Folder = _DEFAULT_FOLDER,
) -> None:
    """Revoke tokens, which ends their holders' connections."""
    authority, addresses = Authority(folder), parse_addresses(split_addresses(tell))
    issued, chosen = authority.issued(), []
    for word in whose or ():
        found = [token for token in issued if word in (token.name, token.serial.hex(), str(PeerID(token.holder)))]
        if not word or not found:
            raise CredentialError(f"no token is known as '{printable(word, 80)}'; see `covey auth show`")
        chosen += found
    revocations = authority.revoke(chosen)
    for token in chosen:
        print(_describe(token, revocations))
    if not addresses:
        print("No peer knows of this yet. Run: covey auth revoke --tell ADDRESS", file=sys.stderr)
        return
    loops.run(_tell(authority, revocations, addresses, proxy or environment.text("COVEY_PROXY")))


async def _tell(authority: Authority, revocations: Revocations, addresses: list[Multiaddr], proxy: str) -> None:
    """As a peer for a moment. A gate gives each new link its list, and a ping's answer shows that it has arrived."""
    identity, errors = Identity(), []
    gate = TokenGate(authority.sign(identity.peer_id, _ERRAND_SECONDS, "the authority"), revocations)
    async with await Host.create(identity=identity, gate=gate, client_mode=True, proxy=proxy) as host:
        for address in addresses:
            try:
                link = await host.dial(address)
                if not await link.answers(DIAL_SECONDS):
                    raise link.error or UnreachableError(f"{address}: it does not answer")
                print(f"Told peer {link.peer_id}.")
            except PeerError as error:
                errors.append(str(error))
    if errors:
        raise UnreachableError(f"the revocations are saved, but not all were told: {'; '.join(errors)}")


def _describe(token: Token, revocations: Revocations | None) -> str:
    is_revoked = revocations is not None and token.serial in revocations.serials
    state = "revoked" if is_revoked else "expired" if token.expires <= time.time() else "valid"
    name, right = printable(token.name) or "-", "  (follower)" * token.only_follows
    return f"{token.serial.hex()}  {PeerID(token.holder)}  {state:7}  until {show_time(token.expires)}  {name}{right}"
