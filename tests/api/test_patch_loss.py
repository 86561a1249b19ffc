"""The loss of a patched language model, against the model's own."""

import copy
import inspect
from contextlib import contextmanager

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import twinops
from tests.api.language_models import HYBRIDS, IDS, assert_same_gradients, language_model, require_model_type
from twinops import fast
from twinops.errors import UsageError
from twinops.parity import ParityFailure
from twinops.parity.gate.first_use import tapped_by
from twinops.parity.judge.trial import Trial

pytestmark = pytest.mark.usefixtures("uncompiled")

LABELS = IDS.masked_fill(IDS % 4 == 0, -100)
FAST_LOSS = "reference,linear_cross_entropy=fast"


def pair(name="llama", ops="reference", skip_logits=False, **changes):
    own = language_model(name, **changes).train()
    twinops.patch(patched := copy.deepcopy(own), ops=ops, log=None, skip_logits=skip_logits)
    return own, patched


@contextmanager
def losses_taken():
    """Yield the hidden states of each call of the op."""
    seen = []

    def tap(op, backend, ops, args, kwargs):
        seen.extend([args[0]] * (op == "linear_cross_entropy"))
        return getattr(ops, op)(*args, **kwargs)

    with tapped_by(tap):
        yield seen


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_hybrid_has_its_own_loss_and_gradients_without_logits(name):
    own, patched = pair(name, skip_logits=True)
    call = {"labels": LABELS, "num_items_in_batch": torch.tensor(31), "use_cache": False}
    call |= {"output_router_logits": True} if "num_experts" in HYBRIDS[name] else {}
    outputs = []
    with losses_taken() as seen:
        assert_same_gradients(patched, own, lambda model: outputs.append(model(IDS, **call)) or outputs[-1].loss)
    assert len(seen) == 1 and outputs[0].logits is None


@pytest.fixture(scope="module")
def llama():
    return pair(tie_word_embeddings=True)


@given(
    st.sampled_from([None, 7, torch.tensor(40)]),
    st.sampled_from([-100, 5]),
    st.sampled_from([None, (2, 11), (22,)]),
    st.sets(st.integers(1, 9)),
)
def test_the_keywords_of_transformers_loss_are_honoured(llama, count, ignored, shifted, places):
    labels = IDS.index_fill(1, torch.tensor(sorted(places), dtype=torch.long), ignored)
    call = {"labels": labels, "num_items_in_batch": count, "ignore_index": ignored}
    call |= {} if shifted is None else {"shift_labels": labels.flip(1).view(shifted)}
    own, patched = (model.zero_grad() or model for model in llama)
    with losses_taken() as seen:
        assert_same_gradients(patched, own, lambda model: model(IDS, **call).loss)
    assert len(seen) == 1


def test_by_default_the_logits_are_there_and_carry_gradients():
    def with_a_penalty(model):
        loss, logits, *_ = model(IDS, None, labels=LABELS, return_dict=False)
        return loss + logits.logsumexp(-1).square().mean()

    own, patched = pair(ops=FAST_LOSS)
    assert_same_gradients(patched, own, with_a_penalty)
    assert inspect.signature(patched.forward) == inspect.signature(own.forward)
    last = {"labels": LABELS[:, -4:].contiguous(), "logits_to_keep": 4}
    assert_close(patched(IDS, **last).to_tuple()[:2], own(IDS, **last).to_tuple()[:2])


def test_skip_logits_keeps_them_in_evaluation_and_without_labels():
    own, patched = pair(skip_logits=True)
    assert_close(patched(IDS).logits, own(IDS).logits)
    assert_close(patched.eval()(IDS, labels=LABELS).to_tuple()[:2], own(IDS, labels=LABELS).to_tuple()[:2])
    with pytest.raises(UsageError, match=r"(?s)skip_logits is for.*do not go straight from lm_head"):
        pair("gemma2", skip_logits=True)


def test_a_batch_with_no_target_has_no_loss_and_no_gradient():
    _, patched = pair(ops=FAST_LOSS)
    (loss := patched(IDS, labels=torch.full_like(IDS, -100)).loss).backward()
    assert loss == 0 and not any(x.grad.any() for x in patched.parameters())


def test_under_autocast_the_op_gets_what_the_head_would():
    own, patched = pair()
    with torch.autocast("cpu"), losses_taken() as seen:
        assert_close(patched(IDS, labels=LABELS).loss, own(IDS, labels=LABELS).loss, atol=0, rtol=5e-3)
    assert [x.dtype for x in seen] == [torch.bfloat16]


