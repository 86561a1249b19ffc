"""What is checked: an op's spec, and its cases as data. Tensors are drawn only when a case runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor

from twinops.parity.judge.axes import Axes, no_axes

if TYPE_CHECKING:
    from twinops.parity.judge.trial import Trial


class TensorSpec(NamedTuple):
    """A floating-point tensor that is yet to be drawn."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def leading(self, *sizes: int) -> "TensorSpec":
        """The same, with other sizes on the first axes."""
        return TensorSpec((*sizes, *self.shape[len(sizes) :]), self.dtype)


# A call's arguments by name: slots, integer tensors and plain options.
Template = Mapping[str, Any]
# Turns standard normal noise into an argument's values. A smaller result is expanded with a stride of 0.
Initializer = Callable[[Tensor], Tensor]
# A further check of a trial. It raises `Fault` if it finds one.
Probe = Callable[["Trial"], None]


# A longer call is checked at its own length: a fault that shows at one size alone has so far been at a large one.
LONGEST_IN_A_RANGE = 4096


class FreeSize(NamedTuple):
    """A size that may differ between the calls that one certificate covers. `places` is its axis in each tensor.

    A length has ranges up to `longest`. Any other size is covered from 1 to the one that was checked.
    """

    name: str
    places: Mapping[str, int]
    longest: int = 0


@dataclass(frozen=True)
class Case:
    """`kinds` are the faults that it aims at. `fills` go by argument, or by "d" and an output's name.

    A sound op never rounds the arguments in `exact` again, so their dtype earns no allowance.
    An outside function may refuse an "optional" case, and gets a "house" case only in a strict check.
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
        return replace(self, name=f"{family}: {self.name}")


@dataclass(frozen=True)
class OpSpec:
    """Everything that the sweep, the gate, the tests and the benchmarks know about an op.

    Every slot of a template is differentiated, unless the outputs are integers.
    """

    name: str
    reference: Callable[..., Any]
    # The name, shape and dtype of each output that is not None, in order.
    outputs: Callable[[Template], dict[str, TensorSpec]]
    # Values like those in training, for the arguments that normal noise does not suit.
    fills: Callable[[Template], Mapping[str, Initializer]]
    # Small, hard cases that keep a call's widths, dtypes and options, and so run the same builds of its kernels.
    hostile: Callable[[Template], list[Case]]
    # The sweep in one precision. The cases of a family share their builds.
    families: Callable[[torch.dtype], dict[str, list[Case]]]
    # Arguments whose length or value changes with the data or the step. A signature has only their types.
    ragged: tuple[str, ...] = ()
    # For an op that makes a discrete choice: moves a trial's inputs away from ties, and fixes the reference's choice.
    settle: Probe | None = None
    # Where a failing call can be cut.
    axes: Axes = no_axes
    # A call with no optional keyword, in a precision, from the numbers of `--shape`. Raises ValueError on others.
    shaped: Callable[[torch.dtype, tuple[int, ...]], Template] | None = None
    # Arguments that the op rounds to the call's coarsest dtype. On a model's data, that error does not average out.
    narrowed: tuple[str, ...] = ()
    # The rest is for outside functions. The error of each element of a result that usual algorithms add.
    slack: Callable[["Trial"], Mapping[str, Tensor]] | None = None
    # Arguments that may get no gradient, and outputs whose last axis may come in any order.
    constants: tuple[str, ...] = ()
    unordered: tuple[str, ...] = ()
    # False where the fast op is another library's kernel, which is then judged as an outside function is.
    strict: bool = True
    # The reference's values in fp64 by a quicker way. It can pass a function, and only the reference can fail one.
    oracle: Callable[..., Any] | None = None
    # The rest is for the gate. The sizes that have ranges, and how integer arguments follow once the slots are resized.
    free: Callable[[Template], Sequence[FreeSize]] = lambda template: ()
    refit: Callable[[Template], Template] = lambda template: template
    # What a check costs, in elements, where that outgrows its tensors. It limits how far a range reaches.
    work: Callable[[Template], int] = lambda template: 0
    # A call at its own length, with other values of its `ragged` arguments.
    variations: Callable[[Template], list[Case]] = lambda template: []
    # What a call's host-side `ragged` arguments ask for, such as a top-k. Each new one is checked when it comes.
    setting: Callable[[Mapping[str, Any]], str] = lambda arguments: ""


def optional(*cases: Case) -> list[Case]:
    return [replace(case, scope="optional") if case.scope == "core" else case for case in cases]


def house(*cases: Case) -> list[Case]:
    return [replace(case, scope="house") for case in cases]


def sizes_of(shape: tuple[int, ...], *names: str) -> tuple[int, ...]:
    if len(shape) != len(names):
        raise ValueError(f"it takes {','.join(names)}")
    return shape


def tensor_specs(template: Template) -> dict[str, TensorSpec]:
    return {name: value for name, value in template.items() if isinstance(value, TensorSpec)}


def batch_and_tokens(template: Template, *names: str) -> list[FreeSize]:
    """The first two axes of those of these tensors that the call has."""
    given = [name for name in names if template.get(name) is not None]
    return [FreeSize("batch", dict.fromkeys(given, 0)), FreeSize("tokens", dict.fromkeys(given, 1), LONGEST_IN_A_RANGE)]


def leading_sizes(template: Template, *names: str, most_rows: int = LONGEST_IN_A_RANGE) -> list[FreeSize]:
    """Every axis but the last. The length is the longest of those after the batch: heads may come before tokens."""
    given = [name for name in names if template.get(name) is not None]
    *shape, _ = template[given[0]].shape
    if len(shape) < 2:
        return [FreeSize("rows", dict.fromkeys(given, 0), most_rows)] * len(shape)
    labels = ["batch", *(["tokens"] if len(shape) == 2 else (f"axis{axis}" for axis in range(1, len(shape))))]
    length = max(range(1, len(shape)), key=shape.__getitem__)
    return [
        FreeSize(label, dict.fromkeys(given, axis), LONGEST_IN_A_RANGE * (axis == length))
        for axis, label in enumerate(labels)
    ]


def is_mask_or_index(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point()


def template_of(arguments: Mapping[str, Any], ragged: tuple[str, ...]) -> Template:
    def entry(name: str, value: Any) -> Any:
        if is_mask_or_index(value):
            return value.detach().clone()
        if isinstance(value, Tensor):
            return value.item() if name in ragged else TensorSpec(tuple(value.shape), value.dtype)
        return tuple(value) if isinstance(value, list) else value

    return {name: entry(name, value) for name, value in arguments.items()}


def dtype_name(dtype: torch.dtype) -> str:
    short = {torch.float64: "fp64", torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}
    return short.get(dtype, str(dtype).removeprefix("torch."))


def describe(template: Template, ragged: tuple[str, ...] = ()) -> str:
    """A call on one line. With an op's `ragged` arguments, this is the call's signature."""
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


def constant(value: float) -> Initializer:
    return lambda noise: torch.full_like(noise, value)


def repeated(fill: Initializer = lambda noise: noise, axis: int = 0) -> Initializer:
    """The same values all along an axis, as a view with a stride of 0."""
    return lambda noise: fill(noise).narrow(axis, 0, 1)
