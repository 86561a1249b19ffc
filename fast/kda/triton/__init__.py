"""Kimi delta attention, chunk by chunk: delta_rule/triton/__init__.py's equations, with a decay for each key channel.

gamma and rho are then matrices like K, and the decay between two tokens sits inside the sum over channels:

    (Q K^T * Gamma)[i, j] = sum over d of Q[i, d] K[j, d] exp(c[i, d] - c[j, d])

A matmul needs that exponential as a product of two, and exp(-c[j]) overflows. So the chunk is halved, level by level.
A pair j < i belongs to the one level at which they lie in the two halves of one block, and its decay is that from j to
the block's middle times that from there to i. Both are at most 1, and each exponent is a sum of g, not a difference of
sums: nothing overflows or cancels, at any decay.

chunks.py makes P and A in this way, and Q gamma, K gamma and K rho, which the gated delta rule's scans take in place of
q and k. The backward makes those three again, in the buffers of the gradients. Every kernel computes the gate from the
raw g, so the log decays are never stored.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from twinops.fast.common.kernels import sum_partials
from twinops.fast.common.launching import aligned_or_none, as_rows, ceil_div
from twinops.fast.delta_rule._chunks import Chunks, ScanCall, allocate_chunks, is_one_token
from twinops.fast.delta_rule.triton import DECODE_BLOCK_V, Launcher, _allocate_backward, _Backward
from twinops.fast.kda._call import DecayGate, allocate_products
from twinops.fast.kda.configs import config_for
from twinops.fast.kda.triton.chunks import one_decayed_token, prepare_decayed_chunks, write_spans
from twinops.fast.kda.triton.gradients import decayed_chunk_gradients, zero_padded_gradients


class _Scans(Launcher):
    """The gated delta rule's scans, over a decayed q and k for each value head."""

    def __init__(self, launcher: Launcher, q_gamma: Tensor, k_gamma: Tensor, k_rho: Tensor, decays: Tensor) -> None:
        vars(self).update(vars(launcher))
        self.q, self.k, self.k_rho, self.decays, self.group = q_gamma, k_gamma, k_rho, decays, 1

    def _by_channel(self) -> dict[str, Any]:
        return {"k_out_in": self._tokens(self.k_rho, self.block_k), "decays": self.decays}


