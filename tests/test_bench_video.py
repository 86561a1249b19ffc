"""Wan's peer in `twinops bench` does our work. Our reference stands in for FastVideo's kernel, under its interface."""

import sys
from dataclasses import replace
from math import prod
from types import SimpleNamespace

import pytest
import torch

from tests.train.video.helpers import assert_near
from tests.train.video.pipelines import perturbed
from twinops import reference
from twinops.bench import video
from twinops.bench.measure import OURS
from twinops.bench.workloads import VARIANTS, WORKLOADS
from twinops.models.video.base import ZeroInitLinear

GRID = (5, 4, 6)  # four tiles, of four sizes
SMALL = ("model.num_layers=2", "model.num_attention_heads=2", "model.attention_head_dim=16", "model.ffn_dim=48")
SMALL += ("model.text_dim=16", "data.frames=17", "data.height=64", "data.width=96", "attention.sparsity=0.5")
SMALL += ("ops=reference", "device=cpu", "flow.caption_dropout=0")


def build_vsa_metadata(grid, tile, device):
    boxes = [torch.arange(prod(grid)).view(grid)]
    for axis, size in enumerate(tile):
        boxes = [part for box in boxes for part in box.split(size, axis)]
    return {
        "reverse_tile_partition_indices": torch.cat([box.flatten() for box in boxes]).argsort(),
        "non_pad_index": torch.cat([64 * number + torch.arange(box.numel()) for number, box in enumerate(boxes)]),
        "variable_block_sizes": torch.tensor([box.numel() for box in boxes], dtype=torch.int32),
    }


def video_sparse_attn(q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, compress_attn_weight):
    assert q.shape[2] == 64 * len(variable_block_sizes) and q.is_contiguous() and q.dtype == k.dtype == v.dtype
    facts = build_vsa_metadata(GRID, block_size, q.device)
    slot = facts["non_pad_index"][facts["reverse_tile_partition_indices"]]
    inputs = (x[:, :, slot].transpose(1, 2) for x in (q, k, v, compress_attn_weight))
    o = reference.video_sparse_attention(*inputs, grid=GRID, sparsity=1 - topk / len(variable_block_sizes))
    return torch.zeros_like(q).index_copy(2, slot, o.transpose(1, 2))


@pytest.fixture(params=["force_eager", pytest.param("default", marks=pytest.mark.slow)])
def small(request, monkeypatch):
    """Return a function that builds a workload at small sizes, with gates that are not zero."""
    library = SimpleNamespace(build_vsa_metadata=build_vsa_metadata, video_sparse_attn=video_sparse_attn)
    monkeypatch.setitem(sys.modules, "fastvideo_kernel", library)
    monkeypatch.setenv("FASTVIDEO_VSA_TRITON", "1")
    monkeypatch.setattr(video, "release_memory", int)
    monkeypatch.setattr(ZeroInitLinear, "reset_parameters", torch.nn.Linear.reset_parameters)

    def build(name, contender, *more):
        assert name not in WORKLOADS
        return replace(VARIANTS[name], assignments=(*VARIANTS[name].assignments, *SMALL, *more)).build(contender).run

    with torch.compiler.set_stance(request.param):
        yield build


@pytest.mark.parametrize("name", ["sample-wan-1.3b-dmd", "sample-wan-1.3b-guided"])
def test_the_peer_samples_our_clip(small, name):
    ours, theirs = (small(name, contender)() for contender in (OURS, video.PEER))
    assert_near(theirs, ours, bound=1e-5)


FROM_A_FRAME = ("data.height=128", "data.width=192", "flow.first_frame=1")


@pytest.mark.parametrize(
    "small, name, more",
    [
        ("force_eager", "step-wan-1.3b", ()),
        pytest.param("default", "step-wan-1.3b", (), marks=pytest.mark.slow),
        pytest.param("force_eager", "step-wan22-5b", FROM_A_FRAME, marks=pytest.mark.slow),
    ],
    indirect=["small"],
)
def test_the_peer_has_our_loss_and_gradients(name, more, small, monkeypatch):
    theirs, trainers, make = small(name, video.PEER, *more), [], video.Trainer
    perturbed(theirs.model)  # a LoRA starts at zero
    monkeypatch.setattr(video, "Trainer", lambda *args, log: trainers.append(make(*args)) or trainers[0])
    ours = small(name, OURS, *more)
    model = trainers[0].recipe.model
    peers = {name.replace("attn1.to_gate", "to_gate"): x for name, x in theirs.model.model.named_parameters()}
    model.load_state_dict(peers)
    [loss], their_loss = trainers[0].accumulate_gradients(), theirs._loss()
    their_loss.backward()
    floor = 1e-6 * max(x.grad.norm() for x in model.parameters() if x.requires_grad)
    for key, x in model.named_parameters():
        assert peers[key].requires_grad == x.requires_grad, key
        assert not x.requires_grad or (peers[key].grad - x.grad).norm() <= 1e-4 * x.grad.norm() + floor, key
    assert ours() == pytest.approx(loss.item()) == theirs()
    assert theirs() < their_loss


@pytest.mark.parametrize("small", ["force_eager"], indirect=True)
@pytest.mark.parametrize(("gib", "kept"), [(11.5, 0), (13, 1), (80, 2)])
def test_under_a_budget_the_peer_keeps_as_many_blocks_as_fit(small, monkeypatch, gib, kept):
    peer = small("step-wan-1.3b", video.PEER)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: (5 + 2 * peer.model.kept) * 2**30)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: (10 + 2 * peer.model.kept) * 2**30)
    peer.fit(gib)
    assert peer.model.kept == kept
