"""In a patched hybrid, a packed document gives what it gives alone, or the call is refused."""

import copy
import inspect

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import assert_close

import twinops
from tests.api.language_models import (
    HYBRID,
    HYBRIDS,
    IDS,
    KIMI,
    OTHER_HYBRIDS,
    SIZES,
    assert_same_gradients,
    language_model,
    shaken,
)
from twinops.errors import UsageError
from twinops.patching.marks import Marks

pytestmark = pytest.mark.usefixtures("uncompiled")


def pair(name, **changes):
    own = language_model(name, **changes).eval()
    twinops.patch(patched := copy.deepcopy(own), ops="reference", log=None)
    return own, patched


@pytest.fixture(scope="module")
def qwen():
    return pair("qwen3_5_text")


def marks_of(rows):
    """Every way to mark rows of documents of these lengths."""
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    documents = (positions == 0).cumsum(1)
    offsets = torch.tensor([0, *(length for row in rows for length in row)]).cumsum(0).int()
    sees = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
    return {
        "position_ids": {"position_ids": positions},
        "positions from 2": {"position_ids": positions + 2},
        "positions and a mask of ones": {"position_ids": positions, "attention_mask": torch.ones_like(positions)},
        "cu_seq_lens_q": {"cu_seq_lens_q": offsets},
        "cu_seq_lens_k": {"cu_seq_lens_k": offsets},
        "cu_seqlens": {"cu_seqlens": offsets},
        "offsets and positions that run on": {"cu_seq_lens_q": offsets, "position_ids": torch.arange(11)[None]},
        "seq_idx": {"seq_idx": documents.int() - 1},
        "a numbered mask": {"attention_mask": documents},
        "a square mask": {"attention_mask": sees},
        "an additive mask": {"attention_mask": torch.where(sees, 0, torch.finfo().min)},
        "all": {"position_ids": positions, "cu_seq_lens_q": offsets, "seq_idx": documents.int(), "use_cache": False},
    }


def apart(own, rows):
    parts = [[own(part[None], use_cache=False).logits[0] for part in IDS[n].split(row)] for n, row in enumerate(rows)]
    return torch.stack([torch.cat(row) for row in parts])


def takes_offsets(name="qwen3_5"):
    module = getattr(getattr(transformers.models, name), f"modeling_{name}")
    if name in ("kimi_linear", "bailing_hybrid", "glm5_next"):
        return hasattr(module, "create_causal_mask") or hasattr(module, "create_compression_mask")
    if name == "qwen4_exp":  # its n-gram layer
        return 'kwargs.get("seq_idx")' in inspect.getsource(module)
    return 'kwargs.get("cu_seq_lens_q")' in (code := inspect.getsource(module)) or 'pop("cu_seq_lens_q"' in code


def assert_apart_or_too_old(run, wanted, name="qwen3_5"):
    if takes_offsets(name):
        assert_close(run(), wanted, atol=2e-5, rtol=1e-4)
    else:
        with pytest.raises(UsageError, match="upgrade transformers"):
            run()


@pytest.mark.parametrize("rows", [[[4, 1, 6]], [[4, 7], [11]]], ids=["one row", "two rows"])
@pytest.mark.parametrize("mark", marks_of([[11]]))
def test_any_mark_keeps_documents_apart(qwen, mark, rows):
    own, patched = qwen
    assert_apart_or_too_old(lambda: patched(IDS[: len(rows)], **marks_of(rows)[mark]).logits, apart(own, rows))


@given(st.lists(st.sets(st.integers(1, 10), min_size=1, max_size=3), min_size=1, max_size=2), st.data())
def test_documents_of_any_lengths_stay_apart(qwen, cuts, data):
    own, patched = qwen
    rows = [torch.tensor([0, *sorted(row), 11]).diff().tolist() for row in cuts]
    marks = data.draw(st.sampled_from(list(marks_of(rows).values())))
    with torch.no_grad():
        assert_apart_or_too_old(lambda: patched(IDS[: len(rows)], **marks).logits, apart(own, rows))


@pytest.mark.parametrize("name", ["qwen3_next", "qwen3_5_moe_text", *OTHER_HYBRIDS, *KIMI])
@pytest.mark.parametrize(("mark", "rows"), [("position_ids", [[4, 7]]), ("seq_idx", [[5, 6], [3, 8]])])
def test_each_hybrid_keeps_documents_apart(name, mark, rows):
    own, patched = pair(name)
    if name.startswith(("qwen4", "glm5")) and len(rows) > 1:
        with pytest.raises(UsageError, match=r"takes packed documents in one row|upgrade transformers"):
            patched(IDS, **marks_of(rows)[mark])
        return
    marks, family = marks_of(rows)[mark], name.removesuffix("_text")
    assert_apart_or_too_old(lambda: patched(IDS[: len(rows)], **marks).logits, apart(own, rows), family)


