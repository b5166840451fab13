"""LAMB, from "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes" (You et al., 2020)."""

import torch


class Lamb(torch.optim.Optimizer):
    """Adam's direction plus weight decay, scaled so that each tensor moves by `lr` times its own norm."""

    def __init__(self, params, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, group)
        return loss

    def _update(self, weight, group):
        state, (beta1, beta2) = self.state[weight], group["betas"]
        if not state:
            state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        step = state["step"].add_(1).item()
        mean = state["exp_avg"].lerp_(weight.grad, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(weight.grad.square(), 1 - beta2) / (1 - beta2**step)
        direction = mean.div_(square.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
        weight_norm, direction_norm = weight.norm(), direction.norm()
        # A bias starts at zero, and would stay there.
        trust = torch.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)
        weight.sub_(direction.mul_(trust), alpha=group["lr"])
