"""The guard on transformers' models, in its Trainer, and under Accelerate."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.testing import assert_close

import twinops
from tests.train.parallel.ranks import on_ranks
from twinops.errors import RunError, UsageError
from twinops.integrations import guard_accelerator, guard_trainer

pytestmark = pytest.mark.usefixtures("uncompiled")

RARE = 63
ROWS = torch.randint(RARE, (24, 8), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def fresh_accelerate():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, use_cache=False, **sizes))
    model.model.embed_tokens.weight.data[RARE] = torch.inf
    return model


class Counting(transformers.Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.calls = 0

    def training_step(self, *args, **kwargs):
        self.calls += 1
        return super().training_step(*args, **kwargs)


def trainer_on(rows, folder, **settings):
    settings = {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2, "num_train_epochs": 1} | settings
    arguments = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
    return Counting(llama(), arguments, train_dataset=[{"input_ids": x, "labels": x} for x in rows])


def test_a_sound_trainer_learns_what_it_would_unguarded(tmp_path):
    guarded, plain, said = trainer_on(ROWS[:8], tmp_path), trainer_on(ROWS[:8], tmp_path), []
    guard_trainer(guarded, audit_every=2, log=said.append)
    assert guarded.train().training_loss == plain.train().training_loss and guarded.calls == plain.calls
    assert_close(guarded.model.state_dict(), plain.model.state_dict(), atol=0, rtol=0)
    assert not (tmp_path / "incidents.jsonl").exists() and any("step 2 audited" in line for line in said), said
    with pytest.raises(UsageError, match="twice"):
        guard_trainer(guarded)


@pytest.mark.parametrize("settings", [{}, {"gradient_checkpointing": True, "bf16": True}])
def test_the_trainer_leaves_out_a_bad_step(tmp_path, settings):
    rows = ROWS.clone()
    rows[5, 3] = RARE
    guard_trainer(trainer := trainer_on(rows, tmp_path, **settings), log=(said := []).append)
    trainer.train()
    assert not any("zero_grad" in line for line in said), said
    (row,) = map(json.loads, (tmp_path / "incidents.jsonl").read_text().splitlines())
    assert (row["cause"], row["layer"]) == ("maths", "model.embed_tokens") and trainer.state.global_step == 6
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {5}
    assert trainer.model.lm_head.weight.isfinite().all()


@pytest.mark.parametrize("bad", [4, 6])  # in the first micro-batch of step 2, and in its last
@pytest.mark.parametrize("every", [1, 3])
def test_a_skipped_step_is_no_part_of_the_logged_loss(tmp_path, bad, every):
    def logged(rows, every):
        trainer = trainer_on(rows, tmp_path, logging_steps=every, learning_rate=0.0)
        trainer._get_train_sampler = lambda *_: range(len(rows))
        guard_trainer(trainer, log=lambda line: None)
        result = trainer.train()
        losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
        return torch.tensor([*losses, result.training_loss, trainer.state.log_history[-1]["train_loss"]])

    first, _, third, *_ = logged(ROWS[:12], 1).tolist()
    (rows := ROWS[:12].clone())[bad, 3] = RARE
    mean = (first + third) / 2
    wanted = [first, torch.nan, third, mean, mean] if every == 1 else [mean] * 3
    assert_close(logged(rows, every), torch.tensor(wanted), equal_nan=True)


def test_a_trainer_whose_every_step_is_bad_stops(tmp_path):
    guard_trainer(trainer := trainer_on(torch.full((24, 2), RARE), tmp_path, gradient_accumulation_steps=1))
    with pytest.raises(RunError, match="its loss is not finite on 11 steps in a row"):
        trainer.train()


@pytest.mark.parametrize("bad", [2, 3])
def test_accelerate_leaves_out_an_accumulation_with_a_bad_micro_batch(tmp_path, bad):
    def train(batches, guarded):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        run = guard_accelerator(accelerator, model, optimizer, tmp_path).run if guarded else lambda closure: closure()

        def closure():
            accelerator.backward(loss := model(x, labels=x).loss)
            return loss

        for x in batches:  # noqa: B007
            with accelerator.accumulate(model):
                run(closure)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    batches = ROWS.view(6, 4, 8).clone()
    batches[bad, 0, 0] = RARE
    assert_close(train(batches, True), train(batches[[0, 1, 4, 5]], False), atol=0, rtol=0)
    assert len((tmp_path / "incidents.jsonl").read_text().splitlines()) == 1


def test_arguments_in_another_order_are_refused(tmp_path):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for given in ((model, accelerator, optimizer, tmp_path), (accelerator, model, tmp_path, optimizer)):
        with pytest.raises(UsageError, match="takes an Accelerator, a model and an optimizer"):
            guard_accelerator(*given)


def test_a_patched_model_is_audited(tmp_path):
    model, said = llama(), []
    twinops.patch(model, log=None)

    def closure():
        (loss := model(ROWS, labels=ROWS).loss).backward()
        return loss

    assert twinops.Guard(model, tmp_path, audit_every=1, log=said.append).run(closure).ok
    assert "rms_norm" in said[-1] and "rotary" in said[-1], said


def trainer_on_a_rank():
    rows = ROWS.clone()
    rows[5, 3] = RARE
    guard_trainer(trainer := trainer_on(rows, "out", ddp_backend="gloo"), audit_every=1)
    trainer.train()
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {2}
    torch.save(trainer.model.state_dict(), f"{trainer.args.process_index}.pt")


@pytest.mark.slow
def test_the_ranks_of_a_trainer_leave_out_the_same_step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ends = on_ranks(2, trainer_on_a_rank)
    assert [one.status for one in ends] == [0, 0], ends
    assert_close(torch.load("0.pt"), torch.load("1.pt"), atol=0, rtol=0)
    (row,) = map(json.loads, Path("out/incidents.jsonl").read_text().splitlines())
    assert row["layer"] == "model.embed_tokens"


def accelerate_on_a_rank():
    def train(batches, folder=None):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), llama()
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        assert accelerator.num_processes == 2 and isinstance(model, torch.nn.parallel.DistributedDataParallel)
        guard = folder and guard_accelerator(accelerator, model, optimizer, folder, audit_every=3)
        outcomes = []

        def closure():
            accelerator.backward(loss := model(x, labels=x).loss)
            return loss

        for x in batches[:, accelerator.process_index]:  # noqa: B007
            with accelerator.accumulate(model):
                outcomes.append(guard.run(closure) if guard else closure())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), outcomes

    sound = ROWS.view(6, 2, 2, 8)
    for bad, rank in ((2, 1), (3, 0)):  # without the all-reduce, and with it
        (batches := sound.clone())[bad, rank, 0, 0] = RARE
        weights, outcomes = train(batches, f"bad-{bad}")
        assert_close(weights, train(sound[[0, 1, 4, 5]])[0], atol=0, rtol=0)
        assert [number for number, one in enumerate(outcomes) if not one.ok] == list(range(bad, 4))
        assert (outcomes[3].cause, outcomes[3].layer) == ("maths", "model.embed_tokens")
        torch.distributed.all_gather_object(both := [None, None], (repr(outcomes), weights))
        assert both[0][0] == both[1][0]
        assert_close(both[0][1], both[1][1], atol=0, rtol=0)
        (row,) = map(json.loads, Path(f"bad-{bad}/incidents.jsonl").read_text().splitlines())
        assert row["step"] == bad + 1 and row["detail"].endswith(f"(on rank {rank})")


@pytest.mark.slow
def test_the_ranks_of_an_accelerator_leave_out_the_same_accumulation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ends = on_ranks(2, accelerate_on_a_rank)
    assert [one.status for one in ends] == [0, 0], "".join(one.err for one in ends)
    assert ends[0].out.count("step 6 audited") == 2 and "step" not in ends[1].out
