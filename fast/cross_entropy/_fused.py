"""The loss in bf16 with the softmax inside the logits' matmul, so that no logit reaches memory. For each row:

    picked   = x . weight[label]
    e        = exp(x @ weight^T - shift), with 0 at the label
    scale    = 1 / (sum(e) + exp(picked - shift))
    loss     = shift - picked - log(scale)

    dx       = scale (e @ weight - sum(e) weight[label])
    dweight += e^T @ (scale x),    and then    dweight[label] -= scale sum(e) x

bf16 has the range of fp32, so `shift` need not be the row max, and e is stored as the matmul makes it. The shift is
`picked`. Where another logit is over _HEADROOM above that, it becomes the row max, and the slice's matmul runs again.
The host always launches that second pass, which usually ends at once.

The label's terms are the largest, and stay in fp32. dx takes the sum of e as it was rounded, so that whatever all rows
of the weight share cancels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from twinops.fast.common.configs import Tile
from twinops.fast.common.kernels import LOG2_E
from twinops.fast.common.launching import Kernel, by_geometry, ceil_div, sm_count
from twinops.fast.common.library import write_matmul
from twinops.fast.cross_entropy._slices import row_slices

# exp(50) leaves 2^55 of fp32's range for the sums of e @ weight, and as much below for scale x.
_HEADROOM = tl.constexpr(50.0)
_DEPTH = 64  # channels in one step of the matmul
_CHANNELS = 1024  # in one step of the kernels that work by rows


@Kernel
@triton.jit
def _pick(
    x: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    picked: tl.tensor,
    shifts: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    label, products = tl.load(labels + row), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, width, BLOCK):
        channel = first + tl.arange(0, BLOCK)
        counts = (channel < width) & (label >= 0)
        inputs = tl.load(x + row * width + channel, mask=counts, other=0.0).to(tl.float32)
        products += inputs * tl.load(weight + label * width + channel, mask=counts, other=0.0).to(tl.float32)
    logit = tl.sum(products)
    tl.store(picked + row, logit)
    tl.store(shifts + row, logit)


@triton.jit
def _corner(
    tile: tl.tensor, row_tiles: tl.tensor, word_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return a tile's place among the tiles of rows and of words. GROUP tiles of rows go through the words together."""
    first = tile // (GROUP * word_tiles) * GROUP
    within, size = tile - first * word_tiles, tl.minimum(row_tiles - first, GROUP)
    return first + within % size, within // size


