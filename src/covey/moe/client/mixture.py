"""A layer that sends each sample to its best experts in the swarm, and mixes their answers."""

import logging
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from covey.dht import DHT
from covey.errors import ExpertNotFoundError, PeerError
from covey.moe.client.beam_search import Choice, MoEBeamSearcher
from covey.moe.client.fan_out import FanOut, Patience, Share
from covey.moe.client.passes import Signature
from covey.moe.client.remote_expert import RemoteExpert
from covey.moe.client.remote_module import RemoteModule
from covey.tensors.nested import leaves_of
from covey.tensors.norms import all_finite, is_finite
from covey.tensors.transfer import to_device
from covey.utils.checks import check_count, check_timeout

logger = logging.getLogger(__name__)

_ROUTINGS = 3
_SIGNATURE_CANDIDATES = 8
_REMEMBERED_COMPLAINTS = 1024


class RemoteMixtureOfExperts(RemoteModule):
    """A layer that sends each sample to its best experts in the swarm, and returns the weighted mean of their answers.

    Its only parameters are those of the gate `proj`, which scores each coordinate of the grid from the input. The
    weights are a softmax of the chosen experts' scores. All experts must take and return tensors of the same form, and
    each server gets one request.

    An expert that is dead or too slow, raises, or answers with NaN or infinity is left out of both passes, with one
    warning, and the others' weights are renormalised. If one fails only in the backward pass, the others' gradients for
    the input are scaled up to stand for it. Samples that lack experts because a server has just died or left choose
    again. A dead server stays out of searches until it answers a probe.

    Args:
        in_features: The size of the input's last dimension.
        grid_size: How many coordinates each dimension of the grid has.
        dht: The peer's DHT.
        uid_prefix: What all the experts' UIDs start with, such as `ffn.`.
        k_best: To how many experts each sample goes.
        k_min: The fewest answers that each sample needs in the forward pass.
        backward_k_min: The same for the backward pass.
        forward_timeout: The seconds to wait for slow experts in the forward pass. Dead ones are noticed without it.
        backward_timeout: The same for the backward pass.
        timeout_after_k_min: The seconds to go on waiting once every sample has the fewest answers that it needs.
        detect_anomalies: Whether to raise `ValueError` if the input, or the output's gradient, is not finite.
        allow_zero_outputs: With `k_min=0`, whether a sample without any answer gets zeros.
        **search_options: `negative_caching` and `cache_expiration`, for the `MoEBeamSearcher`.

    Raises:
        TooFewExpertsError: In a pass, a sample got too few answers. The message gives the reasons.
        ExpertNotFoundError: No server has any expert of the grid.
    """

    _searcher_class: ClassVar[type[MoEBeamSearcher]] = MoEBeamSearcher

    def __init__(
        self,
        *,
        in_features: int,
        grid_size: Sequence[int],
        dht: DHT,
        uid_prefix: str,
        k_best: int,
        k_min: int = 1,
        backward_k_min: int = 1,
        forward_timeout: float | None = None,
        backward_timeout: float | None = None,
        timeout_after_k_min: float | None = None,
        detect_anomalies: bool = False,
        allow_zero_outputs: bool = False,
        **search_options: Any,
    ) -> None:
        super().__init__(dht)
        self.beam_search = self._searcher_class(dht, uid_prefix, grid_size, **search_options)
        self.k_best = check_count("k_best", k_best)
        self.k_min = check_count("k_min", k_min, 0)
        self.backward_k_min = check_count("backward_k_min", backward_k_min, 0)
        if max(k_min, backward_k_min) > k_best:
            raise ValueError(f"k_min and backward_k_min can be at most k_best, which is {k_best}")
        self.forward_timeout = check_timeout("forward_timeout", forward_timeout)
        self.backward_timeout = check_timeout("backward_timeout", backward_timeout)
        self.timeout_after_k_min = timeout_after_k_min and check_timeout("timeout_after_k_min", timeout_after_k_min)
        self.detect_anomalies, self.allow_zero_outputs = detect_anomalies, allow_zero_outputs
        self.proj = nn.Linear(in_features, sum(self.beam_search.grid_size))
        self._signature: Signature | None = None
        self._complaints: set[str] = set()

    def forward(self, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """All arguments go to the experts. The gate sees `input`, averaged over any middle dimensions."""
        mixture, _ = self._mix(self._grid_scores(self._pooled(input)), ((input, *args), kwargs))
        return mixture

    @property
    def info(self) -> dict[str, Any]:
        """What the experts take and return, as in `RemoteExpert.info`."""
        return self._find_signature().info

    def compute_expert_scores(
        self, grid_scores: Sequence[torch.Tensor], batch_experts: Sequence[Sequence[RemoteExpert]]
    ) -> torch.Tensor:
        """The sum of the scores of each expert's coordinates, with its gradient.

        `grid_scores` has, for each dimension, a row for each sample, and `batch_experts` has each sample's experts. The
        result is `[samples, experts]`, in which minus infinity pads the shorter rows.
        """
        scores, is_given = self._coordinate_scores(grid_scores, batch_experts)
        return scores.sum(0).masked_fill(~is_given, -math.inf)

    def _coordinate_scores(
        self, grid_scores: Sequence[torch.Tensor], batch_experts: Sequence[Sequence[RemoteExpert]]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        search, shape = self.beam_search, (len(batch_experts), max(map(len, batch_experts), default=0))
        search.check_scores(grid_scores, len(batch_experts))
        coordinates = torch.full((*shape, len(search.grid_size)), -1, device="cpu")
        for row, experts in zip(coordinates.numpy(), batch_experts, strict=True):
            for place, expert in enumerate(experts):
                row[place] = search.coordinates_of(expert.uid)
        is_given = to_device(coordinates[..., 0] >= 0, grid_scores[0].device)
        return _scores_at(grid_scores, coordinates.clamp(min=0)), is_given

    def _pooled(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(input, torch.Tensor):
            raise TypeError(f"the gate scores the first input, so that must be a tensor, not {type(input).__name__}")
        if input.dim() < 2 or input.shape[-1] != self.proj.in_features:
            raise ValueError(f"input must be [batch, ..., {self.proj.in_features}], not {list(input.shape)}")
        return input.mean(list(range(1, input.dim() - 1))) if input.dim() > 2 else input

    def _grid_scores(self, pooled: torch.Tensor) -> list[torch.Tensor]:
        return list(self.proj(pooled).split(self.beam_search.grid_size, -1))

    def _weights(self, scores: torch.Tensor, is_found: torch.Tensor, has_answered: torch.Tensor) -> torch.Tensor:
        """A softmax over those that answered. A sample without any gets zeros, and no NaN in its gradient."""
        has_any = has_answered.any(1, keepdim=True)
        return scores.masked_fill(~has_answered, -math.inf).masked_fill(~has_any, 0).softmax(1) * has_any

    def _mix(self, grid_scores: Sequence[torch.Tensor], arguments: Any) -> tuple[Any, Choice]:
        if self.detect_anomalies and not all_finite(filter(torch.is_tensor, leaves_of(arguments))):
            raise ValueError("the mixture's input holds NaN or infinity")
        choice, fan_out, outputs = self._call_experts(grid_scores, arguments)
        device = grid_scores[0].device
        scores = _scores_at(grid_scores, choice.coordinates).sum(0)
        weights = self._weights(scores, to_device(choice.is_found, device), to_device(fan_out.has_answered, device))
        fan_out.weights = weights.detach()
        mixed = [(weights.view(*weights.shape, *[1] * (output.dim() - 2)) * output).sum(1) for output in outputs]
        for output in mixed if self.detect_anomalies else ():
            if output.requires_grad:
                output.register_hook(_refuse_unless_finite)  # type: ignore[no-untyped-call]
        return self._find_signature(choice).outputs.rebuild(mixed), choice

    def _call_experts(
        self, grid_scores: Sequence[torch.Tensor], arguments: Any
    ) -> tuple[Choice, FanOut, Sequence[torch.Tensor]]:
        """If samples lack experts because a server has just died or left, they choose again without it."""
        least, grace = max(self.k_min, not self.allow_zero_outputs), self.timeout_after_k_min
        patience = (
            Patience(least, self.forward_timeout, grace),
            Patience(self.backward_k_min, self.backward_timeout, grace),
        )
        choice = self.beam_search.choose(grid_scores, self.k_best)
        for tries_left in reversed(range(_ROUTINGS)):
            signature, shape = self._find_signature(choice), choice.is_found.shape
            fan_out = FanOut(self.dht, signature, self._shares(choice), shape, patience, self._complain)
            outputs = fan_out.outputs(signature.inputs.flatten(arguments))
            counts = fan_out.has_answered.sum(1)
            if (counts >= least).all():
                break
            failed, choice = choice, self.beam_search.choose(grid_scores, self.k_best)
            if not tries_left or all(map(torch.equal, choice, failed)) or (choice.is_found.sum(1) < least).any():
                raise fan_out.shortage(counts, least, "answer")
        return choice, fan_out, outputs

    def _shares(self, choice: Choice) -> list[Share]:
        places: dict[tuple[int, ...], list[list[int]]] = {}
        for place, own in zip(
            choice.is_found.nonzero().tolist(), choice.coordinates[choice.is_found].tolist(), strict=True
        ):
            places.setdefault(tuple(own), []).append(place)
        return [
            Share(self.beam_search.uid_at(own), *torch.tensor(found, device="cpu").T.contiguous())
            for own, found in places.items()
        ]

    def _find_signature(self, *choices: Choice) -> Signature:
        if self._signature:
            return self._signature
        search = self.beam_search
        failure: PeerError = ExpertNotFoundError(
            f"no server in this swarm has experts under {search.uid_prefix} in a grid of {search.grid_size}"
        )
        anywhere = search.choose(
            [torch.zeros(1, size, device="cpu") for size in search.grid_size], _SIGNATURE_CANDIDATES
        )
        uids = {search.uid_at(own) for each in (*choices, anywhere) for own in each.coordinates[each.is_found].tolist()}
        for expert in search.experts_of(uids).values():
            try:
                self._signature = expert.signature
                return self._signature
            except PeerError as error:
                failure = error
        raise failure

    def _complain(self, reason: str) -> None:
        if reason not in self._complaints and len(self._complaints) < _REMEMBERED_COMPLAINTS:
            self._complaints.add(reason)
            logger.warning("Left an expert out: %s", reason)


def _scores_at(grid_scores: Sequence[torch.Tensor], coordinates: torch.Tensor) -> torch.Tensor:
    """`[dimensions, samples, experts]`"""
    by_dimension = to_device(coordinates, grid_scores[0].device).unbind(2)
    return torch.stack([scores.gather(1, own) for scores, own in zip(grid_scores, by_dimension, strict=True)])


def _refuse_unless_finite(gradient: torch.Tensor) -> None:
    if not is_finite(gradient):
        raise ValueError("the gradient of the mixture's output holds NaN or infinity")
