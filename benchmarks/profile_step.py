"""Profile a step by kind of kernel: `python -m benchmarks.profile_step [WORKLOAD] [KEY=VALUE ... | PEER]`.

The workload is one of `twinops bench`, such as step-wan-1.3b or sample-wan-1.3b-dmd, and by default step-gdn-370m.
"""

import re
import sys
from collections import Counter
from dataclasses import replace

import torch

from twinops.bench.measure import OURS, kernel_times, measure
from twinops.bench.workloads import VARIANTS, WORKLOADS, StepWorkload

# A kernel belongs to the first kind that its name matches.
LANGUAGE_KINDS = {
    "matmuls": "nvjet|gemm|splitK|hopper_summed",
    "matmuls with SwiGLU": "hopper_swiglu",
    "scan": "scan_|hopper_|chunk|gate_gradients|join_",
    "norms": "_norm_(forward|backward)$",
    "convolutions": "_conv_",
    "SwiGLU": "silu|_swiglu_",
    "clipping and AdamW": "multi_tensor",
    "softmax of the loss": "_row_losses",
    "the rest": "",
}
VIDEO_KINDS = {
    "compiled kernels": "^triton_",
    "cross-attention": "sdpa|flash|fmha|cudnn",
    "matmuls": "nvjet|gemm|splitK",
    "sparse attention, forward": "^(hopper_)?attend",
    "sparse attention, backward": "^(hopper_)?(query|key)_gradients",
    "choosing and pooling tiles": "^(sum_blocks|mark_best|(measure|arrange|pack)_runs|list_(work|steps))",
    "layer norms": "^_modulate_",
    "FP8's casts, with GELU": "^_fp8_",
    "GELU": "^_gelu_",
    "q and k norms, and rotary": "^_(norm|rotate)",
    "clipping and AdamW": "multi_tensor",
    "the rest": "",
}
SLOWEST = 20


def main(arguments):
    listed = {name: one for name, one in (WORKLOADS | VARIANTS).items() if one.metric == "wall_ms"}
    name, *arguments = arguments if arguments and arguments[0] in listed else ["step-gdn-370m", *arguments]
    workload = listed[name]
    if is_peer := len(arguments) == 1 and arguments[0] in workload.peers:
        step = workload.build(arguments[0]).run
    else:
        step = replace(workload, assignments=(*workload.assignments, *arguments)).build(OURS).run
    figures = measure(step, workload.calls, beyond=0, profiled=False, in_a_row=workload.in_a_row)
    reserved = torch.cuda.max_memory_reserved() / 2**30
    print(f"{figures.wall_ms:.1f} ms a step, {figures.peak_mib / 1024:.2f} GiB ({reserved:.2f} reserved)")
    times, kinds = kernel_times(step, 3), Counter()
    patterns = LANGUAGE_KINDS if isinstance(workload, StepWorkload) else VIDEO_KINDS
    for kernel, milliseconds in times.items():
        kinds[next(kind for kind, pattern in patterns.items() if re.search(pattern, kernel))] += milliseconds
    print(f"{kinds.total():6.1f} ms in kernels")
    if not is_peer:  # its kernels have other names
        for kind, milliseconds in kinds.most_common():
            print(f"{milliseconds:6.1f} {kind}")
    print("the slowest kernels:")
    for kernel, milliseconds in list(times.items())[:SLOWEST]:
        print(f"{milliseconds:6.1f} {kernel[:110]}")


if __name__ == "__main__":
    main(sys.argv[1:])
