"""Turn a user's model and closure into the `TappedModel` and the `TrainingStep` that the guard works on.

A rerun of the closure starts from the same buffers and random state, and leaves the gradients as they were.
"""

import inspect
import math
import random
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import numpy
import torch
from torch import Tensor, nn

from twinops import _compat
from twinops.errors import UsageError
from twinops.ops import REFERENCE, Ops
from twinops.parity.gate.first_use import tapped_by
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.gradients import SpikeDetector, stored_values
from twinops.parity.guard.step import Rerun, SavedBuffers, TappedModel, TrainingStep
from twinops.parity.guard.tracing import Call, Observer
from twinops.parity.judge.foreign import ForeignKernel

Closure = Callable[[], Tensor | float]
Value = TypeVar("Value")

_WRAPPERS = re.compile(r"\.(_orig_mod|_checkpoint_wrapped_module)\b")
_LARGEST_BUFFER = 2**20  # that is copied before each step. Larger ones are tables, masks and quantized weights
_SAFE_LOSS_SCALE = 2.0**-8


@dataclass(frozen=True)
class UsersModel(TappedModel):
    """A model in which each patched module and each of `twinops.nn` has chosen its own backend."""

    served: dict[tuple[str, str], str] = field(default_factory=dict)  # the backend by op and layer, as for --ops
    kernels: dict[str, str] = field(default_factory=dict)  # for each op that is not only run on its reference
    foreign: dict[tuple[str, str], ForeignKernel] = field(default_factory=dict)  # by op and source

    @property
    def module(self) -> nn.Module:
        return self.modules["model"]

    @property
    def layers(self) -> dict[str, nn.Module]:
        # TorchScript takes no hooks, so what happens in it counts as its caller's.
        eager = {name: x for name, x in super().layers.items() if not isinstance(x, torch.jit.ScriptModule)}
        return {_WRAPPERS.sub("", name): layer for name, layer in eager.items()}

    def backend(self, op: str) -> str:
        return self.kernels.get(op, REFERENCE)

    def received(self, capture: Capture) -> Capture:
        """Return another rank's capture with this rank's kernel in it, since a user's function is not sent."""
        if capture.kernel is None:
            return capture
        return replace(capture, kernel=self.foreign.get((capture.op, capture.kernel.source), capture.kernel))

    def _choice_of(self, capture: Capture) -> str:
        return f"{capture.op}={self.served[capture.op, capture.facts['layer']]}"

    def trace(self, passes: Callable[[], Value], observer: Observer) -> Value:
        routing = _Routing(self, observer)
        with tapped_by(routing.tap):
            return super().trace(passes, routing)


