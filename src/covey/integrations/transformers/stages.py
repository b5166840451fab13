"""Splits a causal language model into the stages of a `covey.Pipeline`."""

import copy
import functools
import itertools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from accelerate import init_empty_weights  # type: ignore[import-untyped]
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.hub import cached_file

from covey.errors import CheckpointError
from covey.pipeline import Split
from covey.utils.checks import check_count
from covey.utils.extras import import_extra

_IGNORED = -100
_PASSED_ON = "attention_mask", "position_ids"


class _Family(NamedTuple):
    """The names of a base model's parts."""

    embedding: str
    layers: str
    norm: str
    positions: str | None = None  # Which are added to the embedding, before a dropout.
    dropout: str | None = None


_LLAMA = _Family("embed_tokens", "layers", "norm")
_FAMILIES = dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA)
_FAMILIES["gpt2"] = _Family("wte", "h", "ln_f", "wpe", "drop")


def split_causal_lm(
    model: str | os.PathLike[str],
    stages: int,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    lora: Any = None,
) -> Split:
    """Cut a GPT-2, Llama, Mistral or Qwen model into stages that take about equally long.

    A stage reads only its own tensors, and downloads only the files that hold them. The first takes token IDs, or a
    dict of `input_ids` with any `attention_mask` and `position_ids`. The last returns logits.

    Args:
        model: A name on the Hub, or a folder with safetensors files.
        stages: At most one more than the model has layers.
        dtype: That of the weights.
        device: Where this peer's stage goes.
        lora: A `peft.LoraConfig`, to train and export only adapters.
    """
    name = os.fspath(model)
    whole, family = _empty_model(name, dtype)
    layers = getattr(whole.base_model, family.layers)
    if check_count("stages", stages) > len(layers) + 1:
        raise ValueError(f"{name} has {len(layers)} layers, so it makes at most {len(layers) + 1} stages, not {stages}")
    costs = [sum(weight.numel() for weight in part.parameters()) for part in (*layers, whole.lm_head)]
    ends = _even_cuts(costs, stages)
    ranges = [range(start, end) for start, end in itertools.pairwise([0, *ends])]
    embedding = f"{'base_model.model.' * bool(lora)}{whole.base_model_prefix}.{family.embedding}.weight"
    is_tied = whole.config.tie_word_embeddings and stages > 1 and not lora
    return Split(
        [functools.partial(_build, name, own, dtype, torch.device(device), lora) for own in ranges],
        tied=[{0: embedding, -1: "lm_head.weight"}] * is_tied,
        description=f"{whole.config.model_type} cut after {ends}",
        keeps_names=True,
    )


def causal_lm_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """The mean over all labels but the first and those of -100, each predicted from the tokens before it."""
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def count_labels(inputs: Any, labels: torch.Tensor) -> int:
    """Those that `causal_lm_loss` is the mean over. Pass it as `batch_size`, and `target_batch_size` counts tokens."""
    return int((labels[:, 1:] != _IGNORED).sum())


class _Stage(nn.Module):
    """It has the model's parts under their own names, as PEFT would wrap them if there are adapters."""

    def __init__(self, model: Any, lora: Any, *, is_first: bool, is_last: bool) -> None:
        super().__init__()
        self.config, self._parts = model.config, (model.base_model, model.lm_head)
        self._is_first, self._is_last = is_first, is_last
        if lora:
            self.base_model, self.peft_config = nn.ModuleDict({"model": model}), {"default": lora}
        for name, child in () if lora else model.named_children():
            self.add_module(name, child)

    def forward(self, inputs: torch.Tensor | Mapping[str, torch.Tensor]) -> Any:
        given = dict(inputs) if isinstance(inputs, Mapping) else {"input_ids": inputs}
        base, head = self._parts
        first, passed_on = "input_ids" if self._is_first else "inputs_embeds", {k: given.get(k) for k in _PASSED_ON}
        states = base(**{first: given[first]}, **passed_on, use_cache=False).last_hidden_state
        return head(states) if self._is_last else {"inputs_embeds": states, **passed_on}


