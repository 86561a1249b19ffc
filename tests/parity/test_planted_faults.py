"""For each kind of fault, a function that has it. The sweep's cases for that kind must catch it."""

import itertools
import re

import pytest
import torch

from twinops import fast, reference
from twinops.parity import SPECS, Case, Slot, judge, probes
from twinops.parity.plan import families

CPU, good = torch.device("cpu"), fast.uncompiled


def with_backward(y, change):
    """y, with its upstream gradient passed through `change`."""
    y = y.clone()
    y.register_hook(change)
    return y


def no_epsilon(x, weight, **options):
    return good.rms_norm(x, weight, **options | {"eps": 0.0})


def forgets_between_chunks(g, **rest):
    return good.gated_delta_rule(g=g.index_fill(1, torch.arange(g.shape[1])[128::128], -1e4), **rest)


def zero_gates_are_padding(g, beta, **rest):
    return good.gated_delta_rule(g=g, beta=beta * (g != 0), **rest)


def divides_by_the_padded_width(x, weight, **options):
    width = x.shape[-1]
    return good.rms_norm(x, weight, **options) * ((1 << (width - 1).bit_length()) / width) ** 0.5


def last_row_has_no_gradient(x, weight, **options):
    rows = x.reshape(-1, x.shape[-1])
    return good.rms_norm(torch.cat([rows[:-1], rows[-1:].detach()]), weight, **options).view(x.shape)


def empty_segments_lose_their_state(**arguments):
    o, state = good.gated_delta_rule(**arguments)
    if state is not None and arguments["cu_seqlens"] is not None:
        state = state * (arguments["cu_seqlens"].diff() > 0).view(-1, 1, 1, 1)
    return o, state


def one_table_for_all(x, cos, sin, **options):
    return good.rotary(x, *(table[:1] if table.ndim == 3 else table for table in (cos, sin)), **options)


def assumes_contiguous_dy(**arguments):
    def reread(dy):
        whole = dy.untyped_storage().nbytes() >= (dy.storage_offset() + dy.numel()) * dy.element_size()
        return dy.as_strided(dy.shape, torch.empty(dy.shape).stride()) if whole else dy

    return with_backward(good.causal_conv1d(**arguments), reread)


def overwrites_dy(**arguments):
    def scribble(dy):
        kept = dy.clone()
        dy.data.zero_()
        return kept

    return with_backward(good.rms_norm(**arguments), scribble)


def rotates_in_place(x, **rest):
    y = good.rotary(x.clone(), **rest)
    x.data.copy_(y)
    return y


def relies_on_fresh_memory(**arguments):
    y = good.rms_norm(**arguments)
    return y + torch.empty_like(y).nan_to_num(0, 0, 0).eq(7777)


def reads_past_the_end(x, **rest):
    if x.untyped_storage().nbytes() > (x.storage_offset() + x.numel()) * x.element_size():
        x = x + 0 * x.detach().as_strided((), (), x.storage_offset() + x.numel())
    return good.rms_norm(x, **rest)


def writes_past_the_end(**arguments):
    scratch = torch.empty(16)
    if scratch.untyped_storage().nbytes() > 64:
        scratch.as_strided((17,), (1,)).zero_()
    return good.rms_norm(**arguments)


def caches_offsets(cu_seqlens, seen=[], **rest):  # noqa: B006
    if cu_seqlens is not None and not (seen and seen[0] is cu_seqlens):
        seen[:] = cu_seqlens, cu_seqlens.clone()
    return good.causal_conv1d(cu_seqlens=None if cu_seqlens is None else seen[1], **rest)


def wrong_at_one_width(x, **rest):
    return good.rms_norm(x, **rest) * (0.9 if x.shape[-1] == 1536 else 1)


def sums_in_half_precision(x, weight, **options):
    rows = good.rms_norm(x, None, options.get("eps", 1e-6)).reshape(-1, x.shape[-1])
    gains = [weight if weight is not None else 1]
    for _ in rows[1:]:
        gains.append(gains[-1] * 1)  # so each row's gradient is added to a rounded running sum
    return torch.stack([row * gain for row, gain in zip(rows, gains, strict=True)]).to(x.dtype).view(x.shape)


def norms_the_rounded_sum(x, residual, **rest):
    return good.rms_norm(x + residual, **rest).to(x.dtype), x + residual


def uses_tf32(q, **rest):
    return good.gated_delta_rule(q + (q.half().float() - q).detach(), **rest)


def leaks_across_documents(cu_seqlens, **rest):
    return good.causal_conv1d(cu_seqlens=None if cu_seqlens is None else cu_seqlens[[0, -1]], **rest)


def leaks_a_little_of_the_future(x, **rest):
    return good.causal_conv1d(x + 1e-7 * x.roll(-1, 1), **rest)


def final_state_has_no_gradient(**arguments):
    o, state = good.gated_delta_rule(**arguments)
    return o, None if state is None else state.detach()


