"""The `twinops` command. Each subcommand lives in its own module, and imports torch only when it runs."""

import errno
import re
import sys

import typer

from twinops import launcher
from twinops.cli.bench import bench
from twinops.cli.check import check
from twinops.cli.compare import compare
from twinops.cli.doctor import doctor
from twinops.cli.evaluate import evaluate
from twinops.cli.export import export
from twinops.cli.generate import generate
from twinops.cli.import_flags import SETTINGS, import_flags
from twinops.cli.options import Command, on_rank_0_alone
from twinops.cli.prepare import prepare
from twinops.cli.replay import replay
from twinops.cli.train import train
from twinops.errors import RunError, UsageError, is_out_of_host_memory
from twinops.terminal import say

app = typer.Typer(
    help="Train on fast kernels that are checked against a readable reference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_ON_ALL_RANKS = train, prepare, generate, compare
for command in (train, prepare, generate, export, check, replay, compare, doctor, bench):
    app.command(cls=Command)(command if command in _ON_ALL_RANKS else on_rank_0_alone(command))
app.command("eval", cls=Command)(on_rank_0_alone(evaluate))
app.command(cls=Command, context_settings=SETTINGS)(on_rank_0_alone(import_flags))


def main() -> None:
    try:
        _run()
    except (UsageError, RunError) as error:
        if not getattr(error, "told_by_rank_0", False):
            _say_error(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except Exception as error:
        if not is_out_of_host_memory(error):
            if not isinstance(error, OSError) or error.filename is None:
                raise
            _say_error(f"cannot use {error.filename}: {error.strerror}")
            sys.exit(2 if error.errno in (errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES) else 1)
        asked = re.search(r"allocate ([\d.]+ \w+)", str(error))
        detail = f" asking for {asked[1]}" if asked else ""
        say(f"error: the host ran out of memory{detail}: use a smaller model, batch or size, or free some", error=True)
        sys.exit(1)


def _say_error(message: str) -> None:
    """Print an error without the middle of any absurd value that it quotes."""
    lines = (line if len(line) <= 4096 else f"{line[:500]} ... {line[-500:]}" for line in message.split("\n"))
    say("error: " + "\n".join(lines), error=True)


def _run() -> None:
    try:
        app(prog_name="twinops")
    except UsageError:
        if launcher.world_size() == 1 or sys.argv[1] not in (command.__name__ for command in _ON_ALL_RANKS):
            raise
        from twinops.train.parallel.ranks import Ranks

        if Ranks.is_joined():
            raise
        # Settings that are refused before the ranks have met are then still refused once.
        with Ranks.join().watched():
            raise
