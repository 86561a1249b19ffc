"""Assign ranks to each kind of parallelism, and build their groups. Suggest flags where the settings cannot work."""

from dataclasses import dataclass, replace
from functools import cache
from math import gcd, lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from twinops.errors import UsageError
from twinops.models.groups import ALONE as GROUP_OF_ONE
from twinops.models.groups import Group
from twinops.train.config import LoopConfig, ParallelConfig
from twinops.train.parallel.ranks import ALONE, PATIENT_TIMEOUT, Ranks, start_process_group

FLAGS = {
    "replicate": "--replicate",
    "shard": "--shard",
    "sequence": "--sequence-parallel",
    "tensor": "--tensor-parallel",
}

REPLICATE, SHARD, TENSOR = "replicate", "shard", "tensor"


@dataclass(frozen=True)
class Layout:
    """The sizes of the mesh (replicate, shard, tensor). Sequence groups are neighbours along the first two axes."""

    replicate: int = 1
    shard: int = 1
    sequence: int = 1
    tensor: int = 1
    fsdp: bool = False
    offload: bool = False

    @classmethod
    def of(cls, config: LoopConfig, world: int) -> "Layout":
        if problem := _problem(config, world):
            raise UsageError(f"{problem}. This would work: {_suggest_flags(config, world)}")
        wanted, shard = config.parallel, config.parallel.shard or 1
        replicate = world // (shard * wanted.tensor)
        return cls(replicate, shard, wanted.sequence, wanted.tensor, wanted.fsdp, wanted.offload)

    @property
    def world(self) -> int:
        return self.replicate * self.shard * self.tensor

    @property
    def data_groups(self) -> int:
        """The number of data-parallel groups, each of which has samples of its own."""
        return self.replicate * self.shard // self.sequence

    @property
    def shards_weights(self) -> bool:
        return self.fsdp or self.tensor > 1

    def __str__(self) -> str:
        sizes = [f"replicate {self.replicate}", *[f"shard {self.shard}"] * self.fsdp]
        sizes += [f"tensor {self.tensor}"] * (self.tensor > 1)
        notes = [f"each sequence over {self.sequence}"] * (self.sequence > 1) + ["offloaded to the CPU"] * self.offload
        return ", ".join([" x ".join(sizes), *notes])


def min_world_size(wanted: ParallelConfig) -> int:
    """Return the smallest world size on which `wanted` can run."""
    data_ranks = (wanted.replicate or 1) * (wanted.shard or 1)
    return wanted.tensor * (data_ranks if wanted.replicate else lcm(data_ranks, wanted.sequence))


