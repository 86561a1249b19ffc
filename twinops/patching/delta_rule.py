"""Patch the scan and the convolution of a delta-rule layer, which is recognised by the functions that it calls."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from twinops._compat import assert_async
from twinops.errors import UsageError
from twinops.models.video.attention import VideoAttention
from twinops.ops import Ops
from twinops.patching.changes import Change, Declined, computes_the_same, globals_read, rebound, with_forward

_DELTA_RULE = re.compile(r"delta_?(rule|net|attention|product)|(\b|_)kda(\b|_)", re.IGNORECASE)
_CONVOLUTIONS = {"causal_conv1d_fn": "causal_conv1d", "causal_conv1d_update": "causal_conv1d_step"}
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_SCAN_OPTIONS = "scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"
# Keywords of fla and causal-conv1d that change the result. Layers pass on many others, which no kernel reads.
_UNSUPPORTED = (
    *("gk", "gv", "A_log", "dt_bias", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
    *("head_first", "state_v_first", "transpose_state_layout", "cp_context", "return_intermediate_states"),
    *("initial_states", "return_final_states", "cache_seqlens", "conv_state_indices"),
)


def is_mixer(module: nn.Module) -> bool:
    """Return whether a module runs a delta rule of its own: it calls one, or is the innermost that is named so."""
    if type(module).__module__.startswith("twinops."):
        return False
    kind: Any = type(module)
    if _calls_a_scan(kind) or any(_is_scan(*item) for item in vars(module).items()):
        return True
    inner = [one for one in module.modules() if one is not module]
    has_convolution = any(isinstance(one, nn.Conv1d) for one in inner)
    return bool(_DELTA_RULE.search(type(module).__name__)) and has_convolution and not any(map(is_mixer, inner))


@cache
def _calls_a_scan(kind: Any) -> bool:
    own = [base for base in kind.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    methods = [method for base in own for method in vars(base).values() if inspect.isfunction(method)]
    return any(_is_scan(*item) for method in methods for item in globals_read(method).items())


def _is_scan(name: str, value: Any) -> bool:
    if not (inspect.isfunction(value) or isinstance(value, partial)):
        return False
    return bool(_DELTA_RULE.search(name)) or _parameters(value).keys() >= {"g", "beta"}


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a builtin
        return {}


def changes(module: nn.Module, ops: Ops, _attention: VideoAttention, wanted: Collection[str]) -> Iterator[Change]:
    """Yield one change for all the functions that twinops can serve, and then decline the rest."""
    if not is_mixer(module):
        return
    # Older versions of transformers keep the functions on the layer, and newer ones in its Python module.
    on_layer = any(_is_scan(*item) for item in vars(module).items())
    called = vars(module) if on_layer else globals_read(type(module).forward)
    kinds = {name: "gated_delta_rule" for name, own in called.items() if _is_scan(name, own)}
    reasons = [] if kinds else ["its forward calls no scan by name, so there is none to replace"]
    kinds |= {name: op for name, op in _CONVOLUTIONS.items() if name in called}
    replacements = {}
    for name, op in kinds.items():
        if op not in wanted:
            continue
        if reason := _why_not(module, name, called[name], op, on_layer=on_layer):
            reasons.append(reason)
        else:
            replacements[name] = _stand_in(op, ops, called[name])
    if replacements:
        served = list(dict.fromkeys(kinds[name] for name in replacements))
        if on_layer:
            yield Change(module, served, replacements)
        else:
            yield with_forward(module, served, rebound(type(module).forward, replacements))
    if reasons:
        raise Declined("; ".join(reasons))


def _why_not(module: nn.Module, name: str, own: Any, op: str, *, on_layer: bool) -> str | None:
    """Return why `op` cannot stand in for the layer's function `own`, or None if it can."""
    if op != "gated_delta_rule":
        if (activation := getattr(module, "activation", None)) not in _ACTIVATIONS:
            return f"{name} applies {activation}, and not silu"
        if any(isinstance(one, nn.Conv1d) and one.dilation != (1,) for one in module.modules()):
            return f"{name} is dilated"
    # The layer's choice of a library's kernel cannot be tried on a CPU. None means that the library is missing.
    origin = f"{getattr(own, '__module__', '')}.".partition(".")[0], getattr(own, "__name__", "")
    is_library = origin[0] == "causal_conv1d" or (origin[0] == "fla" and origin[1].endswith("gated_delta_rule"))
    if (on_layer and (own is None or is_library)) or _computes(op, inspect.unwrap(own)):
        return None
    return f"{name} does not compute {op} on a CPU"


