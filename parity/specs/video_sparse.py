"""The specs of `video_sparse_attention` and `select_tiles`. Near-ties in the top-k are no fault, and are redrawn."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops import reference
from twinops.parity.judge.cases import Case, Initializer, OpSpec, Template, TensorSpec, constant, strict_only
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MISCOMPILE, PRECISION, RAGGED, WRONG_PATH
from twinops.parity.judge.tolerance import roundoff
from twinops.parity.judge.trial import Trial
from twinops.parity.judge.verdicts import SkipCase
from twinops.parity.specs.attention import (
    BATCHED,
    PER_TOKEN,
    WAN_GRIDS,
    attention_spec,
    flash_slack,
    grid_axes,
    no_leak_between_samples,
    on_grid,
    on_shape,
    qkv,
    small_grid,
    text_cases,
    tile_size,
    value_cases,
)
from twinops.parity.specs.common import (
    calling_cases,
    full_size_case,
    guarded,
    huge_tensor_cases,
    memory_case,
    race_case,
    rms,
    stride_cases,
)
from twinops.reference._attention import tile_of_each_token
from twinops.reference._attention_arguments import count_tiles, tiles_kept
from twinops.reference.video_sparse_attention import tile_means, tile_scores

# Two scores closer than this share of the largest that their means could give may swap in fp32.
_TIE = 2.0**-18
_MAX_DRAWS = 200
_CHOICE = ("sparsity", "top_k", "selection")


def _initializers(template: Template) -> dict[str, Initializer]:
    """Make a tile's tokens alike, as in a video. On plain noise, the coarse dq and dk vanish in rounding."""
    grid, tile = template["grid"], tile_size(template)

    def alike(noise: Tensor) -> Tensor:
        tile_of = pad(tile_of_each_token(grid, tile, noise.device), (0, noise.shape[1] - prod(grid)))
        return (noise + noise.flip(-1)[:, tile_of]) * 0.5**0.5

    return dict.fromkeys(PER_TOKEN, alike)


def _kept(template: Template) -> int:
    tiles = count_tiles(template["grid"], tile_size(template))
    return tiles_kept(tiles, template.get("sparsity"), template.get("top_k"))


def _untie(trial: Trial) -> None:
    """Draw a tile's queries again while its last chosen score is close to the first one left out."""
    grid, tile, kept = trial.options["grid"], tile_size(trial.options), _kept(trial.options)
    if kept == count_tiles(grid, tile) or trial.tensors["q"].numel() == 0:
        return
    keys = tile_means(trial.tensors["k"].double(), grid, tile)
    for _ in range(_MAX_DRAWS):
        q = trial.tensors["q"]
        queries = tile_means(q.double(), grid, tile)
        last, left_out = (queries @ keys.mT).topk(kept + 1).values[..., -2:].unbind(-1)
        largest = queries.norm(dim=-1) * keys.norm(dim=-1).amax(-1, keepdim=True)
        margin = _TIE * largest
        if not trial.strict:  # FastVideo rounds the means and the scores to the inputs' dtype
            margin += 2 * roundoff(q.dtype) * (last.abs() + left_out.abs() + largest * q.shape[-1] ** -0.5)
            margin += 2 * torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps * q.shape[-1] ** 0.5
        tied = last - left_out < margin
        if not tied.any():
            return
        again = pad(tied[..., tile_of_each_token(grid, tile, q.device)], (0, q.shape[1] - prod(grid)))
        trial.tensors["q"] = torch.where(again.mT[..., None], trial.draw()["q"], q)
    if not trial.strict:
        raise SkipCase("some tiles' scores are too close to tell a rounded selection from a wrong one")


def _slack(trial: Trial) -> dict[str, Tensor]:
    """Return `flash_slack` plus the error of rounding the coarse logits, as FastVideo does. It counts above about 2."""
    q, k = trial.tensors["q"], trial.tensors["k"]
    noise = trial.unit * max(0.0, rms(tile_scores(q, k, trial.options["grid"], tile_size(trial.options))) - 2)
    gate = rms(trial.tensors["gate"]) if "gate" in trial.tensors else 1.0
    coarse = {name: noise * x.abs() * (1 if name == "dgate" else gate) for name, x in trial.truth.items()}
    return {name: fine + coarse[name] for name, fine in flash_slack(trial).items()}


