"""One optimizer step of any recipe. No folder, no logging, no signals: those are the loop's."""

import math
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from twinops import _compat
from twinops.errors import UsageError
from twinops.ops import Ops, describe_choice
from twinops.parity import Gate, ParityFailure
from twinops.parity.gate.compiled_blocks import CompileCheck, start_compile_workers
from twinops.parity.gate.first_use import Host, hosted_by
from twinops.parity.guard.gradients import SpikeDetector, ZeroGradients
from twinops.parity.guard.tracing import HoldingBack, Observer, Taps
from twinops.train.config import LoopConfig
from twinops.train.optim.optimizer import Optimizer, learning_rate
from twinops.train.parallel.mesh import Mesh
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import local
from twinops.train.randomness import seed_default_generators
from twinops.train.recipe import Batch, Recipe
from twinops.train.settings import to_table
from twinops.train.step.batches import Batches
from twinops.train.step.execution import Execution
from twinops.train.step.graphs import GraphedPasses

__all__ = ["StepResult", "Trainer"]

_UNPROVED = "a compiled block could not be checked on its inputs"


@dataclass(frozen=True)
class StepResult:
    step: int
    applied: bool
    tokens: int
    scalars: dict[str, float]  # loss, grad_norm and lr; a later objective's are prefixed with "name/"
    problem: str | None = None  # why it was not applied
    silent: dict[str, str] = field(default_factory=dict)  # parameters whose gradient is newly "missing" or "all zero"


@dataclass(frozen=True)
class Rerun:
    problem: str | None
    is_finite: bool
    not_finite: list[str]  # the parameters whose gradient is not


def _on_its_way(numbers: Tensor) -> Callable[[], list[float]]:
    """Reading them waits for no work that is queued later, so the host starts the next step during the update."""
    if not numbers.is_cuda:
        return numbers.tolist
    copy, copied = numbers.to("cpu", non_blocking=True), torch.cuda.current_stream(numbers.device).record_event()

    def read() -> list[float]:
        copied.synchronize()
        return copy.tolist()

    return read


