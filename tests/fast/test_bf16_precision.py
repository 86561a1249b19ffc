import subprocess
import sys

import pytest

pytest.importorskip("triton", minversion="3.8", reason="older interpreters fail on run-time loop bounds")


def judged(pattern, op="gated_delta_rule"):
    command = [sys.executable, "-m", "tests.fast.bf16_interpreter", op, pattern]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def test_repeated_keys():
    """With A rounded to bf16, dk and dv are over twice their allowance here."""
    lines = judged("heads of .*: one key repeated")
    assert len(lines) == 2 and not any(line.startswith("fail") for line in lines), lines


def test_a_given_state_keeps_its_precision_in_dg():
    """With the states rounded to bf16, dg takes a third of its allowance or more."""
    lines = judged("one token: (no decay|g near -50)")
    shares = [float(word[3:]) for line in lines for word in line.split() if word.startswith("dg=")]
    assert len(shares) == 2 and max(shares) < 0.15, lines


def test_attention_at_large_logits():
    lines = judged("3 of 8 blocks: .* 16|short key blocks: logits", "block_sparse_attention")
    assert len(lines) == 2 and all(line.startswith("pass") for line in lines), lines


def test_tiles_through_descriptors():
    """On Hopper's table. The ragged grid has whole tiles and loose pieces."""
    lines = judged("packed heads of 128: tokens in no") + judged("ragged grids: 5x5x5", "video_sparse_attention")
    assert len(lines) == 2 and all(line.startswith("pass") for line in lines), lines
