"""What a block keeps for its backward pass. The rest is computed again."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import twinops.ops  # noqa: F401  It registers the ops that are named below.

Forward = Callable[..., Any]

# torch warns of in-place ops whenever it compiles a policy. No block here has one.
logging.getLogger("torch._higher_order_ops.wrap").addFilter(lambda record: "context_fn" not in str(record.msg))

_aten = torch.ops.aten
_SPARSE_ATTENTION = (torch.ops.twinops.video_attention.default, torch.ops.twinops.sparse_attention.default)
_DENSE_ATTENTION = (
    _aten._scaled_dot_product_cudnn_attention.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
)
_PRODUCTS = (_aten.mm.default, _aten.addmm.default)


def _is_self_attention(op: Any, args: tuple[Any, ...]) -> bool:
    """Attention on text alone is cheap, and its result is as large."""
    return op in _SPARSE_ATTENTION or (op in _DENSE_ATTENTION and args[0].shape[2] == args[1].shape[2])


def _is_product(op: Any, args: tuple[Any, ...]) -> bool:
    return op in _PRODUCTS or _is_self_attention(op, args)


def _policy(is_kept: Callable[..., bool], context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if is_kept(op, args) else CheckpointPolicy.PREFER_RECOMPUTE


def _attention_contexts() -> Any:
    return create_selective_checkpoint_contexts(partial(_policy, _is_self_attention))


def _product_contexts() -> Any:
    return create_selective_checkpoint_contexts(partial(_policy, _is_product))


def _checkpointed(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return type(block).forward(block, *args, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def keeping_all(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def keeping_products(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=_product_contexts)


def keeping_attention(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=_attention_contexts)


def keeping_inputs(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs)
