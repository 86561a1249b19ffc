"""A plain eager call goes around the dispatcher and Triton's `run`, and nothing can tell but the clock."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from tests.fast.interpreter import require_triton
from tests.fast.test_library import BACKENDS, Recorder, first_trial
from twinops import _compat, fast
from twinops.fast.builds import recording_builds
from twinops.parity import SPECS

X = torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
norm = fast.uncompiled.rms_norm


@pytest.fixture
def dispatched(monkeypatch):
    """The names of the library ops that went through the dispatcher."""
    names, call = [], _compat.CustomOpDef.__call__
    monkeypatch.setattr(
        _compat.CustomOpDef, "__call__", lambda op, *args, **rest: names.append(op._name) or call(op, *args, **rest)
    )
    return names


@pytest.mark.parametrize(("ops", "device"), BACKENDS)
@pytest.mark.parametrize("op", [op for op in SPECS if not op.startswith(("dense", "block_causal"))])  # SDPA alone
def test_both_ways_give_the_same_bits_and_builds(op, ops, device, dispatched):
    trial, runs = first_trial(op, ops, device), []
    for mode in (Recorder, nullcontext):
        dispatched.clear()
        with mode(), recording_builds() as builds:
            runs.append((trial.run(trial.tensors), builds, bool(dispatched)))
    (slow, slow_builds, was_dispatched), (quick, quick_builds, is_dispatched) = runs
    assert_close(quick, slow, atol=0, rtol=0)
    assert quick_builds == slow_builds and was_dispatched and not is_dispatched


class Passing(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("watcher", [lambda: FlopCounterMode(display=False), Passing, torch.profiler.profile])
def test_a_watcher_sees_both_passes(watcher, dispatched):
    with watcher():
        y = norm(X.clone().requires_grad_())
    assert dispatched == ["norm"]
    with Recorder():
        y.sum().backward()
    assert dispatched == ["norm", "norm_backward"]


def test_unusual_tensors_get_the_dispatchers_treatment():
    assert norm(X.to("meta")).is_meta and norm(FakeTensorMode().from_tensor(X)).shape == X.shape
    assert_close(norm(TwoTensor(X, -X)).b, norm(-X))
    assert_close(norm(torch._neg_view(X)), norm(-X))
    turn = partial(fast.uncompiled.rotary, cos=X[:1, :4], sin=X[1:2, :4])
    assert_close(torch.vmap(turn)(X.view(3, 1, 1, 1, 8))[:, 0], turn(X.view(3, 1, 1, 8)))


@pytest.mark.parametrize("eps", [1, np.float64(1), torch.tensor(1.0)])
def test_a_backend_gets_numbers_of_the_annotated_type(eps, monkeypatch):
    seen = []
    monkeypatch.setattr("twinops.fast.norm.torch.forward", lambda x, *rest: seen.append(rest[3]) or (x + 1, None))
    norm(X, eps=eps)
    assert [type(x) for x in seen] == [float]


def test_a_second_derivative_is_refused():
    x = X.clone().requires_grad_()
    (dx,) = torch.autograd.grad(norm(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        dx.sum().backward()


@pytest.mark.parametrize("op", ["rms_norm", "gated_delta_rule", "causal_attention"])
def test_a_result_may_be_changed_in_place(op):
    trial = first_trial(op, fast.uncompiled, torch.device("cpu"))
    for output in trial.forward(trial.function, trial.tensors)[1].values():
        assert output.mul_(2).requires_grad


def test_dynamo_does_not_trace_the_body_of_a_call_that_it_skips(dispatched):
    graphs, skipped = [], torch.compiler.disable(lambda x: norm(x), recursive=False)
    compiled = torch.compile(lambda x: skipped(x), backend=lambda graph, inputs: graphs.append(graph.code) or graph)
    assert_close(compiled(X), norm(X))
    assert not any("rsqrt" in code for code in graphs)


@pytest.fixture(scope="module")
def launches():
    """Yield a kernel, and what reaches a stand-in for the GPU's driver. Triton's binder and cache are real."""
    require_triton()
    import triton
    import triton.language as tl

    from tests.fast.offline import AbsentGpu
    from twinops.fast.common.launching import Kernel

    @triton.jit(do_not_specialize=["rows"])
    def kernel(x, pair, rows, stride, scale, FLAG: tl.constexpr = False):
        pass

    def build(key, signature, device, *_):
        def run(*args):
            calls.append((*args[:6], *args[9:]))

        found = SimpleNamespace(hash=f"{len(builds):016}", run=run, function=key, packed_metadata=())
        found.launch_metadata, builds[key] = lambda *args: None, found
        return found

    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_compat.triton_driver, "_active", AbsentGpu(90))
        patch.setattr(kernel, "_do_compile", build)
        builds = kernel.device_caches[0][0]
        yield Kernel(kernel), calls


TENSORS = st.sampled_from([None, X, X.half(), X.flatten()[1:]])
COUNTS = st.sampled_from([0, 1, 2, 16, 2**31])


@given(TENSORS, st.tuples(TENSORS, COUNTS), COUNTS, COUNTS, st.sampled_from([1, 1.0, 0.5]), st.booleans(), st.data())
def test_a_repeated_launch_is_the_one_that_triton_makes(launches, x, pair, rows, stride, scale, flag, data):
    (kernel, calls), grid = launches, data.draw(st.sampled_from([(3,), (3, 4), (3, 4, 5)]))
    options = {"scale": scale, "stride": stride, "FLAG": flag, "num_warps": data.draw(st.sampled_from([4, 8]))}
    compiled = kernel.function.run(x, pair, rows, grid=grid, warmup=False, enable_fp_fusion=True, **options)
    for is_repeat in (False, True):
        with recording_builds() as builds, pytest.MonkeyPatch.context() as patch:
            if is_repeat:
                patch.setattr(kernel.function, "run", None)
            kernel[grid](x, pair, rows, **options)
        assert builds == {f"kernel {compiled.hash}"}
    assert calls[-1] == calls[-2] == calls[-3]


def test_a_launch_hook_sees_every_launch(launches, monkeypatch):
    kernel, runs = launches[0], []
    kernel[(1,)](X, None, 1, 1, 1.0)
    monkeypatch.setattr(_compat.runtime_knobs.launch_enter_hook, "calls", [print])
    monkeypatch.setattr(kernel.function, "run", lambda *args, **options: runs.append(args))
    kernel[(1,)](X, None, 1, 1, 1.0)
    assert len(runs) == 1


def test_a_descriptor_is_that_of_its_own_tensor():
    require_triton()
    from triton.tools.ragged_tma import create_ragged_descriptor

    from twinops.fast.common.launching import by_geometry

    describe, wide = by_geometry(create_ragged_descriptor), torch.zeros(4, 64)
    for x in (wide[:, :32], wide[:, 32:], torch.zeros(4, 32), torch.zeros(4, 32).half(), wide, wide.clone()):
        for block in ((4, 16), (2, 16)):
            assert vars(describe(x, block)) == vars(create_ragged_descriptor(x, block))
    kept = weakref.ref(wide)
    del wide, x
    gc.collect()
    assert kept() is None
