"""The spec of `sliding_tile_attention`."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.cases import Case, Template, optional
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MISCOMPILE, RAGGED, WRONG_PATH
from twinops.parity.specs.attention import (
    BATCHED,
    PER_TOKEN,
    RESULTS,
    WAN_GRIDS,
    attention_spec,
    grid_axes,
    no_leak_between_samples,
    on_grid,
    on_shape,
    qkv,
    small_grid,
    text_cases,
    value_cases,
)
from twinops.parity.specs.common import (
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    memory_case,
    race_case,
)

_BY_HEAD = ((1, 1, 3), (3, 3, 1), (1, 3, 3))


def _hostile(template: Template) -> list[Case]:
    grid = small_grid(template)
    small = on_grid(template, 1, 1, grid, window=_BY_HEAD[0])
    return [
        *optional(Case("a window for each head", BROADCAST, on_grid(template, 2, 3, grid, window=_BY_HEAD))),
        Case(
            "several samples",
            BROADCAST | LEAK,
            on_grid(template, 2, 3, grid, window=_BY_HEAD[0]),
            probes=(no_leak_between_samples(),),
        ),
        *value_cases(small),
        *text_cases(small),
        memory_case(small),
    ]


def _variations(template: Template) -> list[Case]:
    return [
        Case("a narrow window", MISCOMPILE | WRONG_PATH, on_grid(template, 1, 1, template["grid"], window=_BY_HEAD[2]))
    ]


def _setting(arguments: Mapping[str, Any]) -> str:
    return f"window {torch.as_tensor(arguments['window']).squeeze(0).tolist()}"


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(batch: int, heads: int, grid: tuple[int, ...], head_dim: int = 32, **options: Any) -> Template:
        bare = {**qkv(dtype, 1, 1, 1, head_dim), "window": (1, 1, 3), "tile": (1, 2, 4), **options}
        return on_grid(bare, batch, heads, grid)

    later, first = dict.fromkeys(PER_TOKEN, s_[:, 15:]), dict.fromkeys(RESULTS, s_[:, :15])
    apart = probes.isolated("when frames outside the window changed", later, first)
    large = {"tile": (6, 8, 8), "window": (3, 3, 3)}
    each_axis = call(1, 3, (4, 4, 7), tile=(1, 1, 2), window=((3, 1, 1), (1, 3, 1), (1, 1, 3)))
    return {
        "small tiles": [
            *_hostile(call(1, 1, (1, 3, 5))),
            *calling_cases(call(2, 2, (1, 3, 4)), call(2, 2, (2, 2, 5)), {}, "q", "v", "do"),
            Case("one frame in a window", LEAK, call(1, 1, (3, 3, 5)), probes=(apart,)),
            *(
                guarded(f"a window of {n} in 6 tiles", RAGGED | WRONG_PATH, call(1, 1, (1, 2, 21), window=(1, 1, n)))
                for n in (1, 3, 4, 5, 13)
            ),
            guarded("sliding on every axis", RAGGED, call(1, 1, (5, 4, 9), tile=(1, 1, 2), window=(3, 3, 3))),
            *optional(guarded("an axis for each head", RAGGED | BROADCAST, each_axis)),
            guarded("one token", RAGGED, call(1, 1, (1, 1, 1))),
            Case("no samples", EMPTY, call(0, 2, (1, 3, 5))),
        ],
        "text": _hostile(call(1, 1, (5, 6, 7), 64, tile=(4, 4, 4), text_lengths=torch.zeros(1, dtype=torch.int64))),
        "tiles of 6x8x8": [
            guarded("short tiles", RAGGED | MISCOMPILE, call(1, 1, (7, 9, 2), 128, **large)),
            race_case(call(1, 8, (13, 20, 28), 128, **large)),
            *(
                full_size_case("x".join(map(str, grid)), call(1, 2, grid, 128, **large))
                for grid in (*WAN_GRIDS, (18, 48, 80))
            ),
            *huge_tensor_cases(call(2, 8, (6, 8, 9), 128, **large), 10, *BATCHED),
        ],
    }


SLIDING_TILE_ATTENTION = attention_spec(
    "sliding_tile_attention",
    reference.sliding_tile_attention,
    hostile=_hostile,
    families=_families,
    ragged=("window",),
    axes=grid_axes,
    shaped=lambda dtype, shape: on_shape(dtype, shape, "qkv", window=(3, 3, 3), tile=(4, 4, 4)),
    variations=_variations,
    setting=_setting,
)
