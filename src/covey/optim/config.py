"""The Optimizer's settings: checked once, and frozen. To add one, declare a field here or in `RunConfig`."""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import torch

from covey.averaging.membership.terms import Terms
from covey.compression import (
    AdaptiveCompressionBase,
    BFloat16Compression,
    CompressionBase,
    NoCompression,
    RoleAdaptiveCompression,
)
from covey.compression.registry import check_is_codec
from covey.optim.automatic import settings_for
from covey.optim.strategies import AverageGradients, Exchange, LocalUpdates, Strategy
from covey.run.changes import Amendments
from covey.run.config import Mode, RunConfig, check_positive, setting
from covey.utils.checks import check_count, check_fraction


def conflict(one: str, other: str, reason: str) -> NoReturn:
    raise ValueError(f"{one} conflicts with {other}: {reason}")


def _check_strategy(name: str, strategy: object) -> Strategy:
    if not isinstance(strategy, Strategy):
        raise TypeError(f'{name} must be a Strategy such as covey.optim.DiLoCo(), or "auto", not {strategy!r}')
    check_count("rounds_per_epoch", strategy.rounds_per_epoch)
    return copy.copy(strategy)


def _check_decay(name: str, decay: object) -> float:
    if (share := check_fraction(name, decay)) == 1:
        raise ValueError(f"{name} must be below 1, or the average would never move")
    return share


def check_statistics(name: str, names: Sequence[str]) -> tuple[str, ...]:
    listed = tuple(names)
    if isinstance(names, str) or not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{name} must be a list of names, such as ['exp_avg_sq'], not {names!r}")
    return listed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(RunConfig):
    """The settings that `Optimizer` takes as keyword arguments, and then shows as `config`. Times are in seconds.

    All peers of a run must have the same `strategy`, `target_batch_size`, `max_epochs`, `target_group_size`,
    `max_grad_norm`, `ema_decay`, `average_state_every`, `average_opt_statistics` and codecs of rounds. The rest are
    each peer's own choice. Two that contradict each other raise a `ValueError` that names both.
    """

    strategy: Strategy = setting(AverageGradients(), _check_strategy)
    """What the peers exchange, and what they do with the result. With "auto", the run chooses by its links."""
    max_grad_norm: float | None = setting(None, check_positive, compared=True)
    """Clip the swarm's mean gradient to this norm. With local steps, it clips each step's own."""
    grad_compression: CompressionBase = setting(NoCompression(), check_is_codec, compared=True)
    """The codec of gradients, and of a strategy's updates."""
    state_averaging_compression: CompressionBase = setting(NoCompression(), check_is_codec, compared=True)
    """The codec of weights that are averaged."""
    load_state_compression: CompressionBase = setting(NoCompression(), check_is_codec)
    """The codec in which this peer serves its weights to joiners. Unless it is a selector, statistics go as bf16."""
    ema_decay: float | None = setting(None, _check_decay, compared=True)
    """Keep a moving average of the shared weights, which keeps this share of its value in each epoch."""
    average_opt_statistics: Sequence[str] = setting((), check_statistics, compared=True)
    """Statistics of the optimizer, such as "exp_avg_sq", that are averaged whenever the weights are."""
    use_all_links: bool = True
    """Let each machine of a site carry a share of its traffic with the swarm. Each then listens on one more port."""

    offload_optimizer: bool | None = None
    """Step on fp32 copies on the CPU, for which `optimizer` must be a function. It is automatic with a delayed step,
    and for local steps on a 16-bit model."""
    delay_grad_averaging: bool = False
    """Run the round while the next epoch's batches are computed. A later step applies it, at the latest when that
    epoch is due."""
    predict_weights: bool = True
    """While a round or an update is delayed, give the model a guess at its result, so that gradients are not stale.
    It costs a trial step of the optimizer in each epoch."""
    delay_optimizer_step: bool | None = None
    """Run the update in the background too. By default it follows `delay_grad_averaging`, if offloading is possible."""
    delay_state_averaging: bool | None = None
    """Average weights in the background, and keep the progress made meanwhile. It is the default in delayed modes."""
    reuse_grad_buffers: bool = False
    """Let gradients add up in `.grad`, which saves a copy in the modes that offload, delay or compress. Do not zero
    them. Batches then count equally, whatever their sizes."""
    accumulate_grads_on: torch.device | str | None = None
    """Where gradients add up. The default is the parameters' device."""

    @property
    def delays_local_step(self) -> bool:
        return bool(self.delay_optimizer_step) and self.mode.takes_local_steps

    @property
    def round_codec(self) -> CompressionBase:
        sends_weights = self.mode.takes_local_steps and not self._has_grad_codec
        return self.state_averaging_compression if sends_weights else self.grad_compression

    @functools.cached_property
    def download_codec(self) -> CompressionBase:
        """Most lossy codecs turn Adam's smallest second moments into zeros, on which it takes huge steps."""
        codec = self.load_state_compression
        if type(codec) is NoCompression or isinstance(codec, AdaptiveCompressionBase):
            return codec
        return RoleAdaptiveCompression(parameter=codec, optimizer=BFloat16Compression())

    def terms(self) -> Terms:
        return [("the strategy", repr("auto" if self.mode.is_automatic else self.strategy)), *super().terms()]

    def amended(self, amendments: Amendments) -> "Config":
        """With the run's changes."""
        config = dataclasses.replace(self, **amendments.settings) if amendments.settings else self  # type: ignore[arg-type]
        if (choice := amendments.layout.choice) and (settings := settings_for(choice)[0]):
            config = dataclasses.replace(config, **settings)
            return dataclasses.replace(config, mode=_mode_of(config, is_automatic=True))
        return config

    def check_exchanges(self, exchanges: Sequence[Exchange]) -> Sequence[Exchange]:
        if not exchanges or len(exchanges) % self.mode.rounds_per_epoch:
            raise ValueError(f"{self.strategy!r} must return exchanges from start(), rounds_per_epoch for each epoch")
        if self._has_grad_codec and all(exchange.gather or exchange.codec for exchange in exchanges):
            conflict("grad_compression", _name_of(self.strategy), "that strategy encodes its updates itself")
        return exchanges

    @property
    def _has_grad_codec(self) -> bool:
        return type(self.grad_compression) is not NoCompression


