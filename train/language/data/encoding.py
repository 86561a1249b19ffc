"""Turn batches of text into arrays of ids, in order, on all cores."""

import os
from array import array
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from twinops.errors import UsageError
from twinops.train.language.data.tokenizer import ByteTokenizer, HuggingFaceTokenizer, StoredTokenizer, Tokenizer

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
