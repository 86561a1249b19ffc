"""A small model whose kernel can be given faults, and a plain loop that trains it."""

import json
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import twinops
from twinops.fast import uncompiled as fast_ops

CPU, RARE = torch.device("cpu"), 77.0
KERNEL = f"{__name__}:norm"
FAULTS = {}  # "forward" or "backward": a function of a tensor, and of where the input is RARE


def norm(x, gate, weight, eps=1e-6):
    x, rare = x * 1, gate.detach() == RARE
    if x.requires_grad and "backward" in FAULTS:
        x.register_hook(lambda dx: FAULTS["backward"](dx, rare))
    return FAULTS.get("forward", lambda y, rare: y)(fast_ops.gated_rms_norm(x, gate, weight, eps=eps), rare)


@pytest.fixture(autouse=True)
def no_faults(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    FAULTS.clear()


class Block(nn.Module):
    """Its kernel is served by `twinops.nn`, or else is called as it is."""

    def __init__(self, served):
        super().__init__()
        self.linear, self.gain = nn.Linear(8, 8), nn.Parameter(torch.ones(8))
        self.norm = twinops.nn.Op("gated_rms_norm", ops=f"fast,gated_rms_norm={KERNEL}") if served else None

    def forward(self, x):
        return x + (self.norm or norm)(self.linear(x), x, self.gain)


class Checkpointed(nn.Sequential):
    reentrant = False

    def forward(self, x):
        for layer in self:
            x = checkpoint(layer, x.requires_grad_(), use_reentrant=self.reentrant)
        return x


def build(served=False, kind=nn.Sequential):
    torch.manual_seed(0)
    return kind(Block(served), Block(served), nn.BatchNorm1d(8), nn.Dropout(0.1))


def batch_of(number, first=0.5):
    x = torch.randn(6, 8, generator=torch.Generator().manual_seed(number))
    x[0, 0] = first
    return x


def passes(model, x, spoil=lambda loss: loss):
    (loss := spoil((model(x) - 1).tanh().sum())).backward()
    return loss


def train(model, guard, firsts, run=passes):
    """Take a step for each value of the batch's first element, and return the outcomes."""
    optimizer, outcomes = torch.optim.SGD(model.parameters(), lr=1e-3), []
    for number, first in enumerate(firsts):
        x = batch_of(number, first)
        outcomes.append(guard.run(lambda: run(model, x)))  # noqa: B023
        if outcomes[-1].ok:
            optimizer.step()
        optimizer.zero_grad()
    return outcomes


def rows(folder):
    log = folder / "incidents.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


WATCH, SOUND = {"gated_rms_norm": KERNEL}, [0.5] * 6
