"""Calls that an untouched model makes of other people's kernels."""

import inspect
import pickle
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.parity.guard import libraries
from tests.parity.guard.libraries import CPU, FLA_SCAN, LIGER_NORM, Recorder, tapped
from twinops.errors import UsageError
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.foreign import watching
from twinops.parity.judge.dialects import SDPA

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    libraries.install(monkeypatch)
    torch.manual_seed(0)


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def both_passes(forward):
    returned = forward()
    outputs = [x for x in (returned if isinstance(returned, tuple) else [returned]) if x is not None]
    if (loss := sum(x.float().sin().sum() for x in outputs)).requires_grad:
        loss.backward()


def trace(forward, watch=None, model=None):
    """Return the captures of a forward and backward pass, and what was left unjudged."""
    model, recorder = model or tapped(), Recorder()
    with watching(model, watch) as watched:
        model.trace(partial(both_passes, forward), recorder)
    return recorder.captures, watched.unjudged


def verdict_on(forward, watch=None):
    (capture,), unjudged = trace(forward, watch)
    assert not unjudged
    return capture.judge(capture.kernel, CPU)


def scan_as_flas_layer_calls_it(function=libraries.chunk_gated_delta_rule, **changes):
    call = {name: leaf(2, 9, 2, width) for name, width in zip("qkv", (8, 8, 12), strict=True)}
    call |= {"g": leaf(2, 9, 2), "beta": leaf(2, 9, 2), "A_log": leaf(2), "dt_bias": leaf(2)}
    flags = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel", "state_v_first")
    call |= dict.fromkeys((*flags, "allow_neg_eigval", "output_final_state"), True)
    return partial(function, **call | {"initial_state": leaf(2, 2, 12, 8)} | changes)


def kda_call(function=libraries.chunk_kda, **changes):
    return scan_as_flas_layer_calls_it(function, **{"g": leaf(2, 9, 2, 8), "dt_bias": leaf(16)} | changes)


def sparse_call():
    blocks, sizes = torch.tensor([[[[True, False], [True, True]]]]), torch.tensor([64, 7])
    q, k, v = (leaf(1, 1, 128, 8) for _ in "qkv")
    return lambda: libraries.block_sparse_attn(q, k, v, blocks, sizes)[0]


def loss_call(dtype=torch.float32, **options):
    labels = torch.randint(50, (24,)).index_fill(0, torch.tensor([3, 4]), -100)
    return partial(
        libraries.fused_linear_cross_entropy_loss,
        leaf(24, 16, dtype=dtype),
        labels,
        leaf(50, 16, dtype=dtype),
        **options,
    )


