"""Whom a command's node admits. None lets in strangers from the network, unless `--public` says so."""

import contextlib
import dataclasses
import secrets
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from covey.cli.private_node import DEFAULT_FOLDER, PrivateNode
from covey.errors import CredentialError
from covey.net import Invitation, Multiaddr
from covey.net.address import parse_addresses
from covey.net.auth.gates import choose_gate
from covey.net.auth.invitation import read_initial_peers
from covey.net.auth.shared_secret import SecretGate

PUBLIC_HELP = "Admit anyone who can reach this machine."
PRIVATE_HELP = "Print an invitation even on loopback, or with a secret of your own."
FOLDER_HELP = "Keeps a private node's invitation, identity and peers."

_SECRET_BYTES = 16


@dataclasses.dataclass(frozen=True)
class Access:
    options: dict[str, Any]  # For the DHT. They have a `secret` if this node invites others.
    home: PrivateNode | None = None

    @property
    def secret(self) -> str | None:
        return self.options.get("secret")

    def ways_in(self, addresses: Sequence[Multiaddr]) -> list[str]:
        """What others may pass as `initial_peers`, quoted for a shell: one invitation, or else the addresses."""
        if self.secret is None:
            return [shlex.quote(str(address)) for address in addresses]
        invitation = Invitation.to(addresses, self.secret)
        if self.home:
            self.home.keep(invitation)
        return [str(invitation)]


@contextlib.contextmanager
def choose_access(
    initial_peers: Sequence[str],
    options: dict[str, Any],
    *,
    public: bool,
    private: bool = False,
    folder: Path | None = None,
    lasting: bool = True,
) -> Iterator[Access]:
    """Complete a DHT's `options`. A `lasting` node keeps its invitation in a folder, which it holds for the block."""
    peers, invited_with = read_initial_peers(initial_peers)
    gate = choose_gate(invited_with, secret_path=options.get("secret_path"), token_path=options.get("token_path"))
    private = private or folder is not None
    if public and (private or gate):
        raise CredentialError(
            "--public admits anyone, so it excludes --private, --folder, an invitation, a secret and a token, "
            "also those of COVEY_SECRET, COVEY_SECRET_PATH and COVEY_TOKEN_PATH"
        )
    if private and not isinstance(gate, SecretGate | None):
        raise CredentialError("--private and --folder admit by a secret, so they exclude a token")

    is_unguarded = not (public or private or gate)
    announced = parse_addresses(options.get("announce_maddrs"))
    # A swarm that has so far been this machine's own stays so.
    stays_here = is_unguarded and bool(peers) and _are_loopback([*peers, *announced])
    listening = parse_addresses(options.get("host_maddrs") or ("127.0.0.1:0" if stays_here else "0.0.0.0:0"))
    options = options | {"host_maddrs": listening}
    would_admit_strangers = is_unguarded and not (options.get("client_mode") or _are_loopback([*listening, *announced]))
    if would_admit_strangers and peers:
        raise CredentialError(
            "plain addresses lead only into a swarm that admits anyone, as this node then would. "
            "Join by the swarm's invitation, secret or token, or pass --public"
        )

    if not (private or would_admit_strangers):
        yield Access(options)
    elif not lasting:
        yield Access(options | {"secret": secrets.token_hex(_SECRET_BYTES)})
    else:
        with PrivateNode.hold(folder or Path(DEFAULT_FOLDER)) as home:
            secret = gate.secret if isinstance(gate, SecretGate) else home.secret or secrets.token_hex(_SECRET_BYTES)
            yield Access(home.complete(options) | {"secret": secret}, home)


def _are_loopback(addresses: Sequence[Multiaddr]) -> bool:
    return all(address.is_loopback for address in addresses)
