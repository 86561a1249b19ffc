"""Compare a parallel layout with one process, which rank 0 also runs.

Both take each step on the same weights and the same global batch, and their raw gradients are compared. The one
process then updates with the layout's gradients, and the weights are compared. So rounding never builds up, and a late
step is held to the same bound as the first. In bf16, a step's passes are repeated before its update: see `Repeats`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch
from torch import Tensor

from twinops.errors import RunError
from twinops.models.weights import Box
from twinops.train.compare.differences import (
    MOST_PASSES,
    SLACK,
    TOLERANCE,
    Difference,
    Losses,
    Repeats,
    Shards,
    by_model,
    difference,
    floored_norms,
    norm,
    perturbed,
    relative,
    weights_of,
)
from twinops.train.config import LoopConfig, ParallelConfig
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.parallel.shards import gather_shards, merge_shards
from twinops.train.recipe import Recipe
from twinops.train.step import execution
from twinops.train.trainer import StepResult, Trainer

# In fp32, a gradient may be off by this many times what one ulp of noise on the weights does to the one process's.
_ROUNDINGS = 4
# Two updates from the same gradient differ only where a vector unit rounds differently from a scalar one.
_UPDATE_TOLERANCE, _ULPS = 1e-4, 2
# A CPU may round an offloaded momentum differently from a GPU, and iterations in bf16 magnify one such bit.
_MUON_TOLERANCE = 0.05


@dataclass(frozen=True)
class Compared:
    """The differences in a step's gradients, or with no `results` in the weights after it. Step 0 is the start."""

    step: int
    found: list[Difference]
    results: tuple[StepResult, StepResult] | None = None  # the layout's, and the one process's

    @property
    def divergence(self) -> Difference | None:
        """The first tensor beyond its bound."""
        return next((one for one in self.found if one.exceeds), None)

    @property
    def worst(self) -> Difference:
        """The largest error. After repeats, a tensor that is all rounding would always win, so it is passed over."""
        return max(self.found, key=lambda one: (one.passes == 1 or not one.is_inconclusive, one.error))


