"""Build a video run's networks with sharded weights. No rank ever holds more than a few full layers."""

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
from twinops.train.parallel.parallelize import Materializer, TensorSink, draw_in_turn, parallelize
from twinops.train.video.config import LoraConfig
from twinops.train.video.networks import Networks, Origin, inference_dtypes


class ShardedNetworks(Networks):
    """Builds networks with the values that `Networks` gives. FSDP owns their memory, so frozen ones share none."""

    def __init__(self, ops: Ops, device: torch.device, lora: LoraConfig, mesh: Mesh, resumed: Path | None) -> None:
        super().__init__(ops, device, lora, mesh)
        self._resumed = resumed
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._rng_states: dict[Origin, Tensor] = {}  # as they were before an origin's random weights were drawn
        self._saved_as: dict[Origin, str] = {}

    def trainable(self, name: str, origin: Origin, attention: VideoAttention) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=self._lora.rank > 0, lora=self._lora.rank > 0)

    def frozen(self, name: str, origin: Origin, attention: VideoAttention) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=True, lora=False)

    def _network(
        self, name: str, origin: Origin, attention: VideoAttention, *, frozen: bool, lora: bool
    ) -> VideoTransformer:
        is_saved = frozen and not origin.lasts and origin not in self._saved_as
        if is_saved:
            self._saved_as[origin] = name
        stream, meta_state = self._source(origin)
        own = self._assemble(origin, meta_state, origin.attention).state_dict()
        dtypes = inference_dtypes(origin.config, self._device)
        # peft draws its factors beside the base's weights, so these are on the CPU, with one element each.
        placeholders = {
            key: _zeros(x.shape, dtypes[key] if frozen else torch.float32)
            for key, x in self._assemble(origin, own, attention).state_dict().items()
        }
        model = self._assemble(origin, placeholders, attention).requires_grad_(not frozen)
        if lora:
            self._with_lora(model)
        factors = {key: x.detach() for key, x in model.named_parameters() if lora and x.requires_grad}
        parallelize(model.to("meta"), self._mesh, model.layers, tensor_plan=TENSOR_PLAN, fp32_layers=fp32_layers(model))

        with Materializer(model, self._mesh, self._device) as materializer:
            names = {key.replace(".base_layer.", "."): key for key in materializer.parameters}
            # A checkpoint keeps all of an origin, even gates that this network leaves out.
            kept = {
                key: materializer.parameters[names[key]] if key in names else torch.zeros(x.shape, dtype=dtypes[key])
                for key, x in (own.items() if is_saved else ())
            }

            def take(key: str, x: Tensor) -> None:
                if key in names:
                    materializer.take(names[key], x)
                elif key in kept:
                    kept[key].copy_(x)

            new_gates = {key: x for key, x in placeholders.items() if GATE in key and key not in meta_state}
            _stream((factors | new_gates).items(), take)
            stream(take)
        if is_saved:
            self.passing[name] = kept
        return model

    def _source(self, origin: Origin) -> tuple[Callable[[TensorSink], None], dict[str, Tensor]]:
        """Return a function that streams the origin's tensors to a sink, and those tensors on the meta device."""
        if origin.stored is not None:
            meta_state = {key: x.to("meta") for key, x in origin.stored.each_weight()}
            return partial(_stream, origin.stored.each_weight()), meta_state
        make = partial(build, origin.config, self._ops, origin.attention)
        with torch.device("meta"):
            meta_state = make().state_dict()
        if self._resumed is not None and origin in self._saved_as:
            saved = open_tensors(self._resumed, self._saved_as[origin])
            return partial(_stream, ((key, x.read()) for key, x in saved.items())), meta_state
        if origin not in self._rng_states:
            self._rng_states[origin] = self._generator.get_state()
            if self._lora.rank:  # its factors must be drawn after the weights, and are needed before them
                draw_in_turn(make, self._device, lambda *_: None)
        return partial(self._draw, make, self._rng_states[origin]), meta_state

    def _draw(self, make: Callable[[], VideoTransformer], state: Tensor, take: TensorSink) -> None:
        """Draw an origin's random weights. Each of its networks gets the same, and the generator advances once."""
        now = self._generator.get_state()
        self._generator.set_state(state)
        draw_in_turn(make, self._device, take)
        if not now.equal(state):
            self._generator.set_state(now)


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _stream(tensors: Iterable[tuple[str, Tensor]], take: TensorSink) -> None:
    for name, x in tensors:
        take(name, x)
