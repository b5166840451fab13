"""Checkpoints restore everything, and no failure costs an earlier one or changes the model."""

import copy
import functools
import os
import pickle
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import covey
from covey.checkpoint import folder as checkpoint_folder
from covey.checkpoint import format as checkpoint_format
from covey.errors import CheckpointError
from covey.optim import DiLoCo, PowerSGD, SparseLoCo, StreamingDiLoCo
from tests.optim.helpers import Peer, adam, assert_identical, loss_of, mlp, sgd, train, warm_up, weights_of
from tests.support import ROOT, eventually

# Every later release must load this file, so never write it anew.
VERSION_1 = Path(__file__).with_name("checkpoint_version_1.safetensors")

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits or permissions")


def local(strategy):
    return {"strategy": strategy, "target_batch_size": None}


@pytest.fixture
def alone(swarm):
    """Make peers that each have a run of their own."""
    dht, names = swarm(), iter(range(100))
    return lambda model=None, **options: Peer(dht, model, **{"run_id": f"run{next(names)}", **options})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


def take_steps(peer, seeds):
    for seed in seeds:
        peer.opt.zero_grad()
        loss_of(peer.model, torch.randn(4, 4, generator=torch.Generator().manual_seed(seed))).backward()
        peer.opt.step(batch_size=4)
    peer.opt.wait_for_delayed_updates()


def state_of(peer):
    state = peer.opt.state_dict()
    rates = [group["lr"] for group in state["param_groups"]]
    return copy.deepcopy([weights_of(peer.model), state["state"], state.get("covey", {}).get("tensors", {}), rates])


def assert_refused(peer, path, cause):
    before = state_of(peer)
    with pytest.raises(CheckpointError, match=cause) as error:
        peer.opt.load_checkpoint(path)
    assert str(path) in str(error.value)
    assert_identical(before, state_of(peer))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float64, {}),
        (torch.bfloat16, {"offload_optimizer": False}),
        (torch.bfloat16, {"offload_optimizer": True}),
        (torch.float32, {"strategy": PowerSGD(1)}),
        (torch.bfloat16, local(DiLoCo(3))),
        (torch.float32, local(SparseLoCo(3, top_k=4))),
    ],
    ids=["default", "bf16", "offloaded bf16", "powersgd", "diloco", "sparse"],
)
def test_a_restored_peer_goes_on_like_an_unbroken_one(alone, path, dtype, options):
    unbroken, restored = (alone(mlp(seed, norm=True, dtype=dtype), scheduler=warm_up, **options) for seed in (0, 1))
    take_steps(unbroken, range(8))
    unbroken.opt.save_checkpoint(path)
    assert restored.opt.load_checkpoint(str(path)) is None
    for peer in (unbroken, restored):
        take_steps(peer, range(8, 20))
    assert restored.opt.local_epoch == unbroken.opt.local_epoch >= 5
    assert_identical(state_of(unbroken), state_of(restored))


@pytest.mark.parametrize("options", [{}, local(DiLoCo(3))], ids=["default", "diloco"])
@pytest.mark.parametrize("offloads", [False, True])
def test_peers_with_and_without_offloading_read_each_others_files(alone, path, options, offloads):
    saved, restored = (alone(mlp(int(own)), offload_optimizer=own, **options) for own in (offloads, not offloads))
    take_steps(saved, range(8))
    saved.opt.save_checkpoint(path)
    restored.opt.load_checkpoint(path)
    for peer in (saved, restored):
        take_steps(peer, range(8, 12))
    assert_identical(weights_of(saved.model), weights_of(restored.model))


