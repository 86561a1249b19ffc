"""One case, drawn on a device: its inputs, its truth, what rounding costs on it, and a verdict on a function."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from twinops.parity.judge.axes import Arguments, Cuts, apply_cuts
from twinops.parity.judge.cases import Case, OpSpec, TensorSpec, describe, tensor_specs
from twinops.parity.judge.tolerance import DRAWS_IN_DOUBT, Score, Status, block_energy, roundoff, score
from twinops.parity.judge.verdicts import OVERFLOW, BrokenContract, Fault, Heat, Unjudged, Verdict, heat_of

Tensors = dict[str, Tensor]

_BEYOND_DOUBT = 1e4


@dataclass(frozen=True)
class TrialOptions:
    """How a case is put to a function."""

    seed: int = 0
    strict: bool = True  # with the house rules, and no slack for what the usual algorithms lose
    cuts: Cuts = field(default_factory=dict)
    given: Mapping[str, Tensor] = field(default_factory=dict)  # in place of drawn tensors
    watch: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each pass of the function
    live: bool = False  # the tensors are a model's, not drawn
    known: frozenset[str] = frozenset()  # tensors already shown to be wrong, whose errors are not examined again
    draw: int = 0  # other inputs under the same seed


STRICT_OPTIONS = TrialOptions()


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


def upstream_specs(spec: OpSpec, case: Case) -> dict[str, TensorSpec]:
    return {f"d{name}": slot for name, slot in spec.outputs(case.template).items() if slot.dtype.is_floating_point}


def outline(spec: OpSpec, case: Case) -> Arguments:
    """A case's arguments, with tensors that have only shapes."""
    drawn = tensor_specs(case.template) | upstream_specs(spec, case)
    return {**case.template, **{name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in drawn.items()}}


def cut_case(spec: OpSpec, case: Case, cuts: Cuts) -> Case:
    """Probes that name places in the tensors would name the wrong ones, so they are dropped."""
    if not cuts:
        return case
    cut, drawn = apply_cuts(spec.axes, outline(spec, case), cuts), tensor_specs(case.template)
    template = {x: TensorSpec(tuple(cut[x].shape), cut[x].dtype) if x in drawn else cut[x] for x in case.template}
    return replace(case, template=template, probes=tuple(one for one in case.probes if not hasattr(one, "placed")))


