"""Each graph that the compiler makes of a block is held to the one tolerance rule before it runs."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import twinops
from tests.parity.gate.helpers import Stack, aten, is_backward, miscompiling, rows, run, with_gradient
from twinops.ops import Ops
from twinops.parity import ParityFailure
from twinops.parity.gate.block_trial import BlockTrial
from twinops.parity.guard.tracing import Taps
from twinops.train import Batch
from twinops.train.step import execution

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Layer(nn.Linear):
    """Its kinds have the same parameters, as dense and sliding blocks do."""

    def __init__(self, activation=torch.tanh):
        super().__init__(8, 8)
        self.activation = activation

    def forward(self, x):
        return x + self.activation(super().forward(x))


class Adapted(nn.Module):
    """A frozen layer with a LoRA, whose second factor starts at zero."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.a, self.b = nn.Parameter(torch.randn(8, 3)), nn.Parameter(torch.zeros(3, 8))

    def forward(self, x):
        return self.frozen(x) + (x @ self.a).sin() @ self.b


class Distilled(Stack):
    def loss(self, objective, tensors):
        with torch.no_grad():
            target = self.model(tensors["x"].flip(0))
        return (self.model(tensors["x"]) - target).square().sum()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bf16", "factor"), [(False, 1.001), (True, 1.05)])
def test_a_gradient_that_is_a_little_too_large_stops_a_users_recipe(tmp_path, monkeypatch, device, bf16, factor):
    monkeypatch.setattr(execution, "compute_dtype", lambda device_type: torch.bfloat16 if bf16 else torch.float32)
    assert run(tmp_path / "sound", Stack(lambda ops: [Layer()]), compile=True, device=device)["blocks"]
    refused = pytest.raises(ParityFailure, match=r"made a wrong Layer: the gradient of weight .*\n.*--no-compile")
    with miscompiling(aten.mm.default, factor, is_backward), refused:
        run(tmp_path / "wrong", Stack(lambda ops: [Layer()]), compile=True, device=device)
    assert not rows(tmp_path / "wrong/metrics.jsonl")


def test_blocks_with_the_same_parameters_and_other_code_are_each_judged(tmp_path):
    recipe = Stack(lambda ops: [Layer(), Layer(), Layer(), Layer(torch.sin)])
    with miscompiling(aten.cos.default, 1.01), pytest.raises(ParityFailure, match="made a wrong Layer"):
        run(tmp_path, recipe, compile=True)


def test_a_fault_behind_a_factor_that_starts_at_zero_is_seen_on_the_first_step(tmp_path):
    with miscompiling(aten.cos.default, 1.01), pytest.raises(ParityFailure, match="the gradient of a "):
        run(tmp_path, Stack(lambda ops: [Adapted()]), compile=True, steps=1)


def test_the_graph_without_gradients_is_judged_too(tmp_path):
    blocks = run(tmp_path / "sound", Distilled(lambda ops: [Layer()]), compile=True)["blocks"]
    assert ["without gradients" in block["signature"] for block in blocks] == [True, False]
    saves_nothing = lambda graph: len(graph.output_node().args[0]) == 1  # noqa: E731
    with miscompiling(aten.tanh.default, 1.01, saves_nothing), pytest.raises(ParityFailure, match="output 0"):
        run(tmp_path / "wrong", Distilled(lambda ops: [Layer()]), compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_block_that_draws_and_keeps_state_trains_as_it_does_uncompiled(tmp_path, capsys, device):
    def make(ops):
        return [nn.Linear(8, 8), nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(5), nn.Dropout(0.3), Layer())]

    compiled, eager = Stack(make), Stack(make)
    blocks = run(tmp_path / "compiled", compiled, compile=True, device=device)["blocks"]
    assert "the uncompiled block stood for the truth, since it draws random numbers" in capsys.readouterr().out
    assert [block["verdicts"][0]["status"] for block in blocks] == ["pass", "pass"]
    run(tmp_path / "eager", eager, device=device)
    assert compiled.model[1][1].num_batches_tracked == 2
    assert_close(compiled.model.state_dict(), eager.model.state_dict(), atol=2e-3 if device == "cuda" else 1e-5, rtol=0)
    with miscompiling(aten.tanh.default, 1.2), pytest.raises(ParityFailure, match="made a wrong Sequential"):
        run(tmp_path / "wrong", Stack(make), compile=True, device=device)


