"""A store in Redis servers: the user's, or a private one."""

import functools
import itertools
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.data.store import Cleanup, ClusterStore, Store
from covey.utils.checks import check_count
from covey.utils.environment import get_node_rank
from covey.utils.extras import import_extra

_PREFIX = "covey:"  # A server may hold other data, which `clear` must leave.
_PATIENCE = 5.0
_START_SECONDS = 30.0
_GUARD = 'read -r line; kill -9 "$0"; rm -rf "$1"'  # Its input ends with our process, however that ends.


class RedisStore(ClusterStore):
    """Keeps values in Redis servers, under the prefix `covey:`. It needs the `redis` extra.

    Args:
        hosts: Dicts of redis-py's arguments, as in `[{"host": "cache", "port": 6379}]`. Without any, this process
            starts a private `redis-server` on a Unix socket. That server ends with the process, even a killed one,
            since a small shell waits for that.
        cluster_mode: Whether to spread the keys over all hosts. Otherwise node n uses only host n modulo their number.
        capacity_per_node: The bytes beyond which a private server evicts values at random.
    """

    def __init__(
        self,
        hosts: Sequence[Mapping[str, Any]] | None = None,
        cluster_mode: bool = True,
        capacity_per_node: int = 100 << 30,
    ) -> None:
        import_extra("redis", "redis")
        if hosts is None:
            super().__init__([_start_server(check_count("capacity_per_node", capacity_per_node))])
            return
        if not hosts or not all(isinstance(host, Mapping) for host in hosts):
            raise ValueError("hosts must be a list of dicts, such as [{'host': 'cache', 'port': 6379}]")
        if not cluster_mode:
            hosts = [hosts[get_node_rank() % len(hosts)]]
        super().__init__([_Server(host, Cleanup()) for host in hosts])


class _Server(Store):
    def __init__(self, address: Mapping[str, Any], cleanup: Cleanup) -> None:
        self._address, self._cleanup = dict(address), cleanup
        self._client.get_connection_kwargs()  # So that a mistyped argument raises here, and is not taken for a miss.

    @functools.cached_property
    def _client(self) -> Any:
        """It connects anew after a fork."""
        redis = import_extra("redis", "redis")
        once = redis.retry.Retry(redis.backoff.NoBackoff(), 0)
        return redis.Redis(
            **{"socket_timeout": _PATIENCE, "socket_connect_timeout": _PATIENCE, "retry": once} | self._address
        )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def mset(self, values: Mapping[str, bytes]) -> None:
        self._client.mset({_PREFIX + key: value for key, value in values.items()})

    def mget(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(self._client.mget([_PREFIX + key for key in keys]))

    def num_keys(self) -> int:
        return len(set(self._client.scan_iter(f"{_PREFIX}*", 1000)))

    def clear(self) -> None:
        keys = self._client.scan_iter(f"{_PREFIX}*", 1000)
        while some := list(itertools.islice(keys, 1000)):
            self._client.delete(*some)

    def status(self) -> bool:
        try:
            return bool(self._client.ping())
        except import_extra("redis", "redis").RedisError:
            return False

    def shutdown(self) -> None:
        self._client.close()
        self._cleanup()


def _start_server(capacity: int) -> _Server:
    """It listens only on a socket in a folder that other users cannot enter."""
    if sys.platform == "win32":
        raise OSError("a private Redis needs Linux or macOS; pass hosts, or use the disk as the backend")
    if not (program := shutil.which("redis-server")):
        raise FileNotFoundError("a private Redis needs redis-server, as from `apt install redis-server`; or pass hosts")
    folder = Path(tempfile.mkdtemp(prefix="covey-redis-"))
    settings = {"port": 0, "unixsocket": folder / "socket", "dir": folder, "logfile": folder / "log", "save": ""}
    settings |= {"maxmemory": capacity, "maxmemory-policy": "allkeys-random"}
    command = [program, *(word for k, v in settings.items() for word in (f"--{k}", str(v)))]
    # In sessions of their own, so that neither Ctrl-C in a notebook nor a launcher's signal to our group ends them.
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    guard_command = ["/bin/sh", "-c", _GUARD, str(process.pid), str(folder)]
    guard = subprocess.Popen(guard_command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True)

    def stop() -> None:
        for child in (guard, process):
            with child:
                child.kill()
        shutil.rmtree(folder, ignore_errors=True)

    server = _Server({"unix_socket_path": str(folder / "socket")}, Cleanup(stop))
    deadline = time.monotonic() + _START_SECONDS
    while not server.status():
        if process.poll() is not None or time.monotonic() > deadline:
            log = (folder / "log").read_text(errors="replace") if (folder / "log").exists() else "see its output"
            server.shutdown()
            raise OSError(f"redis-server did not start: {log[-500:]}")
        time.sleep(0.01)
    return server
