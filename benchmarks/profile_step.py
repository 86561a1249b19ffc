"""Profile a language model's step: `python -m benchmarks.profile_step [KEY=VALUE ...]`, or `... PEER`, as fla."""

import re
import sys
from collections import Counter

import torch

from twinops.bench.measure import kernel_times, measure
from twinops.bench.workloads import WORKLOADS
from twinops.cli.settings import settings_from
from twinops.train import LanguageModelRecipe, Trainer

# A kernel belongs to the first kind that its name matches.
KINDS = {
    "matmuls": "nvjet|gemm|splitK",
    "scan": "scan_|chunk|gate_gradients|join_",
    "norms": "_norm_(forward|backward)$",
    "convolutions": "_conv_",
    "SwiGLU": "silu",
    "clipping and AdamW": "multi_tensor",
    "softmax of the loss": "_row_losses",
    "the rest": "",
}


def main(arguments):
    workload = WORKLOADS["step-gdn-370m"]
    if is_peer := len(arguments) == 1 and arguments[0] in workload.peers:
        step = workload.build(arguments[0])[0]
    else:
        config = settings_from(workload.preset, {"device": "cuda"}, arguments, None)
        step = Trainer(config, LanguageModelRecipe(config)).step
    figures = measure(step, workload.calls, beyond=0, profiled=False, in_a_row=workload.in_a_row)
    reserved = torch.cuda.max_memory_reserved() / 2**30
    print(f"{figures.wall_ms:.1f} ms a step, {figures.peak_mib / 1024:.2f} GiB ({reserved:.2f} reserved)")
    kinds = Counter()
    for kernel, milliseconds in kernel_times(step, 3).items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel))] += milliseconds
    print(f"{kinds.total():6.1f} ms in kernels")
    if not is_peer:  # its kernels have other names
        for kind, milliseconds in kinds.most_common():
            print(f"{milliseconds:6.1f} {kind}")


if __name__ == "__main__":
    main(sys.argv[1:])
