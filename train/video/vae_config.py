"""The settings of a run that trains a VAE."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from twinops.models._settings import Satisfies, Settings, one_of
from twinops.models.video.vae import HUNYUAN, HUNYUAN15
from twinops.train.config import Count, LoopConfig, NonNegative, require
from twinops.train.video.config import ClipConfig, Source

__all__ = ["VaeConfig"]

VAE = "vae"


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
