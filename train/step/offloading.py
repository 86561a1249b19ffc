"""Run blocks whose frozen weights are on the host or in FP8, and whose saved inputs are on the host.

Each copy is between the device and pinned memory, on a stream of its own, and is hidden behind another block.
"""

import math
import mmap
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property, partial
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from twinops.devices import compute_dtype
from twinops.errors import RunError
from twinops.parity.gate.module_state import floats_in
from twinops.train.step.recomputing import Forward, spread

Wait = Callable[[], None]  # makes the compute wait for a copy. The host goes on

_PINNED = weakref.WeakSet[torch.UntypedStorage]()

_FP8 = torch.float8_e4m3fn

GIB = 2**30
# What a run's checks and clips may need beside the weights, for the largest models.
_ROOM = 32 * GIB
# Inputs are stored in chunks of one size, so that batches of every shape share the pinned memory.
_CHUNK = 2**25


def has_host(device: torch.device) -> bool:
    """Return whether moving a tensor to the host frees any memory on `device`."""
    return device.type == "cuda"


def is_on_host(x: Tensor, device: torch.device) -> bool:
    return x.device.type != device.type or x.untyped_storage() in _PINNED


def pinned(size: int, device: torch.device) -> Tensor:
    """Return `size` bytes of pinned memory. torch's allocator would round up to a power of two, and never free them."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = torch.frombuffer(pages, dtype=torch.uint8)
    if device.type == "cuda":
        if status := int(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), size, 0)):
            raise RunError(f"the host cannot pin more memory to offload to (CUDA error {status}): free some of its RAM")
        weakref.finalize(x.untyped_storage(), _unpin, x.data_ptr(), device, pages).atexit = False
    _PINNED.add(x.untyped_storage())
    return x


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """Unpin `pages`, which stay mapped until this returns."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def pinned_copy(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return pinned(x.numel() * dtype.itemsize, device).view(dtype).view(x.shape).copy_(x if x.is_cpu else x.to(dtype))


class Lane:
    """A stream for copies in one direction.

    Device memory is allocated and freed on the compute stream. So a copy starts after the compute that is queued by
    then, which may still use that memory, and its owner must call the `Wait` before it reads or frees either side.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Wait:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        copied = self._stream.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(copied)


def to_fp8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix's E4M3 values, and a scale for each row. A power of two, so that the product is exact in bf16."""
    weight = weight.float()
    _, exponent = torch.frexp(weight.abs().amax(1, keepdim=True) / torch.finfo(_FP8).max)
    scale = torch.exp2(exponent.clamp(min=-100).float())
    return (weight / scale).to(_FP8), scale


