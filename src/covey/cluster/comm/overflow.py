"""Making ranks agree on whether a loss scaler is to skip a step."""

import math
from collections.abc import Iterable

import torch

from covey.cluster.comm.communicator import Communicator
from covey.tensors.transfer import to_device


def overflow_together(comm: Communicator, parameters: Iterable[torch.Tensor], device: torch.device) -> None:
    """Collective. If any rank has a gradient that is not finite, spoil those of all, whichever optimizer has them."""
    gradients = [p.grad for p in parameters if p.grad is not None and p.grad.numel() and not p.grad.is_sparse]
    largest = to_device(torch.nn.utils.get_total_norm(gradients, math.inf), device)
    overflows = largest.isfinite().logical_not().int()
    comm.start_allreduce(overflows).wait()
    is_spoilt = overflows.bool()
    if not is_spoilt.is_cpu or is_spoilt:  # Asking a device would make the host wait for it.
        for gradient in gradients:
            gradient.masked_fill_(is_spoilt.to(gradient.device), math.nan)