def fit_layout(config: LoopConfig, world: int) -> ParallelConfig:
    """Return the config's layout if it works on `world` ranks, and otherwise the nearest one that does."""
    if _problem(config, world) is None:
        return config.parallel
    wanted, (most_sequence, most_tensor) = config.parallel, config.model_parts
    tensor = gcd(wanted.tensor, world, most_tensor)
    data_ranks = world // tensor
    sizes = [size for size in range(1, data_ranks + 1) if data_ranks % size == 0]
    sequences = [size for size in sizes if most_sequence % size == 0]
    fitting = [size for size in sequences if config.batch_size % (data_ranks // size) == 0] or sequences
    shard = _at_least(wanted.shard, sizes) if wanted.shard and data_ranks > 1 else None
    return replace(wanted, replicate=None, shard=shard, sequence=_at_least(wanted.sequence, fitting), tensor=tensor)


def _at_least(wanted: int, sizes: list[int]) -> int:
    """Return the first of `sizes` from `wanted` up, or the last. A smaller one would need more memory on each rank."""
    return next((size for size in sizes if size >= wanted), sizes[-1])


def _problem(config: LoopConfig, world: int) -> str | None:
    """Return why the layout cannot run on `world` ranks, or None if it can."""
    wanted, (most_sequence, most_tensor) = config.parallel, config.model_parts
    for key, size, most in (("sequence", wanted.sequence, most_sequence), ("tensor", wanted.tensor, most_tensor)):
        if most % size:
            if most == 1:
                return f"{FLAGS[key]} is {size}, but this model has no {key} parallelism"
            return f"{FLAGS[key]} {size} does not divide the model's heads and feed-forward width"
    ranks = f"the {world} ranks that were started" if world > 1 else "1 rank: torchrun starts more"
    sizes = {key: size for key in ("replicate", "shard", "tensor") if (size := getattr(wanted, key) or 1) > 1}
    product = (wanted.replicate or 1) * (wanted.shard or 1) * wanted.tensor
    if world % product or (wanted.replicate and product != world):
        named = " x ".join(f"{FLAGS[key]} {size}" for key, size in sizes.items()) or "--replicate 1"
        return f"{named} does not {'multiply to' if wanted.replicate else 'divide'} {ranks}"
    if world % (wanted.sequence * wanted.tensor):
        beside = f" x --tensor-parallel {wanted.tensor}" * (wanted.tensor > 1)
        return f"--sequence-parallel {wanted.sequence}{beside} does not divide {ranks}"
    if config.batch_size % (groups := world // (wanted.sequence * wanted.tensor)):
        return f"a batch of {config.batch_size} does not divide among {groups} data-parallel groups"
    return None


def _suggest_flags(config: LoopConfig, world: int) -> str:
    """Return flags that would work, in full so that they override a file. A larger batch comes first, if enough."""
    suggestions = []
    for kept in (replace(config, batch_size=world), config):
        layout = fit_layout(kept, world)
        data_ranks = world // layout.tensor
        groups = data_ranks // layout.sequence
        sizes = {"replicate": data_ranks // (layout.shard or 1), "shard": layout.shard}
        sizes |= {key: getattr(layout, key) for key in ("sequence", "tensor") if getattr(layout, key) > 1}
        words = [f"{FLAGS[key]} {size}" for key, size in sizes.items() if size]
        if config.batch_size % groups:
            words.append(f"--batch-size {config.batch_size + -config.batch_size % groups}")
        suggestions.append(" ".join(words))
    return ", or ".join(dict.fromkeys(suggestions))


class Mesh:
    """This rank's place in a layout: its data group, its sequence and tensor groups, and FSDP's device mesh."""

    def __init__(self, layout: Layout | None = None, ranks: Ranks = ALONE, device_type: str = "cpu") -> None:
        self.layout = layout = layout or Layout()
        self.ranks, self.data_group = ranks, ranks.rank // (layout.tensor * layout.sequence)
        self.sequence, self.tensor = self._group(layout.tensor, layout.sequence), self._group(1, layout.tensor)
        if layout.shards_weights:
            start_process_group(ranks.timeout.total_seconds())
            self.devices = _device_mesh(device_type, (layout.replicate, layout.shard, layout.tensor), ranks)

    def _group(self, stride: int, size: int) -> Group:
        if size == 1:
            return GROUP_OF_ONE
        name = _process_group("activations", stride, size, self.ranks).group_name
        return Group(name, size, self.ranks.rank // stride % size)

    def peers(self, *, data: bool, tensor: bool) -> Any:
        """Return the process group that spans the data and sequence axes, the tensor axis, or both."""
        data_ranks, tensor_ranks = self.layout.replicate * self.layout.shard, self.layout.tensor
        size = (data_ranks if data else 1) * (tensor_ranks if tensor else 1)
        return _process_group("gradients", 1 if tensor else tensor_ranks, size, self.ranks)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum over the data groups a value that is replicated within each group."""
        if self.ranks.size > 1:
            dist.all_reduce(x := x / (self.layout.sequence * self.layout.tensor))
        return x


def sampling_mesh(ranks: Ranks, sequence: int | None, device: torch.device) -> Mesh:
    """Return a mesh with the whole model on every rank. By default, all ranks form one sequence group."""
    sequence = ranks.size if sequence is None else sequence
    if sequence < 1 or ranks.size % sequence:
        raise UsageError(
            f"--sequence-parallel {sequence} does not divide the {ranks.size} ranks that were started. "
            f"This would work: --sequence-parallel {ranks.size}"
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks.set_timeout(PATIENT_TIMEOUT)  # each rank fetches, loads and compiles the models as it first needs them
    ranks.barrier(patient=True)
    return Mesh(Layout(replicate=ranks.size, sequence=sequence), ranks, device.type)


@cache
def _process_group(purpose: str, stride: int, size: int, ranks: Ranks) -> Any:
    """Return this rank's subgroup. A group's collectives run in order, so each `purpose` has a group of its own."""
    members = torch.arange(dist.get_world_size(), device="cpu").view(-1, size, stride).mT.reshape(-1, size)
    return ranks.new_subgroup(members.tolist(), purpose)


@cache
def _device_mesh(device_type: str, sizes: tuple[int, int, int], ranks: Ranks) -> DeviceMesh:
    """Build the mesh from our own groups, since `init_device_mesh` would give them torch's default timeout."""
    axes, strides = (REPLICATE, SHARD, TENSOR), (sizes[1] * sizes[2], sizes[2], 1)
    along = [_process_group(*axis, ranks) for axis in zip(axes, strides, sizes, strict=True)]
    members = torch.arange(dist.get_world_size(), device="cpu").view(sizes)
    return DeviceMesh.from_group(along, device_type, members, mesh_dim_names=axes)
