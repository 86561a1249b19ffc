"""Decode a clip with Wan's VAE as its latent frames come. The convolutions are causal, and keep two frames each."""

from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d, pad

from twinops.extras import import_extra
from twinops.ops import Ops

_EPS = 1e-12  # diffusers has a floor on the norm instead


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