@cache
def _computes(op: str, own: Any) -> bool:
    if not callable(own):
        return False
    same = partial(computes_the_same, own, _stand_in(op, Ops(), own))
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        if op != "gated_delta_rule":
            inputs = [random(2, 6, 9)] if op == "causal_conv1d" else [random(2, 6, 1), random(2, 6, 4)]
            return same(*inputs, random(6, 4), random(6), activation="silu")
        # Over a chunk's end, from hardly any decay to a total one, and with beta up to 2.
        q, k, v = random(2, 67, 3, 8) / 8, random(2, 67, 3, 8) / 8, random(2, 67, 3, 5)
        gates = {"g": -(1.5 * random(2, 67, 3) - 2).exp(), "beta": 2 * random(2, 67, 3).sigmoid()}
        return all(
            same(q, k, v, **gates, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=normalises)
            for state, normalises in ((None, True), (random(2, 3, 8, 5), False))
        )


def _stand_in(op: str, ops: Ops, own: Any) -> Callable[..., Any]:
    if op != "gated_delta_rule":
        return partial(_convolve if op == "causal_conv1d" else _convolve_step, ops)
    parameters = _parameters(own)
    defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
    return partial(_scan, ops, list(parameters), defaults)


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if (value := given.get(key)) is not None and value is not False:
            raise UsageError(f"this layer passes {key} to its kernels, which twinops' lack: patch it with `leave`")


def _scan(
    ops: Ops, names: list[str], defaults: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule on the arguments of a function with these parameters."""
    given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
    _refuse_unsupported(given)
    tensors = [given[name] for name in (*names[:3], "g", "beta")]
    options = {key: given[key] for key in _SCAN_OPTIONS if key in given}
    if (offsets := given.get("cu_seqlens")) is None and (offsets := given.get("cu_seq_lens_q")) is None:
        return ops.gated_delta_rule(*tensors, **options)
    o, state = ops.gated_delta_rule(*(x.flatten(0, 1)[None] for x in tensors), **options, cu_seqlens=offsets)
    return o.reshape(tensors[2].shape), state


def _convolve(
    ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **given: Any
) -> Tensor:
    """Run the causal convolution on transformers' layout, [B, C, T]."""
    _refuse_unsupported(given)
    x, offsets = x.mT, given.get("cu_seq_lens_q")
    if offsets is None and (offsets := getattr(given.get("seq_idx"), "offsets", None)) is None:
        if given.get("seq_idx") is not None:
            raise UsageError("packed sequences need cu_seq_lens_q beside seq_idx, or the scan would run across them")
        return ops.causal_conv1d(x, weight, bias, activation=_ACTIVATIONS[activation]).mT
    # A cache puts earlier tokens in front, which the offsets know nothing of.
    assert_async(offsets[-1] == x.shape[0] * x.shape[1], "cu_seq_lens_q must cover the input: pass use_cache=False")
    y = ops.causal_conv1d(x.flatten(0, 1)[None], weight, bias, activation=_ACTIVATIONS[activation], cu_seqlens=offsets)
    return y.reshape(x.shape).mT


def _convolve_step(
    ops: Ops, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    y, new_state = ops.causal_conv1d_step(x.mT, state, weight, bias, activation=_ACTIVATIONS[activation])
    state.copy_(new_state)  # the cache is written in place
    return y.mT
