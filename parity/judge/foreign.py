"""A function that a model calls by itself, from a library or its own code, as one of twinops' ops."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from inspect import Parameter
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from twinops.outside import OUTSIDE, device_of, match_parameters, source_of
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.cases import OpSpec, template_of
from twinops.parity.judge.dialects import LIBRARIES, SDPA, Dialect, Unjudged, users_dialect
from twinops.parity.judge.tolerance import roundoff
from twinops.parity.judge.trial import Trial
from twinops.parity.judge.verdicts import SkipCase
from twinops.parity.registry import find_spec

AUTOCAST = "autocast"  # the entry of a call that names the dtype of the autocast that it was made under
_MATMUL_INPUTS = ("q", "k", "v", "x", "weight")
_TF32_ROUNDOFF = 2.0**-10  # it truncates
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _sdpa(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):  # type: ignore[no-untyped-def]
    """The signature of PyTorch's function, which is written in C and shows none."""


def autograd_class(function: Callable[..., Any]) -> type[torch.autograd.Function] | None:
    """Return the `autograd.Function` whose `apply` this is, if any."""
    owner = getattr(function, "__self__", None)
    is_apply = inspect.isclass(owner) and issubclass(owner, torch.autograd.Function) and function.__name__ == "apply"
    return owner if is_apply else None


def forward_takes_context(owner: type[torch.autograd.Function]) -> bool:
    return owner.setup_context is torch.autograd.Function.setup_context


def _is_default(value: Any, parameter: Parameter | None) -> bool:
    default = None if parameter is None else parameter.default
    return value is default or (isinstance(value, int | float | str | tuple) and value == default)


def _storable(name: str, value: Any) -> Any:
    """Return an argument as a capture can hold it. A dtype becomes its name."""
    if isinstance(value, list | tuple) and not any(isinstance(one, Tensor) for one in value):
        return tuple(_storable(name, one) for one in value)
    if isinstance(value, torch.dtype):
        return str(value)
    if type(value) in (Tensor, nn.Parameter):
        if value.is_nested or value.is_meta or not value.numel():
            raise Unjudged(f"{name} is an empty, nested or meta tensor")
    elif not isinstance(value, int | float | str | None):
        raise Unjudged(f"{name} is a {type(value).__name__}")
    return value


def _restored(value: Any) -> Any:
    dtype = vars(torch).get(value[6:]) if isinstance(value, str) and value.startswith("torch.") else None
    return dtype if isinstance(dtype, torch.dtype) else value


