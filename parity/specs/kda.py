"""The spec of `kimi_delta_attention`: the gated delta rule's cases with a decay for each channel, and its own."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from twinops import reference
from twinops.parity.judge.axes import Arguments, Axis, along, narrowed
from twinops.parity.judge.cases import Case, Initializer, Template, TensorSpec, constant, optional, times
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, GATE_VALUES, MAGNITUDE, PRECISION, WRONG_PATH
from twinops.parity.judge.trial import Trial
from twinops.parity.specs import delta_rule
from twinops.parity.specs.common import calling_cases, guarded, race_case
from twinops.parity.specs.delta_rule import GATED_DELTA_RULE, resized, scan_call
from twinops.parity.specs.oracles import chunked_kda
from twinops.reference.kimi_delta_attention import log_decay


def _by_channel(template: Template) -> Template:
    g = template["g"]
    return {**template, "g": TensorSpec((*g.shape, template["q"].shape[-1]), g.dtype)}


def _gated(template: Template, lower_bound: float | None = None) -> Template:
    heads, keys = template["v"].shape[2], template["q"].shape[3]
    gate = {"A_log": TensorSpec((heads,), torch.float32), "dt_bias": TensorSpec((heads * keys,), torch.float32)}
    return {**_by_channel(template), **gate, "lower_bound": lower_bound}


def _raw(lower_bound: float | None, initializer: Initializer, noise: Tensor) -> Tensor:
    """Return the raw g that gives the initializer's log decays, where A_log and dt_bias are 0."""
    g = initializer(noise).clamp(-200, -1e-12)
    return (-g.expm1()).log() - g if lower_bound is None else (g / lower_bound).clamp(max=0.99).logit()


def _for_gate(template: Template, fills: dict[str, Initializer]) -> dict[str, Initializer]:
    if template.get("A_log") is None or "g" not in fills:
        return fills
    return fills | {"g": partial(_raw, template.get("lower_bound"), fills["g"])}


def _initializers(template: Template) -> dict[str, Initializer]:
    return _for_gate(template, {**GATED_DELTA_RULE.fills(template), "A_log": times(0.25), "dt_bias": times(0.25)})


def _channels(noise: Tensor) -> Tensor:
    return torch.arange(noise.shape[-1], device=noise.device)


# A chunk's total decay is then far beyond what exp can undo in fp32, beside channels that forget nothing.
_EXTREME_DECAYS: dict[str, Initializer] = {
    "channels from 0 to -100": lambda x: torch.where(_channels(x) % 2 == 0, 0, -100 * x.sigmoid() ** 2),
    "any decay at any token": lambda x: -(3 * x - 3).exp().clamp(max=100),
    "rare decays of -100": lambda x: torch.where(x > 1.5, -100.0, -0.002),
    "channels from -8 to -100": lambda x: -8 - 92 * _channels(x) / x.shape[-1] - x.sigmoid(),
}


def _decay_cases(template: Template) -> list[Case]:
    if template.get("cu_seqlens") is not None:
        small = resized(template, 1, 139, (0, 70, 139))
    else:
        small = resized(template, *((3, 1) if template["q"].shape[1] == 1 else (1, 139)))
    return [Case(name, GATE_VALUES | PRECISION, small, fills={"g": g}) for name, g in _EXTREME_DECAYS.items()]


def _hostile(template: Template) -> list[Case]:
    cases = [*GATED_DELTA_RULE.hostile(template), *_decay_cases(template)]
    # A correct op does not round a raw g again. Noise on one far from 0 would swamp every gradient of the gate.
    exact = () if template.get("A_log") is None else ("g",)
    return [replace(case, fills=_for_gate(template, dict(case.fills)), exact=exact) for case in cases]


def _gate_cases(template: Template, dtype: torch.dtype) -> list[Case]:
    """Return cases for a gate that the op computes."""
    usual, short = resized(template, 1, 75), resized(template, 2, 19)
    as_trained: dict[str, Initializer] = {
        "g": times(2),
        "A_log": lambda x: 2.8 * x.sigmoid(),
        "dt_bias": lambda x: x - 5,
    }
    narrow = {name: TensorSpec(usual[name].shape, dtype) for name in ("A_log", "dt_bias")}
    return [
        *_hostile(template),
        Case("a layer's gate", GATE_VALUES | BROADCAST, usual, fills=as_trained),
        Case("raw gates at scale 50", GATE_VALUES | MAGNITUDE, usual, fills={"g": times(50)}),
        Case("softplus near 0", PRECISION, usual, fills={"g": lambda x: x - 12, "A_log": constant(2)}),
        Case("no tokens", EMPTY, resized(template, 2, 0)),
        guarded("no bias", WRONG_PATH, {**usual, "dt_bias": None}),
        Case("parameters in the working dtype", PRECISION, {**usual, **narrow}),
        *calling_cases(short, resized(template, 2, 40), _initializers(template), "g"),
    ]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    families = delta_rule.families(dtype, _by_channel)
    families["heads of 64"] += _decay_cases(families["heads of 64"][0].template)
    families["no options"] += _decay_cases(families["no options"][0].template)
    call = partial(scan_call, dtype, gates=dtype)
    layer = partial(call, heads=(2, 2), head_dims=(128, 128), states=False)
    gated = {
        "the plain gate": optional(*_gate_cases(_gated(call(1, 2, (1, 3), (24, 40))), dtype)),
        "the bounded gate": optional(*_gate_cases(_gated(call(1, 2, (2, 2), (32, 32)), -5.0), dtype)),
        "a gate and one token": optional(*_hostile(_gated(call(3, 1, (2, 4), (48, 80))))),
        "a gate and packed heads of 128": optional(
            *_hostile(_gated(layer(1, 139, cu=(0, 70, 70, 130)))),
            race_case(_gated(layer(1, 4096, heads=(16, 16), cu=(0, 300, 301, *range(512, 4097, 256))))),
        ),
    }
    return gated | families


def _axes(arguments: Arguments) -> dict[str, Axis]:
    def bias(dim: int, group: int, changed: Arguments, start: int, stop: int) -> Arguments:
        if arguments.get("dt_bias") is None:
            return {}
        by_head = changed["dt_bias"].reshape(-1, changed["q"].shape[3] if dim == 0 else arguments["q"].shape[3])
        return {"dt_bias": narrowed(by_head, dim, start * group, stop * group).flatten()}

    tokens, states = ("q", "k", "v", "g", "beta", "do"), ("initial_state", "dfinal_state")
    heads = dict.fromkeys(tokens, 2) | dict.fromkeys(states, 1) | {"A_log": 0}
    return GATED_DELTA_RULE.axes(arguments) | {
        "heads": along(arguments, heads, partial(bias, 0, arguments["v"].shape[2] // arguments["q"].shape[2])),
        "keys": along(arguments, dict.fromkeys("qkg", 3) | dict.fromkeys(states, 2), partial(bias, 1, 1)),
    }


def _slack(trial: Trial) -> dict[str, Tensor]:
    tensors = trial.tensors
    g = log_decay(tensors["g"], tensors.get("A_log"), tensors.get("dt_bias"), trial.case.template.get("lower_bound"))
    return delta_rule.slack(trial, g)


KIMI_DELTA_ATTENTION = replace(
    GATED_DELTA_RULE,
    name="kimi_delta_attention",
    reference=reference.kimi_delta_attention,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=lambda dtype, shape: _by_channel(delta_rule.shaped(dtype, shape)),
    slack=_slack,
    oracle=chunked_kda,
)
