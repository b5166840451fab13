"""One stage's module, optimizer and gradients, and how they are copied and restored."""

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import torch

from covey.averaging.membership.terms import Terms, digest_of, first_difference
from covey.averaging.state.snapshots import CopiedState, spooled_copies
from covey.averaging.tensors.layout import Rule, segment_of
from covey.averaging.tensors.source import TensorSource, describe_tensor
from covey.checkpoint.export import Packaging
from covey.compression import TensorRole
from covey.compression.raw import hash_tensors
from covey.errors import MismatchError, StateError
from covey.optim.config import Config
from covey.optim.strategies import Exchange
from covey.optim.training.amender import Amender
from covey.optim.training.gradients import Gradients
from covey.optim.training.inner_optimizer import OptimizerSpec
from covey.optim.training.payload import exchange_segment
from covey.optim.training.schedule import SchedulerSpec
from covey.optim.training.state import ModelSpec, TrainingState
from covey.pipeline.reports import Commit, Counted
from covey.pipeline.split import Split
from covey.run.screening import PLAUSIBLE_BUFFERS, PLAUSIBLE_GRADIENT, Measures, amount, floored
from covey.tensors.copies import wide_copy
from covey.tensors.names import plain_name
from covey.tensors.norms import all_finite, is_finite, norm_of
from covey.tensors.transfer import copy_all


class Recipe(NamedTuple):
    """What all stages are made from."""

    split: Split
    optimizer: OptimizerSpec
    scheduler: SchedulerSpec | None
    config: Config


