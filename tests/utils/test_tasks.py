import asyncio
import concurrent.futures
import sys
import threading

import pytest

from covey.utils.concurrency.runtime import WorkQueue, in_worker, prompt_gil
from covey.utils.concurrency.tasks import Signal, Tasks, shielded, uninterrupted


@pytest.mark.logs_errors
async def test_tasks_end_with_their_owner_and_failures_are_logged(caplog):
    async def fail():
        raise KeyError("in the background")

    tasks = Tasks()
    forever = tasks.spawn(asyncio.Event().wait())
    await asyncio.wait([tasks.spawn(fail())])
    await tasks.aclose()
    assert forever.cancelled()
    assert len(tasks) == 0
    assert "in the background" in caplog.text


async def test_a_signal_wakes_waiters_until_their_condition_holds():
    signal, items = Signal(), []
    assert not await signal.until(lambda: items, timeout=0.001)
    waiter = asyncio.create_task(signal.until(lambda: len(items) == 2))
    for item in range(2):
        await asyncio.sleep(0)
        assert not waiter.done()
        items.append(item)
        signal.notify()
    assert await waiter


async def test_shielded_work_outlasts_its_waiter_and_may_then_fail_quietly(caplog):
    work = asyncio.get_running_loop().create_future()
    impatient, patient = asyncio.create_task(shielded(work)), asyncio.create_task(shielded(work))
    await asyncio.sleep(0)
    impatient.cancel()
    await asyncio.wait([impatient])
    work.set_exception(KeyError("why"))
    with pytest.raises(KeyError, match="why"):
        await patient
    assert impatient.cancelled()
    assert not caplog.records


async def test_uninterrupted_work_outlasts_a_cancellation():
    work = asyncio.get_running_loop().create_future()
    task = asyncio.create_task(uninterrupted(work))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.sleep(0)
    work.set_result(5)
    assert await task == 5


async def test_workers_do_not_wait_for_each_other():
    barrier = threading.Barrier(6)
    assert sorted(await asyncio.gather(*(in_worker(barrier.wait) for _ in range(6)))) == list(range(6))


@pytest.mark.parametrize(
    ("job", "error"), [(lambda: 1 / 0, ZeroDivisionError), (iter(()).__next__, RuntimeError), (sys.exit, RuntimeError)]
)
async def test_whatever_a_job_raises_reaches_its_caller(job, error):
    with pytest.raises(error):
        await in_worker(job)


@pytest.mark.parametrize("error", [asyncio.CancelledError, concurrent.futures.CancelledError, GeneratorExit])
async def test_a_job_that_is_cancelled_within_fails_alone(error):
    def job():
        raise error

    queue = WorkQueue(1)
    failing, later = queue.submit(job), queue.submit(lambda: "done")
    async with asyncio.timeout(30):
        with pytest.raises(RuntimeError, match=error.__name__):
            await failing
        assert await later == "done"


async def test_a_work_queue_keeps_order_and_can_drop_what_has_not_started():
    queue, ran = WorkQueue(1), []
    await asyncio.gather(*(queue.submit(lambda number=number: ran.append(number)) for number in range(5)))
    queue.submit(lambda: ran.append("started"))
    queue.submit(lambda: ran.append("dropped"))
    queue.clear()
    await queue.submit(lambda: ran.append("last"))
    assert ran == [0, 1, 2, 3, 4, "started", "last"]


def test_the_switch_interval_comes_back_exactly():
    usual = sys.getswitchinterval()
    for _ in range(20):
        with prompt_gil():
            with prompt_gil():
                pass
            assert sys.getswitchinterval() < usual
    assert sys.getswitchinterval() == usual