@pytest.mark.parametrize(
    "options", [{"delay_grad_averaging": True}, local(StreamingDiLoCo(2))], ids=["delayed", "streaming"]
)
def test_periodic_checkpoints_are_of_one_epoch_while_rounds_run_in_the_background(alone, tmp_path, options):
    peer, restored = alone(**options), alone(mlp(1), **options)
    peer.opt.save_periodically(tmp_path, every=1, keep=9)
    fingerprints, is_local = {}, peer.opt.strategy.takes_local_steps
    while peer.opt.local_epoch < 6:
        peer.step()
        fingerprints[peer.opt.local_epoch] = peer.opt.fingerprint
    files = list(zip(epochs_in(tmp_path), sorted(tmp_path.glob("epoch-*")), strict=True))
    assert len(files) >= 3
    for epoch, file in files:
        restored.opt.load_checkpoint(file)
        assert restored.opt.local_epoch == epoch
        if is_local:
            assert restored.opt.fingerprint == fingerprints[epoch]
        elif epoch in peer.weights:
            assert_identical(peer.weights[epoch], weights_of(restored.model))


@pytest.mark.parametrize("options", [{}, local(DiLoCo(2))], ids=["default", "diloco"])
@pytest.mark.parametrize("fresh_is_first", [False, True])
def test_a_checkpoint_beats_a_fresh_peer(swarm, path, options, fresh_is_first):
    old = Peer(swarm(), **options)
    old.train_until(3)
    old.opt.shutdown()
    old.opt.save_checkpoint(path)
    peers = [Peer(swarm(), mlp(seed), **options) for seed in (1, 2)]
    fresh, restored = peers if fresh_is_first else peers[::-1]
    restored.opt.load_checkpoint(path)
    eventually(lambda: not fresh.opt.is_synchronized_with_peers())
    fresh.opt.load_state_from_peers()
    assert fresh.opt.local_epoch == 3
    assert_identical(*map(state_of, (old, restored, fresh)))
    train(peers, 5)
    assert fresh.opt.fingerprint == restored.opt.fingerprint != old.opt.fingerprint


def test_weights_that_were_loaded_after_the_optimizer_was_made_are_the_ones_saved(alone, path):
    saved, restored = (alone(mlp(seed), **local(DiLoCo(2))) for seed in (0, 1))
    saved.model.load_state_dict(weights_of(mlp(2)))
    saved.opt.save_checkpoint(path)
    restored.opt.load_checkpoint(path)
    assert_identical(dict(weights_of(mlp(2))), restored.opt.state_averager.state.shared_weights)


class Tied(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.second, self.vocabulary = nn.Linear(4, 4), nn.Linear(4, 4), {"seed": seed}
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)

    def forward(self, batch):
        return self.second(self.first(batch).tanh())

    def get_extra_state(self):
        return self.vocabulary

    def set_extra_state(self, state):
        self.vocabulary = state


@pytest.mark.parametrize("compiled", [0, 1])
def test_tied_and_frozen_weights_and_extra_state_pass_between_plain_and_compiled_models(alone, path, compiled, caplog):
    models = [Tied(0), Tied(1)]
    saved, restored = (alone(torch.compile(m, backend="eager") if i == compiled else m) for i, m in enumerate(models))
    saved.opt.save_checkpoint(path, frozen=True)
    restored.opt.load_checkpoint(path)
    assert_identical(*map(weights_of, models))
    assert models[1].vocabulary == {"seed": 0}
    assert models[1].second.weight is models[1].first.weight
    assert "frozen weights" in caplog.text
    assert_identical(safetensors.torch.load_file(path)["model/first.weight"], models[0].first.weight.detach())


def test_extra_state_is_put_back_when_the_rest_does_not_fit(alone, path):
    alone(Tied(0)).opt.save_checkpoint(path, frozen=True)
    content = checkpoint_format.read(path)
    content["optimizer"]["state"]["local_epoch"] = -1
    checkpoint_format.write(path, content)
    assert_refused(alone(Tied(1)), path, "local_epoch")


