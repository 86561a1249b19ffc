"""Assign ranks to each kind of parallelism, and suggest flags where the settings cannot work."""

from dataclasses import dataclass, replace
from math import gcd, lcm

from twinops.errors import UsageError
from twinops.train.config import LoopConfig, ParallelConfig

FLAGS = {
    "replicate": "--replicate",
    "shard": "--shard",
    "sequence": "--sequence-parallel",
    "tensor": "--tensor-parallel",
}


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
