"""How an engine works, apart from its algorithm. Variables give the defaults, so that `covey run` can set them."""

import dataclasses
from collections.abc import Sequence

from covey.utils import environment
from covey.utils.checks import check_amount, check_count
from covey.utils.extras import import_extra

MIB = 1 << 20
_DEFAULT_BUCKET_BYTES = 10 * MIB
_MOST_STREAMS = 64  # NCCL's limit.


@dataclasses.dataclass(frozen=True)
class Autotune:
    """How much effort to spend on the search for the fastest buckets. It needs the `autotune` extra.

    The first rank times its steps, from the forward pass to the end of the exchange. After the warm-up, it sorts the
    tensors by when their gradients became ready. Optuna then proposes bucket sizes, in powers of two from 1 KiB to the
    whole model. If there are several nodes and one of them has several ranks, it also proposes whether to be
    hierarchical. The three best settings are timed twice more, and the winner stays. Decisions travel over the model's
    own group, so all ranks switch on the same step.

    `model.inner.autotuner` shows the progress, as `plan`, `is_done` and, on the first rank, `trials`.

    Attributes:
        max_samples: The most settings to try. Those that give the same buckets are timed once.
        warmup_steps: The steps before the search begins.
        sample_steps: The fewest steps for which a setting is timed.
        sample_seconds: For about how long a setting is timed.
    """

    max_samples: int = 60
    warmup_steps: int = 5
    sample_steps: int = 5
    sample_seconds: float = 2.0

    def __post_init__(self) -> None:
        for name in ("max_samples", "warmup_steps", "sample_steps"):
            check_count(name, getattr(self, name))
        check_amount("sample_seconds", self.sample_seconds)


@dataclasses.dataclass(frozen=True)
class Options:
    bucket_limits: tuple[int, ...]
    flatten: bool
    init_sync: bool
    buffers_at_start: bool
    buffers_each_step: bool
    static_graph: bool
    overlap: bool | None
    deterministic: bool
    streams: int
    autotune: Autotune | None
    telemetry: bool = dataclasses.field(repr=False)  # The ranks may differ in this alone.

    @classmethod
    def choose(
        cls,
        *,
        flatten: bool = True,
        bucket_cap_mb: float | None = None,
        bucket_cap_mb_list: Sequence[float] | None = None,
        init_sync: bool = True,
        broadcast_buffers: bool | None = None,
        forward_sync_buffers: bool | None = None,
        static_graph: bool = False,
        overlap: bool | None = None,
        deterministic: bool | None = None,
        streams: int | None = None,
        autotune: Autotune | bool | None = None,
        telemetry: bool | None = None,
    ) -> "Options":
        if bucket_cap_mb_list:
            limits = tuple(map(_bytes_of, bucket_cap_mb_list))
        elif bucket_cap_mb is None:
            limits = limits_for(environment.number("COVEY_DEFAULT_BUCKET_SIZE", _DEFAULT_BUCKET_BYTES, minimum=1))
        else:
            limits = limits_for(_bytes_of(bucket_cap_mb))
        streams = environment.number("COVEY_STREAMS", 1, minimum=1) if streams is None else streams
        if check_count("streams", streams) > _MOST_STREAMS:
            raise ValueError(f"streams must be at most {_MOST_STREAMS}, not {streams}")
        deterministic = environment.switch("COVEY_DETERMINISTIC") if deterministic is None else deterministic
        autotune = environment.switch("COVEY_AUTOTUNE") if autotune is None else autotune
        if deterministic and autotune:
            raise ValueError("deterministic excludes autotune, whose choices follow the clock")
        if autotune:
            import_extra("optuna", "autotune")  # Now, and not on one rank after the warm-up.
        has_buffers = broadcast_buffers is not False
        return cls(
            bucket_limits=limits,
            flatten=flatten,
            init_sync=init_sync,
            buffers_at_start=has_buffers or forward_sync_buffers is not None,
            buffers_each_step=has_buffers if forward_sync_buffers is None else forward_sync_buffers,
            static_graph=static_graph,
            overlap=overlap,
            deterministic=deterministic,
            streams=streams,
            autotune=autotune if isinstance(autotune, Autotune) else Autotune() if autotune else None,
            telemetry=environment.switch("COVEY_TELEMETRY") if telemetry is None else telemetry,
        )

    def describe(self) -> list[str]:
        return [f"{f.name}={getattr(self, f.name)}" for f in dataclasses.fields(self) if f.repr]


def limits_for(bucket_bytes: int) -> tuple[int, ...]:
    """The first bucket is small, so that the link gets work early in a backward pass."""
    return min(bucket_bytes, MIB), bucket_bytes


def _bytes_of(megabytes: float) -> int:
    return round(check_amount("bucket_cap_mb", megabytes) * MIB)
