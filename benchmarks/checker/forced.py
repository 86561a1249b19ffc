"""fla's gated backward under each launch configuration: `python -m benchmarks.checker.forced`.

fla reports that Triton 3.4 to 3.7.0 miscompiles some of them on Hopper (its issues 640 and 984).
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from itertools import product

import torch
import triton

from benchmarks.checker.peers import skip_autotuning
from twinops.bench.peers import fla_delta_rule
from twinops.parity import SPECS
from twinops.parity.plan import Step
from twinops.parity.subject import Subject
from twinops.parity.trial import Terms

KERNELS = {"chunk_bwd_kernel_dqkwg": "common.chunk_o", "prepare_wy_repr_bwd_kernel": "gated_delta_rule.wy_fast"}
CONFIGURATIONS = list(product(KERNELS, (2, 4), (2, 3, 4)))
HEAD_SIZES = (32, 64, 128)


def force(kernel: str, warps: int, stages: int, device: torch.device) -> tuple[Subject, list[Step]]:
    subject = Subject(SPECS["gated_delta_rule"], device, fla_delta_rule(), strict=False)
    skip_autotuning()
    tuner = getattr(import_module(f"fla.ops.{KERNELS[kernel]}"), kernel)
    while not hasattr(tuner, "configs"):
        tuner = tuner.fn
    tuner.configs = [triton.Config({}, num_warps=warps, num_stages=stages)]
    steps = (step for size in HEAD_SIZES for step in subject.steps([torch.bfloat16], (2, 139, 3, size)))
    return subject, [step for step in steps if step.case.name.endswith(("usual values", "no decay"))]


def check(configuration: tuple[str, int, int]) -> str:
    subject, steps = force(*configuration, torch.device("cuda"))
    lines = ["{}, {} warps, {} stages".format(*configuration)]
    for step in steps:
        try:
            verdict = subject.judge(step, Terms())
        except RuntimeError:  # the case before has lost the GPU
            break
        errors = " ".join(f"{one.tensor}={one.error:.1e}" for one in verdict.scores if one.status == "fail")
        lines.append(f"  {verdict.status}: {verdict.case} {errors or verdict.reason[:120]}")
    return "\n".join(lines)


if __name__ == "__main__":
    with ProcessPoolExecutor(len(CONFIGURATIONS), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        print(*pool.map(check, CONFIGURATIONS), sep="\n")
