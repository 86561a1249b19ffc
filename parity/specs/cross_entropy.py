"""The spec of `linear_cross_entropy`."""

from functools import partial

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import (
    Case,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    constant,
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
    RACE,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.common import (
    calling_cases,
    first_channel,
    guarded,
    huge_tensor_cases,
    memory_case,
    race_case,
    scale_cases,
)


def _outputs(template: Template) -> dict[str, TensorSpec]:
    return {"loss": TensorSpec((), torch.promote_types(template["x"].dtype, torch.float32))}


def _initializers(template: Template) -> dict[str, Initializer]:
    return {"weight": times(template["x"].shape[-1] ** -0.5), "dloss": lambda noise: -0.3 - noise.sigmoid() / 2}


def _with_rows(template: Template, *rows: int, ignored: slice = s_[3::5]) -> Template:
    vocabulary, width = template["weight"].shape
    labels = torch.randint(vocabulary, (torch.Size(rows).numel(),), generator=torch.Generator().manual_seed(0))
    labels[:1], labels[1:2], labels[ignored] = vocabulary - 1, 0, template.get("ignore_index", -100)
    x = TensorSpec((*rows, width), template["x"].dtype)
    return {**template, "x": x, "labels": labels.view(rows).to(template["labels"].dtype)}


def _hostile(template: Template) -> list[Case]:
    small = _with_rows(template, 67)
    ignored = (
        probes.isolated("when ignored rows changed", {"x": s_[3::5]}, {"loss": ..., "dx": ..., "dweight": ...}),
        probes.zero_at(s_[3::5], "dx"),
    )
    negative = {"x": first_channel(-16), "weight": first_channel(8, _initializers(template)["weight"])}
    return [
        *scale_cases(small, MAGNITUDE | RAGGED, (1e-3, 16, 32)),
        Case("logits near -128", MAGNITUDE | RAGGED, small, fills=negative),
        Case("ignored rows", EMPTY | LEAK, small, probes=ignored),
        Case("only ignored rows", EMPTY, _with_rows(template, 67, ignored=s_[:])),
        memory_case(small),
    ]


def _call(
    dtype: torch.dtype, vocabulary: int, width: int, *rows: int, weight: torch.dtype | None = None, **options: int
) -> Template:
    tensors = {"x": TensorSpec((width,), dtype), "weight": TensorSpec((vocabulary, width), weight or dtype)}
    return _with_rows({**tensors, "labels": torch.tensor(0), **options}, *rows)


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_call, dtype)
    usual = call(259, 40, 2, 7)
    return {
        "259 words": [*_hostile(usual), *calling_cases(usual, call(259, 40, 2, 11), _initializers(usual), "x")],
        "fp32 weight": [] if dtype == torch.float32 else optional(*_hostile(call(259, 40, 19, weight=torch.float32))),
        "32,000 words": optional(*_hostile(call(32000, 256, 19, weight=torch.float32))[1:3])
        if dtype == torch.bfloat16
        else [],
        "options": [
            *(guarded(f"{words} words", RAGGED, call(words, 40, 19)) for words in (2, 4096, 8192, 9001)),
            Case("a word as ignore_index", WRONG_PATH, call(259, 40, 19, ignore_index=7)),
            *optional(Case("int32 labels", WRONG_PATH, {**usual, "labels": usual["labels"].int()})),
            Case("1,100 rows", RAGGED | MISCOMPILE | PRECISION | WRONG_PATH, call(259, 40, 1100)),
            Case("the gradient of a mean", PRECISION, call(4096, 40, 19), fills={"dloss": constant(2.0**-8)}),
            *(Case(f"width {width}", RAGGED | WRONG_PATH, call(259, width, 19)) for width in (35, 1048)),
            Case("two labels for all rows", RAGGED | RACE, {**call(259, 40, 60), "labels": torch.arange(60) // 37}),
            Case("one row", BROADCAST, call(259, 40, 1)),
            Case("no rows", EMPTY, call(259, 40, 0)),
        ],
        "large": [
            race_case(call(50257, 256, 6000)),
            Case("slices at scale 16", MAGNITUDE, call(50257, 256, 6000), fills={"x": times(16)}, needs_gpu=True),
            *huge_tensor_cases(call(64, 1024, 64), 6, "x", "labels"),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    return leading(arguments, "x", "labels") | {"width": along(arguments, {"x": -1, "weight": -1})}


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    rows, width, words = sizes_of(shape, "rows", "D", "vocabulary")
    return _call(dtype, words, width, rows)


LINEAR_CROSS_ENTROPY = OpSpec(
    "linear_cross_entropy",
    reference.linear_cross_entropy,
    outputs=_outputs,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    narrowed=("weight",),
    free=lambda template: leading_sizes(template, "x"),
    refit=lambda template: _with_rows(template, *template["x"].shape[:-1]),
)
