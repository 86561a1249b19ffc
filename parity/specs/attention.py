"""Templates, cases and axes that the specs of the attention ops share."""

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any

import torch
from numpy import s_
from torch import Tensor

from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import (
    Case,
    DynamicSize,
    OpSpec,
    Probe,
    Template,
    TensorSpec,
    batch_and_tokens,
    sizes_of,
    tensor_specs,
    times,
)
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MAGNITUDE, PRECISION, RAGGED
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.common import first_channel, rms, samples_apart

PER_TOKEN = ("q", "k", "v", "gate", "do")
RESULTS = ("o", "dq", "dk", "dv", "dgate")
BATCHED = ("q", "k", "v", "gate", "o")
# The token grids of Wan at 61 and 77 frames of 448x832, and at 81 frames of 480x832 and of 720x1280.
WAN_GRIDS = ((16, 28, 52), (20, 28, 52), (21, 30, 52), (21, 45, 80))
_ROWS_FOR_A_GRADIENT = 2048


def qkv(dtype: torch.dtype, *shape: int, names: Sequence[str] = ("q", "k", "v")) -> dict[str, Any]:
    """Return a tensor spec of this shape for each of `names`."""
    return dict.fromkeys(names, TensorSpec(shape, dtype))


def resized(template: Template, batch: int, tokens: int, heads: int, /, **options: Any) -> dict[str, Any]:
    """Return the template with another batch size, length and number of heads, and with `options` set."""
    return {
        **template,
        **{name: x.leading(batch, tokens, heads) for name, x in tensor_specs(template).items()},
        **options,
    }


def queries_and_keys(template: Template) -> list[DynamicSize]:
    """Return the batch size and the numbers of queries and keys as free sizes."""
    (batch, _), (_, queries), (_, keys) = (batch_and_tokens(template, *names) for names in ("qkv", "q", "kv"))
    return [batch, queries._replace(name="queries"), keys._replace(name="keys")]


def scores_work(template: Template) -> int:
    """Return the cost of a check in elements. A score costs the reference about as much as eight of them."""
    return 8 * prod(template["q"].shape[:3]) * template["k"].shape[1]


