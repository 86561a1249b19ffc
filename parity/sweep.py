"""Every case of some ops, in every precision, in this process or shared among several."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from twinops import fast
from twinops.errors import RunError
from twinops.fast.backends import COMPILED, INTERPRETING, TRITON
from twinops.fast.forms import Form
from twinops.parity.cases import Case, describe, dtype_name
from twinops.parity.specs import SPECS
from twinops.parity.trial import Verdict, judge

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FORMS = {"fast": fast.default, "compiled": fast.compiled, "uncompiled": fast.uncompiled}
_COMPILED_CASES = 4


class Family(NamedTuple):
    """Cases that share their builds, and so belong in one process."""

    op: str
    dtype: torch.dtype
    name: str

    @property
    def label(self) -> str:
        return f"{dtype_name(self.dtype)}, {self.name}"

    def cases(self) -> list[Case]:
        return [case.renamed(self.label) for case in SPECS[self.op].families(self.dtype)[self.name]]


def families(ops: Sequence[str], dtypes: Sequence[torch.dtype]) -> list[Family]:
    return [
        Family(op, dtype, name)
        for op in ops
        for dtype in dtypes
        for name, cases in SPECS[op].families(dtype).items()
        if cases
    ]


def _reason_to_skip(family: Family, case: Case, form: str, device: torch.device) -> str | None:
    if INTERPRETING and FORMS[form].backend(device) == TRITON and family.dtype == torch.bfloat16:
        return "Triton's interpreter computes bf16 wrongly"
    if case.needs_gpu and device.type != "cuda":
        return "needs a GPU"
    if case.gpu_bytes and torch.cuda.mem_get_info(device)[0] < case.gpu_bytes:
        return f"needs {case.gpu_bytes / 2**30:.0f} GiB of free GPU memory"
    return None


def _serving(family: Family, place: int, form: str, device: torch.device) -> Form:
    """Compiling every case would take a CPU most of an hour, so `fast` compiles only the first few of each op."""
    if form != "fast" or FORMS[form].backend(device) != COMPILED:
        return FORMS[form]
    is_first = family.dtype == torch.float32 and family.name == next(iter(SPECS[family.op].families(family.dtype)))
    return fast.compiled if is_first and place < _COMPILED_CASES else fast.uncompiled


def _is_usable(device: torch.device) -> bool:
    """After an illegal access, every CUDA call in the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def check_family(family: Family, form: str, device: torch.device, huge: bool | None = None) -> list[Verdict]:
    """`huge` picks the cases that need the GPU to themselves, or the others. Empty if the GPU is already lost."""
    verdicts: list[Verdict] = []
    for place, case in enumerate(family.cases()):
        if huge is not None and huge != bool(case.gpu_bytes):
            continue
        unjudged = partial(Verdict, family.op, case.name, case.kinds, describe(case.template), "skipped")
        if not _is_usable(device):
            if not verdicts:
                return []
            verdicts.append(unjudged("an earlier case of its family crashed the GPU"))
        elif reason := _reason_to_skip(family, case, form, device):
            verdicts.append(unjudged(reason))
        else:
            serving = _serving(family, place, form, device)
            try:
                verdict = judge(SPECS[family.op], case, getattr(serving, family.op), device)
                verdicts.append(replace(verdict, backend=serving.backend(device)))
            except torch.OutOfMemoryError:
                verdicts.append(unjudged("ran out of GPU memory; try fewer --jobs"))
    return verdicts


def _in_processes(
    waiting: list[Family], form: str, device: torch.device, jobs: int, huge: bool
) -> Iterator[list[Verdict]]:
    """A family that meets a process whose GPU is lost waits for a fresh one."""
    while waiting:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
            pending = {pool.submit(check_family, family, form, device, huge): family for family in waiting}
            waiting = []
            for future in as_completed(pending):
                family = pending[future]
                try:
                    if verdicts := future.result():
                        yield verdicts
                    else:
                        waiting.append(family)
                except BrokenProcessPool:
                    yield [Verdict(family.op, family.label, "", "", "fail", "a process died before this was checked")]
        if len(waiting) == len(pending):
            raise RunError(f"{device} cannot be used, even from a fresh process")


def sweep(chosen: Sequence[Family], form: str, device: torch.device, jobs: int = 1) -> Iterator[list[Verdict]]:
    """The verdicts of each family as it ends. Cases that need the GPU to themselves come last."""
    if device.type != "cuda" and jobs == 1:
        yield from (check_family(family, form, device) for family in chosen)
        return
    for huge in (False, True):
        # The last ops take longest, so they start first.
        waiting = [one for one in reversed(chosen) if any(huge == bool(case.gpu_bytes) for case in one.cases())]
        yield from _in_processes(waiting, form, device, 1 if huge else jobs, huge)
