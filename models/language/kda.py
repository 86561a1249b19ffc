"""Kimi delta attention (KDA): its config and its mixer, in the shared hybrid model."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from twinops.models._settings import Depth, Dim, Flag, Real, Scale, one_of, require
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
from twinops.ops import Ops, log_decay


@dataclass(frozen=True)
class KDAConfig(DeltaRuleConfig):
    """The fields and defaults are fla's. `lower_bound` chooses the bounded gate, and `safe_gate` starts A_log at 0."""

    model_type: ClassVar[str] = "kda"
    _architecture: ClassVar[str] = "KDAForCausalLM"

    hidden_size: Dim = 2048
    num_hidden_layers: Depth = 24
    num_heads: Dim = 16
    num_v_heads: Dim | None = None
    head_dim: Dim = 128
    expand_v: Scale = 1.0
    conv_size: Dim = 4
    use_short_conv: Flag = True
    allow_neg_eigval: Flag = False
    safe_gate: Flag = False
    lower_bound: Annotated[Real, Field(ge=-1e4, lt=0, description="a number below 0 and at least -1e4")] | None = None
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

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not self.safe_gate or (self.lower_bound is not None and self.lower_bound >= -5),
            f"safe_gate needs a lower_bound of at least -5, as in fla, not {self.lower_bound}",
        )


class KDAMixer(DeltaRuleMixer):
    """Projections, short convolutions, the scan, and a sigmoid-gated norm of each head. Both gates have low rank."""

    def __init__(self, config: KDAConfig, ops: Ops) -> None:
        super().__init__(ops, key_heads=config.num_heads, key_size=config.head_dim, value_size=config.value_size)
        self.config = config
        width, rank, std = config.hidden_size, config.value_size, config.initializer_range
        keys, values = config.num_heads * config.head_dim, config.value_heads * config.value_size

        self.A_log = nn.Parameter(torch.empty(config.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(config.value_heads * config.head_dim))
        self.reset_parameters()
        self.q_proj = Linear(width, keys, std)
        self.k_proj = Linear(width, keys, std)
        self.v_proj = Linear(width, values, std)
        if config.use_short_conv:
            self.q_conv1d = ConvWeight(keys, config.conv_size, std)
            self.k_conv1d = ConvWeight(keys, config.conv_size, std)
            self.v_conv1d = ConvWeight(values, config.conv_size, std)
        self.f_proj = nn.Sequential(Linear(width, rank, std), Linear(rank, len(self.dt_bias), std))
        self.b_proj = Linear(width, config.value_heads, std)
        self.g_proj = nn.Sequential(Linear(width, rank, std), Linear(rank, values, std, bias=True))
        self.o_norm = NormWeight(config.value_size)
        self.o_proj = Linear(values, width, std)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw exp(A_log) uniform on (1, 16), or make it 1 under `safe_gate`."""
        self.A_log.uniform_(1, 1 if self.config.safe_gate else 16).log_()
        reset_dt_bias(self.dt_bias)

    def forward(self, x: Tensor, layout: TokenLayout, cache: LayerCache | None = None) -> Tensor:
        """Map [B, T, hidden] to [B, T, hidden]."""
        layers = self.q_proj, self.k_proj, self.v_proj, self.f_proj[0], self.b_proj, self.g_proj[0]
        q, k, v, f, b, gate = project(self.ops, x, *layers)
        f, max_beta = self.f_proj[1](f).unflatten(-1, (-1, self.key_size)), 2.0 if self.config.allow_neg_eigval else 1.0
        is_fused = self.config.lower_bound is None and "decode_delta_rule" not in self.ops.unfused
        if isinstance(cache, StaticLayerCache) and is_fused:
            o = self.step((q, k, v), f, b, self.A_log, self.dt_bias, cache, max_beta)
        else:
            o = self._scan(self.convolve(q, k, v, layout, cache), f, max_beta * upcast(b).sigmoid(), layout, cache)
        gate, weight = self.g_proj[1](gate).reshape(o.shape), self.o_norm.weight
        o = self.ops.gated_rms_norm(o, gate, weight, self.config.norm_eps, activation="sigmoid")
        return self.o_proj(o.reshape(*x.shape[:2], -1))

    def _scan(
        self, qkv: list[Tensor], f: Tensor, beta: Tensor, layout: TokenLayout, cache: LayerCache | None
    ) -> Tensor:
        op, bound = self.ops.kimi_delta_attention, self.config.lower_bound
        if layout.padding is not None:  # which needs a log decay of 0, and no finite raw gate gives that
            return self.scan(op, qkv, layout, cache, log_decay=log_decay(f, self.A_log, self.dt_bias, bound), beta=beta)
        A_log, dt_bias = (self.local_heads(x, layout) for x in (self.A_log, self.dt_bias))
        return self.scan(
            op, qkv, layout, cache, log_decay=f, beta=beta, A_log=A_log, dt_bias=dt_bias, lower_bound=bound
        )


class KDA(LanguageModel):
    """The KDA language model, with the config keys and parameter names of flash-linear-attention."""

    config_type = KDAConfig
    mixer_type = KDAMixer
    config: KDAConfig
