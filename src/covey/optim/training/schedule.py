"""Learning-rate schedulers that follow the swarm's epochs, its inner steps, or a metric that its peers agree on."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import msgspec
import torch
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from covey.averaging.membership.terms import Terms
from covey.optim.training.chain import members_of, places_of
from covey.optim.training.hyperparameters import Overrides, base_rate, like
from covey.optim.training.inner_optimizer import show

OneScheduler = LRScheduler | Callable[[torch.optim.Optimizer], LRScheduler]
SchedulerSpec = OneScheduler | Sequence[OneScheduler | None]

# Where a scheduler stands says nothing about the schedule.
_SCHEDULER_POSITION = frozenset({"last_epoch", "verbose", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"})


class Plateau(msgspec.Struct, frozen=True):
    """What a `ReduceLROnPlateau` has seen."""

    best: float
    num_bad_epochs: int
    cooldown_counter: int
    last_epoch: int


class Schedules:
    """The schedulers of an optimizer, or of each of several."""

    def __init__(self, spec: SchedulerSpec, optimizer: torch.optim.Optimizer) -> None:
        members = members_of(optimizer)
        self._optimizer, self._schedulers = optimizer, _make_schedulers(spec, members)
        pairs = [(member, made) for member, made in zip(members, self._schedulers, strict=True) if made is not None]
        self.unscheduled = [member for member, made in zip(members, self._schedulers, strict=True) if made is None]
        self.plateaus = [made for _, made in pairs if isinstance(made, ReduceLROnPlateau)]
        self.lock = threading.RLock()  # A delayed update moves them on a worker, and hides any added groups meanwhile.
        self._schedules = [_Schedule(made, member, self.lock) for member, made in pairs if made not in self.plateaus]
        self._first_plateaus, self._seen = self.plateau_states(), self.plateau_states()
        self.position = 0

    @property
    def scheduler(self) -> LRScheduler | list[LRScheduler | None] | None:
        return list(self._schedulers) if len(self._schedulers) > 1 else self._schedulers[0]

    @property
    def last_position(self) -> int | None:
        """Beyond it, a scheduler raises an error."""
        totals = [getattr(schedule.scheduler, "total_steps", None) for schedule in self._schedules]
        return min(filter(None, totals), default=None)

    def terms(self) -> Terms:
        names = ", ".join("None" if made is None else type(made).__name__ for made in self._schedulers)
        terms = [("the scheduler class", names)]
        for number, made in enumerate(self._schedulers):
            owner = f"scheduler {number}'s" if len(self._schedulers) > 1 else "the scheduler's"
            terms += _terms_of(owner, {} if made is None else made.state_dict())
        return terms

    def note_groups(self, overrides: Overrides) -> None:
        """The optimizer has other groups, or other hyperparameters of theirs are replaced."""
        for schedule in self._schedules:
            places = places_of(schedule.optimizer, self._optimizer)
            schedule.note_groups([overrides[place] if place < len(overrides) else {} for place in places])
        for plateau in self.plateaus:
            count = len(plateau.optimizer.param_groups)
            plateau.min_lrs = [*plateau.min_lrs, *[plateau.min_lrs[0]] * count][:count]

    def check_untouched(self) -> None:
        for schedule in self._schedules:
            schedule.check_untouched()
        with self.lock:
            if [plateau.last_epoch for plateau in self.plateaus] == [seen["last_epoch"] for seen in self._seen]:
                return
            self.restore_plateaus(msgspec.convert(self._seen, list[Plateau]))
        raise RuntimeError(
            "ReduceLROnPlateau was stepped by hand, on a value that only this peer has; call "
            "report_metric(value) on the Optimizer in place of scheduler.step(value)"
        )

    def step(self) -> None:
        for schedule in self._schedules:
            schedule.step()
        self.position += 1

    def move_to(self, position: int) -> None:
        for schedule in self._schedules:
            schedule.move_to(position)
        self.position = position

    def jump_to(self, position: int) -> None:
        for schedule in self._schedules:
            schedule.jump_to(position)
        self.position = position

    def observe(self, metric: float) -> None:
        with self.lock:
            for plateau in self.plateaus:
                plateau.step(metric)
            self._seen = self.plateau_states()

    def plateau_states(self) -> list[dict[str, Any]]:
        return [{name: getattr(plateau, name) for name in Plateau.__struct_fields__} for plateau in self.plateaus]

    def restore_plateaus(self, states: Sequence[Plateau]) -> None:
        """A state that was saved without them begins afresh."""
        is_fit = len(states) == len(self.plateaus)
        self._seen = list(map(msgspec.structs.asdict, states)) if is_fit else self._first_plateaus
        for plateau, state in zip(self.plateaus, self._seen, strict=True):
            plateau.load_state_dict(state)


def _make_schedulers(spec: SchedulerSpec, members: Sequence[torch.optim.Optimizer]) -> list[LRScheduler | None]:
    """One for each member. Instances know theirs, a list of functions goes by position, and one function serves all."""
    given = (
        list(spec)
        if isinstance(spec, list | tuple)
        else [spec] * (1 if isinstance(spec, LRScheduler) else len(members))
    )
    if all(isinstance(each, LRScheduler) and hasattr(each, "optimizer") for each in given):
        by_owner = {id(cast("LRScheduler", each).optimizer): each for each in given}
        if len(by_owner) < len(given):
            raise ValueError("two schedulers have one optimizer; join them with ChainedScheduler or SequentialLR")
        if by_owner.keys() <= set(map(id, members)):
            given = [by_owner.get(id(member)) for member in members]
    if len(given) != len(members):
        raise ValueError(f"scheduler needs an entry for each of the {len(members)} optimizers, which may be None")
    return [
        None if each is None else _make_scheduler(each, member) for each, member in zip(given, members, strict=True)
    ]


def _make_scheduler(spec: Any, optimizer: torch.optim.Optimizer) -> LRScheduler:
    scheduler: LRScheduler = spec if isinstance(spec, LRScheduler) else spec(optimizer)
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise ValueError("the scheduler belongs to another optimizer; pass a factory: lambda opt: Scheduler(opt, ...)")
    if getattr(scheduler, "last_epoch", 0) > 0:
        raise ValueError(
            "the scheduler has already taken steps, so a joiner's would not match it; pass a fresh one, "
            "which load_state_dict() moves to a checkpoint's epoch"
        )
    return scheduler


class _Schedule:
    """A scheduler's state is a function of its position, so it is replayed here and never sent.

    An `lr` among a group's overrides scales its whole schedule. A group that was added later follows the first one's
    schedule, scaled to its own `lr`. The scheduler itself sees neither.
    """

    def __init__(self, scheduler: LRScheduler, optimizer: torch.optim.Optimizer, lock: "threading.RLock") -> None:
        self.scheduler, self.optimizer, self._lock = scheduler, optimizer, lock
        self.position = 0
        self._overrides: Overrides = []
        self._added_rates: list[float] = []
        self._first_state = copy.deepcopy(self.scheduler.state_dict())
        self._first_groups = [
            copy.deepcopy({key: value for key, value in group.items() if key != "params"})
            for group in optimizer.param_groups
        ]
        self._left_at = self._mark()

    def note_groups(self, overrides: Overrides) -> None:
        added = self.optimizer.param_groups[len(self._first_groups) :]
        known = self._added_rates[: len(added)]
        self._added_rates = known + [group["lr"] for group in added[len(known) :]]
        if len(known) < len(added):
            with self._unscaled():
                self._overrides = overrides
        self._overrides = overrides

    def check_untouched(self) -> None:
        with self._lock:
            if self._mark() == self._left_at:
                return
        self.jump_to(self.position)
        raise RuntimeError(
            "the scheduler was stepped by hand, and the Optimizer steps it too, once for each of the run's steps; "
            "remove scheduler.step() from the training loop"
        )

    def move_to(self, position: int) -> None:
        if position < self.position:
            self.jump_to(position)
        elif position > self.position:
            with self._unscaled():
                self._replay(position - self.position)
            self.position = position

    def step(self) -> None:
        with self._unscaled(), self._moving():
            self.scheduler.step()
        self.position += 1

    def jump_to(self, position: int) -> None:
        """Replay from the start, since many schedulers build each rate on the last."""
        with self._lock:
            self.scheduler.load_state_dict(copy.deepcopy(self._first_state))
            for group, first, new in self._own_groups():
                group.update(copy.deepcopy(first | {key: value for key, value in new.items() if key != "lr"}))
            self._replay(position)
            self._scale(1)
            self.position = position

    def _replay(self, steps: int) -> None:
        with self._moving(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=r".*lr_scheduler\.step\(\)")
            for _ in range(steps):
                self.scheduler.step()

    def _mark(self) -> object:
        """Something that changes with each step. A ChainedScheduler keeps no count of its own."""
        if hasattr(self.scheduler, "last_epoch"):
            return self.scheduler.last_epoch
        return [part.get("last_epoch") for part in self.scheduler.state_dict().get("_schedulers", ())]

    @contextlib.contextmanager
    def _moving(self) -> Iterator[None]:
        with self._lock:
            groups = self.optimizer.param_groups
            self.optimizer.param_groups = groups[: len(self._first_groups)]
            try:
                yield
            finally:
                self.optimizer.param_groups, self._left_at = groups, self._mark()

    @contextlib.contextmanager
    def _unscaled(self) -> Iterator[None]:
        with self._lock:
            self._scale(-1)
            yield
            self._scale(1)

    def _scale(self, power: int) -> None:
        groups, count = self.optimizer.param_groups, len(self._first_groups)
        for place, rate in enumerate(self._added_rates if power > 0 else (), count):
            base = base_rate(self._first_groups[0])
            groups[place]["lr"] = like(rate, self._override(place).get("lr", rate)) * (
                float(groups[0]["lr"]) / base if base else 1
            )
        for group, first, new in self._own_groups():
            if "lr" in new and (base := base_rate(first)):
                group["lr"] = group["lr"] * (new["lr"] / base) ** power

    def _own_groups(self) -> Iterator[tuple[dict[str, Any], dict[str, Any], dict[str, Any]]]:
        """Each that the scheduler knows, as it is, as it was at first, and its overrides."""
        for place, first in enumerate(self._first_groups):
            yield self.optimizer.param_groups[place], first, self._override(place)

    def _override(self, place: int) -> dict[str, Any]:
        return self._overrides[place] if place < len(self._overrides) else {}


def _terms_of(owner: str, state_dict: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for key, value in sorted(state_dict.items()):
        if key == "_schedulers":  # SequentialLR and ChainedScheduler.
            for index, part in enumerate(value):
                yield from _terms_of(f"{owner} part {index}'s", part)
        elif key == "_milestones" or not (key.startswith("_") or key in _SCHEDULER_POSITION):
            yield f"{owner} {key.lstrip('_')}", show(value)
