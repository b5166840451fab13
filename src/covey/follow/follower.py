"""The public class. It checks each call, and `subscriber.py` and `outbox.py` carry it out."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator
from typing import Any, TypeVar

import msgspec
import torch

from covey.averaging.membership.member import check_prefix
from covey.checkpoint.export import Export
from covey.dht import DHT
from covey.errors import MismatchError
from covey.follow.layout import Described, Description, Model
from covey.follow.messages import Edition, Release
from covey.follow.outbox import Outbox
from covey.follow.queue import item_of
from covey.follow.subscriber import Subscriber
from covey.run.metrics import check_label
from covey.run.version import Version
from covey.utils.checks import check_amount, check_count
from covey.utils.concurrency.service import Service
from covey.utils.text import printable

T = TypeVar("T")

_LEAST_PATIENCE = 30.0  # Trainers may all be restarting.


class Follower(Service):
    """Keeps a model at a run's newest agreed weights, and can send the run's trainers rollouts.

    It takes no part in rounds, and nobody waits for it. It passes what it has fetched on to other followers.

    Args:
        dht: The swarm. A follower's invitation or token is enough.
        run_id: The name of the run within the swarm.
        model: One like the trainers', on any device. If its dtype is narrower, it gets their weights rounded to that.
            Without a model, use `named_tensors`.
        dtype: Without a model, the dtype to which the weights are rounded.
        prefetch: Whether to fetch each epoch's weights in the background, so that `sync` has little left to do.
        ema: Whether to follow the run's moving average in place of its weights.
        frozen: Whether to fetch the frozen weights too. Otherwise the model must have them already.
        check_frozen: Whether to check that those are the trainers'. Turn it off if they are rounded otherwise here.
        name: By which monitors show this follower.
        max_rollouts: How many items this worker keeps that no trainer has taken. Beyond that, `put` waits.
        wait_for_run: The seconds to keep trying while the run has no peer, or `math.inf`. Once it has been found, a
            call keeps trying for at least 30 s.
        shutdown_timeout: The seconds for which `shutdown` waits for trainers to take the last rollouts.

    Raises:
        UnknownRunError: No peer is in that run.
        MismatchError: The model is not the run's.
    """

    def __init__(
        self,
        dht: DHT,
        run_id: str,
        model: torch.nn.Module | None = None,
        *,
        dtype: torch.dtype | None = None,
        prefetch: bool = False,
        ema: bool = False,
        frozen: bool = False,
        check_frozen: bool = True,
        name: str | None = None,
        max_rollouts: int = 32,
        wait_for_run: float = 0.0,
        shutdown_timeout: float = 5.0,
    ) -> None:
        if not isinstance(dht, DHT):
            raise TypeError(f"dht must be a covey.DHT, not {dht!r}")
        if dtype is not None and (model is not None or not getattr(dtype, "is_floating_point", False)):
            raise ValueError("dtype must be a floating-point one, and goes only without a model, which has its own")
        super().__init__(dht, shutdown_timeout=check_amount("shutdown_timeout", shutdown_timeout))
        self.dht, self.run_id, self.model = dht, check_prefix("run_id", run_id), model
        edition = Edition(str(dtype) if dtype else None) if model is None else Model.of(model).edition()
        self._edition = msgspec.structs.replace(edition, frozen=bool(frozen), ema=bool(ema))
        self._name = None if name is None else check_label("name", name)
        self._checks_frozen, self._max_rollouts = check_frozen, check_count("max_rollouts", max_rollouts)
        patience = math.inf if wait_for_run == math.inf else check_amount("wait_for_run", wait_for_run)
        self._patience, self._lock = max(patience, _LEAST_PATIENCE), threading.Lock()
        self._release: Release | None = None  # That the program has.
        self._in_model: Release | None = None
        self._given: set[str] = set()  # The names of all tensors that the program has had from us.
        self._checked_base: list[bytes] = []
        self._outbox: Outbox | None = None
        self._resources = contextlib.AsyncExitStack()
        self.run_in_background()
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.shutdown)
            self._checked_model(self._call(lambda: self._subscriber.find(0, patience)))
            self._call(lambda: self._subscriber.start(prefetches=bool(prefetch)))
            on_failure.pop_all()

    async def _start(self) -> None:
        self._subscriber = Subscriber(self.dht.node, self.run_id, self._edition, self._name, self._patience)
        self._resources.push_async_callback(self._subscriber.aclose)

    async def _stop(self) -> None:
        await self._resources.aclose()

    @property
    def epoch(self) -> int | None:
        """That of the weights which the last call has given, or None before the first and after a failed copy."""
        return self._release.version.epoch if self._release else None

    @property
    def generation(self) -> int | None:
        """It grows with each rollback, after which `epoch` may be lower than before."""
        return self._release.version.generation if self._release else None

    @property
    def finished(self) -> bool:
        """Whether those weights are the ones with which the run has ended."""
        return self._release is not None and self._release.version.is_final

    def sync(self, epoch: int | None = None, *, timeout: float | None = None, wait: bool = True) -> int:
        """Give the model the newest agreed weights, all of them or none, and return their epoch.

        Args:
            epoch: First wait until the run has reached this epoch, or has ended.
            timeout: The most seconds to wait. The model is then as it was, unless `prefetch` has the newest ready.
            wait: If False, take only what `prefetch` has ready, and ask nobody. The first call waits in any case.

        Raises:
            TimeoutError: The time has run out.
            UnknownRunError: The run has no peers any more.
            StateError: No peer has delivered the weights, or the run has ended and no peer has its final ones.
            OriginError: The trainers have restarted without the run's state, and the model keeps its weights.
            MismatchError: The model is not the run's.
        """
        if self.model is None:
            raise ValueError("this Follower has no model; pass one, or load named_tensors() into your own")
        with self._borrowed(epoch, timeout, wait=wait) as (release, weights):
            # The program may have changed the model since.
            if (release is not self._in_model or wait) and (model := self._checked_model(release)):
                self._check_base(release, model)
                model.check_ties(weights, list(map(Description.of, release.manifests)))
                self._in_model = None
                self._given |= weights.keys()
                try:
                    model.take(weights)
                except BaseException as error:  # It finishes despite Ctrl-C. Otherwise the model is of no epoch.
                    self._release = release if isinstance(error, KeyboardInterrupt) else None
                    raise
            self._release = self._in_model = release
            return release.version.epoch

    def named_tensors(
        self, epoch: int | None = None, *, timeout: float | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Wait as `sync` does, and yield the weights on the CPU, one copy at a time, for an engine's own loader.

        All are of one epoch, which the attribute `epoch` has from the first on. Nothing is fetched until the last.
        """
        with self._borrowed(epoch, timeout) as (release, weights):
            if stale := self._refrozen(list(map(Description.of, release.manifests))):
                raise MismatchError(
                    f"the run has returned to before {printable(stale[0].name, 200)} was unfrozen, and its trainer "
                    "sends that no more; follow it with frozen=True"
                )
            self._release = release
            self._given |= weights.keys()
            for name, tensor in weights.items():
                yield name, tensor.clone()

    def exports(self) -> Generator[Export, None, None]:
        """Yield each new version that `prefetch` finds, until the run ends. Its tensors last only until the next."""
        while not self.finished:
            self._call(lambda: self._subscriber.await_other_than(self._release))
            with self._borrowed(None, None) as (release, weights):
                self._release, parts = release, list(map(Description.of, release.manifests))
                packaging = max((part.packaging for part in parts), key=lambda each: bool(each.adapter))
                left_out = sum(len(part.frozen) for part in parts)
                yield Export(weights, release.version.epoch, left_out, packaging, release.version)

    def put(self, item: Any, *, epoch: int | None = None, timeout: float | None = None) -> bool:
        """Offer the trainers one item, which goes whole to one of them. Return False if the run has ended.

        Args:
            item: Tensors, text and numbers, in lists, tuples and dicts. Put a group of samples as one item.
            epoch: That of the weights which made it. By default it is that of the last `sync`.
            timeout: The most seconds to wait while `max_rollouts` items are untaken.

        Raises:
            TypeError: The item holds something else.
            LimitError: It is larger than a message, which by default has 16 MiB.
            TimeoutError: The time has run out, and the item was not put.
            UnknownRunError: The run has no peers any more.
        """
        if self._release is None:
            raise ValueError("a rollout is marked with the epoch of its weights, so call sync() first")
        version: Version = self._release.version
        if epoch is not None:
            version = msgspec.structs.replace(version, epoch=check_count("epoch", epoch, 0))
        packed = item_of(item, version, self.dht.node.host.limits)

        async def put() -> bool:
            if self._outbox is None:
                self._outbox = outbox = Outbox(self.dht.node, self.run_id, self._subscriber.nonce, self._max_rollouts)
                self._resources.push_async_callback(
                    lambda: outbox.aclose(0 if self._subscriber.is_over else self.shutdown_timeout)
                )
            return await self._outbox.put(packed, self._subscriber.goes_on)

        return self._within(_deadline_in(timeout), "no trainer took a rollout", put)

    def __repr__(self) -> str:
        return f"Follower(run_id={self.run_id!r}, epoch={self.epoch})"

    @contextlib.contextmanager
    def _borrowed(
        self, epoch: int | None, timeout: float | None, *, wait: bool = True
    ) -> Iterator[tuple[Release, dict[str, torch.Tensor]]]:
        """The tensors are absent if there is nothing new."""
        subscriber, least, deadline = self._subscriber, check_count("epoch", epoch or 0, 0), _deadline_in(timeout)
        if not wait and (epoch is not None or not subscriber.prefetches):
            raise ValueError("wait=False takes what prefetch=True has fetched, and cannot wait for an epoch")
        if not self._lock.acquire(blocking=False):
            raise RuntimeError("this Follower is in another call of sync(), or in an unfinished named_tensors()")
        try:
            if wait or (held := self._in_model) is None:
                release = self._borrow_newest(least, deadline)
            elif whole := self._call(lambda: subscriber.borrow_if_whole(held)):
                release = whole
            else:
                yield held, {}
                return
            parts = zip(release.manifests, subscriber.copy, strict=True)
            yield release, {k: v for manifest, own in parts for k, v in Description.of(manifest).views(own.buffer)}
        finally:
            try:
                if self.is_alive():
                    self._call(subscriber.give_back)
            finally:
                self._lock.release()

    def _borrow_newest(self, least: int, deadline: Callable[[], float | None]) -> Release:
        subscriber = self._subscriber
        late = f"run '{self.run_id}' did not give " + (f"epoch {least}" if least else "its weights")
        try:
            self._checked_model(found := self._within(deadline, late, lambda: subscriber.find(least)))
            return self._within(deadline, late, lambda: subscriber.borrow(found))
        except TimeoutError:
            if ready := self._call(lambda: subscriber.borrow_if_newest(least)):
                return ready
            raise

    def _within(self, deadline: Callable[[], float | None], problem: str, work: Callable[[], Awaitable[T]]) -> T:
        async def run() -> T:
            try:
                async with asyncio.timeout(deadline()):
                    return await work()
            except TimeoutError:
                raise TimeoutError(f"{problem} in time") from None

        return self._call(run)

    def _checked_model(self, release: Release) -> Model | None:
        """Looked at anew each time, since a program may replace its tensors."""
        if self.model is None:
            return None
        model = Model.of(self.model)
        if (model.edition().dtype, model.edition().exceptions) != (self._edition.dtype, self._edition.exceptions):
            raise ValueError("the model's dtypes have changed; make another Follower for it")
        model.check_takes(list(map(Description.of, release.manifests)), has_base=self._checks_frozen)
        return model

    def _check_base(self, release: Release, model: Model) -> None:
        descriptions = [manifest.description for manifest in release.manifests]
        if descriptions != self._checked_base:
            parts = list(map(Description.of, release.manifests))
            model.check_refrozen(self._refrozen(parts))
            model.check_base([each for part in parts for each in part.frozen if self._checks_frozen])
            self._checked_base = descriptions

    def _refrozen(self, parts: list[Description]) -> list[Described]:
        """Those that we have overwritten, and that a trainer who never had them unfrozen does not send."""
        return [each for part in parts for each in part.frozen if each.name in self._given]


def _deadline_in(timeout: float | None) -> Callable[[], float | None]:
    """A function that says how much of it is left."""
    if timeout is None:
        return lambda: None
    deadline = time.monotonic() + check_amount("timeout", timeout)
    return lambda: deadline - time.monotonic()
