"""torchao's AdamW with moments in 8 bits, whose state is kept as plain tensors that a checkpoint can hold."""

from collections.abc import Collection, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor

from twinops.extras import import_extra
from twinops.train.config import OptimizerConfig

NAME = "adamw8bit"
# torchao's own rule: it quantises blocks of 256 values, in tensors of at least 4,096 that they divide.
_BLOCK, _SMALLEST = 256, 4096


def can_quantise(x: Tensor) -> bool:
    return x.numel() >= _SMALLEST and x.numel() % _BLOCK == 0 and x.is_contiguous()


class AdamW8bit:
    """Updates `parameters`, by name. torchao compiles its update once for each shape, unless `compile` is off."""

    def __init__(
        self, parameters: Mapping[str, Tensor], decayed: Collection[str], config: OptimizerConfig, *, compile: bool
    ) -> None:
        self.parameters, self.state, self._compiles = parameters, dict[str, dict[str, Tensor]](), compile
        purpose = f"--optimizer {NAME}"
        self._moment = import_extra("torchao.optim.subclass_8bit", purpose, "fp8").OptimState8bit
        # torchao would put the rate and the step counts on the CPU, and its kernels would then need a C++ compiler.
        self._rate = torch.zeros((), device=next(iter(parameters.values())).device)
        groups = [
            {"params": [x for name, x in parameters.items() if (name in decayed) == decays], "weight_decay": decay}
            for decays, decay in ((True, config.weight_decay), (False, 0.0))
        ]
        self._optimizer = import_extra("torchao.optim", purpose, "fp8").AdamW8bit(
            [group | {"lr": self._rate} for group in groups], betas=config.betas, eps=config.eps, block_size=_BLOCK
        )

    def state_of(self, name: str) -> dict[str, Tensor]:
        """Return the tensors that torchao's state is made of: for each moment, its codes and each block's scale."""
        if name not in self.state:
            x = self.parameters[name]
            own = self._optimizer.state[x]
            self.state[name] = plain = {"step": torch.zeros((), device=x.device)}
            own["step"] = plain["step"]
            for key, is_signed in (("exp_avg", True), ("exp_avg_sq", False)):
                own[key] = moment = self._moment.zeros(x.shape, is_signed, _BLOCK, x.device, dtype=x.dtype)
                plain |= {f"{key}_codes": moment.codes, f"{key}_scales": moment.scale}
        return self.state[name]

    def state_bytes(self) -> dict[str, int]:
        return {name: 2 * (x.numel() + 4 * x.numel() // _BLOCK) for name, x in self.parameters.items()}

    def step(self, lr: float, skip: Tensor) -> None:
        """Step unless `skip` is 1. torchao's kernel cannot read that, so the host waits for it."""
        if skip.item():
            return
        for name in (name for name, x in self.parameters.items() if x.grad is not None):
            self.state_of(name)
        self._rate.fill_(lr)
        with nullcontext() if self._compiles else torch.compiler.set_stance("force_eager"):
            self._optimizer.step()
