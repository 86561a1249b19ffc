"""The kernels' precision in bf16 with Hopper's launch table, in the interpreter."""

import subprocess
import sys

import pytest

from tests.fast.interpreter import INTERPRETER, require_triton

pytestmark = pytest.mark.slow


def judged(pattern, op="gated_delta_rule"):
    require_triton(INTERPRETER)
    command = [sys.executable, "-m", "tests.fast.bf16_interpreter", op, pattern]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout.splitlines()


def test_repeated_keys():
    """With A rounded to bf16, dk and dv are over twice their allowance here."""
    lines = judged("heads of .*: one key repeated")
    assert len(lines) == 2 and not any(line.startswith("fail") for line in lines), lines


def test_a_given_state_keeps_its_precision_in_dg():
    """With the states rounded to bf16, dg takes a third of its allowance or more."""
    lines = judged("one token: (no decay|g near -50)")
    shares = [float(word[3:]) for line in lines for word in line.split() if word.startswith("dg=")]
    assert len(shares) == 2 and max(shares) < 0.15, lines


def test_a_decay_by_channel_keeps_its_precision_in_dg():
    """The kernels round g to bf16, which near -50 would move dg by a tenth."""
    pattern = "a gate and packed heads of 128: (g near -50|channels from 0)|heads of 64: one key"
    lines = judged(pattern, "kimi_delta_attention")
    assert len(lines) == 3 and all(line.startswith("pass") for line in lines), lines


def test_attention_at_large_logits():
    lines = judged("3 of 8 blocks: .* 16|short key blocks: logits", "block_sparse_attention")
    assert len(lines) == 2 and all(line.startswith("pass") for line in lines), lines


def test_tma_loads_and_stores():
    """The ragged grid has both TMA runs and gathered pieces."""
    lines = judged("packed heads of 128: tokens in no") + judged("ragged grids: 5x5x5", "video_sparse_attention")
    assert len(lines) == 2 and all(line.startswith("pass") for line in lines), lines
