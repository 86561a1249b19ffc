"""What a block keeps for its backward pass. The rest is computed again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

Forward = Callable[..., Any]

# torch warns of in-place ops whenever it compiles a policy. No block here has one.
checkpoint_tracing_log.addFilter(lambda record: "context_fn" not in str(record.msg))

_aten = torch.ops.aten
_SPARSE_ATTENTION = (torch.ops.twinops.video_attention.default, torch.ops.twinops.sparse_attention.default)
_DENSE_ATTENTION = (sdpa_cudnn, sdpa_flash, sdpa_efficient, sdpa_flash_cpu)
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)
_NORM, _SCAN = torch.ops.twinops.norm.default, torch.ops.twinops.delta_rule.default


def _is_self_attention(op: Any, args: tuple[Any, ...]) -> bool:
    """Attention on text alone is cheap, and its result is as large."""
    return op in _SPARSE_ATTENTION or (op in _DENSE_ATTENTION and args[0].shape[2] == args[1].shape[2])


def _attention_policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return _kept(_is_self_attention(op, args))


def _kept(is_kept: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


class _ProductPolicy:
    """For one call of a block.

    A compiled block holds on to no input that its backward does not read. So it can keep the results of its opening
    add_rms_norm in place of that op's inputs, which are as large.
    """

    def __init__(self, ops: tuple[Any, ...], keeps_opening: bool) -> None:
        self._ops = ops
        self._before_opening = {False, True} if keeps_opening else set()  # by whether the pass is the recomputation

    def __call__(self, context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if op is _NORM and args[1] is not None and context.is_recompute in self._before_opening:
            self._before_opening.remove(context.is_recompute)
            return _kept(True)
        return _kept(op in self._ops or _is_self_attention(op, args))


def _attention_contexts() -> Any:
    return create_selective_checkpoint_contexts(_attention_policy)


def _product_contexts(scans: bool, compiled: bool) -> Any:
    return create_selective_checkpoint_contexts(_ProductPolicy((*_PRODUCTS, *[_SCAN] * scans), compiled))


def _checkpointed(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return type(block).forward(block, *args, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def keeping_all(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def keeping_products(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=partial(_product_contexts, False, is_compiling()))


def keeping_products_and_scans(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=partial(_product_contexts, True, is_compiling()))


def keeping_attention(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=_attention_contexts)


def keeping_inputs(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs)
