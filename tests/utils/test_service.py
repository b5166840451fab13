"""The life cycle of a service, and the futures that its calls return."""

import asyncio
import concurrent.futures
import sys
import threading

import pytest

from covey.errors import NotRunningError
from covey.utils.concurrency.futures import Future, commit
from covey.utils.concurrency.service import Service


class Toy(Service):
    def __init__(self, log, name="toy", parent=None, start=None):
        super().__init__(parent, shutdown_timeout=30)
        self.log, self.name, self.start = log, name, start

    async def _start(self):
        if self.start:
            await self.start()
        self.log.append(f"start {self.name}")

    async def _stop(self):
        self.log.append(f"stop {self.name}")


class Hang:
    def __init__(self):
        self.began, self.ended = threading.Event(), threading.Event()

    async def __call__(self):
        self.began.set()
        try:
            await asyncio.Event().wait()
        finally:
            self.ended.set()


async def five():
    return 5


async def fail():
    raise KeyError("why")


@pytest.fixture
def toy():
    with Toy([]) as toy:
        yield toy


def test_a_child_starts_after_its_parent_and_stops_before_it():
    log = []
    parent = Toy(log, "parent", start=lambda: asyncio.sleep(0))
    child = Toy(log, "child", parent)
    with pytest.raises(NotRunningError, match="has not started"):
        parent._call(five)
    parent.run_in_background(await_ready=False)
    child.run_in_background()
    assert child.is_alive()
    parent.shutdown()
    parent.shutdown()
    child.shutdown()
    assert log == ["start parent", "start child", "stop child", "stop parent"]
    assert not child.is_alive()
    for use in (lambda: child._call(five), parent.run_in_background, Toy(log, "late", parent).run_in_background):
        with pytest.raises(NotRunningError, match="shut down"):
            use()


def test_a_failed_start_reaches_every_caller_and_is_cleaned_up():
    log = []
    with pytest.raises(KeyError):
        Toy(log, start=fail).run_in_background()
    assert log == ["stop toy"]
    late = Toy(log, start=fail)
    late.run_in_background(await_ready=False)
    for use in (late.wait_until_ready, lambda: late._call(five)):
        with pytest.raises(KeyError):
            use()
    assert not late.is_alive()
    late.shutdown()


def test_a_start_that_takes_too_long():
    log = []
    with pytest.raises(TimeoutError, match="Toy was not ready"):
        Toy(log, start=Hang()).run_in_background(timeout=0.01)
    assert log == ["stop toy"]


def test_shutdown_ends_the_calls_in_progress(toy):
    future = toy._submit(work := Hang())
    work.began.wait()
    toy.shutdown()
    assert work.ended.is_set()
    with pytest.raises(NotRunningError):
        future.result()


async def test_a_future_blocks_or_is_awaited(toy):
    assert toy._submit(five).result() == await toy._submit(five) == 5
    with pytest.raises(KeyError, match="why"):
        await toy._submit(fail)
    assert isinstance(toy._submit(fail).exception(), KeyError)


def test_cancelling_stops_the_work_but_a_timeout_does_not(toy):
    future = toy._submit(work := Hang())
    work.began.wait()
    with pytest.raises(TimeoutError):
        future.result(0.001)
    assert not work.ended.is_set()
    assert future.cancel()
    assert concurrent.futures.wait([future]).done == {future}
    assert work.ended.is_set()
    with pytest.raises(concurrent.futures.CancelledError):
        future.result()


async def test_cancelling_an_awaiter_stops_the_work(toy):
    future = toy._submit(work := Hang())
    work.began.wait()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(future, 0.001)
    assert await asyncio.to_thread(work.ended.wait, 30)


def test_committed_work_cannot_be_cancelled(toy):
    future, committed, go = Future(), threading.Event(), Future()

    async def work():
        commit(future)
        commit(future)
        committed.set()
        return await go

    toy._submit(work, future)
    committed.wait()
    assert not future.cancel()
    go.set_result(5)
    assert future.result() == 5


@pytest.mark.parametrize(
    "block", [lambda toy: toy._call(five), lambda _: Future().result(), lambda _: Future().exception()]
)
def test_blocking_on_the_background_loop_raises_instead_of_hanging(toy, block):
    async def work():
        block(toy)

    with pytest.raises(RuntimeError, match="never return"):
        toy._call(work)


def test_sys_exit_in_a_coroutine_reaches_its_caller_and_spares_the_loop(toy):
    async def leave():
        sys.exit(3)

    with pytest.raises(SystemExit, match="3"):
        toy._call(leave)
    assert toy._call(five) == 5
