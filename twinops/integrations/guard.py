"""`twinops.Guard`: the trainer's guard, around a closure in any training loop."""

import math
import operator
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.optim.optimizer import register_optimizer_step_pre_hook

from twinops.errors import UsageError
from twinops.integrations.closures import Closure, ClosureStep, UsersModel
from twinops.ops import Ops
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.finding import Finding
from twinops.parity.guard.foreign import users_kernels, watching
from twinops.parity.guard.gradients import SpikeDetector
from twinops.parity.guard.incidents import Incidents, record_calls
from twinops.parity.guard.investigation import Usual, investigate, measure_usual
from twinops.parity.guard.step import SINGLE_PROCESS, Collectives, TrainingStep
from twinops.parity.guard.stragglers import Stragglers
from twinops.parity.guard.tracing import Taps
from twinops.parity.judge.foreign import ForeignKernel
from twinops.terminal import printable, say

_TIMEOUT = 1800.0  # seconds, as for torch's own process groups
_SAME = 1e-4  # two runs of one step may differ by this share, through atomic adds
_MUST_REPEAT = (
    "The guard calls the closure more than once, so take the batch, and draw from your generators, outside it"
)
_MUST_BE_WHOLE = "The guard calls the closure more than once, so run the whole forward pass in it"
_STILL_THERE = (
    "later calls are not ok either while .grad holds the bad gradients: "
    "call zero_grad() after a bad step too, or at the end of its accumulation"
)


@dataclass(frozen=True)
class GuardOutcome:
    """What `Guard.run` found. It is the same on all ranks, and true only if it is `ok`."""

    ok: bool  # the gradients may be applied
    loss: float  # the mean over the ranks
    problem: str | None = None
    cause: str | None = None
    op: str | None = None
    layer: str | None = None
    capture: Path | None = None

    def __bool__(self) -> bool:
        return self.ok