@pytest.mark.parametrize("kind", [covey.GradScaler, torch.amp.GradScaler])
def test_the_scaler_is_restored(alone, path, kind, caplog):
    peer, saved, restored = alone(), kind("cpu", init_scale=8.0, growth_interval=7), kind("cpu")
    peer.opt.save_checkpoint(path, scaler=saved)
    peer.opt.load_checkpoint(path, scaler=restored)
    assert restored.state_dict() == saved.state_dict()
    peer.opt.save_checkpoint(path)
    peer.opt.load_checkpoint(path, scaler=restored)
    assert "without a scaler" in caplog.text
    with pytest.raises(TypeError, match="must be a GradScaler"):
        peer.opt.load_checkpoint(path, scaler=saved.state_dict())


def test_extra_data_comes_back_as_it_was(alone, path):
    peer, grid = alone(), torch.arange(6.0).view(2, 3)
    dtypes = [torch.bool, torch.uint16, torch.float16, torch.float8_e4m3fn, torch.complex64, torch.complex128]
    tensors = [tensor.to(dtype) for dtype in dtypes for tensor in (grid, grid.T, grid[1, 1], grid[:0])]
    tensors += [grid, grid, grid[1], grid[:, 1], grid[0, :1].expand(3), (grid * 1j).conj(), torch.get_rng_state()]
    data = {"text": "é", 3: [None, True, 1.5, b"\0"], (1, 2): ("tensor", 0), "empty": [(), {}]}
    peer.opt.save_checkpoint(path, extra={"data": data, "tensors": tensors})
    expected = torch.rand(3)
    extra = peer.opt.load_checkpoint(path)
    assert extra["data"] == data
    assert [(t.dtype, t.shape, t.tolist()) for t in extra["tensors"]] == [
        (t.dtype, t.shape, t.tolist()) for t in tensors
    ]
    torch.set_rng_state(extra["tensors"][-1])
    assert_identical(expected, torch.rand(3))


def test_what_cannot_be_saved_is_named_and_costs_no_checkpoint(alone, path):
    peer, loop = alone(), []
    loop.append(loop)
    peer.opt.save_checkpoint(path)
    before = path.read_bytes()
    for extra, cause in [
        ({"seen": [1, {2}]}, r"extra\['seen'\]\[1\] is of type set"),
        (1 << 100, "64-bit integers"),
        ({print: 1}, "has a key of type"),
        (torch.eye(2).to_sparse(), "extra is not a dense tensor"),
        (loop, "nested too deeply"),
    ]:
        with pytest.raises(CheckpointError, match=cause):
            peer.opt.save_checkpoint(path, extra=extra)
    for target, cause in [(path.parent, "it is a directory"), (path / "below", "could not write")]:
        with pytest.raises(CheckpointError, match=cause):
            peer.opt.save_checkpoint(target)
    peer.model[0].bias.data[0] = torch.nan
    with pytest.raises(CheckpointError, match=r"0\.bias holds NaN"):
        peer.opt.save_checkpoint(path)
    with pytest.raises(ValueError, match="no state to save"):
        alone(auxiliary=True).opt.save_checkpoint(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (before, [path.name])


@pytest.mark.parametrize(
    ("make_model", "options", "cause"),
    [
        (functools.partial(mlp, norm=True), {}, "1.weight is .8. here and absent in the saved state"),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), {}, r"2.weight is \[2, 8\] here"),
        (mlp, {"optimizer": sgd}, "saved with Adam"),
        (mlp, local(DiLoCo(2)), "this Optimizer has Adam and DiLoCo"),
        (mlp, {"optimizer": lambda params: adam(params[::-1])}, "another order"),
        (mlp, {"optimizer": lambda params: adam([{"params": params[:1]}, {"params": params[1:]}])}, "other groups"),
    ],
)
def test_a_checkpoint_that_does_not_fit_changes_nothing(alone, path, make_model, options, cause):
    saved, peer = alone(mlp(1)), alone(make_model(), **options)
    saved.train_until(2)
    saved.opt.save_checkpoint(path)
    peer.train_until(1)
    assert_refused(peer, path, cause)
    peer.train_until(2)


