"""Downloading a donor's state, and refusing one that is malformed."""

import contextlib
import gc
import threading
import weakref

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import covey
from covey.averaging.state.snapshots import decode_state, encode_state
from covey.averaging.state.transfer import Snapshot
from covey.compression import Float16Compression, NoCompression
from covey.errors import ProtocolError
from covey.net.frames import encode
from covey.utils.serialization import pack
from tests.accelerator.devices import on_any_device
from tests.averaging.helpers import PATIENCE, averager, group_of, randn
from tests.support import eventually


def donor(dht, get_state, **options):
    class Custom(covey.DecentralizedAverager):
        def get_current_state(self):
            return get_state()

    return Custom(torch.zeros(1), dht, prefix="test", start=True, **options)


def joiner(dht, **options):
    return averager(dht, torch.zeros(1), allow_state_sharing=False, **options)


def test_a_donor_in_the_middle_of_a_round_gives_a_whole_state(swarm):
    busy, slow = group_of(swarm, [torch.zeros(1 << 20), torch.full((1 << 20,), 2.0)])
    slow.allow_state_sharing = False
    asked, get_state = threading.Event(), busy.get_current_state
    busy.get_current_state = lambda: (asked.set(), get_state())[1]
    steps = [busy.step(wait=False), slow.step(wait=False, require_trigger=True)]
    eventually(lambda: steps[0].began_allreduce)
    download = joiner(swarm()).load_state_from_peers(wait=False)
    assert asked.wait(PATIENCE)
    steps[1].allow_allreduce()
    _, (tensor,) = download.result(PATIENCE)
    assert tensor.unique().tolist() == [1.0]


def test_a_donor_frees_its_snapshot_without_a_garbage_collection(swarm, monkeypatch, request):
    snapshots, make = [], Snapshot.of

    def remembered(*parts):
        snapshots.append(weakref.ref(snapshot := make(*parts)))
        return snapshot

    monkeypatch.setattr(Snapshot, "of", remembered)
    gc.disable()
    request.addfinalizer(gc.enable)
    averager(swarm(), randn(700_000, seed=0))
    assert joiner(swarm()).load_state_from_peers()
    eventually(lambda: snapshots[0]() is None)


def test_a_download_returns_the_tensors_without_applying_them(swarm):
    theirs, ours = randn(700_000, seed=0), torch.zeros(700_000)
    averager(swarm(), theirs, initial_group_bits="01")
    peer = averager(swarm(client_mode=True), ours)
    for metadata, (tensor,) in (peer.load_state_from_peers(), peer.load_state_from_peers(wait=False).result()):
        assert metadata == {"group_key": "01"}
        assert torch.equal(tensor, theirs)
    assert not ours.any()


@on_any_device
def test_a_custom_state_of_any_dtype_is_taken_once_per_request(swarm, device):
    tensors = [
        torch.arange(6).view(2, 3).t(),
        torch.tensor(True),
        torch.zeros(0, 4),
        torch.zeros(600_000),  # Its chunks are equal.
        randn(5, seed=0).bfloat16().requires_grad_(),
        torch.tensor([1 + 2j]).conj(),
    ]
    calls = []
    donor(swarm(), lambda: calls.append(None) or ({"epoch": (1, 2)}, [tensor.to(device) for tensor in tensors]))
    metadata, loaded = joiner(swarm()).load_state_from_peers()
    assert (metadata, len(calls)) == ({"epoch": (1, 2)}, 1)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)


def test_priorities_choose_the_donor_and_sharing_can_stop(swarm):
    a, b = (donor(swarm(), lambda name=name: (name, [])) for name in "ab")
    peer = joiner(swarm())
    for best, name, priority in ((a, "a", 1), (b, "b", 2), (a, "a", float("inf"))):
        best.state_sharing_priority = priority
        eventually(lambda name=name: all(peer.load_state_from_peers()[0] == name for _ in range(10)))
    a.allow_state_sharing = False
    assert peer.load_state_from_peers()[0] == "b"
    b.allow_state_sharing = False
    assert peer.load_state_from_peers() is None
    a.allow_state_sharing = True
    assert eventually(peer.load_state_from_peers)[0] == "a"


