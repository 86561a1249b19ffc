"""An objective's optimizer: clipping, the guarded update, and its state by parameter name."""

import math
from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from twinops._compat import foreach_mul_, foreach_norm
from twinops.errors import UsageError
from twinops.models.weights import StoredTensor
from twinops.train.optim import adamw8bit
from twinops.train.optim.muon import Muon
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.reducing import Reducer
from twinops.train.parallel.shards import box_of, count_shards, local
from twinops.train.recipe import Objective

_MOMENTS, _COUNT = ("exp_avg", "exp_avg_sq"), "step"


class Optimizer:
    """AdamW on this rank's shards. Muon may take the matrices in `blocks` from it, or 8-bit AdamW all large tensors."""

    def __init__(
        self,
        objective: Objective,
        blocks: Sequence[nn.Module],
        mesh: Mesh,
        device: torch.device,
        overlap: bool,
        compile: bool = False,
    ) -> None:
        self.objective, self._mesh, self._device = objective, mesh, device
        self._trained = trained = {name: p for name, p in objective.module.named_parameters() if p.requires_grad}
        decayed = [name for name, p in trained.items() if p.ndim > 1 and name not in objective.no_weight_decay]
        self.names = decayed + sorted(trained.keys() - decayed)
        self.parameters = [trained[name] for name in self.names]
        self._decayed, self._adamw = set(decayed), dict[str, dict[str, Tensor]]()

        layers = set(objective.module.modules())
        blocks = [block for block in blocks if block in layers]
        inner = {p for block in blocks for p in block.parameters()}
        # A bucket is held back by its last gradient, and by one that never comes.
        early = [p for name, p in trained.items() if p in inner and not name.startswith(tuple(objective.may_be_silent))]
        self.reducer = Reducer(objective.module, list(dict.fromkeys([*early[::-1], *self.parameters])), mesh, overlap)
        self.muon: Muon | None = None
        self._8bit: adamw8bit.AdamW8bit | None = None
        self._taken: Mapping[str, Tensor] = {}
        if objective.optimizer.name == "muon":
            tables = {layer.weight for layer in layers if isinstance(layer, nn.Embedding)}
            hidden = (inner or set(self.parameters)) - tables
            self._taken = {name: p for name, p in trained.items() if p.ndim == 2 and p in hidden}
            if not self._taken:
                raise UsageError(f"the {objective.name}'s blocks have no matrix for Muon: use --optimizer adamw")
            self.muon = Muon(self._taken, self._decayed, objective.optimizer, mesh, device, blocks * overlap)
        elif objective.optimizer.name == adamw8bit.NAME:
            if mesh.layout.shards_weights:
                raise UsageError(
                    f"--optimizer {adamw8bit.NAME} needs whole weights: leave out --shard, --offload and "
                    "--tensor-parallel, or use adamw"
                )
            self._taken = {name: p for name, p in trained.items() if adamw8bit.can_quantise(p)}
            if self._taken:
                self._8bit = adamw8bit.AdamW8bit(self._taken, self._decayed, objective.optimizer, compile=compile)
        self._other = self.muon or self._8bit  # it updates `_taken` in place of AdamW

    def _gradients(self) -> dict[str, Tensor]:
        return {name: local(p.grad) for name, p in zip(self.names, self.parameters, strict=True) if p.grad is not None}

    def gradient_norm(self) -> Tensor:
        gradients = self._gradients()
        if self._mesh.ranks.size == 1 or not gradients:
            return get_total_norm(list(gradients.values())).to(self._device)
        shares = torch.tensor([count_shards(self._trained[name]) / self._mesh.ranks.size for name in gradients])
        squares = (self._norms(gradients, 2).square() * shares.to(self._device, non_blocking=True)).sum()
        dist.all_reduce(squares)
        return squares.sqrt()

    def gradient_max_abs(self) -> dict[str, Tensor]:
        """Return the largest magnitude in each gradient. A norm could underflow to 0."""
        if not (gradients := {name: x for name, x in self._gradients().items() if self._trained[name].numel()}):
            return {}
        amax = self._norms(gradients, math.inf)
        if self._mesh.ranks.size > 1:
            dist.all_reduce(amax := amax.nan_to_num(math.inf, math.inf), dist.ReduceOp.MAX)  # MAX may drop a NaN
        return dict(zip(gradients, amax.unbind(), strict=True))

    def _norms(self, gradients: Mapping[str, Tensor], order: float) -> Tensor:
        held = [x if x.numel() else x.new_zeros(1) for x in gradients.values()]
        return torch.stack([norm.to(self._device) for norm in foreach_norm(held, order)])

    def update(self, lr: float, gradient_norm: Tensor, skip: Tensor) -> None:
        """Clip and step, unless the fp32 scalar `skip` is 1. The device reads `skip`, so the host does not wait."""
        config, gradients = self.objective.optimizer, self._gradients()
        factor = (config.clip_norm / (gradient_norm + 1e-6)).clamp(max=1.0)
        for device in dict.fromkeys(x.device for x in gradients.values()):
            names = [name for name, x in gradients.items() if x.device == device]
            if config.clip_norm:
                foreach_mul_([gradients[name] for name in names], factor.to(device))
            names = [name for name in names if name not in self._taken]
            for decay, is_decayed in ((config.weight_decay, True), (0.0, False)):
                chosen = {name: gradients[name] for name in names if (name in self._decayed) == is_decayed}
                self._step_adamw(chosen, lr, decay, skip.to(device))
        if self._other is not None:
            self._other.step(lr, skip.cpu() if self._mesh.layout.offload else skip)

    def _step_adamw(self, gradients: Mapping[str, Tensor], lr: float, decay: float, skip: Tensor) -> None:
        config, states = self.objective.optimizer, [self._state_of(name) for name in gradients]
        first, second = ([local(state[key]) for state in states] for key in _MOMENTS)
        adamw(
            [local(self._trained[name]) for name in gradients],
            list(gradients.values()),
            first,
            second,
            [],
            [state[_COUNT] for state in states],
            fused=True,
            found_inf=skip,  # as GradScaler tells a fused optimizer to leave weights, moments and count alone
            amsgrad=False,
            beta1=config.betas[0],
            beta2=config.betas[1],
            lr=lr,
            weight_decay=decay,
            eps=config.eps,
            maximize=False,
        )

    def _state_of(self, name: str) -> dict[str, Tensor]:
        if self._other is not None and name in self._taken:
            return self._other.state_of(name)
        if name not in self._adamw:
            x = self._trained[name].detach()
            count = torch.zeros((), dtype=torch.float32, device=local(x).device)
            self._adamw[name] = {_COUNT: count} | {key: torch.zeros_like(x) for key in _MOMENTS}
        return self._adamw[name]

    def settle(self) -> None:
        """Wait for Muon's all-gathers of the updated weights."""
        if self.muon is not None:
            self.muon.settle()

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def state(self) -> dict[str, Tensor]:
        """Return this rank's optimizer state. A parameter that has had no gradient has none."""
        states = self._adamw | ({} if self._other is None else self._other.state)
        return {f"{name}.{key}": value for name, state in states.items() for key, value in state.items()}

    def state_bytes(self) -> int:
        """Return the size that the state will have on this rank's device, once each parameter has had a gradient."""
        muon = self.muon
        copies = {name: int(name in muon.owned) for name in muon.matrices} if muon else {}
        shards = {name: local(x) for name, x in self._trained.items() if local(x).device.type == self._device.type}
        sizes = {name: copies.get(name, len(_MOMENTS)) * x.nbytes for name, x in shards.items()}
        return sum((sizes | ({} if self._8bit is None else self._8bit.state_bytes())).values())

    def load_state(self, stored: Mapping[str, StoredTensor]) -> None:
        for name in dict.fromkeys(key.rpartition(".")[0] for key in stored):
            if name not in self._trained:
                raise UsageError(f"it has optimizer state for {name}, which this run does not train")
            for key, x in self._state_of(name).items():
                if (found := stored.get(f"{name}.{key}")) is None or found.shape != x.shape:
                    raise UsageError(f"it has no {key} of {list(x.shape)} for {name}")
                local(x).copy_(found.read(box_of(x)))
