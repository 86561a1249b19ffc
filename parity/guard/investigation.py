"""Find why a step went wrong: run it again with tracing, and look for the op call or the module at fault."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from twinops._compat import tree_leaves
from twinops.parity.guard.capture import IN_THE_RUN, Capture
from twinops.parity.guard.finding import (
    BEYOND_ROUNDING,
    REPEATS,
    Finding,
    agree_on_finding,
    cross_examine,
    explain_sound_reruns,
)
from twinops.parity.guard.gradients import stored_values
from twinops.parity.guard.step import Rerun, TrainingStep
from twinops.parity.guard.tracing import Call, is_recomputing
from twinops.parity.judge.verdicts import OVERFLOW

# A finite result is suspect if, since the last sound step, it has grown this many times more than its inputs.
_GROWTH = 8.0
_MAX_FINITE_SUSPECTS = 3
_OUTLIER = 1000.0  # times the last sound batch's max abs
_IGNORED = -100  # the label that torch and transformers leave out of a loss
_CPU = torch.device("cpu")
_TOP_LEVEL = "the top level"


class _Site(NamedTuple):
    layer: str
    op: str
    tensor: str


@dataclass(frozen=True)
class Usual:
    """The sizes on a sound step, without which a finite fault cannot be found."""

    calls: Mapping[_Site, float] = field(default_factory=dict)
    gains: Mapping[str, float] = field(default_factory=dict)
    batch: Mapping[str, float] = field(default_factory=dict)
    is_sound: bool = False  # there is reason to think that the present weights do not spike on other batches
    is_present: bool = True  # it was measured on the present weights


def measure_usual(step: TrainingStep) -> Usual:
    """Trace a step that was sound, and return its sizes."""
    search = _Search(usual=None)
    if search.run(step).problem:
        return Usual(batch=_batch_sizes(step))
    return Usual(search.max_abs, search.layers.gains, _batch_sizes(step), is_sound=True)


def investigate(step: TrainingStep, last_sound: TrainingStep | Usual | None = None) -> Finding:
    """Return the cause of a bad step. It must not have been applied, so that the weights are those that it had.

    `last_sound` is the latest applied step, or sizes measured earlier by a loop that cannot run an old step again.
    """
    ranks = step.model.ranks
    if finding := agree_on_finding(_check_batch(step), ranks):
        return finding
    try:
        finding = _trace(
            step, measure_usual(last_sound) if isinstance(last_sound, TrainingStep) else last_sound or Usual()
        )
    except Exception as error:  # the weights are sound, and the run must live to save them
        if not ranks.all_raised(error):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            return Finding("unknown", "the traced step does not fit in memory; lower the micro-batch size")
        return Finding("unknown", f"tracing the step raised {type(error).__name__}: {error}")
    return cross_examine(finding, step.model)


def max_abs(x: Tensor) -> float:
    """Return the largest magnitude in `x`, or infinity if it holds a NaN."""
    x = stored_values(x.detach())
    size = x.abs().max().item() if x.numel() else 0.0
    return math.inf if math.isnan(size) else float(size)


def floating_tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def is_mask(x: Tensor) -> bool:
    """Return whether `x` holds only 0 and minus infinity, as an attention mask does by design."""
    x = stored_values(x.detach())
    return bool((x.isneginf() | (x == 0)).all())


def _is_finite(values: Any) -> bool:
    return all(max_abs(x) < math.inf or is_mask(x) for x in floating_tensors(values))


class LayerFault(NamedTuple):
    layer: str
    direction: str
    value: str  # the first that is not finite


class LayerSearch:
    """Watches each module's outputs, and each autograd node that its own code made.

    `gains` has, for each module, the most by which one of its nodes multiplied the size of a gradient.
    """

    def __init__(self) -> None:
        self.fault: LayerFault | None = None
        self.gains: dict[str, float] = {}
        self._running, self._is_spoilt, self._is_innermost = [_TOP_LEVEL], False, False

    @contextmanager
    def watching(self, layers: Mapping[str, nn.Module], roots: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in [*layers.items(), *((_TOP_LEVEL, root) for root in roots)]:
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._began, name), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._ended, with_kwargs=True, always_call=True))
            yield

    def _began(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._running.append(name)

    def _ended(self, module: nn.Module, *inputs_and_output: Any) -> None:
        *inputs, output = inputs_and_output
        self._claim(output)
        name = self._running.pop() if len(self._running) > 1 else _TOP_LEVEL
        if self._is_spoilt or is_recomputing() or _is_finite(output):
            return
        self._is_spoilt, caller = True, self._running[-1]
        if _is_finite(inputs):
            spoilt = [its for its, x in module.named_parameters(recurse=False) if max_abs(x) == math.inf]
            weight = f", whose {spoilt[0]} is not finite" if spoilt else ""
            self.fault = LayerFault(name, "forward", f"the output of {name}{weight}")
        else:
            self.fault = LayerFault(caller, "forward", f"the input that {caller} gives to {name}")

    def _claim(self, values: Any) -> None:
        """Give the running module those nodes behind `values` that no module has yet."""
        nodes: list[Node | None] = [x.grad_fn for x in floating_tensors(values)]
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node.next_functions and id(self) not in node.metadata:
                node.metadata[id(self)] = True
                node.register_prehook(self._node_began)
                node.register_hook(partial(self._node_ran, self._running[-1], node.name()))
                nodes += [parent for parent, _ in node.next_functions]

    def _node_began(self, _given: Any) -> None:
        self._is_innermost = True

    def _node_ran(self, layer: str, node: str, made: Any, given: Any) -> None:
        # The node of a reentrant checkpoint runs a whole backward pass, whose own nodes have been looked at.
        is_innermost, self._is_innermost = self._is_innermost, False
        if self._is_spoilt:
            return
        before, after = (max(map(max_abs, floating_tensors(xs)), default=0.0) for xs in (given, made))
        if after < math.inf and is_innermost:
            self.gains[layer] = max(self.gains.get(layer, 0.0), after / before if before else 0.0)
        elif before < after == math.inf:
            self.fault, self._is_spoilt = LayerFault(layer, "backward", f"a gradient from {node} in {layer}"), True


@dataclass
class _Suspect:
    number: int  # of the call
    growth: float
    tensor: str
    capture: Capture


class _Search:
    """Captures the calls whose results grew more than their inputs did, and the first that differs from `earlier`.

    `usual` holds each tensor's max abs on a sound step. With None, this pass only fills `max_abs`.
    """

    def __init__(self, usual: Mapping[_Site, float] | None, earlier: "_Search | None" = None) -> None:
        self.usual, self.max_abs = usual, dict[_Site, float]()
        self.suspects: list[_Suspect] = []
        self.first_not_finite = ""  # names the first input of an op that is not finite
        self.layers = LayerSearch()
        self.sums: dict[tuple[int, str], tuple[list[float], list[float]]] = {}  # of each call's inputs and results
        self._earlier = earlier.sums if earlier else {}
        self.unrepeatable: Finding | None = None

    def run(self, step: TrainingStep) -> Rerun:
        with self.layers.watching(step.model.layers, step.model.modules.values()):
            return step.rerun(self)

    def forward(self, call: Call) -> None:
        self._inspect(call, "forward", call.inputs)

    def backward(self, call: Call) -> None:
        for suspect in self.suspects:
            if suspect.number == call.number:
                suspect.capture = replace(suspect.capture, upstream=call.capture(_CPU).upstream)
        self._inspect(call, "backward", call.inputs | call.upstream)

    def _compare_with_earlier(self, call: Call, direction: str, inputs: dict[str, Tensor]) -> None:
        given, made = ([x.detach().float().abs().sum().item() for x in xs.values()] for xs in (inputs, call.results))
        self.sums[call.number, direction] = given, made
        given_then, made_then = self._earlier.get((call.number, direction), (None, []))
        if self.unrepeatable or given != given_then:
            return
        for name, now, then in zip(call.results, made, made_then, strict=False):
            if math.isfinite(then) and not math.isclose(now, then, rel_tol=BEYOND_ROUNDING):
                detail = f"it does not repeat: on the same inputs, the sum of |{name}| was {then:.4g}, then {now:.4g}"
                self.unrepeatable = Finding("kernel", detail, _captured(call, direction), facts={"repeats": False})
                return

    def _inspect(self, call: Call, direction: str, inputs: dict[str, Tensor]) -> None:
        self._compare_with_earlier(call, direction, inputs)
        before, after = (self._growth(call, tensors) for tensors in (inputs, call.results))
        if self.usual is None or not (before and after) or any(one.growth == math.inf for one in self.suspects):
            return
        given, made = (max(growth, key=growth.__getitem__) for growth in (before, after))
        if before[given] == math.inf:
            if after[made] == math.inf and not self.first_not_finite:
                self.first_not_finite = f"the {given} that reaches {call.op} in {call.layer}"
        elif (growth := after[made] / max(1.0, before[given])) > _GROWTH:
            self.suspects.append(_Suspect(call.number, growth, made, _captured(call, direction)))
            finite = [one for one in self.suspects if one.growth < math.inf]
            if len(finite) > _MAX_FINITE_SUSPECTS:
                weakest = min(finite, key=lambda one: one.growth)
                self.suspects = [one for one in self.suspects if one is not weakest]

    def _growth(self, call: Call, tensors: dict[str, Tensor]) -> dict[str, float]:
        """Return each tensor's max abs over its usual one: infinity if it is not finite, and 0 with no usual one."""
        growth = {}
        for name, x in tensors.items():
            site, size = _Site(call.layer, call.op, name), max_abs(x)
            self.max_abs[site] = max(self.max_abs.get(site, 0.0), size)
            usual = (self.usual or {}).get(site) or math.inf
            growth[name] = size if size == math.inf else size / usual
        return growth


