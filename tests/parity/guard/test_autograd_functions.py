"""Kernels that a model calls as an `autograd.Function`'s `apply`."""

import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import Function
from torch.nn.functional import rms_norm, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tests.parity.guard import libraries
from tests.parity.guard.libraries import CPU, Recorder, tapped
from tests.parity.guard.test_foreign import both_passes, leaf, trace, verdict_on
from twinops import Guard, reference
from twinops.errors import UsageError
from twinops.parity.guard.foreign import watching

pytestmark = pytest.mark.usefixtures("uncompiled")


@pytest.fixture(autouse=True)
def stand_ins(monkeypatch):
    libraries.install(monkeypatch)
    torch.manual_seed(0)


def norm(x, weight, eps):
    return rms_norm(x, weight.shape, weight, eps)


class Norm(Function):
    @staticmethod
    def forward(ctx, x, weight, eps=0.25):
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return norm(x, weight, eps)

    @staticmethod
    def backward(ctx, dy, *_):
        dx, dweight = torch.autograd.functional.vjp(partial(norm, eps=ctx.eps), ctx.saved_tensors, dy)[1]
        return dx, dweight * libraries.FAULTS.get("weight", 1), None


class WithSetup(Norm):
    @staticmethod
    def forward(x, weight, eps=0.25):
        return norm(x, weight, eps)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs[:2])
        ctx.eps = inputs[2]


class Decorated(Norm):
    forward = staticmethod(torch.amp.custom_fwd(Norm.forward, device_type="cpu"))


class WithClassMethod(Norm):
    @classmethod
    def forward(cls, ctx, x, weight, eps=0.25):
        return Norm.forward(ctx, x, weight, eps)


class Inheriting(Norm):
    pass


class WithOwnApply(Norm):
    @classmethod
    def apply(cls, x, weight, eps=0.25):
        return super().apply(2 * x, weight, 4 * eps)  # the same norm


KINDS = [Norm, WithSetup, Decorated, WithClassMethod, Inheriting, WithOwnApply]
kinds = pytest.mark.parametrize("kind", KINDS)
stored = Norm.apply


@kinds
def test_an_apply_that_was_stored_before_the_watch_is_judged(kind):
    call, watch = partial(kind.apply, leaf(3, 8), leaf(8)), {"rms_norm": f"{__name__}:{kind.__name__}.apply"}
    assert verdict_on(call, watch).status == "pass"
    libraries.FAULTS["weight"] = 1.01
    assert verdict_on(call, watch).symptom == "dweight"


@kinds
def test_keywords_work_as_they_do_unwatched(kind):
    call = partial(kind.apply, leaf(3, 8), weight=leaf(8), eps=0.5)
    try:
        call()
    except TypeError:  # older versions of torch refuse them, and no version sees through a decorator
        with pytest.raises(TypeError):
            trace(call, {"rms_norm": kind.apply})
    else:
        (capture,), _ = trace(call, {"rms_norm": kind.apply})
        assert capture.arguments["eps"] == 0.5 and capture.judge(capture.kernel, CPU).status == "pass"


@kinds
def test_classes_that_share_its_methods_are_not_traced(kind):
    x, weight = leaf(3, 8), leaf(8)
    classes = [type("Subclass", (kind,), {}), *KINDS]
    calls = lambda: tuple(one.apply(x, weight, 1 / (1 + number)) for number, one in enumerate(classes))  # noqa: E731
    (capture,), unjudged = trace(calls, {"rms_norm": kind.apply})
    assert capture.arguments["eps"] == 1 / (1 + classes.index(kind)) and not unjudged


@settings(max_examples=20)
@given(st.sampled_from([Norm, WithSetup]), st.booleans(), st.booleans(), st.booleans(), st.booleans())
def test_a_capture_holds_what_it_would_around_a_python_function(kind, x_learns, weight_learns, has_grad, recomputes):
    def around(x, weight, eps=0.25):
        return kind.apply(x, weight, eps)

    def forward():
        with torch.set_grad_enabled(has_grad):
            return checkpoint(around, x, weight, 0.5, use_reentrant=False) if recomputes else around(x, weight, 0.5)

    x, weight = torch.randn(3, 8, requires_grad=x_learns), torch.randn(8, requires_grad=weight_learns)
    ((ours,), _), ((theirs,), _) = (trace(forward, {"rms_norm": one}) for one in (kind.apply, around))
    for field in ("arguments", "upstream", "results"):
        torch.testing.assert_close(getattr(ours, field), getattr(theirs, field), rtol=0, atol=0)


class Scan(Function):
    """It has two outputs, and the state's last two dims are the other way round."""

    @staticmethod
    def forward(ctx, q, k, v, g, beta, initial_state=None, output_final_state=False, state_v_first=False):
        def scan(*inputs):
            o, state = reference.gated_delta_rule(*inputs[:5], initial_state=inputs[5].mT, output_final_state=True)
            return o, state.mT

        ctx.scan, ctx.inputs = scan, (q, k, v, g, beta, initial_state)
        return scan(*ctx.inputs)

    @staticmethod
    def backward(ctx, *upstream):
        return *torch.autograd.functional.vjp(ctx.scan, ctx.inputs, upstream)[1], None, None


