"""Watch each op call of a model, forward and backward."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from twinops import _compat
from twinops.ops import Ops, op_names
from twinops.parity.guard.capture import Capture
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.cases import template_of
from twinops.parity.judge.foreign import ForeignKernel
from twinops.parity.judge.trial import Tensors
from twinops.parity.registry import find_spec


@dataclass
class Call:
    """One traced call. It holds tensors only while an observer sees it, so that checkpointing still saves memory."""

    op: str
    layer: str
    number: int  # in the order of the forward pass
    arguments: Arguments
    upstream: Tensors = field(default_factory=dict)
    results: Tensors = field(default_factory=dict)  # the outputs in the forward pass, and the gradients in the backward
    has_backward: bool = False
    kernel: ForeignKernel | None = None  # if the model called it by itself, and not through `Ops`

    @property
    def inputs(self) -> Tensors:
        return {name: x for name, x in self.arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}

    def drop_tensors(self) -> None:
        self.arguments, self.upstream, self.results = self.arguments | dict.fromkeys(self.inputs), {}, {}

    def capture(self, device: torch.device) -> Capture:
        """Copy the call to `device`, without an upstream gradient that is not finite and the results of it."""
        sound = all(bool(x.isfinite().all()) for x in self.upstream.values())
        upstream, results = (self.upstream, self.results) if sound else ({}, {})
        return Capture(self.op, self.arguments, upstream, results, {"layer": self.layer}, self.kernel).to(device)


class Observer(Protocol):
    def forward(self, call: Call) -> None: ...

    def backward(self, call: Call) -> None: ...


class HoldingBack:
    """Wrap an observer and keep its first error, so that a pass for which other ranks wait can finish."""

    def __init__(self, observer: Observer) -> None:
        self.error: Exception | None = None
        self._observer = observer

    def forward(self, call: Call) -> None:
        self._tell(self._observer.forward, call)

    def backward(self, call: Call) -> None:
        self._tell(self._observer.backward, call)

    def _tell(self, method: Callable[[Call], None], call: Call) -> None:
        try:
            if self.error is None:
                method(call)
        except Exception as error:
            self.error = error


class Taps:
    """Pass each call of `ops` on to `serving`, which can be replaced between steps, and trace it on request."""

    def __init__(self, serving: Ops) -> None:
        self.tracer: Tracer | None = None
        self.listeners: list[Callable[[Call], None]] = []  # see each traced forward call, whatever the observer
        self.ops = Ops(**{op: self._tap(op) for op in op_names()})
        self.serving = serving

    @property
    def serving(self) -> Ops:
        return self._serving

    @serving.setter
    def serving(self, ops: Ops) -> None:
        self._serving = ops
        for name in ("unfused", "outside"):
            object.__setattr__(self.ops, name, getattr(ops, name))  # the models keep `self.ops`

    @property
    def is_tracing(self) -> bool:
        return self.tracer is not None

    @contextmanager
    def served_by(self, ops: Ops) -> Iterator[None]:
        before, self.serving = self.serving, ops
        try:
            yield
        finally:
            self.serving = before

    def _tap(self, op: str) -> Callable[..., Any]:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            function = getattr(self._serving, op)
            return function(*args, **kwargs) if self.tracer is None else self.tracer.call(op, function, args, kwargs)

        return tapped

    @contextmanager
    def tracing(self, layers: Mapping[str, nn.Module], observer: Observer) -> Iterator[None]:
        """Show `observer` each call of the forward and backward passes in here. Only the ops are compiled."""
        self.tracer = tracer = Tracer(observer, self.listeners)
        with ExitStack() as stack:
            stack.callback(setattr, self, "tracer", None)
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for name, layer in layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(tracer.enter, name)))
                stack.enter_context(layer.register_forward_hook(tracer.leave, always_call=True))
            yield


def is_recomputing() -> bool:
    return ModuleTracker().is_bw


class Tracer:
    """Puts identities around each call, which show it to the observer in both passes."""

    def __init__(self, observer: Observer, listeners: Sequence[Callable[[Call], None]]) -> None:
        self._observer, self._listeners, self._calls, self._layers = observer, listeners, 0, ["the top level"]
        self.is_inside_an_op = False

    def enter(self, name: str, *_: Any) -> None:
        self._layers.append(name)

    def leave(self, *_: Any) -> None:
        self._layers.pop()

    @contextmanager
    def inside_an_op(self) -> Iterator[None]:
        """Mark the calls in here as parts of another, such as the SDPA that an op or an observer runs."""
        before, self.is_inside_an_op = self.is_inside_an_op, True
        try:
            yield
        finally:
            self.is_inside_an_op = before

    def call(self, op: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        spec = find_spec(op)
        given = inspect.signature(spec.reference).bind(*args, **kwargs).arguments
        call, entered = self.begin(op, given)
        with self.inside_an_op():
            returned = function(**given | entered)
        outputs = [x for x in (returned if isinstance(returned, tuple) else [returned]) if x is not None]
        names = spec.outputs(template_of(given, spec.ragged))
        left = iter(self.end(call, dict(zip(names, outputs, strict=True))).values())
        return tuple(None if x is None else next(left) for x in returned) if isinstance(returned, tuple) else next(left)

    def begin(self, op: str, given: Arguments, kernel: ForeignKernel | None = None) -> tuple[Call, Tensors]:
        """Return the call, and the tensors that the op must get in place of those that need a gradient."""
        call = Call(op, self._layers[-1], self._calls, dict(given), kernel=kernel)
        learning = [name for name, x in call.inputs.items() if x.requires_grad and torch.is_grad_enabled()]
        entered = _Enter.apply(call, self.show_backward, learning, *map(given.get, learning)) if learning else ()
        return call, dict(zip(learning, entered, strict=True))

    def end(self, call: Call, outputs: Tensors) -> Tensors:
        """Show the forward pass, and return the tensors that the model must get in place of `outputs`."""
        inputs = call.inputs
        self.show_forward(call, outputs, has_backward=any(x.requires_grad for x in outputs.values()))
        if not call.has_backward:
            return outputs
        saved = (x.detach() for x in inputs.values())
        return dict(
            zip(outputs, _Leave.apply(call, list(outputs), list(inputs), *outputs.values(), *saved), strict=True)
        )

    def show_forward(self, call: Call, outputs: Tensors, *, has_backward: bool) -> None:
        """Show the forward pass. A call with a backward pass then drops its inputs, which autograd must keep."""
        call.has_backward = has_backward
        if not is_recomputing():
            self._calls += 1
            call.results = outputs
            with torch.no_grad(), self.inside_an_op():
                for listener in (*self._listeners, self._observer.forward):
                    listener(call)
        if has_backward:
            call.drop_tensors()

    def show_backward(self, call: Call, gradients: Mapping[str, Tensor | None]) -> None:
        """Show the backward pass of a call that has its inputs again, and its upstream gradients."""
        call.results = {f"d{name}": x for name, x in gradients.items() if x is not None}
        if call.has_backward:
            with self.inside_an_op():
                self._observer.backward(call)
        call.drop_tensors()
        if not _compat.retains_graph():  # or else another pass may need the options and the masks
            call.arguments = {}


class _Enter(torch.autograd.Function):
    """An identity before the op, whose backward sees the op's input gradients."""

    @staticmethod
    def forward(
        ctx: Any, call: Call, show: Callable[..., None], names: list[str], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.show, ctx.names = call, show, names
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        ctx.show(ctx.call, dict(zip(ctx.names, gradients, strict=True)))
        return None, None, None, *gradients


class _Leave(torch.autograd.Function):
    """An identity after the op. It saves the op's inputs through autograd, so checkpointing can recompute them."""

    @staticmethod
    def forward(ctx: Any, call: Call, outputs: list[str], inputs: list[str], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.outputs, ctx.inputs = call, outputs, inputs
        ctx.save_for_backward(*tensors[len(outputs) :])
        return tuple(x.detach() for x in tensors[: len(outputs)])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        ctx.call.arguments |= dict(zip(ctx.inputs, ctx.saved_tensors, strict=True))
        kept = upstream if ctx.call.kernel is None else [x.clone() for x in upstream]  # Liger's norms overwrite it
        ctx.call.upstream = {f"d{name}": x for name, x in zip(ctx.outputs, kept, strict=True)}
        return None, None, None, *upstream, *[None] * len(ctx.inputs)
