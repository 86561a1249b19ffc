"""Check correct implementations over many seeds: `python -m benchmarks.checker.seeds [PART OF A NAME ...]`.

It prints each one's verdicts, and the cases that failed. Cases that compile, or are too large for a CPU, are left out.
"""

import multiprocessing
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, wraps
from typing import Annotated, Any

import torch
import typer
from torch import Tensor

from benchmarks.checker import peers, sound
from twinops.devices import pick_device
from twinops.parity import SPECS, Verdict
from twinops.parity.check.plan import DTYPES, Step, is_compiled
from twinops.parity.check.subject import Subject
from twinops.parity.judge.trial import TrialOptions

_CASES_IN_A_TASK = 4


def implementations(device: torch.device) -> dict[str, tuple[str, Callable[[], sound.Op]]]:
    return (peers.ON_A_GPU if device.type == "cuda" else {}) | sound.ANYWHERE | sound.ours(device)


def _on_the_host(reference: sound.Op) -> sound.Op:
    """Return the reference moved to the CPU, where a token loop is many times faster than on a shared GPU."""

    @wraps(reference)
    def moved(**call: Any) -> list[Tensor]:
        results = reference(**{name: x.cpu() if isinstance(x, Tensor) else x for name, x in call.items()})
        return [x.cuda() for x in results if x is not None]

    return moved


@cache
def _subject(name: str, device: torch.device) -> Subject:
    op, build = implementations(device)[name]
    if name in peers.ON_A_GPU:
        peers.skip_autotuning()
    spec = SPECS[op]
    if op == "gated_delta_rule" and device.type == "cuda":
        spec = replace(spec, reference=_on_the_host(spec.reference))
    return Subject(spec, device, build(), strict=name.startswith("twinops"))


@cache
def _steps(name: str, device: torch.device, dtype: str) -> list[Step]:
    steps = _subject(name, device).steps([DTYPES[dtype]])
    return [one for one in steps if not (one.skip or is_compiled(one.case) or one.case.needs_gpu)]


def _judge(name: str, device: torch.device, dtype: str, first: int, seed: int, deadline: float) -> list[Verdict] | None:
    if time.time() > deadline:
        return None
    steps = _steps(name, device, dtype)[first : first + _CASES_IN_A_TASK]
    verdicts = [_subject(name, device).judge(step, TrialOptions(seed)) for step in steps]
    if any(step.case.gpu_bytes for step in steps):
        torch.cuda.empty_cache()
    return verdicts


def _show(name: str, by_seed: dict[int, list[Verdict]]) -> None:
    verdicts = [verdict for group in by_seed.values() for verdict in group]
    counts = ", ".join(f"{number} {status}" for status, number in Counter(one.status for one in verdicts).items())
    passes = [(score.used, one.case) for one in verdicts if one.status == "pass" for score in one.scores]
    print(f"{name}: {len(by_seed)} seeds, {counts}; closest pass {'{:.0%} ({})'.format(*max(passes or [(0, '')]))}")
    failures = defaultdict(list)
    for verdict in verdicts:
        if verdict.status == "fail":
            failures[verdict.case].append(verdict.reason)
    for case, reasons in failures.items():
        print(f"  {len(reasons)}x {case}: {reasons[0][:200]}")
    for note in dict.fromkeys(note for verdict in verdicts for note in verdict.notes):
        print(f"  note: {note}")


def main(
    parts: Annotated[list[str] | None, typer.Argument()] = None,
    seeds: int = 20,
    first_seed: int = 0,
    dtype: list[str] = list(DTYPES),  # noqa: B006
    device: str = "auto",
    jobs: int = 1,
    seconds: Annotated[float, typer.Option(help="Seeds that are not complete by then are left out.")] = 1e9,
) -> None:
    where, deadline = pick_device(device), time.time() + seconds
    names = [name for name in implementations(where) if any(part in name for part in parts or [""])]
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        tasks = {
            (name, seed): [
                pool.submit(_judge, name, where, one, first, seed, deadline)
                for one in dtype
                for first in range(0, len(_steps(name, where, one)), _CASES_IN_A_TASK)
            ]
            for seed in range(first_seed, first_seed + seeds)
            for name in names
        }
        for name in names:
            results = {key[1]: [task.result() for task in group] for key, group in tasks.items() if key[0] == name}
            _show(name, {seed: sum(groups, []) for seed, groups in results.items() if None not in groups})  # noqa: RUF017


if __name__ == "__main__":
    typer.run(main)