SETTINGS = {field.name: field.default for field in dataclasses.fields(Config) if field.name != "mode"}
_OBJECTS = {name for name, default in SETTINGS.items() if isinstance(default, Strategy | CompressionBase)}  # Or None.

# The arguments that exist only for Hivemind's programs, with their defaults. `_translate` turns them into settings.
HIVEMIND_ARGUMENTS = {
    "use_local_updates": False,
    "grad_averager_factory": None,
    "averager_opts": None,
    "tracker_opts": None,
}
# Within `averager_opts`, `tracker_opts` and a factory's keywords, a setting may stand unless it is `_OWN_ONLY`.
_OWN_ONLY = {"run_id", "strategy", "target_batch_size", "max_epochs"}
_RENAMED = {"min_matchmaking_time": "matchmaking_time", "state_compression": "load_state_compression"}
_WITHOUT_EFFECT = {  # Peers push their progress to each other, and covey starts no process.
    *("min_refresh_period", "max_refresh_period", "default_refresh_period", "metadata_expiration"),
    *("expected_drift_peers", "expected_drift_rate", "daemon", "tensor_infos"),
}
_CHOSEN_AUTOMATICALLY = (
    *("grad_compression", "delay_grad_averaging", "delay_optimizer_step"),
    *("reuse_grad_buffers", "accumulate_grads_on"),
)
_REFUSED = {  # Unless they have this value.
    "averaging_alpha": (1, "its peers must all take the whole mean"),
    "initial_group_bits": ("", "it assigns rotating groups itself; set target_group_size"),
}


def configure(arguments: Mapping[str, Any], *, can_offload: bool, has_narrow_weights: bool) -> Config:
    """Check the Optimizer's keyword arguments, and work out the settings that depend on others."""
    settings, chosen_by = _translate(dict(arguments))
    if unknown := sorted(settings.keys() - SETTINGS.keys()):
        raise TypeError(f"Optimizer() got an unexpected keyword argument {unknown[0]!r}")
    if is_automatic := isinstance(settings["strategy"], str) and settings["strategy"] == "auto":
        _check_automatic(settings)
        settings["strategy"] = None
    config = Config(**{name: value for name, value in settings.items() if value is not None or name not in _OBJECTS})
    strategy = config.strategy
    if isinstance(strategy, LocalUpdates):  # The settings about averaging weights hold for it too.
        strategy.overlaps |= bool(config.delay_state_averaging)
        if strategy.every != 1 and config.average_state_every not in (1, strategy.every):
            conflict("average_state_every", repr(strategy), "each says how often weights are averaged")
        strategy.every = max(strategy.every, config.average_state_every)
    _check_combination(config, chosen_by or _name_of(strategy))

    may_offload, delays_step = can_offload and config.offload_optimizer is not False, config.delay_optimizer_step
    delays_step = config.delay_grad_averaging and may_offload if delays_step is None else delays_step
    # A local step, on one batch at a small rate, is mostly below what 16 bits can add to a weight.
    needs_wide_weights = may_offload and (strategy.takes_local_steps or is_automatic) and has_narrow_weights
    offloads = bool(config.offload_optimizer or delays_step or needs_wide_weights)
    if offloads and not may_offload:
        asked = "offload_optimizer=True" if config.offload_optimizer else "delay_optimizer_step=True"
        other = "offload_optimizer=False" if can_offload else "an optimizer instance"
        conflict(asked, other, "the optimizer must step on a copy of the weights, so pass a function that makes it")
    config = dataclasses.replace(config, offload_optimizer=offloads, delay_optimizer_step=delays_step)
    return dataclasses.replace(config, mode=_mode_of(config, is_automatic=is_automatic))


