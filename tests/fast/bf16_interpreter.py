"""Judge an op's kernels in bf16, with Hopper's table, on a CPU: `python -m tests.fast.bf16_interpreter OP PATTERN`.

Triton's interpreter holds bf16 as integers, computes with those, and truncates where a GPU rounds. This patches both,
and gives Gluon kernels to the emulator. `--gpu-cases` adds the cases meant for a GPU, and lists the kernels last.
"""

import os
import re
import sys
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from tests.fast.gluon_emulator import emulate_gluon
from tests.fast.interpreter import keep_broadcast_masks_bool, patch_once_for_each_launch
from tests.parity.cases import families
from twinops import fast
from twinops.fast import op
from twinops.fast.builds import recording_builds
from twinops.fast.common import configs
from twinops.parity import SPECS, judge

original_cast, original_binary_op = InterpreterBuilder.cast_impl, InterpreterBuilder.binary_op


def upcast(handle):
    return (handle.data.astype(np.uint32) << 16).view(np.float32) if handle.dtype.scalar == tl.bfloat16 else handle.data


def cast(builder, source, dtype):
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle(upcast(source), tl.float32)
    if dtype.scalar != tl.bfloat16:
        return original_cast(builder, source, dtype)
    rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def binary_op(builder, a, b, function):
    if a.dtype.scalar != tl.bfloat16:
        return original_binary_op(builder, a, b, function)
    return cast(builder, TensorHandle(function(upcast(a), upcast(b)), tl.float32), tl.bfloat16)


def dot(builder, a, b, acc, precision, *_):
    operands = upcast(a), upcast(b)
    if str(precision).endswith("TF32"):
        operands = [
            (np.ascontiguousarray(x, np.float32).view(np.uint32) >> 13 << 13).view(np.float32) for x in operands
        ]
    return TensorHandle(np.matmul(*operands, dtype=np.float32) + acc.data, tl.float32)


if __name__ == "__main__":
    patch_once_for_each_launch()
    keep_broadcast_masks_bool()
    emulate_gluon()
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast, dot
    InterpreterBuilder.binary_op = binary_op
    op.check_triton_limits = lambda *args, **options: None
    configs.TUNED[0, 0] = configs.HOPPER
    spec, every, launched = SPECS[sys.argv[1]], "--gpu-cases" in sys.argv, set()
    for family in families([spec.name], [torch.bfloat16]):
        for case in family.cases:
            if re.search(sys.argv[2], case.name) and (every or not case.needs_gpu):
                with recording_builds() as builds:
                    verdict = judge(spec, replace(case, probes=()), getattr(fast, spec.name), torch.device("cpu"))
                launched |= {build.split()[0] for build in builds}
                print(
                    verdict.status,
                    case.name,
                    *(f"{one.tensor}={one.used:.2f}" for one in verdict.scores),
                    verdict.reason,
                )
    if every:
        print(*sorted(launched))