CALLS = {
    "A_log": scan_as_flas_layer_calls_it,
    "dt_bias": kda_call,
    "W": lambda: partial(libraries.LigerRMSNormFunction.apply, leaf(5, 16), leaf(16), 1e-3, 1.0, "gemma"),
    "weight": loss_call,
    "v": sparse_call,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_librarys_call_passes_when_sound_and_fails_when_wrong(name, tmp_path):
    assert verdict_on(CALLS[name]()).status == "pass"
    libraries.FAULTS[name] = 1.02
    (capture,), _ = trace(CALLS[name]())
    capture.save(tmp_path / "capture")
    for one in (capture, Capture.load(tmp_path / "capture"), pickle.loads(pickle.dumps(capture))):
        assert one.judge(one.kernel, CPU).symptom == {"W": "dweight"}.get(name, f"d{name}")


@pytest.mark.parametrize(
    "changes",
    [
        {"safe_gate": True, "lower_bound": -5.0},
        {"A_log": None},
        {"use_gate_in_kernel": False, "g": -torch.linspace(0, 3, 288).view(2, 9, 2, 8), "lower_bound": -5.0},
    ],
)
def test_each_of_kdas_gates_is_judged(changes):
    assert verdict_on(kda_call(**changes)).status == "pass"
    libraries.FAULTS["v"] = 1.02
    assert verdict_on(kda_call(**changes)).symptom == "dv"


def test_a_users_kda_may_have_the_ops_signature():
    def kda(q, k, v, g, beta, *, A_log=None, dt_bias=None):
        return libraries.chunk_kda(q, k, v, g, beta, use_gate_in_kernel=True, A_log=A_log, dt_bias=dt_bias)

    call = {name: x for name, x in kda_call().keywords.items() if name in inspect.signature(kda).parameters}
    assert verdict_on(partial(kda, **call), {"kimi_delta_attention": kda}).status == "pass"


def test_one_function_is_two_ops_by_its_arguments():
    x, residual, weight = leaf(3, 8), leaf(3, 8), leaf(8)
    captures, _ = trace(
        lambda: libraries.rms_norm(libraries.rms_norm(x, weight, None), weight, None, residual, 0.1, True)
    )
    assert [(one.op, one.arguments["eps"]) for one in captures] == [("rms_norm", 1e-5), ("add_rms_norm", 0.1)]
    assert [one.judge(one.kernel, CPU).status for one in captures] == ["pass", "pass"]


def test_a_loss_may_round_its_logits_and_follow_autocast():
    assert verdict_on(loss_call(torch.bfloat16)).status == "pass"
    assert verdict_on(torch.autocast("cpu", torch.bfloat16)(loss_call(reduction="sum"))).status == "pass"


@settings(max_examples=12)
@given(
    st.sampled_from([1, 2]),
    st.sampled_from([None, 0.7]),
    st.sampled_from(["none", "causal", "bool", "float"]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_sdpa_passes_with_any_of_its_options(group, scale, masking, dtype):
    q, k, v = (leaf(2, heads, 11, 8, dtype=dtype) for heads in (2 * group, 2, 2))
    mask = torch.ones(11, 11, dtype=torch.bool).tril(2)
    mask = {"bool": mask, "float": (~mask).to(dtype) * torch.finfo(dtype).min}.get(masking)
    options = {"is_causal": masking == "causal", "scale": scale, "enable_gqa": group > 1}
    assert verdict_on(lambda: scaled_dot_product_attention(q, k, v, mask, **options)).status == "pass"


def attention(keys=5, **options):
    return partial(scaled_dot_product_attention, leaf(1, 2, 5, 8), leaf(1, 2, keys, 8), leaf(1, 2, keys, 8), **options)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda: attention(dropout_p=0.5), "it has dropout_p"),
        (lambda: attention(attn_mask=torch.randn(5, 5)), "its mask is a bias"),
        (lambda: attention(attn_mask=torch.zeros(5, 5, requires_grad=True)), "its mask is a bias"),
        (lambda: attention(attn_mask=torch.ones(5, 5, dtype=torch.bool).tril(-1)), "a query sees no key"),
        (lambda: attention(7, is_causal=True), "as many keys as queries"),
        (lambda: partial(scaled_dot_product_attention, *[leaf(2, 5, 8)] * 3), "four dims"),
        (lambda: scan_as_flas_layer_calls_it(cp_context=object()), "it has cp_context"),
        (lambda: scan_as_flas_layer_calls_it(a_later_keyword=True), "it has a_later_keyword"),
        (lambda: scan_as_flas_layer_calls_it(cu_seqlens=torch.tensor([0, 4])), "in no segment"),
        (lambda: kda_call(dt_bias=leaf(2, 8)), "dt_bias is not a vector of 16"),
        (lambda: partial(libraries.rms_norm, leaf(3, 8), leaf(8), leaf(8)), "it has bias"),
        (lambda: partial(libraries.LigerRMSNormFunction.apply, leaf(3, 8), leaf(8), 0.1, 0.0, "none"), "casting_mode"),
        (lambda: loss_call(label_smoothing=0.1), "it has label_smoothing"),
        (lambda: loss_call(logit_scale=2.0), "it has logit_scale"),
        (lambda: loss_call(reduction="none"), "a loss for each token"),
    ],
)
def test_a_call_that_no_reference_expresses_is_said_to_be_unjudged(call, why):
    captures, unjudged = trace(call())
    assert not captures and [why in reason for reason in unjudged.values()] == [True]


