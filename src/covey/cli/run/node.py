"""What `ssh` runs on each host: it reads a job, and runs it for as long as its input stays open."""

import json
import os
import signal
import sys
import threading

from covey.cli.run.ssh import Job
from covey.utils.exits import exiting_on_error
from covey.utils.text import printable, reason_for


def main() -> None:
    job = Job(*json.loads(sys.stdin.readline() or sys.exit(1)))
    lifeline = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # The ranks inherit this.
    threading.Thread(target=_stop_at_end_of, args=[lifeline], daemon=True).start()
    os.environ.update(job.variables)
    try:
        os.chdir(job.folder)
    except OSError as error:
        sys.exit(f"error: this host needs the folder {printable(job.folder)}: {reason_for(error)}")

    from covey.cli.run.launch import launch  # Only now, since torch reads some variables as it loads.

    with exiting_on_error():
        launch(job.words, job.placement)


def _stop_at_end_of(descriptor: int) -> None:
    while os.read(descriptor, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)  # torchrun passes it on to the ranks.


if __name__ == "__main__":
    main()