def _settle(trial: Trial) -> None:
    """Fix the reference's selection, which the noise that estimates the cost of rounding could otherwise change."""
    if trial.options.get("selection") is None:
        _untie(trial)
        options = {name: value for name, value in trial.options.items() if name != "selection" and value is not None}
        chosen = reference.select_tiles(trial.tensors["q"].double(), trial.tensors["k"].double(), **options)
        trial.reference = lambda **call: trial.spec.reference(**call | {"selection": chosen})


def _random_selection(*shape: int, kept: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(0)).argsort(-1)[..., :kept]


def _keeping(template: Template, kept: int) -> dict[str, Any]:
    """Return the template with `kept` tiles kept, as a sparsity, a top-k or a selection, whichever it had."""
    (batch, _, heads, _), tiles = template["q"].shape, count_tiles(template["grid"], tile_size(template))
    cleared = {**template, **{name: None for name in _CHOICE if name in template}}
    if (given := template.get("selection")) is None:
        by_top_k = template.get("top_k") is not None
        return cleared | ({"top_k": kept} if by_top_k else {"sparsity": 1 - (kept - 0.5) / tiles})
    return cleared | {"selection": _random_selection(batch, heads, tiles, tiles, kept=kept).to(given.dtype)}


def _small(template: Template, batch: int, heads: int, kept: int = 2) -> dict[str, Any]:
    return _keeping(on_grid(template, batch, heads, small_grid(template)), kept)


