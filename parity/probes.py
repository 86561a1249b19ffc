"""Checks that one call cannot make. Each reruns a trial's function under another condition."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from math import nan
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from twinops.parity.cases import Probe
from twinops.parity.trial import Fault, Trial

_BAND = 1024
_MARKER = 7777.0
# Two fp32 results a few ulps apart round to different 16-bit values about once in a thousand.
_LEAST_AGREEMENT = 0.97


def _in_band(x: Tensor, before: int = _BAND) -> Tensor:
    return x.new_full((before + x.numel() + _BAND,), nan)[before : before + x.numel()].view(x.shape).copy_(x)


def _transposed(x: Tensor) -> Tensor:
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def _columns_of_wider(x: Tensor, axes: int = 1) -> Tensor:
    """As when one projection's output is split. Heads may be split off after the columns."""
    rows = x.flatten(-min(axes, x.ndim))
    nothing = torch.full_like(rows, nan)
    return torch.cat([nothing, rows, nothing], -1).chunk(3, -1)[1].view(x.shape)


_LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "transposed": _transposed,
    "a slice of a wider buffer": _columns_of_wider,
    "a slice of a fused projection": partial(_columns_of_wider, axes=2),
    "at an odd address": partial(_in_band, before=1),
}


def layouts(trial: Trial) -> None:
    """The same values with other strides, one tensor at a time."""
    for name, x in trial.tensors.items():
        for layout, arrange in _LAYOUTS.items() if x.ndim else ():
            trial.require_right(trial.run(trial.tensors | {name: arrange(x)}), f"with {name} {layout}")
    for name, x in trial.options.items():
        if isinstance(x, Tensor):
            spread = torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
            trial.require_right(trial.run(trial.tensors, **{name: spread}), f"with {name} strided")


def fused_layout(trial: Trial) -> None:
    """All tensors at once as slices of wider buffers, which is how models pass them."""
    tensors = {name: _columns_of_wider(x, max(1, x.ndim - 2)) if x.ndim else x for name, x in trial.tensors.items()}
    trial.require_right(trial.run(tensors), "on slices of wider buffers")


@contextmanager
def _marked_allocations(marker: float) -> Iterator[list[Tensor]]:
    """Fill each new floating-point tensor with `marker`, and collect the bands that follow them in memory."""
    bands = []

    def marking(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def marked(*args: Any, **kwargs: Any) -> Tensor:
            x = allocate(*args, **kwargs)
            if type(x) is not Tensor or not x.is_floating_point() or x.requires_grad or x.is_meta:
                return x
            buffer = x.new_full((x.numel() + _BAND,), marker)
            bands.append(buffer[x.numel() :].fill_(1.0))
            return x.set_(buffer.untyped_storage(), 0, x.shape, x.stride())

        return marked

    with ExitStack() as stack:
        for owner, name in ((torch, "empty"), (torch, "empty_like"), (Tensor, "new_empty")):
            stack.enter_context(patch.object(owner, name, marking(getattr(owner, name))))
        yield bands


def guard_bands(trial: Trial) -> None:
    """Nothing outside the inputs is read, every element of the results is written, and nothing beyond them."""
    banded = {name: _in_band(x) for name, x in trial.tensors.items()}
    runs = []
    for marker in (nan, _MARKER):
        with _marked_allocations(marker) as bands:
            runs.append(trial.run(banded))
        if not all(bool((band == 1).all()) for band in bands):
            raise Fault("memory beyond the end of a buffer was written")
        trial.require_right(runs[-1], f"with NaN around the inputs and {marker} in fresh memory")
    trial.require_same(runs[1], "with other values in fresh memory", runs[0])


def repeats(times: int = 1) -> Probe:
    """Other inputs in between, integer arguments changed in place and a second backward change no bit."""

    def probe(trial: Trial) -> None:
        integers = {name: torch.zeros_like(x) for name, x in trial.options.items() if isinstance(x, Tensor)}
        trial.run(trial.draw(), **integers)
        for name, x in integers.items():
            x.copy_(trial.options[name])
        for _ in range(times):
            trial.require_same(trial.run(trial.tensors, **integers), "when the call was repeated")
        leaves, outputs = trial.forward(trial.function, trial.tensors)
        trial.forward(trial.function, trial.draw())
        for _ in range(2):
            trial.require_same(trial.backward(leaves, outputs, trial.tensors, retain=True), "in a delayed backward")

    return probe


def transforms(trial: Trial) -> None:
    """Under autocast, checkpointing, torch.compile and both, with the op's inputs produced inside the region."""

    def region(**arguments: Any) -> Any:
        return trial.function(**{name: x * 1 if name in trial.inputs else x for name, x in arguments.items()})

    def autocasting(**arguments: Any) -> Any:
        with torch.autocast(trial.device.type, dtype=torch.bfloat16):
            return region(**arguments)

    def recomputed(**arguments: Any) -> Any:
        return checkpoint(region, use_reentrant=False, **arguments)

    trial.require_right(trial.run(trial.tensors, autocasting), "under autocast")
    trial.require_right(trial.run(trial.tensors, recomputed), "under checkpointing")
    # Tracing is what an op can get wrong. On a CPU, Inductor would add a minute of C++ for `x * 1`.
    backend = "inductor" if trial.device.type == "cuda" else "aot_eager"
    with torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
        for condition, function in (("under torch.compile", region), ("under both", recomputed)):
            compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=function is region)
            trial.require_right(trial.run(trial.tensors, compiled), condition)


