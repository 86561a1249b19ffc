"""Every case of some ops, in every precision, in this process or shared among several."""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import NamedTuple

import torch

from twinops import fast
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
    if case.gpu_bytes:
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info(device)[0] < case.gpu_bytes:
            return f"needs {case.gpu_bytes / 2**30:.0f} GiB of free GPU memory"
    return None


def _serving(family: Family, place: int, form: str, device: torch.device) -> Form:
    """Compiling every case would take a CPU most of an hour, so `fast` compiles only the first few of each op."""
    if form != "fast" or FORMS[form].backend(device) != COMPILED:
        return FORMS[form]
    is_first = family.dtype == torch.float32 and family.name == next(iter(SPECS[family.op].families(family.dtype)))
    return fast.compiled if is_first and place < _COMPILED_CASES else fast.uncompiled


def check_family(family: Family, form: str, device: torch.device, huge: bool | None = None) -> list[Verdict]:
    """`huge` picks the cases that need the GPU to themselves, or the others."""
    verdicts = []
    for place, case in enumerate(family.cases()):
        if huge is not None and huge != bool(case.gpu_bytes):
            continue
        if reason := _reason_to_skip(family, case, form, device):
            verdicts.append(Verdict(family.op, case.name, case.kinds, describe(case.template), "skipped", reason))
        else:
            serving = _serving(family, place, form, device)
            verdict = judge(SPECS[family.op], case, getattr(serving, family.op), device)
            verdicts.append(replace(verdict, backend=serving.backend(device)))
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return verdicts


def sweep(chosen: Sequence[Family], form: str, device: torch.device, jobs: int = 1) -> Iterator[list[Verdict]]:
    """The verdicts of each family as it ends. Cases that need the GPU to themselves come last."""
    if jobs == 1:
        for family in chosen:
            yield check_family(family, form, device, False)
    else:
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
            # The last ops take longest, so they start first.
            pending = {pool.submit(check_family, family, form, device, False): family for family in reversed(chosen)}
            for future in as_completed(pending):
                try:
                    yield future.result()
                except (BrokenProcessPool, torch.AcceleratorError) as error:
                    family = pending[future]
                    reason = f"a process crashed, here or in a family beside it (--jobs 1 tells which): {error}"
                    yield [Verdict(family.op, family.label, "", "", "fail", reason)]
    for family in chosen:
        if verdicts := check_family(family, form, device, True):
            yield verdicts
