"""fla 0.6's delta-rule functions, with its signatures, on twinops' ops and under the gate.

Each returns (o, the final state or None), and has a backward pass. Each also takes the keyword `ops`, as `--ops`.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from twinops.errors import UsageError
from twinops.ops import Ops
from twinops.parity.gate.first_use import certified
from twinops.reference._arguments import check_shape
from twinops.reference._common import upcast
from twinops.reference._types import type_checked

__all__ = ["chunk_gated_delta_rule", "chunk_kda", "fused_recurrent_gated_delta_rule", "fused_recurrent_kda"]

Flag = bool | None  # layers pass `use_cache` on as it is
Result = tuple[Tensor, Tensor | None]

_BUNDLES: dict[str, Ops] = {}  # by `ops`. torch.compile can read a dictionary, and not a cached function


@type_checked
def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: Flag = False,
    use_qk_l2norm_in_kernel: Flag = False,
    use_beta_sigmoid_in_kernel: Flag = False,
    allow_neg_eigval: Flag = False,
    state_v_first: Flag = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: Flag = False,
    disable_recompute: Flag = False,
    use_graph: Flag = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Scan with one decay a head. It also takes `use_gate_in_kernel`, `A_log`, `dt_bias` and `chunk_size`."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    _check_chunk_size(kwargs.pop("chunk_size", 64), (16, 32, 64))
    _check_packing(cu_seqlens, max_num_seqs, cu_seqlens_cpu=cu_seqlens_cpu, chunk_indices=chunk_indices)
    g = _head_gate(
        v, g, kwargs.pop("use_gate_in_kernel", False), kwargs.pop("A_log", None), kwargs.pop("dt_bias", None)
    )
    o, state = _scan(
        "gated_delta_rule", q, k, v, g, _beta(v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale, initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, state_v_first=state_v_first, others=kwargs,
    )  # fmt: skip
    return o.to(q.dtype), None if state is None else state.contiguous()


@type_checked
def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: Flag = False,
    use_qk_l2norm_in_kernel: Flag = False,
    use_gate_in_kernel: Flag = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: Flag = False,
    allow_neg_eigval: Flag = False,
    state_v_first: Flag = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Scan with one decay a head, times one for each key channel if there is a `gk`."""
    _refuse(gv=gv)
    op, g = "gated_delta_rule", _head_gate(v, g, use_gate_in_kernel, A_log, dt_bias)
    if gk is not None:
        check_shape("gk", gk, "[B, T, HV, K]", *v.shape[:3], k.shape[-1])
        op, g = "kimi_delta_attention", upcast(gk) + g[..., None]
    o, state = _scan(
        op, q, k, v, g, _beta(v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale, initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, state_v_first=state_v_first, others=kwargs,
    )  # fmt: skip
    return o.to(v.dtype), state


@type_checked
def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: Flag = False,
    use_qk_l2norm_in_kernel: Flag = False,
    use_gate_in_kernel: Flag = False,
    use_beta_sigmoid_in_kernel: Flag = False,
    allow_neg_eigval: Flag = False,
    safe_gate: Flag = False,
    lower_bound: float | None = None,
    disable_recompute: Flag = False,
    return_intermediate_states: Flag = False,
    state_v_first: Flag = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: Flag = False,
    max_num_seqs: int | None = None,
    **kwargs: Any,
) -> Result:
    """Scan with one decay for each key channel. It also takes `A_log`, `dt_bias` and `chunk_size`."""
    _refuse(cp_context=cp_context, return_intermediate_states=return_intermediate_states)
    _check_chunk_size(kwargs.pop("chunk_size", 64), (32, 64))
    _check_packing(cu_seqlens, max_num_seqs, cu_seqlens_cpu=cu_seqlens_cpu)
    if safe_gate and not use_gate_in_kernel:
        lower_bound = None  # the caller's promise about g, which this scan does not need
    elif safe_gate and lower_bound is None:
        raise UsageError("safe_gate needs lower_bound when use_gate_in_kernel is on")
    op, g, gate = _channel_gate(
        k, v, g, use_gate_in_kernel, kwargs.pop("A_log", None), kwargs.pop("dt_bias", None), lower_bound
    )
    o, state = _scan(
        op, q, k, v, g, _beta(v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale, initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, state_v_first=state_v_first, others=kwargs, **gate,
    )  # fmt: skip
    return o.to(q.dtype), None if state is None else state.contiguous()


@type_checked
def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: Flag = False,
    use_qk_l2norm_in_kernel: Flag = False,
    use_gate_in_kernel: Flag = False,
    use_beta_sigmoid_in_kernel: Flag = False,
    allow_neg_eigval: Flag = False,
    lower_bound: float | None = None,
    state_v_first: Flag = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Scan with one decay for each key channel."""
    op, g, gate = _channel_gate(k, v, g, use_gate_in_kernel, A_log, dt_bias, lower_bound)
    o, state = _scan(
        op, q, k, v, g, _beta(v, beta, use_beta_sigmoid_in_kernel, allow_neg_eigval),
        scale=scale, initial_state=initial_state, output_final_state=output_final_state, cu_seqlens=cu_seqlens,
        l2norm=use_qk_l2norm_in_kernel, state_v_first=state_v_first, others=kwargs, **gate,
    )  # fmt: skip
    return o.to(v.dtype), state


def _refuse(**lacking: Any) -> None:
    for name, value in lacking.items():
        if value is not None and value is not False:
            raise UsageError(f"twinops does not support {name}: use fla's own function for this call")


def _require_with(switch: str, is_on: Flag, **dependents: Any) -> None:
    """Refuse what would have no effect. fla drops such arguments without a word."""
    for name, value in dependents.items():
        if value is not None and value is not False and not is_on:
            raise UsageError(f"{name} has no effect without {switch}: pass both, or neither")


def _check_chunk_size(size: int, known: tuple[int, ...]) -> None:
    if size not in known:
        raise UsageError(f"`chunk_size` must be either {' or '.join(map(str, known))}, got {size!r}")


def _check_packing(cu_seqlens: Tensor | None, max_num_seqs: int | None, **derived: Tensor | None) -> None:
    _require_with("cu_seqlens", cu_seqlens is not None, **derived)
    if cu_seqlens is not None and max_num_seqs is not None and len(cu_seqlens) - 1 > max_num_seqs:
        raise UsageError(f"cu_seqlens has {len(cu_seqlens) - 1} sequences, and max_num_seqs is {max_num_seqs}")


@type_checked
def _head_gate(v: Tensor, g: Tensor | None, is_raw: Flag, A_log: Tensor | None, dt_bias: Tensor | None) -> Tensor:
    """Return the log decay. It is one number a token and head, so computing it here costs little traffic."""
    _require_with("use_gate_in_kernel", is_raw, A_log=A_log, dt_bias=dt_bias)
    check_shape("v", v, "[B, T, HV, V]", None, None, None, None)
    check_shape("g", g, "[B, T, HV]", *v.shape[:3])
    if not is_raw:
        return v.new_zeros(v.shape[:3], dtype=torch.float32) if g is None else g
    if g is None or A_log is None:
        raise UsageError(f"use_gate_in_kernel needs {'g' if g is None else 'A_log'}")
    g = upcast(g) if dt_bias is None else upcast(g) + _flat("dt_bias", dt_bias, "[HV]", v.shape[2])
    return -upcast(_flat("A_log", A_log, "[HV]", v.shape[2])).exp() * softplus(g)


@type_checked
def _channel_gate(
    k: Tensor, v: Tensor, g: Tensor | None, is_raw: Flag, A_log: Tensor | None, dt_bias: Tensor | None, bound: Any
) -> tuple[str, Tensor, dict[str, Any]]:
    """Return the op, its g, and the keywords with which it computes the gate itself."""
    _require_with("use_gate_in_kernel", is_raw, A_log=A_log, dt_bias=dt_bias, lower_bound=bound)
    if g is None:  # with no decay, the two rules are one
        return "gated_delta_rule", _head_gate(v, g, is_raw, A_log, dt_bias), {}
    if not is_raw:
        return "kimi_delta_attention", g, {}
    check_shape("v", v, "[B, T, HV, V]", None, None, None, None)
    heads = v.shape[2]
    A_log = v.new_zeros(heads, dtype=torch.float32) if A_log is None else _flat("A_log", A_log, "[HV]", heads)
    dt_bias = None if dt_bias is None else _flat("dt_bias", dt_bias, "[HV * K]", heads * k.shape[-1])
    return "kimi_delta_attention", g, {"A_log": A_log, "dt_bias": dt_bias, "lower_bound": bound}


def _flat(name: str, x: Tensor, layout: str, size: int) -> Tensor:
    """Return a gate's parameter flattened, as fla reads it. Some models keep A_log as [1, 1, HV, 1]."""
    check_shape(name, x := x.flatten(), layout, size)
    return x


def _beta(v: Tensor, beta: Tensor | None, is_raw: Flag, is_doubled: Flag) -> Tensor:
    _require_with("use_beta_sigmoid_in_kernel", is_raw, allow_neg_eigval=bool(is_doubled))
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    if beta.ndim == 4:
        raise UsageError("twinops does not support a beta for each value channel: beta must be [B, T, HV]")
    if is_raw:
        beta = upcast(beta).sigmoid()
    return 2 * beta if is_doubled else beta


def _scan(
    op: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None,
    initial_state: Tensor | None,
    output_final_state: Flag,
    l2norm: Flag,
    state_v_first: Flag,
    cu_seqlens: Tensor | None,
    others: dict[str, Any],
    **gate: Any,
) -> Result:
    """Run `op`. `others` are the keywords that the caller has not taken yet."""
    ops = _bundle(others.pop("ops", "fast"))
    if "transpose_state_layout" in others:
        if state_v_first:
            raise UsageError("state_v_first and transpose_state_layout are one argument: pass state_v_first alone")
        warnings.warn("transpose_state_layout is now state_v_first", DeprecationWarning, stacklevel=4)
        state_v_first = others.pop("transpose_state_layout")
    if others:
        raise TypeError(f"unexpected keyword arguments: {', '.join(others)}")
    if state_v_first and initial_state is not None:
        check_shape("initial_state", initial_state, "[N, HV, V, K]", None, None, v.shape[-1], k.shape[-1])
        initial_state = initial_state.mT
    if not q.dtype == k.dtype == v.dtype:
        for name, x in (("q", q), ("k", k), ("v", v)):
            if not x.is_floating_point():  # promotion would hide it from the op, and o would be truncated
                raise UsageError(f"{name} must be a floating-point tensor, got {x.dtype}")
        dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
    o, state = getattr(ops, op)(
        q, k, v, g, beta, scale=scale, initial_state=initial_state, output_final_state=bool(output_final_state),
        use_qk_l2norm_in_kernel=bool(l2norm), cu_seqlens=cu_seqlens, **gate,
    )  # fmt: skip
    # A view, which the next decoding step turns back, so that no step copies the state.
    return o, state.mT if state_v_first and state is not None else state


def _bundle(ops: str | Ops) -> Ops:
    if isinstance(ops, Ops):
        return ops
    if ops not in _BUNDLES:
        _open(ops)
    return _BUNDLES[ops]


@torch.compiler.disable
def _open(choice: str) -> None:
    _BUNDLES[choice] = certified(choice)
