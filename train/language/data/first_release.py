"""Raw text as the first release read it, so that its runs resume on the tokens that they began with.

It took any file of an unknown name for prose, and encoded the pieces of a long document as if each were a whole.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from twinops.train.language.data.readers import Document, TextPiece
from twinops.train.language.data.sources import BY_SUFFIX, SourceFile, is_binary, list_files, suffix_of
from twinops.train.language.data.tokenizer import StoredTokenizer, Tokenizer
from twinops.train.reporting.account import Account

_ABOUT_A_DATA_SET = ("readme", "license", "dataset_info", "dataset_infos")
_THROUGH_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


def find_sources(raw: Path) -> list[SourceFile]:
    paths = [raw] if raw.is_file() else list_files(raw, Account())
    named = {path: BY_SUFFIX.get(suffix_of(path), "text" if path.suffix.lower() == ".gz" else None) for path in paths}
    if raw.is_dir():
        notes = {path for path in paths if path.stem.lower() in _ABOUT_A_DATA_SET}
        has_records = any(named[path] in ("jsonl", "parquet") for path in paths if path not in notes)
        paths = [path for path in paths if not (has_records and path in notes) and (named[path] or not is_binary(path))]
    return [SourceFile.at(path, raw, named[path] or "text") for path in paths]


def cache_key(sources: list[SourceFile], tokenizer: StoredTokenizer) -> str:
    contents = [f"{source.format.replace('jsonl', 'records')} {source.sha256}" for source in sources]
    return hashlib.sha256(json.dumps([1, tokenizer.released_fingerprint, contents]).encode()).hexdigest()[:32]


def split_document(document: Document, tokenizer: Tokenizer) -> Iterator[TextPiece]:
    held, started = "", False
    for block in document.blocks:
        if held:
            word = _THROUGH_LAST_WORD.match(held)
            end = word.end() if word else len(held)
            yield TextPiece(document.where, held[:end], False)
            held, started = held[end:], True
        held += block
    if started or held.strip():
        yield TextPiece(document.where, held, True)
