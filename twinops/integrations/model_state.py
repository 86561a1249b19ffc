"""What a forward and backward pass reads and changes besides weights and buffers: random state, and gradients."""

import random
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor, nn

from twinops import _compat
from twinops.parity.guard.gradients import stored_values


class RandomState:
    """The default generators of Python, numpy and torch, on the CPU and on `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self._python, self._numpy, self._cpu = random.getstate(), numpy.random.get_state(False), torch.get_rng_state()
        self._devices = {
            x: torch.get_device_module(x).get_rng_state(x) for x in devices if x.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)


def parameters_of(layers: Iterable[nn.Module]) -> list[Tensor]:
    return [x for layer in layers for x in _compat.tensor_tables(layer)[0].values() if x is not None]


def _slots(layers: list[nn.Module]) -> list[tuple[Any, str]]:
    """Return each place that may hold a gradient, once. FSDP2 keeps those that it has not yet reduced out of sight."""
    slots: list[tuple[Any, str]] = [(x, "grad") for x in parameters_of(layers)]
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        slots += [one for x in layers if isinstance(x, fsdp.FSDPModule) for one in _compat.fsdp_gradient_slots(x)]
    return list({(id(owner), name): (owner, name) for owner, name in slots}.values())


def has_gradients(layers: list[nn.Module]) -> bool:
    return any(getattr(owner, name) is not None for owner, name in _slots(layers))


def squared_norm(layers: list[nn.Module], ranks: int) -> float:
    """Return this rank's share of the gradient's squared norm: the shares of all `ranks` add up to it."""
    groups = defaultdict(list)
    for owner, name in _slots(layers):
        if (x := getattr(owner, name)) is not None:
            shards = 1
            for axis, placement in enumerate(getattr(x, "placements", ())):
                shards *= 1 if placement.is_replicate() else x.device_mesh.size(axis)
            if (values := stored_values(x)).numel():
                groups[values.device, values.dtype, shards].append(values)
    total = 0.0
    for (_, dtype, shards), gradients in groups.items():
        norms = torch.stack(_compat.foreach_norm(gradients, 2, dtype=torch.promote_types(dtype, torch.float32)))
        total += norms.cpu().double().square().sum().item() * shards / ranks
    return total


@contextmanager
def gradients_set_aside(layers: list[nn.Module]) -> Iterator[None]:
    """Start the passes in here without gradients, and afterwards put back those that there were."""
    before = {(id(owner), name): getattr(owner, name) for owner, name in _slots(layers)}
    # Under DDP a gradient may be a view of a bucket, which the next backward pass overwrites.
    plain = [x for x in before.values() if type(x) is Tensor and not x.is_sparse]
    copies = [(x, x.detach().to("cpu", copy=True)) for x in plain if torch.distributed.is_initialized()]
    for owner, name in _slots(layers):
        setattr(owner, name, None)
    try:
        yield
    finally:
        for owner, name in _slots(layers):
            setattr(owner, name, before.get((id(owner), name)))
        for x, copy in copies:
            x.detach().copy_(copy)


@contextmanager
def other_gradients_kept() -> Iterator[None]:
    """Undo what backward passes in here add to any tensor, such as a learnt temperature that is not in the model."""
    before: dict[Tensor, Tensor | None] = {}
    backward = torch.autograd.backward

    def setting_aside(tensors: Any, *args: Any, **kwargs: Any) -> None:
        for x in _leaves_behind(tensors if isinstance(tensors, list | tuple) else [tensors]):
            if x not in before:
                before[x], x.grad = x.grad, None
        backward(tensors, *args, **kwargs)

    try:
        with patch.object(torch.autograd, "backward", setting_aside):
            yield
    finally:
        for x, gradient in before.items():
            x.grad = gradient


def _leaves_behind(roots: Iterable[Any]) -> list[Tensor]:
    """Return the tensors into whose `.grad` a backward pass from `roots` accumulates."""
    waiting, seen = [getattr(x, "grad_fn", None) for x in roots], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if node.name() == "torch::autograd::AccumulateGrad"]
