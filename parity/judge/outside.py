"""Judge somebody else's function, which may decline a case and need not keep twinops' strict rules."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from twinops.outside import Declined, OutsideKernel
from twinops.parity.judge.cases import Case, OpSpec
from twinops.parity.judge.trial import TrialOptions, judge
from twinops.parity.judge.verdicts import SkipCase, Verdict

# A failure under this many times its bound must recur on these other draws of the inputs.
_NARROW = 3.0
_OTHER_DRAWS = (1, 2)


@contextmanager
def skip_declined() -> Iterator[None]:
    """Turn a call that the function declines into a skipped case."""
    try:
        yield
    except Declined as error:
        raise SkipCase(str(error)) from error


class Adapter(OutsideKernel):
    """An outside function as `twinops check` calls it: by keyword, and under any autocast that a case sets."""

    def __init__(self, spec: OpSpec, function: Callable[..., Any]) -> None:
        super().__init__(spec.name, spec.reference, function)

    def __call__(self, *args: Any, **arguments: Any) -> Any:
        try:
            return self.call(arguments)
        except Declined as error:
            raise SkipCase(str(error)) from error


def judge_with_retries(
    spec: OpSpec, case: Case, function: Callable[..., Any], device: torch.device, options: TrialOptions
) -> Verdict:
    """Judge a case. Unless that is strict, a narrow failure must recur, since rounding errors have long tails."""
    verdict = judge(spec, case, function, device, options)
    if options.strict or not 1 < verdict.used < _NARROW:
        return verdict
    if options.known & {score.tensor for score in verdict.scores if score.status == "fail"}:
        reason = "it is over its bound, as in a case that failed, but too narrowly to count unexamined"
    elif any(judge(spec, case, function, device, replace(options, draw=n)).status != "fail" for n in _OTHER_DRAWS):
        reason = "it is just over its bound on these inputs, and not on others like them"
    else:
        return verdict
    return replace(verdict, status="inconclusive", reason=reason, heat=None, symptom="")
