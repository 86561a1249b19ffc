"""A video run under a hard cap on the GPU's memory, stage by stage, and then its step with the cap lifted.

    python -m benchmarks.video.memory PRESET [--cap GIB] [--budget GIB] [--set KEY=VALUE ...]

Weights and latents are random, also those of Wan's text encoder and VAE. Each line has a stage's seconds, its peak of
allocated and of reserved GiB on the GPU, and the host's resident GiB: at its end, and at most so far. It exits with 1
if a step is not applied, an audit does not finish, or a compiled block could not be checked in fp64.
"""

import gc
import re
import resource
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated

import torch
import typer

from twinops.bench.video import random_recipe
from twinops.parity.guard.audit import Auditor
from twinops.train import Trainer
from twinops.train.step.budget import GIB, budget_in_bytes
from twinops.train.video.sampling import Request, Sampling, sample_latent
from twinops.train.video.table import TEXT

ON_GPU = torch.cuda.is_available()
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}


@contextmanager
def stage(name):
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    taken, began = SimpleNamespace(), time.monotonic()
    yield taken
    if ON_GPU:
        torch.cuda.synchronize()
    taken.seconds = time.monotonic() - began
    peaks = (torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()) if ON_GPU else (0, 0)
    now = int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    most = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    figures = "GPU {:5.1f} {:5.1f}  host {:5.1f} {:5.1f}".format(*(size / GIB for size in (*peaks, now, most)))
    print(f"== {name:<32}{taken.seconds:8.2f} s  {figures}", flush=True)


def require(holds, problem):
    if not holds:
        print(f"FAILED: {problem}")
        raise typer.Exit(1)


def set_cap(gib):
    if ON_GPU:
        torch.cuda.set_per_process_memory_fraction(min(1.0, gib * GIB / torch.cuda.mem_get_info()[1]))


@torch.no_grad()
def encode_text():
    from transformers import UMT5Config, UMT5EncoderModel

    with torch.device("meta"):
        model = UMT5EncoderModel(UMT5Config(**UMT5_XXL)).bfloat16().eval()
    for x in model.to_empty(device="cuda").parameters():
        x.normal_(std=0.02)
    model(torch.zeros(1, 512, dtype=torch.int64, device="cuda"))


@torch.no_grad()
def decode(latent):
    from diffusers import AutoencoderKLWan

    with torch.device("cuda"):
        AutoencoderKLWan().decode(latent[None].cuda()).sample.cpu()


def sample(trainer):
    """Take one step of a validation clip. Further steps and guidance repeat its passes."""
    config, recipe = trainer.config, trainer.recipe
    sampling = Sampling(**config.data.sizes[0]._asdict(), timesteps=(1000.0,), shift=1.0, guidance=1.0)
    request = Request("", {TEXT: torch.randn(120, config.model.text_dim)}, sampling)
    with trainer.checked():
        return sample_latent(recipe.model, SimpleNamespace(space=recipe.inputs.space), request, {}, 0)


def timed_step(trainer, name):
    """Time a step. A LoRA's is withheld, so that each plan gets the same one and their numbers can be compared."""
    trainer._planner.arrange()
    withheld = "it is timed" if trainer.config.lora.rank else None
    with stage(name) as taken:
        result = trainer.step(withheld=withheld)
    require(result.problem == withheld, result.problem)
    if withheld:
        trainer.take_back()
    print(f"loss {result.scalars['loss']!r}, gradient norm {result.scalars['grad_norm']!r}")
    return taken.seconds


def main(
    preset: str,
    cap: float = 22,
    budget: Annotated[str | None, typer.Option(help="By default the cap. It may be free.")] = None,
    encoders: Annotated[bool, typer.Option(help="Run Wan 2.1's text encoder and VAE.")] = ON_GPU,
    audit: bool = True,
    uncapped: Annotated[str, typer.Option(help="The budget without the cap: GiB, free or none to skip it.")] = "free",
    assignments: Annotated[list[str] | None, typer.Option("--set")] = None,
):
    lifted = uncapped if uncapped in ("free", "none") else float(uncapped)
    roomy = 0 if lifted == "none" else budget_in_bytes(lifted, torch.device("cuda", 0))
    set_cap(cap)
    if encoders:  # as in a run, it is freed before the transformer is loaded
        with stage("text encoder"):
            encode_text()
        gc.collect()
        torch.cuda.empty_cache()
    with stage("loading"):
        recipe = random_recipe(preset, [f"memory_budget={budget or cap}", *(assignments or [])])
        trainer = Trainer(recipe.config, recipe, log=lambda line: print(line, flush=True))
    with stage("certificates"):
        trainer.admit()
    with stage("plan, block checks, first step"):
        result = trainer.step()
    require(result.applied, result.problem)
    require("stood for the truth" not in str(trainer.compile_check.entries), "a block was not checked in fp64")
    capped, planner = timed_step(trainer, "step, capped"), trainer._planner
    with stage("validation clip: sampling"):
        latent = sample(trainer)
    if encoders:
        with stage("validation clip: decoding"):
            decode(latent)
    if audit:
        auditor = Auditor(print, every=1)
        with stage("audit of every op"):
            finding = auditor.audit(trainer.for_guard(2, micro_batches=1), trainer.gate.certified_ops)
        require(finding is None and not auditor.unfinished, finding or "the audit did not finish")
    if roomy:
        set_cap(float("inf"))
        levels, planner.budget = set(planner.plan), roomy
        planner.choose()
        print(f"memory: {planner.describe()}")
        if not set(planner.plan) <= levels:
            timed_step(trainer, "compiling for that plan")
        print(f"a capped step takes {capped / timed_step(trainer, 'step, uncapped'):.3f} times as long")


if __name__ == "__main__":
    typer.run(main)
