"""Kimi delta attention on Hopper, for bf16 with keys and values of 128: ../triton, but for its longest kernel."""

import torch
from torch import Tensor

from twinops.fast.common.hopper import ragged_tiles
from twinops.fast.delta_rule._chunks import Chunks, ScanCall
from twinops.fast.delta_rule.gluon.chunks import WIDTH
from twinops.fast.delta_rule.triton import _Backward
from twinops.fast.kda import triton
from twinops.fast.kda._call import DecayGate
from twinops.fast.kda.gluon.gradients import hopper_decayed_gradients

forward = triton.forward


class _HopperDecayLauncher(triton.DecayLauncher):
    def all_gradients(
        self, chunks: Chunks, products: Tensor, heads: range, back: _Backward, gates: tuple[Tensor | None, ...]
    ) -> None:
        width, chunk = WIDTH.value, self.config.chunk
        # A state that the caller gives makes the states fp32, for which shared memory has no room.
        if back.states.dtype != torch.bfloat16 or not self.key_size == self.value_size == width:
            return super().all_gradients(chunks, products, heads, back, gates)
        do, e, dv = (ragged_tiles(x.view(self.rows, -1), chunk, width) for x in (back.do, back.e, back.dv))
        states, dstates = (ragged_tiles(x.view(-1, width), width, width) for x in (back.states, back.dstates))
        dg, dbeta, da_log, dbias = gates
        hopper_decayed_gradients[(len(products) * len(heads),)](
            q_in=ragged_tiles(self.q, chunk, width), k_in=ragged_tiles(self.k, chunk, width), do_in=do, e_in=e,
            dv_in=dv, states=states, dstates=dstates, spans_in=ragged_tiles(self.spans.view(-1, chunk)), g_in=self.g,
            **self.gate, factors_in=chunks.factors, products_in=products, cu_seqlens=self.cu_seqlens, dq_out=back.dq,
            dk_out=back.dk, dg_out=dg, dbeta_out=dbeta, da_log_partial=da_log, dbias_partial=dbias,
            lower_bound=self.lower_bound, **self.counts, first_head=heads.start, round_heads=len(heads),
            L2NORM=self.finishes_keys and self.call.l2norm, num_warps=8,
        )  # fmt: skip
        return None


def backward(
    call: ScanCall, gate: DecayGate, saved: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return (dq, dk, dv, dg, dbeta, dinitial, dA_log, ddt_bias)."""
    return triton.backward(call, gate, saved, do, dfinal, _HopperDecayLauncher)
