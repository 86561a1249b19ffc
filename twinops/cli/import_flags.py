"""`twinops import-flags`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from twinops.cli.options import require_writable
from twinops.errors import UsageError
from twinops.terminal import say

SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def import_flags(
    context: typer.Context,
    out: Annotated[Path | None, Option(metavar="FILE.toml", help="A new file. By default, it is printed.")] = None,
) -> None:
    """Turn a FastVideo launch script, or its flags, into a config for train. The script is never run."""
    from twinops.files import write_atomically
    from twinops.train.settings import to_toml
    from twinops.train.video.fastvideo.conversion import convert
    from twinops.train.video.fastvideo.script import read_command

    if not (words := context.args):
        raise UsageError("give a launch script, or FastVideo's flags")
    if out is not None and out.exists():
        raise UsageError(f"{out} exists, and is never overwritten: choose another --out")
    is_script = len(words) == 1 and not words[0].startswith("-")
    imported = convert(read_command(Path(words[0]).expanduser()) if is_script else words)
    require_writable("--out", out)
    if out is None:
        print(to_toml(imported.table), end="")
    else:
        write_atomically(out, to_toml(imported.table))

    each = next(count for count in range(8, 0, -1) if imported.ranks % count == 0)
    nodes = ["--nnodes", str(imported.ranks // each)] * (imported.ranks > each)
    launcher = ["torchrun", *nodes, "--nproc-per-node", str(each), "-m"] * (imported.ranks > 1) + ["twinops"]
    command = [*launcher, "train", str(out or "FILE.toml"), *(["--out", imported.out] if imported.out else [])]
    for title, lines in (("converted:", imported.converted), ("no effect:", imported.no_effect)):
        if lines:
            say("\n  ".join([title, *lines]), error=True)
    say(f"to train: {shlex.join(command)}", error=True)