def differs_when_compiled(**arguments):
    return good.rms_norm(**arguments) * (0.9 if torch.compiler.is_compiling() else 1)


def falls_back(**arguments):
    return reference.rms_norm(**arguments)


def ignores_the_upstream_gradient(**arguments):
    return with_backward(good.linear_cross_entropy(**arguments), torch.ones_like)


PLANTED = [
    ("K1", "rms_norm", "fp32", no_epsilon, "y "),
    ("K1", "linear_cross_entropy", "bf16", ignores_the_upstream_gradient, "dx "),
    ("K2", "gated_delta_rule", "bf16", forgets_between_chunks, "o "),
    ("K2", "gated_delta_rule", "bf16", zero_gates_are_padding, "o "),
    ("K3", "rms_norm", "bf16", divides_by_the_padded_width, "y "),
    ("K3", "rms_norm", "bf16", last_row_has_no_gradient, "dx "),
    ("K4", "gated_delta_rule", "bf16", empty_segments_lose_their_state, "final_state "),
    ("K5", "rotary", "bf16", one_table_for_all, "y "),
    ("K6", "causal_conv1d", "bf16", assumes_contiguous_dy, "with dy transposed|slices of wider"),
    ("K7", "rms_norm", "bf16", overwrites_dy, "dy .* was overwritten"),
    ("K7", "rotary", "bf16", rotates_in_place, "x .* was overwritten"),
    ("K8", "rms_norm", "fp32", relies_on_fresh_memory, "in fresh memory"),
    ("K8", "rms_norm", "fp32", reads_past_the_end, "NaN around the inputs"),
    ("K8", "rms_norm", "fp32", writes_past_the_end, "beyond the end"),
    ("K10", "causal_conv1d", "bf16", caches_offsets, "repeated"),
    ("K11", "rms_norm", "bf16", wrong_at_one_width, "y .19, 1536"),
    ("K13", "rms_norm", "bf16", sums_in_half_precision, "dweight |rounded as in"),
    ("K13", "add_rms_norm", "bf16", norms_the_rounded_sum, "rounded as in the reference"),
    ("K13", "gated_delta_rule", "fp32", uses_tf32, "o "),
    ("K14", "causal_conv1d", "bf16", leaks_across_documents, "y "),
    ("K14", "causal_conv1d", "fp32", leaks_a_little_of_the_future, "when later tokens changed"),
    ("K14", "gated_delta_rule", "bf16", final_state_has_no_gradient, "dk "),
    ("K15", "rms_norm", "bf16", differs_when_compiled, "under torch.compile"),
    ("K16", "rms_norm", "bf16", falls_back, "the reference itself"),
]


@pytest.mark.parametrize(("kind", "op", "dtype", "faulty", "reason"), PLANTED, ids=lambda x: getattr(x, "__name__", x))
def test_the_sweep_catches(kind, op, dtype, faulty, reason):
    chosen = families([op], [torch.float32 if dtype == "fp32" else torch.bfloat16])
    cases = [case for family in chosen for case in family.cases if kind in case.kinds.split() and not case.needs_gpu]
    verdicts = (judge(SPECS[op], case, faulty, CPU) for case in cases)
    caught = next(verdict for verdict in verdicts if verdict.status == "fail")
    assert re.search(reason, caught.reason) and not caught.reason.startswith("raised"), caught.reason


def small_norm(*checks):
    template = {"x": Slot((8, 32), torch.float32), "weight": Slot((32,), torch.float32)}
    return Case("small", "", template, probes=checks)


def test_k9_offsets_that_wrap_around():
    def wraps(x, weight):
        return good.rms_norm(x[torch.arange(len(x)) % 250], weight)

    case = small_norm(probes.far_from_the_start(40, "x", "y"))
    assert judge(SPECS["rms_norm"], case, good.rms_norm, CPU).status == "pass"
    assert "in the last of 40 copies" in judge(SPECS["rms_norm"], case, wraps, CPU).reason


def test_k12_a_rare_race():
    calls = itertools.count()

    def races(x, weight):
        return good.rms_norm(x, weight) * (1 + 2**-22 * (next(calls) == 15))

    assert "repeated" in judge(SPECS["rms_norm"], small_norm(probes.repeats(20)), races, CPU).reason


@pytest.mark.parametrize(
    ("faulty", "reason"),
    [
        (lambda x, weight: good.rms_norm(x, weight).double(), "expected y=fp32[8, 32], got y=fp64[8, 32]"),
        (lambda x, weight: (x, x), "expected the outputs y, got 2"),
        (lambda x, weight: x, "y [8, 32] shares memory with x"),
        (lambda x, weight: 1 / 0, "raised ZeroDivisionError"),
    ],
)
def test_a_broken_contract_fails(faulty, reason):
    verdict = judge(SPECS["rms_norm"], small_norm(), faulty, CPU)
    assert verdict.status == "fail" and reason in verdict.reason
