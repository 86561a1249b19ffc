"""What the specs of the attention ops share."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from numpy import s_

from twinops.parity import probes
from twinops.parity.cases import Case, Fill, Probe, Slot, Template, slots, times

PER_TOKEN = ("q", "k", "v", "gate", "do")
RESULTS = ("o", "dq", "dk", "dv", "dgate")
BATCHED = ("q", "k", "v", "gate", "o")
# The token grids of Wan at 61 and 77 frames of 448x832, and at 81 frames of 480x832 and of 720x1280.
WAN_GRIDS = ((16, 28, 52), (20, 28, 52), (21, 30, 52), (21, 45, 80))
_ROWS_FOR_A_GRADIENT = 2048


def attention_outputs(template: Template) -> dict[str, Slot]:
    return {"o": template["q"]}


def no_fills(template: Template) -> dict[str, Fill]:
    return {}


def heads(dtype: torch.dtype, *shape: int, names: Sequence[str] = ("q", "k", "v")) -> dict[str, Any]:
    return dict.fromkeys(names, Slot(shape, dtype))


def resized(template: Template, batch: int, tokens: int, count: int, /, **options: Any) -> dict[str, Any]:
    """`count` is the number of heads."""
    return {**template, **{name: x.leading(batch, tokens, count) for name, x in slots(template).items()}, **options}


def _first_channel(value: float) -> Fill:
    return lambda noise: torch.cat([torch.full_like(noise[..., :1], value), noise[..., 1:]], dim=-1)


def value_cases(template: Template) -> list[Case]:
    """For a template of one sample. Products of 16-bit numbers are exact in fp32, so large logits excuse no error."""
    _, tokens, count, size = template["q"].shape
    # At scale 32, only one row in a hundred has two keys that matter, and so any dq.
    copies = -(-_ROWS_FOR_A_GRADIENT // (tokens * count))
    many = {**template, **{name: x.leading(copies) for name, x in slots(template).items()}}
    if template.get("text_lengths") is not None:
        many["text_lengths"] = template["text_lengths"].repeat(copies)
    # An empty slot's logit of 0 would outweigh these by more than fp32 can hold.
    low = {"q": _first_channel(-144 / (template.get("scale") or size**-0.5)), "k": _first_channel(1)}
    return [
        *(Case(f"q and k at scale {scale:g}", "K1 K13", many if scale > 4 else template,
               dict.fromkeys("qk", times(scale)), exact=("q", "k")) for scale in (1e-3, 4, 16, 32)),
        Case("logits near -144", "K1 K3", template, low, exact=("q", "k")),
    ]  # fmt: skip


def samples_apart() -> Probe:
    others = dict.fromkeys(PER_TOKEN, s_[1:])
    return probes.isolated("when other samples changed", others, dict.fromkeys((*RESULTS, "selection"), s_[:1]))


def on_grid(template: Template, batch: int, count: int, grid: Sequence[int], /, **options: Any) -> dict[str, Any]:
    """With `count` heads. If the template has text, the first sample has some, the second none and the third all."""
    if template.get("text_lengths") is None:
        return resized(template, batch, prod(grid), count, grid=tuple(grid), **options)
    lengths = torch.tensor([3, 0, 70][:batch], dtype=template["text_lengths"].dtype)
    return resized(template, batch, prod(grid) + 70, count, grid=tuple(grid), text_lengths=lengths, **options)


def tile_size(template: Template) -> Sequence[int]:
    return template.get("tile", (4, 4, 4))


def small_grid(template: Template) -> tuple[int, ...]:
    """1 x 2 x 3 tiles. If the template's grid is ragged, so is this one, with a last tile of very few tokens."""
    t, h, w = tile = tile_size(template)
    if any(length % size for length, size in zip(template["grid"], tile, strict=True)):
        return max(1, t - 1), h + 1, 2 * w + 1
    return t, 2 * h, 3 * w


def text_cases(template: Template) -> list[Case]:
    if template.get("text_lengths") is None:
        return []
    grid = small_grid(template)
    padding = s_[0, prod(grid) + 3 :]
    checks = (
        probes.isolated("when the padding changed", dict.fromkeys(PER_TOKEN, padding), dict.fromkeys(RESULTS, s_[:])),
        probes.zero_at(padding, *(name for name in RESULTS if name != "dgate" or template.get("gate"))),
    )
    return [Case("text of every length", "K3 K4 K5 K14", on_grid(template, 3, 1, grid), {}, checks)]
