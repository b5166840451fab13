"""The caches, and one suite for every store. Redis is the real server."""

import collections
import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
import redis
import torch
from msgspec import msgpack
from torch.utils.data import DataLoader, Subset

from covey.data import CachedDataset, CacheLoader, DiskStore, RedisStore, records
from tests.cluster.ranks import free_port
from tests.support import Child, eventually

needs_redis = pytest.mark.skipif(not shutil.which("redis-server"), reason="needs the redis-server package")


@pytest.fixture
def start_redis(tmp_path):
    def start(*settings):
        host = {"host": "127.0.0.1", "port": free_port()}
        command = ["redis-server", "--bind", host["host"], "--port", str(host["port"]), "--save", "", *settings]
        process = servers.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL))
        servers.callback(process.kill)
        eventually(RedisStore([host]).status)
        return host, process

    with contextlib.ExitStack() as servers:
        yield start


@pytest.fixture(params=["disk", *(pytest.param(name, marks=needs_redis) for name in ("private redis", "two servers"))])
def store(request, start_redis):
    hosts = [start_redis()[0] for _ in range(2)] if request.param == "two servers" else None
    made = DiskStore(keep_free=0) if request.param == "disk" else RedisStore(hosts)
    yield made
    made.shutdown()


def test_a_store(store):
    values = {key: key.encode() * 3 for key in ["", "../a", "é\n*", *map(str, range(30))]}
    store.mset(values)
    store.set("0", b"new")
    assert pickle.loads(pickle.dumps(store)).mget([*values, "absent"]) == [*(values | {"0": b"new"}).values(), None]
    assert (store.num_keys(), store.status()) == (33, True)
    store.clear()
    assert (store.num_keys(), store.get("0")) == (0, None)


class Noting:
    """It notes each load in a file, whichever process makes it."""

    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 12

    def __getitem__(self, index):
        with open(self.file, "a") as file:
            file.write(f"{index}\n")
        return torch.full([2], index), index


@pytest.mark.parametrize("context", ["spawn"] if sys.platform == "win32" else ["fork", "forkserver"])
def test_workers_load_each_sample_once(store, context, tmp_path):
    loader = DataLoader(
        CachedDataset(Noting(tmp_path / "loads"), store), 4, num_workers=2, multiprocessing_context=context
    )
    for _ in range(2):
        assert torch.cat([values[:, 0] + labels for values, labels in loader]).tolist() == list(range(0, 24, 2))
    assert sorted(map(int, (tmp_path / "loads").read_text().split())) == list(range(12))


def never(key):
    raise AssertionError(f"{key} was loaded again")


SAMPLES = [
    None,
    {"a": [1, 2.5, True, "é", b"\0"], (1, 2): collections.OrderedDict(b=()), 3: {}},
    torch.arange(6).view(2, 3).T,
    torch.tensor(1.5, dtype=torch.bfloat16),
    torch.empty(0, 3, dtype=torch.bool),
    np.arange(6, dtype=">u2").reshape(2, 3).T,
    (np.float64(2), np.int8(3), np.array(["ab"]), np.empty((0, 2))),
]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: type(sample).__name__)
def test_samples_come_back_as_they_were_in_a_later_run(sample, tmp_path):
    assert CacheLoader(path=tmp_path, keep_free=0).get(1, lambda key: sample) is sample
    assert repr(CacheLoader(path=tmp_path).get(np.int64(1), never)) == repr(sample)


def test_keys_and_datasets_do_not_collide_and_writes_are_buffered():
    store = DiskStore(keep_free=0)
    cases = [("a_1", 2), ("a", "1_2"), ("a_1", "2"), ("a", (1, 2))]
    assert [CacheLoader(store, name).get(key, lambda key, name=name: (name, key)) for name, key in cases] == cases
    buffered = CacheLoader(store, "b", writer_buffer_size=3)
    assert (buffered.get_many([0, 1], str), buffered.get(0, never), store.num_keys()) == (["0", "1"], "0", 4)
    assert (buffered.get(2, str), store.num_keys()) == ("2", 7)


def test_unnamed_datasets_share_a_folder_and_take_tensors_as_indices(tmp_path):
    for samples in (["a", "b", "c"], ["d", "e"], ["f", "g"]):
        subset = Subset(CachedDataset(samples, path=tmp_path, keep_free=0), torch.tensor([1, 0]))
        assert next(iter(DataLoader(subset, 2))) == [samples[1], samples[0]]


