"""`twinops.Guard` in transformers' `Trainer`, and in a loop that Accelerate runs."""

import math
from copy import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from twinops.errors import RunError, UsageError
from twinops.extras import import_extra
from twinops.integrations.guard import Guard

_MOST_SKIPPED_IN_A_ROW = 10


def guard_accelerator(
    accelerator: Any, model: nn.Module, optimizer: Optimizer, folder: str | Path, **options: Any
) -> Guard:
    """Return a guard for `model`, and make `optimizer.step()` change nothing after an outcome that is not ok.

    `options` are those of `Guard`.
    """
    if not (hasattr(accelerator, "distributed_type") and isinstance(optimizer, Optimizer)):
        given = ", ".join(type(x).__name__ for x in (accelerator, model, optimizer))
        raise UsageError(f"guard_accelerator takes an Accelerator, a model and an optimizer, not {given}")
    _require_plain_backward(accelerator)
    guard = Guard(model, folder, **options)

    def drop_bad_gradients(stepping: Optimizer, *_: Any) -> None:
        if guard.outcome is not None and not guard.outcome.ok:
            stepping.zero_grad(set_to_none=True)

    getattr(optimizer, "optimizer", optimizer).register_step_pre_hook(drop_bad_gradients)
    return guard


class _Steps:
    """Counts steps since a mean loss began, and how many of them were applied."""

    def __init__(self) -> None:
        self.taken = self.applied = 0

    def mean_of_applied(self, mean: float) -> float:
        """Correct a mean over all steps, to which the skipped ones added 0."""
        return mean * (self.taken / self.applied) if self.applied else math.nan if self.taken else mean


def guard_trainer(trainer: Any, folder: str | Path | None = None, **options: Any) -> Guard:
    """Guard each micro-batch of a `Trainer`, and leave out each step that has a bad one.

    `folder` is by default the trainer's `output_dir`, and `options` are those of `Guard`.
    """
    transformers = import_extra("transformers", "guard_trainer", "video")
    if not isinstance(trainer, transformers.Trainer):
        raise UsageError(f"guard_trainer takes a transformers.Trainer, not a {type(trainer).__name__}")
    if "training_step" in vars(trainer):
        raise UsageError("this trainer's training_step has been replaced already: is it guarded twice?")
    if trainer.model_init is not None:
        raise UsageError("a trainer with model_init builds another model when it starts: give it the model itself")
    if any(word in trainer.args.optim for word in ("lomo", "layerwise")):
        raise UsageError(f"the guard cannot rerun a step: {trainer.args.optim.value} updates in the backward pass")
    _require_plain_backward(trainer.accelerator)
    guard = Guard(trainer.model, trainer.args.output_dir if folder is None else folder, **options)
    unguarded, own_log, own_train = trainer.training_step, trainer.log, trainer.train
    means: dict[str, _Steps] = {}  # by their names in the logs

    class SkipBadSteps(transformers.TrainerCallback):  # type: ignore[name-defined]
        problem: str | None = None
        in_a_row = 0
        counted: Tensor | float = 0.0  # what the trainer has summed of this step's losses

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            means.update(loss=_Steps(), train_loss=_Steps())

        def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
            problem, self.problem, self.counted = self.problem, None, 0.0
            for steps in means.values():
                steps.taken, steps.applied = steps.taken + 1, steps.applied + (not problem)
            self.in_a_row = self.in_a_row + 1 if problem else 0
            if problem:
                trainer.model.zero_grad(set_to_none=True)  # an optimizer passes over a weight with no gradient
            if self.in_a_row > _MOST_SKIPPED_IN_A_ROW:
                raise RunError(f"{problem} on {self.in_a_row} steps in a row. None was applied")

    def training_step(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        # A subclass may count its calls in attributes, which a rerun must see as they were and must not move on.
        before, after, losses = dict(vars(trainer)), dict[str, Any](), list[Tensor]()

        def closure() -> Tensor:
            vars(trainer).update(before)
            try:
                losses.append(unguarded(model, copy(inputs), *args, **kwargs))
            finally:
                after.update({} if after else vars(trainer))
                vars(trainer).update(after)
            return losses[-1]

        outcome = guard.run(closure, step=trainer.state.global_step + 1)
        skipping.problem = skipping.problem or outcome.problem
        # A skipped step adds 0 in all. The trainer would put its running sum, often 0, in place of a NaN.
        loss = torch.zeros_like(losses[0]) - skipping.counted if skipping.problem else losses[0]
        skipping.counted = skipping.counted + loss
        return loss

    def log(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        logs.update({name: steps.mean_of_applied(logs[name]) for name, steps in means.items() if name in logs})
        if "loss" in logs:
            means["loss"] = _Steps()
        own_log(logs, *args, **kwargs)

    def train(*args: Any, **kwargs: Any) -> Any:
        result = own_train(*args, **kwargs)
        if not isinstance(result, transformers.trainer_utils.TrainOutput):  # a subclass's own
            return result
        return result._replace(training_loss=means["train_loss"].mean_of_applied(result.training_loss))

    trainer.add_callback(skipping := SkipBadSteps())
    trainer.training_step, trainer.log, trainer.train = training_step, log, train
    return guard


def _require_plain_backward(accelerator: Any) -> None:
    kind = accelerator.distributed_type.value
    if kind in ("DEEPSPEED", "MEGATRON_LM") or (kind == "FSDP" and not accelerator.is_fsdp2):
        raise UsageError(f"the guard cannot rerun a step under {kind.replace('FSDP', 'FSDP1')}: use DDP or FSDP2")
