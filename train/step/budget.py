"""Choose what each block keeps for its backward pass, and where, so that a step does only what its budget forces.

A step's memory is measured under full checkpointing, and its peak is predicted for blocks that keep more.
"""

import gc
import math
import os
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from fractions import Fraction
from functools import cache, partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from twinops import _compat
from twinops._compat import TorchDispatchMode, tree_leaves
from twinops.devices import gpu_capacity
from twinops.errors import UsageError
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.parity.gate.module_state import floats_in
from twinops.train.config import FREE
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import local
from twinops.train.recipe import Parts
from twinops.train.step.execution import Execution
from twinops.train.step.offloading import GIB, Offloader, room_for_weights
from twinops.train.step.recomputing import LEVELS, Forward, keeping_inputs, spread

# What `FREE` leaves for the allocator's gaps, the kernels' scratch memory and NCCL's buffers.
_MARGIN_SHARE, _MARGIN_GIB = 0.1, 2
# The share of the budget that a plan which offloads may fill. Offloading a little more costs next to no time.
_FILL = 0.95
# A fused kernel holds all its inputs and outputs at once. So a compiled block may hold this many more of its largest
# pointwise result than the uncompiled one that is measured. Wan 14B with a LoRA on its MLP holds 2.4 more.
_FUSED_TENSORS = 4

Plan = tuple[int, ...]  # each block's index of `LEVELS`


def _storages(tensors: Iterable[Any], device: torch.device) -> dict[int, torch.UntypedStorage]:
    shards = (local(x) for x in tensors if isinstance(x, Tensor))
    plain = (x for x in shards if type(x) in (Tensor, nn.Parameter) and x.device.type == device.type)
    return {id(storage): storage for storage in map(Tensor.untyped_storage, plain)}


def bytes_of(tensors: Iterable[Tensor], device: torch.device) -> int:
    """Return the bytes that this rank holds of these tensors on `device`. Shared memory counts once."""
    return sum(storage.nbytes() for storage in _storages(tensors, device).values())


