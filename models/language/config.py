"""What the configs of all language models share, with the keys of flash-linear-attention's (fla's) config.json."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field

from twinops.models._settings import Dim, Flag, Real, Settings, as_tuples, require, require_fields, whole

Index = Annotated[int, whole(0)]

# Keys that say how fla or transformers runs or stores a model, not what the model computes.
_WITHOUT_EFFECT = frozenset(
    {"architectures", "auto_map", "dtype", "model_type", "name_or_path", "torch_dtype", "transformers_version"}
    | {"attn_implementation", "output_attentions", "output_hidden_states", "return_dict", "use_cache"}
    | {"attn_mode", "fuse_cross_entropy", "fuse_linear_cross_entropy", "fuse_norm", "fuse_swiglu"}
    | {"expand_k"}  # in old files; head_dim sets the key size
)


@dataclass(frozen=True)
class AttentionConfig(Settings, section="attn"):
    """Softmax attention in place of the delta rule, in the listed layers. Its head size is hidden_size / num_heads."""

    layers: Annotated[tuple[Index, ...], Field(strict=True, description="a list of layer numbers")]
    num_heads: Dim
    num_kv_heads: Dim | None = None
    qkv_bias: Flag = False
    window_size: Dim | None = None
    rope_theta: Annotated[Real, Field(gt=0, le=1e18, description="a number above 0 and at most 1e18")] = 10000.0
    rotary_dim: Dim | None = None
    o_bias: Flag = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", as_tuples(self.layers))
        super().__post_init__()
        require(
            self.num_heads % self.key_heads == 0,
            f"attn.num_heads ({self.num_heads}) must be a multiple of attn.num_kv_heads ({self.key_heads})",
        )

    @property
    def key_heads(self) -> int:
        return self.num_kv_heads or self.num_heads


class LanguageConfig(Settings):
    """The base of a model's config, which is a frozen dataclass with at least the fields below.

    It declares them itself, in its own order and with its own defaults.
    """

    __dataclass_fields__: ClassVar[dict[str, Any]]
    model_type: ClassVar[str]
    _architecture: ClassVar[str]  # fla's class
    # Keys that would change the model, with the only value that is implemented.
    _fixed: ClassVar[Mapping[str, Any]] = {}

    hidden_size: int
    num_hidden_layers: int
    hidden_ratio: float | None
    intermediate_size: int | None
    vocab_size: int
    norm_eps: float
    initializer_range: float
    tie_word_embeddings: bool
    pad_token_id: int | None
    eos_token_id: int | None
    attn: tuple[AttentionConfig, ...] | None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            (self.pad_token_id or 0) < self.vocab_size,
            f"pad_token_id must be below vocab_size ({self.vocab_size}), not {self.pad_token_id}",
        )
        object.__setattr__(self, "attn", _parse_attention(self.attn))
        self._check_attention()

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Parse fla's config.json, old keys included. An unknown key or an unimplemented feature is an error."""
        require_fields("model setting", (key for key in settings if not cls._is_foreign(key)), cls)
        model_type = settings.get("model_type", cls.model_type)
        require(model_type == cls.model_type, f"model_type must be {cls.model_type!r}, not {model_type!r}")
        cls._require_implemented(settings)
        return cls(**{field.name: settings[field.name] for field in fields(cls) if field.name in settings})

    @classmethod
    def _is_foreign(cls, key: str) -> bool:
        """Return whether `key` is one of fla's or transformers' that has no field here."""
        return key.startswith("_") or key in _WITHOUT_EFFECT or key in cls._fixed

    @classmethod
    def _require_implemented(cls, settings: Mapping[str, Any]) -> None:
        for key, implemented in cls._fixed.items():
            value = settings.get(key, implemented)
            require(value == implemented, f"{key} = {value!r} is not implemented; only {implemented!r} is")

    def to_dict(self) -> dict[str, Any]:
        """Return the content of fla's config.json."""
        groups = [asdict(group) | {"layers": list(group.layers)} for group in self.attn or ()]
        # Older fla releases read only a single dict.
        attn = groups[0] if len(groups) == 1 else groups or None
        identity = {"model_type": self.model_type, "architectures": [self._architecture]}
        return identity | asdict(self) | {"attn": attn}

    def _ignored_by_fla(self) -> list[str]:
        """Return the keys whose values fla's model does not read, so that it would compute something else."""
        groups = self.attn or ()
        partial = any(group.rotary_dim not in (None, self.hidden_size // group.num_heads) for group in groups)
        return ["attn.rotary_dim"] * partial + ["attn.o_bias"] * any(group.o_bias for group in groups)

    @property
    def mlp_size(self) -> int:
        two_thirds = max(1, int(self.hidden_size * (self.hidden_ratio or 4) * 2 / 3))
        return self.intermediate_size or 256 * math.ceil(two_thirds / 256)

    def attention_in(self, layer: int) -> AttentionConfig | None:
        """Return the settings of a softmax layer, or None for a layer with the model's own mixer."""
        return next((group for group in self.attn or () if layer in group.layers), None)

    def _check_attention(self) -> None:
        taken: set[int] = set()
        for group in self.attn or ():
            for layer in group.layers:
                last = self.num_hidden_layers - 1
                require(layer <= last, f"attn.layers must be from 0 to {last}, not {layer}")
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
                f"attn.rotary_dim must be even and at most the head size ({head_size}), not {rotated}",
            )


class DeltaRuleConfig(LanguageConfig):
    """The base of the config of a model whose mixer is a delta rule, which also has the fields below."""

    _fixed: ClassVar[Mapping[str, Any]] = {
        "attnres_block_size": None,
        "use_l2warp": False,
        "norm_first": False,
        "conv_bias": False,
        "qk_activation": "silu",
        "qk_norm": "l2",
        "use_beta": True,
        "use_output_norm": True,
    }

    num_heads: int
    num_v_heads: int | None
    head_dim: int
    expand_v: float

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.value_heads % self.num_heads == 0,
            f"num_v_heads ({self.value_heads}) must be a multiple of num_heads ({self.num_heads})",
        )
        require(
            math.isclose(self.head_dim * self.expand_v, self.value_size, rel_tol=1e-5),
            f"head_dim times expand_v must be a whole number, not {self.head_dim} times {self.expand_v}",
        )

    @property
    def value_heads(self) -> int:
        return self.num_v_heads or self.num_heads

    @property
    def value_size(self) -> int:
        return int(self.head_dim * self.expand_v)


def _parse_attention(attn: Any) -> tuple[AttentionConfig, ...] | None:
    """Return fla's `attn`, which is a dict or a list of them, as configs."""
    if attn is None:
        return None
    groups = []
    for group in attn if isinstance(attn, list | tuple) else [attn]:
        if not isinstance(group, AttentionConfig):
            require(isinstance(group, Mapping), f"attn must be a table or a list of tables, not {group!r}")
            require_fields("attn setting", group, AttentionConfig)
            require("layers" in group and "num_heads" in group, "attn needs both layers and num_heads")
            group = AttentionConfig(**group)
        groups.append(group)
    return tuple(groups) or None
