"""The spec of `block_causal_attention`."""

from typing import Any

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis
from twinops.parity.judge.cases import Case, Template, sizes_of
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MISCOMPILE, PRECISION, RAGGED, WRONG_PATH
from twinops.parity.specs.attention import (
    attention_spec,
    causal_flash_slack,
    head_axes,
    large_logits_case,
    no_leak_between_samples,
    qkv,
    scores_work,
    unseen,
    value_cases,
    width_axis,
)
from twinops.parity.specs.common import calling_cases, full_size_case, guarded, memory_case, race_case

_WAN_FRAME = 1560  # tokens, at 480x832


def _hostile(template: Template) -> list[Case]:
    """Return hard cases of one shape, since cuDNN builds a plan for each: three blocks of 44, the last one short."""
    cached = 30 * (template["k"].shape[1] > template["q"].shape[1])
    small = {name: template[name].leading(4, 131 + cached * (name != "q"), 4) for name in "qkv"} | {"block_size": 44}
    checks = [unseen("when later blocks changed", s_[:, cached + 44 :], s_[:, :44]), no_leak_between_samples()]
    if template.get("window") is not None:
        sink = 7 * bool(template.get("sink"))
        small |= {"window": 64 + sink, "sink": sink}
        checks.append(unseen("when keys before the window changed", s_[:, sink : cached + 68], s_[:, 88:]))
    apart = Case("unseen keys, and other samples", BROADCAST | LEAK | RAGGED, small, probes=tuple(checks))
    return [apart, *(large_logits_case(small, scale) for scale in (4, 16)), memory_case(small)]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(
        batch: int, tokens: int, block: int, heads: int = 2, size: int = 32, cached: int = 0, **more: Any
    ) -> Template:
        keys = qkv(dtype, batch, cached + tokens, heads, size, names="kv")
        return {**qkv(dtype, batch, tokens, heads, size, names="q"), **keys, "block_size": block, **more}

    block, window = 3 * _WAN_FRAME, 21 * _WAN_FRAME
    return {
        "whole clips": [
            *_hostile(call(1, 6, 3)),
            *value_cases(call(1, 67, 24)),
            *calling_cases(call(2, 7, 3), call(2, 9, 3), {}, "q", "k", "do"),
            guarded("one short block", RAGGED | WRONG_PATH, call(2, 37, 40)),
            guarded("blocks of one token", RAGGED | WRONG_PATH, call(2, 9, 1)),
            guarded("21 blocks", RAGGED | MISCOMPILE | PRECISION, call(1, 21 * 26, 26, 1)),
            Case("no tokens", EMPTY, call(2, 0, 3)),
        ],
        "a cache": [
            *_hostile(call(1, 6, 3, cached=3)),
            guarded("one block", WRONG_PATH, call(2, 20, 20, cached=47)),
            guarded("one query", RAGGED | BROADCAST, call(2, 1, 1, cached=36)),
        ],
        "windows": [
            *_hostile(call(1, 6, 3, window=3)),
            *(guarded(f"a window of {n}", RAGGED | WRONG_PATH, call(1, 67, 16, window=n)) for n in (16, 17, 48, 500)),
        ],
        "sinks": [
            *_hostile(call(1, 6, 3, cached=3, window=4, sink=1)),
            *(guarded(f"a sink of {n}", RAGGED | LEAK, call(1, 99, 16, window=48, sink=n)) for n in (1, 20, 32)),
        ],
        "other heads": [guarded(f"width {n}", RAGGED | MISCOMPILE, call(2, 67, 24, 2, n)) for n in (20, 64, 128, 256)],
        "large": [
            race_case(call(2, 2048, 512, 8, 128)),
            full_size_case("a clip of 21 frames", call(1, window, block, 1, 128, window=window)),
            full_size_case("a block on a full cache", call(1, block, block, 2, 128, window - block, window=window)),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    return head_axes(arguments) | width_axis(arguments)


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    batch, blocks, block, heads, size = sizes_of(shape, "B", "blocks", "tokens in a block", "H", "D")
    return {**qkv(dtype, batch, blocks * block, heads, size), "block_size": block}


BLOCK_CAUSAL_ATTENTION = attention_spec(
    "block_causal_attention",
    reference.block_causal_attention,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    slack=causal_flash_slack,
    strict=False,
    work=scores_work,
)
