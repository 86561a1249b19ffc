"""The `twinops train` command."""

import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from twinops.cli import options
from twinops.cli.options import video_option
from twinops.cli.settings import settings_from


def train(
    config: Annotated[
        str | None,
        Argument(
            metavar="[PRESET or FILE.toml]",
            help="lm-tiny (the default), gdn-370m, wan-tiny, wan-1.3b and others, or a TOML file.",
        ),
    ] = None,
    data: options.Data = None,
    weight: options.Weight = None,
    validation_data: Annotated[
        list[Path] | None, Option(help="Text with a validation loss of its own. It may be repeated.")
    ] = None,
    tokenizer: options.Tokenizer = None,
    model: Annotated[
        str | None,
        Option(help="Start from this model folder, run, checkpoint or config.json; for video, a hub name or Wan file."),
    ] = None,
    out: Annotated[Path | None, Option(help="The run's folder. By default, a new one under runs/.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
    branch_from: Annotated[
        Path | None, Option(help="Start a new run from this checkpoint's settings, optimizer and place in the data.")
    ] = None,
    steps: Annotated[int | None, Option(help="Optimizer steps in the whole run, with those before a branch.")] = None,
    batch_size: options.BatchSize = None,
    micro_batch_size: options.MicroBatchSize = None,
    sequence_length: options.SequenceLength = None,
    seed: options.Seed = None,
    optimizer: options.Optimizer = None,
    lr: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    schedule: Annotated[str | None, Option(help="cosine, or wsd: warm-up, stable, decay.")] = None,
    warmup_steps: Annotated[int | None, Option(help="By default, a share of the steps.")] = None,
    decay_steps: Annotated[int | None, Option(help="The last steps, in which wsd decays.")] = None,
    ops: Annotated[str | None, Option(help="fast, compiled or reference, with pins: fast,rotary=reference.")] = None,
    device: options.Device = None,
    compile_blocks: Annotated[bool | None, Option("--compile/--no-compile", help="Compile each block.")] = None,
    precision: Annotated[str | None, Option(help="bf16, or fp8 for the blocks' large matmuls.")] = None,
    memory_budget: Annotated[
        str | None,
        Option(metavar="GIB", help="Recompute and offload only what this much forces. By default, what is free."),
    ] = None,
    activation_checkpointing: Annotated[bool | None, Option(help="Recompute each block, to save memory.")] = None,
    checkpoint_every: Annotated[int | None, Option(help="Steps between checkpoints; 0 saves at the end.")] = None,
    validate_every: Annotated[int | None, Option(help="Steps between validations; 0 for none.")] = None,
    on_bad_step: Annotated[str | None, Option(metavar="POLICY", help="stop, skip (the default) or pin.")] = None,
    spike_factor: Annotated[
        float | None, Option(help="A gradient this many times the usual is bad; 0 for none.")
    ] = None,
    audit_every: Annotated[
        int | None, Option(metavar="N", help="Steps between audits of live calls; 0 for none.")
    ] = None,
    wandb: Annotated[str | None, Option(metavar="PROJECT", help="Also log to Weights & Biases.")] = None,
    snapshot_every: Annotated[int | None, Option(help="Steps between snapshots of the weights alone.")] = None,
    encoders: options.Encoders = None,
    frames: options.Frames = None,
    height: options.Height = None,
    width: options.Width = None,
    fps: options.Fps = None,
    lengths: options.Lengths = None,
    resolutions: options.Resolutions = None,
    windows: options.Windows = None,
    trigger: options.Trigger = None,
    repeats: options.Repeats = None,
    tile_vae: options.TileVae = None,
    attention: options.Attention = None,
    sparsity: options.Sparsity = None,
    lora_rank: Annotated[int | None, video_option("Train LoRA factors of this rank; 0 trains all weights.")] = None,
    frozen_weights: options.FrozenWeights = None,
    lora: Annotated[
        str | None, video_option("Go on training this LoRA file or run, over --model.", metavar="FILE")
    ] = None,
    lora_2: Annotated[str | None, video_option("The same, for a low-noise expert.", metavar="FILE")] = None,
    prompts: Annotated[
        Path | None, video_option("For validation clips: a prompt file, or parquet of embeddings.")
    ] = None,
    assignments: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting, such as optimizer.eps=1e-15.")
    ] = None,
    replicate: options.Replicate = None,
    shard: options.Shard = None,
    sequence_parallel: options.SequenceParallel = None,
    tensor_parallel: options.TensorParallel = None,
    offload: options.Offload = None,
    data_format: options.Format = None,
    text_column: options.TextColumn = None,
) -> None:
    """Train a model on ops that have been checked at the run's own shapes."""
    started = time.monotonic()
    from twinops.train import launch
    from twinops.train.config import FREE

    flags = {
        "data.path": data,
        "data.weights": weight,
        "data.validation_sets": validation_data,
        "data.format": data_format,
        "data.text_column": text_column,
        "data.tokenizer": tokenizer,
        "data.sequence_length": sequence_length,
        "start_from": model,
        "branch_from": branch_from,
        "steps": steps,
        "batch_size": batch_size,
        "micro_batch_size": micro_batch_size,
        "seed": seed,
        "optimizer.name": optimizer,
        "optimizer.lr": lr,
        "optimizer.schedule": schedule,
        "optimizer.warmup_steps": warmup_steps,
        "optimizer.decay_steps": decay_steps,
        "ops": ops,
        "device": device,
        "compile": compile_blocks,
        "precision": precision,
        "memory_budget": memory_budget,
        "activation_checkpointing": activation_checkpointing,
        "checkpoint.every": checkpoint_every,
        "validation.every": validate_every,
        "guard.policy": on_bad_step,
        "guard.spike_factor": spike_factor,
        "guard.audit_every": audit_every,
        "logging.wandb_project": wandb,
        "checkpoint.snapshot_every": snapshot_every,
        "attention.kind": attention,
        "attention.sparsity": sparsity,
        "tile_vae": tile_vae,
        "frozen_weights": frozen_weights,
        "lora.rank": lora_rank,
        "lora.start_from": lora,
        "lora.start_from_2": lora_2,
        "sample.prompts": prompts,
        "data.repeats": repeats,
        **options.sample_flags(lengths, resolutions, windows, trigger),
        **options.data_flags(encoders, frames, height, width, fps),
        **options.layout_flags(replicate, shard, sequence_parallel, tensor_parallel, offload=offload),
    }
    settings = settings_from(config, flags, assignments or [], out if resume else None, memory_budget=FREE)
    outcome = launch.train(settings, out, resume=resume, started=started)
    if outcome.stopped_by is not None:
        raise typer.Exit(128 + outcome.stopped_by)
