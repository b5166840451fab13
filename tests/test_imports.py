"""The packages whose names load on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import covey


def test_the_command_the_dht_and_a_runs_protocol_load_no_torch():
    modules = "sys, covey.cli, covey.averaging, covey.run.foreground.participant"
    code = f"import {modules}; covey.DHT; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("package", [covey, covey.averaging, covey.follow])
def test_the_names_that_the_reference_shows_are_those_that_exist(package):
    stub = ast.parse(Path(package.__file__).with_suffix(".pyi").read_text())
    assert sorted(ast.literal_eval(stub.body[-1].value)) == sorted(package.__all__)
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_a_star_import_leaves_a_programs_own_names():
    names = {"dht": "mine", "net": "mine", "optim": "mine"}
    exec("from covey import *", names)
    assert {names["dht"], names["net"], names["optim"]} == {"mine"}
    assert (names["DHT"], names["cluster"]) == (covey.DHT, covey.cluster)
