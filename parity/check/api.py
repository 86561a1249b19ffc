"""Run an op's sweep, shrink each failure, and give it a command that reproduces it."""

import os
import shlex
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from twinops.devices import pick_device
from twinops.errors import UsageError
from twinops.fast.backends import TORCH
from twinops.ops import REGISTERED
from twinops.outside import load_function, source_of
from twinops.parity.check import plan
from twinops.parity.check.plan import DTYPES, Step
from twinops.parity.check.recorded import RecordedCall, calls_in
from twinops.parity.check.report import Report
from twinops.parity.check.subject import Subject
from twinops.parity.check.sweep import Sweep
from twinops.parity.environment import describe_environment
from twinops.parity.judge.axes import Cuts, format_cuts, parse_cuts, shrink
from twinops.parity.judge.cases import OpSpec, dtype_name
from twinops.parity.judge.foreign import ForeignKernel
from twinops.parity.judge.trial import cut_case, outline
from twinops.parity.judge.verdicts import Verdict
from twinops.parity.registry import find_spec
from twinops.parity.specs import SPECS

_SECONDS_TO_SHRINK = 12.0
_SHRUNK_PER_OP = 3
_MAX_CPU_JOBS = 8


@dataclass(frozen=True)
class Options:
    """The flags of `twinops check` that choose the cases and say how they run."""

    dtypes: Sequence[torch.dtype] = ()
    quick: bool = False
    shape: tuple[int, ...] | None = None
    seed: int = 0
    case: str | None = None
    cuts: Cuts = field(default_factory=dict)
    timeout: float | None = None
    jobs: int | None = None  # 0 runs the cases in this process
    folder: Path | None = None  # of the run whose calls the subjects have


def check(
    op: str | OpSpec,
    function: Callable[..., Any] | str | None = None,
    *,
    dtypes: Sequence[torch.dtype | str] = (),
    device: torch.device | str = "auto",
    quick: bool = False,
    shape: Sequence[int] | None = None,
    seed: int = 0,
    case: str | None = None,
    cut: str | None = None,
    strict: bool = False,
    timeout: float | None = None,
    jobs: int | None = None,
    isolate: bool = True,
) -> Report:
    """Check `function`, or else twinops' own fast op, against the reference of `op`.

    The keywords are the flags of `twinops check`. With `isolate=False`, cases run in this process: a debugger works,
    but a crash or a hang ends the check.
    """
    source = function if isinstance(function, str) else None
    loaded = load_function(function) if isinstance(function, str) else function
    subject = subject_for(op, loaded, source, device=device, strict=strict)
    options = Options(
        dtypes=[_dtype(one) for one in ([dtypes] if isinstance(dtypes, str | torch.dtype) else dtypes)],
        quick=quick,
        shape=None if shape is None else tuple(shape),
        seed=seed,
        case=case,
        cuts=parse_cuts(cut) if cut else {},
        timeout=timeout,
        jobs=jobs if isolate else 0,
    )
    return run_check([subject], options)


def assert_parity(op: str | OpSpec, function: Callable[..., Any] | str | None = None, **options: Any) -> Report:
    """Run `check` in a test. Raise AssertionError with the report, unless the report has `passed`."""
    __tracebackhide__ = True
    report = check(op, function, **options)
    if not report.passed:
        problem = "parity failed" if report.failures else f"no case could be judged for {', '.join(report.unjudged)}"
        raise AssertionError(f"{problem}\n{report}")
    return report


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    if (name := dtype if isinstance(dtype, str) else dtype_name(dtype)) not in DTYPES:
        raise UsageError(f"unknown dtype {name!r}; choose from {', '.join(DTYPES)}")
    return DTYPES[name]


def subject_for(
    op: str | OpSpec,
    function: Callable[..., Any] | None,
    source: str | None,
    device: torch.device | str,
    strict: bool,
    form: str = "fast",
) -> Subject:
    """Return what a check judges: `function` as the op, or else its registered kernel or twinops' own."""
    spec = find_spec(op) if isinstance(op, str) else op
    if function is None and spec.name not in SPECS:
        if spec.name not in REGISTERED or (kernel := REGISTERED[spec.name].kernel) is None:
            raise UsageError(f"twinops has no {spec.name} of its own: give the function to check, with --impl")
        function = kernel.function
    if function is not None and not callable(function):
        raise UsageError(f"the function to check is a {type(function).__name__}, which cannot be called")
    return Subject(
        spec, pick_device(str(device)), function, source=source, form=form, strict=strict or function is None
    )


