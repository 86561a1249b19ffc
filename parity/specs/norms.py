"""The specs of `rms_norm`, `add_rms_norm` and `gated_rms_norm`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import (
    MAX_RANGE_LENGTH,
    Case,
    DynamicSize,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    leading_sizes,
    optional,
    strict_only,
    tensor_specs,
    times,
)
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, MAGNITUDE, MISCOMPILE, PRECISION, RAGGED, WRONG_PATH
from twinops.parity.specs.common import (
    beyond_fp16_case,
    calling_cases,
    guarded,
    huge_tensor_cases,
    long_sum_case,
    many_rows_case,
    memory_case,
    race_case,
    rounded_once_case,
    scale_cases,
)

# Each entry of the launch table, with both sides of the first thresholds.
_WIDTHS = (2, 128, 129, 1024, 1536, 4096, 5120, 20000)
# transformers gives the gated norm one row for each head of each token.
_MAX_HEAD_ROWS = 2**20


def _outputs(template: Template) -> dict[str, TensorSpec]:
    x, residual = template["x"], template.get("residual")
    if residual is None:
        return {"y": x}
    return {"y": x, "total": TensorSpec(x.shape, torch.promote_types(x.dtype, residual.dtype))}


def _initializers(template: Template) -> dict[str, Initializer]:
    return {"weight": lambda noise: 1 - template.get("weight_offset", 0.0) + noise / 4}


def _with_rows(template: Template, rows: int) -> Template:
    rowwise = {name: tensor for name, tensor in tensor_specs(template).items() if name != "weight"}
    return {
        **template,
        **{name: TensorSpec((rows, tensor.shape[-1]), tensor.dtype) for name, tensor in rowwise.items()},
    }


def _hostile(template: Template) -> list[Case]:
    small = _with_rows(template, 67)
    scaled = scale_cases(small, MAGNITUDE | RAGGED, (1e-3, 16, 32), ("x", "residual", "gate"))
    return [*scaled, beyond_fp16_case(small), memory_case(small)]


def _families(second: str | None, dtype: torch.dtype) -> dict[str, list[Case]]:
    """Return the sweep's cases. `second` names the norm's second input, if it has one."""

    def call(*shape: int, weight: torch.dtype | None = dtype, other: torch.dtype = dtype, **options: Any) -> Template:
        tensors = {"x": TensorSpec(shape, dtype)} | ({second: TensorSpec(shape, other)} if second else {})
        return {**tensors, "weight": None if weight is None else TensorSpec(shape[-1:], weight), **options}

    usual, rounding = call(3, 23, 96), (probes.rounds_like_reference,)
    zero_rows: Initializer = lambda noise: noise * (noise[..., :1] > 0)  # noqa: E731
    mixed = call(67, 96, weight=torch.float32, other=torch.float32)
    options = [
        Case("no weight", WRONG_PATH, call(67, 96, weight=None)),
        *optional(
            Case("fp32 weight and second input", PRECISION, mixed, probes=rounding),
            Case("one vector", BROADCAST, call(96)),
        ),
        rounded_once_case(usual),
        Case("large eps", MAGNITUDE, call(67, 96, eps=0.5)),
        *strict_only(Case("no eps", MAGNITUDE | RAGGED, call(67, 96, eps=0.0))),
        Case("rows of zeros", EMPTY, usual, fills={"x": zero_rows, "residual": lambda noise: noise * 0}),
        Case("one row", RAGGED | BROADCAST, call(1, 96)),
        Case("four axes", BROADCAST, call(2, 5, 3, 96)),
        Case("no rows", EMPTY, call(2, 0, 96)),
        long_sum_case(call(3001, 96)),
    ]
    if second is None:
        options.append(Case("weight offset", WRONG_PATH, call(67, 96, weight_offset=1.0), probes=rounding))
        options.append(
            Case("rounded before the weight", PRECISION, call(67, 96, round_before_weight=True), probes=rounding)
        )
    if second == "gate":
        sigmoid = call(67, 96, activation="sigmoid")
        options.append(Case("a sigmoid gate", WRONG_PATH, sigmoid, probes=rounding))
        options.append(Case("a saturated sigmoid gate", MAGNITUDE, sigmoid, fills={"gate": times(32)}))
    batched = ("x", "y", "residual", "total", "gate")
    return {
        "width 96": [*_hostile(usual), *calling_cases(usual, call(3, 40, 96), {}, "x", "dy", *filter(None, [second]))],
        "options": options,
        "widths": [guarded(str(width), RAGGED | MISCOMPILE, call(19, width)) for width in _WIDTHS],
        "large": [
            many_rows_case(call(3, 16), *batched),
            race_case(call(8192, 1024)),
            replace(race_case(call(65536, 128)), name="20 repeats on narrow rows"),
            *huge_tensor_cases(call(64, 1024), 7, *batched),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    rowwise = ("x", "residual", "gate", "dy", "dtotal")
    return leading(arguments, *rowwise) | {"width": along(arguments, dict.fromkeys((*rowwise, "weight"), -1))}


def _free(max_rows: int, template: Template) -> list[DynamicSize]:
    return leading_sizes(template, "x", "residual", "gate", max_rows=max_rows)


def _spec(function: Callable[..., Any], second: str | None) -> OpSpec:
    def shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
        return dict.fromkeys(filter(None, ["x", second]), TensorSpec(shape, dtype)) | {
            "weight": TensorSpec(shape[-1:], dtype)
        }

    families = partial(_families, second)
    free = partial(_free, _MAX_HEAD_ROWS if second == "gate" else MAX_RANGE_LENGTH)
    name = function.__name__
    return OpSpec(
        name,
        function,
        _outputs,
        fills=_initializers,
        hostile=_hostile,
        families=families,
        axes=_axes,
        shaped=shaped,
        free=free,
    )


RMS_NORM = _spec(reference.rms_norm, None)
ADD_RMS_NORM = _spec(reference.add_rms_norm, "residual")
GATED_RMS_NORM = _spec(reference.gated_rms_norm, "gate")
