"""python -m covey.compat (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]

Run a program that was written for Hivemind or Bagua, and the processes that it starts, on covey.
"""

import os
import runpy
import sys
from pathlib import Path

from covey.compat import bagua, hivemind
from covey.compat.finder import install, resolve
from covey.utils.exits import escape_unencodable_output, exiting_on_error
from covey.utils.text import printable

_SHIMS = Path(__file__).with_name("shims")
_COMMANDS = hivemind.COMMANDS | bagua.COMMANDS


def main() -> None:
    _pass_on_to_children()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            install()
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [command, *_] if command in _COMMANDS:
            del sys.argv[0]
            escape_unencodable_output()
            with exiting_on_error():
                resolve(*_COMMANDS[command])()
        case [script, *_] if os.path.exists(script):
            install()
            del sys.argv[0]
            sys.path[0] = os.path.dirname(os.path.realpath(script))  # As `python SCRIPT` has it.
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f"error: there is no script '{printable(script)}'; the commands are {', '.join(_COMMANDS)}")
        case words:
            print(f"usage: {__doc__}The commands are {', '.join(_COMMANDS)}.")
            sys.exit(0 if words in (["-h"], ["--help"]) else 2)


def _pass_on_to_children() -> None:
    """A child finds modules and commands of the old names first on its paths."""
    os.environ["COVEY_COMPAT_PYTHON"] = sys.executable
    for variable, folder in [("PYTHONPATH", _SHIMS), ("PATH", _SHIMS / "bin")]:
        others = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ("", str(folder))]
        os.environ[variable] = os.pathsep.join([str(folder), *others])
    sys.path.insert(1, str(_SHIMS))  # multiprocessing hands this list to those that it spawns.


if __name__ == "__main__":
    main()
