"""`--optimizer adamw8bit`: torchao's updates under our schedule, guard and checkpoints."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from twinops.errors import UsageError
from twinops.models.weights import open_tensors
from twinops.train import Objective, OptimizerConfig
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel.layout import Layout, Mesh

CONFIG = OptimizerConfig(name="adamw8bit", clip_norm=0.0)
STORED = Path(__file__).parents[1] / "stored/v1/adamw8bit"


def optimizer_for(config=CONFIG, device="cpu", compile=False, mesh=None):
    torch.manual_seed(0)
    model = nn.Linear(64, 64).to(device)
    return Optimizer(Objective("model", model, config), (), mesh or Mesh(), torch.device(device), False, compile)


def take_steps(optimizer, steps, skip=0.0):
    for step in steps:
        for x in optimizer.parameters:
            x.grad = (torch.arange(x.numel(), device=x.device).view(x.shape) * (step + 0.37)).sin()
        optimizer.update(0.01 / step, optimizer.gradient_norm(), torch.tensor(skip, device=x.device))
    return [x.detach().clone() for x in optimizer.parameters]


def test_a_matrix_moves_as_under_torchaos_own_loop_and_a_small_tensor_as_under_adamw():
    from torchao.optim import AdamW8bit

    ours, plain = (take_steps(optimizer_for(replace(CONFIG, name=name)), (1, 2, 3)) for name in ("adamw8bit", "adamw"))
    start = (weight := optimizer_for().parameters[0]).detach().clone()
    theirs = AdamW8bit([weight], betas=CONFIG.betas, eps=CONFIG.eps, weight_decay=CONFIG.weight_decay)
    for step in (1, 2, 3):
        weight.grad = (torch.arange(4096).view(64, 64) * (step + 0.37)).sin()
        theirs.param_groups[0]["lr"].fill_(0.01 / step)
        with torch.compiler.set_stance("force_eager"):
            theirs.step()
    assert ours[0].equal(weight) and ours[1].equal(plain[1])
    assert 0 < (ours[0] - plain[0]).norm() < 0.02 * (plain[0] - start).norm()


def test_a_skipped_step_changes_nothing_and_the_state_is_as_large_as_planned():
    optimizer = optimizer_for()
    weights, state = take_steps(optimizer, [1]), {name: x.clone() for name, x in optimizer.state().items()}
    assert all(map(torch.equal, take_steps(optimizer, [2], skip=1.0), weights))
    assert all(x.equal(state[name]) for name, x in optimizer.state().items())
    assert optimizer.state_bytes() == sum(x.nbytes for x in state.values() if x.ndim) == 2 * (4096 + 64 + 256)


def test_the_stored_state_goes_on_as_the_optimizer_that_wrote_it(tmp_path):
    first = optimizer_for()
    weights = take_steps(first, (1, 2))
    save_file(first.state(), tmp_path / "optimizer-model.safetensors")
    expected = take_steps(first, (3, 4))
    for folder, tolerance in ((tmp_path, 0), (STORED, 1e-4)):
        (resumed := optimizer_for()).load_state(open_tensors(folder, "optimizer-model"))
        for x, kept in zip(resumed.parameters, weights, strict=True):
            x.data.copy_(kept)
        torch.testing.assert_close(take_steps(resumed, (3, 4)), expected, atol=tolerance, rtol=0)


def test_sharded_weights_are_refused():
    (mesh := Mesh()).layout = Layout(fsdp=True)
    with pytest.raises(UsageError, match="adamw8bit needs whole weights"):
        optimizer_for(mesh=mesh)


@pytest.mark.slow
def test_a_run_resumes_with_the_same_losses(twinops, tmp_path):
    def losses():
        return [json.loads(line)["loss"] for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]

    sizes = "--frames", 3, "--height", 8, "--width", 8, "--validate-every", 0, "--ops", "reference"
    first = twinops(
        "train", "wan-tiny", *sizes, "--optimizer", "adamw8bit", "--steps", 4, "--checkpoint-every", 2, "--out", "run"
    )
    assert first.status == 0, first.err
    expected = losses()
    (tmp_path / "run/checkpoints/step-00000004").rename(tmp_path / "aside")
    assert "resuming after step 2" in twinops("train", "--out", "run", "--resume").out and losses() == expected


@pytest.mark.gpu
def test_the_compiled_update_is_the_eager_one():
    eager, compiled = (optimizer_for(device="cuda", compile=compile) for compile in (False, True))
    start = eager.parameters[0].detach().clone()
    wanted, found = (take_steps(one, range(1, 6))[0] for one in (eager, compiled))
    assert (found - wanted).norm() < 1e-3 * (wanted - start).norm()
