"""An event loop whose clock skips idle time, and that can freeze one machine's callbacks."""

import asyncio
import collections
import contextvars
import heapq
import itertools

current_machine = contextvars.ContextVar("current_machine", default=None)


class BrokenPromise(AssertionError):
    pass


def check(condition, message):
    if not condition:
        raise BrokenPromise(message)


class Callback:
    __slots__ = ("args", "context", "function")

    def __init__(self, function, args, context):
        self.function, self.args, self.context = function, args, context

    def cancel(self):
        self.function = self.args = None


class VirtualLoop(asyncio.AbstractEventLoop):
    """A callback belongs to the machine named in its context, which tasks and futures pass along."""

    def __init__(self):
        self.errors = []
        self._now = 0.0
        self._ready = collections.deque()
        self._timers = []
        self._order = itertools.count()

    def run(self, coroutine):
        asyncio.events._set_running_loop(self)
        try:
            main, steps_at_this_time = self.create_task(coroutine), 0
            while not main.done():
                if self._ready:
                    callback = self._ready.popleft()
                else:
                    check(self._timers, "hang: nothing is left to happen")
                    when, _, callback = heapq.heappop(self._timers)
                    if when > self._now:
                        self._now, steps_at_this_time = when, 0
                steps_at_this_time += 1
                if steps_at_this_time > 5_000_000:
                    raise BrokenPromise("hang: a busy loop lets no time pass")
                self._run(callback)
            return main.result()
        finally:
            asyncio.events._set_running_loop(None)

    def resume(self, callbacks):
        self._ready.extend(callbacks)

    def _run(self, callback):
        if callback.function is None:
            return
        machine = callback.context.get(current_machine)
        if machine is not None and machine.backlog is not None:
            machine.backlog.append(callback)
            return
        try:
            callback.context.run(callback.function, *callback.args)
        except Exception as error:
            self.errors.append(error)

    def time(self):
        return self._now

    def call_soon(self, function, *args, context=None):
        callback = Callback(function, args, contextvars.copy_context() if context is None else context)
        self._ready.append(callback)
        return callback

    call_soon_threadsafe = call_soon

    def call_later(self, delay, function, *args, context=None):
        # A real clock always moves on, however small the delay.
        return self.call_at(self._now + max(delay, 1e-9), function, *args, context=context)

    def call_at(self, when, function, *args, context=None):
        callback = Callback(function, args, contextvars.copy_context() if context is None else context)
        heapq.heappush(self._timers, (when, next(self._order), callback))
        return callback

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coroutine, **options):
        return asyncio.Task(coroutine, loop=self, **options)

    def call_exception_handler(self, context):
        self.errors.append(context.get("exception") or RuntimeError(context["message"]))

    def get_debug(self):
        return False

    def is_closed(self):
        return False
