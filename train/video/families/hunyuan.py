"""HunyuanVideo and HunyuanVideo-1.5. diffusers' pipelines apply each text encoder's template and length."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models import Hunyuan15Config, HunyuanConfig
from twinops.models.video.vae import HUNYUAN, HUNYUAN15
from twinops.models.weights import read_json_object
from twinops.train.reporting.display import Display
from twinops.train.video.config import Size
from twinops.train.video.encoders import EncoderOptions, Encoders, LatentSpace, PipelineEncoders, TinyEncoders
from twinops.train.video.families.base import GUIDANCE, Conditions, Family
from twinops.train.video.table import FIRST_FRAME, IMAGE, LATENT, TEXT, TEXT_2

_SPACE = LatentSpace(channels=16, time=4, space=8, std=(1 / 0.476986,), tokens={TEXT: 256, TEXT_2: 1})
_SPACE_15 = LatentSpace(channels=32, time=4, space=16, std=(1 / 1.03682,), tokens={TEXT: 1000, TEXT_2: 256})


class _TwoTextEncoders(PipelineEncoders):
    published: ClassVar[LatentSpace]
    vae_class: ClassVar[str]
    vae_dtype = torch.float16

    def __init__(self, place: str, options: EncoderOptions) -> None:
        super().__init__(place, options)
        vae, usual = self.vae_settings(self.vae_class), self.published
        self.space = replace(
            usual,
            channels=vae.get("latent_channels", usual.channels),
            time=vae.get("temporal_compression_ratio", usual.time),
            space=vae.get("spatial_compression_ratio", usual.space),
            std=(1 / vae["scaling_factor"],) if "scaling_factor" in vae else usual.std,
        )

    def text_pipeline(self, class_name: str, **others: Any) -> Any:
        parts = {name: self.part(name) for name in ("tokenizer", "tokenizer_2")}
        parts |= {name: self.text_encoder(name) for name in ("text_encoder", "text_encoder_2")}
        kind = getattr(import_extra("diffusers", "the text encoders", "video"), class_name)
        return kind(transformer=None, scheduler=None, **parts, **others)


def _unpadded(states: Tensor, mask: Tensor) -> Tensor:
    return states[0].float().cpu()[mask[0].bool().cpu()]


class _HunyuanEncoders(_TwoTextEncoders):
    published, vae_class = _SPACE, HUNYUAN

    def sampling_defaults(self) -> dict[str, Any]:
        return {"frames": 129, "height": 720, "width": 1280, "fps": 24.0, "guidance": 1.0}

    def encode_text(self, text: str) -> dict[str, Tensor]:
        pipeline = self.text_pipeline("HunyuanVideoPipeline", vae=None)
        with self.running():
            states, pooled, mask = pipeline.encode_prompt(text, device=self.text_device)
        self.note_truncation(text, states := _unpadded(states, mask))
        return {TEXT: states, TEXT_2: pooled.float().cpu()}

    def encode_image(self, frame: Tensor) -> Tensor:
        raise UsageError("HunyuanVideo takes no image")


class _Hunyuan15Encoders(_TwoTextEncoders):
    published, vae_class = _SPACE_15, HUNYUAN15

    def sampling_defaults(self) -> dict[str, Any]:
        guider = read_json_object(path) if (path := self.folder / "guider" / "guider_config.json").is_file() else {}
        plain = {"_class_name": "ClassifierFreeGuidance", "guidance_rescale": 0, "start": 0, "stop": 1}
        if others := [f"{key} = {guider[key]}" for key, usual in plain.items() if guider.get(key, usual) != usual]:
            Display().say(f"twinops guides every step in the plain way, without this guider's {', '.join(others)}")
        # The original formulation counts from the prompt, and ours from the negative prompt.
        guidance = guider.get("guidance_scale", 6.0) + bool(guider.get("use_original_formulation"))
        is_720p = (self.folder / "transformer").is_dir() and self.settings("transformer").get("target_size") == 960
        size = {"height": 720, "width": 1280} if is_720p else {}
        return {"frames": 121, "fps": 24.0, "guidance": guidance if guider.get("enabled", True) else 1.0} | size

    def guider(self, guidance: float) -> Any:
        return import_extra("diffusers", "a pipeline", "video").ClassifierFreeGuidance(guidance_scale=guidance)

    def encode_text(self, text: str) -> dict[str, Tensor]:
        pipeline = self.text_pipeline("HunyuanVideo15Pipeline", vae=self.empty_vae, guider=None)
        with self.running():
            states, mask, glyphs, glyph_mask = pipeline.encode_prompt(
                text, device=self.text_device, dtype=torch.float32
            )
        self.note_truncation(text, states := _unpadded(states, mask))
        return {TEXT: states, TEXT_2: _unpadded(glyphs, glyph_mask)}

    def encode_image(self, frame: Tensor) -> Tensor:
        return self.image_states("feature_extractor", frame).last_hidden_state[0].cpu()


class _TinyPooled(TinyEncoders):
    space = replace(TinyEncoders.space, tokens={**TinyEncoders.space.tokens, TEXT_2: 1})

    def encode_text(self, text: str) -> dict[str, Tensor]:
        words = super().encode_text(text)[TEXT]
        return {TEXT: words, TEXT_2: words.sum(0, keepdim=True) / max(1, len(words)) ** 0.5}


class _TinyGlyphs(TinyEncoders):
    space = replace(TinyEncoders.space, tokens={**TinyEncoders.space.tokens, TEXT_2: 4})

    def encode_text(self, text: str) -> dict[str, Tensor]:
        quoted = " ".join(re.findall('["“](.*?)["”]', text))
        return super().encode_text(text) | {TEXT_2: super().encode_text(quoted)[TEXT]}


def _mask(conditions: Conditions, column: str) -> Tensor:
    text = conditions[column]
    return torch.arange(text.shape[1], device=text.device) < conditions[f"{column}_length"][:, None]


def _text_inputs(conditions: Conditions) -> dict[str, Tensor]:
    return {"encoder_hidden_states": conditions[TEXT], "encoder_attention_mask": _mask(conditions, TEXT)}


def _as_published(scale: Tensor) -> Tensor:
    """Multiply a guidance scale in bf16, so that 6 is 6016. The embedding's fastest waves tell that from 6000."""
    return (1000 * scale.bfloat16()).float()


