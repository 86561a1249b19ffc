"""The spec of `gated_delta_rule`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from numpy import s_
from torch import Tensor
from torch.nn.functional import normalize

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
    constant,
    optional,
    plus,
    sizes_of,
    strict_only,
    times,
)
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    GATE_VALUES,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    OFFSET_OVERFLOW,
    PRECISION,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.common import (
    PACKINGS,
    calling_cases,
    compiled_case,
    cut_offsets,
    eager_calling_cases,
    guarded,
    huge_tensor_cases,
    many_heads_case,
    memory_case,
    offsets,
    packing_variations,
    race_case,
    rms,
    scale_cases,
    stride_cases,
    with_segments,
)
from twinops.parity.specs.oracles import chunked_delta_rule

_PER_TOKEN = ("q", "k", "v", "g", "beta")
_PER_TOKEN_RESULTS = ("o", *(f"d{name}" for name in _PER_TOKEN))
_BATCHED = (*_PER_TOKEN, "o", "initial_state", "final_state")
_CHUNK = 64
_TOKENS = 203  # three chunks of 64 and a ragged one


def _outputs(template: Template) -> dict[str, TensorSpec]:
    q, v, cu_seqlens = template["q"], template["v"], template.get("cu_seqlens")
    shape = (q.shape[0] if cu_seqlens is None else len(cu_seqlens) - 1, v.shape[2], q.shape[3], v.shape[3])
    final = TensorSpec(shape, torch.promote_types(v.dtype, torch.float32))
    return {"o": v, "final_state": final} if template.get("output_final_state") else {"o": v}


def _decay_by_head(slowest: float, fastest: float) -> Initializer:
    """Return an initializer for g, which decays by about 10^slowest to 10^fastest a token along its last axis."""
    return lambda noise: -torch.logspace(slowest, fastest, noise.shape[-1], device=noise.device) * (noise / 2).exp()


def _initializers(template: Template) -> dict[str, Initializer]:
    # Slow decay, or a lost state would not show.
    initializers: dict[str, Initializer] = {"g": _decay_by_head(-2.5, -1), "beta": torch.sigmoid}
    if not template.get("use_qk_l2norm_in_kernel"):
        initializers["k"] = lambda noise: normalize(noise, dim=-1)
    return initializers


def resized(template: Template, batch: int, tokens: int, bounds: tuple[int, ...] = ()) -> Template:
    resized = {**template, **{name: template[name].leading(batch, tokens) for name in _PER_TOKEN}}
    if bounds:
        resized["cu_seqlens"] = offsets(template, *bounds)
    if template.get("initial_state") is not None:
        resized["initial_state"] = template["initial_state"].leading(len(bounds) - 1 if bounds else batch)
    return resized


def _one_key(noise: Tensor) -> Tensor:
    return normalize(noise[:, :1], dim=-1).repeat(1, noise.shape[1], 1, 1)


def _burst_then_slow(noise: Tensor) -> Tensor:
    token = torch.arange(noise.shape[1], device=noise.device).view(-1, *[1] * (noise.ndim - 2))
    return torch.where(token % 64 < 24, -100.0, -0.01) * noise.sigmoid()


def _long_run(noise: Tensor) -> Tensor:
    """Return unit keys, but for a run in the second chunk that takes its inverse beyond fp16's range."""
    keys = normalize(noise, dim=-1)
    keys[:, _CHUNK + 8 : _CHUNK + 24] = noise[:, _CHUNK + 8 : _CHUNK + 24]
    return keys


def _resets(noise: Tensor) -> Tensor:
    return torch.where(noise > 2, -torch.inf, -0.01)


