"""The gated delta rule, chunk by chunk.

In a chunk, Q, K and V have one row a token (Q and K after the L2 norm), S is the incoming state, c = cumsum(g), and

    gamma = exp(c)      rho = exp(c_last - c)      Gamma[i, j] = exp(c[i] - c[j]) for i >= j, else 0

A vector on the left scales rows, and on the right columns. E holds each token's error v - S'^T k.

    A  = (I + strict_lower(K K^T * Gamma) beta)^-1                       chunks.py
    P  = scale (Q K^T * Gamma) beta

    E  = A (V - gamma K S)                                               scans.py
    O  = scale gamma Q S + P E
    S+ = gamma_last S + (rho beta K)^T E

    dV = A^T (P^T dO + rho beta K dS+)
    dS = gamma_last dS+ + (scale gamma Q)^T dO - (gamma K)^T dV

and gradients.py gives the rest. The forward saves only A, P and a few numbers a token. The backward recomputes S and E,
scans in reverse, and then treats all chunks at once. It takes the heads in rounds, so that it never holds the states of
all; one round would save 3 to 7% of the time. Where too few sequences fill the GPU, they are split along time.

Matmuls take bf16 operands for bf16 inputs. Other inputs get fp32 operands and buffers: in fp16, a decayed gradient
underflows long before it stops mattering. The state and all accumulators are fp32.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import Tile
from twinops.fast.common.kernels import longest_first
from twinops.fast.common.launching import aligned, aligned_or_none, as_rows, ceil_div, next_power_of_2
from twinops.fast.delta_rule._chunks import Chunks, ScanCall, allocate_chunks, is_one_token, split_along_time
from twinops.fast.delta_rule.configs import ScanConfig, config_for
from twinops.fast.delta_rule.triton.chunks import prepare_chunks, tile_source
from twinops.fast.delta_rule.triton.gradients import TERMS, chunk_gradients, gate_gradients, join_gradients
from twinops.fast.delta_rule.triton.scans import join_pieces, one_token, scan_forward, scan_reverse

_FINISH_ROWS = 16
_GATE_HEADS = 8  # a token's gates of this many fill a sector of memory
DECODE_BLOCK_V = 32
_JOIN_BLOCK_V, _JOIN_MAP_ELEMENTS = 16, 128 * 64


class _Backward(NamedTuple):
    """The tensors of a backward pass. `states` and `dstates` hold one round's heads."""

    do: Tensor
    e: Tensor
    states: Tensor
    dstates: Tensor
    terms: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor
    dinitial: Tensor | None


