"""Run Gluon kernels for Hopper on a CPU, where Triton has no interpreter for them.

A kernel's Python runs on torch tensors, with a thread for each warpgroup. Every access to shared memory is an event,
and barriers and waits pass on the events that are known to be over. An access that does not know of those it conflicts
with is a race, whichever thread came first. Layouts, and races between the warps of one warpgroup, are not modelled.
"""

import dis
import itertools
import threading
from collections import defaultdict
from functools import cache
from types import FunctionType, ModuleType, SimpleNamespace

import torch
import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from twinops.fast.builds import build_name, report_build
from twinops.fast.common.launching import Kernel

DTYPES = {
    "float16": "fp16",
    "bfloat16": "bf16",
    "float32": "fp32",
    "float64": "fp64",
    "int32": "int32",
    "int64": "int64",
}


class Hazard(AssertionError):
    """The kernel could hang, or read or overwrite memory too early."""


class Warpgroup(threading.local):
    def begin(self, program, known, warps=4):
        self.program, self.known, self.threads = program, known, 32 * warps  # `known` has a bit for each event
        self.matmuls, self.stores, self.copies, self.unfenced = [], [], 0, []


me = Warpgroup()


class Program:
    def __init__(self, index, count):
        self.index, self.count, self.turn, self.events = index, count, threading.Condition(), itertools.count()
        self.writes, self.reads, self.fences = defaultdict(int), defaultdict(int), defaultdict(int)
        self.waiting, self.running, self.error = {}, 1, None

    def event(self):
        return 1 << next(self.events)


def access(cells, writes, *, asynchronous=False):
    """Return the event of an access to `cells`, after checking that the accesses that it conflicts with are over."""
    program = me.program
    event = program.event()
    for cell in cells:
        if (program.writes[cell] | (program.reads[cell] if writes else 0)) & ~me.known:
            raise Hazard(f"a {'write' if writes else 'read'} races with another access")
        if asynchronous and not writes and program.fences[cell] & ~me.known:
            raise Hazard("a matmul or TMA reads what no fence has published")
        if writes:
            program.writes[cell], program.reads[cell], program.fences[cell] = event, 0, 0
        else:
            program.reads[cell] |= event
    return event


