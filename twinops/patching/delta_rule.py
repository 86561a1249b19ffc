"""Patch the scan and the convolution of a delta-rule layer, which is recognised by the functions that it calls."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from twinops._compat import assert_async
from twinops.errors import UsageError
from twinops.integrations import fla as drop_in
from twinops.ops import Ops
from twinops.patching import fla, savings
from twinops.patching.changes import Change, Unpatchable, computes_the_same, globals_read, rebound, seeded_noise

_DELTA_RULE = re.compile(r"delta_?(rule|net|attention|product)|(\b|_)kda(\b|_)", re.IGNORECASE)
_SCANS = _BY_HEAD, _BY_CHANNEL = "gated_delta_rule", "kimi_delta_attention"
_CONVOLUTIONS = {"causal_conv1d_fn": "causal_conv1d", "causal_conv1d_update": "causal_conv1d_step"}
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}
_SCAN_OPTIONS = "scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel"
# Keywords of fla and causal-conv1d that change the result. Layers pass on many others, which no kernel reads.
_UNSUPPORTED = (
    *("gk", "gv", "A_log", "dt_bias", "use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
    *("head_first", "state_v_first", "transpose_state_layout", "cp_context", "return_intermediate_states"),
    *("initial_states", "return_final_states", "cache_seqlens", "conv_state_indices"),
)


def is_served(ops: Collection[str]) -> bool:
    """Return whether these ops are both a layer's scan and its convolution."""
    return "causal_conv1d" in ops and any(op in ops for op in _SCANS)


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
    return bool(_DELTA_RULE.search(name) and not name.endswith("_gate")) or _parameters(value).keys() >= {"g", "beta"}


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # a builtin
        return {}


