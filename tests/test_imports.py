"""The packages whose names load on first use."""

import subprocess
import sys

import pytest

import covey


def test_the_command_and_the_dht_load_no_torch():
    code = "import sys, covey.cli, covey.averaging, covey.optim; covey.DHT; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("package", [covey, covey.averaging, covey.optim])
def test_every_listed_name_exists(package):
    assert package.__all__
    assert [name for name in package.__all__ if not hasattr(package, name)] == []


def test_a_star_import_leaves_a_programs_own_names():
    names = {"dht": "mine", "net": "mine", "optim": "mine"}
    exec("from covey import *", names)
    assert {names["dht"], names["net"], names["optim"]} == {"mine"}
    assert (names["DHT"], names["cluster"]) == (covey.DHT, covey.cluster)
