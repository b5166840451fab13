"""One peer's part in the demo: join, train until the agreed epoch, and publish a hash of the weights."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch

import covey
from covey.cli.demo import dht_records
from covey.cli.demo.errors import DemoError
from covey.cli.demo.messages import Assignment, Joined, Report, Result, Status
from covey.cli.demo.methods import LEARNING_RATE, METHODS, TARGET_BATCH_SIZE, Method
from covey.cli.demo.model import ByteTransformer, hash_weights, windows_of

_BATCH_SIZE = 16
_WARM_UP_STEPS, _HALVING_STEPS = 20, 200
_SAMPLE_BYTES = 300
_PATIENCE_SECONDS, _POLL_SECONDS = 10.0, 0.1


class Trainer:
    def __init__(self, name: str, report: Callable[[Report], None], time_is_up: threading.Event) -> None:
        torch.set_num_threads(1)
        torch.seed()  # Its own weights and its own order of data.
        self._name, self._report, self._time_is_up = name, report, time_is_up
        self._model = ByteTransformer()
        # A round takes the maximum of an integer buffer, so one peer's proposal binds all. Zero is no proposal.
        # `finish` would make the weights equal by itself, and so leave the verdict nothing to prove.
        self._final_epoch = torch.tensor(0)
        self._model.register_buffer("final_epoch", self._final_epoch)
        self._counted_epoch, self._samples_counted, self._bytes_of_gradients = 0, 0, 0.0

    def run(self, assignment: Assignment) -> None:
        model, corpus, is_guest = self._model, assignment.corpus, assignment.listen_on is None
        method = METHODS[assignment.method]
        first_loss = model.held_out_loss(corpus.held_out)
        with (
            covey.DHT(
                assignment.initial_peers,
                host_maddrs=assignment.listen_on,
                client_mode=is_guest,
                secret=assignment.secret,
                start=True,
            ) as dht,
            covey.Optimizer(
                dht=dht,
                run_id=dht_records.RUN_ID,
                model=model,
                optimizer=lambda weights: torch.optim.AdamW(
                    weights, LEARNING_RATE, betas=(0.9, 0.98), weight_decay=0.05
                ),
                scheduler=lambda adam: torch.optim.lr_scheduler.LambdaLR(
                    adam, lambda position: _learning_rate_factor(position * method.schedule_pace)
                ),
                batch_size_per_step=_BATCH_SIZE,
                peer_name=self._name,
                **method.options(),
            ) as opt,
        ):
            if not is_guest:
                dht_records.announce_demo(dht, corpus.digest, assignment.method)
            self._report(Joined(list(map(str, dht.get_visible_maddrs())), first_loss))
            self._train(opt, windows_of(corpus.training), method)
            bytes_sent = dht.node.host.bytes_sent

            weights_hash = hash_weights(model)
            swarm_hashes = _exchange_hashes(opt, weights_hash)
            if not is_guest:  # Guests read the hashes from us.
                _wait_until(lambda: not opt.tracker.global_progress.num_clients)
        if assignment.save_to:
            weights = {name: weight.detach() for name, weight in model.named_parameters()}
            Path(os.fsdecode(assignment.save_to)).write_bytes(safetensors.torch.save(weights))
        last_loss, sample = model.held_out_loss(corpus.held_out), model.generate(_SAMPLE_BYTES)
        traffic = bytes_sent, round(self._bytes_of_gradients)
        self._report(Result(str(opt.peer_id), weights_hash, swarm_hashes, last_loss, sample, *traffic))

    @property
    def _last_epoch(self) -> float:
        return int(self._final_epoch) or float("inf")

    def _train(self, opt: covey.Optimizer, windows: torch.Tensor, method: Method) -> None:
        host, speed = opt.dht.node.host, covey.PerformanceEMA(0.2)
        losses: list[float] = []
        period = method.report_epochs
        while (epoch := opt.local_epoch) < self._last_epoch:
            if host.client_mode and not _wait_until(lambda: opt.tracker.global_progress.num_peers > 0):
                raise DemoError("the demo's peers have left, or cannot be reached; check the machine that started it")
            if self._time_is_up.is_set():
                self._final_epoch.fill_(epoch + 1)
            loss = self._model.loss(windows[torch.randint(len(windows), (_BATCH_SIZE,))])
            opt.zero_grad()
            torch.autograd.backward(loss)
            opt.step()
            if self._time_is_up.is_set() and opt.local_epoch < self._last_epoch:
                self._count_round(opt)
                opt.wait_for_delayed_updates()  # A round under way would overwrite our proposal before it is sent.

            losses.append(loss.item())
            opt.publish_metrics(loss=losses[-1])
            self._count_round(opt)
            if opt.local_epoch // period != epoch // period or opt.local_epoch >= self._last_epoch:
                status = Status(
                    epoch=opt.local_epoch,
                    loss=sum(losses) / len(losses),
                    samples_per_second=speed.update(len(losses) * _BATCH_SIZE),
                    samples_counted=self._samples_counted,
                    bytes_sent=host.bytes_sent,
                    bytes_received=host.bytes_received,
                    fingerprint=opt.fingerprint,
                    guests=opt.tracker.global_progress.num_clients,
                )
                self._report(status)
                losses.clear()
        # The model may be past the agreed weights, by steps of its own or by a prediction.
        self._model.load_state_dict(opt.state_averager.state.shared_weights, strict=False)

    def _count_round(self, opt: covey.Optimizer) -> None:
        """Count the last round, once. A download changes the epoch too, but leaves `last_round` as it was."""
        epoch, before, members = opt.local_epoch, self._counted_epoch, opt.last_round
        self._counted_epoch = epoch
        if epoch != before + 1 or opt.peer_id not in members:
            return
        self._samples_counted += members[opt.peer_id]
        steps = sum(members.values()) / TARGET_BATCH_SIZE if opt.strategy.takes_local_steps else 1
        # A guest sends its gradient. The others send the slices that they do not own, and the mean of their own.
        copies = 1 if opt.dht.client_mode else 2 * (1 - 1 / len(members))
        self._bytes_of_gradients += steps * copies * sum(weight.nbytes for weight in self._model.parameters())


def _learning_rate_factor(step: int) -> float:
    """Warm up, then decay without a horizon, since the clock decides how many steps there are."""
    return min((step + 1) / _WARM_UP_STEPS, _HALVING_STEPS / (_HALVING_STEPS + step))


def _exchange_hashes(opt: covey.Optimizer, weights_hash: str) -> dict[str, str]:
    """Stay until everyone has published a hash, since a peer that is behind still needs our last round."""
    dht_records.publish_hash(opt.dht, str(opt.peer_id), weights_hash)
    hashes: dict[str, str] = {}

    def are_all_in() -> bool:
        swarm = opt.tracker.global_progress
        hashes.update(dht_records.read_hashes(opt.dht))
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
