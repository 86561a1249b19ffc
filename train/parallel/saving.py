"""Write each rank's shards as safetensors, with the names and headers that torch's distributed checkpoint reads."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from twinops.files import flush_to_disk, usual_mode
from twinops.models.weights import Box
from twinops.train.parallel.ranks import Ranks
from twinops.train.parallel.shards import box_of, on_host


def assign_writers(boxes_by_rank: Sequence[Mapping[str, Box]]) -> list[list[str]]:
    """Return the names that each rank writes. A replicated shard goes to the holder that has the least to write."""
    holders = defaultdict(list)
    for rank, boxes in enumerate(boxes_by_rank):
        for name, box in boxes.items():
            holders[name, box].append(rank)
    names, elements = [list[str]() for _ in boxes_by_rank], [0] * len(boxes_by_rank)
    for (name, box), ranks in sorted(holders.items(), key=lambda item: len(item[1])):
        writer = min(ranks, key=elements.__getitem__)
        names[writer].append(name)
        elements[writer] += box.numel
    return names


def save_shards(tensors: Mapping[str, Tensor], folder: Path, ranks: Ranks) -> None:
    """Write this rank's shards. All ranks call it, and may hold different tensors, as Muon's owners do.

    torch's own writer would build the file in memory, twice over, and wait for the other ranks with a timeout.
    """
    boxes = {name: box for name, x in tensors.items() if (box := box_of(x)).numel or not x.numel()}
    names = assign_writers(ranks.all_gather(boxes, patient=True))[ranks.rank]
    folder.mkdir(exist_ok=True)
    if names:
        path = folder / f"shard-{ranks.rank + 1:05d}-model-00001-of-00001.safetensors"
        offsets = json.dumps({name: {"saved_offsets": boxes[name].offsets} for name in names})
        header = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "format": "pt"}
        with usual_mode(path):
            save_file({name: on_host(tensors[name]) for name in names}, path, header)
        flush_to_disk(path)
