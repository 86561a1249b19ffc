"""`twinops import-flags`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from twinops.cli.options import require_writable
from twinops.errors import UsageError
from twinops.terminal import say

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def import_flags(
    context: typer.Context,
    out: Annotated[Path | None, Option(metavar="FILE.toml", help="A new file. By default, it is printed.")] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out a flag, or a YAML key and all below it. Repeatable.")
    ] = None,
) -> None:
    """Turn a FastVideo launch script, YAML config or command into a config for train, or a command for prepare.

    The script is never run. After the file, NAME=VALUE sets a variable, and FastVideo's flags override the file's.
    """
    from twinops.files import write_atomically
    from twinops.train.settings import to_toml
    from twinops.train.video.fastvideo.sources import convert

    if not context.args:
        raise UsageError("give a launch script, a YAML config, or FastVideo's flags")
    if out is not None and out.exists():
        raise UsageError(f"{out} exists, and is never overwritten: choose another --out")
    imported = convert(context.args, drop or [])
    require_writable("--out", out)
    if out is not None:
        write_atomically(out, to_toml(imported.table))
    elif imported.clips is None:
        print(to_toml(imported.table), end="")

    for title, lines in (("converted:", imported.converted), ("no effect:", imported.no_effect), ("dropped:", drop)):
        if lines:
            say("\n  ".join([title, *lines]), error=True)
    each = next(count for count in range(8, 0, -1) if imported.ranks % count == 0)
    nodes = ["--nnodes", str(imported.ranks // each)] * (imported.ranks > each)
    launcher = ["torchrun", *nodes, "--nproc-per-node", str(each), "-m"] * (imported.ranks > 1) + ["twinops"]
    folder = ["--out", imported.out] if imported.out else []
    if imported.clips is None:
        say(f"to train: {shlex.join([*launcher, 'train', str(out or 'FILE.toml'), *folder])}", error=True)
    else:
        config = [str(out)] if out else _as_flags(imported.table)
        say(shlex.join([*launcher, "prepare", *config, "--data", imported.clips, *folder]))


def _as_flags(table: dict[str, Any]) -> list[str]:
    sizes = [word for name, value in table["data"].items() for word in (f"--{name}", f"{value:g}")]
    negative = ["--set", f"negative_prompt={table['negative_prompt']}"] if "negative_prompt" in table else []
    return [table["preset"], "--model", table["start_from"], *sizes, *negative]
