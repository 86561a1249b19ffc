"""Choose the cases that a check runs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import NamedTuple

import torch

from twinops.errors import UsageError
from twinops.parity.check.recorded import RecordedCall
from twinops.parity.judge import probes
from twinops.parity.judge.cases import Case, Initializer, OpSpec, Template, dtype_name, repeated, tensor_specs
from twinops.parity.judge.fault_kinds import ALIASING, EMPTY, MAGNITUDE, MISCOMPILE, PRECISION, RACE, RAGGED, STRIDES
from twinops.parity.specs.common import memory_case

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_QUICK_CASES_PER_KIND = 3
_NUMERIC_KINDS = {MAGNITUDE, EMPTY, PRECISION}


class CaseFamily(NamedTuple):
    """Cases that share their compiled kernels, and so run in one process."""

    op: str
    dtype: torch.dtype
    name: str
    cases: tuple[Case, ...]

    @property
    def label(self) -> str:
        return f"{dtype_name(self.dtype)}, {self.name}"


def families_of(spec: OpSpec, dtype: torch.dtype, shape: tuple[int, ...] | None = None) -> Iterator[CaseFamily]:
    """Yield an op's families in one dtype, or the one family at `shape`. Case names start with the dtype and family."""
    groups = spec.families(dtype) if shape is None else {"x".join(map(str, shape)): _at_shape(spec, dtype, shape)}
    return (_family(spec, dtype, name, cases) for name, cases in groups.items() if cases)


def _family(spec: OpSpec, dtype: torch.dtype, name: str, cases: Sequence[Case]) -> CaseFamily:
    label = f"{dtype_name(dtype)}, {name}"
    return CaseFamily(spec.name, dtype, name, tuple(case.renamed(label) for case in _named_apart(cases)))


def recorded_family(spec: OpSpec, name: str, call: RecordedCall) -> CaseFamily:
    """Return the cases for `--from`: those of `--shape` on a run's call, and the call with the run's strides."""
    template, strides = call.template(), call.strides
    fills: dict[str, Initializer] = {}
    for tensor, steps in strides.items():
        for axis in (axis for axis, step in enumerate(steps) if step == 0):
            fills[tensor] = repeated(fills.get(tensor) or spec.fills(template).get(tensor, torch.clone), axis)
    as_it_was = Case("the run's strides", STRIDES, template, fills, probes=(probes.with_strides(strides),))
    usual, *others = _around(spec, template)
    cases = [usual, *[as_it_was] * bool(strides), *others, *spec.variations(template)]
    given = list(call.arguments)  # a kernel need not take the others
    cases = [replace(case, template={name: case.template[name] for name in given}) for case in cases]
    return _family(spec, call.dtype, name, cases)


def side_stream_step(steps: Sequence["Step"]) -> list["Step"]:
    """Return the first of these calls that must run, as a case on a side stream."""
    for step in steps:
        if not (step.skip or is_empty(step.case) or step.case.gpu_bytes) and step.case.scope == "core":
            name, checks = f"{step.family.label}: on a side stream", (probes.side_stream,)
            return [Step(step.family, replace(step.case, name=name, kinds=RACE, probes=checks, needs_gpu=True))]
    return []


def _named_apart(cases: Sequence[Case]) -> Iterator[Case]:
    """Number the cases that repeat a name. Verdicts go by name, so only one of them would run."""
    seen: Counter[str] = Counter()
    for case in cases:
        seen[case.name] += 1
        yield case if seen[case.name] == 1 else replace(case, name=f"{case.name} ({seen[case.name]})")


def _at_shape(spec: OpSpec, dtype: torch.dtype, shape: tuple[int, ...]) -> list[Case]:
    """Return the cases for `--shape`."""
    if spec.shaped is None:
        raise UsageError(f"--shape cannot be used with {spec.name}, whose spec has no `shaped`")
    try:
        if not shape or min(shape) < 1:
            raise ValueError("every size must be at least 1")
        template = spec.shaped(dtype, shape)
    except ValueError as error:
        raise UsageError(f"--shape {','.join(map(str, shape))} does not fit {spec.name}: {error}") from error
    return _around(spec, template)


def _around(spec: OpSpec, template: Template) -> list[Case]:
    """Return the cases of one call: usual values, each hostile case's values, memory and layouts."""
    values = [case for case in spec.hostile(template) if case.fills]
    return [
        Case("usual values", RAGGED | MISCOMPILE, template),
        *(
            Case(case.name, case.kinds, template, fills=case.fills, exact=case.exact, scope=case.scope)
            for case in values
        ),
        memory_case(template),
        Case("layouts", STRIDES | ALIASING, template, probes=(probes.layouts,)),
    ]


def is_empty(case: Case) -> bool:
    """Return whether one of the case's tensors has no elements."""
    return any(0 in tensor.shape for tensor in tensor_specs(case.template).values())


def is_compiled(case: Case) -> bool:
    """Return whether the case runs under torch.compile."""
    return probes.compiled in case.probes


@dataclass(frozen=True)
class Step:
    """One case of a check. It is run unless there is a reason to skip it."""

    family: CaseFamily
    case: Case
    skip: str | None = None


def no_cases(op: str, dtype: torch.dtype) -> Step:
    """Return a skipped step for a dtype in which a spec has no cases, so that the report lists that dtype."""
    case = Case(f"{dtype_name(dtype)}, no cases", "", {})
    return Step(CaseFamily(op, dtype, "no cases", (case,)), case, skip="the op's spec has no cases in this dtype")


def quick(steps: Sequence[Step]) -> list[Step]:
    """Keep, in each dtype, the first few cases of each kind of fault that can run and need no compiling.

    A dtype that has none keeps all of its cases as skipped, so that the report says why nothing ran in it.
    """
    seen: Counter[tuple[str, torch.dtype, str]] = Counter()
    kept = []
    for step in steps:
        kinds = [(step.family.op, step.family.dtype, kind) for kind in step.case.kinds.split() or [""]]
        is_slow = is_compiled(step.case) or step.case.needs_gpu
        if not (step.skip or is_slow) and any(seen[kind] < _QUICK_CASES_PER_KIND for kind in kinds):
            seen.update(kinds)
            kept.append(step)
    covered = {(step.family.op, step.family.dtype) for step in kept}
    others = (step for step in steps if (step.family.op, step.family.dtype) not in covered)
    return kept + [replace(step, skip=step.skip or "--quick leaves it out") for step in others]


def skip_redundant_on_cpu(steps: Sequence[Step]) -> list[Step]:
    """Skip what another dtype covers: fp16 differs from bf16 only numerically, and all dtypes trace alike."""

    def is_redundant(step: Step) -> bool:
        if step.family.dtype == torch.float16:
            return is_compiled(step.case) or not _NUMERIC_KINDS & set(step.case.kinds.split())
        return step.family.dtype == torch.bfloat16 and is_compiled(step.case)

    reason = "another precision covers it; on a CPU, --dtype runs it"
    return [replace(step, skip=reason) if not step.skip and is_redundant(step) else step for step in steps]


def named(steps: Sequence[Step], text: str) -> list[Step]:
    """Return the case of this name, or else those whose names contain it."""
    found = [step for step in steps if step.case.name == text] or [step for step in steps if text in step.case.name]
    if not found:
        nearest = get_close_matches(text, [step.case.name for step in steps], n=1)
        raise UsageError(f"no case is named {text!r}" + "".join(f" (did you mean {name!r}?)" for name in nearest))
    return found
