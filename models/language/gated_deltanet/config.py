"""fla's `config.json` for Gated DeltaNet, checked and frozen."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar

from twinops.models._settings import MAX_LAYERS, require, require_flag, require_integer, require_known, require_positive

# Keys that say how fla or transformers runs or files a model, not what the model computes.
_WITHOUT_EFFECT = frozenset(
    {"architectures", "auto_map", "dtype", "model_type", "name_or_path", "torch_dtype", "transformers_version"}
    | {"attn_implementation", "output_attentions", "output_hidden_states", "return_dict", "use_cache"}
    | {"attn_mode", "fuse_cross_entropy", "fuse_linear_cross_entropy", "fuse_norm", "fuse_swiglu"}
    | {"expand_k"}  # in old files; head_dim sets the key size
)

# Keys that would change the model, each with the only value that is implemented.
_FIXED: dict[str, Any] = {
    "attnres_block_size": None,
    "use_l2warp": False,
    "norm_first": False,
    "conv_bias": False,
    "qk_activation": "silu",
    "qk_norm": "l2",
    "use_beta": True,
    "use_output_norm": True,
}


@dataclass(frozen=True)
class AttentionConfig:
    """Softmax attention in place of the delta rule, in the listed layers. Its head size is hidden_size / num_heads."""

    layers: tuple[int, ...]
    num_heads: int
    num_kv_heads: int | None = None
    qkv_bias: bool = False
    window_size: int | None = None
    rope_theta: float = 10000.0
    rotary_dim: int | None = None
    o_bias: bool = False

    def __post_init__(self) -> None:
        require(isinstance(self.layers, list | tuple), f"attn.layers must be a list, got {self.layers!r}")
        object.__setattr__(self, "layers", tuple(self.layers))
        require_integer("attn.num_heads", self.num_heads)
        for name in ("num_kv_heads", "window_size", "rotary_dim"):
            if getattr(self, name) is not None:
                require_integer(f"attn.{name}", getattr(self, name))
        require_flag("attn.qkv_bias", self.qkv_bias)
        require_flag("attn.o_bias", self.o_bias)
        require_positive("attn.rope_theta", self.rope_theta, most=1e18)
        require(
            self.num_heads % self.key_heads == 0,
            f"attn.num_heads ({self.num_heads}) must be a multiple of attn.num_kv_heads ({self.key_heads})",
        )

    @property
    def key_heads(self) -> int:
        return self.num_kv_heads or self.num_heads


@dataclass(frozen=True)
class GatedDeltaNetConfig:
    """The fields and defaults are fla's. `attn` also takes fla's form, a dict or a list of dicts."""

    model_type: ClassVar[str] = "gated_deltanet"

    hidden_size: int = 2048
    num_hidden_layers: int = 21
    num_heads: int = 6
    num_v_heads: int | None = None
    head_dim: int = 256
    expand_v: float = 2.0
    conv_size: int = 4
    use_gate: bool = True
    output_gate_activation: str = "swish"
    use_short_conv: bool = True
    allow_neg_eigval: bool = False
    hidden_ratio: float | None = 4
    intermediate_size: int | None = None
    hidden_act: str = "swish"
    norm_eps: float = 1e-6
    vocab_size: int = 32000
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    bos_token_id: int | None = 1
    eos_token_id: int | None = 2
    pad_token_id: int | None = None
    attn: tuple[AttentionConfig, ...] | None = None

    def __post_init__(self) -> None:
        self._check_values()
        require(
            self.value_heads % self.num_heads == 0,
            f"num_v_heads ({self.value_heads}) must be a multiple of num_heads ({self.num_heads})",
        )
        require(
            math.isclose(self.head_dim * self.expand_v, self.value_size, rel_tol=1e-5),
            f"head_dim times expand_v must be a whole number, got {self.head_dim} times {self.expand_v}",
        )
        object.__setattr__(self, "attn", _parse_attention(self.attn))
        self._check_attention()

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> "GatedDeltaNetConfig":
        """Read fla's keys, old ones included. An unknown key or a feature that is not implemented is an error."""
        names = {field.name for field in fields(cls)}
        public = [key for key in settings if not key.startswith("_")]
        require_known(public, names | _WITHOUT_EFFECT | _FIXED.keys(), "model setting")
        model_type = settings.get("model_type", cls.model_type)
        require(model_type == cls.model_type, f"model_type must be {cls.model_type!r}, got {model_type!r}")
        for key, implemented in _FIXED.items():
            value = settings.get(key, implemented)
            require(value == implemented, f"{key} = {value!r} is not implemented; only {implemented!r} is")
        return cls(**{key: value for key, value in settings.items() if key in names})

    def to_dict(self) -> dict[str, Any]:
        """What fla reads as `config.json`."""
        groups = [asdict(group) | {"layers": list(group.layers)} for group in self.attn or ()]
        # Older fla releases read only a single dict.
        attn = groups[0] if len(groups) == 1 else groups or None
        identity = {"model_type": self.model_type, "architectures": ["GatedDeltaNetForCausalLM"]}
        return identity | asdict(self) | {"attn": attn}

    @property
    def value_heads(self) -> int:
        return self.num_v_heads or self.num_heads

    @property
    def value_size(self) -> int:
        return int(self.head_dim * self.expand_v)

    @property
    def mlp_size(self) -> int:
        two_thirds = max(1, int(self.hidden_size * (self.hidden_ratio or 4) * 2 / 3))
        return self.intermediate_size or 256 * math.ceil(two_thirds / 256)

    def attention_in(self, layer: int) -> AttentionConfig | None:
        """The settings of a softmax layer, or None for a delta-rule layer."""
        return next((group for group in self.attn or () if layer in group.layers), None)

    def _check_values(self) -> None:
        for name in ("hidden_size", "num_heads", "head_dim", "conv_size", "vocab_size", "max_position_embeddings"):
            require_integer(name, getattr(self, name))
        require_integer("num_hidden_layers", self.num_hidden_layers, most=MAX_LAYERS)
        for name, least in (("num_v_heads", 1), ("intermediate_size", 1), ("bos_token_id", 0), ("eos_token_id", 0)):
            if getattr(self, name) is not None:
                require_integer(name, getattr(self, name), least)
        if self.pad_token_id is not None:
            require_integer("pad_token_id", self.pad_token_id, 0, self.vocab_size - 1)
        for name in ("expand_v", "norm_eps", "initializer_range"):
            require_positive(name, getattr(self, name))
        if self.hidden_ratio is not None:
            require_positive("hidden_ratio", self.hidden_ratio)
        for name in ("use_gate", "use_short_conv", "allow_neg_eigval", "tie_word_embeddings"):
            require_flag(name, getattr(self, name))
        require(self.hidden_act == "swish", f"hidden_act = {self.hidden_act!r} is not implemented; only 'swish' is")
        require(
            self.output_gate_activation in ("swish", "silu", "sigmoid"),
            f"output_gate_activation must be swish, silu or sigmoid, got {self.output_gate_activation!r}",
        )

    def _check_attention(self) -> None:
        taken: set[int] = set()
        for group in self.attn or ():
            for layer in group.layers:
                require_integer("each of attn.layers", layer, 0, self.num_hidden_layers - 1)
                require(layer not in taken, f"attn.layers lists layer {layer} twice")
                taken.add(layer)
            head_size, left_over = divmod(self.hidden_size, group.num_heads)
            require(
                not left_over,
                f"hidden_size ({self.hidden_size}) must be a multiple of attn.num_heads ({group.num_heads})",
            )
            rotated = group.rotary_dim or head_size
            require(
                rotated % 2 == 0 and rotated <= head_size,
                f"attn.rotary_dim must be even and at most the head size ({head_size}), got {rotated}",
            )


def _parse_attention(attn: Any) -> tuple[AttentionConfig, ...] | None:
    if attn is None:
        return None
    groups = []
    for group in attn if isinstance(attn, list | tuple) else [attn]:
        if not isinstance(group, AttentionConfig):
            require(isinstance(group, Mapping), f"attn must be a table or a list of tables, got {group!r}")
            require_known(group, [field.name for field in fields(AttentionConfig)], "attn setting")
            require("layers" in group and "num_heads" in group, "attn needs both layers and num_heads")
            group = AttentionConfig(**group)
        groups.append(group)
    return tuple(groups) or None
