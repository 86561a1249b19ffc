"""diffusers' video VAEs.

The Hunyuan ones get `frame_causal_attention` in place of a dense mask. Wan's can decode a clip as its latent frames
come, since its convolutions are causal and keep two frames each.
"""

from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d, interpolate, linear, pad

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models._settings import require, require_integer
from twinops.models.layers import upcast
from twinops.models.video import VIDEO_MODELS
from twinops.models.weights import CONFIG, check_weights, prefix_errors, read_json_object, read_weights
from twinops.ops import Ops

HUNYUAN, HUNYUAN15 = VIDEO_MODELS["hunyuan"].vae_class, VIDEO_MODELS["hunyuan15"].vae_class

_CHUNK_ELEMENTS = 2**28
_LARGE_GROUP = 2**18
_MAX_DEPTH = 32
_EPS = 1e-12  # diffusers has a floor on the norm instead


class _Replacement(nn.Module):
    """A replacement that takes over a module's children, and so keeps their tensor names."""

    def __init__(self, replaced: nn.Module) -> None:
        super().__init__()
        for name, child in replaced.named_children():
            self.add_module(name, child)

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


def attend_by_frame(layer: Any, ops: Ops, x: Tensor) -> Tensor:
    """Run a VAE's one-head attention layer. Its projections may be linear layers or 1x1x1 convolutions."""
    norm, out = (layer.norm, layer.proj_out) if hasattr(layer, "proj_out") else (layer.group_norm, layer.to_out[0])
    tokens = norm(x).flatten(2).mT
    q, k, v = (_project(one, tokens)[:, :, None] for one in (layer.to_q, layer.to_k, layer.to_v))
    o = ops.frame_causal_attention(q, k, v, tokens_per_frame=x.shape[3] * x.shape[4])
    return x + _project(out, o[:, :, 0]).mT.reshape(x.shape)


def _project(layer: Any, tokens: Tensor) -> Tensor:
    """Apply a projection to [B, tokens, C]. The layer itself is called if LoRA or a hook may have changed it."""
    if layer.weight.ndim == 2:
        return layer(tokens)
    if type(layer) is nn.Conv3d and "forward" not in vars(layer):
        return linear(tokens, layer.weight.flatten(1), layer.bias)
    return layer(tokens.mT[..., None, None]).flatten(2).mT


def mid_block_forward(block: Any, x: Tensor) -> Tensor:
    """Run a VAE's mid block without the dense mask that diffusers' own forward builds."""
    first, *others = block.resnets
    for layer in (first, *chain.from_iterable(zip(block.attentions, others, strict=True))):
        recomputed = getattr(block, "gradient_checkpointing", False) and torch.is_grad_enabled()
        x = block._gradient_checkpointing_func(layer, x) if recomputed else layer(x)
    return x


class _Attention(_Replacement):
    def __init__(self, replaced: nn.Module, ops: Ops) -> None:
        super().__init__(replaced)
        self.ops = ops

    def forward(self, x: Tensor) -> Tensor:
        return attend_by_frame(self, self.ops, x)


class _MidBlock(_Replacement):
    def __init__(self, replaced: Any, ops: Ops) -> None:
        super().__init__(replaced)
        self.attentions = nn.ModuleList(_Attention(one, ops) for one in replaced.attentions)

    def forward(self, x: Tensor) -> Tensor:
        return mid_block_forward(self, x)


