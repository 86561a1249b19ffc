"""Rank 0 hands items to the other ranks and takes their results in order, so the outcome is that of one process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from twinops.train.parallel.ranks import Ranks

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def helped(work: Callable[[Item], Result], ranks: Ranks) -> Iterator[Callable[[Iterable[Item]], Iterator[Result]]]:
    """Yields a `map` of `work` for rank 0. The other ranks enter only once rank 0 has left."""

    def attempt(held: list[Item]) -> list[Any]:
        try:
            return [work(item) for item in held]
        except Exception as error:
            return [error]

    def mapped(items: Iterable[Item]) -> Iterator[Result]:
        items = iter(items)
        while at_once := list(islice(items, ranks.size)):
            own = ranks.scatter([at_once[rank : rank + 1] for rank in range(ranks.size)])
            for result in (one for results in ranks.gather(attempt(own)) for one in results):
                if isinstance(result, Exception):
                    raise result
                yield result

    while not ranks.leads and (held := ranks.scatter([])) is not None:
        ranks.gather(attempt(held))
    try:
        yield mapped
    finally:
        if ranks.leads:
            ranks.scatter([None] * ranks.size)
