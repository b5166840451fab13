"""Turns the Optimizer's switches into one consistent mode, or names the two that contradict each other."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from covey.averaging.arguments import check_codec
from covey.compression import (
    AdaptiveCompressionBase,
    BFloat16Compression,
    CompressionBase,
    NoCompression,
    RoleAdaptiveCompression,
)
from covey.optim.grad_averager import GradientAverager
from covey.optim.power_sgd_averager import PowerSGDGradientAverager
from covey.optim.strategies import AverageGradients, Exchange, LocalUpdates, PowerSGD, Strategy
from covey.utils.checks import check_amount, check_count


@dataclasses.dataclass(frozen=True, kw_only=True)
class Switches:
    """The arguments of `Optimizer` that depend on one another."""

    strategy: Strategy | None
    target_batch_size: int | None
    has_optimizer_factory: bool
    has_narrow_weights: bool
    offload_optimizer: bool | None
    delay_optimizer_step: bool | None
    delay_grad_averaging: bool
    delay_state_averaging: bool | None
    use_local_updates: bool
    reuse_grad_buffers: bool
    accumulate_grads_on: object
    average_state_every: int
    average_opt_statistics: Sequence[str]
    grad_averager_factory: Callable[..., Any] | None
    grad_compression: CompressionBase | None
    state_averaging_compression: CompressionBase | None
    averager_compression: CompressionBase | None
    max_grad_norm: float | None


class Mode:
    def __init__(self, switches: Switches) -> None:
        self._switches = switches
        self.target_batch_size = switches.target_batch_size
        if self.target_batch_size is not None:
            self.target_batch_size = check_count("target_batch_size", self.target_batch_size)
        self.average_state_every = check_count("average_state_every", switches.average_state_every)
        self.gradient_options: dict[str, Any] = {
            "reuse_grad_buffers": switches.reuse_grad_buffers,
            "accumulate_grads_on": switches.accumulate_grads_on,
        }
        self._chosen_by, strategy = self._choose_strategy()
        self.strategy = strategy = copy.copy(strategy)
        if isinstance(strategy, LocalUpdates):
            self._adjust_local_updates(strategy)
        self.description = repr(strategy)
        self.reuses_grad_buffers = bool(self.gradient_options["reuse_grad_buffers"])
        self.uses_local_updates = isinstance(strategy, LocalUpdates)
        self.statistics = switches.average_opt_statistics
        self.max_grad_norm = switches.max_grad_norm
        if self.max_grad_norm is not None:
            self.max_grad_norm = check_amount("max_grad_norm", self.max_grad_norm, allow_zero=False)
        self.grad_codec = self._choose_codec("grad_compression", is_main=not self.uses_local_updates)
        self.state_codec = self._choose_codec("state_averaging_compression", is_main=self.uses_local_updates)
        self.codec = self.state_codec if strategy.takes_local_steps and not self._has_grad_codec else self.grad_codec
        self._check_strategy()

        can_offload = switches.has_optimizer_factory and switches.offload_optimizer is not False
        delays_step = switches.delay_optimizer_step
        delays_step = switches.delay_grad_averaging and can_offload if delays_step is None else delays_step
        # A local step, on one batch at a small rate, is mostly below what 16 bits can add to a weight.
        needs_wide_weights = can_offload and strategy.takes_local_steps and switches.has_narrow_weights
        self.offloads = bool(switches.offload_optimizer or delays_step or needs_wide_weights)
        if self.offloads and not can_offload:
            asked = "offload_optimizer=True" if switches.offload_optimizer else "delay_optimizer_step=True"
            other = "offload_optimizer=False" if switches.has_optimizer_factory else "an optimizer instance"
            conflict(asked, other, "the optimizer must step on a copy of the weights, so pass a function that makes it")
        self.delays_round = strategy.overlaps or switches.delay_grad_averaging
        self.delays_update = delays_step and not strategy.takes_local_steps
        self.delays_local_step = delays_step and strategy.takes_local_steps
        delays_weights = switches.delay_state_averaging
        self.delays_weights = self.delays_round or self.delays_update if delays_weights is None else delays_weights

    def check_exchanges(self, exchanges: Sequence[Exchange]) -> Sequence[Exchange]:
        if not exchanges or len(exchanges) % self.strategy.rounds_per_epoch:
            raise ValueError(f"{self.description} must return exchanges from start(), rounds_per_epoch for each epoch")
        if self._has_grad_codec and all(exchange.gather or exchange.codec for exchange in exchanges):
            conflict("grad_compression", self._chosen_by, "that strategy encodes its updates itself")
        return exchanges

    @property
    def _has_grad_codec(self) -> bool:
        return type(self.grad_codec) is not NoCompression

    def _choose_codec(self, name: str, *, is_main: bool) -> CompressionBase:
        """An averager's `compression` is that of whatever the peers exchange."""
        own, general = getattr(self._switches, name), self._switches.averager_compression
        if not is_main or general is None:
            return check_codec(name, own)
        if own is not None:
            conflict(name, 'averager_opts["compression"]', "each chooses the codec of the rounds")
        return check_codec('averager_opts["compression"]', general)

    def _adjust_local_updates(self, strategy: LocalUpdates) -> None:
        """The switches about averaging weights hold however the strategy was chosen."""
        strategy.overlaps |= bool(self._switches.delay_state_averaging)
        if strategy.every == 1:
            strategy.every = self.average_state_every
        elif self.average_state_every not in (1, strategy.every):
            conflict("average_state_every", repr(strategy), "each says how often weights are averaged")

    def _choose_strategy(self) -> tuple[str, Strategy]:
        switches, choices = self._switches, dict[str, Strategy]()
        if switches.strategy is not None:
            if not isinstance(switches.strategy, Strategy):
                raise TypeError(f"strategy must be a Strategy such as covey.optim.DiLoCo(), not {switches.strategy!r}")
            choices[f"strategy={type(switches.strategy).__name__}"] = switches.strategy
        if switches.use_local_updates:
            is_delayed = switches.delay_state_averaging is not False
            choices["use_local_updates=True"] = LocalUpdates(self.average_state_every, delayed=is_delayed)
        if switches.grad_averager_factory is not None:
            choices["grad_averager_factory"] = self._read_factory(switches.grad_averager_factory)
        if len(choices) > 1:
            first, second, *_ = choices
            conflict(first, second, "each chooses what peers exchange")
        return next(iter(choices.items()), ("the default strategy", AverageGradients()))

    def _read_factory(self, factory: Callable[..., Any]) -> Strategy:
        kind = factory.func if isinstance(factory, functools.partial) else factory
        options = dict(factory.keywords) if isinstance(factory, functools.partial) else {}
        if kind is PowerSGDGradientAverager:
            rank, ratio = options.pop("averager_rank", None), options.pop("min_compression_ratio", 0.5)
            strategy: Strategy = PowerSGD(check_count("averager_rank", rank), min_compression_ratio=ratio)
        elif kind is GradientAverager:
            strategy = AverageGradients()
        else:
            raise TypeError(
                "grad_averager_factory must be GradientAverager or PowerSGDGradientAverager, or a functools.partial of "
                f"one, not {factory!r}; for a method of your own, pass a covey.optim.Strategy as strategy"
            )
        self.gradient_options |= options
        return strategy

    def _check_strategy(self) -> None:
        switches, strategy, chosen_by = self._switches, self.strategy, self._chosen_by
        check_count("rounds_per_epoch", strategy.rounds_per_epoch)
        if strategy.inner_steps is None and switches.target_batch_size is None:
            raise TypeError("pass target_batch_size, the samples of an epoch, or a strategy that has inner_steps")
        if strategy.inner_steps is not None:
            if not strategy.takes_local_steps:
                raise ValueError(f"{self.description} has inner_steps, so it must set takes_local_steps")
            if switches.target_batch_size is not None:
                conflict("target_batch_size", chosen_by, "its epochs end after inner_steps; leave the target out")
            if switches.delay_optimizer_step:
                conflict("delay_optimizer_step=True", chosen_by, "each inner step needs the result of the last")
        if strategy.takes_local_steps:
            for name in ("reuse_grad_buffers", "delay_grad_averaging", "accumulate_grads_on"):
                if (value := getattr(switches, name)) is not None and value is not False:
                    conflict(name, chosen_by, "with local steps, gradients are neither accumulated nor averaged")
        if self.uses_local_updates and self._has_grad_codec:
            conflict("grad_compression", chosen_by, "no gradients travel; use state_averaging_compression")
        if switches.reuse_grad_buffers and switches.accumulate_grads_on is not None:
            conflict("reuse_grad_buffers=True", "accumulate_grads_on", "each says where gradients add up")


def download_codec(codec: CompressionBase | None) -> CompressionBase:
    """Most lossy codecs turn Adam's smallest second moments into zeros, on which it takes huge steps. bf16 does not."""
    codec = check_codec("load_state_compression", codec)
    if type(codec) is NoCompression or isinstance(codec, AdaptiveCompressionBase):
        return codec
    return RoleAdaptiveCompression(parameter=codec, optimizer=BFloat16Compression())


def conflict(one: str, other: str, reason: str) -> None:
    raise ValueError(f"{one} conflicts with {other}: {reason}")
