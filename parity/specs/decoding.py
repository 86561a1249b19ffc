"""The specs of `decode_linear`, `decode_delta_rule` and `decode_attention`."""

from collections.abc import Callable, Mapping
from functools import partial
from math import nan
from typing import Any

import torch
from numpy import s_

from twinops import reference
from twinops.fast.builds import recording_builds
from twinops.fast.decoding.configs import WIDE
from twinops.fast.decoding.library import states_written_to
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import (
    Case,
    DynamicSize,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    leading_sizes,
    optional,
    sizes_of,
    times,
)
from twinops.parity.judge.fault_kinds import (
    ALIASING,
    BROADCAST,
    EMPTY,
    GATE_VALUES,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    STRAY_MEMORY,
    WRONG_PATH,
)
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.attention import large_logits_case
from twinops.parity.specs.common import calling_cases, guarded, many_rows_case, memory_case, race_case, scale_cases

# The arguments and outputs of these ops that have a batch dim.
_BATCHED = ("x", "q", "k", "v", "a", "b", "state", "conv_state", "lengths", "y", "o", "new_state", "new_conv_state")
_MAX_CAPACITY = 2**20


def _with_batch(template: Template, batch: int) -> dict[str, Any]:
    drawn = {name: x for name, x in template.items() if name in _BATCHED and isinstance(x, TensorSpec)}
    return {**template, **{name: x.leading(batch) for name, x in drawn.items()}}


def _batch_dims(arguments: Mapping[str, Any]) -> dict[str, int]:
    return {name: 0 for name, x in arguments.items() if x is not None and name in _BATCHED}


def _batch_axis(arguments: Arguments) -> dict[str, Axis]:
    return {"batch": along(arguments, _batch_dims(arguments) | {f"d{name}": 0 for name in _BATCHED})}


def _alone(trial: Trial) -> None:
    """Check that the last row gives the bits that it gives alone. Only our own kernels promise that."""
    names = _batch_dims(trial.inputs | trial.options)
    tensors, options = (
        {name: x[-1:] if name in names else x for name, x in given.items()} for given in (trial.tensors, trial.options)
    )
    with recording_builds() as builds:
        _, alone = trial.forward(torch.no_grad()(trial.function), tensors, **options)
    joined = {name: torch.cat([trial.results[name][:-1], x]) for name, x in alone.items()}
    if any(build.startswith("_decode") for build in builds):
        trial.require_same(joined, "with the last row alone")
    trial.require_right(joined, "with the last row alone")


def _row_cases(template: Template) -> list[Case]:
    return [Case("a row alone", BROADCAST | LEAK | WRONG_PATH, template, probes=(_alone,)), memory_case(template)]


def _called_every_way(usual: Template, other: Template, fills: Mapping[str, Initializer], *expand: str) -> list[Case]:
    return [*calling_cases(usual, other, fills, *expand), many_rows_case(usual, *usual.keys() & {"x", "q"}, *_BATCHED)]


def _linear_call(dtype: torch.dtype, rows: int, width: int, outputs: int, **options: Any) -> Template:
    bias = {"bias": TensorSpec((outputs,), dtype)} if options.pop("bias", False) else {}
    return {"x": TensorSpec((rows, width), dtype), "weight": TensorSpec((outputs, width), dtype), **bias, **options}


