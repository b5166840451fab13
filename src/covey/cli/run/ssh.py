"""Starting a node on each host, and stopping them all.

A job goes through the standard input of `ssh`, so no shell sees its arguments and no process list its variables. The
node stops when that input ends, so it cannot outlive us.
"""

import argparse
import contextlib
import json
import queue
import re
import shlex
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from covey.errors import ClusterError
from covey.utils.text import reason_for

_HOST = re.compile(r"(?:(?P<user>\w[\w.@-]*)@)?(?:(?P<name>\w[\w.-]*)|\[(?P<ipv6>[\w:.%]+)\])(?::(?P<port>\d{1,5}))?")
_OPTIONS = ["-T", "-oBatchMode=yes", "-oConnectTimeout=30", "-oServerAliveInterval=15"]
_SSH_FAILED = 255
_STOP_SECONDS = 45  # torchrun gives its ranks 30.


class Host(NamedTuple):
    name: str
    user: str | None
    port: int | None


class Job(NamedTuple):
    words: list[str]
    folder: str
    variables: dict[str, str]
    placement: dict[str, Any]


def parse_hosts(text: str) -> list[Host]:
    hosts = []
    for word in text.replace(",", " ").split() or [text]:
        if not (match := _HOST.fullmatch(word)):
            raise argparse.ArgumentTypeError(f"{word!r} is not of the form [USER@]HOST[:PORT]")
        hosts.append(Host(match["name"] or match["ipv6"], match["user"], int(match["port"] or 0) or None))
    return hosts


def run_on_hosts(hosts: Sequence[Host], jobs: Sequence[Job], ssh: list[str], python: str, needed: int) -> None:
    """Wait for all nodes. Stop them on Ctrl-C, or when too many have failed to leave the `needed` number."""
    ends: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()
    sessions: list[subprocess.Popen[bytes]] = []
    try:
        for host, job in zip(hosts, jobs, strict=True):
            sessions.append(_connect(host, ssh, python))
            threading.Thread(target=_attend, args=[len(sessions) - 1, sessions[-1], job, ends], daemon=True).start()
        spare = len(hosts) - needed
        for _ in hosts:
            node, status = ends.get()
            if status:
                what = "was lost or refused by ssh" if status == _SSH_FAILED else f"ended with status {status}"
                if (spare := spare - 1) < 0:
                    raise ClusterError(f"node {node} on {hosts[node].name} {what}; see its output above")
                print(f"Node {node} on {hosts[node].name} {what}; the others go on.", file=sys.stderr)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        _stop(sessions)


def _connect(host: Host, ssh: list[str], python: str) -> subprocess.Popen[bytes]:
    address = [*(["-l", host.user] if host.user else []), *(["-p", str(host.port)] if host.port else [])]
    command = [*ssh, *_OPTIONS, *address, "--", host.name, shlex.join(["exec", python, "-m", "covey.cli.run.node"])]
    try:  # In a session of its own, Ctrl-C does not cut off what the nodes say as they stop.
        return subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    except OSError as error:
        raise ClusterError(f"cannot run {command[0]}: {reason_for(error)}") from error


def _attend(node: int, session: subprocess.Popen[bytes], job: Job, ends: queue.SimpleQueue[tuple[int, int]]) -> None:
    with contextlib.suppress(OSError, ValueError):  # It has ended or been stopped, and its status will say so.
        if session.stdin:
            session.stdin.write(json.dumps(job).encode() + b"\n")
    ends.put((node, session.wait()))


def _stop(sessions: Sequence[subprocess.Popen[bytes]]) -> None:
    for session in sessions:
        if session.stdin:
            session.stdin.close()
    with contextlib.suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
        for session in sessions:
            session.wait(_STOP_SECONDS)
    for session in sessions:
        session.kill()