@triton.jit
def _store_exponentials(
    logits: tl.tensor,
    e: tl.tensor_descriptor,
    first_row: tl.tensor,
    first_word: tl.tensor,
    label: tl.tensor,
    shift: tl.tensor,
    words: tl.tensor,
    RAGGED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Store a tile of e, and return each row's max of the logits, sum of e, and sum of e as rounded."""
    column = tl.arange(0, logits.shape[1])[None, :]
    counts = column != (label - first_word)[:, None]
    if RAGGED:
        counts &= column < words - first_word
    logits = tl.where(counts, logits, float("-inf"))
    exact = tl.exp2((logits - shift[:, None]) * LOG2_E)
    # Rounded by its bits, since a conversion there and back is as slow as the exp. An ignored row keeps no bit.
    kept = tl.where(label >= 0, -0x10000, 0)[:, None]
    rounded = ((exact.to(tl.int32, bitcast=True) + 0x8000) & kept).to(tl.float32, bitcast=True)
    if e is not None:
        e.store([first_row, first_word], rounded.to(tl.bfloat16))
    return tl.max(logits, 1), tl.sum(exact, 1), tl.sum(rounded, 1)


@Kernel
@triton.jit(do_not_specialize=["rows", "again"])
def _exponentials(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    e: tl.tensor_descriptor,
    labels: tl.tensor,
    shifts: tl.tensor,
    overflowed: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    words: tl.tensor,
    width: tl.tensor,
    again: tl.tensor,
    ROWS: tl.constexpr,
    WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    """Write e, and `partials` [tiles of words, 3, rows]. Each program takes many tiles, and loads ahead across them."""
    row_tiles, word_tiles = tl.cdiv(rows, ROWS), tl.cdiv(words, WORDS)
    tiles = tl.where((again == 0) | (tl.load(overflowed) != 0), row_tiles * word_tiles, 0)
    # The loads run ahead of the epilogue, which must count for itself or else hold them back.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), flatten=True):
        row_tile, word_tile = _corner(tile, row_tiles, word_tiles, GROUP)
        logits = tl.zeros((ROWS, WORDS), tl.float32)
        for step in range(tl.cdiv(width, DEPTH)):
            inputs = x.load([row_tile * ROWS, step * DEPTH])
            logits = tl.dot(inputs, weight.load([word_tile * WORDS, step * DEPTH]).T, logits)

        finished += tl.num_programs(0)
        row_tile, word_tile = _corner(finished, row_tiles, word_tiles, GROUP)
        first_row, first_word = row_tile * ROWS, word_tile * WORDS
        row = first_row + tl.arange(0, ROWS)
        label = tl.load(labels + row, mask=row < rows, other=-1).to(tl.int32)
        shift = tl.load(shifts + row, mask=row < rows, other=0.0)
        # By halves, which leaves shared memory for one more stage.
        left, right = logits.reshape(ROWS, 2, WORDS // 2).permute(0, 2, 1).split()
        one = _store_exponentials(left, e, first_row, first_word, label, shift, words, RAGGED)
        other = _store_exponentials(right, e, first_row, first_word + WORDS // 2, label, shift, words, RAGGED)
        place = partials + word_tile.to(tl.int64) * 3 * rows + row
        tl.store(place, tl.where(label >= 0, tl.maximum(one[0], other[0]), 0.0), mask=row < rows)
        tl.store(place + rows, tl.where(label >= 0, one[1] + other[1], 0.0), mask=row < rows)
        tl.store(place + 2 * rows, one[2] + other[2], mask=row < rows)


@Kernel
@triton.jit(do_not_specialize=["rows", "again"])
def _combine(
    partials: tl.tensor,
    picked: tl.tensor,
    shifts: tl.tensor,
    overflowed: tl.tensor,
    losses: tl.tensor,
    scales: tl.tensor,
    missed: tl.tensor,
    rounded_sums: tl.tensor,
    rows: tl.tensor,
    word_tiles: tl.tensor,
    again: tl.tensor,
    ROWS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Reduce `partials` to each row's numbers. The first pass also moves the shift of a row that overflowed."""
    if (again == 0) | (tl.load(overflowed) != 0):
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
        maxes = tl.full((TILES, ROWS), float("-inf"), tl.float32)
        exact, rounded = tl.zeros((TILES, ROWS), tl.float32), tl.zeros((TILES, ROWS), tl.float32)
        for first in range(0, word_tiles, TILES):
            tile = first + tl.arange(0, TILES)[:, None]
            place, exists = partials + tile.to(tl.int64) * 3 * rows + row[None, :], (tile < word_tiles) & (row < rows)
            maxes = tl.maximum(maxes, tl.load(place, mask=exists, other=float("-inf")))
            exact += tl.load(place + rows, mask=exists, other=0.0)
            rounded += tl.load(place + 2 * rows, mask=exists, other=0.0)
        row_max, row_sum = tl.max(maxes, 0), tl.sum(exact, 0)
        logit = tl.load(picked + row, mask=row < rows, other=0.0)
        overflows = row_max - logit > _HEADROOM
        shift = tl.where(overflows, row_max, logit)
        total = row_sum + tl.exp(logit - shift)
        tl.store(losses + row, tl.log(total) + (shift - logit), mask=row < rows)
        tl.store(scales + row, 1.0 / total, mask=row < rows)
        tl.store(missed + row, row_sum / total, mask=row < rows)
        tl.store(rounded_sums + row, tl.sum(rounded, 0), mask=row < rows)
        tl.store(shifts + row, shift, mask=overflows)
        if tl.max(overflows.to(tl.int32)) > again:
            tl.store(overflowed, 1)


@Kernel
@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    labels: tl.tensor,
    scales: tl.tensor,
    rounded_sums: tl.tensor,
    dx: tl.tensor,
    scaled_x: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Turn e @ weight into dx in place, and write scale x, whichever is given."""
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label, scale = tl.load(labels + row), tl.load(scales + row)
    place, counts = row * width + channel, (channel < width) & (label >= 0)
    if dx is not None:
        target = tl.load(weight + label * width + channel, mask=counts, other=0.0).to(tl.float32)
        gradient = tl.load(dx + place, mask=counts, other=0.0) - tl.load(rounded_sums + row) * target
        tl.store(dx + place, scale * gradient, mask=channel < width)
    if scaled_x is not None:
        inputs = tl.load(x + place, mask=counts, other=0.0).to(tl.float32)
        tl.store(scaled_x + place, (scale * inputs).to(tl.bfloat16), mask=channel < width)


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _subtract_labels(
    x: tl.tensor,
    sorted_labels: tl.tensor,
    order: tl.tensor,
    missed: tl.tensor,
    dweight: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Subtract missed x from each label's row of dweight. The first program of a label sums its rows, in order."""
    first, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(sorted_labels + first)
    if label > tl.load(sorted_labels + first - 1, mask=first > 0, other=-1):
        total = tl.zeros((BLOCK,), tl.float32)
        while tl.load(sorted_labels + first, mask=first < rows, other=-1) == label:
            for step in tl.static_range(ROWS):  # many loads in flight, since a common word has thousands of rows
                index = first + step
                shares = tl.load(sorted_labels + index, mask=index < rows, other=-1) == label
                row = tl.load(order + index, mask=index < rows, other=0)
                inputs = tl.load(x + row * width + channel, mask=shares & (channel < width), other=0.0)
                total += tl.load(missed + row, mask=shares, other=0.0) * inputs.to(tl.float32)
            first += ROWS
        place = dweight + label * width + channel
        tl.store(place, tl.load(place, mask=channel < width) - total, mask=channel < width)


@by_geometry
def _tiles(matrix: Tensor, stride: int, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), [stride, 1], [rows, columns])


def forward(
    x: Tensor, weight: Tensor, labels: Tensor, dx: Tensor | None, dweight: Tensor | None, tile: Tile, group: int
) -> Tensor:
    """Return each row's loss, and write the gradients that are given. All tensors are contiguous and aligned."""
    (count, width), words = x.shape, len(weight)
    word_tiles, channel_tiles = ceil_div(words, tile.columns), ceil_div(width, _CHANNELS)
    slices = row_slices(count, weight, bytes_a_logit=2, for_gradients=True)
    size, stride = slices[0].stop, ceil_div(words, 64) * 64
    picked, shifts, losses, scales, missed, rounded_sums = (x.new_empty(count, dtype=torch.float32) for _ in range(6))
    flags = labels.new_zeros(len(slices), 4, dtype=torch.int32)  # 16 bytes each, so that all are aligned alike
    buffer = None if dx is None and dweight is None else x.new_empty(size, stride)
    _pick[(count,)](x=x, weight=weight, labels=labels, picked=picked, shifts=shifts, width=width, BLOCK=_CHANNELS)
    for rows, overflowed in zip(slices, flags, strict=True):
        length = rows.stop - rows.start
        e = None if buffer is None else buffer[:length, :words]
        partials = picked.new_empty(word_tiles, 3, length)
        for again in range(2):
            _exponentials[(sm_count(x.device),)](
                x=_tiles(x[rows], width, tile.rows, _DEPTH), weight=_tiles(weight, width, tile.columns, _DEPTH),
                e=None if e is None else _tiles(e, stride, tile.rows, tile.columns // 2), labels=labels[rows],
                shifts=shifts[rows], overflowed=overflowed, partials=partials, rows=length, words=words, width=width,
                again=again, ROWS=tile.rows, WORDS=tile.columns, DEPTH=_DEPTH, GROUP=group,
                RAGGED=words % tile.columns != 0, num_warps=tile.warps, num_stages=tile.stages,
            )  # fmt: skip
            _combine[(ceil_div(length, 16),)](
                partials=partials, picked=picked[rows], shifts=shifts[rows], overflowed=overflowed, losses=losses[rows],
                scales=scales[rows], missed=missed[rows], rounded_sums=rounded_sums[rows], rows=length,
                word_tiles=word_tiles, again=again, ROWS=16, TILES=128, num_warps=8,
            )  # fmt: skip
        del partials
        if e is None:
            continue
        if dx is not None:
            write_matmul(dx[rows], e, weight)
        scaled_x = None if dweight is None else x.new_empty(length, width)
        _normalize[length, channel_tiles](
            x=x[rows], weight=weight, labels=labels[rows], scales=scales[rows], rounded_sums=rounded_sums[rows],
            dx=None if dx is None else dx[rows], scaled_x=scaled_x, width=width, BLOCK=_CHANNELS,
        )  # fmt: skip
        if dweight is not None and scaled_x is not None:
            write_matmul(dweight, e.T, scaled_x, add=rows.start > 0)
        del scaled_x
    if dweight is not None:
        sorted_labels, order = labels.sort(stable=True)
        _subtract_labels[count, channel_tiles](
            x=x, sorted_labels=sorted_labels, order=order, missed=missed, dweight=dweight, rows=count, width=width,
            ROWS=16, BLOCK=_CHANNELS,
        )  # fmt: skip
    return losses
