"""The attention ops against PyTorch's SDPA, under masks that are built here token by token. All in fp64."""

from itertools import product
from math import prod

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from twinops import fast, reference
from twinops.fast.frame_causal import library as frame_causal
from twinops.fast.sparse_attention import torch as sparse
from twinops.reference import _attention
from twinops.reference._attention_arguments import count_tiles, tiles_kept

both = pytest.mark.parametrize("ops", [reference, fast.uncompiled], ids=["reference", "fast"])
grids, tiles = st.tuples(*[st.integers(1, 7)] * 3), st.tuples(*[st.integers(2, 5)] * 3)


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    """So that small inputs take the paths that large ones do."""
    for module in (_attention, sparse, frame_causal):
        monkeypatch.setattr(module, "_SCORES_AT_ONCE", 2**14)
    monkeypatch.setattr(frame_causal, "_GOOD_ROWS", 20)
    torch.manual_seed(0)


def draw(count, tokens):
    return [torch.randn(2, tokens, 3, 5, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def sdpa(q, k, v, mask=None):
    return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), attn_mask=mask).transpose(1, 2)


def assert_same_function(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    assert_close(*((o, torch.autograd.grad(o, inputs, upstream)) for o in (ours, theirs)))


def tile_places(grid, tile):
    return [tuple(place // size for place, size in zip(at, tile, strict=True)) for at in product(*map(range, grid))]


def add_text(video_mask, text, lengths):
    video = video_mask.shape[-1]
    mask = torch.ones(2, 3, video + text, video + text, dtype=torch.bool)
    mask[..., :video, :video] = video_mask
    for sample, length in enumerate(lengths):
        mask[sample, :, video + length :] = mask[sample, :, :, video + length :] = False
    return mask


@both
@given(st.integers(1, 150), st.integers(1, 150), st.sampled_from([3, 16, 64, 70]), st.booleans())
def test_block_sparse_is_masked_sdpa(ops, queries, keys, size, as_indices):
    (q,), (k, v) = draw(1, queries), draw(2, keys)
    blocks = torch.rand(2, 3, -(-queries // size), -(-keys // size)) < 0.5
    lengths = torch.randint(size + 1, blocks.shape[-1:])
    real = torch.cat([torch.arange(size) < length for length in lengths])
    mask = (blocks.repeat_interleave(size, 2).repeat_interleave(size, 3) & real)[..., :queries, :keys]
    given = {"block_mask": blocks}
    if as_indices:
        given = {"block_mask": blocks.int().argsort(descending=True), "block_counts": blocks.sum(-1)}
    ours = ops.block_sparse_attention(q, k, v, block_size=size, key_lengths=lengths, **given)
    assert_same_function(ours, sdpa(q, k, v, mask), (q, k, v))


@both
@given(grids, tiles, st.integers(1, 5), st.sampled_from([0, 20]), st.integers(0, 20))
@example((5, 9, 6), (4, 4, 4), 3, 0, 0)
def test_vsa_is_sparse_attention_plus_gated_attention_between_means(ops, grid, tile, top_k, text, length):
    q, k, v, gate = inputs = draw(4, prod(grid) + text)
    places, lengths = tile_places(grid, tile), [min(length, text), text]
    member = torch.tensor([[place == one for place in places] for one in sorted(set(places))]).double()
    means = [torch.einsum("nt,bthd->bnhd", member / member.sum(1, True), x[:, : prod(grid)]) for x in (q, k, v)]
    best = torch.einsum("bnhd,bmhd->bhnm", *means[:2]).topk(min(top_k, len(member))).indices
    chosen = torch.zeros(2, 3, len(member), len(member)).double().scatter(-1, best, 1.0)
    fine = sdpa(q, k, v, add_text(member.T @ chosen @ member > 0, text, lengths))
    coarse = torch.einsum("nt,bnhd->bthd", torch.nn.functional.pad(member, (0, text)), sdpa(*means))

    options = {"grid": grid, "tile": tile, "top_k": top_k, "text_lengths": torch.tensor(lengths) if text else None}
    assert torch.equal(ops.select_tiles(q, k, **options), best.sort().values)
    assert_same_function(ops.video_sparse_attention(*inputs, **options), fine + gate * coarse, inputs)


@both
@given(grids)
def test_keeping_every_tile_is_dense_attention(ops, grid):
    q, k, v = draw(3, prod(grid))
    dense = sdpa(q, k, v)
    assert_close(ops.video_sparse_attention(q, k, v, 0 * q, grid=grid, sparsity=0), dense)
    assert_close(ops.sliding_tile_attention(q, k, v, grid=grid, window=(5, 5, 5), tile=(2, 2, 2)), dense)
    assert_close(ops.block_sparse_attention(q, k, v, torch.ones(1, 1, 1, 1).bool(), block_size=prod(grid)), dense)


@both
def test_no_gate_is_a_gate_of_ones_and_a_selection_takes_the_place_of_sparsity(ops):
    (q, k, v), options = draw(3, 5 * 6 * 7), {"grid": (5, 6, 7), "sparsity": 0.5}
    selection = ops.select_tiles(q, k, grid=(5, 6, 7), top_k=1)
    expected = ops.video_sparse_attention(q, k, v, torch.ones_like(q), grid=(5, 6, 7), top_k=1)
    assert_close(ops.video_sparse_attention(q, k, v, selection=selection.int(), **options), expected)


@both
def test_padding_may_hold_anything(ops):
    inputs, options = draw(4, 30), {"grid": (2, 3, 4), "top_k": 1, "text_lengths": torch.tensor([2, 2])}
    poisoned = [x.index_fill(1, torch.arange(26, 30), torch.nan) for x in inputs]
    assert_same_function(*(ops.video_sparse_attention(*x, **options) for x in (poisoned, inputs)), inputs)


@pytest.mark.parametrize(
    ("grid", "kept"),
    [((16, 28, 52), (73, 37)), ((20, 28, 52), (91, 46)), ((21, 30, 52), (125, 63)), ((21, 45, 80), (288, 144))],
)
def test_as_many_tiles_are_kept_as_in_fastvideo(grid, kept):
    assert tuple(tiles_kept(count_tiles(grid, (4, 4, 4)), sparsity, None) for sparsity in (0.8, 0.9)) == kept


@both
def test_the_count_of_tiles_comes_from_the_padded_grid_and_ties_go_to_the_lower_number(ops):
    zeros = torch.zeros(1, 5 * 32 * 32, 1, 4)
    for sparsity, kept in ((0.75, 32), (1, 1), (0, 128)):
        selection = ops.select_tiles(zeros, zeros, grid=(5, 32, 32), sparsity=sparsity)
        assert selection.tolist() == [[[list(range(kept))] * 128]]
    assert (tiles_kept(520, 30 * 0.03, None), tiles_kept(520, 0.9, None)) == (53, 52)


def window_around(place, count, size):
    """The run of tiles nearest to `place` that is as long as the window, or the whole axis."""
    length = min(count, size // 2 * 2 + 1)
    return min(
        (range(first, first + length) for first in range(count - length + 1)),
        key=lambda run: abs(run[length // 2] - place),
    )


@both
@given(
    grids, st.tuples(*[st.integers(1, 3)] * 3), st.lists(st.tuples(*[st.integers(1, 5)] * 3), min_size=3, max_size=3)
)
def test_sliding_tiles_are_masked_sdpa(ops, grid, tile, windows):
    inputs, places = draw(3, prod(grid) + 9), torch.tensor(tile_places(grid, tile))
    mask = torch.ones(3, len(places), len(places), dtype=torch.bool)
    for head, axis in product(range(3), range(3)):
        at, count = places[:, axis], int(places[:, axis].max()) + 1
        runs = [window_around(place, count, windows[head][axis]) for place in range(count)]
        mask[head] &= torch.tensor([[key in run for key in range(count)] for run in runs])[at][:, at]
    ours = ops.sliding_tile_attention(*inputs, grid=grid, window=windows, tile=tile, text_lengths=torch.tensor([9, 4]))
    assert_same_function(ours, sdpa(*inputs, add_text(mask, 9, [9, 4])), inputs)


@both
@given(st.integers(1, 6), st.integers(1, 90))
def test_each_frame_attends_to_the_video_so_far(ops, frames, frame):
    q, k, v = inputs = draw(3, frames * frame)
    ends = range(frame, frames * frame + 1, frame)
    by_frame = torch.cat([sdpa(q[:, end - frame : end], k[:, :end], v[:, :end]) for end in ends], dim=1)
    assert_close(sdpa(q, k, v, reference.frame_causal_mask(frames * frame, frame)), by_frame)
    assert_same_function(ops.frame_causal_attention(q, k, v, tokens_per_frame=frame), by_frame, inputs)


@both
@given(st.integers(1, 70), st.integers(1, 70), st.none() | st.tuples(*[st.booleans()] * 3))
@example(70, 70, (True, True, True))
def test_dense_attention_under_any_broadcast_mask(ops, queries, keys, full_axes):
    inputs, mask = draw(1, queries) + draw(2, keys), None
    if full_axes is not None:
        scores = torch.rand(*(size if full else 1 for size, full in zip((2, 3, queries), full_axes, strict=True)), keys)
        mask = scores >= scores.median(-1, keepdim=True).values
    assert_same_function(ops.dense_attention(*inputs, mask), sdpa(*inputs, mask), inputs)


@both
@pytest.mark.parametrize("tokens", [1, 70])
def test_causal_dense_attention(ops, tokens):
    inputs, mask = draw(3, tokens), torch.ones(tokens, tokens, dtype=torch.bool).tril()
    assert_same_function(ops.dense_attention(*inputs, causal=True), sdpa(*inputs, mask), inputs)


def test_the_dense_reference_refuses_a_query_with_no_key():
    with pytest.raises(ValueError, match="every query see a key"):
        reference.dense_attention(*draw(3, 4), torch.ones(1, 1, 4, 4, dtype=torch.bool).tril(-1))
