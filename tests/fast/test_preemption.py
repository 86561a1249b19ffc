"""The kernels beside another process, for which the GPU stops and resumes them at any instruction."""

import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch

from tests.parity.cases import families
from twinops import fast
from twinops.fast.op import OPS
from twinops.parity import SPECS
from twinops.parity.judge.trial import Trial

pytestmark = pytest.mark.gpu
REPEATS = 200
NEIGHBOUR = """
import torch
x = torch.randn(4096, 4096, device="cuda").bfloat16()
print(flush=True)
while True:
    x @ x
"""


@contextmanager
def a_neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield
            assert process.poll() is None
        finally:
            process.kill()


def race_trials(ops):
    return [
        Trial(SPECS[family.op], case, getattr(fast, family.op), torch.device("cuda"))
        for family in families(ops, [torch.bfloat16])
        for case in family.cases
        if "on a full GPU" in case.name
    ]


def changed_results(trials):
    """Return how many repeats beside a neighbour gave other bits than a first call, for each result that did."""
    firsts, changes = [trial.run(trial.tensors) for trial in trials], Counter()
    with a_neighbour():
        for trial, first in zip(trials, firsts, strict=True):
            for _ in range(REPEATS):
                for name, x in trial.run(trial.tensors).items():
                    # The count stays on the GPU, so that its queue stays full.
                    changes[trial.spec.name, trial.case.name, name] += (x != first[name]).any()
        return {result: int(count) for result, count in changes.items() if count}


def test_a_preempted_kernel_repeats_bit_for_bit():
    """A kernel that reuses a valid barrier's memory passes alone, and under the sanitizer."""
    ops = {name: op.kernel_backends for name, op in OPS.items() if op.kernel_backends}
    trials = race_trials(list(ops))
    assert {trial.spec.name for trial in trials} >= {name for name in ops if "gluon" in ops[name]}
    assert changed_results(trials) == {}
