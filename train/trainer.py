"""Run the optimizer steps of any recipe. Folders, logging and signals are left to the loop."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

from twinops.errors import UsageError
from twinops.models.fp8 import use_fp8
from twinops.models.layers import Linear
from twinops.parity import Gate
from twinops.parity.gate.fp8_matmuls import FP8Check, runs_fp8_kernels
from twinops.parity.guard.step import Rerun, TappedModel, TrainingStep
from twinops.parity.guard.tracing import Observer
from twinops.train.config import FREE, LoopConfig
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.randomness import seed_default_generators
from twinops.train.recipe import Batch, Recipe, capabilities_of
from twinops.train.settings import to_table
from twinops.train.step.batches import Batches
from twinops.train.step.budget import MemoryPlanner, avoid_fragmentation, budget_in_bytes
from twinops.train.step.checked_ops import CheckedOps
from twinops.train.step.execution import Execution
from twinops.train.step.graphs import GraphedPasses
from twinops.train.step.offloading import FrozenWeights, Offloader, room_for_weights
from twinops.train.step.update import Updater

__all__ = ["StepResult", "Trainer"]

VALIDATION_LOSS = "validation_loss"
_UNCHECKED = "a compiled block could not be checked on its inputs"


@dataclass(frozen=True)
class StepResult:
    """What one call of `Trainer.step` did."""

    step: int
    applied: bool
    tokens: int
    scalars: dict[str, float]  # loss, grad_norm and lr; a later objective's are prefixed with "name/"
    problem: str | None = None  # why it was not applied
    silent: dict[str, str] = field(default_factory=dict)  # parameters whose gradient is newly "missing" or "all zero"


class Trainer:
    """Builds `recipe` on gated ops. Each call of `step` trains on the next global batch.

    It runs the forward and backward passes, and leaves the checks to `CheckedOps` and the update to `Updater`.
    Under torchrun, all ranks make the same calls.
    """

    def __init__(
        self,
        config: LoopConfig,
        recipe: Recipe,
        *,
        log: Callable[[str], None] | None = None,
        resuming: bool = False,
        ranks: Ranks | None = None,
    ) -> None:
        self.config, self.recipe, self._log = config, recipe, log
        self.ranks = ranks = ranks or Ranks.join(config.parallel.timeout)
        with ranks.together(patient=True):
            self.execution = Execution.plan(config, ranks.size).fitted_to(recipe)
        self.device = self.execution.device
        if ranks.size > 1:
            ranks.require_same("settings", to_table(config))
            ranks.require_same("data", recipe._data_as_read)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.mesh = Mesh(self.execution.layout, ranks, self.device.type)
        vars(recipe)["_mesh"] = self.mesh  # even on a frozen dataclass

        wanted = self.execution.memory_budget
        budget = None if wanted is None else budget_in_bytes(wanted, self.device)  # before the models take any
        if budget is not None and self.execution.can_offload:
            vars(recipe)["_budget"] = -ranks.all_reduce_max([-budget])[0]
            avoid_fragmentation()
        self._ops = CheckedOps(config.ops, self.execution, ranks, log)
        self.taps, self.compile_check = self._ops.taps, self._ops.compile_check
        seed_default_generators(self.device, config.seed, "build")
        with ranks.together(patient=True):
            self.parts = recipe.build(self.taps.ops, self.device, resuming=resuming)
        on_kernels = runs_fp8_kernels(config.ops, self.device)
        self._fp8_check = FP8Check(self.compile_check.entries, gradients=True, on_kernels=on_kernels, log=log)
        if self.execution.fp8:
            use_fp8(self.parts.blocks, self._fp8_check)
        self._updater = Updater(
            config, self.parts, self.mesh, self.device, recipe._submodule_at, self.execution.compile
        )
        self.optimizers, self.spikes = self._updater.optimizers, self._updater.spikes
        self._planner: MemoryPlanner | None = None
        if budget is not None and self.parts.blocks:
            self._planner = MemoryPlanner(
                budget, self.execution, self.parts, self.optimizers, ranks, self.compile_check
            )
        elif wanted in (None, FREE):
            self.execution.wrap(self.parts.blocks, self.compile_check)
        else:
            raise UsageError(f"{type(recipe).__name__} has no blocks to recompute: leave out --memory-budget")
        self._offloader = self._offload_blocks()
        self.graphs: GraphedPasses | None = None
        if self.execution.cuda_graphs:
            if len(self.optimizers) > 1:
                raise UsageError("a CUDA graph holds the passes of one objective: set cuda_graphs to false")
            self.graphs = GraphedPasses(self.parts.objectives[0].module, self.optimizers[0].parameters, self.device)

        self.steps_done = 0
        self.skipped_in_a_row = 0
        self._admitted: set[Hashable] = set()
        self._compiled: set[Hashable] = set()  # objectives and shapes that have been trained on
        self._fitted: set[Hashable] = set()  # shapes that the memory plan has been fitted to
        self._batches = Batches(recipe, config.batch_size, self.execution, self.mesh)

    def _offload_blocks(self) -> Offloader | None:
        """Wrap the blocks, if their frozen weights are stored in FP8 or a budget may move anything to the host."""
        parts, in_fp8 = self.parts, self.recipe._stored_in_fp8(self.parts)
        planner = self._planner if self.execution.can_offload else None
        if planner is None and not in_fp8:
            return None
        saved = (x for one in parts.saved.values() if not isinstance(one, nn.Module) for x in one.values())
        room = room_for_weights(sum({x.data_ptr(): x.numel() for x in in_fp8}.values()), self.recipe._budget)
        offloader = Offloader(parts.blocks, self.device, FrozenWeights(parts.blocks, self.device, saved, in_fp8, room))
        if planner is not None:
            planner.offloader = offloader
        return offloader

    def _resting_afterwards(self) -> AbstractContextManager[object]:
        return nullcontext() if self._offloader is None else self._offloader.resting_afterwards()

    @property
    def last_applied(self) -> int:
        """Return the number of the latest step that was applied, or 0."""
        return self.steps_done - self.skipped_in_a_row

    @property
    def gate(self) -> Gate:
        return self._ops.gate

    @property
    def layers(self) -> dict[str, nn.Module]:
        """Return the models' submodules, by the names that findings give them."""
        return self._tapped.layers

    @property
    def _tapped(self) -> TappedModel:
        saved = self.parts._saved_modules
        modules = {one.name: one.module for one in self.parts.objectives} | saved | dict(self.parts.frozen)
        return TappedModel(
            modules,
            self.taps,
            self.config.ops,
            self.device,
            ranks=self.ranks,
            stateful=saved.values(),
            unhooked=[Linear],  # a hook on a projection would keep it from `shared_projections`
        )

    def batches(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches of `step`."""
        return self._batches.own(step)

    def settle(self) -> None:
        """Wait for Muon's overlapped all-gather of the weights. Call this before reading parameters."""
        for optimizer in self.optimizers:
            optimizer.settle()

    def use_ops(self, choice: str) -> None:
        """Switch to another choice of ops from the next step on. Its calls are certified afresh."""
        self._ops.switch_to(choice)
        self._fp8_check.on_kernels = runs_fp8_kernels(choice, self.device)
        self._admitted.clear()
        self._compiled.clear()
        self._fitted.clear()
        self.config = replace(self.config, ops=choice, compile=False if self._ops.forces_eager else self.config.compile)

    def admit(self, step: int | None = None) -> bool:
        """Certify the op calls of a step, by default the next. Return whether its batch had new shapes."""
        known, step = len(self._admitted), step or self.steps_done + 1
        totals = self._batches.totals(step)
        if not known and capabilities_of(self.recipe).compile_ahead and self._ops.can_compile_ahead:
            self.settle()
            self._make_room()
            with self.ranks.compiling(), self._tapped.restoring_buffers(), self._resting_afterwards():
                self._ops.compile_ahead(partial(self._loss, self.parts.objectives[0].name, self.batches(step)[0]))
        for shapes, batch in zip(totals.shapes, self.batches(step), strict=True):
            for objective in self.parts.objectives:
                if not self._admitted.issuperset(keys := [(objective.name, *one) for one in enumerate(shapes)]):
                    with self.checked():
                        self._loss(objective.name, batch)
                    self._admitted.update(keys)
        return len(self._admitted) > known

    @contextmanager
    def checked(self, *, ranges: bool = False) -> Iterator[None]:
        """Run eagerly and without gradients, certifying new op calls, and leave the models' buffers as they were.

        With `ranges`, as for decoding, a certificate also covers a range of sizes around its call.
        """
        self.settle()
        self._make_room()
        with (
            self._resting_afterwards(),
            self.ranks.compiling(),
            self._tapped.restoring_buffers(),
            self._ops.admitting(ranges=ranges),
            self.execution.autocast(),
        ):
            yield

    def write_certificate(self, path: Path) -> None:
        """Write what all ranks have checked so far: op calls and compiled blocks."""
        self._ops.write_certificate(path)

    def step(
        self, *, withheld: str | None = None, before_update: Callable[[Sequence[Tensor]], None] | None = None
    ) -> StepResult:
        """Update every objective that is due, or none if a loss or gradient is not finite or spikes.

        `withheld` is a reason not to update in any case. `before_update` sees the raw gradients in `.grad`, and is
        given their norms.
        """
        step = self.steps_done + 1
        totals = self._batches.totals(step)
        losses = self.accumulate_gradients()
        unchecked = _UNCHECKED if self._ops.has_unchecked_block else None
        update = self._updater.update(
            step,
            losses,
            total_steps=self.config.steps,
            veto=bool(withheld or unchecked),
            before_update=before_update,
            while_waiting=partial(self._batches.prefetch, step + 1),
        )
        self.steps_done = step
        self.skipped_in_a_row = 0 if update.applied else self.skipped_in_a_row + 1
        result = StepResult(step, update.applied, totals.tokens, update.scalars)
        if update.applied:
            if self.recipe._reads_weights_after_update:
                self.settle()
            self.recipe.after_update(step)
        self._updater.is_updating = False
        if not update.applied:
            # The device compares a norm with its limit in fp32, and may see a spike where the host sees none.
            return replace(result, problem=withheld or update.problem or unchecked or "its gradient spikes")
        if not totals.reaches_all:
            return result
        return replace(result, silent=self._updater.find_zero_gradients(step, update.max_abs))

    def take_back(self) -> None:
        """Rewind over the step that was just skipped, so that it is the next one again."""
        assert self.skipped_in_a_row
        self.steps_done -= 1
        self.skipped_in_a_row -= 1

    def rerun(self, step: int, observer: Observer, *, micro_batches: int | None = None) -> Rerun:
        """Run a step's passes on the present weights, showing each op call to `observer`. Change nothing."""
        self._make_room()
        self.admit(step)
        try:
            with self.ranks.compiling(), self._planner.leanest() if self._planner else nullcontext():
                losses = self._tapped.trace(partial(self._accumulate, step, micro_batches), observer)
            return self._updater.assess(step, [loss.item() for loss in losses])
        finally:
            self._updater.clear_gradients()

    def for_guard(self, step: int, *, micro_batches: int | None = None) -> TrainingStep:
        """Return `step` as the guard audits or investigates it: whole, or only its first `micro_batches`."""
        first = self._batches.first_sample(step)
        return TrainingStep(
            self._tapped,
            step,
            rerun=partial(self.rerun, step, micro_batches=micro_batches),
            micro_batches=lambda: [batch.tensors for batch in self.batches(step)],
            samples=f"samples {first} to {first + self.config.batch_size - 1}",
            captures_on_host=self._planner is not None and self._planner.is_tight,
        )

    def validate(self) -> float | None:
        """Return the first objective's mean loss on held-out data, or None if the recipe has none."""
        return self.validation_losses().get(VALIDATION_LOSS)

    def validation_losses(self) -> dict[str, float]:
        """Return `validate`'s loss and that of each of the recipe's validation sets, by their keys in the metrics."""
        sets, losses, shares = self.recipe.validation_sets(), dict[str, float](), dict[str, float]()
        overall = self._validate(self.recipe.validation_batches)
        for name, one in sets.items():
            if (loss := self._validate(one.batches)) is not None:
                key = f"{VALIDATION_LOSS}/{name}"
                losses[key], shares[key] = loss, one.share
        if overall is None and (total := sum(shares.values())):
            overall = sum(share * losses[key] for key, share in shares.items() if share) / total
        return ({} if overall is None else {VALIDATION_LOSS: overall}) | losses

    def _validate(self, source: Callable[[int, int], Iterable[Batch]]) -> float | None:
        objective = self.parts.objectives[0]
        modes = {module: module.training for module in objective.module.modules()}
        seed_default_generators(self.device, self.config.seed, "validation")
        total = torch.zeros(2, dtype=torch.float64, device=self.device)  # the loss, and its weight
        objective.module.eval()
        try:
            # Eager, because compiled blocks would need a second compile to run without gradients.
            with self.checked():
                for batch, counts in self._batches.held_out(source, self.config.validation.samples):
                    loss = self._loss(objective.name, batch)
                    if counts:
                        total += torch.stack([loss.double(), torch.full_like(total[1], batch.weight)])
        finally:
            for module, training in modes.items():
                module.training = training
        loss_sum, weight = self.mesh.all_reduce(total).tolist()
        return loss_sum / weight if weight else None

    def accumulate_gradients(self) -> list[Tensor]:
        """Leave the next step's raw gradients in `.grad`, and return the mean loss of each objective that is due."""
        self.admit()
        step = self.steps_done + 1
        shapes = [one for at_once in self._batches.totals(step).shapes for one in enumerate(at_once)]
        if self._planner is not None:
            if not self._fitted.issuperset(shapes):
                self._fit_memory(self._planner, step)
            self._planner.arrange()
        passes = {(optimizer.objective.name, *one) for optimizer in self._updater.due(step) for one in shapes}
        with nullcontext() if passes <= self._compiled else self.ranks.compiling(), self._ops.training():
            losses = self._accumulate(step)
        if not self._ops.has_unchecked_block:
            self._compiled |= passes
        elif self.graphs is not None:  # a replay would not stop for the check
            self.graphs.forget()
        return losses

    def _fit_memory(self, planner: MemoryPlanner, step: int) -> None:
        """Plan what the blocks keep, on passes that change nothing: one for each objective and new batch shape."""
        batches, before = self.batches(step), planner.describe()

        def passes(batch: Batch, repeats: int) -> None:
            self._updater.clear_gradients()
            for optimizer, index in product(self.optimizers, range(repeats)):
                self._passes(optimizer, index == repeats - 1, self._batches.on_device(batch), 1.0)

        self.settle()
        if self.graphs is not None:
            self.graphs.forget()
        try:
            for at_once, batch in zip(self._batches.totals(step).shapes, batches, strict=True):
                if not self._fitted.issuperset(shapes := list(enumerate(at_once))):
                    with self.ranks.compiling(), self._tapped.restoring_buffers(), self._ops.training():
                        planner.fit(partial(passes, batch), len(batches))
                    self._fitted.update(shapes)
        finally:
            self._updater.clear_gradients()
        if planner.describe() != before:
            self._compiled.clear()
            if self._log:
                self._log(f"memory: {planner.describe()}")

    def _memory_advice(self) -> str:
        """Return what to change after running out of memory."""
        if self._planner is not None:
            return self._planner.advice()
        return "give a --memory-budget, or " * bool(self.parts.blocks) + self.execution.ways_to_shrink()

    def _accumulate(self, step: int, micro_batches: int | None = None) -> list[Tensor]:
        losses, gradients = [], []
        for optimizer in self._updater.due(step):
            self._updater.clear_gradients()
            losses.append(self._accumulate_objective(optimizer, step, micro_batches))
            gradients += [(parameter, parameter.grad) for parameter in optimizer.parameters]
        if len(self.optimizers) > 1:
            # One loss may pass through another objective's model. Each keeps only the gradient of its own loss.
            self._updater.clear_gradients()
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return losses

    def _accumulate_objective(self, optimizer: Optimizer, step: int, micro_batches: int | None) -> Tensor:
        objective, batches = optimizer.objective.name, self.batches(step)
        weight, first = self._batches.totals(step).weight or 1.0, self.mesh.data_group * len(batches)
        total, taken = torch.zeros((), device=self.device), batches[:micro_batches]
        compiled = not (self._ops.forces_eager or self.taps.is_tracing)
        for index, batch in enumerate(taken):
            seed_default_generators(self.device, self.config.seed, step, first + index, objective)
            passes = partial(self._passes, optimizer, index == len(taken) - 1)
            if self.graphs is not None and compiled and self.graphs.takes(batch, self.gate):
                total += self.graphs.run(batch, weight, passes)
            else:
                # A graph divides by a tensor, which rounds differently from dividing by a number.
                divisor = weight if self.graphs is None else torch.full_like(total, weight)
                total += passes(self._batches.on_device(batch), divisor)
        return self.mesh.all_reduce(total)

    def _passes(
        self, optimizer: Optimizer, is_last: bool, tensors: Mapping[str, Tensor], weight: float | Tensor
    ) -> Tensor:
        """Run the forward and backward pass of one micro-batch, and return its share of the step's loss."""
        with self._ops.hosting(), self._resting_afterwards():
            with self.execution.autocast():
                loss = self.recipe.loss(optimizer.objective.name, tensors) / weight
            with optimizer.reducer.backward(last=is_last):
                loss.backward()
        return loss.detach()

    def _loss(self, objective: str, batch: Batch) -> Tensor:
        return self.recipe.loss(objective, self._batches.on_device(batch))

    def _make_room(self) -> None:
        """Free what can be freed on the device, for work that is no training step."""
        if self._planner is not None:
            self._planner.make_room()
        if self.graphs is not None:
            self.graphs.release()
