"""`twinops replay`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from twinops.cli.options import chosen, require_writable
from twinops.errors import UsageError
from twinops.terminal import say


def replay(
    path: Annotated[Path, Argument(metavar="CAPTURE", help="A file from a run's captures folder.")],
    impl: Annotated[str | None, Option(metavar="MODULE:FUNCTION", help="Run this in place of the fast op.")] = None,
    form: Annotated[str, Option(help="Our own backend: fast, compiled, uncompiled or triton.")] = "fast",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    shrink: Annotated[bool, Option(help="Look for a small part of the call that fails alike.")] = True,
    out: Annotated[Path | None, Option(metavar="FILE", help="For the shrunk capture. By default, beside it.")] = None,
    html_path: Annotated[Path | None, Option("--html", metavar="FILE", help="Write the verdict as one page.")] = None,
) -> None:
    """Run a captured call again on the fast op and on its reference, and shrink it."""
    from twinops.ops import fast_backends
    from twinops.outside import load_function
    from twinops.parity.check.api import subject_for
    from twinops.parity.check.report import Report
    from twinops.parity.environment import describe_environment
    from twinops.parity.guard.capture import Capture
    from twinops.parity.guard.replay import Replay
    from twinops.parity.judge.foreign import ForeignKernel

    require_writable("--out", out)
    require_writable("--html", html_path)
    function = None if impl is None else load_function(impl)
    capture = Capture.load(path)
    chosen("backend", [form], fast_backends(capture.op))
    if out is not None and out.exists() and out.samefile(path):
        raise UsageError("--out names the capture itself: give another file")
    if (kernel := capture.kernel) is None:
        subject = subject_for(capture.op, function, impl, device, False, form)
    elif form != "fast":
        raise UsageError(f"--form is for twinops' own ops, and this is a call of {kernel.source}")
    else:  # --impl then stands for the captured function, and is called as that was
        kernel = ForeignKernel(capture.op, kernel.source if kernel.is_library else impl or kernel.source, function)
        capture = replace(capture, kernel=kernel)
        subject = subject_for(kernel.spec, kernel, impl, device, False)
    here, run = describe_environment(subject.device, subject.backend), Replay(capture, subject)
    for line in run.account(here):
        say(line)
    words = ["--impl", impl] if impl else ["--form", form] * (form != "fast")
    verdict = replace(run.verdict, command=shlex.join(["twinops", "replay", str(path), *words]))
    if (small := run.shrunk() if shrink else None) is not None:
        target = out or path.with_name(f"{path.stem}-shrunk.safetensors")
        verdict = replace(verdict, shrunk=f"{small.verdict.call}: {small.verdict.reason}")
        say(f"shrunk to {small.cuts}: {verdict.shrunk}")
        try:
            small.capture.save(target)
            say(f"reproduce: {shlex.join(['twinops', 'replay', str(target), *words])}")
        except OSError as error:
            say(f"{target} could not be written ({error}): choose another with --out")
    if shrink and run.goes_wrong and verdict.status == "fail":
        try:
            say(f"for a bug tracker: {run.bug_report(small, here).write(out or path) / 'report.md'}")
        except OSError as error:
            say(f"the bug report could not be written ({error}): choose another place with --out")
    if html_path is not None:
        Report((verdict,), here).write_html(html_path)
    if run.goes_wrong:
        raise typer.Exit(1)
    if (why := run.why_unjudged) is not None:
        raise UsageError(f"the call was not judged here: {why}")
