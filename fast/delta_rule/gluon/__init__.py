"""The gated delta rule on Hopper, for bf16 with keys and values of 128. ../triton has the maths, and the other calls.

Each kernel keeps a head's state in registers while it walks a piece of a sequence. In units of one input, they move:

    hopper_forward      5   reads q, k and v; writes O, and the triangles
    hopper_states       6   reads k, v and A; writes S and E
    hopper_reverse     10   reads q, k, dO, S, E and the triangles; writes dQ, dK and dV over S and E

So the backward needs no memory beyond its results. Where a sequence is split, its pieces' maps are found first.
"""

import torch
from torch import Tensor

from twinops.fast.common.hopper import ragged_tiles
from twinops.fast.common.launching import as_rows, by_geometry
from twinops.fast.delta_rule import triton
from twinops.fast.delta_rule._chunks import Chunks, ScanCall, allocate_chunks, is_one_token
from twinops.fast.delta_rule.gluon.chunks import WIDTH
from twinops.fast.delta_rule.gluon.outputs import hopper_forward
from twinops.fast.delta_rule.gluon.prepare import hopper_prepare
from twinops.fast.delta_rule.gluon.reverse import hopper_reverse
from twinops.fast.delta_rule.gluon.scans import hopper_maps, hopper_reverse_maps, hopper_states
from twinops.fast.delta_rule.triton.gradients import TERMS

# Three warpgroups fill a multiprocessor's registers. A kernel then moves them to the warpgroups that need them.
_WARPGROUPS = 3
_LAUNCH = {"num_warps": 4, "maxnreg": 168}
_JOIN_STAGES = 3


def _serves(call: ScanCall) -> bool:
    is_wide = call.q.shape[-1] == call.v.shape[-1] == WIDTH.value
    return is_wide and call.q.dtype == torch.bfloat16 and not is_one_token(call)


@by_geometry
def _dense_tiles(x: Tensor) -> object:
    return ragged_tiles(as_rows(x, 2))


def _tiles(x: Tensor) -> object:
    """Return the descriptor of [B, T, heads, 128] as a row for each token. The usual tensor needs no view for that."""
    return _dense_tiles(x) if x.is_contiguous() and x.data_ptr() % 16 == 0 else ragged_tiles(as_rows(x, 2))


class _HopperLauncher(triton.BaseLauncher):
    def __init__(self, call: ScanCall) -> None:
        super().__init__(call)
        self.q_tiles, self.k_tiles, self.v_tiles = _tiles(call.q), _tiles(call.k), _tiles(call.v)
        self.sizes = {**self.counts, "piece_len": self.piece_len, "boundaries": self.boundaries}
        self.all_pieces = (self.boundaries + self.sequences) * self.heads
        self.split_pieces = self.boundaries * self.heads


def forward(call: ScanCall, want_final: bool) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """Return (o, the final state, what the backward needs)."""
    if not _serves(call):
        return triton.forward(call, want_final)
    scan, o = _HopperLauncher(call), call.v.new_empty(*call.v.shape)
    chunks = allocate_chunks(call, scan.split)
    final = o.new_empty(call.state_shape, dtype=torch.float32) if want_final else None
    if scan.boundaries:
        hopper_prepare[(scan.split_pieces * _WARPGROUPS,)](
            q_in=scan.q_tiles, k_in=scan.k_tiles, g_in=scan.g, beta_in=scan.beta, cu_seqlens=scan.cu_seqlens,
            triangles_out=chunks.triangles, factors_out=chunks.factors, scale=call.scale, **scan.sizes,
            L2NORM=call.l2norm, SHARING=_WARPGROUPS, **_LAUNCH,
        )  # fmt: skip
        hopper_maps[(scan.split_pieces,)](
            k_in=scan.k_tiles, v_in=scan.v_tiles, triangles=chunks.triangles, factors=chunks.factors,
            cu_seqlens=scan.cu_seqlens, initial=scan.initial, boundary_states=chunks.boundary_states, maps=chunks.maps,
            **scan.sizes, **_LAUNCH,
        )  # fmt: skip
        scan.join(chunks.boundary_states, chunks.maps, reverse=False, stages=_JOIN_STAGES)
    hopper_forward[(scan.all_pieces,)](
        q_in=scan.q_tiles, k_in=scan.k_tiles, v_in=scan.v_tiles, g_in=scan.g, beta_in=scan.beta,
        cu_seqlens=scan.cu_seqlens, order=scan.order, initial=scan.initial, boundary_states=chunks.boundary_states,
        o_out=_dense_tiles(o), o=o, final=final, triangles=chunks.triangles, factors=chunks.factors, scale=call.scale,
        **scan.sizes, L2NORM=call.l2norm, **_LAUNCH,
    )  # fmt: skip
    return o, final, list(chunks)


