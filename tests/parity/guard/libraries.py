"""Stand-ins for fla, Liger and FastVideo: their real names and signatures, over maths that owes nothing to twinops."""

import sys
from dataclasses import replace
from functools import wraps
from types import ModuleType

import torch
from torch.nn import functional

from twinops.ops import Ops
from twinops.parity.guard.step import TappedModel
from twinops.parity.guard.tracing import Taps

CPU = torch.device("cpu")
FLA_SCAN = "fla.ops.gated_delta_rule:chunk_gated_delta_rule"
LIGER_NORM = "liger_kernel.ops:LigerRMSNormFunction.apply"
FAULTS = {}  # by argument, a factor on its gradient


def planted(name, x):
    if name in FAULTS and x.requires_grad:
        x = x * 1
        x.register_hook(lambda gradient: gradient * FAULTS[name])
    return x


def decorated(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


@decorated
def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None, return_intermediate_states=False,
    disable_recompute=False, use_graph=False, max_num_seqs=None, **kwargs,
):  # fmt: skip
    if kwargs.get("use_gate_in_kernel"):
        g = -planted("A_log", kwargs["A_log"]).exp() * functional.softplus(g.float() + kwargs["dt_bias"])
    return _scan(
        q, k, v, g[..., None], beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first,
    )  # fmt: skip


@decorated
def chunk_kda(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False,
    lower_bound=None, disable_recompute=False, return_intermediate_states=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, cp_context=None, use_graph=False, max_num_seqs=None, **kwargs,
):  # fmt: skip
    if use_gate_in_kernel:
        x = g.float() + planted("dt_bias", kwargs["dt_bias"]).view(g.shape[2:])
        rate = 1 if kwargs.get("A_log") is None else kwargs["A_log"].exp()[:, None]
        g = -rate * functional.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
    return _scan(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first,
    )  # fmt: skip


def _scan(
    q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel,
    allow_neg_eigval, state_v_first,
):  # fmt: skip
    dtype, (q, k, v, g, beta) = v.dtype, (x.float() for x in (q, k, planted("v", v), g, beta))
    if use_beta_sigmoid_in_kernel:
        beta = beta.sigmoid() * (1 + allow_neg_eigval)
    if use_qk_l2norm_in_kernel:
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    state = q.new_zeros(len(q), v.shape[2], q.shape[3], v.shape[3])
    if initial_state is not None:
        state = initial_state.mT if state_v_first else initial_state
    outputs = []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * (scale or q.shape[3] ** -0.5))
    return torch.stack(outputs, 1).to(dtype), (state.mT if state_v_first else state) if output_final_state else None


def rms_norm(x, weight, bias, residual=None, eps=1e-5, prenorm=False, residual_in_fp32=False):
    total = x if residual is None else x + residual
    y = functional.rms_norm(total, x.shape[-1:], weight, eps) + (0 if bias is None else bias)
    return (y, total) if prenorm else y


class LigerRMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx, X, W, eps, offset=0.0, casting_mode="llama", in_place=True, row_mode=None):
        ctx.save_for_backward(X, W)
        ctx.norm, ctx.in_place = lambda x, w: functional.rms_norm(x, w.shape, offset + w, eps), in_place
        return ctx.norm(X, W)

    @staticmethod
    def backward(ctx, dY):
        dX, dW = torch.autograd.functional.vjp(ctx.norm, ctx.saved_tensors, dY)[1]
        return dY.copy_(dX) if ctx.in_place else dX, dW * FAULTS.get("W", 1), None, None, None, None, None


def fused_linear_cross_entropy_loss(
    x, target, weight, bias=None, ignore_index=-100, label_smoothing=0.0, logit_scale=1.0, logit_softcapping=None,
    num_chunks=8, reduction="mean", use_l2warp=False, l2_penalty_factor=1e-4, accumulate_grad_in_fp32=True,
    process_group=None,
):  # fmt: skip
    logits = functional.linear(x, planted("weight", weight), bias).float() * logit_scale
    return functional.cross_entropy(logits, target, reduction=reduction, label_smoothing=label_smoothing)


def block_sparse_attn(q, k, v, block_map, variable_block_sizes):
    real = (torch.arange(64) < variable_block_sizes[:, None]).flatten()
    visible = block_map.repeat_interleave(64, 2).repeat_interleave(64, 3) & real
    scores = (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ planted("v", v), scores.logsumexp(-1)


MODULES = {
    "fla.ops.gated_delta_rule": chunk_gated_delta_rule,
    "fla.ops.kda": chunk_kda,
    "fla.modules.norm.layernorm": rms_norm,
    "fla.modules.fused_linear_cross_entropy.ops": fused_linear_cross_entropy_loss,
    "liger_kernel.ops": LigerRMSNormFunction,
    "fastvideo_kernel.block_sparse_attn": block_sparse_attn,
}


def install(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "FAULTS", {})
    for name, member in MODULES.items():
        parts = name.split(".")
        for package in (".".join(parts[:end]) for end in range(1, len(parts) + 1)):
            monkeypatch.setitem(sys.modules, package, ModuleType(package))
        setattr(sys.modules[name], member.__name__, member)


class Recorder:
    """An observer that captures every call, with the results of both passes."""

    def __init__(self):
        self.captures = []

    def forward(self, call):
        self.captures.append(call.capture(CPU))

    def backward(self, call):
        whole = call.capture(CPU)
        self.captures[call.number] = replace(whole, results=self.captures[call.number].results | whole.results)


def tapped(module=None):
    return TappedModel({"model": module or torch.nn.Identity()}, Taps(Ops.parse("fast")), "fast", CPU)
