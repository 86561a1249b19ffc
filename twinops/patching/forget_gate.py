"""Leave the forget gate of transformers' Kimi-style layers to the scan, which computes it from the raw projection.

The layer's own gate makes, and keeps for the backward pass, several fp32 tensors as large as the keys.
"""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from twinops._compat import has_hooks
from twinops.parity.guard.step import UNHOOKED
from twinops.patching.changes import Change, WithMembers, computes_the_same, receivers, with_forward
from twinops.reference.kimi_delta_attention import log_decay

KEYWORD = "twinops_gate"  # the layer passes it on to the scan, with the op's keywords in it


def fused(layer: Any, served: Sequence[str], forward: Callable[..., Any], scans: Collection[str]) -> Iterator[Change]:
    """Yield the changes that give a layer this `forward`, with the gate left to `scans` if nothing else reads it."""
    gate = getattr(layer, "forget_gate", None)
    calls = receivers(type(layer).forward, "forget_gate", in_slices=True) if isinstance(gate, nn.Module) else None
    is_private = calls and all(
        ast.unparse(call.func) in scans and ast.unparse(call).endswith("**kwargs)") for call in calls
    )
    if not is_private or not (bounds := _bounds(gate)):
        yield with_forward(layer, served, forward)
        return

    @wraps(forward)
    def with_raw_gate(self: Any, *args: Any, **kwargs: Any) -> Any:
        gate = self.forget_gate
        if has_hooks(gate) or "forward" in vars(gate):  # someone reads its result, or loads its weights
            return forward(self, *args, **kwargs)
        kwargs[KEYWORD] = {"A_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias, "lower_bound": bounds[0]}
        return forward(WithMembers(self, forget_gate=partial(_project, gate, list(gate.children()))), *args, **kwargs)

    yield with_forward(layer, served, with_raw_gate)
    yield Change(layer.forget_gate, [], {UNHOOKED: True})


def _project(gate: Any, projections: Sequence[Callable[[Tensor], Tensor]], x: Tensor) -> Tensor:
    for projection in projections:
        x = projection(x)
    return x.unflatten(-1, (gate.A_log.numel(), -1))


def _bounds(gate: Any) -> list[float | None]:
    """Return each `lower_bound` with which the op's gate, after the module's children in order, is the module."""
    if {name for name, _ in gate.named_parameters(recurse=False)} != {"A_log", "dt_bias"} or gate.dt_bias.ndim != 1:
        return []
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    # The weights may be on any device, or sharded. Each projection gets a stand-in that shows its place in the order.
    children = {name: partial(torch.add, random(1), alpha=2) for name, _ in gate.named_children()}
    twin = WithMembers(gate, A_log=random(gate.A_log.shape), dt_bias=random(gate.dt_bias.shape), **children)

    def ours(bound: float | None, x: Tensor) -> Tensor:
        return log_decay(_project(twin, list(children.values()), x), twin.A_log.flatten(), twin.dt_bias, bound)

    stated = [float(x) for name, x in vars(gate).items() if "lower_bound" in name and isinstance(x, int | float)]
    own, x = partial(type(gate).forward, twin), 3 * random(2, 5, len(gate.dt_bias))
    with torch.autocast("cpu", enabled=False):
        return [bound for bound in (None, *stated) if computes_the_same(own, partial(ours, bound), x)]
