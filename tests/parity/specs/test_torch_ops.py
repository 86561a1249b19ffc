"""Test the specs of the two ops that run PyTorch's own kernels."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from twinops import fast, reference
from twinops.parity import SPECS, Case, Gate, TensorSpec, judge
from twinops.parity.check.subject import Subject
from twinops.parity.gate.ranges import resized
from twinops.parity.guard.capture import Capture
from twinops.parity.judge.cases import strict_only, template_of
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.trial import Trial
from twinops.parity.specs import projections

CPU = torch.device("cpu")
ATTENTION, PROJECTIONS = SPECS["dense_attention"], SPECS["shared_projections"]
MASKS = {"padding": (2, 1, 1, 9), "window": (1, 1, 9, 9), "packed": (2, 1, 9, 9), "by head": (2, 3, 9, 9)}


def attention_call(kind=None):
    call = dict.fromkeys("qkv", TensorSpec((2, 9, 3, 16), torch.bfloat16))
    return call | ({"mask": torch.ones(MASKS[kind], dtype=torch.bool)} if kind in MASKS else {"causal": bool(kind)})


def projections_call():
    weights = {f"weight{n}": TensorSpec((width, 24), torch.float32) for n, width in enumerate((72, 72, 136, 3, 3, 136))}
    return {"x": TensorSpec((2, 9, 24), torch.bfloat16), **weights}


def hostile_failures(spec, template, function):
    verdicts = [judge(spec, case, function, CPU) for case in spec.hostile(template)]
    assert verdicts and not any(verdict.status == "skipped" for verdict in verdicts)
    assert any(verdict.status in ("pass", "fail") for verdict in verdicts)
    return {verdict.case: verdict.reason for verdict in verdicts if verdict.status == "fail"}


@pytest.mark.parametrize("kind", [None, "causal", *MASKS])
def test_sdpa_passes_the_hostile_cases_of_each_kind_of_call(kind):
    assert hostile_failures(ATTENTION, attention_call(kind), fast.dense_attention) == {}


def test_a_backward_plan_that_keeps_its_first_strides_is_rejected():
    plans = {}

    def attention(q, k, v, **options):
        def misread(gradient):
            strides = plans.setdefault(gradient.shape, gradient.stride())
            return gradient.as_strided(gradient.shape, strides)

        for_dq = fast.dense_attention(q, k.detach(), v.detach(), **options).clone()
        for_dq.register_hook(misread)
        return fast.dense_attention(q.detach(), k, v, **options) + (for_dq - for_dq.detach())

    failures = hostile_failures(ATTENTION, attention_call(), attention)
    assert failures["a second backward with other strides"].startswith("in a second backward with other strides, dq ")


@pytest.mark.parametrize("kind", ["causal", *MASKS])
def test_an_ignored_mask_is_rejected(kind):
    failures = hostile_failures(ATTENTION, attention_call(kind), lambda q, k, v, **_: fast.dense_attention(q, k, v))
    assert failures and all(reason.startswith("o ") for reason in failures.values())


@pytest.mark.parametrize("dropped", ["weight0", "weight4", "weight5"])
def test_a_dropped_term_of_dx_is_rejected(dropped):
    def faulty(x, **weights):
        pairs = zip(*(fast.shared_projections(one, **weights) for one in (x, x.detach())), strict=True)
        return tuple(pair[name == dropped] for name, pair in zip(weights, pairs, strict=True))

    failures = hostile_failures(PROJECTIONS, projections_call(), faulty)
    assert failures and all(reason.startswith("dx ") for reason in failures.values())


def test_a_fault_that_needs_a_frozen_weight_is_rejected():
    def faulty(x, **weights):
        return fast.shared_projections(x if weights["weight0"].requires_grad else x.detach(), **weights)

    assert list(hostile_failures(PROJECTIONS, projections_call(), faulty)) == ["frozen inputs"]


@given(st.sampled_from([None, "causal", *MASKS]), st.integers(1, 4), st.integers(1, 40), st.integers(1, 40))
def test_a_resized_attention_call_is_valid_and_of_the_same_kind(kind, batch, queries, keys):
    sizes = {"batch": batch, "tokens": queries, "queries": queries, "keys": keys}
    call = resized(ATTENTION, attention_call(kind), sizes)
    assert (call["q"].shape, call["v"].shape[1]) == ((batch, queries, 3, 16), queries if kind == "causal" else keys)
    if kind in MASKS:
        sizes = zip(MASKS[kind], (batch, 3, queries, keys), strict=True)
        assert call["mask"].shape == tuple(1 if old == 1 else new for old, new in sizes)
    Trial(ATTENTION, Case("resized", "", call), reference.dense_attention, CPU).first_call()


@pytest.mark.parametrize("leading", [(), (5,), (3, 1, 4)])
def test_resized_projections_pass(leading):
    call = projections.resized(projections_call(), *leading)
    assert call["x"].shape == (*leading, 24)
    assert judge(PROJECTIONS, Case("resized", "", call), fast.shared_projections, CPU).status == "pass"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_prompt_of_one_real_token_is_certified(tokens, dtype):
    gate, q = Gate("fast", "cpu"), torch.randn(1, tokens, 2, 16, dtype=dtype)
    with gate.admitting():
        gate.ops.dense_attention(q, q, q, (torch.arange(tokens) < 1).view(1, 1, 1, -1))
    assert gate.certified_ops == ["dense_attention"]


@pytest.mark.parametrize("kind", [None, "causal", "packed"])
def test_attention_is_one_graph_around_sdpa_and_ignores_autocast(kind):
    q, k, v = (x.requires_grad_() for x in torch.randn(3, 2, 3, 9, 16).transpose(2, 3))
    options = {name: x for name, x in attention_call(kind).items() if name not in "qkv"}
    compiled = torch.compile(fast.dense_attention, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu", torch.bfloat16):
        outputs = [function(q, k, v, **options) for function in (compiled, reference.dense_attention)]
    assert_close(*((o, torch.autograd.grad(o.square().sum(), (q, k, v))) for o in outputs), atol=1e-4, rtol=1e-4)


def test_a_spec_that_is_not_strict_gets_no_strict_only_cases():
    spec = replace(
        ATTENTION, families=lambda dtype: {"all": strict_only(Case("beyond", FaultKind.MAGNITUDE, attention_call()))}
    )
    subject = Subject(spec, CPU)
    assert not subject.strict and [step.skip for step in subject.steps([torch.float32])] == [
        "it goes beyond the op's usual calls"
    ]


def test_a_capture_with_frozen_weights_is_replayed_on_torch(twinops, tmp_path):
    arguments = {"x": torch.randn(5, 8), "weight0": torch.randn(70, 8), "weight1": torch.randn(3, 8)}
    case = Case("frozen", "", template_of(arguments, ()))
    upstream = {f"d{name}": torch.ones(tensor.shape) for name, tensor in PROJECTIONS.outputs(case.template).items()}
    dx = (arguments["weight0"].sum(0) + arguments["weight1"].sum(0)).expand(5, 8)
    Capture("shared_projections", arguments, upstream, {"dx": dx}).save(tmp_path / "capture")
    result = twinops("replay", tmp_path / "capture", "--device", "cpu")
    assert (
        result.status == 0 and "replayed on: backend torch" in result.out and "both paths agree, within" in result.out
    )