@pytest.mark.parametrize("name", HYBRIDS)
def test_each_hybrid_learns_from_packed_documents_as_from_separate_ones(name):
    own, patched = pair(name)
    # The last two are longer than any window, and than what an indexer keeps.
    documents = torch.randint(3, 50, (45,), generator=torch.Generator().manual_seed(0)).split([2, 1, 19, 23])
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": one.tolist()} for one in documents])

    def loss(model):
        if model is patched:
            return model(**batch).loss
        return sum(model(one[None], labels=one[None], num_items_in_batch=41).loss for one in documents)

    if takes_offsets(name.removesuffix("_text")):
        assert_same_gradients(patched, own, loss)
    else:
        with pytest.raises(UsageError, match="upgrade transformers"):
            loss(patched)


@pytest.mark.parametrize("cause", ["takes no offsets", "keeps a kernel of its own"])
def test_a_convolution_outside_the_mixers_refuses_packed_documents(cause):
    class Local(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1d = torch.nn.Conv1d(32, 32, 3, padding=2)

        def forward(self, x):
            return self.conv1d(x.mT)[..., :-2].mT

    class WithKeywords(Local):
        def forward(self, x, **marks):
            return super().forward(x, **marks)

    model = language_model("kimi_linear")
    model.model.layers[0].mlp = Local() if cause == "takes no offsets" else WithKeywords()
    before = model(IDS).logits
    twinops.patch(model, ops="reference", log=None)
    assert_close(model(IDS).logits, before, atol=2e-5, rtol=1e-4)
    with pytest.raises(UsageError, match=rf"layers\.0\.mlp {cause}"):
        model(IDS[:1], **marks_of([[4, 7]])["position_ids"])


@pytest.mark.parametrize("lengths", [[4, 7], [11]])
@pytest.mark.parametrize("options", [{}, {"return_seq_idx": True}, {"return_flash_attn_kwargs": True}])
def test_the_collators_batches_give_the_gradients_of_separate_documents(options, lengths):
    own, patched = pair("qwen3_5_text")
    documents = IDS[0].split(lengths)
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": one.tolist()} for one in documents])
    loss = sum(own(one[None], labels=one[None]).loss * (len(one) - 1) for one in documents) / (11 - len(lengths))
    patched.train().gradient_checkpointing_enable()

    def run():
        return torch.autograd.grad(patched(**batch).loss, patched.get_input_embeddings().weight)

    wanted = torch.autograd.grad(loss, own.get_input_embeddings().weight)
    assert_apart_or_too_old(run, wanted) if len(lengths) > 1 else assert_close(run(), wanted, atol=2e-5, rtol=1e-4)


def test_packed_rows_may_be_padded_on_either_side(qwen):
    own, patched = qwen
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 0, 0, 0], [1, 1, 0, 1, 2, 0, 1, 2, 3, 4, 5]])
    real = torch.tensor([[1] * 8 + [0] * 3, [0] * 2 + [1] * 9])
    wanted = apart(own, [[4, 4, 3], [2, 3, 6]])[real == 1]
    assert_apart_or_too_old(lambda: patched(IDS, real, positions).logits[real == 1], wanted)


@pytest.mark.parametrize("mark", ["position_ids", "cu_seq_lens_q", "seq_idx", "a numbered mask", "a square mask"])
def test_padding_between_documents_does_not_hide_a_mark(qwen, mark):
    own, patched = qwen
    real = torch.tensor([[1] * 4 + [0] * 2 + [1] * 5])  # two left-padded documents, joined
    call = {"attention_mask": real} | marks_of([[4, 7]])[mark]
    call["attention_mask"] = call["attention_mask"] * real.bool()
    wanted = apart(own, [[4, 2, 5]])[real == 1]
    assert_apart_or_too_old(lambda: patched(IDS[:1], **call).logits[real == 1], wanted)


def test_a_mask_for_flex_attention_marks_documents():
    documents = torch.tensor([[0] * 4 + [1] * 7, [0] * 11])
    mask = create_block_mask(lambda b, _, q, k: (documents[b, q] == documents[b, k]) & (k <= q), 2, 1, 11, 11, "cpu")
    marks = Marks(None, {"attention_mask": mask}, IDS)
    assert marks.real.all() and marks.starts["attention_mask"].equal(documents.diff() != 0)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"cache_implementation": "static"}])
def test_generating_from_padded_prompts_is_not_taken_for_packing(qwen, options):
    own, patched = qwen
    call = {"attention_mask": torch.tensor([[0] * 3 + [1] * 8, [1] * 11]), "max_new_tokens": 3} | options
    try:
        wanted = own.generate(IDS, **call)
    except KeyError:
        if Version(transformers.__version__) >= Version("5.27"):
            raise
        pytest.skip(f"transformers {transformers.__version__} has no static cache for its own Qwen3.5")
    assert patched.generate(IDS, **call).equal(wanted)