def _variations(template: Template) -> list[Case]:
    """Return cases that keep few and many tiles: a sparsity ramp starts at 0, where any selection is right."""
    one_head, tiles = on_grid(template, 1, 1, template["grid"]), count_tiles(template["grid"], tile_size(template))
    counts = sorted({1, tiles // 5 + 1, max(1, tiles - 1)})
    return [Case(f"{kept} of {tiles} tiles kept", MISCOMPILE | WRONG_PATH, _keeping(one_head, kept)) for kept in counts]


def _setting(arguments: Mapping[str, Any]) -> str:
    return "" if arguments.get("selection") is not None else f"top-k {_kept(arguments)}"


def _shared_cases(template: Template) -> list[Case]:
    small = _small(template, 1, 1)
    return [
        Case(
            "several samples and heads", BROADCAST | LEAK, _small(template, 2, 3), probes=(no_leak_between_samples(),)
        ),
        Case("one tile kept", EMPTY, _small(template, 1, 1, 1)),
        Case("every tile kept", WRONG_PATH, _small(template, 1, 1, 6)),
        *strict_only(Case("all scores tied", EMPTY | WRONG_PATH, small, fills={"q": constant(0)})),
        memory_case(small),
    ]


def _hostile(template: Template) -> list[Case]:
    values = value_cases(_small(template, 1, 2))
    if template.get("gate") is not None:
        values.append(replace(values[2], fills={**values[2].fills, "gate": constant(0)}).renamed("a closed gate"))
    return [*_shared_cases(template), *values, *text_cases(_small(template, 3, 1))]


def _hostile_selections(template: Template) -> list[Case]:
    return [*_shared_cases(template), *value_cases(_small(template, 1, 2))]


def _families(dtype: torch.dtype, *, selecting: bool = False) -> dict[str, list[Case]]:
    def call(batch: int, heads: int, grid: tuple[int, ...], head_dim: int = 32, **options: Any) -> Template:
        names = ("q", "k") if selecting else ("q", "k", "v", "gate")
        unsized = {**qkv(dtype, 1, 1, 1, head_dim, names=names), "sparsity": 0.6, "tile": (4, 4, 4), **options}
        return on_grid(unsized, batch, heads, grid)

    def wan(grid: tuple[int, ...], heads: int, sparsity: float) -> Case:
        name = f"{'x'.join(map(str, grid))} at sparsity {sparsity}"
        return full_size_case(name, call(1, heads, grid, 128, sparsity=sparsity))

    hostile, tiny = _hostile_selections if selecting else _hostile, call(2, 2, (1, 3, 5), tile=(1, 2, 4))
    bare, expanded = call(2, 2, (1, 5, 6)), ("k",) if selecting else ("k", "gate", "do")
    tma = call(2, 2, (4, 8, 8), 128)  # on Hopper, its tiles are loaded by TMA
    text = {"text_lengths": torch.zeros(1, dtype=torch.int32)}
    families = {
        "ragged grids": [
            *hostile(call(1, 1, (5, 6, 7), 128)),
            *(
                guarded("x".join(map(str, grid)), RAGGED, call(1, 1, grid, 128))
                for grid in ((1, 1, 1), (1, 6, 9), (5, 4, 8), (4, 5, 8), (4, 8, 5), (5, 5, 5))
            ),
            Case("no samples", EMPTY, call(0, 2, (5, 5, 5), 128)),
            race_case(call(1, 12, (9, 22, 22), 128)),
            wan(WAN_GRIDS[2], 12, 0.8),
            wan(WAN_GRIDS[3], 2, 0.9),
            *huge_tensor_cases(call(2, 8, (5, 5, 6), 128), 15, *BATCHED, "selection"),
        ],
        "whole grids": [
            *hostile(call(1, 1, (4, 8, 8), 128, sparsity=None, top_k=2)),
            Case("by sparsity", WRONG_PATH, call(1, 2, (8, 8, 12), 128)),
            race_case(call(1, 12, (12, 20, 20), 128)),
            *(replace(case, needs_gpu=True) for case in stride_cases(tma, _initializers(tma), *expanded)),
            wan(WAN_GRIDS[0], 2, 0.8),
            wan(WAN_GRIDS[1], 12, 0.8),
        ],
        "text": [*hostile(call(1, 1, (5, 6, 7), 64, **text)), race_case(call(2, 8, (9, 22, 22), 64, **text))],
        "no options": [
            *calling_cases(bare, None, _initializers(bare), expanded[-1]),
            Case("35 tiles", RAGGED | MISCOMPILE | PRECISION | WRONG_PATH, call(1, 1, (2, 18, 27), sparsity=0.8)),
        ],
        "small tiles": [
            *calling_cases(tiny, call(2, 2, (2, 3, 6), tile=(1, 2, 4)), {}, *expanded),
            guarded("tiles of one token", RAGGED, call(1, 1, (2, 2, 3), tile=(1, 1, 1))),
        ],
        "other sizes": [
            Case(
                "5x32x32 keeps 32 tiles",
                RAGGED | WRONG_PATH,
                call(1, 1, (5, 32, 32), sparsity=0.75),
                needs_gpu=not selecting,
            ),
            guarded("tiles of 4x8x8", RAGGED | MISCOMPILE, call(1, 1, (5, 9, 4), tile=(4, 8, 8))),
            *(guarded(f"heads of {size}", RAGGED | MISCOMPILE, call(1, 2, (2, 5, 6), size)) for size in (40, 256)),
        ],
    }
    if not selecting:
        given = call(1, 1, (5, 6, 7), sparsity=None, selection=torch.zeros((), dtype=torch.int64), gate=None)
        padded = torch.tensor([[[[1, -1, 1], [-1, -1, -1], [0, 3, 1], [-1, 3, -1]]]], dtype=torch.int32)
        families["a given selection and no gate"] = [
            *_hostile(given),
            *strict_only(
                guarded(
                    "padded and repeated entries", EMPTY | BROADCAST, on_grid(given, 2, 2, (2, 5, 6), selection=padded)
                )
            ),
        ]
    if not selecting and dtype == torch.bfloat16:  # what only the Gluon kernels tell apart
        with_text = call(1, 1, (5, 6, 7), 128, **text)
        first, *others = (
            guarded("short tiles of each length", RAGGED | WRONG_PATH, call(1, 1, (7, 9, 10), 128, **text)),
            *text_cases(_small(with_text, 3, 1)),
            race_case(call(2, 8, (9, 22, 22), 128, **text)),
        )
        families["text and heads of 128"] = [first, *(replace(case, needs_gpu=True) for case in others)]
    return families


def _selection(template: Template) -> dict[str, TensorSpec]:
    batch, _, heads, _ = template["q"].shape
    tiles = count_tiles(template["grid"], tile_size(template))
    return {"selection": TensorSpec((batch, heads, tiles, _kept(template)), torch.int64)}


VIDEO_SPARSE_ATTENTION = attention_spec(
    "video_sparse_attention",
    reference.video_sparse_attention,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    ragged=_CHOICE,
    settle=_settle,
    axes=grid_axes,
    shaped=lambda dtype, shape: on_shape(dtype, shape, ("q", "k", "v", "gate"), sparsity=0.8),
    slack=_slack,
    variations=_variations,
    setting=_setting,
)
SELECT_TILES = OpSpec(
    "select_tiles",
    reference.select_tiles,
    outputs=_selection,
    fills=_initializers,
    hostile=_hostile_selections,
    families=lambda dtype: _families(dtype, selecting=True),
    ragged=_CHOICE,
    settle=_untie,
    axes=grid_axes,
    shaped=lambda dtype, shape: on_shape(dtype, shape, "qk", sparsity=0.8),
    unordered=("selection",),
    variations=_variations,
    setting=_setting,
)