class Shared:
    def __init__(self, data, cell_size):
        self.data, self.shape, self.cell_size = data, data.shape, cell_size

    @property
    def cells(self):
        size, first = self.cell_size, self.data.storage_offset()
        owner = self.data.untyped_storage().data_ptr()
        return [(owner, cell) for cell in range(first // size, (first + self.data.numel() - 1) // size + 1)]

    def index(self, index):
        assert index >= 0
        return Shared(self.data[int(index)], self.cell_size)

    def slice(self, start, length):
        return Shared(self.data.narrow(0, start, length), self.cell_size)

    def permute(self, order):
        return Shared(self.data.permute(order), self.cell_size)

    def reshape(self, shape):
        return Shared(self.data.view(shape), self.cell_size)

    def _reinterpret(self, dtype, shape, layout):
        """Return the same bytes in another shape. A swizzled matrix lies in memory as its strips of 64 columns."""
        if shape[-1] == self.shape[-1]:
            return self.reshape(shape)
        parts = [part for strip in self.data.split(shape[2], 1) for part in strip.split(shape[1])]
        assert len(parts) == shape[0] == len(self.cells)
        return SimpleNamespace(index=lambda index: SimpleNamespace(data=parts[index], cells=[self.cells[index]]))

    def load(self, layout):
        me.known |= access(self.cells, False)
        return self.data.clone()

    def store(self, value):
        assert (value.dtype, value.shape) == (self.data.dtype, self.data.shape)
        me.known |= access(self.cells, True)
        me.unfenced.append(fence := me.program.event())
        me.program.fences.update(dict.fromkeys(self.cells, fence))
        self.data.copy_(value)


class Barrier:
    def __init__(self, count):
        self.count = self.missing = count
        self.phase = self.bytes = self.gathered = self.known = self.waits = 0
        self.ends = [0, 0]  # an event for each of the last two phases

    def arrive(self, known, count=1, expected=0):
        self.missing, self.bytes, self.gathered = self.missing - count, self.bytes + expected, self.gathered | known
        if self.missing < 0:
            raise Hazard("a barrier has too many arrivals")
        if self.missing == self.bytes == 0:
            if self.waits & ~self.gathered:
                raise Hazard("a barrier can pass two phases before a wait sees the first")
            self.ends = [self.ends[1], me.program.event()]
            self.gathered |= self.ends[1]
            self.phase, self.missing, self.known, self.waits = self.phase + 1, self.count, self.gathered, 0
            with me.program.turn:
                me.program.turn.notify_all()

    def invalidate(self):
        if self.missing != self.count or self.bytes:
            raise Hazard("a barrier is invalidated in the middle of a phase")
        self.missing = 0  # so any later arrival is one too many

    def wait(self, parity):
        program = me.program
        program.waiting[threading.get_ident()] = is_over = lambda: self.phase % 2 != parity
        while not is_over():
            if program.error or (
                len(program.waiting) == program.running and not any(f() for f in program.waiting.values())
            ):
                raise Hazard("every warpgroup waits")
            program.turn.wait()
        del program.waiting[threading.get_ident()]
        if self.ends[0] & ~me.known:
            raise Hazard("a wait can come two phases early, and take the last lap's for its own")
        self.waits |= (event := program.event())
        me.known |= self.known | event


class Barriers(defaultdict):
    def index(self, index):
        return self[int(index)]


class Pointer:
    def __init__(self, memory, offset=0):
        self.memory, self.offset = memory, torch.as_tensor(offset)
        self.dtype = SimpleNamespace(element_ty=memory.dtype)

    def __add__(self, offset):
        return Pointer(self.memory, self.offset + offset)

    def select(self, mask):
        offset, mask = torch.broadcast_tensors(self.offset.long(), torch.as_tensor(mask))
        assert (offset[mask] >= 0).all()
        return offset[mask], mask


def load(pointer, mask=True, other=0):
    offset, mask = pointer.select(mask)
    return torch.full(mask.shape, other, dtype=pointer.memory.dtype).masked_scatter(mask, pointer.memory[offset])


def store(pointer, value, mask=True):
    offset, mask = pointer.select(mask)
    pointer.memory[offset] = value.expand(mask.shape)[mask].to(pointer.memory.dtype)


def allocate(dtype, shape, layout):
    if dtype == torch.int64:
        return Barriers(lambda: Barrier(None))
    # Accesses are told apart by cell: a row of numbers, a tile, or a piece of 16 by 64 that TMA loads on its own.
    cell_size = min(shape[-1], 64) if dtype.itemsize == 4 else 1024 if shape[1:] == [64, 128] else 4096
    return Shared(torch.full(shape, torch.nan if dtype.is_floating_point else -1, dtype=dtype), cell_size)


def rows_of(descriptor, place):
    """Return the rows that a ragged tile covers, and their cell."""
    far, end, start, column = map(int, place)
    rows, (height, width) = far - start, descriptor.block_shape[2:]
    first, count = end - rows, min(rows, height)
    matrix = descriptor.base.detach().view(-1, descriptor.shape[3])
    assert far == descriptor.shape[2] and first >= 0 and rows >= 0 and (not count or first + count <= len(matrix))
    return matrix[first : first + count, column : column + width], (matrix.data_ptr(), first, column, count > 0)


def box_of(descriptor, place):
    """Return a box that lies within its tensor, and its cell."""
    place, base = list(map(int, place)), descriptor.base.detach()
    assert all(
        0 <= at <= size - box for at, size, box in zip(place, descriptor.shape, descriptor.block_shape, strict=True)
    )
    offset = sum(at * stride for at, stride in zip(place, descriptor.strides, strict=True))
    box = base.as_strided(descriptor.block_shape, descriptor.strides, base.storage_offset() + offset)
    return box, (base.data_ptr(), offset)


def part_of(descriptor, place):
    """Return the part of a matrix's tile that lies within the matrix, and its cell."""
    (first, column), (height, width), base = map(int, place), descriptor.block_shape, descriptor.base.detach()
    assert first >= 0 and column >= 0 and list(descriptor.shape) == list(base.shape) and base.is_contiguous()
    return base[first : first + height, column : column + width], (base.data_ptr(), first, column)


def tma_load(descriptor, place, barrier, tile):
    if len(place) == 4:
        rows, cell = rows_of(descriptor, place)
        tile.data.zero_()[0, 0, : len(rows)] = rows
    elif len(place) == 2:
        part, cell = part_of(descriptor, place)
        tile.data.zero_()[: len(part), : part.shape[1]] = part
    else:
        box, cell = box_of(descriptor, place)
        tile.data.copy_(box)
    done = access(tile.cells, True) | access([cell], False)
    barrier.arrive(me.known | done, count=0, expected=-tile.data.nbytes)


def tma_store(descriptor, place, tile):
    rows, cell = (part_of if len(place) == 2 else rows_of)(descriptor, place)
    rows[:] = tile.data[..., : len(rows), : rows.shape[1]]
    access([cell], True)
    me.stores.append(access(tile.cells, False, asynchronous=True))


def async_load(tile, pointer, mask=True):
    me.copies |= access(tile.cells, True)
    tile.data.copy_(load(pointer, mask))


def finish(events, outstanding):
    while len(events) > outstanding:
        me.known |= events.pop(0)


def multiply(a, b, acc):
    assert a.dtype == b.dtype and a.itemsize == 2
    return acc + a.float() @ b.float()


class Running:
    """A matmul that no wait has ended. It can only be waited for, or be the accumulator of the next."""

    def __init__(self, result, event):
        self.result, self.event = result, event

    def __getattr__(self, name):
        raise Hazard("a matmul's result is read while it runs")


def warpgroup_mma(a, b, acc, use_acc=True, is_async=False):
    assert is_async
    me.matmuls.append(event := access(b.cells + getattr(a, "cells", []), False, asynchronous=True))
    return Running(multiply(a.data, b.data, getattr(acc, "result", acc) if use_acc else 0), event)


def warpgroup_mma_wait(outstanding, deps):
    finish(me.matmuls, outstanding)
    results = tuple(one.result if isinstance(one, Running) and one.event & me.known else one for one in deps)
    return results[0] if len(deps) == 1 else results


def warp_specialize(partitions, warps, registers):
    def run(program, known, function, arguments, count):
        with program.turn:
            me.begin(program, known, count)
            try:
                function(*arguments)
                if me.matmuls or me.stores:
                    raise Hazard("a warpgroup ends while its shared memory is in use")
            except Exception as error:
                program.error = program.error or error
            program.running -= 1
            program.turn.notify_all()

    me.program.running = len(partitions)
    threads = [
        threading.Thread(target=run, args=(me.program, me.known, *one, count))
        for one, count in zip(partitions, [4, *warps], strict=True)
    ]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    if me.program.error:
        raise me.program.error


def inline_asm(code, constraints, arguments, dtype, is_pure, pack):
    if code.startswith("prefetch"):
        return load(arguments[0])  # which checks the addresses
    if code.startswith("rcp"):
        return 1 / arguments[0]
    if code.startswith(("mul", "fma")):
        return (arguments[0].float() * arguments[1] + sum(arguments[2:])).to(dtype)
    return torch.as_tensor(arguments[0] >> arguments[1] if code.startswith("shr") else arguments[0]).to(dtype)


def scan(x, axis, combine):
    return torch.stack(list(itertools.accumulate(x.unbind(axis), combine)), axis)


def nothing(*args, **options):
    return None


LANGUAGE = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*DTYPES, "abs", "exp", "exp2", "log2", "rsqrt", "sum")},
    **dict.fromkeys(("SliceLayout", "DotOperandLayout", "SwizzledSharedLayout", "constexpr"), nothing),
    allocate_shared_memory=allocate,
    arange=lambda start, end, layout: torch.arange(start, end, dtype=torch.int32),
    associative_scan=scan,
    cast=lambda x, dtype, bitcast: x.view(dtype),
    cdiv=lambda a, b: (a + b - 1) // b,
    convert_layout=lambda x, layout, assert_trivial=False: x,
    full=lambda shape, value, dtype, layout: torch.full(shape, value, dtype=dtype),
    inline_asm_elementwise=inline_asm,
    join=lambda a, b: torch.stack([a, b], -1),
    load=load,
    max=torch.amax,
    maximum=lambda a, b: torch.clamp(a, min=b),
    minimum=lambda a, b: torch.clamp(a, max=b),
    num_programs=lambda axis: me.program.count,
    program_id=lambda axis: torch.tensor(me.program.index, dtype=torch.int32),
    split=lambda x: x.unbind(-1),
    static_range=range,
    store=store,
    warp_specialize=warp_specialize,
    where=lambda condition, a, b: torch.where(torch.as_tensor(condition), a, b),
    zeros=lambda shape, dtype, layout: torch.zeros(shape, dtype=dtype),
)
# By the names that the kernels' modules give them.
HOPPER = {
    "async_copy": SimpleNamespace(
        mbarrier_arrive=lambda barrier, increment_count: barrier.arrive(me.known | me.copies, count=me.threads),
        commit_group=nothing,
        wait_group=nothing,
    ),
    "async_load": async_load,
    "fence_async_shared": lambda: finish(me.unfenced, 0),
    "mbarrier": SimpleNamespace(
        MBarrierLayout=nothing,
        init=Barrier.__init__,
        expect=lambda barrier, expected: barrier.arrive(me.known, expected=expected),
        arrive=lambda barrier, pred=True: pred and barrier.arrive(me.known),
        wait=Barrier.wait,
        invalidate=Barrier.invalidate,
    ),
    "mma_v2": multiply,
    "sync_threads": nothing,
    "tma": SimpleNamespace(store_wait=lambda outstanding: finish(me.stores, outstanding)),
    "tma_load": tma_load,
    "tma_store": tma_store,
    "warpgroup_mma": warpgroup_mma,
    "warpgroup_mma_wait": warpgroup_mma_wait,
}


