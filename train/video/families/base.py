"""The interface through which recipes, preparing and sampling use a family of video models."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

from twinops.models.video.base import TextCache, VideoTransformer
from twinops.train.video.config import Size
from twinops.train.video.encoders import TINY, EncoderOptions, Encoders, LatentSpace, PipelineEncoders, TinyEncoders
from twinops.train.video.media import to_pixels
from twinops.train.video.table import FIRST_FRAME, IMAGE, TEXT

GUIDANCE = "embedded_guidance"  # the one condition that is not stored

Conditions = Mapping[str, Tensor]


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

    def first_frame_latent(self, encoders: Encoders, pixels: Tensor, frames: int) -> Tensor:
        """Return the normalised condition for a clip of `frames` that starts with `pixels` [3, 1, H, W]."""
        raise NotImplementedError

    def in_pipeline(self, config: Any, index: Mapping[str, Any]) -> Any:
        """Return a transformer's config, updated by what its pipeline's index says of it."""
        return config

    def pipeline_class(self, config: Any) -> str | None:
        """Return the name of the diffusers pipeline that samples this model, or None for that of its encoders."""
        return None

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
        cached = {"text_cache": text_cache} if text_cache is not None and model.caches_text else {}
        inputs = self.inputs(model.config, noisy, conditions)
        return model(timestep=timestep, sparsity=sparsity, **inputs, **cached).to(noisy.dtype)
