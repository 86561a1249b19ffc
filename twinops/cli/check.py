"""`twinops check`."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from twinops.cli.options import chosen, require_writable
from twinops.errors import UsageError


def check(
    context: typer.Context,
    ops: Annotated[list[str] | None, Argument(metavar="[OP]...", help="By default, all of twinops' own.")] = None,
    impl: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="Judge this function as OP. FILE.py:FUNCTION works too.")
    ] = None,
    dtype: Annotated[list[str] | None, Option(help="fp32, bf16 or fp16. By default, all three.")] = None,
    quick: Annotated[bool, Option("--quick", help="A few cases of each kind of fault, in fp32 and bf16.")] = False,
    shape: Annotated[str | None, Option(metavar="N,N,...", help="Check at this one shape, such as 2,300,4,64.")] = None,
    seed: Annotated[int, Option(help="Decides the inputs.")] = 0,
    case: Annotated[str | None, Option(metavar="NAME", help="Only the cases whose names hold this.")] = None,
    cut: Annotated[str | None, Option(metavar="AXIS=A:B,...", help="Run a part of one --case.")] = None,
    strict: Annotated[bool, Option("--strict", help="Hold --impl to the rules for twinops' own ops.")] = False,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="After this, a pass has hung.")] = None,
    form: Annotated[str, Option(help="Our own backend: fast, compiled, uncompiled or triton.")] = "fast",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    jobs: Annotated[int | None, Option(min=1, help="Processes that share the cases.")] = None,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write every verdict here.")] = None,
    html_path: Annotated[Path | None, Option("--html", metavar="FILE", help="Write them as one page.")] = None,
    folder: Annotated[
        Path | None, Option("--from", metavar="FOLDER", help="Check at the shapes, strides and dtypes of this run.")
    ] = None,
    sanitize: Annotated[bool, Option("--sanitize", help="Run the cases under compute-sanitizer.")] = False,
    in_process: Annotated[bool, Option("--in-process", hidden=True)] = False,
) -> None:
    """Compare the fast ops, or your own function, with the references: forward and backward, on hard cases."""
    from twinops.ops import fast_backends
    from twinops.outside import load_function
    from twinops.parity import SPECS
    from twinops.parity.check.api import Options, recorded_subjects, run_check, subject_for
    from twinops.parity.check.plan import DTYPES
    from twinops.parity.check.report import safe_text
    from twinops.parity.check.sweep import run_sanitized
    from twinops.parity.judge.axes import parse_cuts

    names = list(dict.fromkeys(ops or SPECS))
    for name in names:
        chosen("backend", [form], fast_backends(name))
    for flag, value in (("--impl", impl), ("--shape", shape), ("--case", case)):
        if value is not None and len(names) != 1:
            raise UsageError(f"{flag} needs exactly one OP, as in: twinops check rms_norm {flag} ...")
    if folder is not None and shape is not None:
        raise UsageError("--from and --shape both choose the shapes: give one")
    if sanitize and (jobs, timeout) != (None, None):
        raise UsageError("--sanitize runs the cases in one process, so it takes no --jobs or --timeout")
    if impl is not None and form != "fast":
        raise UsageError("--form is for twinops' own ops, and cannot go with --impl")
    words = dtype and [word.strip() for one in dtype for word in one.split(",")]
    dtypes = [DTYPES[name] for name in chosen("dtype", words, DTYPES)] if words else []
    cuts = parse_cuts(cut) if cut else {}
    options = Options(
        dtypes=dtypes,
        quick=quick,
        shape=_sizes(shape),
        seed=seed,
        case=case,
        cuts=cuts,
        timeout=timeout,
        jobs=0 if in_process else jobs,
        folder=folder,
    )
    require_writable("--json", json_path)
    require_writable("--html", html_path)
    function = None if impl is None else load_function(impl)  # its module may register the op
    subject_of = partial(subject_for, function=function, source=impl, device=device, strict=strict, form=form)
    subjects = list(map(subject_of, names)) if folder is None else recorded_subjects(folder, ops or (), subject_of)
    if sanitize:
        if subjects[0].device.type != "cuda":
            raise UsageError(f"--sanitize needs an NVIDIA GPU, and the check would run on {subjects[0].device}")
        raise typer.Exit(run_sanitized([*_flags(context), "--", *(ops or ())]))

    console = Console()
    bar_console = Console(quiet=not console.is_terminal)  # in older versions of rich a disabled bar prints a blank line
    with Progress(console=bar_console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("checking", total=None)
        report = run_check(subjects, options, lambda done, total: progress.update(task, completed=done, total=total))
    if json_path is not None:
        report.write_json(json_path)
    if html_path is not None:
        report.write_html(html_path)
    facts = report.environment
    console.print(safe_text(", ".join(f"{key} {facts[key]}" for key in ("device", "torch", "triton") if key in facts)))
    report.show(console)
    if report.failures:
        raise typer.Exit(1)
    if not report.passed:
        raise UsageError(f"no case could be judged for {', '.join(report.unjudged)}")


def _flags(context: typer.Context) -> Iterator[str]:
    """Yield the command's flags again, but for --sanitize."""
    for parameter in context.command.params:
        flag, given = parameter.opts[0], context.params[str(parameter.name)]
        if flag.startswith("--") and flag != "--sanitize":
            for value in given if isinstance(given, list | tuple) else [given]:
                if value is not None and value is not False:
                    yield flag if value is True else f"{flag}={value}"


def _sizes(shape: str | None) -> tuple[int, ...] | None:
    if shape is None:
        return None
    words = re.split(r"\s*[,x\u00d7]\s*|\s+", shape.strip("()[] ,"))
    if not all(re.fullmatch("[0-9]{1,9}", word) for word in words):
        raise UsageError(f"--shape must be sizes such as 2,300,4,64, got {shape!r}")
    return tuple(map(int, words))
