"""Run one case on a device: draw its inputs, compute the fp64 truth and the tolerance, and judge a function."""

import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from twinops.parity.judge.axes import Arguments, Cuts, apply_cuts
from twinops.parity.judge.cases import Case, OpSpec, TensorSpec, describe, tensor_specs
from twinops.parity.judge.tolerance import DRAWS_IN_DOUBT, Score, Status, block_energy, live_limits, roundoff, score
from twinops.parity.judge.verdicts import OVERFLOW, BrokenContract, Fault, Heat, SkipCase, Verdict, heat_map

Tensors = dict[str, Tensor]

# An error of this many times the tolerance fails on any estimate of the cost of rounding.
_CLEAR_FAILURE = 1e4


@dataclass(frozen=True)
class TrialOptions:
    """How a case is run and judged."""

    seed: int = 0
    strict: bool = True  # enforce the strict rules, and give no slack for what the usual algorithms lose
    cuts: Cuts = field(default_factory=dict)
    given: Mapping[str, Tensor] = field(default_factory=dict)  # in place of drawn tensors
    watch: Callable[[], AbstractContextManager[Any]] = nullcontext  # around each pass of the function
    live: bool = False  # the tensors are a model's activations
    known: frozenset[str] = frozenset()  # tensors already shown to be wrong, whose errors are not examined again
    draw: int = 0  # other inputs under the same seed


STRICT_OPTIONS = TrialOptions()


@contextmanager
def _without_tf32() -> Iterator[None]:
    """Turn TF32 matmuls off, since they would raise the reference's error, and so the tolerance."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(*(x.reshape(-1).contiguous().view(torch.uint8) for x in (a, b)))


def _address(x: Tensor) -> int:
    """Return where a tensor's storage is. One that is paged out has no address."""
    return x.untyped_storage().data_ptr() or id(x.untyped_storage())


def upstream_specs(spec: OpSpec, case: Case) -> dict[str, TensorSpec]:
    """Return the spec of each output's upstream gradient, by "d" and the output's name."""
    return {
        f"d{name}": tensor for name, tensor in spec.outputs(case.template).items() if tensor.dtype.is_floating_point
    }


def outline(spec: OpSpec, case: Case) -> Arguments:
    """Return a case's arguments and upstream gradients, with meta tensors for those that are drawn."""
    drawn = tensor_specs(case.template) | upstream_specs(spec, case)
    return {**case.template, **{name: torch.empty(x.shape, dtype=x.dtype, device="meta") for name, x in drawn.items()}}


def cut_case(spec: OpSpec, case: Case, cuts: Cuts) -> Case:
    """Return the case with `cuts` applied. Probes with fixed indices no longer fit it, and are dropped."""
    if not cuts:
        return case
    cut, drawn = apply_cuts(spec.axes, outline(spec, case), cuts), tensor_specs(case.template)
    template = {x: TensorSpec(tuple(cut[x].shape), cut[x].dtype) if x in drawn else cut[x] for x in case.template}
    return replace(
        case, template=template, probes=tuple(one for one in case.probes if not hasattr(one, "has_fixed_indices"))
    )


