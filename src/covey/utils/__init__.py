"""Small things that several packages need."""

from covey.utils.clock import ValueWithExpiration, get_dht_time
from covey.utils.concurrency.futures import Future
from covey.utils.logging import get_logger, use_covey_log_handler
from covey.utils.performance_ema import PerformanceEMA
from covey.utils.text import detect_encoding

__all__ = [
    "Future",
    "PerformanceEMA",
    "ValueWithExpiration",
    "detect_encoding",
    "get_dht_time",
    "get_logger",
    "use_covey_log_handler",
]
