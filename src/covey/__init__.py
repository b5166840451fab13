"""Train one PyTorch model on a swarm of unreliable machines.

Names load on first use, so that a program which needs only the DHT never imports torch.
"""

from typing import TYPE_CHECKING

from covey.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from covey.averaging.averager import DecentralizedAverager
    from covey.compression import Float16Compression, NoCompression
    from covey.dht import DHT
    from covey.errors import CoveyError
    from covey.net import Limits, Multiaddr, PeerID
    from covey.optim.optimizer import Optimizer
    from covey.utils import Future, PerformanceEMA, ValueWithExpiration, get_dht_time, get_logger

__version__ = "0.1.0"

__all__ = [
    "DHT",
    "CoveyError",
    "DecentralizedAverager",
    "Float16Compression",
    "Future",
    "Limits",
    "Multiaddr",
    "NoCompression",
    "Optimizer",
    "PeerID",
    "PerformanceEMA",
    "ValueWithExpiration",
    "__version__",
    "get_dht_time",
    "get_logger",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "averaging": ["DecentralizedAverager"],
        "compression": ["Float16Compression", "NoCompression"],
        "dht": ["DHT"],
        "errors": ["CoveyError"],
        "net": ["Limits", "Multiaddr", "PeerID"],
        "optim": ["Optimizer"],
        "utils": ["Future", "PerformanceEMA", "ValueWithExpiration", "get_dht_time", "get_logger"],
    },
)
