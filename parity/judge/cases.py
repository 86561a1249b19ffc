"""An op's spec and its cases, as data. Tensors are drawn only when a case runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from twinops.parity.judge.axes import Axes

if TYPE_CHECKING:
    from twinops.parity.judge.trial import Trial


class TensorSpec(NamedTuple):
    """The shape and dtype of a floating-point tensor whose values are drawn later."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def leading(self, *sizes: int) -> "TensorSpec":
        """Return a copy with these sizes on the first dims."""
        return TensorSpec((*sizes, *self.shape[len(sizes) :]), self.dtype)


# A call's arguments by name: tensor specs, integer tensors and plain options.
Template = Mapping[str, Any]
# Turns standard normal noise into an argument's values. A smaller result is expanded with a stride of 0.
Initializer = Callable[[Tensor], Tensor]
# A further check of a trial. It raises `Fault` if it finds one.
Probe = Callable[["Trial"], None]


# A longer call is checked at its own length: a fault that shows at one size alone has so far been at a large one.
MAX_RANGE_LENGTH = 4096


class DynamicSize(NamedTuple):
    """A size that may differ between the calls that one certificate covers. `places` is its dim in each tensor.

    A sequence length is certified in ranges, up to `longest`. Any other size is covered from 1 to the checked one.
    """

    name: str
    places: Mapping[str, int]
    longest: int = 0


@dataclass(frozen=True)
class Case:
    """One test of an op: the call, how its inputs are drawn, and any further checks.

    kinds: the kinds of fault that it aims at, such as `FaultKind.RAGGED | FaultKind.EMPTY`, or any words.
    fills: initializers by argument, or by "d" and an output's name for an upstream gradient.
    exact: arguments that a correct op never rounds again, so that their dtype adds nothing to the tolerance.
    scope: an outside function may refuse an "optional" case, and gets a "house" case only in a strict check.
    """

    name: str
    kinds: str
    template: Template
    fills: Mapping[str, Initializer] = field(default_factory=dict)
    probes: tuple[Probe, ...] = ()
    needs_gpu: bool = False
    gpu_bytes: int = 0
    exact: tuple[str, ...] = ()
    scope: Literal["core", "optional", "house"] = "core"

    def renamed(self, family: str) -> "Case":
        """Return a copy whose name starts with `family`."""
        return replace(self, name=f"{family}: {self.name}")


@dataclass(frozen=True)
class OpSpec:
    """Everything that the sweep, the gate, the tests and the benchmarks know about an op.

    Every `TensorSpec` of a template is differentiated, unless the outputs are integers.
    """

    name: str
    reference: Callable[..., Any]
    # The name, shape and dtype of each output that is not None, in order.
    outputs: Callable[[Template], dict[str, TensorSpec]]
    # Initializers with values like those in training, for the arguments that normal noise does not suit.
    fills: Callable[[Template], Mapping[str, Initializer]]
    # Small, hard cases that keep a call's widths, dtypes and options, and so run the same compiled kernels.
    hostile: Callable[[Template], list[Case]]
    # The sweep's cases in one dtype, by family. The cases of a family share their compiled kernels.
    families: Callable[[torch.dtype], dict[str, list[Case]]]
    # Arguments whose length or value changes with the data or the step. A signature has only their types.
    ragged: tuple[str, ...] = ()
    # For an op that makes a discrete choice: moves a trial's inputs away from ties, and fixes the reference's choice.
    settle: Probe | None = None
    # The axes along which a failing call is shrunk.
    axes: Axes = lambda arguments: {}
    # A call with no optional keyword, from a dtype and the sizes of `--shape`. Raises ValueError if they do not fit.
    shaped: Callable[[torch.dtype, tuple[int, ...]], Template] | None = None
    # Arguments that the op rounds to the call's coarsest dtype. On a model's data, that error does not average out.
    narrowed: tuple[str, ...] = ()
    # Extra tolerance for outside functions: the error that the usual algorithms add to each element of a result.
    slack: Callable[["Trial"], Mapping[str, Tensor]] | None = None
    # For outside functions: arguments that may get no gradient, and outputs whose last dim may come in any order.
    constants: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    # False where the fast op is another library's kernel, which is then judged as an outside function is.
    strict: bool = True
    # A quicker way to the reference's fp64 values. A function that fails against it is judged again by the reference.
    oracle: Callable[..., Any] | None = None
    # The rest is for the gate. The sizes that it certifies in ranges, and how integer arguments follow a resize.
    free: Callable[[Template], Sequence[DynamicSize]] = lambda template: ()
    refit: Callable[[Template], Template] = lambda template: template
    # The cost of a check in elements, where that grows faster than its tensors. It limits how far a range reaches.
    work: Callable[[Template], int] = lambda template: 0
    # Cases at a call's own length, with other values of its `ragged` arguments.
    variations: Callable[[Template], list[Case]] = lambda template: []
    # What a call's host-side `ragged` arguments ask for, such as a top-k. Each new one is checked when it comes.
    setting: Callable[[Mapping[str, Any]], str] = lambda arguments: ""
    # For a model's own kernel: how coarsely it may round the `narrowed` arguments of any dtype, as autocast does.
    matmul_roundoff: Callable[["Trial"], float] = lambda trial: 0.0