class _Routing:
    """Sends the calls of patched modules through the taps, and notes what serves each."""

    def __init__(self, model: UsersModel, observer: Observer) -> None:
        self._model, self._observer, self._backend = model, observer, REFERENCE

    def tap(self, op: str, backend: str, ops: Ops, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._backend = backend
        with self._model.taps.served_by(ops):
            return getattr(self._model.taps.ops, op)(*args, **kwargs)

    def forward(self, call: Call) -> None:
        if call.kernel:
            self._model.foreign[call.op, call.kernel.source] = call.kernel
        else:
            self._model.served[call.op, call.layer] = self._backend
        if (backend := call.kernel.source if call.kernel else self._backend) != REFERENCE:
            self._model.kernels[call.op] = backend
        self._observer.forward(call)

    def backward(self, call: Call) -> None:
        self._observer.backward(call)


class LossAndNorm(NamedTuple):
    loss: float  # the mean over the ranks
    norm: float  # of the gradients so far, without a loss scale
    began_on: int | None  # the rank whose loss, or else whose gradient, alone is not finite


class ClosureStep:
    """One call of a closure, with the state that it started from, so that it can be run again."""

    def __init__(self, model: UsersModel, closure: Closure, scaler: torch.amp.GradScaler | None) -> None:
        self._model, self._closure, self.scaler = model, closure, scaler
        self._layers = list(model.module.modules())
        self._devices = {model.device, *(x.device for x in parameters_of(self._layers))}
        self._random, self._buffers = RandomState(self._devices), SavedBuffers(self._layers, _LARGEST_BUFFER)
        self._inputs: list[Mapping[str, Tensor]] = []
        self.rerun: LossAndNorm | None = None  # the latest

    def run(self) -> LossAndNorm:
        """Call the closure, and measure its loss and the gradients over all ranks."""
        loss = self._closure()
        if not (isinstance(loss, int | float) or (isinstance(loss, Tensor) and loss.numel() == 1)):
            got = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise UsageError(f"the closure must run the backward pass and return the loss, one number, not {got}")
        return self.measure(loss)

    def require_gradients(self) -> None:
        if not any(self._model.ranks.all_gather(has_gradients(self._layers))):
            raise UsageError(
                "the closure left no gradient on the guarded model: "
                "it must call backward() on a loss of that model, and leave zero_grad() to the loop"
            )

    def measure_alone(self) -> LossAndNorm:
        """Run the closure again as it first ran, without the gradients of earlier calls."""
        self._repeat(SpikeDetector(0))
        assert self.rerun is not None
        return self.rerun

    def measure(self, loss: Tensor | float = 0.0) -> LossAndNorm:
        ranks = self._model.ranks
        share = squared_norm(self._layers, ranks.size) / (self.scaler.get_scale() if self.scaler else 1.0) ** 2
        own = float(stored_values(loss.detach()) if isinstance(loss, Tensor) else loss)
        losses, shares = zip(*ranks.all_gather((own, share)), strict=True)
        by_loss, by_norm = ([rank for rank, x in enumerate(xs) if not math.isfinite(x)] for xs in (losses, shares))
        spoilt = by_loss or by_norm
        return LossAndNorm(sum(losses) / ranks.size, math.sqrt(sum(shares)), spoilt[0] if len(spoilt) == 1 else None)

    def for_guard(
        self, number: int, spikes: SpikeDetector, tracing: Callable[[], Any], began_on: int | None
    ) -> TrainingStep:
        """Return the step to audit or investigate. Each traced rerun is made inside `tracing()`."""

        def rerun(observer: Observer) -> Rerun:
            with self._noting_inputs(), tracing():
                return self._model.trace(repeat, observer)

        repeat = partial(self._repeat, spikes)
        return TrainingStep(self._model, number, rerun, lambda: self._inputs, "the model's inputs", repeat, began_on)

    def _repeat(self, spikes: SpikeDetector) -> Rerun:
        with ExitStack() as undo:
            undo.callback(RandomState(self._devices).restore)
            undo.callback(SavedBuffers(self._layers).restore, replaced=True)
            undo.enter_context(gradients_set_aside(self._layers))
            undo.enter_context(other_gradients_kept())
            self._random.restore()
            self._buffers.restore(replaced=True)
            loss, norm, _ = self.rerun = self.run()
            gradients = {name: x.grad for name, x in self._model.module.named_parameters() if x.grad is not None}
            not_finite = [name for name, x in gradients.items() if not stored_values(x).isfinite().all()]
        return Rerun(spikes.problem(loss, norm), math.isfinite(loss) and math.isfinite(norm), not_finite, loss)

    @contextmanager
    def _noting_inputs(self) -> Iterator[None]:
        """Keep the model's inputs, or those of the first part that is called, as of a `ModuleDict`."""
        root, is_first = self._model.module, True

        def note(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            nonlocal is_first
            if is_first or module is root:
                names = list(inspect.signature(module.forward).parameters)
                given = {names[min(place, len(names) - 1)]: x for place, x in enumerate(args)} | kwargs
                found = (one for name, value in given.items() for one in _named_tensors(name, value))
                self._inputs += [{name: x.detach()} for name, x in found if module is root or not x.requires_grad]
            is_first = False

        self._inputs.clear()
        with ExitStack() as hooks:
            for module in (root, *self._model.layers.values()):
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
            yield

    @contextmanager
    def without_overflow(self) -> Iterator[None]:
        """Lower the loss scale in here, so far that it cannot be why a gradient is not finite."""
        assert self.scaler is not None
        state = self.scaler.state_dict()
        self.scaler.load_state_dict(state | {"scale": min(state["scale"], 1.0) * _SAFE_LOSS_SCALE})
        try:
            yield
        finally:
            self.scaler.load_state_dict(state)

    def mend_buffers(self) -> None:
        """Put back the buffers that the closure has left not finite, such as a batch norm's statistics."""
        self._buffers.restore(lambda x: x.is_floating_point() and not stored_values(x).isfinite().all(), replaced=True)


def _named_tensors(name: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of a batch, also from the dataclasses and mappings that torch's pytrees take for leaves."""
    if id(value) in within:
        return
    within += (id(value),)
    if is_dataclass(value):
        value = {one.name: getattr(value, one.name, None) for one in fields(value)}
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, member in value.items():
            yield from _named_tensors(f"{name}.{key}", member, within)
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _named_tensors(name, member, within)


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
