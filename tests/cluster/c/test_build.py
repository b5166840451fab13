"""What the build says on a machine that lacks something."""

import shlex
import sys
import types

import pytest

from covey.cluster.c import __main__ as command
from covey.cluster.c import build


@pytest.fixture
def complaint(monkeypatch, tmp_path):
    """On a Python that seems to have all that the build needs, whatever the real one has."""
    (tmp_path / "libpython9.so").touch()
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr(build, "sysconfig", types.SimpleNamespace())
    build.sysconfig.get_config_var = {"LDVERSION": "9", "LIBDIR": tmp_path}.get
    build.sysconfig.get_path = {"include": tmp_path}.get
    monkeypatch.setenv("CC", shlex.join([sys.executable, "-c", "raise SystemExit('out of ink')"]))
    monkeypatch.setattr(sys, "argv", ["c", str(tmp_path / "out")])

    def run():
        with pytest.raises(SystemExit) as exit_info:
            command.main()
        return exit_info.value.code

    return run


def test_a_failing_compiler(complaint):
    assert "failed with status 1:\nout of ink" in complaint()


def test_no_compiler(complaint, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "found no C compiler. Install gcc" in complaint()


@pytest.mark.parametrize(("name", "advice"), [("libpython9.so", "--enable-shared"), ("Python.h", "lacks Python.h")])
def test_a_part_of_python_is_missing(complaint, tmp_path, name, advice):
    (tmp_path / name).unlink()
    assert advice in complaint()


def test_no_cffi(complaint, monkeypatch):
    monkeypatch.setitem(sys.modules, "cffi", None)
    assert "pip install '.[c]'" in complaint()


def test_the_folder_is_a_file(complaint, tmp_path):
    (tmp_path / "out").touch()
    assert f"cannot build in {tmp_path}" in complaint()
