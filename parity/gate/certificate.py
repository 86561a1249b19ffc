"""The proof for a call, or for a range of them: its verdicts, the builds that they saw, and the cache that keeps it."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from twinops.errors import RunError
from twinops.fast.backends import KERNELS, compiling_ahead
from twinops.fast.builds import recording_builds
from twinops.files import cache_folder, write_atomically
from twinops.outside import OutsideKernel
from twinops.parity.check.report import as_json
from twinops.parity.environment import describe_environment, function_name, is_our_own
from twinops.parity.gate.ranges import Range, covers, describe_range, edge_cases, family_of, ranges_around
from twinops.parity.judge import probes
from twinops.parity.judge.cases import Case, OpSpec, Template, describe
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.outside import judge_with_retries, skip_declined
from twinops.parity.judge.paging import with_paging
from twinops.parity.judge.trial import Trial, TrialOptions, default_autograd, judge

CERTIFICATE_FORMAT, CERTIFICATE_VERSION = "twinops-certificate", 1
OWN_CASE = "the run's own shapes"

Entry = dict[str, Any]
Judged = dict[str, Any]  # a verdict as it is stored, with the builds that its case launched

_FAMILY_KEYS = ("op", "family", "function", "environment")
_CALL_KEYS = ("signature", "setting", "range")
_FURTHER_DRAWS = (1, 2, 3)


class ParityFailure(RunError):
    """A fast op could not be shown to agree with its reference."""


def proved_builds(entry: Entry) -> set[str]:
    return {build for verdict in entry["verdicts"] if verdict["status"] == "pass" for build in verdict["builds"]}


def describe_entry(entry: Entry) -> str:
    scope = (entry["setting"], describe_range(entry["range"]))
    return f"{entry['op']}({entry['signature']})" + "".join(f" for {part}" for part in scope if part)


def has_seen(entry: Entry, build: str | None) -> bool:
    return build is None or build in proved_builds(entry)


def certificate_folder() -> Path:
    return cache_folder() / "certificates"


def _hash(entry: Entry, keys: Sequence[str]) -> str:
    return hashlib.sha256(json.dumps([entry[key] for key in keys]).encode()).hexdigest()[:32]


def _path_for(entry: Entry) -> Path:
    kind = "range" if entry["range"] else "call"
    return certificate_folder() / f"{_hash(entry, _FAMILY_KEYS)}-{kind}-{_hash(entry, _CALL_KEYS)}.json"


def _read(path: Path) -> Entry | None:
    """Return a cached entry, or None if it is damaged or is for another call."""
    try:
        entry = json.loads(path.read_text(encoding="utf-8"))
        own, *others = (verdict["status"] for verdict in entry["verdicts"])
        proved_builds(entry)
        return entry if _path_for(entry) == path and own == "pass" and {*others} <= {"pass", "inconclusive"} else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def cached_entries() -> list[Entry | None]:
    """Return every entry in the cache, with None for a damaged one."""
    return [_read(path) for path in sorted(certificate_folder().glob("*-*.json"))]


class Certifier:
    """Find or make the entries for one op, as one function serves it on one device.

    Calls that differ only in their free sizes are a family, and share the verdicts on its small hostile cases.
    `way_out` ends a refusal.
    """

    def __init__(
        self, spec: OpSpec, function: Callable[..., Any], device: torch.device, backend: str, way_out: str
    ) -> None:
        self.spec, self.function = spec, function
        self._device, self._backend, self._way_out = device, backend, way_out
        self.is_outside = isinstance(function, OutsideKernel)
        self._rehearsed: set[str] = set()
        self._families: dict[str, list[Entry]] = {}

    @cached_property
    def _environment(self) -> dict[str, str]:
        return describe_environment(self._device, self._backend)

    @property
    def _is_our_own(self) -> bool:
        """Return whether the cache may be used: no hash can stand for all that somebody else's function reads."""
        return is_our_own(self.function)

    def in_range(self, template: Template, build: str | None = None) -> Entry | None:
        """Return an entry whose range holds the call and which has seen any `build`, if there is one."""
        (family, sizes), setting = family_of(self.spec, template), self.spec.setting(template)
        for entry in self._family(template, family) if sizes else ():
            if covers(entry["range"], sizes) and entry["setting"] == setting and has_seen(entry, build):
                return entry
        return None

    def cached(self, template: Template, build: str | None = None) -> Entry | None:
        """Return the cached entry for this very call, if it has seen any `build`."""
        entry = _read(_path_for(self._key(template))) if self._is_our_own else None
        return entry if entry is not None and has_seen(entry, build) else None

    def certify(self, template: Template, *, ranged: bool = False, build: str | None = None) -> Entry:
        """Judge the call, and with `ranged` the edges of a range around it. Raises `ParityFailure`.

        With a `build`, which the call was seen to launch, no earlier verdict counts, and a new one must see it.
        """
        known = {} if build else {(one["case"], one["call"]): one for one in self._relatives(template)}
        entry = _apart(self._device, partial(self._prove, template, known, ranged, build is not None))
        if not has_seen(entry, build):
            reason = f"the call launches the build {build}, and its check at the same shapes does not"
            raise self._refusal(Case(OWN_CASE, FaultKind.MISCOMPILE, template), reason)
        self._family(template).insert(0, entry)
        if self._is_our_own:
            _store(entry)
        return entry

    def _key(self, template: Template) -> Entry:
        return {
            "op": self.spec.name,
            "signature": describe(template, self.spec.ragged),
            "setting": self.spec.setting(template),
            "family": family_of(self.spec, template)[0],
            "range": {},
            "function": function_name(self.function),
            "environment": self._environment,
        }

    def _on_disk(self, template: Template, kind: str) -> Iterator[Entry]:
        pattern = f"{_hash(self._key(template), _FAMILY_KEYS)}-{kind}-*.json"
        paths = sorted(certificate_folder().glob(pattern)) if self._is_our_own else []
        return filter(None, map(_read, paths))

    def _family(self, template: Template, family: str = "") -> list[Entry]:
        """Return the family's entries from this process, the latest first, and its ranges from the cache."""
        if (family := family or family_of(self.spec, template)[0]) not in self._families:
            self._families[family] = list(self._on_disk(template, "range"))
        return self._families[family]

    def _relatives(self, template: Template) -> Iterator[Judged]:
        """Yield the family's verdicts so far, except those on the calls themselves."""
        entries = self._family(template) or filter(None, [next(self._on_disk(template, "call"), None)])
        return (verdict for entry in reversed(list(entries)) for verdict in entry["verdicts"][1:])

    def _prove(self, template: Template, known: dict[tuple[str, str], Judged], ranged: bool, sliced: bool) -> Entry:
        def judged(case: Case, *, must_pass: bool) -> Judged:
            verdict = known.get((case.name, describe(case.template))) or self._judge(case)
            # In a call of a few tokens, a gradient can cancel by chance. An outside kernel gets no further draw,
            # since its verdict may be inconclusive for a narrow failure.
            for draw in _FURTHER_DRAWS if must_pass and not self.is_outside else ():
                if verdict["status"] == "inconclusive":
                    verdict = self._judge(case, draw)
            return verdict

        own = Case(
            OWN_CASE,
            FaultKind.MISCOMPILE,
            template,
            {},
            (probes.frozen_inputs, probes.under_autocast, *[probes.fused_layout] * sliced),
        )
        cases, verdicts = [own, *self.spec.hostile(template), *self.spec.variations(template)], []
        if self.is_outside:
            cases = [case for case in cases if case.scope != "house"]
        if self._backend in KERNELS and self._device.type == "cuda" and self._is_our_own:
            with compiling_ahead(self._device):
                self._rehearse([case for case in cases if (case.name, describe(case.template)) not in known])
        for case in cases:
            try:
                verdicts.append(judged(case, must_pass=case is own))
            except torch.OutOfMemoryError:
                reason = "the fp64 reference does not fit in memory at this shape; try a smaller micro-batch"
                raise self._refusal(case, reason) from None
            if verdicts[0]["status"] != "pass":
                raise self._refusal(own, verdicts[0]["reason"])
        covered: Range = {}
        for candidate in ranges_around(self.spec, template) if ranged else ():
            with suppress(torch.OutOfMemoryError):  # the entry then states a narrower range, or none
                edges = [judged(case, must_pass=True) for case in edge_cases(self.spec, template, candidate)]
                if all(edge["status"] == "pass" for edge in edges):
                    covered, verdicts = candidate, verdicts + edges
                    break
        return json.loads(json.dumps({**self._key(template), "range": covered, "verdicts": verdicts}))

    def rehearse(self, template: Template) -> None:
        """Launch what certifying this call would, unless it is cached. Call it inside `compiling_ahead`."""
        if self._backend in KERNELS and describe(template) not in self._rehearsed and self.cached(template) is None:
            self._rehearse([Case(OWN_CASE, "", template), *self.spec.hostile(template)])
        self._rehearsed.add(describe(template))

    def _rehearse(self, cases: Sequence[Case]) -> None:
        for case in cases:
            if (call := describe(case.template)) not in self._rehearsed:
                self._rehearsed.add(call)
                # If it raises, its verdict will tell.
                with (
                    suppress(Exception),
                    default_autograd(self._device),
                    torch.autograd.set_multithreading_enabled(False),
                ):
                    trial = Trial(replace(self.spec, settle=None), case, self.function, self._device)
                    trial.run(trial.tensors)

    def _judge(self, case: Case, draw: int = 0) -> Judged:
        with recording_builds() as builds:
            whole = replace(case, probes=(*case.probes, probes.without_gradients))
            if self.is_outside:
                function, lenient = skip_declined()(self.function), TrialOptions(strict=False)
                verdict = judge_with_retries(self.spec, whole, function, self._device, lenient)
            else:
                work = partial(judge, self.spec, whole, self.function, self._device, TrialOptions(draw=draw))
                verdict = with_paging(work, self._device)
        if verdict.status == "fail":
            raise self._refusal(case, verdict.reason, "failed its parity check")
        return as_json(verdict) | {"builds": sorted(builds)}

    def _refusal(self, case: Case, reason: str, outcome: str = "could not be certified") -> ParityFailure:
        return ParityFailure(
            f"{self.spec.name} ({self._backend}) {outcome}: {reason}\n"
            f"  case: {case.name}\n  call: {describe(case.template)}\n  {self._way_out}"
        )


