"""Run blocks whose frozen weights and saved inputs are on the host, with each copy hidden behind another block."""

import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from twinops.parity.gate.module_state import floats_in
from twinops.train.step.recomputing import Forward
from twinops.train.step.streaming import FrozenWeights
from twinops.train.step.transfers import Lane, Wait, pinned

GIB = 2**30
# What a run's checks and clips may need beside the weights, for the largest models.
_ROOM = 32 * GIB
# Inputs are stored in chunks of one size, so that batches of every shape share the pinned memory.
_CHUNK = 2**25


def room_for_weights(size: int, budget: float, others: int = _ROOM) -> float:
    """Return the most of `size` bytes of frozen weights that may be on the device during work of unknown size."""
    return math.inf if size <= max(budget / 4, budget - others) else max(0, budget - others)


class _SavedInput:
    """An input of one call of a block. It is on the device while it is copied out, and again for the backward pass."""

    def __init__(self, x: Tensor, spare: list[Tensor], lane: Lane) -> None:
        data = x.detach().view(-1).view(torch.uint8)
        parts, self._device, self.size = data.split(_CHUNK), x.device, x.nbytes
        chunks = [spare.pop() if spare else pinned(_CHUNK, x.device) for _ in parts]
        weakref.finalize(self, spare.extend, chunks)
        self._host = [chunk[: len(part)] for chunk, part in zip(chunks, parts, strict=True)]
        self._data: Tensor | None = data
        self._wait: Wait = lane.start(self._host, parts)

    def fetch(self, lane: Lane) -> None:
        if self._data is None:
            data = torch.empty(self.size, dtype=torch.uint8, device=self._device)
            self._data, self._wait = data, lane.start(data.split(_CHUNK), self._host)

    def read(self) -> Tensor:
        assert self._data is not None
        self._wait()
        return self._data

    def release(self) -> None:
        self._wait()
        self._data, self._wait = None, lambda: None


class Offloader:
    """Wraps the forward of each block, outside any checkpointing and compiling.

    A hook on a block's outputs begins its turn in the backward pass. Autograd runs later nodes first, so the block
    after it has finished by then. `offloaded` are the numbers of the blocks whose inputs wait on the host.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: torch.device, weights: FrozenWeights) -> None:
        self.weights, self._blocks = weights, len(blocks)
        self.offloaded: Collection[int] = ()
        self.is_idle = False  # nothing is on the host, and calls pass straight through
        self.input_bytes = 0  # of the present call's inputs that can be offloaded
        self._to_host, self._to_device = Lane(device), Lane(device)
        self._spare: list[Tensor] = []
        self._on_device: list[_SavedInput] = []
        self._outputs: list[weakref.ref[Tensor]] = []  # of the latest call
        self._latest: list[weakref.ref[_SavedInput]] = []
        for number, block in enumerate(blocks):
            forward = block.forward.__func__  # type: ignore[attr-defined]
            block.forward = MethodType(partial(self._forward, number, forward), block)

    @contextmanager
    def resting_afterwards(self) -> Iterator[None]:
        """Wrap a forward pass and its backward pass, and then free all that is in transit."""
        try:
            yield
        finally:
            self.weights.rest()
            self._hold([])

    def unpin(self) -> None:
        """Give the host back the memory that inputs have waited in."""
        self._spare.clear()

    def _forward(self, number: int, forward: Forward, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_idle:
            return forward(block, *args, **kwargs)
        self._hold([])
        again = () if torch.is_grad_enabled() else range(number)  # sampling calls the first block next
        self.weights.begin_turn(number, chain(range(number + 1, self._blocks), again))
        inputs, earlier = self._own_inputs(args), self._latest
        self.input_bytes = sum(x.nbytes for x in inputs)
        saved = {}
        if inputs and number in self.offloaded:
            for x in inputs:
                saved[id(x.untyped_storage())] = one = _SavedInput(x, self._spare, self._to_host)
                self._on_device.append(one)
            self._latest = [weakref.ref(one) for one in saved.values()]
            with saved_tensors_hooks(partial(_pack, weakref.WeakValueDictionary(saved)), self._unpack):
                result = forward(block, *args, **kwargs)
        else:
            result = forward(block, *args, **kwargs)
        made = [x for x in floats_in(result) if x.grad_fn is not None and not any(x is one for one in args)]
        self._outputs = [weakref.ref(x) for x in made]
        for x in made:
            x.register_hook(partial(self._before_backward, number, [*(self._latest if saved else ()), *earlier]))
        return result

    def _own_inputs(self, args: Sequence[Any]) -> list[Tensor]:
        """Return the arguments that the block before has made. The others, such as the text, all blocks share."""
        made = (x for x in (one() for one in self._outputs) if type(x) is Tensor and any(x is one for one in args))
        whole = (x for x in made if x.is_contiguous() and 0 < x.nbytes == x.untyped_storage().nbytes())
        return list(whole) if torch.is_grad_enabled() else []

    def _before_backward(self, number: int, inputs: Iterable[weakref.ref[_SavedInput]], gradient: Tensor) -> None:
        wanted = [one for one in (reference() for reference in inputs) if one is not None]
        self._hold(wanted)
        self.weights.begin_turn(number, range(number - 1, -1, -1))
        for one in wanted:
            one.fetch(self._to_device)

    def _hold(self, wanted: list[_SavedInput]) -> None:
        for one in self._on_device:
            if one not in wanted:
                one.release()
        self._on_device = wanted

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        saved, dtype, layout = packed
        if saved not in self._on_device:
            self._on_device.append(saved)
        saved.fetch(self._to_device)
        return saved.read().view(dtype).as_strided(*layout)


def _pack(saved: weakref.WeakValueDictionary[int, _SavedInput], x: Tensor) -> Any:
    if type(x) is Tensor and (one := saved.get(id(x.untyped_storage()))) is not None:
        return one, x.dtype, (x.shape, x.stride(), x.storage_offset())
    return x.detach()
