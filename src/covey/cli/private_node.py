"""The folder in which `covey dht --private` keeps what makes its invitation the same after a restart."""

import secrets
from pathlib import Path
from typing import Any

from covey.errors import CredentialError
from covey.net import Host, Invitation
from covey.net.address import parse_addresses
from covey.net.gates import choose_gate
from covey.net.invitation import read_initial_peers
from covey.net.shared_secret import SecretGate
from covey.utils.files import create_private_file, read_small_text, replacing, warn_unless_private
from covey.utils.text import reason_for

DEFAULT_FOLDER = "~/.covey/private-node"

_SECRET_BYTES = 16


class PrivateNode:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser()
        self._path = self._folder / "invitation"
        self._saved, self._secret = self._read(), ""

    def complete(self, options: dict[str, Any], initial_peers: list[str], *, has_port: bool) -> dict[str, Any]:
        """Fill in the node's options. A secret that the user gives in any way wins over the saved one."""
        gate = choose_gate(read_initial_peers(initial_peers)[1], secret_path=options["secret_path"])
        if not isinstance(gate, SecretGate | None):
            raise CredentialError("--private admits by a secret, so it excludes COVEY_TOKEN_PATH")
        self._secret = gate.secret if gate else self._saved.secret if self._saved else secrets.token_hex(_SECRET_BYTES)
        known = [*parse_addresses(options["announce_maddrs"]), *(self._saved.addresses if self._saved else ())]
        port = next((address.port for address in known if address.port and not address.relay), 0)
        listening = parse_addresses(options["host_maddrs"] if has_port else "0.0.0.0:0")
        return options | {
            "secret": self._secret,
            "identity_path": options["identity_path"] or self._folder / "identity",
            "peers_path": self._folder / "peers",
            "host_maddrs": [address.with_port(address.port or port) for address in listening],
        }

    def keep_invitation(self, host: Host) -> Invitation:
        invitation = Invitation.to(host.get_visible_maddrs(), self._secret)
        try:
            if self._saved is None:
                create_private_file(self._path, f"{invitation}\n".encode())
            elif invitation != self._saved:
                with replacing(self._path) as draft:
                    draft.write_text(f"{invitation}\n")
        except OSError as error:
            raise CredentialError(f"cannot keep the invitation in {self._path}: {reason_for(error)}") from None
        return invitation

    def _read(self) -> Invitation | None:
        try:
            if not self._path.exists():
                return None
            warn_unless_private(self._path)
            return Invitation.parse(read_small_text(self._path))
        except (OSError, ValueError) as error:
            reason = reason_for(error)
            raise CredentialError(f"cannot use {self._path}: {reason} (deleting it makes a new secret)") from None
