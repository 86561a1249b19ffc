"""peft, TRL and lm-eval on an export, with no code of ours between them. The manual's examples run here."""

import json
import re

import peft
import pytest
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments
from trl import SFTConfig, SFTTrainer

from tests.api.exports import (
    KINDS,
    documents,
    gradients,
    own_model,
    padded,
    pair,
    summed_loss,
    wrapped_model,
    write_export,
)
from tests.stored.test_stored_formats import V1
from tests.test_layout import ROOT
from tests.train.parallel.ranks import on_ranks
from twinops import models
from twinops.errors import UsageError
from twinops.integrations import guard_trainer

kinds = pytest.mark.parametrize("kind", KINDS)
LOADING, TUNING, SCORING = re.findall(r"```python\n(.*?)```", (ROOT / "docs/transformers.md").read_text(), re.DOTALL)
IDS = torch.stack(documents([7, 7]))
TEXTS = ["a", "bcd", "efghijklm", "no", "pqrstu", "vwxy"]
# Some versions of the Trainer count a row's first label, which nothing predicts. So no row here has one.
COMPLETIONS = Dataset.from_list([{"prompt": text[0], "completion": text[1:]} for text in TEXTS])
QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
# One step, which subtracts the gradient.
DESCENT = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0, **QUIET}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """lm-eval and peft ask the hub about a local folder's name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    AcceleratorState._reset_state(reset_partial_state=True)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def run(example, kind, folder):
    write_export(kind, folder / "exported")
    exec(example, names := {"__name__": "__main__"})
    return names


def tokenizer_of(kind, folder):
    return AutoTokenizer.from_pretrained(write_export(kind, folder / "exported"))


def log_likelihood(own, context, continuation):
    ids = torch.tensor(list((context + continuation).encode()))
    return own(ids[None])[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(continuation) :].sum().item()


def after_one_step(kind, rows):
    own = own_model(kind).double()
    loss = summed_loss(own, rows) / sum(len(row) - 1 for row in rows)
    return loss.detach().float(), {
        name: (own.get_parameter(name) - x).float() for name, x in gradients(own, loss).items()
    }


@kinds
@pytest.mark.parametrize("targets", ["all-linear", ["k_proj"], ["up_proj", "b_proj"], ["lm_head"]])
def test_each_adapter_has_the_gradient_of_its_merged_weight(kind, targets):
    """With W' = W + BA, the gradients of A and B follow from that of W', which twinops' own model gives."""
    model = wrapped_model(kind)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False))
    adapted = {name: x for name, x in model.named_modules() if isinstance(x, peft.tuners.lora.LoraLayer)}
    ending = "_proj" if targets == "all-linear" else tuple(targets)
    assert list(adapted) == [name for name, _ in wrapped_model(kind).named_modules() if name.endswith(ending)]
    tuned(IDS, labels=IDS, skip_logits=True).loss.backward()
    logits = tuned(IDS).logits

    tuned.merge_and_unload().save_pretrained("merged")
    own = models.load("merged")
    assert_close(own(IDS), logits)
    expected = gradients(own, summed_loss(own, IDS) / 12)
    for name, layer in adapted.items():
        a, b, whole = layer.lora_A["default"].weight, layer.lora_B["default"].weight, expected[f"{name}.weight"]
        assert whole.abs().max() > 1e-3
        assert_close((a.grad.float(), b.grad.float()), ((b.T @ whole).float(), (whole @ a.T).float()))


@kinds
def test_saved_adapters_load_and_generate(kind, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(write_export(kind, tmp_path / "exported"), ops="reference")
    settings = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    (tuned := peft.get_peft_model(model, settings)).save_pretrained("adapters")
    again = peft.AutoPeftModelForCausalLM.from_pretrained("adapters", ops="reference")
    with again.disable_adapter():
        assert_close(again(IDS).logits, own_model(kind)(IDS))
    tuned.merge_and_unload().save_pretrained("merged")
    expected = models.generate(models.load("merged"), IDS[0].tolist(), max_new_tokens=5, temperature=0)
    assert again.generate(IDS[:1], max_new_tokens=5)[0, 7:].tolist() == expected


def test_prefix_tuning_is_refused():
    settings = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2, "num_attention_heads": 2}
    with pytest.raises(UsageError, match="cannot hold this model's state"):
        peft.get_peft_model(wrapped_model("pure"), peft.PrefixTuningConfig(**settings))(IDS)