def _value_cases(template: Template) -> list[Case]:
    scaled = ("q", "k", "v") if template.get("use_qk_l2norm_in_kernel") else ("q", "v")

    def case(name: str, kinds: str, **initializers: Initializer) -> Case:
        return Case(name, kinds, template, fills=initializers)

    return [
        case("no decay", GATE_VALUES | LEAK, g=constant(0)),
        case("zeros among the gates", GATE_VALUES, g=lambda x: x.clamp(max=0) / 8, beta=lambda x: x.clamp(0, 1)),
        case("fast and slow heads", GATE_VALUES | BROADCAST, g=_decay_by_head(-2, 1)),
        case("g = -5", GATE_VALUES, g=constant(-5)),
        case("g near -50", GATE_VALUES, g=plus(-50)),
        case("bursts of decay", GATE_VALUES | PRECISION, g=_burst_then_slow),
        case("one key repeated", GATE_VALUES | PRECISION, k=_one_key, beta=constant(0.9), g=constant(0)),
        *scale_cases(template, MAGNITUDE, (1e-3, 16, 32), scaled),
    ]


def _packing_probes(bounds: tuple[int, ...]) -> tuple[Probe, ...]:
    """Return probes that require the last segment not to depend on other tokens, and zeros outside every segment."""
    before, last, after = s_[:, : bounds[-2]], s_[:, bounds[-2] : bounds[-1]], s_[:, bounds[-1] :]
    kept: dict[str, Any] = {"final_state": -1, "dinitial_state": -1, **dict.fromkeys(_PER_TOKEN_RESULTS, last)}
    return (
        probes.isolated("when earlier segments changed", dict.fromkeys((*_PER_TOKEN, "do"), before), kept),
        probes.isolated("when padding changed", dict.fromkeys((*_PER_TOKEN, "do"), after), kept),
        probes.zero_at(after, *_PER_TOKEN_RESULTS),
        probes.zero_at(s_[:, : bounds[0]], *_PER_TOKEN_RESULTS),
        probes.guard_bands,
    )


def _packing_cases(template: Template) -> list[Case]:
    return [
        Case(name, kinds, resized(template, 1, tokens, bounds), probes=_packing_probes(bounds), scope=scope)
        for name, kinds, tokens, bounds, scope in PACKINGS
    ]


def _long_case(template: Template, batch: int, tokens: int, bounds: tuple[int, ...] = ()) -> Case:
    """Return a GPU case so long that the kernels split it along time, with a decay so slow that every split counts."""
    name, initializers = "long segments" if bounds else "cut along time", {"g": _decay_by_head(-3.5, -2.5)}
    return Case(name, PRECISION | LEAK, resized(template, batch, tokens, bounds), fills=initializers, needs_gpu=True)


def _hostile(template: Template) -> list[Case]:
    if template.get("cu_seqlens") is not None:
        small = resized(template, 1, _TOKENS, (0, 139, _TOKENS))
        long = _long_case(template, 1, 1105, (0, 3, 1100, 1105))
        return [*_packing_cases(template), *_value_cases(small), memory_case(small), long]
    if template["q"].shape[1] == 1:
        small = resized(template, 3, 1)
        return [*_value_cases(small), memory_case(small)]
    small = resized(template, 1, _TOKENS)
    later = dict.fromkeys(_PER_TOKEN, s_[:, 41:])
    causal = (
        probes.isolated("when later tokens changed", later, {"o": s_[:, :41]}),
        probes.isolated("when earlier upstream gradients changed", {"do": s_[:, :41]}, {"dv": s_[:, 41:]}),
    )
    short, long = resized(template, 2, 75), _long_case(template, 1, 1105)
    return [Case("causal", BROADCAST | LEAK, short, probes=causal), *_value_cases(small), memory_case(short), long]


def shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    gates = TensorSpec(sizes_of(shape, "B", "T", "H", "D")[:3], torch.float32)
    return {**dict.fromkeys("qkv", TensorSpec(shape, dtype)), "g": gates, "beta": gates}


