"""The kernels that read offsets, in Triton's interpreter or on a GPU."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from twinops.fast.backends import INTERPRETING
from twinops.fast.kernels import segments
from twinops.reference._segments import segment_positions


@pytest.mark.skipif(
    not (INTERPRETING or torch.cuda.is_available()), reason="runs in the interpreter, from the next test"
)
@given(st.lists(st.integers(0, 600), min_size=2, max_size=40).map(sorted))
@example([n * n // 200 for n in range(300)])
def test_order_and_positions(bounds):
    offsets = torch.tensor(bounds, dtype=torch.int32, device="cpu" if INTERPRETING else "cuda")
    assert (
        segments.longest_first(offsets, 600).tolist() == offsets.diff().argsort(descending=True, stable=True).tolist()
    )
    assert segments.segment_positions(offsets, 600).tolist() == segment_positions(offsets, 600).tolist()


def test_in_the_interpreter():
    pytest.importorskip("triton", minversion="3.8", reason="older interpreters fail on run-time loop bounds")
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_order_and_positions"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "1 passed" in result.stdout, result.stdout
