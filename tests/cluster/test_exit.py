"""A rank's end. A thread of gloo's that outlives the interpreter aborts the process, though only now and then."""

import sys

import pytest

from tests.cluster.ranks import LOOPBACK, free_port
from tests.support import Child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the threads' names from /proc")

START = """
import atexit, os, pathlib, sys

def print_gloo_threads():
    names = [path.read_text().strip() for path in pathlib.Path("/proc/self/task").glob("*/comm")]
    print(bool(names.count("pt_gloo_runloop")), flush=True)

parent = os.getpid()
atexit.register(lambda: print_gloo_threads() if os.getpid() == parent else os._exit(0))  # The oldest runs last.

import torch
from covey import cluster

cluster.init_process_group(timeout=600)
model = cluster.DistributedDataParallel(torch.nn.Linear(4, 4), streams=2)
print_gloo_threads()
"""

ENDINGS = {
    "exchanges after a forked child has exited": """
if not (child := os.fork()):
    sys.exit()
os.waitpid(child, 0)
cluster.allreduce_inplace(torch.ones(4), comm=cluster.new_group([0, 1]))
torch.distributed.all_reduce(torch.ones(4))
model(torch.ones(4)).sum().backward()
""",
    "an exchange that the other rank never joins": """
if cluster.get_rank() == 0:
    abandoned = model.process_group.get_global_communicator().start_allreduce(torch.ones(4))
else:
    sys.stdin.read()
""",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_no_thread_of_gloo_is_left_when_python_ends(ending):
    world = LOOPBACK | {"MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    with (
        Child("-c", START + ENDINGS[ending], env=world | {"RANK": "0"}) as first,
        Child("-c", START + ENDINGS[ending], env=world | {"RANK": "1"}) as second,
    ):
        for rank in (first, second):
            assert [word for word in rank.communicate()[0].split() if word in ("True", "False")] == ["True", "False"]
            assert rank.returncode == 0
