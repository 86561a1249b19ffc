"""Choose the samples of each step as a function of the seed, so that a run resumes at the same sample."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import cycle, islice

from twinops.train.recipe import Batch
from twinops.train.video.latents import WINDOW_BYTES, Row, RowGroup


class BatchOrder:
    """Orders each epoch's rows into batches of one bucket each. A bucket's last batch is filled with repeats."""

    def __init__(self, rows: Sequence[Row], bucket_of: Callable[[Row], Hashable], batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._buckets = [bucket_of(row) for row in rows]
        self.steps_per_epoch = sum(-(-count // batch_size) for count in Counter(self._buckets).values())
        self._plan: tuple[int, list[list[int]]] = (-1, [])

    def row(self, sample: int) -> Row:
        """Return the row of `sample`, which is numbered from the start of the run."""
        step, place = divmod(sample, self._batch_size)
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._plan[0] != epoch:
            self._plan = epoch, self._batches(epoch)
        return self._rows[self._plan[1][batch][place]]

    def _batches(self, epoch: int) -> list[list[int]]:
        batches = []
        members: dict[Hashable, list[int]] = defaultdict(list)
        for index in self._shuffled(epoch):
            (bucket := members[self._buckets[index]]).append(index)
            if len(bucket) % self._batch_size == 0:
                batches.append(bucket[-self._batch_size :])
        for bucket in members.values():
            if left := len(bucket) % self._batch_size:
                batches.append([*bucket[-left:], *islice(cycle(bucket), self._batch_size - left)])
        return batches

    def _shuffled(self, epoch: int) -> Iterator[int]:
        """Yield row indices: row groups in a random order, and rows at random within each window of them."""

        def rank(index: int, what: str = "row") -> bytes:
            return blake2b(f"{self._seed} {epoch} {what} {index}".encode(), digest_size=8).digest()

        groups: dict[RowGroup, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows):
            groups[row.group].append(index)
        window, size = list[int](), 0
        for group, indices in sorted(groups.items(), key=lambda item: rank(item[1][0], "group")):
            if size + group.bytes > WINDOW_BYTES:
                yield from sorted(window, key=rank)
                window, size = [], 0
            window += indices
            size += group.bytes
        yield from sorted(window, key=rank)


def split_rows(rows: list[Row], share: float) -> tuple[list[Row], list[Row]]:
    """Return the rows to train on, and the last `share` of the rows, which are held out."""
    kept = len(rows) - int(share * len(rows))
    return rows[:kept], rows[kept:]


def held_out_batches(
    rows: Sequence[Row],
    bucket_of: Callable[[Row], Hashable],
    batch_size: int,
    assemble: Callable[[list[int], list[Row]], Batch],
) -> Iterator[Batch]:
    """Yield full batches, since a smaller one would need its own certificate. A repeated sample's `share` is 0."""
    buckets = defaultdict(list)
    for number, row in enumerate(rows):
        buckets[bucket_of(row)].append(number)
    for numbers in buckets.values():
        for first in range(0, len(numbers), batch_size):
            real = numbers[first : first + batch_size]
            filled = real + real[:1] * (batch_size - len(real))
            batch = assemble(filled, [rows[number] for number in filled])
            batch.tensors["share"][len(real) :] = 0
            yield replace(batch, weight=len(real))
