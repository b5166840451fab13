"""Threads on virtual time. Each is a greenlet, which blocks by handing a coroutine to the task that carries it."""

import asyncio
import contextlib
import functools
from unittest import mock

import greenlet
import torch

from covey.utils.concurrency import runtime


async def in_thread(function):
    """Return what a blocking function returns. Cancelling this is like Ctrl-C, in the call at which it waits."""
    thread = greenlet.greenlet(function)
    thread.gr_context = greenlet.getcurrent().gr_context  # It names the machine.
    resume, has_grad = thread.switch, True
    while True:
        with torch.set_grad_enabled(has_grad):  # torch keeps this for each real thread.
            request = resume()
            has_grad = torch.is_grad_enabled()
        if thread.dead:
            return request
        try:
            resume = functools.partial(thread.switch, await request())
        except (Exception, asyncio.CancelledError) as error:
            resume = functools.partial(thread.throw, error)


def block_on(work):
    """In a thread: return what `await work()` returns."""
    return greenlet.getcurrent().parent.switch(work)


def sleep(seconds):
    block_on(lambda: asyncio.sleep(seconds))


class VirtualLoopThread:
    """What `covey.run.service.LoopThread` is to a real peer."""

    def __init__(self, node):
        self.node, self.loop, self.resources = node, asyncio.get_running_loop(), contextlib.AsyncExitStack()
        self._is_alive = False

    def run_in_background(self):
        self._is_alive = True

    def is_alive(self):
        return self._is_alive

    def call(self, work):
        async def in_turn():
            await asyncio.sleep(0)  # What the thread has already handed to the loop comes first.
            return await work()

        return block_on(in_turn)

    def shutdown(self):
        self._is_alive = False
        self.call(self.resources.aclose)


class _Workers:
    """A queue of jobs, and a count of idle workers that never runs out. A job takes no time unless it sleeps."""

    def __init__(self, loop):
        self._loop = loop

    def put(self, job):
        self._loop.create_task(in_thread(job))

    def acquire(self, blocking):
        return True

    def release(self):
        pass


def virtual_workers(loop):
    """Make every job of `in_worker` a thread on this loop, and of the machine that asks for it."""
    virtual = runtime._Runtime()
    virtual.loop = loop
    virtual.jobs = virtual.idle_workers = _Workers(loop)
    return mock.patch.object(runtime, "_runtime", virtual)
