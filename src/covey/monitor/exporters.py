"""Sends a run elsewhere: its curves to TensorBoard or Weights & Biases, and its verdicts to a webhook."""

import asyncio
import collections
import functools
import html
import json
import math
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from covey.errors import CoveyError
from covey.monitor.view import RunView, Verdict
from covey.utils.concurrency.runtime import in_worker
from covey.utils.concurrency.tasks import Tasks
from covey.utils.extras import import_extra
from covey.utils.text import describe

T = TypeVar("T")

_MOST_WAITING, _FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 50_000, 1.0, 60.0
_WEBHOOK_SECONDS = 10.0


class Scalars(NamedTuple):
    time: float
    epoch: int
    values: dict[str, float]

    @classmethod
    def of(cls, run: RunView) -> Self | None:
        if run.state != "training" and not run.fresh_metrics:
            return None
        broken = dict.fromkeys(run.metrics.keys() & set(run.non_finite) - run.fresh_metrics.keys(), math.nan)
        swarm = {"swarm/samples_per_second": run.samples_per_second, "swarm/peers": len(run.peers)}
        return cls(run.time, run.epoch, run.fresh_metrics | broken | swarm)


class Logger(Protocol):
    def log(self, scalars: Scalars, /) -> None: ...


class Backlog(Generic[T]):
    """Hands items to a function that may block or fail, in order and on a worker. One that fails is tried again."""

    def __init__(
        self, name: str, send: Callable[[T], object], complain: Callable[[str], None], most: int = _MOST_WAITING
    ) -> None:
        self._name, self._send, self._complain = name, send, complain
        self._items, self._tasks = collections.deque[T](maxlen=most), Tasks()
        self._is_sending = False

    def add(self, item: T) -> None:
        self._items.append(item)
        if not self._is_sending:
            self._is_sending = True
            self._tasks.spawn(self._drain())

    async def aclose(self) -> None:
        """What is left gets a moment."""
        for _ in range(20):
            await asyncio.sleep(0.1 * self._is_sending)
        await self._tasks.aclose()

    async def _drain(self) -> None:
        delay = _FIRST_RETRY_SECONDS
        while self._items:
            try:
                await in_worker(self._send, item := self._items[0], only_waits=True)
            except Exception as error:  # A full disk or a dead server must not take a bootstrap node down.
                self._complain(f"{self._name} failed, and is tried again: {describe(error)}")
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
            else:
                delay = _FIRST_RETRY_SECONDS
                if self._items[0] is item:
                    self._items.popleft()
        self._is_sending = False


class TensorBoard:
    def __init__(self, folder: Path) -> None:
        import_extra("tensorboard", "tensorboard")
        self._open = functools.partial(
            import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter, str(folder)
        )
        self._writer = self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._writer:
            self._writer.close()

    def log(self, scalars: Scalars) -> None:
        """A writer that has failed stays so, and the next try begins another file."""
        writer, self._writer = self._writer or self._open(), None
        for name, value in scalars.values.items():
            writer.add_scalar(name, value, scalars.epoch, scalars.time)
        writer.flush()
        self._writer = writer


class WeightsAndBiases:
    def __init__(self, project: str, run_id: str) -> None:
        wandb = import_extra("wandb", "wandb")
        self._run = wandb.init(project=project, name=run_id, settings=wandb.Settings(console="off"))
        self._run.define_metric("*", step_metric="swarm/epoch")  # Its own step could not go back with a rollback.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._run.finish()

    def log(self, scalars: Scalars) -> None:
        self._run.log(scalars.values | {"swarm/epoch": scalars.epoch})


class Webhook:
    """Its URL is a secret, which no message repeats."""

    def __init__(self, url: str) -> None:
        try:
            parts = urllib.parse.urlsplit(url := url.strip())
            is_whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isascii()
        except ValueError:
            is_whole = False
        if not is_whole or not url.isprintable() or " " in url or "@" in parts.netloc:
            raise CoveyError("the webhook must be a URL that starts with https:// or http://, without a user or spaces")
        self._url = url

    def tell(self, news: tuple[str, Verdict]) -> None:
        """`text` is for Slack, and `content` for Discord. In neither can a peer's name call anyone."""
        run_id, verdict = news
        line = f"{run_id}: {verdict.text}"
        body: dict[str, Any] = {
            "run_id": run_id,
            "level": verdict.level,
            "cause": verdict.cause,
            "peers": verdict.peers,
        }
        body |= {"text": html.escape(line, quote=False), "content": line, "allowed_mentions": {"parse": []}}
        headers = {"Content-Type": "application/json", "User-Agent": "covey"}
        try:
            urllib.request.urlopen(
                urllib.request.Request(self._url, json.dumps(body).encode(), headers), timeout=_WEBHOOK_SECONDS
            ).close()
        except urllib.error.HTTPError as error:
            raise CoveyError(f"it answered with status {error.code}") from None
