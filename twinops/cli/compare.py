"""`twinops compare`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from twinops.cli.options import require_writable
from twinops.cli.train import settings_from
from twinops.errors import UsageError


def compare(
    config: Annotated[str | None, Argument(metavar="[PRESET or FILE.toml]", help="As for train.")] = None,
    ops: Annotated[
        list[str] | None, Option(help="Twice, for the two choices. The second is reference, if it is left out.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="How many of the run's first steps are taken.")] = 3,
    data: Annotated[Path | None, Option(help="Raw text or clips, or a folder from `twinops prepare`.")] = None,
    tokenizer: Annotated[str | None, Option(help="For raw text: bytes, a path, or a Hugging Face name.")] = None,
    model: Annotated[str | None, Option(help="Start from this model folder, run or checkpoint.")] = None,
    batch_size: Annotated[int | None, Option(help="Samples in one step.")] = None,
    sequence_length: Annotated[int | None, Option(help="Tokens in one sample.")] = None,
    seed: Annotated[int | None, Option(help="Decides the initial weights and the order of the data.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    capture: Annotated[Path | None, Option(metavar="FILE", help="Save the call on which they part here.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
) -> None:
    """Take the same steps under two choices of ops, and name the first call on which they part."""
    from twinops.devices import pick_device
    from twinops.ops import describe_choice
    from twinops.parity.environment import describe_environment
    from twinops.train.comparison import Comparison
    from twinops.train.display import Display
    from twinops.train.launch import plan

    flags = {"data.path": data, "data.tokenizer": tokenizer, "data.sequence_length": sequence_length}
    others = {"start_from": model, "batch_size": batch_size, "seed": seed, "device": device}
    settings, open_recipe = plan(settings_from(config, flags | others, assignments or [], None))
    first, second, *rest = [*(ops or [settings.ops]), "reference"]
    where = pick_device(settings.device)
    if len(rest) > 1:
        raise UsageError("compare takes --ops at most twice")
    if describe_choice(first, where) == describe_choice(second, where):
        raise UsageError(f"--ops {first} and --ops {second} run the same code on {where}: give two that differ")
    require_writable("--capture", capture)

    say, comparison = Display().say, Comparison(settings, open_recipe, (first, second))
    say(f"--ops {first} | --ops {second}")
    for ours, theirs, parting in comparison.steps(steps):
        pairs = (f"{key} {ours.scalars[key]:.6g} | {theirs.scalars[key]:.6g}" for key in ("loss", "grad_norm"))
        say(f"step {ours.step}  {'  '.join(pairs)}")
        if parting is not None:
            op, facts = parting.capture.op, parting.capture.facts
            say(f"they part on step {parting.step}, at {op} in {facts['layer']}, {facts['pass']}")
            say(f"  under --ops {parting.choice}, {parting.reason}")
            if capture is not None:
                environment = describe_environment(where, describe_choice(parting.choice, where)[op])
                replace(parting.capture, facts=facts | {"step": parting.step, "environment": environment}).save(capture)
                say(f"  to reproduce it: twinops replay {shlex.quote(str(capture))}")
            raise typer.Exit(1)
    calls, unsure = comparison.judge.calls, comparison.judge.unsure
    if calls == unsure:
        raise UsageError(
            "no call could be judged: the model uses no op on which the two choices differ"
            if not calls
            else "no call could be judged: rounding or overflow swamps them all"
        )
    say(f"they agree within rounding on {calls - unsure} calls" + f"; {unsure} more are inconclusive" * bool(unsure))