@pytest.mark.parametrize("name", ["gemma2", "granite", "cohere", "phi"])
def test_a_model_that_changes_its_logits_keeps_its_loss(name):
    own = language_model(name)
    done = twinops.patch(torch.nn.ModuleList([patched := copy.deepcopy(own), torch.nn.RMSNorm(8, 1e-6)]), log=None)
    assert "linear_cross_entropy" not in done.replaced and "keeps its loss" in done.left["0"]
    assert "forward" not in vars(patched)


def test_a_wrapper_around_a_patched_loss_is_not_said_to_keep_its_own():
    import peft

    settings = peft.LoraConfig(r=2, target_modules=["up_proj"], task_type="CAUSAL_LM")
    done = twinops.patch(peft.get_peft_model(language_model("llama"), settings), log=None)
    assert set(done.replaced["linear_cross_entropy"]) == {"base_model.model"} and "Peft" not in str(done.left)


def with_an_adapter(model):
    import peft

    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False), model)


@pytest.mark.parametrize(
    "change",
    [
        with_an_adapter,
        lambda model: model.lm_head.register_forward_hook(lambda _, __, logits: 3 * logits),
        lambda model: setattr(model, "loss_function", lambda logits, **_: logits.square().mean()),
    ],
)
def test_what_comes_after_the_patch_is_not_bypassed(change):
    own, patched = pair(skip_logits=True)
    change(own), change(patched)
    with pytest.warns(UserWarning, match="uses its own loss, since"):
        assert_same_gradients(patched, own, lambda model: model(IDS, labels=LABELS).loss)


def test_a_check_that_does_not_fit_leaves_the_loss_and_a_wrong_kernel_stops_it(monkeypatch, tmp_path):
    def too_large(_):
        raise torch.OutOfMemoryError

    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    own, patched = pair(ops=FAST_LOSS, skip_logits=True)
    with monkeypatch.context() as small, pytest.warns(UserWarning, match="does not fit in memory"):
        small.setattr(Trial, "compute_truth", too_large)
        assert_same_gradients(patched, own, lambda model: model(IDS, labels=LABELS).loss)
    sound = fast.linear_cross_entropy
    monkeypatch.setattr(fast, "linear_cross_entropy", lambda *args, **more: 1.01 * sound(*args, **more))
    with pytest.raises(ParityFailure, match="linear_cross_entropy"):
        pair(ops=FAST_LOSS)[1](IDS, labels=LABELS)


def test_the_guard_audits_the_loss(tmp_path):
    _, patched = pair(ops=FAST_LOSS, skip_logits=True)

    def passes():
        (loss := patched(IDS, labels=LABELS).loss).backward()
        return loss

    guard = twinops.Guard(patched, tmp_path, audit_every=1, log=(said := []).append)
    assert guard.run(passes).ok and "linear_cross_entropy" in "".join(said)


@pytest.mark.parametrize("skip_logits", [False, True])
def test_transformers_trainer_learns_and_evaluates_the_same(skip_logits, tmp_path):
    rows = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "max_steps": 2, "optim": "sgd"}
    options |= {"learning_rate": 0.5, "use_cpu": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    results = []
    for model in pair(skip_logits=skip_logits):
        trainer = transformers.Trainer(model, transformers.TrainingArguments(tmp_path, **options), train_dataset=rows)
        loss, evaluated = trainer.train().training_loss, trainer.predict(rows)
        results.append((loss, evaluated.metrics["test_loss"], evaluated.predictions, model.state_dict()))
    assert_close(*results, atol=2e-5, rtol=1e-4)


@pytest.mark.slow
def test_trls_loss_and_metrics_are_the_same(tmp_path):
    import datasets
    import tokenizers
    import trl

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(50)}, "3"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")
    options = {"max_steps": 2, "logging_steps": 1, "use_cpu": True, "bf16": False, "save_strategy": "no"}
    rows, logs = datasets.Dataset.from_dict({"input_ids": IDS.tolist()}), []
    for model in pair("kimi_linear", skip_logits=True):
        trainer = trl.SFTTrainer(
            model, trl.SFTConfig(tmp_path, report_to=[], **options), train_dataset=rows, processing_class=tokenizer
        )
        trainer.train()
        logs.append({key: trainer.state.log_history[1][key] for key in ("loss", "entropy", "mean_token_accuracy")})
    assert_close(*logs, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_benchmark_runs_at_tiny_sizes(monkeypatch, capsys):
    from benchmarks import patched

    require_model_type("kimi_linear")
    monkeypatch.setattr("sys.argv", ["patched", "--tiny", "--alone", "--logits", "--unchecked"])
    patched.main()
    assert capsys.readouterr().out.count("gradients 0.00% apart") == 4
