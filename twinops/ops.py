"""The `Ops` bundle: which implementation serves each op of a model."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from twinops import fast, reference
from twinops.errors import UsageError, require_known
from twinops.fast.op import OPS
from twinops.reference import rotary_tables, video_rotary_tables

__all__ = ["OP_NAMES", "Ops", "rotary_tables", "video_rotary_tables"]

_FORMS: dict[str, Any] = {"fast": fast, "compiled": fast.compiled, "reference": reference}


@dataclass(frozen=True, eq=False)
class Ops:
    """One function for each op. `Ops()` holds the references; `Ops.parse` mixes forms as `--ops` does."""

    rms_norm: Callable[..., Tensor] = reference.rms_norm
    add_rms_norm: Callable[..., tuple[Tensor, Tensor]] = reference.add_rms_norm
    gated_rms_norm: Callable[..., Tensor] = reference.gated_rms_norm
    rotary: Callable[..., Tensor] = reference.rotary
    causal_conv1d: Callable[..., Tensor] = reference.causal_conv1d
    causal_conv1d_step: Callable[..., tuple[Tensor, Tensor]] = reference.causal_conv1d_step
    linear_cross_entropy: Callable[..., Tensor] = reference.linear_cross_entropy
    gated_delta_rule: Callable[..., tuple[Tensor, Tensor | None]] = reference.gated_delta_rule
    block_sparse_attention: Callable[..., Tensor] = reference.block_sparse_attention
    select_tiles: Callable[..., Tensor] = reference.select_tiles
    video_sparse_attention: Callable[..., Tensor] = reference.video_sparse_attention
    sliding_tile_attention: Callable[..., Tensor] = reference.sliding_tile_attention
    frame_causal_attention: Callable[..., Tensor] = reference.frame_causal_attention
    dense_attention: Callable[..., Tensor] = reference.dense_attention
    shared_projections: Callable[..., tuple[Tensor, ...]] = reference.shared_projections

    @classmethod
    def parse(cls, choice: str) -> "Ops":
        """Build a bundle from text such as "fast", "reference" or "fast,rotary=reference"."""
        return cls(**{op: getattr(_FORMS[form], op) for op, form in parse_choice(choice).items()})

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ops":
        # A copied model (an EMA, a teacher) keeps the same functions, and so the same gate.
        return self


OP_NAMES = tuple(op.name for op in fields(Ops))


def parse_choice(choice: str) -> dict[str, str]:
    """The form (fast, compiled or reference) of each op. Ops that `choice` does not cover are fast."""
    default, pins = None, {}
    for part in choice.split(","):
        op, pinned, form = (word.strip() for word in part.rpartition("="))
        require_known("form", form, _FORMS, "--ops: ")
        if pinned:
            require_known("op", op, OP_NAMES, "--ops: ")
            pins[op] = form
        elif default is None:
            default = form
        else:
            raise UsageError(f"--ops names two forms for all ops, {default} and {form}: pin single ops as OP=FORM")
    return {op: pins.get(op, default or "fast") for op in OP_NAMES}


def with_pin(choice: str, op: str, form: str) -> str:
    others = [part.strip() for part in choice.split(",") if part.partition("=")[0].strip() != op]
    return ",".join([*others, f"{op}={form}"])


def describe_choice(choice: str, device: torch.device) -> dict[str, str]:
    """What runs for each op on `device`: triton, compiled, uncompiled, torch or reference."""
    forms, chosen = {"fast": fast.default, "compiled": fast.compiled}, parse_choice(choice)
    return {op: forms[form].backend_of(op, device) if form in forms else form for op, form in chosen.items()}


def is_kept(group: str, dispatched: Any, args: tuple[Any, ...]) -> bool:
    """Return whether a dispatched call makes a result that some op's record puts in this checkpointing group."""
    return any(op.keep and op.keep.group == group and op.keep.matches(dispatched, args) for op in OPS.values())