def test_error_feedback_of_another_shape_changes_nothing(alone, path):
    alone(mlp(1), strategy=PowerSGD(1)).opt.save_checkpoint(path)
    assert_refused(alone(strategy=PowerSGD(2, min_compression_ratio=0.1)), path, "the strategy's")


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_file_that_is_no_whole_checkpoint_changes_nothing(alone, path, tmp_path, monkeypatch):
    saved, peer = alone(mlp(1)), alone()
    assert_refused(peer, path, "No such file")
    assert_refused(peer, tmp_path, "holds no file named epoch-N")
    saved.opt.save_checkpoint(path)
    whole = path.read_bytes()
    for damaged in (whole[:5], whole[:100], whole[:-1], whole + b"\0", bytes(len(whole))):
        path.write_bytes(damaged)
        assert_refused(peer, path, "is damaged")
    path.write_bytes(b"")
    assert_refused(peer, path, "it is empty")
    torch.save(RunsCode(tmp_path / "ran"), path)
    assert_refused(peer, path, "a file of torch.save")
    path.write_bytes(pickle.dumps(RunsCode(tmp_path / "ran")))
    assert_refused(peer, path, "not a covey checkpoint")
    assert not (tmp_path / "ran").exists()
    safetensors.torch.save_file(weights_of(saved.model), path)
    assert_refused(peer, path, "not written by save_checkpoint")
    with monkeypatch.context() as future:
        future.setattr(checkpoint_format, "_VERSION", 2)
        saved.opt.save_checkpoint(path)
    assert_refused(peer, path, "format version 2.*upgrade covey")


def test_every_flipped_bit_is_noticed(path):
    checkpoint_format.write(path, {"model": {"w": torch.ones(2)}, "odd": torch.tensor(1j), "none": torch.ones(0, 2)})
    whole = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position, byte in enumerate(whole):
            for bit in range(8):
                file.seek(position)
                file.write(bytes([byte ^ 1 << bit]))
                with pytest.raises(CheckpointError, match="is damaged"):
                    checkpoint_format.read(path)
            file.seek(position)
            file.write(bytes([byte]))
    assert checkpoint_format.read(path)["odd"] == 1j


FAILING_SAVES = """
import resource, signal, sys
from pathlib import Path
import torch
from covey.errors import CheckpointError
from covey.checkpoint import folder as checkpoint_folder
from covey.checkpoint import format as checkpoint_format

def save():
    checkpoint_format.write(Path(sys.argv[1]), {"model": {"weight": torch.ones(1 << 20)}})

def pause(*_):
    print("writing", flush=True)
    sys.stdin.read()

resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))
try:
    save()
except CheckpointError as error:
    print(error, flush=True)
input()
signal.signal(signal.SIGXFSZ, pause)  # The limit now stops the save halfway, for the kill.
save()
"""


