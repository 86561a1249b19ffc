"""The gated delta rule, chunk by chunk.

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

and gradients.py gives the rest. The forward is two launches and keeps only A, P and a few numbers a token. The
backward is three: it recomputes S and E, scans in reverse, and then treats all chunks at once.

Products take bf16 operands for bf16 inputs. Other inputs get fp32 operands and buffers: in fp16, a decayed gradient
underflows long before it stops mattering. The state and all sums are fp32.
"""

import torch
from torch import Tensor

from twinops.fast.chunks import ScanCall, allocate_chunks, is_one_token, scan_launch
from twinops.fast.kernels.delta_rule.gradients import chunk_gradients, join_gradients
from twinops.fast.kernels.delta_rule.prepare import prepare_chunks
from twinops.fast.kernels.delta_rule.scans import scan_forward, scan_reverse
from twinops.fast.kernels.delta_rule.step import one_token
from twinops.fast.kernels.layout import as_rows, ceil_div, dense, optional, power_of_two
from twinops.fast.kernels.segments import longest_first
from twinops.fast.launch import Tile

_JOIN_ROWS = 16
_STEP_VALUES = 32


class _Launcher:
    """One call's tensors as the kernels take them, and a method for each kernel."""

    def __init__(self, call: ScanCall) -> None:
        self.call, self.launch = call, scan_launch(call.q)
        self.q, self.k, self.v = as_rows(call.q, 2), as_rows(call.k, 2), as_rows(call.v, 2)
        self.g, self.beta = dense(call.g), dense(call.beta)
        self.initial, self.offsets = optional(call.initial), optional(call.offsets)
        _, self.tokens, self.key_heads, self.key_size = call.q.shape
        self.order = None if self.offsets is None else longest_first(self.offsets, self.tokens)
        self.sequences, self.heads, _, self.value_size = call.state_shape
        self.group = self.heads // self.key_heads
        self.strides = (self.q.stride(0), self.k.stride(0))
        self.sizes = (self.key_size, self.value_size)
        self.keys = power_of_two(self.key_size, 16)

    def step(self, o: Tensor, final: Tensor | None) -> None:
        one_token[(self.sequences * self.heads, ceil_div(self.value_size, _STEP_VALUES))](
            self.q, self.k, self.v, self.g, self.beta, self.initial, final, o, *self.strides, self.v.stride(0),
            self.call.scale, self.heads, self.group, self.call.normalise, *self.sizes, self.keys, _STEP_VALUES,
        )  # fmt: skip

    def prepare(self, o: Tensor) -> list[Tensor]:
        chunks = allocate_chunks(self.call)
        prepare_chunks[(chunks[0].shape[0] * self.heads,)](
            self.q, self.k, self.g, self.beta, self.offsets, *chunks, o, *self.strides, self.call.scale,
            self.sequences, self.tokens, self.heads, self.group, self.call.normalise, *self.sizes, self.launch.chunk,
            self.keys, num_warps=self.launch.prepare_warps,
        )  # fmt: skip
        return chunks

    def scan(self, chunks: list[Tensor], final: Tensor | None, result: Tensor, states: Tensor | None) -> None:
        tile = self.launch.forward if states is None else self.launch.states
        tile, grid = self._split_values(tile)
        scan_forward[grid](
            self.q, self.k, self.v, *chunks, self.offsets, self.order, self.initial, final, result, states,
            *self.strides, self.v.stride(0), self.tokens, self.heads, self.group, *self.sizes, self.launch.chunk,
            self.keys, tile.rows, **tile.options,
        )  # fmt: skip

    def reverse(
        self,
        chunks: list[Tensor],
        do: Tensor,
        dfinal: Tensor | None,
        dinitial: Tensor | None,
        dv: Tensor,
        dstates: Tensor,
    ) -> None:
        tile, grid = self._split_values(self.launch.reverse)
        scan_reverse[grid](
            self.q, self.k, do, *chunks, self.offsets, self.order, dfinal, dinitial, dv, dstates, *self.strides,
            do.stride(0), self.tokens, self.heads, self.group, *self.sizes, self.launch.chunk, self.keys, tile.rows,
            **tile.options,
        )  # fmt: skip

    def gradients(
        self, factors: Tensor, do: Tensor, e: Tensor, dv: Tensor, states: Tensor, dstates: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        tile, call = self.launch.gradients, self.call
        whole = self.group == 1 and (self.key_size <= tile.columns or not call.normalise)
        dq = call.q.new_empty(*call.v.shape[:3], self.key_size, dtype=call.q.dtype if whole else torch.float32)
        dk, dg, dbeta = torch.empty_like(dq), torch.empty_like(self.g), torch.empty_like(self.beta)
        chunk_gradients[(factors.shape[0] * self.heads,)](
            self.q, self.k, self.g, self.beta, do, e, dv, states, dstates, factors, self.offsets, dq, dk, dg, dbeta,
            *self.strides, do.stride(0), call.scale, self.sequences, self.tokens, self.heads, self.group,
            whole and call.normalise, *self.sizes, self.launch.chunk, min(tile.columns, self.keys),
            self._split_values(tile)[0].rows, **tile.options,
        )  # fmt: skip
        if not whole:
            dq, dk = self._join(dq, self.q), self._join(dk, self.k)
        return dq, dk, dg, dbeta

    def _join(self, partial: Tensor, x: Tensor) -> Tensor:
        dx = x.new_empty(self.call.q.shape)
        join_gradients[(ceil_div(x.shape[0], _JOIN_ROWS) * self.key_heads,)](
            partial, x, dx, x.stride(0), x.shape[0], self.key_heads, self.group, self.call.normalise, self.key_size,
            _JOIN_ROWS, self.keys,
        )  # fmt: skip
        return dx

    def _split_values(self, tile: Tile) -> tuple[Tile, tuple[int]]:
        """The tile cut down to the value size, with no more warps than its rows can use, and the grid."""
        values = min(tile.rows, power_of_two(self.value_size, 16))
        tile = tile._replace(rows=values, warps=min(tile.warps, max(4, values // 16)))
        return tile, (self.sequences * self.heads * ceil_div(self.value_size, values),)


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """(o, the final state, what the backward needs)."""
    launcher, o = _Launcher(call), call.v.new_empty(call.v.shape)
    final = o.new_empty(call.state_shape, dtype=torch.float32) if want_final else None
    if is_one_token(call):
        launcher.step(o, final)
        return o, final, []
    chunks = launcher.prepare(o)
    launcher.scan(chunks, final, o, None)
    return o, final, chunks


def backward(
    call: ScanCall, chunks: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    launcher, do, dv = _Launcher(call), as_rows(do, 2), call.v.new_empty(call.v.shape)
    chunks = chunks or launcher.prepare(dv)
    a, _, factors = chunks
    e = a.new_empty(call.v.shape)
    # A state that the caller gives is exact in fp32, and dg would lose that in sum(S * dS+).
    state_dtype = a.dtype if call.initial is None and dfinal is None else torch.float32
    states = a.new_empty(*a.shape[:2], launcher.value_size, launcher.key_size, dtype=state_dtype)
    dstates = torch.empty_like(states)
    dinitial = None if call.initial is None else call.initial.new_empty(call.state_shape)
    launcher.scan(chunks, None, e, states)
    launcher.reverse(chunks, do, optional(dfinal), dinitial, dv, dstates)
    dq, dk, dg, dbeta = launcher.gradients(factors, do, e, dv, states, dstates)
    return dq, dk, dv, dg, dbeta, dinitial
