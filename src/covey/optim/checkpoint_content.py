"""What an Optimizer puts into a checkpoint or a `state_dict`, and how it is put back. `checkpoint/` stores it."""

import contextlib
import copy
import logging
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import torch

from covey.checkpoint.export import Export, Packaging
from covey.checkpoint.format import EMA, EXTRA_TENSOR, HAS_EMA
from covey.compression.raw import hash_tensors
from covey.errors import CheckpointError
from covey.optim.config import Config
from covey.optim.strategies import AverageGradients
from covey.optim.strategies.diloco import OUTER_STEPS
from covey.optim.training import schedule_free
from covey.optim.training.hyperparameters import Overrides, arguments_of, merged
from covey.optim.training.inner_optimizer import LOCAL_OPTIONS, class_names, show
from covey.optim.training.learner import TorchLearner
from covey.optim.training.packed import unpacked
from covey.optim.training.state import RunPart
from covey.run.foreground.participant import Participant, Provenance
from covey.run.version import Version
from covey.tensors.names import RECOMPUTED, plain_name
from covey.tensors.nested import is_plain
from covey.tensors.norms import all_finite, is_finite
from covey.tensors.transfer import copy_all
from covey.utils.checks import check_count
from covey.utils.text import printable

logger = logging.getLogger(__name__)

_OWN_PART, _RUN_PART = "covey", "covey_run"
# Tensors that only one side may have. Offloading is each peer's own choice, and the others can begin as zeros.
_OPTIONAL = ("offloaded/", *(f"shared/{name}" for name in (EMA, HAS_EMA, schedule_free.OFFSET, OUTER_STEPS)))


class Rollback(NamedTuple):
    """Makes a restored checkpoint the start of a new generation, which all peers adopt."""

    changes: Overrides
    after_generation: int  # The highest that the swarm knows of.


