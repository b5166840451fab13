"""Keeps an export of a run current."""

from collections.abc import Callable
from pathlib import Path

from covey.checkpoint.export import files_for, is_an_export, refuse_existing
from covey.dht import DHT
from covey.follow.follower import Follower


def keep_current(dht: DHT, run_id: str, output: Path, say: Callable[[str], None], *, frozen: bool, ema: bool) -> None:
    """Until the run ends. It replaces only an export, and a reader always finds a whole file."""
    with Follower(dht, run_id, prefetch=True, frozen=frozen, ema=ema, name="covey export") as follower:
        for export in follower.exports():
            path, *_ = files_for(output, export.packaging)
            refuse_existing([] if is_an_export(path) else [path])
            files = export.write(output, replaces=path.exists())
            say(f"Wrote {len(export.weights)} tensors of epoch {export.epoch}: {', '.join(map(str, files))}")
