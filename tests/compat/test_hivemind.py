"""Import paths, the DHT and the averager, as Hivemind's programs spell them."""

import asyncio
import importlib
import math
import pydoc
import re
import sys
import threading
import types

import pytest
import torch

import covey.compat
from covey.compat.hivemind import PATHS
from covey.errors import CoveyError
from tests.support import ROOT, together


def test_every_path_and_name_imports_and_others_say_why_not(hivemind):
    for path in PATHS:
        names = {}
        exec(f"from {path} import *", names)
        assert len(names) > 1
    from hivemind.averaging.partition import AllreduceException
    from hivemind.proto.runtime_pb2 import CompressionType

    assert hivemind.averaging.averager.DecentralizedAverager is hivemind.DecentralizedAverager
    assert AllreduceException is covey.errors.AveragingError
    assert CompressionType.Name(CompressionType.Value("FLOAT16")) == "FLOAT16"
    with pytest.raises(ModuleNotFoundError, match=r"no counterpart of hivemind\.dht\.traverse"):
        importlib.import_module("hivemind.dht.traverse")
    assert not hasattr(hivemind, "Nonsense")
    nest = {"b": [1, (2, 3)], "a": 4}
    assert hivemind.nested_map(max, nest, hivemind.nested_pack([0, 9, 0, 9], nest)) == {"a": 4, "b": [9, (2, 9)]}


@pytest.mark.parametrize(
    ("statement", "replacement"),
    [
        ("from hivemind.optim.progress_tracker import GlobalTrainingProgress", "covey.optim.DiLoCo"),  # OpenDiLoCo
        ("from hivemind.optim.optimizer import logger", "covey.optim.DiLoCo"),
        ("from hivemind.moe.server.connection_handler import ConnectionHandler", "covey.moe.Server"),  # Petals
        ("from hivemind.compression.serialization import deserialize_tensor_stream", "covey.moe.Server"),
        ("from hivemind.proto import runtime_pb2; runtime_pb2.ExpertRequest", "covey.Pipeline"),
        ("from hivemind.averaging.group_info import GroupInfo", "covey.optim.PowerSGD"),  # node0
        ("from hivemind.moe.server.server import _generate_uids", "covey.Pipeline"),
        ("from hivemind.utils.asyncio import enter_asynchronously", "covey.Pipeline"),
        ("from hivemind import TimedStorage", "covey.Pipeline"),
        ("from hivemind.dht.node import Blacklist", "covey.dht.DHTNode"),
    ],
)
def test_an_import_of_an_internal_names_what_replaces_it(hivemind, statement, replacement):
    with pytest.raises(AttributeError if ";" in statement else ImportError, match=replacement) as caught:
        exec(statement, {})
    text = str(caught.value)
    assert all(pydoc.locate(name) for name in re.findall(r"covey(?:\.\w+)+", text))
    assert all((ROOT / page).is_file() for page in re.findall(r"docs/\S+\.md", text))


def test_install_refuses_to_follow_the_real_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "hivemind", types.ModuleType("hivemind"))
    with pytest.raises(CoveyError, match="the real hivemind is already imported"):
        covey.compat.install()


def test_the_dht_of_0_9(hivemind):
    with (
        hivemind.DHT(listen_on="127.0.0.1:*", endpoint="127.0.0.1:*", max_workers=2, start=True) as first,
        hivemind.DHT(initial_peers=[f"{hivemind.LOCALHOST}:{first.port}"], listen=False, start=False) as client,
    ):
        assert client.store("key", (1, "two"), hivemind.get_dht_time() + 60)
        assert (first.get("key").value, client.port, first.get_visible_address()) == ((1, "two"), None, "127.0.0.1")
        waiting = threading.Thread(target=first.join)
        waiting.start()
        first.terminate()
        waiting.join()
    assert not first.is_alive()


def test_needless_options_get_one_notice_and_impossible_ones_raise(hivemind, old_swarm, caplog):
    for _ in range(2):
        dht = old_swarm(nat_port_map=False, host_maddrs=["/ip4/127.0.0.1/tcp/0", "/ip4/127.0.0.1/udp/0/quic"])
    assert [record.message.partition(" effect")[0] for record in caplog.records] == [
        "nat_port_map has no",
        "The UDP addresses in host_maddrs have no",
    ]
    [address] = dht.get_visible_maddrs()
    assert (address["p2p"], address.value_for_protocol("tcp")) == (dht.peer_id.pretty(), str(dht.port))
    with pytest.raises(ValueError, match="use_ipfs cannot be honoured"):
        old_swarm(use_ipfs=True)
    with pytest.raises(TypeError, match="listen_on is the old name of host_maddrs"):
        old_swarm(listen_on="127.0.0.1:*", host_maddrs=[])
    with pytest.raises(TypeError, match="bucket_sise"):
        old_swarm(bucket_sise=3)


async def test_the_asynchronous_node_with_a_validator(hivemind):
    from hivemind.dht.crypto import RSASignatureValidator

    owner, thief = RSASignatureValidator(), RSASignatureValidator(hivemind.utils.crypto.RSAPrivateKey())
    async with await hivemind.dht.DHTNode.create(record_validator=owner) as first:
        peers, time = await first.get_visible_maddrs(latest=True), hivemind.get_dht_time() + 60
        async with await hivemind.dht.DHTNode.create(peers, record_validator=thief, depth_modulo=5) as second:
            stored = [
                await node.store("k", n, time + n, owner.local_public_key) for n, node in enumerate([first, second])
            ]
            found = await second.get_many(["k"], sufficient_expiration_time=math.inf)
    assert (stored, found["k"].value[owner.local_public_key].value) == ([True, False], 0)


def test_averagers_of_0_9_share_one_dht(hivemind, old_swarm):
    dht, tensors = old_swarm(), [torch.full([3], value) for value in (1.0, 2.0, 6.0001)]
    averagers = [
        hivemind.DecentralizedAverager(
            [tensor],
            dht,
            prefix="old",
            target_group_size=3,
            averaging_expiration=60,
            compression_type=hivemind.proto.runtime_pb2.CompressionType.FLOAT16,
            chunk_size_bytes=1 << 16,
            throughput=1.0,
            initial_group_bits=None,
            listen=index > 0,
            listen_on="127.0.0.1:*",
            start=True,
        )
        for index, tensor in enumerate(tensors)
    ]
    groups = together(lambda averager: averager.step(averager.client_mode), averagers)
    assert groups == 3 * [{averager.endpoint: index == 0 for index, averager in enumerate(averagers)}]
    assert isinstance(averagers[0].compression, hivemind.Float16Compression)
    torch.testing.assert_close(tensors, 3 * [torch.full([3], 3.0)], atol=2e-4, rtol=0)


def test_a_failed_step_raises_unless_none_is_asked_for(hivemind, old_swarm, monkeypatch):
    def lonely():
        return hivemind.DecentralizedAverager([torch.ones(1)], old_swarm(), prefix="alone", start=True)

    with pytest.raises(hivemind.averaging.partition.AllreduceException):
        lonely().step(timeout=0.05)
    monkeypatch.setenv("COVEY_NONE_ON_FAILURE", "1")
    averager = lonely()
    assert averager.step(timeout=0.05) is averager.step(timeout=0.05, wait=False).result() is None


def test_a_future_can_be_awaited_and_set_from_another_thread(hivemind):
    async def wait():
        threading.Thread(target=(future := hivemind.MPFuture()).set_result, args=[7]).start()
        return await future

    assert asyncio.run(wait()) == 7
