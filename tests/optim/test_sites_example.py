import contextlib
import os
import re
import signal

from tests.cluster.ranks import LOOPBACK
from tests.support import Child

EXAMPLE = "examples/sites.py", "--samples", 1024


@contextlib.contextmanager
def site(kind, address):
    """torchrun gives its workers sessions of their own, so it must be asked to stop them."""
    launcher = "-m", "covey", "run", "--standalone", "--local-addr", "127.0.0.1", "--nproc_per_node", 2
    with Child(*launcher, "--max_restarts", 1, *EXAMPLE, "--site", kind, "--join", address, env=LOOPBACK) as child:
        try:
            yield child
        finally:
            child.terminate()
            child.communicate()


def next_leader(site):
    """The process ID that the site's first rank prints as it starts. Some versions of gloo print lines too."""
    return next(int(found[1]) for line in site.stdout if (found := re.search(r"has started.* kill -9 (\d+)", line)))


def test_two_sites_and_a_lone_peer_equal_one_process_through_a_restart():
    def wait_for(peers):
        """Return the distance in the first epoch that has this many."""
        return next(float(line.split()[-1]) for line in lone.stdout if f"peers {peers}  from one process" in line)

    with Child(*EXAMPLE) as lone:
        address = lone.stdout.readline().split()[-1]
        with site("ddp", address), site("fsdp", address) as sharded:
            assert wait_for(3) < 1e-6
            os.kill(leader := next_leader(sharded), signal.SIGKILL)
            assert wait_for(2) < 1e-6
            assert wait_for(3) < 1e-6
            assert next_leader(sharded) != leader
