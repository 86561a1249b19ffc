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

and gradients.py and gates.py give the rest. The forward keeps only A, P and a few numbers a token. The backward
recomputes S and E, scans in reverse, and then treats all chunks at once. It takes the heads in rounds, so that it never
holds the states of all. Where there are too few sequences to fill the GPU, pieces.py cuts them along time.

Products take bf16 operands for bf16 inputs. Other inputs get fp32 operands and buffers: in fp16, a decayed gradient
underflows long before it stops mattering. The state and all sums are fp32.
"""

import torch
from torch import Tensor

from twinops.fast.common.kernels import as_rows, ceil_div, optional
from twinops.fast.delta_rule._chunks import ScanCall, allocate_chunks, is_one_token
from twinops.fast.delta_rule.triton.gates import TERMS
from twinops.fast.delta_rule.triton.launcher import Backward, Chunks, Launcher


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