class Stage:
    """Workers copy its state for other peers while they hold `lock`."""

    def __init__(self, recipe: Recipe, index: int) -> None:
        self.index, self.split, self.lock = index, recipe.split, threading.RLock()
        self.module = module = recipe.split.factories[index]()
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"the function for stage {index} returned a {type(module).__name__}, not a module")
        self.device = next((tensor.device for tensor in (*module.parameters(), *module.buffers())), torch.device("cpu"))
        spec = ModelSpec(recipe.optimizer, None, recipe.scheduler, module)
        self._is_trained = any(parameter.requires_grad for parameter in module.parameters())
        if not self._is_trained:  # It still has an epoch and a name.
            spec = ModelSpec(torch.optim.SGD, [torch.nn.Parameter(torch.zeros(1, device="cpu"))], None, module)
        self.state = state = TrainingState(spec, offload=bool(recipe.config.offload_optimizer))
        state.check_not_sharded()
        if state.is_schedule_free or state.sparse:
            raise ValueError(f"stage {index} has a schedule-free or sparse optimizer, which a pipeline cannot train")
        self.amender = Amender(recipe.config, state, lambda layout: None)
        self.gradients = Gradients(state.parameters.values(), reuse_buffers=False, device=None, in_place=True)
        self._means = dict(zip(state.parameters, self.gradients.means, strict=True))
        self._is_narrow = any(own.dtype != self._means[name].dtype for name, own in state.parameters.items())
        self._usual_samples, self._samples_in_grads = 1.0, 0
        self.ties = {number: tie[index] for number, tie in enumerate(recipe.split.tied) if index in tie}
        if absent := sorted(set(self.ties.values()) - state.parameters.keys() - state.frozen.keys()):
            raise ValueError(f"tied names {absent[0]!r} in stage {index}, which has no such parameter")
        # Masks of -inf and the like are constants, and could not be told from broken values.
        self._buffers = {name: wide_copy(own) for name, own in state.buffers.items() if is_finite(own)}
        self._staged_buffers = {name: buffer.clone() for name, buffer in self._buffers.items()}
        self.source, self.tie_sources = self._make_sources(recipe.config)
        self.terms: Terms = []
        self.terms_digest, self.counted = b"", Counted()

    def _make_sources(self, config: Config) -> tuple[TensorSource, dict[int, TensorSource]]:
        def gradients(names: Sequence[str]) -> Any:
            exchange = Exchange({name: self._means[name] for name in names})
            return exchange_segment(exchange, config.grad_compression, TensorRole.GRADIENT)

        floats = {name: buffer for name, buffer in self._staged_buffers.items() if buffer.is_floating_point()}
        integers = {name: buffer for name, buffer in self._staged_buffers.items() if name not in floats}
        segments = [
            gradients([name for name in self._means if name not in self.ties.values()]),
            segment_of("used flags", {"all": self.gradients.used_flags}, rule=Rule.MAXIMUM),
            segment_of("buffer", floats, keeps_agreed=True),
            segment_of("integer buffer", integers, rule=Rule.MAXIMUM),
        ]
        tied = {number: TensorSource([gradients([name])]) for number, name in self.ties.items() if name in self._means}
        return TensorSource(segments), tied

    @torch.no_grad()
    def note_start(self) -> None:
        """Until the run has begun, the program may load weights into the module."""
        with self.lock:
            self.state.take_model_weights()
            self._keep_buffers()
            self.terms = self.state.terms()
            self.terms_digest = digest_of(self.terms)

    def fingerprints(self) -> tuple[bytes, dict[int, bytes]]:
        """Of the whole, and of each tied parameter."""
        tied = {
            number: hash_tensors([self._tied(number)]) + bytes([number in self.tie_sources]) for number in self.ties
        }
        return hash_tensors([*self.state.trained.values(), *self._buffers.values()]), tied

    # One attempt, in order.

    @torch.no_grad()
    def begin(self, usual_samples: float) -> None:
        """A microbatch's loss is to be weighted by its samples over these."""
        self._usual_samples = usual_samples
        self.gradients.clear()
        self._clear_grads()
        self.restore_buffers()

    def weight_of(self, samples: int) -> float:
        return samples / self._usual_samples

    def count_microbatch(self, samples: int) -> None:
        """Autograd adds gradients up fastest, but in 16 bits it would lose the small ones."""
        self._samples_in_grads += samples
        if self._is_narrow:
            self._collect_grads()

    def _collect_grads(self) -> None:
        if self._samples_in_grads:
            self.gradients.accumulate(self._samples_in_grads, self.weight_of(self._samples_in_grads))
        self._clear_grads()

    def _clear_grads(self) -> None:
        self._samples_in_grads = 0
        for parameter in self.state.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def set_aside(self) -> None:
        self._collect_grads()
        self.gradients.set_aside()
        live = self.state.buffers
        copy_all(self._staged_buffers.values(), [live[name] for name in self._staged_buffers])
        self.restore_buffers()
        for source in (self.source, *self.tie_sources.values()):
            source.follow_caller()

    @torch.no_grad()
    def measures(self, loss: float) -> Measures:
        """Of what is set aside. A stage that trains nothing can only show the mean `loss` of its microbatches."""
        gradient = norm_of(self._means.values()) if self._is_trained else abs(loss)
        buffers = norm_of(self._staged_buffers.values())
        return Measures(amount(floored(gradient, PLAUSIBLE_GRADIENT)), amount(floored(buffers, PLAUSIBLE_BUFFERS)))

    @torch.no_grad()
    def squared_norm(self) -> float:
        """After the rounds. A tied gradient is the sum of its stages' means, and counts in the first of them."""
        places, elsewhere = list(self._means), set()
        for number in self.tie_sources:
            tie, name = self.split.tied[number], self.ties[number]
            self._means[name].mul_(len(tie))
            self.gradients.used_flags[places.index(name)] = 1
            elsewhere |= {name} if min(tie) < self.index else set()
        norm = norm_of(mean for name, mean in self._means.items() if name not in elsewhere)
        return norm * norm if all_finite(self._staged_buffers.values()) else math.inf

    @torch.no_grad()
    def step(self, commit: Commit) -> None:
        state = self.state
        self.amender.agree(commit.changes, 1)
        if (limit := self.amender.config.max_grad_norm) and commit.norm + 1e-6 > limit:
            for mean in self._means.values():
                mean.mul_(limit / (commit.norm + 1e-6))
        with self.gradients.installed(list(state.trained.values())):
            state.step(None)
        state.update_model()
        state.advance()
        copy_all(self._buffers.values(), self._staged_buffers.values())
        self.restore_buffers()
        self.counted = self.counted.after(commit)
        self.amender.apply_due()

    @torch.no_grad()
    def restore_buffers(self) -> None:
        live = self.state.buffers
        copy_all([live[name] for name in self._buffers], self._buffers.values())

    # For other peers, and for files.

    def content(self, *, resumable: bool, frozen: bool) -> dict[str, Any]:
        """Copies, in the form of a checkpoint. If it is not `resumable`, it serves only for an export."""
        state, prefix = self.state, self._prefix
        own = {name for name, _ in self.module.named_parameters()}
        repeated = {name for number, name in self.ties.items() if min(self.split.tied[number]) < self.index}
        own -= repeated if self.split.keeps_names else set()  # The whole model ties them itself.
        tensors = {name: t for name, t in (state.parameters | (state.frozen if frozen else {})).items() if name in own}
        tensors |= {name: self._buffers.get(name, live).to(live.dtype) for name, live in state.buffers.items()}
        copied = state.export(None, self._buffers) if resumable else CopiedState(None, [], ())
        # A weight that the optimizer steps as it is stands once.
        same = {
            name: copy
            for name, copy in zip(state.trained, copied.tensors, strict=False)
            if name in tensors and copy.dtype == tensors[name].dtype
        }
        others = [name for name in tensors if name not in same]
        copies = same | dict(zip(others, spooled_copies([tensors[name] for name in others]), strict=True))
        names = {id(copy): prefix + plain_name(name) for name, copy in same.items()}
        part = {
            "terms": [list(term) for term in self.terms],
            "metadata": copied.metadata,
            "counted": [list(pair) for pair in self.counted.attempts],
            "tensors": [names.get(id(copy), copy) for copy in copied.tensors],
        }
        packaging = Packaging.of(self.module)
        return {
            "model": {prefix + plain_name(name): copies[name] for name in tensors},
            "frozen": {prefix + plain_name(name): "" for name in state.frozen if name in own},
            "packaging": {"config": packaging.config, "adapter": packaging.adapter},
            "stages": {self.index: part if resumable else None},
        }

    def frozen_weights(self) -> dict[str, torch.Tensor]:
        """By their names in the whole model."""
        frozen = self.state.frozen
        return {self._prefix + plain_name(name): own for name, own in self.module.named_parameters() if name in frozen}

    @property
    def _prefix(self) -> str:
        return "" if self.split.keeps_names else f"{self.index}."

    def restore(self, content: Mapping[str, Any]) -> None:
        """Take all of it, or raise `StateError` and change nothing."""
        try:
            part = content["stages"][self.index]
            tensors = [content["model"][each] if isinstance(each, str) else each for each in part["tensors"]]
            terms = [(name, text) for name, text in part["terms"]]
            counted = msgspec.convert([part["counted"]], Counted)
        except (LookupError, TypeError, ValueError):
            raise StateError(f"it does not hold stage {self.index}") from None
        self.check_terms(terms, "the saved state")
        self.state.load(part["metadata"], tensors)
        self._keep_buffers(dict(zip(self.state.buffers, tensors[len(self.state.trained) :], strict=False)))
        self.counted = counted
        self.amender.note_loaded()

    def check_terms(self, terms: Terms, owner: str) -> None:
        if list(terms) != list(self.terms):
            raise MismatchError(
                f"this peer's stage {self.index} differs from that of {owner}: {first_difference(self.terms, terms)}. "
                "Build it as the run began, and alter a run with change()"
            )

    def tied_content(self, number: int) -> list[Any]:
        return [self._tied(number), number in self.tie_sources]

    @torch.no_grad()
    def restore_tied(self, number: int, content: Sequence[Any]) -> None:
        (theirs, is_trained), ours, tie = content, self._tied(number), self.split.tied[number]
        if (theirs.shape, theirs.dtype, is_trained) != (ours.shape, ours.dtype, number in self.tie_sources):
            kinds = [f"a {'trained' if flag else 'frozen'}" for flag in (number in self.tie_sources, is_trained)]
            raise MismatchError(
                f"{tie[self.index]} of stage {self.index} is {kinds[0]} {describe_tensor(ours)}, and is tied to "
                f"{tie[min(tie)]} of stage {min(tie)}, which is {kinds[1]} {describe_tensor(theirs)}"
            )
        copy_all([ours], [theirs])
        self.state.update_model()

    def _tied(self, number: int) -> torch.Tensor:
        return (self.state.frozen | self.state.trained)[self.ties[number]].detach()

    def _keep_buffers(self, values: Mapping[str, torch.Tensor] | None = None) -> None:
        values = values or self.state.buffers
        copy_all(self._buffers.values(), [values[name].detach() for name in self._buffers])
