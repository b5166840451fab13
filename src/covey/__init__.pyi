# The package's names. lazy_loader reads this file when the package is imported.

from . import averaging as averaging
from . import cluster as cluster
from . import compression as compression
from . import data as data
from . import dht as dht
from . import errors as errors
from . import follow as follow
from . import moe as moe
from . import net as net
from . import optim as optim
from . import pipeline as pipeline
from . import utils as utils
from .averaging.averager import DecentralizedAverager as DecentralizedAverager
from .compression import AdaptiveCompressionBase as AdaptiveCompressionBase
from .compression import BFloat16Compression as BFloat16Compression
from .compression import Blockwise4BitQuantization as Blockwise4BitQuantization
from .compression import BlockwiseQuantization as BlockwiseQuantization
from .compression import CompressionBase as CompressionBase
from .compression import CompressionInfo as CompressionInfo
from .compression import CompressionType as CompressionType
from .compression import Float16Compression as Float16Compression
from .compression import MinMax8BitQuantization as MinMax8BitQuantization
from .compression import NoCompression as NoCompression
from .compression import PerTensorCompression as PerTensorCompression
from .compression import Quantile8BitQuantization as Quantile8BitQuantization
from .compression import RoleAdaptiveCompression as RoleAdaptiveCompression
from .compression import ScaledFloat16Compression as ScaledFloat16Compression
from .compression import SizeAdaptiveCompression as SizeAdaptiveCompression
from .compression import TensorDescriptor as TensorDescriptor
from .compression import TensorRole as TensorRole
from .compression import Uniform8BitQuantization as Uniform8BitQuantization
from .compression import deserialize_torch_tensor as deserialize_torch_tensor
from .compression import register_compression as register_compression
from .compression import serialize_torch_tensor as serialize_torch_tensor
from .dht import DHT as DHT
from .errors import CoveyError as CoveyError
from .follow import Follower as Follower
from .moe import ModuleBackend as ModuleBackend
from .moe import RemoteExpert as RemoteExpert
from .moe import RemoteMixtureOfExperts as RemoteMixtureOfExperts
from .moe import RemoteSwitchMixtureOfExperts as RemoteSwitchMixtureOfExperts
from .moe import Server as Server
from .moe import register_expert_class as register_expert_class
from .net import Limits as Limits
from .net import Multiaddr as Multiaddr
from .net import PeerID as PeerID
from .optim.optimizer import Optimizer as Optimizer
from .optim.scaler import GradScaler as GradScaler
from .pipeline import Pipeline as Pipeline
from .utils import Future as Future
from .utils import PerformanceEMA as PerformanceEMA
from .utils import ValueWithExpiration as ValueWithExpiration
from .utils import get_dht_time as get_dht_time
from .utils import get_logger as get_logger

__version__: str

# For the API reference, which does not run the package.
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
    "Follower",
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
    "Pipeline",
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
