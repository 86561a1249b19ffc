"""Patch Llama's MLP. It is recognised by its source, since a trial would miss a clamp that it does not reach."""

import ast
import inspect
import warnings
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from twinops.models.layers import compute_dtype, is_plain_matmul, is_unwrapped
from twinops.ops import UNHOOKED, Ops
from twinops.parity.gate.certificate import ParityFailure
from twinops.patching.changes import Change, Unpatchable, in_place_of, ran_out_of_memory, syntax_of, with_forward

_OP = "swiglu_mlp"
_LAYERS = "gate_proj", "up_proj", "down_proj"
_FORMULA = "self.down_proj(self.act_fn(self.gate_proj({x})) * self.up_proj({x}))"
_SILU = "torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation"


def listed_modules(model: nn.Module) -> set[nn.Module]:
    """Return the members of the model's lists. An MLP among them is an expert, whose rows change in every call."""
    lists = (one for one in model.modules() if isinstance(one, nn.ModuleList | nn.ModuleDict))
    return {member for one in lists for member in one.children()}


def changes(module: Any, ops: Ops, wanted: Collection[str], *, experts: Collection[nn.Module]) -> Iterator[Change]:
    own, parts = type(module).forward, dict(module.named_children())
    if _OP not in wanted or not parts.keys() >= {*_LAYERS, "act_fn"} or own.__module__.startswith("twinops."):
        return
    if module in experts:
        raise Unpatchable("it is a routed expert, whose every new length would need a check")
    if not _is_the_formula(own):
        raise Unpatchable("its forward is not just down_proj(act_fn(gate_proj(x)) * up_proj(x))")
    if reason := _why_not(module):
        raise Unpatchable(reason)

    fits = True  # for each module by itself, so that a recomputed layer runs what its forward pass did

    def forward(self: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        nonlocal fits
        if fits and not _why_not(self):  # adapters and hooks may come after the patch
            (x,) = (*args, *kwargs.values())
            try:
                return ops.swiglu_mlp(x.to(compute_dtype(x)), *(getattr(self, name).weight for name in _LAYERS))
            except (torch.OutOfMemoryError, ParityFailure) as error:
                if not ran_out_of_memory(error):
                    raise
            fits, why = False, f"{_OP} or its check does not fit in memory"
            warnings.warn(f'a patched MLP runs its own code, since {why}: leave=["{_OP}"] asks for that', stacklevel=1)
        return own(self, *args, **kwargs)

    yield with_forward(module, [_OP], in_place_of(own, forward))
    yield from (Change(parts[name], [], {UNHOOKED: True}) for name in (*_LAYERS, "act_fn"))


def _why_not(module: Any) -> str | None:
    kind = type(module.act_fn)
    if f"{kind.__module__}.{kind.__name__}" not in _SILU or not is_unwrapped(module.act_fn):
        return "its activation is not a plain SiLU"
    if not all(is_plain_matmul(getattr(module, name)) for name in _LAYERS):
        return "one of its layers has a bias, an adapter or a hook, or is quantised or sharded"
    return None


@cache
def _is_the_formula(forward: Any) -> bool:
    _, *names = inspect.signature(forward).parameters
    if len(names) != 1 or hasattr(forward, "__wrapped__") or (function := syntax_of(forward)) is None:
        return False
    body = [ast.unparse(line) for line in function.body[ast.get_docstring(function) is not None :]]
    formula, result = _FORMULA.format(x=names[0]), body[-1].removeprefix("return ") if body else ""
    return body in ([f"return {formula}"], [f"{result} = {formula}", f"return {result}"])
