"""`twinops prepare`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from twinops.cli import video_options as video
from twinops.cli.train import settings_from
from twinops.errors import UsageError

if TYPE_CHECKING:
    from twinops.train import TrainConfig
    from twinops.train.parallel.ranks import Ranks


def prepare(
    data: Annotated[Path, Option(help="Text, JSON Lines or parquet; for a video preset, clips or prompts.")],
    out: Annotated[Path, Option(help="A new or empty folder. Unfinished clips are taken up where they stopped.")],
    config: Annotated[
        str | None, Argument(metavar="[PRESET or FILE.toml]", help="Use its tokenizer, or its encoders and sizes.")
    ] = None,
    tokenizer: Annotated[str | None, Option(help="bytes (the default), a path, or a Hugging Face name.")] = None,
    model: Annotated[str | None, Option(help="The model to encode for.", rich_help_panel=video.PANEL)] = None,
    encoders: video.Encoders = None,
    frames: video.Frames = None,
    height: video.Height = None,
    width: video.Width = None,
    fps: video.Fps = None,
    offload_text_encoder: video.Offload = False,
    tile_vae: video.TileVae = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=video.PANEL)] = None,
    assignments: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting.")] = None,
) -> None:
    """Tokenise text, or encode clips, once, into a folder for `train --data`."""
    from twinops.train import TrainConfig, VaeConfig
    from twinops.train.parallel.ranks import Ranks
    from twinops.train.reporting.display import Display
    from twinops.train.video.inputs import Inputs
    from twinops.train.video.recipes.vae import pixel_inputs

    flags = video.data_flags(encoders, frames, height, width, fps) | {
        "start_from": model,
        "device": device,
        "tile_vae": tile_vae,
    }
    settings = settings_from(config, flags | {"data.path": data, "data.tokenizer": tokenizer}, assignments or [], None)
    with Ranks.join(settings.parallel.timeout).watched() as ranks:
        if isinstance(settings, TrainConfig):
            video.refuse({"--model": model, "--offload-text-encoder": offload_text_encoder or None}, "a video preset")
            return _prepare_text(settings, config, data, out, ranks)
        inputs = (
            pixel_inputs(settings)
            if isinstance(settings, VaeConfig)
            else Inputs(settings, offload=offload_text_encoder)
        )
        done = inputs.prepare(out.expanduser(), ranks)
    earlier, skipped = f", {done.found:,} of them earlier" * bool(done.found), len(done.skipped)
    Display().say(
        f"prepared {done.added + done.found:,} samples{earlier}, in {out}" + f"; skipped {skipped:,}" * bool(skipped)
    )


def _prepare_text(settings: "TrainConfig", name: str | None, data: Path, out: Path, ranks: "Ranks") -> None:
    from twinops.train.language import data as text
    from twinops.train.parallel.ranks import distributed_map

    tokenizer = text.open_tokenizer(settings.data.tokenizer or "bytes")
    with ranks.together(patient=True), distributed_map(tokenizer.encode_pieces, ranks) as encode_each:
        if ranks.is_main:
            corpus = text.prepare(data.expanduser(), out.expanduser(), tokenizer, encode_each=encode_each)
    if not ranks.is_main:
        return
    print(f"prepared {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {out}")
    if name is not None:
        try:
            corpus.require_vocabulary(settings.model.vocab_size)
        except UsageError as error:
            raise UsageError(f"{out} is whole, but does not fit {name}: {error}") from error
