"""The Gated DeltaNet mixer."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from twinops.models.language.gated_deltanet.config import GatedDeltaNetConfig
from twinops.models.language.gated_deltanet.context import LayerCache, TokenLayout
from twinops.models.layers import Linear, NormWeight, upcast
from twinops.models.projections import project
from twinops.ops import Ops


class ConvWeight(nn.Module):
    """The taps of a depthwise convolution, stored as `nn.Conv1d` stores them: [channels, 1, taps]."""

    def __init__(self, channels: int, taps: int, std: float) -> None:
        super().__init__()
        self.std = std
        self.weight = nn.Parameter(torch.empty(channels, 1, taps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.std)


class DeltaRuleMixer(nn.Module):
    """Projections, short convolutions, the gated delta rule, and a gated norm of each head."""

    def __init__(self, config: GatedDeltaNetConfig, ops: Ops) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        width, std = config.hidden_size, config.initializer_range
        keys, values = config.num_heads * config.head_dim, config.value_heads * config.value_size

        self.A_log = nn.Parameter(torch.empty(config.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(config.value_heads))
        self.reset_parameters()
        self.q_proj = Linear(width, keys, std)
        self.k_proj = Linear(width, keys, std)
        self.v_proj = Linear(width, values, std)
        self.a_proj = Linear(width, config.value_heads, std)
        self.b_proj = Linear(width, config.value_heads, std)
        if config.use_short_conv:
            self.q_conv1d = ConvWeight(keys, config.conv_size, std)
            self.k_conv1d = ConvWeight(keys, config.conv_size, std)
            self.v_conv1d = ConvWeight(values, config.conv_size, std)
        if config.use_gate:
            self.g_proj = Linear(width, values, std)
        self.o_norm = NormWeight(config.value_size)
        self.o_proj = Linear(values, width, std)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """exp(A_log) is uniform on (0, 16), and softplus(dt_bias) is log-uniform on (0.001, 0.1)."""
        self.A_log.uniform_(0, 16).clamp_(min=1e-6).log_()  # the draw can be exactly 0
        self.dt_bias.uniform_(math.log(0.001), math.log(0.1)).exp_().expm1_().log_()

    def forward(self, x: Tensor, layout: TokenLayout, cache: LayerCache | None = None) -> Tensor:
        """[B, T, hidden] -> [B, T, hidden]."""
        config, cu_seqlens = self.config, layout.cu_seqlens
        layers = [self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.b_proj]
        q, k, v, a, b, *gate = project(self.ops, x, *layers, *([self.g_proj] if config.use_gate else []))
        q = self._convolve("q_conv1d", self._in_order(q, layout), layout, cache)
        k = self._convolve("k_conv1d", self._in_order(k, layout), layout, cache)
        v = self._convolve("v_conv1d", self._in_order(v, layout), layout, cache)
        log_decay = -upcast(self.A_log).exp() * softplus(upcast(a) + upcast(self.dt_bias))
        log_decay, beta = (self._in_order(one, layout) for one in (log_decay, upcast(b).sigmoid()))
        o, state = self.ops.gated_delta_rule(
            q.unflatten(-1, (-1, config.head_dim)),
            k.unflatten(-1, (-1, config.head_dim)),
            v.unflatten(-1, (-1, config.value_size)),
            log_decay,
            2 * beta if config.allow_neg_eigval else beta,
            initial_state=None if cache is None else cache.get("scan"),
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
            cu_seqlens=cu_seqlens,
        )
        if cache is not None and state is not None:
            cache["scan"] = state
        o = layout.to_tokens(o.reshape(len(x), -1, o.shape[2] * o.shape[3]), config.num_heads)
        o = o.reshape(len(v), -1, config.value_heads, config.value_size)
        return self.o_proj(self._normalize(o, *gate).reshape(*x.shape[:2], -1))

    def _in_order(self, x: Tensor, layout: TokenLayout) -> Tensor:
        """Whole rows of this rank's key heads, each with its value heads. Packed rows become one."""
        x = layout.to_heads(x, self.config.num_heads)
        return x if layout.cu_seqlens is None else x.reshape(1, -1, x.shape[-1])

    def _convolve(self, name: str, x: Tensor, layout: TokenLayout, cache: LayerCache | None) -> Tensor:
        if not self.config.use_short_conv:
            return silu(x)
        by_head = getattr(self, name).weight.squeeze(1).unflatten(0, (self.config.num_heads, -1))
        weight = layout.sequence.shard(by_head, 0).flatten(0, 1)
        if cache is None:
            return self.ops.causal_conv1d(x, weight, activation="silu", cu_seqlens=layout.cu_seqlens)
        state = cache[name] if name in cache else x.new_zeros(x.shape[0], *weight.shape)
        y, cache[name] = self.ops.causal_conv1d_step(x, state, weight, activation="silu")
        return y

    def _normalize(self, o: Tensor, gate: Tensor | None = None) -> Tensor:
        weight, eps = self.o_norm.weight, self.config.norm_eps
        if gate is None:
            return self.ops.rms_norm(o, weight, eps)
        gate = gate.reshape(o.shape)
        if self.config.output_gate_activation == "sigmoid":
            return (self.ops.rms_norm(upcast(o), weight, eps) * upcast(gate).sigmoid()).to(o.dtype)
        return self.ops.gated_rms_norm(o, gate, weight, eps)
