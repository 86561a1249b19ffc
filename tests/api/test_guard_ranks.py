"""`twinops.Guard` under DDP and FSDP2, and slow ranks, in real processes over gloo."""

import json
import socket
import time
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing import assert_close

import twinops
from tests.train.parallel.ranks import on_ranks, succeed
from tests.train.test_bad_steps import Regression
from twinops import launcher, reference
from twinops.train import LoggingConfig, LoopConfig, run_recipe

pytestmark = pytest.mark.slow

RARE, BROKEN_RANKS = 77.0, set()


def norm(x, gate, weight, eps=1e-6):
    x, rare = x * 1, gate.detach() == RARE
    if x.requires_grad and launcher.rank() in BROKEN_RANKS:
        x.register_hook(lambda dx: dx.masked_fill(rare, torch.nan))
    return reference.gated_rms_norm(x, gate, weight, eps=eps)


class Block(nn.Linear):
    delay = 0.0

    def forward(self, x):
        time.sleep(self.delay)
        return x + norm(super().forward(x), x, self.bias + 1)


def build(layout):
    torch.manual_seed(0)
    model = nn.Sequential(Block(8, 8), Block(8, 8), nn.Dropout(0.1))
    if layout == "ddp":
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    policy = MixedPrecisionPolicy(*[torch.bfloat16, torch.float32] * (layout == "fsdp2 in bf16"))
    for module in (model[0], model[1], model):
        fully_shard(module, mp_policy=policy)
    return model


@contextmanager
def without_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def train(model, run, steps, rare=None):
    """Take steps of three micro-batches. `rare` is the step, micro-batch and rank that has the value RARE."""
    optimizer, outcomes = torch.optim.SGD(model.parameters(), lr=1e-3), []

    def closure():
        (loss := model(x).tanh().sum()).backward()
        return loss

    for step in range(steps):
        for part in range(3):
            x = torch.randn(6, 8, generator=torch.Generator().manual_seed(hash((step, part, dist.get_rank())) % 999))
            x[0, 0] = RARE if (step, part, dist.get_rank()) == rare else 0.5
            with without_sync(model) if part < 2 else nullcontext():
                outcomes.append(run(closure))
        if outcomes[-1]:
            optimizer.step()
        optimizer.zero_grad()
    return [x.full_tensor() if hasattr(x, "full_tensor") else x for x in model.parameters()], outcomes


def rows(folder):
    return [json.loads(line) for line in Path(folder, "incidents.jsonl").read_text().splitlines()]


def guarded_ranks(layout):
    dist.init_process_group("gloo")
    watch = {"gated_rms_norm": f"{__name__}:norm"}
    model = build(layout)
    weights, outcomes = train(model, twinops.Guard(model, "sound", watch=watch, audit_every=2).run, 2)
    assert all(outcomes)
    assert_close(weights, train(build(layout), lambda closure: closure() is not None, 2)[0], atol=0, rtol=0)

    for broken, part, cause in [({0, 1}, 1, "kernel"), ({1}, 2, "hardware")]:
        BROKEN_RANKS.clear(), BROKEN_RANKS.update(broken)
        model = build(layout)
        weights, outcomes = train(model, twinops.Guard(model, cause, watch=watch).run, 3, rare=(1, part, 1))
        assert [n for n, one in enumerate(outcomes) if not one.ok] == list(range(3 + part, 6))
        assert (outcomes[5].cause, outcomes[5].op, outcomes[5].layer) == (cause, "gated_rms_norm", "0")
        assert outcomes[5].capture.exists() and all(x.isfinite().all() for x in weights)
        dist.all_gather_object(both := [None, None], outcomes)
        assert both[0] == both[1]

    BROKEN_RANKS.clear()
    model = build(layout)
    guard = twinops.Guard(model, "slow")
    train(model, guard.run, 6)
    Block.delay = 0.15 * dist.get_rank()
    assert all(train(model, guard.run, 2)[1])
    dist.destroy_process_group()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", "fsdp2 in bf16"])
def test_ranks_agree_and_tell_a_card_from_a_kernel(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "step 6 audited" in succeed(on_ranks(2, guarded_ranks, layout))
    (kernel,), (card,), (slow,) = map(rows, ["kernel", "hardware", "slow"])
    assert "host" not in kernel and slow["problem"] == "a rank is slow"
    assert (card["rank"], card["host"]) == (slow["rank"], slow["host"]) == (1, socket.gethostname())


def slow_trainer():
    def spoil(loss, x):
        time.sleep(0.2 * launcher.rank())
        return loss

    config = LoopConfig(steps=25, batch_size=4, device="cpu", compile=False, ops="reference")
    config = replace(config, logging=LoggingConfig(tensorboard=False))
    run_recipe(config, lambda: Regression(0.5, spoil), Path("run"))


def test_the_trainer_names_a_slow_rank(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "step 24: rank 1, on the host" in succeed(on_ranks(2, slow_trainer))
    assert [(row["problem"], row["rank"]) for row in rows("run")] == [("a rank is slow", 1)]
