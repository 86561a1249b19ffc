"""Give a CPU a host to offload to.

The host is memory of another kind, and a copy lands only when it is waited for. Until then it reads as NaN.
"""

from types import SimpleNamespace

import torch

from twinops.train.step import offloading
from twinops.train.step.budget import Offload


def contents(x):
    return x.view(torch.uint8).numpy().tobytes()  # no tensor, which a plan would count


def with_a_host(monkeypatch):
    """Give the CPU a host. `log` has each copy's start and end, by the address of its first source."""
    seen = SimpleNamespace(log=[], in_flight=0)

    def start(lane, targets, sources):
        before, key = [contents(x) for x in sources], sources[0].data_ptr()
        for target in targets:
            target.view(torch.uint8).fill_(255)
        seen.log.append(("start", key))
        seen.in_flight += 1

        def wait():
            if before:
                for target, source, was in zip(targets, sources, before, strict=True):
                    assert target.untyped_storage().nbytes(), "a copy's target was freed under it"
                    assert contents(source) == was, "its source was overwritten"
                    target.copy_(source)
                before.clear()
                seen.log.append(("end", key))
                seen.in_flight -= 1

        return wait

    monkeypatch.setattr(offloading, "has_host", lambda device: True)
    monkeypatch.setattr(offloading.Lane, "start", start)
    monkeypatch.setattr(offloading, "_CHUNK", 4096)
    return seen


def with_plan(trainer, offload, level=0):
    planner = trainer._planner
    planner.plan, planner.offload, planner._is_arranged = (level,) * len(planner.plan), Offload(*offload), False
    return trainer