class Untouched(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.gain = nn.MultiheadAttention(8, 2, batch_first=True), nn.Parameter(torch.ones(8))
        self.stored = {"norm": libraries.LigerRMSNormFunction.apply, "scan": partial(libraries.chunk_gated_delta_rule)}

    def forward(self, x):
        x = self.stored["norm"](self.attention(x, x, x, need_weights=False)[0], self.gain, 1e-6)[:, :, None]
        return self.stored["scan"](x, x, x, -x[..., 0].exp(), x[..., 1].sigmoid(), use_qk_l2norm_in_kernel=True)[0]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_stored_functions_are_found_and_give_the_same_gradients(reentrant):
    module, x = nn.Sequential(Untouched()), leaf(2, 5, 8)
    forward = partial(module, x) if reentrant is None else partial(checkpoint, module, x, use_reentrant=reentrant)
    both_passes(forward)
    expected, x.grad, seen = x.grad, None, []
    observer = type("Observer", (), dict.fromkeys(("forward", "backward"), lambda _, call: seen.append(call)))()
    with watching(model := tapped(module)):
        model.trace(partial(both_passes, forward), observer)
    found = [(SDPA, "0.attention"), (LIGER_NORM, "0"), (FLA_SCAN, "0")]
    assert [(call.kernel.source, call.layer) for call in seen] == found + found[::-1]
    assert_close(x.grad, expected)  # the gradients of q, k and v are added in another order


def test_nothing_stays_changed_even_after_an_error():
    functions = (libraries.chunk_gated_delta_rule, libraries.LigerRMSNormFunction.forward, my_norm)
    before, model = [(one.__code__, dict(vars(one)), inspect.signature(one)) for one in functions], tapped()
    with pytest.raises(KeyError), watching(model, {"rms_norm": my_norm}):
        assert [inspect.signature(one) for one in functions] == [one[2] for one in before]
        raise KeyError
    assert [(one.__code__, vars(one), inspect.signature(one)) for one in functions] == before
    model.trace(partial(both_passes, attention()), recorder := Recorder())
    assert not recorder.captures


def test_the_sdpa_inside_our_own_op_is_not_traced_again():
    model, x = tapped(), leaf(1, 5, 2, 8)
    captures, _ = trace(lambda: model.taps.ops.dense_attention(x, x, x), model=model)
    assert [(one.op, one.kernel) for one in captures] == [("dense_attention", None)]


def my_norm(hidden, gain, epsilon=0.25, block=64):
    return rms_norm(hidden, gain.shape, libraries.planted("gain", gain), epsilon)


class Norm(nn.Module):
    def forward(self, *args, **kwargs):
        return my_norm(*args, **kwargs)


@pytest.mark.parametrize("watched", [f"{__name__}:my_norm", my_norm])
def test_a_users_function_is_judged_with_its_own_names_and_defaults(watched):
    call, watch = partial(my_norm, leaf(3, 8), gain=leaf(8)), {"rms_norm": watched}
    assert verdict_on(call, watch).status == "pass"
    assert trace(partial(call, block=32), watch) == ([], {f"{__name__}:my_norm": "it has block"})
    libraries.FAULTS["gain"] = 1.01
    assert verdict_on(call, watch).symptom == "dweight"


def test_only_the_watched_one_of_two_modules_is_traced():
    first, second, x, gain = Norm(), Norm(), leaf(3, 8), leaf(8)
    (capture,), _ = trace(lambda: second(first(x, gain, 1e-6), gain), {"rms_norm": first})
    assert capture.arguments["x"].equal(x) and capture.judge(capture.kernel, CPU).status == "pass"


def test_a_users_wrapper_may_pass_flas_keywords_on():
    def scan(q, k, v, g, beta, **options):
        return libraries.chunk_gated_delta_rule(q, k, v, g, beta, **options)

    assert verdict_on(scan_as_flas_layer_calls_it(scan), {"gated_delta_rule": scan}).status == "pass"


def test_a_users_function_needs_no_backward_where_the_model_needs_none():
    frozen = torch.no_grad()(my_norm)
    assert verdict_on(partial(frozen, leaf(3, 8), leaf(8)), {"rms_norm": frozen}).status == "pass"


def test_a_users_function_that_is_not_quite_the_op_is_not_blamed():
    def with_a_penalty(x, weight):
        return rms_norm(x, weight.shape, weight, 1e-6), x.square().sum()

    def by_head(x, weight):
        return rms_norm(x, weight.shape, weight, 1e-6)

    (capture,), unjudged = trace(partial(with_a_penalty, leaf(3, 8), leaf(8)), {"rms_norm": with_a_penalty})
    assert capture.judge(capture.kernel, CPU).status == "pass" and "learns through" in unjudged["outside"]
    verdict = verdict_on(partial(by_head, leaf(3, 2, 4), leaf(2, 4)), {"rms_norm": by_head})
    assert verdict.status == "skipped" and "unjudged: weight must have shape" in verdict.reason


@pytest.mark.parametrize(
    ("watch", "message"),
    [
        ({"rms_nrom": my_norm}, "rms_norm"),
        ({"rms_norm": "absent_module:norm"}, "watch: importing absent_module"),
        ({"rms_norm": partial(my_norm)}, "the Python function"),
        ({"rms_norm": 3}, "the Python function"),
        ({"gated_delta_rule": my_norm}, "watch: the function takes no beta"),
        ("my_kernels:scan", "must be a dict"),
    ],
)
def test_a_bad_watch_is_refused_on_entering(watch, message):
    with pytest.raises(UsageError, match=message), watching(tapped(), watch):
        pass
