"""Measure a step's memory under full checkpointing, and predict its peak when blocks keep more."""

import weakref
from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from twinops._compat import TorchDispatchMode, tree_leaves
from twinops.parity.gate.module_state import floats_in
from twinops.train.parallel.shards import local
from twinops.train.step.offloading import Offloader
from twinops.train.step.recomputing import LEVELS


def _storages(tensors: Iterable[Any], device: torch.device) -> dict[int, torch.UntypedStorage]:
    shards = (local(x) for x in tensors if isinstance(x, Tensor))
    plain = (x for x in shards if type(x) in (Tensor, nn.Parameter) and x.device.type == device.type)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, plain)}


def bytes_of(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Return the bytes that this rank holds of these tensors on `device`. Shared memory counts once."""
    return sum(storage.nbytes() for storage in _storages(tensors, device).values())


class LiveBytes(TorchDispatchMode):
    """Counts the tensors that ops return, until they are freed. It sees no scratch memory within an op.

    Unlike the allocator's counters, it gives a resumed run the same numbers, and so the same plan.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._counted = device, set[int]()
        self.now = self.peak = 0
        self.largest = 0  # of the results of pointwise ops, which a compiler would fuse

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = _storages(tree_leaves((args, kwargs)), self._device)
        for key, storage in _storages(tree_leaves(result), self._device).items():
            if key not in given and key not in self._counted:
                self._counted.add(key)
                self.now += storage.nbytes()
                self.largest = max(self.largest, storage.nbytes() * (torch.Tag.pointwise in op.tags))
                weakref.finalize(storage, self._free, key, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.now -= size


class _Stage(NamedTuple):
    """A stretch of the passes, which ends when a block has run or is about to be recomputed."""

    peak: int
    block: int
    change: Sequence[int]  # in the bytes that the block holds beyond its inputs, at each of `LEVELS`
    inputs: int  # the change in the bytes of its inputs that it holds, of those that can be offloaded


class Footprint:
    """The memory of the passes that run under `live`, with `run` as each block's forward.

    `offloader` runs the blocks, if they can be offloaded. In these passes it offloads the inputs of all or of none.
    """

    def __init__(self, device: torch.device, offloader: Offloader | None = None) -> None:
        self.live, self._offloader = LiveBytes(device), offloader
        self._was_offloaded = bool(offloader and offloader.offloaded)
        self._stages: list[_Stage] = []
        self._extras: dict[Hashable, list[int]] = {}
        self.largest = 0  # the bytes of the largest tensor that a pointwise op makes in a block

    @property
    def blocks(self) -> set[int]:
        """The numbers of the blocks that have had a backward pass."""
        return {stage.block for stage in self._stages}

    def run(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tensors = (*block.parameters(), *floats_in((args, kwargs)))
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return type(block).forward(block, *args, **kwargs)
        kind = type(block), *((x.shape, x.dtype, x.requires_grad) for x in tensors)
        if kind not in self._extras:
            held = [self._held_by(partial(level, block, *args, **kwargs)) for level in LEVELS.values()]
            self._extras[kind] = [size - held[0] for size in held]
        has_run, inputs = False, self._offloader.input_bytes if self._offloader else 0

        def forward(*args: Any, **kwargs: Any) -> Any:
            if has_run:  # from here on, the block holds everything whatever it has kept
                self._end_stage(number, [-size for size in self._extras[kind]], -inputs)
            return type(block).forward(block, *args, **kwargs)

        result, has_run = checkpoint(forward, *args, use_reentrant=False, **kwargs), True
        self._end_stage(number, self._extras[kind], inputs)
        return result

    def _held_by(self, forward: partial[Any]) -> int:
        before, peak = self.live.now, self.live.peak
        self.live.largest = 0
        _result = forward()
        self.live.peak, self.largest = peak, max(self.largest, self.live.largest)
        return self.live.now - before

    def _end_stage(self, block: int, change: Sequence[int], inputs: int) -> None:
        self._stages.append(_Stage(self.live.peak, block, change, inputs))
        self.live.peak = self.live.now

    def peak(self, levels: Sequence[int], offloaded: Collection[int] = ()) -> int:
        """Return the peak that the passes would have with each block at its index of `LEVELS`.

        The `offloaded` blocks keep their inputs on the host.
        """
        extra = peak = 0
        for stage in self._stages:
            peak = max(peak, stage.peak + extra)
            extra += stage.change[levels[stage.block]]
            extra += stage.inputs * (self._was_offloaded - (stage.block in offloaded))
        arriving = max((stage.inputs for stage in self._stages if stage.block in offloaded), default=0)
        return max(peak, self.live.peak + extra) + arriving * (not self._was_offloaded)

    def adds_bytes(self, level: int) -> bool:
        """Return whether any block keeps more at this index of `LEVELS` than at the one before."""
        return any(sizes[level] > sizes[level - 1] for sizes in self._extras.values())
