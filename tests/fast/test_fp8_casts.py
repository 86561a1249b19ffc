"""The FP8 casts' kernels against torchao, on Hopper or in the interpreter."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn.functional import gelu, pad

from tests.fast.interpreter import INTERPRETER, keep_broadcast_masks_bool, patch_once_for_each_launch, require_triton
from twinops.fast.backends import INTERPRETING, runs_gluon
from twinops.fast.fp8.library import GRADIENTS, VALUES, fp8_layers
from twinops.parity.gate.fp8_matmuls import FP8Check

DEVICE = torch.device("cpu" if INTERPRETING else "cuda")
DTYPE = torch.float32 if INTERPRETING else torch.bfloat16


def round_as_a_gpu_does():
    """Make the interpreter round to FP8 with ties to even, and saturate."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def convert(builder, source, to, rounding):
        dtype = {tl.float8e4nv: VALUES, tl.float8e5: GRADIENTS}[to.scalar]
        values = torch.from_numpy(np.array(source.data)).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
        return TensorHandle(values.to(dtype).view(torch.uint8).numpy(), to.scalar)

    InterpreterBuilder.create_fp_to_fp = convert


if INTERPRETING:
    patch_once_for_each_launch()
    keep_broadcast_masks_bool()
    round_as_a_gpu_does()

on_kernels = pytest.mark.skipif(not (INTERPRETING or runs_gluon(DEVICE)), reason="the interpreter runs it")


def torchao_cast(like, x, up, dtype, transposed, sums):
    """Return what the kernels' `cast` must, from torchao's functions."""
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    if up is None:
        values = x.float()
    elif x is None:
        values = gelu(up.float(), approximate="tanh")
    else:
        values = torch.ops.aten.gelu_backward(x.float(), up.float(), approximate="tanh")
    scale = tensor_to_scale(values, dtype)
    data = to_fp8_saturated(pad(values, (0, 0, 0, -len(like) % 16)) * scale, dtype).contiguous()
    return [data[: len(like)], scale.reciprocal(), *[data.T.contiguous()] * transposed, *[values.sum(0)] * sums]


def cast(x, dtype):
    from twinops.fast.fp8.triton import cast

    return cast(x, x, None, dtype, True, True)


@on_kernels
@pytest.mark.parametrize("stored", sorted({DTYPE, torch.float32}, key=str))
@settings(max_examples=12, deadline=None)
@given(st.integers(1, 300), st.sampled_from([80, 592]), st.sampled_from([VALUES, GRADIENTS]), st.integers(-4, 3))
@example(129, 592, VALUES, 0)
def test_kernels_give_torchaos_bits(stored, rows, width, dtype, exponent):
    x = (10.0**exponent * torch.randn(width, rows, generator=torch.manual_seed(rows))).to(DEVICE, stored).T
    (*found, sums), (*expected, their_sums) = cast(x, dtype), torchao_cast(x, x, None, dtype, True, True)
    assert all(ours.float().equal(theirs.float()) for ours, theirs in zip(found, expected, strict=True))
    torch.testing.assert_close(sums, their_sums, rtol=0, atol=1e-4 * 10.0**exponent)


@on_kernels
@pytest.mark.parametrize("value", [0, torch.nan, -torch.inf])
def test_kernels_keep_zeros_and_spread_what_is_not_finite(value):
    x = torch.zeros(70, 80, device=DEVICE, dtype=DTYPE)
    x[69, 3] = value
    data, scale, *_ = cast(x, VALUES)
    assert (data.float() * scale).isnan().all() if value else not (data.float() * scale).any()


@on_kernels
def test_kernels_pass_the_check_of_an_mlp():
    shapes, entries = [(67, 80), (272, 80), (272,), (80, 272), (80,)], []
    x, *parameters = (torch.empty(shape, device=DEVICE) for shape in shapes)
    FP8Check(entries, gradients=True, on_kernels=True)(fp8_layers, x.to(DTYPE), parameters, True)
    assert {build.split()[0] for build in entries[0]["verdicts"][0]["builds"]} == {
        "_fp8_amax",
        "_fp8_cast",
        "_sum_rows",
    }


@pytest.mark.slow
def test_in_the_interpreter():
    require_triton(INTERPRETER)
    command = [sys.executable, "-m", "pytest", "-q", "-x", __file__, "-k", "test_kernels"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and "5 passed" in result.stdout, result.stdout
