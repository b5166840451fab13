"""Train one PyTorch model on a swarm of unreliable machines, or on a cluster.

Names load on first use, so that a program which needs only the DHT never imports torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)

# `from covey import *` must not replace a program's own `dht`, `net` or `optim`.
_UNLISTED = {"averaging", "compression", "dht", "errors", "follow", "net", "optim", "pipeline", "utils"}
__all__ = ["__version__", *(name for name in _names if name not in _UNLISTED)]
