import pytest

from covey.dht import DHTNode
from tests.net.support import bench

__all__ = ["bench"]


@pytest.fixture
async def join(bench):
    """Make nodes of one swarm on the test's own loop."""
    nodes = []

    async def join(**options):
        first = next((node for node in nodes if not node._closed), None)
        addresses = first.host.get_visible_maddrs() if first else None
        nodes.append(await bench.stack.enter_async_context(await DHTNode.create(addresses, **options)))
        return nodes[-1]

    return join
