"""Whether training in FP8 follows bf16's loss on real clips: `python -m benchmarks.video.fp8_loss CLIPS OUT`.

CLIPS is a folder of captioned clips. The model has four layers of Wan 1.3B's widths, and starts from scratch on
`wan-tiny`'s encoders, so nothing is downloaded. Both runs get the same weights, batches and noise.
It exits with 1 if the mean losses of any 50 steps are more than 5% apart.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import torch
import typer

DATA = "data.height=64", "data.width=96", "data.windows=40", "data.fps=24"
MODEL = "model.num_attention_heads=12", "model.attention_head_dim=128", "model.ffn_dim=8960", "model.num_layers=4"
RUN = "steps=300", "batch_size=4", "compile=true", "optimizer.lr=2e-4", "ramp.rate=0", "memory_budget=none"
QUIET = "logging.every=1", "validation.every=0"
WINDOW, MOST_APART = 50, 0.05


def command(*words, settings):
    assignments = [word for one in settings for word in ("--set", one)]
    return [sys.executable, "-m", "twinops", *map(str, words), *assignments]


def losses(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return torch.tensor([row["loss"] for row in rows if "loss" in row])


def main(clips: Path, out: Path, assignments: Annotated[list[str] | None, typer.Option("--set")] = None):
    prepared, settings = out / "prepared", [*DATA, *MODEL, *RUN, *QUIET, *(assignments or [])]
    subprocess.run(command("prepare", "wan-tiny", "--data", clips, "--out", prepared, settings=settings), check=True)
    train = command("train", "wan-tiny", "--data", prepared, settings=settings)
    runs = [subprocess.Popen([*train, "--out", out / name, "--precision", name]) for name in ("bf16", "fp8")]
    if any(statuses := [run.wait() for run in runs]):
        sys.exit(f"the runs ended with {statuses}")
    bf16, fp8 = (
        torch.stack([part.mean() for part in losses(out / name).split(WINDOW)]).tolist() for name in ("bf16", "fp8")
    )
    apart = [ours / theirs - 1 for ours, theirs in zip(fp8, bf16, strict=True)]
    for number, row in enumerate(zip(bf16, fp8, apart, strict=True)):
        print("from step {}: bf16 {:.4f}, FP8 {:.4f}, {:+.1%}".format(number * WINDOW + 1, *row))
    raise typer.Exit(int(not all(abs(one) <= MOST_APART for one in apart)))


if __name__ == "__main__":
    typer.run(main)