def _linear_outputs(template: Template) -> dict[str, TensorSpec]:
    x, outputs = template["x"], template["weight"].shape[0]
    return {"y": TensorSpec((*x.shape[:-1], outputs // 2 if template.get("swiglu") else outputs), x.dtype)}


def _linear_hostile(template: Template) -> list[Case]:
    """Return cases of two row blocks. A vocabulary is cut to a size that has the same build."""
    x, outputs = template["x"], template["weight"].shape[0]
    small = {**template, "x": TensorSpec((19, x.shape[-1]), x.dtype)}
    for name in ("weight", "bias"):
        if small.get(name) is not None:
            small[name] = small[name].leading(min(outputs, 2 * WIDE + outputs % 32))
    return [*scale_cases(small, MAGNITUDE | PRECISION, (1e-2, 16)), *_row_cases(small)]


def _linear_families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_linear_call, dtype)
    usual = call(3, 40, 21)
    sizes = (1, 1, 1), (16, 256, 16), (17, 257, 17), (2, 1100, 33), (2, 16, WIDE + 5)
    return {
        "no options": _linear_hostile(usual),
        "options": [
            *_linear_hostile(call(3, 40, 42, bias=True, swiglu=True)),
            guarded("a bias", RAGGED, call(3, 40, 21, bias=True)),
            guarded("a long SwiGLU", RAGGED, call(3, 600, 70, swiglu=True)),
        ],
        "sizes": [
            *(guarded(f"{n} rows of {d} to {m}", RAGGED | MISCOMPILE, call(n, d, m)) for n, d, m in sizes),
            *optional(Case("no rows", EMPTY, call(0, 40, 21))),
        ],
        "calls": [
            *_called_every_way(usual, call(5, 40, 21), {}, "x", "dy"),
            race_case(call(64, 1024, 5632, swiglu=True)),
        ],
    }


def _delta_rule_call(
    dtype: torch.dtype, batch: int, key_heads: int, keys: int, heads: int, values: int, taps: int = 0, **options: Any
) -> Template:
    decays = (heads, keys) if options.pop("by_channel", False) else (heads,)
    channels, qk = 2 * key_heads * keys + heads * values, (batch, key_heads, keys)
    narrow = {"q": qk, "k": qk, "v": (batch, heads, values), "a": (batch, *decays), "b": (batch, heads)}
    wide = {"A_log": (heads,), "dt_bias": decays, "state": (batch, heads, keys, values)}
    call = {
        name: TensorSpec(shape, torch.float32 if name in wide else dtype) for name, shape in (narrow | wide).items()
    }
    if taps:
        call["conv_state"] = TensorSpec((batch, channels, taps), dtype)
        call["conv_weight"] = TensorSpec((channels, taps), torch.float32)
    return call | options


def _delta_rule_outputs(template: Template) -> dict[str, TensorSpec]:
    v, conv_state = template["v"], template.get("conv_state")
    state = TensorSpec(template["state"].shape, torch.promote_types(v.dtype, torch.float32))
    return {"o": v, "new_state": state} | ({} if conv_state is None else {"new_conv_state": conv_state})


_DELTA_RULE_FILLS: dict[str, Initializer] = {
    "A_log": times(0.5),
    "dt_bias": lambda noise: noise / 2 - 2,
    "conv_weight": times(0.5),
}


def _into_destinations(trial: Trial) -> None:
    """Check with the new states in given memory, as decoding has them. The inputs must stay as they are."""
    states = [trial.results.get(name) for name in ("new_state", "new_conv_state")]
    tensors = {name: x.clone() for name, x in trial.tensors.items()}
    with states_written_to(*(None if x is None else x.new_full(x.shape, nan) for x in states)):
        _, outputs = trial.forward(torch.no_grad()(trial.function), tensors)
    trial.require_same(outputs, "with destinations for the states")
    trial.require_same(tensors, "with destinations for the states", trial.tensors)


def _delta_rule_hostile(template: Template) -> list[Case]:
    small = _with_batch(template, 3)

    def case(name: str, kinds: str, **fills: Initializer) -> Case:
        return Case(name, kinds, small, fills=fills)

    tiny = dict.fromkeys(("q", "k", "conv_state"), times(1e-3))
    return [
        case("slow decay", GATE_VALUES | PRECISION, dt_bias=lambda noise: noise - 9, A_log=lambda noise: noise + 3),
        case("gates at their ends", GATE_VALUES, a=times(12), b=times(6)),
        case("keys near the norm's epsilon", MAGNITUDE, **tiny),
        case("large values", MAGNITUDE, v=times(100), state=times(100)),
        Case("destinations", ALIASING | STRAY_MEMORY, small, probes=(_into_destinations,)),
        *_row_cases(small),
    ]


def _delta_rule_families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_delta_rule_call, dtype)
    usual, bare = call(3, 2, 24, 4, 20, taps=4), call(3, 2, 8, 2, 8)
    sizes = (2, 128, 2, 128, 4), (1, 256, 3, 40, 3), (3, 17, 3, 300, 1)
    return {
        "a convolution": _delta_rule_hostile(usual),
        "no options": _delta_rule_hostile(bare),
        "decay by channel": optional(*_delta_rule_hostile(call(3, 2, 24, 4, 20, 4, by_channel=True, max_beta=2.0))),
        "sizes": [
            *(guarded(f"keys of {one[1]}", RAGGED | MISCOMPILE, call(2, *one)) for one in sizes),
            guarded("one head", RAGGED | MISCOMPILE, call(2, 1, 65, 1, 65)),
            *optional(Case("no rows", EMPTY, _with_batch(bare, 0))),
        ],
        "calls": [
            *_called_every_way(bare, _with_batch(bare, 5), _DELTA_RULE_FILLS, "q", "a", "state", "do"),
            Case("layouts of a convolution", ALIASING, usual, probes=(probes.layouts,)),
            race_case(call(64, 8, 128, 8, 128, 4)),
        ],
    }


def _attention_call(dtype: torch.dtype, batch: int, capacity: int, heads: int, key_heads: int, size: int) -> Template:
    cache = TensorSpec((batch, capacity, key_heads, size), dtype)
    return _with_spread_lengths({"q": TensorSpec((batch, heads, size), dtype), "k": cache, "v": cache})


def _with_spread_lengths(template: Template) -> Template:
    """Return the template with lengths that rise to the whole cache."""
    batch, capacity = template["k"].shape[:2]
    lengths = (torch.arange(1, batch + 1) * capacity // max(batch, 1)).clamp(min=1)
    return {**template, "lengths": lengths.to(template.get("lengths", lengths).dtype)}


def _with_capacity(template: Template, batch: int, capacity: int) -> Template:
    cache = template["k"].leading(batch, capacity)
    return _with_spread_lengths({**template, "q": template["q"].leading(batch), "k": cache, "v": cache})


def _stale_keys(trial: Trial) -> None:
    """Check with NaN beyond each row's length, where a cache holds what an earlier prompt left."""
    stale = torch.arange(trial.tensors["k"].shape[1], device=trial.device) >= trial.options["lengths"][:, None]
    caches = {name: trial.tensors[name].masked_fill(stale[..., None, None], nan) for name in "kv"}
    trial.require_same(trial.run(trial.tensors | caches), "with NaN beyond the lengths")


def _attention_hostile(template: Template) -> list[Case]:
    small = _with_capacity(template, 3, 139)
    ends = {**small, "lengths": small["lengths"].new_tensor([0, 1, 200])}
    return [
        large_logits_case(small, 4),
        Case("no keys, one, and too many", EMPTY, ends, probes=(probes.guard_bands, probes.zero_at(s_[0], "o"))),
        Case("stale keys", LEAK | STRAY_MEMORY, small, probes=(_stale_keys,)),
        *_row_cases(small),
    ]


def _attention_families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_attention_call, dtype)
    sizes = (1100, 2, 2, 128), (65, 19, 1, 20), (64, 2, 1, 256), (33, 1, 1, 512), (1, 2, 2, 64)
    return {
        "grouped heads": _attention_hostile(call(3, 5, 4, 2, 32)),
        "sizes": [
            *(guarded(f"heads of {one[3]}", RAGGED | MISCOMPILE, call(2, *one)) for one in sizes),
            *optional(Case("no rows", EMPTY, call(0, 5, 4, 2, 32))),
        ],
        "calls": [
            *_called_every_way(call(3, 7, 2, 1, 8), call(5, 9, 2, 1, 8), {}, "q", "k", "do"),
            race_case(call(64, 512, 8, 4, 128)),
        ],
    }


def _free_batch(template: Template) -> list[DynamicSize]:
    return [DynamicSize("batch", {name: 0 for name in _batch_dims(template) if name != "lengths"})]


def _shaped(call: Callable[..., Template], *names: str) -> Callable[[torch.dtype, tuple[int, ...]], Template]:
    return lambda dtype, shape: call(dtype, *sizes_of(shape, *names))


def _attention_axes(arguments: Arguments) -> dict[str, Axis]:
    return _batch_axis(arguments) | {"heads": along(arguments, {"k": 2, "v": 2, "q": 1, "do": 1})}


DECODE_LINEAR = OpSpec(
    "decode_linear",
    reference.decode_linear,
    outputs=_linear_outputs,
    fills=lambda template: {"weight": times(template["x"].shape[-1] ** -0.5)},
    hostile=_linear_hostile,
    families=_linear_families,
    axes=lambda arguments: leading(arguments, "x", "dy") | {"width": along(arguments, {"x": -1, "weight": -1})},
    shaped=_shaped(_linear_call, "rows", "D", "N"),
    free=lambda template: [size._replace(longest=0) for size in leading_sizes(template, "x")],
)
DECODE_DELTA_RULE = OpSpec(
    "decode_delta_rule",
    reference.decode_delta_rule,
    outputs=_delta_rule_outputs,
    fills=lambda template: _DELTA_RULE_FILLS,
    hostile=_delta_rule_hostile,
    families=_delta_rule_families,
    axes=_batch_axis,
    shaped=_shaped(_delta_rule_call, "B", "H", "K", "HV", "V"),
    free=_free_batch,
)
DECODE_ATTENTION = OpSpec(
    "decode_attention",
    reference.decode_attention,
    outputs=lambda template: {"o": template["q"]},
    fills=lambda template: {},
    hostile=_attention_hostile,
    families=_attention_families,
    ragged=("lengths",),
    axes=_attention_axes,
    shaped=_shaped(_attention_call, "B", "S", "H", "HK", "D"),
    free=lambda template: [*_free_batch(template), DynamicSize("capacity", {"k": 1, "v": 1}, _MAX_CAPACITY)],
    refit=_with_spread_lengths,
    variations=lambda template: [Case("lengths up to the capacity", RAGGED, _with_spread_lengths(template))],
)