def recorded_subjects(folder: Path, ops: Sequence[str], subject_of: Callable[[str], Subject]) -> list[Subject]:
    """Return subjects with a run's calls of `ops`, or of all ops. `subject_of` gives an op's for the command's flags.

    Unless that is an outside function, each call goes to the kernel that the run made it of.
    """
    calls = calls_in(folder)
    if absent := [op for op in ops if op not in {call.op for call in calls}]:
        known = ", ".join(dict.fromkeys(call.op for call in calls))
        raise UsageError(f"--from: {folder} records no call of {absent[0]}, only of {known}")
    groups: dict[tuple[str, str | None], dict[str, RecordedCall]] = {}
    for number, call in enumerate(calls, 1):
        if call.op in ops or not ops:
            kept = call if subject_of(call.op).source is None else call.in_the_ops_terms()
            groups.setdefault((call.op, kept.kernel), {})[
                f"call {number}{f' of {kept.kernel}' * bool(kept.kernel)}"
            ] = kept
    subjects = []
    for (op, source), group in groups.items():
        subject = replace(subject_of(op), calls=group)
        if source is not None:
            subject = replace(subject, spec=(kernel := ForeignKernel(op, source)).spec, function=kernel)
        subjects.append(subject)
    return subjects


def choose_steps(subject: Subject, options: Options) -> list[Step]:
    """Return the cases that a check reports on, in order, each with any reason to skip it."""
    dtypes = options.dtypes or list(dict.fromkeys(call.dtype for call in subject.calls.values()))
    dtypes = dtypes or list(DTYPES.values())[: 2 if options.quick and not options.case else 3]
    steps: list[Step] = []
    for dtype in dtypes:
        steps += subject.steps([dtype], options.shape) or [plan.no_cases(subject.spec.name, dtype)]
    if options.case is not None:
        steps = plan.named(steps, options.case)
    elif options.quick:
        steps = plan.quick(steps)
    else:
        is_default_on_a_cpu = subject.device.type == "cpu" and not (options.dtypes or subject.calls)
        steps = subject.spare_the_compiler(plan.skip_redundant_on_cpu(steps) if is_default_on_a_cpu else steps)
    if options.cuts:
        if len(steps) != 1:
            raise UsageError("--cut needs --case with the whole name of one case")
        cut_case(subject.spec, steps[0].case, options.cuts)
    return steps


def _count_workers(options: Options, device: torch.device) -> int:
    if options.jobs != 0 and not hasattr(os, "fork"):
        warnings.warn(
            "Windows has no fork, so the cases run in this process: a crash or a hang ends the check, "
            "and --jobs and --timeout have no effect",
            stacklevel=1,
        )
        return 0
    if options.jobs is not None:
        return options.jobs
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, _MAX_CPU_JOBS) if device.type == "cpu" else 1


def run_check(
    subjects: Sequence[Subject], options: Options, progress: Callable[[int, int], None] = lambda done, total: None
) -> Report:
    """Check each subject, and return one report. `progress` is called with the numbers of cases done and in all."""
    if options.timeout is not None and not 0 < options.timeout < 10**6:
        raise UsageError(f"--timeout must be above 0 and below a million seconds, got {options.timeout}")
    if options.folder is not None and options.case is not None:
        subjects = _with_the_case(subjects, options.case)
    sweeps: list[dict[str, Subject]] = []  # a sweep knows its subjects by their ops
    for subject in subjects:
        if (sweep := next((one for one in sweeps if subject.spec.name not in one), None)) is None:
            sweeps.append(sweep := {})
        sweep[subject.spec.name] = subject
    reports = [_run_sweep(list(sweep.values()), options, progress) for sweep in sweeps]
    return replace(reports[0], verdicts=tuple(verdict for report in reports for verdict in report.verdicts))


def _with_the_case(subjects: Sequence[Subject], text: str) -> list[Subject]:
    """Return those of an op's kernels that have a case which `--case` names."""
    steps = [choose_steps(subject, Options()) for subject in subjects]
    named = {step.case.name for step in plan.named([step for some in steps for step in some], text)}
    return [one for one, some in zip(subjects, steps, strict=True) if any(step.case.name in named for step in some)]


