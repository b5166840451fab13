"""The `BAGUA_*` variables: their getters, and what they mean to covey's engine."""

import socket
from typing import Any

from covey.cluster.options import MIB, Autotune
from covey.compat.notices import without
from covey.utils.checks import check_amount
from covey.utils.environment import number, switch, text

_NEEDLESS = {
    "autotune needs no server": "BAGUA_SERVICE_PORT BAGUA_AUTOTUNE_SERVER_WAIT_TIME BAGUA_REPORT_METRICS",
    "autotune warms up for a few steps, however long they take": "BAGUA_AUTOTUNE_WARMUP_TIME_S",
    "gloo and NCCL drive the parallel streams": "BAGUA_NET_IMPLEMENT BAGUA_NET_MIN_CHUNKSIZE",
}


def engine_options() -> dict[str, Any]:
    """Only those that are set, so that covey's own variables and defaults hold for the rest."""
    without({name: text(name) or None for names in _NEEDLESS.values() for name in names.split()}, _NEEDLESS)
    options: dict[str, Any] = {}
    if text("BAGUA_DEFAULT_BUCKET_SIZE"):
        options["bucket_cap_mb"] = get_default_bucket_size() / MIB
    if get_autotune_level():
        seconds = get_autotune_sampling_confidence_time_s()
        options["autotune"] = Autotune(max_samples=get_autotune_max_samples(), sample_seconds=seconds)
    return options


def get_master_addr() -> str:
    return text("MASTER_ADDR") or "127.0.0.1"


def get_default_bucket_size() -> int:
    return number("BAGUA_DEFAULT_BUCKET_SIZE", 10 * MIB, minimum=1)


def get_bagua_service_port() -> int:
    return number("BAGUA_SERVICE_PORT", -1)


def is_report_metrics_switch_on() -> bool:
    return switch("BAGUA_REPORT_METRICS")


def get_autotune_level() -> int:
    return number("BAGUA_AUTOTUNE", 0)


def get_autotune_max_samples() -> int:
    return number("BAGUA_AUTOTUNE_MAX_SAMPLES", 60, minimum=1)


def get_autotune_sampling_confidence_time_s() -> float:
    return _seconds("BAGUA_AUTOTUNE_SAMPLING_CONFIDENCE_TIME_S", 5.0)


def get_autotune_warmup_time_s() -> float:
    return _seconds("BAGUA_AUTOTUNE_WARMUP_TIME_S", 30.0)


def get_autotune_server_wait_time() -> int:
    return number("BAGUA_AUTOTUNE_SERVER_WAIT_TIME", 300)


def get_is_output_autotune_log() -> bool:
    return switch("BAGUA_IS_OUTPUT_AUTOTUNE_LOG")


def find_free_network_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def _seconds(name: str, default: float) -> float:
    try:
        return check_amount(name, float(text(name) or default))
    except ValueError:
        raise ValueError(f"the variable {name} must be a number of seconds, not {text(name)!r}") from None
