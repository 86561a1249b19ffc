"""Patch a causal language model's loss, so that no fp32 logits are made, and with `skip_logits` none at all."""

import ast
import inspect
import warnings
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from twinops.models.layers import compute_dtype, is_plain_matmul
from twinops.ops import UNHOOKED, Ops
from twinops.parity.gate.certificate import ParityFailure
from twinops.patching.changes import (
    Change,
    Unpatchable,
    WithMembers,
    in_place_of,
    ran_out_of_memory,
    receivers,
    with_forward,
)
from twinops.patching.fla import is_from_fla

_OP = "linear_cross_entropy"
_MARK = "_twinops_loss"  # gone after `undo`, when a trainer's wrapper may still hold the patched forward
_FLA_LOSS = "_compute_logits_and_loss"


def changes(model: Any, ops: Ops, wanted: Collection[str], *, skip_logits: bool) -> Iterator[Change]:
    own, head = type(model).forward, getattr(model, "lm_head", None)
    if _OP not in wanted or not isinstance(head, nn.Module) or own.__module__.startswith("twinops."):
        return
    if "lm_head" not in dir(model):  # a wrapper, such as peft's, shows the head of the model that computes the loss
        return
    if "labels" not in (names := list(inspect.signature(own).parameters)[1:]):
        return
    if type(head) is not nn.Linear or head.bias is not None or "forward" in vars(head):
        raise Unpatchable("its lm_head is more than a matmul, so it keeps its loss")
    loss = (_FlaLoss if is_from_fla(getattr(model, _FLA_LOSS, None)) else _TransformersLoss)(model, ops, skip_logits)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False)) | kwargs
        members = loss.members(self, call) if _MARK in vars(self) else None
        return own(WithMembers(self, **members) if members else self, *args, **kwargs)

    yield with_forward(model, [_OP], in_place_of(own, forward))
    yield Change(model, [], {_MARK: True})
    yield Change(head, [], {UNHOOKED: True})


class _Loss:
    """The op as a model's loss. `members` returns what a call of the model must see in place of its own members."""

    def __init__(self, ops: Ops, skip_logits: bool) -> None:
        self._ops, self._skip_logits, self._fits = ops, skip_logits, True

    def _serves(self, model: Any, *, is_usual: bool) -> bool:
        """Return whether the op still computes the model's loss: adapters and hooks may come after the patch."""
        if not is_usual:
            return _warn("its loss is no longer the plain cross-entropy")
        if not is_plain_matmul(model.lm_head):
            return _warn("its lm_head has an adapter or a hook, or is sharded")
        return self._fits

    def _mean(self, hidden: Tensor, weight: Tensor, targets: Tensor, count: Any, ignore_index: int) -> Tensor | None:
        """Return the summed loss over `count`, by default the number of targets, or None if it does not fit."""
        hidden = hidden.to(compute_dtype(hidden))  # as the head would
        targets = targets.to(hidden.device).reshape(hidden.shape[:-1])
        try:
            total = self._ops.linear_cross_entropy(hidden, weight, targets, ignore_index=ignore_index)
        except (torch.OutOfMemoryError, ParityFailure) as error:
            if not ran_out_of_memory(error):
                raise
            self._fits = _warn(f"{_OP} or its check does not fit in memory")
            return None
        if count is None:
            count = (targets != ignore_index).sum().clamp(min=1)
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class _TransformersLoss(_Loss):
    def __init__(self, model: Any, ops: Ops, skip_logits: bool) -> None:
        super().__init__(ops, skip_logits)
        self._usual: Any = getattr(model, "loss_function", None)
        is_causal = getattr(self._usual, "__name__", "") == "ForCausalLMLoss"
        if not (is_causal and self._usual.__module__.startswith("transformers.")):
            raise Unpatchable("its loss is not transformers' ForCausalLMLoss")
        called = [ast.unparse(call.func) for call in receivers(type(model).forward, "lm_head") or ()]
        if [name for name in called if "Output" not in name] != ["self.loss_function"]:
            raise Unpatchable("its logits do not go straight from lm_head to loss_function, so it keeps its loss")

    def members(self, model: Any, call: dict[str, Any]) -> dict[str, Any] | None:
        if call.get("labels") is None or not self._serves(model, is_usual=model.loss_function is self._usual):
            return None
        hidden = []

        def lm_head(x: Tensor) -> Tensor | None:
            hidden.append(x)
            return None if self._skip_logits and model.training else model.lm_head(x)

        def loss_function(
            logits: Tensor | None,
            labels: Tensor,
            vocab_size: int,
            num_items_in_batch: Any = None,
            ignore_index: int = -100,
            shift_labels: Tensor | None = None,
            **_: Any,
        ) -> Tensor:
            targets = _shifted(labels, ignore_index) if shift_labels is None else shift_labels
            weight = model.lm_head.weight
            if vocab_size != len(weight):
                _warn("its lm_head does not have one row for each word")
            elif (loss := self._mean(hidden[0], weight, targets, num_items_in_batch, ignore_index)) is not None:
                return loss
            logits = model.lm_head(hidden[0]) if logits is None else logits
            return self._usual(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)

        return {"lm_head": lm_head, "loss_function": loss_function}


class _FlaLoss(_Loss):
    def __init__(self, model: Any, ops: Ops, skip_logits: bool) -> None:
        super().__init__(ops, skip_logits)
        code = inspect.unwrap(type(model).forward).__code__
        if _FLA_LOSS not in code.co_names or "super" in code.co_names or not self._is_usual(model):
            raise Unpatchable("it has a loss, a criterion or an L2 penalty of its own")

    @staticmethod
    def _is_usual(model: Any) -> bool:
        return getattr(model, "criterion", None) is None and not getattr(model.config, "use_l2warp", False)

    def members(self, model: Any, call: dict[str, Any]) -> dict[str, Any] | None:
        if call.get("labels") is None and call.get("shift_labels") is None:
            return None
        return {_FLA_LOSS: partial(self._loss_and_logits, model, call.get("shift_labels"))}

    def _loss_and_logits(
        self, model: Any, shifted: Tensor | None, /, hidden_states: Tensor, labels: Any = None, *rest: Any, **given: Any
    ) -> tuple[Tensor, Tensor | None]:
        given = {"shift_labels": shifted} | given  # most of fla's models drop it
        loss = None
        if self._serves(model, is_usual=self._is_usual(model) and not given.get("use_l2warp")):
            targets = _shifted(labels, -100) if given["shift_labels"] is None else given["shift_labels"]
            loss = self._mean(hidden_states, model.lm_head.weight, targets, given.get("num_items_in_batch"), -100)
        if loss is None:
            return getattr(model, _FLA_LOSS)(hidden_states, labels, *rest, **given)
        if (has_no_logits := given.get("fuse_linear_cross_entropy")) is None:
            has_no_logits = getattr(model.config, "fuse_linear_cross_entropy", False)
        return loss, None if has_no_logits or (self._skip_logits and model.training) else model.lm_head(hidden_states)


def _shifted(labels: Tensor, ignore_index: int) -> Tensor:
    return pad(labels[..., 1:], (0, 1), value=ignore_index)


def _warn(why: str) -> bool:
    if not torch.compiler.is_compiling():
        warnings.warn(f'the patched model uses its own loss, since {why}: leave=["{_OP}"] asks for that', stacklevel=1)
    return False
