"""One expert on its server: a module, and the optimizer that its backward passes step."""

import contextlib
import functools
import itertools
import logging
import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from covey.compression.registry import known_codecs
from covey.errors import NonFiniteError
from covey.moe.schema import BatchTensorDescriptor, Schema
from covey.moe.server import randomness
from covey.moe.server.placement import StreamLock, placed_for, placed_like, undone_if_out_of_memory
from covey.moe.server.spikes import RecentNorms, SpikeError
from covey.moe.uids import check_uid
from covey.moe.wire import Draws
from covey.tensors.copies import copy_to_cpu
from covey.tensors.nested import flatten, is_plain, map_leaves, unflatten
from covey.tensors.norms import all_finite, norm_of
from covey.tensors.transfer import fetch
from covey.utils.checks import check_amount, check_count

logger = logging.getLogger(__name__)

_PROBE_ROWS = 3


class ModuleBackend:
    """Makes a module an expert that a `Server` can host.

    The rows of a batch must not affect one another, since the requests of several clients share a batch. The server
    keeps no activations, so a backward pass runs the module again, on its present weights. Hold `lock` to touch the
    module from outside, on any thread and stream, and override `on_backward` to change how it steps.

    The expert runs on the device of its parameters. If that runs out of memory during a step, the weights are put back.
    For this, a step keeps a copy of them on the device, unless the optimizer is fused and so needs no memory.

    The module may use dropout, or any other numbers from the default generators of torch, NumPy and Python. Each
    request has a seed, which both of its passes use, so such an expert takes one request at a time whatever
    `min_batch_size` says. A backward pass that cannot repeat the numbers fails, and updates nothing. That happens on a
    replica with another kind of device, or if another thread of the process draws numbers meanwhile.

    The expert does not step on a gradient whose norm is above 1 and more than 1,000 times the median of its last 32
    steps. The client then logs a warning, and still gets the gradient of its input. A new expert has no steps to
    compare with, so it takes its scale from its first clients.

    Args:
        name: The expert's UID: a name without dots, slashes or spaces, and then coordinates without leading zeros.
        module: What the expert computes.
        optimizer: Steps after each backward pass. Without one, the expert does not learn.
        scheduler: Steps with the optimizer.
        args_schema: A `BatchTensorDescriptor` for each positional input. They may nest in tuples, lists and dicts.
        kwargs_schema: The same for keyword inputs.
        outputs_schema: The same for the output. It is inferred by default, but must be given if a size varies.
        min_batch_size: A batch waits up to 1 s to reach this many rows.
        max_batch_size: The most rows in a batch. A larger request is refused.
        clip_grad_norm: The norm to which this expert's gradient is clipped.

    Raises:
        ValueError: A seed does not fix the module's result, as when it has a generator of its own.
    """

    def __init__(
        self,
        name: str,
        module: nn.Module,
        *,
        optimizer: torch.optim.Optimizer | None = None,
        scheduler: LRScheduler | None = None,
        args_schema: Sequence[Any] = (),
        kwargs_schema: Mapping[str, Any] | None = None,
        outputs_schema: Any = None,
        min_batch_size: int = 1,
        max_batch_size: int = 4096,
        clip_grad_norm: float | None = None,
    ) -> None:
        if scheduler is not None and optimizer is None:
            raise ValueError("a scheduler needs an optimizer")
        self.name, self.module, self.optimizer, self.scheduler = check_uid(name), module, optimizer, scheduler
        self.min_batch_size = check_count("min_batch_size", min_batch_size)
        self.max_batch_size = check_count("max_batch_size", max_batch_size, min_batch_size)
        self.clip_grad_norm = clip_grad_norm and check_amount("clip_grad_norm", clip_grad_norm)
        self.lock, self.lineage, self.update_count = StreamLock(self._tensors), secrets.token_bytes(8), 0
        self.inputs = Schema((tuple(args_schema), dict(kwargs_schema or {})), "input")
        self.outputs = Schema(self._infer_outputs() if outputs_schema is None else outputs_schema, "output")
        codecs = [codec.compression_type for codec in known_codecs()]
        for descriptor in (*self.inputs.descriptors, *self.outputs.descriptors):
            if (codec := descriptor.compression) not in codecs:
                raise ValueError(f"compression must be a CompressionType or a registered number, not {codec!r}")
        self.is_random, self._recent = False, RecentNorms()
        try:
            self.detect_randomness(self._made_up_inputs())
        except randomness.UnrepeatableError as error:
            raise ValueError(f"cannot serve expert {name}: {error}") from None
        except Exception:  # It need not accept made-up inputs. Real ones will show whether it draws.
            logger.debug("Expert %s did not take a trial batch", name, exc_info=True)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self._tensors()), torch.device("cpu"))

    @torch.no_grad()
    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        """Flattened inputs to flattened outputs."""
        return self._run(inputs)

    def backward(self, *tensors: torch.Tensor, updates: bool = True, draws: Draws | None = None) -> list[torch.Tensor]:
        """From the inputs, and the gradients of the floating-point outputs, to those of the floating-point inputs.

        `draws` are those of the forward pass. Raise `SpikeError` in place of a step on an absurdly large gradient.
        """
        count = len(self.inputs.descriptors)
        inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors[:count]]
        floats = [tensor for tensor in inputs if tensor.requires_grad]
        weights = [p for p in self.module.parameters() if p.requires_grad] if updates and self.optimizer else []
        with torch.enable_grad():
            # Autograd lets no leaf be changed in place.
            run = functools.partial(self._run, [tensor.clone() for tensor in inputs])
            outputs = randomness.run_seeded(run, self.device, draws)[0] if draws else run()
        pairs = [
            (outputs[i], gradient) for i, gradient in zip(self.outputs.differentiable(), tensors[count:], strict=True)
        ]
        pairs = [(output, gradient) for output, gradient in pairs if output.requires_grad]
        gradients: Sequence[torch.Tensor | None] = [None] * len([*floats, *weights])
        if pairs and gradients:
            differentiated, seeds = zip(*pairs, strict=True)
            # torch has one thread for each device, in which a client of this process may be waiting for this very pass.
            with torch.autograd.set_multithreading_enabled(False):
                gradients = torch.autograd.grad(differentiated, [*floats, *weights], seeds, allow_unused=True)
        results = [
            torch.zeros_like(x) if gradient is None else gradient
            for x, gradient in zip(floats, gradients, strict=False)
        ]
        if weights and self.optimizer:
            values = [g.coalesce().values() if g.is_sparse else g for g in gradients[len(floats) :] if g is not None]
            values = [torch.view_as_real(g.resolve_conj()) if g.is_complex() else g for g in values]
            if not math.isfinite(norm := norm_of(values)) and not all_finite(values):
                raise NonFiniteError("its gradient holds NaN or infinity, so the expert was not updated")
            if not self._recent.admit(norm):
                raise SpikeError(results)
            self._update(self.optimizer, weights, gradients[len(floats) :], len(inputs[0]))
        return results

    @torch.no_grad()
    def detect_randomness(self, inputs: Sequence[torch.Tensor]) -> bool:
        """Try the module on flattened inputs, and return `is_random`, which stays true once it is."""

        def trial() -> list[torch.Tensor]:
            with _buffers_kept(self.module):
                return self._run([tensor.clone() for tensor in inputs])

        self.is_random |= randomness.is_random(trial, self.device)
        return self.is_random

    def on_backward(self, batch_size: int) -> None:
        """Step on the gradients in `.grad`."""
        if self.clip_grad_norm:
            nn.utils.clip_grad_norm_(self.module.parameters(), self.clip_grad_norm)
        if self.optimizer:
            self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        """A copy on the CPU."""
        with self.lock:
            state = {
                "model": dict(self.module.state_dict()),
                "optimizer": self.optimizer and self.optimizer.state_dict(),
                "scheduler": self.scheduler and {k: v for k, v in self.scheduler.state_dict().items() if is_plain(v)},
                "method": self._method(),
                "lineage": self.lineage,
                "updates": self.update_count,
                "gradient_norms": list(self._recent.norms),
            }
            tensors: list[torch.Tensor] = []
            return dict(unflatten(flatten(state, tensors), list(map(copy_to_cpu, fetch(tensors)))))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raise `ValueError`, and change nothing, if the weights do not fit. A lack of memory changes nothing too."""
        with self.lock:
            ours, theirs = self.module.state_dict(), state["model"]
            for name in [*ours, *theirs]:
                here, there = (
                    list(getattr(side[name], "shape", ())) if name in side else "absent" for side in (ours, theirs)
                )
                if here != there:
                    raise ValueError(f"{name} is {here} here and {there} there")
            lineage, updates = bytes(state["lineage"]), check_count("updates", state["updates"], 0)
            recent = RecentNorms(state.get("gradient_norms", ()))
            theirs = {name: placed_like(value, ours[name]) for name, value in theirs.items()}
            if self.optimizer and state["optimizer"]:
                self._load_optimizer(self.optimizer, state)
            self.module.load_state_dict(theirs)
            self.lineage, self.update_count, self._recent = lineage, updates, recent

    def _tensors(self) -> Iterator[torch.Tensor]:
        return itertools.chain(self.module.parameters(), self.module.buffers())

    def _method(self) -> str:
        return " and ".join(type(part).__name__ for part in (self.optimizer, self.scheduler) if part)

    def _load_optimizer(self, optimizer: torch.optim.Optimizer, state: Mapping[str, Any]) -> None:
        """Another optimizer's state would fail every step, and another schedule's last rate would stay for ever."""
        if (saved := state.get("method", self._method())) != self._method():
            logger.warning("Expert %s was trained by %s, so its %s starts afresh", self.name, saved, self._method())
            return
        optimizer.load_state_dict(placed_for(optimizer, state["optimizer"]))
        if self.scheduler and state["scheduler"]:
            self.scheduler.load_state_dict(self.scheduler.state_dict() | state["scheduler"])

    def _run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = self.inputs.rebuild(inputs)
        outputs = self.outputs.flatten(self.module(*args, **kwargs))
        if len(outputs[0]) != len(inputs[0]):
            raise ValueError(f"the expert returned {len(outputs[0])} rows for {len(inputs[0])}")
        return outputs

    def _update(
        self,
        optimizer: torch.optim.Optimizer,
        weights: Sequence[torch.Tensor],
        gradients: Sequence[torch.Tensor | None],
        rows: int,
    ) -> None:
        try:
            for weight, gradient in zip(weights, gradients, strict=True):
                # Fused optimizers need a gradient that is laid out like its weight.
                is_alike = gradient is None or gradient.is_sparse or gradient.stride() == weight.stride()
                weight.grad = gradient if is_alike else torch.empty_like(weight).copy_(gradient)  # type: ignore[arg-type]
            with undone_if_out_of_memory(optimizer, weights):
                self.update_count += 1  # Even if it fails, since the optimizer's statistics may hold the gradient.
                self.on_backward(rows)
        finally:
            for weight in weights:
                weight.grad = None

    def _made_up_inputs(self) -> list[torch.Tensor]:
        """Ones where they are real numbers, since zeros would hide a mask."""
        zeros = [descriptor.make_zeros(_PROBE_ROWS, device=self.device) for descriptor in self.inputs.descriptors]
        return [tensor + 1 if tensor.is_floating_point() else tensor for tensor in zeros]

    def _infer_outputs(self) -> Any:
        args, kwargs = map_leaves(lambda leaf: leaf.make_zeros(_PROBE_ROWS, device=self.device), self.inputs.tree)
        modes = {module: module.training for module in self.module.modules()}
        with torch.no_grad():
            outputs = self.module.eval()(*args, **kwargs)  # Or the zeros would enter its running statistics.
        for module, is_training in modes.items():
            module.training = is_training
        codec = self.inputs.descriptors[0].compression
        return map_leaves(lambda output: BatchTensorDescriptor.from_tensor(output, codec), outputs)


@contextlib.contextmanager
def _buffers_kept(module: nn.Module) -> Iterator[None]:
    """The block works on copies, so that a trial does not enter running statistics."""
    kept = [(layer, *named) for layer in module.modules() for named in layer.named_buffers(recurse=False)]
    try:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer.clone())
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
