"""dg and dbeta, from the terms that `chunk_gradients` leaves for each token. One program a chunk and value head.

    dbeta[t] = staying[t] + leaving[t] + kept[t]
    dg[t]    = sum over i >= t of (arriving[i] - beta[i] leaving[i]) + sum over j < t of beta[j] kept[j]
             + gamma_last carried

Summed from the end, what arrives less what leaves is the paths with i >= t > j. So every term of dg has passed through
exp(g[t]). Terms that have not are left out, not added and then subtracted, and dg keeps its relative precision under
strong decay.
"""

import triton
import triton.language as tl

from twinops.fast.common.launching import Kernel
from twinops.fast.common.segments import chunk_span, clear_unowned
from twinops.fast.delta_rule.triton.chunk import FACTORS, HIGH, load_factor, load_gate, load_last

# `terms` is [slots, HV, TERMS, CHUNK].
STAYING = tl.constexpr(0)
LEAVING = tl.constexpr(1)
ARRIVING = tl.constexpr(2)
KEPT = tl.constexpr(3)
CARRIED = tl.constexpr(4)  # one number
TERMS = tl.constexpr(5)


@triton.jit
def _add_runs(
    total: tl.tensor, but_last: tl.tensor, next_total: tl.tensor, next_but_last: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return total + next_total, total + next_but_last


@Kernel
@triton.jit(do_not_specialize=["sequences", "tokens", "heads"])
def gate_gradients(
    terms: tl.tensor,
    factors: tl.tensor,
    beta_in: tl.tensor,
    offsets: tl.tensor,
    dg_out: tl.tensor,
    dbeta_out: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    sequences: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """It also gives tokens in no segment their zeros, in every gradient."""
    slot, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    start, length = chunk_span(offsets, slot, sequences, tokens, CHUNK)
    if offsets is not None:
        clear_unowned(dq, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dk, offsets, slot, head, heads, sequences, tokens, K, CHUNK)
        clear_unowned(dv, offsets, slot, head, heads, sequences, tokens, V, CHUNK)
        clear_unowned(dg_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
        clear_unowned(dbeta_out, offsets, slot, head, heads, sequences, tokens, 1, CHUNK)
    if length <= 0:
        return

    block = tl.program_id(0).to(tl.int64)
    terms += block * (TERMS * CHUNK)
    at, token = start * heads + head, tl.arange(0, CHUNK)
    beta = load_gate(beta_in + at, heads, length, CHUNK)
    leaving, kept = load_factor(terms, LEAVING, CHUNK), load_factor(terms, KEPT, CHUNK)
    _, kept_before = tl.associative_scan((beta * kept, tl.zeros_like(kept)), 0, _add_runs)
    dg = tl.cumsum(load_factor(terms, ARRIVING, CHUNK) - beta * leaving, 0, reverse=True)
    dg += kept_before + tl.exp2(load_last(factors + block * (FACTORS * CHUNK), HIGH, CHUNK)) * tl.load(
        terms + CARRIED * CHUNK
    )
    dbeta = load_factor(terms, STAYING, CHUNK) + leaving + kept
    tl.store(dg_out + at + token * heads, dg.to(dg_out.dtype.element_ty), mask=token < length)
    tl.store(dbeta_out + at + token * heads, dbeta.to(dbeta_out.dtype.element_ty), mask=token < length)