def translate(value):
    if isinstance(value, tl.constexpr):
        return translate(value.value)
    if isinstance(value, tl.dtype):
        return getattr(torch, {short: name for name, short in DTYPES.items()}[value.name])
    if isinstance(value, ModuleType):
        return LANGUAGE if value in (gl, tl) else value
    return emulated(value.fn) if hasattr(value, "fn") else value


@cache
def emulated(function):
    """Return a jit function's Python, with the names that it uses bound to this module's."""
    used = [one.argval for one in dis.get_instructions(function) if one.opname == "LOAD_GLOBAL"]
    known = function.__globals__
    names = {name: HOPPER[name] if name in HOPPER else translate(known[name]) for name in used if name in known}
    return FunctionType(function.__code__, names, argdefs=tuple(map(translate, function.__defaults__ or ())))


def as_argument(value):
    if isinstance(value, torch.Tensor):
        span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        return Pointer(value.as_strided([span if value.numel() else 0], [1]))
    if isinstance(value, tuple):
        return tuple(map(as_argument, value))
    return value if value is None or isinstance(value, TensorDescriptor) else torch.tensor(value)


def emulate_gluon():
    """From now on, run each launch of a Gluon kernel here."""
    launch = Kernel.__getitem__

    def run(kernel, grid, *arguments, num_warps, maxnreg=None, **named):
        for index in range(grid[0]):
            me.begin(Program(index, grid[0]), 0)
            others = {name: value if name.isupper() else as_argument(value) for name, value in named.items()}
            emulated(kernel.function.fn)(*map(as_argument, arguments), **others)
        report_build(build_name(kernel.name, "emulated"))

    def choose(kernel, grid):
        is_gluon = "gl" in kernel.function.fn.__globals__
        return (
            (lambda *arguments, **options: run(kernel, grid, *arguments, **options))
            if is_gluon
            else launch(kernel, grid)
        )

    Kernel.__getitem__ = choose
