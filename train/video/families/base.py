"""The interface through which recipes, preparing and sampling use a family of video models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from twinops.models.video.base import TextCache, VideoTransformer
from twinops.train.video.config import Size
from twinops.train.video.encoders import TINY, EncoderOptions, Encoders, LatentSpace, PipelineEncoders, TinyEncoders
from twinops.train.video.media import to_pixels
from twinops.train.video.table import FIRST_FRAME, IMAGE, TEXT

# The conditions that are not stored.
GUIDANCE = "embedded_guidance"
CLEAN_FRAME = "clean_frame"  # [B, C, 1, H, W]: a normalised latent frame, which takes the place of the first
HAS_CLEAN_FRAME = "has_clean_frame"  # [B]: for which samples it does

Conditions = Mapping[str, Tensor]


def clean_frames(x: Tensor, conditions: Conditions) -> Tensor:
    """Return which frames of `x` are given without noise, as [B, 1, T, 1, 1]."""
    is_first = torch.arange(x.shape[2], device=x.device) == 0
    return (conditions[HAS_CLEAN_FRAME][:, None] & is_first)[:, None, :, None, None]


def with_clean_frame(x: Tensor, conditions: Conditions) -> Tensor:
    return conditions[CLEAN_FRAME].where(clean_frames(x, conditions), x) if CLEAN_FRAME in conditions else x


def starting_from(latent: Tensor, given: bool = True) -> dict[str, Tensor]:
    """Return the conditions of one sample that starts as `latent` does. Wan's VAE encodes a first frame by itself."""
    return {CLEAN_FRAME: latent[:, :1], HAS_CLEAN_FRAME: torch.tensor(given)}


def sample_mean(x: Tensor, conditions: Conditions) -> Tensor:
    """Return the mean of each sample, over the frames that the model makes."""
    if CLEAN_FRAME not in conditions:
        return x.flatten(1).mean(1)
    given = clean_frames(x, conditions)
    return x.masked_fill(given, 0).flatten(1).mean(1) / (1 - given.flatten(1).to(x.dtype).mean(1))


class Family(ABC):
    """Maps a transformer's config to the columns that it reads, its forward arguments and its encoders."""

    config_type: ClassVar[Any]
    pretrained: ClassVar[type[PipelineEncoders]]
    tiny: ClassVar[type[TinyEncoders]] = TinyEncoders
    text_columns: ClassVar[tuple[str, ...]] = (TEXT,)

    @abstractmethod
    def published_space(self) -> LatentSpace:
        """Return the published VAE's latent space, for prepared latents that come with no encoders."""

    @abstractmethod
    def widths(self, config: Any) -> dict[str, int]:
        """Return the columns that a model reads, and the width of each."""

    @abstractmethod
    def fitted(self, config: Any, widths: Mapping[str, int], space: LatentSpace) -> Any:
        """Return the config of a new model, changed to read columns of these widths."""

    @abstractmethod
    def inputs(self, config: Any, noisy: Tensor, conditions: Conditions) -> dict[str, Tensor]:
        """Return the transformer's arguments, except for the timestep."""

    def space_for(self, config: Any) -> LatentSpace:
        """Return the published latent space of this model, in a family that has several."""
        return self.published_space()

    def takes_clean_frame(self, config: Any) -> bool:
        """Return whether an image, if there is one, takes the place of the first latent frame."""
        return False

    def pipeline_settings(self, config: Any) -> dict[str, Any]:
        """Return the keys of a pipeline's index that `in_pipeline` reads."""
        return {}

    def first_frame_latent(self, encoders: Encoders, pixels: Tensor, frames: int) -> Tensor:
        """Return the normalised condition for a clip of `frames` that starts with `pixels` [3, 1, H, W]."""
        raise NotImplementedError

    def in_pipeline(self, config: Any, index: Mapping[str, Any]) -> Any:
        """Return a transformer's config, updated by what its pipeline's index says of it."""
        return config

    def pipeline_class(self, config: Any) -> str | None:
        """Return the name of the diffusers pipeline that samples this model, or None for that of its encoders."""
        return None

    def original_layers(self, config: Any) -> dict[str, str]:
        """Return the authors' name of each layer by diffusers' name, if ComfyUI's and kohya's LoRA files use those."""
        return {}

    def guidance_arguments(self, guidance: float, embedded: float) -> dict[str, float]:
        """Return the arguments that make that pipeline guide so."""
        return {}

    def size_arguments(self, config: Any, size: Size) -> dict[str, int]:
        """Return the arguments that make that pipeline's clips this large."""
        return {"num_frames": size.frames, "height": size.height, "width": size.width}

    def rounded_guidance(self, config: Any, scale: float) -> float | None:
        """Return what the model is given for an embedded guidance, if that is not 1000 times it."""
        return None

    def encoders(self, place: str, options: EncoderOptions) -> Encoders:
        return self.tiny() if place == TINY else self.pretrained(place, options)

    def encode_image(self, config: Any, encoders: Encoders, frame: Tensor, frames: int) -> dict[str, Tensor]:
        """Return the columns that a model reads about a clip's first frame, which is uint8 [H, W, 3]."""
        columns, tensors = self.widths(config), {}
        if IMAGE in columns:
            tensors[IMAGE] = encoders.encode_image(frame)
        if FIRST_FRAME in columns:
            tensors[FIRST_FRAME] = self.first_frame_latent(encoders, to_pixels(frame[None]), frames)
        return tensors

    def takes_image(self, config: Any) -> bool:
        return not {IMAGE, FIRST_FRAME}.isdisjoint(self.widths(config))

    def velocity(
        self,
        model: VideoTransformer,
        noisy: Tensor,
        timestep: Tensor,
        conditions: Conditions,
        sparsity: Tensor | None = None,
        text_cache: TextCache | None = None,
    ) -> Tensor:
        if CLEAN_FRAME in conditions:
            timestep = timestep.view(len(noisy), -1).where(~clean_frames(noisy, conditions).flatten(1), 0)
            noisy = with_clean_frame(noisy, conditions)
        cached = {"text_cache": text_cache} if text_cache is not None and model.caches_text else {}
        inputs = self.inputs(model.config, noisy, conditions)
        return model(timestep=timestep, sparsity=sparsity, **inputs, **cached).to(noisy.dtype)
