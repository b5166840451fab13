"""Time `covey dht` from its launch until it prints an address, and check that the address works."""

import statistics
import time
from pathlib import Path

import covey
from benchmarks.process import Child, resources


def measure():
    start = time.perf_counter()
    with Child("-m", "covey", "dht", "--host_maddrs", "127.0.0.1:0") as node:
        address = next(word for line in node.stdout for word in line.split() if word.startswith("/ip4/"))
        seconds = time.perf_counter() - start
        with covey.DHT(address, start=True, client_mode=True) as dht:
            assert dht.store("key", "value", covey.get_dht_time() + 10)
        assert "torch" not in Path(f"/proc/{node.pid}/maps").read_text(), "it imported torch"
        return seconds, resources(node.pid)["peak_mb"]


if __name__ == "__main__":
    times, megabytes = zip(*(measure() for _ in range(9)), strict=True)
    print(f"covey dht: ready in {statistics.median(times):.3f} s, at most {max(megabytes):.0f} MB, without torch")
