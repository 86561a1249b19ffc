"""The spec of `swiglu_mlp`."""

from collections.abc import Callable
from functools import partial

import torch

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import (
    Case,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    leading_sizes,
    optional,
    sizes_of,
    times,
)
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.common import (
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    many_rows_case,
    memory_case,
    race_case,
    samples_apart,
    scale_cases,
)
from twinops.parity.specs.projections import frozen_inputs, resized

_WEIGHTS = "gate_weight", "up_weight", "down_weight"


def _outputs(template: Template) -> dict[str, TensorSpec]:
    x = template["x"]
    return {"y": TensorSpec((*x.shape[:-1], template["down_weight"].shape[0]), x.dtype)}


def _initializers(template: Template) -> dict[str, Initializer]:
    return {name: times(template[name].shape[1] ** -0.5) for name in _WEIGHTS}


def _hostile(template: Template) -> list[Case]:
    small = resized(template, 67)
    # Gates of hundreds overflow exp. Small values keep the product within fp16.
    scale = template["x"].shape[-1] ** -0.5
    saturated = {"gate_weight": times(64 * scale), "up_weight": times(scale / 8)}
    return [
        *scale_cases(small, MAGNITUDE | RAGGED, (0.05, 8)),
        Case("saturated gates", MAGNITUDE, small, fills=saturated),
        Case("frozen inputs", WRONG_PATH, small, probes=(frozen_inputs,)),
        memory_case(small),
    ]


def _call(
    dtype: torch.dtype, shape: tuple[int, ...], hidden: int, outputs: int, stored: torch.dtype | None = None
) -> Template:
    shapes = (hidden, shape[-1]), (hidden, shape[-1]), (outputs, hidden)
    weights = (TensorSpec(one, stored or dtype) for one in shapes)
    return {"x": TensorSpec(shape, dtype), **dict(zip(_WEIGHTS, weights, strict=True))}


def across_rows(usual: Template) -> list[Case]:
    """Return an MLP's cases in which samples must stay apart, and in which many rows are summed."""
    apart = samples_apart(("x", "dy"), ("y", "dx"))
    shifted: Initializer = lambda noise: noise / 4 + 0.5  # noqa: E731
    return [
        Case("a batch of 2", BROADCAST | LEAK, usual, probes=(apart,)),
        Case("a long sum", PRECISION, resized(usual, 3001), fills=dict.fromkeys(("x", "dy"), shifted)),
    ]


def other_widths(call: Callable[[tuple[int, ...], int, int], Template]) -> list[Case]:
    """Return an MLP's cases whose widths fill no whole tile."""
    return [
        guarded(f"{width}, {hidden} and {outputs}", RAGGED | MISCOMPILE, call((19, width), hidden, outputs))
        for width, hidden, outputs in ((40, 72, 24), (7, 3, 5), (208, 448, 328))
    ]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_call, dtype)
    usual, autocast = call((2, 7, 64), 256, 64), call((19, 64), 256, 64, stored=torch.float32)
    return {
        "usual widths": [
            *_hostile(usual),
            *calling_cases(usual, resized(usual, 2, 11), {}, "x", "dy"),
            *across_rows(usual),
            *(guarded(f"{n} rows", RAGGED | BROADCAST, resized(usual, n)) for n in (1, 128, 129)),
            *optional(Case("one vector", BROADCAST, resized(usual))),
            Case("no rows", EMPTY, resized(usual, 2, 0)),
        ],
        "other widths": other_widths(call),
        "fp32 weights": [] if dtype == torch.float32 else optional(*_hostile(autocast)),
        "large": [
            many_rows_case(call((3, 64), 256, 64), "x", "y"),
            race_case(call((8192, 1024), 2816, 1024)),
            full_size_case("a layer of Qwen3.5-9B", call((1100, 4096), 12288, 4096)),
            *huge_tensor_cases(call((64, 256), 256, 256), 12, "x", "y"),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    hidden = along(arguments, {"gate_weight": 0, "up_weight": 0, "down_weight": 1})
    return leading(arguments, "x", "dy") | {"hidden": hidden}


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    rows, width, hidden = sizes_of(shape, "rows", "D", "H")
    return _call(dtype, (rows, width), hidden, width)


SWIGLU_MLP = OpSpec(
    "swiglu_mlp",
    reference.swiglu_mlp,
    outputs=_outputs,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    narrowed=_WEIGHTS,
    free=lambda template: leading_sizes(template, "x"),
)
