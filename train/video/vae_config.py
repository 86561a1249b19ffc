"""The settings of a run that trains a VAE."""

from dataclasses import dataclass, field
from typing import Any

from twinops.errors import require_known
from twinops.models.video.vae import HUNYUAN, HUNYUAN15
from twinops.train.config import LoopConfig, at_least, require
from twinops.train.video.config import ClipConfig

__all__ = ["VaeConfig"]

VAE = "vae"


@dataclass(frozen=True, kw_only=True)
class VaeSizes:
    """Of a new VAE. It compresses time by 4, and space by 2 for each level after the first."""

    kind: str = "hunyuan"
    channels: tuple[int, ...] = (128, 256, 512, 512)
    latent_channels: int = 16
    layers_per_block: int = 2
    norm_groups: int = 32  # HunyuanVideo's alone

    def __post_init__(self) -> None:
        require_known("model.kind", self.kind, ("hunyuan", "hunyuan15"))
        levels = (4,) if self.kind == "hunyuan" else (3, 4, 5)
        fits = len(self.channels) in levels and min(self.channels) > 0
        require(fits, "model.channels", f"{' or '.join(map(str, levels))} numbers above 0", list(self.channels))
        for name in ("latent_channels", "layers_per_block", "norm_groups"):
            at_least(1, f"model.{name}", getattr(self, name))

    def for_diffusers(self) -> dict[str, Any]:
        own = {"_class_name": HUNYUAN, "norm_num_groups": self.norm_groups}
        return (own if self.kind == "hunyuan" else {"_class_name": HUNYUAN15}) | {
            "block_out_channels": self.channels,
            "latent_channels": self.latent_channels,
            "layers_per_block": self.layers_per_block,
            "spatial_compression_ratio": 2 ** (len(self.channels) - 1),
        }


@dataclass(frozen=True, kw_only=True)
class VaeConfig(LoopConfig):
    family: str = VAE
    start_from: str | None = None  # a VAE's folder, a pipeline, a run or a hub name, in place of `model`
    reconstruction: str = "l1"
    kl_weight: float = 1e-6
    model: VaeSizes = field(default_factory=VaeSizes)
    data: ClipConfig = field(default_factory=lambda: ClipConfig(frames=17, height=256, width=256))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.family == VAE, "family", f"{VAE}, as the preset is", self.family)
        require(self.start_from != "", "start_from", "a folder or a name", self.start_from)
        require(self.data.latent_frames is None, "data.latent_frames", "none for a VAE", self.data.latent_frames)
        require_known("reconstruction", self.reconstruction, ("l1", "l2"))
        at_least(0, "kl_weight", self.kl_weight)
