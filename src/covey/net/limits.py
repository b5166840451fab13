"""Bounds on everything that another peer controls."""

import dataclasses

from covey.utils.checks import check_count

MiB = 1 << 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """What one node accepts from others. The defaults are far above ordinary use; `docs/network.md` explains each."""

    message_bytes: int = 16 * MiB
    buffered_bytes: int = 256 * MiB
    connections: int = 512
    handshakes: int = 256
    streams: int = 1024
    requests_per_second: int = 20_000
    messages_per_second: int = 50_000
    relayed_peers: int = 256
    relay_circuits: int = 256
    relay_bytes_per_second: int = 128 * MiB
    key_bytes: int = 1024
    value_bytes: int = 4 * MiB
    subkeys: int = 16_384
    stored_bytes: int = 256 * MiB
    members: int = 4096
    state_bytes: int = 1 << 38
    state_downloads: int = 4

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            check_count(f"Limits.{field.name}", getattr(self, field.name))
