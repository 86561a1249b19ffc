"""What a block keeps for its backward pass. The rest is computed again."""

from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from twinops._compat import checkpoint_tracing_log, scaled_mm
from twinops.ops import is_kept

Forward = Callable[..., Any]

# torch warns of in-place ops whenever it compiles a policy. No block here has one.
checkpoint_tracing_log.addFilter(lambda record: "context_fn" not in str(record.msg))

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, scaled_mm)


def _policy(keeps: bool) -> CheckpointPolicy:
    return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE


def _attention_policy(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    return _policy(is_kept("attention", op, args))


class _MatmulPolicy:
    """Keep the results of matmuls and self-attention, and of scans if asked, in one call of a block.

    A compiled block holds on to no input that its backward does not read. So it can keep the results of its opening
    add_rms_norm in place of that op's inputs, which are as large.
    """

    def __init__(self, keeps_scans: bool, keeps_opening: bool) -> None:
        self._groups = ("attention", "matmul", "scan") if keeps_scans else ("attention", "matmul")
        self._before_opening = {False, True} if keeps_opening else set()  # by whether the pass is the recomputation

    def __call__(self, context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        if context.is_recompute in self._before_opening and is_kept("residual", op, args):
            self._before_opening.remove(context.is_recompute)
            return _policy(True)
        return _policy(op in _MATMULS or any(is_kept(group, op, args) for group in self._groups))


def _input_contexts() -> Any:
    return create_selective_checkpoint_contexts([])


def _attention_contexts() -> Any:
    return create_selective_checkpoint_contexts(_attention_policy)


def _matmul_contexts(scans: bool, compiled: bool) -> Any:
    return create_selective_checkpoint_contexts(_MatmulPolicy(scans, compiled))


def _checkpointed(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], **options: Any) -> Any:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return type(block).forward(block, *args, **kwargs)

    return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)


def keeping_all(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def keeping_matmuls(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=partial(_matmul_contexts, False, is_compiling()))


def keeping_matmuls_and_scans(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=partial(_matmul_contexts, True, is_compiling()))


def keeping_attention(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _checkpointed(block, args, kwargs, context_fn=_attention_contexts)


def keeping_inputs(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Without a policy, torch 2.11 keeps what an autograd.Function saves.
    return _checkpointed(block, args, kwargs, **{"context_fn": _input_contexts} if is_compiling() else {})


# By what each keeps beyond the one before. A byte saves the most time at the start.
LEVELS: dict[str, Forward] = {
    "inputs": keeping_inputs,
    "attention": keeping_attention,
    "matmuls": keeping_matmuls,
    "scans": keeping_matmuls_and_scans,
    "everything": keeping_all,
}


def spread(blocks: int, share: float | Fraction) -> list[bool]:
    """Return which blocks keep more. Spread evenly, they free memory about as fast as gradients fill it."""
    return [int((number + 1) * share) > int(number * share) for number in range(blocks)]
