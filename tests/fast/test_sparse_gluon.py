"""Sparse attention's Gluon backend: its lists, which calls it serves, and its kernels in the emulator."""

import os
import re
import subprocess
import sys
from math import prod
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.fast.interpreter import INTERPRETER, SPARSE, SPARSE_PLANNING, require_triton
from tests.fast.test_gluon import emulated
from tests.fast.test_kernels import DEVICE, on_kernels
from twinops.fast.backends import INTERPRETING
from twinops.fast.sparse_attention._blocks import Blocks, SparseCall, tile_slots


def video_call(grid, tile, *, text=None, dtype=torch.bfloat16, size=128, device="cpu"):
    """Return a call with one head, in which a tile sees about half of the others."""
    lengths = None if text is None else torch.tensor(text, device=device)
    q = torch.empty(len(text or [0]), prod(grid) + max(text or [0]), 1, size, dtype=dtype, device=device)
    slots = tile_slots(q.shape[1], grid, tile, lengths, q.device)
    noise = torch.rand(len(q), 1, slots.shape[1], slots.shape[1], generator=torch.Generator().manual_seed(0))
    return SparseCall(q, q, q, Blocks(noise.to(device) < 0.5, slots, slots, text is not None, tile, grid), 1.0)


def steps_of(listed, runs):
    """Return the (piece, its empty slots, skipped) in a list."""
    boxes, pieces = listed[8:][: listed[0]], listed[8 + runs :][: listed[4]]
    assert 4 * listed[1] == 4 * len(boxes) + len(pieces)
    whole = [(4 * (entry >> 15) + part, 0, entry & 15) for entry in boxes for part in range(4)]
    return whole + [(entry >> 8, entry >> 4 & 15, entry & 15) for entry in pieces]


@on_kernels
@settings(max_examples=2 if INTERPRETING else 20)
@given(
    st.tuples(*[st.integers(1, 9)] * 3),
    st.sampled_from([(4, 4, 4), (2, 8, 8)]),
    st.none() | st.lists(st.integers(0, 90), min_size=2, max_size=2),
)
@example((7, 9, 10), (4, 4, 4), None)
@example((8, 8, 12), (4, 4, 4), None)
def test_the_lists_hold_each_pair_of_the_mask_once(grid, tile, text):
    from twinops.fast.sparse_attention import gluon

    call = video_call(grid, tile, text=text, device=DEVICE)
    with patch.object(gluon, "_BLOCK", 2):  # so that every loop takes several turns
        on = gluon._RunLauncher(call, gluon._box_if_served(call))
        lists = on._make_lists(call.blocks.mask, on.queries, on.keys)
    for sample, mask in enumerate(call.blocks.mask[:, 0].cpu()):
        slots, tokens = call.blocks.keys[sample].cpu(), on.keys.arranged[0].view(len(call.q), -1, 16)[sample].cpu()
        in_block = (slots[:, :, None] == torch.arange(on.tokens)).any(1).float()
        # The last row and column take the empty slots, which are -1.
        visits = torch.zeros(on.tokens + 1, on.tokens + 1)
        for run in range(on.queries.runs):
            for piece, empty, skipped in steps_of(lists[sample, 0, run].tolist(), on.keys.runs):
                rows = tokens[[4 * run + part for part in range(4) if not skipped >> part & 1]]
                visits[rows.view(-1, 1), tokens[piece, : 16 - empty]] += 1
        assert visits[:-1, :-1].equal(in_block.T @ mask.float() @ in_block) and not visits[:, -1].any()


@pytest.mark.slow
def test_the_lists_in_the_interpreter():
    require_triton(INTERPRETER)
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_the_lists_hold_each_pair_of_the_mask_once"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and re.search(r"\b1 passed", result.stdout), result.stdout + result.stderr


