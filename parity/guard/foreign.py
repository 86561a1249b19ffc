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
from twinops.parity.judge.dialects import SDPA
from twinops.parity.judge.foreign import ForeignKernel, imported_kernels

# Gets the function as it was, and a call's positional and keyword arguments.
Handler = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]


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
            elif (diversion := _diverting(kernels[0].function, handler)) is not None:
                diversions.enter_context(diversion)
            else:
                watched.unjudged[kernels[0].source] = "it is not written in Python"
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
    if _python_function(function) is None:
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
                return _trace(tracer, kernel, given, watched, original, args, kwargs)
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


def _diverting(function: Callable[..., Any], handler: Handler) -> AbstractContextManager[None] | None:
    if (found := _python_function(function)) is None:
        return None
    inner, owner = found

    def for_its_owner(original: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if args and args[0] is owner:
            return handler(partial(original, owner), args[1:], kwargs)
        return original(*args, **kwargs)

    return _replacing_code(inner, handler if owner is None else for_its_owner)


@contextmanager
def _replacing_code(function: FunctionType, handler: Handler) -> Iterator[None]:
    """Send each call of a function to `handler`. Replacing its code, and not a name, reaches every reference to it."""
    code, signature = function.__code__, inspect.signature(function)
    original = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    # The new code must have as many free variables as the old, and can reach `handler` only as a constant.
    cells, scope = ", ".join(f"cell{number}" for number in range(len(code.co_freevars))), dict[str, Any]()
    exec(
        f"def enclosing({cells}):\n"
        "    def watched(*args, **kwargs):\n"
        f"        if False: [{cells}]\n"
        "        return 'handler'.__call__(args, kwargs)\n"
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
