"""The process groups and the device mesh of a layout."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from twinops.errors import UsageError
from twinops.models.groups import ALONE as GROUP_OF_ONE
from twinops.models.groups import Group
from twinops.train.parallel.layout import Layout
from twinops.train.parallel.ranks import ALONE, PATIENT_TIMEOUT, Ranks, start_process_group

REPLICATE, SHARD, TENSOR = "replicate", "shard", "tensor"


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
