"""The config of a command: a preset, a file, a resumed run or a checkpoint, with the flags laid over it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from twinops import launcher
from twinops.cli import options
from twinops.cli.options import SIZES
from twinops.errors import UsageError


def settings_from(
    name: str | None, flags: dict[str, Any], assignments: list[str], resumed: Path | None, **defaults: Any
) -> Any:
    """Return the named config, or else the resumed run's, the parent's or the default preset, with the flags applied.

    `flags` are by their keys. "data.path" may be a list, and "data.weights" then has a number for each.
    `defaults` replace a preset's settings, but not a file's or an earlier run's.
    """
    from twinops.train.config import require_one_way_to_keep
    from twinops.train.parallel.layout import fit_layout
    from twinops.train.presets import DEFAULT_PRESET
    from twinops.train.registry import find_recipe
    from twinops.train.settings import flatten, nest, parse_assignment, to_table

    pairs = [parse_assignment(text) for text in assignments]
    options.report_repeats(key for key, _ in pairs)
    changes = dict(pairs)
    given = {key: value for key, value in flags.items() if value not in (None, [])}
    base, is_inherited = _base(name, resumed, changes | given, defaults)
    given = _with_sources(given, to_table(base))
    if twice := changes.keys() & given.keys():
        raise UsageError(f"{min(twice)} is given both by its flag and by --set")
    for key in sorted(given.keys() - flatten(to_table(base)).keys()):
        raise UsageError(
            f"a flag sets {key}, which {name or resumed or base.branch_from or DEFAULT_PRESET} does not have: "
            "is it the right preset?"
        )
    if is_laid_out := not (changes | given).keys().isdisjoint(SIZES):  # the sizes only make sense together
        base = replace(base, parallel=replace(base.parallel, replicate=None, shard=None, sequence=1, tensor=1))
    table = nest(changes | given)
    config = find_recipe(to_table(base)).with_flags(base, table)
    if is_inherited and not is_laid_out:
        config = replace(config, parallel=fit_layout(config, launcher.world_size()))
    settings = flatten(to_table(config))
    require_one_way_to_keep(config, table, "--memory-budget")
    if "attention.sparsity" in given and settings["attention.kind"] != "vsa":
        raise UsageError("--sparsity is for VSA: add --attention vsa")
    if lora := settings.get("lora.start_from") or settings.get("lora.start_from_2"):
        for key in sorted({"lora.rank", "lora.targets"} & (changes | given).keys()):
            raise UsageError(f"{key} comes from {lora}, so a flag cannot change it")
    if settings.get("start_from") is not None and "model" in table:
        raise UsageError(f"the model's settings come from {config.start_from}, so --set cannot change them")
    return config


def _base(
    name: str | None, resumed: Path | None, changes: dict[str, Any], defaults: dict[str, Any]
) -> tuple[Any, bool]:
    """Return the config that the flags apply to, and whether it is an earlier run's as it was stored."""
    from twinops.train.config import LoopConfig
    from twinops.train.launch import stored_config
    from twinops.train.presets import DEFAULT_PRESET, branch_config, resolve, resolve_over
    from twinops.train.settings import override

    parent = override(LoopConfig(), {"branch_from": changes.get("branch_from")}).branch_from

    def inherited(named_in_file: Path | None) -> Any:
        # A branch that has begun needs its parent no more.
        checkpoint = parent or named_in_file
        return checkpoint and ((resumed and stored_config(resumed)) or branch_config(checkpoint))

    if name is not None:
        return resolve_over(name, inherited, **defaults), False
    if base := (resumed and stored_config(resumed)) or inherited(None):
        return base, True
    if resumed and not changes:
        raise UsageError(f"{resumed} holds no run to resume: give the settings again, or leave out --resume")
    return replace(resolve(DEFAULT_PRESET), **defaults), False


def _with_sources(given: dict[str, Any], base: dict[str, Any]) -> dict[str, Any]:
    """Return the flags with every --data and --weight as one path, or as the sources of a mixture."""
    given = dict(given)
    paths, weights = given.pop("data.path", []), given.pop("data.weights", [])
    paths = paths if isinstance(paths, list) else [paths]
    if len(paths) < 2 and not weights:
        return given | ({"data.path": paths[0]} if paths else {})
    if "sources" not in base.get("data", {}):
        flag = "--weight" if weights else f"--data is given {len(paths)} times, which"
        raise UsageError(f"{flag} is for a mixture of texts. For clips, give a folder that holds them all, or links")
    # A source that is named again keeps its name and how it is read.
    known = {Path(one["path"]).absolute(): one | {"weight": None} for one in base["data"]["sources"]}
    sources = [known.get(path.absolute(), {"path": path}) for path in paths] or base["data"]["sources"]
    if weights and len(weights) != len(sources):
        raise UsageError(f"give one --weight for each --data, in order: {len(sources)}, and not {len(weights)}")
    if weights:
        sources = [source | {"weight": weight} for source, weight in zip(sources, weights, strict=True)]
    return given | {"data.sources": sources}
