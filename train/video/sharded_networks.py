"""A run's networks where the ranks cut the weights between them. No rank ever holds more than a few whole layers."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from twinops.models import VideoAttention
from twinops.models.video import TENSOR_PLAN, fp32_layers
from twinops.models.video.base import GATE, VideoTransformer
from twinops.models.video.folders import build
from twinops.models.weights import open_tensors
from twinops.ops import Ops
from twinops.train.parallel.mesh import Mesh
from twinops.train.parallel.parallelize import Materializer, Take, draw_in_turn, parallelize
from twinops.train.video.config import LoraConfig
from twinops.train.video.networks import Networks, Origin, inference_dtypes


class ShardedNetworks(Networks):
    """They have the same values as `Networks` gives. FSDP owns a network's memory, so frozen ones share none."""

    def __init__(self, ops: Ops, device: torch.device, lora: LoraConfig, mesh: Mesh, resumed: Path | None) -> None:
        super().__init__(ops, device, lora, mesh)
        self._resumed = resumed
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._generators: dict[Origin, Tensor] = {}  # as they were before an origin's random weights were drawn
        self._kept_as: dict[Origin, str] = {}

    def trainable(self, name: str, origin: Origin, attention: VideoAttention) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=self._lora.rank > 0, lora=self._lora.rank > 0)

    def frozen(self, name: str, origin: Origin, attention: VideoAttention) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=True, lora=False)

    def _network(
        self, name: str, origin: Origin, attention: VideoAttention, *, frozen: bool, lora: bool
    ) -> VideoTransformer:
        is_kept = frozen and not origin.lasts and origin not in self._kept_as
        if is_kept:
            self._kept_as[origin] = name
        give, outline = self._source(origin)
        own = self._assemble(origin, outline, origin.attention).state_dict()
        dtypes = inference_dtypes(origin.config, self._device)
        # peft draws its factors beside the base's weights, so these are on the CPU, with one element each.
        hollow = {
            key: _zeros(x.shape, dtypes[key] if frozen else torch.float32)
            for key, x in self._assemble(origin, own, attention).state_dict().items()
        }
        model = self._assemble(origin, hollow, attention).requires_grad_(not frozen)
        if lora:
            self._with_lora(model)
        factors = {key: x.detach() for key, x in model.named_parameters() if lora and x.requires_grad}
        parallelize(model.to("meta"), self._mesh, model.layers, tensor_plan=TENSOR_PLAN, fp32_layers=fp32_layers(model))

        with Materializer(model, self._mesh, self._device) as filling:
            names = {key.replace(".base_layer.", "."): key for key in filling.parameters}
            # A checkpoint keeps all of an origin, even gates that this network leaves out.
            kept = {
                key: filling.parameters[names[key]] if key in names else torch.zeros(x.shape, dtype=dtypes[key])
                for key, x in (own.items() if is_kept else ())
            }

            def take(key: str, x: Tensor) -> None:
                if key in names:
                    filling.take(names[key], x)
                elif key in kept:
                    kept[key].copy_(x)

            new_gates = {key: x for key, x in hollow.items() if GATE in key and key not in outline}
            _give((factors | new_gates).items(), take)
            give(take)
        if is_kept:
            self.passing[name] = kept
        return model

    def _source(self, origin: Origin) -> tuple[Callable[[Take], None], dict[str, Tensor]]:
        """(what hands over the origin's tensors one at a time, the same tensors on the meta device)"""
        if origin.stored is not None:
            outline = {key: x.to("meta") for key, x in origin.stored.each_weight()}
            return partial(_give, origin.stored.each_weight()), outline
        make = partial(build, origin.config, self._ops, origin.attention)
        with torch.device("meta"):
            outline = make().state_dict()
        if self._resumed is not None and origin in self._kept_as:
            saved = open_tensors(self._resumed, self._kept_as[origin])
            return partial(_give, ((key, x.read()) for key, x in saved.items())), outline
        if origin not in self._generators:
            self._generators[origin] = self._generator.get_state()
            if self._lora.rank:  # its factors must be drawn after the weights, and are needed before them
                draw_in_turn(make, self._device, lambda *_: None)
        return partial(self._draw, make, self._generators[origin]), outline

    def _draw(self, make: Callable[[], VideoTransformer], state: Tensor, take: Take) -> None:
        """Each network of one origin gets the same draws, and the generator moves on only once."""
        now = self._generator.get_state()
        self._generator.set_state(state)
        draw_in_turn(make, self._device, take)
        if not now.equal(state):
            self._generator.set_state(now)


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _give(tensors: Iterable[tuple[str, Tensor]], take: Take) -> None:
    for name, x in tensors:
        take(name, x)
