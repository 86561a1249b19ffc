"""What a check judges: one of twinops' backends or an outside function, as an op on a device."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from twinops import fast
from twinops.fast.backends import COMPILED, INTERPRETING, TRITON
from twinops.fast.op import FastOps
from twinops.ops import fast_ops_on
from twinops.outside import OUTSIDE
from twinops.parity.check.plan import (
    CaseFamily,
    Step,
    families_of,
    is_compiled,
    is_empty,
    recorded_family,
    side_stream_step,
)
from twinops.parity.check.recorded import RecordedCall
from twinops.parity.judge.cases import Case, OpSpec, describe
from twinops.parity.judge.dialects import Unjudged
from twinops.parity.judge.foreign import ForeignKernel
from twinops.parity.judge.outside import Adapter, judge_with_retries
from twinops.parity.judge.trial import TrialOptions
from twinops.parity.judge.verdicts import Verdict

# Each takes a CPU many seconds to compile.
_CASES_THROUGH_INDUCTOR = 2
_TRACED_OUTSIDE_CASES = 2


@dataclass(frozen=True)
class Subject:
    spec: OpSpec
    device: torch.device
    function: Callable[..., Any] | None = None  # an outside one, in place of ours
    source: str | None = None  # what `--impl` finds it by
    form: str = "fast"  # the backend that `--form` names
    strict: bool = True  # never, if the op's spec is not
    calls: Mapping[str, RecordedCall] = field(default_factory=dict)  # by family, in place of the op's own cases

    def __post_init__(self) -> None:
        object.__setattr__(self, "strict", self.strict and self.spec.strict)

    @cached_property
    def adapter(self) -> Adapter | ForeignKernel | None:
        if self.function is None or isinstance(self.function, ForeignKernel):
            return self.function
        return Adapter(self.spec, self.function)

    @property
    def backend(self) -> str:
        return fast_ops_on(self.form).backend_of(self.spec.name, self.device) if self.function is None else OUTSIDE

    def steps(self, dtypes: Sequence[torch.dtype], shape: tuple[int, ...] | None = None) -> list[Step]:
        if self.calls:
            families = [
                recorded_family(self.spec, name, one) for name, one in self.calls.items() if one.dtype in dtypes
            ]
        else:
            families = [family for dtype in dtypes for family in families_of(self.spec, dtype, shape)]
        steps = [Step(family, case, self._reason_to_skip(family, case)) for family in families for case in family.cases]
        return steps + (side_stream_step(steps) if self.device.type == "cuda" else [])

    def spare_the_compiler(self, steps: Sequence[Step]) -> list[Step]:
        """Skip all but a few compiled cases of an outside function: tracing a Python loop is slow in any precision."""
        traced = [step for step in steps if is_compiled(step.case) and not step.skip and self.function is not None]
        spared = {step.case.name for step in traced[_TRACED_OUTSIDE_CASES:]}
        reason = f"only {_TRACED_OUTSIDE_CASES} cases are compiled; --case runs any other"
        return [replace(step, skip=reason) if step.case.name in spared else step for step in steps]

    def _reason_to_skip(self, family: CaseFamily, case: Case) -> str | None:
        if self.adapter is not None:
            if reason := self.adapter.cannot_take(case.template):
                return reason
            if is_empty(case):
                return "an outside function gets no empty tensors"
        if case.scope == "house" and not self.strict:
            return "it goes beyond the op's usual calls" + "; --strict runs it" * self.spec.strict
        if INTERPRETING and self.backend in (TRITON, OUTSIDE) and family.dtype == torch.bfloat16:
            return "Triton's interpreter computes bf16 wrongly"
        return "needs a GPU" if case.needs_gpu and self.device.type != "cuda" else None

    def skipped(self, step: Step, reason: str) -> Verdict:
        return Verdict(self.spec.name, step.case.name, step.case.kinds, describe(step.case.template), "skipped", reason)

    def judge(self, step: Step, options: TrialOptions) -> Verdict:
        needed = step.case.gpu_bytes * (self.device.type == "cuda")
        if needed and torch.cuda.mem_get_info(self.device)[0] < needed:
            return self.skipped(step, f"needs {needed / 2**30:.0f} GiB of free GPU memory")
        ops = self._serving(step)
        function = self.adapter or getattr(ops, self.spec.name)
        try:
            verdict = judge_with_retries(
                self.spec, step.case, function, self.device, replace(options, strict=self.strict)
            )
        except Unjudged as why:  # a case's made-up offsets or mask, on which a library promises nothing
            return self.skipped(step, str(why))
        except torch.OutOfMemoryError:
            return self.skipped(step, "ran out of GPU memory; try fewer --jobs")
        return replace(verdict, backend=OUTSIDE if self.adapter else ops.backend_of(self.spec.name, self.device))

    def _serving(self, step: Step) -> FastOps:
        """Return the ops for a step. `fast` on a CPU compiles only each op's first cases: all would take an hour."""
        if self.form != "fast" or self.backend != COMPILED:
            return fast_ops_on(self.form)
        first = self._first_family.cases[:_CASES_THROUGH_INDUCTOR]
        return fast.compiled if any(case.name == step.case.name for case in first) else fast.uncompiled

    @cached_property
    def _first_family(self) -> CaseFamily:
        return next(families_of(self.spec, torch.float32))
