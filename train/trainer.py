"""One optimizer step of any recipe. No folder, no logging, no signals: those are the loop's."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from twinops.parity import Gate
from twinops.train.config import LoopConfig
from twinops.train.execution import Execution
from twinops.train.optimizer import Optimizer, learning_rate
from twinops.train.randomness import seed_default_generators
from twinops.train.recipe import Batch, Recipe

__all__ = ["StepResult", "Trainer"]


@dataclass(frozen=True)
class StepResult:
    step: int
    applied: bool
    tokens: int
    scalars: dict[str, float]  # loss, grad_norm and lr; a later objective's are prefixed with "name/"


class Trainer:
    """Builds `recipe` on gated ops. Each call of `step` trains on the next global batch."""

    def __init__(
        self, config: LoopConfig, recipe: Recipe, *, log: Callable[[str], None] | None = None, resuming: bool = False
    ) -> None:
        self.config, self.recipe = config, recipe
        self.execution = Execution.plan(config)
        self.device = self.execution.device
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.gate = Gate(config.ops, self.device, log=log)
        seed_default_generators(self.device, config.seed, "build")
        self.parts = recipe.build(self.gate.ops, self.device, resuming=resuming)
        self.execution.wrap(self.parts.blocks)
        self.optimizers = [Optimizer(objective) for objective in self.parts.objectives]
        if all(objective.every != 1 for objective in self.parts.objectives):
            raise ValueError("a recipe needs an objective that is updated on every step")
        self.steps_done = 0
        self.skipped_in_a_row = 0
        self._admitted: set[Hashable] = set()
        self._assembled: tuple[int, list[Batch]] = (0, [])

    def admit(self) -> bool:
        """Put the op calls of the next step through the gate. True if any micro-batch had new shapes."""
        known = len(self._admitted)
        for batch in self._batches(self.steps_done + 1):
            shapes = tuple((key, x.shape, x.dtype) for key, x in batch.tensors.items() if key not in batch.ragged)
            for objective in self.parts.objectives:
                if (objective.name, shapes) not in self._admitted:
                    with self.checked():
                        self.recipe.loss(objective.name, self._on_device(batch))
                    self._admitted.add((objective.name, shapes))
        return len(self._admitted) > known

    @contextmanager
    def checked(self) -> Iterator[None]:
        """Run eagerly and without gradients, certifying new op calls, and leave the models' buffers as they were."""
        buffers = [(buffer, buffer.clone()) for module in self.parts.saved.values() for buffer in module.buffers()]
        try:
            with self.gate.admitting(), self.execution.autocast():
                yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def step(self) -> StepResult:
        """Update every objective that is due, or none of them if any loss or gradient is not finite."""
        step = self.steps_done + 1
        due = self._due(step)
        tokens = sum(batch.tokens for batch in self._batches(step))
        losses = self.accumulate_gradients()
        norms = [optimizer.gradient_norm().to(self.device) for optimizer in due]
        measured = torch.stack([*losses, *norms])
        skip = measured.isfinite().all().logical_not().float()
        rates = [learning_rate(optimizer.objective.optimizer, step, self.config.steps) for optimizer in due]
        for optimizer, rate, norm in zip(due, rates, norms, strict=True):
            optimizer.update(rate, norm, skip)
            optimizer.clear_gradients()

        # The GPU has the whole step queued: assemble the next batch now, and only then wait, once.
        self._batches(step + 1)
        values = measured.tolist()

        applied = all(map(math.isfinite, values))
        self.steps_done = step
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        if applied:
            self.recipe.after_update(step)
        scalars: dict[str, float] = {}
        for optimizer, loss, size, rate in zip(due, values[: len(due)], values[len(due) :], rates, strict=True):
            prefix = "" if optimizer is self.optimizers[0] else f"{optimizer.objective.name}/"
            scalars |= {f"{prefix}loss": loss, f"{prefix}grad_norm": size, f"{prefix}lr": rate}
        return StepResult(step, applied, tokens, scalars)

    def accumulate_gradients(self) -> list[Tensor]:
        """Leave the next step's raw gradients in `.grad`, and return the mean loss of each objective that is due."""
        self.admit()
        step = self.steps_done + 1
        losses, gradients = [], []
        for optimizer in self._due(step):
            self._clear_gradients()
            losses.append(self._backward(optimizer.objective.name, step))
            gradients += [(parameter, parameter.grad) for parameter in optimizer.parameters]
        if len(self.optimizers) > 1:
            # One loss may pass through another objective's model. Each keeps only the gradient of its own loss.
            self._clear_gradients()
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return losses

    def validate(self) -> float | None:
        """The first objective's mean loss on held-out data, or None if the recipe has none."""
        objective = self.parts.objectives[0]
        modes = {module: module.training for module in objective.module.modules()}
        seed_default_generators(self.device, self.config.seed, "validation")
        total, weight = torch.zeros((), dtype=torch.float64, device=self.device), 0.0
        objective.module.eval()
        try:
            # Eager, because compiled blocks would need a second compile to run without gradients.
            with self.checked():
                samples, batch_size = self.config.validation.samples, self.execution.micro_batch_size
                for batch in self.recipe.validation_batches(samples, batch_size):
                    total += self.recipe.loss(objective.name, self._on_device(batch))
                    weight += batch.weight
        finally:
            for module, training in modes.items():
                module.training = training
        return total.item() / weight if weight else None

    def _backward(self, objective: str, step: int) -> Tensor:
        batches = self._batches(step)
        weight = sum(batch.weight for batch in batches) or 1.0
        total = torch.zeros((), device=self.device)
        for index, batch in enumerate(batches):
            seed_default_generators(self.device, self.config.seed, step, index, objective)
            with self.execution.autocast():
                loss = self.recipe.loss(objective, self._on_device(batch)) / weight
            loss.backward()
            total += loss.detach()
        return total

    def _due(self, step: int) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if step % optimizer.objective.every == 0]

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.clear_gradients()

    def _batches(self, step: int) -> list[Batch]:
        if self._assembled[0] != step:
            first, size = (step - 1) * self.config.batch_size, self.execution.micro_batch_size
            starts = range(first, first + self.config.batch_size, size)
            self._assembled = step, [self._pinned(self.recipe.batch(step, range(at, at + size))) for at in starts]
        return self._assembled[1]

    def _pinned(self, batch: Batch) -> Batch:
        if self.device.type != "cuda":
            return batch
        return replace(batch, tensors={key: x.pin_memory() for key, x in batch.tensors.items()})

    def _on_device(self, batch: Batch) -> dict[str, Tensor]:
        tensors = {key: x.to(self.device, non_blocking=True) for key, x in batch.tensors.items()}
        if self.execution.compile:
            for key in batch.ragged:
                torch._dynamo.maybe_mark_dynamic(tensors[key], 0)
        return tensors
