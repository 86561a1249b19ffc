"""Spare the copies that the delta-rule layers of transformers 5.17 make around the convolution and the scan."""

import ast
from collections.abc import Callable, Collection
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from twinops.patching.changes import WithMembers, syntax_of

_REPEAT = """if self.num_v_heads // self.num_k_heads > 1:
    query = query.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)
    key = key.repeat_interleave(self.num_v_heads // self.num_k_heads, dim=2)"""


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
