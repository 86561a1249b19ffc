"""The spec of `gelu_mlp`."""

from dataclasses import replace
from functools import partial

import torch

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import Case, Initializer, Template, TensorSpec, optional, sizes_of, times
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    MAGNITUDE,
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
    scale_cases,
)
from twinops.parity.specs.mlp import SWIGLU_MLP, across_rows, other_widths
from twinops.parity.specs.projections import frozen_inputs, resized

_PARAMETERS = "up_weight", "up_bias", "down_weight", "down_bias"


def _initializers(template: Template) -> dict[str, Initializer]:
    return {name: times(template[name].shape[1] ** -0.5 if "weight" in name else 0.5) for name in _PARAMETERS}


def _hostile(template: Template) -> list[Case]:
    small = resized(template, 131)
    return [
        # At 32, the cube overflows exp.
        *scale_cases(small, MAGNITUDE | RAGGED, (0.05, 32)),
        # With every input frozen, GELU runs in another kernel.
        Case("frozen inputs", WRONG_PATH, small, probes=(frozen_inputs,)),
        memory_case(small),
    ]


def _call(
    dtype: torch.dtype, shape: tuple[int, ...], hidden: int, outputs: int, stored: torch.dtype | None = None
) -> Template:
    shapes = (hidden, shape[-1]), (hidden,), (outputs, hidden), (outputs,)
    parameters = (TensorSpec(one, stored or dtype) for one in shapes)
    return {"x": TensorSpec(shape, dtype), **dict(zip(_PARAMETERS, parameters, strict=True))}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_call, dtype)
    usual = call((2, 7, 64), 256, 64)
    wan = full_size_case("a layer of Wan 1.3B", call((9001, 1536), 8960, 1536))
    return {
        "usual widths": [
            *_hostile(usual),
            *calling_cases(usual, resized(usual, 2, 11), {}, "x", "dy", "up_bias"),
            *across_rows(usual),
            *(guarded(f"{n} rows", RAGGED | BROADCAST, resized(usual, n)) for n in (1, 128)),
            Case("no rows", EMPTY, resized(usual, 2, 0)),
            *optional(Case("one vector", BROADCAST, resized(usual))),
            *optional(Case("fp32 weights", PRECISION, call((19, 64), 256, 64, stored=torch.float32))),
        ],
        "other widths": other_widths(call),
        "large": [
            many_rows_case(call((3, 64), 256, 64), "x", "y"),
            race_case(call((8192, 1024), 2816, 1024)),
            replace(wan, probes=(frozen_inputs,)),
            *huge_tensor_cases(call((64, 256), 256, 256), 9, "x", "y"),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    return leading(arguments, "x", "dy") | {
        "hidden": along(arguments, {"up_weight": 0, "up_bias": 0, "down_weight": 1})
    }


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    rows, width, hidden = sizes_of(shape, "rows", "D", "H")
    return _call(dtype, (rows, width), hidden, width)


GELU_MLP = replace(
    SWIGLU_MLP,
    name="gelu_mlp",
    reference=reference.gelu_mlp,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    narrowed=_PARAMETERS,
)
