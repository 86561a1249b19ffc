"""One call's tensors as the kernels take them, and a method for each kernel.

The gated delta rule, chunk by chunk.

In a chunk, Q, K and V have one row a token (Q and K after the L2 norm), S is the incoming state, c = cumsum(g), and

    gamma = exp(c)      rho = exp(c_last - c)      Gamma[i, j] = exp(c[i] - c[j]) for i >= j, else 0

A vector on the left scales rows, and on the right columns. E holds each token's error v - S'^T k.

    A  = (I + strict_lower(K K^T * Gamma) beta)^-1                       prepare.py
    P  = scale (Q K^T * Gamma) beta

    E  = A (V - gamma K S)                                               scans.py
    O  = scale gamma Q S + P E
    S+ = gamma_last S + (rho beta K)^T E

    dV = A^T (P^T dO + rho beta K dS+)
    dS = gamma_last dS+ + (scale gamma Q)^T dO - (gamma K)^T dV

and gradients.py and gates.py give the rest. The forward keeps only A, P and a few numbers a token. The backward
recomputes S and E, scans in reverse, and then treats all chunks at once. It takes the heads in rounds, so that it never
holds the states of all. Where there are too few sequences to fill the GPU, pieces.py cuts them along time.

Products take bf16 operands for bf16 inputs. Other inputs get fp32 operands and buffers: in fp16, a decayed gradient
underflows long before it stops mattering. The state and all sums are fp32.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import Tile
from twinops.fast.common.kernels import longest_first
from twinops.fast.common.launching import as_rows, ceil_div, dense, optional, power_of_two
from twinops.fast.delta_rule._chunks import (
    ScanCall,
    allocate_chunks,
    count_joints,
    is_one_token,
    piece_length,
    scan_launch,
)
from twinops.fast.delta_rule.triton.chunks import in_tiles, prepare_chunks
from twinops.fast.delta_rule.triton.gradients import TERMS, chunk_gradients, gate_gradients, join_gradients
from twinops.fast.delta_rule.triton.scans import join_pieces, one_token, scan_forward, scan_reverse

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


def _prepare(launcher: Launcher, o: Tensor) -> Chunks:
    chunks = Chunks(*allocate_chunks(launcher.call))
    launcher.prepare(chunks, o)
    if launcher.joints:
        launcher.scan(chunks, range(launcher.heads))
        launcher.join(chunks.at_joints, chunks.maps, reverse=False)
    return chunks


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """(o, the final state, what the backward needs)."""
    launcher, o = Launcher(call), call.v.new_empty(call.v.shape)
    final = o.new_empty(call.state_shape, dtype=torch.float32) if want_final else None
    if is_one_token(call):
        launcher.step(o, final)
        return o, final, []
    chunks = _prepare(launcher, o)
    launcher.scan(chunks, range(launcher.heads), o, final)
    return o, final, list(chunks)


def _allocate(
    launcher: Launcher, chunks: Chunks, at_once: int, do: Tensor, dfinal: Tensor | None, dv: Tensor
) -> Backward:
    call, dtype, (slots, heads, _, chunk) = launcher.call, chunks.triangles.dtype, chunks.factors.shape
    key_dtype = call.q.dtype if launcher.finishes_keys else torch.float32
    dq, dk = (dv.new_empty(*dv.shape[:3], launcher.key_size, dtype=key_dtype) for _ in range(2))
    # A chunk's E is last read before its dQ is written.
    e = dq if (dq.shape, dq.dtype) == (dv.shape, dtype) else dv.new_empty(dv.shape, dtype=dtype)
    # A state that the caller gives is exact in fp32, and dg would lose that in sum(S * dS+).
    state_dtype = dtype if call.initial is None and dfinal is None else torch.float32
    states, dstates = (dv.new_empty(slots, at_once, *launcher.sizes[::-1], dtype=state_dtype) for _ in range(2))
    terms = chunks.factors.new_empty(slots, heads, TERMS.value, chunk)
    dinitial = None if call.initial is None else call.initial.new_empty(call.state_shape)
    d_at_joints = torch.empty_like(chunks.at_joints)
    return Backward(as_rows(do, 2), optional(dfinal), d_at_joints, e, states, dstates, terms, dq, dk, dv, dinitial)


def backward(
    call: ScanCall, saved: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    launcher, dv = Launcher(call), call.v.new_empty(call.v.shape)
    chunks = Chunks(*saved) if saved else _prepare(launcher, dv)
    heads, at_once = range(launcher.heads), ceil_div(launcher.heads, launcher.launch.rounds)
    back = _allocate(launcher, chunks, at_once, do, dfinal, dv)
    if launcher.joints:
        launcher.reverse(chunks, heads, back, summary=True)
        launcher.join(back.d_at_joints, chunks.maps, reverse=True)
    for some in (heads[first : first + at_once] for first in heads[::at_once]):
        launcher.scan(chunks, some, back.e, states=back.states)
        launcher.reverse(chunks, some, back)
        launcher.gradients(chunks, some, back)
    (dg, dbeta), dq, dk, dinitial = launcher.gates(chunks, back), back.dq, back.dk, back.dinitial
    del back  # frees the states
    if not launcher.finishes_keys:
        dq = launcher.finish(dq, launcher.q)
        dk = launcher.finish(dk, launcher.k)
    return dq, dk, dv, dg, dbeta, dinitial
