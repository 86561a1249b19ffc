"""Compile the Gluon kernels for sm_90: `python -m tests.fast.gluon_offline` prints one JSON row a build."""

import json
import re
import subprocess
import tempfile
from math import prod
from pathlib import Path
from unittest.mock import patch

import torch
import triton

from tests.fast.interpreter import SPARSE_PLANNING
from tests.fast.offline import compiling_for, disassemble, has_broken_descriptor
from tests.fast.sass import has_unset_descriptor
from twinops.fast.common.launching import Kernel
from twinops.fast.delta_rule import gluon
from twinops.fast.delta_rule._chunks import ScanCall
from twinops.fast.kda import gluon as kda
from twinops.fast.kda._call import DecayGate
from twinops.fast.mlp import gluon as mlp
from twinops.fast.projections import gluon as projections
from twinops.fast.sparse_attention import gluon as sparse
from twinops.fast.sparse_attention._blocks import Blocks, SparseCall, tile_slots


def launch_scan(*, group, packed, l2norm):
    """Launch every kernel, on a sequence that is long enough to be split."""
    q, v = (torch.empty(1, 1024, heads, 128, dtype=torch.bfloat16) for heads in (1, group))
    g, cu_seqlens = torch.empty(v.shape[:3]), torch.tensor([0, 1024], dtype=torch.int32) if packed else None
    call = ScanCall(q, q, v, g, g, None if packed else torch.empty(1, group, 128, 128), cu_seqlens, 1.0, l2norm)
    _, _, chunks = gluon.forward(call, want_final=not packed)
    gluon.backward(call._replace(initial=None), chunks, do=v, dfinal=None)


def launch_kda():
    q = torch.empty(1, 128, 1, 128, dtype=torch.bfloat16)
    call = ScanCall(q, q, q, q, torch.empty(q.shape[:3]), None, None, 1.0, True)
    gate = DecayGate(torch.empty(1), torch.empty(128), None)
    kda.backward(call, gate, kda.forward(call, gate, want_final=False)[2], do=q, dfinal=None)


def launch_mlp():
    for hidden in (2816, 12288):  # within L2, and beyond it
        x, weight = (torch.empty(rows, 1024, dtype=torch.bfloat16) for rows in (128, hidden))
        gate, up, _ = mlp.project(x, weight, weight)
        mlp.backward(x, weight.T, gate, up)
    projections.summed_matmuls([x] * 5, [weight[:1024]] * 5)


def launch_sparse(grid, tile, *, coarse):
    q = torch.empty(1, prod(grid), 1, 128, dtype=torch.bfloat16)
    slots = tile_slots(prod(grid), grid, tile, None, q.device)
    mask, means = torch.ones(1, 1, *[slots.shape[1]] * 2, dtype=torch.bool), torch.empty(3, 1, 1, slots.shape[1], 128)
    call = SparseCall(q, q, q, Blocks(mask, slots, slots, False, tile, grid), 1.0, *(q, means[0]) * coarse)
    sparse.backward(call, q, sparse.forward(call), means if coarse else None)


def has_abandoned_barriers(ttgir):
    """Return whether a barrier is neither used by the warpgroups that end the kernel, nor invalidated.

    The compiler gives its memory to other data, such as a sum's partial results, which the GPU can then corrupt.
    """
    before, _, after = ttgir.partition("ttg.warp_specialize")
    if not after:
        return ttgir.count("ttng.init_barrier") != ttgir.count("ttng.inval_barrier")
    barriers = re.findall(r"(%[\w.]+) = ttg.local_alloc .*x1xi64", before)
    used = set(re.findall(r"%[\w.]+", after))
    used |= {whole for view, whole in re.findall(r"(%[\w.]+) = ttg.memdesc_index (%[\w.]+)", before) if view in used}
    return not set(barriers) <= used


def assembler_report(ptx):
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(ptx)
        command = [triton.knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", source, "-o", source.with_suffix("")]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr


if __name__ == "__main__":
    launch = Kernel._launch

    def launch_if_gluon(kernel, *arguments, **options):
        is_wanted = kernel.name.startswith("hopper") or kernel.name in SPARSE_PLANNING
        return is_wanted and launch(kernel, *arguments, **options)

    with compiling_for(90) as compiled, patch.object(Kernel, "_launch", launch_if_gluon):
        launch_kda()
        launch_mlp()
        launch_scan(group=1, packed=True, l2norm=True)
        launch_scan(group=2, packed=False, l2norm=False)
        launch_sparse((4, 8, 8), (4, 4, 4), coarse=True)
        launch_sparse((5, 6, 8), (4, 4, 4), coarse=True)
        launch_sparse((1, 1, 139), (1, 1, 64), coarse=False)
    for kernel in dict.fromkeys(compiled):
        report, sass = assembler_report(kernel.asm["ptx"]), disassemble(kernel)
        row = {
            "name": kernel.name,
            "triton": triton.__version__,
            "shared": kernel.metadata.shared,
            "spilled": int(re.search(r"(\d+) bytes spill stores", report)[1]),
            "serialised": "serialized" in report,
            "broken": has_broken_descriptor(sass)
            or has_unset_descriptor(sass)
            or has_abandoned_barriers(kernel.asm["ttgir"]),
        }
        print(json.dumps(row))