@pytest.mark.parametrize(
    ("tile", "options", "is_served"),
    [
        ((4, 4, 4), {}, True),
        ((6, 8, 8), {}, True),
        ((1, 1, 128), {"text": [5]}, True),
        ((4, 4, 4), {"dtype": torch.float16}, False),
        ((4, 4, 4), {"size": 64}, False),
        ((2, 4, 4), {}, False),
        ((3, 5, 5), {}, False),
    ],
)
def test_other_calls_go_to_triton_in_both_directions(tile, options, is_served):
    require_triton()
    from twinops.fast.sparse_attention import gluon, triton

    call = video_call((2, 3, 4), tile, **options)
    with (
        patch.object(triton, "forward") as forward,
        patch.object(triton, "backward") as backward,
        patch("twinops.fast.common.launching.Kernel._launch", autospec=True) as launch,
    ):
        attended = gluon.forward(call)
        gluon.backward(call, call.q, attended)
    launched = {one.args[0].name for one in launch.call_args_list}
    assert launched == (SPARSE | SPARSE_PLANNING | {"measure_runs"} if is_served else set())
    assert forward.called == backward.called != is_served


def test_the_offline_compile_reaches_every_kernel():
    require_triton()
    from tests.fast.gluon_offline import launch_sparse

    with patch("twinops.fast.common.launching.Kernel._launch", autospec=True) as launch:
        launch_sparse((5, 6, 8), (4, 4, 4), coarse=True)
    assert len(SPARSE) == 3 and {one.args[0].name for one in launch.call_args_list} >= SPARSE | SPARSE_PLANNING


def test_a_whole_grid_takes_tritons_backward():
    require_triton()
    from twinops.fast.sparse_attention import gluon

    call = video_call((4, 8, 8), (4, 4, 4))
    with patch("twinops.fast.common.launching.Kernel._launch", autospec=True) as launch:
        gluon.backward(call, call.q, gluon.forward(call))
    passes = [one.args[0].name for one in launch.call_args_list if re.search("attend|gradients", one.args[0].name)]
    assert passes == ["hopper_attend", "query_gradients", "key_gradients"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op", "pattern", "count"),
    [
        ("video_sparse_attention", "short tiles of each|128: text of every|whole grids: logits", 3),
        ("block_sparse_attention", "short key blocks: (rows keep|one key|a block of no)", 3),
        ("sliding_tile_attention", "6x8x8: short tiles", 1),
    ],
)
def test_the_kernels_pass_in_the_emulator(op, pattern, count):
    verdicts, launched = emulated(pattern, op)
    assert len(verdicts) == count and all(line.startswith("pass") for line in verdicts), verdicts
    assert launched >= SPARSE | SPARSE_PLANNING and "attend" not in launched


@pytest.mark.parametrize(("passed", "is_abandoned"), [("%full, %free", False), ("%full, %one", False), ("%full", True)])
def test_a_barrier_that_no_warpgroup_gets_is_found(passed, is_abandoned):
    require_triton()
    from tests.fast.gluon_offline import has_abandoned_barriers

    made = "".join(f"%{name} = ttg.local_alloc : () -> !ttg.memdesc<4x1xi64>\n" for name in ("full", "free"))
    assert (
        has_abandoned_barriers(f"{made}%one = ttg.memdesc_index %free[%c0]\nttg.warp_specialize({passed})")
        == is_abandoned
    )


@pytest.mark.parametrize("invalidated", [0, 1, 2])
def test_a_barrier_that_a_kernel_of_one_part_leaves_valid_is_found(invalidated):
    require_triton()
    from tests.fast.gluon_offline import has_abandoned_barriers

    ttgir = 2 * "ttng.init_barrier %one, 1\n" + invalidated * "ttng.inval_barrier %one\n"
    assert has_abandoned_barriers(ttgir) == (invalidated < 2)


def test_the_emulator_finds_a_wait_that_can_come_a_lap_early():
    require_triton()
    from tests.fast import gluon_emulator as emulator

    emulator.me.begin(emulator.Program(0, 1), 0)
    barrier = emulator.Barrier(1)
    with emulator.me.program.turn:
        barrier.arrive(0)
        barrier.wait(0)
        barrier.arrive(emulator.me.known)
        barrier.wait(1)
        emulator.me.known = 0  # another warpgroup, which has not seen the first lap end
        with pytest.raises(emulator.Hazard, match="two phases early"):
            barrier.wait(1)
