"""Store the frozen matrices of blocks on the host or in FP8, and bring each block's to the device for its turn."""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor, nn

from twinops.devices import compute_dtype
from twinops.train.step.recomputing import spread
from twinops.train.step.transfers import Lane, Wait, is_on_host, pinned_copy

_FP8 = torch.float8_e4m3fn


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
