"""Train one PyTorch model on a swarm of unreliable machines, or on a cluster.

Names load on first use, so that a program which needs only the DHT never imports torch.
"""

from typing import TYPE_CHECKING

from covey.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from covey import cluster, data, moe
    from covey.averaging.averager import DecentralizedAverager
    from covey.compression import (
        AdaptiveCompressionBase,
        BFloat16Compression,
        Blockwise4BitQuantization,
        BlockwiseQuantization,
        CompressionBase,
        CompressionInfo,
        CompressionType,
        Float16Compression,
        MinMax8BitQuantization,
        NoCompression,
        PerTensorCompression,
        Quantile8BitQuantization,
        RoleAdaptiveCompression,
        ScaledFloat16Compression,
        SizeAdaptiveCompression,
        TensorDescriptor,
        TensorRole,
        Uniform8BitQuantization,
        deserialize_torch_tensor,
        register_compression,
        serialize_torch_tensor,
    )
    from covey.dht import DHT
    from covey.errors import CoveyError
    from covey.moe import (
        ModuleBackend,
        RemoteExpert,
        RemoteMixtureOfExperts,
        RemoteSwitchMixtureOfExperts,
        Server,
        register_expert_class,
    )
    from covey.net import Limits, Multiaddr, PeerID
    from covey.optim.optimizer import Optimizer
    from covey.optim.scaler import GradScaler
    from covey.utils import Future, PerformanceEMA, ValueWithExpiration, get_dht_time, get_logger

__version__ = "0.1.0"

__all__ = [
    "DHT",
    "AdaptiveCompressionBase",
    "BFloat16Compression",
    "Blockwise4BitQuantization",
    "BlockwiseQuantization",
    "CompressionBase",
    "CompressionInfo",
    "CompressionType",
    "CoveyError",
    "DecentralizedAverager",
    "Float16Compression",
    "Future",
    "GradScaler",
    "Limits",
    "MinMax8BitQuantization",
    "ModuleBackend",
    "Multiaddr",
    "NoCompression",
    "Optimizer",
    "PeerID",
    "PerTensorCompression",
    "PerformanceEMA",
    "Quantile8BitQuantization",
    "RemoteExpert",
    "RemoteMixtureOfExperts",
    "RemoteSwitchMixtureOfExperts",
    "RoleAdaptiveCompression",
    "ScaledFloat16Compression",
    "Server",
    "SizeAdaptiveCompression",
    "TensorDescriptor",
    "TensorRole",
    "Uniform8BitQuantization",
    "ValueWithExpiration",
    "__version__",
    "cluster",
    "data",
    "deserialize_torch_tensor",
    "get_dht_time",
    "get_logger",
    "moe",
    "register_compression",
    "register_expert_class",
    "serialize_torch_tensor",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "averaging": ["DecentralizedAverager"],
        "cluster": [],
        "compression": [
            "AdaptiveCompressionBase",
            "BFloat16Compression",
            "Blockwise4BitQuantization",
            "BlockwiseQuantization",
            "CompressionBase",
            "CompressionInfo",
            "CompressionType",
            "Float16Compression",
            "MinMax8BitQuantization",
            "NoCompression",
            "PerTensorCompression",
            "Quantile8BitQuantization",
            "RoleAdaptiveCompression",
            "ScaledFloat16Compression",
            "SizeAdaptiveCompression",
            "TensorDescriptor",
            "TensorRole",
            "Uniform8BitQuantization",
            "deserialize_torch_tensor",
            "register_compression",
            "serialize_torch_tensor",
        ],
        "data": [],
        "dht": ["DHT"],
        "errors": ["CoveyError"],
        "moe": [
            "ModuleBackend",
            "RemoteExpert",
            "RemoteMixtureOfExperts",
            "RemoteSwitchMixtureOfExperts",
            "Server",
            "register_expert_class",
        ],
        "net": ["Limits", "Multiaddr", "PeerID"],
        "optim": ["GradScaler", "Optimizer"],
        "utils": ["Future", "PerformanceEMA", "ValueWithExpiration", "get_dht_time", "get_logger"],
    },
)
