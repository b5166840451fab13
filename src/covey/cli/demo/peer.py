"""A peer process: takes orders on standard input, reports on standard output, and dies with its supervisor."""

import os
import queue
import sys
import threading
import traceback

import msgspec

from covey.cli.demo.messages import Assignment, Order, Report, to_line
from covey.errors import CoveyError


def main() -> None:
    assignments: queue.SimpleQueue[Assignment] = queue.SimpleQueue()
    time_is_up = threading.Event()

    # On Windows, a library that looks at standard input while it loads would wait for our read of it to end.
    orders = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def follow_orders() -> None:
        try:
            for order in map(msgspec.json.Decoder(Order).decode, orders):
                if isinstance(order, Assignment):
                    assignments.put(order)
                else:
                    time_is_up.set()
        finally:
            os._exit(1)  # The pipe closes however the supervisor ends, even by SIGKILL.

    def report(message: Report) -> None:
        sys.stdout.buffer.write(to_line(message))
        sys.stdout.buffer.flush()

    threading.Thread(target=follow_orders).start()
    try:
        from covey.cli.demo.training import Trainer  # Slow, so the pipe is watched first.

        Trainer(sys.argv[1], report, time_is_up).run(assignments.get())
    except Exception as error:
        print(error if isinstance(error, CoveyError | OSError) else traceback.format_exc(), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)  # A normal exit would wait for the thread that reads orders.


if __name__ == "__main__":
    main()
