"""Fine-tuning of a video VAE, on a reconstruction loss plus the KL divergence of its latents from a unit Gaussian."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models import WanConfig
from twinops.models.hub import PIPELINE_INDEX, absolute, locate
from twinops.models.video.vae import HUNYUAN, HUNYUAN15, build_vae, load_vae
from twinops.models.weights import CONFIG, read_json_object
from twinops.ops import Ops
from twinops.train.language.loading import model_folder
from twinops.train.parallel.parallelize import Materializer, parallelize
from twinops.train.randomness import sample_generator
from twinops.train.recipe import Batch, Capabilities, Objective, Parts, Plan, Preparation, Preview, Resumed
from twinops.train.video.config import VaeConfig, VideoConfig
from twinops.train.video.encoders import TINY, LatentSpace, TinyEncoders
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import BatchOrder, Row, held_out_batches, split_rows, with_repeats
from twinops.train.video.manifest import read_manifest
from twinops.train.video.media import to_frames
from twinops.train.video.recipes.base import ClipRecipe
from twinops.train.video.recipes.entry import prepare_clips
from twinops.train.video.table import LATENT

__all__ = ["VaeRecipe"]


def pixel_inputs(config: VaeConfig, resumed: Path | None = None) -> Inputs:
    """Return the run's clips, prepared with the tiny codec, which is lossless and so keeps the pixels."""
    reader = WanConfig(patch_size=(1, 1, 1))
    as_video = VideoConfig(device=config.device, encoders=TINY, model=reader, data=config.data)
    return Inputs(as_video, captions=False, checkpoint=resumed)


