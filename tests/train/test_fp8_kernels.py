"""FP8 on our own casts and backward: what is cast, how close it stays to torchao, and the faults that are caught.

Without a Hopper, torchao's functions stand in for the two kernels, which tests/fast/test_fp8_casts.py holds to them.
"""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from tests.fast.test_fp8_casts import torchao_cast
from tests.train.test_fp8 import WAN, error
from tests.train.test_memory_budget import language_trainer
from tests.train.video.test_recipes import gradients
from tests.train.video.test_recipes import trainer_for as video_trainer
from twinops.fast import backends
from twinops.fast.backends import runs_gluon
from twinops.fast.fp8 import library
from twinops.fast.fp8.library import fp8_layers
from twinops.models.fp8 import apply_each, use_fp8
from twinops.ops import Ops
from twinops.parity import ParityFailure
from twinops.parity.gate import fp8_matmuls
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.parity.gate.fp8_matmuls import FP8Check, runs_fp8_kernels
from twinops.train.step.budget import plans_for
from twinops.train.step.recomputing import keeping_matmuls
from twinops.train.video import generating

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
FP8 = "precision=fp8", "ops=fast", "compile=false"


def on_torchaos_casts(monkeypatch):
    """Let a CPU take the kernels' path."""
    kernels = pytest.importorskip("twinops.fast.fp8.triton")
    real = kernels.cast
    monkeypatch.setattr(kernels, "cast", lambda like, *args: (real if like.is_cuda else torchao_cast)(like, *args))
    monkeypatch.setattr(fp8_matmuls, "runs_gluon", lambda device: True)
    monkeypatch.setattr(backends, "_has_cpp_compiler", lambda: False)  # so the other ops compile nothing
    monkeypatch.setattr(backends, "_warn_once", lambda backend, *_: backend)
    return kernels


@pytest.fixture
def kernels(monkeypatch):
    return on_torchaos_casts(monkeypatch)


@pytest.fixture(params=[CPU, pytest.param(CUDA, marks=pytest.mark.gpu)], ids=str)
def device(request):
    if request.param == CUDA and not runs_gluon(CUDA):
        pytest.skip("needs a Hopper")
    return request.param


@pytest.fixture
def casts(kernels, monkeypatch):
    """Collect each cast's shape, and whether it is transposed too."""
    made, cast = [], kernels.cast
    monkeypatch.setattr(kernels, "cast", lambda *args: made.append((*args[0].shape, args[4])) or cast(*args))
    return made


def check_an_mlp(device):
    entries, shapes = [], [(272, 80), (272,), (80, 272), (80,)]
    x = torch.empty(131, 80, device=device, dtype=torch.bfloat16)
    parameters = [torch.empty(shape, device=device) for shape in shapes]
    FP8Check(entries, gradients=True, on_kernels=True)(fp8_layers, x, parameters, True)
    return entries


def test_an_honest_mlp_passes(kernels, device):
    (entry,) = check_an_mlp(device)
    names = {one["tensor"] for one in entry["verdicts"][0]["scores"]}
    assert entry["signature"].endswith("with GELU") and {"dx", "dbias", "dweight2", "the scale of GELU's cast"} < names


def changed(field, change, when=lambda x, up, transposed: True):
    def faulty(cast, like, x, up, dtype, transposed, sums):
        results = list(cast(like, x, up, dtype, transposed, sums))
        if field < len(results) and when(x, up, transposed):
            results[field] = change(results[field].float()).to(results[field].dtype)
        return results

    return faulty


def with_up_scaled(is_gradient):
    def faulty(cast, like, x, up, *options):
        is_hit = up is not None and (x is not None) == is_gradient
        return cast(like, x, up * 1.02 if is_hit else up, *options)

    return faulty


CAST_FAULTS = {
    "a scale 1% off": (changed(1, lambda x: 1.01 * x), "of a cast"),
    "a layout that is not transposed": (changed(2, lambda x: x.T.reshape(x.shape)), "transposed data"),
    "padding that is not zero": (changed(2, lambda x: x.index_fill(1, x.new_tensor([-1]).long(), 64)), "transposed d"),
    "a lost last row": (changed(0, lambda x: x.index_fill(0, x.new_tensor([-1]).long(), 0)), "the data of"),
    "sums 1% off": (changed(3, lambda x: 1.01 * x), "the sums of"),
    "only without gradients": (changed(0, torch.neg, lambda x, up, both: x is None and not both), "of GELU's cast"),
    "only if frozen": (changed(0, torch.neg, lambda x, up, both: None not in (x, up) and not both), "GELU's gradient"),
    "GELU 2% off": (with_up_scaled(False), "of GELU's cast"),
    "its gradient 2% off": (with_up_scaled(True), "of GELU's gradient"),
}


@pytest.mark.parametrize("fault", CAST_FAULTS)
def test_a_wrong_cast_is_refused(kernels, monkeypatch, device, fault):
    faulty, named = CAST_FAULTS[fault]
    monkeypatch.setattr(kernels, "cast", partial(faulty, kernels.cast))
    with pytest.raises(ParityFailure, match=rf"(?s)FP8 matmul is wrong .*{named}.* --ops compiled or --precision bf16"):
        check_an_mlp(device)


BACKWARD_FAULTS = {
    "swapped scales": lambda dy, up, saved: (dy, up, [saved[0], saved[3], saved[2], saved[1]]),
    "no GELU": lambda dy, up, saved: (dy, None, saved),
}


@pytest.mark.parametrize("fault", BACKWARD_FAULTS)
def test_a_wrong_backward_around_right_casts_is_refused(kernels, monkeypatch, fault):
    backward = library._backward
    monkeypatch.setattr(library, "_backward", lambda *args: backward(*BACKWARD_FAULTS[fault](*args[:3]), *args[3:]))
    with pytest.raises(ParityFailure, match=": dx "):
        check_an_mlp(CPU)


