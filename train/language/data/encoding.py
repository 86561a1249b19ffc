"""Turn batches of text into arrays of ids, in order, on all cores, and notice text that may not be read as meant."""

import os
import re
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple, TypeVar

import numpy as np

from twinops.errors import UsageError
from twinops.train.language.data.readers import TextPiece
from twinops.train.language.data.tokenizer import (
    END_MARKS,
    ByteTokenizer,
    HuggingFaceTokenizer,
    StoredTokenizer,
    Tokenizer,
)
from twinops.train.reporting.account import Account

Item = TypeVar("Item")
Result = TypeVar("Result")


class Encoded(NamedTuple):
    """The ids of several texts end to end, and how many each has."""

    ids: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of(cls, by_text: Iterable[Sequence[int]]) -> "Encoded":
        flat, lengths = array("I"), []  # an array takes a list faster than numpy does
        try:
            for ids in by_text:
                flat.fromlist(list(ids))
                lengths.append(len(ids))
        except OverflowError as error:
            raise UsageError("the tokenizer gave an id outside its own vocabulary") from error
        return cls(np.frombuffer(flat, np.uint32), np.array(lengths, np.int64))


def encode(tokenizer: Tokenizer, texts: list[str]) -> Encoded:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return Encoded.of(tokenizer.encode_lazily(texts))
    if not isinstance(tokenizer, ByteTokenizer):
        return Encoded.of(tokenizer.encode_pieces(texts))
    by_text = [text.encode() for text in texts]
    ids = np.frombuffer(b"".join(by_text), np.uint8).astype(np.uint32)
    return Encoded(ids, np.array([len(one) for one in by_text], np.int64))


def encode_on_all_cores(tokenizer: Tokenizer, batches: Iterable[list[str]]) -> Generator[Encoded, None, None]:
    """Encode some batches while the caller reads later ones and writes earlier ones.

    `tokenizers` releases the GIL, so threads are enough. With a batch for each core and one to spare, no core waits for
    a batch's longest text. A tokenizer of the user's own may not be safe on several threads, and gets one.
    """
    threads = usable_cores() + 1 if isinstance(tokenizer, StoredTokenizer) else 1
    return _map_on_threads(partial(encode, tokenizer), batches, threads)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _map_on_threads(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int
) -> Generator[Result, None, None]:
    """Map a function over items on threads, in order. `Executor.map` would take all the items at once."""
    pool, pending, items = ThreadPoolExecutor(threads), deque[Future[Result]](), iter(items)
    try:
        while True:
            try:
                item = next(items)
            except Exception as end:  # the last item, or one that cannot be read: those before it are still of use
                while pending:
                    yield pending.popleft().result()
                if isinstance(end, StopIteration):
                    return
                raise
            pending.append(pool.submit(work, item))
            while len(pending) > 2 * threads or (pending and pending[0].done()):
                yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_ahead(items: Iterable[Item], count: int) -> Generator[Item, None, None]:
    """Yield the items, while another thread takes the next `count` of them."""
    items, end = iter(items), object()
    pool = ThreadPoolExecutor(1)
    try:
        pending = deque(pool.submit(next, items, end) for _ in range(count))
        while (item := pending.popleft().result()) is not end:
            pending.append(pool.submit(next, items, end))
            yield item  # type: ignore[misc]
    finally:
        pool.shutdown(cancel_futures=True)


class Oddities:
    """Enters in an account the documents with written special tokens, unknown tokens, or characters that vanish."""

    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._tokenizer = tokenizer
        marks = sorted({*END_MARKS, *tokenizer.special_tokens}, key=lambda mark: (-len(mark), mark))
        self._marks = re.compile("|".join(map(re.escape, marks)))
        # Unigram has its special tokens among its pieces, and so finds them in any text.
        self._is_recognised = cache(
            lambda mark: tokenizer.special_tokens.get(mark) in tokenizer.encode_pieces([mark])[0]
        )
        self._may_drop = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.unk_id is None
        self._tried: set[str] = set()
        self._dropped: set[str] = set()
        self._kept_ascii = bytes(code for code in range(128) if chr(code).isspace())
        self.in_document: dict[str, str] = {}  # an example for each remark on the document that has yet to end

    def look_at(self, pieces: Sequence[TextPiece], encoded: Encoded, account: Account) -> None:
        note = self.in_document.setdefault
        for piece, unknown in zip(pieces, self._unknown_counts(encoded), strict=True):
            for mark in self._marks.findall(piece.context + piece.text):
                fate = "that token" if self._is_recognised(mark) else "plain text"
                note(f"with a written end mark or special token, which is read as {fate} and ends no document", mark)
            if unknown:
                account.noticed("unknown token", "for text that the tokenizer lacks", piece.where, unknown)
            if self._may_drop and (dropped := self._dropped_from(piece.text)):
                note("with characters that the tokenizer drops", ascii(min(dropped)))
            if self.in_document and piece.ends_document:
                for remark, example in self.in_document.items():
                    account.noticed("document", remark, f"{example} in {piece.where}")
                self.in_document.clear()

    def _unknown_counts(self, encoded: Encoded) -> list[int]:
        unknown = self._tokenizer.unk_id
        places = np.flatnonzero(encoded.ids == unknown) if unknown is not None else np.empty(0, np.int64)
        return np.diff(np.searchsorted(places, np.cumsum(encoded.lengths)), prepend=0).tolist()

    def _dropped_from(self, text: str) -> set[str]:
        """Return the characters that leave no trace in the ids, as under a BPE model with no unknown token."""
        characters = set(text.encode().translate(None, self._kept_ascii).decode())  # far faster than a set of all
        if new := [one for one in characters - self._tried if not one.isspace()]:
            encoded = self._tokenizer.encode_pieces([f"a{one}a" for one in ("", *new)])
            without, *decoded = map(self._tokenizer.decode, encoded)
            self._dropped.update(one for one, back in zip(new, decoded, strict=True) if back == without)
            self._tried.update(new)
            self._kept_ascii += "".join(one for one in new if one.isascii() and one not in self._dropped).encode()
        return characters & self._dropped
