"""Standard `logging`, with a handler that steps aside once the application has its own."""

import functools
import logging
import os
import sys
from typing import Literal

from covey.utils import environment
from covey.utils.text import printable

_COLOURS = {logging.DEBUG: 90, logging.INFO: 34, logging.WARNING: 33, logging.ERROR: 31, logging.CRITICAL: 31}


def _wants_colour() -> bool:
    if choice := environment.text("COVEY_COLORS"):
        return choice.lower() in ("1", "true", "yes")
    return not os.environ.get("NO_COLOR") and has_terminal() and not _is_legacy_console()


@functools.cache
def _is_legacy_console() -> bool:
    """Windows' older console would show a colour's code as text."""
    if sys.platform != "win32":
        return False
    from rich.console import detect_legacy_windows

    return detect_legacy_windows()


def has_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is missing, closed, or a program's stand-in that can only write.
        return False


class _ShortFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        level = record.levelname
        if _wants_colour():
            level = f"\x1b[{_COLOURS.get(record.levelno, 0)}m{level}\x1b[0m"
        return f"{self.formatTime(record, '%H:%M:%S')} {level} {printable(record.message, limit=10_000)}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if any(other is not self for other in (*logging.root.handlers, *_package_logger.handlers)):
            return
        try:
            # Looked up each time, since notebooks and live displays replace the stream.
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:  # As in every standard handler: logging must not raise into its caller.
            self.handleError(record)


def get_logger(name: str | None = None) -> logging.Logger:
    """Return a standard logger."""
    return logging.getLogger(name)


def use_covey_log_handler(where: Literal["in_covey", "in_root_logger", "nowhere"]) -> None:
    """Choose which log entries are printed in covey's short style.

    covey logs to the standard logger `covey`, at level INFO. Set `COVEY_LOGLEVEL`, or that logger's level, to change
    this; the root logger's level does not apply. covey's handler prints to standard error, and falls silent as soon as
    the root logger or `covey` has another handler. It uses colour on a terminal unless `NO_COLOR` is set, and
    `COVEY_COLORS=1` or `0` overrides that.

    Args:
        where: `"in_covey"` prints covey's own entries, as at the start. `"in_root_logger"` prints those of every
            logger, and `"nowhere"` removes the handler.
    """
    homes = {"in_covey": _package_logger, "in_root_logger": logging.root, "nowhere": None}
    if where not in homes:
        raise ValueError(f"where must be one of {', '.join(homes)}, not {where!r}")
    _package_logger.removeHandler(_handler)
    logging.root.removeHandler(_handler)
    if home := homes[where]:
        home.addHandler(_handler)
    if home is logging.root:
        logging.root.setLevel(_package_logger.level)


def set_level_from_environment() -> None:
    name = environment.text("COVEY_LOGLEVEL").upper()
    if name in logging.getLevelNamesMapping():
        _package_logger.setLevel(name)
    elif _package_logger.level == logging.NOTSET:
        _package_logger.setLevel(logging.INFO)
        if name:
            _package_logger.warning("COVEY_LOGLEVEL=%s is not one of DEBUG, INFO, WARNING and ERROR", name)


_package_logger = logging.getLogger("covey")
_handler = _StderrHandler()
_handler.setFormatter(_ShortFormatter())
use_covey_log_handler("in_covey")
set_level_from_environment()
