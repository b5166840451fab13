"""The same methods as a `Peer` has, made collective."""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, SupportsFloat, TypeVar, cast

import torch

from covey.cluster.comm.groups import as_group
from covey.data.position import Position
from covey.errors import NotRunningError, RankError, RankMismatchError
from covey.net.tcp.gateway import Gateway
from covey.optim.checkpoint_policy import Scaler
from covey.optim.config import Config
from covey.optim.peer import Peer, Status
from covey.optim.site import models
from covey.optim.site.coordinator import Call, Coordinator
from covey.optim.site.digest import are_unequal, mismatch
from covey.optim.site.gateways import open_gateways
from covey.optim.site.learner import ShardedLearner, SiteLearner
from covey.optim.site.rank import Hyperparameters, Part, Rank, ShardedRank
from covey.optim.training.hyperparameters import GivenOverrides
from covey.optim.training.state import ModelSpec, TrainingState
from covey.run.changes import Change
from covey.run.metrics import Mean
from covey.run.progress import Fault
from covey.run.service import LoopThread
from covey.tensors.kinds import is_sharded
from covey.tensors.nested import map_tensors

logger = logging.getLogger(__name__)

T = TypeVar("T")


class Site:
    """`status` is as of the last call, so that all ranks take the same branches on it."""

    status: Status
    fingerprint: str

    def __init__(
        self, dht: Any, config: Config, spec: ModelSpec, position: Position | None, process_group: Any
    ) -> None:
        group = as_group(process_group)
        if not group.is_member:
            raise ValueError("this rank is not in process_group; make the Optimizer on its members only")
        self._peer: Peer | None = None
        self._gateway: Gateway | None = None
        self._is_alive, self._has_warned, self._is_leaving = True, False, False
        self._group, self._has_left_alone = group.duplicate(), False
        self._coordinator = Coordinator(self._group, self._execute)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._set_up(dht, config, spec, position)
            on_failure.pop_all()

    @property
    def leader(self) -> Peer:
        if self._peer is None:
            raise AttributeError("only the first rank of a site has a DHT, a tracker and averagers")
        return self._peer

    @property
    def states(self) -> tuple[TrainingState, TrainingState]:
        return self._rank.own, self._state

    def end_batch(self, batch_size: int, loss_scale: float | None) -> None:
        """A site sends nothing early, since its gradients are not final until its ranks have averaged them."""

    def step(self, batch_size: int, loss_scale: float | None) -> bool:
        own = self._rank.own
        digest = self._rank.digest.plus([p for name, p in own.parameters.items() if name not in own.first_frozen])
        sizes, overflows, digests = self._enter(Call.step, batch_size, loss_scale is None, digest.peek())
        if not any(overflows):
            self._check_batches(sizes, digests)
            self._rank.digest = digest
            with self._leaving_if_broken(), self._coordinator.or_abort():
                self._rank.average_unfrozen_gradients()
        return self._lead(lambda peer: self._step(peer, sum(sizes), None if any(overflows) else loss_scale))

    def run(self, call: str, work: Callable[[Peer], T]) -> T:
        return self._call(Call[call], lambda peer: peer.run(call, work))

    def request_leave(self) -> None:
        """The other ranks hear of it in the next call."""
        self._is_leaving = True
        if self._peer:
            self._peer.request_leave()

    def leave_if_asked(self) -> None:
        """Outside a call, as when this rank's loader has failed. The other ranks may be anywhere."""
        if self._is_leaving and not self.status.has_left:
            self._group.abort("a rank has left the site between two steps")
            self._leave_alone()

    @property
    def place(self) -> tuple[int, int]:
        return self._coordinator.comm.rank(), self._coordinator.comm.nranks()

    def state_dict(self) -> dict[str, Any]:
        state_dict: dict[str, Any] = {}
        self._save(Call.state_dict, lambda peer: state_dict.update(peer.state_dict()))
        return state_dict

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def load(peer: Peer) -> None:
            if not state_dict:
                raise ValueError("this state_dict is empty; in a site, only the first rank's holds the state")
            with self._learner.loading():  # The optimizer would keep the program's tensors, and with them its memory.
                statistics = map_tensors(torch.clone, state_dict["state"]) if self._is_sharded else state_dict["state"]
            peer.load_state_dict(state_dict | {"state": statistics})

        self._call(Call.load_state_dict, load)

    def save_checkpoint(self, path: Path, scaler: Scaler | None, extra: Any, frozen: bool) -> None:
        self._save(Call.save_checkpoint, lambda peer: peer.save_checkpoint(path, scaler, extra, frozen))

    def load_checkpoint(self, path: Path, scaler: Scaler | None, overrides: GivenOverrides | None = None) -> Any:
        modules = self._rank.own.modules_with_state()

        def load(peer: Peer) -> tuple[Any, dict[str, Any], dict[str, Any]]:
            with self._learner.loading():
                extra = peer.load_checkpoint(path, scaler, overrides)
            self._learner.mark_changed(Part.FROZEN)
            return extra, scaler.state_dict() if scaler else {}, {n: m.get_extra_state() for n, m in modules.items()}

        extra, scaler_state, module_states = self._call(Call.load_checkpoint, load)
        if scaler and scaler_state:
            scaler.load_state_dict(scaler_state)
        for name, module in modules.items():
            module.set_extra_state(module_states[name])
        return extra

    def save_periodically(self, folder: Path, every: int, keep: int, scaler: Scaler | None) -> None:
        if self._peer:
            self._peer.save_periodically(folder, every, keep, scaler)

    def publish_metrics(self, metrics: Mapping[str, SupportsFloat], weight: float | None) -> None:
        if self._peer:
            self._peer.publish_metrics(metrics, weight)

    def report_metric(self, mean: Mean) -> None:
        if self._peer:
            self._peer.report_metric(mean)

    def request(self, change: Change) -> None:
        if self._peer:
            self._peer.request(change)

    def report_if_due(self) -> None:
        if self._peer:
            self._peer.report_if_due()

    def is_alive(self) -> bool:
        return self._is_alive and (self._peer is None or self._peer.is_alive())

    def check_alive(self) -> None:
        """Whether the leader's DHT lives, all ranks learn in the call."""
        if not self._is_alive:
            raise NotRunningError("this Optimizer was shut down, or its site has lost a rank")

    def shutdown(self) -> None:
        self._is_alive = False
        self._coordinator.close()
        if self._peer:
            self._peer.shutdown()
        if self._gateway:
            self._gateway.shutdown()

    @property
    def _state(self) -> TrainingState:
        return self._peer.learner.state if self._peer else self._rank.own

    @property
    def _learner(self) -> SiteLearner:
        return cast("SiteLearner", self.leader.learner)

    def _set_up(self, dht: Any, config: Config, spec: ModelSpec, position: Position | None) -> None:
        comm, spec = self._coordinator.comm, spec._replace(model=models.unwrapped(spec.model))
        models.reshard(spec.model)
        models.check_supported(config, spec, comm)
        self._is_sharded = any(map(is_sharded, models.all_parameters(spec).values()))
        rank_class, learner_class = (ShardedRank, ShardedLearner) if self._is_sharded else (Rank, SiteLearner)
        whole = models.gather_whole(spec, comm) if self._is_sharded else spec

        def join() -> None:
            learner = learner_class(self._coordinator, config, whole, position)
            self._rank = rank_class(comm, config, TrainingState(spec) if self._is_sharded else learner.state, learner)
            self._peer = Peer(LoopThread(dht, config.shutdown_timeout, offers), config, learner)

        self._gateway, offers = open_gateways(comm, config)
        self._coordinator.lead(join)
        if not self._coordinator.is_leader:
            own = TrainingState(spec, offload=bool(config.offload_optimizer) and config.mode.may_take_local_steps)
            self._rank = rank_class(comm, config, own, None)
        self._call(Call.Optimizer, lambda _: None)

    def _save(self, call: Call, work: Callable[[Peer], None]) -> None:
        """Of replicas the leader has all there is, and programs for DDP often save on the first rank alone."""
        if self._is_sharded and not self._has_left_alone:
            self._enter(call)
            self._lead(work, needs_swarm=False)
        elif self._peer:
            work(self._peer)

    def _leave_alone(self) -> None:
        """The leader saves and hands over what it has. Of shards, that lacks the local steps of the open epoch."""
        self._has_left_alone, self.status = True, self.status._replace(has_left=True)
        if self._peer:
            self._learner.mark_changed(Part.WEIGHTS)  # Our copy counts, so nothing is gathered.
            if self._is_sharded:
                self._peer.participant.drop_batches()
            self._peer.request_leave()
            self._peer.leave_if_asked()
            self.status, self.fingerprint = self._peer.status, self._peer.fingerprint

    def _call(self, call: Call, work: Callable[[Peer], T]) -> T:
        self._enter(call)
        return self._lead(work)

    def _enter(self, call: Call, batch_size: int = 0, has_overflowed: bool = False, digest: int = 0) -> list[Any]:
        """The ranks vote on the host, with what they know there."""
        edits = self._rank.own.edits
        are_spoilt, edits.are_spoilt = edits.are_spoilt, False
        with self._leaving_if_broken():
            try:
                rows = self._coordinator.enter(call, [self._is_leaving, are_spoilt, batch_size, has_overflowed, digest])
            except RankError as error:
                if self.is_alive() and call is not Call.Optimizer:  # Between calls, the leader's state is whole.
                    self._leave_alone()
                    if self.status.save_failure:
                        error.add_note(f"Also, {self.status.save_failure}")
                raise
        leaving, spoilt, *rest = zip(*rows, strict=True)
        if self._peer and any(spoilt):
            self._state.edits.add(math.inf)
            self._state.edits.are_spoilt = True
        if any(leaving):
            self.request_leave()
        return rest

    def _lead(self, work: Callable[[Peer], T], *, needs_swarm: bool = True) -> T:
        def run() -> tuple[T, Status, str, Hyperparameters]:
            peer = cast("Peer", self._peer)
            if needs_swarm:
                peer.check_alive()
            self._learner.begin_call()
            try:
                result = work(peer)
            finally:
                self._learner.send_changes()
            return result, peer.status, peer.fingerprint, Hyperparameters.of(self._state)

        with self._leaving_if_broken():
            result, self.status, self.fingerprint, hyperparameters = self._coordinator.lead(run)
        self._rank.adopt(hyperparameters)
        self._rank.own.amendments = self.status.amendments if self._peer is None else self._rank.own.amendments
        return result

    @contextlib.contextmanager
    def _leaving_if_broken(self) -> Iterator[None]:
        """The swarm must not wait for a site that has lost a rank."""
        try:
            yield
        finally:
            if self._coordinator.is_broken:
                self.shutdown()

    @torch.no_grad()
    def _execute(self, command: str, *arguments: Any) -> Any:
        return getattr(self._rank, command)(*arguments)

    def _step(self, peer: Peer, batch_size: int, loss_scale: float | None) -> bool:
        if loss_scale is None:  # The cause may be NaN in a rank's weights, and then no epoch would ever close.
            self._learner.ask_for_edits()
        try:
            return peer.step(batch_size, loss_scale)
        except RankMismatchError:  # On devices, that shows only when the epoch closes. Any of its batches may be wrong.
            if not self._coordinator.is_broken:
                peer.participant.pause()
                self._learner.reject(Fault.WEIGHTS)
                peer.participant.drop_batches()
            raise

    def _check_batches(self, sizes: tuple[int, ...], digests: tuple[int, ...]) -> None:
        if are_unequal(digests):
            raise mismatch()
        if len(set(sizes)) > 1 and self._peer and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "This site's ranks have batches of %s samples, but average their gradients equally. To weigh all "
                "samples alike, multiply each rank's loss by its batch size over the mean batch size",
                list(sizes),
            )
