"""Find the calls that an untouched model makes of other people's kernels, and trace them as twinops' own ops are."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from twinops import _compat
from twinops.errors import UsageError, require_known
from twinops.ops import op_names
from twinops.outside import load_function
from twinops.parity.guard.step import TappedModel
from twinops.parity.guard.tracing import Call, Taps, Tracer
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.dialects import SDPA, Unjudged
from twinops.parity.judge.foreign import ForeignKernel, autograd_class, forward_takes_context, imported_kernels

# Gets the function as it was, a call's positional and keyword arguments, and optionally another way to trace it.
Handler = Callable[..., Any]


@dataclass
class Watched:
    """What `watching` has found so far."""

    unjudged: dict[str, str] = field(default_factory=dict)  # by function, why a call of it was left alone


@contextmanager
def watching(model: TappedModel, watch: Mapping[str, str | Callable[..., Any]] | None = None) -> Iterator[Watched]:
    """Trace the library calls that have a reference, and those of `watch`, whenever `model` is traced in here.

    `watch` gives a function, or its "module:function", by the op that it computes. The functions themselves are
    diverted, so it does not matter how the model imported or stored them. On leaving, all are as they were.
    """
    users = users_kernels(watch)  # which may import a library
    libraries, watched = imported_kernels(), Watched()
    known = [kernels[0].function for kernels in libraries]
    with ExitStack() as diversions:
        for kernels in (*libraries, *([kernel] for kernel in users if kernel.function not in known)):
            handler = partial(_handle, model.taps, kernels, watched)
            if kernels[0].source == SDPA:
                diversions.enter_context(_diverting_sdpa(handler))
            elif not _can_be_diverted(kernels[0].function):
                watched.unjudged[kernels[0].source] = "it is not written in Python"
            elif (owner := _applied_by_torch(kernels[0].function)) is not None:
                diversions.enter_context(_diverting_apply(owner, handler))
            else:
                diversions.enter_context(_diverting(kernels[0].function, handler))
        yield watched


def users_kernels(watch: Mapping[str, str | Callable[..., Any]] | None) -> list[ForeignKernel]:
    """Return the kernels that `watch` names. Raise UsageError if one cannot be watched."""
    if not isinstance(watch, Mapping | None):
        raise UsageError(f'watch must be a dict such as {{"gated_delta_rule": "my_kernels:scan"}}, not {watch!r}')
    return [_users_kernel(op, function) for op, function in (watch or {}).items()]


def _users_kernel(op: str, given: str | Callable[..., Any]) -> ForeignKernel:
    function = load_function(given, "watch") if isinstance(given, str) else given  # its module may register the op
    require_known("op", op, op_names(), "watch: ")
    if function is torch.nn.functional.scaled_dot_product_attention:
        return ForeignKernel("dense_attention", SDPA, function)
    if not _can_be_diverted(function):
        raise UsageError(
            f"watch: the calls of a {type(function).__name__} cannot be found: "
            f"give the Python function through which the model calls {op}"
        )
    try:
        return ForeignKernel.of(op, function, given if isinstance(given, str) else None)
    except UsageError as error:
        raise UsageError(f"watch: {error}") from error


def _handle(
    taps: Taps,
    kernels: Sequence[ForeignKernel],
    watched: Watched,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    trace: Callable[..., Any] | None = None,
) -> Any:
    """Trace a call as the first of `kernels` that can express it, or else leave it alone."""
    if (tracer := taps.tracer) is not None and not tracer.is_inside_an_op:
        reasons = []
        for kernel in kernels:
            try:
                given = kernel.translate(args, kwargs)
            except (ValueError, TypeError, LookupError, AttributeError) as error:  # the function may refuse it too
                reasons.append(str(error))
            else:
                return (trace or _trace)(tracer, kernel, given, watched, original, args, kwargs)
        watched.unjudged.setdefault(kernels[0].source, reasons[0])
    return original(*args, **kwargs)


def _trace(
    tracer: Tracer,
    kernel: ForeignKernel,
    given: Arguments,
    watched: Watched,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Make the very call that the model made, with the tracer's identities around it."""
    call, entered = tracer.begin(kernel.op, given, kernel)
    entered, names = kernel.swapped(given, entered), kernel.our_names(args, kwargs)
    values = [entered.get(name, x) for name, x in zip(names, (*args, *kwargs.values()), strict=True)]
    with tracer.inside_an_op():
        returned = original(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))
    try:
        outputs = kernel.outputs(given, returned)
    except (ValueError, LookupError) as error:
        watched.unjudged.setdefault(kernel.source, str(error))
        return returned
    left = list(kernel.swapped(given, tracer.end(call, outputs)).values())
    if isinstance(returned, Tensor):
        return left[0]
    for other in returned[len(left) :]:
        if isinstance(other, Tensor) and other.requires_grad:
            other.register_hook(partial(_other_gradient_came, call, kernel, watched))
    return type(returned)([*left, *returned[len(left) :]])


