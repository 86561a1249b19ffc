"""When something happens to one rank, all decide together, or all end."""

import json
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.parity.gate.helpers import Stack, miscompiling
from tests.train.parallel import plants
from tests.train.parallel.ranks import DEVICES, command, on_ranks, succeed
from tests.train.parallel.test_checkpoints import everything
from tests.train.test_bad_steps import Regression, lines
from tests.train.video.helpers import metrics
from twinops import fast, launcher
from twinops.errors import UsageError
from twinops.parity import ParityFailure
from twinops.parity.guard.capture import Capture
from twinops.train import (
    GuardConfig,
    LanguageModelRecipe,
    LoggingConfig,
    LoopConfig,
    ParallelConfig,
    Trainer,
    resolve,
    run_recipe,
)
from twinops.train.checkpoint.checkpoints import Checkpoint
from twinops.train.loop import BadStepPolicy

UPDATE = "twinops.train.optim.optimizer.Optimizer.update"
LOOP = LoopConfig(steps=10, batch_size=4, device="cpu", compile=False, logging=LoggingConfig(tensorboard=False))


class OddOnTheLastRank(Regression):
    def batch(self, step, samples):
        batch = super().batch(1 if step == 8 else step, samples)
        if step == 8 and samples[-1] % 4 == 3:
            batch.tensors["x"][-1, 0, 0] = self.odd
        return batch


def regress(out, odd, guard):
    plants.uncompiled()
    sound = fast.gated_rms_norm
    fast.gated_rms_norm = lambda x, gate, *rest, **more: sound(x, gate, *rest, **more).masked_fill(
        gate == 77, torch.nan
    )
    run_recipe(replace(LOOP, guard=guard), partial(OddOnTheLastRank, odd), Path(out))


@pytest.mark.parametrize(
    ("odd", "policy", "cause", "skipped"),
    [(77.0, "skip", "kernel", [8]), (77.0, "pin", "kernel", []), (torch.inf, "skip", "data", [8])],
)
def test_a_bad_step_on_one_rank_is_handled_as_one_process_does(odd, policy, cause, skipped):
    guard = GuardConfig(policy=policy, audit_every=3)
    assert "(on rank 1)" in succeed(on_ranks(2, regress, "run", odd, guard))
    succeed(on_ranks(1, regress, "alone", odd, guard))
    (incident,) = lines(Path("run/incidents.jsonl"))
    assert incident["cause"] == cause and [row["step"] for row in metrics(Path("run")) if row["skipped"]] == skipped
    assert_close(everything("run", 10), everything("alone", 10))
    if cause == "kernel":
        assert Capture.load(Path("run", incident["capture"])).arguments["gate"][-1, 0, 0] == 77


def nan_in_one_ranks_backward_pass():
    plants.uncompiled()
    sound, plain = fast.gated_rms_norm, BadStepPolicy.step

    def faulty(x, *rest, **options):
        if (x := x * 1).requires_grad and launcher.rank() == 1 and steps == [3]:
            x.register_hook(lambda dx: dx * torch.nan)
        return sound(x, *rest, **options)

    def step(self):
        steps[:] = [self._trainer.steps_done + 1]
        return plain(self)

    steps, fast.gated_rms_norm, BadStepPolicy.step = [], faulty, step


def test_a_nan_that_spreads_over_a_sharded_group_is_traced_to_its_rank(config_file):
    words = ["train", config_file, "--ops", "reference,gated_rms_norm=fast", "--shard", 2, "--sequence-parallel", 2]
    out = succeed(
        command(
            2, *words, "--optimizer", "muon", "--audit-every", 2, "--out", "run", plant=nan_in_one_ranks_backward_pass
        )
    )
    assert "the hardware: gated_rms_norm in model.layers.0.attn, backward" in out and "every time on rank 1" in out, out
    assert [row["step"] for row in metrics(Path("run")) if row["skipped"]] == [3] and "step 6 audited" in out
    assert all(x.isfinite().all() for group in everything("run", 6).values() for x in group.values())


class Unevenly(Regression):
    """Only the last sample reaches `rare`, and none `never`."""

    def build(self, ops, device, *, resuming):
        parts = super().build(ops, device, resuming=resuming)
        self.model.rare, self.model.never = torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2))
        return parts

    def loss(self, objective, tensors):
        return super().loss(objective, tensors) + (self.model.rare.sum() if launcher.rank() else 0)


def reaching_unevenly():
    trainer = Trainer(replace(LOOP, ops="reference"), Unevenly())
    trainer.accumulate_gradients()
    assert trainer.recipe.model.rare.grad.tolist() == [0.25, 0.25] and trainer.recipe.model.never.grad is None
    with pytest.raises(UsageError, match="Unevenly is only data parallel"):
        Trainer(replace(LOOP, parallel=ParallelConfig(shard=2)), Unevenly())
    with pytest.raises(UsageError, match="Subclass is only data parallel"):
        config = replace(resolve("lm-tiny"), parallel=ParallelConfig(sequence=2))
        Trainer(config, type("Subclass", (LanguageModelRecipe,), {"__module__": __name__})(config))
    with pytest.raises(UsageError, match="ranks 0 and 1 differ in their settings"):
        Trainer(replace(LOOP, seed=launcher.rank()), Unevenly())


