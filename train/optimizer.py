"""An objective's optimizer: schedule, clipping, the guarded update, and its state by parameter name."""

import math
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from twinops.train.config import OptimizerConfig
from twinops.train.recipe import Objective


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Linear warm-up to `lr`, then a cosine that reaches its floor on the last step. Steps count from 1."""
    warmup = max(1, round(config.warmup_share * steps))
    if step <= warmup:
        return config.lr * step / warmup
    progress = min(1.0, (step - warmup) / max(1, steps - warmup))
    floor = config.final_lr_share
    return config.lr * (floor + (1 - floor) * (1 + math.cos(math.pi * progress)) / 2)


class Optimizer:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        config = objective.optimizer
        trained = {name: p for name, p in objective.module.named_parameters() if p.requires_grad}
        decayed = [name for name, p in trained.items() if p.ndim > 1 and name not in objective.no_weight_decay]
        exempt = sorted(trained.keys() - decayed)
        self.names = decayed + exempt
        self.parameters = [trained[name] for name in self.names]
        groups = [
            {"params": [trained[name] for name in decayed], "weight_decay": config.weight_decay},
            {"params": [trained[name] for name in exempt], "weight_decay": 0.0},
        ]
        self._adamw = torch.optim.AdamW(groups, lr=config.lr, betas=config.betas, eps=config.eps, fused=True)

    def gradient_norm(self) -> Tensor:
        return get_total_norm([p.grad for p in self.parameters if p.grad is not None])

    def gradient_peaks(self) -> dict[str, Tensor]:
        """The largest magnitude in each gradient that there is. A norm could underflow to 0."""
        gradients = {
            name: p.grad
            for name, p in zip(self.names, self.parameters, strict=True)
            if p.grad is not None and p.numel()
        }
        return (
            dict(zip(gradients, torch._foreach_norm(list(gradients.values()), math.inf), strict=True))
            if gradients
            else {}
        )

    def update(self, lr: float, gradient_norm: Tensor, skip: Tensor) -> None:
        """Clip and step, unless the fp32 scalar `skip` is 1. The device reads `skip`, so the host does not wait."""
        if limit := self.objective.optimizer.clip_norm:
            clip_grads_with_norm_(self.parameters, limit, gradient_norm)
        for group in self._adamw.param_groups:
            group["lr"] = lr
        # The attribute through which GradScaler tells a fused optimizer to leave weights, moments and count alone.
        self._adamw.found_inf = skip  # type: ignore[attr-defined]
        self._adamw.step()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        by_index = self._adamw.state_dict()["state"]
        return {f"{self.names[i]}.{key}": value for i, state in by_index.items() for key, value in state.items()}

    def load_state(self, tensors: dict[str, Tensor]) -> None:
        index = {name: i for i, name in enumerate(self.names)}
        by_index: dict[int, dict[str, Tensor]] = defaultdict(dict)
        for stored_name, value in tensors.items():
            name, _, key = stored_name.rpartition(".")
            by_index[index[name]][key] = value.clone()  # not a view of the file, which will be deleted in time
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": dict(by_index)})