def optional(*cases: Case) -> list[Case]:
    """Mark cases as ones that an outside function may refuse."""
    return [replace(case, scope="optional") if case.scope == "core" else case for case in cases]


def strict_only(*cases: Case) -> list[Case]:
    """Mark cases as ones that only a strict check runs."""
    return [replace(case, scope="house") for case in cases]


def sizes_of(shape: tuple[int, ...], *names: str) -> tuple[int, ...]:
    """Return the sizes of `--shape`. Raise ValueError unless there is one for each name."""
    if len(shape) != len(names):
        raise ValueError(f"it takes {','.join(names)}")
    return shape


def tensor_specs(template: Template) -> dict[str, TensorSpec]:
    return {name: value for name, value in template.items() if isinstance(value, TensorSpec)}


def batch_and_tokens(template: Template, *names: str) -> list[DynamicSize]:
    """Return dims 0 and 1 of the named tensors as free sizes. A tensor that the call lacks is ignored."""
    given = [name for name in names if template.get(name) is not None]
    return [
        DynamicSize("batch", dict.fromkeys(given, 0)),
        DynamicSize("tokens", dict.fromkeys(given, 1), MAX_RANGE_LENGTH),
    ]


def leading_sizes(template: Template, *names: str, max_rows: int = MAX_RANGE_LENGTH) -> list[DynamicSize]:
    """Return every dim but the last of the named tensors as free sizes.

    The longest dim after the batch counts as the sequence length, since heads may come before tokens.
    """
    given = [name for name in names if template.get(name) is not None]
    *shape, _ = template[given[0]].shape
    if len(shape) < 2:
        return [DynamicSize("rows", dict.fromkeys(given, 0), max_rows)] * len(shape)
    labels = ["batch", *(["tokens"] if len(shape) == 2 else (f"axis{axis}" for axis in range(1, len(shape))))]
    length = max(range(1, len(shape)), key=shape.__getitem__)
    return [
        DynamicSize(label, dict.fromkeys(given, axis), MAX_RANGE_LENGTH * (axis == length))
        for axis, label in enumerate(labels)
    ]


def is_mask_or_index(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def template_of(arguments: Mapping[str, Any], ragged: tuple[str, ...]) -> Template:
    """Return the template of a real call, with each floating-point tensor replaced by its shape and dtype."""

    def entry(name: str, value: Any) -> Any:
        if is_mask_or_index(value):
            return value.detach().clone()
        if isinstance(value, Tensor):
            return value.item() if name in ragged else TensorSpec(tuple(value.shape), value.dtype)
        return tuple(value) if isinstance(value, list) else value

    return {name: entry(name, value) for name, value in arguments.items()}


def tupled(value: Any) -> Any:
    """Return an option from JSON, with its lists as tuples again."""
    return tuple(map(tupled, value)) if isinstance(value, list) else value


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
    return short.get(dtype, str(dtype).removeprefix("torch."))


def describe(template: Template, ragged: tuple[str, ...] = ()) -> str:
    """Return a call as one line of text. With the op's `ragged` arguments, this is the call's signature."""
    parts = []
    for name, value in template.items():
        if isinstance(value, TensorSpec | Tensor):
            shape = "*" if name in ragged else ", ".join(map(str, value.shape))
            parts.append(f"{name}={dtype_name(value.dtype)}[{shape}]")
        elif value is not None:
            parts.append(f"{name}=*" if name in ragged else f"{name}={value!r}")
    return ", ".join(parts)


def times(factor: float) -> Initializer:
    return lambda noise: noise * factor


def plus(offset: float) -> Initializer:
    return lambda noise: noise + offset


def constant(value: float) -> Initializer:
    return lambda noise: torch.full_like(noise, value)


def repeated(initializer: Initializer = lambda noise: noise, axis: int = 0) -> Initializer:
    """Return an initializer with the same values all along an axis, as a view with a stride of 0."""
    return lambda noise: initializer(noise).narrow(axis, 0, 1)
