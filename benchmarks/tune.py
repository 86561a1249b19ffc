"""Time candidates for the entries of `fast/common/configs.py` on this GPU: `python -m benchmarks.tune [PART ...]`.

A candidate differs from the table in one field. All are compiled in parallel, then timed alone as CUDA graphs of
forward plus backward, and compared with the conservative table. Copy the winners by hand, and run `twinops check`.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.jit import JITFunction

from twinops.fast.common import configs as launch
from twinops.fast.common.configs import Table, Tile
from twinops.fast.conv import triton as conv
from twinops.fast.cross_entropy import triton as cross_entropy
from twinops.fast.delta_rule import triton as delta_rule
from twinops.fast.delta_rule._chunks import ScanCall
from twinops.fast.frame_causal import triton as frame_softmax
from twinops.fast.norm import triton as norm
from twinops.fast.rotary import triton as rotary
from twinops.fast.sparse_attention import triton as sparse
from twinops.fast.sparse_attention._blocks import Blocks, SparseCall, tile_slots

GPU = torch.device("cuda")
NORM_WIDTHS = {128: 128, 512: 512, 1024: 1024, 2048: 1536, 4096: 4096, 8192: 5120}
Work = Callable[[], list[Tensor | None]]
# The name of the kernel that changes, a description, and the table.
Candidate = tuple[str, str, Table]


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=GPU, dtype=dtype)


def scan_work(keys: int) -> Work:
    heads, values = (8, 128) if keys == 128 else (6, 512)
    q, k, v, do = (draw(16, 2048, heads, size) for size in (keys, keys, values, values))
    gates = torch.rand(q.shape[:3], device=GPU)
    call = ScanCall(q, k, v, -gates / 20, gates, None, None, keys**-0.5, True)

    def work() -> list[Tensor | None]:
        o, _, chunks = delta_rule.forward(call, False)
        return [o, *delta_rule.backward(call, chunks, do, None)]

    return work


def scan_candidates(keys: int, table: Table) -> Iterator[Candidate]:
    def changed(kernel: str, **field: Any) -> Candidate:
        entries = table.scan_bf16 | {keys: table.scan_bf16[keys]._replace(**field)}
        return kernel, str(field), replace(table, scan_bf16=entries)

    for registers in (128, 168, None):
        yield changed("prepare_chunks", prepare_registers=registers)
    for (rows, warps), stages in product(((64, 4), (128, 8)), (1, 2, 3)):
        for kernel, name in (("scan_forward", "forward"), ("scan_forward", "states"), ("scan_reverse", "reverse")):
            yield changed(kernel, **{name: Tile(rows, keys, warps, stages)})
    for rows, stages in ((32, 2), (32, 3), (64, 2)):
        yield changed("chunk_gradients", gradients=Tile(rows, 128, 4, stages))
    yield changed("", described=False)
    yield changed("", rounds=1)


def norm_work(columns: int) -> Work:
    width = NORM_WIDTHS[columns]
    x, dy, weight = draw(2**25 // width, width), draw(2**25 // width, width), draw(width)
    options = (weight, 1e-6, 0.0, False)
    return lambda: [*norm.forward(x, None, None, *options), *norm.backward(dy, None, x, None, *options, None)]


def norm_candidates(columns: int, table: Table) -> Iterator[Candidate]:
    def changed(kernel: str, **fields: Any) -> Candidate:
        return kernel, str(fields), replace(table, norm=table.norm | {columns: table.norm[columns]._replace(**fields)})

    for warps, per_thread in product((1, 2, 4, 8, 16), (8, 16, 32, 64)):
        if rows := warps * 32 * per_thread // columns:
            yield changed("_norm_forward", forward=Tile(rows, columns, warps))
            for stages, resident in product((1, 3), (8, 16, 32)) if warps >= 4 and per_thread <= 32 else ():
                if resident >= warps:
                    tile = Tile(rows, columns, warps, stages)
                    yield changed("_norm_backward", backward=tile, backward_programs_per_sm=resident // warps)


def rotary_work() -> Work:
    x, dy, table = draw(1, 29120, 12, 128), draw(1, 29120, 12, 128), draw(29120, 64, dtype=torch.float32)
    sin = table.sin()
    return lambda: [rotary.forward(x, table, sin, True, 1.0), rotary.forward(dy, table, sin, True, -1.0)]


def rotary_candidates(table: Table) -> Iterator[Candidate]:
    for rows, warps in product((8, 16, 32, 64), (2, 4, 8)):
        yield "_rotate", str(tile := Tile(rows, 128, warps)), replace(table, rotary=tile)


def conv_work() -> Work:
    x, dy, weight = draw(1, 32768, 1024), draw(1, 32768, 1024), draw(1024, 4, dtype=torch.float32)
    positions = torch.arange(32768, device=GPU, dtype=torch.int32) % 2048
    return lambda: [
        conv.forward(x, weight, None, positions, True),
        *conv.backward(dy, x, weight, None, positions, True),
    ]


def conv_candidates(table: Table) -> Iterator[Candidate]:
    widths = (128, 1), (256, 1), (256, 4), (512, 4)
    for name, lengths, depths in (("forward", (8, 16), (1,)), ("backward", (64, 128), (4, 8))):
        for rows, (columns, warps), stages in product(lengths, widths, depths):
            field = {name: Tile(rows, columns, warps, stages)}
            yield f"_conv_{name}", str(field), replace(table, conv=table.conv._replace(**field))


def loss_work() -> Work:
    logits, labels = draw(4096, 32000, dtype=torch.float32), torch.arange(4096, device=GPU)
    return lambda: [*cross_entropy.losses(logits, labels, torch.bfloat16)]


def loss_candidates(table: Table) -> Iterator[Candidate]:
    for columns, warps in product((4096, 8192, 16384, 32768), (8, 16, 32)):
        yield "", str(tile := Tile(1, columns, warps)), replace(table, cross_entropy=tile)


def sparse_work(grid: tuple[int, int, int]) -> Work:
    q, k, v, do = (draw(1, prod(grid), 12, 128) for _ in range(4))
    slots = tile_slots(prod(grid), grid, (4, 4, 4), None, GPU)
    mask = torch.rand(1, 12, slots.shape[1], slots.shape[1], device=GPU) < 0.2
    call = SparseCall(q, k, v, Blocks(mask, slots, slots, False, (4, 4, 4), grid), 128**-0.5)

    def work() -> list[Tensor | None]:
        o, rest, summary = sparse.forward(call)
        return [o, *sparse.backward(call, do, o, rest, summary, None)]

    return work


def sparse_candidates(table: Table) -> Iterator[Candidate]:
    def changed(kernel: str, **field: Any) -> Candidate:
        entries = table.sparse_bf16 | {128: table.sparse_bf16[128]._replace(**field)}
        return kernel, str(field), replace(table, sparse_bf16=entries)

    for kernel, name in (("attend", "forward"), ("query_gradients", "queries"), ("key_gradients", "keys")):
        for stages in (2, 3):
            yield changed(kernel, **{name: Tile(64, 64, 4, stages)})
    for columns, stages in ((32, 3), (32, 4), (64, 2)):
        yield changed("key_gradients", loose_keys=Tile(64, columns, 4, stages))
    yield changed("", described=False)


def frames_work() -> Work:
    scores, dp = (draw(1, 1024, 9216, dtype=torch.float32) for _ in range(2))
    summary, options = torch.full((1, 1024, 3), 5.0, device=GPU), (8192, 1024, 0.5, torch.bfloat16)
    return lambda: [*frame_softmax.forward(scores, *options), *frame_softmax.backward(scores, dp, summary, *options)]


def frames_candidates(table: Table) -> Iterator[Candidate]:
    for columns, warps in product((1024, 2048, 4096), (4, 8, 16)):
        yield "", str(tile := Tile(1, columns, warps)), replace(table, frame_softmax=tile)


PARTS: dict[str, tuple[Callable[[], Work], Callable[[Table], Iterator[Candidate]]]] = {
    **{f"norm-{size}": (partial(norm_work, size), partial(norm_candidates, size)) for size in NORM_WIDTHS},
    "rotary": (rotary_work, rotary_candidates),
    "conv": (conv_work, conv_candidates),
    "loss": (loss_work, loss_candidates),
    "sparse": (partial(sparse_work, (20, 28, 52)), sparse_candidates),
    "sparse-ragged": (partial(sparse_work, (21, 30, 52)), sparse_candidates),
    "frames": (frames_work, frames_candidates),
    **{f"scan-{keys}": (partial(scan_work, keys), partial(scan_candidates, keys)) for keys in (128, 256)},
}


def using(table: Table) -> AbstractContextManager[Any]:
    return patch.dict(launch.TUNED, {torch.cuda.get_device_capability(): table})


@cache
def work_for(part: str) -> Work:
    return PARTS[part][0]()


def compile_candidate(part: str, candidate: Candidate) -> None:
    kernel, _, table = candidate
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, **kwargs: Any) -> None:
        if kernel in self.__name__:
            run(self, *args, **{**kwargs, "warmup": True})

    with using(table), patch.object(JITFunction, "run", compile_only):
        work_for(part)()


def milliseconds(work: Work) -> float:
    graph, calls = torch.cuda.CUDAGraph(), 4
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for _ in range(calls):
            work()
        graph.capture_end()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(calls):
        graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls**2


def time_part(part: str, candidates: list[Candidate]) -> None:
    work = work_for(part)
    with using(launch.CONSERVATIVE):
        expected = work()
    print(f"{part} {milliseconds(work):.4f} ms: the table", flush=True)
    for _, description, table in candidates:
        with using(table):
            try:
                pairs = [(a.float(), b.float()) for a, b in zip(work(), expected, strict=True) if b is not None]
            except TritonError as error:
                print(f"{part} {description}: {error}", flush=True)
                continue
            right = all((a - b).norm() <= 0.01 * b.norm() for a, b in pairs)
            print(f"{part} {milliseconds(work):.4f} ms: {description}{'' if right else ' WRONG'}", flush=True)
        torch.cuda.empty_cache()


def main(parts: list[str]) -> None:
    candidates = {part: list(PARTS[part][1](launch.table_for(GPU))) for part in parts}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for part in reversed(parts):
            for candidate in candidates[part]:
                pool.submit(compile_candidate, part, candidate)  # an error shows again when it is timed
    for part in parts:
        time_part(part, candidates[part])


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