class Trial:
    """`tensors` holds the floating-point arguments by name, and each output's upstream gradient as "d" + its name."""

    def __init__(
        self,
        spec: OpSpec,
        case: Case,
        function: Callable[..., Any],
        device: torch.device,
        terms: TrialOptions = STRICT_OPTIONS,
    ) -> None:
        self.spec, self.function, self.device, self.terms = spec, function, device, terms
        self._whole, self.case = case, cut_case(spec, case, terms.cuts)
        self.inputs, self.outputs = tensor_specs(self.case.template), spec.outputs(self.case.template)
        self.differentiable = all(slot.dtype.is_floating_point for slot in self.outputs.values())
        self.expected = self.outputs | {f"d{name}": slot for name, slot in self.inputs.items() if self.differentiable}
        self.options: dict[str, Any] = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in self.case.template.items()
            if name not in self.inputs
        }
        key = f"{spec.name} {case.name}" + (f" {terms.seed} {terms.draw}" if terms.seed or terms.draw else "")
        self.generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        self.tensors = self.draw(terms.given)
        self.unit = max(roundoff(slot.dtype) for slot in self.inputs.values()) if self.differentiable else 0.0
        self.truth: Tensors = {}
        self.results: Tensors = {}
        self.notes: list[str] = []
        self._cost_sums: Tensors = {}
        self._slack: Tensors = {}
        self._draws = 0
        self._judging = True
        self.reference = spec.oracle or spec.reference
        if spec.settle is not None:
            spec.settle(self)

    def draw(self, given: Mapping[str, Tensor] | None = None) -> Tensors:
        case = self._whole
        fills = {**self.spec.fills(case.template), **case.fills}

        def one(name: str, slot: TensorSpec) -> Tensor:
            if given and name in given:
                return given[name]
            noise = torch.randn(slot.shape, generator=self.generator, device=self.device)
            return (fills[name](noise) if name in fills else noise).to(slot.dtype).expand(slot.shape)

        drawn = {
            name: one(name, x) for name, x in (tensor_specs(case.template) | upstream_specs(self.spec, case)).items()
        }
        cut = apply_cuts(self.spec.axes, {**case.template, **drawn}, self.terms.cuts)
        return {name: cut[name] for name in drawn}

    def forward(
        self, function: Callable[..., Any], tensors: Tensors, frozen: Collection[str] = (), /, **options: Any
    ) -> tuple[Tensors, Tensors]:
        """(the leaves, the outputs). The `frozen` inputs need no gradient, and are no leaves."""
        inputs = {name: tensors[name].detach().requires_grad_(name not in frozen) for name in self.inputs}
        leaves = {name: x for name, x in inputs.items() if name not in frozen}
        with torch.enable_grad(), self._watched():
            returned = function(**inputs, **{**self.options, **options})
        outputs = [x for x in (returned if isinstance(returned, tuple | list) else [returned]) if x is not None]
        if not self.terms.strict:  # such as a final state that was not asked for
            outputs = outputs[: len(self.outputs)]
        if len(outputs) != len(self.outputs) or not all(isinstance(x, Tensor) for x in outputs):
            got = f"{len(outputs)} tensors" if len(outputs) != len(self.outputs) else "something that is no tensor"
            raise BrokenContract(f"expected the outputs {', '.join(self.outputs)}, got {got}")
        named = dict(zip(self.outputs, outputs, strict=True))
        for name in () if self.terms.strict else self.spec.unordered:
            named[name] = named[name].to(self.outputs[name].dtype).sort().values
        return leaves, named

    def backward(self, leaves: Tensors, outputs: Tensors, tensors: Tensors, *, retain: bool = False) -> Tensors:
        if not self.differentiable:
            return {}
        linked = {name: x for name, x in outputs.items() if x.requires_grad}
        if not linked:
            raise Fault(f"{', '.join(outputs)} has no backward pass")
        for name, x in linked.items():
            if x.shape != tensors[f"d{name}"].shape:
                raise BrokenContract(
                    f"expected {describe({name: self.outputs[name]})}, got {describe({name: x})}", name
                )
        upstream = [tensors[f"d{name}"] for name in linked]
        with self._watched():
            found = torch.autograd.grad(
                list(linked.values()), list(leaves.values()), upstream, retain_graph=retain, allow_unused=True
            )
        gradients = {}
        for (name, leaf), gradient in zip(leaves.items(), found, strict=True):
            if gradient is None and name in self.spec.constants and self._judging:
                self.house_rule(f"{name} gets no gradient")
            else:
                gradients[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
        return gradients

    def run(self, tensors: Tensors, function: Callable[..., Any] | None = None, /, **options: Any) -> Tensors:
        """Outputs by name, and gradients as "d" + the argument's name."""
        leaves, outputs = self.forward(function or self.function, tensors, **options)
        return {name: x.detach() for name, x in outputs.items()} | self.backward(leaves, outputs, tensors)

    def run_reference(self, tensors: Tensors) -> Tensors:
        self._judging = False
        try:
            with _exact_products():
                return self.run(tensors, self.reference)
        finally:
            self._judging = True

    def _watched(self) -> AbstractContextManager[Any]:
        return self.terms.watch() if self._judging else nullcontext()

    def consult_reference(self) -> None:
        """Truth is the reference in fp64. The cost of rounding is its error in fp32, on inputs moved by a roundoff."""
        self.truth = self.run_reference({name: x.double() for name, x in self.tensors.items()})
        if not self.differentiable:  # integers must match exactly
            self._cost_sums = {name: block_energy(torch.zeros_like(x)) for name, x in self.truth.items()}
            self._draws = DRAWS_IN_DOUBT
            return
        self._cost_sums, self._draws = {}, 0
        self._estimate_cost(1)
        if self.reference is self.spec.oracle and self.beyond_the_reference():
            return self._leave_the_oracle()
        if not self.terms.strict and self.spec.slack is not None:
            slack = self.spec.slack(self)
            self._slack = {name: block_energy(error) for name, error in slack.items()}

    def _leave_the_oracle(self) -> None:
        """An oracle works in fp64, so it knows neither the reference's own rounding nor where that overflows."""
        self.reference = self.spec.reference
        self.consult_reference()

    def beyond_the_reference(self) -> list[str]:
        """The results that are not finite in the reference, at their own precision."""
        return [name for name, cost in self._cost_sums.items() if not bool(cost.isfinite().all())]

    def _estimate_cost(self, draws: int) -> None:
        while self._draws < draws:
            for name, x in self.run_reference({name: self._jitter(name) for name in self.tensors}).items():
                energy = block_energy(x.to(self.expected[name].dtype).double() - self.truth[name])
                self._cost_sums[name] = self._cost_sums.get(name, 0) + energy
            self._draws += 1

    def _jitter(self, name: str) -> Tensor:
        x = self.tensors[name]
        unit = roundoff(torch.float32 if name in self.case.exact else x.dtype)
        if self.terms.live and name in self.spec.narrowed:
            unit = self.unit
        return x.float() * torch.empty(x.shape, device=x.device).uniform_(1 - unit, 1 + unit, generator=self.generator)

    def first_call(self) -> None:
        """Run the function, and hold it to what every call owes: shapes, dtypes, and hands off its inputs."""
        given = self.tensors | {name: x for name, x in self.options.items() if isinstance(x, Tensor)}
        before = {name: x.clone() for name, x in given.items()}
        self.results = self.run(self.tensors)
        for name, x in given.items():
            if not same_bits(x, before[name]):
                raise Fault(f"{name} {list(x.shape)} was overwritten", f"{name} overwritten")
        storages = {x.untyped_storage().data_ptr(): name for name, x in given.items() if x.numel()}
        for name, x in self.results.items():
            if (x.shape, x.dtype) != (slot := self.expected[name]):
                raise BrokenContract(f"expected {describe({name: slot})}, got {describe({name: x})}", name)
            if name in self.outputs and (source := storages.get(x.untyped_storage().data_ptr())):
                raise Fault(f"{name} {list(x.shape)} shares memory with {source}", f"{name} shared")

    def scores(self, results: Tensors) -> tuple[Score, ...]:
        """What is in doubt is scored again, on a better estimate of the cost."""
        costs = {name: total / self._draws + self._slack.get(name, 0) for name, total in self._cost_sums.items()}
        scores = tuple(
            score(name, x, self.truth[name], costs[name], self.unit, self.terms.live) for name, x in results.items()
        )
        if self.reference is self.spec.oracle and any(one.status == "fail" for one in scores):
            self._leave_the_oracle()
            return () if self.beyond_the_reference() else self.scores(results)
        doubted = ("fail", "inconclusive") if self.terms.strict and not self.terms.live else ("fail",)
        in_doubt = any(one.status in doubted for one in scores) and all(one.used < _BEYOND_DOUBT for one in scores)
        in_doubt &= not any(one.status == "fail" and one.tensor in self.terms.known for one in scores)
        if not in_doubt or self._draws >= DRAWS_IN_DOUBT:
            return scores
        self._estimate_cost(DRAWS_IN_DOUBT)
        return self.scores(results)

    def require_right(self, results: Tensors, condition: str = "") -> None:
        self.require_scores(self.scores(results), results, condition)

    def require_scores(self, scores: tuple[Score, ...], results: Tensors, condition: str = "") -> None:
        for one in scores:
            if one.status == "fail":
                truth, prefix = self.truth[one.tensor], f"{condition}, " if condition else ""
                allowed = one.allowed * truth.double().square().mean().sqrt().item()
                heat = self._heat(one.tensor, results[one.tensor] - truth.double(), allowed)
                raise Fault(prefix + one.explain(), prefix + one.tensor, heat, one.used)

    def require_same(self, results: Tensors, condition: str, expected: Tensors | None = None) -> None:
        """On a GPU, atomic sums change the last bits of a sound function."""
        for name, x in results.items():
            if gap := largest_gap(x, (expected or self.results)[name]):
                if self.terms.strict or self.device.type == "cpu":
                    reason = f"{condition}, {name} {list(x.shape)} changed by up to {gap:.2e}"
                    raise Fault(reason, f"{condition}, {name}")
                self.require_right(results, condition)
                self.house_rule(f"{name} does not repeat bit for bit")

    def house_rule(self, breach: str) -> None:
        """What twinops asks of its own ops, and a sound function can do otherwise."""
        if self.terms.strict:
            raise Fault(breach)
        if breach not in self.notes:
            self.notes.append(breach)

    def _heat(self, name: str, difference: Tensor, allowed: float) -> Heat:
        shapes = [slot.shape for slot in self.inputs.values() if len(slot.shape) > 2] or [(0, 0)]
        return heat_of(name, difference, allowed, (shapes[0][0], *(shape[1] for shape in shapes[:2])))


def largest_gap(a: Tensor, b: Tensor) -> float:
    """0 if they are the same, NaN for NaN."""
    same = (a == b) | (a.isnan() & b.isnan())
    return 0.0 if bool(same.all()) else (a.double() - b.double()).abs().masked_fill(same, 0).max().item()


@contextmanager
def plain_autograd(device: torch.device) -> Iterator[None]:
    with torch.inference_mode(False), torch.autocast(device.type, enabled=False):
        yield


def judge(
    spec: OpSpec, case: Case, function: Callable[..., Any], device: torch.device, terms: TrialOptions = STRICT_OPTIONS
) -> Verdict:
    """Check `function` on one case. An exception from it is a failure; running out of memory is no verdict."""
    scores: tuple[Score, ...] = ()
    notes: list[str] = []
    terms = replace(terms, strict=terms.strict and spec.strict)

    def verdict(status: Status, reason: str = "", **failure: Any) -> Verdict:
        call = describe(cut_case(spec, case, terms.cuts).template)
        return Verdict(spec.name, case.name, case.kinds, call, status, reason, scores, notes=tuple(notes), **failure)

    def refusal(reason: str, symptom: str) -> Verdict:
        if case.scope == "optional" and not terms.strict:
            return verdict("skipped", f"it need not take this call, and {reason}")
        return verdict("fail", reason, symptom=symptom)

    def overflow() -> Verdict:
        beyond = ", ".join(trial.beyond_the_reference())
        return verdict("inconclusive", f"the reference's {beyond} is not finite", symptom=OVERFLOW)

    with plain_autograd(device):
        try:
            trial = Trial(spec, case, function, device, terms)
        except Unjudged as why:
            return verdict("skipped", str(why))
        trial.consult_reference()
        if trial.beyond_the_reference():
            return overflow()
        notes = trial.notes
        try:
            trial.first_call()
            scores = trial.scores(trial.results)
            trial.require_scores(scores, trial.results)
            for probe in trial.case.probes:
                probe(trial)
        except Unjudged as why:
            return verdict("skipped", str(why))
        except BrokenContract as fault:
            return refusal(str(fault), f"form of {fault.symptom}")
        except Fault as fault:
            return verdict("fail", str(fault), symptom=fault.symptom, heat=fault.heat, used=fault.used)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            return refusal(f"raised {type(error).__name__}: {error}", f"raised {type(error).__name__}")
    if trial.beyond_the_reference():
        return overflow()
    if unsure := [one.tensor for one in scores if one.status == "inconclusive"]:
        return verdict("inconclusive", f"rounding alone swamps {', '.join(unsure)}")
    return verdict("pass")
