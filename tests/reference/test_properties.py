"""Facts that hold for an op whoever computes it. In fp64, the reference and the torch backend must both show them."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from twinops import fast, reference

both = pytest.mark.parametrize("ops", [reference, fast.uncompiled], ids=["reference", "fast"])
bounds = st.lists(st.integers(0, 80), min_size=2, max_size=6).map(sorted)


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes]


def scan_inputs(batch, tokens):
    q, k, v, g, beta = draw(*[(batch, tokens, 1, 5)] * 2, (batch, tokens, 2, 3), *[(batch, tokens, 2)] * 2)
    return q, k, v, -g.sigmoid() / 10, beta.sigmoid()


def scan(ops, inputs, state, **options):
    return ops.gated_delta_rule(
        *inputs, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True, **options
    )


@both
@given(bounds)
def test_a_packed_scan_equals_its_segments_alone(ops, offsets):
    inputs, (states,) = scan_inputs(1, 80), draw((len(offsets) - 1, 2, 5, 3))
    o, final = scan(ops, inputs, states, cu_seqlens=torch.tensor(offsets))
    expected = torch.zeros_like(o)
    for segment, (start, end) in enumerate(pairwise(offsets)):
        expected[:, start:end], state = scan(ops, [x[:, start:end] for x in inputs], states[segment, None])
        assert_close(final[segment], states[segment] if start == end else state[0])
    assert_close(o, expected)


@both
@given(st.integers(0, 80))
def test_a_scan_can_be_split_anywhere(ops, cut):
    inputs = scan_inputs(2, 80)
    first, state = scan(ops, [x[:, :cut] for x in inputs], None)
    second, state = scan(ops, [x[:, cut:] for x in inputs], state)
    assert_close((torch.cat([first, second], 1), state), scan(ops, inputs, None))


@both
def test_the_scan_recalls_the_last_value_stored_under_a_key(ops):
    k = torch.eye(4, dtype=torch.float64)[[0, 1, 0, 2, 3]].view(1, 5, 1, 4)
    (v,), gate = draw((1, 5, 1, 3)), torch.ones(1, 5, 1, dtype=torch.float64)
    o, _ = ops.gated_delta_rule(k[:, :1].expand_as(k), k, v, gate * 0, gate, scale=1.0)
    assert_close(o, v[:, [0, 0, 2, 2, 2]])


@both
@given(bounds, st.integers(1, 5))
def test_a_packed_convolution_equals_its_segments_alone(ops, offsets, taps):
    x, weight, bias = draw((1, 80, 3), (3, taps), (3,))
    expected = torch.zeros_like(x)
    for start, end in pairwise(offsets):
        expected[:, start:end] = ops.causal_conv1d(x[:, start:end], weight, bias)
    assert_close(ops.causal_conv1d(x, weight, bias, cu_seqlens=torch.tensor(offsets)), expected)


@both
@given(st.integers(1, 5), st.integers(0, 2))
def test_convolution_steps_equal_the_whole(ops, taps, spare):
    x, weight = draw((2, 9, 3), (3, taps))
    state, outputs = x.new_zeros(2, 3, taps - 1 + spare), []
    for token in x.unbind(1):
        y, state = ops.causal_conv1d_step(token, state, weight, activation="silu")
        outputs.append(y)
    assert_close(torch.stack(outputs, 1), ops.causal_conv1d(x, weight, activation="silu"))


@both
@given(st.integers(0, 10**6), st.booleans())
def test_rotary_scores_depend_only_on_distance(ops, shift, interleaved):
    def scores(first):
        tables = reference.rotary_tables(torch.arange(6) + first, 8)
        q, k = (ops.rotary(x, *tables, interleaved=interleaved)[0, :, 0] for x in draw((1, 6, 1, 12), (1, 6, 1, 12)))
        return q @ k.T

    assert_close(scores(shift), scores(0), atol=1e-5, rtol=0)


@both
def test_half_precision_runs_under_another_autocast(ops):
    x, table = torch.ones(1, 2, 1, 4, dtype=torch.float16), torch.ones(2, 1)
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.rotary(x, table, table).flatten()[:4].tolist() == [0, 2, 1, 1]
        y, _ = ops.causal_conv1d_step(x[0, :, 0], x.view(2, 4, 1), torch.ones(4, 2))
    assert y.dtype == torch.float16 and y.eq(2).all()
