"""The keywords and methods of Hivemind's smaller classes."""

import pytest
import torch

from covey.compression import CompressionInfo


def test_descriptors_of_tensors(hivemind):
    described = hivemind.TensorDescriptor((2, 3), torch.half, torch.strided, torch.device("meta"), True, compression=2)
    zeros = described.make_zeros(dtype=torch.double)
    assert (zeros.shape, zeros.dtype, zeros.is_meta, zeros.requires_grad) == ((2, 3), torch.double, True, True)
    tensor = torch.ones(4)
    torch.testing.assert_close(hivemind.TensorDescriptor.from_tensor(tensor).make_zeros(), torch.zeros(4))
    info = hivemind.CompressionInfo.from_tensor(tensor, "name", described, role=hivemind.TensorRole.GRADIENT)
    assert (info.key, info.descriptor, info.role) == ("name", described, hivemind.TensorRole.GRADIENT)
    assert isinstance(CompressionInfo.from_tensor(tensor), hivemind.CompressionInfo)
    codec = hivemind.Float16Compression()
    assert codec.extract(codec.compress(tensor, hivemind.CompressionInfo.from_tensor(tensor))).equal(tensor)


def test_nests_compare_by_structure(hivemind):
    others = [{"a": [3, 4]}, {"a": [3]}, {"b": [3, 4]}, {"a": [3, [4]]}]
    assert [hivemind.nested_compare({"a": [1, 2]}, other) for other in others] == [True, False, False, False]


def test_the_protocol_of_a_chosen_address(hivemind):
    addresses = ["/ip4/127.0.0.1/tcp/1", "/ip6/::1/tcp/1"]
    assert hivemind.choose_ip_address(addresses) == "127.0.0.1"
    assert hivemind.choose_ip_address(addresses, protocol_priority=["ip6", "ip4"]) == "::1"
    with pytest.raises(ValueError, match="an IP address of ip6"):
        hivemind.choose_ip_address(addresses[:1], protocol_priority=["ip6"])


def test_overlapping_blocks_count_their_time_once(hivemind):
    now = 0
    speed = hivemind.PerformanceEMA(alpha=1, clock=lambda: now)
    now = 100
    with speed.update_threadsafe(6):
        with speed.update_threadsafe(8):
            now = 104
        assert speed.samples_per_second == 8 / 4
        now = 106
    assert speed.samples_per_second == 6 / 2


def test_averagers_give_futures_of_their_group_bits(hivemind, old_swarm):
    weight, options = torch.nn.Parameter(torch.ones(1)), {"dht": old_swarm(), "start": True}
    state = hivemind.TrainingStateAverager(optimizer=torch.optim.SGD([weight]), prefix="state", **options)
    for averager in [
        hivemind.DecentralizedAverager([torch.ones(1)], prefix="plain", **options),
        hivemind.GradientAverager([weight], prefix="gradients", **options),
        state,
    ]:
        assert averager.set_group_bits("01", wait=False).result() is None
        assert averager.get_group_bits(wait=False).result() == averager.get_group_bits() == "01"
    assert not state.averaging_in_progress
    state.step(averaging_round=True, delay_averaging=True)
    assert state.averaging_in_progress
    assert isinstance(options["dht"].get("key", return_future=True), hivemind.MPFuture)
    assert not isinstance(state, type(hivemind.MPFuture(use_lock=False)))
