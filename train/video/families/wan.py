"""Wan 2.1: UMT5 text, CLIP images, and a VAE whose latents are normalised by channel."""

import html
import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models import WanConfig
from twinops.models.video import VIDEO_MODELS
from twinops.train.video.encoders import EncoderOptions, Encoders, LatentSpace, PipelineEncoders
from twinops.train.video.families.base import Conditions, Family
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT

_TEXT_TOKENS = 512


def _space(vae: Mapping[str, Any]) -> LatentSpace:
    if not {"z_dim", "dim_mult", "latents_mean", "latents_std", "temperal_downsample"} <= vae.keys():
        defaults = inspect.signature(import_extra("diffusers", "Wan's latents", "video").AutoencoderKLWan.__init__)
        vae = {name: parameter.default for name, parameter in defaults.parameters.items()} | dict(vae)
    halvings, mean, std = len(vae["dim_mult"]) - 1, tuple(vae["latents_mean"]), tuple(vae["latents_std"])
    # Wan 2.2's VAE folds patches of pixels into channels before it halves them.
    time, space = 2 ** sum(vae["temperal_downsample"][:halvings]), 2**halvings * (vae.get("patch_size") or 1)
    return LatentSpace(channels=vae["z_dim"], time=time, space=space, mean=mean, std=std, tokens={TEXT: _TEXT_TOKENS})


def _is_version_22(index: Mapping[str, Any]) -> bool:
    has_two = index.get("transformer_2") not in (None, [None, None]) or index.get("boundary_ratio") is not None
    return has_two or bool(index.get("expand_timesteps"))


class _WanEncoders(PipelineEncoders):
    def __init__(self, place: str, options: EncoderOptions) -> None:
        super().__init__(place, options)
        if _is_version_22(self.index):
            raise UsageError(f"{place} is a Wan 2.2 pipeline, and twinops has Wan 2.1")
        self.space = _space(self.vae_settings(VIDEO_MODELS["wan"].vae_class))

    @property
    def widths(self) -> dict[str, int]:
        widths = dict.fromkeys((LATENT, FIRST_FRAME), self.space.channels)
        widths[TEXT] = self.width("text_encoder")
        if self.has("image_encoder"):
            widths[IMAGE] = self.width("image_encoder")
        return widths

    def encode_text(self, text: str) -> dict[str, Tensor]:
        mended = import_extra("ftfy", "Wan's text encoder", "video").fix_text(text)
        cleaned = " ".join(html.unescape(html.unescape(mended)).split())
        ids = self.part("tokenizer")(cleaned, max_length=_TEXT_TOKENS, truncation=True, return_tensors="pt").input_ids
        if not ids.numel():
            return {TEXT: torch.zeros(0, self.widths[TEXT])}
        with self.running():
            states = self.text_encoder("text_encoder")(ids.to(self.text_device)).last_hidden_state[0].float().cpu()
        self.note_truncation(text, states)
        return {TEXT: states}

    def sampling_defaults(self) -> dict[str, Any]:
        is_fastwan = self.index.get("_class_name") == "WanDMDPipeline"  # FastVideo's class holds these, and no file
        return {"timesteps": [1000.0, 757.0, 522.0], "shift": 8.0, "guidance": 1.0} if is_fastwan else {}

    def encode_image(self, frame: Tensor) -> Tensor:
        return self.image_states("image_processor", frame).hidden_states[-2][0].cpu()

    def start(self, scheduler: Any, steps: int, device: torch.device) -> None:
        scheduler.set_timesteps(steps, device=device)


class Wan(Family):
    config_type = WanConfig
    pretrained = _WanEncoders

    def published_space(self) -> LatentSpace:
        return _space({})

    def in_pipeline(self, config: WanConfig, index: Mapping[str, Any]) -> WanConfig:
        """Refuse the pipelines whose transformers look like Wan 2.1's, and are run in another way."""
        if _is_version_22(index):
            raise UsageError("this is a Wan 2.2 pipeline, and twinops has Wan 2.1")
        if "Causal" in (name := str(index.get("_class_name"))):
            raise UsageError(f"a {name} makes a clip block by block, which twinops does not do")
        return config

    def pipeline_class(self, config: WanConfig) -> str:
        return "WanImageToVideoPipeline" if self.takes_image(config) else "WanPipeline"

    def guidance_arguments(self, guidance: float, embedded: float) -> dict[str, float]:
        return {"guidance_scale": guidance}

    def widths(self, config: WanConfig) -> dict[str, int]:
        widths = {LATENT: config.out_channels, TEXT: config.text_dim}
        if config.in_channels != config.out_channels:
            if config.in_channels <= 2 * config.out_channels:
                raise UsageError("in_channels must be out_channels, or for image-to-video twice that and a mask's")
            widths[FIRST_FRAME] = config.out_channels
        return widths if config.image_dim is None else widths | {IMAGE: config.image_dim}

    def fitted(self, config: WanConfig, widths: Mapping[str, int], space: LatentSpace) -> WanConfig:
        widths = self.widths(config) | dict(widths)
        channels, image_dim = widths[LATENT], config.image_dim and widths[IMAGE]
        inputs = channels if config.in_channels == config.out_channels else 2 * channels + space.time
        return replace(config, in_channels=inputs, out_channels=channels, text_dim=widths[TEXT], image_dim=image_dim)

    def first_frame_latent(self, encoders: Encoders, pixels: Tensor, frames: int) -> Tensor:
        return encoders.space.normalise(encoders.encode_video(pad(pixels, (0, 0, 0, 0, 0, frames - 1))))

    def inputs(self, config: WanConfig, noisy: Tensor, conditions: Conditions) -> dict[str, Tensor]:
        if config.in_channels != config.out_channels:
            mask = noisy.new_zeros(len(noisy), config.in_channels - 2 * config.out_channels, *noisy.shape[2:])
            mask[:, :, 0] = 1
            noisy = torch.cat([noisy, mask, conditions[FIRST_FRAME]], 1)
        inputs = {"hidden_states": noisy, "encoder_hidden_states": conditions[TEXT]}
        return inputs if config.image_dim is None else inputs | {"encoder_hidden_states_image": conditions[IMAGE]}
