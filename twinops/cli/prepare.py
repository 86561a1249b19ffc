"""`twinops prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def prepare(
    data: Annotated[Path, Option(help="A file or a folder of text, JSON Lines or parquet.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    config: Annotated[
        str | None, Argument(metavar="[PRESET or FILE.toml]", help="Use its tokenizer, and check its vocabulary.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="bytes (the default), a path, or a Hugging Face name.")] = None,
) -> None:
    """Tokenise text once, into a folder that `train --data` maps into memory."""
    from twinops.errors import UsageError
    from twinops.train import data as text
    from twinops.train import resolve

    settings = None if config is None else resolve(config)
    chosen = text.open_tokenizer(tokenizer or (settings and settings.data.tokenizer) or "bytes")
    corpus = text.prepare(data.expanduser(), out.expanduser(), chosen)
    print(f"prepared {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {out}")
    if settings is not None:
        try:
            corpus.require_vocabulary(settings.model.vocab_size)
        except UsageError as error:
            raise UsageError(f"{out} is whole, but does not fit {config}: {error}") from error
