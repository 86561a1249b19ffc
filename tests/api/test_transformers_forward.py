"""The transformers model computes what twinops' own does on each document alone."""

import copy
import json

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.api.exports import KINDS, documents, gradients, own_model, padded, pair, summed_loss, wrapped_model
from twinops.errors import UsageError
from twinops.integrations.transformers import RecurrentCache
from twinops.parity import ParityFailure

kinds = pytest.mark.parametrize("kind", KINDS)
lengths = st.lists(st.integers(1, 9), min_size=1, max_size=4)
FP32 = {"rtol": 1.3e-6, "atol": 1e-5}  # torch's own for fp32, in which transformers computes any loss


def marks_of(rows):
    """Each way to mark these rows of documents, which are equally long."""
    sizes = torch.tensor([len(one) for row in rows for one in row])
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)]).int()
    numbers = torch.arange(len(sizes)).repeat_interleave(sizes).view(len(rows), -1)
    return {
        "position_ids": torch.cat([torch.arange(size) for size in sizes]).view(len(rows), -1),
        "cu_seq_lens_q": offsets,
        "cu_seqlens": offsets,
        "seq_idx": numbers.int(),
        "attention_mask": numbers + 1,
    }


@kinds
@given(st.lists(st.lists(st.booleans(), min_size=8, max_size=8), min_size=1, max_size=3))
def test_padding_anywhere_is_as_if_it_were_not_there(kind, flags):
    own, model = pair(kind)
    mask, ids = torch.tensor(flags), torch.stack(documents([8] * len(flags)))
    logits = model(ids, attention_mask=mask.long()).logits
    assert logits.isfinite().all()
    for row, real, found in zip(ids, mask, logits, strict=True):
        if real.any():
            assert_close(found[real], own(row[real][None])[0])


@kinds
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_has_the_loss_and_gradients_of_its_rows(kind, side):
    (own, model), rows = pair(kind), documents([9, 1, 4])
    batch = padded(rows, side)
    loss, expected = model(**batch, labels=batch["input_ids"]).loss, summed_loss(own, rows) / 11
    assert_close(loss.double(), expected, **FP32)
    assert_close(gradients(model, loss), gradients(own, expected), **FP32)


@kinds
@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q", "cu_seqlens", "seq_idx", "attention_mask"])
@settings(max_examples=10)
@given(sizes=lengths, two_rows=st.booleans())
def test_packed_documents_are_kept_apart(kind, mark, sizes, two_rows):
    own, model = pair(kind)
    rows = [documents(sizes), documents(sizes[::-1])][: 1 + two_rows]
    ids, each = torch.stack([torch.cat(row) for row in rows]), [one for row in rows for one in row]
    found = model(ids, labels=ids, num_items_in_batch=10, **{mark: marks_of(rows)[mark]})
    assert_close(found.logits.flatten(0, 1), torch.cat([own(one[None])[0] for one in each]))
    assert_close(found.loss.double(), summed_loss(own, each) / 10, **FP32)


@kinds
@pytest.mark.parametrize("side", ["left", "right"])
def test_packed_rows_may_be_padded(kind, side):
    (own, model), rows = pair(kind), [documents([4, 1, 5]), documents([2, 3])]
    batch = padded([torch.cat(row) for row in rows], side)
    positions = padded([marks_of([row])["position_ids"][0] for row in rows], side)["input_ids"]
    logits = model(**batch, position_ids=positions).logits[batch["attention_mask"].bool()]
    assert_close(logits, torch.cat([own(one[None])[0] for row in rows for one in row]))


@kinds
def test_the_flattening_collator_with_all_its_marks(kind):
    (own, model), rows = pair(kind), documents([5, 2, 7])
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    loss = model(**collator([{"input_ids": row.tolist()} for row in rows])).loss
    assert_close(gradients(model, loss), gradients(own, summed_loss(own, rows) / 11), **FP32)


@kinds
@pytest.mark.parametrize("skip_logits", [False, True])
def test_labels(kind, skip_logits):
    (own, model), ids = pair(kind), torch.stack(documents([6, 6]))
    labels = ids.masked_fill(torch.arange(6) < 3, -100)
    total = own.loss(ids[:, :-1], labels[:, 1:])
    shifted = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    for given_labels, count in (
        ({"labels": labels}, 6),
        ({"labels": labels, "num_items_in_batch": torch.tensor(20)}, 20),
        ({"labels": labels, "logits_to_keep": 1}, 6),
        ({"labels": labels, "logits_to_keep": torch.arange(6).flip(0)}, 6),
        ({"shift_labels": shifted}, 6),
        ({"shift_labels": shifted[:, 2:], "logits_to_keep": 4}, 6),
    ):
        found = model(ids, **given_labels, skip_logits=skip_logits)
        assert (found.logits is None) == skip_logits
        assert_close(found.loss.double(), total / count, **FP32)
    assert model(ids, labels=torch.full_like(ids, -100), skip_logits=skip_logits).loss == 0