def test_a_lossy_state_codec_spares_integers_and_step_counts(swarm):
    weights, exact = randn(1000, seed=0), [torch.tensor([2**40 + 1]), torch.tensor(100_001.0)]
    donor(swarm(), lambda: (None, [weights, *exact]), state_compression=Float16Compression())
    _, loaded = joiner(swarm()).load_state_from_peers()
    torch.testing.assert_close(loaded, [weights.half().float(), *exact], rtol=0, atol=0)


def test_a_custom_state_codec_is_needed_on_both_sides(swarm, caplog):
    class Private(NoCompression):
        pass

    donor(swarm(), lambda: (None, [torch.ones(3)]), state_compression=Private())
    assert joiner(swarm()).load_state_from_peers() is None
    assert "uses Private(); pass that as state_compression" in caplog.text
    assert joiner(swarm(), state_compression=Private()).load_state_from_peers()[1][0].tolist() == [1, 1, 1]


@pytest.mark.logs_errors
def test_a_donor_that_raises_is_passed_over(swarm, caplog):
    donor(swarm(), lambda: 1 / 0)
    peer = joiner(swarm())
    assert peer.load_state_from_peers() is None
    assert "division by zero" in caplog.text
    donor(swarm(), lambda: ("sound", []))
    assert [peer.load_state_from_peers()[0] for _ in range(5)] == ["sound"] * 5


def test_a_download_gives_up_at_its_timeout(swarm, caplog):
    released = threading.Event()
    donor(swarm(), lambda: (released.wait(PATIENCE), []))
    assert joiner(swarm()).load_state_from_peers(timeout=0.1) is None
    released.set()
    assert "the timeout passed" in caplog.text


def forged(tensors, chunks, codec="NoCompression()", metadata=None):
    return Snapshot.of(encode([metadata or pack(None), codec, tensors]), [memoryview(chunk) for chunk in chunks])


def decode(snapshot):
    return decode_state(snapshot, NoCompression(), max_bytes=1 << 22)


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        (forged([["torch.float32", [1 << 40], False]], []), "state_bytes"),
        (forged([["torch.float32", [0, 1 << 50, 1 << 50], False]], []), "state_bytes"),
        (forged([["torch.float32", [-1], False]], []), ">= 0"),
        (forged([["torch.float32", [2], False]], []), "does not match its chunks"),
        (forged([], [b"spare"]), "does not match its chunks"),
        (forged([["torch.float32", [2], False]], [bytes(7)]), "take 8 bytes, not 7"),
        (forged([["os.system", [2], False]], [bytes(8)]), "not a dtype"),
        (forged([["torch.int32", [2], True]], [bytes(4)], "Float16Compression()"), "tensor 0 cannot be decoded"),
        (forged([], [], "Unknown()"), "Unknown"),
    ],
)
def test_a_forged_snapshot_is_refused_with_its_fault(snapshot, cause):
    with pytest.raises(ProtocolError, match=cause):
        decode(snapshot)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@settings(max_examples=300)
@given(
    dtype=st.sampled_from(sorted({d for d in vars(torch).values() if isinstance(d, torch.dtype)}, key=str)),
    size=st.lists(st.integers(0, 3), max_size=3),
    width=st.sampled_from([None, 1, 2]),
    is_encoded=st.booleans(),
    codec=st.sampled_from(["NoCompression()", "Float16Compression()"]),
)
def test_any_header_gives_what_it_describes_or_a_protocol_error(dtype, size, width, is_encoded, codec):
    payload = bytes(torch.Size(size).numel() * (width or dtype.itemsize))
    with contextlib.suppress(ProtocolError):
        _, (tensor,) = decode(forged([[str(dtype), size, is_encoded]], [payload] if payload else [], codec))
        assert (list(tensor.shape), tensor.dtype) == (size, dtype)


@settings(max_examples=500)
@given(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 2), st.binary(max_size=3)), min_size=1, max_size=3))
def test_a_damaged_header_gives_a_bounded_state_or_a_protocol_error(edits):
    sound = encode_state(({"a": (1, [2.0])}, [torch.ones(2, 3), torch.arange(4)]), Float16Compression())
    header = bytearray(sound.header)
    for position, removed, inserted in edits:
        header[position % len(header) : position % len(header) + removed] = inserted
    with contextlib.suppress(ProtocolError):
        _, tensors = decode(Snapshot.of(bytes(header), sound.chunks))
        assert sum(tensor.nbytes for tensor in tensors) <= 4 * sum(map(len, sound.chunks))
