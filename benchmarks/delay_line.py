"""Passes packets between two tap devices after a delay, as not all kernels have netem. It ends when its input does.

TCP's large segments stay whole on the way. Cut into packets, 100 Mbit/s on four links would fill two cores.
"""

import collections
import contextlib
import fcntl
import os
import random
import select
import struct
import sys
import time

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
TAP_WITH_OFFLOAD_HEADERS, CHECKSUMS_AND_SEGMENTS = 0x0002 | 0x1000 | 0x4000, 0x01 | 0x02
LEAST_SLEEP = 0.0005


def open_tap(name):
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITH_OFFLOAD_HEADERS))
    fcntl.ioctl(tap, TUNSETOFFLOAD, CHECKSUMS_AND_SEGMENTS)
    return tap


def forward(near, far, delay, jitter):
    """Packets keep their order."""
    lines = [(near, far, collections.deque()), (far, near, collections.deque())]
    while True:
        now = time.monotonic()
        for source, target, queue in lines:
            with contextlib.suppress(BlockingIOError):
                while True:
                    queue.append((now + delay + random.uniform(-jitter, jitter), os.read(source, 1 << 17)))
            while queue and queue[0][0] <= now:
                os.write(target, queue.popleft()[1])
        time.sleep(LEAST_SLEEP)
        pause = min((max(queue[0][0] - time.monotonic(), 0) for *_, queue in lines if queue), default=None)
        if sys.stdin in select.select([near, far, sys.stdin], [], [], pause)[0]:
            return


if __name__ == "__main__":
    taps = list(map(open_tap, sys.argv[1:3]))
    print(flush=True)
    sys.stdin.readline()  # The devices are up.
    forward(*taps, *map(float, sys.argv[3:]))