def _mode_of(config: Config, *, is_automatic: bool) -> Mode:
    strategy = config.strategy
    mode = Mode(
        inner_steps=strategy.inner_steps,
        rounds_per_epoch=strategy.rounds_per_epoch,
        takes_local_steps=strategy.takes_local_steps,
        delays_round=strategy.overlaps or config.delay_grad_averaging,
        delays_update=bool(config.delay_optimizer_step) and not strategy.takes_local_steps,
        is_automatic=is_automatic,
    )
    delays_weights = mode.overlaps if config.delay_state_averaging is None else config.delay_state_averaging
    return dataclasses.replace(mode, delays_weights=delays_weights)


def _check_automatic(settings: Mapping[str, Any]) -> None:
    for name in _CHOSEN_AUTOMATICALLY:
        if settings.get(name) not in (None, False) and type(settings[name]) is not NoCompression:
            conflict(name, 'strategy="auto"', "the run chooses its mode itself, and this would rule some out")


def _check_combination(config: Config, chosen_by: str) -> None:
    strategy = config.strategy
    if strategy.inner_steps is None and config.target_batch_size is None:
        raise TypeError("pass target_batch_size, the samples of an epoch, or a strategy that has inner_steps")
    if strategy.inner_steps is not None:
        if not strategy.takes_local_steps:
            raise ValueError(f"{strategy!r} has inner_steps, so it must set takes_local_steps")
        if config.target_batch_size is not None:
            conflict("target_batch_size", chosen_by, "its epochs end after inner_steps; leave the target out")
        if config.delay_optimizer_step:
            conflict("delay_optimizer_step=True", chosen_by, "each inner step needs the result of the last")
    for name in ("reuse_grad_buffers", "delay_grad_averaging", "accumulate_grads_on"):
        if strategy.takes_local_steps and (value := getattr(config, name)) is not None and value is not False:
            conflict(name, chosen_by, "with local steps, gradients are neither accumulated nor averaged")
    if isinstance(strategy, LocalUpdates) and config._has_grad_codec:
        conflict("grad_compression", chosen_by, "no gradients travel; use state_averaging_compression")
    if config.reuse_grad_buffers and config.accumulate_grads_on is not None:
        conflict("reuse_grad_buffers=True", "accumulate_grads_on", "each says where gradients add up")


def _translate(settings: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
    """Return covey's own settings, and the name of any of Hivemind's arguments that has chosen the strategy."""
    uses_local_updates, factory, *groups = (settings.pop(name, None) for name in HIVEMIND_ARGUMENTS)
    choices = {} if settings.get("strategy") is None else {_name_of(settings["strategy"]): settings["strategy"]}
    if uses_local_updates:
        choices["use_local_updates=True"] = LocalUpdates(delayed=settings.get("delay_state_averaging") is not False)
    if factory is not None:
        kind, keywords = (factory.func, factory.keywords) if isinstance(factory, functools.partial) else (factory, {})
        as_strategy = getattr(kind, "__dict__", {}).get("_as_strategy")  # Not a subclass, whose code would never run.
        if as_strategy is None:
            raise TypeError(
                "grad_averager_factory must be GradientAverager or PowerSGDGradientAverager, or a functools.partial of "
                f"one, not {factory!r}; for a method of your own, pass a covey.optim.Strategy as strategy"
            )
        groups.append(keywords := dict(keywords))
        choices["grad_averager_factory"] = as_strategy(keywords)
    if len(choices) > 1:
        first, second, *_ = choices
        conflict(first, second, "each chooses what peers exchange")
    chosen_by, settings["strategy"] = next(iter(choices.items()), (None, None))

    for name, value in (item for options in groups for item in (options or {}).items()):
        if name in _OWN_ONLY:
            raise TypeError(f"{name} is an argument of the Optimizer itself, not an option of an averager or a tracker")
        if name in _REFUSED and value not in (None, _REFUSED[name][0]):
            conflict(name, "the Optimizer", _REFUSED[name][1])
        elif name == "compression" and value is not None:  # An averager's is that of whatever the peers exchange.
            sends_weights = isinstance(settings["strategy"], LocalUpdates)
            own = "state_averaging_compression" if sends_weights else "grad_compression"
            if settings.get(own) is not None:
                conflict(own, "averager_opts or the factory's compression", "each chooses the codec of the rounds")
            settings[own] = check_is_codec(name, value)
        elif name not in {*_WITHOUT_EFFECT, *_REFUSED, "compression"}:
            settings[_RENAMED.get(name, name)] = value
    return settings, chosen_by


def _name_of(strategy: object) -> str:
    return f"strategy={type(strategy).__name__}"