class LayoutComparison:
    def __init__(self, config: LoopConfig, open_recipe: Callable[[], Recipe], ranks: Ranks) -> None:
        with ranks.together(patient=True):
            recipe = open_recipe()
        self.trainer, self._ranks = Trainer(config, recipe, ranks=ranks), ranks
        self._before: dict[str, Tensor] = {}
        self._in_bf16 = execution.compute_dtype(self.trainer.device.type) == torch.bfloat16
        self._was_repeated = False  # this step's passes
        # The same micro-batches, so that dropout is the same too.
        single = replace(config, parallel=ParallelConfig(), micro_batch_size=self.trainer.execution.micro_batch_size)
        with ranks.together(patient=True):
            if ranks.is_main:
                self._single = Trainer(single, open_recipe(), ranks=ALONE)
                self._single.graphs = None  # a replay would miss a perturbation, and a layout has none either

    def steps(self, count: int) -> Iterator[Compared]:
        """Yield each comparison, up to the first divergence. All ranks call it."""
        for compared in self._every_step(count):
            yield compared
            if compared.divergence is not None:
                return

    def _every_step(self, count: int) -> Iterator[Compared]:
        for _ in range(count):
            # Weights are read only after the next step's passes, so that an overlapped all-gather does overlap them.
            ours = self.trainer.step(before_update=self._before_update)
            yield self._weights_compared
            yield self._ranks.on_main(partial(self._compare_gradients, ours))
        self._read_weights()
        yield self._weights_compared

    def _before_update(self, norms: Sequence[Tensor]) -> None:
        self._read_weights()
        self._norms = [one.to("cpu", copy=True) for one in norms]
        self._gradients = self._gather(_gradients(self.trainer))
        goes_on = self._in_bf16 and self._weights_compared.divergence is None
        self._was_repeated = goes_on and self._ranks.on_main(self._needs_repeats)
        if self._was_repeated:
            gradients = [(x, x.grad) for x in _trained(self.trainer).values()]
            self._repeat_passes()
            for x, gradient in gradients:
                x.grad = gradient

    def _read_weights(self) -> None:
        self.trainer.settle()
        weights = self._gather(_trained(self.trainer))
        self._weights_compared = self._ranks.on_main(partial(self._compare_weights, weights))

    def _gather(self, tensors: Mapping[str, Tensor]) -> dict[str, Shards]:
        """Gather each tensor's shards on rank 0. A replica with the same bits takes no memory."""
        gathered = {}
        for name, shards in gather_shards(tensors, self._ranks):
            first = dict(reversed(shards))
            gathered[name] = [(box, first[box] if first[box].equal(x) else x) for box, x in shards]
        return gathered

    def _pass_in_one_process(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Run the one process's passes, and return its gradients and its losses."""
        losses = _run_passes(self._single)
        gradients = {name: x.cpu() for name, x in _gradients(self._single).items()}
        _require_finite(list(gradients.values()), self._single.steps_done + 1)
        return gradients, losses

    def _pass_in_layout(self) -> tuple[dict[str, Shards], dict[str, Tensor]]:
        losses = _run_passes(self.trainer)
        return self._gather(_gradients(self.trainer)), losses

    def _needs_repeats(self) -> bool:
        """Return False if the real pass decides: it is as close as fp32 would be, or is not finite."""
        self._own, self._own_losses = self._pass_in_one_process()
        self._verdicts = _within_tolerance(self._gradients, self._own)
        return TOLERANCE < max(one.error for one in self._verdicts) < math.inf

    def _repeat_passes(self) -> None:
        """Repeat the passes on all ranks, until rank 0 has its verdicts."""
        if self._ranks.on_main(partial(self._start_repeats, *self._pass_in_layout())):
            return
        for repeat in range(1, MOST_PASSES):
            with perturbed(self.trainer, repeat):
                got, losses = self._pass_in_layout()
            if self._ranks.on_main(partial(self._add_repeat, repeat, got, losses)):
                return

    def _start_repeats(self, again: Mapping[str, Shards], losses: Mapping[str, Tensor]) -> bool:
        """Begin the statistics, given a rerun of the layout's real pass. Return True if the verdicts are in."""
        self._verdicts, self._losses = _unmatched(again, self._own), losses
        if not self._verdicts:
            with perturbed(self._single, 1, forward=False) as scale:
                rescaled, _ = self._pass_in_one_process()
            self._repeats = Repeats(self._gradients, self._own, _paired(losses, self._own_losses))
            self._repeats.check_rerun({name: merge_shards(shards) for name, shards in again.items()}, rescaled, scale)
            self._verdicts = self._repeats.conclude() or []
        return bool(self._verdicts)

    def _add_repeat(self, repeat: int, got: Mapping[str, Shards], losses: Mapping[str, Tensor]) -> bool:
        """Return True if the verdicts are in."""
        self._verdicts = _unmatched(got, self._own)
        if not self._verdicts:
            with perturbed(self._single, repeat) as scale:
                own, own_losses = self._pass_in_one_process()
            self._repeats.add(got, own, _paired(losses, own_losses), scale)
            self._verdicts = self._repeats.conclude() or []
        return bool(self._verdicts)

    def _compare_weights(self, weights: Mapping[str, Shards]) -> Compared:
        found, on_two_devices = [], self.trainer.mesh.layout.offload and self.trainer.device.type != "cpu"
        magnified = {
            x for one in self._single.optimizers if one.muon and on_two_devices for x in one.muon.matrices.values()
        }
        for name, x in _trained(self._single).items():
            allowed = _MUON_TOLERANCE if x in magnified else _UPDATE_TOLERANCE
            whole, x = merge_shards(weights[name]), x.detach()
            update = float((x.cpu() - self._before.get(name, x.cpu())).norm())
            rounding = _ULPS * torch.finfo(x.dtype).eps * float(x.norm()) / _UPDATE_TOLERANCE
            found.append(difference(name, weights[name], x, update + rounding, allowed))
            x.copy_(whole)
            self._before[name] = whole
        return Compared(self._single.steps_done, found)

    def _compare_gradients(self, ours: StepResult) -> Compared:
        found = list[Difference]()

        def exchange(norms: Sequence[Tensor]) -> None:
            _require_finite(norms, ours.step)
            found.extend(self._verdicts if self._in_bf16 else self._judge_in_fp32())
            for name, x in _gradients(self._single).items():
                x.copy_(merge_shards(self._gradients[name]) if name in self._gradients else x)
            for optimizer, own, theirs in zip(self._single._updater.due(ours.step), norms, self._norms, strict=True):
                # The norm of the layout's own gradients is free of the rounding that set the two apart.
                wanted, allowed = (optimizer.gradient_norm(), SLACK) if self._was_repeated else (own, _loosest(found))
                found.append(_scalar("the gradient norm", float(theirs), float(wanted), allowed))
                own.copy_(theirs)

        single = self._single.step(before_update=exchange)
        for key in (key for key in single.scalars if key.endswith("loss")):
            # The repeats have judged the loss of the layout's rerun, so the step need only have reported that one.
            wanted, allowed = (
                (self._losses[key], SLACK) if self._was_repeated else (single.scalars[key], _loosest(found))
            )
            found.append(_scalar(f"the {key}", ours.scalars[key], float(wanted), allowed))
        return Compared(ours.step, found, (ours, single))

    def _judge_in_fp32(self) -> list[Difference]:
        own = {name: x.cpu() for name, x in _gradients(self._single).items()}
        found = _within_tolerance(self._gradients, own)
        if not any(one.exceeds for one in found) or _unmatched(self._gradients, own):
            return found
        with _perturbed_by_one_ulp(self._single):
            self._single.accumulate_gradients()
        sizes = floored_norms(own)
        moved = {
            name: float((x.cpu() - own[name]).norm()) / (sizes[name] or 1.0)
            for name, x in _gradients(self._single).items()
        }
        usual = by_model(moved, median)  # a tensor of few elements may move little by chance
        bounds = {name: max(TOLERANCE, _ROUNDINGS * max(moved[name], usual[name])) for name in own}
        return [_gradient(name, self._gradients[name], x, sizes[name], bounds[name]) for name, x in own.items()]


@contextmanager
def _perturbed_by_one_ulp(trainer: Trainer) -> Iterator[None]:
    """Move every weight, frozen ones too, by up to one ulp of fp32, and restore them on exit."""
    ulp, generator = torch.finfo(torch.float32).eps, torch.Generator().manual_seed(0)
    weights = weights_of(trainer)
    before = [x.to("cpu", copy=True) for x in weights]
    for x, kept in zip(weights, before, strict=True):
        x.copy_(kept * (1 + ulp * (2 * torch.rand(x.shape, generator=generator) - 1)))
    try:
        yield
    finally:
        for x, kept in zip(weights, before, strict=True):
            x.copy_(kept)


def _trained(trainer: Trainer) -> dict[str, Tensor]:
    several = len(trainer.optimizers) > 1
    return {
        f"{one.objective.name}/" * several + name: x
        for one in trainer.optimizers
        for name, x in one.objective.module.named_parameters()
        if x.requires_grad
    }


def _gradients(trainer: Trainer) -> dict[str, Tensor]:
    return {name: x.grad for name, x in _trained(trainer).items() if x.grad is not None}


def _run_passes(trainer: Trainer) -> dict[str, Tensor]:
    """Return the losses, by their names in a step's scalars."""
    return trainer._updater.by_name(trainer.steps_done + 1, loss=[x.cpu() for x in trainer.accumulate_gradients()])


def _paired(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> Losses:
    return {name: (loss, theirs[name]) for name, loss in ours.items()}


def _require_finite(tensors: Sequence[Tensor], step: int) -> None:
    if not all(x.isfinite().all() for x in tensors):
        raise RunError(f"step {step}'s gradient is not finite in one process, so it can show nothing")


def _unmatched(first: Mapping[str, object], second: Mapping[str, object]) -> list[Difference]:
    names = sorted(first.keys() ^ second.keys())
    return [
        Difference(math.inf, f"the gradient of {name}, which only one of them has", allowed=TOLERANCE) for name in names
    ]


def _within_tolerance(got: Mapping[str, Shards], own: Mapping[str, Tensor]) -> list[Difference]:
    sizes = floored_norms(own)
    return _unmatched(got, own) or [_gradient(name, got[name], x, sizes[name], TOLERANCE) for name, x in own.items()]


def _gradient(name: str, shards: Shards, wanted: Tensor, size: float, allowed: float) -> Difference:
    found = difference(f"the gradient of {name}", shards, wanted, size, allowed)
    # A shard that is exactly zero on both sides has no share for a fault to be.
    norms = [norm(wanted[box.slices]) for box, x in dict(shards).items() if x.any() or wanted[box.slices].any()]
    return replace(found, resolution=relative((allowed + found.error) * size, min(norms, default=math.inf)))


def _loosest(found: list[Difference]) -> float:
    """Return the largest bound of any gradient, which is what a scalar is allowed."""
    return max((one.allowed for one in found), default=TOLERANCE)


def _scalar(what: str, got: float, wanted: float, allowed: float) -> Difference:
    found = difference(what, [(Box((), ()), torch.tensor(got))], torch.tensor(wanted), abs(wanted), allowed)
    return replace(found, resolution=allowed + found.error)