@pytest.mark.slow
def test_a_batch_that_is_not_finite_proves_no_graph(tmp_path):
    class NanFirst(Stack):
        def batch(self, step, samples):
            batch = super().batch(step, samples)
            batch.tensors["x"][0, 0, 0] = torch.nan if step == 1 else 0
            return batch

    with miscompiling(aten.tanh.default, 1.01), pytest.raises(ParityFailure, match="made a wrong Layer"):
        run(tmp_path, NanFirst(lambda ops: [Layer()]), compile=True)
    assert [row["skipped"] for row in rows(tmp_path / "metrics.jsonl")] == [True]


@pytest.mark.slow
def test_a_step_on_a_graph_that_could_not_be_judged_is_not_applied(tmp_path):
    class Brittle(Layer):
        def forward(self, x):
            return (
                super().forward(x) + (self.bias.sum() == self.bias.sum()) * (1 - (self.weight - 1).abs() * 1e9).log()[0]
            )

    def make(ops):
        nn.init.ones_((block := Brittle()).weight)
        return [block]

    run(tmp_path, Stack(make), compile=True, steps=1)
    assert [one["problem"] for one in rows(tmp_path / "incidents.jsonl")] == [
        "a compiled block could not be checked on its inputs"
    ]


@dataclass
class Result:
    x: torch.Tensor
    mask: torch.Tensor
    expert: torch.Tensor


class Awkward(Layer):
    """Sound, with much that users' blocks have and ours do not."""

    def __init__(self, masked):
        super().__init__()
        self.masked, self.variance, self.losses = masked, nn.Parameter(torch.full((8,), 1e-3)), []

    def forward(self, x, *, mask):
        y = (super().forward(x) + mask).softmax(-1) * self.variance.sqrt()
        self.losses.append(y.cos().mean())
        return Result(y, torch.full((8, 8), -torch.inf).triu(1), y.argmax(-1))


class AwkwardRecipe(Stack):
    def loss(self, objective, tensors):
        block, mask = self.model[0], torch.zeros(2, 5, 8)
        mask[0, 0] = block.masked
        result, auxiliary = block(tensors["x"], mask=mask), block.losses.pop()
        assert not block.losses
        return result.x.square().sum() + auxiliary


@pytest.mark.slow
@pytest.mark.parametrize("masked", [torch.finfo(torch.float32).min, -1e9])
def test_dataclasses_masks_integers_and_stored_losses_are_judged_and_not_refused(tmp_path, masked):
    (block,) = run(tmp_path / "sound", AwkwardRecipe(lambda ops: [Awkward(masked)]), compile=True, steps=1)["blocks"]
    assert {"output 1", "the stored losses.0"} < {score["tensor"] for score in block["verdicts"][0]["scores"]}
    assert block["verdicts"][0]["status"] == "pass" and not rows(tmp_path / "sound/incidents.jsonl")
    with miscompiling(aten.cos.default, 1.01), pytest.raises(ParityFailure, match=r"Awkward: the stored losses\.0"):
        run(tmp_path / "wrong", AwkwardRecipe(lambda ops: [Awkward(masked)]), compile=True)


@dataclass
class Stream:
    x: torch.Tensor
    total: torch.Tensor
    cache: object


class Cache:
    def __init__(self):
        self.keys, self.calls = [], torch.zeros((), dtype=torch.int64)


class Writing(Layer):
    def forward(self, stream):
        stream.x = super().forward(stream.x.sin())
        stream.total.add_(stream.x.detach())
        stream.cache.keys.append(stream.x.square())
        stream.cache.calls.add_(1)
        return stream.x


class WritingRecipe(Stack):
    def loss(self, objective, tensors):
        stream = Stream(self.model[0](tensors["x"]), torch.zeros(2, 5, 8), Cache())
        return (self.model[1](stream) + stream.total * stream.cache.calls + sum(stream.cache.keys)).square().sum()


