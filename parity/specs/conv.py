"""The specs of `causal_conv1d` and `causal_conv1d_step`."""

import torch
from numpy import s_

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import (
    Case,
    DynamicSize,
    Initializer,
    OpSpec,
    Probe,
    Template,
    TensorSpec,
    batch_and_tokens,
    optional,
    sizes_of,
    times,
)
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MAGNITUDE, MISCOMPILE, RAGGED, WRONG_PATH
from twinops.parity.specs.common import (
    PACKINGS,
    calling_cases,
    cut_offsets,
    guarded,
    huge_tensor_cases,
    long_sum_case,
    many_rows_case,
    memory_case,
    offsets,
    packing_variations,
    race_case,
    rounded_once_case,
    scale_cases,
    with_segments,
)


def _initializers(template: Template) -> dict[str, Initializer]:
    return {"weight": times(0.5)}


def _scaled(template: Template) -> list[Case]:
    return scale_cases(template, MAGNITUDE | RAGGED, (1e-3, 16, 32))


def _packing_probes(bounds: tuple[int, ...]) -> tuple[Probe, ...]:
    """Return probes that require the last segment not to depend on other tokens, and zeros outside every segment."""
    before, last, after = s_[:, : bounds[-2]], s_[:, bounds[-2] : bounds[-1]], s_[:, bounds[-1] :]
    kept = {"y": last, "dx": last}
    return (
        probes.isolated("when earlier segments changed", {"x": before, "dy": before}, kept),
        probes.isolated("when padding changed", {"x": after, "dy": after}, kept | {"dweight": ..., "dbias": ...}),
        probes.zero_at(after, "y", "dx"),
        probes.zero_at(s_[:, : bounds[0]], "y", "dx"),
    )


def _hostile(template: Template) -> list[Case]:
    if template.get("cu_seqlens") is None:
        small = {**template, "x": template["x"].leading(3, 75)}
        causal = probes.isolated("when later tokens changed", {"x": s_[:, 40:]}, {"y": s_[:, :40]})
        short = {**template, "x": template["x"].leading(5, 2)}
        cases = [Case("causal", BROADCAST | LEAK, small, probes=(causal,)), Case("two tokens", RAGGED | LEAK, short)]
    else:
        cases = []
        for name, kinds, tokens, bounds, scope in PACKINGS:
            packed = {**template, "x": template["x"].leading(1, tokens), "cu_seqlens": offsets(template, *bounds)}
            cases.append(Case(name, kinds, packed, probes=(*_packing_probes(bounds), probes.guard_bands), scope=scope))
    return [*cases, *_scaled(cases[0].template), memory_case(cases[0].template)]


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    return {"x": TensorSpec(shape, dtype), "weight": TensorSpec((sizes_of(shape, "B", "T", "C")[2], 4), dtype)}


