"""The `twinops` command. Each subcommand lives in its own module, and imports torch only when it runs."""

import sys

import typer

from twinops.cli.bench import bench
from twinops.cli.check import check
from twinops.cli.compare import compare
from twinops.cli.doctor import doctor
from twinops.cli.export import export
from twinops.cli.generate import generate
from twinops.cli.prepare import prepare
from twinops.cli.replay import replay
from twinops.cli.train import train
from twinops.errors import RunError, UsageError

app = typer.Typer(
    help="Train on fast kernels that are checked against a readable reference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (train, prepare, generate, export, check, replay, compare, doctor, bench):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="twinops")
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
