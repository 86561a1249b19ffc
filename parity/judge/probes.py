"""Probes: checks that run a trial's function again under another condition, and raise Fault if it goes wrong."""

import inspect
import mmap
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import nan
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from twinops._compat import DynamoError, dynamo_config
from twinops.parity.judge.cases import Probe
from twinops.parity.judge.trial import Tensors, Trial, max_difference
from twinops.parity.judge.verdicts import Fault, SkipCase

_BAND = 1024
_MARKER = 7777.0
# Matmuls that keep a stream busy for longer than a call takes to launch: 14 TFLOP in fp32.
_BALLAST, _PRODUCTS = 4096, 100
# Two fp32 results a few ulps apart round to different 16-bit values about once in a thousand.
_MIN_AGREEMENT = 0.97
# Inputs that `isolated` makes large. Large keys or gates would make the scan overflow, and 0 * inf is no leak.
_SAFE_TO_SCALE = ("x", "v", "dy", "do")


def _in_band(x: Tensor, before: int = _BAND) -> Tensor:
    """Return a copy of `x` with NaN before and after it in memory."""
    return x.new_full((before + x.numel() + _BAND,), nan)[before : before + x.numel()].view(x.shape).copy_(x)


def _transposed(x: Tensor) -> Tensor:
    axes = tuple(reversed(range(x.ndim)))
    return x.permute(axes).contiguous().permute(axes)


def _columns_of_wider(x: Tensor, axes: int = 1) -> Tensor:
    """Return `x` as a slice of a wider buffer's last `axes` dims, as when a fused projection is split."""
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
    """Check the same values with other strides, one tensor at a time."""
    for name, x in trial.tensors.items():
        for layout, arrange in _LAYOUTS.items() if x.ndim else ():
            try:
                results = trial.run(trial.tensors | {name: arrange(x)})
            except RuntimeError as error:
                if "align" not in str(error) or "CUDA error" in str(error):
                    raise
                trial.fail_if_strict(f"it refuses {name} {layout}")
            else:
                trial.require_right(results, f"with {name} {layout}")
    for name, x in trial.options.items():
        if isinstance(x, Tensor):
            spread = torch.stack([x, torch.zeros_like(x)], -1)[..., 0]
            trial.require_right(trial.run(trial.tensors, **{name: spread}), f"with {name} strided")


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def strided(x: Tensor, strides: Sequence[int], device: torch.device, gaps: float = 0) -> Tensor:
    """Return a copy of `x` with these strides. Along a stride of 0, it repeats the first value."""
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in strides)
    copy = torch.full((span_of(x.shape, strides),), gaps, dtype=x.dtype, device=device).as_strided(x.shape, strides)
    copy[once] = x.detach()[once]
    return copy


def with_strides(strides: Mapping[str, Sequence[int]]) -> Probe:
    """Return a probe that checks the same values with these strides, and NaN in the gaps."""

    def probe(trial: Trial) -> None:
        tensors = {name: strided(trial.tensors[name], one, trial.device, nan) for name, one in strides.items()}
        if any(max_difference(x, trial.tensors[name]) for name, x in tensors.items()):
            raise SkipCase("the strides overlap, and so cannot hold these values")
        trial.require_right(trial.run(trial.tensors | tensors), "with the run's strides")

    return _with_fixed_indices(probe)


def side_stream(trial: Trial) -> None:
    """Check on another CUDA stream than the default, where the inputs of each pass arrive late.

    They hold NaN until then, which a kernel that ignores the current stream reads.
    """
    stream, ballast = torch.cuda.Stream(trial.device), torch.zeros(_BALLAST, _BALLAST, device=trial.device)

    def attempt(products: int) -> Tensors:
        tensors = {name: torch.full_like(x, nan) for name, x in trial.tensors.items()}
        scratch = torch.empty_like(ballast)

        def arrive_late(names: Iterable[str]) -> None:
            torch.cuda.synchronize(trial.device)
            for _ in range(products):
                torch.mm(ballast, ballast, out=scratch)
            for name in names:
                tensors[name].copy_(trial.tensors[name])

        with torch.cuda.stream(stream):
            arrive_late(trial.inputs)
            leaves, outputs = trial.forward(trial.function, tensors)
            arrive_late(tensors.keys() - trial.inputs.keys())
            results = {name: x.detach() for name, x in outputs.items()} | trial.backward(leaves, outputs, tensors)
        torch.cuda.synchronize(trial.device)
        return results

    attempt(1)  # a stream's first allocations and workspaces wait for the device, which would hide the fault
    trial.require_right(attempt(_PRODUCTS), "on a side stream")


