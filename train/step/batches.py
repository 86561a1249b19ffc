"""A step's micro-batches: this rank's own, and what those of all ranks add up to."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from torch import Tensor

from twinops._compat import maybe_mark_dynamic
from twinops.train.parallel.layout import Mesh
from twinops.train.recipe import Batch, Recipe
from twinops.train.step.execution import Execution


class _BatchInfo(NamedTuple):
    """What the other ranks are told of a micro-batch."""

    weight: float
    tokens: int
    reaches_all: bool
    shapes: Hashable


class Totals(NamedTuple):
    """A step's micro-batches, summed over all ranks."""

    weight: float
    tokens: int
    reaches_all: bool
    shapes: list[list[Hashable]]  # [micro-batch][data group]


class Batches:
    """Assembles micro-batches. A data-parallel group takes consecutive samples, the same on all of its ranks."""

    def __init__(self, recipe: Recipe, batch_size: int, execution: Execution, mesh: Mesh) -> None:
        self._recipe, self._batch_size, self._execution, self._mesh = recipe, batch_size, execution, mesh
        self._own: tuple[int, list[Batch]] = (0, [])
        self._totals: tuple[int, Totals] = (0, Totals(weight=0, tokens=0, reaches_all=False, shapes=[]))
        self._start = 0, 0  # a step, and the samples up to it

    def go_on_after(self, step: int, samples: int) -> None:
        """Number the samples after `step` from `samples`, since a branch may have changed the batch size."""
        self._start = step, samples

    def first_sample(self, step: int) -> int:
        return self._start[1] + (step - 1 - self._start[0]) * self._batch_size

    def own(self, step: int) -> list[Batch]:
        """Return this rank's micro-batches. Those of the latest step are cached."""
        if self._own[0] != step:
            samples, size = self._batch_size // self._mesh.layout.data_groups, self._execution.micro_batch_size
            first = self.first_sample(step) + self._mesh.data_group * samples
            starts = range(first, first + samples, size)
            self._own = step, [self._pinned(self._recipe.batch(step, range(at, at + size))) for at in starts]
        return self._own[1]

    def totals(self, step: int) -> Totals:
        """Return the step's totals. All ranks must call this, and bad data on one raises on all."""
        if self._totals[0] != step:
            ranks, layout = self._mesh.ranks, self._mesh.layout
            ranks.barrier()  # a rank that hangs is found here, so that reading may then take any time
            with ranks.together(patient=True):
                own = [
                    _BatchInfo(batch.weight, batch.tokens, batch.reaches_all, batch.shapes) for batch in self.own(step)
                ]
            groups = ranks.all_gather(own)[:: layout.sequence * layout.tensor]
            batches = [one for group in groups for one in group]
            weight, tokens = sum(one.weight for one in batches), sum(one.tokens for one in batches)
            shapes = [[one.shapes for one in at_once] for at_once in zip(*groups, strict=True)]
            reaches_all = bool(weight) and any(one.reaches_all for one in batches)
            self._totals = step, Totals(weight, tokens, reaches_all, shapes)
        return self._totals[1]

    def prefetch(self, step: int) -> None:
        try:
            self.totals(step)
        except Exception as error:  # it is raised again on its own step, once this step can be saved
            if not self._mesh.ranks.all_raised(error):
                raise

    def held_out(self, source: Callable[[int, int], Iterable[Batch]], samples: int) -> Iterator[tuple[Batch, bool]]:
        """Yield each of the validation batches that `source` gives, and whether it counts.

        A group with none left repeats another group's, since FSDP needs all ranks.
        """
        mesh, batches = self._mesh, None
        while True:
            with mesh.ranks.together(patient=True):
                batches = batches or iter(source(samples, self._execution.micro_batch_size))
                at_once = list(islice(batches, mesh.layout.data_groups))
            if not at_once:
                return
            yield at_once[mesh.data_group % len(at_once)], mesh.data_group < len(at_once)

    def on_device(self, batch: Batch) -> dict[str, Tensor]:
        device = self._execution.device
        moved = {key: x.to(device, non_blocking=True) for key, x in batch.tensors.items() if key not in batch.on_host}
        tensors = dict(batch.tensors) | moved
        if self._execution.compile:
            for key in batch.ragged:
                maybe_mark_dynamic(tensors[key], 0)
        return tensors

    def _pinned(self, batch: Batch) -> Batch:
        if self._execution.device.type != "cuda":
            return batch
        return replace(batch, tensors={key: x.pin_memory() for key, x in batch.tensors.items()})
