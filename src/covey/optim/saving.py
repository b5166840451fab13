"""What a peer must save to resume, and how it is put back. `checkpoint_files` stores it."""

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from covey.optim.averagers import RunState
from covey.optim.driver import run_here
from covey.optim.epochs import Epochs
from covey.optim.modes import Mode
from covey.optim.nesting import is_plain
from covey.optim.strategies import AverageGradients
from covey.optim.trainee import TorchTrainee
from covey.optim.training_state import LOCAL_OPTIONS, hash_tensors, plain_name
from covey.utils.checks import check_count

_OWN_PART = "covey"


class Saver:
    def __init__(self, mode: Mode, run_state: RunState, trainee: TorchTrainee, epochs: Epochs) -> None:
        self._mode, self._run_state, self._state, self._trainee, self._epochs = (
            mode,
            run_state,
            run_state.state,
            trainee,
            epochs,
        )
        # Until the next step: a hash of the model's weights that belong with our state.
        self._expected_weights: bytes | None = self._hash_model()

    @property
    def epoch(self) -> int:
        return self._state.epoch

    def state_dict(self) -> dict[str, Any]:
        self._trainee.stepper.finish()
        with self._run_state.get_tensors():
            state_dict = self._state.optimizer.state_dict()
            state_dict["state"]["local_epoch"] = self._state.epoch
            if self._mode.offloads or type(self._mode.strategy) is not AverageGradients:
                steps, samples = self._epochs.open_counts if self._mode.strategy.takes_local_steps else (0, 0)
                tensors = {name: tensor.detach() for name, tensor in self._own_tensors().items()}
                state_dict[_OWN_PART] = {
                    "tensors": tensors,
                    "steps": steps,
                    "samples": samples,
                    "model": self._hash_model().hex(),
                }
            return copy.deepcopy(state_dict) if self._mode.delays_update else state_dict

    def load_state_dict(self, state_dict: dict[str, Any], weights: Mapping[str, torch.Tensor] | None = None) -> None:
        """Load all of it, or raise and change nothing. Without our own part, the model's weights are a fresh start."""
        state, own = self._state, state_dict.get(_OWN_PART, {})
        inner = {key: value for key, value in state_dict.items() if key != _OWN_PART} | {
            "state": dict(state_dict["state"])
        }
        epoch = check_count("local_epoch", inner["state"].pop("local_epoch", state.epoch), 0)
        counts = {name: check_count(name, own.get(name, 0), 0) for name in ("steps", "samples")}
        # Offloading is each peer's own choice, so its copies may be missing, or have no place here.
        saved = {
            name: tensor
            for name, tensor in own.get("tensors", {}).items()
            if self._mode.offloads or not name.startswith("offloaded/")
        }
        targets = {
            name: t for name, t in self._own_tensors().items() if name in saved or not name.startswith("offloaded/")
        }
        own_pairs = _matched(targets, saved, "strategy") if saved else []
        model_pairs = _matched(self._model_tensors(), weights, "model") if weights is not None else []

        run_here(self._epochs.abandon())
        self._trainee.stepper.finish()
        with self._run_state.get_tensors(), torch.no_grad():
            state.restore_optimizer(inner, epoch)
            for target, source in model_pairs:
                target.copy_(source)
            state.take_model_weights()
            for target, source in own_pairs:
                target.copy_(source)
            self.start_over(**counts if self._mode.strategy.takes_local_steps else {})
        self._expected_weights = bytes.fromhex(own["model"]) if saved and weights is None else self._hash_model()

    @contextlib.contextmanager
    def checkpoint(self) -> Iterator[dict[str, Any]]:
        """Yield the live tensors, which no background update changes during the block."""
        self._trainee.stepper.finish()
        with self._run_state.get_tensors():
            yield self._content()

    def _content(self) -> dict[str, Any]:
        state_dict, weights = self.state_dict(), self._model_tensors()
        state_dict["param_groups"] = [
            {key: value for key, value in group.items() if is_plain(value)} for group in state_dict["param_groups"]
        ]
        if self._mode.delays_update:  # The model may be an update behind the copies that the optimizer steps.
            weights |= {plain_name(n): t.to(self._state.parameters[n].dtype) for n, t in self._state.trained.items()}
        return {"model": weights, "optimizer": state_dict, "method": self._method(), "precision": self._state.precision}

    def restore(self, content: dict[str, Any]) -> None:
        if content["method"] != self._method():
            raise ValueError(f"it was saved with {content['method']}, and this Optimizer has {self._method()}")
        state_dict = content["optimizer"]
        groups = zip(self._state.optimizer.state_dict()["param_groups"], state_dict["param_groups"], strict=True)
        state_dict["param_groups"] = [
            ours | {key: value for key, value in saved.items() if key not in LOCAL_OPTIONS} for ours, saved in groups
        ]
        self.load_state_dict(state_dict, content["model"])
        self._state.keep_precision(state_dict, content["precision"])

    def notice_changes(self) -> None:
        """Programs often load a model's weights, or set the epoch, after making or restoring its optimizer."""
        expected, self._expected_weights = self._expected_weights, None
        if expected is not None and expected != self._hash_model():
            run_here(self._epochs.abandon())
            with self._run_state.get_tensors(), torch.no_grad():
                self._state.take_model_weights()
                self.start_over()
        elif not self._epochs.is_exchanging and self._state.epoch != self._epochs.stamp.epoch:
            self.start_over()

    def start_over(self, **counts: int) -> None:
        self._trainee.refresh_fingerprint()
        run_here(self._epochs.start_over(self._state.epoch, self._state.origin(), **counts))
        self._run_state.state_sharing_priority = self._state.epoch

    def _method(self) -> str:
        return f"{type(self._state.optimizer).__name__} and {type(self._mode.strategy).__name__}"

    def _hash_model(self) -> bytes:
        return hash_tensors(self._state.parameters.values())

    def _model_tensors(self) -> dict[str, torch.Tensor]:
        state = self._state
        return {plain_name(name): t.detach() for name, t in (state.parameters | state.frozen | state.buffers).items()}

    def _own_tensors(self) -> dict[str, torch.Tensor]:
        state = self._state
        parts = {
            "offloaded": state.trained if self._mode.offloads else {},
            "outer": state.shared_weights if state.shared_weights is not state.trained else {},
            "shared": state.strategy_state,
            "private": self._mode.strategy.private_state(),
        }
        return {f"{kind}/{plain_name(name)}": t for kind, tensors in parts.items() for name, t in tensors.items()}


def _matched(
    targets: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor], owner: str
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    for name in [*targets, *saved]:
        here, there = (str(list(side[name].shape)) if name in side else "absent" for side in (targets, saved))
        if here != there:
            raise ValueError(f"the {owner}'s {name} is {here} here and {there} in the saved state")
    return [(target, saved[name]) for name, target in targets.items()]
