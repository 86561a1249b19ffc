"""The settings of a run that trains a video transformer or a VAE."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from twinops.models import VideoAttention, WanConfig
from twinops.models._settings import Satisfies, Settings, one_of
from twinops.models.video.base import TransformerConfig
from twinops.models.video.vae import HUNYUAN, HUNYUAN15
from twinops.train.config import (
    BelowOne,
    Count,
    LoopConfig,
    Natural,
    NonNegative,
    Number,
    Positive,
    Share,
    Switch,
    require,
)
from twinops.train.settings import Mark

__all__ = ["VaeConfig", "VideoConfig"]

VAE = "vae"  # the `family` of a run that trains one
MAX_PIXELS = 2**31

FILE_FORMATS = ("txt", "json", "jsonl", "csv", "tsv", "parquet")
DATA_FORMATS = (*FILE_FORMATS, "video", "catalogue", "prompts")

_FALLING = Satisfies(
    "a falling list of numbers, at most 1000 and above 0",
    lambda steps: len(steps) > 0 and all(a > b for a, b in pairwise((1000.001, *steps, 0))),
)
Timesteps = Annotated[tuple[float, ...], _FALLING]
# The timestep at which a causal model caches a finished block.
ContextNoise = Annotated[Number, Field(ge=0, le=1000, description="from 0 to 1000")]
Fps = Annotated[Number, Field(ge=0.01, le=1000, description="from 0.01 to 1000")]
# A folder, a run or a hub name.
Source = Annotated[str | None, Satisfies("a folder or a name", lambda name: name != ""), Mark.PATH_OR_NAME]
_Buckets = Annotated[tuple[tuple[Count, Count, Count], ...], Field(description="a list of [T, H, W], each at least 1")]
_Counts = Annotated[tuple[Count, ...], Field(description="a list of whole numbers, each at least 1")]
_REPEATS = Satisfies(
    "FOLDER=N for each folder, with N from 1 to 9999",
    lambda entries: all(re.fullmatch(r".+=\s*[1-9][0-9]{0,3}\s*", entry) for entry in entries),
)
_WORDS = Satisfies("a word or a phrase", lambda text: text == "" or (text.isprintable() and not text.isspace()))
_Sigma = Annotated[Number, Field(gt=0, le=1, description="above 0 and at most 1")]


class Size(NamedTuple):
    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.frames}x{self.height}x{self.width}"

    def require_within_limit(self) -> None:
        require(math.prod(self) <= MAX_PIXELS, "a clip", f"at most {MAX_PIXELS:,} pixels in all", str(self))


@dataclass(frozen=True, kw_only=True)
class ClipConfig(Settings, section="data"):
    path: Annotated[Path | None, Mark.MAY_CHANGE] = None  # None is built-in clips of moving shapes
    format: Annotated[Annotated[str, one_of(*DATA_FORMATS)] | None, Mark.MAY_CHANGE] = None  # None goes by the name
    frames: Count = 81
    height: Count = 480
    width: Count = 832
    fps: Fps = 16.0
    buckets: _Buckets = ()  # more sizes
    lengths: _Counts = ()  # more values of `frames`, for clips that do not fill it
    resolutions: _Counts = ()  # in place of heights and widths: a clip is taken once for each, at its square in pixels
    windows: Annotated[Count, Field(le=1000, description="from 1 to 1000")] = 1  # the most that a clip is cut into
    trigger: Annotated[str, _WORDS] = ""  # begins each caption that lacks it
    repeats: Annotated[tuple[str, ...], _REPEATS] = ()  # how often an epoch takes the samples under a folder
    latent_frames: Count | None = None  # prepared latents are truncated to this length
    validation_share: BelowOne = 0.0
    check_encoders: Annotated[Switch, Mark.MAY_CHANGE] = True  # refuse data that other encoders prepared

    def __post_init__(self) -> None:
        super().__post_init__()
        for size in self.sizes:
            size.require_within_limit()
            for side in self.resolutions:
                Size(size.frames, side, side).require_within_limit()

    @property
    def sizes(self) -> list[Size]:
        """The main size, its other lengths and the buckets, without duplicates."""
        main = [(frames, self.height, self.width) for frames in (self.frames, *self.lengths)]
        return list(dict.fromkeys(map(Size._make, [*main, *self.buckets])))


@dataclass(frozen=True, kw_only=True)
class FlowConfig(Settings, section="flow"):
    shift: Positive = 3.0
    timesteps: Annotated[str, one_of("uniform", "logit_normal", "mode")] = "uniform"
    logit_mean: Number = 0.0
    logit_std: Positive = 1.0
    mode_scale: Annotated[Number, Field(ge=-1, le=1.75, description="from -1 to 1.75")] = 1.29
    caption_dropout: Share = 0.1
    precondition_outputs: Switch = False  # the loss is that of the predicted clean clip
    embedded_guidance: NonNegative = 1.0  # the input of a guidance-distilled model
    first_frame: Share = 0.0  # of the samples whose first frame is given without noise, as TI2V takes an image


@dataclass(frozen=True, kw_only=True)
class ExpertConfig(Settings, section="experts"):
    """Two transformers: one for the sigmas from `boundary` up, and one for those below."""

    boundary: _Sigma | None = None  # None is the starting model's, which has none if it is one transformer
    train: Annotated[str, one_of("both", "high", "low")] = "both"


@dataclass(frozen=True, kw_only=True)
class RampConfig(Settings, section="ramp"):
    """VSA's sparsity starts at 0 and rises by `rate` every `every` steps, up to `attention.sparsity`."""

    rate: Share = 0.0  # 0 starts at the full sparsity
    every: Count = 1

    def sparsity(self, step: int, final: float) -> float:
        # Rounded, since 30 * 0.03 is below 0.9 and would keep one tile more.
        return min(final, round(self.rate * (step // self.every), 12)) if self.rate else final


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Settings, section="lora"):
    rank: Annotated[Natural, Field(le=2**14, description="at least 0 and at most 16,384")] = 0  # 0 is no LoRA
    alpha: Positive | None = None  # None is the rank
    targets: tuple[str, ...] = ()  # suffixes of layer names; by default, attention's projections and gates
    # A LoRA file or run to go on training. Its rank and layers replace `rank` and `targets`.
    start_from: Source = None
    start_from_2: Source = None  # a low-noise expert's


@dataclass(frozen=True, kw_only=True)
class EmaConfig(Settings, section="ema"):
    decay: BelowOne = 0.0  # 0 keeps no EMA
    start_step: Natural = 0


@dataclass(frozen=True, kw_only=True)
class DistillConfig(Settings, section="distill"):
    timesteps: Timesteps = (1000.0, 757.0, 522.0)
    warp: Switch = False  # whether flow.shift is applied to `timesteps`
    student_every: Count = 5
    guidance: NonNegative = 4.5
    zero_negative: Switch = False  # the teacher is guided away from no text, in place of the negative prompt
    caption_dropout: Share = 0.0
    min_noise: _Sigma = 0.02
    max_noise: _Sigma = 0.98
    simulate: Switch = True
    teacher: Annotated[Source, Mark.MAY_CHANGE] = None  # None is the model that the student starts from
    critic: Annotated[Source, Mark.MAY_CHANGE] = None
    critic_lr: NonNegative | None = None  # None is the student's
    critic_betas: Annotated[tuple[BelowOne, BelowOne] | None, Field(description="two numbers, from 0 to below 1")] = (
        None
    )
    # Self-Forcing.
    same_step: Switch = True  # whether all blocks of a clip stop at one of `timesteps`, or each draws its own
    context_noise: ContextNoise = 0.0
    first_gradient_frame: Natural = 0  # blocks that start before this latent frame get no gradient
    # Its ODE initialisation.
    teacher_steps: Annotated[Count, Field(le=1000, description="from 1 to 1000")] = 48
    noises_per_prompt: Count = 1  # trajectories of each prompt, of which an epoch takes the next
    trajectories: Annotated[Path | None, Mark.MAY_CHANGE] = None  # where they are kept; None is twinops' cache

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.min_noise <= self.max_noise, "distill.min_noise", "above 0, up to max_noise", self.min_noise)


@dataclass(frozen=True, kw_only=True)
class PreviewConfig(Settings, section="sample"):
    prompts: Path | None = None  # None takes the data's first samples
    clips: Natural | None = None  # an upper bound; None is all of `prompts`, or one sample of the data
    steps: Count = 50
    guidance: NonNegative = 5.0
    guidance_2: NonNegative | None = None  # the low-noise expert's; None is `guidance`
    shift: Positive | None = None  # None is flow.shift
    embedded_guidance: NonNegative | None = None  # None is flow.embedded_guidance
    at_start: Switch = True  # also before the first step, to compare with
    ema: Switch = False
    tile_vae: Switch = False  # only for decoding, which shares the device with training


@dataclass(frozen=True, kw_only=True)
class VideoConfig(LoopConfig):
    family: str = "wan"
    recipe: str = "flow"  # a row of train/registry.py
    start_from: Annotated[Source, Mark.MAY_CHANGE] = None  # the initial weights, whose config replaces `model`
    encoders: Annotated[Source, Mark.MAY_CHANGE] = None  # "tiny" or a pipeline; None is the model's, else the data's
    tile_vae: Annotated[Switch, Mark.MAY_CHANGE] = False
    # How the frozen matrices of the blocks are stored. fp8 rounds them, and so changes what is learned.
    frozen_weights: Annotated[str, one_of("bf16", "fp8"), Mark.MAY_CHANGE] = "bf16"
    negative_prompt: str = ""
    model: TransformerConfig = field(default_factory=WanConfig)
    attention: VideoAttention = field(default_factory=VideoAttention)
    ramp: RampConfig = field(default_factory=RampConfig)
    data: ClipConfig = field(default_factory=ClipConfig)
    flow: FlowConfig = field(default_factory=FlowConfig)
    experts: ExpertConfig = field(default_factory=ExpertConfig)
    distill: DistillConfig = field(default_factory=DistillConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    sample: Annotated[PreviewConfig, Mark.MAY_CHANGE] = field(default_factory=PreviewConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        family = self.model.family
        require(self.family == family, "family", f"{family}, as the preset's model is", self.family)
        require(self.ema.decay > 0 or not self.sample.ema, "ema.decay", "above 0 when sample.ema is on", self.ema.decay)

    @property
    def model_parts(self) -> tuple[int, int]:
        return 0, self.model.tensor_parts


@dataclass(frozen=True, kw_only=True)
class VaeSizes(Settings, section="model"):
    """The architecture of a new VAE. It compresses time by 4, and space by 2 for each level after the first."""

    kind: Annotated[str, one_of("hunyuan", "hunyuan15")] = "hunyuan"
    channels: tuple[int, ...] = (128, 256, 512, 512)
    latent_channels: Count = 16
    layers_per_block: Count = 2
    norm_groups: Count = 32  # only for kind "hunyuan"

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = (4,) if self.kind == "hunyuan" else (3, 4, 5)
        fits = len(self.channels) in levels and min(self.channels) > 0
        require(fits, "model.channels", f"{' or '.join(map(str, levels))} numbers above 0", list(self.channels))

    def for_diffusers(self) -> dict[str, Any]:
        """Return the content of diffusers' config.json."""
        own = {"_class_name": HUNYUAN, "norm_num_groups": self.norm_groups}
        return (own if self.kind == "hunyuan" else {"_class_name": HUNYUAN15}) | {
            "block_out_channels": self.channels,
            "latent_channels": self.latent_channels,
            "layers_per_block": self.layers_per_block,
            "spatial_compression_ratio": 2 ** (len(self.channels) - 1),
        }


@dataclass(frozen=True, kw_only=True)
class VaeConfig(LoopConfig):
    family: Annotated[str, Satisfies(f"{VAE}, as the preset is", lambda family: family == VAE)] = VAE
    start_from: Source = None  # a VAE or a pipeline, whose config replaces `model`
    reconstruction: Annotated[str, one_of("l1", "l2")] = "l1"
    kl_weight: NonNegative = 1e-6
    model: VaeSizes = field(default_factory=VaeSizes)
    data: ClipConfig = field(default_factory=lambda: ClipConfig(frames=17, height=256, width=256))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.data.latent_frames is None, "data.latent_frames", "none for a VAE", self.data.latent_frames)
