import json
import subprocess
import sys

import pytest

from tests.fast.offline import has_broken_descriptor, has_buffer_race

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
KERNELS = {"prepare_chunks", "scan_forward", "scan_reverse", "chunk_gradients", "join_gradients", "one_token"}
KERNELS |= {"join_pieces", "gate_gradients", "measure_runs"}
KERNELS |= {"_norm_forward", "_norm_backward", "_rotate", "_conv_forward", "_conv_backward", "_row_losses"}
KERNELS |= {"attend", "query_gradients", "key_gradients", "list_work", "mark_best", "sum_blocks", "_exponentiate"}


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_table_entry_compiles_and_fits(architecture):
    command = [sys.executable, "-m", "tests.fast.offline", str(architecture)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= KERNELS
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[architecture] * 1024] == []
    assert [kernel for kernel in kernels if kernel["races"] or kernel["broken"]] == []
    # Triton silently drops a loop's stages if one variable is handed on unchanged as another.
    assert all(kernel["prefetches"] for kernel in kernels if kernel["name"] == "_conv_backward")


@pytest.mark.parametrize(("buffers", "pending", "races"), [(1, 2, True), (2, 2, False), (1, 0, False)])
def test_the_race_detector(buffers, pending, races):
    loop = f"""
        %tile = ttg.memdesc_index %ring[%i] : !ttg.memdesc<{buffers}x32x128xbf16> -> !ttg.memdesc<32x128xbf16>
        %sum = ttng.warp_group_dot %other, %tile, %running {{isAsync = true}}
        %done = ttng.warp_group_dot_wait %sum {{pendings = {pending} : i32}}
        %token = ttg.async_copy_global_to_local %address, %next"""
    assert has_buffer_race(loop) == races


@pytest.mark.parametrize(("high", "broken"), [("UR17", True), ("UR6", False)])
def test_the_descriptor_detector(high, broken):
    sass = f"UIADD3 UR4, UP0, UR17, 0x20, URZ;\nNOP;\nUIADD3.X UR5, {high}, -0x3ffffff0, URZ, UP0, !UPT;"
    assert has_broken_descriptor(sass) == broken
