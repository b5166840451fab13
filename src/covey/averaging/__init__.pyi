# The package's names. lazy_loader reads this file when the package is imported.

from .averager import DecentralizedAverager as DecentralizedAverager
from .control import StepControl as StepControl
from .report import MemberReport as MemberReport
from .report import RoundReport as RoundReport
from .round.group import AveragingMode as AveragingMode
from .round.load_balancing import load_balance_peers as load_balance_peers
from .step import AveragingStage as AveragingStage

# For the API reference, which does not run the package.
__all__ = [
    "AveragingMode",
    "AveragingStage",
    "DecentralizedAverager",
    "MemberReport",
    "RoundReport",
    "StepControl",
    "load_balance_peers",
]
