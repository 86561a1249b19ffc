"""Time and peak memory of encoding one clip with each Hunyuan VAE, beside diffusers: `python -m benchmarks.video.vaes`.

Both sides have the same random weights, in fp16. diffusers' rows show the error where it cannot encode the clip.
"""

import copy
import time
from statistics import median

import diffusers
import torch
import typer

from twinops.models.video.vae import HUNYUAN, HUNYUAN15, use_ops
from twinops.parity import Gate


def measured(vae, clip, repeats):
    """Return the latent, the median seconds, and the peak GiB over what was held before."""
    seconds = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held, began = torch.cuda.memory_allocated(), time.monotonic()
        latent = vae.encode(clip).latent_dist.mode().float().cpu()
        seconds.append(time.monotonic() - began)
    return latent, median(seconds[1:]), (torch.cuda.max_memory_allocated() - held) / 2**30


def main(frames: int = 61, height: int = 480, width: int = 832, repeats: int = 3):
    gate = Gate("fast", "cuda", log=print)
    print(f"{torch.cuda.get_device_name()}, diffusers {diffusers.__version__}")
    torch.manual_seed(0)
    coarse = torch.rand(1, 3, 8, 15, 26, device="cuda") * 2 - 1
    clip = torch.nn.functional.interpolate(coarse, (frames, height, width), mode="trilinear").half()
    for name in (HUNYUAN, HUNYUAN15):
        with torch.device("cuda"):
            theirs = getattr(diffusers, name)().half().eval()
        ours, latents = use_ops(copy.deepcopy(theirs), gate.ops), {}
        for mode in ("whole", "tiled"):
            for side, vae in (("twinops", ours), ("diffusers", theirs)):
                vae.use_tiling = mode == "tiled"
                try:
                    with gate.admitting():
                        latents[side, mode], seconds, peak = measured(vae, clip, repeats)
                except RuntimeError as error:
                    print(f"{name}, {mode}, {side}: {str(error).splitlines()[0][:150]}")
                    continue
                first = latents["twinops", mode]
                difference = (latents[side, mode] - first).norm() / first.norm()
                print(f"{name}, {mode}, {side}: {seconds:.3f} s, {peak:.3f} GiB, {difference:.2%} from twinops")
        whole, tiled = latents["twinops", "whole"], latents["twinops", "tiled"]
        print(f"{name}: tiled is {(tiled - whole).norm() / whole.norm():.1%} from whole")


if __name__ == "__main__":
    typer.run(main)