def backward(
    call: ScanCall, saved: list[Tensor], do: Tensor, dfinal: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]:
    """Return (dq, dk, dv, dg, dbeta, dinitial)."""
    # With a state that the caller gives, dg needs the states in fp32, and shared memory has no room for that.
    if not _serves(call) or call.initial is not None or dfinal is not None:
        return triton.backward(call, saved, do, dfinal)
    scan, chunks = _HopperLauncher(call), Chunks(*saved)
    dq = call.v.new_empty(*call.v.shape)
    dk, dv = torch.empty_like(dq), torch.empty_like(dq)
    do_tiles, dq_tiles, dk_tiles, dv_tiles = _tiles(do), _dense_tiles(dq), _dense_tiles(dk), _dense_tiles(dv)
    boundary_dstates, first_states = chunks.boundary_states, dv_tiles  # with no boundary, no row of them is touched
    if scan.boundaries:
        boundary_dstates = torch.empty_like(chunks.boundary_states)
        first_states = ragged_tiles(dv.new_empty(scan.boundaries * WIDTH.value, scan.heads * WIDTH.value))
        hopper_reverse_maps[(scan.split_pieces,)](
            q_in=scan.q_tiles, k_in=scan.k_tiles, do_in=do_tiles, triangles=chunks.triangles, factors=chunks.factors,
            cu_seqlens=scan.cu_seqlens, boundary_dstates=boundary_dstates, **scan.sizes, **_LAUNCH,
        )  # fmt: skip
        scan.join(boundary_dstates, chunks.maps, reverse=True)
    hopper_states[(scan.all_pieces,)](
        k_in=scan.k_tiles, v_in=scan.v_tiles, triangles=chunks.triangles, factors=chunks.factors,
        cu_seqlens=scan.cu_seqlens, order=scan.order, boundary_states=chunks.boundary_states, e_out=dv_tiles,
        upper_out=dq_tiles, lower_out=dk_tiles, first_states_out=first_states, **scan.sizes, **_LAUNCH,
    )  # fmt: skip
    slots, heads, _, chunk = chunks.factors.shape
    terms = chunks.factors.new_empty(slots, heads, TERMS.value, chunk)
    dq_scales, dk_scales = (terms.new_zeros(scan.rows, heads) if scan.group > 1 else None for _ in range(2))
    hopper_reverse[(scan.all_pieces,)](
        q_in=scan.q_tiles, k_in=scan.k_tiles, do_in=do_tiles, triangles=chunks.triangles, factors=chunks.factors,
        cu_seqlens=scan.cu_seqlens, order=scan.order, first_states=first_states, boundary_dstates=boundary_dstates,
        dq=dq_tiles, dk=dk_tiles, dv=dv_tiles, dq_scales=dq_scales, dk_scales=dk_scales, terms=terms, scale=call.scale,
        **scan.sizes, L2NORM=call.l2norm, **_LAUNCH,
    )  # fmt: skip
    dg, dbeta = scan.gates(chunks, terms, dq, dk, dv)
    if scan.group > 1:
        dq = scan.finish(dq.view(torch.float16), None, False, dq_scales)
        del dq_tiles  # frees the value heads' shares
        dk = scan.finish(dk.view(torch.float16), None, False, dk_scales)
    return dq, dk, dv, dg, dbeta, None
