"""All-reduce the gradients that FSDP does not, in buckets that overlap the backward pass."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from twinops.train.parallel.layout import SHARD, TENSOR, Mesh
from twinops.train.parallel.shards import is_sharded_along, local

BUCKET_BYTES = 2**26


@dataclass
class _Bucket:
    group: Any
    copies: int  # ranks of the group that compute the same gradient, so that only rounding is averaged between them
    follows_fsdp: bool
    parameters: list[nn.Parameter] = field(default_factory=list)
    bytes: int = 0


class _AllReduce(NamedTuple):
    work: Any
    flat: Tensor
    had_gradient: list[bool]


class Reducer:
    """All-reduces a module's gradients. `parameters` are in the order in which their gradients are expected."""

    def __init__(self, module: nn.Module, parameters: Sequence[nn.Parameter], mesh: Mesh, overlap: bool) -> None:
        self._module, self._mesh, self._overlap = module, mesh, overlap
        layout, kinds = mesh.layout, defaultdict[Any, list[_Bucket]](list)
        for x in parameters:
            sharded = is_sharded_along(x, SHARD)
            data = layout.world > layout.tensor and not sharded
            tensor = layout.tensor > 1 and not is_sharded_along(x, TENSOR)
            if data or tensor:
                buckets = kinds[sharded, data, tensor, x.dtype, local(x).device]
                if not buckets or buckets[-1].bytes >= BUCKET_BYTES:
                    buckets.append(
                        _Bucket(mesh.peers(data=data, tensor=tensor), layout.tensor if tensor else 1, sharded)
                    )
                buckets[-1].parameters.append(x)
                buckets[-1].bytes += x.numel() * x.element_size()  # the same on all ranks, which a shard's size is not
        self._buckets = sorted((one for buckets in kinds.values() for one in buckets), key=lambda one: one.follows_fsdp)
        self._ready: set[nn.Parameter] = set()
        self._launched: list[_AllReduce] = []

    @contextmanager
    def backward(self, *, last: bool) -> Iterator[None]:
        """Wrap a micro-batch's backward pass. After the `last`, every gradient is that of the whole step."""
        for unit in self._module.modules() if self._mesh.layout.fsdp else ():
            if hasattr(unit, "set_requires_all_reduce"):
                unit.set_requires_all_reduce(last, recurse=False)  # type: ignore[operator]
        self._ready, self._launched = set(), []
        with ExitStack() as hooks:
            for bucket in self._buckets if last and self._overlap else ():
                for x in () if bucket.follows_fsdp else bucket.parameters:
                    hooks.enter_context(x.register_post_accumulate_grad_hook(self._on_gradient))
            yield
        if last and self._buckets:
            self._finish()

    def _on_gradient(self, x: nn.Parameter) -> None:
        if x in self._ready:
            raise RuntimeError("a gradient was added to twice in one backward pass: set parallel.overlap to false")
        self._ready.add(x)
        while len(self._launched) < len(self._buckets) and self._ready.issuperset(
            self._buckets[len(self._launched)].parameters
        ):
            self._launch()

    def _launch(self) -> None:
        bucket = self._buckets[len(self._launched)]
        had = [x.grad is not None for x in bucket.parameters]
        for x in bucket.parameters:
            x.grad = torch.zeros_like(x) if x.grad is None else x.grad
            assert getattr(x.grad, "placements", None) == getattr(x, "placements", None)
        flat = torch.cat([gradient.flatten() for gradient in _gradients(bucket)])
        for x, view in zip(bucket.parameters, _split(flat, bucket), strict=True):
            if type(x.grad) is Tensor:
                x.grad = view  # so that no gradient is held twice
        self._launched.append(_AllReduce(dist.all_reduce(flat, group=bucket.group, async_op=True), flat, had))

    def _finish(self) -> None:
        while len(self._launched) < len(self._buckets):
            self._launch()
        # A parameter that no rank's loss reached keeps no gradient, as in one process.
        reached = iter(
            self._mesh.ranks.all_reduce_max([int(had) for one in self._launched for had in one.had_gradient])
        )
        for bucket, (work, flat, _) in zip(self._buckets, self._launched, strict=True):
            work.wait()
            if bucket.copies > 1:
                flat /= bucket.copies
            for x, gradient, view in zip(bucket.parameters, _gradients(bucket), _split(flat, bucket), strict=True):
                if not next(reached):
                    x.grad = None
                elif type(x.grad) is not Tensor:
                    gradient.copy_(view)
        self._launched = []


def _gradients(bucket: _Bucket) -> list[Tensor]:
    return [local(x.grad) for x in bucket.parameters if x.grad is not None]


def _split(flat: Tensor, bucket: _Bucket) -> list[Tensor]:
    shapes = [local(x).shape for x in bucket.parameters]
    return [view.view(shape) for view, shape in zip(flat.split([one.numel() for one in shapes]), shapes, strict=True)]
