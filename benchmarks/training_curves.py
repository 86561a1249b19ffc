"""Train one model under twinops and under fla in a plain loop, for the same time each, and plot both losses.

    python -m benchmarks.training_curves FOLDER twinops --data corpus
    python -m benchmarks.training_curves FOLDER fla --data corpus
    python -m benchmarks.training_curves FOLDER plot

Both start from the same weights, and get the same packed batches, learning rates, AdamW and clipping. The rate is
constant after the warm-up, so it does not depend on how many steps fit. The clock starts with the process: imports,
twinops' checks and fla's autotuning count. So does compiling, unless a short run of each side has filled the
compilers' caches.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from twinops import models
from twinops.bench.peers import import_fla
from twinops.train import LanguageModelRecipe, TrainConfig, resolve
from twinops.train.optim.schedule import learning_rate
from twinops.train.settings import override, to_table, to_toml

SIDES = "twinops", "fla"
WARMUP_STEPS, SMOOTHING = 100, 20


def set_up(folder: Path, preset: str, data: Path) -> Path:
    """Write the starting weights, once, and the config that both sides read."""
    config, start = resolve(preset), folder.absolute() / "start"
    if not start.exists():
        torch.manual_seed(config.seed)
        models.save(models.GatedDeltaNet(config.model), start)
    changes = {
        "steps": 10**6,
        "start_from": start,
        "data": {"path": data.absolute()},
        "optimizer": {"schedule": "wsd", "warmup_steps": WARMUP_STEPS, "decay_steps": 0},
        "checkpoint": {"every": 0},
        "validation": {"every": 0},
    }
    path, text = folder / "config.toml", to_toml(to_table(override(config, changes)))
    if path.exists() and path.read_text() != text:
        sys.exit(f"{folder} was begun with other settings or data")
    path.write_text(text)
    return path


def fla_loop(config: TrainConfig) -> Iterator[dict[str, float]]:
    import_fla()
    from fla.models import GatedDeltaNetForCausalLM
    from fla.modules import FusedCrossEntropyLoss

    device, settings = "cuda" if torch.cuda.is_available() else "cpu", config.optimizer
    recipe, criterion = LanguageModelRecipe(config), FusedCrossEntropyLoss(inplace_backward=True)
    model = GatedDeltaNetForCausalLM.from_pretrained(config.start_from, dtype=torch.float32).to(device).train()
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=True)
    for step in range(1, config.steps + 1):
        batch = recipe.batch(step, range((step - 1) * config.batch_size, step * config.batch_size))
        ids, labels = (batch.tensors[name].view(1, -1).to(device) for name in ("input_ids", "labels"))
        offsets = batch.tensors["cu_seqlens"].unique().to(device)  # fla takes no empty documents
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            logits = model(input_ids=ids, cu_seqlens=offsets, use_cache=False).logits
            loss = criterion(logits[0], labels[0])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(settings, step, config.steps)
        optimizer.step()
        optimizer.zero_grad()
        yield {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "tokens": batch.tokens}


def timed(words: list[str], run: Path, seconds: float) -> list[dict[str, Any]]:
    """Run a process for `seconds`. Return the rows of its metrics.jsonl, each with the time at which it appeared."""
    no_certificates = {"TWINOPS_CACHE": str(run.absolute().parent / "certificates")}
    metrics, rows, began = run / "metrics.jsonl", list[dict[str, Any]](), time.monotonic()
    with subprocess.Popen([sys.executable, "-u", "-m", *words], env=os.environ | no_certificates) as process:
        try:
            while (now := time.monotonic() - began) < seconds:
                if process.poll() is not None:
                    sys.exit(f"{run.name} ended after {now:.0f} s, with status {process.returncode}")
                lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
                rows += [json.loads(line) | {"at": now} for line in lines[len(rows) :]]
                time.sleep(0.05)
        finally:
            process.kill()
    return rows


def plot(folder: Path) -> None:
    from matplotlib.figure import Figure

    curves = {side: json.loads((folder / f"{side}.json").read_text()) for side in SIDES}
    losses = {side: torch.tensor([row["loss"] for row in rows]) for side, rows in curves.items()}
    shared = min(map(len, losses.values()))
    if not shared:
        sys.exit("one side took no step: give it more --seconds")
    window = min(SMOOTHING, shared)
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for (side, rows), style in zip(curves.items(), ("-", "--"), strict=True):
        mean = losses[side].unfold(0, window, 1).mean(1)
        for axes, key in ((by_step, "step"), (by_time, "at")):
            axes.plot([row[key] for row in rows[window - 1 :]], mean, style, label=side)
        half = rows[(len(rows) - 1) // 2 :]
        pace = 1000 * (half[-1]["at"] - half[0]["at"]) / max(1, len(half) - 1)
        print(
            f"{side}: {len(rows):,} steps, the first after {rows[0]['at']:.0f} s, the later half at {pace:.0f} ms; "
            f"mean loss of {window} steps {mean[shared - window]:.4f} at step {shared:,}, and {mean[-1]:.4f} at the end"
        )
    by_step.set(xlabel="Steps", ylabel=f"Loss, mean of {window} steps")
    by_time.set(xlabel="Seconds from the start of the process", xlim=0)
    by_step.legend(frameon=False)
    figure.savefig(folder / "curves.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=[*SIDES, "plot", "fla-loop"], help="`fla` starts and times `fla-loop`")
    parser.add_argument("--data", type=Path, help="prepared text")
    parser.add_argument("--preset", default="gdn-370m", help="or a TOML file")
    parser.add_argument("--seconds", type=float, default=300)
    given = parser.parse_args()
    folder, side = given.folder, given.part
    if side == "plot":
        plot(folder)
    elif side == "fla-loop":
        (folder / "fla").mkdir()
        with (folder / "fla/metrics.jsonl").open("w") as file:
            for row in fla_loop(resolve(str(folder / "config.toml"))):
                print(json.dumps(row), file=file, flush=True)
    elif given.data is None or (folder / side).exists():
        parser.error(f"{side} needs --data, and a folder in which it has not run")
    else:
        config = set_up(folder, given.preset, given.data)
        words = {
            "twinops": ["twinops", "train", str(config), "--out", str(folder / side)],
            "fla": ["benchmarks.training_curves", str(folder), "fla-loop"],
        }
        (folder / f"{side}.json").write_text(json.dumps(timed(words[side], folder / side, given.seconds)))


if __name__ == "__main__":
    main()
