"""The loss across slices, its memory, and the precision of the kernels that keep the softmax inside the matmul."""

import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fast.interpreter import FUSED_LOSS, INTERPRETER, require_triton
from twinops import fast, reference
from twinops.fast.cross_entropy import _slices
from twinops.parity import SPECS, Case, TensorSpec, judge
from twinops.parity.judge.fault_kinds import FaultKind


@given(st.integers(1, 10**5), st.integers(1, 300_000), st.integers(1, 8192), st.booleans())
def test_slices_cover_the_rows_within_their_memory(rows, words, width, for_gradients):
    slices = _slices.row_slices(rows, torch.empty(words, width, device="meta"), for_gradients=for_gradients)
    assert (slices[0].start, slices[-1].stop) == (0, rows) and all(a.stop == b.start for a, b in pairwise(slices))
    assert all(one.start % 128 == 0 and 0 < one.stop - one.start <= slices[0].stop for one in slices)
    assert slices[0].stop * words <= max(2**27, 2 * words * width * for_gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_is_right_across_slices_and_their_parts(monkeypatch, dtype):
    monkeypatch.setattr(_slices, "_BYTES_AT_ONCE", 1)
    call = {
        "x": TensorSpec((600, 128), dtype),
        "weight": TensorSpec((259, 128), dtype),
        "labels": torch.arange(600) % 259,
    }
    case = Case("three slices, two of them in two parts", FaultKind.RAGGED, call)
    verdict = judge(SPECS["linear_cross_entropy"], case, fast.uncompiled.linear_cross_entropy, torch.device("cpu"))
    assert verdict.status == "pass", verdict.reason


def errors(loss_of, x, weight, labels):
    """Return the relative errors of the loss, dx and dweight against fp64."""
    results = []
    for function, inputs in ((loss_of, (x, weight)), (reference.linear_cross_entropy, (x.double(), weight.double()))):
        leaves = [one.detach().requires_grad_() for one in inputs]
        loss = function(*leaves, labels)
        results.append([loss.detach(), *torch.autograd.grad(loss / 3, leaves)])
    return [float((ours - truth).norm() / truth.norm()) for ours, truth in zip(*results, strict=True)]


def assert_as_precise_as_rounding(loss_of, device):
    """Three slices, of which the second has logits far above the label's. The weight's rows share a large channel."""
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(300, 24, generator=generator), torch.randn(300, 24, generator=generator) / 4
    labels = torch.randint(40, (300,), generator=generator)
    x[150:160] *= 100
    x[:, 0], weight[:, 0] = 0, 64
    x[5], labels[5] = torch.nan, -100
    x, weight, labels = x.bfloat16().to(device), weight.bfloat16().to(device), labels.to(device)
    loss, dx, dweight = errors(loss_of, x, weight, labels)
    assert loss < 1e-6 and dx < 2**-8 and dweight < 2**-8, (loss, dx, dweight)
    with torch.no_grad():
        alone = loss_of(x, weight, labels)
    for trained in (x, weight):
        leaves = [one.detach().requires_grad_(one is trained) for one in (x, weight)]
        (loss := loss_of(*leaves, labels)).backward()
        assert loss.equal(alone) and all(one.grad is None or one.grad.isfinite().all() for one in leaves)


def test_the_torch_backend_is_as_precise_as_rounding(monkeypatch):
    monkeypatch.setattr(_slices, "_BYTES_AT_ONCE", 1)
    assert_as_precise_as_rounding(fast.uncompiled.linear_cross_entropy, "cpu")


@pytest.mark.gpu
def test_the_kernels_are_as_precise_as_rounding(monkeypatch):
    monkeypatch.setattr(_slices, "_BYTES_AT_ONCE", 1)
    assert_as_precise_as_rounding(fast.linear_cross_entropy, "cuda")


_IN_THE_INTERPRETER = """
import runpy, sys
cases = "259 words: (scale 32|only)|options: (2 words|width|two labels)"
sys.argv[1:] = "linear_cross_entropy", cases, "--gpu-cases"
runpy.run_module("tests.fast.bf16_interpreter", run_name="__main__")  # which leaves the interpreter patched
from tests.fast.test_cross_entropy import _slices, assert_as_precise_as_rounding, fast
_slices._BYTES_AT_ONCE = 1
assert_as_precise_as_rounding(fast.linear_cross_entropy, "cpu")
"""


@pytest.mark.slow
def test_the_fused_kernels_in_the_interpreter():
    require_triton(INTERPRETER)
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", _IN_THE_INTERPRETER], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-3000:]
    *verdicts, launched = result.stdout.splitlines()
    assert len(verdicts) == 6 and all(line.startswith("pass") for line in verdicts), verdicts
    assert len(FUSED_LOSS) == 5 and set(launched.split()) >= FUSED_LOSS


@pytest.mark.gpu
def test_a_wide_head_takes_the_memory_of_three_weights():
    """dweight in fp32 is two, and a slice or the rounded dweight is the third. Other cards add 2^27 fp32 logits."""
    x, weight = (torch.randn(rows, 4096, device="cuda").bfloat16().requires_grad_() for rows in (8192, 65536))
    labels, before = torch.arange(8192, device="cuda"), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    fast.linear_cross_entropy(x, weight, labels).backward()
    assert torch.cuda.max_memory_allocated() - before < 3 * weight.nbytes + 5 * x.nbytes + 2**29
