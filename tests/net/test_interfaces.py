import shutil
import subprocess

import pytest

from tests.support import Child

SET_UP = "ip link set lo up && ip address add 10.9.0.1/24 dev lo && ip address add 10.9.0.2/24 dev lo"
PROGRAM = "import socket; from covey.net.tcp.interfaces import local_hosts; print(*local_hosts(socket.AF_INET))"


def test_every_address_of_an_interface_is_found():
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run(["unshare", "--net", "true"]).returncode:
        pytest.skip("needs root, for a network namespace")
    with Child("-c", PROGRAM, prefix=["unshare", "--net", "sh", "-c", f'{SET_UP} && exec "$@"', "sh"]) as child:
        assert child.stdout.read().split() == ["10.9.0.1", "10.9.0.2", "127.0.0.1"]