class _Skipped(nn.Module):
    """Stands in for a part that another stage has, so that the rest keep their names."""

    def forward(self, states: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return states


class _NoPositions(nn.Module):
    def forward(self, positions: torch.Tensor) -> torch.Tensor:
        return positions.new_zeros(())


def _empty_model(name: str, dtype: torch.dtype) -> tuple[Any, _Family]:
    config = AutoConfig.from_pretrained(name)
    if config.model_type not in _FAMILIES:
        raise ValueError(f"{name} is a {config.model_type} model, and only {', '.join(_FAMILIES)} can be split")
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(config, dtype=dtype), _FAMILIES[config.model_type]  # type: ignore[no-untyped-call]


def _even_cuts(costs: Sequence[int], count: int) -> list[int]:
    """Where each of `count` runs ends, so that the dearest is as cheap as can be, then the next, and so on."""
    sums = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(end: int, runs: int) -> tuple[list[int], list[int]]:
        if runs == 1:
            return [sums[end]], [end]
        ways = [(start, *best(start, runs - 1)) for start in range(runs - 1, end)]
        return min((sorted([*own, sums[end] - sums[start]], reverse=True), [*ends, end]) for start, own, ends in ways)

    return best(len(costs), count)[1]


def _build(name: str, own: range, dtype: torch.dtype, device: torch.device, lora: Any) -> nn.Module:
    """`own` has the numbers of its layers, and the head counts as one more."""
    model, family = _empty_model(name, dtype)
    base, is_tied = model.base_model, model.config.tie_word_embeddings
    layers = getattr(base, family.layers)
    is_first, is_last = 0 in own, len(layers) in own
    for number in set(range(len(layers))) - set(own):
        layers[number] = _Skipped()
    for part in filter(None, [family.embedding, family.dropout, family.positions] * (not is_first)):
        setattr(base, part, _NoPositions() if part == family.positions else _Skipped())
    if not is_last:
        model.lm_head = _Skipped()
        setattr(base, family.norm, _Skipped())

    prefix, wanted = f"{model.base_model_prefix}.", model.state_dict()
    sources = {key: key for key in wanted}
    if is_tied and is_last:
        sources["lm_head.weight"] = f"{prefix}{family.embedding}.weight"
    tensors = _read_tensors(name, sources.values(), prefix, dtype, device)
    model.load_state_dict({key: tensors[source] for key, source in sources.items()}, assign=True)
    if is_tied and is_first and is_last:
        model.lm_head.weight = getattr(base, family.embedding).weight
    if lora:
        lora = _add_adapters(model, name, lora, has_layers=own.start < len(layers))
    return _Stage(model, lora, is_first=is_first, is_last=is_last).to(device).train()


def _add_adapters(model: Any, name: str, lora: Any, *, has_layers: bool) -> Any:
    peft, lora = import_extra("peft", "examples"), copy.deepcopy(lora)
    if lora.modules_to_save:
        raise ValueError("a split model trains only its layers' adapters, so leave modules_to_save out")
    lora.base_model_name_or_path = name
    model.requires_grad_(False)
    if not has_layers:
        return lora
    return peft.inject_adapter_in_model(lora, model).peft_config["default"]


def _read_tensors(
    name: str, keys: Iterable[str], prefix: str, dtype: torch.dtype, device: torch.device
) -> dict[str, torch.Tensor]:
    """Some files name their tensors without the base model's `prefix`."""
    try:
        index = json.loads(Path(cached_file(name, "model.safetensors.index.json") or "").read_bytes())["weight_map"]
    except OSError:
        index = {}
    tensors = {}
    for key in keys:
        path = cached_file(name, index.get(key) or index.get(key.removeprefix(prefix)) or "model.safetensors")
        with safetensors.safe_open(path, "pt") as file:
            if not (stored := {key, key.removeprefix(prefix)} & set(file.keys())):
                raise CheckpointError(f"{name} has no tensor {key}")
            tensors[key] = file.get_tensor(stored.pop()).to(device, dtype, copy=True)
    return tensors