def _untouched(elements: int, like: Tensor) -> Tensor:
    """Allocate a flat buffer. On a CPU, only the pages that are written take memory."""
    if like.device.type != "cpu":
        return like.new_empty(elements)
    if not hasattr(mmap, "MAP_PRIVATE"):
        raise SkipCase("needs memory that is mapped without being reserved, which Windows lacks")
    no_reserve = 0x4000 * (sys.platform == "linux")
    try:
        pages = mmap.mmap(-1, elements * like.element_size(), mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    except OSError as error:
        raise SkipCase(f"needs more address space ({error.strerror})") from error
    return torch.frombuffer(pages, dtype=like.dtype)


def huge_strides(trial: Trial) -> None:
    """Check each tensor with a stride so large that offsets along dim 0 or 1 pass 2^31 elements."""
    for name, x in trial.tensors.items():
        for axis in (axis for axis in range(min(2, x.ndim - 1)) if x.shape[axis] > 1):
            first = x.movedim(axis, 0).contiguous()
            stride = (2**31 // (len(first) - 1) // 256 + 1) * 256
            backing = _untouched(stride * (len(first) - 1) + first[0].numel(), x)
            spread = backing.as_strided(first.shape, (stride, *first.stride()[1:])).copy_(first).movedim(0, axis)
            trial.require_right(trial.run(trial.tensors | {name: spread}), f"with {name} spread over 2^31 elements")
            del backing, spread


def fused_layout(trial: Trial) -> None:
    """Check with all tensors as slices of wider buffers, which is how models pass them."""
    tensors = {name: _columns_of_wider(x, max(1, x.ndim - 2)) if x.ndim else x for name, x in trial.tensors.items()}
    trial.require_right(trial.run(tensors), "on slices of wider buffers")


@contextmanager
def _marked_allocations(marker: float) -> Iterator[list[Tensor]]:
    """Fill each new floating-point tensor with `marker`, and collect the bands that follow them in memory."""
    bands = []

    def marking(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def marked(*args: Any, **kwargs: Any) -> Tensor:
            x = allocate(*args, **kwargs)
            if type(x) is not Tensor or not x.is_floating_point() or x.requires_grad or x.is_meta or "out" in kwargs:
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
    """Check that nothing outside the inputs is read, and that the results are written in full and no further."""
    banded = {name: _in_band(x) for name, x in trial.tensors.items()}
    runs = []
    for marker in (nan, _MARKER):
        with _marked_allocations(marker) as bands:
            runs.append(trial.run(banded))
        if not all(bool((band == 1).all()) for band in bands):
            raise Fault("memory beyond the end of a buffer was written")
        trial.require_right(runs[-1], f"with NaN around the inputs and {marker} in fresh memory")
    trial.require_same(runs[1], "with other values in fresh memory", runs[0])


def _other_integers(name: str, x: Tensor) -> Tensor:
    """Return another mask or index tensor that is as valid as `x`, and selects no less."""
    if x.dtype == torch.bool:
        return torch.ones_like(x)
    if name == "cu_seqlens":
        return x[0] + x[-1] - x.flip(0)
    return x.roll(1, -2 if x.ndim > 1 else -1) if x.ndim else x.clone()


def repeats(times: int = 1) -> Probe:
    """Return a probe that requires the same bits from `times` repeated calls.

    It calls with other inputs in between, changes arguments in place, and runs a delayed and a second backward pass.
    """

    def probe(trial: Trial) -> None:
        integers = {
            name: torch.zeros_like(x) if trial.strict else _other_integers(name, x)
            for name, x in trial.options.items()
            if isinstance(x, Tensor)
        }
        buffers = {name: x.clone() for name, x in trial.draw().items()}
        trial.run(buffers, **integers)
        for name, x in (buffers | integers).items():
            x.copy_((trial.tensors | trial.options)[name])
        for _ in range(times):
            trial.require_same(trial.run(buffers, **integers), "when the call was repeated")
        leaves, outputs = trial.forward(trial.function, trial.tensors)
        trial.forward(trial.function, trial.draw())
        try:
            passes = (trial.backward(leaves, outputs, trial.tensors, retain=True) for _ in range(2))
            again = [{name: x.clone() for name, x in gradients.items()} for gradients in passes]
        except RuntimeError as error:
            if "retain_graph=False" not in str(error):  # torch.compile reuses the buffers of a backward pass
                raise
            trial.fail_if_strict("its backward pass cannot run twice")
            again = [trial.backward(leaves, outputs, trial.tensors)]
        for condition, gradients in zip(("in a delayed backward", "in a second backward"), again, strict=False):
            trial.require_same(gradients, condition)

    return probe


def _require_right_if_changed(trial: Trial, results: Tensors, condition: str) -> None:
    """Check the results' shapes and dtypes, and score those whose bits differ from the first call's."""
    for name, x in results.items():
        if (x.shape, x.dtype) != trial.expected[name]:
            raise Fault(f"{condition}, {name} has the shape {list(x.shape)} and the dtype {x.dtype}", name)
    trial.require_right({name: x for name, x in results.items() if not x.equal(trial.results[name])}, condition)


def without_gradients(trial: Trial) -> None:
    """Check under `torch.no_grad`, as validation, sampling and a teacher model call the op."""
    _, outputs = trial.forward(torch.no_grad()(trial.function), trial.tensors)
    _require_right_if_changed(trial, outputs, "without gradients")


def under_autocast(trial: Trial) -> None:
    """Check that autocast leaves the results within tolerance. The fast ops ignore it."""
    autocasting = torch.autocast(trial.device.type, dtype=torch.bfloat16)(trial.function)
    _require_right_if_changed(trial, trial.run(trial.tensors, autocasting), "under autocast")


def frozen_inputs(trial: Trial) -> None:
    """Check in inference mode, with all inputs frozen, and with each one as the only frozen or trainable input."""
    _, outputs = trial.forward(torch.inference_mode()(trial.function), trial.tensors, trial.inputs)
    _require_right_if_changed(trial, outputs, "in inference mode")
    names = tuple(trial.inputs)
    subsets = [names, *((name,) for name in names), *(names[:at] + names[at + 1 :] for at in range(len(names)))]
    for frozen in filter(None, dict.fromkeys(subsets)):
        leaves, outputs = trial.forward(trial.function, trial.tensors, frozen)
        gradients = trial.backward(leaves, outputs, trial.tensors) if leaves else {}
        results = {name: x.detach() for name, x in outputs.items()} | gradients
        _require_right_if_changed(trial, results, f"with {', '.join(frozen)} frozen")


def _region(trial: Trial) -> Callable[..., Any]:
    """Return the function with a producer op before each input, for checkpointing or torch.compile to wrap."""

    def region(**arguments: Any) -> Any:
        return trial.function(**{name: x * 1 if name in trial.inputs else x for name, x in arguments.items()})

    return region


def recomputed(trial: Trial) -> None:
    """Check under activation checkpointing, recomputed outputs included, and under autocast."""
    region, returned = _region(trial), []

    def recording(**arguments: Any) -> Any:
        returned.append(region(**arguments))
        return returned[-1]

    with set_checkpoint_early_stop(False):
        results = trial.run(trial.tensors, partial(checkpoint, recording, use_reentrant=False))
    trial.require_right(results, "under checkpointing")
    _, again = trial.forward(lambda **_: returned[-1], trial.tensors)
    trial.require_right({name: x.detach() for name, x in again.items()}, "when recomputed")
    # Plain PyTorch follows autocast, and is then only as good as bf16.
    if trial.strict or next(iter(trial.inputs.values())).dtype == torch.bfloat16:
        autocasting = torch.autocast(trial.device.type, dtype=torch.bfloat16)(region)
        trial.require_right(trial.run(trial.tensors, autocasting), "under autocast")


def compiled(trial: Trial) -> None:
    """Check under torch.compile, alone and around checkpointing. An outside function may break the graph."""
    region, strict = _region(trial), trial.strict

    def both(**arguments: Any) -> Any:
        return checkpoint(region, use_reentrant=False, **arguments)

    # Tracing is what an op can get wrong. On a CPU, Inductor would add a minute of C++ for `x * 1`.
    backend = "inductor" if trial.device.type == "cuda" and strict else "aot_eager"
    with dynamo_config.patch(recompile_limit=4096, accumulated_recompile_limit=4096):
        for condition, function in (("under torch.compile", region), ("under both", both))[: 1 + strict]:
            traced = torch.compile(function, backend=backend, fullgraph=strict, dynamic=strict and function is region)
            try:
                results = trial.run(trial.tensors, traced)
            except DynamoError as error:
                if strict:
                    raise
                raise SkipCase(f"torch.compile cannot trace it ({type(error).__name__})") from error
            trial.require_right(results, condition)


def no_fallback(trial: Trial) -> None:
    """Check that the function does not call the reference, which would pass every other check."""
    called = set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, event, argument: called.add(frame.f_code))
    try:
        trial.forward(trial.function, trial.tensors)
    finally:
        sys.setprofile(before)
    definition = inspect.unwrap(trial.spec.reference)  # a decorator's code may be a fast op's too
    if getattr(definition, "__code__", None) in called and trial.function is not trial.spec.reference:
        trial.fail_if_strict(f"{', '.join(trial.outputs)} came from the reference itself")


def rounds_like_reference(trial: Trial) -> None:
    """Check that most outputs match the reference's bits. An extra rounding is within any tolerance, but not this."""
    _, expected = trial.forward(trial.spec.reference, trial.tensors)
    for name, x in expected.items():
        slack = 0 if x.element_size() == 2 else 2.0**-14 * x.abs().mean()
        agreement = ((trial.results[name] - x).abs() <= slack).double().mean().item()
        if agreement < _MIN_AGREEMENT:
            share = f"in only {agreement:.0%}" if trial.strict else f"in under {_MIN_AGREEMENT:.0%}"
            trial.fail_if_strict(f"{name} is rounded as in the reference {share} of elements")


def isolated(condition: str, changed: Mapping[str, Any], kept: Mapping[str, Any]) -> Probe:
    """Return a probe that changes some inputs at the indices `changed`, and requires the same results at `kept`."""

    def probe(trial: Trial) -> None:
        tensors, other = {name: x.clone() for name, x in trial.tensors.items()}, trial.draw()
        for name in changed.keys() & tensors.keys():
            tensors[name][changed[name]] = other[name][changed[name]] * (100 if name in _SAFE_TO_SCALE else 1)
        results = trial.run(tensors)
        for name in (name for name in kept if name in results):
            if gap := max_difference(results[name][kept[name]], trial.results[name][kept[name]]):
                patched = trial.results[name].clone()
                patched[kept[name]] = results[name][kept[name]]
                trial.require_right({name: patched}, condition)
                size = f"by up to {gap:.2e}" if trial.strict else "within rounding"
                trial.fail_if_strict(f"{condition}, {name} changed {size}")

    return _with_fixed_indices(probe)


def _with_fixed_indices(probe: Probe) -> Probe:
    """Mark a probe that indexes the tensors, so that a cut drops it."""
    probe.has_fixed_indices = True  # type: ignore[attr-defined]
    return probe


def zero_at(index: Any, *names: str) -> Probe:
    """Return a probe that requires the named results to be exactly zero at `index`."""

    def probe(trial: Trial) -> None:
        for name in names:
            if name in trial.results and bool(trial.results[name][index].any()):
                raise Fault(f"{name} {list(trial.results[name].shape)} is not zero at tokens that do not count")

    return _with_fixed_indices(probe)


def last_of_many_copies(copies: int, *batched: str) -> Probe:
    """Return a probe that repeats the batch `copies` times, and checks the last copy.

    `batched` names the arguments and outputs that have a batch dim.
    """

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

    return _with_fixed_indices(probe)