@kinds
def test_the_trainer_weighs_uneven_micro_batches_by_their_tokens(kind):
    rows, model = documents([9, 2, 4]), wrapped_model(kind, skip_logits=True)
    arguments = TrainingArguments("out", per_device_train_batch_size=1, gradient_accumulation_steps=3, **DESCENT)
    data = [{"input_ids": row.tolist(), "labels": [-100, *row[1:].tolist()]} for row in rows]
    found = Trainer(model, arguments, train_dataset=data).train()
    assert_close(
        (torch.tensor(found.training_loss), dict(model.float().named_parameters())), after_one_step(kind, rows)
    )


@kinds
@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2},
        {"packing": True},
        {"packing": True, "padding_free": True, "pad_to_multiple_of": 8},
    ],
    ids=["padded", "packed", "padding-free"],
)
def test_a_step_of_sft_is_that_on_each_text_alone(kind, settings, tmp_path):
    model, tokenizer = wrapped_model(kind), tokenizer_of(kind, tmp_path)
    arguments = SFTConfig("out", max_length=16, **settings, **DESCENT)
    trainer = SFTTrainer(model, arguments, train_dataset=COMPLETIONS, processing_class=tokenizer)
    assert (len(trainer.train_dataset) < len(TEXTS)) == ("packing" in settings)
    loss, rows = trainer.train().training_loss, [torch.tensor([*text.encode(), 256]) for text in TEXTS]
    assert_close((torch.tensor(loss), dict(model.float().named_parameters())), after_one_step(kind, rows))


def sft_on_a_rank():
    model, tokenizer = wrapped_model("hybrid"), AutoTokenizer.from_pretrained("exported")
    arguments = SFTConfig("out", per_device_train_batch_size=3, ddp_backend="gloo", **DESCENT)
    SFTTrainer(model, arguments, train_dataset=COMPLETIONS, processing_class=tokenizer).train()
    rows = [torch.tensor([*text.encode(), 256]) for text in TEXTS]
    assert_close(dict(model.float().named_parameters()), after_one_step("hybrid", rows)[1])


def fsdp_on_a_rank():
    torch.distributed.init_process_group("gloo")
    (own, _), model, rows = pair("hybrid"), wrapped_model("hybrid", skip_logits=True).train(), documents([6, 3, 2, 5])
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    batch = padded(rows[torch.distributed.get_rank() :: 2], "left")
    found = gradients(model, model(**batch, labels=batch["input_ids"], num_items_in_batch=1).loss)
    assert_close({name: x.full_tensor() for name, x in found.items()}, gradients(own, summed_loss(own, rows) / 2))


@pytest.mark.slow
@pytest.mark.parametrize("step", [sft_on_a_rank, fsdp_on_a_rank])
def test_two_ranks_take_the_step_of_one(step, tmp_path):
    write_export("hybrid", tmp_path / "exported")
    ends = on_ranks(2, step)
    assert [one.status for one in ends] == [0, 0], "".join(one.err for one in ends)


def test_sft_opens_an_export_of_the_first_release_by_its_path():
    arguments = SFTConfig("out", model_init_kwargs={"ops": "reference"}, **DESCENT)
    trainer = SFTTrainer(str(V1 / "model"), arguments, train_dataset=COMPLETIONS)
    rows = [torch.tensor(ids) for ids in trainer.train_dataset["input_ids"]]
    expected = summed_loss(models.load(V1 / "model"), rows) / sum(len(row) - 1 for row in rows)
    assert_close(torch.tensor(trainer.train().training_loss), expected)


def sft_with_lora(folder, texts):
    model = wrapped_model("hybrid", dtype=torch.float32, ops="reference,gated_delta_rule=fast")
    model.model.embeddings.weight.data[ord("!")] = torch.inf
    sizes = {"max_length": 8, "per_device_train_batch_size": 1, "num_train_epochs": 1}
    return SFTTrainer(
        model,
        SFTConfig("out", packing=True, learning_rate=1e-2, **sizes, **QUIET),
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer_of("hybrid", folder),
        peft_config=peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1),
    )


@pytest.mark.usefixtures("uncompiled")
def test_guarded_sft_learns_what_it_would_unguarded(tmp_path):
    texts, said = ["abc", "def", "gh", "ijkl"], []
    (plain := sft_with_lora(tmp_path, texts)).train()
    guard_trainer(guarded := sft_with_lora(tmp_path, texts), audit_every=1, log=said.append)
    guarded.train()
    assert_close(guarded.model.state_dict(), plain.model.state_dict(), rtol=0, atol=0)
    assert guarded.state.log_history[-1]["num_tokens"] == plain.state.log_history[-1]["num_tokens"]
    assert any("step 2 audited" in line for line in said) and not (tmp_path / "out/incidents.jsonl").exists()


