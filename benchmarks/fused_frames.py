"""Time a fused frame-causal forward beside ours, to show why ours is not fused: `python -m benchmarks.fused_frames`.

A program owns BLOCK_M queries and BLOCK_O of the D output columns, so the scores are computed D / BLOCK_O times over.
The backward would need accumulators for dK and dV at once, in the same registers.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_O: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    row, column = tl.minimum(row, tokens - 1), tl.program_id(0) * BLOCK_O + tl.arange(0, BLOCK_O)[None, :]
    seen, depth = (row // frame + 1) * frame, tl.arange(0, BLOCK_D)[None, :]
    row_max, row_sum = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    acc, queries = tl.zeros((BLOCK_M, BLOCK_O), tl.float32), tl.load(q + row * D + depth)
    for first in range(0, tl.max(seen), BLOCK_N):
        key = first + tl.arange(0, BLOCK_N)
        at = tl.minimum(key, tokens - 1)[:, None] * D
        if BLOCK_D == D:
            scores = tl.dot(queries, tl.trans(tl.load(k + at + depth)))
        else:
            scores = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for start in range(0, D, BLOCK_D):
                scores = tl.dot(tl.load(q + row * D + start + depth), tl.trans(tl.load(k + at + start + depth)), scores)
        scores = tl.where(key[None, :] < seen, scores * scale, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(tl.bfloat16), tl.load(v + at + column), acc * alpha[:, None])
    tl.store(o + row * D + column, (acc / row_sum[:, None]).to(tl.bfloat16))


class Config(NamedTuple):
    block_m: int
    block_n: int
    block_o: int
    block_d: int
    warps: int
    stages: int


def candidates(size: int) -> Iterator[Config]:
    yield from (Config(128, block_n, 256, 64, 8, stages) for block_n in (64, 128) for stages in (3, 4))
    yield Config(64, 32, 512, size, 8, 1024 // size)
    yield Config(64, 64, 512, 128, 8, 3)
    yield Config(64, 32, 256, size, 4, 1024 // size)
    if size == 512:
        yield Config(128, 32, 256, size, 8, 2)
        yield Config(128, 64, 256, size, 8, 1)
        yield Config(64, 64, 512, size, 8, 1)


def fused(q: Tensor, k: Tensor, v: Tensor, frame: int, config: Config) -> Tensor:
    _, tokens, _, size = q.shape
    o, scale = torch.empty_like(q), size**-0.5 * 1.4426950408889634
    _attend[size // config.block_o, triton.cdiv(tokens, config.block_m)](
        q, k, v, o, tokens, frame, scale, D=size, BLOCK_M=config.block_m, BLOCK_N=config.block_n,
        BLOCK_O=config.block_o, BLOCK_D=config.block_d, num_warps=config.warps, num_stages=config.stages,
    )  # fmt: skip
    return o


def main() -> None:
    for frames, frame, size in SHAPES:
        q, k, v = (draw(1, frames * frame, 1, size) for _ in range(3))
        ours = partial(fast.frame_causal_attention, q, k, v, tokens_per_frame=frame)
        expected, name = ours().float(), f"{frames}x{frame}x{size}"
        print(f"{name} {milliseconds(ours):.3f} ms: matmuls around a softmax", flush=True)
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
