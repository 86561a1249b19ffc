"""Write each rank's shards through torch's distributed checkpoint, as safetensors with no pickle."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.hf_storage import HuggingFaceStorageWriter
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.state_dict_saver import save

from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, local


class _Planner(DefaultSavePlanner):
    """Lets ranks hold different tensors, as Muon's owners do. Of a replicated shard, torch writes one copy."""

    def create_local_plan(self) -> SavePlan:
        items = []
        for name, x in self.state_dict.items():
            if (box := box_of(x)).numel or not x.numel():
                chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
                data = TensorWriteData(chunk, TensorProperties(x.dtype), x.shape)
                items.append(WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Tensor:
        return local(self.state_dict[index.fqn]).contiguous()


def save_shards(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Write this rank's shards. All ranks call it, and a failure on any is an OSError on all."""
    writer = HuggingFaceStorageWriter(str(folder), save_distributed=True)
    try:
        save(
            dict(tensors),
            storage_writer=writer,
            planner=_Planner(flatten_state_dict=False),
            process_group=ranks.host_group,
        )
    except CheckpointException as failure:
        error = failure.failures[min(failure.failures)][0]
        raise OSError(f"rank {min(failure.failures)}: {error}") from error
