"""Steps the optimizer on each weight whose mean gradient has arrived, while the round carries the rest.

A worker does that on copies, so a round that fails leaves nothing to undo. The update takes over those copies whose
inputs have held, and steps the other weights as usual. Either way a weight gets the same bits.
"""

import collections
import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from covey.averaging.tensors.preview import Arrival, Preview
from covey.averaging.tensors.source import TensorSource
from covey.compression.raw import to_bytes
from covey.optim.training.chain import members_of
from covey.optim.training.inner_optimizer import clip_gradients, step_twin, twin_of
from covey.optim.training.state import TrainingState
from covey.utils.concurrency.futures import on_worker
from covey.utils.text import describe

logger = logging.getLogger(__name__)

MOST_COPIED_BYTES = 256 << 20
LEAST_WEIGHT_BYTES = 64 << 10  # A smaller one takes less time to step than a call of its own would.
# These treat each weight by itself, and keep all that they know in its state. A subclass may do neither.
_SEPARABLE = {
    "ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam", "RAdam", "RMSprop",
    "Rprop", "SGD",
}  # fmt: skip
_CLIPPING_EPSILON, _CLIPPING_MARGIN = 1e-6, 0.99  # torch adds the first to the norm. The second allows for rounding.


class _Weight(NamedTuple):
    values: torch.Tensor
    statistics: dict[str, torch.Tensor]

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [self.values, *self.statistics.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)


class _Task(NamedTuple):
    own: _Weight
    twin: Any
    group: dict[str, Any]


class EarlyStep:
    """For weights on the host. A device steps beside the host anyway, in far less time than their bytes travel.

    `source` carries the mean gradients, in the state's `backward_order`.
    """

    def __init__(self, state: TrainingState, source: TensorSource) -> None:
        self._state, self._source = state, source
        self._arrivals = collections.deque[Arrival]()
        self._tasks: dict[int, _Task] = {}  # By their places in the round. Without any, the worker stops.
        self._copies: dict[int, _Weight] = {}  # Kept, since fresh memory costs more than the step.
        self._gradient = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._stepped: dict[int, tuple[Preview, _Weight]] = {}
        self._busy = threading.Lock()  # Held while a copy is stepped.
        self._is_allowed = self._was_clipped = self._is_waking = False

    @property
    def has_begun(self) -> bool:
        return bool(self._tasks)

    @contextlib.contextmanager
    def allowed(self) -> Iterator[None]:
        """Around a call, during which the program cannot touch its weights or its optimizer."""
        self._is_allowed = True
        try:
            yield
        finally:
            self._is_allowed = False
            self.discard()

    def begin(self) -> None:
        """The gradients have been set aside. What has arrived during the backward pass is waiting."""
        self._stop()
        tasks = self._choose() if self._is_allowed and not self._was_clipped else {}
        self._copies = {place: copy for place, copy in self._copies.items() if place in tasks}
        self._tasks, self._source.on_arrival = tasks, self._on_arrival if tasks else None
        self._wake_worker()

    def discard(self) -> None:
        """Call it before the weights, the statistics or the hyperparameters change in any other way than by `step`."""
        self._stop()
        self._arrivals.clear()

    def release(self) -> None:
        """On any thread."""
        self._copies, self._gradient = {}, self._gradient.new_empty(0)

    def step(self, max_grad_norm: float | None) -> None:
        """As the state's own, with the means installed."""
        results, self._was_clipped = self._stop(), False
        if max_grad_norm is not None:
            norm = clip_gradients(list(self._state.trained.values()), max_grad_norm).item()
            self._was_clipped = norm + _CLIPPING_EPSILON > _CLIPPING_MARGIN * max_grad_norm
        for own, preview, copy in () if self._was_clipped else results:
            if preview is self._source.preview and preview.was_right and own.values.grad is not None:
                _take_over(own, copy)
        self._state.step(None)

    def _choose(self) -> dict[int, _Task]:
        """The first to arrive, as far as they fit. A fused step, or one without statistics, is as quick as a copy."""
        state, tasks, room = self._state, {}, MOST_COPIED_BYTES
        homes = {
            id(weight): (member.state, twin, group)
            for member in members_of(state.optimizer)
            if member.state and _is_separable(member) and (twin := twin_of(member))
            for group in member.param_groups
            if not group.get("fused")
            for weight in group["params"]
        }
        if not homes:
            return {}
        # Two weights in one memory each add their step to it, where their copies would overwrite each other.
        users = collections.Counter(weight.untyped_storage().data_ptr() for weight in state.trained.values())
        for place, (name, mean) in enumerate(zip(state.backward_order, self._source.segments[0].tensors, strict=True)):
            weight = state.trained[name]
            is_plain = weight.dtype == mean.dtype and weight.is_contiguous() and name not in state.sparse
            is_alone = users[weight.untyped_storage().data_ptr()] == 1
            if not (id(weight) in homes and weight.nbytes >= LEAST_WEIGHT_BYTES and is_plain and is_alone):
                continue
            statistics, twin, group = homes[id(weight)]
            own = _Weight(weight, statistics.get(weight, {}))
            if own.statistics and all(map(torch.is_tensor, own.tensors)) and own.nbytes <= room:
                tasks[place], room = _Task(own, twin, group), room - own.nbytes
        return tasks

    def _stop(self) -> list[tuple[_Weight, Preview, _Weight]]:
        """Hand over each weight that has a stepped copy, with the preview that gave its gradient, and that copy."""
        tasks, self._tasks = self._tasks, {}
        with self._busy:
            stepped, self._stepped = self._stepped, {}
        return [(task.own, *stepped[place]) for place, task in tasks.items() if place in stepped]

    def _on_arrival(self, arrival: Arrival) -> None:
        self._arrivals.append(arrival)
        self._wake_worker()

    def _wake_worker(self) -> None:
        if self._tasks and self._arrivals and not (self._is_waking or self._busy.locked()):
            self._is_waking = True  # Or each arrival of a burst would take a thread of its own.
            on_worker(self._work)

    def _work(self) -> None:
        """One that is busy looks for more afterwards, so a second one can leave."""
        self._is_waking = False
        while self._tasks and self._arrivals and self._busy.acquire(blocking=False):
            try:
                self._take_next()
            except Exception as error:
                logger.debug("An early step has failed, and is left to the update: %s", describe(error))
            finally:
                self._busy.release()

    def _take_next(self) -> None:
        if (tasks := self._tasks) and self._arrivals:
            preview, place, parts = self._arrivals.popleft()
            if place in tasks and preview is self._source.preview:
                self._stepped.pop(place, None)
                self._copies[place] = copy = _copied(tasks[place].own, self._copies.get(place))
                self._step_copy(tasks[place], copy, parts)
                self._stepped[place] = preview, copy

    def _step_copy(self, task: _Task, copy: _Weight, parts: Sequence[memoryview]) -> None:
        """The gradient is a copy too, since an optimizer may change it."""
        weight = copy.values
        if len(gradient := self._gradient[: weight.nbytes]) < weight.nbytes:
            self._gradient = gradient = gradient.new_empty(weight.nbytes)
        np.concatenate(parts, out=np.frombuffer(to_bytes(gradient), np.uint8))
        weight.grad = gradient.view(weight.dtype).view(weight.shape)
        step_twin(task.twin, task.group, {weight: copy.statistics})
        weight.grad = None


