"""Build a video run's networks, whole or sharded: initial weights, frozen and shared tensors, LoRA, and the EMA.

Frozen weights are put where they are stored one tensor at a time, so that loading keeps to a budget.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from twinops._compat import foreach_lerp_
from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models import VideoAttention
from twinops.models.video import TENSOR_PLAN, VIDEO_MODELS, fp32_layers
from twinops.models.video.base import GATE, TransformerConfig, VideoTransformer
from twinops.models.video.folders import assemble, build
from twinops.models.weights import open_tensors, prefix_errors
from twinops.ops import Ops
from twinops.train.checkpoint.storage import read_record
from twinops.train.host_memory import require_host_memory
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.parallelize import Materializer, TensorSink, init_layer_by_layer, parallelize
from twinops.train.parallel.shards import local
from twinops.train.step import execution
from twinops.train.step.offloading import FrozenWeights, Offloader, frozen_matrices, is_on_host, pinned_copy
from twinops.train.video.adapters import Factors, LoraAdapter
from twinops.train.video.config import EmaConfig, LoraConfig
from twinops.train.video.stored import StoredModel, empty_model

ORIGINS = "origins.json"

_WITH_GATES = VideoAttention(kind="vsa")  # a model then has every layer that it can have
ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", GATE)


def autocast_linears(model: nn.Module) -> list[str]:
    """Return the names of the linear layers that autocast runs in the compute dtype."""
    in_fp32 = fp32_layers(model)
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer not in in_fp32]


def inference_dtypes(config: TransformerConfig, device: torch.device) -> Mapping[str, torch.dtype]:
    matrices = [f"{name}.weight" for name in autocast_linears(empty_model(config, _WITH_GATES))]
    return defaultdict(lambda: torch.float32, dict.fromkeys(matrices, execution.compute_dtype(device.type)))


def fp8_matrices(blocks: Iterable[nn.Module]) -> list[Tensor]:
    """Return the frozen matrices that FP8 storage takes: all but those of layers that compute in fp32."""
    return [
        x
        for block in blocks
        for x in frozen_matrices(block)
        if not any(x is layer.weight for layer in fp32_layers(block))
    ]


@cache
def _block_matrices(config: TransformerConfig, attention: VideoAttention) -> dict[str, tuple[int, bool]]:
    """Return, by name, the size of each matrix in the blocks, and whether FP8 storage takes it."""
    model = empty_model(config, attention).requires_grad_(False)
    matrices, narrow = {x for block in model.layers for x in frozen_matrices(block)}, set(fp8_matrices(model.layers))
    return {name: (x.numel(), x in narrow) for name, x in model.named_parameters() if x in matrices}


def block_bytes(config: TransformerConfig, attention: VideoAttention, device: torch.device, *, fp8: bool) -> int:
    """Return the size in which the matrices of a frozen model's blocks are stored."""
    narrow = 1 if fp8 else execution.compute_dtype(device.type).itemsize
    return sum(count * (narrow if is_narrow else 4) for count, is_narrow in _block_matrices(config, attention).values())