def _captured(call: Call, direction: str) -> Capture:
    capture = call.capture(_CPU)
    return replace(capture, facts=capture.facts | {"pass": direction})


def _batch_sizes(step: TrainingStep) -> dict[str, float]:
    """Return the max abs of each floating-point tensor of the batch."""
    sizes: dict[str, float] = {}
    for batch in step.micro_batches():
        for name, x in batch.items():
            if x.is_floating_point() and not is_mask(x):
                sizes[name] = max(sizes.get(name, 0.0), max_abs(x))
    return sizes


def _check_batch(step: TrainingStep) -> Finding | None:
    for name, size in _batch_sizes(step).items():
        if size == math.inf:
            return Finding("data", f"{name} is not finite in {step.samples}")
    return None


def _has_no_target(step: TrainingStep) -> bool:
    """Return whether the batch has labels, and all are ignored. A mean loss is then 0 / 0."""
    labels = [x for batch in step.micro_batches() for name, x in batch.items() if name.split(".")[-1] == "labels"]
    return bool(labels) and all(bool((x == _IGNORED).all()) for x in labels)


def _trace(step: TrainingStep, usual: Usual) -> Finding:
    ranks = step.model.ranks

    def look(search: _Search) -> Finding | None:
        rerun = search.run(step)
        with ranks.together(patient=True):
            own = _Evidence(step, usual, search, rerun).conclude()
        return agree_on_finding(own, ranks)

    if finding := look(first := _Search(usual.calls)):
        return finding
    if step.repeat is None:
        return Finding("unknown", "it is sound when run again uncompiled: suspect a race, the compiler or the hardware")
    for _ in range(REPEATS):
        if finding := look(_Search(first.max_abs, earlier=first)):
            if finding.cause != "kernel":  # the data and the maths are the same each time
                detail = f"it goes wrong on some runs only, so suspect a race or a card; {finding.detail}"
                finding = replace(finding, cause="unknown", detail=detail)
            return replace(finding, facts=finding.facts | {"repeats": False})
    return explain_sound_reruns(step, [step.repeat() for _ in range(REPEATS)])


