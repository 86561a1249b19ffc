"""`torch.library` ops whose plain eager calls go around the dispatcher.

A custom op's way through the dispatcher and its Python autograd wrapper takes longer than a small kernel runs. Where
nothing could tell the difference, a call runs the same body and the same backward under an `autograd.Function`.
"""

import inspect
from collections.abc import Callable
from functools import reduce
from types import UnionType
from typing import Any, get_args, get_origin

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from twinops._compat import (
    BelowAutograd,
    DispatchKey,
    DispatchKeySet,
    dispatch_keys,
    dynamo_callback,
    included_dispatch_keys,
    is_profiling,
)


def _all_but(*names: str) -> int:
    return ~reduce(DispatchKeySet.__or__, (DispatchKeySet(getattr(DispatchKey, name)) for name in names)).raw_repr()


# Any other key marks a subclass, a fake, meta or lazily negated tensor, a dispatch mode, a tracer or a transform.
_ON_A_DEVICE = [f"{key}{device}" for key in ("", "Autograd", "Autocast") for device in ("CPU", "CUDA")]
_UNUSUAL_TENSOR = _all_but(*_ON_A_DEVICE, "ADInplaceOrView")
_UNUSUAL_THREAD = _all_but("BackendSelect", "ADInplaceOrView")


def _is_watched(args: tuple[Any, ...]) -> bool:
    """Return whether a mode, a transform, a profiler or Dynamo expects to see the op."""
    is_intercepted = included_dispatch_keys().raw_repr() & _UNUSUAL_THREAD or has_torch_function(args)
    return bool(is_intercepted or is_profiling() or dynamo_callback())


def _exact_types(annotation: Any) -> set[type]:
    """Return the types that the dispatcher hands on as they are. It would turn an int into a float, for example."""
    members = get_args(annotation) if isinstance(annotation, UnionType) else [get_origin(annotation) or annotation]
    return {*members, *([torch.nn.Parameter] if Tensor in members else [])}


class LibraryOp:
    """A custom op in the namespace `twinops`. It has `torch.library.custom_op`'s methods, and mutates nothing."""

    def __init__(self, name: str, body: Callable[..., Any], tags: tuple[torch.Tag, ...]) -> None:
        self._name, self._body = name, body
        self._op = torch.library.custom_op(f"twinops::{name}", body, mutates_args=(), tags=tags)
        self._apply: Callable[..., Any] | None = None
        signature = inspect.signature(body)
        annotations = [one.annotation for one in signature.parameters.values()]
        self._names, self._returns_list = tuple(signature.parameters), get_origin(signature.return_annotation) is list
        self._types = [_exact_types(annotation) for annotation in annotations]
        self._tensors = [at for at, types in enumerate(self._types) if Tensor in types]
        self._lists = [(at, _exact_types(*get_args(x))) for at, x in enumerate(annotations) if get_origin(x) is list]

    def register_fake(self, fake: Callable[..., Any]) -> Callable[..., Any]:
        return self._op.register_fake(fake)

    def register_autograd(self, differentiate: Callable[..., Any], *, setup_context: Callable[..., None]) -> None:
        self._op.register_autograd(differentiate, setup_context=setup_context)
        returns_list = self._returns_list

        def forward(ctx: Any, *args: Any) -> Any:
            with BelowAutograd():
                output = self._body(*args)
            setup_context(ctx, args, output)
            return tuple(output) if returns_list else output

        def backward(ctx: Any, *gradients: Tensor | None) -> Any:
            return differentiate(ctx, list(gradients)) if returns_list else differentiate(ctx, *gradients)

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        # `Function.apply` only adds support for transforms, whose calls do not come this way.
        function: Any = super(torch.autograd.Function, type(self._name, (torch.autograd.Function,), methods))
        self._apply = function.apply

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._op(*args, **kwargs)
        if kwargs and len(args) + len(kwargs) == len(self._names):
            args, kwargs = (*args, *map(kwargs.__getitem__, self._names[len(args) :])), {}
        if kwargs or (tensors := self._plain_tensors(args)) is None or _is_watched(args):
            return self._op(*args, **kwargs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            with BelowAutograd():
                return self._body(*args)
        if self._apply is None or any(Tensor in types for _, types in self._lists):
            return self._op(*args)
        return list(self._apply(*args)) if self._returns_list else self._apply(*args)

    def _plain_tensors(self, args: tuple[Any, ...]) -> list[Tensor] | None:
        """Return the call's tensors, or None if the dispatcher would convert an argument or send it elsewhere."""
        if len(args) != len(self._types) or not all(map(set.__contains__, self._types, map(type, args))):
            return None
        tensors = [x for at in self._tensors if (x := args[at]) is not None]
        for at, types in self._lists:
            if not types.issuperset(map(type, args[at])):
                return None
            tensors += args[at] if Tensor in types else ()
        for x in tensors:
            if dispatch_keys(x).raw_repr() & _UNUSUAL_TENSOR:
                return None
        return tensors


def custom_op(name: str, *tags: torch.Tag) -> Callable[[Callable[..., Any]], LibraryOp]:
    """Return a decorator that makes a function the library op `twinops::name`."""
    return lambda body: LibraryOp(name, body, tags)