class BaseLauncher:
    """One call's sizes and gates, and the launches that the Gluon backend shares."""

    def __init__(self, call: ScanCall) -> None:
        self.call, self.split = call, split_along_time(call)
        self.g, self.beta = aligned(call.g), aligned(call.beta)
        self.initial, self.cu_seqlens = aligned_or_none(call.initial), aligned_or_none(call.cu_seqlens)
        batch, self.tokens, self.key_heads, self.key_size = call.q.shape
        self.order = None if self.cu_seqlens is None else longest_first(self.cu_seqlens, self.tokens)
        self.sequences, self.heads, _, self.value_size = call.state_shape
        self.rows, self.group = batch * self.tokens, self.heads // self.key_heads
        _, self.piece_len, self.boundaries = self.split
        self.block_k = next_power_of_2(self.key_size, at_least=16)

    @property
    def counts(self) -> dict[str, int]:
        """The arguments that most kernels take."""
        return {"sequences": self.sequences, "tokens": self.tokens, "heads": self.heads, "group": self.group}

    def join(self, boundary_states: Tensor, maps: Tensor, *, reverse: bool, stages: int = 1) -> None:
        join_pieces[(self.boundaries * self.heads * ceil_div(self.value_size, _JOIN_BLOCK_V),)](
            boundary_states=boundary_states, maps=maps, cu_seqlens=self.cu_seqlens, sequences=self.sequences,
            tokens=self.tokens, piece_len=self.piece_len, boundaries=self.boundaries, heads=self.heads, REVERSE=reverse,
            K=self.key_size, V=self.value_size, BLOCK_K=self.block_k,
            BLOCK_INNER=min(self.block_k, _JOIN_MAP_ELEMENTS // self.block_k), BLOCK_V=_JOIN_BLOCK_V, STAGES=stages,
            num_warps=8, num_stages=1,
        )  # fmt: skip

    def gates(self, chunks: Chunks, terms: Tensor, dq: Tensor, dk: Tensor, dv: Tensor) -> tuple[Tensor, Tensor]:
        dg, dbeta = torch.empty_like(self.g), torch.empty_like(self.beta)
        gate_gradients[(terms.shape[0] * ceil_div(self.heads, _GATE_HEADS),)](
            terms=terms, factors=chunks.factors, beta_in=self.beta, cu_seqlens=self.cu_seqlens, dg_out=dg,
            dbeta_out=dbeta, dq=dq, dk=dk, dv=dv, sequences=self.sequences, tokens=self.tokens, heads=self.heads,
            K=self.key_size, V=self.value_size, CHUNK=self.split.chunk, HEADS=_GATE_HEADS, num_warps=4,
        )  # fmt: skip
        return dg, dbeta

    def finish(self, partial: Tensor, x: Tensor | None, l2norm: bool, row_scales: Tensor | None = None) -> Tensor:
        """Return the gradient of q or k from that of each value head. Only the L2 norm reads x, which is their rows."""
        dx = self.call.q.new_empty(*self.call.q.shape)
        join_gradients[(ceil_div(self.rows, _FINISH_ROWS) * self.key_heads,)](
            partial=partial, x_in=x, dx_out=dx, x_stride=0 if x is None else x.stride(0), rows=self.rows,
            key_heads=self.key_heads, group=self.group, L2NORM=l2norm, K=self.key_size, ROWS=_FINISH_ROWS,
            BLOCK_K=self.block_k, row_scales=row_scales,
        )  # fmt: skip
        return dx


class Launcher(BaseLauncher):
    """One call's tensors as the kernels take them, with a method that launches each kernel."""

    def __init__(self, call: ScanCall, config: ScanConfig | None = None) -> None:
        super().__init__(call)
        self.config = config or config_for(call.q)
        self.q, self.k, self.v = as_rows(call.q, 2), as_rows(call.k, 2), as_rows(call.v, 2)
        self.tma = self.config.tma and all(
            size == next_power_of_2(size, at_least=64) for size in (self.key_size, self.value_size)
        )
        # Whether one program of `chunk_gradients` sees all that a row of dQ or dK needs.
        self.finishes_keys = self.group == 1 and (self.key_size <= self.config.gradients.columns or not call.l2norm)

    def decode(self, o: Tensor, final: Tensor | None) -> None:
        one_token[(self.sequences * self.heads, ceil_div(self.value_size, DECODE_BLOCK_V))](
            q_in=self.q, k_in=self.k, v_in=self.v, g_in=self.g, beta_in=self.beta, initial=self.initial, final=final,
            o=o, q_stride=self.q.stride(0), k_stride=self.k.stride(0), v_stride=self.v.stride(0), scale=self.call.scale,
            heads=self.heads, group=self.group, L2NORM=self.call.l2norm, K=self.key_size, V=self.value_size,
            BLOCK_K=self.block_k, BLOCK_V=DECODE_BLOCK_V,
        )  # fmt: skip

    def prepare(self, o: Tensor) -> Chunks:
        """Return A, P and the factors of every chunk, and the state at every boundary."""
        chunks, config = allocate_chunks(self.call, self.split), self.config
        prepare_chunks[(chunks.factors.shape[0] * self.heads,)](
            q_in=self.q, k_in=self.k, g_in=self.g, beta_in=self.beta, cu_seqlens=self.cu_seqlens,
            triangles=chunks.triangles, factors=chunks.factors, o=o, q_stride=self.q.stride(0),
            k_stride=self.k.stride(0), scale=self.call.scale, **self.counts, L2NORM=self.call.l2norm, K=self.key_size,
            V=self.value_size, CHUNK=config.chunk, BLOCK_K=self.block_k, num_warps=config.prepare_warps,
            maxnreg=config.prepare_registers,
        )  # fmt: skip
        if self.boundaries:
            self.scan(chunks, range(self.heads))
            self.join(chunks.boundary_states, chunks.maps, reverse=False)
        return chunks

    def scan(
        self,
        chunks: Chunks,
        heads: range,
        *,
        result: Tensor | None = None,
        final: Tensor | None = None,
        states: Tensor | None = None,
    ) -> None:
        tile, map_only = (
            self._fit(self.config.forward if states is None else self.config.states, states),
            result is None,
        )
        block_k, block_v = self.block_k, tile.rows
        blocks = ceil_div(self.value_size, block_v) + (ceil_div(self.key_size, block_v) if map_only else 0)
        scan_forward[(self._pieces(map_only) * len(heads) * blocks,)](
            q_in=self._tokens(self.q, block_k), k_in=self._tokens(self.k, block_k), v_in=self._tokens(self.v, block_v),
            triangles=chunks.triangles, factors=chunks.factors, cu_seqlens=self.cu_seqlens, order=self.order,
            initial=self.initial, boundary_states=chunks.boundary_states, maps=chunks.maps, final=final,
            result=self._tokens(result, block_v), states=self._states(states, block_v, block_k), **self.counts,
            piece_len=self.piece_len, boundaries=self.boundaries, first_head=heads.start, round_heads=len(heads),
            K=self.key_size, V=self.value_size, CHUNK=self.config.chunk, BLOCK_K=block_k, BLOCK_V=block_v,
            STAGES=tile.stages, num_warps=tile.warps, **self._by_channel(),
        )  # fmt: skip

    def boundary_dstates(self, chunks: Chunks, do: Tensor, dfinal: Tensor | None) -> Tensor:
        """Return dS at every boundary."""
        dstates = torch.empty_like(chunks.boundary_states)
        if self.boundaries:
            self.reverse(chunks, range(self.heads), do, dfinal, dstates)
            self.join(dstates, chunks.maps, reverse=True)
        return dstates

    def reverse(
        self,
        chunks: Chunks,
        heads: range,
        do: Tensor,
        dfinal: Tensor | None,
        boundary_dstates: Tensor,
        back: _Backward | None = None,
    ) -> None:
        dv, dstates, dinitial = (None, None, None) if back is None else (back.dv, back.dstates, back.dinitial)
        map_only = back is None
        tile = self._fit(self.config.forward if map_only else self.config.reverse, dstates)
        block_k, block_v = self.block_k, tile.rows
        scan_reverse[(self._pieces(map_only) * len(heads) * ceil_div(self.value_size, block_v),)](
            q_in=self._tokens(self.q, block_k), k_in=self._tokens(self.k, block_k), do_in=self._tokens(do, block_v),
            triangles=chunks.triangles, factors=chunks.factors, cu_seqlens=self.cu_seqlens, order=self.order,
            dfinal=dfinal, boundary_dstates=boundary_dstates, dinitial=dinitial, dv_out=self._tokens(dv, block_v),
            dstates=self._states(dstates, block_v, block_k), **self.counts, piece_len=self.piece_len,
            boundaries=self.boundaries, first_head=heads.start, round_heads=len(heads), K=self.key_size,
            V=self.value_size, CHUNK=self.config.chunk, BLOCK_K=block_k, BLOCK_V=block_v, STAGES=tile.stages,
            num_warps=tile.warps, **self._by_channel(),
        )  # fmt: skip

    def gradients(self, chunks: Chunks, heads: range, back: _Backward) -> None:
        tile = self._fit(self.config.gradients)
        # On Hopper, the assembler of Triton 3.6 can make a wrong address for a narrower tile of keys.
        block_k, block_v = min(tile.columns, max(self.block_k, 64)), tile.rows
        chunk_gradients[(chunks.factors.shape[0] * len(heads),)](
            q_in=self._tokens(self.q, block_k), k_in=self._tokens(self.k, block_k), beta_in=self.beta,
            do_in=self._tokens(back.do, block_v), e_in=self._tokens(back.e, block_v),
            dv_in=self._tokens(back.dv, block_v), states=self._states(back.states, block_v, block_k),
            dstates=self._states(back.dstates, block_v, block_k), flat_states=back.states, flat_dstates=back.dstates,
            factors=chunks.factors, cu_seqlens=self.cu_seqlens, dq_out=self._tokens(back.dq, block_k),
            dk_out=self._tokens(back.dk, block_k), terms=back.terms, scale=self.call.scale, **self.counts,
            first_head=heads.start, round_heads=len(heads), L2NORM=self.finishes_keys and self.call.l2norm,
            DTYPE=tl.bfloat16 if back.e.dtype == torch.bfloat16 else tl.float32, K=self.key_size, V=self.value_size,
            CHUNK=self.config.chunk, BLOCK_K=block_k, BLOCK_V=block_v, num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip

    def _by_channel(self) -> dict[str, Any]:
        """Return the scans' arguments for a decay by channel, which this rule does not have."""
        return {"k_out_in": None, "decays": None}

    def _tokens(self, x: Tensor | None, columns: int) -> Any:
        """Return a tensor with a row for each token, to be moved in tiles of [chunk, columns]."""
        if x is None:
            return None
        return tile_source(x if x.ndim == 2 else x.view(self.rows, -1), self.config.chunk, columns, self.tma)

    def _states(self, x: Tensor | None, rows: int, columns: int) -> Any:
        """Return a buffer of transposed states, to be moved in tiles of [rows, columns]."""
        # A TMA store passes through shared memory, which has no room for a state in fp32.
        return (
            None if x is None else tile_source(x.view(-1, self.key_size), rows, columns, self.tma and x.itemsize == 2)
        )

    def _fit(self, tile: Tile, stored: Tensor | None = None) -> Tile:
        """Shrink a tile to the value size, with no more warps than its rows can use."""
        if stored is not None and stored.dtype == torch.float32 and self.block_k > 128:  # they take a stage's memory
            tile = tile._replace(stages=max(1, tile.stages - 1))
        rows = min(tile.rows, next_power_of_2(self.value_size, at_least=16))
        return tile if rows == tile.rows else tile._replace(rows=rows, warps=min(tile.warps, 4))

    def _pieces(self, map_only: bool) -> int:
        return self.boundaries if map_only else self.boundaries + self.sequences


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Return (o, the final state, what the backward needs)."""
    launcher, o = Launcher(call), call.v.new_empty(call.v.shape)
    final = o.new_empty(call.state_shape, dtype=torch.float32) if want_final else None
    if is_one_token(call):
        launcher.decode(o, final)
        return o, final, []
    chunks = launcher.prepare(o)
    launcher.scan(chunks, range(launcher.heads), result=o, final=final)
    return o, final, list(chunks)


def _allocate_backward(
    launcher: Launcher, chunks: Chunks, round_heads: int, do: Tensor, dfinal: Tensor | None, dv: Tensor
) -> _Backward:
    call, dtype, (slots, heads, _, chunk) = launcher.call, chunks.triangles.dtype, chunks.factors.shape
    key_dtype = call.q.dtype if launcher.finishes_keys else torch.float32
    dq, dk = (dv.new_empty(*dv.shape[:3], launcher.key_size, dtype=key_dtype) for _ in range(2))
    # A chunk's E is last read before its dQ is written.
    e = dq if (dq.shape, dq.dtype) == (dv.shape, dtype) else dv.new_empty(dv.shape, dtype=dtype)
    # A state that the caller gives is exact in fp32, and dg would lose that in sum(S * dS+).
    state_dtype = dtype if call.initial is None and dfinal is None else torch.float32
    state_shape = slots, round_heads, launcher.value_size, launcher.key_size
    states, dstates = (dv.new_empty(state_shape, dtype=state_dtype) for _ in range(2))
    terms = chunks.factors.new_empty(slots, heads, TERMS.value, chunk)
    dinitial = None if call.initial is None else call.initial.new_empty(call.state_shape)
    return _Backward(do, e, states, dstates, terms, dq, dk, dv, dinitial)


def backward(
    call: ScanCall, saved: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Return (dq, dk, dv, dg, dbeta, dinitial)."""
    launcher, dv = Launcher(call), call.v.new_empty(call.v.shape)
    chunks = Chunks(*saved) if saved else launcher.prepare(dv)
    heads, round_heads = range(launcher.heads), ceil_div(launcher.heads, launcher.config.rounds)
    do, dfinal = as_rows(do, 2), aligned_or_none(dfinal)
    back = _allocate_backward(launcher, chunks, round_heads, do, dfinal, dv)
    boundary_dstates = launcher.boundary_dstates(chunks, do, dfinal)
    for some in (heads[first : first + round_heads] for first in heads[::round_heads]):
        launcher.scan(chunks, some, result=back.e, states=back.states)
        launcher.reverse(chunks, some, do, dfinal, boundary_dstates, back)
        launcher.gradients(chunks, some, back)
    dg, dbeta = launcher.gates(chunks, back.terms, back.dq, back.dk, dv)
    dq, dk, dinitial = back.dq, back.dk, back.dinitial
    del back  # frees the states
    if not launcher.finishes_keys:
        dq = launcher.finish(dq, launcher.q, call.l2norm)
        dk = launcher.finish(dk, launcher.k, call.l2norm)
    return dq, dk, dv, dg, dbeta, dinitial