@pytest.mark.usefixtures("uncompiled")
def test_guarded_sft_leaves_out_a_bad_step(tmp_path):
    guard_trainer(trainer := sft_with_lora(tmp_path, ["abc", "def", "gh", "ij!l", "mno", "pqr"]))
    trainer.train()
    (incident,) = map(json.loads, (tmp_path / "out/incidents.jsonl").read_text().splitlines())
    assert "embeddings" in json.dumps(incident)
    assert {int(state["step"]) for state in trainer.optimizer.state.values()} == {trainer.state.global_step - 1}
    assert all(x.isfinite().all() for x in trainer.model.parameters() if x.requires_grad)


@kinds
def test_lm_eval_scores_and_generates_as_twinops_does(kind, tmp_path):
    own, folder = pair(kind)[0], write_export(kind, tmp_path / "exported")
    scorer = HFLM(str(folder), device="cpu", batch_size=3, dtype="float64", softmax_dtype="float64", ops="reference")
    asked = [("The reason", " is"), ("a", "bcdefg"), ("If so,", " x")]
    found = scorer.loglikelihood([Instance("loglikelihood", {}, one, 0) for one in asked])
    assert [score for score, _ in found] == pytest.approx([log_likelihood(own, *one) for one in asked], rel=1e-9)

    (whole,) = scorer.loglikelihood_rolling([Instance("loglikelihood_rolling", {}, ("Some text",), 0)])
    assert whole == pytest.approx(-summed_loss(own, [torch.tensor([256, *b"Some text"])]).item(), rel=1e-9)

    limits = {"until": ["never"], "max_gen_toks": 6}
    texts = scorer.generate_until([Instance("generate_until", {}, (text, limits), 0) for text, _ in asked])
    samples = [models.generate(own, list(text.encode()), max_new_tokens=6, temperature=0) for text, _ in asked]
    assert texts == scorer.tokenizer.batch_decode(samples)


@pytest.mark.usefixtures("uncompiled")
def test_the_manual_loads_and_generates(tmp_path, capsys):
    tokenizer, prompts = run(LOADING, "hybrid", tmp_path)["tokenizer"], (list(b"The reason is"), list(b"If"))
    rows = [ids + models.generate(own_model("hybrid"), ids, max_new_tokens=5, temperature=0) for ids in prompts]
    assert capsys.readouterr().out.strip() == str(tokenizer.batch_decode(rows))


@pytest.mark.usefixtures("uncompiled")
@kinds
def test_the_manual_tunes_for_chat(kind, tmp_path):
    names = run(TUNING, kind, tmp_path)
    assert all(len(sizes) > 1 for sizes in names["trainer"].train_dataset["seq_lengths"][:-1])
    chats = [chat["messages"] for chat in names["chats"]]
    rows = torch.tensor(AutoTokenizer.from_pretrained("chat").apply_chat_template(chats)["input_ids"])
    assert rows[1].tolist() == [257, *b"0+1", 256, 258, *b"1", 256]
    tuned, before = models.load("chat"), own_model(kind)
    assert_close(tuned.double()(rows), names["model"].double()(rows).logits)
    assert summed_loss(tuned, rows) / rows[:, 1:].numel() < names["trainer"].state.log_history[-1]["train_loss"]
    for name, x in before.named_parameters():
        is_trained = name.endswith(("_proj.weight", "embeddings.weight", "lm_head.weight"))
        assert torch.equal(tuned.get_parameter(name)[: len(x)].float(), x) != is_trained, name


@pytest.mark.usefixtures("uncompiled")
def test_the_manual_scores_a_local_task(tmp_path):
    names, own, right = run(SCORING, "hybrid", tmp_path), own_model("hybrid"), []
    for sample, one in zip(names["scores"]["samples"]["quiz"], names["questions"], strict=True):
        expected = torch.tensor([log_likelihood(own, one["question"], f" {choice}") for choice in one["choices"]])
        assert_close(torch.tensor([score for score, _ in sample["filtered_resps"]]), expected)
        right.append(int(expected.argmax()) == one["answer"])
    assert names["scores"]["results"]["quiz"]["acc,none"] == sum(right) / len(right)
