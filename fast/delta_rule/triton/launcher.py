"""One call's tensors as the kernels take them, and a method for each kernel."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import Tile
from twinops.fast.common.kernels import as_rows, ceil_div, dense, optional, power_of_two
from twinops.fast.common.segments import longest_first
from twinops.fast.delta_rule._chunks import ScanCall, count_joints, piece_length, scan_launch
from twinops.fast.delta_rule.triton.finish import join_gradients
from twinops.fast.delta_rule.triton.gates import gate_gradients
from twinops.fast.delta_rule.triton.gradients import chunk_gradients
from twinops.fast.delta_rule.triton.pieces import join_pieces
from twinops.fast.delta_rule.triton.prepare import prepare_chunks
from twinops.fast.delta_rule.triton.scans import scan_forward, scan_reverse
from twinops.fast.delta_rule.triton.step import one_token
from twinops.fast.delta_rule.triton.tiles import in_tiles

_JOIN_ROWS = 16
_STEP_VALUES = 32
_LINK_VALUES, _LINK_ELEMENTS = 16, 128 * 64


class Chunks(NamedTuple):
    """What `allocate_chunks` makes."""

    triangles: Tensor
    factors: Tensor
    at_joints: Tensor
    maps: Tensor


class Backward(NamedTuple):
    """The tensors of a backward pass. `states` and `dstates` hold one round's heads."""

    do: Tensor
    dfinal: Tensor | None
    d_at_joints: Tensor
    e: Tensor
    states: Tensor
    dstates: Tensor
    terms: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dinitial: Tensor | None


