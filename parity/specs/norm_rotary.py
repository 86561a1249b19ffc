"""The spec of `rms_norm_rotary`."""

from dataclasses import replace
from functools import partial

import torch

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis
from twinops.parity.judge.cases import Case, Initializer, Template, TensorSpec, sizes_of, strict_only
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, MAGNITUDE, MISCOMPILE, PRECISION, RAGGED, WRONG_PATH
from twinops.parity.specs.common import (
    beyond_fp16_case,
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    long_sum_case,
    many_rows_case,
    race_case,
    rounded_once_case,
)
from twinops.parity.specs.rotary import ROTARY

# Each entry of the launch table, with both sides of its threshold.
_HEADS = ((1, 2), (3, 6), (12, 128), (16, 128), (17, 128), (40, 128))


def _initializers(template: Template) -> dict[str, Initializer]:
    return {**ROTARY.fills(template), "weight": lambda noise: 1 + noise / 4}


def _hostile(template: Template) -> list[Case]:
    cases = ROTARY.hostile(template)
    return [beyond_fp16_case(cases[0].template), *cases]


def _call(dtype: torch.dtype, *shape: int, others: torch.dtype = torch.float32) -> Template:
    _, tokens, heads, size = sizes_of(shape, "B", "T", "H", "D")
    tables = dict.fromkeys(("cos", "sin"), TensorSpec((tokens, size // 2), others))
    return {"x": TensorSpec(shape, dtype), "weight": TensorSpec((heads * size,), others), **tables}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_call, dtype)
    usual = call(2, 13, 3, 32)
    unequal: Initializer = lambda noise: noise * (1 + 3 * torch.arange(3, device=noise.device)[:, None])  # noqa: E731
    return {
        "width 96": [
            *_hostile(usual),
            *calling_cases(usual, call(2, 20, 3, 32), _initializers(usual), "x", "dy", "cos"),
            rounded_once_case(usual),
            Case("heads of unequal size", BROADCAST | WRONG_PATH, usual, fills={"x": unequal}),
            Case("rows of zeros", EMPTY, usual, fills={"x": lambda noise: noise * (noise[..., :1, :1] > 0)}),
            guarded("one token", RAGGED | BROADCAST, call(1, 1, 3, 32)),
            Case("no tokens", EMPTY, call(2, 0, 3, 32)),
            long_sum_case(call(1, 3001, 3, 32)),
        ],
        "options": [
            Case("large eps", MAGNITUDE, {**usual, "eps": 0.5}),
            *strict_only(Case("no eps", MAGNITUDE | RAGGED, {**usual, "eps": 0.0})),
            Case("weight and tables in the working dtype", PRECISION, call(2, 13, 3, 32, others=dtype)),
        ],
        "widths": [guarded(f"{heads} of {n}", RAGGED | MISCOMPILE, call(2, 9, heads, n)) for heads, n in _HEADS],
        "large": [
            many_rows_case(call(2, 1, 1, 16), "x", "y"),
            race_case(call(2, 4096, 12, 128)),
            full_size_case("a clip of Wan 1.3B", call(1, 29120, 12, 128)),
            *huge_tensor_cases(call(2, 60, 12, 128), 7, "x", "y"),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    return {name: axis for name, axis in ROTARY.axes(arguments).items() if name != "heads"}  # the norm spans them


RMS_NORM_ROTARY = replace(
    ROTARY,
    name="rms_norm_rotary",
    reference=reference.rms_norm_rotary,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=lambda dtype, shape: _call(dtype, *shape),
)
