"""Compile a model's blocks, and judge the graphs that the compiler writes around the ops."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from twinops import _compat
from twinops._compat import tree_leaves
from twinops.fast.builds import Graph, build_name, generated_code, inductor_backend
from twinops.ops import Ops
from twinops.parity.check.report import as_json
from twinops.parity.environment import describe_environment
from twinops.parity.gate.admission import NO_CERTIFICATE
from twinops.parity.gate.block_trial import DRAWS, BlockTrial, BlockVerdict, Forward
from twinops.parity.gate.certificate import OWN_CASE, Entry, ParityFailure
from twinops.parity.gate.module_state import DrawsInOrder
from twinops.parity.judge.cases import describe
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.tolerance import Status
from twinops.parity.judge.verdicts import Verdict

_MOST_GRAPHS = 4096
_MOST_NAMED = 8  # tensors in a remark. The certificate has a score for each
COMPILE_OPTIONS: dict[str, Any] = {
    # With it, torch 2.11 leaves garbage in the gradient of a Wan block's modulation at 29,120 tokens.
    "triton.mix_order_reduction": False,
    # Dropout then draws what it draws uncompiled, so that the two can be compared.
    "fallback_random": True,
}


def compile_options() -> dict[str, Any]:
    """Return those of `COMPILE_OPTIONS` that this torch has."""
    return {key: x for key, x in COMPILE_OPTIONS.items() if key in _compat.inductor_options()}


def start_compile_workers() -> None:
    """Start Inductor's workers early. They take seconds, and until then it compiles one kernel at a time."""
    _compat.AsyncCompile.wakeup()


@dataclass(eq=False)
class _Graph:
    keys: list[str]  # of its forward code, and of its backward code once that is compiled
    is_judged: bool = False


class _Unjudged(Exception):
    """Raised to stop a graph that has not been judged, before it runs."""

    def __init__(self, graph: _Graph) -> None:
        self.graph = graph


