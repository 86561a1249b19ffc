"""`--precision fp8`: which layers it takes, how close it stays, and the faults that its checks catch."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.train.parallel.ranks import DEVICES
from tests.train.test_memory_budget import language_trainer
from tests.train.video.test_recipes import gradients
from tests.train.video.test_recipes import trainer_for as video_trainer
from twinops._compat import TorchDispatchMode, scaled_mm
from twinops.errors import UsageError
from twinops.models import fp8
from twinops.models.fp8 import FP8Linear, use_fp8
from twinops.ops import Ops
from twinops.parity import ParityFailure
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.parity.gate.fp8_matmuls import FP8Check, rounded
from twinops.train import ParallelConfig
from twinops.train.step.budget import plans_for
from twinops.train.step.execution import Execution, autocast_on
from twinops.train.step.recomputing import keeping_all, keeping_matmuls
from twinops.train.video import generating

WAN = "model.num_layers=1", "model.num_attention_heads=5", "model.attention_head_dim=16", "model.ffn_dim=80"
WAN += "data.frames=9", "data.width=16"


def error(found, truth):
    return ((found.double() - truth.double()).norm() / truth.double().norm()).item()


def converted(inputs=80, outputs=96, device="cpu"):
    torch.manual_seed(0)
    entries, layer = [], nn.Linear(inputs, outputs, device=device)
    assert use_fp8([layer], FP8Check(entries, gradients=True)) == 1
    return layer, entries


@pytest.fixture
def wide(config):
    model = replace(config.model, hidden_size=80, intermediate_size=96)
    return replace(config, model=model, data=replace(config.data, sequence_length=20), precision="fp8")


def test_rounding_keeps_three_bits_of_a_value_and_two_of_a_gradient():
    x = torch.tensor([448.0, 17.0, 19.0, -1.06, 2.0**-11]) / 64
    assert (64 * rounded(x, torch.float8_e4m3fn)).tolist() == [448, 16, 20, -1, 0]
    assert (64 * rounded(x, torch.float8_e5m2)).tolist() == [448, 16, 20, -1, 2.0**-11]


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=8, deadline=None)
@given(tokens=st.integers(33, 70), inputs=st.integers(5, 9), outputs=st.integers(5, 9))
def test_a_layer_is_within_fp8s_rounding_of_fp64_and_is_checked_once(device, tokens, inputs, outputs):
    layer, entries = converted(16 * inputs, 16 * outputs, device)
    x, dy = (torch.randn(2, tokens, 16 * width, device=device) for width in (inputs, outputs))

    def results(x):
        with autocast_on(x.device):
            y = layer(x.requires_grad_())
        return y, *torch.autograd.grad(y, (x, layer.weight), dy.to(y.dtype))

    found = results(x)
    assert all(map(torch.equal, found, results(x))) and len(entries) == 1
    layer.double()
    for ours, truth in zip(found, results(x.double()), strict=True):
        assert 0.02 < error(ours, truth) < 0.07


def test_a_few_rows_are_not_rounded():
    layer, entries = converted()
    x = torch.randn(64, 80)
    assert layer(x).equal(nn.functional.linear(x, layer.weight, layer.bias)) and not entries


def with_gradient(y, x, factor):
    return y(x.detach() + factor * (x - x.detach()))


def without_last_row(forward, layer, x):
    return torch.cat([forward(layer, x[:-16]), forward(layer, x[-16:]).detach()])


FAULTS = {
    "y": lambda forward, layer, x: 1.1 * forward(layer, x),
    "dx": lambda forward, layer, x: with_gradient(partial(forward, layer), x, 0.9),
    "dx ": without_last_row,
    "dweight": lambda forward, layer, x: (
        forward(layer, x) + 0.1 * x.detach() @ (layer.weight - layer.weight.detach()).T
    ),
}


@pytest.mark.parametrize("tensor", FAULTS)
def test_a_wrong_matmul_is_refused(tensor):
    layer, entries = converted()
    layer._torchao_forward = partial(FAULTS[tensor], layer._torchao_forward)
    with pytest.raises(ParityFailure, match=rf"(?s)FP8 matmul is wrong .*: {tensor.strip()} .* --precision bf16"):
        layer(torch.randn(320, 80))
    assert not entries


def test_a_check_within_a_checkpoint_leaves_its_results_alone():

    def gradient(run):
        layer, x = converted(80, 80)[0], torch.randn(96, 80, requires_grad=True)
        return torch.autograd.grad(run(nn.Sequential(layer, nn.Tanh(), layer), x).square().sum(), x)[0]

    assert gradient(keeping_matmuls).equal(gradient(nn.Module.__call__))


@pytest.mark.slow
def test_a_compiled_block_that_keeps_its_matmuls_does_not_repeat_them():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.count += op is scaled_mm
            return op(*args, **(kwargs or {}))

    block = nn.Sequential(converted()[0], nn.Tanh())
    compiled = torch.compile(keeping_matmuls, fullgraph=True, backend="aot_eager_decomp_partition")
    loss = compiled(block, torch.randn(90, 80, requires_grad=True)).sum()
    with Counting() as counting:
        loss.backward()
    assert counting.count == 2


@pytest.mark.slow
def test_only_the_blocks_large_matrices_are_converted_and_names_stay():
    plain, trainer = (video_trainer("wan-tiny", *WAN, "lora.rank=80", f"precision={one}") for one in ("bf16", "fp8"))
    model = trainer.recipe.model
    names = [name for name, layer in model.named_modules() if isinstance(layer, FP8Linear)]
    assert len(names) == 11 and all(name.startswith("blocks.0.") and "lora_" not in name for name in names)
    torch.testing.assert_close(model.state_dict(), plain.recipe.model.state_dict(), rtol=0, atol=0)
    assert 0.005 < error(*gradients(trainer), *gradients(plain)) < 0.15


@pytest.mark.slow
def test_gradients_are_the_same_whatever_is_kept(wide):
    expected = gradients(language_trainer(wide))
    trainer = language_trainer(wide, memory_budget=1)
    gradients(trainer)
    for trainer._planner.plan in plans_for(2)[::2]:
        assert all(map(torch.equal, gradients(trainer), expected))


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1, 0.5])
def test_a_compiled_block_is_judged_against_fp8s_rounding(factor):
    class Block(nn.Sequential):
        def forward(self, x):
            return with_gradient(self[0], x, factor if torch.compiler.is_compiling() else 1).tanh()

    check = CompileCheck(lambda ops: nullcontext(), Ops)
    run = partial(check.compile(keeping_all), Block(converted()[0]), torch.randn(90, 80, requires_grad=True))
    with nullcontext() if factor == 1 else pytest.raises(ParityFailure, match="wrong Block: the gradient of input 0"):
        run()
        assert 0.1 < check.worst < 0.5


@pytest.mark.gpu
def test_compiled_wan_blocks_train_in_fp8_at_a_length_that_needs_padding():
    changes = *WAN, "data.width=20", "ops=fast", "recompute_ops=true", "device=cuda"
    trainer, plain = (
        video_trainer("wan-tiny", *changes, "compile=true", "precision=fp8"),
        video_trainer("wan-tiny", *changes),
    )
    assert 0.005 < error(*gradients(trainer), *gradients(plain)) < 0.15


def test_a_run_is_certified_and_resumes_in_bf16(twinops, config_file, tmp_path):
    sizes = "--set", "model.hidden_size=80", "--set", "model.intermediate_size=96", "--sequence-length", 20
    first = twinops("train", config_file, "--out", "run", "--steps", 2, "--precision", "fp8", *sizes)
    assert first.status == 0 and "FP8 matmuls" in first.out
    blocks = json.loads((tmp_path / "run/certificate.json").read_text())["blocks"]
    assert {"x=fp32[80, 80], weight=fp32[96, 80]"} < {
        one["signature"] for one in blocks if one["environment"]["torchao"]
    }
    second = twinops("train", "--out", "run", "--resume", "--steps", 3, "--precision", "bf16")
    assert second.status == 0 and 'changed precision from "fp8" to "bf16"' in second.out
    assert "hide what compare looks for" in twinops("compare", config_file, "--set", "precision=fp8").err


def test_what_cannot_run_in_fp8_is_refused(config, monkeypatch):
    with pytest.raises(UsageError, match="found no layer to convert"):
        language_trainer(config, precision="fp8")
    wan = video_trainer("wan-tiny").config
    with pytest.raises(UsageError, match="does not work with --tensor-parallel"):
        Execution.plan(replace(wan, precision="fp8", parallel=ParallelConfig(tensor=2)), 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    with pytest.raises(UsageError, match="from sm_89 on, and this one is sm_80"):
        fp8.require_fp8(torch.device("cuda"))


@pytest.mark.slow
def test_a_clip_in_fp8_is_near_the_plain_one(twinops, monkeypatch):
    latents, decode = [], generating.decode
    monkeypatch.setattr(generating, "decode", lambda encoders, x: latents.append(x) or decode(encoders, x))
    trained = twinops("train", "wan-tiny", "--out", "run", "--steps", 1, "--ops", "reference", "--validate-every", 0)
    generate = partial(twinops, "generate", "--model", "run", "--prompt", "a red circle", "--steps", 2, "--precision")
    assert trained.status == 0 and "FP8" not in generate("bf16").out
    assert "checked an FP8 matmul" in generate("fp8").out
    assert 1e-4 < error(latents[1], latents[0]) < 0.05
    assert generate("fp4").status == 2
