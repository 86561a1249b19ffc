"""The hybrid language model: embeddings, pre-norm blocks of a mixer and a SwiGLU, a final norm, and a head.

Parameter names are those of flash-linear-attention (fla).
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu
from torch.utils.checkpoint import checkpoint

from twinops.errors import UsageError
from twinops.models.groups import ALONE, Group
from twinops.models.language.config import LanguageConfig
from twinops.models.language.mixers import Cache, LayerCache, SoftmaxMixer, TokenLayout, layer_layouts
from twinops.models.layers import (
    DecodeLinear,
    Embedding,
    Linear,
    NormWeight,
    compute_dtype,
    plain_weights,
    project,
    upcast,
)
from twinops.ops import Ops

MixerType = Callable[[Any, Ops], nn.Module]

_REFERENCE_OPS = Ops()
# Old fla files hold these tensors, and nothing computed with them.
_UNUSED = (".attn.D", ".attn.rotary.inv_freq")


class SwiGLU(nn.Module):
    def __init__(self, config: LanguageConfig, ops: Ops) -> None:
        super().__init__()
        self.ops = ops
        self.gate_proj = Linear(config.hidden_size, config.mlp_size, config.initializer_range)
        self.up_proj = Linear(config.hidden_size, config.mlp_size, config.initializer_range)
        self.down_proj = Linear(config.mlp_size, config.hidden_size, config.initializer_range)

    def forward(self, x: Tensor) -> Tensor:
        if weights := plain_weights((self.gate_proj, self.up_proj, self.down_proj)):
            return self.ops.swiglu_mlp(x.to(compute_dtype(x)), *weights)
        # silu(gate) * up is the block's largest activation, and backward reads both of its factors anyway.
        return checkpoint(self._project, *project(self.ops, x, self.gate_proj, self.up_proj), use_reentrant=False)

    def _project(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.down_proj(silu(gate) * up)


class Block(nn.Module):
    """A mixer and a SwiGLU. The hidden state is x + residual: the next norm does the addition, fused."""

    def __init__(self, config: LanguageConfig, layer: int, ops: Ops, mixer_type: MixerType) -> None:
        super().__init__()
        self.ops, self.eps = ops, config.norm_eps
        softmax = config.attention_in(layer)
        self.attn_norm = NormWeight(config.hidden_size)
        self.attn = mixer_type(config, ops) if softmax is None else SoftmaxMixer(config, softmax, ops)
        self.mlp_norm = NormWeight(config.hidden_size)
        self.mlp = SwiGLU(config, ops)

    def forward(
        self, x: Tensor, residual: Tensor, layout: TokenLayout, cache: LayerCache | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the next x and residual. Both are [B, T, hidden]: x in the compute dtype, and residual in fp32."""
        x, residual = self.ops.add_rms_norm(x, residual, self.attn_norm.weight, self.eps)
        x = self.attn(x, layout, cache)
        x, residual = self.ops.add_rms_norm(x, residual, self.mlp_norm.weight, self.eps)
        return self.mlp(x), residual


