"""Why frame-causal attention is not one kernel: `python -m benchmarks.fused_frames` times a fused forward beside ours.

A program owns ROWS queries and WIDTH of the D output columns, so the scores are made D / WIDTH times over.
The backward would need sums for dK and dV at once, in the same registers.
"""

from collections.abc import Iterator
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.errors import TritonError

from benchmarks.tune import draw, milliseconds
from twinops import fast

SHAPES = ((17, 1024, 512), (16, 1560, 1024))


@triton.jit
def _attend(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    o: tl.tensor,
    tokens: tl.tensor,
    frame: tl.tensor,
    scale: tl.tensor,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS + tl.arange(0, ROWS)[:, None]
    row, column = tl.minimum(row, tokens - 1), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)[None, :]
    seen, depth = (row // frame + 1) * frame, tl.arange(0, DEPTH)[None, :]
    peak, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted, queries = tl.zeros((ROWS, WIDTH), tl.float32), tl.load(q + row * D + depth)
    for first in range(0, tl.max(seen), KEYS):
        key = first + tl.arange(0, KEYS)
        at = tl.minimum(key, tokens - 1)[:, None] * D
        if DEPTH == D:
            scores = tl.dot(queries, tl.trans(tl.load(k + at + depth)))
        else:
            scores = tl.zeros((ROWS, KEYS), tl.float32)
            for start in range(0, D, DEPTH):
                scores = tl.dot(tl.load(q + row * D + start + depth), tl.trans(tl.load(k + at + start + depth)), scores)
        scores = tl.where(key[None, :] < seen, scores * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        p, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * shrink + tl.sum(p, 1)
        weighted = tl.dot(p.to(tl.bfloat16), tl.load(v + at + column), weighted * shrink[:, None])
    tl.store(o + row * D + column, (weighted / total[:, None]).to(tl.bfloat16))


def candidates(size: int) -> Iterator[tuple[int, ...]]:
    """(rows, keys, width, depth, warps, stages)"""
    yield from ((128, keys, 256, 64, 8, stages) for keys in (64, 128) for stages in (3, 4))
    yield from ((64, 32, 512, size, 8, 1024 // size), (64, 64, 512, 128, 8, 3), (64, 32, 256, size, 4, 1024 // size))
    if size == 512:
        yield from ((128, 32, 256, size, 8, 2), (128, 64, 256, size, 8, 1), (64, 64, 512, size, 8, 1))


def fused(q: Tensor, k: Tensor, v: Tensor, frame: int, candidate: tuple[int, ...]) -> Tensor:
    (_, tokens, _, size), (rows, keys, width, depth, warps, stages) = q.shape, candidate
    o, scale = torch.empty_like(q), size**-0.5 * 1.4426950408889634
    _attend[size // width, triton.cdiv(tokens, rows)](
        q, k, v, o, tokens, frame, scale, size, rows, keys, width, depth, num_warps=warps, num_stages=stages
    )
    return o


def main() -> None:
    for frames, frame, size in SHAPES:
        q, k, v = (draw(1, frames * frame, 1, size) for _ in range(3))
        ours = partial(fast.frame_causal_attention, q, k, v, tokens_per_frame=frame)
        expected, name = ours().float(), f"{frames}x{frame}x{size}"
        print(f"{name} {milliseconds(ours):.3f} ms: products around a softmax", flush=True)
        for candidate in candidates(size):
            work = partial(fused, q, k, v, frame, candidate)
            try:
                right = (work() - expected).norm() <= 0.01 * expected.norm()
            except TritonError as error:
                print(f"{name} {candidate}: {error}", flush=True)
                continue
            print(f"{name} {milliseconds(work):.3f} ms: fused, {candidate}{'' if right else ' WRONG'}", flush=True)


if __name__ == "__main__":
    main()
