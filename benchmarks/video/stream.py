"""Frames a second and memory of a causal student that streams, on random weights, with Wan's VAE at full size.

    python -m benchmarks.video.stream [--preset PRESET] [--frames N] [--set KEY=VALUE ...]

It times the blocks past the window, from noise to uint8 frames on the host, and leaves out the text encoder and H.264.
It exits with 1 if memory grows.
"""

import json
import time
from dataclasses import replace
from itertools import islice
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory
from typing import Annotated

import diffusers
import torch
import typer

from twinops.cli.settings import settings_from
from twinops.devices import pick_device
from twinops.models.video.folders import assemble, build
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import FAMILIES
from twinops.train.video.networks import for_inference
from twinops.train.video.noise import TIMESTEPS, shift_sigma
from twinops.train.video.sampling import Request, Sampler, Sampling, decode_blocks
from twinops.train.video.table import TEXT


def random_encoders(folder, config, device, width):
    channels = config.model.out_channels
    with device:
        vae = diffusers.AutoencoderKLWan(width, z_dim=channels, latents_mean=[0] * channels, latents_std=[1] * channels)
    vae.save_pretrained(folder / "vae")
    (folder / "model_index.json").write_text(json.dumps({"vae": ["diffusers", "AutoencoderKLWan"]}))
    return FAMILIES["wan"].encoders(str(folder), EncoderOptions(device, config.ops))


def random_sampler(config, device):
    sampler = Sampler(Gate(config.ops, device), device, config.compile, print)
    with device:
        weights = build(config.model, Ops(), config.attention).state_dict()
    sampler.attach(assemble(config.model, for_inference(config.model, weights, device), sampler.ops, config.attention))
    return sampler


def timed(items, seconds):
    """Yield the items, and note how long each took. Both a block and its frames have been waited for."""
    began = time.perf_counter()
    for item in items:
        seconds.append(time.perf_counter() - began)
        yield item
        began = time.perf_counter()


def peak_gib(device):
    """Return the peak since the last call."""
    if device.type != "cuda":
        return float("nan")
    peak = torch.cuda.max_memory_allocated() / 2**30
    torch.cuda.reset_peak_memory_stats()
    return peak


def main(
    preset: str = "wan-1.3b-self-forcing",
    frames: int = 1005,
    vae_width: int = 96,
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
):
    config = settings_from(preset, {}, ["start_from=none", *(assignments or [])], None)
    device, size, attention = pick_device(config.device), config.data.sizes[0]._replace(frames=frames), config.attention
    timesteps = tuple(TIMESTEPS * shift_sigma(t / TIMESTEPS, config.flow.shift) for t in config.distill.timesteps)
    sampling = Sampling(**size._asdict(), timesteps=timesteps, shift=config.flow.shift, guidance=1.0)
    torch.manual_seed(0)
    request = Request("", {TEXT: torch.randn(120, config.model.text_dim)}, sampling)
    with TemporaryDirectory() as folder:
        encoders = random_encoders(Path(folder), config, device, vae_width)
        blocks = -(-encoders.space.shape_of(size, config.model.patch)[1] // attention.block_frames)
        warm_up = -(-attention.window_frames // attention.block_frames) + 1  # the last of these is compiled
        if blocks < warm_up + 3:
            raise typer.BadParameter(f"{frames} frames are {blocks} blocks, and {warm_up + 3} are needed")
        sampler, sampled, whole = random_sampler(config, device), [], []
        parts = timed(decode_blocks(encoders, timed(sampler.stream(encoders, request, 0), sampled)), whole)
        counts, peaks = zip(*((len(part), peak_gib(device)) for part in islice(parts, blocks - 2)), strict=True)
        reserved = torch.cuda.memory_reserved() / 2**30
        with torch.profiler.profile() as profile:  # the last block but one, since the last is not cached
            next(parts)
        next(parts)
        steady, peak_end = slice(warm_up, blocks - 2), peak_gib(device)
        began = time.perf_counter()
        short = replace(request, sampling=replace(sampling, frames=counts[0] + counts[1]))
        next(decode_blocks(encoders, sampler.stream(encoders, short, 1)))
        latency = time.perf_counter() - began

    order = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
    print(profile.key_averages().table(sort_by=order, row_limit=24, max_name_column_width=60))
    name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{name}: {size}, {len(timesteps)} steps, a window of {attention.window_frames} latent frames")
    print(f"the first {warm_up} blocks, with all checks: {sum(whole[:warm_up]):.1f} s, {max(peaks[:warm_up]):.2f} GiB")
    block, transformer = 1000 * mean(whole[steady]), 1000 * mean(sampled[steady])
    print(f"a block of {counts[-1]} frames: {block:.0f} ms, of which decoding takes {block - transformer:.0f}")
    print(f"{sum(counts[steady]) / sum(whole[steady]):.1f} frames a second; a later clip starts after {latency:.2f} s")
    print(f"peak GiB: {peaks[warm_up]:.3f} at frame {sum(counts[: warm_up + 1])}, {peak_end:.3f} at frame {frames}")
    print(f"the allocator holds {reserved:.2f} GiB at the end of the timed blocks, with the CUDA graph's own memory")
    if max(*peaks[steady], peak_end) > 1.01 * peaks[warm_up]:
        print("FAILED: memory grows")
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