class DecayLauncher(Launcher):
    """A `Launcher` with the kernels for a decay by channel."""

    def __init__(self, call: ScanCall, gate: DecayGate) -> None:
        super().__init__(call, config_for(call.q))
        self.gate = {"a_log": aligned_or_none(gate.a_log), "dt_bias": aligned_or_none(gate.dt_bias)}
        self.lower_bound = gate.lower_bound
        self.sizes = {
            "K": self.key_size, "V": self.value_size, "CHUNK": self.config.chunk,
            "LEVELS": self.config.chunk.bit_length() - 1,
        }  # fmt: skip

    @cached_property
    def spans(self) -> Tensor:
        chunk, levels = self.config.chunk, self.sizes["LEVELS"]
        spans = self.q.new_empty(
            levels + 2, chunk, chunk, dtype=None if self.q.dtype == torch.bfloat16 else torch.float32
        )
        write_spans[(len(spans),)](spans, CHUNK=chunk, LEVELS=levels)
        return spans

    def decode(self, o: Tensor, final: Tensor | None) -> None:
        one_decayed_token[(self.sequences * self.heads, ceil_div(self.value_size, DECODE_BLOCK_V))](
            q_in=self.q, k_in=self.k, v_in=self.v, g_in=self.g, beta_in=self.beta, **self.gate, initial=self.initial,
            final=final, o=o, q_stride=self.q.stride(0), k_stride=self.k.stride(0), v_stride=self.v.stride(0),
            scale=self.call.scale, lower_bound=self.lower_bound, heads=self.heads, group=self.group,
            L2NORM=self.call.l2norm, K=self.key_size, V=self.value_size, BLOCK_K=self.block_k, BLOCK_V=DECODE_BLOCK_V,
        )  # fmt: skip

    def prepare_all(self, o: Tensor) -> tuple[Chunks, Tensor, _Scans]:
        """Return what `Launcher.prepare` does, the decayed products, and the scans."""
        chunks = allocate_chunks(self.call)
        products = allocate_products(chunks)
        scans = self.decay(chunks, [products.new_empty(self.g.shape) for _ in range(3)], products, o)
        if self.boundaries:
            scans.scan(chunks, range(self.heads))
            scans.join(chunks.boundary_states, chunks.maps, reverse=False)
        return chunks, products, scans

    def decay(
        self, chunks: Chunks, buffers: list[Tensor], products: Tensor | None = None, o: Tensor | None = None
    ) -> _Scans:
        """Put the decayed q and k in three buffers, for the scans. With `products`, fill that and `chunks` too."""
        slots = chunks.factors.shape[0]
        q_gamma, k_gamma, k_rho = (x.view(self.rows, -1) for x in buffers)
        decays = chunks.factors.new_empty(slots, self.heads, self.key_size)
        # The levels' masks cost as much for any number of keys. Without them, narrow tiles let more programs run.
        widest = self.config.gradients.columns
        block_k = self._key_block(min(widest, 64) if products is None else widest)
        prepare_decayed_chunks[(slots * self.heads,)](
            q_in=self.q, k_in=self.k, g_in=self.g, beta_in=self.beta, **self.gate, cu_seqlens=self.cu_seqlens,
            spans=self.spans, q_gamma=q_gamma, k_gamma=k_gamma, k_rho=k_rho, decays=decays, triangles=chunks.triangles,
            factors=chunks.factors, products_out=products, o=o, q_stride=self.q.stride(0), k_stride=self.k.stride(0),
            scale=self.call.scale, lower_bound=self.lower_bound, **self.counts, L2NORM=self.call.l2norm, **self.sizes,
            BLOCK_K=block_k, num_warps=self.config.prepare_warps, num_stages=1,
        )  # fmt: skip
        return _Scans(self, q_gamma, k_gamma, k_rho, decays)

    def all_gradients(
        self, chunks: Chunks, products: Tensor, heads: range, back: _Backward, gates: tuple[Tensor | None, ...]
    ) -> None:
        tile = self._fit(self.config.gradients)
        block_k, block_v = self._key_block(tile.columns), tile.rows
        dg, dbeta, da_log, dbias = gates
        decayed_chunk_gradients[(chunks.factors.shape[0] * len(heads),)](
            q_in=self.q, k_in=self.k, g_in=self.g, beta_in=self.beta, **self.gate, do_in=self._tokens(back.do, block_v),
            e_in=self._tokens(back.e, block_v), dv_in=self._tokens(back.dv, block_v),
            states=self._states(back.states, block_v, block_k), dstates=self._states(back.dstates, block_v, block_k),
            flat_states=back.states, flat_dstates=back.dstates, factors=chunks.factors, products=products,
            cu_seqlens=self.cu_seqlens, spans=self.spans, dq_out=back.dq, dk_out=back.dk, dg_out=dg, dbeta_out=dbeta,
            da_log_partial=da_log, dbias_partial=dbias, q_stride=self.q.stride(0), k_stride=self.k.stride(0),
            lower_bound=self.lower_bound, **self.counts, first_head=heads.start, round_heads=len(heads),
            L2NORM=self.finishes_keys and self.call.l2norm, **self.sizes, BLOCK_K=block_k, BLOCK_V=block_v,
            num_warps=min(tile.warps, max(4, block_k // 16)), num_stages=tile.stages,
        )  # fmt: skip

    def _key_block(self, widest: int) -> int:
        # On Hopper, the assembler of Triton 3.6 can make a wrong address for a narrower tile of keys.
        return min(widest, max(self.block_k, 64))


def forward(call: ScanCall, gate: DecayGate, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Return (o, the final state, what the backward needs)."""
    launcher, o = DecayLauncher(call, gate), call.v.new_empty(call.v.shape)
    final = o.new_empty(call.state_shape, dtype=torch.float32) if want_final else None
    if is_one_token(call):
        launcher.decode(o, final)
        return o, final, []
    chunks, products, scans = launcher.prepare_all(o)
    scans.scan(chunks, range(launcher.heads), result=o, final=final)
    return o, final, [*chunks, products]


def backward(
    call: ScanCall,
    gate: DecayGate,
    saved: list[Tensor],
    do: Tensor,
    dfinal: Tensor | None,
    launching: type[DecayLauncher] = DecayLauncher,
) -> tuple[Tensor | None, ...]:
    """Return (dq, dk, dv, dg, dbeta, dinitial, dA_log, ddt_bias)."""
    launcher, dv = launching(call, gate), call.v.new_empty(call.v.shape)
    chunks, products = (Chunks(*saved[:-1]), saved[-1]) if saved else launcher.prepare_all(dv)[:2]
    do, dfinal = as_rows(do, 2), aligned_or_none(dfinal)
    heads, round_heads = range(launcher.heads), ceil_div(launcher.heads, launcher.config.rounds)
    back = _allocate_backward(launcher, chunks, round_heads, do, dfinal, dv)
    if back.e is back.dq:
        back = back._replace(e=torch.empty_like(dv, dtype=back.e.dtype))
    dg, dbeta = torch.empty_like(launcher.g), torch.empty_like(launcher.beta)
    # A round's scans have read its heads of these before its gradients are written.
    dtype = products.dtype
    scans = launcher.decay(
        chunks, [x if x.dtype == dtype else torch.empty_like(x, dtype=dtype) for x in (back.dq, back.dk, dg)]
    )
    # The chunks' shares of dA_log and ddt_bias. An unused slot writes none.
    shares = [None if x is None else chunks.factors.new_zeros(len(products), len(x)) for x in launcher.gate.values()]
    boundary_dstates = scans.boundary_dstates(chunks, do, dfinal)
    for some in (heads[first : first + round_heads] for first in heads[::round_heads]):
        scans.scan(chunks, some, result=back.e, states=back.states)
        scans.reverse(chunks, some, do, dfinal, boundary_dstates, back)
        launcher.all_gradients(chunks, products, some, back, (dg, dbeta, *shares))
    dq, dk, dinitial = back.dq, back.dk, back.dinitial
    del back, scans  # frees the states
    if launcher.cu_seqlens is not None:
        zero_padded_gradients[(len(products) * launcher.heads,)](
            dq=dq, dk=dk, dv=dv, dg=dg, dbeta=dbeta, cu_seqlens=launcher.cu_seqlens, sequences=launcher.sequences,
            tokens=launcher.tokens, heads=launcher.heads, K=launcher.key_size, V=launcher.value_size,
            CHUNK=launcher.config.chunk,
        )  # fmt: skip
    if not launcher.finishes_keys:
        dq = launcher.finish(dq, launcher.q, call.l2norm)
        dk = launcher.finish(dk, launcher.k, call.l2norm)
    da_log, dbias = (
        None if dx is None or x is None else sum_partials(dx, x.dtype)
        for dx, x in zip(shares, launcher.gate.values(), strict=True)
    )
    return dq, dk, dv, dg, dbeta, dinitial, da_log, dbias