class Trial:
    """One case's inputs on a device, and the checks of a function's results on them.

    `tensors` holds the floating-point arguments by name, and each upstream gradient as "d" and its output's name.
    `options` holds the call's other arguments.
    """

    def __init__(
        self,
        spec: OpSpec,
        case: Case,
        function: Callable[..., Any],
        device: torch.device,
        options: TrialOptions = STRICT_OPTIONS,
    ) -> None:
        self.spec, self.function, self.device = spec, function, device
        self.strict, self.live = options.strict, options.live
        self._cuts, self._watch, self._known = options.cuts, options.watch, options.known
        self._uncut, self.case = case, cut_case(spec, case, options.cuts)
        self.inputs, self.outputs = tensor_specs(self.case.template), spec.outputs(self.case.template)
        self.differentiable = all(tensor.dtype.is_floating_point for tensor in self.outputs.values())
        self.expected = self.outputs | {
            f"d{name}": tensor for name, tensor in self.inputs.items() if self.differentiable
        }
        self.options: dict[str, Any] = {
            name: value.to(device, copy=True) if isinstance(value, Tensor) else value
            for name, value in self.case.template.items()
            if name not in self.inputs
        }
        key = f"{spec.name} {case.name}" + (f" {options.seed} {options.draw}" if options.seed or options.draw else "")
        self.generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode()))
        self.tensors = self.draw(options.given)
        units = (spec.matmul_roundoff(self), *(roundoff(tensor.dtype) for tensor in self.inputs.values()))
        self.unit = max(units) if self.differentiable else 0.0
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
        """Return fresh inputs and upstream gradients, except for those that are `given`."""
        case = self._uncut
        initializers = {**self.spec.fills(case.template), **case.fills}

        def one(name: str, tensor: TensorSpec) -> Tensor:
            if given and name in given:
                return given[name]
            noise = torch.randn(tensor.shape, generator=self.generator, device=self.device)
            return (initializers[name](noise) if name in initializers else noise).to(tensor.dtype).expand(tensor.shape)

        drawn = {
            name: one(name, x) for name, x in (tensor_specs(case.template) | upstream_specs(self.spec, case)).items()
        }
        cut = apply_cuts(self.spec.axes, {**case.template, **drawn}, self._cuts)
        return {name: cut[name] for name in drawn}

    def forward(
        self, function: Callable[..., Any], tensors: Tensors, frozen: Collection[str] = (), /, **options: Any
    ) -> tuple[Tensors, Tensors]:
        """Run the forward pass, and return (leaves, outputs). The `frozen` inputs do not require grad."""
        inputs = {name: tensors[name].detach().requires_grad_(name not in frozen) for name in self.inputs}
        leaves = {name: x for name, x in inputs.items() if name not in frozen}
        with torch.enable_grad(), self._watched():
            returned = function(**inputs, **{**self.options, **options})
        outputs = [x for x in (returned if isinstance(returned, tuple | list) else [returned]) if x is not None]
        if not self.strict:  # such as a final state that was not asked for
            outputs = outputs[: len(self.outputs)]
        if len(outputs) != len(self.outputs) or not all(isinstance(x, Tensor) for x in outputs):
            got = f"{len(outputs)} tensors" if len(outputs) != len(self.outputs) else "something that is no tensor"
            raise BrokenContract(f"expected the outputs {', '.join(self.outputs)}, got {got}")
        named = dict(zip(self.outputs, outputs, strict=True))
        for name in () if self.strict else self.spec.unordered:
            named[name] = named[name].to(self.outputs[name].dtype).sort().values
        return leaves, named

    def backward(self, leaves: Tensors, outputs: Tensors, tensors: Tensors, *, retain: bool = False) -> Tensors:
        """Run the backward pass, and return each leaf's gradient as "d" and its name."""
        if not self.differentiable:
            return {}
        linked = {name: x for name, x in outputs.items() if x.requires_grad}
        if not linked and not self.strict and leaves.keys() <= set(self.spec.constants):
            return {}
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
                self.fail_if_strict(f"{name} gets no gradient")
            else:
                gradients[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
        return gradients

    def run(self, tensors: Tensors, function: Callable[..., Any] | None = None, /, **options: Any) -> Tensors:
        """Run both passes. Return the outputs by name, and each gradient as "d" and its argument's name."""
        leaves, outputs = self.forward(function or self.function, tensors, **options)
        return {name: x.detach() for name, x in outputs.items()} | self.backward(leaves, outputs, tensors)

    def run_reference(self, tensors: Tensors) -> Tensors:
        self._judging = False
        try:
            with _without_tf32():
                return self.run(tensors, self.reference)
        finally:
            self._judging = True

    def _watched(self) -> AbstractContextManager[Any]:
        return self._watch() if self._judging else nullcontext()

    def compute_truth(self) -> None:
        """Compute the truth, which is the reference in fp64, and estimate the cost of rounding.

        That cost is the reference's error in fp32, on inputs that are perturbed by one roundoff.
        """
        self.truth = self.run_reference({name: x.double() for name, x in self.tensors.items()})
        if not self.differentiable:  # integers must match exactly
            self._cost_sums = {name: block_energy(torch.zeros_like(x)) for name, x in self.truth.items()}
            self._draws = DRAWS_IN_DOUBT
            return
        self._cost_sums, self._draws = {}, 0
        self._estimate_cost(1)
        if self.reference is self.spec.oracle and self.reference_overflows():
            return self._switch_to_reference()
        if not self.strict and self.spec.slack is not None:
            slack = self.spec.slack(self)
            self._slack = {name: block_energy(error) for name, error in slack.items()}

    def _switch_to_reference(self) -> None:
        """Start again on the reference: an fp64 oracle shows neither its rounding nor where it overflows."""
        self.reference = self.spec.reference
        self.compute_truth()

    def reference_overflows(self) -> list[str]:
        """Return the names of the reference's results that are not finite in their own dtype."""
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
        if name in self.spec.narrowed:
            unit = self.unit if self.live else max(unit, self.spec.matmul_roundoff(self))
        return x.float() * torch.empty(x.shape, device=x.device).uniform_(1 - unit, 1 + unit, generator=self.generator)

    def first_call(self) -> None:
        """Run the function. Check its results' shapes and dtypes, and that it neither writes nor aliases an input."""
        given = self.tensors | {name: x for name, x in self.options.items() if isinstance(x, Tensor)}
        before = {name: x.clone() for name, x in given.items()}
        self.results = self.run(self.tensors)
        for name, x in given.items():
            if not same_bits(x, before[name]):
                raise Fault(f"{name} {list(x.shape)} was overwritten", f"{name} overwritten")
        storages = {_address(x): name for name, x in given.items() if x.numel()}
        for name, x in self.results.items():
            if (x.shape, x.dtype) != (tensor := self.expected[name]):
                raise BrokenContract(f"expected {describe({name: tensor})}, got {describe({name: x})}", name)
            if name in self.outputs and (source := storages.get(_address(x))):
                raise Fault(f"{name} {list(x.shape)} shares memory with {source}", f"{name} shared")

    @property
    def _costs(self) -> Tensors:
        return {name: total / self._draws + self._slack.get(name, 0) for name, total in self._cost_sums.items()}

    def limits(self) -> Tensors:
        """Return each result's `live_limits`, estimated as carefully as for a failure."""
        if self.reference is self.spec.oracle:
            self._switch_to_reference()
        self._estimate_cost(DRAWS_IN_DOUBT)
        return {name: live_limits(self.truth[name], cost, self.unit) for name, cost in self._costs.items()}

    def scores(self, results: Tensors) -> tuple[Score, ...]:
        """Score each result. A doubtful one is scored again, with the cost of rounding averaged over more draws."""
        costs = self._costs
        scores = tuple(
            score(name, x, self.truth[name], costs[name], self.unit, live=self.live) for name, x in results.items()
        )
        if self.reference is self.spec.oracle and any(one.status == "fail" for one in scores):
            self._switch_to_reference()
            return () if self.reference_overflows() else self.scores(results)
        doubted = ("fail", "inconclusive") if self.strict and not self.live else ("fail",)
        in_doubt = any(one.status in doubted for one in scores) and all(one.used < _CLEAR_FAILURE for one in scores)
        in_doubt &= not any(one.status == "fail" and one.tensor in self._known for one in scores)
        if not in_doubt or self._draws >= DRAWS_IN_DOUBT:
            return scores
        self._estimate_cost(DRAWS_IN_DOUBT)
        return self.scores(results)

    def require_right(self, results: Tensors, condition: str = "") -> None:
        """Raise Fault if a result is out of tolerance. `condition` says how the function was run."""
        self.require_scores(self.scores(results), results, condition)

    def require_scores(self, scores: tuple[Score, ...], results: Tensors, condition: str = "") -> None:
        for one in scores:
            if one.status == "fail":
                truth, prefix = self.truth[one.tensor], f"{condition}, " if condition else ""
                allowed = one.allowed * truth.double().square().mean().sqrt().item()
                heat = self._heat(one.tensor, results[one.tensor] - truth.double(), allowed)
                raise Fault(prefix + one.explain(), prefix + one.tensor, heat, one.used)

    def require_same(self, results: Tensors, condition: str, expected: Tensors | None = None) -> None:
        """Raise Fault unless the results repeat those of the first call, or `expected`, bit for bit.

        An outside function on a GPU need only be within tolerance, since atomic adds change the last bits.
        """
        for name, x in results.items():
            if gap := max_difference(x, (expected or self.results)[name]):
                if self.strict or self.device.type == "cpu":
                    reason = f"{condition}, {name} {list(x.shape)} changed by up to {gap:.2e}"
                    raise Fault(reason, f"{condition}, {name}")
                self.require_right(results, condition)
                self.fail_if_strict(f"{name} does not repeat bit for bit")

    def fail_if_strict(self, breach: str) -> None:
        """Report a broken strict rule: as a Fault in a strict check, and otherwise as a note."""
        if self.strict:
            raise Fault(breach)
        if breach not in self.notes:
            self.notes.append(breach)

    def _heat(self, name: str, difference: Tensor, allowed: float) -> Heat:
        shapes = [tensor.shape for tensor in self.inputs.values() if len(tensor.shape) > 2] or [(0, 0)]
        return heat_map(name, difference, allowed, (shapes[0][0], *(shape[1] for shape in shapes[:2])))


def max_difference(a: Tensor, b: Tensor) -> float:
    """Return the largest absolute difference. NaN equals NaN, and differs from a number by NaN."""
    same = (a == b) | (a.isnan() & b.isnan())
    return 0.0 if bool(same.all()) else (a.double() - b.double()).abs().masked_fill(same, 0).max().item()


@contextmanager
def default_autograd(device: torch.device) -> Iterator[None]:
    """Turn off any inference mode and autocast that the caller is in."""
    # Leaving inference mode also turns autograd's threads on, and the caller may be holding up the GPU's.
    threads = torch.autograd.is_multithreading_enabled()
    with (
        torch.inference_mode(False),
        torch.autograd.set_multithreading_enabled(threads),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def judge(
    spec: OpSpec, case: Case, function: Callable[..., Any], device: torch.device, terms: TrialOptions = STRICT_OPTIONS
) -> Verdict:
    """Check `function` on one case, with `terms` as the trial's options.

    An exception from the function is a failure, except that an out-of-memory error is raised again.
    """
    scores: tuple[Score, ...] = ()
    notes: list[str] = []
    options = replace(terms, strict=terms.strict and spec.strict)

    def verdict(status: Status, reason: str = "", **failure: Any) -> Verdict:
        call = describe(cut_case(spec, case, options.cuts).template)
        return Verdict(
            spec.name,
            case.name,
            case.kinds,
            call=call,
            status=status,
            reason=reason,
            scores=scores,
            notes=tuple(notes),
            **failure,
        )

    def refusal(reason: str, symptom: str) -> Verdict:
        if case.scope == "optional" and not options.strict:
            return verdict("skipped", f"it need not take this call, and {reason}")
        return verdict("fail", reason, symptom=symptom)

    def overflow() -> Verdict:
        names = ", ".join(trial.reference_overflows())
        return verdict("inconclusive", f"the reference's {names} is not finite", symptom=OVERFLOW)

    with default_autograd(device):
        try:
            trial = Trial(spec, case, function, device, options)
        except SkipCase as why:
            return verdict("skipped", str(why))
        trial.compute_truth()
        if trial.reference_overflows():
            return overflow()
        notes = trial.notes
        try:
            trial.first_call()
            scores = trial.scores(trial.results)
            trial.require_scores(scores, trial.results)
            for probe in trial.case.probes:
                probe(trial)
        except SkipCase as why:
            return verdict("skipped", str(why))
        except BrokenContract as fault:
            return refusal(str(fault), f"form of {fault.symptom}")
        except Fault as fault:
            return verdict("fail", str(fault), symptom=fault.symptom, heat=fault.heat, used=fault.used)
        except torch.OutOfMemoryError:
            raise
        except (Exception, SystemExit) as error:
            return refusal(f"raised {type(error).__name__}: {error}", f"raised {type(error).__name__}")
    if trial.reference_overflows():
        return overflow()
    if unsure := [one.tensor for one in scores if one.status == "inconclusive"]:
        return verdict("inconclusive", f"rounding alone swamps {', '.join(unsure)}")
    return verdict("pass")
