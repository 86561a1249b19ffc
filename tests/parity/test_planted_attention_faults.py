"""Faults that sparse attention kernels have shipped with, and their like. The sweep must catch each in bf16."""

import re
from math import prod

import pytest
import torch

from twinops import fast
from twinops.parity import SPECS, judge
from twinops.parity.plan import families

CPU, good = torch.device("cpu"), fast.uncompiled


def flash(*, prescales_k=False, delta_from_rounded_o=False, unmasked_dq=False):
    """Block-sparse attention whose backward makes P again from the log-sum, as kernels do. Sound by default."""

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, mask, real):
            scores = (q.float() @ k.float().mT * q.shape[-1] ** -0.5).masked_fill(~(mask & real), -torch.inf)
            o = scores.softmax(-1) @ v.float()
            ctx.save_for_backward(q, k * real[:, None], v, mask, real, o, scores.double().logsumexp(-1, True))
            return o.to(q.dtype)

        @staticmethod
        def backward(ctx, do):
            q, k, v, mask, real, o, lse = ctx.saved_tensors
            scale, dtype = q.shape[-1] ** -0.5, q.dtype
            scores = q.float() @ (k * scale).float().mT if prescales_k else q.float() @ k.float().mT * scale
            p = (scores - lse).float().exp().masked_fill(~mask, 0)
            delta = (do.float() * (o.to(dtype) if delta_from_rounded_o else o)).sum(-1, True)
            ds = p * (do.float() @ v.float().mT - delta) * scale
            dq = (ds if unmasked_dq else ds.masked_fill(~real, 0)) @ k.float()
            dk, dv = (a.masked_fill(~real, 0).mT @ b.float() for a, b in ((ds, q), (p, do)))
            return dq.to(dtype), dk.to(dtype), dv.to(dtype), None, None

    def attention(q, k, v, block_mask, block_size, key_lengths=None):
        query, key = torch.arange(q.shape[1]), torch.arange(k.shape[1])
        real = key % block_size < (block_size if key_lengths is None else key_lengths[key // block_size])
        mask = block_mask[:, :, query // block_size][..., key // block_size]
        return Attention.apply(*(x.transpose(1, 2) for x in (q, k, v)), mask, real).transpose(1, 2)

    return attention


def one_count_for_all_rows(block_mask, **rest):
    return good.block_sparse_attention(block_mask=block_mask & (block_mask.cumsum(-1) <= 2), **rest)


def first_heads_mask(block_mask, **rest):
    return good.block_sparse_attention(block_mask=block_mask[:, :1], **rest)


def counts_tokens_for_tiles(sparsity, grid, **rest):
    return good.video_sparse_attention(top_k=round((1 - sparsity) * prod(grid) / 64 + 0.5), grid=grid, **rest)


def coarse_branch_forgets(name):
    def attention(gate, **call):
        call |= {key: call[key].float() for key in "qkv"}
        detached = call | {name: call[name].detach()}
        coarse = good.video_sparse_attention(gate=gate, **detached) - good.video_sparse_attention(
            gate=0 * gate, **detached
        )
        return (good.video_sparse_attention(gate=0 * gate, **call) + coarse).to(gate.dtype)

    return attention


def first_samples_text(text_lengths, **rest):
    return good.video_sparse_attention(text_lengths=text_lengths[:1].expand(len(text_lengths)), **rest)


def ties_go_to_the_higher_number(q, k, **rest):
    selection = good.select_tiles(q, k, **rest)
    return selection if q.any() else selection.shape[2] - 1 - selection.flip(-1)


def last_tile_is_off_by_one(**call):
    selection = good.select_tiles(**call)
    selection[-1, -1, -1, -1] -= 1
    return selection


def window_a_little_wide(window, **rest):
    return good.sliding_tile_attention(window=(*window[:2], window[2] + 1), **rest)


def sees_the_next_frame(tokens_per_frame, **rest):
    return good.frame_causal_attention(tokens_per_frame=3 * tokens_per_frame, **rest)


PLANTED = [
    ("block_sparse_attention", "3 of 8 blocks: .* 16", flash(prescales_k=True), "dq "),
    ("block_sparse_attention", "3 of 8 blocks: .* 16", flash(delta_from_rounded_o=True), "dq "),
    ("block_sparse_attention", "short key blocks: logits", flash(unmasked_dq=True), "dq .* not finite"),
    ("block_sparse_attention", "rows keep", one_count_for_all_rows, "o "),
    ("block_sparse_attention", "each sample and head", first_heads_mask, "o "),
    ("video_sparse_attention", "5x5x5", counts_tokens_for_tiles, "o "),
    *(("video_sparse_attention", "whole grids: several", coarse_branch_forgets(name), f"d{name} ") for name in "qkv"),
    ("video_sparse_attention", "text of every", first_samples_text, "o "),
    ("select_tiles", "tied", ties_go_to_the_higher_number, "selection "),
    ("select_tiles", "5x32x32", last_tile_is_off_by_one, "selection "),
    ("sliding_tile_attention", "window of 3", window_a_little_wide, "o "),
    ("frame_causal_attention", "causal", sees_the_next_frame, "o "),
]


def verdict(op, pattern, function):
    cases = (case for family in families([op], [torch.bfloat16]) for case in family.cases)
    return judge(SPECS[op], next(case for case in cases if re.search(pattern, case.name)), function, CPU)


@pytest.mark.parametrize(("op", "pattern", "faulty", "reason"), PLANTED)
def test_the_sweep_catches(op, pattern, faulty, reason):
    caught = verdict(op, pattern, faulty)
    assert caught.status == "fail" and re.match(reason, caught.reason), caught.reason


@pytest.mark.parametrize("pattern", ["3 of 8 blocks: .* 16", "short key blocks: logits"])
def test_the_same_code_passes_without_its_faults(pattern):
    assert verdict("block_sparse_attention", pattern, flash()).status == "pass"