class Stack(nn.Module):
    """The embeddings, the blocks and the final norm. It has no constructor, so transformers' classes can mix it in."""

    block_type: ClassVar[type[Block]] = Block

    def add_layers(self, config: LanguageConfig, ops: Ops, mixer_type: MixerType) -> None:
        self.embeddings = Embedding(
            config.vocab_size, config.hidden_size, config.initializer_range, padding_idx=config.pad_token_id
        )
        layers = range(config.num_hidden_layers)
        self.layers = nn.ModuleList(self.block_type(config, layer, ops, mixer_type) for layer in layers)
        self.norm = NormWeight(config.hidden_size)

    def run_blocks(
        self, embedded: Tensor, layouts: list[TokenLayout], cache: Cache | None, inputs: list[Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the last block's x and residual. Append each block's input to `inputs`, if that is given."""
        residual = upcast(embedded)
        x = torch.zeros_like(embedded, dtype=compute_dtype(embedded))
        if not torch.compiler.is_compiling():
            x.requires_grad_(residual.requires_grad)  # so the first block can share the others' compiled graph
        for layer, block in enumerate(self.layers):
            if inputs is not None:
                inputs.append((x + residual).to(embedded.dtype))
            x, residual = block(x, residual, layouts[layer], None if cache is None else cache.layers[layer])
        return x, residual


class Backbone(Stack):
    """Everything but the head."""

    sequence = ALONE  # the sequence-parallel group

    def __init__(self, config: LanguageConfig, ops: Ops, mixer_type: MixerType) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.add_layers(config, ops, mixer_type)

    def forward(self, input_ids: Tensor, cu_seqlens: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Map ids [B, T] to the normed last hidden state [B, this rank's shard of T, hidden]."""
        if input_ids.ndim != 2 or input_ids.numel() == 0:
            raise ValueError(f"input_ids must have shape [B, T] and hold a token, got {list(input_ids.shape)}")
        embedded = self.embeddings(self.sequence.shard(input_ids, 1))
        if cache is not None and cache.positions is not None:
            layouts = [TokenLayout(positions=cache.positions)] * len(self.layers)
        else:
            layouts = layer_layouts(self.config, input_ids, cu_seqlens, cache=cache, sequence=self.sequence)
        x, residual = self.run_blocks(embedded, layouts, cache)
        if cache is not None:
            cache.advance(input_ids.shape[1])
        return self.ops.add_rms_norm(x, residual, self.norm.weight, self.config.norm_eps)[0]


class LanguageModel(nn.Module):
    """A language model, as the trainer, sampling and model folders use it. A subclass names its config and mixer.

    With tied embeddings it has no `lm_head`, just as fla's saved files have none.

    `cu_seqlens` holds the offsets of documents among the B * T flattened tokens. It starts at 0, includes the start
    of every row, and may be padded by repeating its last value. No layer sees across an offset.
    """

    config_type: ClassVar[type[LanguageConfig]]
    mixer_type: ClassVar[type[nn.Module]]  # built from (config, ops), and called with (x, layout, cache)

    def __init__(self, config: LanguageConfig, ops: Ops = _REFERENCE_OPS) -> None:
        super().__init__()
        self.config, self.ops = config, ops
        self.model = Backbone(config, ops, self.mixer_type)
        if not config.tie_word_embeddings:
            self.lm_head = Linear(config.hidden_size, config.vocab_size, config.initializer_range)

    @property
    def blocks(self) -> nn.ModuleList:
        """The units to checkpoint, compile and shard."""
        return self.model.layers

    def set_sequence_group(self, group: Group) -> None:
        """Shard the tokens of each row over the ranks of `group`."""
        self.model.sequence = group

    def forward(self, input_ids: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """Map ids [B, T] to logits [B, T, vocabulary]."""
        logits = linear(self.model(input_ids, cu_seqlens), self._head())
        return self.model.sequence.all_gather(logits, 1, input_ids.shape[1])

    def loss(self, input_ids: Tensor, labels: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
        """Return the summed cross-entropy. labels [B, T] are already shifted, and -100 is ignored."""
        hidden, sequence = self.model(input_ids, cu_seqlens), self.model.sequence
        return sequence.all_reduce(self.ops.linear_cross_entropy(hidden, self._head(), sequence.shard(labels, 1, -100)))

    def new_cache(self) -> Cache:
        """Return an empty cache for `next_logits`."""
        return Cache(layers=[LayerCache() for _ in self.blocks])

    def next_logits(self, input_ids: Tensor, cache: Cache) -> Tensor:
        """Extend `cache` with ids [B, T], and return the next token's logits [B, vocabulary]."""
        hidden, head = self.model(input_ids, None, cache)[:, -1], getattr(self, "lm_head", None)
        return head(hidden) if isinstance(head, DecodeLinear) else linear(hidden, self._head())

    def reset_parameters(self) -> None:
        """Initialise everything again, with the draws that the constructor makes under the same seed."""
        for module in self.modules():
            if module is not self and (reset := getattr(module, "reset_parameters", None)):
                reset()

    def no_weight_decay(self) -> set[str]:
        """Return the names of the 1-D parameters: norm weights, biases, A_log and dt_bias."""
        return {name for name, parameter in self.named_parameters() if parameter.ndim == 1}

    def convert_state_dict(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Convert the tensors of fla's files, old or new, to this model's state dict."""
        state = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
        for layer in range(self.config.num_hidden_layers):
            gate, up = (f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up"))
            if up not in state and gate in state and state[gate].shape[:1] == (2 * self.config.mlp_size,):
                state[gate], state[up] = (half.clone() for half in state[gate].chunk(2))
        if self.config.tie_word_embeddings and "lm_head.weight" in state:
            head = state.pop("lm_head.weight")
            if not torch.equal(state.setdefault("model.embeddings.weight", head), head):
                raise UsageError("tie_word_embeddings is true, but lm_head.weight differs from model.embeddings.weight")
        return state

    def _head(self) -> Tensor:
        return self.model.embeddings.weight if self.config.tie_word_embeddings else self.lm_head.weight