class Transposing(Layer):
    """The compiler lays out what it drops from otherwise than eager PyTorch does."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return nn.functional.dropout(self.norm(super().forward(x).mT).mT, 0.2)


@pytest.mark.slow
def test_the_check_leaves_a_blocks_arguments_as_they_were_and_judges_their_gradients(tmp_path):
    make = lambda ops: [nn.Linear(8, 8), Writing()]  # noqa: E731
    for compile in (False, True):
        run(tmp_path / str(compile), WritingRecipe(make), compile=compile)
    assert_close(
        *([row["loss"] for row in rows(tmp_path / name / "metrics.jsonl")] for name in ("False", "True")),
        rtol=1e-5,
        atol=0,
    )
    with miscompiling(aten.cos.default, 1.01), pytest.raises(ParityFailure, match="the gradient of input 0"):
        run(tmp_path / "wrong", WritingRecipe(make), compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_dropout_on_another_layout_is_neither_refused_nor_an_excuse(tmp_path, device):
    assert run(tmp_path / "sound", Stack(lambda ops: [Transposing()]), compile=True, device=device)["blocks"]
    with miscompiling(aten.tanh.default, 1.2), pytest.raises(ParityFailure, match="made a wrong Transposing"):
        run(tmp_path / "wrong", Stack(lambda ops: [Transposing()]), compile=True, device=device)


@pytest.mark.slow
def test_a_ragged_length_in_a_compiled_block_names_the_way_out(tmp_path):
    class Ragged(Stack):
        def batch(self, step, samples):
            return Batch({"x": torch.randn(4 + step, 8)}, 1, 1, ragged=["x"])

    assert len(run(tmp_path / "eager", Ragged(lambda ops: [twinops.nn.RMSNorm(8)]), steps=9)["calls"]) == 2
    with pytest.raises(ParityFailure, match=r"at a size that follows the data.*\n.*--no-compile"):
        run(tmp_path / "compiled", Ragged(lambda ops: [twinops.nn.RMSNorm(8)]), compile=True)


class Sparse(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.qkv = ops, nn.Linear(16, 48)

    def forward(self, x, change=lambda q: q):
        q, k, v = self.qkv(x)[:, :, None].chunk(3, -1)
        return self.ops.video_sparse_attention(change(q), k, v, grid=(4, 8, 8), tile=(1, 2, 2), sparsity=0.75)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(("fault", "status"), [(1.0, "pass"), (1.06, "fail")])
def test_near_ties_of_the_top_k_neither_fail_a_block_nor_excuse_one(fault, status):
    """In bf16, many of 64 tiles would choose otherwise than in fp64, and that alone would allow over 20%."""
    torch.manual_seed(0)
    taps = Taps(ops := Ops.parse("fast"))
    trial = BlockTrial(Sparse(taps.ops), [torch.randn(2, 256, 16, requires_grad=True)], {}, taps.served_by, ops)
    with torch.autocast("cpu"):
        verdict = trial.judge(lambda block, x: block(x, lambda q: with_gradient(q, lambda dq: fault * dq) * fault))
    assert max(one.allowed for one in verdict.scores) < 0.04
    assert {one.status for one in verdict.scores} == {status} and not verdict.stand_in


def test_a_block_that_cannot_run_in_fp64_says_so_and_is_left_as_it_was():
    class Narrow(Layer):
        def forward(self, x):
            return super().forward(x.float())

    block, x = Narrow(), torch.randn(4, 8)
    before, state = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    trial = BlockTrial(block, [x], {}, lambda ops: nullcontext(), Ops())
    sound, wrong = (trial.judge(lambda block, x, n=n: n * block(x)) for n in (1, 1.001))
    assert "cannot run in fp64 (RuntimeError" in sound.stand_in
    assert [{one.status for one in verdict.scores} for verdict in (sound, wrong)] == [{"pass"}, {"fail"}]
    assert_close(block.state_dict(), before, atol=0, rtol=0)
    assert block.weight.grad is None and torch.get_rng_state().equal(state)
