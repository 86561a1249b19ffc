"""The distinct calls of a run, without their values: how they are stored, and read back as templates to check."""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops.errors import UsageError, require_version
from twinops.files import read_text, write_atomically
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.cases import Template, describe, dtype_name, template_of, tupled
from twinops.parity.judge.foreign import ForeignKernel
from twinops.parity.registry import find_spec

CALLS_VERSION = 1
_DTYPES = {dtype_name(one): one for one in vars(torch).values() if isinstance(one, torch.dtype)}
_MAX_BYTES = 2**30  # a certificate has every score of every case


class TensorLayout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # a certificate has none

    def empty(self) -> Tensor:
        """Return a meta tensor with this layout."""
        x = torch.empty(self.shape, dtype=_DTYPES[self.dtype], device="meta")
        return x if self.strides is None else x.new_empty_strided(self.shape, self.strides)


@dataclass(frozen=True)
class RecordedCall:
    op: str
    kernel: str | None  # the function that the model called by itself, whose keywords are then among the arguments
    tensors: Mapping[str, TensorLayout]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, op: str, kernel: str | None, arguments: Arguments) -> "RecordedCall":
        ragged = find_spec(op).ragged
        given = {name: x for name, x in arguments.items() if x is not None}
        scalars = {
            name: x.item() for name, x in given.items() if name in ragged and isinstance(x, Tensor) and not x.ndim
        }
        tensors = {
            name: TensorLayout(dtype_name(x.dtype), tuple(x.shape), x.stride())
            for name, x in given.items()
            if isinstance(x, Tensor) and name not in scalars
        }
        return cls(
            op, kernel, tensors, {name: tupled(x) for name, x in (given | scalars).items() if name not in tensors}
        )

    @property
    def arguments(self) -> Arguments:
        return {name: layout.empty() for name, layout in self.tensors.items()} | dict(self.options)

    @property
    def key(self) -> str:
        """Return the key that tells calls apart. It leaves out the arguments that change with the data."""
        ragged = find_spec(self.op).ragged
        strides = [layout.strides for name, layout in self.tensors.items() if name not in ragged]
        return repr((self.op, self.kernel, describe(self.arguments, ragged), strides))

    @property
    def strides(self) -> dict[str, tuple[int, ...]]:
        """Return the strides of the floating-point tensors that were not contiguous."""
        tensors = {name: layout.empty() for name, layout in self.tensors.items()}
        return {name: x.stride() for name, x in tensors.items() if x.is_floating_point() and not x.is_contiguous()}

    @property
    def dtype(self) -> torch.dtype:
        return next(x.dtype for x in map(TensorLayout.empty, self.tensors.values()) if x.is_floating_point())

    def in_the_ops_terms(self) -> "RecordedCall":
        """Return the call without the keywords of the kernel that made it, for another kernel to take."""
        if self.kernel is None:
            return self
        given = self.arguments
        plain = ForeignKernel(self.op, self.kernel).express(given)
        kept = {
            name: given[name] for name, x in plain.items() if isinstance(x, Tensor) and x.shape == given[name].shape
        }
        return RecordedCall.of(self.op, None, plain | kept)

    def template(self) -> Template:
        """Return the call with the op's defaults, and with made-up offsets, labels and masks: a run's are its data."""
        spec, made = find_spec(self.op), self.arguments
        for name, x in made.items():
            if isinstance(x, Tensor) and not x.is_floating_point():
                made[name] = torch.full(x.shape, x.dtype == torch.bool, dtype=x.dtype)
        defaults = {name: one.default for name, one in inspect.signature(spec.reference).parameters.items()}
        defaults = {name: value for name, value in defaults.items() if value is not inspect.Parameter.empty}
        return spec.refit(defaults | dict(template_of(made, spec.ragged)))


def calls_file(folder: Path, rank: int) -> Path:
    return folder / (f"calls-rank-{rank}.jsonl" if rank else "calls.jsonl")


def write_calls(path: Path, calls: Iterable[RecordedCall]) -> None:
    def row(call: RecordedCall) -> dict[str, Any]:
        tensors = {name: layout._asdict() for name, layout in call.tensors.items()}
        return {"format_version": CALLS_VERSION, **asdict(replace(call, tensors={})), "tensors": tensors}

    write_atomically(path, "".join(json.dumps(row(call)) + "\n" for call in calls))


@contextmanager
def _reading(path: Path) -> Iterator[str]:
    try:
        yield read_text(path, _MAX_BYTES)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RuntimeError, StopIteration) as error:
        raise UsageError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _valid(call: RecordedCall) -> RecordedCall:
    call.arguments, call.dtype  # noqa: B018
    return call


def read_calls(path: Path) -> list[RecordedCall]:
    calls = []
    with _reading(path) as text:
        for row in map(json.loads, filter(str.strip, text.split("\n"))):
            require_version(path, row["format_version"], CALLS_VERSION)
            tensors = {
                name: TensorLayout(*(tupled(x[key]) for key in TensorLayout._fields))
                for name, x in row["tensors"].items()
            }
            options = {name: tupled(x) for name, x in row["options"].items()}
            calls.append(_valid(RecordedCall(str(row["op"]), row["kernel"] and str(row["kernel"]), tensors, options)))
    return calls


def _parse_call(op: str, text: str) -> RecordedCall:
    """Parse a call as `describe` writes it, such as "x=fp32[4, 8], eps=1e-06"."""
    call: Any = ast.parse(f"call({text.replace('[]', '[()]')})", mode="eval").body
    tensors, options = {}, {}
    for one in call.keywords:
        if isinstance(one.value, ast.Subscript):
            sizes = ast.literal_eval(one.value.slice)
            tensors[one.arg] = TensorLayout(
                ast.unparse(one.value.value), sizes if type(sizes) is tuple else (sizes,), None
            )
        else:
            options[one.arg] = ast.literal_eval(one.value)
    return _valid(RecordedCall(op, None, tensors, options))


def _certified_calls(path: Path) -> list[RecordedCall]:
    with _reading(path) as text:
        certificate = json.loads(text)
        require_version(path, certificate["version"], 1)
        return [_parse_call(str(entry["op"]), entry["verdicts"][0]["call"]) for entry in certificate["calls"]]


def calls_in(folder: Path) -> list[RecordedCall]:
    """Return the distinct calls of all ranks of a guarded run, or those that a run of the trainer certified."""
    if not folder.is_dir():
        raise UsageError(f"--from: {folder} is {'a file: give its folder' if folder.exists() else 'not there'}")
    paths = [*folder.glob("calls.jsonl"), *sorted(folder.glob("calls-rank-*.jsonl"))]
    calls = [call for path in paths for call in read_calls(path)]
    calls += [call for path in folder.glob("certificate.json") for call in _certified_calls(path)]
    if not calls:
        raise UsageError(
            f"--from: {folder} records no call. Give the folder of a Guard, or that of a run on fast ops, "
            "after its first step"
        )
    return list({repr(call): call for call in calls}.values())
