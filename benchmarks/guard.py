"""Measure what the guard costs on real activations: `python -m benchmarks.guard PRESET DATA STEPS`."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.investigation import investigate
from twinops.train import GuardConfig, LanguageModelRecipe, Trainer, resolve


def main(preset: str, data: str, steps: str) -> None:
    config = replace(resolve(preset), steps=int(steps), guard=GuardConfig())
    config = replace(config, data=replace(config.data, path=Path(data)))
    trainer = Trainer(config, LanguageModelRecipe(config), log=print)
    seconds = []
    for _ in range(config.steps):
        began, result = time.monotonic(), trainer.step()
        seconds.append(time.monotonic() - began)
        if result.problem or result.silent:
            print(result)
    step, auditor = median(seconds), Auditor(print, seed=config.seed)
    print(f"a step takes {step:.3f} s; the loss is {result.scalars['loss']:.2f}")
    audited = trainer.for_guard(config.steps + 1, micro_batches=1)
    for seed in range(3):
        for op in trainer.gate.certified_ops:
            began, finding = time.monotonic(), auditor.judge(audited, [op], seed)
            taken = time.monotonic() - began
            print(f"  {taken:.2f} s, or {taken / step:.1f} steps", finding or "")
    began = time.monotonic()
    investigate(trainer.for_guard(config.steps + 1), trainer.for_guard(trainer.last_applied))
    print(f"tracing a step and the one before takes {time.monotonic() - began:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
