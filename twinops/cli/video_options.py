"""The options that several commands take for video."""

from collections.abc import Mapping
from typing import Annotated, Any

from typer import Option

from twinops.errors import UsageError, require_known

PANEL = "Video"


def option(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel=PANEL, **settings)


Encoders = Annotated[str | None, option("A diffusers pipeline's folder or name, or tiny. By default, the model's.")]
Frames = Annotated[int | None, option("Frames in a clip.")]
Height = Annotated[int | None, option("In pixels.")]
Width = Annotated[int | None, option("In pixels.")]
Fps = Annotated[float | None, option("Frames a second.")]
Lengths = Annotated[str | None, option("More values of --frames, for clips that do not fill it.", metavar="N,N")]
Resolutions = Annotated[
    str | None,
    option("Take each clip once for each N, at NxN pixels in its own proportions. 632 is 480x832.", metavar="N,N"),
]
Windows = Annotated[int | None, option("Cut up to this many samples from a long clip.")]
Trigger = Annotated[str | None, option("Begins each caption, and stands for a missing one.", metavar="WORD")]
Repeats = Annotated[
    list[str] | None, option("Take a folder of --data N times an epoch. It may be repeated.", metavar="FOLDER=N")
]
Sparsity = Annotated[float | None, option("VSA's share of tiles left out.")]
Attention = Annotated[str | None, option("dense, vsa, sliding or causal.")]
Offload = Annotated[bool, option("Run the text encoder on the CPU.")]
FrozenWeights = Annotated[str | None, option("bf16, or fp8, which halves the frozen blocks and rounds them.")]
TileVae = Annotated[bool | None, option("Run the VAE on overlapping tiles, in less memory.")]
Weights = Annotated[str | None, option("plain (the default) or ema. A LoRA is merged.")]
Base = Annotated[str | None, option("Where a LoRA's base model is, if it has moved.")]
OtherExpert = Annotated[str | None, option("For a model with two experts: the run or model that has the other one.")]


def data_flags(
    encoders: str | None, frames: int | None, height: int | None, width: int | None, fps: float | None
) -> dict[str, Any]:
    return {"encoders": encoders, "data.frames": frames, "data.height": height, "data.width": width, "data.fps": fps}


def sample_flags(
    lengths: str | None, resolutions: str | None, windows: int | None, trigger: str | None
) -> dict[str, Any]:
    """Return the settings that say which samples a clip gives."""
    lists = given({"data.lengths": lengths, "data.resolutions": resolutions})
    return {key: text.split(",") for key, text in lists.items()} | {"data.windows": windows, "data.trigger": trigger}


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def refuse(options: Mapping[str, Any], meant_for: str) -> None:
    for flag in given(options):
        raise UsageError(f"{flag} is for {meant_for}")


def wants_ema(weights: str | None) -> bool:
    require_known("--weights", weights or "plain", ("plain", "ema"))
    return weights == "ema"
