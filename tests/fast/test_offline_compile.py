"""Every entry of the launch tables, launched for GPUs that are not there."""

import inspect
import json
import subprocess
import sys

import pytest

from tests.fast.interpreter import FP8, FUSED_LOSS, kernel_names, require_triton
from twinops.fast.common import configs

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.fixture
def offline():
    require_triton()
    from tests.fast import offline

    return offline


@pytest.mark.parametrize("tuned", [{}, {(0, 0): configs.HOPPER}], ids=["conservative", "hopper"])
def test_every_kernel_is_launched_with_its_own_arguments(offline, tuned, monkeypatch):
    launched = set()

    def bind(kernel, *args, grid, warmup, num_warps=4, num_stages=3, maxnreg=None, enable_fp_fusion, **kwargs):
        assert enable_fp_fusion is (kernel.fn.__name__ != "_decode_delta_rule")
        inspect.signature(kernel.fn).bind(*args, **kwargs)
        launched.add(kernel.fn.__name__)

    monkeypatch.setattr(configs, "TUNED", tuned)
    monkeypatch.setattr(offline.JITFunction, "run", bind)
    monkeypatch.setattr("twinops.fast.common.launching.has_launch_hooks", lambda: True)  # so every launch calls it
    offline.launch_every_entry()
    assert launched == kernel_names() | (FUSED_LOSS | FP8 if tuned else set())


@pytest.mark.slow
@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_table_entry_compiles_and_fits(architecture):
    command = [sys.executable, "-m", "tests.fast.offline", str(architecture)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= kernel_names()
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[architecture] * 1024] == []
    assert [kernel for kernel in kernels if kernel["races"] or kernel["broken"]] == []
    # Triton silently drops a loop's stages if one variable is handed on unchanged as another.
    assert all(kernel["prefetches"] for kernel in kernels if kernel["name"] == "_conv_backward")


@pytest.mark.parametrize(("buffers", "pending", "races"), [(1, 2, True), (2, 2, False), (1, 0, False)])
def test_the_race_detector(offline, buffers, pending, races):
    loop = f"""
        %tile = ttg.memdesc_index %ring[%i] : !ttg.memdesc<{buffers}x32x128xbf16> -> !ttg.memdesc<32x128xbf16>
        %sum = ttng.warp_group_dot %other, %tile, %running {{isAsync = true}}
        %done = ttng.warp_group_dot_wait %sum {{pendings = {pending} : i32}}
        %token = ttg.async_copy_global_to_local %address, %next"""
    assert offline.has_buffer_race(loop) == races


@pytest.mark.parametrize(("high", "broken"), [("UR17", True), ("UR6", False)])
def test_the_descriptor_detector(offline, high, broken):
    sass = f"UIADD3 UR4, UP0, UR17, 0x20, URZ;\nNOP;\nUIADD3.X UR5, {high}, -0x3ffffff0, URZ, UP0, !UPT;"
    assert offline.has_broken_descriptor(sass) == broken


@pytest.mark.parametrize(("add", "is_fused"), [("FFMA R2, R0, R0, R5", True), ("FADD R2, R4, R5", False)])
def test_a_product_that_is_fused_into_a_sum_over_lanes_is_found(offline, add, is_fused):
    code = "FMUL R4, R0, R0", "SHFL.BFLY PT, R5, R4, 0x1, 0x1f", add, "MOV R5, R2", "FFMA R3, R0, R0, R5"
    assert offline.has_fused_lane_sum("\n".join(f"/*0000*/  {line} ;" for line in code)) == is_fused


@pytest.mark.parametrize("other_use", ["", "shr.u16 %rs3, %rs1, 8;"])
def test_a_conversion_that_both_layouts_use_is_found(offline, other_use):
    converts = (f"cvt.rn.satfinite.e4m3x2.f32 %rs{n}, %r1, %r2;" for n in (1, 12))
    ptx = "\n".join([*converts, other_use, "mov.b32 \t%r3, {%rs1, %rs12};"])
    assert offline.has_shared_conversion(ptx) == bool(other_use)
