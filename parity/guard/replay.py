"""Run a capture again: tell whether it still goes wrong, on which path, and on how small a part of it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from twinops import fast
from twinops.errors import UsageError
from twinops.fast.backends import COMPILED
from twinops.ops import fast_ops_on
from twinops.outside import is_outside
from twinops.parity.check.subject import Subject
from twinops.parity.guard.bug_report import BugReport
from twinops.parity.guard.capture import CANNOT_RUN, Capture, fails_alone
from twinops.parity.judge.axes import Cuts, format_cuts, shrink
from twinops.parity.judge.verdicts import OVERFLOW, Verdict

_SECONDS_TO_SHRINK = 60.0
_FACTS = ("backend", "device", "twinops", "torch", "triton")


class Shrunk(NamedTuple):
    capture: Capture
    cuts: str
    verdict: Verdict


class Replay:
    def __init__(self, capture: Capture, subject: Subject) -> None:
        self._subject = subject
        self._function: Callable[..., Any] = subject.adapter or getattr(fast_ops_on(subject.form), capture.op)
        if (
            capture.kernel is None
            and subject.adapter
            and (reason := subject.adapter.cannot_take(capture.case.template))
        ):
            raise UsageError(f"the capture cannot be put to --impl: {reason}")
        try:
            self.capture = capture.with_upstream()
            verdict = self._judge(self.capture, self._function)
        except (ValueError, TypeError, AttributeError) as error:
            raise UsageError(f"the capture is no valid call of {capture.op}: {error}") from error
        dtype = verdict.call.partition("=")[2].partition("[")[0]
        self.verdict = replace(verdict, case=f"{dtype}, {verdict.case}")

    @property
    def goes_wrong(self) -> bool:
        """Return whether the fast op or the reference goes wrong on this machine."""
        return fails_alone(self.verdict) or self.verdict.symptom == OVERFLOW

    @property
    def why_unjudged(self) -> str | None:
        """Return why this replay cannot tell whether the call still goes wrong, or None if it can."""
        if self._lacks_the_kernel and self._subject.form == "fast":  # another form asks for twinops' own op
            return "its kernel was not run: name it with --impl"
        if self.verdict.status in ("skipped", "inconclusive"):
            return self.verdict.reason
        return next((note for note in self.verdict.notes if note.startswith(CANNOT_RUN)), None)

    @property
    def _environment(self) -> dict[str, Any]:
        return found if isinstance(found := self.capture.facts.get("environment"), dict) else {}

    @property
    def _lacks_the_kernel(self) -> bool:
        return is_outside(str(self._environment.get("backend"))) and self._subject.adapter is None

    def account(self, here: dict[str, str]) -> Iterator[str]:
        facts, verdict, then = self.capture.facts, self.verdict, self._environment
        place = [f"{key} {facts[key]}" for key in ("step", "layer", "pass") if key in facts]
        yield ", ".join([self.capture.op, *place])
        yield f"call: {verdict.call}"
        for label, machine in (("captured on", then), ("replayed on", here)):
            yield f"{label}: {', '.join(f'{key} {machine[key]}' for key in _FACTS if key in machine)}"
        if self._lacks_the_kernel:
            yield f"the captured kernel ({then['backend']}) is not the one that runs here: name it with --impl"
        if then.get("source") != here["source"]:
            yield "the source of twinops is not the one that it was captured with"
        if verdict.symptom == OVERFLOW:
            yield f"reproduced, the maths: {verdict.reason}"
        elif self.goes_wrong:
            yield f"reproduced, the kernel: {verdict.reason}, and the reference is fine on the same inputs"
        elif verdict.status == "fail" and (why := [note for note in verdict.notes if note.startswith(CANNOT_RUN)]):
            yield f"not reproduced, since {why[0]}; but {verdict.reason}"
        elif verdict.status == "fail":
            yield f"not reproduced: both paths agree here, but {verdict.reason}"
        elif verdict.status == "pass":
            yield "not reproduced: both paths agree, within rounding"
        else:
            yield f"{verdict.status}: {verdict.reason}"

    def shrunk(self) -> Shrunk | None:
        if not self.goes_wrong:
            return None
        function, capture = self._function, self.capture

        def fails(cuts: Cuts) -> bool:
            return self._judge(capture.cut(cuts), function).symptom == self.verdict.symptom

        if self._subject.backend == COMPILED:  # which would compile again for each try
            function = getattr(fast.uncompiled, capture.op)
            function = function if fails({}) else self._function
        if not (cuts := shrink(capture.spec.axes, capture.arguments | capture.upstream, fails, _SECONDS_TO_SHRINK)):
            return None
        small = capture.cut(cuts)
        return Shrunk(small, format_cuts(cuts), self._judge(small, function))

    def bug_report(self, small: Shrunk | None, here: dict[str, str]) -> BugReport:
        subject, kernel = self._subject, self.capture.kernel
        backend = subject.source or (subject.backend if kernel is None else kernel.source)
        capture, verdict = (self.capture, self.verdict) if small is None else (small.capture, small.verdict)
        return BugReport(self.capture, capture, verdict, self._function, backend, subject.device, here)

    def _judge(self, capture: Capture, function: Callable[..., Any]) -> Verdict:
        return capture.judge(function, self._subject.device, strict=self._subject.strict)
