"""Exports of a run through a follower."""

import logging
from collections.abc import Callable
from pathlib import Path

from covey.checkpoint.export import Export, files_for, refuse_existing, version_in
from covey.dht import DHT
from covey.errors import CheckpointError
from covey.follow.follower import Follower
from covey.run.version import Version

logger = logging.getLogger(__name__)

_NAME = "covey export"


def fetch_export(dht: DHT, run_id: str, *, frozen: bool, ema: bool) -> Export:
    """For a peer that is admitted only to follow."""
    with Follower(dht, run_id, frozen=frozen, ema=ema, name=_NAME) as follower:
        exports = follower.exports()
        found = next(exports)
        follower.shutdown()  # Nothing can then change the tensors, so they need no copy.
        exports.close()
        return found


def keep_current(dht: DHT, run_id: str, output: Path, say: Callable[[str], None], *, frozen: bool, ema: bool) -> None:
    """Until the run ends. It replaces only an export with no more training, and a reader always finds a whole file."""
    obstacle = None
    with Follower(dht, run_id, prefetch=True, frozen=frozen, ema=ema, name=_NAME) as follower:
        for export in follower.exports():
            path, *_ = files_for(output, export.packaging)
            refuse_existing([] if (there := version_in(path)) else [path])
            if there and export.version and _is_ahead(path, there, export.version):
                if not obstacle:
                    logger.warning("%s stays as it is until the run has got as far as its epoch %d", path, there.epoch)
                obstacle = f"the run ended at epoch {export.epoch}, and {path} has more training; choose another place"
                continue
            files, obstacle = export.write(output, replaces=path.exists()), None
            say(f"Wrote {len(export.weights)} tensors of epoch {export.epoch}: {', '.join(map(str, files))}")
    if obstacle:
        raise CheckpointError(obstacle)


def _is_ahead(path: Path, there: Version, offered: Version) -> bool:
    """The file may be the only copy of what trainers had before they restarted."""
    if not there.origin:
        return there.epoch > offered.epoch
    if there.is_rival_of(offered):
        raise CheckpointError(f"{path} holds epoch {there.epoch} of another run or start; choose another place")
    return there.training > offered.training
