"""The spec of `frame_causal_attention`."""

from typing import Any

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import Case, Template, batch_and_tokens, sizes_of, strict_only
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.attention import (
    BATCHED,
    PER_TOKEN,
    attention_spec,
    head_axes,
    no_leak_between_samples,
    qkv,
    resized,
    scores_work,
    value_cases,
    width_axis,
)
from twinops.parity.specs.common import (
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    memory_case,
    race_case,
)


def _causal_case(template: Template) -> Case:
    frame = template["tokens_per_frame"]
    first, later = s_[:, :frame], s_[:, frame:]
    checks = (
        probes.isolated("when later frames changed", dict.fromkeys("qkv", later), {"o": first, "dq": first}),
        probes.isolated("when earlier upstream gradients changed", {"do": first}, {"dk": later, "dv": later}),
        no_leak_between_samples(),
    )
    return Case("causal, at a batch of 2", BROADCAST | LEAK, template, probes=checks)


def _hostile(template: Template) -> list[Case]:
    frame = 21 if template["q"].shape[1] % 16 else 16
    small, pair = (resized(template, batch, 3 * frame, 1, tokens_per_frame=frame) for batch in (1, 2))
    return [_causal_case(pair), *value_cases(small), memory_case(small)]


def _in_whole_frames(template: Template) -> Template:
    (batch, tokens, heads, _), frame = template["q"].shape, template["tokens_per_frame"]
    return resized(template, batch, max(1, tokens // frame) * frame, heads)


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(batch: int, frames: int, frame: int, heads: int = 1, head_dim: int = 32, **options: Any) -> Template:
        return {**qkv(dtype, batch, frames * frame, heads, head_dim), "tokens_per_frame": frame, **options}

    large = ((1, 17, 1024, 1, 512), (1, 16, 1560, 1, 1024), (2, 5, 6240, 1, 512), (21, 1, 6240, 1, 384))
    return {
        "heads of 32": [
            *_hostile(call(1, 3, 7)),
            *calling_cases(call(2, 2, 3, 2), call(2, 3, 3, 2), {}, "q", "k", "do"),
            guarded("several heads", BROADCAST, call(2, 3, 5, 3)),
            guarded("one frame", RAGGED | WRONG_PATH, call(2, 1, 37)),
            guarded("frames of one token", RAGGED, call(1, 37, 1)),
            guarded("one token", RAGGED, call(2, 1, 1)),
            Case("no tokens", EMPTY, call(2, 0, 5)),
            Case("a scale", MAGNITUDE, call(1, 3, 7, scale=0.3)),
            *strict_only(
                *(Case(f"a scale of {scale:g}", MAGNITUDE, call(1, 3, 7, scale=scale)) for scale in (-0.3, 0.0))
            ),
            guarded("small frames in two slices", RAGGED | LEAK | WRONG_PATH, call(1, 6, 101)),
            guarded("a slice for each frame", RAGGED | MISCOMPILE | LEAK | WRONG_PATH, call(1, 2, 515)),
        ],
        "wide heads": [
            *(case.renamed(f"width {n}") for n in (384, 512, 1024) for case in _hostile(call(1, 1, 16, 1, n))[:5:2]),
            race_case(call(2, 4, 1024, 1, 512)),
            *(full_size_case("x".join(map(str, sizes)), call(*sizes)) for sizes in large),
            *huge_tensor_cases(call(2, 2, 64, 1, 512), 24, *BATCHED),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    frame, tokens = arguments["tokens_per_frame"], along(arguments, dict.fromkeys(PER_TOKEN, 1))
    frames = Axis(tokens.size // frame, lambda call, start, stop: tokens.cut(call, start * frame, stop * frame))
    return head_axes(arguments) | {"frames": frames} | width_axis(arguments)


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    batch, frames, frame, heads, head_dim = sizes_of(shape, "B", "frames", "tokens in a frame", "H", "D")
    return {**qkv(dtype, batch, frames * frame, heads, head_dim), "tokens_per_frame": frame}


FRAME_CAUSAL_ATTENTION = attention_spec(
    "frame_causal_attention",
    reference.frame_causal_attention,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    free=lambda template: batch_and_tokens(template, *"qkv"),
    work=scores_work,
    refit=_in_whole_frames,
)
