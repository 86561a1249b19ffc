"""Check fla's gated backward under each launch configuration: `python -m benchmarks.checker.forced [WARPS]`.

fla reports that Triton 3.4 to 3.7.0 miscompiles some of them on Hopper. Up to 0.6.0 it has the two kernels of those
reports. 0.6.2 fuses them into one, and leaves some of the configurations here out of its tuning on Hopper.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from typing import Any, NamedTuple

import torch
import triton

from benchmarks.checker.peers import skip_autotuning
from twinops.bench.peers import fla_delta_rule, import_fla
from twinops.parity import SPECS
from twinops.parity.check.subject import Subject
from twinops.parity.judge.probes import repeats
from twinops.parity.judge.trial import TrialOptions

# A race may show only on a full GPU.
BATCH = (48, 139, 3)


class Forced(NamedTuple):
    """One launch configuration of one of fla's kernels, and the head sizes to check it at."""

    module: str
    kernel: str
    warps: int
    stages: int
    tiles: dict[str, int]
    sizes: tuple[int, ...]
    narrow: bool = False  # tiles of 64, as fla's host code chose them on Hopper at the time of the first report


def configurations() -> list[Forced]:
    import_fla()
    if find_spec("fla.ops.gated_delta_rule.chunk_bwd_wy"):
        fused = "gated_delta_rule.chunk_bwd_wy", "chunk_gated_delta_rule_bwd_kernel_wy_dqkg"
        choices = product((2, 4), (2, 3), (32, 64), (64, 128))
        return [
            Forced(*fused, warps, stages, tiles={"BK": keys, "BV": values}, sizes=(128,))
            for warps, stages, keys, values in choices
        ]
    first, second = (
        ("common.chunk_o", "chunk_bwd_kernel_dqkwg"),
        ("gated_delta_rule.wy_fast", "prepare_wy_repr_bwd_kernel"),
    )
    choices = product(((first, False), (first, True), (second, False)), (2, 4), (2, 3, 4))
    return [
        Forced(*kernel, warps, stages, tiles={}, sizes=(64, 100, 128), narrow=narrow)
        for (kernel, narrow), warps, stages in choices
    ]


def force(forced: Forced) -> Any:
    """Leave the kernel's autotuner with one configuration, and return it."""
    skip_autotuning()
    module = import_module(f"fla.ops.{forced.module}")
    if forced.narrow:
        module.check_shared_mem = lambda architecture="none", *_: architecture not in ("hopper", "ampere")
    tuner = getattr(module, forced.kernel)
    while not hasattr(tuner, "configs"):
        tuner = tuner.fn
    tuner.configs = [triton.Config(forced.tiles, num_warps=forced.warps, num_stages=forced.stages)]
    return tuner


def check(forced: Forced) -> str:
    subject = Subject(SPECS["gated_delta_rule"], torch.device("cuda"), fla_delta_rule(), strict=False)
    tuner, found = force(forced), []
    for size in forced.sizes:
        step = subject.steps([torch.bfloat16], (*BATCH, size))[0]
        try:
            verdict = subject.judge(replace(step, case=replace(step.case, probes=(repeats(10),))), TrialOptions())
        except RuntimeError:  # an illegal access at the previous size left CUDA unusable
            break
        found.append(" ".join([f"{size}: {verdict.status}", verdict.reason[:130], *verdict.notes]).strip())
    ran = getattr(tuner, "best_config", None) is tuner.configs[0]
    name = f"{forced.kernel}, {forced.warps} warps, {forced.stages} stages, {'narrow' * forced.narrow or forced.tiles}"
    return f"{name}: {'; '.join(found)}" + " (never ran)" * (not ran)


if __name__ == "__main__":
    chosen = [forced for forced in configurations() if str(forced.warps) in (sys.argv[1:] or "24")]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for line in as_completed([pool.submit(check, forced) for forced in chosen]):
            print(line.result(), flush=True)