def _axes(arguments: Arguments) -> dict[str, Axis]:
    tokens, states = (*_PER_TOKEN, "do"), ("initial_state", "dfinal_state")
    packed = arguments.get("cu_seqlens") is not None
    return ({} if packed else {"batch": along(arguments, dict.fromkeys((*tokens, *states), 0))}) | {
        "tokens": along(arguments, dict.fromkeys(tokens, 1), cut_offsets),
        "heads": along(arguments, dict.fromkeys(tokens, 2) | dict.fromkeys(states, 1)),
        "keys": along(arguments, {"q": 3, "k": 3} | dict.fromkeys(states, 2)),
        "values": along(arguments, {"v": 3, "do": 3} | dict.fromkeys(states, 3)),
    }


def _free(template: Template) -> list[DynamicSize]:
    batch, tokens = batch_and_tokens(template, *_PER_TOKEN)
    if template.get("initial_state") is not None and template.get("cu_seqlens") is None:
        batch = batch._replace(places={**batch.places, "initial_state": 0})
    return [batch, tokens]


def slack(trial: Trial, g: Tensor) -> dict[str, Tensor]:
    """Return the error that a chunked scan adds, for the log decays g.

    Its decays are differences of fp32 cumsums of g, and its dg is a sum of terms that cancel. It also rounds each
    chunk's inverse, which costs more the more alike the chunk's keys are.
    """
    keys, truth = normalize(trial.tensors["k"].float(), dim=-1), trial.truth
    running = max(chunk.sum(1).abs().max().item() for chunk in g.split(_CHUNK, dim=1))
    alike = max(chunk.sum(1).square().sum(-1).mean().item() / chunk.shape[1] for chunk in keys.split(_CHUNK, dim=1))
    inverse = trial.unit / 2 * max(0.0, alike - 2)
    added = {name: 2.0**-24 * running * x.abs() + inverse * rms(x) for name, x in truth.items()}
    return added | {"dg": added["dg"] + 2 * trial.unit * rms((trial.tensors["v"] * truth["dv"]).sum(-1))}


def scan_call(
    dtype: torch.dtype,
    batch: int,
    tokens: int,
    heads: tuple[int, int],
    head_dims: tuple[int, int],
    *,
    states: bool = True,
    normalise: bool = True,
    cu: tuple[int, ...] = (),
    gates: torch.dtype = torch.float32,
    scale: float | None = None,
) -> Template:
    key, gate = (
        TensorSpec((batch, tokens, heads[0], head_dims[0]), dtype),
        TensorSpec((batch, tokens, heads[1]), gates),
    )
    state = TensorSpec((len(cu) - 1 if cu else batch, heads[1], *head_dims), torch.float32)
    return {
        "q": key,
        "k": key,
        "v": TensorSpec((batch, tokens, heads[1], head_dims[1]), dtype),
        "g": gate,
        "beta": gate,
        "scale": scale,
        "initial_state": state if states else None,
        "output_final_state": states,
        "use_qk_l2norm_in_kernel": normalise,
        "cu_seqlens": torch.tensor(cu, dtype=torch.int32) if cu else None,
    }