@pytest.mark.parametrize("rows", [80, 99])
def test_layers_that_share_an_input_give_torchaos_results(kernels, device, rows):
    def results(on_kernels):
        torch.manual_seed(0)
        layers = nn.ModuleList(nn.Linear(80, 96, bias=bool(n), device=device) for n in range(3))
        use_fp8([layers], FP8Check([], gradients=True, on_kernels=on_kernels))
        ys = apply_each(x := torch.randn(1, rows, 80, device=device, requires_grad=True), *layers)
        return *ys, *torch.autograd.grad(ys, [x, *layers.parameters()], [torch.randn_like(y) for y in ys])

    torch.testing.assert_close(results(True), results(False), rtol=1e-5, atol=1e-4)


def test_an_input_is_cast_once_and_transposed_only_for_a_weights_gradient(casts):
    x, weight = torch.randn(99, 80, requires_grad=True), torch.randn(96, 80)
    for trains in (True, False):
        ys = fp8_layers(x, [weight.requires_grad_(trains), None] * 2, False)
        sum(ys).sum().backward()
        assert casts == [(99, 80, trains), *[(96, 80, True)] * 2, *[(99, 96, trains)] * 2]
        casts.clear()
    with torch.no_grad():
        fp8_layers(x, [weight.requires_grad_(), None], False)
    assert casts == [(99, 80, False), (96, 80, False)]


def test_the_op_agrees_with_its_fake(kernels):
    x = torch.randn(67, 80)
    for arguments in (x, None, False, False), (x, None, True, False), (None, x, False, True), (x, x, True, True):
        torch.library.opcheck(torch.ops.twinops.fp8_cast, arguments, test_utils="test_faketensor")
    assert library._cast(x, transposed=False).data.dtype == library.VALUES


def test_only_fast_on_hopper_takes_the_kernels(monkeypatch):
    assert not runs_fp8_kernels("fast", CPU)
    monkeypatch.setattr(fp8_matmuls, "runs_gluon", lambda device: True)
    assert all(runs_fp8_kernels(ops, CUDA) for ops in ("fast", "rotary=reference", " fast ,rotary=compiled"))
    assert not any(runs_fp8_kernels(ops, CUDA) for ops in ("reference", "compiled", "rotary=fast,reference"))


@pytest.mark.slow
@pytest.mark.parametrize("change", ["micro_batch_size=1", "lora.rank=4", "activation_checkpointing=true"])
def test_wan_trains_as_on_torchao_and_the_references_cast_nothing(casts, change):
    """With one sample, the gate is folded into the MLP's last weight."""
    make = partial(video_trainer, "wan-tiny", *WAN, "data.width=20", "data.height=64", change)
    plain, trainer = gradients(make()), make(*FP8)
    found = gradients(trainer)
    assert casts and any("with GELU" in one["signature"] for one in trainer.compile_check.entries)
    casts.clear()
    trainer.use_ops("reference")
    assert 1e-3 < error(*found, *plain) < 1.3 * error(*gradients(trainer), *plain) and not casts


@pytest.mark.slow
def test_a_language_models_gradients_are_the_same_whatever_is_kept(config, casts):
    model, data = replace(config.model, hidden_size=80, intermediate_size=96), replace(config.data, sequence_length=21)
    make = partial(language_trainer, config, model=model, data=data, precision="fp8", ops="fast", compile=False)
    expected, trainer = gradients(make()), make(memory_budget=1)
    gradients(trainer)
    for trainer._planner.plan in plans_for(2)[::2]:
        assert all(map(torch.equal, gradients(trainer), expected)) and casts


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "its gradient 2% off"])
def test_a_compiled_blocks_casts_are_judged_before_it_is_used(kernels, monkeypatch, device, fault):
    class Block(nn.Sequential):
        def forward(self, x):
            if x.dtype == torch.float64:
                return super().forward(x)
            return self[0].fused(x, [*self.parameters()], gelu=True)[0]

    if fault:
        monkeypatch.setattr(kernels, "cast", partial(CAST_FAULTS[fault][0], kernels.cast))
    block, entries = Block(nn.Linear(80, 96), nn.GELU("tanh"), nn.Linear(96, 80)).to(device), []
    use_fp8([block], FP8Check(entries, gradients=True, on_kernels=True))
    compiled = CompileCheck(lambda ops: nullcontext(), Ops).compile(keeping_matmuls)
    with pytest.raises(ParityFailure, match="GELU's gradient") if fault else nullcontext():
        y = compiled(block, x := torch.randn(90, 80, device=device, requires_grad=True))
        found, expected = (torch.autograd.grad(one.square().sum(), x)[0] for one in (y, block(x)))
        assert entries and error(found, expected) < 1e-3


@pytest.mark.slow
def test_a_clip_is_near_the_plain_one(twinops, monkeypatch, casts):
    latents, decode = [], generating.decode
    monkeypatch.setattr(generating, "decode", lambda encoders, x: latents.append(x) or decode(encoders, x))
    twinops("train", "wan-tiny", "--out", "run", "--steps", 1, "--ops", "reference", "--validate-every", 0)
    generate = partial(twinops, "generate", "--model", "run", "--prompt", "a red circle", "--steps", 2, "--precision")
    assert generate("bf16").status == generate("fp8", "--ops", "reference").status == 0 and not casts
    assert "with GELU" in generate("fp8", "--ops", "fast").out and not any(both for *_, both in casts)
    assert 1e-4 < error(latents[2], latents[0]) < 1.3 * error(latents[1], latents[0])
