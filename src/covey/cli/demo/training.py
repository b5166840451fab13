"""One peer's part in the demo: join, train until the agreed epoch, and publish a hash of the weights."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import covey
from covey.cli.demo import noticeboard
from covey.cli.demo.errors import DemoError
from covey.cli.demo.messages import Assignment, Joined, Report, Result, Status
from covey.cli.demo.model import ByteTransformer, windows_of

_BATCH_SIZE, _TARGET_BATCH_SIZE = 16, 64
_LEARNING_RATE, _WARM_UP_EPOCHS, _HALVING_EPOCHS = 1e-2, 20, 200
_SAMPLE_BYTES = 300
_REPORT_EPOCHS = 5  # Peers report at the same epochs, so that their fingerprints can be compared by eye.
_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.1


class Trainer:
    def __init__(self, report: Callable[[Report], None], time_is_up: threading.Event) -> None:
        torch.set_num_threads(1)
        torch.seed()  # Its own weights and its own order of data.
        self._report, self._time_is_up = report, time_is_up
        self._model = ByteTransformer()
        # A round takes the maximum of an integer buffer, so one peer's proposal binds all. Zero is no proposal.
        self._final_epoch = torch.tensor(0)
        self._model.register_buffer("final_epoch", self._final_epoch)
        self._adam = torch.optim.AdamW(self._model.parameters(), _LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.05)

    def run(self, assignment: Assignment) -> None:
        model, corpus, is_guest = self._model, assignment.corpus, assignment.listen_on is None
        first_loss = model.held_out_loss(corpus.held_out)
        with (
            covey.DHT(
                assignment.initial_peers, host_maddrs=assignment.listen_on, client_mode=is_guest, start=True
            ) as dht,
            covey.Optimizer(
                dht=dht,
                run_id=noticeboard.RUN_ID,
                model=model,
                optimizer=self._adam,
                scheduler=lambda adam: torch.optim.lr_scheduler.LambdaLR(adam, _learning_rate_factor),
                target_batch_size=_TARGET_BATCH_SIZE,
                batch_size_per_step=_BATCH_SIZE,
            ) as opt,
        ):
            if not is_guest:
                noticeboard.announce_demo(dht, corpus.digest)
            self._report(Joined(list(map(str, dht.get_visible_maddrs())), first_loss))
            self._train(opt, windows_of(corpus.training))

            weights_hash = model.hash_weights()
            swarm_hashes = _exchange_hashes(opt, weights_hash)
            if not is_guest:  # Guests read the hashes from us.
                _wait_until(lambda: not opt.tracker.global_progress.num_clients)
        if assignment.save_to:
            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            Path(os.fsdecode(assignment.save_to)).write_bytes(safetensors.torch.save(weights))
        last_loss, sample = model.held_out_loss(corpus.held_out), model.generate(_SAMPLE_BYTES)
        self._report(Result(str(opt.peer_id), weights_hash, swarm_hashes, last_loss, sample))

    @property
    def _last_epoch(self) -> float:
        return int(self._final_epoch) or float("inf")

    def _train(self, opt: covey.Optimizer, windows: torch.Tensor) -> None:
        host, speed = opt.dht.node.host, covey.PerformanceEMA(0.2)
        losses: list[float] = []
        samples_counted = 0
        while (epoch := opt.local_epoch) < self._last_epoch:
            if host.client_mode and not _wait_until(lambda: opt.tracker.global_progress.num_peers > 0):
                raise DemoError("the demo's peers have left, or cannot be reached; check the machine that started it")
            if self._time_is_up.is_set():
                self._final_epoch.fill_(epoch + 1)
            loss = self._model.loss(windows[torch.randint(len(windows), (_BATCH_SIZE,))])
            opt.zero_grad()
            torch.autograd.backward(loss)
            opt.step()

            losses.append(loss.item())
            if opt.local_epoch == epoch + 1:
                samples_counted += opt.last_round.get(opt.peer_id, 0)
            if opt.local_epoch // _REPORT_EPOCHS != epoch // _REPORT_EPOCHS or opt.local_epoch >= self._last_epoch:
                status = Status(
                    epoch=opt.local_epoch,
                    loss=sum(losses) / len(losses),
                    samples_per_second=speed.update(len(losses) * _BATCH_SIZE),
                    samples_counted=samples_counted,
                    bytes_sent=host.bytes_sent,
                    bytes_received=host.bytes_received,
                    fingerprint=opt.fingerprint,
                    guests=opt.tracker.global_progress.num_clients,
                )
                self._report(status)
                losses.clear()


def _learning_rate_factor(epoch: int) -> float:
    """Warm up, then decay without a horizon, since the clock decides how many epochs there are."""
    return min((epoch + 1) / _WARM_UP_EPOCHS, _HALVING_EPOCHS / (_HALVING_EPOCHS + epoch))


def _exchange_hashes(opt: covey.Optimizer, weights_hash: str) -> dict[str, str]:
    """Stay until everyone has published a hash, since a peer that is behind still needs our last round."""
    noticeboard.publish_hash(opt.dht, str(opt.peer_id), weights_hash)
    hashes: dict[str, str] = {}

    def are_all_in() -> bool:
        swarm = opt.tracker.global_progress
        hashes.update(noticeboard.read_hashes(opt.dht))
        return len(hashes) >= swarm.num_peers + swarm.num_clients and hashes.keys() >= set(map(str, opt.last_round))

    _wait_until(are_all_in)
    return hashes


def _wait_until(condition: Callable[[], bool]) -> bool:
    """Poll what offers no event, such as the DHT. Return False if patience runs out."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)
    return True
