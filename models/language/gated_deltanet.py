"""Gated DeltaNet: its config and its mixer, in the shared hybrid model."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from twinops.models._settings import Depth, Dim, Flag, Scale, one_of
from twinops.models.language.base import LanguageModel
from twinops.models.language.config import AttentionConfig, DeltaRuleConfig, Index
from twinops.models.language.mixers import (
    ConvWeight,
    DeltaRuleMixer,
    LayerCache,
    StaticLayerCache,
    TokenLayout,
    reset_dt_bias,
)
from twinops.models.layers import Linear, NormWeight, project, upcast
from twinops.ops import Ops


@dataclass(frozen=True)
class GatedDeltaNetConfig(DeltaRuleConfig):
    """The fields and defaults are fla's. `attn` also takes what fla does: a dict or a list of dicts."""

    model_type: ClassVar[str] = "gated_deltanet"
    _architecture: ClassVar[str] = "GatedDeltaNetForCausalLM"

    hidden_size: Dim = 2048
    num_hidden_layers: Depth = 21
    num_heads: Dim = 6
    num_v_heads: Dim | None = None
    head_dim: Dim = 256
    expand_v: Scale = 2.0
    conv_size: Dim = 4
    use_gate: Flag = True
    output_gate_activation: Annotated[str, one_of("swish", "silu", "sigmoid")] = "swish"
    use_short_conv: Flag = True
    allow_neg_eigval: Flag = False
    hidden_ratio: Scale | None = 4
    intermediate_size: Dim | None = None
    hidden_act: Annotated[str, one_of("swish")] = "swish"
    norm_eps: Scale = 1e-6
    vocab_size: Dim = 32000
    max_position_embeddings: Dim = 2048
    tie_word_embeddings: Flag = False
    initializer_range: Scale = 0.02
    bos_token_id: Index | None = 1
    eos_token_id: Index | None = 2
    pad_token_id: Index | None = None
    attn: tuple[AttentionConfig, ...] | None = None

    def _ignored_by_fla(self) -> list[str]:
        sigmoid = self.use_gate and self.output_gate_activation == "sigmoid"
        return super()._ignored_by_fla() + ["output_gate_activation"] * sigmoid


class GatedDeltaNetMixer(DeltaRuleMixer):
    """Projections, short convolutions, the gated delta rule, and a gated norm of each head."""

    def __init__(self, config: GatedDeltaNetConfig, ops: Ops) -> None:
        super().__init__(ops, key_heads=config.num_heads, key_size=config.head_dim, value_size=config.value_size)
        self.config = config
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
        """Draw exp(A_log) uniform on (0, 16)."""
        self.A_log.uniform_(0, 16).clamp_(min=1e-6).log_()  # the draw can be exactly 0
        reset_dt_bias(self.dt_bias)

    def forward(self, x: Tensor, layout: TokenLayout, cache: LayerCache | None = None) -> Tensor:
        """Map [B, T, hidden] to [B, T, hidden]."""
        layers = [self.q_proj, self.k_proj, self.v_proj, self.a_proj, self.b_proj]
        q, k, v, a, b, *gate = project(self.ops, x, *layers, *([self.g_proj] if self.config.use_gate else []))
        max_beta = 2.0 if self.config.allow_neg_eigval else 1.0
        if isinstance(cache, StaticLayerCache) and "decode_delta_rule" not in self.ops.unfused:
            o = self.step((q, k, v), a, b, self.A_log, self.dt_bias, cache, max_beta)
        else:
            qkv = self.convolve(q, k, v, layout, cache)
            log_decay = -upcast(self.A_log).exp() * softplus(upcast(a) + upcast(self.dt_bias))
            beta = upcast(b).sigmoid()
            if self.config.allow_neg_eigval:
                beta = max_beta * beta
            o = self.scan(self.ops.gated_delta_rule, qkv, layout, cache, log_decay=log_decay, beta=beta)
        return self.o_proj(self._normalize(o, *gate).reshape(*x.shape[:2], -1))

    def _normalize(self, o: Tensor, gate: Tensor | None = None) -> Tensor:
        weight, eps = self.o_norm.weight, self.config.norm_eps
        if gate is None:
            return self.ops.rms_norm(o, weight, eps)
        gate = gate.reshape(o.shape)
        if self.config.output_gate_activation != "sigmoid":
            return self.ops.gated_rms_norm(o, gate, weight, eps)
        if "gated_rms_norm" in self.ops.unfused:
            return (self.ops.rms_norm(upcast(o), weight, eps) * upcast(gate).sigmoid()).to(o.dtype)
        return self.ops.gated_rms_norm(o, gate, weight, eps, activation="sigmoid")


class GatedDeltaNet(LanguageModel):
    """The Gated DeltaNet language model, with the config keys and parameter names of flash-linear-attention."""

    config_type = GatedDeltaNetConfig
    mixer_type = GatedDeltaNetMixer
    config: GatedDeltaNetConfig