class _CausalConv(_Replacement):
    """A causal convolution in chunks of frames, which avoids a padded copy of the clip and CUDA's index limit."""

    def __init__(self, replaced: Any) -> None:
        super().__init__(replaced)
        (*self.sides, self.history, _), self.mode = replaced.time_causal_padding, replaced.pad_mode

    def _frames(self, x: Tensor, first: int, end: int) -> Tensor:
        missing = max(0, self.history - first)
        return self.conv(pad(x[:, :, first - self.history + missing : end], (*self.sides, missing, 0), self.mode))

    def forward(self, x: Tensor) -> Tensor:
        frames, chunk = x.shape[2], max(1, _CHUNK_ELEMENTS // x[:, :, 0].numel())
        if chunk >= frames or torch.is_grad_enabled():
            return self._frames(x, 0, frames)
        part = self._frames(x, 0, chunk)
        out = part.new_empty(*part.shape[:2], frames, *part.shape[3:])
        out[:, :, :chunk] = part
        del part
        for first in range(chunk, frames, chunk):
            out[:, :, first : first + chunk] = self._frames(x, first, first + chunk)
        return out


class _GroupNorm(nn.GroupNorm):
    """A GroupNorm for large clips. torch gives each group one thread block, so 32 groups leave a GPU mostly idle."""

    shared: list[tuple[Tensor, Tensor]] | None = None  # while it is a list, the first call's statistics serve all

    def forward(self, x: Tensor) -> Tensor:
        if self.shared is None and (torch.is_grad_enabled() or x[0].numel() < _LARGE_GROUP * self.num_groups):
            return super().forward(x)
        statistics = [] if self.shared is None else self.shared
        if not statistics:
            statistics.append(torch.std_mean(x.reshape(len(x), self.num_groups, -1), -1, correction=0, keepdim=True))
        std, mean = statistics[0]
        scale = self.weight.view(self.num_groups, -1) * (upcast(std).square() + self.eps).rsqrt()
        shift = self.bias.view(self.num_groups, -1) - mean * scale
        shift, scale = (one.to(x.dtype).view(len(x), -1, 1, 1, 1) for one in (shift, scale))
        return torch.addcmul(shift, x, scale)


def _tiled_encode(vae: Any, x: Tensor) -> Tensor:
    """Encode diffusers' tiles, all normalised by a thumbnail's statistics. With each its own, they do not agree."""
    shrink = (vae.tile_sample_min_height * vae.tile_sample_min_width / x.shape[3] / x.shape[4]) ** 0.5
    if torch.is_grad_enabled():  # a recomputed block would not find the statistics again
        return type(vae).tiled_encode(vae, x)
    norms = [module for module in vae.encoder.modules() if isinstance(module, _GroupNorm)]
    try:
        for norm in norms:
            norm.shared = []
        # Subsampled, since averaging would narrow the spread of fine detail.
        sides = [max(1, int(side * min(shrink, 1))) for side in x.shape[3:]]
        vae.encoder(interpolate(x, (x.shape[2], *sides), mode="nearest-exact"))
        return type(vae).tiled_encode(vae, x)
    finally:
        for norm in norms:
            norm.shared = None


def use_ops(vae: Any, ops: Ops) -> Any:
    """Put `ops` into a Hunyuan VAE, in place, and return it. Any other VAE is returned unchanged."""
    if type(vae).__name__ not in (HUNYUAN, HUNYUAN15):
        return vae
    for half in (vae.encoder, vae.decoder):
        if half.mid_block.attentions[0] is not None:
            half.mid_block = _MidBlock(half.mid_block, ops)
    for parent in list(vae.modules()):
        for name, child in parent.named_children():
            if hasattr(child, "time_causal_padding") and child.conv.stride[0] == 1:
                setattr(parent, name, _CausalConv(child))
            elif type(child) is nn.GroupNorm:
                norm = _GroupNorm(child.num_groups, child.num_channels, child.eps, device="meta")
                norm.weight, norm.bias = child.weight, child.bias
                setattr(parent, name, norm)
    if type(vae).__name__ == HUNYUAN:
        vae.tiled_encode = MethodType(_tiled_encode, vae)
    return vae


def is_vae_folder(folder: Path) -> bool:
    path = folder / CONFIG
    known = [row.vae_class for row in VIDEO_MODELS.values()]
    return path.is_file() and read_json_object(path).get("_class_name") in known


def build_vae(settings: Mapping[str, Any], ops: Ops) -> Any:
    for name in sorted(settings.keys() & {"layers_per_block", "num_res_blocks"}):
        require_integer(name, settings[name], most=_MAX_DEPTH)
    for name, value in settings.items():
        require(
            not isinstance(value, list | tuple) or "latents" in name or len(value) <= _MAX_DEPTH,
            f"{name} has over {_MAX_DEPTH} entries",
        )
    kind = getattr(import_extra("diffusers", "a video VAE", "video"), settings["_class_name"])
    try:
        return use_ops(kind.from_config(dict(settings)), ops)
    except (ValueError, TypeError, IndexError, AssertionError, RuntimeError) as error:
        raise UsageError(f"diffusers cannot build this {kind.__name__}: {error}") from error


def load_vae(folder: Path, ops: Ops) -> Any:
    settings, weights = read_json_object(folder / CONFIG), read_weights(folder)
    with prefix_errors(folder):
        with torch.device("meta"):
            vae = build_vae(settings, ops)
        check_weights(weights, vae.state_dict(), one_dtype=False)
    vae.load_state_dict(weights, assign=True)
    return vae.eval()


class StreamingDecoder:
    """One clip's decoder: a copy of diffusers', in `dtype`, whose layers pass over their inputs fewer times.

    Its tensors are channels-last, which is the layout of cuDNN's kernels, and makes each norm one `rms_norm`.
    """

    def __init__(self, vae: Any, ops: Ops, dtype: torch.dtype) -> None:
        self._wan = wan = import_extra("diffusers.models.autoencoders.autoencoder_kl_wan", "Wan's VAE", "video")
        self._layers = deepcopy(nn.ModuleList([vae.post_quant_conv, vae.decoder])).to(dtype)
        self._dtype, self._patch, self._is_first = dtype, vae.config.get("patch_size"), True
        layers: list[Any] = list(self._layers.modules())
        self._history = [None for layer in layers if isinstance(layer, wan.WanCausalConv3d)]
        for layer in layers:
            if isinstance(layer, wan.WanCausalConv3d):
                layer.to(memory_format=torch.channels_last_3d)
                layer.forward = partial(_convolve, layer.weight, layer.bias)
            elif isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            elif isinstance(layer, wan.WanRMS_norm):
                layer.forward = partial(_normalise, ops, layer.gamma.flatten())
            elif isinstance(layer, wan.WanUpsample):
                layer.forward = _upsample

    def __call__(self, latent: Tensor) -> Tensor:
        """Return the pixels [3, frames, H, W] of the clip's next latent frames, which are not normalised."""
        (project, decoder), parts = self._layers, []
        for frame in project(latent[None].to(self._dtype)).split(1, 2):
            parts.append(decoder(frame, feat_cache=self._history, feat_idx=[0], first_chunk=self._is_first))
            self._is_first = False
        pixels = torch.cat(parts, 2)
        return (self._wan.unpatchify(pixels, self._patch) if self._patch else pixels)[0].clamp(-1, 1)


def _convolve(weight: Tensor, bias: Tensor, x: Tensor, history: Tensor | None = None) -> Tensor:
    """Convolve causally in time. The sides are padded by the convolution itself, and not in a copy."""
    frames, rows, columns = weight.shape[2:]
    length = x.shape[2] + frames - 1
    if frames > 1 and history is not None:
        # Joined with the channels last, which torch would not infer from a single frame.
        x = torch.cat([history.movedim(1, -1), x.movedim(1, -1)], 1).movedim(-1, 1)
    if x.shape[2] < length:
        x = pad(x, (0, 0, 0, 0, length - x.shape[2], 0))
    return conv3d(x.contiguous(memory_format=torch.channels_last_3d), weight, bias, 1, (0, rows // 2, columns // 2))


def _normalise(ops: Ops, weight: Tensor, x: Tensor) -> Tensor:
    return ops.rms_norm(x.movedim(1, -1), weight, _EPS).movedim(-1, 1)


def _upsample(x: Tensor) -> Tensor:
    """Double both sides of [N, C, H, W] in one copy, which is quicker than `interpolate` with the channels last."""
    pixels = x.movedim(1, -1)[:, :, None, :, None].expand(-1, -1, 2, -1, 2, -1)
    return pixels.reshape(len(x), 2 * x.shape[2], 2 * x.shape[3], -1).movedim(-1, 1)