class CompileCheck:
    """Compile blocks, and judge each graph that the compiler makes of them before its first use.

    `ops` returns the run's own ops, with no gate. `serving`, `local` and `exchanges` are as for `BlockTrial`.
    """

    def __init__(
        self,
        serving: Callable[[Ops], Any],
        ops: Callable[[], Ops],
        *,
        local: Callable[[Tensor], Tensor] = Tensor.detach,
        exchanges: bool = False,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self.entries: list[Entry] = []
        self.worst = 0.0  # the largest share of its bound that a tensor has used
        self.seconds = 0.0
        self._trial = partial(BlockTrial, serving=serving, local=local, exchanges=exchanges)
        self._ops, self._log = ops, log
        self._on_trial: _Graph | None = None
        self._mode: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._held_back: list[ParityFailure] | None = None
        self._recent: list[_Graph] = []
        self.is_unsure = False  # a recent graph could not be judged, since its inputs gave no finite results

    def compile(self, forward: Forward) -> Forward:
        # Each model, shape and gradient mode has its own graph, and the compiler would give up after eight.
        _compat.dynamo_config.recompile_limit = _compat.dynamo_config.accumulated_recompile_limit = _MOST_GRAPHS
        backend = inductor_backend(compile_options(), self._held)
        compiled = torch.compile(forward, fullgraph=True, dynamic=False, backend=backend)

        def checked(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            try:
                return compiled(block, *args, **kwargs)
            except _Unjudged as stop:
                graph = stop.graph
            except _compat.DynamoUnsupported as error:
                if NO_CERTIFICATE not in str(error):
                    error.add_note(f"torch.compile cannot trace {_name(block)} whole. To go on, pass --no-compile")
                    raise
                reason = "calls a fast op at a size that follows the data: take that tensor out of Batch.ragged"
                raise _refusal(f"a compiled {_name(block)} {reason}") from None
            try:
                self._check(graph, self._trial(block, args, kwargs, ops=self._ops()), compiled)
                return compiled(block, *args, **kwargs)
            except _Unjudged:
                raise _refusal(f"a compiled {_name(block)} could not be checked: each call gets a new graph") from None

        return checked

    @contextmanager
    def holding_back(self, failures: list[ParityFailure]) -> Iterator[None]:
        """Put a failure into the list and let the pass finish, since other ranks wait for it."""
        self._held_back = failures
        try:
            yield
        finally:
            self._held_back = None

    def conclude(self, *, again: bool) -> None:
        """End a step. With `again`, its new graphs are judged again: on all ranks or none, as blocks may exchange."""
        for graph in self._recent:
            graph.is_judged = not again
        self._recent, self.is_unsure = [], False

    def _held(self, keys: list[str], compiled: Graph) -> Graph:
        graph = _Graph(keys)

        def run(*args: Any) -> Any:
            if not (graph.is_judged if self._on_trial is None else graph is self._on_trial):
                raise _Unjudged(graph)
            with self._mode():  # around the graph alone, since Dynamo compiles nothing under a mode
                return compiled(*args)

        return run

    def _check(self, graph: _Graph, trial: BlockTrial, compiled: Forward) -> None:
        name, began = _name(trial.block), time.perf_counter()
        self._on_trial = graph
        try:
            with generated_code() as backward:
                outcome = trial.judge(compiled)
            if outcome.failures and outcome.stand_in == DRAWS:
                self._mode = DrawsInOrder
                outcome = replace(trial, eager_mode=DrawsInOrder).judge(compiled)
        finally:
            self._on_trial, self._mode = None, nullcontext
        graph.keys += backward
        if trial.device.type == "cuda":
            torch.cuda.empty_cache()
        self.seconds += (seconds := time.perf_counter() - began)
        if (failure := _failure(name, outcome)) is not None and self._held_back is None:
            raise failure
        graph.is_judged = True
        self._recent.append(graph)
        self.is_unsure |= not outcome.is_finite
        if failure is not None and self._held_back is not None:
            self._held_back.append(failure)
        elif outcome.scores:
            self._record(name, graph, trial, outcome, seconds)

    def _record(self, name: str, graph: _Graph, trial: BlockTrial, outcome: BlockVerdict, seconds: float) -> None:
        inputs = enumerate(tree_leaves((trial.args, trial.kwargs)))
        call = describe({f"input {number}": x for number, x in inputs if isinstance(x, Tensor)})
        call += ", without gradients" * (not any("gradient" in one.tensor for one in outcome.scores))
        unsure = [one.tensor for one in outcome.scores if one.status == "inconclusive"]
        status: Status = "inconclusive" if unsure else "pass"
        named = unsure if len(unsure) <= _MOST_NAMED else [*unsure[:2], f"and {len(unsure) - 2} more"]
        remarks = [f"rounding alone swamps {', '.join(named)}"] * bool(unsure)
        remarks += [f"the uncompiled block stood for the truth, since {outcome.stand_in}"] * bool(outcome.stand_in)
        verdict = Verdict(
            name, OWN_CASE, FaultKind.MISCOMPILE | FaultKind.RECOMPUTE, call, status, "; ".join(remarks), outcome.scores
        )
        builds = sorted({build_name(name, key) for key in graph.keys})
        facts = {"block": name, "signature": call, "environment": describe_environment(trial.device, "compiled")}
        self.entries.append(facts | {"verdicts": [as_json(verdict) | {"builds": builds}]})
        used = max((one.used for one in outcome.scores if one.status == "pass"), default=0.0)
        self.worst = max(self.worst, used)
        if self._log:
            said = f"checked a compiled {name} in {seconds:.1f} s, share of the bound used: {used:.0%}"
            self._log("; ".join([said, *remarks]))


def _name(block: nn.Module) -> str:
    return type(block).__name__.strip("_")


def _failure(name: str, outcome: BlockVerdict) -> ParityFailure | None:
    if outcome.failures:
        doubt = ", or one that draws other random numbers" * (outcome.stand_in == DRAWS)
        reason = f"{outcome.failures[0].explain()} (torch {torch.__version__})"
        return _refusal(f"torch.compile made a wrong {name}{doubt}: {reason}")
    if swamped := outcome.swamped_outputs:
        return _refusal(f"a compiled {name} could not be checked: rounding alone swamps its {swamped[0]}")
    if outcome.is_finite and not outcome.scores:
        return _refusal(f"a compiled {name} could not be checked: no floating-point tensor was found in its result")
    return None


def _refusal(reason: str) -> ParityFailure:
    return ParityFailure(f"{reason}\n  To go on without it, pass --no-compile")
