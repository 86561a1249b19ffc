"""Time candidates for the entries of each op's `configs.py` on this GPU: `python -m benchmarks.tune [PART ...]`.

A candidate differs from the current entry in one field. All are compiled in parallel, then timed alone as CUDA graphs
of forward plus backward, and compared with the conservative entry. Copy the winners by hand, and run `twinops check`.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.jit import JITFunction

from twinops.fast.common.configs import CONSERVATIVE, TUNED, Tile, for_device, launch_tables
from twinops.fast.conv import triton as conv
from twinops.fast.cross_entropy import triton as cross_entropy
from twinops.fast.delta_rule import triton as delta_rule
from twinops.fast.delta_rule._chunks import ScanCall
from twinops.fast.frame_causal import triton as frame_causal
from twinops.fast.kda import triton as kda
from twinops.fast.kda._call import DecayGate
from twinops.fast.norm import triton as norm
from twinops.fast.rotary import triton as rotary
from twinops.fast.sparse_attention import triton as sparse
from twinops.fast.sparse_attention._blocks import Blocks, SparseCall, tile_slots

GPU = torch.device("cuda")
NORM_WIDTHS = {128: 128, 512: 512, 1024: 1024, 2048: 1536, 4096: 4096, 8192: 5120}
Work = Callable[[], list[Tensor | None]]


class Candidate(NamedTuple):
    kernel: str  # the one that changes, or "" for all
    description: str
    entry: Any  # in place of this architecture's entry in the op's table


class Part(NamedTuple):
    folder: str
    make_work: Callable[[], Work]
    candidates: Callable[[Any], Iterator[Candidate]]  # given the current entry


def draw(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, device=GPU, dtype=dtype)


def bf16_candidate(entry: Any, size: int, kernel: str, field: dict[str, Any]) -> Candidate:
    """Return an entry by dtype and size, with one field changed for bf16 at `size`."""
    by_size = entry[torch.bfloat16]
    return Candidate(kernel, str(field), entry | {torch.bfloat16: by_size | {size: by_size[size]._replace(**field)}})


def scan_work(keys: int) -> Work:
    heads, values = (8, 128) if keys == 128 else (6, 512)
    q, k, v, do = (draw(16, 2048, heads, size) for size in (keys, keys, values, values))
    gates = torch.rand(q.shape[:3], device=GPU)
    call = ScanCall(q, k, v, -gates / 20, gates, initial=None, cu_seqlens=None, scale=keys**-0.5, l2norm=True)

    def work() -> list[Tensor | None]:
        o, _, chunks = delta_rule.forward(call, want_final=False)
        return [o, *delta_rule.backward(call, chunks, do, dfinal=None)]

    return work


def scan_candidates(keys: int, entry: Any) -> Iterator[Candidate]:
    def changed(kernel: str, **field: Any) -> Candidate:
        return bf16_candidate(entry, keys, kernel, field)

    for registers in (128, 168, None):
        yield changed("prepare_chunks", prepare_registers=registers)
    for (rows, warps), stages in product(((64, 4), (128, 8)), (1, 2, 3)):
        for kernel, name in (("scan_forward", "forward"), ("scan_forward", "states"), ("scan_reverse", "reverse")):
            yield changed(kernel, **{name: Tile(rows, keys, warps, stages)})
    for rows, stages in ((32, 2), (32, 3), (64, 2)):
        yield changed("chunk_gradients", gradients=Tile(rows, 128, 4, stages))
    yield changed("", tma=False)
    yield changed("", rounds=1)


def kda_work() -> Work:
    q, k, v, g, do = (draw(16, 2048, 8, 128) for _ in range(5))
    call = ScanCall(q, k, v, g, torch.rand(q.shape[:3], device=GPU), None, None, scale=128**-0.5, l2norm=True)
    gate = DecayGate(draw(8, dtype=torch.float32), draw(8 * 128, dtype=torch.float32) - 5, lower_bound=None)

    def work() -> list[Tensor | None]:
        o, _, chunks = kda.forward(call, gate, want_final=False)
        return [o, *kda.backward(call, gate, chunks, do, dfinal=None)]

    return work


def kda_candidates(entry: Any) -> Iterator[Candidate]:
    for kernel, name in (("scan_forward", "forward"), ("scan_forward", "states"), ("scan_reverse", "reverse")):
        for rows, warps in ((64, 4), (128, 8)):
            yield bf16_candidate(entry, 128, kernel, {name: Tile(rows, 128, warps, 2)})
    for tile in (Tile(64, 128, 8, 2), Tile(32, 128, 8, 4), Tile(32, 64, 4, 3)):
        yield bf16_candidate(entry, 128, "", {"gradients": tile})
    yield bf16_candidate(entry, 128, "", {"rounds": 1})


def norm_work(columns: int) -> Work:
    width = NORM_WIDTHS[columns]
    x, dy, weight = draw(2**25 // width, width), draw(2**25 // width, width), draw(width)
    options = {"gate": None, "weight": weight, "eps": 1e-6, "offset": 0.0, "round_first": False}
    return lambda: [
        *norm.forward(x, residual=None, **options),
        *norm.backward(dy, dtotal=None, total=x, dresidual_dtype=None, **options),
    ]


def norm_candidates(columns: int, entry: Any) -> Iterator[Candidate]:
    def changed(kernel: str, **fields: Any) -> Candidate:
        return Candidate(kernel, str(fields), entry | {columns: entry[columns]._replace(**fields)})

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


def rotary_candidates(entry: Any) -> Iterator[Candidate]:
    for rows, warps in product((8, 16, 32, 64), (2, 4, 8)):
        yield Candidate("_rotate", str(tile := Tile(rows, 128, warps)), tile)


def conv_work() -> Work:
    x, dy, weight = draw(1, 32768, 1024), draw(1, 32768, 1024), draw(1024, 4, dtype=torch.float32)
    positions = torch.arange(32768, device=GPU, dtype=torch.int32) % 2048
    return lambda: [
        conv.forward(x, weight, None, positions, True),
        *conv.backward(dy, x, weight, None, positions, True),
    ]


def conv_candidates(entry: Any) -> Iterator[Candidate]:
    widths = (128, 1), (256, 1), (256, 4), (512, 4)
    for name, lengths, depths in (("forward", (8, 16), (1,)), ("backward", (64, 128), (4, 8))):
        for rows, (columns, warps), stages in product(lengths, widths, depths):
            field = {name: Tile(rows, columns, warps, stages)}
            yield Candidate(f"_conv_{name}", str(field), entry._replace(**field))


def loss_work() -> Work:
    x, weight, labels = draw(4096, 4096), draw(32000, 4096) / 64, torch.arange(4096, device=GPU)
    logits, dlogits, dx = draw(4096, 32000, dtype=torch.float32), draw(4096, 32000), x.float()
    return lambda: [*cross_entropy.softmax(logits, labels, dlogits), cross_entropy.forward(x, weight, labels, dx, None)]


def loss_candidates(entry: Any) -> Iterator[Candidate]:
    for columns, warps in product((4096, 8192, 16384, 32768), (8, 16, 32)):
        yield Candidate("_row_losses", str(tile := Tile(1, columns, warps)), entry._replace(softmax=tile))
    for sizes, stages, group in product(((128, 256), (256, 128)), (3, 4), (8, 16, 32)) if entry.matmul else ():
        tile = Tile(*sizes, 8, stages)
        yield Candidate("_exponentials", f"{tile} in groups of {group}", entry._replace(matmul=tile, group=group))


def sparse_work(grid: tuple[int, int, int]) -> Work:
    q, k, v, do = (draw(1, prod(grid), 12, 128) for _ in range(4))
    slots = tile_slots(prod(grid), grid, (4, 4, 4), None, GPU)
    mask = torch.rand(1, 12, slots.shape[1], slots.shape[1], device=GPU) < 0.2
    call = SparseCall(q, k, v, Blocks(mask, slots, slots, gaps=False, tile=(4, 4, 4), grid=grid), 128**-0.5)

    def work() -> list[Tensor | None]:
        attended = sparse.forward(call)
        return [attended.o, *sparse.backward(call, do, attended)]

    return work


def sparse_candidates(entry: Any) -> Iterator[Candidate]:
    def changed(kernel: str, **field: Any) -> Candidate:
        return bf16_candidate(entry, 128, kernel, field)

    for kernel, name in (("attend", "forward"), ("query_gradients", "dq"), ("key_gradients", "dkdv")):
        for stages in (2, 3):
            yield changed(kernel, **{name: Tile(64, 64, 4, stages)})
    for columns, stages in ((32, 3), (32, 4), (64, 2)):
        yield changed("key_gradients", dkdv_gathered=Tile(64, columns, 4, stages))
    yield changed("", tma=False)


def frames_work() -> Work:
    scores, dp = (draw(1, 1024, 9216, dtype=torch.float32) for _ in range(2))
    stats = torch.full((1, 1024, 3), 5.0, device=GPU)
    options = {"first": 8192, "frame": 1024, "scale": 0.5, "dtype": torch.bfloat16}
    return lambda: [*frame_causal.forward(scores, **options), *frame_causal.backward(scores, dp, stats, **options)]


def frames_candidates(entry: Any) -> Iterator[Candidate]:
    for columns, warps in product((1024, 2048, 4096), (4, 8, 16)):
        yield Candidate("", str(tile := Tile(1, columns, warps)), tile)


PARTS = {
    **{f"norm-{size}": Part("norm", partial(norm_work, size), partial(norm_candidates, size)) for size in NORM_WIDTHS},
    "rotary": Part("rotary", rotary_work, rotary_candidates),
    "conv": Part("conv", conv_work, conv_candidates),
    "loss": Part("cross_entropy", loss_work, loss_candidates),
    "sparse": Part("sparse_attention", partial(sparse_work, (20, 28, 52)), sparse_candidates),
    "sparse-ragged": Part("sparse_attention", partial(sparse_work, (21, 30, 52)), sparse_candidates),
    "kda": Part("kda", kda_work, kda_candidates),
    "frames": Part("frame_causal", frames_work, frames_candidates),
    **{
        f"scan-{keys}": Part("delta_rule", partial(scan_work, keys), partial(scan_candidates, keys))
        for keys in (128, 256)
    },
}


def table_of(part: str) -> dict[str, Any]:
    return launch_tables()[PARTS[part].folder]


@contextmanager
def using(part: str, entry: Any) -> Iterator[None]:
    """Launch the part's op with `entry`, as if this GPU were an architecture of its own."""
    with (
        patch.dict(table_of(part), candidate=entry),
        patch.dict(TUNED, {torch.cuda.get_device_capability(): "candidate"}),
    ):
        yield


