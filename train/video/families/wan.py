"""Wan 2.1 and 2.2: UMT5 text, CLIP images, and a VAE whose latents are normalised by channel."""

import html
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.devices import compute_dtype
from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models import WanConfig
from twinops.models.video import VIDEO_MODELS
from twinops.models.video.single_file import original_layers
from twinops.models.video.vae import StreamingDecoder
from twinops.train.video.encoders import EncoderOptions, Encoders, LatentSpace, PipelineEncoders
from twinops.train.video.families.base import Conditions, Family
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT

_TEXT_TOKENS = 512

# The statistics in the config of TI2V-5B's VAE, for latents that come without it. diffusers has only Wan 2.1's.
# fmt: off
_MEAN_22 = (
    -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891, 0.157,
    -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502, -0.2055, -0.0322,
    0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.123, -0.0313, -0.1649, 0.0117, 0.0723, -0.2839, -0.2083, -0.052,
    0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
)
_STD_22 = (
    0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.499, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901, 0.6885, 0.6165,
    0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659, 0.7069, 0.5338, 0.4889, 0.4917,
    0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944, 0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.06,
    0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
)
# fmt: on


def _space(vae: Mapping[str, Any]) -> LatentSpace:
    if not {"z_dim", "dim_mult", "latents_mean", "latents_std", "temperal_downsample"} <= vae.keys():
        defaults = inspect.signature(import_extra("diffusers", "Wan's latents", "video").AutoencoderKLWan.__init__)
        vae = {name: parameter.default for name, parameter in defaults.parameters.items()} | dict(vae)
    halvings, mean, std = len(vae["dim_mult"]) - 1, tuple(vae["latents_mean"]), tuple(vae["latents_std"])
    # Wan 2.2's VAE folds patches of pixels into channels before it halves them.
    time, space = 2 ** sum(vae["temperal_downsample"][:halvings]), 2**halvings * (vae.get("patch_size") or 1)
    return LatentSpace(channels=vae["z_dim"], time=time, space=space, mean=mean, std=std, tokens={TEXT: _TEXT_TOKENS})


class _WanEncoders(PipelineEncoders):
    def __init__(self, place: str, options: EncoderOptions) -> None:
        super().__init__(place, options)
        self.space = _space(self.vae_settings(VIDEO_MODELS["wan"].vae_class))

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

    def streaming_decoder(self) -> Callable[[Tensor], Tensor]:
        decoder = StreamingDecoder(self._vae(tiled=False), self.gate.ops, compute_dtype(self.device.type))

        def decode(latent: Tensor) -> Tensor:
            with self.running():
                return decoder(latent.to(self.device))

        return decode

    def sampling_defaults(self) -> dict[str, Any]:
        own: dict[str, Any] = {}  # Wan 2.2's, as its authors sample
        if self.index.get("expand_timesteps"):
            own = {"frames": 121, "height": 704, "width": 1280, "fps": 24.0}
        elif self.index.get("boundary_ratio") is not None:
            from_image = self.index.get("_class_name") == "WanImageToVideoPipeline"
            own = {"steps": 40} | ({"guidance": 3.5} if from_image else {"guidance": 4.0, "guidance_2": 3.0})
        is_fastwan = self.index.get("_class_name") == "WanDMDPipeline"  # FastVideo's class holds these, and no file
        few_steps = {"timesteps": [1000.0, 757.0, 522.0], "shift": 8.0, "guidance": 1.0, "guidance_2": None}
        return own | few_steps if is_fastwan else own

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
        return replace(config, expand_timesteps=True) if index.get("expand_timesteps") else config

    def pipeline_settings(self, config: WanConfig) -> dict[str, Any]:
        return {"expand_timesteps": config.expand_timesteps}

    def space_for(self, config: WanConfig) -> LatentSpace:
        if not config.expand_timesteps:
            return self.published_space()
        return _space({"z_dim": len(_MEAN_22), "patch_size": 2, "latents_mean": _MEAN_22, "latents_std": _STD_22})

    def takes_clean_frame(self, config: WanConfig) -> bool:
        return config.expand_timesteps

    def pipeline_class(self, config: WanConfig) -> str:
        return "WanImageToVideoPipeline" if self.takes_image(config) else "WanPipeline"

    def original_layers(self, config: WanConfig) -> dict[str, str]:
        return original_layers(config)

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
