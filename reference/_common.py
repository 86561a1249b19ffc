"""What the references share: their precision, packed sequences, and wrappers that bound their memory.

In a packed batch of one, segment n is tokens cu_seqlens[n] to cu_seqlens[n + 1]. The wrappers let a short definition
run at a real model's size, and change no value.
"""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinops.reference._arguments import check_offsets


def upcast(x: Tensor) -> Tensor:
    """Return x in fp32, or in fp64 if it already is."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast(x.device.type, enabled=False)


def gpu_capacity(device: torch.device) -> int:
    """Return the bytes of a card that torch may allocate."""
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return round(share * torch.cuda.get_device_properties(device).total_memory)


def segment_positions(cu_seqlens: Tensor, tokens: int) -> Tensor:
    """Return each token's position in its segment, or -1 for a token in none."""
    check_offsets(cu_seqlens, tokens)
    offsets = cu_seqlens.long().contiguous()
    token = torch.arange(tokens, device=offsets.device)
    segment = torch.searchsorted(offsets, token, right=True) - 1
    return torch.where((segment >= 0) & (token < offsets[-1]), token - offsets[segment], -1)


# (state [N, ...], *inputs [N, T, ...]) -> (outputs [N, T, ...], state)
Scan = Callable[..., tuple[Tensor, Tensor]]

_STATE_ELEMENTS_KEPT = 2**27


def map_over_rows(function: Callable[..., Tensor], rows: int, *inputs: Tensor) -> Tensor:
    """Concatenate `function` over slices of `rows` rows, recomputing each slice in the backward pass."""
    if inputs[0].shape[0] <= rows:
        return function(*inputs)
    slices = zip(*(x.split(rows) for x in inputs), strict=True)
    return torch.cat([checkpoint(function, *piece, use_reentrant=False, preserve_rng_state=False) for piece in slices])


def scan_in_pieces(scan: Scan, state: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run `scan`. Where a state for every token is too much memory, checkpoint it in pieces along time."""
    tokens = inputs[0].shape[1]
    if tokens * state.numel() <= _STATE_ELEMENTS_KEPT or not torch.is_grad_enabled():
        return scan(state, *inputs)
    outputs = []
    for piece in zip(*(x.split(round(tokens**0.5), dim=1) for x in inputs), strict=True):
        output, state = checkpoint(scan, state, *piece, use_reentrant=False, preserve_rng_state=False)
        outputs.append(output)
    return torch.cat(outputs, dim=1), state


def scan_segments(scan: Scan, cu_seqlens: Tensor, states: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Run `scan` on each segment of packed inputs [1, T, ...], from its own state.

    Segments of similar length run as one batch, padded with zeros, so a token of zeros must leave the state alone.
    """
    tokens, device = inputs[0].shape[1], states.device
    check_offsets(cu_seqlens.cpu(), tokens)
    batches: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for segment, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
        batches[((end - start).bit_length() + 1) // 2].append((segment, start, end))

    # Row `tokens` is the padding: it is read as zeros, and what is written to it is dropped.
    padded = [torch.cat([x[0], x.new_zeros(1, *x.shape[2:])]) for x in inputs]
    rows, outputs, final = [], [], states
    for batch in batches.values():
        segments, starts, ends = torch.tensor(batch, device=device).unbind(1)
        row = starts[:, None] + torch.arange(max(1, *(end - start for _, start, end in batch)), device=device)
        row = torch.where(row < ends[:, None], row, tokens)
        output, state = scan_in_pieces(scan, states[segments], *(_take_rows(x, row) for x in padded))
        final = final.index_copy(0, segments, state)
        rows.append(row.flatten())
        outputs.append(output.flatten(0, 1))
    output = torch.cat(outputs)
    packed = output.new_zeros(tokens + 1, *output.shape[1:]).index_add(0, torch.cat(rows), output)
    return packed[None, :tokens], final


def _take_rows(x: Tensor, row: Tensor) -> Tensor:
    return x.index_select(0, row.flatten()).unflatten(0, row.shape)
