"""`twinops compare`."""

import io
import itertools
import math
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from twinops import launcher
from twinops.cli import options
from twinops.cli.settings import settings_from
from twinops.errors import UsageError

if TYPE_CHECKING:
    from twinops.train import LoopConfig, Recipe, StepResult
    from twinops.train.compare.layouts import Compared
    from twinops.train.parallel.ranks import Ranks

_GRADIENT = "the gradient of "


def compare(
    config: Annotated[str | None, Argument(metavar="[PRESET or FILE.toml]", help="As for train.")] = None,
    ops: Annotated[
        list[str] | None, Option(help="Twice, for the two choices. The second is reference, if it is left out.")
    ] = None,
    steps: Annotated[int, Option(min=1, help="How many of the run's first steps are taken.")] = 3,
    data: options.Data = None,
    weight: options.Weight = None,
    tokenizer: options.Tokenizer = None,
    model: Annotated[str | None, Option(help="Start from this model folder, run or checkpoint.")] = None,
    batch_size: options.BatchSize = None,
    sequence_length: options.SequenceLength = None,
    seed: options.Seed = None,
    device: options.Device = None,
    capture: Annotated[Path | None, Option(metavar="FILE", help="Save the call on which they diverge here.")] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
    micro_batch_size: options.MicroBatchSize = None,
    optimizer: options.Optimizer = None,
    replicate: options.Replicate = None,
    shard: options.Shard = None,
    sequence_parallel: options.SequenceParallel = None,
    tensor_parallel: options.TensorParallel = None,
    offload: options.Offload = None,
    data_format: options.Format = None,
    text_column: options.TextColumn = None,
) -> None:
    """Take the same steps under two choices of ops, or in a layout and one process, and name where they diverge."""
    from twinops.train.launch import plan
    from twinops.train.parallel.layout import Layout, min_world_size
    from twinops.train.parallel.ranks import Ranks, run_on_ranks

    flags: dict[str, object] = {"data.path": data, "data.weights": weight, "data.tokenizer": tokenizer}
    flags |= {"data.sequence_length": sequence_length, "data.format": data_format, "data.text_column": text_column}
    others = {"start_from": model, "batch_size": batch_size, "seed": seed, "device": device}
    layout = options.layout_flags(replicate, shard, sequence_parallel, tensor_parallel, offload=offload)
    layout |= {"micro_batch_size": micro_batch_size, "optimizer.name": optimizer}
    settings = settings_from(config, flags | others | layout, assignments or [], None)
    if settings.branch_from is not None:
        raise UsageError(
            "compare starts at step 1, and cannot branch. To compare on the checkpoint's weights, "
            f"add --set branch_from=none --model {settings.branch_from}"
        )
    if settings.precision == "fp8":
        raise UsageError("FP8's rounding would hide what compare looks for: add --set precision=bf16")
    needed, started = min_world_size(settings.parallel), launcher.world_size()
    if needed == started == 1 and not settings.parallel.fsdp:
        return _compare_ops(*plan(settings), ops, steps, capture)

    if capture is not None or len(ops or ()) > 1:
        raise UsageError("compare takes a layout, or else two choices of --ops and a --capture, and not both")
    settings = replace(settings, ops=ops[0]) if ops else settings
    if started == 1 < needed:
        Layout.of(plan(settings)[0], needed)
        raise typer.Exit(run_on_ranks(sys.argv[1:], needed))
    with Ranks.join(settings.parallel.timeout).watched() as ranks:
        agree = _compare_layout(*plan(settings), ranks, steps)
    raise typer.Exit(0 if agree else 1)


def _speaking_once(open_recipe: Callable[[], "Recipe"]) -> Callable[[], "Recipe"]:
    """Let only the first side of a comparison say what it read, since both read the same."""
    sides = itertools.count()

    def open_side() -> "Recipe":
        with redirect_stdout(io.StringIO()) if next(sides) else nullcontext():
            return open_recipe()

    return open_side


def _compare_layout(settings: "LoopConfig", open_recipe: Callable[[], "Recipe"], ranks: "Ranks", steps: int) -> bool:
    from twinops.train.compare.differences import TOLERANCE
    from twinops.train.compare.layouts import LayoutComparison
    from twinops.train.parallel.layout import Layout
    from twinops.train.reporting.display import Display

    say, layout = Display().say, Layout.of(settings, ranks.size)
    comparison, taken = LayoutComparison(settings, _speaking_once(open_recipe), ranks), []
    say(f"{layout} | one process")
    for compared in comparison.steps(steps):
        worst, divergence = compared.worst, compared.divergence
        taken.append(compared)
        if compared.results is not None:
            why = f", where rounding explains {worst.allowed:.1e}" * (TOLERANCE < worst.error <= worst.allowed)
            why += f", over {worst.passes} passes" * (worst.passes > 1)
            say(f"step {compared.step}  {_side_by_side(*compared.results)}  gradients within {worst.error:.1e}{why}")
        if divergence is not None:
            when = f"{'on' if compared.results else 'after'} step {compared.step}" if compared.step else "at the start"
            say(f"they diverge {when}, at {divergence.what}")
            whole = "size" if compared.results else "update"
            how = f"{divergence.error:.3g} of its {whole}, most on rank {divergence.rank}"
            ratio = f"; its norm is {divergence.ratio:.4g} times the one process's" * math.isfinite(divergence.ratio)
            say(f"  it is off by {how}, where {divergence.allowed:.2g} is allowed{ratio}")
            return False
    with ranks.together():
        _print_summary(say, taken, steps)
    return True


