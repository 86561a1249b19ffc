"""What several commands take, and checks on it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Annotated

from typer import Option

from twinops.errors import UsageError, require_known

Data = Annotated[Path | None, Option(help="Raw text or clips, or a folder from `twinops prepare`.")]
Tokenizer = Annotated[str | None, Option(help="For raw text: bytes, a path, or a Hugging Face name.")]
Format = Annotated[str | None, Option("--format", help="How to read files whose names do not say, such as jsonl.")]
BatchSize = Annotated[int | None, Option(help="Samples in one step.")]
MicroBatchSize = Annotated[int | None, Option(help="The most samples in one forward pass.")]
SequenceLength = Annotated[int | None, Option(help="Tokens in one sample.")]
Seed = Annotated[int | None, Option(help="Decides the initial weights and the order of the data.")]
Optimizer = Annotated[str | None, Option(help="adamw, or muon for the blocks' matrices.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")]


def chosen(kind: str, words: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """`words` without repeats, or all of `known` if there are none."""
    for word in words or ():
        require_known(kind, word, known)
    return list(dict.fromkeys(words or known))


def require_writable(flag: str, path: Path | None) -> None:
    """Before the work, so that its result is not lost."""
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
