"""In fresh processes, since pytest has handlers of its own."""

import os
import re
import subprocess
import sys

import pytest

from covey.utils import use_covey_log_handler

TIME = r"\d\d:\d\d:\d\d"
PRELUDE = "import logging; from covey.utils import *; log = get_logger('covey.x')\n"


def stderr_of(code, **env):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("COVEY_")}
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.run(command, env=clean | env, capture_output=True, text=True, check=True).stderr


def test_entries_are_short_escaped_and_only_coveys():
    text = stderr_of(r"log.debug('no'); log.info('a %s', '\x1b\n'); logging.getLogger('other').info('no')")
    assert re.fullmatch(rf"{TIME} INFO a \\x1b\\n\n", text)


def test_level_and_colour_from_the_environment():
    text = stderr_of("log.debug('a')", COVEY_LOGLEVEL="debug", COVEY_COLORS="1")
    assert re.fullmatch(rf"{TIME} \x1b\[90mDEBUG\x1b\[0m a\n", text)
    assert "COVEY_LOGLEVEL=LOUD is not" in stderr_of("", COVEY_LOGLEVEL="loud")


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("logging.basicConfig(format='app %(message)s')", "app a\n"),
        ("logging.getLogger('covey').addHandler(logging.StreamHandler())", "a\n"),
        ("use_covey_log_handler('nowhere')", ""),
        ("use_covey_log_handler('in_root_logger'); get_logger('other').info('b')", f"{TIME} INFO b\n{TIME} INFO a\n"),
    ],
)
def test_an_application_can_take_over(setup, expected):
    assert re.fullmatch(expected, stderr_of(f"{setup}; log.info('a')"))


def test_a_bad_entry_does_not_raise_into_its_caller():
    assert "Logging error" in stderr_of("log.info('%d', 'text')")


def test_an_unknown_place():
    with pytest.raises(ValueError, match="in_covey"):
        use_covey_log_handler("somewhere")