def no_fallback(trial: Trial) -> None:
    """A function that calls the reference would pass everything else."""
    called = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        trial.forward(trial.function, trial.tensors)
    finally:
        sys.setprofile(before)
    if trial.spec.reference.__code__ in called and trial.function is not trial.spec.reference:
        raise Fault(f"{', '.join(trial.outputs)} came from the reference itself")


def rounds_like_reference(trial: Trial) -> None:
    """An extra or a missing rounding is within any tolerance, but changes the last bit of many outputs."""
    _, expected = trial.forward(trial.spec.reference, trial.tensors)
    for name, x in expected.items():
        slack = 0 if x.element_size() == 2 else 2.0**-14 * x.abs().mean()
        agreement = ((trial.results[name] - x).abs() <= slack).double().mean().item()
        if agreement < _LEAST_AGREEMENT:
            raise Fault(f"{name} {list(x.shape)} is rounded as in the reference in only {agreement:.0%} of elements")


def isolated(condition: str, changed: Mapping[str, Any], kept: Mapping[str, Any]) -> Probe:
    """Large values at the indices `changed` of some inputs change no bit at the indices `kept` of some results."""

    def probe(trial: Trial) -> None:
        tensors, other = {name: x.clone() for name, x in trial.tensors.items()}, trial.draw()
        for name in changed.keys() & tensors.keys():
            tensors[name][changed[name]] = other[name][changed[name]] * (100 if name in _ANY_SIZE else 1)
        results = trial.run(tensors)
        names = [name for name in kept if name in results]
        expected = {name: trial.results[name][kept[name]] for name in names}
        trial.require_same({name: results[name][kept[name]] for name in names}, condition, expected)

    return probe


# Large keys or gates would make the scan overflow, and 0 * inf is no leak.
_ANY_SIZE = ("x", "v", "dy", "do")


def zero_at(index: Any, *names: str) -> Probe:
    def probe(trial: Trial) -> None:
        for name in names:
            if bool(trial.results[name][index].any()):
                raise Fault(f"{name} {list(trial.results[name].shape)} is not zero at tokens that do not count")

    return probe


def far_from_the_start(copies: int, *batched: str) -> Probe:
    """The last of many copies of the batch is right too. `batched` names the arguments and outputs that grow."""

    def probe(trial: Trial) -> None:
        def grow(name: str, x: Any) -> Any:
            grows = isinstance(x, Tensor) and (name in batched or name.removeprefix("d") in batched)
            return x.repeat(copies, *[1] * (x.ndim - 1)) if grows else x

        results = trial.run(
            {name: grow(name, x) for name, x in trial.tensors.items()},
            **{name: grow(name, x) for name, x in trial.options.items()},
        )
        names = [name for name in results if name in batched or name.removeprefix("d") in batched]
        last = {name: results[name][-trial.truth[name].shape[0] :] for name in names}
        trial.require_right(last, f"in the last of {copies} copies of the batch")

    return probe