class ForeignKernel:
    """`function` behind the names and the layout of an op, with a `spec` whose reference takes the same calls.

    `source` imports the function. One that `LIBRARIES` does not list has the op's signature, as for `--impl`.
    Without a `function`, a library's is imported on first use. A user's never is: a file must not choose what runs.
    """

    def __init__(self, op: str, source: str, function: Callable[..., Any] | None = None) -> None:
        self.op, self.source, self._function = op, source, function
        known = [dialect for dialect in LIBRARIES.get(source, ()) if dialect.op == op]
        self.is_library = bool(known)
        self._dialect: Dialect = known[0] if known else users_dialect(op)

    @classmethod
    def of(cls, op: str, function: Callable[..., Any], source: str | None = None) -> "ForeignKernel":
        """Return a user's function as `op`. Raise UsageError if its signature does not fit."""
        kernel = cls(op, source or source_of(function) or OUTSIDE, function)
        kernel.names  # noqa: B018
        return kernel

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.op, self.source)

    @cached_property
    def function(self) -> Callable[..., Any]:
        if self._function is not None:
            return self._function
        if not self.is_library:
            raise SkipCase(f"{self.source} is not here: name it with --impl")
        try:
            return resolve_name(self.source)
        except Exception as error:
            raise SkipCase(f"{self.source} cannot be imported: {type(error).__name__}: {error}") from error

    @cached_property
    def _described(self) -> Callable[..., Any]:
        """Return the callable whose signature describes the function."""
        if self.source == SDPA:
            return _sdpa
        if (owner := autograd_class(self.function)) is None:
            return self.function.forward if isinstance(self.function, nn.Module) else self.function
        return partial(owner.forward, None) if forward_takes_context(owner) else owner.forward

    @cached_property
    def _ours(self) -> Mapping[str, Parameter]:
        return inspect.signature(find_spec(self.op).reference).parameters

    @cached_property
    def _theirs(self) -> dict[str, Parameter]:
        """Return the function's parameters. A `*args` stands for those of the op that are left."""
        listed = inspect.signature(self._described).parameters.values()
        theirs = {one.name: one for one in listed if one.kind in _POSITIONAL}
        if any(one.kind is one.VAR_POSITIONAL for one in listed) and not self.is_library:
            rest = [one for one in self._ours.values() if one.kind in _POSITIONAL][len(theirs) :]
            theirs |= {one.name: one.replace(kind=Parameter.POSITIONAL_ONLY) for one in rest}
        return theirs | {one.name: one for one in listed if one.kind is one.KEYWORD_ONLY}

    @cached_property
    def names(self) -> Mapping[str, str]:
        """Return our name for each of the function's that differs from it."""
        if self.is_library:
            return self._dialect.names
        matched = match_parameters(self._ours, self._described, self.op)
        return {one.name: name for name, one in matched.items() if one.name not in self._dialect.keywords}

    def cannot_take(self, arguments: Mapping[str, Any]) -> str | None:
        """Return why the function cannot be called here, or None if it can."""
        try:
            self.function  # noqa: B018
        except SkipCase as why:
            return str(why)
        return None

    def swaps(self, call: Arguments) -> Mapping[str, tuple[int, int]]:
        """Return the two dims that the function has the other way round, by argument and output."""
        return self._dialect.swaps(call)

    def swapped(self, call: Arguments, values: Arguments) -> Arguments:
        """Turn some tensors of `call` from the function's layout to the op's, or back."""
        swaps = self.swaps(call)
        for name in swaps.keys() & values.keys():
            if isinstance(values[name], Tensor) and values[name].ndim != 4:
                raise Unjudged(f"{name} does not have four dims")
        return {name: x.transpose(*swaps[name]) if name in swaps and x is not None else x for name, x in values.items()}

    def our_names(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[str]:
        """Return our name for each argument of a real call."""
        positional = [name for name, one in self._theirs.items() if one.kind in _POSITIONAL]
        if len(args) > len(positional):
            raise Unjudged("some of its arguments have no name")
        return [self.names.get(name, name) for name in (*positional[: len(args)], *kwargs)]

    def translate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Arguments:
        """Return a real call as it is traced and kept. Raise ValueError if the reference cannot express it."""
        dialect, call = self._dialect, {}
        theirs = {self.names.get(name, name): one for name, one in self._theirs.items()}
        given = {name: one.default for name, one in theirs.items() if one.default is not one.empty}
        given |= dict(zip(self.our_names(args, kwargs), (*args, *kwargs.values()), strict=True))
        for name, value in given.items():
            is_default = _is_default(value, theirs.get(name))
            if name in dialect.hints or (is_default and value is None):
                continue
            if name in self._ours or name in dialect.keywords:
                call[name] = _storable(name, value)
                continue
            # A user vouches for a function as it is by default.
            is_off = isinstance(value, int | float | None) and not value
            if not (is_off if self.is_library else is_default):
                raise Unjudged(f"it has {name}")
            if not is_default:
                call[name] = value
        if lacking := [name for name, one in self._ours.items() if one.default is one.empty and call.get(name) is None]:
            raise Unjudged(f"it has no {lacking[0]}")
        device = device_of(call.values()).type
        if dialect.has_matmuls and torch.is_autocast_enabled(device):
            call[AUTOCAST] = str(torch.get_autocast_dtype(device)).removeprefix("torch.")
        call = {name: call[name] for name in self._ours if name in call} | call
        return dialect.admit(self.swapped(call, call))

    def arrange(self, values: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments that give the function these values."""
        theirs = {ours: name for name, ours in self.names.items()}
        kwargs = {theirs.get(name, name): _restored(x) for name, x in values.items() if name != AUTOCAST}
        listed, is_apply = list(self._theirs.values()), autograd_class(self.function) is not None
        last = max(
            (
                index
                for index, one in enumerate(listed)
                if is_apply or (one.kind is one.POSITIONAL_ONLY and one.name in kwargs)
            ),
            default=-1,
        )
        return [kwargs.pop(one.name, one.default) for one in listed[: last + 1]], kwargs

    def outputs(self, call: Arguments, returned: Any) -> dict[str, Tensor]:
        """Return the op's outputs, which come first in what the function returned."""
        expected = self.spec.outputs(template_of(call, self.spec.ragged))
        values = returned[: len(expected)] if type(returned) in (tuple, list) else [returned]
        if len(values) == len(expected) and all(isinstance(x, Tensor) for x in values):
            outputs = self.swapped(call, dict(zip(expected, values, strict=True)))
            if all(outputs[name].shape == one.shape for name, one in expected.items()):
                return outputs
        raise Unjudged(f"it does not return {self.op}'s {' and '.join(expected)} in the expected shape")

    def __call__(self, **call: Any) -> tuple[Tensor, ...]:
        args, kwargs = self.arrange(self.swapped(call, call))
        dtype = autocast_dtype(call)
        with torch.autocast(device_of(call.values()).type, dtype, enabled=dtype is not None):
            outputs = self.outputs(call, self.function(*args, **kwargs))
        for x in outputs.values():
            if x.requires_grad:  # Liger's norms reuse the memory of the upstream gradient, by design
                x.register_hook(lambda upstream: upstream if upstream is None else upstream.clone())
        expected = self.spec.outputs(template_of(call, self.spec.ragged))
        return tuple(x.to(expected[name].dtype) for name, x in outputs.items())

    def express(self, call: Arguments) -> Arguments:
        """Return the arguments of the op's own reference for a call."""
        return {name: x for name, x in self._dialect.express(call).items() if name in self._ours and x is not None}

    @cached_property
    def spec(self) -> OpSpec:
        spec, dialect = find_spec(self.op), self._dialect

        def taking_its_calls(reference: Callable[..., Any]) -> Callable[..., Any]:
            return lambda **call: dialect.finish(reference(**self.express(dialect.admit(call))), call)

        return replace(
            spec,
            reference=taking_its_calls(spec.reference),
            oracle=spec.oracle and taking_its_calls(spec.oracle),
            axes=lambda call: spec.axes(call) | dialect.axes(call),
            slack=dialect.slack or spec.slack,
            strict=False,
            # A model may call its function only where no gradient is needed.
            constants=spec.constants if self.is_library else (*self._ours, *dialect.keywords),
            narrowed=(*spec.narrowed, *_MATMUL_INPUTS) if dialect.has_matmuls else spec.narrowed,
            matmul_roundoff=_matmul_roundoff if dialect.has_matmuls else spec.matmul_roundoff,
        )


def autocast_dtype(call: Arguments) -> torch.dtype | None:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(call.get(AUTOCAST, ""))


def _matmul_roundoff(trial: Trial) -> float:
    """Return the matmul roundoff to allow: autocast's, and on a GPU TF32's, the default of Triton and cuDNN."""
    dtype = autocast_dtype(trial.options)
    return max(0.0 if dtype is None else roundoff(dtype), _TF32_ROUNDOFF * (trial.device.type == "cuda"))


def imported_kernels() -> list[list[ForeignKernel]]:
    """Return each library function that this process has imported, as each op that it can be."""
    found = []
    for source, dialects in LIBRARIES.items():
        module, _, path = source.partition(":")
        function: Any = sys.modules.get(module)
        for name in path.split("."):
            function = getattr(function, name, None)
        if function is not None:
            found.append([ForeignKernel(dialect.op, source, function) for dialect in dialects])
    return found