def value_cases(template: Template) -> list[Case]:
    """Return cases with very small, very large and very negative logits, for a template of one sample.

    q and k are `exact`: a 16-bit matmul that accumulates in fp32 need not round them again.
    """
    _, tokens, heads, head_dim = template["q"].shape
    # At scale 32, only one row in a hundred has two keys that matter, and so any dq.
    copies = -(-_ROWS_FOR_A_GRADIENT // (tokens * heads))
    many = {**template, **{name: x.leading(copies) for name, x in tensor_specs(template).items()}}
    if template.get("text_lengths") is not None:
        many["text_lengths"] = template["text_lengths"].repeat(copies)
    # A padded key's logit of 0 would outweigh these by more than fp32 can hold.
    low = {"q": first_channel(-144 / (template.get("scale") or head_dim**-0.5)), "k": first_channel(1)}

    def scaled(scale: float) -> Case:
        call, initializers = many if scale > 4 else template, dict.fromkeys("qk", times(scale))
        return Case(f"q and k at scale {scale:g}", MAGNITUDE | PRECISION, call, fills=initializers, exact=("q", "k"))

    negative = Case("logits near -144", MAGNITUDE | RAGGED, template, fills=low, exact=("q", "k"))
    return [*map(scaled, (1e-3, 4, 16, 32)), negative]


def large_logits_case(template: Template, scale: int) -> Case:
    """Return a case with q and k at `scale`. At 16, the template needs 2,048 rows for a dq."""
    large = dict.fromkeys("qk", times(scale))
    return Case(f"logits at scale {scale**2}", MAGNITUDE | PRECISION, template, fills=large, exact=("q", "k"))


def no_leak_between_samples() -> Probe:
    """Return a probe that requires the first sample's results not to depend on the others."""
    return samples_apart(PER_TOKEN, (*RESULTS, "selection"))


def unseen(condition: str, keys: Any, queries: Any) -> Probe:
    """Return a probe that requires the results of `queries` not to depend on `keys`. Both index the tokens."""
    return probes.isolated(condition, dict.fromkeys("kv", keys), dict.fromkeys(("o", "dq"), queries))


def on_grid(template: Template, batch: int, heads: int, grid: Sequence[int], /, **options: Any) -> dict[str, Any]:
    """Return the template on a video grid. With text, the first sample has 3 tokens, the second 0 and the third 70."""
    if template.get("text_lengths") is None:
        return resized(template, batch, prod(grid), heads, grid=tuple(grid), **options)
    lengths = torch.tensor([3, 0, 70][:batch], dtype=template["text_lengths"].dtype)
    return resized(template, batch, prod(grid) + 70, heads, grid=tuple(grid), text_lengths=lengths, **options)


def tile_size(template: Template) -> Sequence[int]:
    return template.get("tile", (4, 4, 4))


def small_grid(template: Template) -> tuple[int, ...]:
    """Return a grid of 1 x 2 x 3 tiles. If the template's grid is ragged, its last tile has very few tokens."""
    t, h, w = tile = tile_size(template)
    if any(length % size for length, size in zip(template["grid"], tile, strict=True)):
        return max(1, t - 1), h + 1, 2 * w + 1
    return t, 2 * h, 3 * w


def text_cases(template: Template) -> list[Case]:
    """Return a case that checks the padding of the text, if the template has text."""
    if template.get("text_lengths") is None:
        return []
    grid = small_grid(template)
    padding = s_[0, prod(grid) + 3 :]
    checks = (
        probes.isolated("when the padding changed", dict.fromkeys(PER_TOKEN, padding), dict.fromkeys(RESULTS, s_[:])),
        probes.zero_at(padding, *(name for name in RESULTS if name != "dgate" or template.get("gate"))),
    )
    return [
        Case("text of every length", RAGGED | EMPTY | BROADCAST | LEAK, on_grid(template, 3, 1, grid), probes=checks)
    ]


def flash_slack(trial: Trial) -> dict[str, Tensor]:
    """Return the error that a flash kernel adds: it takes delta from its rounded output, and recomputes P."""
    q, k, do = (rms(trial.tensors[name]) for name in ("q", "k", "do"))
    head_dim = trial.tensors["q"].shape[-1]
    scale = abs(trial.options.get("scale") or head_dim**-0.5)
    ds = trial.unit / 2 * scale * head_dim**0.5 * do * min(rms(trial.truth["o"]), rms(trial.tensors["v"]))
    logits = 3 * scale * head_dim**0.5 * q * k
    slack = {name: 2.0**-22 * logits * x.abs() for name, x in trial.truth.items()}
    return slack | {"dq": slack["dq"] + ds * k, "dk": slack["dk"] + ds * q}


def causal_flash_slack(trial: Trial) -> dict[str, Tensor]:
    """Return `flash_slack`, unless dq is zero because no query sees two keys: any slack would swamp it."""
    return flash_slack(trial) if bool(trial.truth["dq"].any()) else {}


def head_axes(arguments: Arguments, *by_head: str) -> dict[str, Axis]:
    """Return the batch and head axes. `by_head` names the integer arguments that are [B or 1, H or 1, ...]."""

    def windows(arguments: Arguments, start: int, stop: int) -> Arguments:
        window = arguments.get("window")
        return {"window": window[start:stop]} if window and not isinstance(window[0], int) else {}

    return {
        "batch": along(arguments, dict.fromkeys((*PER_TOKEN, "text_lengths", *by_head), 0)),
        "heads": along(arguments, dict.fromkeys(PER_TOKEN, 2) | dict.fromkeys(by_head, 1), windows),
    }


def width_axis(arguments: Arguments) -> dict[str, Axis]:
    return {"width": along(arguments, dict.fromkeys(PER_TOKEN, 3))}


def _cut_grid(axis: int, arguments: Arguments, start: int, stop: int) -> Arguments:
    grid, cut = tuple(arguments["grid"]), dict(arguments)
    for name in (name for name in PER_TOKEN if arguments.get(name) is not None):
        video, text = arguments[name][:, : prod(grid)], arguments[name][:, prod(grid) :]
        cut[name] = torch.cat([video.unflatten(1, grid).narrow(1 + axis, start, stop - start).flatten(1, 3), text], 1)
    return cut | {"grid": (*grid[:axis], stop - start, *grid[axis + 1 :])}


def grid_axes(arguments: Arguments) -> dict[str, Axis]:
    """Return the axes of a call on a grid. The grid cannot be cut if a given selection numbers its tiles."""
    names = () if arguments.get("selection") is not None else ("frames", "rows", "columns")
    grid = {
        name: Axis(arguments["grid"][axis], partial(_cut_grid, axis), tile_size(arguments)[axis])
        for axis, name in enumerate(names)
    }
    return head_axes(arguments, "selection") | grid | width_axis(arguments)


def on_shape(dtype: torch.dtype, shape: tuple[int, ...], names: Sequence[str], **options: Any) -> Template:
    """Return the template for the sizes of `--shape`."""
    batch, *grid, heads, head_dim = sizes_of(shape, "B", "frames", "rows", "columns", "H", "D")
    return {**qkv(dtype, batch, prod(grid), heads, head_dim, names=names), "grid": tuple(grid), **options}


# An `OpSpec` with what most attention ops have: an output like q, inputs of plain noise, and a flash kernel's slack.
attention_spec = partial(
    OpSpec, outputs=lambda template: {"o": template["q"]}, fills=lambda template: {}, slack=flash_slack
)
