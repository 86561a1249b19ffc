"""Whether the tiny video presets learn: `python -m benchmarks.video.quality overfit CLIP`, `distil`, `tiling CLIP`.

Each trains through the command line, on a CPU in some minutes. The first two exit with 1 if they fall short.
"""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import torch
import typer
from skimage.metrics import structural_similarity

from twinops import models
from twinops.parity import Gate
from twinops.train import resolve
from twinops.train.language.loading import model_folder
from twinops.train.video.clips import moving_shapes
from twinops.train.video.config import Size
from twinops.train.video.encoders import TinyEncoders
from twinops.train.video.generating import generate_clips, sampling_for
from twinops.train.video.media import read_clip, to_pixels
from twinops.train.video.prompts import Prompt
from twinops.train.video.stored import StoredModel

app = typer.Typer(add_completion=False)

CAPTION = "a real clip"
SEEDS, SET = range(24), 6


def twinops(*words):
    subprocess.run([sys.executable, "-m", "twinops", *map(str, words)], check=True)


def ssim(a, b):
    pairs = zip(a.numpy(), b.numpy(), strict=True)
    return np.mean([structural_similarity(x, y, channel_axis=2, data_range=255) for x, y in pairs])


@app.command()
def overfit(clip: Path, preset: str = "wan-tiny", out: Path | None = None):
    """Take one clip through prepare, train and generate. The mp4 must have an SSIM above 0.8 against it."""
    out, data = out or Path(mkdtemp()), resolve(preset).data
    (out / "raw").mkdir(parents=True)
    shutil.copy(clip, out / "raw" / clip.name)
    (out / "raw" / clip.name).with_suffix(".txt").write_text(CAPTION)
    twinops("prepare", preset, "--data", out / "raw", "--out", out / "prepared")
    twinops("train", preset, "--data", out / "prepared", "--out", out / "run", "--set", "logging.every=100")
    image = ["--image", clip] * ("i2v" in preset)
    twinops("generate", "--model", out / "run", "--prompt", CAPTION, "--seed", 1, "--out", out / "sample.mp4", *image)
    score = ssim(*(read_clip(path, data.sizes, data.fps) for path in (clip, out / "sample.mp4")))
    print(f"SSIM {score:.3f}")
    raise typer.Exit(int(score <= 0.8))


def samples(run, changes, seeds):
    """Return samples [sets, SET, values], from 0 to 1. A set has one prompt."""
    stored, cpu = StoredModel.open(str(run)), torch.device("cpu")
    prompts, sampling = (
        [Prompt(clip.caption) for clip in moving_shapes()],
        sampling_for(stored, TinyEncoders(), changes),
    )
    clips = [
        list(generate_clips(stored, TinyEncoders(), prompts, sampling, Gate("reference", cpu), cpu, seed=seed))
        for seed in seeds
    ]
    return torch.stack([torch.stack(one) for one in clips], 1).flatten(2).unflatten(1, (-1, SET)).flatten(0, 1) / 255


def energy_distance(a, b):
    """Return the energy distance of each pair of sets. A blurred mean of the other set does not score well."""

    def within(x):
        return torch.cdist(x, x).sum((1, 2)) / (x.shape[1] * (x.shape[1] - 1))

    return (2 * torch.cdist(a, b).mean((1, 2)) - within(a) - within(b)) / a.shape[-1] ** 0.5


@app.command()
def distil(out: Path | None = None, teacher: Path | None = None, set_: list[str] = typer.Option([], "--set")):  # noqa: B008
    """The student's few-step samples must be nearer to the teacher's than the teacher's own are at as few steps."""
    out = out or Path(mkdtemp())
    if teacher is None:
        twinops("train", "wan-tiny", "--out", teacher := out / "teacher", "--set", "logging.every=100")
    settings = [word for one in ["logging.every=50", *set_] for word in ("--set", one)]
    twinops("train", "wan-dmd-tiny", "--model", teacher, "--out", out / "student", *settings)
    few = sampling_for(StoredModel.open(str(out / "student")), TinyEncoders(), {})
    wanted = samples(teacher, {}, [100 + seed for seed in SEEDS])
    rivals = {
        "teacher": samples(teacher, {}, SEEDS),
        "undistilled, the student's steps": samples(teacher, {"timesteps": list(few.timesteps)}, SEEDS),
        "undistilled, as many of the scheduler's": samples(teacher, {"steps": len(few.timesteps)}, SEEDS),
        "student": samples(out / "student", {}, SEEDS),
    }
    distances = {name: energy_distance(x, wanted) for name, x in rivals.items()}
    for name, distance in distances.items():
        error = (rivals[name] - rivals["teacher"]).square().mean().sqrt()
        spread = distance.std() / len(distance) ** 0.5
        print(f"{name}: energy distance {distance.mean():.4f} +- {spread:.4f}, RMS at the same seed {error:.4f}")
    margins = [distance - distances["student"] for name, distance in distances.items() if "undistilled" in name]
    lead = min(margin.mean() / margin.std() * len(margin) ** 0.5 for margin in margins)
    print(f"the student leads by {lead:.1f} standard errors, and must by 3")
    raise typer.Exit(int(lead < 3))


@app.command()
@torch.no_grad()
def tiling(clip: Path, kind: str = "hunyuan"):
    """Print how far tiling moves the latent of a real clip, for `vae-tiny` after it has trained on that clip."""
    run = Path(mkdtemp()) / "run"
    twinops(
        "train", "vae-tiny", "--data", clip, "--out", run, "--set", f"model.kind={kind}", "--set", "logging.every=100"
    )
    vae, pixels = models.load(model_folder(run)), to_pixels(read_clip(clip, [Size(5, 480, 832)], 8.0))[None]
    whole = vae.encode(pixels).latent_dist.mode()
    ours, theirs = vae.tiled_encode(pixels), type(vae).tiled_encode(vae, pixels)
    for name, moments in (("twinops", ours), ("diffusers", theirs)):
        print(f"{name}: tiled is {(moments.chunk(2, 1)[0] - whole).norm() / whole.norm():.1%} from whole")


if __name__ == "__main__":
    app()