class Launcher:
    def __init__(self, call: ScanCall) -> None:
        self.call, self.launch = call, scan_launch(call.q)
        self.q, self.k, self.v = as_rows(call.q, 2), as_rows(call.k, 2), as_rows(call.v, 2)
        self.g, self.beta = dense(call.g), dense(call.beta)
        self.initial, self.offsets = optional(call.initial), optional(call.offsets)
        _, self.tokens, self.key_heads, self.key_size = call.q.shape
        self.order = None if self.offsets is None else longest_first(self.offsets, self.tokens)
        self.sequences, self.heads, _, self.value_size = call.state_shape
        self.group, self.joints = self.heads // self.key_heads, count_joints(call)
        self.cutting = self.sequences, self.tokens, piece_length(call), self.joints
        self.sizes = self.key_size, self.value_size
        self.keys = power_of_two(self.key_size, 16)
        self.described = self.launch.described and all(size == power_of_two(size, 64) for size in self.sizes)
        self.finishes_keys = self.group == 1 and (self.key_size <= self.launch.gradients.columns or not call.normalise)

    def step(self, o: Tensor, final: Tensor | None) -> None:
        one_token[(self.sequences * self.heads, ceil_div(self.value_size, _STEP_VALUES))](
            self.q, self.k, self.v, self.g, self.beta, self.initial, final, o, self.q.stride(0), self.k.stride(0),
            self.v.stride(0), self.call.scale, self.heads, self.group, self.call.normalise, *self.sizes, self.keys,
            _STEP_VALUES,
        )  # fmt: skip

    def prepare(self, chunks: Chunks, o: Tensor) -> None:
        prepare_chunks[(len(chunks.factors) * self.heads,)](
            self.q, self.k, self.g, self.beta, self.offsets, *chunks[:2], o, self.q.stride(0), self.k.stride(0),
            self.call.scale, self.sequences, self.tokens, self.heads, self.group, self.call.normalise, *self.sizes,
            self.launch.chunk, self.keys, num_warps=self.launch.prepare_warps, maxnreg=self.launch.prepare_registers,
        )  # fmt: skip

    def scan(
        self,
        chunks: Chunks,
        heads: range,
        result: Tensor | None = None,
        final: Tensor | None = None,
        states: Tensor | None = None,
    ) -> None:
        tile = self._fitted(self.launch.forward if states is None else self.launch.states, states)
        across = ceil_div(self.value_size, tile.rows) + (ceil_div(self.key_size, tile.rows) if result is None else 0)
        scan_forward[(self._pieces(result is None) * len(heads) * across,)](
            *self._tokens(self.keys, self.q, self.k), *self._tokens(tile.rows, self.v), *chunks[:2], self.offsets,
            self.order, self.initial, *chunks[2:], final, *self._tokens(tile.rows, result),
            *self._states(tile.rows, self.keys, states), *self._scan_sizes(tile, heads), num_warps=tile.warps,
        )  # fmt: skip

    def reverse(self, chunks: Chunks, heads: range, back: Backward, *, summary: bool = False) -> None:
        dv, dstates = (None, None) if summary else (back.dv, back.dstates)
        tile = self._fitted(self.launch.forward if summary else self.launch.reverse, dstates)
        scan_reverse[(self._pieces(summary) * len(heads) * ceil_div(self.value_size, tile.rows),)](
            *self._tokens(self.keys, self.q, self.k), *self._tokens(tile.rows, back.do), *chunks[:2], self.offsets,
            self.order, back.dfinal, back.d_at_joints, back.dinitial, *self._tokens(tile.rows, dv),
            *self._states(tile.rows, self.keys, dstates), *self._scan_sizes(tile, heads), num_warps=tile.warps,
        )  # fmt: skip

    def join(self, at_joints: Tensor, maps: Tensor, *, reverse: bool) -> None:
        join_pieces[(self.joints * self.heads * ceil_div(self.value_size, _LINK_VALUES),)](
            at_joints, maps, self.offsets, *self.cutting, self.heads, reverse, *self.sizes, self.keys,
            min(self.keys, _LINK_ELEMENTS // self.keys), _LINK_VALUES, num_warps=8, num_stages=1,
        )  # fmt: skip

    def gradients(self, chunks: Chunks, heads: range, back: Backward) -> None:
        tile = self._fitted(self.launch.gradients)
        # On Hopper, the assembler of Triton 3.6 can make a wrong address for a narrower tile of keys.
        keys = min(tile.columns, max(self.keys, 64))
        dtype = tl.bfloat16 if back.e.dtype == torch.bfloat16 else tl.float32
        chunk_gradients[(len(chunks.factors) * len(heads),)](
            *self._tokens(keys, self.q, self.k), self.beta, *self._tokens(tile.rows, back.do, back.e, back.dv),
            *self._states(tile.rows, keys, back.states, back.dstates), back.states, back.dstates, chunks.factors,
            self.offsets, *self._tokens(keys, back.dq, back.dk), back.terms, self.call.scale, self.sequences,
            self.tokens, self.heads, self.group, heads.start, len(heads), self.finishes_keys and self.call.normalise,
            dtype, *self.sizes, self.launch.chunk, keys, tile.rows, **tile.options,
        )  # fmt: skip

    def gates(self, chunks: Chunks, back: Backward) -> tuple[Tensor, Tensor]:
        dg, dbeta = torch.empty_like(self.g), torch.empty_like(self.beta)
        gate_gradients[(len(back.terms) * self.heads,)](
            back.terms, chunks.factors, self.beta, self.offsets, dg, dbeta, back.dq, back.dk, back.dv, self.sequences,
            self.tokens, self.heads, *self.sizes, self.launch.chunk, num_warps=1,
        )  # fmt: skip
        return dg, dbeta

    def finish(self, partial: Tensor, x: Tensor) -> Tensor:
        dx = x.new_empty(self.call.q.shape)
        join_gradients[(ceil_div(x.shape[0], _JOIN_ROWS) * self.key_heads,)](
            partial, x, dx, x.stride(0), x.shape[0], self.key_heads, self.group, self.call.normalise, self.key_size,
            _JOIN_ROWS, self.keys,
        )  # fmt: skip
        return dx

    def _tokens(self, columns: int, *tensors: Tensor | None) -> list[Any]:
        matrices = (None if x is None else x.view(len(self.q), -1) for x in tensors)
        return [in_tiles(x, self.launch.chunk, columns, self.described) for x in matrices]

    def _states(self, rows: int, columns: int, *tensors: Tensor | None) -> list[Any]:
        matrices = (None if x is None else x.view(-1, self.key_size) for x in tensors)
        # A descriptor's store passes through shared memory, which has no room for a state in fp32.
        return [in_tiles(x, rows, columns, self.described and x is not None and x.itemsize == 2) for x in matrices]

    def _fitted(self, tile: Tile, stored: Tensor | None = None) -> Tile:
        """The tile cut down to the value size, with no more warps than its rows can use."""
        if stored is not None and stored.dtype == torch.float32 and self.keys > 128:  # they take a stage's memory
            tile = tile._replace(stages=max(1, tile.stages - 1))
        values = min(tile.rows, power_of_two(self.value_size, 16))
        return tile if values == tile.rows else tile._replace(rows=values, warps=min(tile.warps, 4))

    def _pieces(self, summary: bool) -> int:
        return self.joints if summary else self.joints + self.sequences

    def _scan_sizes(self, tile: Tile, heads: range) -> tuple[int, ...]:
        launch = self.heads, self.group, heads.start, len(heads)
        return *self.cutting, *launch, *self.sizes, self.launch.chunk, self.keys, tile.rows, tile.stages