@cache
def work_for(part: str) -> Work:
    return PARTS[part].make_work()


def compile_candidate(part: str, candidate: Candidate) -> None:
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, **kwargs: Any) -> None:
        if candidate.kernel in self.__name__:
            run(self, *args, **{**kwargs, "warmup": True})

    with using(part, candidate.entry), patch.object(JITFunction, "run", compile_only):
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
    with using(part, table_of(part)[CONSERVATIVE]):
        expected = work()
    print(f"{part} {milliseconds(work):.4f} ms: the current entry", flush=True)
    for _, description, entry in candidates:
        with using(part, entry):
            try:
                pairs = [(a.float(), b.float()) for a, b in zip(work(), expected, strict=True) if b is not None]
            except TritonError as error:
                print(f"{part} {description}: {error}", flush=True)
                continue
            right = all((a - b).norm() <= 0.01 * b.norm() for a, b in pairs)
            print(f"{part} {milliseconds(work):.4f} ms: {description}{'' if right else ' WRONG'}", flush=True)
        torch.cuda.empty_cache()


def main(parts: list[str]) -> None:
    candidates = {part: list(PARTS[part].candidates(for_device(table_of(part), GPU))) for part in parts}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for part in reversed(parts):
            for candidate in candidates[part]:
                pool.submit(compile_candidate, part, candidate)  # an error shows again when it is timed
    for part in parts:
        time_part(part, candidates[part])


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
