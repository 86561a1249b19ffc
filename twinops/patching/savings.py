"""Spare the tensors that the delta-rule layers of transformers 5.17 make around the convolution and the scan.

They copy q and k for each value head, and slice the convolution's result. A Kimi-style layer's forget gate makes, and
keeps for the backward pass, several fp32 tensors as large as the keys: the scan can compute it from the raw projection.
"""

import ast
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from twinops._compat import has_hooks
from twinops.ops import UNHOOKED
from twinops.patching.changes import (
    Change,
    WithMembers,
    computes_the_same,
    receivers,
    seeded_noise,
    syntax_of,
    with_forward,
)
from twinops.reference.kimi_delta_attention import log_decay

GATE_KEYWORD = "twinops_gate"  # the layer passes it on to the scan, with the op's keywords in it
_REPEAT = """if self.num_v_heads // self.num_k_heads > 1:
    query = query.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
    key = key.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)"""


def with_fused_gate(
    layer: Any, served: Sequence[str], forward: Callable[..., Any], scans: Collection[str]
) -> Iterator[Change]:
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
        kwargs[GATE_KEYWORD] = {"A_log": gate.A_log.flatten(), "dt_bias": gate.dt_bias, "lower_bound": bounds[0]}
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
    random = seeded_noise()
    # The weights may be on any device, or sharded. Each projection gets a stand-in that shows its place in the order.
    children = {name: partial(torch.add, random(1), alpha=2) for name, _ in gate.named_children()}
    twin = WithMembers(gate, A_log=random(gate.A_log.shape), dt_bias=random(gate.dt_bias.shape), **children)

    def ours(bound: float | None, x: Tensor) -> Tensor:
        return log_decay(_project(twin, list(children.values()), x), twin.A_log.flatten(), twin.dt_bias, bound)

    stated = [float(x) for name, x in vars(gate).items() if "lower_bound" in name and isinstance(x, int | float)]
    own, x = partial(type(gate).forward, twin), 3 * random(2, 5, len(gate.dt_bias))
    with torch.autocast("cpu", enabled=False):
        return [bound for bound in (None, *stated) if computes_the_same(own, partial(ours, bound), x)]


def with_grouped_heads(layer: nn.Module, forward: Callable[..., Any], scans: Collection[str]) -> Callable[..., Any]:
    """Return `forward` without its repeat of q and k for each value head, if only `scans` read the repeats."""
    if not _repeats_only_for(type(layer).forward, scans):
        return forward

    @wraps(forward)
    def grouped(self: Any, *args: Any, **kwargs: Any) -> Any:
        return forward(WithMembers(self, num_k_heads=self.num_v_heads), *args, **kwargs)

    return grouped


def _repeats_only_for(forward: Any, scans: Collection[str]) -> bool:
    function = syntax_of(forward)
    lines = [] if function is None else function.body
    if (at := next((at for at, line in enumerate(lines) if ast.unparse(line) == _REPEAT), None)) is None:
        return False
    others = "\n".join(map(ast.unparse, lines[:at] + lines[at + 1 :]))
    later = [node for line in lines[at + 1 :] for node in ast.walk(line)]
    calls = [node for node in later if isinstance(node, ast.Call) and ast.unparse(node.func) in scans]
    reads = {node for node in later if isinstance(node, ast.Name) and node.id in ("query", "key")}
    is_plain = "num_k_heads" not in others and "super(" not in others
    return is_plain and reads == {argument for call in calls for argument in call.args[:2]}


class _Whole(Tensor):
    __torch_function__ = nn.Parameter.__torch_function__  # so that all results are plain tensors

    def __getitem__(self, index: Any) -> Tensor:
        is_slices = isinstance(index, tuple) and all(isinstance(one, slice) for one in index)
        if is_slices and index == (slice(None), slice(None), slice(-self.shape[2], None)):
            return self
        return super().__getitem__(index)


def sliced_for_free(y: Tensor) -> Tensor:
    """Return y [B, C, T] so that `y[:, :, -T:]` is y itself. That slice's backward would transpose dy, twice over."""
    return y if torch.compiler.is_compiling() or type(y) is not Tensor else y.as_subclass(_Whole)
