"""causal_attention against SDPA under a mask, and its calls of FlashAttention."""

from itertools import pairwise

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from twinops import _compat, fast, reference
from twinops.fast.builds import recording_builds
from twinops.fast.causal_attention import _flash, library
from twinops.parity import Gate
from twinops.train.step.recomputing import _attention_contexts


def draw(batch, tokens, heads=4, key_heads=2, size=8, **where):
    torch.manual_seed(0)
    counts = heads, key_heads, key_heads
    return [torch.randn(batch, tokens, count, size, **where).requires_grad_() for count in counts]


def results(function, inputs, **options):
    o = function(*inputs, **options)
    upstream = torch.arange(o.numel(), device=o.device).view(o.shape).sin().to(o.dtype)
    return o, *torch.autograd.grad(o, inputs, upstream)


def by_sdpa(q, k, v, window, bounds):
    """Attend within each segment of [tokens, heads, D]. Tokens in none get zeros."""
    o = 0 * q + 0 * (k + v).sum()
    for start, end in pairwise(bounds):
        mask = torch.ones(end - start, end - start, dtype=torch.bool).tril().triu(1 - (window or len(q)))
        heads = (x[start:end].transpose(0, 1) for x in (q, k, v))
        o[start:end] = scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(0, 1)
    return o


@st.composite
def calls(draw):
    batch, tokens = draw(st.integers(1, 3)), draw(st.integers(2, 150))
    bounds = st.lists(st.integers(0, batch * tokens), min_size=2, max_size=6).map(sorted)
    return batch, tokens, draw(st.none() | st.integers(2, 160)), draw(st.none() | bounds)


@pytest.mark.parametrize("ops", [reference, fast], ids=["reference", "fast"])
@settings(max_examples=15)
@given(calls())
@example((2, 140, 130, [3, 3, 135, 270]))
def test_it_is_sdpa_on_each_segment(ops, call):
    batch, tokens, window, bounds = call
    first, *_, last = bounds or (0, batch * tokens)
    segments = sorted({first, last, *(bounds or ()), *(n for n in range(0, last, tokens) if n > first)})

    def expected(*inputs):
        return by_sdpa(*(x.flatten(0, 1) for x in inputs), window, segments).view(inputs[0].shape)

    inputs, options = draw(batch, tokens, dtype=torch.float64), {"cu_seqlens": bounds and torch.tensor(bounds)}
    assert_close(results(ops.causal_attention, inputs, window=window, **options), results(expected, inputs))


def bound(op, args, kwargs):
    """Return a call's arguments by the names of the aten op's schema, and hold it to FlashAttention's demands."""
    schema = op._schema.arguments
    call = dict(zip((one.name for one in schema if not one.kwarg_only), args, strict=False)) | kwargs
    assert {one.name for one in schema if not one.has_default_value()} <= call.keys() <= {one.name for one in schema}
    assert all(x.is_contiguous() for x in call.values() if isinstance(x, torch.Tensor))
    assert call["cum_seq_q"].dtype == torch.int32 and call["cum_seq_q"].diff().min() >= 0
    assert call["cum_seq_q"].diff().max() <= call["max_q"] == call["max_k"] and call["is_causal"]
    return call


def stand_in(call, written):
    """Return attention in fp32 and its inputs, or with `written`, NaN at the tokens in no sequence of these."""
    bounds = call["cum_seq_q"].tolist()
    if written:
        token = torch.arange(len(call["query"]))[:, None, None]
        return [x.where((token >= bounds[0]) & (token < bounds[-1]), torch.nan).to(torch.float16) for x in written]
    inputs = [call[name].detach().float().requires_grad_() for name in ("query", "key", "value")]
    return by_sdpa(*inputs, call["window_size_left"] + 1, sorted(set(bounds))), inputs


