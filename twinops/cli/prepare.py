"""`twinops prepare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from twinops.cli import options
from twinops.cli.settings import settings_from
from twinops.errors import UsageError


def prepare(
    data: Annotated[Path, Option(help="Text, JSON Lines, parquet or Arrow; for video, clips or prompts.")],
    out: Annotated[Path, Option(help="A new or empty folder. Unfinished work is taken up where it stopped.")],
    config: Annotated[
        str | None, Argument(metavar="[PRESET or FILE.toml]", help="Use its tokenizer, or its encoders and sizes.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="bytes (the default), a path, or a Hugging Face name.")] = None,
    model: Annotated[str | None, Option(help="The model to encode for.", rich_help_panel=options.VIDEO_PANEL)] = None,
    encoders: options.Encoders = None,
    frames: options.Frames = None,
    height: options.Height = None,
    width: options.Width = None,
    fps: options.Fps = None,
    lengths: options.Lengths = None,
    resolutions: options.Resolutions = None,
    windows: options.Windows = None,
    trigger: options.Trigger = None,
    offload_text_encoder: options.OffloadTextEncoder = False,
    tile_vae: options.TileVae = None,
    device: Annotated[
        str | None, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=options.VIDEO_PANEL)
    ] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
    data_format: options.Format = None,
    text_column: options.TextColumn = None,
) -> None:
    """Tokenise text, or encode clips, once, into a folder for `train --data`."""
    from twinops.train.parallel.ranks import Ranks
    from twinops.train.recipe import Preparation
    from twinops.train.registry import find_recipe
    from twinops.train.settings import to_table

    flags = options.data_flags(encoders, frames, height, width, fps) | {
        **options.sample_flags(lengths, resolutions, windows, trigger),
        "start_from": model,
        "device": device,
        "tile_vae": tile_vae,
        "data.format": data_format,
        "data.text_column": text_column,
    }
    settings = settings_from(config, flags | {"data.path": data, "data.tokenizer": tokenizer}, assignments or [], None)
    if (work := find_recipe(to_table(settings)).prepare) is None:
        raise UsageError(f"the recipe of {config} has nothing to prepare")
    with Ranks.join(settings.parallel.timeout).watched() as ranks:
        asked = Preparation(
            data=data, out=out, ranks=ranks, config_name=config, model=model, offload_text_encoder=offload_text_encoder
        )
        work(settings, asked)
