"""Grouping, rounds and state sharing. The protocol modules load without torch, so names are imported on first use."""

from typing import TYPE_CHECKING

from covey.utils.lazy import lazy_exports

if TYPE_CHECKING:
    from covey.averaging.averager import DecentralizedAverager
    from covey.averaging.control import StepControl
    from covey.averaging.report import MemberReport, RoundReport
    from covey.averaging.round.group import AveragingMode
    from covey.averaging.round.load_balancing import load_balance_peers
    from covey.averaging.step import AveragingStage

__all__ = [
    "AveragingMode",
    "AveragingStage",
    "DecentralizedAverager",
    "MemberReport",
    "RoundReport",
    "StepControl",
    "load_balance_peers",
]

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "averager": ["DecentralizedAverager"],
        "control": ["StepControl"],
        "round.group": ["AveragingMode"],
        "round.load_balancing": ["load_balance_peers"],
        "report": ["MemberReport", "RoundReport"],
        "step": ["AveragingStage"],
    },
)
