"""The spec of `rotary`."""

from functools import partial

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
    sizes_of,
)
from twinops.parity.judge.fault_kinds import (
    ALIASING,
    BROADCAST,
    EMPTY,
    MAGNITUDE,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    STRAY_MEMORY,
    WRONG_PATH,
)
from twinops.parity.specs.common import (
    calling_cases,
    guarded,
    huge_tensor_cases,
    many_rows_case,
    memory_case,
    race_case,
    rounded_once_case,
    scale_cases,
)


def _initializers(template: Template) -> dict[str, Initializer]:
    return {"cos": lambda noise: (3 * noise).cos(), "sin": lambda noise: (3 * noise).sin()}


def _hostile(template: Template) -> list[Case]:
    leading = (37,) if len(template["cos"].shape) == 2 else (1 if template["cos"].shape[0] == 1 else 3, 37)
    tables = {name: template[name].leading(*leading) for name in ("cos", "sin")}
    small = {**template, "x": template["x"].leading(3, 37), **tables}
    return [*scale_cases(small, MAGNITUDE | RAGGED | BROADCAST, (1e-3, 32)), memory_case(small)]


def _tables(cos: torch.Tensor, sin: torch.Tensor) -> dict[str, Initializer]:
    return {"cos": lambda noise: cos.to(noise.device), "sin": lambda noise: sin.to(noise.device)}


def _call(
    dtype: torch.dtype, shape: tuple[int, ...], *table: int, tables: torch.dtype = torch.float32, **options: bool
) -> Template:
    _, tokens, _, size = sizes_of(shape, "B", "T", "H", "D")
    angles = TensorSpec(table or (tokens, size // 2), tables)
    return {"x": TensorSpec(shape, dtype), "cos": angles, "sin": angles, **options}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    families = {}
    for pairing, interleaved in (("halves", False), ("interleaved", True)):
        call = partial(_call, dtype, interleaved=interleaved)
        usual = call((2, 13, 3, 64))
        video = _tables(*reference.video_rotary_tables((3, 4, 5), (44, 42, 42)))
        far = _tables(*reference.rotary_tables(torch.arange(13) + 1_000_000, 64))
        families[pairing] = [
            *_hostile(usual),
            *calling_cases(usual, call((2, 20, 3, 64)), _initializers(usual), "x", "dy", "cos"),
            rounded_once_case(usual),
            Case("tables for each sample", BROADCAST, call((2, 13, 3, 64), 2, 13, 32)),
            *optional(Case("one table with a batch axis", BROADCAST, call((2, 13, 3, 64), 1, 13, 32))),
            Case("tables in the working dtype", PRECISION, call((2, 13, 3, 64), tables=dtype)),
            Case("positions past a million", PRECISION, usual, fills=far),
            guarded("partial", RAGGED | STRAY_MEMORY, call((2, 13, 3, 80), 13, 10)),
            *optional(guarded("an odd width", RAGGED, call((2, 13, 3, 7), 13, 3))),
            *(
                Case(f"{tokens} tokens", RAGGED | MISCOMPILE | WRONG_PATH, call((1, tokens, 2, 64)))
                for tokens in (64, 65, 1100)
            ),
            many_rows_case(call((2, 1, 1, 16)), "x", "y"),
            Case("one head", BROADCAST | ALIASING, call((2, 13, 1, 64))),
            Case("one token", RAGGED | BROADCAST, call((1, 1, 3, 64))),
            Case("no tokens", EMPTY, call((2, 0, 3, 64))),
            Case("video tables", BROADCAST, call((1, 60, 12, 128)), fills=video),
            race_case(call((2, 4096, 12, 128))),
            *huge_tensor_cases(call((2, 60, 12, 128)), 18, "x", "y"),
        ]
    return families


def _axes(arguments: Arguments) -> dict[str, Axis]:
    tables = ("cos", "sin")
    return {
        "batch": along(arguments, dict.fromkeys(("x", "dy", *(tables if arguments["cos"].ndim == 3 else ())), 0)),
        "tokens": along(arguments, {"x": 1, "dy": 1, "cos": -2, "sin": -2}),
        "heads": along(arguments, {"x": 2, "dy": 2}),
    }


def _free(template: Template) -> list[DynamicSize]:
    shape, tables = template["cos"].shape, ("cos", "sin")
    by_sample = dict.fromkeys(tables, 0) if len(shape) == 3 and shape[0] > 1 else {}
    tokens = {"x": 1, **dict.fromkeys(tables, len(shape) - 2)}
    return [DynamicSize("batch", {"x": 0, **by_sample}), DynamicSize("tokens", tokens, MAX_RANGE_LENGTH)]


ROTARY = OpSpec(
    "rotary",
    reference.rotary,
    outputs=lambda template: {"y": template["x"]},
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_call,
    constants=("cos", "sin"),
    free=_free,
)