def test_padding_gaps_and_pictures_are_not_taken_for_documents(qwen):
    own, patched = qwen
    real = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1, 1, 0, 0]] * 2)
    picture = torch.tensor([[0, 1, 2, 2, 2, 2], [0, 1, 2, 2, 3, 3], [0, 1, 2, 3, 2, 3]])
    picture = torch.cat([picture, torch.arange(4, 9).expand(3, -1)], 1)[:, None].expand(-1, 2, -1)
    for call in (
        {"attention_mask": real, "position_ids": (real.cumsum(1) - 1).masked_fill(real == 0, 1)},
        {"position_ids": 3 * torch.arange(11)[None]},
        {"position_ids": picture},
        {"position_ids": torch.arange(11)[None] // 2},
        {"position_ids": torch.tensor([[0, 1, 2, 2, 2, 3, 4, 5, 6, 7, 8]])},
        {
            "attention_mask": real.bool()[:, None, None].expand(-1, 1, 11, -1).tril(),
            "position_ids": (real.cumsum(1) - 1).masked_fill(real == 0, 1),
        },
    ):
        assert_close(patched(IDS, **call).logits, own(IDS, **call).logits, atol=2e-5, rtol=1e-4)


def test_a_model_for_text_and_pictures_keeps_documents_apart():
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=SIZES | HYBRID, vision_config=vision)
    own = shaken(transformers.Qwen3_5ForConditionalGeneration(config)).eval()
    twinops.patch(patched := copy.deepcopy(own), ops="reference", log=None)
    positions = marks_of([[4, 7]])["position_ids"]["position_ids"]
    for axes in (positions, positions.expand(3, -1, -1), positions.expand(4, -1, -1)):
        assert_apart_or_too_old(lambda axes=axes: patched(IDS[:1], position_ids=axes).logits, apart(own, [[4, 7]]))


@pytest.mark.parametrize("mark", marks_of([[11]]))
def test_the_marks_of_one_document_change_nothing(qwen, mark):
    own, patched = qwen
    assert_close(patched(IDS[:1], **marks_of([[11]])[mark]).logits, apart(own, [[11]]), atol=2e-5, rtol=1e-4)


def test_what_would_leak_is_refused(qwen):
    own, patched = qwen
    marks, other = marks_of([[4, 7]]), marks_of([[5, 6]])
    branches = marks["a square mask"]["attention_mask"].clone()
    branches[..., 0] = True
    gaps = {"attention_mask": torch.arange(11)[None] != 6}, {"position_ids": 2 * torch.arange(11)[None]}
    for call, cause in (
        (marks["position_ids"] | {"use_cache": True}, "a cache would join them"),
        (marks["position_ids"] | other["seq_idx"], "seq_idx and position_ids disagree"),
        (marks["seq_idx"] | marks_of([[11]])["a square mask"], "attention_mask does not keep them apart"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, 12])}, "must rise from 0 to at most 11"),
        (marks["a square mask"] | {"past_key_values": transformers.DynamicCache(config=own.config)}, "a cache would"),
        ({"attention_mask": branches}, "branches that share earlier tokens"),
        (marks["seq_idx"] | gaps[0], "padding inside a packed document|upgrade transformers"),
        (marks["seq_idx"] | gaps[1], "skip or repeat inside a packed document|upgrade transformers"),
        ({"seq_idx": [[0] * 11]}, "seq_idx must be a tensor"),
        ({"cu_seq_lens_q": [0, 4, 11]}, "cu_seq_lens_q must be a tensor"),
    ):
        with pytest.raises(UsageError, match=cause):
            patched(IDS[:1], **call)


@pytest.mark.parametrize(
    ("name", "leave"), [("kimi_linear", "kimi_delta_attention"), ("qwen3_5_text", "gated_delta_rule")]
)
def test_a_layer_that_keeps_its_own_scan_refuses_packed_documents(name, leave):
    twinops.patch(model := language_model(name), ops="reference", leave=leave, log=None)
    with pytest.raises(UsageError, match=r"layers\.0\.\w+ (keeps a kernel of its own|takes no offsets)"):
        model(IDS[:1], **marks_of([[4, 7]])["position_ids"])


@pytest.mark.slow
def test_compiled_whole_it_takes_offsets_and_refuses_other_marks(qwen):
    own, patched = qwen
    twinops.patch(patched := copy.deepcopy(own), log=None)
    marks, compiled = marks_of([[4, 7]]), torch.compile(patched, backend="eager", fullgraph=takes_offsets())

    def run():
        patched(IDS[:1], **marks["cu_seq_lens_q"]), patched(IDS[:1], use_cache=False)  # certifies
        return compiled(IDS[:1], **marks["cu_seq_lens_q"]).logits

    assert_apart_or_too_old(run, apart(own, [[4, 7]]))
    with pytest.raises(RuntimeError, match="packed documents need cu_seq_lens_q"):
        compiled(IDS[:1], **marks["position_ids"], use_cache=False)
