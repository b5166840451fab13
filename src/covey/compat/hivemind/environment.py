"""What a Hivemind program expects of its process: its variables, and a few spellings on covey's own classes."""

import os

from covey.compat.notices import without
from covey.utils.logging import set_level_from_environment

_NEEDLESS = {
    "it starts no processes, and shares no memory": "HIVEMIND_MEMORY_SHARING_STRATEGY HIVEMIND_SHM_BUFFER_SIZE",
    "give `logging` a formatter of your own": "HIVEMIND_ALWAYS_LOG_CALLER",
}


def prepare() -> None:
    from covey.compat.hivemind.addresses import add_spellings

    for name in ("LOGLEVEL", "COLORS"):
        if value := os.environ.get(f"HIVEMIND_{name}"):
            os.environ.setdefault(f"COVEY_{name}", value)
    set_level_from_environment()
    without(os.environ, _NEEDLESS)
    add_spellings()
