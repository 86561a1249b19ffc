"""How the functions of fla, Liger, FastVideo and PyTorch spell the ops that twinops has a reference for.

Written against fla 0.6.2, Liger Kernel 0.8.7 and fastvideo-kernel 0.3.5. A keyword that is not listed here must be off
(None, False or 0), or the call is not judged: one that a later release adds cannot cause a wrong verdict.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.trial import Tensors, Trial
from twinops.parity.specs import delta_rule
from twinops.reference._attention_arguments import check_dense
from twinops.reference._common import upcast

SDPA = "torch.nn.functional:scaled_dot_product_attention"
_GATE = "A_log", "dt_bias", "lower_bound"
_CHUNK = _BLOCK = 64  # of a chunked scan, and of FastVideo's attention


class Unjudged(ValueError):
    """The reference cannot express this call. The message says why."""


@dataclass(frozen=True)
class Dialect:
    """How a function's calls map onto an op.

    A call is kept under the op's names and in the op's layout, together with the function's own keywords. A rerun
    thus takes the same path through the function, and `express` says what those keywords mean.
    """

    op: str
    names: Mapping[str, str] = field(default_factory=dict)  # ours, by theirs, where they differ
    keywords: tuple[str, ...] = ()  # of its own, which change no result or which the functions below allow for
    hints: tuple[str, ...] = ()  # precomputed from other arguments. They would not fit a cut call, and are not kept
    # The two dims that it has the other way round, for each argument and output.
    swaps: Callable[[Arguments], Mapping[str, tuple[int, int]]] = lambda call: {}
    admit: Callable[[Arguments], Arguments] = lambda call: call  # returns the call to keep, or raises ValueError
    express: Callable[[Arguments], Arguments] = lambda call: call  # returns it as the reference must get it
    finish: Callable[[Any, Arguments], Any] = lambda result, call: result  # turns the reference's result into its own
    axes: Callable[[Arguments], dict[str, Axis]] = lambda call: {}  # in place of the op's of the same names
    slack: Callable[[Trial], Mapping[str, Tensor]] | None = None  # in place of the op's
    has_matmuls: bool = True  # which follow autocast, and may be in TF32 on a GPU


def _require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise Unjudged(otherwise)


def _states_swapped(call: Arguments) -> dict[str, tuple[int, int]]:
    is_v_first = call.get("state_v_first") or call.get("transpose_state_layout")
    return dict.fromkeys(("initial_state", "final_state"), (2, 3)) if is_v_first else {}


def _admit_scan(call: Arguments) -> Arguments:
    if not call.get("use_gate_in_kernel"):  # fla then ignores them
        return {name: x for name, x in call.items() if name not in ("A_log", "dt_bias")}
    for name, x in (("A_log", call.get("A_log")), ("dt_bias", call.get("dt_bias"))):
        _require(x.shape == call["g"].shape[2:] if x is not None else name == "dt_bias", f"{name} is not one a head")
    return call


def _admit_kda(call: Arguments) -> Arguments:
    if not call.get("use_gate_in_kernel"):  # fla then ignores them
        return {name: x for name, x in call.items() if name not in _GATE}
    heads, keys = call["g"].shape[2:]
    for name, size in (("A_log", heads), ("dt_bias", heads * keys)):
        _require(call.get(name) is None or call[name].shape == (size,), f"{name} is not a vector of {size}")
    return call


def _gate(call: Mapping[str, Any]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the log decay that a kernel computes, and the sizes of its slopes in the raw g and in A_log."""
    x = upcast(call["g"])
    x = x if call.get("dt_bias") is None else x + upcast(call["dt_bias"]).view(x.shape[2:])
    rate = 1 if call.get("A_log") is None else upcast(call["A_log"]).exp().view(-1, *[1] * (x.ndim - 3))
    if (bound := call.get("lower_bound")) is None:
        g = -rate * softplus(x, threshold=40)
        return g, rate * x.sigmoid(), g
    g = bound * (rate * x).sigmoid()
    slope = -g * rate * (-rate * x).sigmoid()
    return g, slope, slope * x.abs()


