"""The transformers model's cache and `generate`, against twinops' own sampling and against calls with no cache."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.api.exports import KINDS, documents, own_model, padded, pair, wrapped_model
from twinops import models
from twinops.errors import UsageError
from twinops.integrations.transformers import RecurrentCache

kinds = pytest.mark.parametrize("kind", KINDS)
ENDLESS = {"eos_token_id": None, "pad_token_id": 0}


def greedy(own, row, count):
    return models.generate(own, row.tolist(), max_new_tokens=count, temperature=0)


@kinds
@given(
    flags=st.lists(st.lists(st.booleans(), min_size=12, max_size=12), min_size=1, max_size=3),
    cuts=st.sets(st.integers(1, 11), max_size=4),
)
@torch.no_grad()
def test_a_cache_takes_any_chunks_with_any_padding(kind, flags, cuts):
    own, model = pair(kind)
    mask, ids, cache = torch.tensor(flags), torch.stack(documents([12] * len(flags))), RecurrentCache()
    chunks = [
        model(ids[:, start:end], attention_mask=mask[:, :end].long(), past_key_values=cache).logits
        for start, end in zip([0, *sorted(cuts)], [*sorted(cuts), 12], strict=True)
    ]
    assert cache.get_seq_length() == 12
    for row, real, found in zip(ids, mask, torch.cat(chunks, 1), strict=True):
        if real.any():
            assert_close(found[real], own(row[real][None])[0])


@kinds
@pytest.mark.parametrize(
    ("side", "options"),
    [("left", {}), ("right", {}), ("left", {"use_cache": False}), ("left", {"prefill_chunk_size": 3})],
)
def test_greedy_rows_of_a_batch_are_twinops_own_samples(kind, side, options):
    (own, model), rows = pair(kind), documents([8, 1, 4])
    found = model.generate(**padded(rows, side), max_new_tokens=7, **ENDLESS, **options)
    assert found[:, 8:].tolist() == [greedy(own, row, 7) for row in rows]


@pytest.mark.usefixtures("uncompiled")
def test_greedy_on_the_fast_ops():
    model, rows = wrapped_model("hybrid", dtype=torch.float32, ops="fast"), documents([5, 2])
    found = model.generate(**padded(rows, "left"), max_new_tokens=4, **ENDLESS)
    assert found[:, 5:].tolist() == [greedy(own_model("hybrid"), row, 4) for row in rows]


@kinds
def test_beams_have_the_scores_of_their_own_tokens(kind):
    (own, model), rows = pair(kind), documents([6, 2])
    options = {"max_new_tokens": 6, "num_beams": 4, "num_return_sequences": 4, "length_penalty": 0.0, **ENDLESS}
    found = model.generate(**padded(rows, "left"), return_dict_in_generate=True, output_scores=True, **options)
    assert (found.beam_indices.diff() != 0).any(), "no beam changed its row, so the cache was never reordered"
    assert torch.equal(found.sequences, model.generate(**padded(rows, "left"), use_cache=False, **options))
    for beam, (new, score) in enumerate(zip(found.sequences[:, 6:], found.sequences_scores, strict=True)):
        logits = own(torch.cat([rows[beam // 4], new])[None])[0, -7:-1]
        assert_close(score, logits.log_softmax(-1).gather(1, new[:, None]).sum().float())


@kinds
def test_several_samples_of_each_prompt(kind):
    model, found = pair(kind)[1], []
    for use_cache in (True, False):
        torch.manual_seed(0)
        options = {"do_sample": True, "num_return_sequences": 3, "use_cache": use_cache, **ENDLESS}
        found.append(model.generate(**padded(documents([5, 2]), "left"), max_new_tokens=5, **options))
    assert torch.equal(*found) and len(found[0].unique(dim=0)) == 6


@kinds
def test_a_conversation_goes_on_from_its_cache(kind):
    (own, model), (prompt, reply), cache = pair(kind), documents([5, 3]), RecurrentCache()
    first = model.generate(prompt[None], past_key_values=cache, max_new_tokens=3, **ENDLESS)
    so_far, read = torch.cat([first[0], reply]), []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0].shape[1])):
        for _ in range(2):
            found = model.generate(so_far[None], past_key_values=copy.deepcopy(cache), max_new_tokens=2, **ENDLESS)
            assert found[0, 11:].tolist() == greedy(own, so_far, 2)
    assert read == [4, 1, 4, 1]


@kinds
def test_generate_from_embeddings_stops_at_the_end_token(kind):
    (own, model), (row,) = pair(kind), documents([5])
    expected = greedy(own, row, 4)
    embedded = model.get_input_embeddings()(row[None])
    found = model.generate(inputs_embeds=embedded, max_new_tokens=9, eos_token_id=expected[-1], pad_token_id=0)
    assert found[0].tolist() == expected[: expected.index(expected[-1]) + 1]


@torch.no_grad()
def test_a_returned_cache_can_be_repeated_and_survives_a_refused_call():
    (own, model), rows = pair("hybrid"), documents([5, 2])
    cache, new = model(**padded(rows, "left")).past_key_values, torch.arange(4)[:, None]
    with pytest.raises(UsageError, match="the cache has 2 rows and the call has 4"):
        model(new, past_key_values=cache)
    cache.batch_repeat_interleave(2)
    for call, cause in (
        ({"attention_mask": torch.ones(4, 6)}, "other tokens as padding"),
        ({"shift_labels": new.T}, "shift_labels must have shape"),
    ):
        with pytest.raises(UsageError, match=cause):
            model(new, past_key_values=cache, **call)
    with pytest.raises(UsageError, match="cannot be cropped"):
        cache.crop(3)
    expected = [own(torch.cat([rows[n // 2], new[n]])[None])[0, -1:] for n in range(4)]
    assert_close(model(new, past_key_values=cache).logits, torch.stack(expected))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"prompt_lookup_num_tokens": 2}, "assisted .* not supported"),
        ({"cache_implementation": "static"}, "cache of its own"),
    ],
)
def test_decoding_that_needs_another_cache_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):  # some versions of transformers refuse first
        pair("pure")[1].generate(torch.arange(4)[None], max_new_tokens=2, **ENDLESS, **options)
