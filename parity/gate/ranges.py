"""The ranges of sizes that one certificate covers, and the cases at their edges."""

from collections.abc import Iterator, Mapping, Sequence
from math import prod

from torch import Tensor

from twinops.parity.judge.cases import (
    Case,
    DynamicSize,
    OpSpec,
    Template,
    TensorSpec,
    describe,
    dtype_name,
    tensor_specs,
)
from twinops.parity.judge.fault_kinds import FaultKind

# The least and the most of each free size, by its name.
Range = Mapping[str, tuple[int, int]]

_FIRST_TOP, _GROWTH = 256, 4
# A range reaches beyond its first call only as far as keeps each tensor within this.
_MOST_ELEMENTS = 2**26


def _free_sizes(free: Sequence[DynamicSize], template: Template) -> dict[str, int]:
    """Return the call's free sizes by name, or none if its tensors disagree on one, so that the call fails."""
    sizes = {}
    for size in free:
        found = {template[name].shape[axis] for name, axis in size.places.items()}
        if len(found) != 1:
            return {}
        sizes[size.name] = found.pop()
    return sizes


def family_of(spec: OpSpec, template: Template) -> tuple[str, dict[str, int]]:
    """Return the call's signature with names for its free sizes, as in `x=bf16[batch, tokens, 64]`, and those sizes."""
    if not (sizes := _free_sizes(free := spec.free(template), template)):
        return describe(template, spec.ragged), {}
    names = {place: size.name for size in free for place in size.places.items()}

    def argument(name: str, value: object) -> str:
        if isinstance(value, TensorSpec):
            shape = [names.get((name, axis), str(size)) for axis, size in enumerate(value.shape)]
        elif isinstance(value, Tensor) and name not in spec.ragged:
            shape = ["*"] * value.ndim  # it follows the other tensors' sizes
        else:
            return describe({name: value}, spec.ragged)
        return f"{name}={dtype_name(value.dtype)}[{', '.join(shape)}]"

    return ", ".join(argument(name, value) for name, value in template.items() if value is not None), sizes


def describe_range(sizes: Range) -> str:
    return ", ".join(f"{name} {least}" + f" to {most}" * (most > least) for name, (least, most) in sizes.items())


def covers(covered: Range, sizes: Mapping[str, int]) -> bool:
    return bool(sizes) and covered.keys() == sizes.keys() and all(a <= sizes[x] <= b for x, (a, b) in covered.items())


def resized(spec: OpSpec, template: Template, sizes: Mapping[str, int]) -> Template:
    return spec.refit(_with_sizes(spec, template, sizes))


def _with_sizes(spec: OpSpec, template: Template, sizes: Mapping[str, int]) -> Template:
    shapes = {name: list(slot.shape) for name, slot in tensor_specs(template).items()}
    for size in spec.free(template):
        for name, axis in size.places.items():
            shapes[name][axis] = sizes[size.name]
    return {**template, **{name: TensorSpec(tuple(x), template[name].dtype) for name, x in shapes.items()}}


def ranges_around(spec: OpSpec, template: Template) -> Iterator[Range]:
    """Yield the range to try first, and then one that ends at the call itself, in case that does not fit."""
    sizes = _free_sizes(free := spec.free(template), template)
    lengths = [size for size in free if size.longest]
    if not sizes or not all(sizes.values()) or any(sizes[size.name] > size.longest for size in lengths):
        return
    wide = {name: (1, size) for name, size in sizes.items()}
    wide |= {size.name: _band(sizes[size.name]) for size in lengths}
    while _elements(spec, template, {name: most for name, (_, most) in wide.items()}) > _MOST_ELEMENTS:
        if not (roomy := [size.name for size in lengths if wide[size.name][1] // 2 >= sizes[size.name]]):
            break
        wide |= {name: (wide[name][0], wide[name][1] // 2) for name in roomy}
    yield wide
    if (narrow := {name: (least, sizes[name]) for name, (least, _) in wide.items()}) != wide:
        yield narrow


def _band(length: int) -> tuple[int, int]:
    """Return the range that holds a length: 1, 2 to 256, 257 to 1,024, 1,025 to 4,096, and so on.

    One token is decoding, which has kernels of its own.
    """
    if length == 1:
        return 1, 1
    least, most = 2, _FIRST_TOP
    while length > most:
        least, most = most + 1, most * _GROWTH
    return least, most


def _elements(spec: OpSpec, template: Template, sizes: Mapping[str, int]) -> int:
    template = _with_sizes(spec, template, sizes)
    return max(spec.work(template), *(prod(slot.shape) for slot in tensor_specs(template).values()))


def edge_cases(spec: OpSpec, template: Template, covered: Range) -> list[Case]:
    """Return cases at the largest sizes, at the same with every length one shorter, and at the smallest."""
    lengths = {size.name for size in spec.free(template) if size.longest}
    corners = [
        {name: most for name, (_, most) in covered.items()},
        {name: max(least, most - (name in lengths)) for name, (least, most) in covered.items()},
        {name: least for name, (least, _) in covered.items()},
    ]
    names = {", ".join(f"{name} {size}" for name, size in sizes.items()): sizes for sizes in corners}
    return [
        Case(f"the range's edge, {name}", FaultKind.RAGGED | FaultKind.MISCOMPILE, resized(spec, template, x))
        for name, x in names.items()
    ]
