"""The settings of a video run."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from twinops.errors import require_known
from twinops.models import VideoAttention, WanConfig
from twinops.models.video.base import TransformerConfig
from twinops.train.config import LoopConfig, above_zero, at_least, require, within

__all__ = ["VideoConfig"]

MAX_PIXELS = 2**31


def require_timesteps(key: str, timesteps: tuple[float, ...]) -> None:
    falling = all(a > b for a, b in zip((1000.001, *timesteps), (*timesteps, 0), strict=True))
    require(len(timesteps) > 0 and falling, key, "a falling list of numbers, at most 1000 and above 0", list(timesteps))


class Size(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"

    def require_within_limit(self) -> None:
        require(math.prod(self) <= MAX_PIXELS, "a clip", f"at most {MAX_PIXELS:,} pixels in all", str(self))


@dataclass(frozen=True, kw_only=True)
class ClipConfig:
    path: Path | None = None  # None is built-in clips of moving shapes
    frames: int = 81
    height: int = 480
    width: int = 832
    fps: float = 16.0
    buckets: tuple[tuple[int, int, int], ...] = ()  # more sizes, each [frames, height, width]
    latent_frames: int | None = None  # prepared latents are cut to this length
    validation_share: float = 0.0

    def __post_init__(self) -> None:
        for name in ("frames", "height", "width"):
            at_least(1, f"data.{name}", getattr(self, name))
        for bucket in self.buckets:
            require(min(bucket) >= 1, "data.buckets", "sizes of at least 1", list(bucket))
        for size in self.sizes:
            size.require_within_limit()
        require(0.01 <= self.fps <= 1000, "data.fps", "from 0.01 to 1000", self.fps)
        above_zero("data.latent_frames", self.latent_frames)
        share = self.validation_share
        require(0 <= share < 1, "data.validation_share", "at least 0 and below 1", share)

    @property
    def sizes(self) -> list[Size]:
        return list(dict.fromkeys(map(Size._make, [(self.frames, self.height, self.width), *self.buckets])))


@dataclass(frozen=True, kw_only=True)
class FlowConfig:
    shift: float = 3.0
    timesteps: str = "uniform"
    logit_mean: float = 0.0
    logit_std: float = 1.0
    mode_scale: float = 1.29
    caption_dropout: float = 0.1
    embedded_guidance: float = 1.0  # what a model that takes one is told

    def __post_init__(self) -> None:
        above_zero("flow.shift", self.shift)
        at_least(0, "flow.embedded_guidance", self.embedded_guidance)
        require_known("flow.timesteps", self.timesteps, ("uniform", "logit_normal", "mode"))
        require(math.isfinite(self.logit_mean), "flow.logit_mean", "finite", self.logit_mean)
        above_zero("flow.logit_std", self.logit_std)
        require(-1 <= self.mode_scale <= 1.75, "flow.mode_scale", "from -1 to 1.75", self.mode_scale)
        require(0 <= self.caption_dropout <= 1, "flow.caption_dropout", "from 0 to 1", self.caption_dropout)


@dataclass(frozen=True, kw_only=True)
class RampConfig:
    """VSA's sparsity starts at 0 and rises by `rate` every `every` steps, up to `attention.sparsity`."""

    rate: float = 0.0  # 0 starts at the full sparsity
    every: int = 1

    def __post_init__(self) -> None:
        require(0 <= self.rate <= 1, "ramp.rate", "from 0 to 1", self.rate)
        at_least(1, "ramp.every", self.every)

    def sparsity(self, step: int, final: float) -> float:
        # Rounded, since 30 * 0.03 is below 0.9 and would keep one tile more.
        return min(final, round(self.rate * (step // self.every), 12)) if self.rate else final


@dataclass(frozen=True, kw_only=True)
class LoraConfig:
    rank: int = 0  # 0 trains all weights
    alpha: float | None = None  # None is the rank
    targets: tuple[str, ...] = ()  # the ends of layers' names; none means attention's projections and gates

    def __post_init__(self) -> None:
        within(0, 2**14, "lora.rank", self.rank)
        above_zero("lora.alpha", self.alpha)


@dataclass(frozen=True, kw_only=True)
class EmaConfig:
    decay: float = 0.0  # 0 keeps no average
    start_step: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.decay < 1, "ema.decay", "at least 0 and below 1", self.decay)
        at_least(0, "ema.start_step", self.start_step)


@dataclass(frozen=True, kw_only=True)
class DistillConfig:
    timesteps: tuple[float, ...] = (1000.0, 757.0, 522.0)
    warp: bool = False  # whether `timesteps` are still to be shifted
    student_every: int = 5
    guidance: float = 4.5
    min_noise: float = 0.02
    max_noise: float = 0.98
    simulate: bool = True
    teacher: str | None = None  # None is the model that the student starts from
    critic: str | None = None
    critic_lr: float | None = None  # None is the student's

    def __post_init__(self) -> None:
        require_timesteps("distill.timesteps", self.timesteps)
        at_least(1, "distill.student_every", self.student_every)
        at_least(0, "distill.guidance", self.guidance)
        require(0 < self.max_noise <= 1, "distill.max_noise", "above 0 and at most 1", self.max_noise)
        require(0 < self.min_noise <= self.max_noise, "distill.min_noise", "above 0, up to max_noise", self.min_noise)
        at_least(0, "distill.critic_lr", self.critic_lr or 0)


@dataclass(frozen=True, kw_only=True)
class PreviewConfig:
    prompts: Path | None = None  # None takes the data's first samples
    clips: int | None = None  # the most; None is all of `prompts`, or one of the data
    steps: int = 50
    guidance: float = 5.0
    shift: float | None = None  # None is flow.shift
    embedded_guidance: float | None = None  # None is flow.embedded_guidance
    ema: bool = False
    tile_vae: bool = False  # for decoding alone, which shares the device with training

    def __post_init__(self) -> None:
        at_least(0, "sample.clips", self.clips or 0)
        at_least(1, "sample.steps", self.steps)
        at_least(0, "sample.guidance", self.guidance)
        above_zero("sample.shift", self.shift)
        at_least(0, "sample.embedded_guidance", self.embedded_guidance or 0)


@dataclass(frozen=True, kw_only=True)
class VideoConfig(LoopConfig):
    family: str = "wan"
    recipe: str = "flow"
    start_from: str | None = None  # a folder, run or hub name; its sizes replace `model`
    encoders: str | None = None  # "tiny", or a pipeline; None is the model's own, or else the data's
    tile_vae: bool = False
    negative_prompt: str = ""
    model: TransformerConfig = field(default_factory=WanConfig)
    attention: VideoAttention = field(default_factory=VideoAttention)
    ramp: RampConfig = field(default_factory=RampConfig)
    data: ClipConfig = field(default_factory=ClipConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    sample: PreviewConfig = field(default_factory=PreviewConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.family == self.model.family, "family", f"{self.model.family}, as the preset's model is", self.family
        )
        require_known("recipe", self.recipe, ("flow", "dmd"))
        require(self.ema.decay > 0 or not self.sample.ema, "ema.decay", "above 0 when sample.ema is on", self.ema.decay)
        places = {"start_from": self.start_from, "encoders": self.encoders}
        for key, place in (
            places | {f"distill.{key}": getattr(self.distill, key) for key in ("teacher", "critic")}
        ).items():
            require(place != "", key, "a folder or a name", place)

    @property
    def model_parts(self) -> tuple[int, int]:
        return 0, self.model.tensor_parts
