"""Time and memory of video training steps, on random weights and random latents.

    python -m benchmarks.video.steps ours PRESET [--steps N] [--set KEY=VALUE ...]
    python -m benchmarks.video.steps against-diffusers PRESET [--set KEY=VALUE ...]

`ours` exits with 1 if a step is not applied, a gradient's norm is zero, or a parameter has no gradient.
"""

import gc
import json
import math
import time
from pathlib import Path
from statistics import mean, median
from typing import Annotated
from unittest.mock import patch

import torch
import typer

from benchmarks.video.work import CountedWork
from twinops.bench.measure import ceilings
from twinops.bench.video import random_recipe
from twinops.models import VideoAttention
from twinops.train import Trainer
from twinops.train.video import table
from twinops.train.video.families import FAMILIES
from twinops.train.video.inputs import Inputs
from twinops.train.video.networks import Origin, trained_weights
from twinops.train.video.presets import PRESETS

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)

Assignments = Annotated[list[str] | None, typer.Option("--set")]
WARM_UP = 2


def random_origin(inputs, role, place, **_):
    """Return random weights at the size of the published teacher or critic that a preset names."""
    return Origin(next(one.model for one in PRESETS.values() if one.start_from == place), VideoAttention(), place)


def trainer_for(preset, assignments):
    with patch.object(Inputs, "origin", random_origin):
        recipe = random_recipe(preset, assignments or [])
    return Trainer(recipe.config, recipe, log=print)


def measured(step, steps):
    """Return the median seconds and the peak GiB, after the steps that compile."""
    seconds, on_gpu, warm_up = [], torch.cuda.is_available(), min(WARM_UP, steps // 2)
    for number in range(steps):
        if number == warm_up and on_gpu:
            torch.cuda.reset_peak_memory_stats()
        began = time.monotonic()
        step()
        seconds.append(time.monotonic() - began)
    return median(seconds[warm_up:]), torch.cuda.max_memory_allocated() / 2**30 if on_gpu else math.nan


def checked_step(trainer):
    began, result = time.monotonic(), trainer.step()
    figures = "  ".join(f"{key} {value:.4g}" for key, value in result.scalars.items() if not key.endswith("lr"))
    print(f"step {result.step}  {figures}  {result.tokens} tokens  {time.monotonic() - began:.2f} s")
    norms = [value for key, value in result.scalars.items() if key.endswith("grad_norm")]
    if not result.applied or result.silent or not all(0 < norm < math.inf for norm in norms):
        print(f"FAILED: {result.problem or result.silent or 'a gradient is zero'}")
        raise typer.Exit(1)


@app.command()
def ours(preset: str, steps: int = 5, assignments: Assignments = None):
    trainer = trainer_for(preset, [f"steps={steps}", *(assignments or [])])  # ode first makes each step's trajectory
    work = CountedWork(trainer.parts.blocks)
    seconds, peak = measured(lambda: work.timed(lambda: checked_step(trainer)), steps)
    print(f"{preset} {assignments or ''}: {steps} sound steps, {seconds:.3f} s, {peak:.2f} GiB")
    if torch.cuda.is_available() and trainer.config.family == "wan" and not trainer.config.lora.rank:
        flops, seconds = (mean(column) for column in zip(*work.steps[min(WARM_UP, steps // 2) :], strict=True))
        share = flops / seconds / ceilings()["flops"]
        print(
            f"the mean step needs {flops / 1e12:.0f} TFLOP, and takes {seconds:.3f} s: {share:.0%} of the matmul rate"
        )
    print(f"compiled blocks use at most {trainer.compile_check.worst:.0%} of their bound")


def diffusers_step(config, batch, trained):
    """Return diffusers' dense, checkpointed step, with the same batch, precision, LoRA, clipping and fused AdamW."""
    import diffusers
    import peft

    device, family = "cuda" if torch.cuda.is_available() else "cpu", FAMILIES[config.family]
    with torch.device(device):
        model = getattr(diffusers, config.model.class_name).from_config(config.model.to_dict())
    if config.lora.rank:
        layers = {name.partition(".lora_")[0] for name in trained} & dict(model.named_modules()).keys()
        model.requires_grad_(False).to(torch.bfloat16 if device == "cuda" else torch.float32)
        peft.inject_adapter_in_model(peft.LoraConfig(r=config.lora.rank, target_modules=sorted(layers)), model)
        diffusers.training_utils.cast_training_params(model)
    model.enable_gradient_checkpointing()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=config.optimizer.lr, fused=True)

    def step():
        tensors = {name: x.to(device, non_blocking=True) for name, x in batch.tensors.items()}
        clean, noise, level = tensors[table.LATENT], tensors["noise"], tensors["level"]
        inputs = family.inputs(config.model, clean.lerp(noise, level.view(-1, 1, 1, 1, 1)), tensors)
        if config.family == "hunyuan15" and "image_embeds" not in inputs:  # its pipeline always passes these
            inputs["image_embeds"] = clean.new_zeros(len(clean), 729, config.model.image_embed_dim)
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda", cache_enabled=False):
            velocity = model(timestep=1000 * level, **inputs).sample
        loss = (velocity.float() - (noise - clean)).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return step


def release():
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


@app.command()
def against_diffusers(
    preset: str,
    steps: int = 7,
    also_dense: bool = False,
    assignments: Assignments = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", help="Add the figures to this file of `twinops bench`.")
    ] = None,
):
    import diffusers.training_utils

    figures = {}
    for kind in ["vsa"] + ["dense"] * also_dense:
        trainer = trainer_for(preset, [*(assignments or []), f"attention.kind={kind}"])
        figures[f"twinops, {kind}"] = measured(lambda trainer=trainer: checked_step(trainer), steps)
        config, batch, trained = trainer.config, trainer.batches(1)[0], list(trained_weights(trainer.recipe.model))
        del trainer
        release()
    if torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}; {torch.cuda.memory_allocated() / 2**30:.2f} GiB is left over")
    figures[f"diffusers {diffusers.__version__}, dense"] = theirs = measured(
        diffusers_step(config, batch, trained), steps
    )
    for name, (seconds, peak) in figures.items():
        print(f"{name}: {seconds:.3f} s ({theirs[0] / seconds:.2f}x), {peak:.2f} GiB")
    if json_path is not None:
        report, workload = json.loads(json_path.read_text()), f"step-{preset}"
        report["rows"] = [row for row in report["rows"] if row["workload"] != workload]
        for contender, (seconds, peak) in (("twinops", figures["twinops, vsa"]), ("diffusers", theirs)):
            row = {"kernel_ms": None, "wall_ms": 1000 * seconds, "peak_mib": 1024 * peak}
            report["rows"].append({"workload": workload, "contender": contender, **row})
        json_path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    app()