def _unallocated(like: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    x = torch.empty(like.shape, dtype=dtype, device=device)
    x.untyped_storage().resize_(0)
    return x


def _allocate(x: Tensor) -> Tensor:
    x.untyped_storage().resize_(x.nbytes)
    return x


class _Matrix:
    """A frozen matrix. It is stored in one place, and `holders`, the tensors that share it, point there between turns.

    In its turn they point to `_working`, whose storage is freed and allocated in place, as FSDP does it. So the views
    that autograd has saved of it hold no memory in between, and are valid again in the backward pass.
    """

    def __init__(self, holders: list[Tensor], device: torch.device, *, fp8: bool) -> None:
        self.holders, self.stored, self._device = holders, holders[0].data, device
        self._scale: Tensor | None = None
        dtype = compute_dtype(device.type) if fp8 else self.stored.dtype
        self._working = self._landing = _unallocated(self.stored, dtype, device)
        if fp8:
            self.stored, scale = to_fp8(self.stored.to(device))
            self._scale, self._landing = scale.to(dtype), _unallocated(self.stored, _FP8, device)
        self.is_streamed = is_on_host(self.stored, device)
        self._point_to(self.stored)

    def _point_to(self, x: Tensor) -> None:
        for holder in self.holders:
            holder.data = x

    def store(self, *, on_host: bool) -> None:
        if on_host != self.is_streamed:
            x, device = self.stored, self._device
            self.stored, self.is_streamed = pinned_copy(x, device) if on_host else x.to(device, copy=True), on_host
            self._point_to(self.stored)

    @property
    def unpacked_bytes(self) -> int:
        return 0 if self._scale is None else self._working.nbytes

    def landing(self) -> Tensor:
        """Allocate and return the tensor that the stored one is copied to."""
        return _allocate(self._landing)

    def begin_turn(self) -> None:
        if self._scale is not None:
            _allocate(self._working).copy_(self._landing if self.is_streamed else self.stored).mul_(self._scale)
        if self._scale is not None or self.is_streamed:
            self._point_to(self._working)

    def end_turn(self) -> None:
        self._point_to(self.stored)
        for x in (self._working, self._landing):
            x.untyped_storage().resize_(0)


def frozen_matrices(block: nn.Module) -> list[Tensor]:
    weights = (layer.weight for layer in block.modules() if isinstance(layer, nn.Linear))
    return [x for x in weights if type(x) is nn.Parameter and not x.requires_grad and x.numel()]


def _identity(x: Tensor) -> tuple[object, ...]:
    return x.data_ptr(), x.shape, x.stride(), x.dtype


def _wait_for(arriving: Mapping[_Matrix, Wait]) -> None:
    for wait in arriving.values():
        wait()


class FrozenWeights:
    """The frozen matrices of `blocks`. At most two blocks' are in transit: one in its turn, and the next.

    `aliases` are other tensors that may share their memory, such as those that a checkpoint saves. They follow a matrix
    that moves, but keep the values of those `in_fp8`, of which the device stores `fp8_room` bytes at first.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        device: torch.device,
        aliases: Iterable[Tensor] = (),
        in_fp8: Collection[Tensor] = (),
        fp8_room: float = float("inf"),
    ) -> None:
        self._blocks, self._device, self._aliases = blocks, device, list(aliases)
        self._in_fp8, self._fp8_room = set(in_fp8), fp8_room
        self._lane, self._arriving = Lane(device), dict[_Matrix, Wait]()
        self._in_turn = set[_Matrix]()
        # Sampling ends with a block on its way, whose memory must not be given out again before it has arrived.
        weakref.finalize(self, _wait_for, self._arriving).atexit = False

    @cached_property
    def _of_block(self) -> list[list[_Matrix]]:
        """Take the matrices over on first use, since until then a checkpoint may overwrite them."""
        keys, holders = [], dict[object, list[Tensor]]()
        for weights in map(frozen_matrices, self._blocks):
            keys.append(list(dict.fromkeys(map(_identity, weights))))
            for x in weights:
                holders.setdefault(_identity(x), []).append(x)
        for x in self._aliases:
            if (own := holders.get(_identity(x))) and own[0] not in self._in_fp8:
                own.append(x)
        matrices, room = {}, self._fp8_room
        for key, own in holders.items():
            matrices[key] = matrix = _Matrix(own, self._device, fp8=own[0] in self._in_fp8)
            if matrix.unpacked_bytes:
                matrix.store(on_host=(room := room - matrix.stored.nbytes) < 0)
        return [[matrices[key] for key in own] for own in keys]

    @cached_property
    def _groups(self) -> list[list[_Matrix]]:
        """The matrices by block. Blocks that share weights, as a teacher's and a LoRA student's do, count as one."""
        groups: list[list[_Matrix]] = []
        group_of: dict[_Matrix, list[_Matrix]] = {}
        for own in filter(None, self._of_block):
            if (group := next((group_of[x] for x in own if x in group_of), None)) is None:
                groups.append(group := [])
            group += (new := [x for x in own if x not in group_of])
            group_of |= dict.fromkeys(new, group)
        return groups

    @property
    def blocks(self) -> int:
        """The number of blocks that have frozen matrices of their own."""
        return len(self._groups)

    @property
    def tensors(self) -> set[Tensor]:
        return {holder for group in self._groups for x in group for holder in x.holders}

    @property
    def host_bytes(self) -> int:
        return sum(x.stored.nbytes for group in self._groups for x in group if x.is_streamed)

    @property
    def take_turns(self) -> bool:
        """Whether any matrix is stored in another place or form than its block reads."""
        return any(x.is_streamed or x.unpacked_bytes for group in self._groups for x in group)

    def _choice(self, streamed: int) -> dict[_Matrix, bool]:
        """Spread the streamed blocks evenly, so that each copy has the most compute to hide behind."""
        chosen = spread(self.blocks, Fraction(streamed, self.blocks or 1))
        return {x: on_host for group, on_host in zip(self._groups, chosen, strict=True) for x in group}

    def stored_bytes(self, streamed: int = 0) -> int:
        """Return what stays on the device when this many blocks are streamed."""
        return sum(x.stored.nbytes for x, on_host in self._choice(streamed).items() if not on_host)

    def peak_bytes(self, streamed: int) -> int:
        """Return `stored_bytes` and those of the matrices in transit."""
        choice = self._choice(streamed)
        arriving = sorted(sum(x.stored.nbytes for x in own if choice[x]) for own in self._of_block)
        unpacked = max((sum(x.unpacked_bytes for x in own) for own in self._of_block), default=0)
        return self.stored_bytes(streamed) + sum(arriving[-2:]) + unpacked

    def stream(self, blocks: int) -> None:
        """Store the matrices of this many blocks on the host, and the others on the device."""
        self.rest()
        for matrix, on_host in sorted(self._choice(blocks).items(), key=lambda item: not item[1]):
            matrix.store(on_host=on_host)

    def keep_at_most(self, size: float) -> None:
        """Move matrices to the host until the device stores no more than `size` bytes."""
        self.rest()
        for matrix in (x for group in self._groups for x in group if not x.is_streamed):
            matrix.store(on_host=(size := size - matrix.stored.nbytes) < 0)

    def begin_turn(self, number: int, later: Iterable[int]) -> None:
        """Make a block's matrices ready, and start to copy those of the first streamed one among the `later` blocks."""
        own, upcoming = set(self._of_block[number]), (self._of_block[one] for one in later)
        following = next((one for one in upcoming if any(x.is_streamed and x not in own for x in one)), [])
        self._release_all_but(own, following)
        self._fetch(self._of_block[number])
        for matrix in self._of_block[number]:
            if matrix not in self._in_turn:
                if matrix.is_streamed:
                    self._arriving[matrix]()
                matrix.begin_turn()
                self._in_turn.add(matrix)
                self._arriving.pop(matrix, None)
        self._fetch(following)

    def rest(self) -> None:
        """Free all that is in transit. The weights can then be read and written where they are stored."""
        self._release_all_but(set(), ())

    def _fetch(self, matrices: Iterable[_Matrix]) -> None:
        if new := [x for x in matrices if x.is_streamed and x not in self._arriving and x not in self._in_turn]:
            self._arriving |= dict.fromkeys(new, self._lane.start([x.landing() for x in new], [x.stored for x in new]))

    def _release_all_but(self, own: set[_Matrix], following: Collection[_Matrix]) -> None:
        for matrix in self._in_turn - own:
            matrix.end_turn()
        self._in_turn &= own
        for matrix in self._arriving.keys() - own - set(following):
            self._arriving.pop(matrix)()
            matrix.end_turn()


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
