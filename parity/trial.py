"""One case, drawn on a device: its inputs, its truth, what rounding costs on it, and a verdict on a function."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from twinops.parity.cases import Case, OpSpec, Slot, describe, slots
from twinops.parity.tolerance import Score, Status, block_energy, roundoff, score

Tensors = dict[str, Tensor]

# Where one rounding error decides a whole block, a single draw of noise can be many times too small.
_DRAWS_IN_DOUBT = 16


class Fault(Exception):
    """The function under test did something wrong. The message names the tensor."""


@dataclass(frozen=True)
class Verdict:
    op: str
    case: str
    kinds: str
    call: str
    status: Status
    reason: str = ""
    scores: tuple[Score, ...] = ()
    backend: str = ""


@contextmanager
def _exact_products() -> Iterator[None]:
    """TF32 in the reference would widen the allowance."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(x.reshape(-1).contiguous().view(torch.uint8) for x in (a, b)))


class Trial:
    """`tensors` holds the floating-point arguments by name, and each output's upstream gradient as "d" + its name."""

    def __init__(self, spec: OpSpec, case: Case, function: Callable[..., Any], device: torch.device) -> None:
        self.spec, self.case, self.function, self.device = spec, case, function, device
        self.inputs, self.outputs = slots(case.template), spec.outputs(case.template)
        self.differentiable = all(slot.dtype.is_floating_point for slot in self.outputs.values())
        self.expected = self.outputs | {f"d{name}": slot for name, slot in self.inputs.items() if self.differentiable}
        self.options: dict[str, Any] = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in case.template.items()
            if name not in self.inputs
        }
        self.generator = torch.Generator(device).manual_seed(zlib.crc32(f"{spec.name} {case.name}".encode()))
        self.tensors = self.draw()
        self.unit = max(roundoff(slot.dtype) for slot in self.inputs.values()) if self.differentiable else 0.0
        self.truth: Tensors = {}
        self.results: Tensors = {}
        self._cost_sums: Tensors = {}
        self._draws = 0
        self.reference = spec.reference
        if spec.settle is not None:
            spec.settle(self)

    def draw(self) -> Tensors:
        fills = {**self.spec.fills(self.case.template), **self.case.fills}

        def one(name: str, slot: Slot) -> Tensor:
            noise = torch.randn(slot.shape, generator=self.generator, device=self.device)
            return (fills[name](noise) if name in fills else noise).to(slot.dtype).expand(slot.shape)

        upstream = {f"d{name}": slot for name, slot in self.outputs.items() if self.differentiable}
        return {name: one(name, slot) for name, slot in (self.inputs | upstream).items()}

    def forward(self, function: Callable[..., Any], tensors: Tensors, **options: Any) -> tuple[Tensors, Tensors]:
        """(the leaves, the outputs)"""
        leaves = {name: tensors[name].detach().requires_grad_() for name in self.inputs}
        with torch.enable_grad():
            returned = function(**leaves, **{**self.options, **options})
        outputs = [x for x in (returned if isinstance(returned, tuple | list) else [returned]) if x is not None]
        if len(outputs) != len(self.outputs):
            raise Fault(f"expected the outputs {', '.join(self.outputs)}, got {len(outputs)} tensors")
        return leaves, dict(zip(self.outputs, outputs, strict=True))

    def backward(self, leaves: Tensors, outputs: Tensors, tensors: Tensors, *, retain: bool = False) -> Tensors:
        if not self.differentiable:
            return {}
        linked = {name: x for name, x in outputs.items() if x.requires_grad}
        upstream = [tensors[f"d{name}"] for name in linked]
        gradients = torch.autograd.grad(
            list(linked.values()), list(leaves.values()), upstream, retain_graph=retain, materialize_grads=True
        )
        return {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}

    def run(self, tensors: Tensors, function: Callable[..., Any] | None = None, /, **options: Any) -> Tensors:
        """Outputs by name, and gradients as "d" + the argument's name."""
        leaves, outputs = self.forward(function or self.function, tensors, **options)
        return {name: x.detach() for name, x in outputs.items()} | self.backward(leaves, outputs, tensors)

    def consult_reference(self) -> None:
        """Truth is the reference in fp64. The cost of rounding is its error in fp32, on inputs moved by a roundoff."""
        with _exact_products():
            self.truth = self.run({name: x.double() for name, x in self.tensors.items()}, self.reference)
        if self.differentiable:
            self._estimate_cost(1)
        else:  # integers must match exactly
            self._cost_sums = {name: block_energy(torch.zeros_like(x)) for name, x in self.truth.items()}
            self._draws = _DRAWS_IN_DOUBT

    def _estimate_cost(self, draws: int) -> None:
        while self._draws < draws:
            with _exact_products():
                moved = self.run({name: self._jitter(name) for name in self.tensors}, self.reference)
            for name, x in moved.items():
                energy = block_energy(x.to(self.expected[name].dtype).double() - self.truth[name])
                self._cost_sums[name] = self._cost_sums.get(name, 0) + energy
            self._draws += 1

    def _jitter(self, name: str) -> Tensor:
        x = self.tensors[name]
        unit = roundoff(torch.float32 if name in self.case.exact else x.dtype)
        return x.float() * torch.empty(x.shape, device=x.device).uniform_(1 - unit, 1 + unit, generator=self.generator)

    def first_call(self) -> None:
        """Run the function, and hold it to what every call owes: shapes, dtypes, and hands off its inputs."""
        given = self.tensors | {name: x for name, x in self.options.items() if isinstance(x, Tensor)}
        before = {name: x.clone() for name, x in given.items()}
        self.results = self.run(self.tensors)
        for name, x in given.items():
            if not same_bits(x, before[name]):
                raise Fault(f"{name} {list(x.shape)} was overwritten")
        storages = {x.untyped_storage().data_ptr(): name for name, x in given.items() if x.numel()}
        for name, slot in self.expected.items():
            x = self.results[name]
            if (x.shape, x.dtype) != slot:
                raise Fault(f"expected {describe({name: slot})}, got {describe({name: x})}")
            if name in self.outputs and (source := storages.get(x.untyped_storage().data_ptr())):
                raise Fault(f"{name} {list(x.shape)} shares memory with {source}")

    def scores(self, results: Tensors) -> tuple[Score, ...]:
        """Anything but a pass is scored again, on a better estimate of the cost."""
        costs = {name: total / self._draws for name, total in self._cost_sums.items()}
        scores = tuple(score(name, x, self.truth[name], costs[name], self.unit) for name, x in results.items())
        in_doubt = any(one.status != "pass" for one in scores) and all(math.isfinite(one.error) for one in scores)
        if not in_doubt or self._draws >= _DRAWS_IN_DOUBT:
            return scores
        self._estimate_cost(_DRAWS_IN_DOUBT)
        return self.scores(results)

    def require_right(self, results: Tensors, condition: str) -> None:
        if failed := [one for one in self.scores(results) if one.status == "fail"]:
            raise Fault(f"{condition}, {failed[0].explain()}")

    def require_same(self, results: Mapping[str, Tensor], condition: str, expected: Tensors | None = None) -> None:
        for name, x in results.items():
            other = (expected or self.results)[name]
            if not bool(((x == other) | (x.isnan() & other.isnan())).all()):
                gap = (x.double() - other.double()).abs().max().item()
                raise Fault(f"{condition}, {name} {list(x.shape)} changed by up to {gap:.2e}")


def judge(spec: OpSpec, case: Case, function: Callable[..., Any], device: torch.device) -> Verdict:
    """Check `function` on one case. An exception from it is a failure; running out of memory is no verdict."""
    scores: tuple[Score, ...] = ()

    def verdict(status: Status, reason: str = "") -> Verdict:
        return Verdict(spec.name, case.name, case.kinds, describe(case.template), status, reason, scores)

    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        trial = Trial(spec, case, function, device)
        trial.consult_reference()
        try:
            trial.first_call()
            scores = trial.scores(trial.results)
            if failed := [one for one in scores if one.status == "fail"]:
                return verdict("fail", failed[0].explain())
            for probe in case.probes:
                probe(trial)
        except Fault as fault:
            return verdict("fail", str(fault))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return verdict("fail", f"raised {type(error).__name__}: {error}")
    if unsure := [one.tensor for one in scores if one.status == "inconclusive"]:
        return verdict("inconclusive", f"rounding alone swamps {', '.join(unsure)}")
    return verdict("pass")
