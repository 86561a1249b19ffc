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


class _Launcher(triton.DecayLauncher):
    def all_gradients(
        self, chunks: Chunks, products: Tensor, heads: range, back: _Backward, gates: tuple[Tensor | None, ...]
    ) -> None:
        width, chunk = WIDTH.value, self.config.chunk
        # A state that the caller gives makes the states fp32, for which shared memory has no room.
        if back.states.dtype != torch.bfloat16 or not self.key_size == self.value_size == width:
            return super().all_gradients(chunks, products, heads, back, gates)
        by_token = (x.view(self.rows, -1) for x in (back.do, back.e, back.dv))
        hopper_decayed_gradients[(len(products) * len(heads),)](
            *(ragged_tiles(x, chunk, width) for x in (self.q, self.k, *by_token)),
            *(ragged_tiles(x.view(-1, width), width, width) for x in (back.states, back.dstates)),
            ragged_tiles(self.spans.view(-1, chunk)), self.g, *self.gate, chunks.factors, products, self.cu_seqlens,
            back.dq, back.dk, *gates, self.lower_bound, self.sequences, self.tokens, self.heads, self.group,
            heads.start, len(heads), L2NORM=self.finishes_keys and self.call.l2norm, num_warps=8,
        )  # fmt: skip
        return None


def backward(
    call: ScanCall, gate: DecayGate, saved: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Return (dq, dk, dv, dg, dbeta, dinitial, dA_log, ddt_bias)."""
    return triton.backward(call, gate, saved, do, dfinal, _Launcher)