class VaeRecipe(ClipRecipe):
    """Trains a HunyuanVideo VAE. `resumed` is the checkpoint that the run continues."""

    capabilities = Capabilities(sharding=True, compile_ahead=True)
    model: Any

    def __init__(self, config: VaeConfig, resumed: Path | None = None) -> None:
        self.config, self.inputs, self._codec = config, pixel_inputs(config, resumed), TinyEncoders()
        self._start = resumed or (None if config.start_from is None else _vae_folder(config.start_from))
        settings = config.model.for_diffusers() if self._start is None else read_json_object(self._start / CONFIG)
        if (name := settings.get("_class_name")) not in (HUNYUAN, HUNYUAN15):
            raise UsageError(f"{config.start_from} holds a {name}, and this recipe trains {HUNYUAN} or {HUNYUAN15}")
        with torch.device("meta"):
            stated = build_vae(settings, Ops()).config
        self._settings = {"_class_name": name} | {key: x for key, x in stated.items() if not key.startswith("_")}
        time, space = stated.temporal_compression_ratio, stated.spatial_compression_ratio
        self._space = LatentSpace(channels=stated.latent_channels, time=time, space=space, tokens={})

        data = self.inputs.data
        if (read_manifest(data.path) or {}).get("encoders") != TINY:
            raise UsageError(f"{data.path} holds latents, and a VAE trains on pixels: give the clips themselves")
        data.require_widths({LATENT: self._codec.space.channels})
        for row in data.rows:
            self._latent_shape(row)
        self._rows, self._held_out = split_rows(data.rows, config.data.validation_share)
        epoch = with_repeats(self._rows, data, config.data.repeats)
        self._order = BatchOrder(epoch, self._latent_shape, config.batch_size, config.seed)

    def describe(self) -> str:
        source = self.config.data.path or "built-in moving shapes"
        return f"{source}, {len(self.inputs.data.rows):,} clips ({len(self._held_out):,} held out)"

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        vae = build_vae(self._settings, ops) if self._start is None else load_vae(self._start, ops)
        blocks = [*vae.encoder.down_blocks, vae.encoder.mid_block, vae.decoder.mid_block, *vae.decoder.up_blocks]
        if self._mesh.layout.shards_weights:
            weights = vae.state_dict()
            parallelize(torch.nn.Module.to(vae, "meta", torch.float32), self._mesh, blocks, [vae.encoder, vae.decoder])
            with Materializer(vae, self._mesh, device) as materializer:
                for name in list(weights):
                    materializer.load(name, weights.pop(name))
        else:
            torch.nn.Module.to(vae, device, torch.float32)
        self.model, self._device = vae.train(), device
        # Softmax ignores a bias that all keys share.
        key_biases = [name for name, _ in vae.named_parameters() if name.endswith("to_k.bias")]
        objective = Objective("model", vae, self.config.optimizer, may_be_silent=key_biases)
        return Parts([objective], {"model": vae}, blocks)

    def _latent_shape(self, row: Row) -> tuple[int, ...]:
        return self._space.shape_of(self._codec.space.size_of(row.tensors[LATENT][0]), (1, 1, 1))

    def _pixels(self, row: Row) -> Tensor:
        return self._codec.decode_video(self.inputs.data.read(row)[LATENT])

    def batch(self, step: int, samples: range) -> Batch:
        return self._batch(step, list(samples), [self._order.row(sample) for sample in samples])

    def _batch(self, step: int, samples: list[int], rows: list[Row]) -> Batch:
        generators = (sample_generator(self.config.seed, step, sample, "posterior") for sample in samples)
        noise = torch.stack([torch.randn(self._latent_shape(rows[0]), generator=one) for one in generators])
        tensors = {
            "pixels": torch.stack([self._pixels(row) for row in rows]),
            "noise": noise,
            "share": torch.ones(len(rows)),
        }
        return Batch(tensors, weight=len(rows), tokens=noise[:, 0].numel())

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        pixels = tensors["pixels"]
        posterior = self.model.encode(pixels).latent_dist
        mean, log_variance = posterior.mean.float(), posterior.logvar.float()
        error = self.model.decode(mean + (log_variance / 2).exp() * tensors["noise"]).sample.float() - pixels
        reconstruction = (error.abs() if self.config.reconstruction == "l1" else error.square()).flatten(1).sum(1)
        kl = (mean.square() + log_variance.exp() - 1 - log_variance).flatten(1).sum(1) / 2
        return ((reconstruction + self.config.kl_weight * kl) * tensors["share"]).sum() / pixels[0].numel()

    def validation_batches(self, samples: int, batch_size: int) -> Iterator[Batch]:
        return held_out_batches(self._held_out[:samples], self._latent_shape, batch_size, partial(self._batch, 0))

    def previews(self, checked: Callable[[], AbstractContextManager[None]]) -> Iterator[Preview]:
        """Yield a clip beside its reconstruction."""
        row = (self._held_out or self._rows)[0]
        pixels = self._pixels(row)[None].to(self._device)
        with checked():
            again = self.model.decode(self.model.encode(pixels).latent_dist.mode()).sample
        yield Preview(row.id, to_frames(torch.cat([pixels[0], again[0]], -1)), self.inputs.fps)

    def save_extras(self, folder: Path) -> None:
        (folder / CONFIG).write_text(json.dumps(self._settings, indent=2) + "\n", encoding="utf-8")


def defaults(settings: Mapping[str, Any]) -> VaeConfig:
    return VaeConfig()


def plan(config: VaeConfig, resumed: Resumed | None) -> Plan:
    config = replace(config, start_from=config.start_from and absolute(config.start_from))
    return Plan(config, partial(VaeRecipe, config, resumed.checkpoint if resumed else None))


def _vae_folder(place: str) -> Path:
    folder = model_folder(locate(place, [PIPELINE_INDEX, CONFIG, "*vae/*", "diffusion_pytorch_model*.safetensors*"]))
    return folder / "vae" if (folder / PIPELINE_INDEX).is_file() else folder


def prepare(config: VaeConfig, asked: Preparation) -> None:
    prepare_clips(pixel_inputs(config), asked)