def changes(module: nn.Module, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    """Yield one change for all the functions that twinops can serve, and then decline the rest."""
    if not is_mixer(module):
        yield from _dilated_convolution(module, ops, wanted)
        return
    # Older versions of transformers keep the functions on the layer, and newer ones in its Python module.
    on_layer = any(_is_scan(*item) for item in vars(module).items())
    methods = _methods(type(module))
    called = vars(module) if on_layer else {key: x for one in methods.values() for key, x in globals_read(one).items()}
    kinds = {name: _rule_of(name, own) for name, own in called.items() if _is_scan(name, own)}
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
    if not on_layer and fla.is_from_fla(called.get("causal_conv1d")) and "causal_conv1d" in wanted:
        kinds["causal_conv1d"], replacements["causal_conv1d"] = "causal_conv1d", partial(fla.convolve, ops)
    served = list(dict.fromkeys(kinds[name] for name in replacements))
    if replacements and on_layer:
        yield Change(module, served, replacements)
    elif replacements:
        scans = {op: [name for name in replacements if kinds[name] == op] for op in _SCANS}
        forward = savings.with_grouped_heads(module, rebound(type(module).forward, replacements), scans[_BY_HEAD])
        yield from savings.with_fused_gate(module, served, forward, scans[_BY_CHANNEL])
        for name, method in methods.items():
            if name != "forward" and replacements.keys() & globals_read(method):
                yield Change(module, [], {name: MethodType(rebound(method, replacements), module)})
    if reasons:
        raise Unpatchable("; ".join(reasons))


def _dilated_convolution(module: nn.Module, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    """Serve the convolution of Qwen4's n-gram layer, since transformers' own refuses packed documents."""
    is_dilated = any(isinstance(one, nn.Conv1d) and one.dilation != (1,) for one in module.children())
    for name, method in _methods(type(module)).items() if is_dilated and "causal_conv1d" in wanted else ():
        if name != "forward" and (own := globals_read(method).get("causal_conv1d_fn")) is not None:
            if not _computes("causal_conv1d", inspect.unwrap(own), dilation=3):
                raise Unpatchable("causal_conv1d_fn does not compute causal_conv1d on a CPU")
            served = rebound(method, {"causal_conv1d_fn": partial(_convolve, ops)})
            yield Change(module, ["causal_conv1d"], {name: MethodType(served, module)})


def _methods(kind: Any) -> dict[str, Any]:
    """Return `forward` and the methods that it calls, since one of those may scan too, as in fla's MoM layer."""
    names = inspect.unwrap(kind.forward).__code__.co_names
    called = {name: one for name, one in vars(kind).items() if name in names and inspect.isfunction(one)}
    return called | {"forward": kind.forward}


def _drop_in_for(own: Any) -> Any:
    """Return our function of the same name, if `own` is one of fla's four scans or is ours already."""
    is_known = fla.is_from_fla(own) or getattr(own, "__module__", "") == drop_in.__name__
    return getattr(drop_in, own.__name__) if is_known and getattr(own, "__name__", "") in drop_in.__all__ else None


def _rule_of(name: str, own: Any) -> str:
    """Return the op that a scan computes. For one that computes neither, return the op that it is named for."""
    if _drop_in_for(own) is not None:
        name = own.__name__
    elif computed := next((op for op in _SCANS if _computes(op, inspect.unwrap(own))), None):
        return computed
    return _BY_CHANNEL if re.search("kda|kimi", name) else _BY_HEAD


def _why_not(module: nn.Module, name: str, own: Any, op: str, *, on_layer: bool) -> str | None:
    """Return why `op` cannot stand in for the layer's function `own`, or None if it can."""
    if op not in _SCANS:
        if (activation := getattr(module, "activation", None)) not in _ACTIVATIONS:
            return f"{name} applies {activation}, and not silu"
        if any(isinstance(one, nn.Conv1d) and one.dilation != (1,) for one in module.modules()):
            return f"{name} is dilated"
    # The layer's choice of a library's kernel cannot be tried on a CPU. None means that the library is missing.
    is_library = own is None or f"{getattr(own, '__module__', '')}.".startswith("causal_conv1d.")
    if (on_layer and is_library) or _drop_in_for(own) or _computes(op, inspect.unwrap(own)):
        return None
    return f"{name} does not compute {op} on a CPU"


@cache
def _computes(op: str, own: Any, **options: Any) -> bool:
    if not callable(own) or fla.is_from_fla(own):
        return False
    same = partial(computes_the_same, own, _stand_in(op, Ops(), own))
    random = seeded_noise()
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False):
        if op not in _SCANS:
            inputs = [random(2, 6, 9)] if op == "causal_conv1d" else [random(2, 6, 1), random(2, 6, 4)]
            return same(*inputs, random(6, 4), random(6), activation="silu", **options)
        # Over a chunk's end, from hardly any decay to a total one, and with beta up to 2.
        q, k, v = random(2, 67, 3, 8) / 8, random(2, 67, 3, 8) / 8, random(2, 67, 3, 5)
        g = random(2, 67, 3) if op == _BY_HEAD else random(2, 67, 3, 8)
        gates = {"g": -(1.5 * g - 2).exp(), "beta": 2 * random(2, 67, 3).sigmoid()}
        return all(
            same(q, k, v, **gates, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=normalises)
            for state, normalises in ((None, True), (random(2, 3, 8, 5), False))
        )


def _stand_in(op: str, ops: Ops, own: Any) -> Callable[..., Any]:
    if op not in _SCANS:
        return partial(_convolve if op == "causal_conv1d" else _convolve_step, ops)
    if (function := _drop_in_for(own)) is not None:
        return partial(_scan_as_fla, ops, function, list(_parameters(function)))
    parameters = _parameters(own)
    defaults = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
    return partial(_scan, getattr(ops, op), list(parameters), defaults)


def _refuse_unsupported(given: Mapping[str, Any]) -> None:
    for key in _UNSUPPORTED:
        if (value := given.get(key)) is not None and value is not False:
            raise UsageError(f"this layer passes {key} to its kernels, which twinops' lack: patch it with `leave`")


def _scan(
    op: Callable[..., Any], names: list[str], defaults: Mapping[str, Any], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Run a scan's op on the arguments of a function with these parameters."""
    given = {**defaults, **dict(zip(names, args, strict=False)), **kwargs}
    _refuse_unsupported(given)
    tensors = [given[name] for name in (*names[:3], "g", "beta")]
    options = {key: given[key] for key in _SCAN_OPTIONS if key in given} | given.get(savings.GATE_KEYWORD, {})
    if (offsets := given.get("cu_seqlens")) is None and (offsets := given.get("cu_seq_lens_q")) is None:
        return op(*tensors, **options)
    o, state = op(*(x.flatten(0, 1)[None] for x in tensors), **options, cu_seqlens=offsets)
    return o.reshape(tensors[2].shape), state


def _scan_as_fla(
    ops: Ops, function: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    """Run the drop-in for one of fla's scans. Unlike fla's, it takes packed documents in several rows."""
    given = dict(zip(names, args, strict=False)) | kwargs | {"ops": ops}
    if given.get("cu_seqlens") is None or len(given["v"]) == 1:
        return function(**given)
    by_token = [name for name in ("q", "k", "v", "g", "gk", "beta") if given.get(name) is not None]
    o, state = function(**given | {name: given[name].flatten(0, 1)[None] for name in by_token})
    return o.reshape(given["v"].shape), state


def _convolve(
    ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **given: Any
) -> Tensor:
    """Run the causal convolution on transformers' layout, [B, C, T]."""
    _refuse_unsupported(given)
    if (dilation := given.get("dilation", 1)) > 1:  # zeros between the taps
        weight = pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :].contiguous()
    x, offsets = x.mT, given.get("cu_seq_lens_q")
    if offsets is None and (offsets := getattr(given.get("seq_idx"), "offsets", None)) is None:
        if given.get("seq_idx") is not None:
            raise UsageError("packed sequences need cu_seq_lens_q beside seq_idx, or the scan would run across them")
        return savings.sliced_for_free(ops.causal_conv1d(x, weight, bias, activation=_ACTIVATIONS[activation]).mT)
    # A cache puts earlier tokens in front, which the offsets know nothing of.
    assert_async(offsets[-1] == x.shape[0] * x.shape[1], "cu_seq_lens_q must cover the input: pass use_cache=False")
    y = ops.causal_conv1d(x.flatten(0, 1)[None], weight, bias, activation=_ACTIVATIONS[activation], cu_seqlens=offsets)
    return savings.sliced_for_free(y.reshape(x.shape).mT)


def _convolve_step(
    ops: Ops, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    y, new_state = ops.causal_conv1d_step(x.mT, state, weight, bias, activation=_ACTIVATIONS[activation])
    state.copy_(new_state)  # the cache is written in place
    return y.mT