class Saver:
    def __init__(self, config: Config, learner: TorchLearner, participant: Participant) -> None:
        self._config, self._learner, self._participant, self._state = config, learner, participant, learner.state
        # Until the next step: a hash of the model's weights that belong with our state.
        self._expected_weights: bytes | None = self._hash_model()
        self._has_stepped, self._first_schedule = False, learner.state.schedule_terms()

    @property
    def epoch(self) -> int:
        return self._state.epoch

    @property
    def run_id(self) -> str:
        return self._config.run_id

    @property
    def version(self) -> Version:
        return self._participant.version

    def check_has_state(self) -> None:
        if self._config.auxiliary:
            raise ValueError("an auxiliary peer trains nothing, so it has no state to save")

    def state_dict(self) -> dict[str, Any]:
        self._settle()
        with self._learner.locked():
            state_dict = self._state_dict(self._own_part())
            return copy.deepcopy(state_dict) if self._config.mode.delays_update else state_dict

    def load_state_dict(
        self,
        state_dict: dict[str, Any],
        weights: Mapping[str, torch.Tensor] | None = None,
        precision: object = None,
        rollback: Rollback | None = None,
    ) -> None:
        """Load all of it, or raise and change nothing. Without our own part, the model's weights are a fresh start."""
        with self._laid_out_for(state_dict, rollback) as run:
            self._load(state_dict, run, weights, precision, rollback)
        self._compare_arguments(state_dict.get(_RUN_PART, {}))

    @contextlib.contextmanager
    def _laid_out_for(self, state_dict: dict[str, Any], rollback: Rollback | None) -> Iterator[RunPart]:
        run, layout = _run_part_of(state_dict), self._state.amendments.layout
        self._participant.epochs.abandon()
        self._learner.collect()
        if rollback:
            self._participant.save_before_rollback()
        try:
            with self._learner.laid_out_as(run.amendments.layout):
                yield run
        finally:
            if self._learner.is_torn and run.amendments.layout != layout:  # It has failed, and may have lost weights.
                self.start_over()

    def _load(
        self,
        state_dict: dict[str, Any],
        run: RunPart,
        weights: Mapping[str, torch.Tensor] | None,
        precision: object,
        rollback: Rollback | None,
    ) -> None:
        state, own = self._state, state_dict.get(_OWN_PART, {})
        inner = {key: value for key, value in state_dict.items() if key not in (_OWN_PART, _RUN_PART)} | {
            "state": dict(state_dict["state"])
        }
        epoch = check_count("local_epoch", inner["state"].pop("local_epoch", state.epoch), 0)
        counts = {name: check_count(name, own.get(name, 0), 0) for name in ("steps", "samples")}
        if weights is not None:  # A checkpoint lacks the options that are not data, and may be another peer's.
            groups = zip(state.optimizer.state_dict()["param_groups"], inner["param_groups"], strict=True)
            inner["param_groups"] = [
                ours | {key: value for key, value in theirs.items() if key not in LOCAL_OPTIONS - {"train_mode"}}
                for ours, theirs in groups
            ]
        own_tensors, saved = self._own_tensors(state.trained), own.get("tensors", {})
        unmatched = {name for name in own_tensors.keys() ^ saved.keys() if name.startswith(_OPTIONAL)}
        targets, saved = ({n: t for n, t in side.items() if n not in unmatched} for side in (own_tensors, saved))
        own_pairs = _matched(targets, saved, "strategy") if saved else {}
        model_pairs = self._model_pairs(weights) if weights is not None else {}
        stored = state_dict.get(_RUN_PART, {})
        generation = check_count("generation", stored.get("generation", 0), 0)
        provenance = msgspec.convert(stored.get("provenance"), Provenance | None)
        run = msgspec.structs.replace(run, overrides=self._overrides_for(state_dict, run))
        if rollback:
            generation = max(generation, rollback.after_generation) + 1

        with torch.no_grad():
            state.restore_optimizer(inner, epoch, run)
            if self._has_other_schedule(stored):
                state.take_scheduled_rates()
            if rollback and any(changes := rollback.changes[: len(state.groups)]):
                state.override(changes + [{}] * (len(state.groups) - len(changes)))
            self._restore_position(stored.get("data", {}))
            if precision is not None:
                state.keep_precision(inner, precision)
            copy_all(model_pairs.keys(), model_pairs.values())
            state.take_model_weights()
            if not all(group.get("train_mode", True) for group in state.groups):  # They were saved after its eval().
                schedule_free.train(state.optimizer)
                state.update_model()
                state.take_model_weights()
            lacking = [own_tensors[name] for name in unmatched & own_tensors.keys() if name.startswith("shared/")]
            for tensor in [*self._learner.strategy.private_state().values(), *lacking]:
                tensor.zero_()
            copy_all(own_pairs.keys(), own_pairs.values())
            if rollback:  # The steps that one peer had taken since its last epoch are no part of the run.
                state.restart_from_shared_weights()
            self._learner.agreed.is_tentative = weights is None and not saved  # The model may be loaded after us.
            self._learner.start_over()
            self._learner.amender.note_loaded()
            self._participant.restore(epoch, state.digest(), provenance, generation, imposes=bool(rollback))
            if self._learner.strategy.takes_local_steps and not rollback:
                self._participant.resume_counting(**counts)
        if weights is not None and epoch:  # Whatever now changes the model is no part of restoring it.
            self._expected_weights = None
        else:
            self._expected_weights = bytes.fromhex(own["model"]) if saved and weights is None else self._hash_model()

    def _overrides_for(self, state_dict: dict[str, Any], run: RunPart) -> Overrides:
        """The run's hyperparameters hold, also where this program was made with others."""
        rates = [{"lr": own["lr"]} if "lr" in own else {} for own in arguments_of(state_dict["param_groups"])]
        saved = msgspec.convert(state_dict.get(_RUN_PART, {}).get("arguments", rates), Overrides)
        unlike = [
            {name: theirs[name] for name, value in ours.items() if show(theirs.get(name, value)) != show(value)}
            for ours, theirs in zip(self._state.arguments, saved, strict=False)
        ]
        overrides = merged(unlike, run.overrides)
        return overrides if any(overrides) else []

    def _compare_arguments(self, stored: Mapping[str, Any]) -> None:
        """No state holds these, so the program's own are in force."""
        saved, ours = stored.get("terms", {}), self._own_terms()
        names = [name for name in ours if saved.get(name, ours[name]) != ours[name]]
        if names := [name for name in names if name not in self._state.amendments.settings]:
            changes = "; ".join(f"{name} was {saved[name]}, and is {ours[name]}" for name in names)
            logger.warning(
                "This program's arguments replace some that the saved run had, so all its peers must now pass them: %s",
                printable(changes, 1000),
            )

    def _has_other_schedule(self, stored: Mapping[str, Any]) -> bool:
        """Many schedulers build each rate on the last, which the saved run's may have brought to zero."""
        if "terms" not in stored:
            return not all(group.get("lr") for group in self._state.groups)
        ours = self._own_terms()
        return any(stored["terms"].get(name) != ours.get(name) for name, _ in self._first_schedule)

    def _own_terms(self) -> dict[str, str]:
        terms = [*self._config.terms(), *self._first_schedule]
        return {name: text for name, text in terms if not name.endswith("base_lrs")}  # Those follow the arguments.

    @contextlib.contextmanager
    def checkpoint(self, frozen: bool) -> Iterator[dict[str, Any]]:
        """Yield the live tensors, which no background update changes during the block."""
        self.check_has_state()
        self._settle()
        with self._learner.locked():
            _check_finite(self._state.trained)
            state, weights = self._state, self._model_tensors(self._state.frozen_terms() if frozen else ())
            if (
                self._config.mode.delays_update
            ):  # The model may be an update behind the copies that the optimizer steps.
                weights |= self._as_model_weights(state.trained)
            yield self._content(weights, self._own_part())

    def shared_content(self) -> dict[str, Any]:
        """A checkpoint of what a joiner would get, without our local steps. Any thread that holds the state may ask."""
        agreed = self._learner.agreed.weights
        _check_finite(agreed)
        weights = self._as_model_weights(agreed)
        weights |= {plain_name(name): buffer for name, buffer in self._learner.agreed.model_buffers().items()}
        tensors = {
            name: torch.zeros_like(tensor) if name.startswith("private/") else tensor.detach()
            for name, tensor in self._own_tensors(agreed).items()
        }
        return self._content(weights, {"tensors": tensors} if tensors else {}) | {"scaler": None, "extra": None}

    def export(self, shared: Mapping[str, torch.Tensor], *, frozen: bool) -> Export:
        """It has the state's own tensors, or casts of them."""
        state, weights = self._state, self._as_model_weights(shared)
        others = self._learner.agreed.model_buffers() | (state.frozen if frozen else {})
        weights |= {plain_name(name): tensor for name, tensor in others.items() if not name.startswith(EXTRA_TENSOR)}
        return Export(weights, state.epoch, 0 if frozen else len(state.frozen), Packaging.of(state.model))

    def _settle(self) -> None:
        """Bring the model and our copies of its weights into agreement."""
        self._learner.collect()
        self.notice_loading()

    def notice_loading(self) -> None:
        """Take in the weights that the program has loaded since it made or restored us. It may yet load others."""
        if self._expected_weights is not None and not self._config.auxiliary:
            self.notice_changes()
            self._expected_weights = self._hash_model()

    def _own_part(self) -> dict[str, Any]:
        if (
            not (self._config.offload_optimizer or self._learner.state.ema)
            and type(self._learner.strategy) is AverageGradients
        ):
            return {}
        steps, samples = self._participant.open_counts if self._learner.strategy.takes_local_steps else (0, 0)
        tensors = {name: tensor.detach() for name, tensor in self._own_tensors(self._state.trained).items()}
        return {"tensors": tensors, "steps": steps, "samples": samples, "model": self._hash_model().hex()}

    def _state_dict(self, own_part: dict[str, Any]) -> dict[str, Any]:
        state_dict = self._state.optimizer.state_dict()
        state_dict["state"]["local_epoch"] = self._state.epoch
        return state_dict | {key: part for key, part in [(_OWN_PART, own_part), (_RUN_PART, self._run_part())] if part}

    def _as_model_weights(self, copies: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {plain_name(name): t.detach().to(self._state.parameters[name].dtype) for name, t in copies.items()}

    def _content(self, weights: dict[str, torch.Tensor], own_part: dict[str, Any]) -> dict[str, Any]:
        state_dict = self._state_dict(own_part)
        state_dict["state"] = unpacked(state_dict["state"])
        state_dict["param_groups"] = [
            {key: value for key, value in group.items() if is_plain(value)} for group in state_dict["param_groups"]
        ]
        return {
            "model": weights,
            "frozen": self._state.frozen_terms(),
            "packaging": msgspec.to_builtins(Packaging.of(self._state.model)),
            "modules": {name: module.get_extra_state() for name, module in self._state.modules_with_state().items()},
            "optimizer": state_dict,
            "order": self._order(),
            "method": self._method(),
            "precision": self._state.precision,
        } | self._evaluation_part()

    def _evaluation_part(self) -> dict[str, Any]:
        """For an export, which lacks the optimizer's code."""
        weights = self._learner.agreed.evaluation_weights(agreed := self._learner.agreed.weights)
        return {} if weights is agreed else {"evaluation": self._as_model_weights(weights)}

    def restore(self, content: dict[str, Any], rollback: Rollback | None) -> None:
        if content["method"] != self._method():
            raise ValueError(f"it was saved with {content['method']}, and this Optimizer has {self._method()}")
        unfreezings = _run_part_of(content["optimizer"]).amendments.layout.unfreezings
        if unfreezings == self._state.unfreezings:
            self._model_pairs(content["model"])
        frozen, first = self._state.frozen_terms(unfreezings), len(self._state.arguments)
        for name in [*frozen, *content.get("frozen", ())]:
            here, there = frozen.get(name, "absent"), content.get("frozen", {}).get(name, "absent")
            if here != there and name not in content["model"]:
                raise ValueError(f"it was trained on another frozen base: {name} is {here} here and {there} there")
        if content["order"][:first] != self._order()[:first]:
            raise ValueError("its optimizer has other parameters, or has them in other groups or another order")
        modules = self._state.modules_with_state()
        if odd := sorted(modules.keys() ^ content["modules"].keys()):
            raise ValueError(
                f"the model's {odd[0]} exists only {'here' if odd[0] in modules else 'in the saved state'}"
            )
        with contextlib.ExitStack() as on_failure:
            for name, module in modules.items():
                on_failure.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
                module.set_extra_state(content["modules"][name])
            self.load_state_dict(content["optimizer"], content["model"], content["precision"], rollback)
            on_failure.pop_all()
        if frozen.keys() & content["model"] and frozen != self._state.frozen_terms():
            logger.warning(
                "The checkpoint has changed this model's frozen weights. Peers never download those, so each of them "
                "must load it too"
            )

    def notice_changes(self) -> None:
        """Programs often load a model's weights, or set the epoch, after making or restoring its optimizer."""
        expected, self._expected_weights = self._expected_weights, None
        self._learner.agreed.is_tentative &= not self._state.epoch
        if expected is not None:
            self._learner.collect()
        if expected is not None and expected != self._hash_model():
            self._participant.epochs.abandon()
            with self._learner.locked(), torch.no_grad():
                self._state.take_model_weights()
                self.start_over()
        elif not self._participant.epochs.is_exchanging and self._state.epoch != self._participant.version.epoch:
            self.start_over()

    def note_step(self) -> None:
        self.notice_changes()
        self._has_stepped, self._learner.agreed.is_tentative = True, False

    def note_download(self) -> None:
        self._expected_weights = None
        self.expect_changes()

    def expect_changes(self) -> None:
        """Until its first step in a run that has not begun, a program may still load its starting weights."""
        if not (self._has_stepped or self._state.epoch):
            self._expected_weights = self._hash_model()

    def start_over(self) -> None:
        self._learner.start_over()
        self._participant.start_over(self._state.epoch, self._state.digest())

    def _method(self) -> str:
        strategy = "auto" if self._config.mode.is_automatic else type(self._learner.strategy).__name__
        return f"{class_names(self._state.optimizer)} and {strategy}"

    def _order(self) -> list[list[str]]:
        """An optimizer's statistics go by position, so they would silently fit any parameter of the same shape."""
        state = self._state
        names = {id(tensor): plain_name(name) for name, tensor in (state.frozen | state.trained).items()}
        return [[names[id(parameter)] for parameter in group["params"]] for group in state.optimizer.param_groups]

    def _hash_model(self) -> bytes:
        return hash_tensors(self._state.parameters.values())

    def _model_tensors(self, wanted_frozen: Container[str]) -> dict[str, torch.Tensor]:
        state = self._state
        frozen = {name: weight for name, weight in state.frozen.items() if plain_name(name) in wanted_frozen}
        return {plain_name(name): t.detach() for name, t in (state.parameters | frozen | state.buffers).items()}

    def _model_pairs(self, saved: Mapping[str, torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        """Some checkpoints lack the buffers within a wrapper for activation checkpointing."""
        lacking = {plain_name(name) for name in self._state.buffers if RECOMPUTED in name} - saved.keys()
        return _matched({n: t for n, t in self._model_tensors(saved).items() if n not in lacking}, saved, "model")

    def _run_part(self) -> dict[str, Any]:
        position = self._state.position
        data = position and {"description": position.description, "position": position.shared.clone()}
        version = self._learner.version
        provenance = version.samples and msgspec.to_builtins(self._participant.provenance(version))
        parts = {
            "generation": version.generation,
            **self._state.run_part(),
            "arguments": self._state.arguments,
            "terms": self._own_terms(),
            "data": data,
            "provenance": provenance,
        }
        return {name: part for name, part in parts.items() if part}

    def _restore_position(self, saved: Mapping[str, Any]) -> None:
        if position := self._state.position:
            is_same = saved.get("description") == position.description
            position.shared.copy_(saved["position"] if is_same else torch.zeros_like(position.shared))
            if not is_same:
                logger.warning(
                    "The saved run had other data than %s, which starts from its beginning", position.description
                )

    def _own_tensors(self, offloaded: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        state = self._state
        parts = {
            "offloaded": offloaded if self._config.offload_optimizer else {},
            "outer": state.shared_weights if state.shared_weights is not state.trained else {},
            "shared": state.strategy_state,
            "private": self._learner.strategy.private_state(),
        }
        return {f"{kind}/{plain_name(name)}": t for kind, tensors in parts.items() for name, t in tensors.items()}


def _run_part_of(state_dict: Mapping[str, Any]) -> RunPart:
    return RunPart.of(state_dict.get(_RUN_PART, {}))


def _check_finite(weights: Mapping[str, torch.Tensor]) -> None:
    """Spoilt weights must not take a good checkpoint's place."""
    if not all_finite(weights.values()):
        name = next(name for name, weight in weights.items() if not is_finite(weight))
        raise CheckpointError(f"parameter {name} holds NaN or infinity, so nothing was saved")


def _matched(
    targets: Mapping[str, torch.Tensor], saved: Mapping[str, torch.Tensor], owner: str
) -> dict[torch.Tensor, torch.Tensor]:
    for name in [*targets, *saved]:
        here, there = (str(list(side[name].shape)) if name in side else "absent" for side in (targets, saved))
        if here != there:
            raise ValueError(f"the {owner}'s {name} is {here} here and {there} in the saved state")
        if not torch.can_cast(saved[name].dtype, targets[name].dtype):
            raise ValueError(f"the {owner}'s {name} is {targets[name].dtype} here and {saved[name].dtype} there")
    return {target: saved[name] for name, target in targets.items()}
