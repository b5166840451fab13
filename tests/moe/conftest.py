import pytest
import torch

from covey.moe import BatchTensorDescriptor, ModuleBackend, Server
from tests.moe.support import WIDTH


@pytest.fixture
def serve(swarm):
    """Start a server of some modules, by UID. With a `rate`, they learn by SGD."""

    def serve(modules, rate=None, schema=None, backend=(), **options):
        schema = schema or {"args_schema": [BatchTensorDescriptor(WIDTH, dtype=torch.float64)]}
        backends = {
            uid: ModuleBackend(
                uid, module, optimizer=rate and torch.optim.SGD(module.parameters(), rate), **schema, **dict(backend)
            )
            for uid, module in modules.items()
        }
        return Server(swarm(), backends, start=True, **options)

    return serve
