"""block_causal_attention against SDPA under a mask that is made by keeping a list of the cached tokens."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from tests.fast.test_attention_costs import LargestTensor
from tests.fast.test_causal_attention import results
from twinops import fast, reference
from twinops.fast.block_causal.torch import _seen
from twinops.parity import Gate, ParityFailure


def rolling_mask(tokens, cached, block, window, sink):
    """Append each block to a cache, drop the oldest tokens after the sink until it fits, and see what is left."""
    held, mask = list(range(cached)), torch.zeros(tokens + block, cached + tokens + block, dtype=torch.bool)
    for start in range(0, tokens, block):
        held += range(cached + start, cached + start + block)
        while window is not None and len(held) > window:
            del held[sink]
        mask[start : start + block, held] = True
    return mask[:tokens, : cached + tokens]


def draw(tokens, cached, heads=2, size=8, **where):
    torch.manual_seed(0)
    return [torch.randn(2, tokens + more, heads, size, **where).requires_grad_() for more in (0, cached, cached)]


@pytest.mark.parametrize("ops", [reference, fast], ids=["reference", "fast"])
@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(0, 20), st.integers(1, 12), st.none() | st.integers(0, 15), st.integers(0, 9))
@example(tokens=10, cached=7, block=4, spare=0, sink=0)
@example(tokens=13, cached=0, block=2, spare=0, sink=5)
def test_it_is_sdpa_under_the_mask_of_a_rolling_cache(ops, tokens, cached, block, spare, sink):
    inputs, window = draw(tokens, cached), None if spare is None else sink + block + spare
    mask = rolling_mask(tokens, cached, block, window, sink)

    def masked(*qkv):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv), mask).transpose(1, 2)

    found = results(ops.block_causal_attention, inputs, block_size=block, window=window, sink=sink)
    assert_close(found, results(masked, inputs))


def test_it_builds_no_mask_and_no_scores():
    q = torch.randn(1, 1024, 1, 8, requires_grad=True)
    with LargestTensor() as largest:
        fast.block_causal_attention(q, q, q, block_size=256, window=600, sink=50).sum().backward()
    assert largest.elements == q.numel()


FAULTS = {
    "no sink": lambda x, sink, recent, end: _seen(x, 0, recent, end),
    "a key too many": lambda x, sink, recent, end: _seen(x, sink, recent, end + 1),
    "no gradient for the sink": lambda x, sink, *ends: _seen(
        torch.cat([x[:, :sink].detach(), x[:, sink:]], 1), sink, *ends
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_gate_refuses_a_planted_fault(fault, monkeypatch, tmp_path):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    monkeypatch.setattr("twinops.fast.block_causal.torch._seen", FAULTS[fault])
    with (gate := Gate("fast", "cpu")).admitting(), pytest.raises(ParityFailure, match="block_causal_attention"):
        gate.ops.block_causal_attention(*draw(24, 16), block_size=8, window=20, sink=4)


@pytest.mark.gpu
def test_the_gate_certifies_a_block_on_a_cache():
    gate, inputs = Gate("fast", "cuda"), draw(390, 1170, 4, 128, device="cuda", dtype=torch.bfloat16)
    with gate.admitting():
        gate.ops.block_causal_attention(*inputs, block_size=390, window=1170, sink=130)
    assert gate.certified_ops == ["block_causal_attention"]
