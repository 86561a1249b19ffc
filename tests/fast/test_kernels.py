"""The Triton kernels, on a GPU or in the interpreter.

The interpreter takes most of an hour over the whole sweep. So the quick run gives it enough cases to launch each
kernel, and the slow one gives it those that reach each branch of a kernel.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from math import prod
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.fast.interpreter import (
    INTERPRETER,
    keep_broadcast_masks_bool,
    kernel_names,
    patch_once_for_each_launch,
    require_triton,
)
from tests.parity.cases import families
from twinops import fast
from twinops.fast.backends import INTERPRETING
from twinops.fast.delta_rule import _chunks as chunks
from twinops.fast.op import OPS
from twinops.parity import SPECS, Case, TensorSpec, judge
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.reference._common import segment_positions

if INTERPRETING:
    patch_once_for_each_launch()
    keep_broadcast_masks_bool()

DEVICE = torch.device("cpu" if INTERPRETING else "cuda")
WITH_KERNELS = [op for op in SPECS if not OPS[op].native]
NORMS = r"fp32, (width 96: (?!compiled)|options: (?!a long)|widths: 1536)|fp16, width 96: rounded"
# The interpreter copies whole storages, and takes milliseconds for each program.
TOO_SLOW = "huge strides|65,535|20 repeats|recomputed|1100 tokens|1,100 rows|no options|offsets alone|one option"
CHOSEN = {
    "rms_norm": NORMS,
    "add_rms_norm": NORMS,
    "gated_rms_norm": NORMS,
    "modulated_layer_norm": r"fp32, ((alone|an update): scale 32|a gated update: (one token|x with))"
    r"|fp32, (options: no eps|widths: 513)",
    "rms_norm_rotary": r"fp32, (width 96: (heads of|rows of|cos with)|options: no eps|widths: 3 )|fp16.*squares",
    "rotary": r"fp32.*: (?!compiled)|fp16.*rounded",
    "causal_conv1d": r"fp32.*(two tokens|dy with|one token|in no segment|empty segments|options)|fp16.*rounded",
    "causal_conv1d_step": r"fp32.*(least state|several tokens)",
    "linear_cross_entropy": r"fp32.*: (?!compiled|memory)",
    "gated_delta_rule": r"fp32, (heads of 64: (no decay|bursts|do with|(2|65|no) tokens|g = -inf)|one token: (no d|mem)"
    r"|packed heads of 128: fast|packed and grouped: tokens|no norm|keys of 129)|fp16, heads of 64: 65",
    "kimi_delta_attention": r"fp32, (heads of 64: (65|g = -inf|channels from)|a gate and one token: any decay"
    r"|the plain gate: (softplus|raw|no bias)|the bounded gate: a layer|packed and grouped: tokens in no|keys of 129)"
    r"|fp16, heads of 64: 65",
    "block_sparse_attention": r"fp32.*(32: (rows keep|keys that|logits|one key|a negative|1 tokens)|64 and 16|no keys"
    r"|blocks of 100|heads of 40|[qo] with stride)|fp16, short key blocks: q and k at scale 4",
    "select_tiles": r"fp32, (ragged grids: (several|all scores)|text: one tile|other sizes: tiles)",
    "video_sparse_attention": r"fp32.*(text of every|whole grids: one tile|1x1x1|padded and|gate with|one token)"
    r"|fp16, ragged grids: q and k at scale 4",
    "sliding_tile_attention": r"fp32.*(window of 3|small tiles: logits|one frame)",
    "frame_causal_attention": r"fp32, heads of 32: (causal|logits|several|one token|.* scale of 0)|fp16.*one frame",
    "swiglu_mlp": r"fp32, (usual widths: (scale|saturated|frozen|mem)|other widths)|fp16, usual widths: s",
    "gelu_mlp": r"fp32, (usual widths: (scale 32|frozen)|other widths)|fp16, usual widths: scale 32",
    "decode_linear": r"fp32, (no options|options|sizes|calls: (layouts|x with))|fp16, options",
    "decode_delta_rule": r"fp32, (a conv|decay by|sizes|calls: (q|a|state) with)|fp16, a conv",
    "decode_attention": r"fp32, (grouped|sizes|calls: layouts)|fp16, grouped",
}
# The first of the chosen cases that each pattern matches.
QUICK = dict.fromkeys(WITH_KERNELS, ("",)) | {
    "causal_conv1d": ("in no segment",),
    "gated_delta_rule": ("heads of 64: 65", "one token: no d", "packed and grouped"),
    "kimi_delta_attention": ("one token", "packed and grouped"),
    "block_sparse_attention": ("64 and 16",),
    "video_sparse_attention": ("text of every",),
}
on_kernels = pytest.mark.skipif(
    not (INTERPRETING or torch.cuda.is_available()), reason="the tests that end in _in_the_interpreter run it"
)


def chosen_cases(op):
    cases = (case for family in families([op], [torch.float32, torch.float16]) for case in family.cases)
    return [
        case
        for case in cases
        if re.match(CHOSEN[op], case.name) and not (case.needs_gpu or re.search(TOO_SLOW, case.name))
    ]


def assert_passes(op, case):
    verdict = judge(SPECS[op], case, getattr(fast, op), DEVICE)
    assert verdict.status == "pass", f"{case.name}: {verdict.reason}"


@on_kernels
def test_every_kernel_once(monkeypatch):
    from twinops.fast.common.launching import Kernel

    launched, launch = set(), Kernel.__getitem__
    monkeypatch.setattr(Kernel, "__getitem__", lambda kernel, grid: launched.add(kernel.name) or launch(kernel, grid))
    monkeypatch.setattr(chunks, "_SHORTEST_PIECE", 32)  # so that a short sequence is split
    for op in WITH_KERNELS:
        for pattern in QUICK[op]:
            cases = [case for case in chosen_cases(op) if re.search(pattern, case.name)]
            assert cases, f"no case of {op} matches {pattern}"
            assert_passes(op, replace(cases[0], probes=()))
    assert launched == kernel_names()


@on_kernels
@pytest.mark.parametrize("op", WITH_KERNELS)
def test_chosen_cases(op):
    assert fast.default.backend(DEVICE) == "triton" and len(chosen_cases(op)) > 1
    for case in chosen_cases(op):
        assert_passes(op, case)


@on_kernels
@settings(max_examples=10 if INTERPRETING else 40)
@given(st.tuples(*[st.integers(1, 9)] * 3), st.sampled_from([(4, 4, 4), (2, 3, 5)]))
def test_any_grid(grid, tile):
    heads = dict.fromkeys("qkv", TensorSpec((1, prod(grid), 1, 16), torch.float32)) | {"grid": grid, "tile": tile}
    assert_passes("video_sparse_attention", Case(str(grid), FaultKind.RAGGED, heads | {"gate": heads["q"], "top_k": 2}))
    assert_passes("sliding_tile_attention", Case(str(grid), FaultKind.RAGGED, heads | {"window": (1, 1, 3)}))


@on_kernels
@settings(max_examples=5 if INTERPRETING else 40)
@given(st.lists(st.integers(0, 230), min_size=2, max_size=5).map(sorted), st.booleans(), st.booleans())
@example([3, 100, 100, 229], True, False)
@example([0, 97], False, False)
@example([3, 100, 100, 229], True, True)
def test_split_sequences(bounds, packed, by_channel):
    """Pieces of one chunk, so that segments of over two are split."""
    batch, tokens = (1, 230) if packed else (2, bounds[-1] // 2 + 50)
    heads, gates = TensorSpec((batch, tokens, 1, 16), torch.float32), TensorSpec((batch, tokens, 1), torch.float32)
    state = TensorSpec((len(bounds) - 1 if packed else batch, 1, 16, 16), torch.float32)
    call = {
        **dict.fromkeys("qkv", heads),
        "g": heads if by_channel else gates,
        "beta": gates,
        "initial_state": state,
        "output_final_state": True,
    }
    call |= {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32)} if packed else {}
    with patch.object(chunks, "_SHORTEST_PIECE", 32):
        assert_passes(
            "kimi_delta_attention" if by_channel else "gated_delta_rule", Case(str(bounds), FaultKind.LEAK, call)
        )


@on_kernels
@settings(max_examples=10 if INTERPRETING else 40)
@given(st.lists(st.integers(0, 70), min_size=2, max_size=6).map(sorted), st.booleans(), st.sampled_from([1, 4, 10]))
@example([7, 8, 9, 17, 64], True, 4)
def test_convolutions_across_programs(bounds, packed, taps):
    """Sequences begin anywhere among a program's rows, and ten taps reach back over a whole program's."""
    shape = (1, 70, 5) if packed else (3, bounds[-1] // 3 + 1, 5)
    call = {"x": shape, "weight": (5, taps), "bias": (5,)}
    call = {name: TensorSpec(shape, torch.float32) for name, shape in call.items()} | {"activation": "silu"}
    call |= {"cu_seqlens": torch.tensor(bounds, dtype=torch.int32)} if packed else {}
    assert_passes("causal_conv1d", Case(str(bounds), FaultKind.LEAK, call))


@on_kernels
@settings(max_examples=5 if INTERPRETING else 40)
@given(st.integers(1, 6), st.integers(1, 13), st.integers(1, 5), st.integers(2, 9))
def test_wans_norms_at_any_size(batch, tokens, heads, pairs):
    for op, shape in (("modulated_layer_norm", (2 * heads * pairs,)), ("rms_norm_rotary", (heads, 2 * pairs))):
        call = SPECS[op].shaped(torch.float32, (batch, tokens, *shape))
        gated = {"update": call["x"], "gate": call["scale"]} if "scale" in call else {}
        assert_passes(op, Case(str(shape), FaultKind.RAGGED, call | gated))


@on_kernels
@given(st.lists(st.integers(0, 600), min_size=2, max_size=40).map(sorted))
@example([n * n // 200 for n in range(300)])
def test_order_and_positions(bounds):
    from twinops.fast.common import kernels

    offsets = torch.tensor(bounds, dtype=torch.int32, device=DEVICE)
    by_length = offsets.diff().argsort(descending=True, stable=True)
    assert kernels.longest_first(offsets, 600).tolist() == by_length.tolist()
    assert kernels.segment_positions(offsets, 600).tolist() == segment_positions(offsets, 600).tolist()


@on_kernels
@given(st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False), min_size=1, max_size=9), st.data())
def test_best_scores(values, data):
    from twinops.fast.sparse_attention import triton as sparse

    count = data.draw(st.sampled_from([1, 7, 512, 1100]))
    kept, picks = data.draw(st.integers(1, count)), torch.Generator().manual_seed(0)
    scores = torch.tensor([*values, 0.0, -0.0])[torch.randint(len(values) + 2, (1, count), generator=picks)]
    expected = scores[0].argsort(descending=True, stable=True)[:kept]
    assert sparse.top_k_mask(scores.to(DEVICE), kept)[0].nonzero().flatten().tolist() == sorted(expected.tolist())


def assert_passes_in_the_interpreter(test):
    """Run one test of this file in a new process, since Triton reads TRITON_INTERPRET as a kernel is defined."""
    require_triton(INTERPRETER)
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_{test}"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    # pytest also exits with 0 when the test was skipped.
    assert result.returncode == 0 and re.search(r"\b1 passed", result.stdout), result.stdout + result.stderr


def test_every_kernel_in_the_interpreter():
    assert_passes_in_the_interpreter("every_kernel_once")


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        *(f"chosen_cases[{op}]" for op in WITH_KERNELS),
        "any_grid",
        "split_sequences",
        "convolutions_across_programs",
        "wans_norms_at_any_size",
        "order_and_positions",
        "best_scores",
    ],
)
def test_every_branch_in_the_interpreter(test):
    assert_passes_in_the_interpreter(test)


@pytest.mark.parametrize(
    ("version", "platform", "gpu", "outcome"),
    [
        ("3.7.1", "linux", False, pytest.fail),
        (None, "linux", False, pytest.fail),
        ("3.7.1", "linux", True, pytest.skip),
        (None, "darwin", False, pytest.skip),
    ],
)
def test_an_old_triton_fails_where_nothing_else_tests_the_kernels(monkeypatch, version, platform, gpu, outcome):
    monkeypatch.setitem(sys.modules, "triton", version and SimpleNamespace(__version__=version))
    monkeypatch.setattr(sys, "platform", platform)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match=r"needs Triton 3\.8 or later") as raised:
        require_triton(INTERPRETER)
    assert raised.type is outcome.Exception


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer, from the CUDA toolkit")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_the_sanitizer_finds_nothing(tool):
    """On Hopper, racecheck 2025.3 fails this falsely: it loses a block's barrier that follows a warpgroup's."""
    command = ["compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", sys.executable, "-m", "tests.fast.ragged"]
    # In the caching allocator's large blocks, a stray access would look valid.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "ran every op" in result.stdout, result.stdout[-4000:] + result.stderr[-2000:]
