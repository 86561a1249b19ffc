import pytest
import torch

from twinops import fast, reference
from twinops.fast.op import FastOps

x, mask, index = torch.ones(2, 24, 3, 4), torch.ones(1, 1, 3, 3).bool(), torch.zeros(1, 1, 3, 2).int()
qkv, blocks, video = (x, x, x), {"block_size": 8}, {"grid": (2, 3, 4), "sparsity": 0.5}
sliding, text = {"grid": (2, 3, 4), "tile": (1, 2, 2), "window": (1, 1, 1)}, {"grid": (1, 3, 4), "top_k": 1}
BAD_CALLS = [
    ("block_sparse_attention", (x[0], x, x, mask), blocks, "q must have shape"),
    ("block_sparse_attention", (x, x[:1], x, mask), blocks, "k must have shape"),
    ("block_sparse_attention", (x, x, x[:, :8], mask), blocks, "v must have shape"),
    ("block_sparse_attention", (x, x, x.half(), mask), blocks, "v is torch.float16"),
    ("block_sparse_attention", (*qkv, mask), {}, r"block_mask must have shape .* = \[1, 1, 1, 1\]"),
    ("block_sparse_attention", (*qkv, mask[0]), blocks, "block_mask must have shape"),
    ("block_sparse_attention", (*qkv, mask.expand(3, 2, 3, 3)), blocks, "block_mask must have shape"),
    ("block_sparse_attention", (*qkv, mask.float()), blocks, "block_mask must be bool"),
    ("block_sparse_attention", (*qkv, index + 3), blocks, "block_mask must lie between -1 and 2"),
    ("block_sparse_attention", (*qkv, index), blocks | {"block_counts": index[..., 0] + 3}, "block_counts must lie"),
    ("block_sparse_attention", (*qkv, mask), blocks | {"block_counts": index[..., 0]}, "block_counts goes with"),
    ("block_sparse_attention", (*qkv, mask), {"block_size": 0}, "block_size must be"),
    ("block_sparse_attention", (*qkv, mask), blocks | {"key_lengths": torch.tensor([8])}, "key_lengths must have"),
    ("block_sparse_attention", (*qkv, mask), blocks | {"key_lengths": torch.tensor([8, 9, 8])}, "key_lengths must lie"),
    ("video_sparse_attention", qkv, video | {"grid": (2, 3, 5)}, r"grid \(2, 3, 5\) has 30 tokens, but q has 24"),
    ("video_sparse_attention", qkv, text, "give text_lengths"),
    ("video_sparse_attention", qkv, video | {"grid": (6, 4)}, "grid must be three"),
    ("video_sparse_attention", qkv, video | {"tile": 4}, "tile must be .*whole numbers"),
    ("video_sparse_attention", (*qkv, x[..., :1]), video, "gate must have shape"),
    ("video_sparse_attention", qkv, video | {"sparsity": None}, "one of sparsity and top_k"),
    ("video_sparse_attention", qkv, video | {"top_k": 1}, "one of sparsity and top_k"),
    ("video_sparse_attention", qkv, video | {"sparsity": 80}, "sparsity must lie"),
    ("video_sparse_attention", qkv, video | {"sparsity": float("nan")}, "sparsity must lie"),
    ("video_sparse_attention", qkv, video | {"sparsity": torch.tensor(0.9)}, "sparsity must be a float64"),
    ("video_sparse_attention", qkv, video | {"sparsity": None, "top_k": 0.5}, "top_k must be a whole number"),
    ("video_sparse_attention", qkv, video | {"selection": index}, "selection must have shape"),
    ("video_sparse_attention", qkv, video | {"selection": index[:, :, :1] + 1}, "selection must lie"),
    ("video_sparse_attention", qkv, text | {"text_lengths": torch.tensor([3])}, "text_lengths must have shape"),
    ("video_sparse_attention", qkv, text | {"text_lengths": torch.tensor([3, 13])}, "text_lengths must lie"),
    ("select_tiles", (x, x[:, :12]), video, "k must have shape"),
    ("select_tiles", (x, x), video | {"sparsity": None, "top_k": 0}, "top_k must be"),
    ("sliding_tile_attention", qkv, sliding | {"window": [(1, 1, 1)] * 2}, "each of 3 heads, got 2"),
    ("sliding_tile_attention", qkv, sliding | {"window": (1, 0, 1)}, "window must be three"),
    ("sliding_tile_attention", qkv, sliding | {"window": 3}, "window must be .*whole numbers"),
    ("frame_causal_attention", qkv, {"tokens_per_frame": 5}, "tokens_per_frame must divide the 24"),
    ("frame_causal_attention", (x[:, :, 0],) * 3, {"tokens_per_frame": 4}, "q must have shape"),
]


@pytest.mark.parametrize("ops", [reference, fast.uncompiled], ids=["reference", "fast"])
@pytest.mark.parametrize(("op", "args", "options", "message"), BAD_CALLS)
def test_bad_input_names_the_argument(ops, op, args, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, op)(*args, **options)


def test_a_head_too_wide_for_the_kernels_names_the_way_out():
    wide = torch.ones(2, 24, 3, 257)
    with pytest.raises(ValueError, match=r"head size up to 256, got 257.*video_sparse_attention=compiled"):
        FastOps(lambda device_type: "triton").video_sparse_attention(wide, wide, wide, **video)
