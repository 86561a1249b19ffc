"""What several commands take, and checks on it."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from twinops import launcher
from twinops.errors import UsageError, require_known
from twinops.terminal import printable, say

Data = Annotated[
    list[Path] | None, Option(help="Raw text or clips, or a folder from `twinops prepare`. Repeat it to mix texts.")
]
Weight = Annotated[list[float] | None, Option(help="One for each --data, in order. By default, their sizes.")]
Tokenizer = Annotated[str | None, Option(help="For raw text: bytes, a path, or a Hugging Face name.")]
Format = Annotated[str | None, Option("--format", help="How to read files whose names do not say, such as jsonl.")]
TextColumn = Annotated[str | None, Option(help="The field or column that holds the text, if it is not `text`.")]
BatchSize = Annotated[int | None, Option(help="Samples in one step.")]
MicroBatchSize = Annotated[int | None, Option(help="The most samples in one forward pass.")]
SequenceLength = Annotated[int | None, Option(help="Tokens in one sample.")]
Seed = Annotated[int | None, Option(help="Decides the initial weights and the order of the data.")]
Optimizer = Annotated[
    str | None, Option(help="adamw, adamw8bit for moments in 8 bits, or muon for the blocks' matrices.")
]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")]


_INPUTS = "--data", "--prompt", "--prompts", "--image", "--lora", "--lora-2", "data.path", "sample.prompts"


class Command(TyperCommand):
    """A command that notices a repeated option, of which its parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            report_repeats("/".join([*one.opts, *one.secondary_opts]) for one in given if not one.multiple)
            return super().parse_args(ctx, args)
        except Exception as error:
            # typer's own refusals quote arguments, which a shell may take from file names.
            if hasattr(error, "message"):
                error.message = printable(error.message)
            raise


def report_repeats(names: Iterable[str]) -> None:
    """Refuse an input that is named twice, since one would be dropped. A later setting overrides, with a note."""
    for name, count in Counter(names).items():
        if count > 1 and name in _INPUTS:
            several = "a folder that holds them all, or links to them" if "data" in name else "a file in --prompts"
            several += ". For a mixture of texts, use data.sources" * (name == "data.path")
            several = "them to `generate`" if "lora" in name else several
            raise UsageError(f"{name} is given {count} times, and takes one value: for several, give {several}")
        if count > 1 and launcher.rank() == 0:
            say(f"note: {name} is given {count} times, and the last one holds", error=True)


def chosen(kind: str, words: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Return `words` without repeats, or all of `known` if there are none. Refuse an unknown one."""
    for word in words or ():
        require_known(kind, word, known)
    return list(dict.fromkeys(words or known))


def require_writable(flag: str, path: Path | None) -> None:
    """Refuse a path that cannot be written. Call it before the work, so that no result is lost."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder: give a file name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from error