def _run_sweep(subjects: Sequence[Subject], options: Options, progress: Callable[[int, int], None]) -> Report:
    device = subjects[0].device
    steps = {(step.family.op, step.case.name): step for one in subjects for step in choose_steps(one, options)}
    jobs = _count_workers(options, device)
    verdicts: dict[tuple[str, str], Verdict] = {}
    with Sweep(subjects, shape=options.shape, seed=options.seed, jobs=jobs, timeout=options.timeout) as sweep:
        for batch in sweep.run(list(steps.values()), options.cuts):
            verdicts |= {(verdict.op, verdict.case): verdict for verdict in batch}
            progress(len(verdicts), len(steps))
        for subject in subjects:
            failed = [key for key in steps if key[0] == subject.spec.name and verdicts[key].status == "fail"]
            explained = _explain(sweep, subject, options, [(steps[key], verdicts[key]) for key in failed])
            verdicts |= dict(zip(failed, explained, strict=True))
    environment = describe_environment(device, next((one.backend for one in subjects if one.backend != TORCH), TORCH))
    if subjects[0].function is not None and not isinstance(subjects[0].function, ForeignKernel):
        environment["function"] = subjects[0].source or getattr(subjects[0].function, "__qualname__", "a callable")
    required = tuple(map(dtype_name, options.dtypes))
    return Report(tuple(verdicts[key] for key in steps), environment | {"seed": str(options.seed)}, required)


def _explain(sweep: Sweep, subject: Subject, options: Options, failures: list[tuple[Step, Verdict]]) -> list[Verdict]:
    """Give each failure its command, and shrink the first of each of a few symptoms, within one time budget."""
    explained, symptoms, deadline = [], set[str](), time.monotonic() + _SECONDS_TO_SHRINK
    for step, verdict in failures:
        verdict = replace(verdict, command=_command(subject, options, step, options.cuts))
        seconds = deadline - time.monotonic()
        is_new = verdict.symptom not in symptoms and len(symptoms) < _SHRUNK_PER_OP
        if not options.cuts and is_new and seconds > 0:
            symptoms.add(verdict.symptom)
            verdict = _shrunk(sweep, subject, options, step, verdict, seconds)
        explained.append(verdict)
    return explained


def _shrunk(sweep: Sweep, subject: Subject, options: Options, step: Step, verdict: Verdict, seconds: float) -> Verdict:
    """Shrink a failure, and confirm it in a fresh process."""

    def fails(cuts: Cuts) -> bool:
        return sweep.judge(step, cuts).symptom == verdict.symptom

    found = shrink(subject.spec.axes, outline(subject.spec, step.case), fails, seconds)
    for cuts in (found, {}) if found else ({},):
        if (again := sweep.judge(step, cuts, fresh_process=True)).status == "fail":
            shrunk = f"{again.call}: {again.reason}" if cuts else ""
            return replace(verdict, shrunk=shrunk, command=_command(subject, options, step, cuts))
    reason = f"{verdict.reason} (it passes by itself, so it depends on chance or on earlier calls)"
    return replace(verdict, reason=reason, command=_command(subject, options, None, {}))


def _command(subject: Subject, options: Options, step: Step | None, cuts: Cuts) -> str:
    """Return the command or the Python call that runs `step` again, or the whole check if there is no step."""
    settings: dict[str, Any] = {
        "from": options.folder,
        "case": options.case if step is None else step.case.name,
        "cut": format_cuts(cuts),
        "dtypes": tuple(map(dtype_name, options.dtypes)) if step is None else (),  # a case's name has its own
        "shape": options.shape,
        "seed": options.seed,
        "device": subject.device.type,
        "timeout": options.timeout,
        "strict": subject.strict and subject.function is not None,
        "quick": options.quick and step is None,
    }
    settings = {key: value for key, value in settings.items() if value}
    source = subject.source or (None if options.folder else subject.function and source_of(subject.function))
    if subject.function is not None and source is None and options.folder is None:
        keywords = "".join(f", {key}={value!r}" for key, value in settings.items())
        return f"twinops.parity.check({subject.spec.name!r}, function{keywords})"
    words = ["twinops", "check", subject.spec.name]
    words += ["--impl", str(source)] if source else ["--form", subject.form] * (subject.form != "fast")
    for key, value in settings.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        flag = "--dtype" if key == "dtypes" else f"--{key}"
        words += [flag] if value is True else [flag, text]
    return shlex.join(words)
