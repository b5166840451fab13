"""Hivemind's import paths and commands. This module loads without torch."""

from covey.compat.hivemind.environment import prepare
from covey.compat.hivemind.paths import PATHS

__all__ = ["COMMANDS", "PATHS", "prepare"]

COMMANDS = {
    "hivemind-dht": ("covey.compat.hivemind_commands", "run_dht"),
    "hivemind-server": ("covey.compat.hivemind_commands", "run_server"),
}
