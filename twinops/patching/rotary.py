"""Patch the rotary embedding of transformers' layers, where it is Llama's."""

import inspect
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from twinops.errors import UsageError
from twinops.ops import Ops, rotary_tables
from twinops.patching import delta_rule
from twinops.patching.changes import (
    Change,
    Unpatchable,
    computes_the_same,
    globals_read,
    rebound,
    seeded_noise,
    with_forward,
)

_ROTATE = "apply_rotary_pos_emb"


def changes(module: nn.Module, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    if "rotary" in wanted and (own := globals_read(type(module).forward).get(_ROTATE)) is not None:
        if delta_rule.is_mixer(module):
            raise Unpatchable("it keeps its own rotary embedding beside its scan")
        _require_llama_rotary(own)
        rotate = _rotation(ops, list(inspect.signature(own).parameters))
        yield with_forward(module, ["rotary"], rebound(type(module).forward, {_ROTATE: rotate}))


def _rotation(ops: Ops, names: list[str]) -> Callable[..., Any]:
    """Return a stand-in for a rotary function with these parameters. Given no k, it returns q alone."""
    tables_checked = False

    def rotate(*args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, ...]:
        nonlocal tables_checked
        given = dict(zip(names, args, strict=False)) | kwargs
        q, k, cos, sin = given["q"], given.get("k"), given["cos"], given["sin"]
        half = cos.shape[-1] // 2
        # The comparison waits for the GPU, so it is done once. At position 0 it shows nothing.
        if not (tables_checked or torch.compiler.is_compiling()):
            if not (sin[..., :half].equal(sin[..., half:]) and cos[..., :half].equal(cos[..., half:])):
                raise UsageError("this model's rotary tables are not Llama's: patch it with leave=[\"rotary\"]")
            tables_checked = bool(sin.any())
        if q.ndim not in (3, 4) or cos.ndim != q.ndim - 1:
            raise UsageError("this model's rotary shapes are not Llama's: patch it with leave=[\"rotary\"]")
        heads = given.get("unsqueeze_dim", 1) % q.ndim - q.ndim
        batch = (None,) * (4 - q.ndim)  # Qwen4-Exp's indexer has no batch axis in transformers 5.17
        cos, sin = cos[batch][..., :half], sin[batch][..., :half]
        by_token = (x[batch].transpose(heads, 2) for x in (q, k) if x is not None)
        turned = [ops.rotary(x, cos, sin).transpose(heads, 2) for x in by_token]
        turned = [x[0] for x in turned] if batch else turned
        return turned[0] if k is None else tuple(turned)

    return rotate


def _require_llama_rotary(own: Callable[..., Any]) -> None:
    """Decline unless `own` computes Llama's rotary. Some models of the same code pair other channels."""
    names = list(inspect.signature(own).parameters)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        q, k = seeded_noise()(2, 1, 3, 5, 8)
        cos, sin = (table.repeat(1, 1, 2) for table in rotary_tables(torch.arange(5), 8))
        same = computes_the_same(own, _rotation(Ops(), names), q, k, cos, sin)
    if [name for name in names if name != "position_ids"] != ["q", "k", "cos", "sin", "unsqueeze_dim"] or not same:
        raise Unpatchable("its rotary embedding is not Llama's")