class Placement:
    """Blocks' matrices, of `size` bytes, go to the device until they fill `room`, and then to pinned host memory.

    With `fp8`, those that it takes stay on the host as they are, until `FrozenWeights` rounds them.
    """

    def __init__(self, device: torch.device, size: int = 0, room: float = math.inf, *, fp8: bool = False) -> None:
        if size > room:
            half = " (half as much with --frozen-weights fp8)" * (not fp8)
            require_host_memory(int(size - room), f"keeping the frozen weights that the GPU has no room for{half}")
        self._device, self._room, self._fp8 = device, room, fp8
        self._left = 0 if fp8 and room < math.inf else room
        self.streams = fp8  # whether the blocks need an `Offloader`

    def of(self, config: TransformerConfig) -> Callable[[str, Tensor], Tensor]:
        """Return a function that places a model's tensor by its name, in the dtype that autocast reads."""
        dtypes, matrices = inference_dtypes(config, self._device), _block_matrices(config, _WITH_GATES)

        def place(name: str, x: Tensor) -> Tensor:
            count, is_narrow = matrices.get(name, (0, False))
            if self._fp8 and is_narrow:
                return x.to("cpu", x.dtype if x.is_cpu else dtypes[name])
            self._left -= count * dtypes[name].itemsize
            if not count or self._left >= 0:
                return x.to(self._device, dtypes[name])
            self.streams = True
            return pinned_copy(x, self._device, dtypes[name])

        return place

    def place_all(self, config: TransformerConfig, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the weights in their places. `weights` is emptied."""
        place = self.of(config)
        return {name: place(name, weights.pop(name)) for name in list(weights)}

    def stream_for_sampling(self, blocks: Sequence[nn.Module]) -> FrozenWeights:
        """Make untrained blocks fetch their weights from the host. Call this after compiling them."""
        for block in blocks:
            block.requires_grad_(False)
        weights = FrozenWeights(blocks, self._device, (), fp8_matrices(blocks) if self._fp8 else (), self._room)
        Offloader(blocks, self._device, weights)
        return weights


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a network's initial weights come from."""

    config: TransformerConfig
    attention: VideoAttention
    place: str | None = None
    fingerprint: str | None = None
    is_persistent: bool = False  # False for random weights, and for a run's, since a run drops old checkpoints
    stored: StoredModel | None = None  # None for random weights, and where a checkpoint stands in
    commit: str | None = None  # of a hub name, so that the run outlasts a change on the hub
    expert: str | None = None  # where `place` has two
    boundary: float | None = None

    @classmethod
    def open(cls, place: str, commit: str | None = None, expert: str | None = None) -> "Origin":
        stored = StoredModel.open(place, commit=commit, expert=expert)
        config, attention = stored.description.config, stored.description.attention
        return cls(
            config,
            attention,
            place=stored.place,
            fingerprint=stored.fingerprint,
            is_persistent=not stored.is_checkpoint,
            stored=stored,
            commit=stored.commits.get(stored.place),
            expert=stored.expert,
            boundary=stored.boundary,
        )

    @classmethod
    def resume(cls, checkpoint: Path, role: str, place: str | None, *, frozen: bool) -> "Origin":
        """Return the origin that a checkpoint recorded. `place` is opened only if it is needed, or has changed."""
        record = read_record(checkpoint / ORIGINS, {role: dict})[role]
        commit = record.get("commit") if place == record["place"] else None
        if place != record["place"] or (frozen and record["lasts"]):
            origin = None if place is None else cls.open(place, commit, record.get("expert"))
            if origin is None or origin.fingerprint != record["fingerprint"]:
                raise UsageError(
                    f"--resume cannot change the {role}: {place} does not hold the weights that it began with"
                )
            return origin
        config = VIDEO_MODELS[record["family"]].config_type.from_dict(record["config"])
        attention = VideoAttention.from_dict(record["attention"])
        found = {"commit": commit, "expert": record.get("expert"), "boundary": record.get("boundary")}
        return cls(config, attention, place, record["fingerprint"], is_persistent=record["lasts"], **found)

    def record(self) -> dict[str, Any]:
        model = {"family": self.config.family, "config": self.config.to_dict(), "attention": self.attention.to_dict()}
        return model | self.reference() | {"lasts": self.is_persistent, "boundary": self.boundary}

    def reference(self) -> dict[str, Any]:
        """Return a record that locates these weights and identifies them."""
        found = {"commit": self.commit, "expert": self.expert}
        return {"place": self.place, "fingerprint": self.fingerprint} | {key: x for key, x in found.items() if x}


class Networks:
    """Builds each network as a module tree of its own. Frozen ones share their tensors.

    Switching one tree between LoRA adapters would recompute a checkpointed block with the wrong one, and say nothing.
    """

    def __init__(
        self, ops: Ops, device: torch.device, lora: LoraConfig, mesh: Mesh, placement: Placement | None = None
    ) -> None:
        self._placement = placement or Placement(device)
        self._ops, self._device, self._lora, self._mesh = ops, device, lora, mesh
        self.first_factors: Mapping[str, Factors] = {}  # what a network's LoRA starts from, by the network's name
        self._initial: dict[Origin, dict[str, Tensor]] = {}
        self._frozen: dict[Origin, dict[str, Tensor]] = {}
        self.frozen_to_save: dict[str, dict[str, Tensor]] = {}  # what only a checkpoint can keep, by name

    def trainable(self, name: str, origin: Origin, attention: VideoAttention | None = None) -> VideoTransformer:
        if self._lora.rank:
            return self._with_lora(self.frozen(name, origin, attention), name)
        weights = {
            key: x.to(self._device, torch.float32, copy=True) for key, x in self._initial_weights(origin).items()
        }
        return self._assemble(origin, weights, attention)

    def frozen(self, name: str, origin: Origin, attention: VideoAttention | None = None) -> VideoTransformer:
        """Return a frozen network. On a GPU its matrices are in bf16, to which autocast would round them anyway."""
        if origin not in self._frozen:
            initial = self._initial_weights(origin)  # under LoRA, nothing else needs them
            if origin.stored or not self._lora.rank:  # a LoRA's random ones were placed as they were drawn
                initial = self._placement.place_all(origin.config, initial if self._lora.rank else dict(initial))
            self._frozen[origin] = initial
            if not origin.is_persistent:
                # Mapped from a file they are unaligned, and round unlike a resumed run's.
                for key, x in self._frozen[origin].items() if self._device.type == "cpu" else ():
                    self._frozen[origin][key] = x if is_on_host(x, self._device) else x.clone()
                self.frozen_to_save[name] = self._frozen[origin]
        return self._assemble(origin, self._frozen[origin], attention).requires_grad_(False)

    def _initial_weights(self, origin: Origin) -> dict[str, Tensor]:
        """Return exactly the model's tensors, so that stored and random ones have the same names on a resume."""
        if origin not in self._initial:
            if origin.stored:
                model = self._assemble(origin, origin.stored.weights())
            else:
                if self._device.type == "cpu":
                    count = sum(x.numel() for x in empty_model(origin.config, origin.attention).parameters())
                    require_host_memory(4 * count, f"drawing {count:,} weights")
                model = self._assemble(origin, self._drawn(origin))
            self._initial[origin] = model.state_dict()
        return self._initial[origin]

    def _drawn(self, origin: Origin) -> dict[str, Tensor]:
        """Draw random weights on the device. A LoRA's are placed as they come: in fp32, two experts fill a GPU."""
        weights: dict[str, Tensor] = {}
        place = self._placement.of(origin.config)

        def take(name: str, x: Tensor) -> None:
            weights[name] = place(name, x.detach()) if self._lora.rank else x.detach()

        init_layer_by_layer(partial(build, origin.config, self._ops, origin.attention), self._device, take)
        return weights

    def _assemble(
        self, origin: Origin, weights: Mapping[str, Tensor], attention: VideoAttention | None = None
    ) -> VideoTransformer:
        """Return a model on these tensors, by default with its origin's attention."""
        with prefix_errors(origin.place or "model"):
            model = assemble(origin.config, weights, self._ops, attention or origin.attention)
        model.sequence, model.tensor = self._mesh.sequence, self._mesh.tensor
        return model

    def _with_lora(self, model: VideoTransformer, network: str) -> VideoTransformer:
        peft, settings = import_extra("peft", "LoRA", "video"), self._lora
        from twinops.train.video.lora_layer import LoraLinear

        linear = autocast_linears(model)
        for target in settings.targets:
            if not any(fnmatchcase(f".{name}", f"*.{target}") for name in linear) and target != GATE:
                raise UsageError(f"lora.targets has {target!r}, but no linear layer's name ends so")
        ends = [f"*.{target}" for target in settings.targets or ATTENTION_LAYERS]
        chosen = [name for name in linear if any(fnmatchcase(f".{name}", end) for end in ends)]
        if not chosen:
            raise UsageError(f"lora.targets has only {GATE}, and a model without VSA has no gates")
        config = peft.LoraConfig(r=settings.rank, lora_alpha=settings.alpha or settings.rank, target_modules=chosen)
        peft.inject_adapter_in_model(config, model)
        for name in chosen:
            model.get_submodule(name).__class__ = LoraLinear
        for parameter in trained_weights(model).values():
            parameter.data = parameter.data.to(model.device, torch.float32)  # peft put it beside the layer's matrix
        trained, scale = trained_weights(model), config.lora_alpha / config.r
        for layer, (up, down) in self.first_factors.get(network, {}).items():
            # Any further ranks stay as peft starts them: they add nothing, and can learn.
            trained[f"{layer}.lora_A.weight"].data[: len(down)] = down
            trained[f"{layer}.lora_B.weight"].data[:, : len(down)] = up / scale
        return model


def lora_to_hold(
    lora: LoraConfig, config: TransformerConfig, adapters: Sequence[LoraAdapter], *, gated: bool
) -> LoraConfig:
    """Return `lora` with the rank and the layers of the adapters that a run goes on training."""
    linear = set(autocast_linears(empty_model(config, _WITH_GATES)))
    for one in adapters:
        for name in sorted({*one.offsets, *(one.factors.keys() - linear)}):
            raise UsageError(
                f"{one.place} changes {name}, which is not a layer that a LoRA trains here: it is for `generate` only"
            )
    layers = {layer for one in adapters for layer in one.factors}
    targets = {re.sub(r"\.\d+\.", ".*.", layer, count=1) for layer in layers}
    for pattern in sorted(targets):  # spelled out where the adapters leave some blocks alone
        if not (matched := {name for name in linear if fnmatchcase(name, pattern)}) <= layers:
            targets = targets - {pattern} | matched & layers
    if gated and (not lora.targets or GATE in lora.targets):
        targets.add(GATE)
    rank = max(len(down) for one in adapters for _, down in one.factors.values())
    return replace(lora, rank=rank, targets=tuple(sorted(targets)))


def for_inference(
    config: TransformerConfig, weights: dict[str, Tensor], device: torch.device, *, offload: bool = False
) -> dict[str, Tensor]:
    """Move `weights` to `device`, in the dtypes that a forward pass under autocast reads. `weights` is emptied.

    With `offload`, they take those dtypes and stay on the host.
    """
    dtypes = inference_dtypes(config, device)
    return {name: weights.pop(name).to("cpu" if offload else device, dtypes[name]) for name in list(weights)}


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the trainable parameters. LoRA factors have the names that peft saves them under."""
    return {name.replace(".default.", "."): x for name, x in model.named_parameters() if x.requires_grad}


class EMA:
    """An exponential moving average of the trained weights, which follows them exactly before `start_step`."""

    def __init__(self, model: nn.Module, config: EmaConfig) -> None:
        self._live, self._config = trained_weights(model), config
        self.weights = {name: x.detach().clone() for name, x in self._live.items()}

    @torch.no_grad()
    def update(self, step: int) -> None:
        weight = 1.0 if step <= self._config.start_step else 1 - self._config.decay
        foreach_lerp_(list(map(local, self.weights.values())), list(map(local, self._live.values())), weight)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Swap the EMA into the model, and back out on exit."""
        # Allocated first, since running out of memory within a swap would leave the two mixed.
        scratch = torch.empty_like(max((local(x).flatten() for x in self._live.values()), key=len))
        self._swap(scratch)
        try:
            yield
        finally:
            self._swap(scratch)

    def _swap(self, scratch: Tensor) -> None:
        for name, parameter in self._live.items():  # by value, since FSDP keeps its own reference to the memory
            live, average = local(parameter), local(self.weights[name])
            before = scratch[: live.numel()].view(live.shape).copy_(live)
            live.copy_(average)
            average.copy_(before)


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

    def trainable(self, name: str, origin: Origin, attention: VideoAttention | None = None) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=self._lora.rank > 0, lora=self._lora.rank > 0)

    def frozen(self, name: str, origin: Origin, attention: VideoAttention | None = None) -> VideoTransformer:
        return self._network(name, origin, attention, frozen=True, lora=False)

    def _network(
        self, name: str, origin: Origin, attention: VideoAttention | None, *, frozen: bool, lora: bool
    ) -> VideoTransformer:
        is_saved = frozen and not origin.is_persistent and origin not in self._saved_as
        if is_saved:
            self._saved_as[origin] = name
        stream, meta_state = self._source(origin)
        own = self._assemble(origin, meta_state).state_dict()
        dtypes = inference_dtypes(origin.config, self._device)
        # peft draws its factors beside the base's weights, so these are on the CPU, with one element each.
        placeholders = {
            key: _zeros(x.shape, dtypes[key] if frozen else torch.float32)
            for key, x in self._assemble(origin, own, attention).state_dict().items()
        }
        model = self._assemble(origin, placeholders, attention).requires_grad_(not frozen)
        if lora:
            self._with_lora(model, name)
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
                    materializer.load(names[key], x)
                elif key in kept:
                    kept[key].copy_(x)

            new_gates = {key: x for key, x in placeholders.items() if GATE in key and key not in meta_state}
            _stream((factors | new_gates).items(), take)
            stream(take)
        if is_saved:
            self.frozen_to_save[name] = kept
        return model

    def _source(self, origin: Origin) -> tuple[Callable[[TensorSink], None], dict[str, Tensor]]:
        """Return a function that streams the origin's tensors to a sink, and those tensors on the meta device."""
        if origin.stored is not None:
            meta_state = {key: x.to("meta") for key, x in origin.stored.each_weight()}
            return partial(_stream, origin.stored.each_weight()), meta_state
        make = partial(build, origin.config, self._ops, origin.attention)
        meta_state = empty_model(origin.config, origin.attention).state_dict()
        if self._resumed is not None and origin in self._saved_as:
            saved = open_tensors(self._resumed, self._saved_as[origin])
            return partial(_stream, ((key, x.read()) for key, x in saved.items())), meta_state
        if origin not in self._rng_states:
            self._rng_states[origin] = self._generator.get_state()
            if self._lora.rank:  # its factors must be drawn after the weights, and are needed before them
                init_layer_by_layer(make, self._device, lambda *_: None)
        return partial(self._draw, make, self._rng_states[origin]), meta_state

    def _draw(self, make: Callable[[], VideoTransformer], state: Tensor, take: TensorSink) -> None:
        """Draw an origin's random weights. Each of its networks gets the same, and the generator advances once."""
        now = self._generator.get_state()
        self._generator.set_state(state)
        init_layer_by_layer(make, self._device, take)
        if not now.equal(state):
            self._generator.set_state(now)


def _zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _stream(tensors: Iterable[tuple[str, Tensor]], take: TensorSink) -> None:
    for name, x in tensors:
        take(name, x)
