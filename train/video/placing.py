"""Put frozen transformers' weights where they are stored, one tensor at a time, so that loading keeps to a budget."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from twinops.models import VideoAttention
from twinops.models.video import fp32_layers
from twinops.models.video.base import TransformerConfig
from twinops.models.video.folders import build
from twinops.ops import Ops
from twinops.train.host_memory import require_host_memory
from twinops.train.step import execution
from twinops.train.step.offloading import Offloader
from twinops.train.step.streaming import FrozenWeights, frozen_matrices
from twinops.train.step.transfers import pinned_copy


def autocast_linears(model: nn.Module) -> list[str]:
    """Return the names of the linear layers that autocast runs in the compute dtype."""
    in_fp32 = fp32_layers(model)
    return [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear) and layer not in in_fp32]


def inference_dtypes(config: TransformerConfig, device: torch.device) -> Mapping[str, torch.dtype]:
    with torch.device("meta"):
        model = build(config, Ops(), VideoAttention(kind="vsa"))
    matrices = [f"{name}.weight" for name in autocast_linears(model)]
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
    with torch.device("meta"):
        model = build(config, Ops(), attention).requires_grad_(False)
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
        dtypes, matrices = inference_dtypes(config, self._device), _block_matrices(config, VideoAttention(kind="vsa"))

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