def _trace_node(
    node: Any,
    tracer: Tracer,
    kernel: ForeignKernel,
    given: Arguments,
    watched: Watched,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Trace a call from inside its `autograd.Function`, whose context is its `node` in the graph.

    The node already has its edges, so no identity fits around it. Its hooks see the same gradients.
    """
    call, _ = tracer.begin(kernel.op, given, kernel)
    with tracer.inside_an_op():
        returned = original(*args, **kwargs)
    try:
        outputs = kernel.outputs(given, returned)
        if node.dirty_tensors:
            raise Unjudged("it overwrites an input")
    except (ValueError, LookupError) as error:
        watched.unjudged.setdefault(kernel.source, str(error))
        return returned
    # A node has an edge for each tensor that it was given, and none at all if it is not part of a graph.
    tensors = [name for name, x in zip(kernel.our_names(args, {}), args, strict=True) if isinstance(x, Tensor)]
    learning = [name for name, (edge, _) in zip(tensors, node.next_functions, strict=False) if edge is not None]
    learning = [name for name in learning if name in call.inputs]
    inputs = call.inputs
    tracer.show_forward(call, outputs, has_backward=bool(learning))
    if not learning:
        return returned
    saved = _SavedInputs(inputs)
    zeros = {
        name: partial(torch.zeros, x.shape, dtype=x.dtype, device=x.device)
        for name, x in kernel.swapped(given, outputs).items()
    }

    def before(gradients: Sequence[Tensor | None]) -> None:
        for other in gradients[len(zeros) :]:
            _other_gradient_came(call, kernel, watched, other)
        call.arguments |= saved.take()
        upstream = {  # Liger's norms overwrite it
            name: zeros[name]() if x is None else x.clone() for name, x in zip(zeros, gradients, strict=False)
        }
        call.upstream = {f"d{name}": x for name, x in kernel.swapped(call.arguments, upstream).items()}

    def after(gradients: Sequence[Tensor | None], _: Any) -> None:
        found = {name: x for name, x in zip(tensors, gradients, strict=False) if name in learning}
        tracer.show_backward(call, kernel.swapped(call.arguments, found))

    node.register_prehook(before)
    node.register_hook(after)
    return returned


def _run_as_op(
    tracer: Tracer,
    kernel: ForeignKernel,
    given: Arguments,
    watched: Watched,
    original: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Run a `forward` that gets no context. Its call is traced from `setup_context`, which does."""
    with tracer.inside_an_op():
        return original(*args, **kwargs)


class _SavedInputs:
    """A call's inputs, saved through autograd so that checkpointing can drop and recompute them."""

    class _Save(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
            ctx.save_for_backward(*inputs)
            return anchor.detach()

    def __init__(self, inputs: Mapping[str, Tensor]) -> None:
        self._names = list(inputs)
        with torch.enable_grad():
            self._holder = self._Save.apply(torch.empty(0, requires_grad=True), *(x.detach() for x in inputs.values()))

    def take(self) -> dict[str, Tensor]:
        """Return them during a backward pass, and let go of them unless it retains the graph."""
        inputs = dict(zip(self._names, self._holder.grad_fn.saved_tensors, strict=True))
        if not _compat.retains_graph():
            del self._holder
        return inputs


def _other_gradient_came(call: Call, kernel: ForeignKernel, watched: Watched, gradient: Tensor | None) -> None:
    """Drop the call's backward pass, whose results then hold more than the reference's would."""
    if gradient is not None:
        call.has_backward = False
        watched.unjudged.setdefault(kernel.source, f"the model learns through a result that {kernel.op} does not have")


def _python_function(function: Any) -> tuple[FunctionType, Any] | None:
    """Return the Python function that a call of `function` runs, and the `self` that it gets, if any."""
    if isinstance(function, nn.Module):
        function = function.forward
    elif not inspect.isroutine(function) and callable(function):
        function = function.__call__
    inner, owner = (function.__func__, function.__self__) if inspect.ismethod(function) else (function, None)
    return (inner, owner) if isinstance(inner, FunctionType) else None


def _applied_by_torch(function: Callable[..., Any]) -> type[torch.autograd.Function] | None:
    """Return the `autograd.Function` whose `apply` this is, unless the class has written its own."""
    owner = autograd_class(function)
    inherits = inspect.getattr_static(owner, "apply", None) is vars(torch.autograd.Function)["apply"]
    return owner if inherits else None


def _can_be_diverted(function: Callable[..., Any]) -> bool:
    owner = _applied_by_torch(function)
    return all(map(_python_function, [function] if owner is None else [owner.forward, owner.setup_context]))


@contextmanager
def _diverting_apply(owner: type[torch.autograd.Function], handler: Handler) -> Iterator[None]:
    """Divert the methods that `apply` calls. It is written in C in torch 2.16, and a model may have stored it."""

    def is_own(ctx: Any) -> bool:  # other classes may inherit or call these methods
        return _compat.function_of_node(ctx) is owner

    def forward(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (args and is_own(ctx := args[0])):
            return original(*args, **kwargs)
        return handler(partial(original, ctx), args[1:], kwargs, partial(_trace_node, ctx))

    def setup_context(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (args and is_own(args[0])):
            return original(*args, **kwargs)
        ctx, inputs, output = args
        original(*args)
        handler(lambda *_: output, inputs, {}, partial(_trace_node, ctx))
        return None

    with ExitStack() as diversions:
        if forward_takes_context(owner):
            diversions.enter_context(_diverting(owner.forward, forward, keep_names=True))
        else:
            diversions.enter_context(_diverting(owner.forward, partial(handler, trace=_run_as_op), keep_names=True))
            diversions.enter_context(_diverting(owner.setup_context, setup_context))
        yield


def _diverting(
    function: Callable[..., Any], handler: Handler, *, keep_names: bool = False
) -> AbstractContextManager[None]:
    found = _python_function(function)
    assert found is not None
    inner, owner = found

    def for_its_owner(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and args[0] is owner:
            return handler(partial(original, owner), args[1:], kwargs)
        return original(*args, **kwargs)

    return _replacing_code(inner, handler if owner is None else for_its_owner, keep_names)


@contextmanager
def _replacing_code(function: FunctionType, handler: Handler, keep_names: bool) -> Iterator[None]:
    """Send each call of a function to `handler`. Replacing its code, and not a name, reaches every reference to it.

    With `keep_names` the new code names the same positional parameters, for `apply` reads them to place its keywords.
    """
    code, signature = function.__code__, inspect.signature(function)
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The new code must have as many free variables as the old, and can reach `handler` only as a constant.
    cells, scope = ", ".join(f"cell{number}" for number in range(len(code.co_freevars))), dict[str, Any]()
    names = "".join(f"{name}, " for name in code.co_varnames[: code.co_argcount if keep_names else 0])
    exec(
        f"def enclosing({cells}):\n"
        f"    def watched({names}*_args, **_kwargs):\n"
        f"        if False: [{cells}]\n"
        f"        return 'handler'.__call__(({names}*_args,), _kwargs)\n"
        "    return watched\n",
        scope,
    )
    diverted = scope["enclosing"](*code.co_freevars).__code__
    constants = tuple(partial(handler, original) if one == "handler" else one for one in diverted.co_consts)
    with patch.object(function, "__signature__", signature, create=True):
        function.__code__ = diverted.replace(co_consts=constants)
        try:
            yield
        finally:
            function.__code__ = code


@contextmanager
def _diverting_sdpa(handler: Handler) -> Iterator[None]:
    """Divert SDPA in the dispatcher. A function mode would miss the calls of a recomputation and of `torch.nn`."""

    def diverted(kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return handler(partial(kernel.call_boxed, keys), args, kwargs)

    with _compat.scoped_library("aten", "IMPL") as library:
        for key in ("AutogradCPU", "AutogradCUDA"):
            kernel = torch.library.get_kernel("aten::scaled_dot_product_attention", key)
            library.impl("scaled_dot_product_attention", partial(diverted, kernel), key, with_keyset=True)
        yield