def _express_scan(call: Arguments) -> Arguments:
    if call.get("use_gate_in_kernel"):
        call = call | {"g": _gate(call)[0]} | dict.fromkeys(_GATE)
    if call.get("use_beta_sigmoid_in_kernel"):
        call = call | {"beta": upcast(call["beta"]).sigmoid() * (2 if call.get("allow_neg_eigval") else 1)}
    return call


def _scan_heads(call: Arguments) -> dict[str, Axis]:
    by_token = dict.fromkeys(("q", "k", "v", "g", "beta", "do"), 2)
    return {"heads": along(call, by_token | {"initial_state": 1, "dfinal_state": 1, "A_log": 0, "dt_bias": 0})}


def _scan_slack(trial: Trial) -> Mapping[str, Tensor]:
    """Return the scan's slack, with that of dg carried back through a gate that the kernel computes."""
    if not (trial.options.get("use_gate_in_kernel") or "A_log" in trial.tensors):
        return delta_rule.slack(trial, trial.tensors["g"])
    g, slope, by_rate = _gate({name: x.double() for name, x in trial.tensors.items()} | trial.options)
    dg = (trial.truth["dg"] / slope).nan_to_num(0, 0, 0)
    on_logs: Any = SimpleNamespace(tensors=trial.tensors | {"g": g}, truth=trial.truth | {"dg": dg}, unit=trial.unit)
    slack = delta_rule.slack(on_logs, g)
    if g.ndim == 4:  # a head's cancelling terms are spread over its channels
        slack["dg"] = slack["dg"] / g.shape[3] ** 0.5

    def summed(errors: Tensor) -> Tensor:
        """Add errors by head. dg is a running sum over each chunk, so those of one chunk have one sign."""
        return torch.cat([chunk.sum(1) for chunk in errors.split(_CHUNK, dim=1)]).norm(dim=0)

    sums = {
        "dA_log": summed(slack["dg"] * by_rate).view(g.shape[2], -1).norm(dim=1),
        "ddt_bias": summed(slack["dg"] * slope).flatten(),
    }
    return slack | {"dg": slack["dg"] * slope} | {name: slack[name] + sums[name] for name in sums.keys() & slack.keys()}


_SCAN = Dialect(
    "gated_delta_rule",
    keywords=(
        *("use_gate_in_kernel", "A_log", "dt_bias", "use_beta_sigmoid_in_kernel", "allow_neg_eigval"),
        *("state_v_first", "transpose_state_layout", "chunk_size", "disable_recompute"),
    ),
    hints=("cu_seqlens_cpu", "chunk_indices"),
    swaps=_states_swapped,
    admit=_admit_scan,
    express=_express_scan,
    axes=_scan_heads,
    slack=_scan_slack,
)
_KDA = replace(
    _SCAN, op="kimi_delta_attention", keywords=(*_SCAN.keywords, "safe_gate"), admit=_admit_kda, axes=lambda call: {}
)


# As the op does, a user's function computes the gate whenever it gets A_log, unless it is told otherwise.
_USERS_KDA = replace(_KDA, admit=lambda call: _admit_kda(call) if "use_gate_in_kernel" in call else call)


def _admit_packing(call: Arguments) -> Arguments:
    """Refuse tokens that are in no segment. fla never writes their results, where the references give zeros."""
    if (offsets := call.get("cu_seqlens")) is not None:
        tokens = call["v" if "v" in call else "x"].shape[1]
        _require(offsets[0] == 0 and offsets[-1] == tokens, "some tokens are in no segment")
    return call


def _admit_fla_add_norm(call: Arguments) -> Arguments:
    _require(call.get("residual") is not None and call.get("prenorm"), "it has only one of residual and prenorm")
    return call


def _admit_liger_norm(call: Arguments) -> Arguments:
    _require(call["casting_mode"] in ("llama", "gemma", 0, 1), "its casting_mode sums in the input's dtype")
    return call


def _admit_loss(call: Arguments) -> Arguments:
    _require(call.get("reduction", "sum") in ("mean", "sum"), "it returns a loss for each token")
    _require(call.get("logit_scale", 1) == 1, "it has logit_scale")
    _require((call["labels"] != call.get("ignore_index", -100)).any(), "all its labels are ignored")
    return call