class Trainer:
    """Builds `recipe` on gated ops. Each call of `step` trains on the next global batch.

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
        self.config, self.recipe = config, recipe
        self.ranks = ranks = ranks or Ranks.join(config.parallel.timeout)
        with ranks.together():
            self.execution = Execution.plan(config, ranks.size)
            if not recipe._is_built_in:  # its loss may depend on the host, which a graph would not ask again
                self.execution = replace(self.execution, cuda_graphs=False)
            self.device, layout = self.execution.device, self.execution.layout
            if (layout.shards_weights or layout.sequence > 1) and not recipe._is_built_in:
                raise UsageError(f"{type(recipe).__name__} is only data parallel: leave the layout out")
        if ranks.size > 1:
            ranks.require_same("settings", to_table(config))
            ranks.require_same("data", recipe._data_as_read)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.mesh = Mesh(layout, ranks, self.device.type)
        vars(recipe)["_mesh"] = self.mesh  # even on a frozen dataclass
        self._log, self.taps = log, Taps(Ops())
        self._left_out: set[str] = set()
        self._open_gate(config.ops)
        seed_default_generators(self.device, config.seed, "build")
        with ranks.together(patient=True):
            self.parts = recipe.build(self.taps.ops, self.device, resuming=resuming)
        self.compile_check = CompileCheck(
            self.taps.served_by,
            lambda: Ops.parse(self.config.ops),
            local=local,
            exchanges=layout.sequence * layout.tensor > 1,
            log=log,
        )
        self.execution.wrap(self.parts.blocks, self.compile_check)
        self.optimizers = [
            Optimizer(objective, self.parts.blocks, self.mesh, self.device, config.parallel.overlap)
            for objective in self.parts.objectives
        ]
        if all(objective.every != 1 for objective in self.parts.objectives):
            raise ValueError("a recipe needs an objective that is updated on every step")
        self.graphs: GraphedPasses | None = None
        if self.execution.cuda_graphs:
            (optimizer,) = self.optimizers
            self.graphs = GraphedPasses(optimizer.objective.module, optimizer.parameters, self.device)
        self.steps_done = 0
        self.skipped_in_a_row = 0
        self.spikes = SpikeDetector(config.guard.spike_factor)
        self._silence = ZeroGradients(math.lcm(*(objective.every for objective in self.parts.objectives)))
        self._eager = self._is_unproved = False
        self._admitted: set[Hashable] = set()
        self._batches = Batches(recipe, config.batch_size, self.execution, self.mesh)

    @property
    def last_applied(self) -> int:
        return self.steps_done - self.skipped_in_a_row

    @property
    def layers(self) -> dict[str, nn.Module]:
        return self.parts._layers()

    def _open_gate(self, choice: str) -> None:
        self.gate = Gate(choice, self.device, log=self._log, on_first_use=True, pin_as="--ops {}")
        self.taps.serving = self.gate.ops
        # A patched module that asks for `fast` follows --ops. One that was pinned to `compiled` stays there.
        compiled = describe_choice("compiled", self.device)
        forms = {
            op: ("fast", "compiled") if backend in (compiled[op], "reference") else ("fast",)
            for op, backend in self.gate.backends.items()
        }
        self._host = Host(self.taps.ops, self.device.type, forms, self._say_left_out)

    def _say_left_out(self, op: str, form: str) -> None:
        if self._log and op not in self._left_out:
            self._left_out.add(op)
            why = f"pinned to {form}, unlike --ops" if form not in self._host.forms[op] else "on another device"
            self._log(f"{op} in a patched module is certified but not audited, since it is {why}")

    def use_ops(self, choice: str) -> None:
        """From the next step on. Its calls go through a new gate."""
        self._open_gate(choice)
        self._admitted.clear()
        self._eager = self.execution.compile and "reference" in self.gate.backends.values()
        self.config = replace(self.config, ops=choice, compile=False if self._eager else self.config.compile)

    def admit(self, step: int | None = None) -> bool:
        """Put the op calls of a step, by default the next, through the gate. True if any had new shapes."""
        known, step = len(self._admitted), step or self.steps_done + 1
        if not known:
            self._compile_ahead(step)
        for shapes, batch in zip(self._batches.totals(step).shapes, self.batches(step), strict=True):
            for objective in self.parts.objectives:
                if not self._admitted.issuperset(keys := [(objective.name, *one) for one in enumerate(shapes)]):
                    with self.checked():
                        self.recipe.loss(objective.name, self._batches.on_device(batch))
                    self._admitted.update(keys)
        return len(self._admitted) > known

    def _compile_ahead(self, step: int) -> None:
        """Compile the kernels of all ops at once, in a pass that runs none. Somebody else's loss may not bear that."""
        on_kernels = self.device.type == "cuda" and {*self.gate.backends.values()} == {"triton", "torch"}
        if not (on_kernels and self.recipe._is_built_in):
            return
        self._batches.totals(step)  # all ranks meet bad data together
        self.settle()
        if self.execution.compile:
            start_compile_workers()
        began = time.perf_counter()
        with self._buffers_kept(), self.gate.rehearsing() as ops, self.taps.served_by(ops), self.execution.autocast():
            self.recipe.loss(self.parts.objectives[0].name, self._batches.on_device(self.batches(step)[0]))
            if self.execution.compile:
                _ = _compat.compile_fx  # its import takes seconds, and the host is only waiting
        if self._log:
            self._log(f"compiled the kernels in {time.perf_counter() - began:.1f} s")

    def write_certificate(self, path: Path) -> None:
        by_rank = self.ranks.gather((self.gate.entries, self.compile_check.entries))
        if self.ranks.leads:
            calls, blocks = ([entry for entries in kind for entry in entries] for kind in zip(*by_rank, strict=True))
            self.gate.write(path, calls, blocks)

    @property
    def proofs(self) -> int:
        """How many entries this rank has for the certificate."""
        return len(self.gate.entries) + len(self.compile_check.entries)

    @contextmanager
    def checked(self, *, ranges: bool = False) -> Iterator[None]:
        """Run eagerly and without gradients, certifying new op calls, and leave the models' buffers as they were.

        With `ranges`, as for decoding, a certificate also covers a range of sizes around its call.
        """
        self.settle()
        self._release_graph()
        with (
            self._buffers_kept(),
            self._holding_back() as failures,
            hosted_by(self._host),
            self.gate.admitting(ranges=ranges),
            self.execution.autocast(),
        ):
            yield
        self._raise_together(failures)

    @contextmanager
    def _holding_back(self) -> Iterator[list[ParityFailure]]:
        """With several ranks, a failed check waits in the list for the end of the passes."""
        if self.ranks.size == 1:
            yield []
            return
        with self.gate.holding_back() as failures, self.compile_check.holding_back(failures):
            yield failures

    def _raise_together(self, failures: list[ParityFailure]) -> None:
        with self.ranks.together():
            for failure in failures:
                raise failure

    def settle(self) -> None:
        """Call this before reading parameters: under Muon on several ranks, they may still be on their way."""
        for optimizer in self.optimizers:
            optimizer.settle()

    @contextmanager
    def _buffers_kept(self) -> Iterator[None]:
        buffers = [
            (buffer, buffer.clone()) for module in self.parts._saved_modules.values() for buffer in module.buffers()
        ]
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)

    def step(
        self, *, withheld: str | None = None, before_update: Callable[[Sequence[Tensor]], None] | None = None
    ) -> StepResult:
        """Update every objective that is due, or none if a loss or gradient is not finite or spikes.

        `withheld` is a reason not to update in any case. `before_update` sees the raw gradients in `.grad`, and is
        given their norms.
        """
        step = self.steps_done + 1
        due = self._due(step)
        _, tokens, reaches_all, _ = self._batches.totals(step)
        losses = self.accumulate_gradients()
        norms, peaks = self._measure(due)
        if before_update is not None:
            before_update(norms)
        spiked = [norm > self.spikes.limit(one.objective.name) for one, norm in zip(due, norms, strict=True)]
        is_bad = torch.stack([*losses, *norms]).isfinite().all().logical_not() | torch.stack(spiked).any()
        skip = (is_bad | bool(withheld or self._is_unproved)).float()
        measured = _on_its_way(torch.stack([skip, *losses, *norms, *peaks.values()]))
        rates = [learning_rate(optimizer.objective.optimizer, step, self.config.steps) for optimizer in due]
        for optimizer, rate, norm in zip(due, rates, norms, strict=True):
            optimizer.update(rate, norm, skip)
            optimizer.clear_gradients()

        # The GPU has the whole step queued: assemble the next batch now, and only then wait, once.
        self._batches.prefetch(step + 1)
        values = iter(measured())

        applied = not next(values)
        loss_values, sizes = ([next(values) for _ in due] for _ in range(2))
        otherwise = _UNPROVED if self._is_unproved else "its gradient spikes"
        problem = None if applied else withheld or self._problem(due, loss_values, sizes) or otherwise
        self.steps_done = step
        self.skipped_in_a_row = 0 if applied else self.skipped_in_a_row + 1
        scalars: dict[str, float] = {}
        for optimizer, loss, size, rate in zip(due, loss_values, sizes, rates, strict=True):
            prefix = self._prefix(optimizer)
            scalars |= {f"{prefix}loss": loss, f"{prefix}grad_norm": size, f"{prefix}lr": rate}
            if applied:
                self.spikes.record(optimizer.objective.name, size)
        if not applied:
            return StepResult(step, False, tokens, scalars, problem)
        if self.recipe._reads_weights_after_update:
            self.settle()
        self.recipe.after_update(step)
        names = (self._prefix(optimizer) + name for optimizer in due for name in optimizer.names)
        by_name = dict.fromkeys(names) | dict(zip(peaks, values, strict=True))
        excused = tuple(self._prefix(one) + name for one in due for name in one.objective.may_be_silent)
        watched = {name: peak for name, peak in by_name.items() if not name.startswith(excused)}
        silent = self._silence.check(step, watched) if reaches_all else {}
        return StepResult(step, True, tokens, scalars, silent=silent)

    def take_back(self) -> None:
        """Make the step that was just not applied the next one again."""
        assert self.skipped_in_a_row
        self.steps_done -= 1
        self.skipped_in_a_row -= 1

    def rerun(self, step: int, observer: Observer, *, micro_batches: int | None = None) -> Rerun:
        """A step's passes on today's weights, traced. It changes nothing."""
        self._release_graph()
        self.admit(step)
        due = self._due(step)
        held = HoldingBack(observer)
        try:
            with self._buffers_kept(), self.taps.tracing(self.layers, held if self.ranks.size > 1 else observer):
                losses = [loss.item() for loss in self._accumulate(step, micro_batches)]
            norms, peaks = self._measure(due)
        finally:
            self._clear_gradients()
        with self.ranks.together():
            if held.error is not None:
                raise held.error
        sizes = [norm.item() for norm in norms]
        finite = torch.stack(list(peaks.values())).isfinite().tolist() if peaks else []
        not_finite = [name for name, is_finite in zip(peaks, finite, strict=True) if not is_finite]
        return Rerun(self._problem(due, losses, sizes), all(map(math.isfinite, losses)) and not not_finite, not_finite)

    def accumulate_gradients(self) -> list[Tensor]:
        """Leave the next step's raw gradients in `.grad`, and return the mean loss of each objective that is due."""
        self.admit()
        with (
            self._holding_back() as failures,
            torch.compiler.set_stance("force_eager") if self._eager else nullcontext(),
        ):
            losses = self._accumulate(self.steps_done + 1, None)
        unsure, failed = self.ranks.all_reduce_max([self.compile_check.is_unsure, bool(failures)])
        self._is_unproved = bool(unsure)
        self.compile_check.conclude(again=bool(unsure or failed))
        if unsure and self.graphs is not None:  # a replay would not stop for the check
            self.graphs.forget()
        if failed:
            self._raise_together(failures)
        return losses

    def _accumulate(self, step: int, micro_batches: int | None) -> list[Tensor]:
        losses, gradients = [], []
        for optimizer in self._due(step):
            self._clear_gradients()
            losses.append(self._backward(optimizer, step, micro_batches))
            gradients += [(parameter, parameter.grad) for parameter in optimizer.parameters]
        if len(self.optimizers) > 1:
            # One loss may pass through another objective's model. Each keeps only the gradient of its own loss.
            self._clear_gradients()
            for parameter, gradient in gradients:
                parameter.grad = gradient
        return losses

    def _measure(self, due: list[Optimizer]) -> tuple[list[Tensor], dict[str, Tensor]]:
        """(each objective's gradient norm, each gradient's peak)"""
        peaks = {self._prefix(one) + name: x for one in due for name, x in one.gradient_peaks().items()}
        return [optimizer.gradient_norm() for optimizer in due], peaks

    def _problem(self, due: list[Optimizer], losses: list[float], norms: list[float]) -> str | None:
        for optimizer, loss, norm in zip(due, losses, norms, strict=True):
            name, prefix = optimizer.objective.name, self._prefix(optimizer)
            if not (math.isfinite(loss) and math.isfinite(norm)):
                return f"its {prefix}{'gradient' if math.isfinite(loss) else 'loss'} is not finite"
            if norm > self.spikes.limit(name):
                return f"its {prefix}gradient spikes to {norm:.3g}, from a usual norm of {self.spikes.usual(name):.3g}"
        return None

    def _prefix(self, optimizer: Optimizer) -> str:
        return "" if optimizer is self.optimizers[0] else f"{optimizer.objective.name}/"

    def validate(self) -> float | None:
        """The first objective's mean loss on held-out data, or None if the recipe has none."""
        objective = self.parts.objectives[0]
        modes = {module: module.training for module in objective.module.modules()}
        seed_default_generators(self.device, self.config.seed, "validation")
        total = torch.zeros(2, dtype=torch.float64, device=self.device)  # the loss, and its weight
        objective.module.eval()
        try:
            # Eager, because compiled blocks would need a second compile to run without gradients.
            with self.checked():
                for batch, counts in self._batches.held_out(self.config.validation.samples):
                    loss = self.recipe.loss(objective.name, self._batches.on_device(batch))
                    if counts:
                        total += torch.stack([loss.double(), torch.full_like(total[1], batch.weight)])
        finally:
            for module, training in modes.items():
                module.training = training
        loss_sum, weight = self.mesh.all_reduce(total).tolist()
        return loss_sum / weight if weight else None

    def _backward(self, optimizer: Optimizer, step: int, micro_batches: int | None) -> Tensor:
        objective, batches = optimizer.objective.name, self.batches(step)
        weight, first = self._batches.totals(step).weight or 1.0, self.mesh.data_group * len(batches)
        total, taken = torch.zeros((), device=self.device), batches[:micro_batches]
        for index, batch in enumerate(taken):
            seed_default_generators(self.device, self.config.seed, step, first + index, objective)
            compiled = not (self._eager or self.taps.is_tracing)
            passes = partial(self._passes, optimizer, index == len(taken) - 1)
            if self.graphs is not None and compiled and self.graphs.takes(batch, self.gate):
                total += self.graphs.run(batch, weight, passes)
            else:
                # A graph divides by a tensor, which rounds otherwise than a number does.
                divisor = weight if self.graphs is None else torch.full_like(total, weight)
                total += passes(self._batches.on_device(batch), divisor)
        return self.mesh.all_reduce(total)

    def _passes(
        self, optimizer: Optimizer, is_last: bool, tensors: Mapping[str, Tensor], weight: float | Tensor
    ) -> Tensor:
        with hosted_by(self._host):
            with self.execution.autocast():
                loss = self.recipe.loss(optimizer.objective.name, tensors) / weight
            with optimizer.reducer.backward(last=is_last):
                loss.backward()
        return loss.detach()

    def _release_graph(self) -> None:
        if self.graphs is not None:
            self.graphs.release()

    def _due(self, step: int) -> list[Optimizer]:
        return [optimizer for optimizer in self.optimizers if step % optimizer.objective.every == 0]

    def _clear_gradients(self) -> None:
        for optimizer in self.optimizers:
            optimizer.clear_gradients()

    def batches(self, step: int) -> list[Batch]:
        """This rank's."""
        return self._batches.own(step)