@posix_only
def test_a_full_disk_or_a_kill_during_a_save_loses_no_checkpoint(alone, path):
    peer = alone()
    peer.opt.save_checkpoint(path, extra="earlier")
    command = [sys.executable, "-c", FAILING_SAVES, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as child:
        try:
            message = child.stdout.readline()
            assert "File too large" in message
            assert "earlier checkpoints are as they were" in message
            assert os.listdir(path.parent) == [path.name]
            print(file=child.stdin, flush=True)
            assert child.stdout.readline() == "writing\n"
            (draft,) = set(path.parent.iterdir()) - {path}
            for entry in [*draft.iterdir(), draft]:
                os.utime(entry, (0, 0))
            peer.opt.save_checkpoint(path.with_name("other"))
            assert draft.exists()  # Its writer lives, however slow it is.
            for entry in [*draft.iterdir(), draft]:
                os.utime(entry)
        finally:
            child.kill()
    assert child.returncode == -signal.SIGKILL
    assert peer.opt.load_checkpoint(path) == "earlier"

    peer.opt.save_periodically(path.parent)
    assert not draft.exists()


@posix_only
def test_permissions_and_links_are_those_of_an_ordinary_write(alone, path, tmp_path):
    peer, link, pipe = alone(), tmp_path / "latest", tmp_path / "pipe"
    peer.opt.save_checkpoint(path)
    (tmp_path / "ordinary").touch()
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    peer.opt.save_checkpoint(link, extra=2)
    assert (link.is_symlink(), stat.S_IMODE(path.stat().st_mode), peer.opt.load_checkpoint(path)) == (True, 0o640, 2)
    os.mkfifo(pipe)
    with pytest.raises(CheckpointError, match="pipe, not a file"):
        peer.opt.save_checkpoint(pipe)
    assert_refused(peer, pipe, "not a regular file")


def epochs_in(folder):
    return [int(file.stem.removeprefix("epoch-")) for file in checkpoint_folder.numbered_files(folder)]


def test_periodic_saving_keeps_the_last_few_and_a_damaged_one_is_skipped(alone, tmp_path, caplog):
    peer, restored, folder = alone(), alone(mlp(1)), tmp_path / "new" / "folder"
    peer.opt.save_periodically(folder, every=2, keep=2)
    (folder / "notes.txt").touch()
    peer.train_until(9)
    assert (epochs_in(folder), len(os.listdir(folder))) == ([6, 8], 4)
    restored.opt.load_checkpoint(folder)
    assert_identical(peer.weights[8], weights_of(restored.model))
    older, newest = checkpoint_folder.numbered_files(folder)
    os.truncate(newest, 100)
    restored.opt.load_checkpoint(folder)
    assert_identical(peer.weights[6], weights_of(restored.model))
    assert f"{newest} is damaged" in caplog.text
    os.truncate(older, 100)
    assert_refused(restored, folder, "no undamaged file")


@pytest.mark.logs_errors
def test_a_periodic_save_that_fails_stops_nothing_and_removes_nothing(alone, tmp_path, caplog):
    peer = alone(Tied(0))
    peer.opt.save_periodically(tmp_path, every=1, keep=1)
    peer.train_until(1)
    peer.model.vocabulary = object()
    peer.train_until(2)
    assert "without a checkpoint of epoch 2" in caplog.text
    assert epochs_in(tmp_path) == [1]
    peer.model.vocabulary = {}
    peer.train_until(3)
    assert epochs_in(tmp_path) == [3]


def test_bad_periodic_settings_are_refused_at_once(alone, path):
    opt = alone().opt
    for name in ("every", "keep"):
        with pytest.raises(ValueError, match=name):
            opt.save_periodically(path, **{name: 0})
    path.touch()
    with pytest.raises(CheckpointError, match="cannot keep checkpoints"):
        opt.save_periodically(path)


def test_a_file_of_version_1_loads(alone):
    """It holds three steps on a gradient of 1 from a weight of 0: one whole epoch, and a step of the next."""
    model, scaler = nn.Linear(1, 1, bias=False), covey.GradScaler("cpu")
    optimizer = functools.partial(torch.optim.SGD, lr=1.0, momentum=0.5)
    opt = alone(model, optimizer=optimizer, **local(DiLoCo(2, outer_lr=0.5, outer_momentum=0.5))).opt
    extra = opt.load_checkpoint(VERSION_1, scaler=scaler)
    assert (extra["note"], extra["odd"].tolist(), scaler.get_scale()) == (("a", 1), [1j], 8)
    assert (opt.local_epoch, model.weight.item()) == (1, -0.5 * 1.5 * 2.5 - 1.75)
    model.weight.grad = torch.ones(1, 1)
    opt.step(batch_size=4)
    outer_gradient = 1.75 + 1.875
    expected = -0.5 * 1.5 * 2.5 - 0.5 * (outer_gradient + 0.5 * (0.5 * 2.5 + outer_gradient))
    assert (opt.local_epoch, model.weight.item()) == (2, expected)