class Guard:
    """Checks each forward and backward pass of `model`, finds the cause of a bad one, and keeps evidence in `folder`.

    `watch` maps ops to kernels of your own. `audit_every` is a number of steps, 0 for no audits, or None to keep them
    within 0.5% of the time. With several ranks, each makes a guard and calls `run` as often as the others.
    """

    def __init__(
        self,
        model: nn.Module,
        folder: str | Path,
        *,
        watch: Mapping[str, str | Callable[..., Any]] | None = None,
        spike_factor: float = 50.0,
        audit_every: int | None = None,
        captures: int = 5,
        log: Callable[[str], None] | None = say,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise UsageError(f"Guard takes a torch.nn.Module, not a {type(model).__name__}")
        if not isinstance(folder, str | os.PathLike):
            raise UsageError(f"Guard takes the path of a folder for its evidence, not a {type(folder).__name__}")
        if not (log is None or callable(log)):
            raise UsageError(f"log must be a function that takes a line, or None, not {log!r}")
        if not (isinstance(spike_factor, Real) and (spike_factor == 0 or spike_factor > 1)):
            raise UsageError(f"spike_factor must be above 1, or 0 to turn it off, not {spike_factor!r}")
        for name, value in {"audit_every": 0 if audit_every is None else audit_every, "captures": captures}.items():
            if not isinstance(value, int) or value < 0:
                raise UsageError(f"{name} must be a whole number, at least 0, not {value!r}")
        self._module: nn.Module = _unwrapped(model)
        self._folder: Path = Path(os.path.expanduser(folder)).absolute()
        self._watch: Mapping[str, str | Callable[..., Any]] | None = watch
        self._log: Callable[[str], None] | None = log
        self._watched: list[ForeignKernel] = users_kernels(watch)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"cannot make the folder {folder}: {error.strerror}") from error
        self._spikes: SpikeDetector = SpikeDetector(spike_factor)
        self._auditor: Auditor = Auditor(self._say, every=audit_every)
        self._expects_audits: bool = bool(audit_every)
        self._stragglers: Stragglers | None = None if audit_every == 0 else Stragglers()
        self._incidents: Incidents = Incidents(self._folder, self._say, max_captures=captures)
        self._scaler: GradScaler | None = None
        self._usual: Usual | None = None
        self._said: set[str] = set()
        self._number: int = 0
        self._inspected: int | None = None  # the latest step that was inspected
        self._closure_repeats: bool = True
        self.outcome: GuardOutcome | None = None  # the latest

    def run(self, closure: Closure, *, step: int | None = None) -> GuardOutcome:
        """Call `closure`, which runs the forward and backward pass and returns the loss, and judge what it leaves.

        The guard may call it again, so it must use the same batch each time. By default `step` counts the calls.
        """
        if not callable(closure):
            raise UsageError(f"run takes a function that returns the loss, not a {type(closure).__name__}")
        began, last = time.monotonic(), self.outcome
        number = self._number + 1 if step is None else _whole_number(step)
        is_new_step, self._number = number != self._number, number
        passes = ClosureStep(self._model, closure, self._scaler)
        # The gradients of a bad call may still be there, as they are within an accumulation.
        spoilt = last if last is not None and not last.ok and passes.measure().norm != 0 else None
        with self._first_call(passes) if last is None else nullcontext():
            loss, norm, began_on = passes.run()
        if last is None:
            passes.require_gradients()
        # A rerun has only this call's gradient, which may be less than all that have accumulated.
        lenient = SpikeDetector(self._spikes.factor / 2)
        lenient.recent = self._spikes.recent
        again = passes.for_guard(self._number, lenient, self._tracing, began_on)

        if (problem := self._spikes.problem(loss, norm)) is None:
            self._auditor.count_step(time.monotonic() - began)
            # Wrong gradients can look sound. The closure may have cleared them, and then the norm is its own.
            if spoilt is not None and self._closure_repeats and not _is_same(norm, passes.measure_alone().norm):
                self.outcome = self._still_spoilt(spoilt, loss, is_new_step)
                return self.outcome
            if norm:
                self._spikes.record(norm)
            if self._usual is None:
                self._learn_model(again, passes, loss)
            finding = self._inspect_sound(again)
            self.outcome = (
                self._report(again, loss, "an audit failed", finding) if finding else GuardOutcome(True, loss)
            )
            return self.outcome

        assert again.repeat is not None
        may_overflow = passes.scaler is not None and math.isfinite(loss) and not math.isfinite(norm)
        with passes.without_overflow() if may_overflow else nullcontext():
            alone = again.repeat() if may_overflow or spoilt is not None else None
            if alone is not None and spoilt is not None and not alone.problem:
                self.outcome = self._still_spoilt(spoilt, loss, is_new_step)
            elif alone is not None and may_overflow and alone.is_finite:
                self.outcome = GuardOutcome(True, loss)  # the scaler must see it, to skip the step and lower its scale
            else:
                usual = replace(self._usual or Usual(), is_sound=last is not None and last.ok, is_present=False)
                self.outcome = self._report(again, loss, problem, investigate(again, usual))
        passes.mend_buffers()
        return self.outcome

    def _still_spoilt(self, spoilt: GuardOutcome, loss: float, is_new_step: bool) -> GuardOutcome:
        """Repeat a bad outcome. A loop that never clears its gradients would otherwise stop learning without a word."""
        if is_new_step:
            self._say_once(_STILL_THERE)
        return replace(spoilt, loss=loss)

    def _learn_model(self, step: TrainingStep, passes: ClosureStep, loss: float) -> None:
        """Trace the first sound step, to learn the model's ops and sizes, and say what would blind the guard."""
        ranks = step.model.ranks
        try:
            self._usual = measure_usual(step)
            assert passes.rerun is not None
            # A compiled model rounds and draws otherwise when it is traced, so only an untraced run can tell.
            if not (_is_same(loss, passes.rerun.loss) or _is_same(loss, again := passes.measure_alone().loss)):
                self._closure_repeats = False
                self._say(f"step {step.number} gave a loss of {loss:.6g}, and then of {again:.6g}. {_MUST_REPEAT}")
        except Exception as error:  # the step itself went well
            if not ranks.all_raised(error):
                raise
            self._usual, self._closure_repeats = Usual(), False
            why = f". {_MUST_REPEAT}" if isinstance(error, StopIteration) else f": {error}"
            why = f". {_MUST_BE_WHOLE}" if "through the graph a second time" in why else why
            self._say(f"step {step.number} could not be traced, since that raised {type(error).__name__}{why}")
        else:
            seen = [(op, kernel.function) for (op, _), kernel in self._model.foreign.items()]
            called = ranks.all_gather([kernel.op for kernel in self._watched if (kernel.op, kernel.function) in seen])
            for kernel in self._watched:
                if not any(kernel.op in ops for ops in called):
                    self._say(f"watch: step {step.number} made no call of {kernel.source} that could be judged")
        for kernels in ranks.all_gather(dict(self._model.kernels)):
            self._model.kernels.update(kernels)
        if self._expects_audits and not self._model.kernels:
            self._say(f"no step will be audited, since step {step.number} made no call that could be judged")

    def _inspect_sound(self, step: TrainingStep) -> Finding | None:
        """Make the checks that are due, on the first sound micro-batch of those that share a step's number."""
        if step.number == self._inspected:
            return None
        self._inspected = step.number
        if self._stragglers and (slow := self._stragglers.check(step)):
            self._incidents.log_slow_rank(step, slow)
        return self._auditor.audit(step, self._audited_ops)

    @cached_property
    def _audited_ops(self) -> list[str]:
        """The ops of the first sound step, on which all ranks have agreed."""
        return sorted(self._model.kernels)

    def _report(self, step: TrainingStep, loss: float, problem: str, finding: Finding) -> GuardOutcome:
        self._say(f"step {step.number} must not be applied: {problem}")
        self._say(f"  {finding}")
        capture, row = self._incidents.save_capture(step, finding), finding.row
        with step.model.ranks.together(patient=True):
            self._incidents.log_bad_step(step, problem, finding, capture=capture)
        return GuardOutcome(False, loss, problem, finding.cause, row.get("op"), row.get("layer"), capture)

    @contextmanager
    def _first_call(self, passes: ClosureStep) -> Iterator[None]:
        """Learn whether the closure uses a loss scaler, and refuse it if it would change the weights on each rerun."""

        def noting(scaler: GradScaler, outputs: Any) -> Any:
            if scaler.is_enabled():
                self._scaler = passes.scaler = scaler
            return scale(scaler, outputs)

        def refuse(*_: Any) -> None:
            raise UsageError("the closure must not step the optimizer: do that after guard.run, if the outcome is ok")

        with ExitStack() as undo:
            undo.enter_context(register_optimizer_step_pre_hook(refuse))
            undo.callback(setattr, GradScaler, "scale", scale := GradScaler.scale)
            GradScaler.scale = noting  # type: ignore[method-assign, assignment]
            yield

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """Trace other libraries' kernels too, and record the calls for `twinops check --from`."""
        with ExitStack() as recording, watching(self._model, self._watch) as watched:
            recording.enter_context(record_calls(self._model, self._folder))
            yield
            try:
                recording.close()
            except OSError as error:
                self._say_once(f"the calls could not be recorded in {self._folder}: {error.strerror}")
        for source, why in watched.unjudged.items():
            self._say_once(f"{source} is not judged: {why}")

    @cached_property
    def _model(self) -> UsersModel:
        """The tapped model. It is made on the first call, once it has its device and the process group is up."""
        ranks: Collectives = SINGLE_PROCESS
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            from twinops.train.parallel.ranks import Ranks

            ranks = Ranks(_TIMEOUT)
        # FSDP2 may keep the weights on the CPU, and compute on its mesh's device.
        kinds = (
            x.device_mesh.device_type if hasattr(x, "device_mesh") else x.device for x in self._module.parameters()
        )
        device = next((x for x in map(torch.device, kinds) if x.type not in ("cpu", "meta")), torch.device("cpu"))
        return UsersModel({"model": self._module}, Taps(Ops()), "fast", device, ranks, stateful=())

    def _say(self, text: str) -> None:
        if self._log is not None and self._model.ranks.rank == 0:
            self._log(printable(text))

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._say(text)


def _whole_number(step: Any) -> int:
    """Return a plain int, since incidents.jsonl could not hold numpy's or a tensor."""
    try:
        return operator.index(step)
    except TypeError:
        raise UsageError(f"step must be a whole number, not {step!r}") from None


def _is_same(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_SAME)


def _unwrapped(model: nn.Module) -> nn.Module:
    """Return the module inside DDP and `torch.compile`, so that layers have the names of the state dict."""
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return _unwrapped(model.module)
    if type(model).__name__ == "FullyShardedDataParallel":
        raise UsageError("Guard cannot rerun a step under FSDP1, which hides its gradients: use fully_shard")
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _unwrapped(inner)
