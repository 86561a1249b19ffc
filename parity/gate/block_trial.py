"""Judge a compiled block of a model by the one tolerance rule.

Truth is the block in fp64 on the references. The cost of rounding is the error of the block as it runs uncompiled, when
its inputs and weights move by a roundoff. Both are given the tiles that the compiled block selected.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from twinops.fast.builds import recording_selections
from twinops.ops import Ops, op_names
from twinops.parity.gate.module_state import (
    children_checkpointed,
    floats_in,
    in_fp64,
    map_floats,
    state_kept,
    weights_changed,
)
from twinops.parity.judge.paging import with_paging
from twinops.parity.judge.tolerance import DRAWS_IN_DOUBT, Score, block_energy, roundoff, score
from twinops.parity.judge.trial import Tensors
from twinops.parity.registry import find_spec

Forward = Callable[..., Any]

DRAWS = "it draws random numbers, which differ with the dtype"
# The weights are moved by this share of themselves, so that a vector of ones hides no missing factor.
_WEIGHT_NOISE = 0.1
# A tensor under this share of its usual size is given that size: behind a zero, gradients are zero and show nothing.
_DORMANT = 0.1
# A gradient this much smaller than its rounding errors is zero by the maths, as that of a bias on all keys is.
_VANISHING = 1e-6
# What is at most this stands for -inf in an additive mask, and is not moved.
_MASKED = -1e4


def _exact_ops() -> Ops:
    return Ops(**{spec.name: spec.oracle or spec.reference for spec in map(find_spec, op_names())})


@dataclass(frozen=True)
class BlockVerdict:
    """A block's scores, or none if it was not finite. `stand_in` says why the eager block was the truth, if so."""

    scores: tuple[Score, ...]
    stand_in: str = ""
    is_finite: bool = True

    @property
    def failures(self) -> list[Score]:
        return [one for one in self.scores if one.status == "fail"]

    @property
    def swamped_outputs(self) -> list[str]:
        return [one.tensor for one in self.scores if one.status == "inconclusive" and one.tensor.startswith("output")]


