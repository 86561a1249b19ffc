"""Choose what each block keeps for its backward pass, so that a step recomputes only what its memory budget forces."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from fractions import Fraction
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from twinops.errors import UsageError
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.train.config import FREE
from twinops.train.optim.optimizer import Optimizer
from twinops.train.parallel.ranks import Ranks
from twinops.train.recipe import Parts
from twinops.train.step.execution import Execution
from twinops.train.step.footprint import Footprint, bytes_of
from twinops.train.step.recomputing import LEVELS, Forward, keeping_inputs, spread

GIB = 2**30
# What `FREE` leaves for the allocator's gaps, the kernels' scratch memory and NCCL's buffers.
_MARGIN_SHARE, _MARGIN_GIB = 0.1, 2

Plan = tuple[int, ...]  # each block's index of `LEVELS`


def budget_in_bytes(budget: float | str, device: torch.device) -> int:
    """Resolve the setting `memory_budget`. What is free is counted in whole GiB, so that runs on one card agree."""
    if not isinstance(budget, str):
        return math.ceil(min(budget * GIB, 2**62))
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return max(0, math.floor((free - _MARGIN_SHARE * total) / GIB) - _MARGIN_GIB) * GIB


def plans_for(blocks: int) -> list[Plan]:
    """Return the plans from the leanest to the fastest. None has more than two levels, since each is compiled."""
    plans = [
        tuple(level + more for more in spread(blocks, Fraction(count, blocks)))
        for level in range(len(LEVELS) - 1)
        for count in range(blocks)
    ]
    return [*plans, (len(LEVELS) - 1,) * blocks]


class MemoryPlanner:
    """Runs the blocks of `parts`, each keeping what the plan says. Until `fit` is called, they keep their inputs."""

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
        self._peaks = [0] * len(self._plans)  # of each plan, on any rank and for any batch so far
        self._adding = [False] * len(LEVELS)
        self.plan, self.peak = self._plans[0], 0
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

    def leanest(self) -> AbstractContextManager[None]:
        """Return a context in which blocks keep only their inputs, which leaves room for an audit."""
        return self._running(self._leanest)

    def fit(self, passes: Callable[[int], None], micro_batches: int) -> None:
        """Take the fastest plan that fits this step and those measured before. All ranks must call this.

        `passes` runs one micro-batch that many times for every objective, from no gradients.
        """
        footprint = Footprint(self._execution.device)
        with self._running(footprint.run), footprint.live:
            passes(min(micro_batches, 2))  # from the second on, the gradients are there from the start
        fixed, blocks = self._fixed_bytes(micro_batches), self._parts.blocks
        # Blocks that this step has left out, such as another expert's, may have the larger half of a plan.
        is_partial = any(_is_trained(block) and number not in footprint.blocks for number, block in enumerate(blocks))
        peaks = [fixed + max(map(footprint.peak, [plan, *[plan[::-1]] * is_partial])) for plan in self._plans]
        adding = [level == 0 or footprint.adds_bytes(level) for level in range(len(LEVELS))]
        self._peaks = self._ranks.all_reduce_max(list(map(max, self._peaks, peaks)))
        self._adding = list(map(bool, self._ranks.all_reduce_max(list(map(max, self._adding, adding)))))
        fitting = [number for number, peak in enumerate(self._peaks) if peak <= self.budget]
        self.plan, self.peak = self._plans[chosen := max(fitting, default=0)], self._peaks[chosen]
        with self._ranks.together():
            if not fitting and self._execution.memory_budget != FREE:
                raise UsageError(
                    f"--memory-budget is {_gib(self.budget)}, but a step takes about {_gib(self.peak)} even if every "
                    f"block is recomputed: raise it, or {self._execution.ways_to_shrink()}"
                )
        if self._execution.compile:
            # A graph is checked in fp64 at its first call, for which a step under the plan may have no room left.
            with self._running(self._compiling):
                passes(1)

    def _fixed_bytes(self, micro_batches: int) -> int:
        """Return the bytes that a step holds and that its passes have not shown. The gradients must be there."""
        parts, execution = self._parts, self._execution
        owners = *(one.module for one in parts.objectives), *parts.saved.values(), *parts.frozen.values()
        tensors = [
            x
            for one in owners
            for x in ((*one.parameters(), *one.buffers()) if isinstance(one, nn.Module) else one.values())
        ]
        total = bytes_of(tensors, execution.device) + sum(one.state_bytes() for one in self._optimizers)
        if micro_batches > 1:  # a later one may reach other parameters, and a CUDA graph copies all gradients
            trained = (x for one in self._optimizers for x in one.parameters)
            total += bytes_of((x for x in trained if x.grad is None or execution.cuda_graphs), execution.device)
        if execution.layout.fsdp:  # it gathers two blocks in bf16, into memory that no op returns
            total += 4 * max(sum(x.numel() for x in block.parameters()) for block in parts.blocks)
        return total

    def describe(self) -> str:
        """Return what the plan takes, and what the blocks that are trained keep."""
        levels = [level for level, block in zip(self.plan, self._parts.blocks, strict=True) if _is_trained(block)]
        counts = Counter(map(self._kept_at, sorted(levels or self.plan, reverse=True)))
        kept = "; ".join(f"{what} in {count}" for what, count in counts.items())
        taken = f"about {_gib(self.peak)} a step, {'within' if self.peak <= self.budget else 'above'} the budget"
        return f"{taken} of {_gib(self.budget)}. Of {counts.total()} blocks, kept for the backward pass: {kept}"

    def advice(self) -> str:
        """Return what to change after running out of memory."""
        lower = f"give a --memory-budget below {_gib(self.peak)}, or " * (self.peak > self._peaks[0])
        return lower + self._execution.ways_to_shrink()

    def _kept_at(self, level: int) -> str:
        if level == len(LEVELS) - 1:
            return [*LEVELS][level]
        return ", ".join(name for name, adds in [*zip(LEVELS, self._adding, strict=True)][: level + 1] if adds)


def _is_trained(block: nn.Module) -> bool:
    return any(x.requires_grad for x in block.parameters())


def _gib(size: int) -> str:
    return f"{size / GIB:.3g} GiB"
