"""`twinops check`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress
from rich.text import Text
from typer import Argument, Option

from twinops.cli.options import chosen, require_writable
from twinops.errors import UsageError
from twinops.files import write_atomically


def check(
    ops: Annotated[list[str] | None, Argument(metavar="[OP]...", help="By default, all of them.")] = None,
    dtype: Annotated[list[str] | None, Option(help="fp32, bf16 or fp16. By default, all three.")] = None,
    form: Annotated[str, Option(help="fast, compiled or uncompiled.")] = "fast",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    jobs: Annotated[int, Option(min=1, help="Processes that share the cases.")] = 1,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write every verdict here.")] = None,
) -> None:
    """Compare the fast ops with their references, forward and backward, on hard cases."""
    from twinops.devices import pick_device
    from twinops.parity import SPECS, report, sweep
    from twinops.parity.environment import describe_environment

    dtypes = [sweep.DTYPES[name] for name in chosen("dtype", dtype, sweep.DTYPES)]
    families = sweep.families(chosen("op", ops, SPECS), dtypes)
    chosen("form", [form], sweep.FORMS)
    require_writable("--json", json_path)
    where, console = pick_device(device), Console()
    environment = describe_environment(where, sweep.FORMS[form].backend(where))
    console.print(
        Text(", ".join(f"{key} {environment[key]}" for key in ("device", "torch", "triton") if key in environment))
    )

    verdicts = []
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("checking", total=sum(len(family.cases()) for family in families))
        for batch in sweep.sweep(families, form, where, jobs):
            verdicts += batch
            progress.advance(task, len(batch))
    order = {(family.op, case.name): None for family in families for case in family.cases()}
    places = {key: place for place, key in enumerate(order)}
    verdicts.sort(key=lambda verdict: places.get((verdict.op, verdict.case), len(places)))

    report.show(verdicts, console)
    if json_path is not None:
        write_atomically(json_path, json.dumps(report.report(verdicts, environment), indent=1) + "\n")
    counts = report.count(verdicts)
    if counts["fail"]:
        raise typer.Exit(1)
    if not counts["pass"]:
        raise UsageError("no case could be judged")