def test_only_a_named_dataset_leaves_its_samples_for_later(tmp_path):
    cached = CachedDataset(["a"], path=tmp_path, keep_free=0, writer_buffer_size=1)
    assert (cached[0], len(list(tmp_path.rglob("*.covey-cache")))) == ("a", 1)
    del cached
    assert not list(tmp_path.iterdir())
    options = {"dataset_name": "list of 1", "path": tmp_path, "keep_free": 0, "writer_buffer_size": 1}
    assert [CachedDataset([sample], **options)[0] for sample in "ab"] == ["a", "a"]


def assert_works_with_one_warning(cache, caplog, message, load=str):
    for _ in range(2):
        assert [cache.get(key, load) for key in range(5)] == list(map(load, range(5)))
    assert [message in record.getMessage() for record in caplog.records] == [True]


@needs_redis
def test_a_dead_server(start_redis, caplog):
    host, process = start_redis()
    cache = CacheLoader("redis", hosts=[host])
    cache.get(0, str)
    process.kill()
    process.wait()
    assert_works_with_one_warning(cache, caplog, "ConnectionError")
    assert not cache.store.status()


@needs_redis
def test_a_full_server(start_redis, caplog):
    assert_works_with_one_warning(CacheLoader("redis", hosts=[start_redis("--maxmemory", "1")[0]]), caplog, "maxmemory")


def test_a_full_disk(caplog):
    assert_works_with_one_warning(CacheLoader(keep_free=1 << 60), caplog, "bytes left")


def test_a_sample_that_is_not_plain_data(caplog):
    assert_works_with_one_warning(CacheLoader(), caplog, "a range cannot be cached", range)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_foreign_records_are_misses_and_run_nothing(tmp_path, caplog):
    cache, payload = CacheLoader(keep_free=0), pickle.dumps(Payload(str(tmp_path / "ran")))
    objects = msgpack.encode(msgpack.Ext(4, msgpack.encode(["O", [1], bytes(8)])))
    cache.store.mset(
        {
            "''_0": payload,
            "''_1": records.encode("''_2", "2"),
            "''_2": records.encode("''_2", "2")[:-1] + b"3",
            "''_3": records._header("''_3", objects) + objects,
            "''_4": b"",
        }
    )
    assert_works_with_one_warning(cache, caplog, "damaged")
    assert (cache.num_keys(), (tmp_path / "ran").exists()) == (5, False)


@needs_redis
def test_shards_nodes_and_other_data(start_redis, monkeypatch):
    hosts = [start_redis()[0] for _ in range(2)]
    clients = [redis.Redis(**host) for host in hosts]
    clients[0].set("theirs", 1)
    RedisStore(hosts).mset(dict.fromkeys(map(str, range(100)), b""))
    assert all(30 < client.dbsize() < 70 for client in clients)
    RedisStore(hosts).clear()
    monkeypatch.setenv("NODE_RANK", "3")
    RedisStore(hosts, cluster_mode=False).mset({"a": b"", "b": b""})
    assert [client.dbsize() for client in clients] == [1, 2]


@needs_redis
def test_private_stores_end_with_their_process(tmp_path):
    program = """
from covey.data import DiskStore, RedisStore
disk, store = DiskStore(), RedisStore()
print(store.stores[0]._client.info()["process_id"])
"""
    with Child("-c", program, env={"TMPDIR": str(tmp_path)}) as child:
        pid = child.hear()
        assert child.wait() == 0
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    assert not list(tmp_path.glob("covey-*"))


@needs_redis
def test_a_private_server_outlasts_ctrl_c_but_not_its_killed_owner(tmp_path):
    program = """
import os, signal, sys
from covey.data import RedisStore
store = RedisStore()
signal.signal(signal.SIGINT, signal.SIG_IGN)
os.killpg(os.getpid(), signal.SIGINT)
print(store.stores[0]._client.info()["process_id"], flush=True)
sys.stdin.read()
"""
    with Child("-c", program, env={"TMPDIR": str(tmp_path)}) as child, socket.socket(socket.AF_UNIX) as connection:
        assert os.getpgid(child.hear()) != child.pid
        connection.connect(str(next(tmp_path.glob("covey-redis-*/socket"))))
        connection.sendall(b"PING\r\n")
        assert connection.recv(99) == b"+PONG\r\n"
        child.kill()
        eventually(lambda: not list(tmp_path.glob("covey-*")))
        assert connection.recv(1) == b""


def test_bad_arguments():
    for message, options in {"backend": {"backend": "memory"}, "hosts": {"backend": "redis", "hosts": ["a:1"]}}.items():
        with pytest.raises(ValueError, match=message):
            CacheLoader(**options)
    with pytest.raises(TypeError, match="prot"):
        RedisStore([{"host": "127.0.0.1", "prot": 1}])