class Hunyuan(Family):
    config_type = HunyuanConfig
    pretrained, tiny = _HunyuanEncoders, _TinyPooled
    text_columns = (TEXT, TEXT_2)

    def published_space(self) -> LatentSpace:
        return _SPACE

    def guidance_arguments(self, guidance: float, embedded: float) -> dict[str, float]:
        return {"guidance_scale": embedded, "true_cfg_scale": guidance}

    def rounded_guidance(self, config: HunyuanConfig, scale: float) -> float | None:
        given = float(_as_published(torch.tensor(scale)))
        return given if config.guidance_embeds and given != 1000 * scale else None

    def widths(self, config: HunyuanConfig) -> dict[str, int]:
        if config.in_channels != config.out_channels:
            raise UsageError("in_channels is not out_channels: HunyuanVideo's image-to-video models are not supported")
        return {LATENT: config.out_channels, TEXT: config.text_embed_dim, TEXT_2: config.pooled_projection_dim}

    def fitted(self, config: HunyuanConfig, widths: Mapping[str, int], space: LatentSpace) -> HunyuanConfig:
        widths = self.widths(config) | dict(widths)
        config = replace(config, text_embed_dim=widths[TEXT], pooled_projection_dim=widths[TEXT_2])
        return replace(config, in_channels=widths[LATENT], out_channels=widths[LATENT])

    def inputs(self, config: HunyuanConfig, noisy: Tensor, conditions: Conditions) -> dict[str, Tensor]:
        others = {"pooled_projections": conditions[TEXT_2][:, 0], "guidance": _as_published(conditions[GUIDANCE])}
        return {"hidden_states": noisy, **_text_inputs(conditions), **others}


class Hunyuan15(Family):
    config_type = Hunyuan15Config
    pretrained, tiny = _Hunyuan15Encoders, _TinyGlyphs
    text_columns = (TEXT, TEXT_2)

    def published_space(self) -> LatentSpace:
        return _SPACE_15

    def in_pipeline(self, config: Hunyuan15Config, index: Mapping[str, Any]) -> Hunyuan15Config:
        """Set `task_type` by the pipeline's parts, as diffusers does: it never reads that key."""
        return replace(config, task_type="i2v" if "image_encoder" in index else "t2v")

    def pipeline_class(self, config: Hunyuan15Config) -> str:
        return "HunyuanVideo15ImageToVideoPipeline" if self.takes_image(config) else "HunyuanVideo15Pipeline"

    def size_arguments(self, config: Hunyuan15Config, size: Size) -> dict[str, int]:
        # For image-to-video, diffusers takes the sides from the image.
        return {"num_frames": size.frames} if self.takes_image(config) else super().size_arguments(config, size)

    def widths(self, config: Hunyuan15Config) -> dict[str, int]:
        if config.in_channels != 2 * config.out_channels + 1:
            raise UsageError("in_channels must be twice out_channels and one more, for a condition and its mask")
        widths = {LATENT: config.out_channels, TEXT: config.text_embed_dim, TEXT_2: config.text_embed_2_dim}
        image = {IMAGE: config.image_embed_dim, FIRST_FRAME: config.out_channels}
        return widths | image if config.task_type == "i2v" else widths

    def fitted(self, config: Hunyuan15Config, widths: Mapping[str, int], space: LatentSpace) -> Hunyuan15Config:
        widths = {IMAGE: config.image_embed_dim} | self.widths(config) | dict(widths)
        config = replace(
            config, text_embed_dim=widths[TEXT], text_embed_2_dim=widths[TEXT_2], image_embed_dim=widths[IMAGE]
        )
        return replace(config, in_channels=2 * widths[LATENT] + 1, out_channels=widths[LATENT])

    def first_frame_latent(self, encoders: Encoders, pixels: Tensor, frames: int) -> Tensor:
        space = encoders.space
        return pad(space.normalise(encoders.encode_video(pixels)), (0, 0, 0, 0, 0, (frames - 1) // space.time))

    def inputs(self, config: Hunyuan15Config, noisy: Tensor, conditions: Conditions) -> dict[str, Tensor]:
        glyphs = {"encoder_hidden_states_2": conditions[TEXT_2], "encoder_attention_mask_2": _mask(conditions, TEXT_2)}
        inputs, mask = _text_inputs(conditions) | glyphs, torch.zeros_like(noisy[:, :1])
        if config.task_type == "t2v":
            return inputs | {"hidden_states": torch.cat([noisy, torch.zeros_like(noisy), mask], 1)}
        mask[:, :, 0] = 1
        return inputs | {
            "hidden_states": torch.cat([noisy, conditions[FIRST_FRAME], mask], 1),
            "image_embeds": conditions[IMAGE],
        }