def _hopper_families(adapt: Callable[[Template], Template]) -> dict[str, list[Case]]:
    """Return cases that the Gluon kernels take in both directions: heads of 128 in bf16, with no states."""

    def heads(batch: int, tokens: int, counts: tuple[int, int], **options: Any) -> Template:
        return adapt(scan_call(torch.bfloat16, batch, tokens, counts, (128, 128), states=False, **options))

    plain, grouped = (
        heads(2, 139, (2, 2), normalise=False),
        heads(1, 139, (1, 3), cu=(0, 70, 70, 130), gates=torch.bfloat16),
    )
    short_segments = resized(grouped, 1, 650, tuple(n * n // 140 for n in range(301)))
    on_a_gpu = {
        "heads of 128 with no norm": [
            *_hostile(plain),
            *(guarded(f"{n} tokens", RAGGED | WRONG_PATH, resized(plain, 2, n)) for n in (2, 63, 64, 65, 257)),
            Case("beta up to 2", GATE_VALUES, plain, fills={"beta": lambda x: 2 * x.sigmoid()}),
            Case("long keys", MAGNITUDE, resized(plain, 2, 6), fills={"k": times(1)}),
            Case("long keys in one chunk", MAGNITUDE | WRONG_PATH, plain, fills={"k": _long_run}),
            *strict_only(Case("g = -inf", GATE_VALUES, plain, fills={"g": _resets})),
            *stride_cases(resized(plain, 2, 70), {}, *"qv", "do"),
            race_case(heads(32, 700, (8, 8), normalise=False)),
        ],
        "grouped heads of 128": optional(
            *_hostile(grouped), Case("300 short segments", EMPTY | OFFSET_OVERFLOW, short_segments)
        ),
    }
    return {
        name: [first, *(replace(case, needs_gpu=True) for case in rest)] for name, (first, *rest) in on_a_gpu.items()
    } | {"many heads of 128": huge_tensor_cases(heads(2, 139, (8, 8)), 22, *_BATCHED, elements=2**30)}


def families(dtype: torch.dtype, adapt: Callable[[Template], Template] = dict) -> dict[str, list[Case]]:
    """Return the sweep's cases. `adapt` turns each call into one of a related op."""

    def call(*sizes: Any, **options: Any) -> Template:
        return adapt(scan_call(dtype, *sizes, **options))

    usual, ragged = call(2, 19, (1, 1), (64, 64)), (0, 70, 70, 130)
    training = call(1, 139, (2, 2), (128, 128), states=False, cu=ragged)
    grouped = call(1, 139, (1, 3), (24, 40), cu=ragged)
    bare = adapt(shaped(dtype, (2, 19, 3, 32)))
    no_options: dict[str, Any] = {"states": False, "normalise": False}
    stateful, normed = call(2, 1, (3, 3), (32, 32), normalise=False), call(1, 70, (3, 3), (32, 32), states=False)
    packed_stateful = call(1, 139, (1, 1), (32, 32), cu=ragged, normalise=False)
    mixed = call(3, 75, (2, 4), (32, 16), states=False, normalise=False, gates=dtype, scale=0.3)
    short_segments = resized(grouped, 1, 650, tuple(n * n // 140 for n in range(301)))
    return {
        "heads of 64": [
            *_hostile(call(1, 2, (2, 2), (64, 64))),
            *calling_cases(
                usual, call(2, 40, (1, 1), (64, 64)), _initializers(usual), *_PER_TOKEN, "do", "initial_state"
            ),
            *(Case(f"{n} tokens", RAGGED | WRONG_PATH, resized(usual, 2, n)) for n in (2, 31, 63, 64, 65, 139)),
            Case("no tokens", EMPTY, resized(usual, 2, 0)),
            Case("beta up to 2", GATE_VALUES, resized(usual, 1, 139), fills={"beta": lambda x: 2 * x.sigmoid()}),
            *strict_only(Case("g = -inf", GATE_VALUES, resized(usual, 1, 139), fills={"g": _resets})),
            Case("a long sequence", PRECISION, resized(usual, 1, 1100), fills={"g": constant(-1e-4)}),
        ],
        "no options": [
            *_hostile(resized(bare, 1, 2)),
            *eager_calling_cases(bare),
            *stride_cases(bare, {}, "do"),
            compiled_case(resized(bare, 2, 5)),
            *(guarded(f"{n} tokens", RAGGED | WRONG_PATH, resized(bare, 1, n)) for n in (1, 64, 65)),
            Case("a long sequence", MISCOMPILE | PRECISION, resized(bare, 1, 530), fills={"g": constant(-1e-4)}),
            Case("wider values", BROADCAST, call(2, 70, (3, 3), (16, 32), **no_options)),
            *optional(Case("grouped heads", BROADCAST, call(2, 70, (2, 4), (32, 32), **no_options))),
        ],
        "one option": [
            guarded("a scale", WRONG_PATH, call(2, 70, (3, 3), (32, 32), scale=0.3, **no_options)),
            *(guarded(f"states and {n} tokens", RAGGED | LEAK, resized(stateful, 2, n)) for n in (1, 64, 139)),
            *(
                Case(f"the norm at scale {scale:g}", MAGNITUDE, normed, fills=dict.fromkeys("qk", times(scale)))
                for scale in (1e-4, 16)
            ),
            *_packing_cases(call(1, 139, (1, 1), (32, 32), cu=ragged, **no_options))[:3],
            *(case.renamed("states") for case in _packing_cases(packed_stateful)[:2]),
        ],
        "one token": optional(*_hostile(call(3, 1, (2, 4), (48, 80)))),
        "packed heads of 128": [
            *_hostile(training),
            race_case(call(1, 4096, (16, 16), (128, 128), states=False, cu=(0, 300, 301, *range(512, 4097, 256)))),
        ],
        "heads of 128": [
            guarded("with states", MISCOMPILE | LEAK, call(1, 139, (1, 1), (128, 128))),
            race_case(call(16, 300, (8, 8), (128, 128))),
            _long_case(call(1, 2, (2, 2), (128, 128)), 2, 800),
            *(replace(case, needs_gpu=True) for case in stride_cases(call(2, 70, (2, 2), (128, 128)), {}, *"qv", "do")),
            *huge_tensor_cases(call(2, 139, (8, 8), (128, 128)), 22, *_BATCHED, elements=2**30),
        ],
        "packed and grouped": optional(
            *_packing_cases(grouped),
            _long_case(grouped, 1, 1500, (7, 600, 600, 650, 1490)),
            Case("300 short segments", EMPTY | OFFSET_OVERFLOW, short_segments, needs_gpu=True),
            *calling_cases(resized(grouped, 1, 11, (0, 4, 10)), resized(grouped, 1, 19, (0, 2, 9, 19)), {}),
        ),
        "no norm": optional(guarded("gates in the working dtype", PRECISION | WRONG_PATH, mixed)),
        "keys of 129": optional(
            guarded("values of 7", RAGGED | MISCOMPILE | WRONG_PATH, call(1, 75, (1, 1), (129, 7)))
        ),
        "keys of 128": optional(guarded("values of 64", MISCOMPILE, call(1, 139, (1, 2), (128, 64), cu=ragged))),
        "heads of 256": [guarded("with states", MISCOMPILE, call(1, 139, (1, 1), (256, 256)))],
        "keys of 256": [
            _long_case(call(1, 2, (2, 2), (256, 512), states=False), 1, 800),
            race_case(call(16, 300, (6, 6), (256, 512), states=False)),
        ],
        "keys of 96": [
            guarded("values of 192", RAGGED | MISCOMPILE, call(1, 139, (1, 1), (96, 192), states=False, cu=ragged))
        ],
        "heads of 16": [many_heads_case(call(3, 5, (2, 2), (16, 16)), 11_000, *_BATCHED)],
        "wide values": huge_tensor_cases(call(2, 192, (8, 8), (16, 128), states=False), 9, *_BATCHED),
        "wide keys": huge_tensor_cases(call(2, 192, (8, 8), (128, 16), states=False), 9, *_BATCHED),
    } | (_hopper_families(adapt) if dtype == torch.bfloat16 else {})


GATED_DELTA_RULE = OpSpec(
    "gated_delta_rule",
    reference.gated_delta_rule,
    outputs=_outputs,
    fills=_initializers,
    hostile=_hostile,
    families=families,
    ragged=("cu_seqlens",),
    axes=_axes,
    shaped=shaped,
    slack=lambda trial: slack(trial, trial.tensors["g"]),
    oracle=chunked_delta_rule,
    free=_free,
    refit=lambda template: with_segments(template, template["q"].shape[1], 3),
    variations=lambda template: packing_variations(template, template["q"].shape[1]),
)
