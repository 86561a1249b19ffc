"""From a `TrainConfig` to a running loop: what a starting model or an earlier checkpoint decides."""

from dataclasses import replace
from pathlib import Path

from twinops.errors import UsageError
from twinops.models.folders import read_config
from twinops.train.checkpoints import list_checkpoints
from twinops.train.config import TrainConfig
from twinops.train.data.byte_tokenizer import TOKENIZER
from twinops.train.loop import Outcome, run_recipe
from twinops.train.recipes.language_model import LanguageModelRecipe
from twinops.train.run_folder import RunFolder
from twinops.train.runs import model_folder
from twinops.train.settings import override

__all__ = ["train"]


def train(
    config: TrainConfig, out: str | Path | None = None, *, resume: bool = False, started: float | None = None
) -> Outcome:
    """Train into `out`, or into a fresh folder under runs/, as `twinops train` does."""
    out = None if out is None else Path(out)
    checkpoints = list_checkpoints(RunFolder(out).checkpoints) if out and resume else []
    stored = stored_config(out) if out and checkpoints else None
    tokenizer = config.data.tokenizer
    if stored is not None:
        # The checkpoint stands in for a starting model and a tokenizer that may be gone by now.
        if config.start_from is not None and config.start_from == stored.start_from:
            config = replace(config, model=stored.model)
        if tokenizer == stored.data.tokenizer and (tokenizer or stored.start_from):
            tokenizer = str(checkpoints[-1].absolute())
    else:
        started_from = with_starting_model(config)
        config, tokenizer = replace(config, model=started_from.model), started_from.data.tokenizer
    for_recipe = replace(config, data=replace(config.data, tokenizer=tokenizer))
    return run_recipe(config, lambda: LanguageModelRecipe(for_recipe), out, resume=resume, started=started)


def with_starting_model(config: TrainConfig) -> TrainConfig:
    """With the sizes of `start_from`, and its tokenizer unless another is given."""
    if config.start_from is None:
        return config
    folder, data = model_folder(config.start_from), config.data
    if data.tokenizer is None and (folder / TOKENIZER).is_file():
        data = replace(data, tokenizer=str(folder.absolute()))
    return replace(config, model=read_config(folder), data=data)


def stored_config(out: Path) -> TrainConfig | None:
    """The settings of the run in `out`, or None if it holds none."""
    run = RunFolder(out)
    if (record := run.read_record()) is None:
        return None
    try:
        return override(TrainConfig(), record.config)
    except UsageError as error:
        raise UsageError(f"{run.record}: {error}") from error
