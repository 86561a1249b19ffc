"""Start, resume or branch a run from its config."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.train.checkpoint.checkpoints import list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.config import LoopConfig
from twinops.train.loop import Outcome, run_recipe
from twinops.train.parallel.ranks import Ranks
from twinops.train.presets import branch_config, config_from
from twinops.train.recipe import Plan, Resumed
from twinops.train.registry import find_recipe
from twinops.train.settings import to_table

__all__ = ["train"]

_OTHER_KIND = "another kind of model"


def train(
    config: LoopConfig, out: str | Path | None = None, *, resume: bool = False, started: float | None = None
) -> Outcome:
    """Train into `out`, or into a fresh folder under runs/, as `twinops train` does."""
    out = None if out is None else Path(out)
    with Ranks.join(config.parallel.timeout).watched():
        config, open_recipe = plan(config, out if resume else None)
        return run_recipe(config, open_recipe, out, resume=resume, started=started)


def plan(config: LoopConfig, resumed: Path | None = None) -> Plan:
    """Find the config's recipe, and let it fill in what a starting model, a parent or the run in `resumed` decides."""
    checkpoints = list_checkpoints(RunFolder(resumed).checkpoints) if resumed else []
    stored = stored_config(resumed) if resumed and (checkpoints or config.branch_from) else None
    if config.branch_from and stored and stored.branch_from:
        # A command that is run again may name the parent's folder, whose latest checkpoint has moved on.
        is_same = stored.branch_from.is_relative_to(Path(config.branch_from).absolute())
        config = replace(config, branch_from=stored.branch_from) if is_same else config
    if checkpoints and stored:
        earlier, refusal = Resumed(stored, checkpoints[-1].absolute()), f"{resumed} holds a run of {_OTHER_KIND}"
        return _plan_after(config, earlier, f"{refusal}: give only --out and --resume")
    if config.branch_from:
        parent = branch_config(config.branch_from)
        config, earlier = replace(config, branch_from=parent.branch_from), Resumed(parent, parent.branch_from)
        return _plan_after(config, earlier, f"{parent.branch_from} is of {_OTHER_KIND} than the config")
    return find_recipe(to_table(config)).plan(config, None)


def _plan_after(config: LoopConfig, earlier: Resumed, refusal: str) -> Plan:
    settings, before = to_table(config), to_table(earlier.config)
    entry = find_recipe(settings)
    if before.get("family") != settings.get("family") or find_recipe(before).defaults != entry.defaults:
        raise UsageError(refusal)
    return entry.plan(config, earlier)


def stored_config(out: Path) -> Any:
    """Return the config of the run in `out`, or None if it holds no run."""
    run = RunFolder(out)
    if (record := run.read_record()) is None:
        return None
    try:
        return config_from(record.config)
    except UsageError as error:
        raise UsageError(f"{run.record}: {error}") from error
