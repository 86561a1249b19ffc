"""Packed sequences: segment n is tokens cu_seqlens[n] to cu_seqlens[n + 1] of a batch of one."""

import torch
from torch import Tensor

from twinops.reference._arguments import check_offsets


def segment_positions(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """[tokens]: the place of each token in its segment, or -1 for a token in none."""
    check_offsets(cu_seqlens, tokens)
    offsets = cu_seqlens.long().contiguous()
    token = torch.arange(tokens, device=offsets.device)
    segment = torch.searchsorted(offsets, token, right=True) - 1
    return torch.where((segment >= 0) & (token < offsets[-1]), token - offsets[segment], -1)
