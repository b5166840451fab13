"""One batch's passes through its chosen experts, of which some may be dead, slow or broken."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from covey.dht import DHT
from covey.errors import PeerError, TooFewExpertsError
from covey.moe.client.calls import Call, Dispatch
from covey.moe.client.passes import Signature, anchor
from covey.moe.client.router import Router
from covey.moe.wire import decode_tensor, encode_tensor
from covey.tensors.norms import is_finite
from covey.tensors.transfer import fetch, to_device

_SHOWN_FAILURES = 3


@dataclasses.dataclass(frozen=True)
class Patience:
    least: int  # Experts for each sample.
    timeout: float | None
    grace: float | None  # Once each sample has its least.


class Share(NamedTuple):
    """One expert's samples, and its place among the experts of each."""

    uid: str
    rows: torch.Tensor
    slots: torch.Tensor

    def only(self, chosen: torch.Tensor) -> "Share":
        return Share(self.uid, self.rows[chosen], self.slots[chosen])


class FanOut:
    """`complain` hears why an expert was left out. Set `weights`, as [samples, slots], before the backward pass."""

    def __init__(
        self,
        dht: DHT,
        signature: Signature,
        shares: Sequence[Share],
        shape: torch.Size,
        patience: tuple[Patience, Patience],
        complain: Callable[[str], None],
    ) -> None:
        self.weights = torch.ones(shape, device="cpu")
        self.has_answered = torch.zeros(shape, dtype=torch.bool, device="cpu")
        self.failures: list[str] = []
        self._dht, self._signature, self._shares = dht, signature, shares
        self._patience, self._complain = patience, complain
        self._answered: list[tuple[Share, Call]] = []

    def outputs(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """Each is [samples, slots, ...], with zeros where no expert answered."""
        return _Passes.apply(anchor(), self, *inputs)  # type: ignore[no-untyped-call, no-any-return]

    def shortage(self, counts: torch.Tensor, least: int, when: str) -> TooFewExpertsError:
        reasons = "; ".join(self.failures[:_SHOWN_FAILURES]) or "the gate found too few, or its scores are not finite"
        return TooFewExpertsError(
            f"{int((counts < least).sum())} of {len(counts)} samples had fewer than {least} experts {when}: {reasons}"
        )

    def forward(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        signature, local = self._signature, list(fetch(tensor.detach() for tensor in inputs))
        calls = [signature.forward(share.uid, [tensor[share.rows] for tensor in local]) for share in self._shares]
        outputs: list[torch.Tensor] = []
        for share, call, results, is_sound in self._complete(self._shares, calls, self._patience[0]):
            outputs = outputs or [result.new_zeros(*self.weights.shape, *result.shape[1:]) for result in results]
            if is_sound is not None:  # The other rows stay out of the backward pass too.
                is_sound &= call.draws is None  # Fewer rows would get other random numbers there.
                share, results = share.only(is_sound), [result[is_sound] for result in results]
                call.tensors = [encode_tensor(decode_tensor(t)[is_sound], t.compression) for t in call.tensors]
            for output, result in zip(outputs, results, strict=True):
                output[share.rows, share.slots] = result
            self.has_answered[share.rows, share.slots] = True
            self._answered += [(share, call)] if len(share.rows) else []
        descriptors = signature.outputs.descriptors
        outputs = outputs or [descriptor.make_zeros(*self.weights.shape, device="cpu") for descriptor in descriptors]
        return [to_device(output, inputs[0].device) for output in outputs]

    def backward(self, inputs: Sequence[torch.Tensor], gradients: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        signature, patience, local = self._signature, self._patience[1], list(fetch(gradients))
        shares, self.failures = [share for share, _ in self._answered], []
        calls = [signature.backward(call, [g[s.rows, s.slots] for g in local]) for s, call in self._answered]
        floats = [inputs[index] for index in signature.inputs.differentiable()]
        totals, has_answered = [torch.zeros_like(x, device="cpu") for x in floats], torch.zeros_like(self.has_answered)
        for share, _, results, is_sound in self._complete(shares, calls, patience):
            if is_sound is not None:
                share, results = share.only(is_sound), [result[is_sound] for result in results]
            for total, result in zip(totals, results, strict=True):
                total.index_add_(0, share.rows, result)
            has_answered[share.rows, share.slots] = True
        counts = has_answered.sum(1)
        if (counts < self.has_answered.sum(1).clamp(max=patience.least)).any():
            raise self.shortage(counts, patience.least, "in the backward pass")
        if not torch.equal(has_answered, self.has_answered):  # Those that are left stand for all.
            weights = self.weights.cpu()
            factors = (weights.sum(1) / (weights * has_answered).sum(1)).nan_to_num(0, 0)
            totals = [total * factors.to(total.dtype).view(-1, *[1] * (total.dim() - 1)) for total in totals]
        return signature.for_each_input([to_device(total, x.device) for total, x in zip(totals, floats, strict=True)])

    def _complete(
        self, shares: Sequence[Share], calls: Sequence[Call], patience: Patience
    ) -> list[tuple[Share, Call, list[torch.Tensor], torch.Tensor | None]]:
        """Return those that answered, each with its results, and with a mask of its finite rows unless all are."""
        rows = [share.rows.numpy() for share in shares]

        def is_enough() -> bool:
            done = [own for own, call in zip(rows, calls, strict=True) if call.results is not None]
            counts = np.bincount(np.concatenate([np.empty(0, np.int64), *done]), minlength=len(self.weights))
            return bool((counts >= patience.least).all())

        self._dht.run_coroutine(
            lambda _, node: Dispatch(Router.of(node), calls).run(patience.timeout, is_enough, patience.grace)
        )
        answered = []
        for share, call in zip(shares, calls, strict=True):
            try:
                results = call.decoded()
            except PeerError as error:
                self._note_failure(str(error))
                continue
            is_sound = None
            if not all(map(is_finite, results)):
                is_sound = torch.stack([result.isfinite().view(len(result), -1).all(1) for result in results]).all(0)
                self._note_failure(f"expert {share.uid} answered with NaN or infinity")
            answered.append((share, call, results, is_sound))
        return answered

    def _note_failure(self, reason: str) -> None:
        if reason not in self.failures:
            self.failures.append(reason)
            self._complain(reason)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, fan_out: FanOut, *inputs: torch.Tensor) -> tuple[Any, ...]:
        ctx.fan_out = fan_out
        ctx.save_for_backward(*inputs)
        return tuple(fan_out.forward(inputs))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, *ctx.fan_out.backward(ctx.saved_tensors, gradients)