def _reduced(loss: Tensor, call: Mapping[str, Any]) -> Tensor:
    counted = (call["labels"] != call.get("ignore_index", -100)).sum()
    return loss / counted if call.get("reduction") == "mean" else loss


def _loss_slack(trial: Trial) -> Tensors:
    """Return the error of the usual fused loss: it rounds logits and their gradient, and sums dweight in its dtype."""
    call, x, weight = trial.options, trial.tensors["x"].flatten(0, -2), trial.tensors["weight"]
    working = getattr(torch, call["autocast"]) if call.get("autocast") else x.dtype
    wide, chunks = upcast(weight.to(working)), -(-weight.shape[0] // weight.shape[1])
    loss, dx, dweight = wide.new_zeros(()), [], torch.zeros_like(weight)
    for rows, labels in zip(upcast(x.to(working)).chunk(chunks), call["labels"].flatten().chunk(chunks), strict=True):
        with torch.enable_grad():
            logits = (rows @ wide.T).to(working).requires_grad_()
            total = cross_entropy(
                upcast(logits), labels.long(), ignore_index=call.get("ignore_index", -100), reduction="sum"
            )
            dlogits = upcast(torch.autograd.grad(part := _reduced(total, call), logits)[0])
        loss += part.detach()
        dx.append(dlogits @ wide)
        dweight += (dlogits.T @ rows).to(working)
    dloss = trial.tensors["dloss"].double()
    usual = {"loss": loss, "dx": torch.cat(dx).to(working).double() * dloss, "dweight": dweight.double() * dloss}
    return {name: usual[name].view(truth.shape) - truth for name, truth in trial.truth.items()}


_LOSS = Dialect("linear_cross_entropy", keywords=("reduction",), admit=_admit_loss, finish=_reduced, slack=_loss_slack)


def _heads_first(call: Arguments) -> dict[str, tuple[int, int]]:
    return dict.fromkeys("qkvo", (1, 2))


def _admit_sdpa(call: Arguments) -> Arguments:
    if (mask := call.get("mask")) is not None:
        if mask.is_floating_point():  # PyTorch turns a boolean mask into such a one
            is_plain = ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all() and not mask.requires_grad
            _require(is_plain, "its mask is a bias")
            mask = mask == 0
        _require(mask.any(-1).all(), "a query sees no key")
        call = call | {"mask": mask[(None,) * (4 - mask.ndim)]}
    q, k, v = (call[name] for name in "qkv")
    _require(q.ndim == k.ndim == v.ndim == 4, "its tensors do not have four dims")
    _require(k.shape[2] == v.shape[2] and q.shape[2] % k.shape[2] == 0, "its heads are not in equal groups")
    k, v = (x[:, :, :1].expand(-1, -1, q.shape[2], -1) for x in (k, v))
    check_dense(q, k, v, call.get("mask"), call["causal"])
    return call


def _express_sdpa(call: Arguments) -> Arguments:
    q, group = call["q"], call["q"].shape[2] // call["k"].shape[2]
    grouped = {name: call[name].repeat_interleave(group, dim=2) for name in "kv" if group > 1}
    return call | grouped | ({} if call.get("scale") is None else {"q": q * (call["scale"] * q.shape[3] ** 0.5)})


def _grouped_heads(call: Arguments) -> dict[str, Axis]:
    return {"heads": along(call, dict.fromkeys(("k", "v", "q", "do"), 2) | {"mask": 1})}


def _admit_block_sparse(call: Arguments) -> Arguments:
    mask, counts, lengths = call["block_mask"], call.get("block_counts"), call["key_lengths"]
    _require(mask.ndim == 4 and (counts is not None or mask.dtype == torch.bool), "its block map is not bool [B,H,Q,K]")
    is_whole = (call["q"].shape[1], call["k"].shape[1]) == (_BLOCK * mask.shape[2], _BLOCK * len(lengths))
    _require(is_whole, f"its blocks are not of {_BLOCK} tokens")
    _require((mask.any(-1) if counts is None else counts).all() and lengths.all(), "a query may see no key")
    return call


def _without_matmuls(op: str, **fields: Any) -> Dialect:
    return Dialect(op, has_matmuls=False, **fields)


_BLOCK_SPARSE = Dialect("block_sparse_attention", swaps=_heads_first, admit=_admit_block_sparse)
_LENGTHS = {"variable_block_sizes": "key_lengths"}

# By the name that imports the function. Where it has several dialects, a call is of the first that admits it.
LIBRARIES: dict[str, tuple[Dialect, ...]] = {
    SDPA: (
        Dialect(
            "dense_attention",
            {"query": "q", "key": "k", "value": "v", "attn_mask": "mask", "is_causal": "causal"},
            ("scale", "enable_gqa"),
            swaps=_heads_first,
            admit=_admit_sdpa,
            express=_express_sdpa,
            axes=_grouped_heads,
        ),
    ),
    "fla.ops.gated_delta_rule:chunk_gated_delta_rule": (
        replace(_SCAN, admit=lambda call: _admit_scan(_admit_packing(call))),
    ),
    "fla.ops.kda:chunk_kda": (replace(_KDA, admit=lambda call: _admit_kda(_admit_packing(call))),),
    "fla.modules.causal_conv1d.ops:causal_conv1d": (
        _without_matmuls("causal_conv1d", keywords=("backend",), hints=_SCAN.hints, admit=_admit_packing),
    ),
    "fla.modules.norm.layernorm:rms_norm": (
        _without_matmuls("rms_norm", keywords=("residual_in_fp32",)),
        _without_matmuls("add_rms_norm", keywords=("residual_in_fp32", "prenorm"), admit=_admit_fla_add_norm),
    ),
    "fla.modules.norm.fused_norm_gate:rms_norm_gated": (
        _without_matmuls("gated_rms_norm", names={"g": "gate"}, keywords=("residual_in_fp32",)),
    ),
    "fla.modules.fused_linear_cross_entropy.ops:fused_linear_cross_entropy_loss": (
        replace(
            _LOSS,
            names={"target": "labels"},
            keywords=("reduction", "logit_scale", "num_chunks", "l2_penalty_factor", "accumulate_grad_in_fp32"),
        ),
    ),
    "liger_kernel.ops:LigerRMSNormFunction.apply": (
        _without_matmuls(
            "rms_norm",
            names={"X": "x", "W": "weight", "offset": "weight_offset"},
            keywords=("casting_mode", "in_place", "row_mode"),
            admit=_admit_liger_norm,
        ),
    ),
    "liger_kernel.ops:LigerFusedAddRMSNormFunction.apply": (
        _without_matmuls(
            "add_rms_norm",
            names={"X": "x", "R": "residual", "W": "weight"},
            keywords=("casting_mode", "in_place"),
            admit=_admit_liger_norm,
        ),
    ),
    "liger_kernel.ops:LigerFusedLinearCrossEntropyFunction.apply": (
        replace(
            _LOSS,
            names={"_input": "x", "target": "labels"},
            keywords=(
                *("reduction", "accum_dtype", "return_token_accuracy", "return_predicted_tokens"),
                *("ce_impl", "ce_mode", "chunk_mem_const"),
            ),
        ),
    ),
    # `video_sparse_attn` calls the first of these for its fine attention.
    "fastvideo_kernel.block_sparse_attn:block_sparse_attn": (
        replace(_BLOCK_SPARSE, names=_LENGTHS | {"block_map": "block_mask"}),
    ),
    "fastvideo_kernel.block_sparse_attn:block_sparse_attn_from_indices": (
        replace(_BLOCK_SPARSE, names=_LENGTHS | {"q2k_idx": "block_mask", "q2k_num": "block_counts"}),
    ),
}


def users_dialect(op: str) -> Dialect:
    """Return the dialect of a user's function. A scan may have fla's keywords, and a loss a `reduction`."""
    return {one.op: one for one in (_SCAN, _USERS_KDA, _LOSS)}.get(op) or Dialect(op)
