"""Running a check's cases: shared among workers, with a crash or a hang as one more verdict."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby
from queue import SimpleQueue

from twinops.parity.check.plan import Step, is_compiled
from twinops.parity.check.subject import Subject
from twinops.parity.check.worker import Death, Job, Worker
from twinops.parity.judge.axes import Cuts
from twinops.parity.judge.cases import describe
from twinops.parity.judge.trial import TrialOptions, cut_case
from twinops.parity.judge.verdicts import Verdict

HANG = "hang"
# For one forward or backward pass. On a GPU, and in twinops' own forms, a first pass compiles.
_SECONDS_ON_A_CPU, _SECONDS_WITH_COMPILING = 30.0, 600.0
_SECONDS_TO_TRACE = 15.0


class Sweep(ExitStack):
    """`jobs` is the number of worker processes. With none, cases run in this process, and a crash ends it."""

    def __init__(
        self, subjects: Sequence[Subject], shape: tuple[int, ...] | None, seed: int, jobs: int, timeout: float | None
    ) -> None:
        super().__init__()
        self.subjects = {subject.spec.name: subject for subject in subjects}
        self._shape, self._seed, self._jobs, self._timeout = shape, seed, jobs, timeout
        self._threads = self.enter_context(ThreadPoolExecutor(max(1, jobs)))
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        self._workers = [Worker(list(subjects)) for _ in range(jobs)]
        for worker in self._workers:
            self.callback(worker.close)
            self._idle.put(worker)
        self._longest_pass, self._has_hung = 0.0, False
        self._wrong: dict[str, set[str]] = defaultdict(set)  # by op

    def run(self, steps: Sequence[Step], cuts: Cuts) -> Iterator[list[Verdict]]:
        """The verdicts of each family as it ends. Cases that need the GPU to themselves come last."""
        alone = [step for step in steps if step.case.gpu_bytes and self.subjects[step.family.op].device.type == "cuda"]
        names = {(step.family.op, step.case.name) for step in alone}
        shared = [step for step in steps if (step.family.op, step.case.name) not in names]
        groups = [list(group) for _, group in groupby(shared, lambda step: step.family[:3])]
        if not self._jobs:
            yield from ([self.judge(step, cuts) for step in group] for group in (*groups, alone))
            return
        for future in as_completed([self._threads.submit(self._run_family, group, cuts) for group in groups]):
            yield future.result()
        yield from ([self.judge(step, cuts)] for step in alone)

    def judge(self, step: Step, cuts: Cuts, *, afresh: bool = False) -> Verdict:
        """One case, while nothing else runs."""
        if afresh and self._jobs:
            self._workers[0].restart()
        return self._judge(self._workers[0] if self._jobs else None, step, cuts)

    def _run_family(self, steps: list[Step], cuts: Cuts) -> list[Verdict]:
        worker, verdicts = self._idle.get(), list[Verdict]()
        try:
            for step in steps:
                if not step.skip and any(verdict.symptom == HANG for verdict in verdicts):
                    step = replace(step, skip="an earlier case of its family hung")
                verdicts.append(self._judge(worker, step, cuts, frozenset(self._wrong[step.family.op])))
                if verdicts[-1].status == "fail" and not self.subjects[step.family.op].strict:
                    self._wrong[step.family.op].add(verdicts[-1].symptom)
        finally:
            self._idle.put(worker)
        return verdicts

    def _judge(self, worker: Worker | None, step: Step, cuts: Cuts, known: frozenset[str] = frozenset()) -> Verdict:
        subject = self.subjects[step.family.op]
        if step.skip:
            return subject.unjudged(step, step.skip)
        if worker is None:
            return subject.judge(step, TrialOptions(self._seed, cuts=cuts))
        tracing = is_compiled(step.case) and subject.function is not None
        seconds = self._seconds(subject, tracing)
        job = Job(step.family.op, step.family.dtype, step.case.name, self._shape, self._seed, seconds, cuts, known)
        reply = worker.run(job)
        if not isinstance(reply, Death):
            self._longest_pass = max(self._longest_pass, 0 if tracing else reply.longest_pass)
            return reply.verdict
        if reply.hung and tracing:
            return subject.unjudged(
                step, f"torch.compile took over {seconds:g} s to trace it; --timeout gives it longer"
            )
        self._has_hung |= reply.hung
        reason = f"did not return in {seconds:g} s" if reply.hung else f"ended its process with {reply.how}"
        return replace(
            subject.unjudged(step, reason + reply.where),
            status="fail",
            call=describe(cut_case(subject.spec, step.case, cuts).template),
            symptom=HANG if reply.hung else reply.how,
            backend=subject.backend,
        )

    def _seconds(self, subject: Subject, tracing: bool) -> float:
        if subject.function is None or subject.device.type != "cpu":
            seconds = self._timeout or _SECONDS_WITH_COMPILING
        else:
            seconds = self._timeout or (_SECONDS_TO_TRACE if tracing else _SECONDS_ON_A_CPU)
        # The check has failed by now, and need not wait as long again.
        return min(seconds, math.ceil(1 + 4 * self._longest_pass)) if self._has_hung and not tracing else seconds
