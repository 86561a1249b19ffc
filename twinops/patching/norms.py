"""Patch RMSNorms. Every library rounds and offsets in its own way, so a class is recognised by what it computes."""

import copy
import inspect
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from twinops._compat import replace_parameters
from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.patching import fla
from twinops.patching.changes import Change, Unpatchable, seeded_noise, with_forward

_REFERENCES = Ops()
_VARIANTS = [
    {"weight_offset": offset, "round_before_weight": twice} for offset in (0.0, 1.0) for twice in (False, True)
]


def changes(module: nn.Module, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    name = type(module).__name__
    if not ("RMSNorm" in name or name.endswith("T5LayerNorm")) or type(module).__module__.startswith("twinops."):
        return
    if fla.op_of(module) is not None:
        return
    if (op := "gated_rms_norm" if "Gated" in name else "rms_norm") not in wanted:
        return
    weight, key = getattr(module, "weight", None), "variance_epsilon" if hasattr(module, "variance_epsilon") else "eps"
    if not isinstance(weight, Tensor) or weight.ndim != 1 or len(module.state_dict()) != 1:
        raise Unpatchable("it does not have one vector of weights and nothing else")
    if not isinstance(eps := getattr(module, key, None), float):
        raise Unpatchable("it states no epsilon")
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        random, width = seeded_noise(), len(weight)
        x, gate, weight = random(2, 8, width), random(2, 8, width), random(width)
        x[0] *= eps**0.5  # so that the epsilon's place shows
        yield _ungated(module, ops, key, x, weight) if op == "rms_norm" else _gated(module, ops, key, x, gate, weight)


def _probe(module: nn.Module, weight: Tensor, *inputs: Tensor) -> Tensor:
    """Run the class's own forward on the CPU with `weight`. The module's may be on any device, or sharded."""
    twin = copy.copy(module)
    replace_parameters(twin, {"weight": nn.Parameter(weight)})
    try:
        return type(module).forward(twin, *inputs)
    except Exception as error:
        raise Unpatchable(f"it cannot be tried on a CPU ({type(error).__name__})") from error


def _is_same(got: Any, wanted: Tensor) -> bool:
    return isinstance(got, Tensor) and got.shape == wanted.shape and torch.allclose(got, wanted, 1e-5, 1e-6)


def _ungated(module: nn.Module, ops: Ops, eps_key: str, x: Tensor, weight: Tensor) -> Change:
    if len(inspect.signature(type(module).forward).parameters) != 2:
        raise Unpatchable("its forward takes more than one tensor")
    ours = partial(_REFERENCES.rms_norm, eps=getattr(module, eps_key))
    in_fp32, in_bf16 = _probe(module, weight, x), _probe(module, weight.bfloat16(), x.bfloat16())
    if not (fitting := [variant for variant in _VARIANTS if _is_same(in_fp32, ours(x, weight, **variant))]):
        raise Unpatchable("it does not compute x / sqrt(mean(x^2) + eps) times its weight, or 1 + its weight")
    variant = max(fitting, key=lambda one: int((in_bf16 == ours(x.bfloat16(), weight.bfloat16(), **one)).sum()))
    upcasts = not isinstance(module, nn.RMSNorm) and _probe(module, weight, x.bfloat16()).dtype == torch.float32

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,) = (*args, *kwargs.values())  # each class has its own name for it
        x = x.to(torch.promote_types(x.dtype, self.weight.dtype)) if upcasts else x
        # Saved as it is, Qwen's q would keep the attention's gate alive, which shares its projection.
        x = x.contiguous() if x.requires_grad else x
        return ops.rms_norm(x, self.weight, getattr(self, eps_key), **variant)

    return with_forward(module, ["rms_norm"], forward)


def _gated(module: nn.Module, ops: Ops, eps_key: str, x: Tensor, gate: Tensor, weight: Tensor) -> Change:
    own, eps = _probe(module, weight, x, gate), getattr(module, eps_key)
    for activation in ("silu", "sigmoid"):
        if _is_same(own, _REFERENCES.gated_rms_norm(x, gate, weight, eps, activation=activation)):
            break
    else:
        raise Unpatchable("it does not compute norm(x) * weight * silu(gate), nor the same with a sigmoid")

    _, *names = inspect.signature(type(module).forward).parameters
    if len(names) != 2:
        raise Unpatchable("its forward takes more than a tensor and its gate")

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get(names[1]) is None:
            raise UsageError('this model calls its gated norm with no gate: patch it with leave=["gated_rms_norm"]')
        x, gate = (given[name] for name in names)
        return ops.gated_rms_norm(x, gate, self.weight, getattr(self, eps_key), activation=activation)

    return with_forward(module, ["gated_rms_norm"], forward)