@dataclass(frozen=True)
class _Evidence:
    step: TrainingStep
    usual: Usual
    search: _Search
    rerun: Rerun

    def conclude(self) -> Finding | None:
        """Return the cause, or None if the traced step is sound."""
        # Some loops learn their batch only by tracing it.
        if finding := _check_batch(self.step) or self._judge_suspects() or self.search.unrepeatable:
            return finding
        if not self.rerun.problem:
            return None
        if self.rerun.is_finite:
            return self._explain_spike()
        began_here = self.step.began_on in (None, self.step.model.ranks.rank)
        if math.isnan(self.rerun.loss) and began_here and _has_no_target(self.step):
            return Finding(
                "data", f"every label is {_IGNORED} in {self.step.samples}, so the loss is a mean of nothing"
            )
        names, fault = self.rerun.not_finite, self.search.layers.fault
        if math.isfinite(self.rerun.loss):
            first = self.search.first_not_finite or (f"the gradient of {names[0]}" if names else "the loss")
        else:  # all that the backward pass shows follows from that
            first, fault = "the loss", fault if fault and fault.direction == "forward" else None
        detail = f"no op call makes it so, and the first value that is not finite is {fault.value if fault else first}"
        facts = {"layer": fault.layer, "pass": fault.direction} if fault else {}
        return replace(self._data_or_maths(detail), facts=facts)

    def _judge_suspects(self) -> Finding | None:
        model = self.step.model
        for capture in (suspect.capture for suspect in self.search.suspects):
            verdict = capture.judge(model.function_of(capture), model.device)
            if verdict.status == "fail" and model.backend_of(capture) != "reference":
                once = "; run alone it is right, as with a race" * verdict.reason.startswith(IN_THE_RUN)
                detail = f"{verdict.reason}, and the reference is fine on the same inputs{once}"
                return Finding("kernel", detail, capture)
            if verdict.symptom == OVERFLOW:
                return self._data_or_maths(f"its inputs are finite, and {verdict.reason}", capture)
        return None

    def _explain_spike(self) -> Finding:
        grown, capture, facts = "no op call stands out", None, dict[str, Any]()
        gains = self.search.layers.gains
        growth = {layer: gain / (self.usual.gains.get(layer) or math.inf) for layer, gain in gains.items()}
        if strongest := max(self.search.suspects, key=lambda one: one.growth, default=None):
            capture = strongest.capture
            grown = (
                f"{strongest.tensor} grew {strongest.growth:.3g} times more than its inputs, as the reference's does"
            )
        elif growth and growth[layer := max(growth, key=growth.__getitem__)] > _GROWTH:
            grown = f"the gradient grows {growth[layer]:.3g} times more than usual in {layer}"
            facts = {"layer": layer, "pass": "backward"}
        if self.usual.is_sound:
            others = "the last sound batch still is" if self.usual.is_present else "the step before was sound"
            return Finding("data", f"{grown}; {others}, so look at {self.step.samples}", capture, facts=facts)
        others = "now spike on the last sound batch too" if self.usual.is_present else "failed on the batch before too"
        return Finding("maths", f"{grown}; the weights {others}", capture, facts=facts)

    def _data_or_maths(self, detail: str, capture: Capture | None = None) -> Finding:
        """Blame the data if a tensor of the batch dwarfs the last sound batch's, and otherwise the maths."""
        usual = self.usual.batch
        for name, size in _batch_sizes(self.step).items():
            if size > _OUTLIER * (usual.get(name) or math.inf):
                outlier = f"{name} reaches {size:.3g} in {self.step.samples}, and was {usual[name]:.3g} before"
                return Finding("data", f"{detail}; {outlier}", capture)
        return Finding("maths", detail, capture)