@dataclass(frozen=True)
class BlockTrial:
    """One call of a block. `serving` makes the block use other ops, and `ops` are the fast ones with no gate.

    `local` gives this rank's shard of a tensor. A block that `exchanges` tensors with other ranks is run the same
    number of times whatever it shows.
    """

    block: nn.Module
    args: Sequence[Any]
    kwargs: dict[str, Any]
    serving: Callable[[Ops], AbstractContextManager[None]]
    ops: Ops
    local: Callable[[Tensor], Tensor] = Tensor.detach
    exchanges: bool = False
    eager_mode: Callable[[], AbstractContextManager[Any]] = nullcontext

    @property
    def device(self) -> torch.device:
        tensors = (*floats_in((self.args, self.kwargs)), *self.block.parameters(), *self.block.buffers())
        return next((x.device for x in tensors if x.ndim), torch.device("cpu"))

    def judge(self, compiled: Forward) -> BlockVerdict:
        """Compare the compiled block with the truth. The block, its gradients and the random state are kept."""
        generator = torch.Generator(self.device).manual_seed(0)
        with (
            weights_changed(self._weights, partial(_awake, generator)),
            saved_tensors_hooks(Tensor.detach, Tensor.detach),
        ):
            trial = self._mapped(partial(_awake_input, generator))
            with recording_selections() as masks:
                found, draws = trial._run(compiled)
            why, paged = DRAWS, partial(with_paging, device=self.device, at_once=self.exchanges)
            if not draws:
                try:
                    exact = partial(trial._run_in_fp64, masks)
                    # Several selections are handed out in turn, and recomputing would change their order.
                    truth = paged(exact, leaner=partial(exact, recomputes=len(masks) <= 1))
                except Exception as error:
                    if self.exchanges:
                        raise
                    why = f"it cannot run in fp64 ({type(error).__name__}: {str(error).partition(chr(10))[0][:120]})"
                else:
                    verdict = paged(partial(trial._compare, found, truth, masks, generator))
                    if self.exchanges or not verdict.swamped_outputs:
                        return verdict
                    why = "it computes something else in fp64"  # as where a large mask absorbs what is added to it
            truth = {name: x.double() for name, x in paged(partial(trial._run_eager, self.ops, masks)).items()}
            return replace(paged(partial(trial._compare, found, truth, masks, generator)), stand_in=why)

    def _run_in_fp64(self, masks: Sequence[Tensor], *, recomputes: bool = False) -> Tensors:
        with (
            in_fp64(self.block),
            torch.autocast(self.device.type, enabled=False),
            children_checkpointed(self.block) if recomputes else nullcontext(),
        ):
            return self._with_inputs(Tensor.double)._run_eager(_exact_ops(), masks)

    def _compare(
        self, found: Tensors, truth: Tensors, masks: Sequence[Tensor], generator: torch.Generator
    ) -> BlockVerdict:
        costs, count, unit = dict.fromkeys(truth, torch.zeros(())), 0, self._unit()
        for wanted in (DRAWS_IN_DOUBT,) if self.exchanges else (1, DRAWS_IN_DOUBT):
            while count < wanted:
                with weights_changed(self._weights, partial(_jittered_weight, generator, unit)):
                    moved = self._with_inputs(partial(_jittered, generator))._run_eager(self.ops, masks)
                costs = {name: costs[name] + block_energy(x.double() - truth[name]) for name, x in moved.items()}
                count += 1
            if not all(bool(cost.isfinite().all()) for cost in costs.values()):
                return BlockVerdict((), is_finite=False)
            scores = tuple(_score(name, found[name], x, costs[name] / count, unit) for name, x in truth.items())
            if all(one.status == "pass" for one in scores):
                break
        return BlockVerdict(scores)

    @property
    def _weights(self) -> list[Tensor]:
        return [self.local(x) for x in self.block.parameters() if x.is_floating_point()]

    def _unit(self) -> float:
        kind, tensors = self.device.type, (*floats_in((self.args, self.kwargs)), *self._weights)
        dtypes = [x.dtype for x in tensors]
        dtypes += [torch.get_autocast_dtype(kind)] * torch.is_autocast_enabled(kind)
        return max(map(roundoff, dtypes), default=0.0)

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "BlockTrial":
        """Return the trial with `change` of each floating-point input but a constant scalar. Aliases stay aliases."""
        changed: dict[int, Tensor] = {}

        def one(x: Tensor) -> Tensor:
            if id(x) not in changed:
                changed[id(x)] = change(x) if x.ndim or x.requires_grad else x
            return changed[id(x)]

        args, kwargs = map_floats(one, (tuple(self.args), self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def _with_inputs(self, change: Callable[[Tensor], Tensor]) -> "BlockTrial":
        """Return the trial with changed inputs, as new leaves."""
        return self._mapped(lambda x: change(x.detach()).requires_grad_(x.requires_grad))

    def _run(self, forward: Forward) -> tuple[Tensors, bool]:
        """Return the outputs and the gradients under a seeded upstream, and whether the block drew random numbers."""
        device, inputs = self.device, floats_in((self.args, self.kwargs))
        with torch.enable_grad():
            trial = self._mapped(_copy)  # the block may write to its inputs
        named = dict(self.block.named_parameters()) | {f"input {number}": x for number, x in enumerate(inputs)}
        leaves = {f"the gradient of {name}": x for name, x in named.items() if x.requires_grad}
        with (
            state_kept(self.block, (trial.args, trial.kwargs)) as stored,
            torch.random.fork_rng([device] * (device.type == "cuda")),
        ):
            before = _random_state(device)
            returned = floats_in(forward(self.block, *trial.args, **trial.kwargs))
            draws = not _random_state(device).equal(before)
            made = {f"output {number}": x for number, x in enumerate(returned)} | stored()
            # An output may be a mask, of whose infinities only the places and signs count.
            results = {name: self.local(x).nan_to_num(torch.nan, 1.0, -1.0) for name, x in made.items()}
            if leaves and (outputs := [x for x in made.values() if x.requires_grad]):
                generator = torch.Generator(device).manual_seed(0)
                # Exact in bf16, so that every dtype gets the same values.
                noise = (torch.randn(x.shape, device=device, generator=generator).bfloat16() for x in outputs)
                upstream = [one.to(x.dtype) for one, x in zip(noise, outputs, strict=True)]
                with torch.autocast(device.type, enabled=False):
                    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
                results |= dict(zip(leaves, map(self.local, gradients), strict=True))
        return results, draws

    def _run_eager(self, ops: Ops, masks: Sequence[Tensor]) -> Tensors:
        with self.serving(_with_selections(ops, masks)), self.eager_mode():
            return self._run(type(self.block).forward)[0]


def _score(name: str, result: Tensor, truth: Tensor, cost: Tensor, unit: float) -> Score:
    found = score(name, result, truth, cost, unit, live=True)
    return replace(found, status="pass") if found.status == "inconclusive" and found.allowed > 1 / _VANISHING else found


def _copy(x: Tensor) -> Tensor:
    """Clone a tensor with its strides, which the graph is compiled for. A view with gaps or repeats stays itself."""
    copy = x.clone()
    return copy if copy.stride() == x.stride() else x


def _noise(generator: torch.Generator, x: Tensor) -> Tensor:
    return torch.randn(x.shape, device=generator.device, generator=generator).to(x.device)


def _awake(generator: torch.Generator, weight: Tensor) -> Tensor:
    """Perturb a weight, and give one near zero, such as a LoRA factor or a gate, a usual size.

    A weight that has a sign keeps it, since a root may be taken of it.
    """
    inputs = weight[0].numel() if weight.ndim > 1 and len(weight) else 100
    usual, noise = 0.5 * inputs**-0.5, _noise(generator, weight)
    is_dormant = weight.float().square().mean().sqrt() < _DORMANT * usual
    awake = usual * torch.where(weight == 0, noise, weight.sign() * (1 + _WEIGHT_NOISE * noise))
    return torch.where(is_dormant, awake, weight * (1 + _WEIGHT_NOISE * noise))


def _awake_input(generator: torch.Generator, x: Tensor) -> Tensor:
    """Return an input of a usual size, as a new leaf. All zeros without a gradient may be a mask, and stay."""
    leaf = _copy(detached := x.detach())
    if x.requires_grad and leaf is not detached:
        leaf.copy_(torch.where(leaf.any(), leaf, _noise(generator, leaf)))
    return leaf.requires_grad_(x.requires_grad)


def _jittered_weight(generator: torch.Generator, unit: float, weight: Tensor) -> Tensor:
    """Move a weight by a roundoff of the matmul's dtype: autocast would round away fp32's, on every draw alike."""
    return _jittered(generator, weight, unit / 4 * (weight.ndim > 1))


def _jittered(generator: torch.Generator, x: Tensor, at_least: float = 0.0) -> Tensor:
    unit = max(roundoff(x.dtype), at_least)
    factor = torch.empty(x.shape, device=generator.device).uniform_(1 - unit, 1 + unit, generator=generator)
    return (x * factor.to(x.device)).to(x.dtype).where(x > _MASKED, x)


def _random_state(device: torch.device) -> Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def _with_selections(ops: Ops, masks: Sequence[Tensor]) -> Ops:
    """Return `ops` with these masks in turn in place of each top-k, whose near-ties rounding would decide."""
    upcoming = cycle(masks)

    def select_tiles(*_: Any, **__: Any) -> Tensor:
        mask = next(upcoming)
        return mask.nonzero()[:, -1].view(*mask.shape[:-1], -1)

    def video_sparse_attention(*args: Any, selection: Tensor | None = None, **options: Any) -> Tensor:
        return ops.video_sparse_attention(
            *args, selection=select_tiles() if selection is None else selection, **options
        )

    return replace(ops, **{one.__name__: one for one in (select_tiles, video_sparse_attention)}) if masks else ops
