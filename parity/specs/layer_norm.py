"""The spec of `modulated_layer_norm`."""

import torch

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import (
    MAX_RANGE_LENGTH,
    Case,
    DynamicSize,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    optional,
    plus,
    sizes_of,
    strict_only,
    tensor_specs,
    times,
)
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    GATE_VALUES,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.common import (
    beyond_fp16_case,
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    many_rows_case,
    memory_case,
    race_case,
    rounded_once_case,
    samples_apart,
    scale_cases,
)

_BY_TOKEN, _BY_SAMPLE = ("x", "update"), ("scale", "shift", "gate")
# Each entry of the launch table, with both sides of the first threshold.
_WIDTHS = (3, 512, 513, 1536, 3072, 5120)


def _outputs(template: Template) -> dict[str, TensorSpec]:
    return {"y": template["x"]} | ({} if template.get("update") is None else {"total": template["x"]})


def _initializers(template: Template) -> dict[str, Initializer]:
    return {"scale": lambda noise: 1 + noise / 4, "shift": times(0.25)}


def _resized(template: Template, batch: int, tokens: int) -> Template:
    sizes = dict.fromkeys(_BY_TOKEN, (batch, tokens)) | dict.fromkeys(_BY_SAMPLE, (batch,))
    return {**template, **{name: x.leading(*sizes[name]) for name, x in tensor_specs(template).items()}}


def _hostile(template: Template) -> list[Case]:
    small = _resized(template, 3, 23)
    return [
        *scale_cases(small, MAGNITUDE | RAGGED | BROADCAST, (1e-3, 32), _BY_TOKEN),
        beyond_fp16_case(small),
        Case("a mean far from zero", MAGNITUDE | PRECISION, small, fills={"x": plus(4)}),
        memory_case(small),
    ]


def _call(dtype: torch.dtype, shape: tuple[int, ...], *given: str, vectors: torch.dtype = torch.float32) -> Template:
    by_token, by_sample = TensorSpec(shape, dtype), TensorSpec((shape[0], shape[2]), vectors)
    return {name: by_token if name in _BY_TOKEN else by_sample for name in ("x", "scale", "shift", *given)}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def gated(*shape: int) -> Template:
        return _call(dtype, shape, "update", "gate")

    families = {}
    for family, given in (("alone", ()), ("an update", ("update",)), ("a gated update", ("update", "gate"))):
        usual = _call(dtype, (3, 23, 96), *given)
        apart = samples_apart((*usual, "dy"), ("y", "dx", "dscale"))
        families[family] = [
            *_hostile(usual),
            *calling_cases(usual, _resized(usual, 3, 40), _initializers(usual), "x", "dy", "scale", *given),
            rounded_once_case(usual),
            Case("a batch of 3", BROADCAST | LEAK, usual, probes=(apart,)),
            Case("rows of zeros", EMPTY, usual, fills=dict.fromkeys(_BY_TOKEN, lambda x: x * (x[..., :1] > 0))),
            guarded("a width of 600", RAGGED | MISCOMPILE, _call(dtype, (2, 9, 600), *given)),
            guarded("one token", RAGGED | BROADCAST, _resized(usual, 1, 1)),
            Case("no tokens", EMPTY, _resized(usual, 2, 0)),
            Case("a long sum", PRECISION | WRONG_PATH, _resized(usual, 1, 3001), fills={"dy": plus(2)}),
            many_rows_case(_call(dtype, (3, 2, 16), *given), *usual, *_outputs(usual)),
        ]
    usual = gated(3, 23, 96)
    return families | {
        "options": [
            Case("closed gates", GATE_VALUES, usual, fills={"gate": torch.relu, "scale": torch.relu}),
            Case("large eps", MAGNITUDE, {**usual, "eps": 0.5}),
            *strict_only(Case("no eps", MAGNITUDE | RAGGED, {**usual, "eps": 0.0})),
            Case("vectors in the working dtype", PRECISION, _call(dtype, (3, 23, 96), "update", "gate", vectors=dtype)),
            *optional(Case("an fp32 stream", PRECISION, {**usual, "x": TensorSpec((3, 23, 96), torch.float32)})),
        ],
        "widths": [guarded(str(width), RAGGED | MISCOMPILE, gated(2, 9, width)) for width in _WIDTHS],
        "large": [
            race_case(gated(2, 4096, 1536)),
            full_size_case("21 frames of Wan 1.3B", gated(21, 1560, 1536)),
            *huge_tensor_cases(gated(2, 64, 1536), 9, *usual, *_outputs(usual)),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    by_token = (*_BY_TOKEN, "dy", "dtotal")
    return {
        "batch": along(arguments, dict.fromkeys((*by_token, *_BY_SAMPLE), 0)),
        "tokens": along(arguments, dict.fromkeys(by_token, 1)),
        "width": along(arguments, dict.fromkeys((*by_token, *_BY_SAMPLE), -1)),
    }


def _free(template: Template) -> list[DynamicSize]:
    given = tensor_specs(template)
    tokens = {name: 1 for name in given if name in _BY_TOKEN}
    return [DynamicSize("batch", dict.fromkeys(given, 0)), DynamicSize("tokens", tokens, MAX_RANGE_LENGTH)]


MODULATED_LAYER_NORM = OpSpec(
    "modulated_layer_norm",
    reference.modulated_layer_norm,
    _outputs,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=lambda dtype, shape: _call(dtype, sizes_of(shape, "B", "T", "D")),
    free=_free,
)