def test_a_recipe_of_ones_own_is_data_parallel():
    succeed(on_ranks(2, reaching_unevenly))


class BadDataOnRank1(Regression):
    def batch(self, step, samples):
        if step == 4 and launcher.rank():
            raise UsageError("row 7 is damaged")
        return super().batch(step, samples)


def meeting_bad_data():
    with pytest.raises(UsageError, match="on rank 1: row 7 is damaged"):
        run_recipe(replace(LOOP, ops="reference"), BadDataOnRank1, Path("run"))


def test_bad_data_on_one_rank_stops_all_after_saving():
    succeed(on_ranks(2, meeting_bad_data))
    assert Checkpoint.open(Path("run/checkpoints/step-00000003")).step == 3


def test_one_ranks_failed_certificate_stops_all(config_file, tmp_path):
    caches = {rank: {"TWINOPS_CACHE": str(tmp_path / f"cache-{rank}")} for rank in range(2)}
    words = ["train", config_file, "--ops", "reference,gated_rms_norm=fast", "--shard", 2, "--out", "run"]
    ends = command(2, *words, plant=plants.wrong_norm_on_rank_1, changes=caches)
    assert [one.status for one in ends] == [1, 1] and not ends[1].err
    assert "on rank 1: gated_rms_norm (uncompiled) failed its parity check" in ends[0].err


def miscompiled_on_rank_1():
    class NanFirstOnRank1(Stack):
        def batch(self, step, samples):
            batch = super().batch(step, samples)
            batch.tensors["x"][0, 0, 0] = torch.nan if step == 1 and samples[0] % 2 else 0
            return batch

    trainer = Trainer(replace(LOOP, batch_size=2, compile=True), NanFirstOnRank1(lambda ops: [torch.nn.Linear(8, 8)]))
    with miscompiling(torch.ops.aten.addmm.default, 1 + launcher.rank() / 100):
        assert not trainer.step().applied  # inputs that show nothing on one rank leave the block unchecked on all
        with pytest.raises(ParityFailure, match=r"on rank 1: torch\.compile made a wrong Linear"):
            trainer.step()


@pytest.mark.slow
def test_one_ranks_miscompiled_block_stops_all():
    succeed(on_ranks(2, miscompiled_on_rank_1))


def test_a_signal_to_one_rank_saves_and_stops_all(config_file):
    ends = command(
        3,
        "train",
        config_file,
        "--batch-size",
        3,
        "--shard",
        3,
        "--out",
        "run",
        plant=partial(plants.before, UPDATE, 3, 2, plants.terminate),
    )
    assert [one.status for one in ends] == [128 + signal.SIGTERM] * 3 and "saved step 3" in ends[0].out
    assert Checkpoint.open(Path("run/checkpoints/step-00000003")).step == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "deed", "message"),
    [
        (0, plants.die, "has lost another rank"),
        (2, plants.die, "has lost another rank"),
        (1, plants.fail, "rank 1 failed: ZeroDivisionError: a bug of its own"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_when_one_rank_is_gone_the_others_say_so_and_end(config_file, rank, deed, message, device):
    require_all_to_end(config_file, rank, deed, message, device=device)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("deed", "message"),
    [(plants.hang, "waited 8 s (parallel.timeout) for rank 1"), (plants.freeze, "has been silent for 8 s")],
)
def test_when_one_rank_is_stuck_the_others_say_so_and_end(config_file, deed, message):
    require_all_to_end(config_file, 1, deed, message, "--set", "parallel.timeout=8")


def require_all_to_end(config_file, rank, deed, message, *flags, device="cpu"):
    words = ["train", config_file, "--batch-size", 3, "--shard", 3, "--out", "run", *flags]
    ends = command(3, *words, plant=partial(plants.before, UPDATE, 4, rank, deed), device=device)
    assert ends.pop(rank).status != 0
    assert all(one.status == 1 and message in one.err and "Traceback" not in one.err for one in ends), ends
    assert Checkpoint.open(Path("run/checkpoints/step-00000002")).step == 2


@pytest.mark.slow
def test_under_torchrun_it_is_data_parallel_and_rank_0_prints(config_file, twinops):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "twinops"]
    done = subprocess.run([*launch, "train", config_file, "--out", "run"], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("ranks: replicate 2") == done.stdout.count("finished") == 1, done
    assert twinops("train", config_file, "--out", "alone").status == 0
    assert_close(everything("run", 6), everything("alone", 6))
    assert json.loads(Path("run/checkpoints/step-00000006/checkpoint.json").read_text())["format_version"] == 1