@pytest.mark.parametrize("used", [slice(2), 0, 1])
def test_outputs_may_be_transposed_or_unused(used):
    inputs = [leaf(1, 5, 2, 4), leaf(1, 5, 2, 4), leaf(1, 5, 2, 6), -leaf(1, 5, 2).exp(), leaf(1, 5, 2).sigmoid()]
    call = partial(Scan.apply, *inputs, leaf(1, 2, 6, 4), True, True)
    (capture,), _ = trace(lambda: call()[used], {"gated_delta_rule": Scan.apply})
    assert len(capture.upstream) == 2 and capture.results["dinitial_state"].shape == (1, 2, 4, 6)
    assert capture.judge(capture.kernel, CPU).status == "pass"


@pytest.mark.parametrize("kind", [Norm, WithSetup])
@pytest.mark.parametrize("recomputes", [False, True])
def test_an_input_lives_no_longer_than_it_would_unwatched(kind, recomputes):
    def block(x):
        storages.append(weakref.ref((hidden := x + 1).untyped_storage()))
        return kind.apply(hidden, leaf(8), 0.5)

    def passes():
        y = checkpoint(block, leaf(3, 8), use_reentrant=False) if recomputes else block(leaf(3, 8))
        assert (storages[0]() is None) == recomputes
        y.sum().backward()
        assert [storage() for storage in storages] == [None] * (1 + recomputes)

    storages, seen = [], []
    observer = type("Observer", (), dict.fromkeys(("forward", "backward"), lambda _, call: seen.append(call.op)))()
    with watching(model := tapped(), {"rms_norm": kind.apply}):
        model.trace(passes, observer)
    assert seen == ["rms_norm"] * 2


def python_norm(x, weight, eps=0.25):
    return norm(x, weight, eps)


@pytest.mark.parametrize("function", [Norm.apply, python_norm], ids=["apply", "function"])
def test_a_second_pass_through_a_retained_graph_is_judged_with_the_calls_options(function):
    def passes():
        y = function(leaf(3, 8), leaf(8), 0.5)
        y.sum().backward(retain_graph=True)
        y.backward(torch.full_like(y, 3))

    with watching(model := tapped(), {"rms_norm": function}):
        model.trace(passes, recorder := Recorder())
    (capture,) = recorder.captures
    assert capture.arguments["eps"] == 0.5 and capture.upstream["dy"].eq(3).all()
    assert capture.judge(capture.kernel, CPU).status == "pass"


def test_the_sdpa_inside_a_watched_function_is_not_traced_again():
    class Attending(WithSetup):
        @staticmethod
        def forward(x, weight, eps=0.25):
            scaled_dot_product_attention(*[x[None, None]] * 3)
            return norm(x, weight, eps)

    captures, _ = trace(partial(Attending.apply, leaf(3, 8), leaf(8)), {"rms_norm": Attending.apply})
    assert [one.op for one in captures] == ["rms_norm"]


def test_a_function_that_is_not_quite_the_op_is_said_to_be_unjudged():
    class InPlace(Norm):
        @staticmethod
        def forward(ctx, x, weight, eps=0.25):
            ctx.mark_dirty(x)
            return x.copy_(Norm.forward(ctx, x.clone(), weight, eps))

    class WithPenalty(Norm):
        @staticmethod
        def forward(ctx, x, weight, eps=0.25):
            return Norm.forward(ctx, x, weight, eps), x.square().sum()

    captures, unjudged = trace(partial(InPlace.apply, leaf(3, 8) + 1, leaf(8)), {"rms_norm": InPlace.apply})
    assert not captures and list(unjudged.values()) == ["it overwrites an input"]
    (capture,), unjudged = trace(partial(WithPenalty.apply, leaf(3, 8), leaf(8)), {"rms_norm": WithPenalty.apply})
    assert not capture.upstream and ["learns through" in why for why in unjudged.values()] == [True]


def test_a_forward_that_is_not_written_in_python_is_refused():
    builtin = type("Builtin", (WithSetup,), {"forward": staticmethod(torch.mul)})
    with pytest.raises(UsageError, match="the Python function"), watching(tapped(), {"rms_norm": builtin.apply}):
        pass


def test_the_guard_names_a_stored_apply_whose_gradient_is_wrong(tmp_path):
    def closure():
        both_passes(lambda: stored(model(torch.eye(8)), model.bias))
        return 1.0

    model, libraries.FAULTS["weight"], lines = torch.nn.Linear(8, 8), 1.05, []
    outcome = Guard(model, tmp_path, watch={"rms_norm": stored}, audit_every=1, log=lines.append).run(closure)
    assert (outcome.ok, outcome.op) == (False, "rms_norm") and f"{__name__}:Norm.apply" in "".join(lines)
