"""What several commands take, checks on it, and how a command behaves under torchrun."""

import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from typer import Context, Option
from typer.core import TyperCommand

from twinops import launcher
from twinops.errors import UsageError, require_known
from twinops.terminal import printable, say

Data = Annotated[
    list[Path] | None, Option(help="Raw text or clips, or a folder from `twinops prepare`. Repeat it to mix texts.")
]
Weight = Annotated[list[float] | None, Option(help="One for each --data, in order. By default, their sizes.")]
Tokenizer = Annotated[str | None, Option(help="For raw text: bytes, a path, or a Hugging Face name.")]
Format = Annotated[str | None, Option("--format", help="How to read files whose names do not say, such as jsonl.")]
TextColumn = Annotated[str | None, Option(help="The field or column that holds the text, if it is not `text`.")]
BatchSize = Annotated[int | None, Option(help="Samples in one step.")]
MicroBatchSize = Annotated[int | None, Option(help="The most samples in one forward pass.")]
SequenceLength = Annotated[int | None, Option(help="Tokens in one sample.")]
Seed = Annotated[int | None, Option(help="Decides the initial weights and the order of the data.")]
Optimizer = Annotated[
    str | None, Option(help="adamw, adamw8bit for moments in 8 bits, or muon for the blocks' matrices.")
]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")]


_INPUTS = "--data", "--prompt", "--prompts", "--image", "--lora", "--lora-2", "data.path", "sample.prompts"


class Command(TyperCommand):
    """A command that notices a repeated option, of which its parser would silently keep the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        try:
            _, _, given = self.make_parser(ctx).parse_args(list(args))
            report_repeats("/".join([*one.opts, *one.secondary_opts]) for one in given if not one.multiple)
            return super().parse_args(ctx, args)
        except Exception as error:
            # typer's own refusals quote arguments, which a shell may take from file names.
            if hasattr(error, "message"):
                error.message = printable(error.message)
            raise


def report_repeats(names: Iterable[str]) -> None:
    """Refuse an input that is named twice, since one would be dropped. A later setting overrides, with a note."""
    for name, count in Counter(names).items():
        if count > 1 and name in _INPUTS:
            several = "a folder that holds them all, or links to them" if "data" in name else "a file in --prompts"
            several += ". For a mixture of texts, use data.sources" * (name == "data.path")
            several = "them to `generate`" if "lora" in name else several
            raise UsageError(f"{name} is given {count} times, and takes one value: for several, give {several}")
        if count > 1 and launcher.rank() == 0:
            say(f"note: {name} is given {count} times, and the last one holds", error=True)


def chosen(kind: str, words: Sequence[str] | None, known: Collection[str]) -> list[str]:
    """Return `words` without repeats, or all of `known` if there are none. Refuse an unknown one."""
    for word in words or ():
        require_known(kind, word, known)
    return list(dict.fromkeys(words or known))


def require_writable(flag: str, path: Path | None) -> None:
    """Refuse a path that cannot be written. Call it before the work, so that no result is lost."""
    if path is None:
        return
    if path.is_dir():
        raise UsageError(f"{flag} {path} is a folder: give a file name")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        existed = path.exists()
        path.open("a").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise UsageError(f"{flag} {path} cannot be written: {error.strerror}") from error


VIDEO_PANEL, PARALLEL_PANEL = "Video", "Many ranks"


def video_option(text: str, **settings: Any) -> Any:
    return Option(help=text, rich_help_panel=VIDEO_PANEL, **settings)


Encoders = Annotated[
    str | None, video_option("A diffusers pipeline's folder or name, or tiny. By default, the model's.")
]
Frames = Annotated[int | None, video_option("Frames in a clip.")]
Height = Annotated[int | None, video_option("In pixels.")]
Width = Annotated[int | None, video_option("In pixels.")]
Fps = Annotated[float | None, video_option("Frames a second.")]
Lengths = Annotated[str | None, video_option("More values of --frames, for clips that do not fill it.", metavar="N,N")]
Resolutions = Annotated[
    str | None,
    video_option(
        "Take each clip once for each N, at NxN pixels in its own proportions. 632 is 480x832.", metavar="N,N"
    ),
]
Windows = Annotated[int | None, video_option("Cut up to this many samples from a long clip.")]
Trigger = Annotated[str | None, video_option("Begins each caption, and stands for a missing one.", metavar="WORD")]
Repeats = Annotated[
    list[str] | None, video_option("Take a folder of --data N times an epoch. It may be repeated.", metavar="FOLDER=N")
]
Sparsity = Annotated[float | None, video_option("VSA's share of tiles left out.")]
Attention = Annotated[str | None, video_option("dense, vsa, sliding or causal.")]
OffloadTextEncoder = Annotated[bool, video_option("Run the text encoder on the CPU.")]
FrozenWeights = Annotated[str | None, video_option("bf16, or fp8, which halves the frozen blocks and rounds them.")]
TileVae = Annotated[bool | None, video_option("Run the VAE on overlapping tiles, in less memory.")]
Weights = Annotated[str | None, video_option("plain (the default) or ema. A LoRA is merged.")]
Base = Annotated[str | None, video_option("Where a LoRA's base model is, if it has moved.")]
OtherExpert = Annotated[
    str | None, video_option("For a model with two experts: the run or model that has the other one.")
]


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


def given_in(context: Context, *panels: str) -> dict[str, Any]:
    """Return the command's flags in these panels of its help that are not at their defaults, with their values."""
    flags = {}
    for option in context.command.params:
        value = context.params[str(option.name)]
        if getattr(option, "rich_help_panel", None) in panels and value not in (option.default, (), []):
            flags[(option.secondary_opts if value is False else option.opts)[0]] = value
    return flags


def refuse(options: Mapping[str, Any], meant_for: str) -> None:
    for flag in given(options):
        raise UsageError(f"{flag} is for {meant_for}")


def wants_ema(weights: str | None) -> bool:
    require_known("--weights", weights or "plain", ("plain", "ema"))
    return weights == "ema"


def parallel_option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel=PARALLEL_PANEL)


Replicate = Annotated[int | None, parallel_option("Copies of the weights. By default, the ranks that are left.")]
Shard = Annotated[int | None, parallel_option("Ranks over which FSDP shards each copy.")]
SequenceParallel = Annotated[int | None, parallel_option("Ranks that share each sample's tokens.")]
TensorParallel = Annotated[int | None, parallel_option("Ranks that share each layer of a video transformer.")]
Offload = Annotated[
    bool | None, parallel_option("Keep sharded weights and the optimizer on the CPU.", "--offload/--no-offload")
]

SIZES = tuple(f"parallel.{key}" for key in ("replicate", "shard", "sequence", "tensor"))


def layout_flags(*sizes: int | None, offload: bool | None) -> dict[str, Any]:
    return dict(zip(SIZES, sizes, strict=True)) | {"parallel.offload": offload}


def on_rank_0_alone(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command a no-op on torchrun's other ranks, which would only repeat or overwrite its output."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        # Some clusters set RANK in every shell, where a check that did nothing would seem to pass.
        if not (launcher.rank() and "LOCAL_RANK" in os.environ):
            command(*args, **kwargs)

    return run