def _print_summary(say: Callable[[str], None], taken: list["Compared"], steps: int) -> None:
    """Print the summary. A tensor that is inconclusive on any step is not among those that agree."""
    from twinops.train.compare.differences import FAULT

    found = [(compared.step, one) for compared in taken if compared.results for one in compared.found]
    unsure: dict[str, dict[int, None]] = {}
    for step, one in found:
        if one.is_inconclusive:
            unsure.setdefault(one.what, {})[step] = None
    sure = [one for _, one in found if one.what not in unsure]
    if unsure and not any(one.what.startswith(_GRADIENT) and one.resolution for one in sure):
        raise UsageError(f"no gradient could be judged: rounding could hide a fault of {FAULT:.0%} in each")

    count = len({one.what for one in sure})
    weights = max(compared.worst.error for compared in taken if not compared.results)
    within = f"gradients within {max(one.error for one in sure):.1e}, weights within {weights:.1e} of an update"
    which = f" on {count} of {count + len(unsure)} tensors" * bool(unsure)
    say(f"they agree over {steps} steps{which}: {within}")
    smallest = [one.resolution for one in sure if one.resolution] or [0.0]
    most, half = (f"{100 * size:.3g}%" for size in (max(smallest), median(smallest)))
    say(f"  a fault of {most} in any of these would have shown, and of {half} in half of them")
    if unsure:
        verb = "is" if len(unsure) == 1 else "are"
        say(f"{len(unsure)} {verb} inconclusive, since rounding could hide a fault of {FAULT:.0%}:")
    for what, its in unsure.items():
        say(f"  {what.removeprefix(_GRADIENT)}, on step{'s' * (len(its) > 1)} {', '.join(map(str, its))}")


def _side_by_side(ours: "StepResult", theirs: "StepResult") -> str:
    return "  ".join(f"{key} {ours.scalars[key]:.6g} | {theirs.scalars[key]:.6g}" for key in ("loss", "grad_norm"))


def _compare_ops(
    settings: "LoopConfig", open_recipe: Callable[[], "Recipe"], ops: list[str] | None, steps: int, capture: Path | None
) -> None:
    from twinops.devices import pick_device
    from twinops.ops import describe_choice, describe_idle
    from twinops.parity.environment import describe_environment
    from twinops.parity.guard.capture import how_to_replay
    from twinops.train.compare.ops import Comparison
    from twinops.train.reporting.display import Display

    first, second, *rest = [*(ops or [settings.ops]), "reference"]
    where = pick_device(settings.device)
    if len(rest) > 1:
        raise UsageError("compare takes --ops at most twice")
    if describe_choice(first, where) == describe_choice(second, where):
        raise UsageError(f"--ops {first} and --ops {second} run the same code on {where}: give two that differ")
    options.require_writable("--capture", capture)

    say, comparison = Display().say, Comparison(settings, _speaking_once(open_recipe), (first, second))
    say(f"--ops {first} | --ops {second}")
    for ours, theirs, divergence in comparison.steps(steps):
        say(f"step {ours.step}  {_side_by_side(ours, theirs)}")
        if divergence is not None:
            op, facts = divergence.capture.op, divergence.capture.facts
            say(f"they diverge on step {ours.step}, at {op} in {facts['layer']}, {facts['pass']}")
            say(f"  under --ops {divergence.choice}, {divergence.reason}")
            if capture is not None:
                backend = describe_choice(divergence.choice, where)[op]
                facts = facts | {"step": ours.step, "environment": describe_environment(where, backend)}
                replace(divergence.capture, facts=facts).save(capture)
                say(f"  to reproduce it: {how_to_replay(capture, backend)}")
            raise typer.Exit(1)
    for line in dict.fromkeys(x for one in (first, second) for x in describe_idle(one, where, comparison.judge.called)):
        say(line)
    calls, unsure = comparison.judge.calls, comparison.judge.unsure
    if calls == unsure:
        raise UsageError(
            "no call could be judged: the model uses no op on which the two choices differ"
            if not calls
            else "no call could be judged: rounding or overflow swamps them all"
        )
    say(f"they agree within rounding on {calls - unsure} calls" + f"; {unsure} more are inconclusive" * bool(unsure))