def test_a_model_may_skip_its_logits_in_training_only():
    model, ids = wrapped_model("pure", skip_logits=True), documents([6])[0][None]
    evaluated, trained = model(ids, labels=ids), model.train()(ids, labels=ids)
    assert evaluated.logits is not None and trained.logits is None
    assert_close(trained.loss.float(), evaluated.loss)


@kinds
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_reruns_each_block_to_the_same_gradients(kind, reentrant):
    model, rows, calls = wrapped_model(kind).train(), documents([5, 3]), []
    batch = {"input_ids": torch.cat(rows)[None], "position_ids": marks_of([rows])["position_ids"]}
    expected = gradients(model, model(**batch, labels=batch["input_ids"]).loss)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for block in model.model.layers:
        block.attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model, model(**batch, labels=batch["input_ids"]).loss), expected)
    assert len(calls) == 2 * len(model.model.layers)
    with pytest.raises(UsageError, match="extend the cache twice"):
        model(rows[0][None], use_cache=True)


@kinds
def test_embeddings_in_and_hidden_states_out(kind):
    (own, model), batch = pair(kind), padded(rows := documents([6, 3]), "left")
    embedded = model.get_input_embeddings()(batch["input_ids"])
    found = model(inputs_embeds=embedded, attention_mask=batch["attention_mask"], output_hidden_states=True)
    assert len(found.hidden_states) == len(own.blocks) + 1
    assert_close(found.hidden_states[0][1, 3:], embedded[1, 3:])
    assert_close(found.hidden_states[-1][1, 3:], own.model(rows[1][None])[0])
    assert_close(model(**batch, logits_to_keep=2, return_dict=False)[0], found.logits[:, -2:])
    assert_close(model(**batch, logits_to_keep=torch.tensor([3, 5])).logits, found.logits[:, [3, 5]])


@pytest.mark.usefixtures("uncompiled")
def test_the_default_ops_are_fast_and_certified(tmp_path):
    folder, rows = tmp_path / "model", documents([5, 3])
    wrapped_model("hybrid", dtype=torch.float32).save_pretrained(folder)
    model, batch = transformers.AutoModelForCausalLM.from_pretrained(folder), padded(rows, "left")
    loss = copy.deepcopy(model)(**batch, labels=batch["input_ids"], skip_logits=True, use_cache=False).loss
    assert_close(loss, summed_loss(own_model("hybrid"), rows) / 6)
    model.write_certificate(tmp_path / "certificate.json")
    certified = {call["op"] for call in json.loads((tmp_path / "certificate.json").read_text())["calls"]}
    assert certified >= {"gated_delta_rule", "causal_conv1d", "add_rms_norm", "rotary", "linear_cross_entropy"}


def test_a_wrong_kernel_is_stopped(tmp_path, monkeypatch):
    wrong = "def rotate(x, cos, sin):\n    return reference.rotary(x, cos, -sin)\n"
    (tmp_path / "backwards_rotary.py").write_text(f"from twinops import reference\n{wrong}")
    monkeypatch.syspath_prepend(tmp_path)
    model = wrapped_model("hybrid", dtype=torch.float32, ops="reference,rotary=backwards_rotary:rotate")
    with pytest.raises(ParityFailure, match="rotary"):
        model(documents([5])[0][None])


IDS = torch.arange(4)[None]
RESTARTING = torch.tensor([[0, 1, 0, 1]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ({"input_ids": None}, "either input_ids or inputs_embeds"),
        ({"input_ids": IDS[0]}, r"input_ids must have shape \[B, T\]"),
        ({"input_ids": IDS[0], "labels": IDS[0]}, r"input_ids must have shape \[B, T\]"),
        ({"input_ids": None, "inputs_embeds": torch.zeros(1, 4, 3)}, r"must have shape \[B, T, 16\]"),
        ({"labels": IDS[:, 1:]}, "labels must have the shape"),
        ({"shift_labels": IDS[:, 1:]}, "shift_labels must have shape"),
        ({"skip_logits": True}, "needs labels"),
        ({"seq_ids": RESTARTING}, "seq_idx"),
        ({"output_attentions": True}, "output_attentions=True is not supported"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, r"attention_mask must have shape \[1, 4\]"),
        ({"position_ids": torch.tensor([[0, 1, 5, 6]])}, "skip or repeat"),
        ({"position_ids": RESTARTING, "seq_idx": torch.tensor([[0, 1, 1, 1]])}, "disagree"),
        ({"position_ids": RESTARTING, "use_cache": True}, "a cache would join them"),
        ({"position_ids": RESTARTING, "past_key_values": RecurrentCache()}, "a cache would join them"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 9])}, "must rise from 0 to at most 4"),
        ({"past_key_values": transformers.DynamicCache()}, "DynamicCache cannot hold"),
    ],
)
def test_a_call_that_would_go_wrong_is_refused(call, cause):
    with pytest.raises(UsageError, match=cause):
        pair("hybrid")[1](**{"input_ids": IDS} | call)