def _copied(own: _Weight, spare: _Weight | None) -> _Weight:
    if spare is None or _form_of(spare) != _form_of(own):
        return _Weight(own.values.detach().clone(), {key: value.clone() for key, value in own.statistics.items()})
    for target, source in zip(spare.tensors, own.tensors, strict=True):
        target.copy_(source.detach())
    return spare


def _form_of(weight: _Weight) -> list[object]:
    return [*weight.statistics, *((tensor.shape, tensor.stride(), tensor.dtype) for tensor in weight.tensors)]


def _take_over(own: _Weight, copy: _Weight) -> None:
    """The optimizer then passes over it, as it has no gradient. The program may hold views of a weight's memory."""
    own.values.detach().copy_(copy.values)
    own.values.grad = None
    for key, statistic in own.statistics.items():
        statistic.data, copy.statistics[key].data = copy.statistics[key].data, statistic.data


def _is_separable(optimizer: torch.optim.Optimizer) -> bool:
    """A hook or a wrapper may look at all gradients, or change them. The guard has a hook, and a scheduler wraps."""
    kind = type(optimizer)
    if kind.__name__ not in _SEPARABLE or kind is not getattr(torch.optim, kind.__name__, None):
        return False
    if (wrapper := vars(optimizer).get("step")) and not _is_a_schedulers(wrapper, kind.step):
        return False
    before, after = _hooks_of(optimizer.register_step_pre_hook), _hooks_of(optimizer.register_step_post_hook)
    return len(before) <= 1 and not (after or any(_GLOBAL_HOOKS))


def _is_a_schedulers(wrapper: Any, step: object) -> bool:
    code = getattr(wrapper, "__code__", None)
    is_torchs = code is not None and code.co_filename == torch.optim.lr_scheduler.__file__
    return is_torchs and getattr(wrapper, "__wrapped__", None) is step


def _hooks_of(register: Callable[[Any], RemovableHandle]) -> Sized:
    """They stay up to date."""
    with register(lambda *_: None) as handle:
        return cast("Sized", handle.hooks_dict_ref())


# Looked up once, since adding a hook would disturb another thread's step.
_GLOBAL_HOOKS = _hooks_of(register_optimizer_step_pre_hook), _hooks_of(register_optimizer_step_post_hook)
