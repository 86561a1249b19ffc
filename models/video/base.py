"""What the video transformers share: base classes with diffusers' names, embeddings and small layers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import gcd, prod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from twinops.models._settings import Dim, Settings, as_tuples, require, require_fields
from twinops.models.groups import ALONE, Group
from twinops.models.layers import upcast
from twinops.models.video.attention import Grid, VideoAttention
from twinops.ops import Ops

GATE = "to_gate_compress"

KeysValues = list[tuple[Tensor, Tensor]]  # of one cross-attention layer: the text's, and then any image's
TextCache = dict[nn.Module, list[KeysValues]]  # by transformer, and then by block


@dataclass(frozen=True, kw_only=True)
class TransformerConfig(Settings):
    """The keys that every video transformer has. A subclass gives them defaults, and inherits their constraints."""

    family: ClassVar[str]
    class_name: ClassVar[str]

    num_attention_heads: Dim
    attention_head_dim: Dim
    in_channels: Dim
    out_channels: Dim

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """Parse diffusers' config.json. An unknown key is an error."""
        given = {key: as_tuples(value) for key, value in settings.items() if not key.startswith("_")}
        require_fields("model setting", given, cls)
        if "out_channels" in given and given["out_channels"] is None:
            given["out_channels"] = given.get("in_channels", cls.__dataclass_fields__["in_channels"].default)
        return cls(**given)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def patch(self) -> Grid:
        raise NotImplementedError

    @property
    def inner_width(self) -> int:
        """The hidden size of the feed-forward layers."""
        raise NotImplementedError

    @property
    def tensor_parts(self) -> int:
        """The largest tensor-parallel size. Every other one divides it."""
        return gcd(self.num_attention_heads, self.inner_width)


class VideoTransformer(nn.Module):
    """A diffusion transformer. `forward` takes diffusers' arguments, and `sparsity` to override `attention`'s."""

    # Tensors that published files hold and that no model reads.
    unused: ClassVar[tuple[str, ...]] = ()
    # Whether `forward` takes a `text_cache`. Under joint attention, the text's keys follow the video and the timestep.
    caches_text: ClassVar[bool] = False
    # The sequence-parallel and the tensor-parallel group, which are set from outside.
    sequence = tensor = ALONE

    def __init__(self, config: TransformerConfig, ops: Ops, attention: VideoAttention | None = None) -> None:
        super().__init__()
        self.config, self.ops, self.attention = config, ops, attention or VideoAttention()
        self.attention.require_heads(config.num_attention_heads)

    @property
    def layers(self) -> list[nn.Module]:
        """The repeated blocks."""
        raise NotImplementedError

    @property
    def idle(self) -> tuple[str, ...]:
        """The name prefixes of parameters whose gradient may be zero in a correct run."""
        return ()

    @property
    def device(self) -> torch.device:
        """The compute device, read from a 1-D parameter, since matrices may be offloaded."""
        return next(x for x in self.parameters() if x.ndim == 1).device

    @property
    def experts(self) -> dict[str, "VideoTransformer"]:
        """The transformers of a mixture of experts, by name. A single transformer has none."""
        return {}

    def expert_at(self, timestep: float) -> str | None:
        """Return the name of the expert for a timestep, if there are experts."""
        return None

    def at(self, timestep: float) -> "VideoTransformer":
        """Return the transformer for a timestep: this one, unless it is a mixture of experts."""
        return self

    def grid_of(self, latents: Tensor) -> Grid:
        """Return the (T, H, W) of the patches of `latents`, or raise if its shape does not fit the model."""
        shape, patch, channels = list(latents.shape), self.config.patch, self.config.in_channels
        require(
            len(shape) == 5 and shape[1] == channels, f"hidden_states must be [B, {channels}, T, H, W], not {shape}"
        )
        divisible = all(length and length % size == 0 for length, size in zip(shape[2:], patch, strict=True))
        require(divisible, f"hidden_states is {shape}, which patches of {list(patch)} do not divide")
        return shape[2] // patch[0], shape[3] // patch[1], shape[4] // patch[2]


class PatchEmbedding(nn.Conv3d):
    """Embed [B, C, T, H, W] as [B, local tokens, width]. Patches do not overlap, so this is a matmul."""

    def __init__(self, channels: int, width: int, patch: Grid) -> None:
        super().__init__(channels, width, patch, patch)

    def forward(self, x: Tensor, sequence: Group = ALONE) -> Tensor:
        (batch, channels, frames, height, width), (t, h, w) = x.shape, self.kernel_size
        split = x.reshape(batch, channels, frames // t, t, height // h, h, width // w, w)
        patches = split.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(batch, -1, channels * prod(self.kernel_size))
        return linear(sequence.shard(patches, 1).to(self.weight.dtype), self.weight.flatten(1), self.bias)


class FP32Linear(nn.Linear):
    """A linear layer in fp32, whatever its dtype and autocast, since bf16 cannot tell timestep 522 from 520."""

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            weight = upcast(self.weight)
            return linear(x.to(weight.dtype), weight, self.bias.to(weight.dtype))


class ZeroInitLinear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class MLPEmbedder(nn.Module):
    """Two linear layers with an activation between them, which embed a timestep or text."""

    def __init__(self, inputs: int, width: int, activation: nn.Module, layer: type[nn.Linear] = nn.Linear) -> None:
        super().__init__()
        self.linear_1, self.activation, self.linear_2 = layer(inputs, width), activation, layer(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear_2(self.activation(self.linear_1(x)))


class FeedForward(nn.Module):
    """A two-layer MLP with the parameter names of diffusers' `FeedForward`."""

    def __init__(self, inputs: int, inner: int, outputs: int, activation: nn.Module) -> None:
        super().__init__()
        first = nn.ModuleDict({"proj": nn.Linear(inputs, inner)})
        self.net: Any = nn.ModuleList([first, activation, nn.Linear(inner, outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return self.net[2](self.net[1](self.net[0].proj(x)))


class FP32LayerNorm(nn.LayerNorm):
    """A layer norm that returns fp32, so that a modulation after it rounds only once."""

    def forward(self, x: Tensor) -> Tensor:
        x = upcast(x)
        weight, bias = (self.weight.to(x.dtype), self.bias.to(x.dtype)) if self.elementwise_affine else (None, None)
        return nn.functional.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


def timestep_features(timestep: Tensor, width: int) -> Tensor:
    """Return the sinusoidal embedding [B, width] in fp32: cosines, then sines."""
    require(timestep.ndim == 1, f"timestep must be [B], one for each sample, not {list(timestep.shape)}")
    exponents = torch.arange(width // 2, dtype=torch.float64, device=timestep.device) / (width // 2)
    angles = timestep.double()[:, None] * 10000.0**-exponents
    return torch.cat([angles.cos(), angles.sin()], dim=-1).float()