class LiveBytes(TorchDispatchMode):
    """Counts the tensors that ops return, until they are freed. It sees no scratch memory within an op.

    Unlike the allocator's counters, it gives a resumed run the same numbers, and so the same plan.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._counted = device, set[int]()
        self.now = self.peak = 0
        self.largest = 0  # of the results of pointwise ops, which a compiler would fuse

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        given = _storages(tree_leaves((args, kwargs)), self._device)
        for key, storage in _storages(tree_leaves(result), self._device).items():
            if key not in given and key not in self._counted:
                self._counted.add(key)
                self.now += storage.nbytes()
                self.largest = max(self.largest, storage.nbytes() * (torch.Tag.pointwise in op.tags))
                weakref.finalize(storage, self._free, key, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.now -= size


class _Stage(NamedTuple):
    """A stretch of the passes, which ends when a block has run or is about to be recomputed."""

    peak: int
    block: int
    change: Sequence[int]  # in the bytes that the block holds beyond its inputs, at each of `LEVELS`
    inputs: int  # the change in the bytes of its inputs that it holds, of those that can be offloaded


class Footprint:
    """The memory of the passes that run under `live`, with `run` as each block's forward.

    `offloader` runs the blocks, if they can be offloaded. In these passes it offloads the inputs of all or of none.
    """

    def __init__(self, device: torch.device, offloader: Offloader | None = None) -> None:
        self.live, self._offloader = LiveBytes(device), offloader
        self._was_offloaded = bool(offloader and offloader.offloaded)
        self._stages: list[_Stage] = []
        self._extras: dict[Hashable, list[int]] = {}
        self.largest = 0  # the bytes of the largest tensor that a pointwise op makes in a block

    @property
    def blocks(self) -> set[int]:
        """The numbers of the blocks that have had a backward pass."""
        return {stage.block for stage in self._stages}

    def run(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        tensors = (*block.parameters(), *floats_in((args, kwargs)))
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            return type(block).forward(block, *args, **kwargs)
        kind = type(block), *((x.shape, x.dtype, x.requires_grad) for x in tensors)
        if kind not in self._extras:
            held = [self._held_by(partial(level, block, *args, **kwargs)) for level in LEVELS.values()]
            self._extras[kind] = [size - held[0] for size in held]
        has_run, inputs = False, self._offloader.input_bytes if self._offloader else 0

        def forward(*args: Any, **kwargs: Any) -> Any:
            if has_run:  # from here on, the block holds everything whatever it has kept
                self._end_stage(number, [-size for size in self._extras[kind]], -inputs)
            return type(block).forward(block, *args, **kwargs)

        result, has_run = checkpoint(forward, *args, use_reentrant=False, **kwargs), True
        self._end_stage(number, self._extras[kind], inputs)
        return result

    def _held_by(self, forward: partial[Any]) -> int:
        before, peak = self.live.now, self.live.peak
        self.live.largest = 0
        _result = forward()
        self.live.peak, self.largest = peak, max(self.largest, self.live.largest)
        return self.live.now - before

    def _end_stage(self, block: int, change: Sequence[int], inputs: int) -> None:
        self._stages.append(_Stage(self.live.peak, block, change, inputs))
        self.live.peak = self.live.now

    def peak(self, levels: Sequence[int], offloaded: Collection[int] = ()) -> int:
        """Return the peak that the passes would have with each block at its index of `LEVELS`.

        The `offloaded` blocks keep their inputs on the host.
        """
        extra = peak = 0
        for stage in self._stages:
            peak = max(peak, stage.peak + extra)
            extra += stage.change[levels[stage.block]]
            extra += stage.inputs * (self._was_offloaded - (stage.block in offloaded))
        arriving = max((stage.inputs for stage in self._stages if stage.block in offloaded), default=0)
        return max(peak, self.live.peak + extra) + arriving * (not self._was_offloaded)

    def adds_bytes(self, level: int) -> bool:
        """Return whether any block keeps more at this index of `LEVELS` than at the one before."""
        return any(sizes[level] > sizes[level - 1] for sizes in self._extras.values())


class Offload(NamedTuple):
    """How many blocks have their frozen weights on the host, and how many their inputs."""

    weights: int = 0
    inputs: int = 0


def budget_in_bytes(budget: float | str, device: torch.device) -> int:
    """Resolve the setting `memory_budget`. What is free is counted in whole GiB, so that runs on one card agree."""
    if not isinstance(budget, str):
        return math.ceil(min(budget * GIB, 2**62))
    free, total = torch.cuda.mem_get_info(device)[0], gpu_capacity(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    free = min(free, total - torch.cuda.memory_allocated(device))
    return max(0, math.floor((free - _MARGIN_SHARE * total) / GIB) - _MARGIN_GIB) * GIB


def avoid_fragmentation() -> None:
    """Turn on the allocator's expandable segments, unless the user has settings of their own.

    Without them, the gaps between tensors took 5 of 22 GiB, and a step that fitted ran out of memory.
    """
    if not any(map(os.environ.get, ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"))):
        _compat.set_allocator_settings("expandable_segments:True")
        torch.cuda.empty_cache()


def plans_for(blocks: int) -> list[Plan]:
    """Return the plans from the leanest to the fastest. None has more than two levels, since each is compiled."""
    plans = [
        tuple(level + more for more in spread(blocks, Fraction(count, blocks)))
        for level in range(len(LEVELS) - 1)
        for count in range(blocks)
    ]
    return [*plans, (len(LEVELS) - 1,) * blocks]


def offloads_for(weights: int, inputs: int) -> list[Offload]:
    """Return what to offload, from the most to the least. Weights go first, since they are copied one way only."""
    more = [Offload(weights, count) for count in range(inputs, 0, -1)]
    return more + [Offload(count) for count in range(weights, 0, -1)]


class MemoryPlanner:
    """Runs the blocks of `parts`, each keeping what the plan says. Until `fit` is called, they keep their inputs.

    With an `offloader`, which is set from outside, it can go below that by moving weights and inputs to the host.
    """

    def __init__(
        self,
        budget: int,
        execution: Execution,
        parts: Parts,
        optimizers: Sequence[Optimizer],
        ranks: Ranks,
        check: CompileCheck,
    ) -> None:
        self._execution, self._parts, self._optimizers, self._ranks = execution, parts, optimizers, ranks
        self.budget = -ranks.all_reduce_max([-budget])[0]
        self._plans = plans_for(len(parts.blocks))
        self._choices: list[tuple[Plan, Offload]] = []  # from the leanest to the fastest
        self._peaks: list[int] = []  # of each choice, on any rank and for any batch so far
        self._adding = [False] * len(LEVELS)
        self.plan, self.peak = self._plans[0], 0
        self.offloader: Offloader | None = None
        self.offload = Offload()
        self._is_arranged = False  # the weights and the offloader are as `offload` says
        self._has_run_out = False  # of memory, in a pass that was measured
        self._wrapped: Callable[[Forward], Forward] = cache(check.compile) if execution.compile else lambda level: level
        self._run: Callable[..., Any] = self._as_planned
        for number, block in enumerate(parts.blocks):
            block.forward = MethodType(partial(self._forward, number), block)

    def _forward(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(number, block, *args, **kwargs)

    def _as_planned(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        level = self.plan[number] if torch.is_grad_enabled() else 0  # so that passes without gradients share a graph
        return self._wrapped([*LEVELS.values()][level])(block, *args, **kwargs)

    def _leanest(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return keeping_inputs(block, *args, **kwargs)

    def _compiling(self, number: int, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._as_planned(number, block, *args, **kwargs)
        self._as_planned(number, block, *args, **kwargs)
        return self._leanest(number, block, *args, **kwargs)

    @contextmanager
    def _running(self, run: Callable[..., Any]) -> Iterator[None]:
        before, self._run = self._run, run
        try:
            yield
        finally:
            self._run = before

    @property
    def _room(self) -> float:
        """The bytes of frozen weights that may stay on the device during work that no plan has counted."""
        if self.offloader is None:
            return math.inf
        return 0 if self._has_run_out else room_for_weights(self.offloader.weights.stored_bytes(), self.budget)

    @property
    def is_tight(self) -> bool:
        """Whether the run needs the host, so that checks and clips get as much of the device as can be freed."""
        return self._room < math.inf or any(self.offload)

    def make_room(self) -> None:
        """Clear the device for a check, a validation or a clip, as far as the budget calls for. `arrange` undoes it."""
        if self.offloader is not None:
            self.offloader.weights.keep_at_most(self._room)
            self.offloader.offloaded = range(len(self._parts.blocks) * self.is_tight)
            self.offloader.is_idle = self._is_arranged = False
            self._forget_free_blocks()

    def arrange(self) -> None:
        """Store the weights where the plan has them."""
        if self.offloader is not None and not self._is_arranged:
            self._forget_free_blocks()
            self.offloader.weights.stream(self.offload.weights)
            self.offloader.offloaded = self._offloaded(self.offload.inputs)
            self.offloader.is_idle = not (self.offload.inputs or self.offloader.weights.take_turns)
            self._is_arranged = True

    def _forget_free_blocks(self) -> None:
        """Empty the allocator's cache, where a matrix would split a check's large block and keep all of it reserved."""
        if self.is_tight:
            torch.cuda.empty_cache()

    def _offloaded(self, count: int) -> set[int]:
        blocks = len(self._parts.blocks)
        return {
            number for number, is_kept in enumerate(spread(blocks, Fraction(blocks - count, blocks))) if not is_kept
        }

    @contextmanager
    def leanest(self) -> Iterator[None]:
        """Have the blocks keep only their inputs, on the host if the run needs it. That leaves room for an audit."""
        self.make_room()
        try:
            with self._running(self._leanest):
                yield
        finally:
            if self.offloader is not None:
                self.offloader.unpin()  # a check may need the host's memory next

    def fit(self, passes: Callable[[int], None], micro_batches: int) -> None:
        """Take the fastest plan that fits this step and those measured before. All ranks must call this.

        `passes` runs one micro-batch that many times for every objective, from no gradients.
        """
        # From the second on, the gradients are there from the start.
        footprint, blocks = self._measure(partial(passes, min(micro_batches, 2))), self._parts.blocks
        fixed, weights = self._fixed_bytes(micro_batches), self.offloader.weights if self.offloader else None
        if self._execution.compile and self._execution.device.type == "cuda":
            fixed += _FUSED_TENSORS * footprint.largest
        choices = [(self._plans[0], one) for one in offloads_for(weights.blocks, len(blocks))] if weights else []
        choices += [(plan, Offload()) for plan in self._plans]
        # Blocks that this step has left out, such as another expert's, may have the larger half of a plan.
        is_partial = any(_is_trained(block) and number not in footprint.blocks for number, block in enumerate(blocks))
        frozen = cache(weights.peak_bytes) if weights else lambda streamed: 0

        def peak_of(plan: Plan, offload: Offload) -> int:
            offloaded = self._offloaded(offload.inputs)
            mirrored = plan[::-1], {len(blocks) - 1 - number for number in offloaded}
            activations = max(footprint.peak(*one) for one in [(plan, offloaded), *[mirrored] * is_partial])
            return fixed + frozen(offload.weights) + activations

        peaks = [peak_of(*choice) for choice in choices]
        adding = [level == 0 or footprint.adds_bytes(level) for level in range(len(LEVELS))]
        self._peaks = self._ranks.all_reduce_max(list(map(max, self._peaks or peaks, peaks)))
        self._adding = list(map(bool, self._ranks.all_reduce_max(list(map(max, self._adding, adding)))))
        self._choices = choices
        self.choose()
        with self._ranks.together():
            if self.peak > self.budget and self._execution.memory_budget != FREE:
                raise UsageError(
                    f"--memory-budget is {self._budget_shown}, but a step takes about {_gib(self.peak)} even if every "
                    f"block is recomputed{' and offloaded' * bool(weights)}: raise it, or {self._ways_to_shrink()}"
                )
        if self._execution.compile:
            # A graph is checked in fp64 at its first call, for which a step under the plan may have no room left.
            self.make_room()
            with self._running(self._compiling):
                passes(1)

    def choose(self) -> None:
        """Take the fastest measured choice that fits `budget`, or else the leanest. All ranks must call this."""
        most, device = self.budget, self._execution.device
        if device.type == "cuda":  # a budget of the whole card would leave nothing for the allocator's gaps
            most = -self._ranks.all_reduce_max([-min(most, round((1 - _MARGIN_SHARE) * gpu_capacity(device)))])[0]
        limits = [most * (_FILL if any(offload) else 1) for _, offload in self._choices]
        chosen = max((number for number, peak in enumerate(self._peaks) if peak <= limits[number]), default=0)
        (self.plan, self.offload), self.peak = self._choices[chosen], self._peaks[chosen]
        self._is_arranged = False

    def _measure(self, passes: Callable[[], None]) -> Footprint:
        while True:
            with self.leanest():
                footprint = Footprint(self._execution.device, self.offloader)
                try:
                    with self._running(footprint.run), footprint.live:
                        passes()
                    return footprint
                except torch.OutOfMemoryError:
                    if self.offloader is None or self._has_run_out or self._ranks.size > 1:  # the others wait
                        raise
            self._has_run_out = True
            gc.collect()

    def _fixed_bytes(self, micro_batches: int) -> int:
        """Return the bytes that a step holds and that its passes have not shown. The gradients must be there."""
        parts, execution = self._parts, self._execution
        owners = *(one.module for one in parts.objectives), *parts.saved.values(), *parts.frozen.values()
        tensors = [
            x
            for one in owners
            for x in ((*one.parameters(), *one.buffers()) if isinstance(one, nn.Module) else one.values())
        ]
        movable = self.offloader.weights.tensors if self.offloader else ()
        total = bytes_of((x for x in tensors if x not in movable), execution.device)
        total += sum(one.state_bytes() for one in self._optimizers)
        if micro_batches > 1:  # a later one may reach other parameters, and a CUDA graph copies all gradients
            trained = (x for one in self._optimizers for x in one.parameters)
            total += bytes_of((x for x in trained if x.grad is None or execution.cuda_graphs), execution.device)
        if execution.layout.fsdp:  # it gathers two blocks in bf16, into memory that no op returns
            total += 4 * max(sum(x.numel() for x in block.parameters()) for block in parts.blocks)
        return total

    @property
    def _budget_shown(self) -> str:
        return f"{self.budget / GIB:.4g} GiB"

    def describe(self) -> str:
        """Return what the plan takes, and what the blocks that are trained keep."""
        levels = [level for level, block in zip(self.plan, self._parts.blocks, strict=True) if _is_trained(block)]
        counts = Counter(map(self._kept_at, sorted(levels or self.plan, reverse=True)))
        kept = "; ".join(f"{what} in {count}" for what, count in counts.items())
        taken = f"about {_gib(self.peak)} a step, {'within' if self.peak <= self.budget else 'above'} the budget"
        said = f"{taken} of {self._budget_shown}. Of {counts.total()} blocks, kept for the backward pass: {kept}"
        if self.offloader is None or not any(self.offload):
            return said
        weights, (streamed, inputs) = self.offloader.weights, self.offload
        size = _gib(weights.stored_bytes() - weights.stored_bytes(streamed))
        moved = [f"the frozen weights of {streamed} of {weights.blocks} blocks ({size})"] * bool(streamed)
        moved += [f"the inputs of {inputs} of {len(self._parts.blocks)} blocks"] * bool(inputs)
        return f"{said}. On the host, and copied behind the compute: {', and '.join(moved)}"

    def advice(self) -> str:
        """Return what to change after running out of memory."""
        lower = f"give a --memory-budget below {_gib(self.peak, ROUND_FLOOR)}, or "
        return lower * (self.peak > min(self._peaks, default=0)) + self._ways_to_shrink()

    def _ways_to_shrink(self) -> str:
        state = sum(one.state_bytes() for one in self._optimizers if one.objective.optimizer.name == "adamw")
        is_large = state > self.budget / 4 and not self._execution.layout.shards_weights
        return self._execution.ways_to_shrink() + ", or start anew with --optimizer adamw8bit" * is_large

    def _kept_at(self, level: int) -> str:
        if level == len(LEVELS) - 1:
            return [*LEVELS][level]
        return ", ".join(name for name, adds in [*zip(LEVELS, self._adding, strict=True)][: level + 1] if adds)


def _is_trained(block: nn.Module) -> bool:
    return any(x.requires_grad for x in block.parameters())


def _gib(size: int, rounding: str = ROUND_CEILING) -> str:
    """Return a size to three digits. Rounded up, it is a budget that holds that size."""
    return f"{float(Context(prec=3, rounding=rounding).divide(size, GIB)):g} GiB"