@settings(max_examples=15)
@given(calls())
@example((2, 140, 130, [3, 3, 135, 270]))
def test_flash_attention_is_called_as_it_demands(call):
    def forward(*args, **kwargs):
        call = bound(_compat.flash_forward, args, kwargs)
        return *stand_in(call, [stand_in(call, ())[0].detach()]), torch.zeros(call["query"].shape[1::-1]), None

    def backward(*args, **kwargs):
        call = bound(_compat.flash_backward, args, kwargs)
        assert torch.get_deterministic_debug_mode() == 2
        assert bounds is None or (len(call["cum_seq_q"]) - 1) * 4 >= 132  # so its sums are never split
        return stand_in(call, torch.autograd.grad(*stand_in(call, ()), call["grad_out"].float()))

    batch, tokens, window, bounds = call
    inputs, cu_seqlens = draw(batch, tokens, dtype=torch.float16), bounds and torch.tensor(bounds)
    expected = results(reference.causal_attention, inputs, window=window, cu_seqlens=cu_seqlens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_flash, "flash_forward", forward)
        patch.setattr(_flash, "flash_backward", backward)
        patch.setattr(_flash, "_multiprocessors", lambda device: 132)
        o, lse = _flash.forward(*inputs, cu_seqlens, window)
        upstream = torch.arange(o.numel()).view(o.shape).sin().half()
        gradients = _flash.backward(*inputs, cu_seqlens, o, lse, upstream, window)
    assert_close((o, *gradients), expected, atol=4e-3, rtol=4e-3)
    assert torch.get_deterministic_debug_mode() == 0


@pytest.mark.parametrize(
    ("shape", "dtype", "window", "takes"),
    [
        ((2, 9, 1, 64), torch.bfloat16, None, True),
        ((2, 9, 1, 256), torch.float16, 2, True),
        ((2, 9, 1, 64), torch.float32, None, False),
        ((2, 9, 1, 20), torch.bfloat16, None, False),
        ((2, 9, 1, 264), torch.bfloat16, None, False),
        ((2, 1, 1, 64), torch.bfloat16, None, False),
        ((2, 9, 1, 64), torch.bfloat16, 1, False),
        ((65_536, 9, 1, 64), torch.bfloat16, None, False),
    ],
)
def test_which_calls_flash_attention_takes(shape, dtype, window, takes, monkeypatch):
    monkeypatch.setattr(_flash, "_runs_on", lambda device: True)
    assert _flash.takes(torch.empty(shape, dtype=dtype, device="meta"), None, window) == takes


def test_it_is_one_graph_for_any_number_of_offsets():
    compiled = torch.compile(fast.causal_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, bounds in (("default", [0, 3, 9, 12, 18]), ("fail_on_recompile", [0, 1, 2, 9, 9, 11, 18])):
        options = {"window": 4, "cu_seqlens": torch.tensor(bounds)}
        with torch.compiler.set_stance(stance):
            found = results(compiled, draw(2, 9), **options)
        assert_close(found, results(fast.causal_attention, draw(2, 9), **options), atol=0, rtol=0)


def test_checkpointing_that_keeps_attention_runs_it_once(monkeypatch):
    passes, choose = [], library._choose
    monkeypatch.setattr(library, "_choose", lambda *args: passes.append(args) or choose(*args))
    checkpoint(fast.causal_attention, *draw(1, 9), use_reentrant=False, context_fn=_attention_contexts).sum().backward()
    assert len(passes) == 2  # one forward and one backward


@pytest.mark.parametrize(("tokens", "window", "step"), [(1, None, 1), (9, 1, 4), (9, None, 1), (40, 9, 16)])
def test_calls_in_which_few_keys_are_seen_are_certified(tokens, window, step):
    gate, inputs = Gate("fast", "cpu", on_first_use=True), draw(2, tokens, dtype=torch.bfloat16)
    with gate.admitting(ranges=tokens > 9):
        gate.ops.causal_attention(*inputs, window=window, cu_seqlens=torch.arange(0, 2 * tokens + 1, step))
    assert gate.certified_ops == ["causal_attention"]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 300])
def test_flash_attention_repeats_under_other_padding_and_in_a_cuda_graph(window):
    inputs = draw(2, 2048, 8, 2, 128, device="cuda", dtype=torch.bfloat16)
    bounds = torch.tensor([0, 1500, 2048, 2049, 4000] + [4000] * 40, dtype=torch.int32, device="cuda")

    def run(cu_seqlens):
        leaves = [x.detach().requires_grad_() for x in inputs]
        return [x.detach() for x in results(fast.causal_attention, leaves, window=window, cu_seqlens=cu_seqlens)]

    with recording_builds() as builds:
        first = run(bounds[:5])
    assert builds == {"flash attention"}
    truth = results(reference.causal_attention, [x.float() for x in inputs], window=window, cu_seqlens=bounds)
    assert all((x - right).norm() < 0.01 * right.norm() for x, right in zip(first, truth, strict=True))
    graph, captured = torch.cuda.CUDAGraph(), torch.zeros_like(bounds)
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        replayed = run(captured)
    captured.copy_(bounds)
    for _ in range(10):
        graph.replay()
        assert_close(replayed, first, atol=0, rtol=0)
