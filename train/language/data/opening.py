"""Open the data of a run: a prepared folder, or raw text by way of the cache."""

import hashlib
import json
import shlex
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from twinops import launcher
from twinops.errors import UsageError
from twinops.files import cache_folder
from twinops.terminal import say
from twinops.train.language.data import first_release
from twinops.train.language.data.corpus import JOURNAL, TEXT_COLUMN, Corpus, is_prepared
from twinops.train.language.data.preparing import OtherWork, RawText, write_corpus
from twinops.train.language.data.readers import READING_VERSION, Document, in_blocks
from twinops.train.language.data.sources import differences, find_sources
from twinops.train.language.data.tokenizer import StoredTokenizer, open_tokenizer
from twinops.train.reporting.account import Account


def open_corpus(
    data: Path | None,
    tokenizer: str | None = None,
    *,
    format: str | None = None,
    text_column: str = TEXT_COLUMN,
    trained_on: str | None = None,
) -> Corpus:
    """Open a prepared folder, or prepare raw text into the cache with `tokenizer` (bytes by default).

    With no `data`, the text is the topics of Python's built-in help, one document each. `format` and `text_column`
    say how to read raw text, as for `prepare`. `trained_on` is the fingerprint that a resumed run needs.
    """
    try:
        if data is not None and is_prepared(data):
            return _open_prepared(data, tokenizer, text_column)
        chosen = open_tokenizer(tokenizer or "bytes")
        if data is None:
            return _open_built_in(chosen)
        if trained_on is None or text_column != TEXT_COLUMN or not data.exists():
            return _open_raw(data, chosen, format, text_column)
        return _reopen_raw(data, chosen, format, trained_on)
    except OSError as error:
        raise UsageError(f"cannot open {error.filename}: {error.strerror}") from error


def _open_prepared(folder: Path, name: str | None, text_column: str) -> Corpus:
    corpus = Corpus(folder)
    if name is not None:
        if (given := open_tokenizer(name)).fingerprint != corpus.tokenizer.fingerprint:
            raise UsageError(
                f"{folder} was prepared with another tokenizer than {name}: "
                f"prepare the raw text again with --tokenizer {shlex.quote(name)}, "
                "or leave out the --tokenizer or --model that names it"
            )
        corpus.tokenizer.settings |= given.settings  # the same ids, and perhaps a chat template that is not stored
    if not (corpus.has_checksums or corpus.is_verified):
        _tell([f"note: {folder} has no checksums, and is too large to check whole. To add them, {corpus._mend}"])
    if text_column not in (TEXT_COLUMN, column := corpus.manifest.get("made_from", {}).get("text_column", TEXT_COLUMN)):
        _tell([f"note: {folder} was prepared from the column {column}, not {text_column}, and is used as it is"])
    _tell(differences(corpus))
    return corpus


def _open_built_in(tokenizer: StoredTokenizer) -> Corpus:
    from pydoc_data.topics import topics

    documents = [Document(name, in_blocks(topics[name])) for name in sorted(topics)]
    text = RawText([], {"data": "pydoc_data", "cached": True}, built_in=documents)
    corpus = _cached(_key(sorted(topics.items()), tokenizer), text, tokenizer)
    _tell(corpus.manifest["account"])
    return corpus


def _open_raw(data: Path, tokenizer: StoredTokenizer, format: str | None, text_column: str = TEXT_COLUMN) -> Corpus:
    files = Account()
    sources = find_sources(data, format, files)
    # With the names, since the stored account of the documents has them.
    contents = [(source.name, source.format, source.sha256) for source in sources]
    key = _key(contents if text_column == TEXT_COLUMN else [text_column, contents], tokenizer)
    made_from = {"data": str(data.absolute()), "text_column": text_column, "cached": True}
    corpus = _cached(key, RawText(sources, made_from), tokenizer)
    _tell([*files.lines(), *corpus.manifest["account"]])
    return corpus


def _reopen_raw(data: Path, tokenizer: StoredTokenizer, format: str | None, trained_on: str) -> Corpus:
    """Open raw text for a resumed run. If only the first release's reading of it gives the run's tokens, use that."""
    try:
        corpus = _open_raw(data, tokenizer, format)
        if corpus.fingerprint == trained_on or (earlier := as_first_released(data, tokenizer, trained_on)) is None:
            return corpus
    except UsageError:
        if (earlier := as_first_released(data, tokenizer, trained_on)) is None:
            raise
    note = (
        f"note: this run goes on with {data} as an earlier release read it, which took files of unknown names "
        "for prose and could change the tokens of very long documents. To train on it as it is read now, "
        "start a new run from this one with twinops train --model"
    )
    _tell([note])
    return earlier


def as_first_released(data: Path, tokenizer: StoredTokenizer, trained_on: str) -> Corpus | None:
    """Return raw text as the first release read it, if that has the fingerprint `trained_on`."""
    with suppress(UsageError, OSError):  # then it is not what the run read, and the caller says what is wrong
        sources = first_release.find_sources(data)
        text = RawText(sources, {"data": str(data.absolute()), "cached": True}, first_release.split_document)
        if (corpus := _cached(first_release.cache_key(sources, tokenizer), text, tokenizer)).fingerprint == trained_on:
            return corpus
    return None


def _key(contents: object, tokenizer: StoredTokenizer) -> str:
    return hashlib.sha256(json.dumps([READING_VERSION, tokenizer.fingerprint, contents]).encode()).hexdigest()[:32]


def _cached(key: str, text: RawText, tokenizer: StoredTokenizer) -> Corpus:
    folder = cache_folder() / "corpora" / key
    folder.parent.mkdir(parents=True, exist_ok=True)
    try:
        corpus = _verified(folder)
    except UsageError:  # absent, unfinished or damaged, and the raw text is at hand
        with FileLock(folder.with_suffix(".lock")):  # runs that start together wait for one of them to do the work
            corpus = _rebuilt(folder, text, tokenizer)
    corpus.tokenizer = tokenizer  # the cached one gives the same ids, but may have another chat template
    return corpus


def _verified(folder: Path) -> Corpus:
    corpus = Corpus(folder)
    corpus._verify()  # which costs less than the hashing of the raw text for the key
    return corpus


def _rebuilt(folder: Path, text: RawText, tokenizer: StoredTokenizer) -> Corpus:
    if (folder / JOURNAL).exists():
        with suppress(OtherWork):
            return write_corpus(text, folder, tokenizer)
        say(f"note: preparing the text again, since the unfinished work in {folder} cannot be used")
    elif folder.exists():
        try:
            return _verified(folder)
        except UsageError as error:
            say(f"note: preparing the text again: {error.__cause__ or error}")
    shutil.rmtree(folder, ignore_errors=True)
    return write_corpus(text, folder, tokenizer)


def _tell(lines: Iterable[str]) -> None:
    if not launcher.rank():
        for line in lines:
            say(line)
