"""fla's gated backward under each launch configuration: `python -m benchmarks.checker.forced`.

fla reports that Triton 3.4 to 3.7.0 miscompiles some of them on Hopper. Its 0.6.0 has the two kernels of those
reports. 0.6.2 fuses them into one, and leaves some of the configurations here out of its tuning on Hopper.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import torch
import triton

from benchmarks.checker.peers import skip_autotuning
from twinops.bench.peers import fla_delta_rule, import_fla
from twinops.parity import SPECS
from twinops.parity.subject import Subject
from twinops.parity.trial import Terms

HEAD_SIZES = (32, 64, 128)


class Forced(NamedTuple):
    module: str
    kernel: str
    tiles: dict[str, int]
    warps: int
    stages: int


def configurations() -> list[Forced]:
    import_fla()
    if find_spec("fla.ops.gated_delta_rule.chunk_bwd_wy"):
        fused = "gated_delta_rule.chunk_bwd_wy", "chunk_gated_delta_rule_bwd_kernel_wy_dqkg"
        choices = product((32, 64), (64, 128), (2, 4), (2, 3))
        return [Forced(*fused, {"BK": keys, "BV": values}, *launch) for keys, values, *launch in choices]
    kernels = ("common.chunk_o", "chunk_bwd_kernel_dqkwg"), ("gated_delta_rule.wy_fast", "prepare_wy_repr_bwd_kernel")
    return [Forced(*kernel, {}, *launch) for kernel, *launch in product(kernels, (2, 4), (2, 3, 4))]


def check(forced: Forced) -> str:
    subject = Subject(SPECS["gated_delta_rule"], torch.device("cuda"), fla_delta_rule(), strict=False)
    skip_autotuning()
    tuner = getattr(import_module(f"fla.ops.{forced.module}"), forced.kernel)
    while not hasattr(tuner, "configs"):
        tuner = tuner.fn
    tuner.configs = [triton.Config(forced.tiles, num_warps=forced.warps, num_stages=forced.stages)]
    found = []
    for size in (size for size in HEAD_SIZES if size >= max(forced.tiles.values(), default=0)):
        try:
            verdict = subject.judge(subject.steps([torch.bfloat16], (2, 139, 3, size))[0], Terms())
        except RuntimeError:  # the size before has lost the GPU
            break
        errors = " ".join(f"{one.tensor}={one.error:.1e}" for one in verdict.scores if one.status == "fail")
        found.append(f"{size}: {verdict.status} {errors or verdict.reason[:90]}".strip())
    ran = getattr(tuner, "best_config", None) is tuner.configs[0]
    return "{1} {2}, {3} warps, {4} stages: ".format(*forced) + ("; ".join(found) if ran else f"never ran; {found}")


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in as_completed([pool.submit(check, forced) for forced in configurations()]):
            print(line.result(), flush=True)
