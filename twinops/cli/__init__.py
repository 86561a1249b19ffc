"""The `twinops` command. Each subcommand lives in its own module, and imports torch only when it runs."""

import sys

import typer

from twinops.errors import RunError, UsageError

app = typer.Typer(
    help="Train on fast kernels that are checked against a readable reference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def main() -> None:
    try:
        app(prog_name="twinops")
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