def _step_shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    channels = sizes_of(shape, "B", "C")[1]
    return {
        "x": TensorSpec(shape, dtype),
        "state": TensorSpec((*shape, 4), dtype),
        "weight": TensorSpec((channels, 4), dtype),
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    states = ("state", "dnew_state")
    axes = {"batch": along(arguments, dict.fromkeys(("x", "dy", *states), 0))}
    if "state" not in arguments:
        axes["tokens"] = along(arguments, {"x": 1, "dy": 1}, cut_offsets)
    return axes | {"width": along(arguments, {"x": -1, "dy": -1, "weight": 0, "bias": 0, **dict.fromkeys(states, 1)})}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(
        *shape: int, taps: int = 4, bias: bool = True, silu: bool = True, weights: torch.dtype = dtype, cu: tuple = ()
    ) -> Template:
        return {
            "x": TensorSpec(shape, dtype),
            "weight": TensorSpec((shape[2], taps), weights),
            "bias": TensorSpec(shape[2:], weights) if bias else None,
            "activation": "silu" if silu else None,
            "cu_seqlens": torch.tensor(cu, dtype=torch.int32) if cu else None,
        }

    usual, packed = call(2, 19, 48), call(1, 19, 48, weights=torch.float32, cu=(0, 7, 18))
    bare = _shaped(dtype, (2, 19, 48))
    return {
        "batch": [
            *_hostile(usual),
            *calling_cases(usual, call(2, 30, 48), _initializers(usual), "x", "dy", "weight"),
            rounded_once_case(usual),
            Case("one token", RAGGED | BROADCAST, call(1, 1, 48)),
            Case("no tokens", EMPTY, call(2, 0, 48)),
            long_sum_case(call(1, 1500, 48)),
        ],
        "packed": optional(*_hostile(packed), *calling_cases(packed, call(1, 30, 48, cu=(0, 9, 9, 30)), {})),
        "no options": [
            *_hostile(bare),
            *calling_cases(bare, None, {}, "dy"),
            *(
                guarded(f"{n} tokens", RAGGED | MISCOMPILE | WRONG_PATH, _shaped(dtype, (2, n, 48)))
                for n in (1, 64, 65, 1100)
            ),
            many_rows_case(_shaped(dtype, (2, 2, 16)), "x", "y"),
        ],
        "offsets alone": _hostile({**bare, "cu_seqlens": packed["cu_seqlens"]}),
        "options": [
            guarded("no bias or activation", WRONG_PATH, call(2, 35, 130, bias=False, silu=False)),
            *(guarded(f"{taps} taps", RAGGED, call(3, 35, 17, taps=taps, silu=False)) for taps in (2, 3)),
            *optional(*(guarded(f"{taps} taps", RAGGED, call(3, 35, 17, taps=taps)) for taps in (1, 7, 12))),
            Case("one channel", BROADCAST, call(3, 135, 1)),
        ],
        "large": [
            race_case(call(1, 8192, 1024, bias=False, cu=(0, 100, 3000, 8192))),
            *huge_tensor_cases(call(2, 75, 1024, bias=False), 6, "x", "y"),
        ],
    }


def _step_hostile(template: Template) -> list[Case]:
    small = {**template, "x": template["x"].leading(3), "state": template["state"].leading(3)}
    return [*_scaled(small), memory_case(small)]


def _step_free(template: Template) -> list[DynamicSize]:
    tokens = batch_and_tokens(template, "x")[1:] if len(template["x"].shape) == 3 else []
    return [DynamicSize("batch", {"x": 0, "state": 0}), *tokens]


def _step_families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(*shape: int, kept: int = 4) -> Template:
        weights = {"weight": TensorSpec((48, 4), dtype), "bias": TensorSpec((48,), dtype)}
        return {
            "x": TensorSpec(shape, dtype),
            "state": TensorSpec((shape[0], 48, kept), dtype),
            **weights,
            "activation": "silu",
        }

    usual = call(2, 48)
    cases = [
        *_step_hostile(usual),
        *calling_cases(usual, call(5, 48), {}, "x", "dy", "state"),
        *optional(
            Case("the least state", RAGGED | LEAK, call(2, 48, kept=3)), Case("several tokens", LEAK, call(2, 9, 48))
        ),
        Case("one sample", BROADCAST, call(1, 48)),
    ]
    bare = _step_shaped(dtype, (2, 48))
    plain = [*_step_hostile(bare), *calling_cases(bare, None, {}), Case("one step", BROADCAST | LEAK, bare)]
    return {"decoding": cases, "no options": plain}


CAUSAL_CONV1D = OpSpec(
    "causal_conv1d",
    reference.causal_conv1d,
    outputs=lambda template: {"y": template["x"]},
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    ragged=("cu_seqlens",),
    axes=_axes,
    shaped=_shaped,
    free=lambda template: batch_and_tokens(template, "x"),
    refit=lambda template: with_segments(template, template["x"].shape[1], 3),
    variations=lambda template: packing_variations(template, template["x"].shape[1]),
)
CAUSAL_CONV1D_STEP = OpSpec(
    "causal_conv1d_step",
    reference.causal_conv1d_step,
    outputs=lambda template: {"y": template["x"], "new_state": template["state"]},
    fills=_initializers,
    hostile=_step_hostile,
    families=_step_families,
    axes=_axes,
    shaped=_step_shaped,
    free=_step_free,
)
