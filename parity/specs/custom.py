"""Build the spec of a user's op from the names of its tensors' axes."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import torch

from twinops.errors import UsageError
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import Case, Initializer, OpSpec, Template, TensorSpec, sizes_of
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    GATE_VALUES,
    MAGNITUDE,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.common import calling_cases, guarded, memory_case, scale_cases

_AROUND_BLOCKS = (1, 2, 63, 64, 65, 139, 1100)


def op_spec(
    reference: Callable[..., Any],
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    sizes: Mapping[str, int],
    name: str | None = None,
    fixed: Collection[str] = (),
    fp32: Collection[str] = (),
    fills: Mapping[str, Initializer] | None = None,
    options: Mapping[str, Any] | None = None,
) -> OpSpec:
    """Return the spec of an op of your own, with cases for its values, sizes and layouts.

    inputs, outputs: each floating-point tensor's axes, as in "batch tokens width".
    sizes: a small usual size for each axis. Each one that is not `fixed` is also tried from 1 to 1,100.
    fp32: the tensors that stay in fp32 in every dtype.
    fills: for inputs that normal noise does not suit, a function from such noise to their values. The noise is
        also tried at other scales.
    options: the call's other arguments.
    The reference must compute in at least fp32, and keep fp64.
    """
    axes = {tensor: text.split() for tensor, text in {**inputs, **outputs}.items()}
    fills, options = dict(fills or {}), dict(options or {})
    _require_consistent(reference, inputs, outputs, axes, sizes, {*fp32, *fills}, {*fixed}, options)

    def tensor_spec(tensor: str, dtype: torch.dtype, sizes: Mapping[str, int]) -> TensorSpec:
        return TensorSpec(tuple(sizes[axis] for axis in axes[tensor]), torch.float32 if tensor in fp32 else dtype)

    def call(dtype: torch.dtype, **changed: int) -> Template:
        return {**{tensor: tensor_spec(tensor, dtype, {**sizes, **changed}) for tensor in inputs}, **options}

    def results(template: Template) -> dict[str, TensorSpec]:
        for x in (x for x in inputs if len(template[x].shape) != len(axes[x])):
            declared = f"op_spec gave it the axes {inputs[x]!r}: reshape it, or declare the axes that it has"
            raise UsageError(f"{name}: {x} has the shape {list(template[x].shape)}, and {declared}")
        given = {axis: size for x in inputs for axis, size in zip(axes[x], template[x].shape, strict=True)}
        dtype = next((template[tensor].dtype for tensor in inputs if tensor not in fp32), torch.float32)
        return {tensor: tensor_spec(tensor, dtype, {**sizes, **given}) for tensor in outputs}

    def hostile(template: Template) -> list[Case]:
        scaled = [tensor for tensor in inputs if tensor not in fills]
        first, *others = scale_cases(template, MAGNITUDE | PRECISION, (1, 1e-3, 32, 16), scaled)
        # An initializer keeps an input in its domain, so its noise is scaled, and not its result.
        initialized = (
            Case(
                f"{tensor} from noise at scale {n:g}",
                MAGNITUDE | GATE_VALUES,
                template,
                fills={tensor: partial(_scaled, initializer, n)},
            )
            for n in (32, 1e-3, 4)
            for tensor, initializer in fills.items()
        )
        return [first, *initialized, *others, memory_case(template)]

    def families(dtype: torch.dtype) -> dict[str, list[Case]]:
        free, expanded = [axis for axis in sizes if axis not in fixed], (*inputs, *(f"d{x}" for x in outputs))
        other = call(dtype, **{axis: sizes[axis] + 3 for axis in free[:1]})
        expanded = tuple(x for x in expanded if axes[x if x in inputs else x[1:]])
        return {"usual sizes": [*hostile(call(dtype)), *calling_cases(call(dtype), other, fills, *expanded)]} | {
            axis: [
                guarded(str(n), RAGGED | BROADCAST | MISCOMPILE | WRONG_PATH, call(dtype, **{axis: n}))
                for n in _AROUND_BLOCKS
            ]
            for axis in free
        }

    def cuts(arguments: Arguments) -> dict[str, Axis]:
        by_tensor = {x if x in inputs else f"d{x}": names for x, names in axes.items()}
        dims = {axis: {x: names.index(axis) for x, names in by_tensor.items() if axis in names} for axis in sizes}
        return {axis: along(arguments, dims[axis]) for axis in sizes if axis not in fixed}

    def shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
        return call(dtype, **dict(zip(sizes, sizes_of(shape, *sizes), strict=True)))

    name = name or reference.__name__
    return OpSpec(
        name,
        reference,
        results,
        fills=lambda template: fills,
        hostile=hostile,
        families=families,
        axes=cuts,
        shaped=shaped,
    )


def _scaled(initializer: Initializer, scale: float, noise: torch.Tensor) -> torch.Tensor:
    return initializer(noise * scale)


def _require_consistent(
    reference: Callable[..., Any],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    axes: Mapping[str, list[str]],
    sizes: Mapping[str, int],
    tensors_named: set[str],
    axes_named: set[str],
    options: Mapping[str, Any],
) -> None:
    used, arguments = {axis for names in axes.values() for axis in names}, {*inputs, *options}
    problems = {
        "it needs an input and an output": [""] * (not inputs or not outputs),
        "sizes lacks the axis": (used | axes_named) - sizes.keys(),
        "no tensor has the axis": sizes.keys() - used,
        "there is no tensor named": tensors_named - axes.keys(),
        "the reference has no argument": arguments - inspect.signature(reference).parameters.keys(),
        "a name serves two tensors or gradients:": ({*inputs} & {*outputs}) | ({f"d{x}" for x in axes} & {*axes}),
    }
    for problem, names in problems.items():
        if names:
            raise UsageError(f"op_spec: {problem} {', '.join(sorted(names))}".strip())
