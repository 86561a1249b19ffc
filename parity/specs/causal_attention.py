"""The spec of `causal_attention`."""

from typing import Any

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import Case, Template, batch_and_tokens, sizes_of
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MISCOMPILE, PRECISION, RAGGED, WRONG_PATH
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.attention import (
    PER_TOKEN,
    RESULTS,
    attention_spec,
    causal_flash_slack,
    large_logits_case,
    no_leak_between_samples,
    qkv,
    scores_work,
    unseen,
    value_cases,
    width_axis,
)
from twinops.parity.specs.common import (
    PACKINGS,
    calling_cases,
    cut_offsets,
    full_size_case,
    guarded,
    memory_case,
    offsets,
    packing_variations,
    race_case,
    with_segments,
)


def _tokens(template: Template) -> int:
    return template["q"].shape[0] * template["q"].shape[1]


def _resized(template: Template, batch: int, tokens: int, *bounds: int) -> Template:
    """Return the template with two key heads, each with its whole group, and with these offsets if packed."""
    sized = {x: template[x].leading(batch, tokens, 2 * template[x].shape[2] // template["k"].shape[2]) for x in "qkv"}
    packing = {} if template.get("cu_seqlens") is None else {"cu_seqlens": offsets(template, *bounds)}
    return {**template, **sized, **packing}


def _with_new_segments(template: Template) -> Template:
    return with_segments(template, _tokens(template), _tokens(template) // 64 + 1)


def _settle(trial: Trial) -> None:
    """Replace offsets under which no query sees two keys: dq and dk would be zero, and so go unchecked."""
    bounds = trial.options.get("cu_seqlens")
    if bounds is not None and not trial.live and int(bounds.diff().max()) == 1:
        trial.options["cu_seqlens"] = torch.cat([bounds[:1], bounds[-1:].expand(len(bounds) - 1)])


def _hostile(template: Template) -> list[Case]:
    """Return hard cases of a few hundred tokens. Large logits need their 2,048 rows for a dq."""
    small = _resized(template, 2, 131, 0, 1, 3, 66, 131, 131, 200, 262)
    checks = [unseen("when later tokens changed", s_[:, 70:], s_[:, :70]), no_leak_between_samples()]
    if template.get("cu_seqlens") is not None:
        checks.append(unseen("when another segment changed", s_[0, 3:66], s_[0, 66:]))
    cases = [Case("the future, and other samples", BROADCAST | LEAK, small, probes=tuple(checks)), memory_case(small)]
    if (window := template.get("window")) is not None and window < template["q"].shape[1]:
        edge = unseen("when keys before the window changed", s_[:, :9], s_[:, window + 8 :])
        longer = _resized(template, 1, window + 67, 0, window + 67)
        cases.append(Case("the window's edge", RAGGED | LEAK, longer, probes=(edge,)))
    many = _resized(template, 8, 131, *range(0, 8 * 131, 100), 8 * 131)
    return [*cases, *(large_logits_case(many, scale) for scale in (4, 16))]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(batch: int, tokens: int, heads: tuple[int, int] = (2, 2), size: int = 32, **options: Any) -> Template:
        keys = qkv(dtype, batch, tokens, heads[1], size, names="kv")
        return {**qkv(dtype, batch, tokens, heads[0], size, names="q"), **keys, **options}

    def packed(batch: int, tokens: int, *bounds: int, **options: Any) -> Template:
        return call(batch, tokens, (4, 2), cu_seqlens=torch.tensor(bounds, dtype=torch.int32), **options)

    outside = s_[0, 100:]
    padding = (
        probes.isolated("when the padding changed", dict.fromkeys(PER_TOKEN, outside), dict.fromkeys(RESULTS, ...)),
        probes.zero_at(outside, *RESULTS),
    )
    documents = with_segments(call(4, 2048, (16, 4), 128, cu_seqlens=torch.zeros(2, dtype=torch.int32)), 8192, 20)
    return {
        "whole rows": [
            *_hostile(call(1, 5)),
            *value_cases(call(1, 67)),
            *calling_cases(call(2, 7), call(2, 9), {}, "q", "k", "do"),
            guarded("one token", RAGGED | WRONG_PATH, call(2, 1)),
            guarded("grouped heads", BROADCAST, call(2, 37, (6, 2))),
            guarded("one key head", BROADCAST, call(2, 37, (3, 1))),
            guarded("600 tokens", RAGGED | MISCOMPILE | PRECISION, call(1, 600, (1, 1))),
            Case("no tokens", EMPTY, call(2, 0)),
        ],
        "windows": [
            *_hostile(call(1, 203, window=20)),
            *(guarded(f"a window of {n}", RAGGED | WRONG_PATH, call(1, 203, window=n)) for n in (1, 2, 129, 202, 500)),
        ],
        "packed": [
            *_hostile(packed(1, 5, 0, 5)),
            *calling_cases(packed(2, 7, 0, 3, 7, 14), packed(2, 9, 0, 4, 9, 11, 18), {}),
            *(guarded(one.name, one.kinds, packed(1, one.tokens, *one.bounds)) for one in PACKINGS),
            Case("padding", EMPTY | LEAK, packed(1, 128, 0, 30, 100), probes=padding),
            guarded("a segment across rows", RAGGED | LEAK, packed(3, 50, 0, 20, 130, 150)),
            guarded("offsets in int64", WRONG_PATH, call(1, 67, cu_seqlens=torch.tensor([0, 30, 67]))),
            *(case.renamed("with a window") for case in _hostile(packed(1, 203, 0, 203, window=20))[:3]),
        ],
        "other heads": [
            guarded(f"width {n}", RAGGED | MISCOMPILE, packed(1, 203, 0, 66, 203, size=n)) for n in (20, 48, 128, 256)
        ],
        "large": [
            race_case(documents),
            full_size_case("packed rows of 2,048", documents),
            full_size_case("a window of 2,048", call(1, 8197, (8, 2), 128, window=2048)),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    """Return the axes. Offsets count flattened tokens, so a packed call is cut to one row before it is cut along it."""
    batch, tokens = arguments["q"].shape[:2]

    def row_offsets(cut: Arguments, start: int, stop: int) -> Arguments:
        return cut_offsets(cut, start * tokens, stop * tokens)

    axes = {
        "batch": along(arguments, dict.fromkeys(PER_TOKEN, 0), row_offsets),
        "heads": along(arguments, dict.fromkeys(("k", "v", "q", "do"), 2)),
    }
    if batch == 1 or arguments.get("cu_seqlens") is None:
        axes["tokens"] = along(arguments, dict.fromkeys(PER_TOKEN, 1), cut_offsets)
    return axes | width_axis(arguments)


CAUSAL_ATTENTION = attention_spec(
    "causal_attention",
    reference.causal_attention,
    hostile=_hostile,
    families=_families,
    ragged=("cu_seqlens",),
    settle=_settle,
    axes=_axes,
    shaped=lambda dtype, shape: qkv(dtype, *sizes_of(shape, "B", "T", "H", "D")),
    slack=causal_flash_slack,
    strict=False,
    free=lambda template: batch_and_tokens(template, *"qkv"),
    refit=_with_new_segments,
    work=scores_work,
    variations=lambda template: packing_variations(template, _tokens(template)),
)