@cache
def _threads(process: int) -> ThreadPoolExecutor:
    """Return threads that never end: with no GPU, torch 2.11 crashes once a thread that has compiled ends."""
    return ThreadPoolExecutor(thread_name_prefix="twinops-check")


def _apart(device: torch.device, work: Callable[[], Entry]) -> Entry:
    """Run `work` on another thread, free of the caller's modes: checkpointing would save a check's tensors.

    It gets what the compiler reads from a thread: the context, which holds its settings, and the number of cores.
    """
    cores = torch.get_num_threads()

    def run() -> Entry:
        torch.set_num_threads(cores)
        # The caller may be the GPU's autograd thread, which cannot then run this check's backward passes too.
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        ):
            return work()

    return _threads(os.getpid()).submit(copy_context().run, run).result()


def _store(entry: Entry) -> None:
    path = _path_for(entry)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(entry))
    except OSError as error:
        warnings.warn(f"certificates cannot be cached ({error}): set TWINOPS_CACHE to another folder", stacklevel=1)


def write_certificate(path: Path, ops: dict[str, str], calls: Iterable[Entry], blocks: Iterable[Entry] = ()) -> None:
    """Write certificate.json. A resumed run keeps its earlier entries, which may be for another machine."""
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        earlier = list(stored["calls"]), list(stored.get("blocks", ()))
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        earlier = [], []
    certificate: dict[str, Any] = {"format": CERTIFICATE_FORMAT, "version": CERTIFICATE_VERSION, "ops": ops}
    for name, old, new in zip(("calls", "blocks"), earlier, (calls, blocks), strict=True):
        known = set(map(_claim, old))
        certificate[name] = old + [entry for claim, entry in {_claim(x): x for x in new}.items() if claim not in known]
    write_atomically(path, json.dumps(certificate, indent=1) + "\n")


def _claim(entry: Any) -> str:
    """Return what an entry proves, without its scores, in which ranks that checked the same thing differ."""
    try:
        builds = [verdict.get("builds") for verdict in entry["verdicts"]]
        return json.dumps([entry | {"verdicts": builds}])
    except (LookupError, TypeError, AttributeError):
        return json.dumps(entry)
