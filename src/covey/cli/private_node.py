"""The folder in which a private node keeps what makes its invitation the same after a restart."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import filelock

from covey.errors import CredentialError
from covey.net import Invitation, Multiaddr
from covey.net.address import parse_addresses
from covey.utils.files import create_private_file, read_small_text, replacing, warn_unless_private
from covey.utils.text import reason_for

DEFAULT_FOLDER = "~/.covey/private-node"


class PrivateNode:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "invitation"
        self._saved = self._read()

    @classmethod
    @contextlib.contextmanager
    def hold(cls, folder: Path) -> Iterator[Self]:
        """One node at a time, since a second would take the first one's identity and replace its invitation."""
        folder = folder.expanduser()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(folder / "lock").acquire(blocking=False)
        except filelock.Timeout:
            raise CredentialError(
                f"another node is running from {folder}. To join its swarm, pass its invitation as --initial_peers; "
                "to start a second swarm, pass another --folder"
            ) from None
        except OSError as error:
            raise CredentialError(
                f"cannot keep an invitation in {folder}: {reason_for(error)}; pass another --folder"
            ) from None
        with lock:
            yield cls(folder)

    @property
    def secret(self) -> str | None:
        return self._saved.secret if self._saved else None

    def complete(self, options: dict[str, Any]) -> dict[str, Any]:
        """Fill in the identity, the known peers and the ports that the user has left open."""
        announced, saved = parse_addresses(options.get("announce_maddrs")), self._saved.addresses if self._saved else ()
        return options | {
            "identity_path": options.get("identity_path") or self._folder / "identity",
            "peers_path": self._folder / "peers",
            "host_maddrs": [
                address.with_port(address.port or _port_for(address, announced) or _port_for(address, saved))
                for address in parse_addresses(options["host_maddrs"])
            ],
        }

    def keep(self, invitation: Invitation) -> None:
        try:
            if self._saved is None:
                create_private_file(self._path, f"{invitation}\n".encode())
            elif invitation != self._saved:
                with replacing(self._path, private=True) as draft:
                    draft.write_text(f"{invitation}\n", encoding="utf-8")
        except OSError as error:
            raise CredentialError(f"cannot keep the invitation in {self._path}: {reason_for(error)}") from None
        self._saved = invitation

    def _read(self) -> Invitation | None:
        try:
            if not self._path.exists():
                return None
            warn_unless_private(self._path)
            return Invitation.parse(read_small_text(self._path))
        except (OSError, ValueError) as error:
            reason = reason_for(error)
            raise CredentialError(f"cannot use {self._path}: {reason} (deleting it makes a new secret)") from None


def _port_for(listener: Multiaddr, known: Sequence[Multiaddr]) -> int:
    """The port of the known address that is most like the listener's, or 0."""
    direct = [address for address in known if address.port and not address.relay]
    direct.sort(key=lambda address: (address.host != listener.host, address.protocol != listener.protocol))
    return direct[0].port if direct else 0
