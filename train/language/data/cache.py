"""Open whatever `--data` names, preparing raw text into the cache the first time it is seen."""

import hashlib
import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from twinops.errors import UsageError
from twinops.files import cache_folder
from twinops.train.language.data.corpus import FORMAT_VERSION, Corpus, is_prepared
from twinops.train.language.data.preparing import read_sources, write_corpus
from twinops.train.language.data.readers import Piece, split_documents
from twinops.train.language.data.sources import find_sources
from twinops.train.language.data.staging import PARTIAL
from twinops.train.language.data.tokenizer import Tokenizer, open_tokenizer


def open_corpus(data: Path | None, tokenizer: str | None = None) -> Corpus:
    """A prepared folder as it is, or raw text prepared with `tokenizer` (bytes by default).

    With no `data`, the text is the topics of Python's built-in help, one document each.
    """
    try:
        if data is not None and is_prepared(data):
            return _open_prepared(data, tokenizer)
        if data is None:
            from pydoc_data.topics import topics

            texts = [topics[name] for name in sorted(topics)]
            return _cached(texts, split_documents(texts), open_tokenizer(tokenizer or "bytes"), "pydoc_data")
        sources, chosen = find_sources(data), open_tokenizer(tokenizer or "bytes")
        contents = [f"{source.kind} {_file_hash(source.path)}" for source in sources]
        return _cached(contents, read_sources(sources), chosen, str(data))
    except OSError as error:
        raise UsageError(f"cannot open {error.filename}: {error.strerror}") from error


def _open_prepared(folder: Path, tokenizer: str | None) -> Corpus:
    corpus = Corpus(folder)
    if tokenizer is not None and open_tokenizer(tokenizer).fingerprint != corpus.tokenizer.fingerprint:
        raise UsageError(
            f"{folder} was prepared with another tokenizer than {tokenizer}: "
            "leave the tokenizer unset, or prepare the raw text again"
        )
    return corpus


def _cached(contents: list[str], pieces: Iterable[Piece], tokenizer: Tokenizer, origin: str) -> Corpus:
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, tokenizer.fingerprint, contents]).encode()).hexdigest()[:32]
    root = cache_folder() / "corpora"
    root.mkdir(parents=True, exist_ok=True)
    # Runs that start together wait for one of them to do the work.
    with FileLock(root / f"{key}.lock"):
        try:
            return Corpus(root / key)
        except UsageError:  # absent or damaged, and the raw text is at hand
            for stale in (root / key, *root.glob(f".{key}.*{PARTIAL}")):
                shutil.rmtree(stale, ignore_errors=True)
        return write_corpus(pieces, root / key, tokenizer, origin=origin)


def _file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
