"""Start or resume a run from its config."""

from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.train.checkpoint.checkpoints import list_checkpoints
from twinops.train.checkpoint.run_folder import RunFolder
from twinops.train.config import LoopConfig
from twinops.train.loop import Outcome, run_recipe
from twinops.train.parallel.ranks import Ranks
from twinops.train.presets import config_from
from twinops.train.recipe import Plan, Resumed
from twinops.train.registry import find_recipe
from twinops.train.settings import to_table

__all__ = ["train"]


def train(
    config: LoopConfig, out: str | Path | None = None, *, resume: bool = False, started: float | None = None
) -> Outcome:
    """Train into `out`, or into a fresh folder under runs/, as `twinops train` does."""
    out = None if out is None else Path(out)
    with Ranks.join(config.parallel.timeout).watched():
        config, open_recipe = plan(config, out if resume else None)
        return run_recipe(config, open_recipe, out, resume=resume, started=started)


def plan(config: LoopConfig, resumed: Path | None = None) -> Plan:
    """Find the config's recipe, and let it fill in what a starting model or the run in `resumed` decides."""
    settings = to_table(config)
    entry = find_recipe(settings)
    checkpoints = list_checkpoints(RunFolder(resumed).checkpoints) if resumed else []
    if not (resumed and checkpoints) or (stored := stored_config(resumed)) is None:
        return entry.plan(config, None)
    before = to_table(stored)
    if before.get("family") != settings.get("family") or find_recipe(before).defaults != entry.defaults:
        raise UsageError(f"{resumed} holds a run of another kind of model: give only --out and --resume")
    return entry.plan(config, Resumed(stored, checkpoints[-1].absolute()))


def stored_config(out: Path) -> Any:
    """Return the config of the run in `out`, or None if it holds no run."""
    run = RunFolder(out)
    if (record := run.read_record()) is None:
        return None
    try:
        return config_from(record.config)
    except UsageError as error:
        raise UsageError(f"{run.record}: {error}") from error
