"""The proof for one call: its verdicts at full shape and on the hostile cases, and the cache that keeps them."""

import hashlib
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from twinops.errors import RunError
from twinops.files import cache_folder, write_atomically
from twinops.ops import with_pin
from twinops.parity.cases import Case, OpSpec, Template, describe
from twinops.parity.report import as_json
from twinops.parity.trial import judge
from twinops.parity.verdicts import Verdict

CERTIFICATE_FORMAT, CERTIFICATE_VERSION = "twinops-certificate", 1

Entry = dict[str, Any]


class ParityFailure(RunError):
    """A fast op could not be shown to agree with its reference."""


def _refuse(verdict: Verdict, backend: str, choice: str, pin_as: str) -> ParityFailure:
    forms = ("compiled", "reference") if backend == "triton" else ("reference",)
    pins = " or ".join(pin_as.format(with_pin(choice, verdict.op, form)) for form in forms)
    outcome = "failed its parity check" if verdict.status == "fail" else "could not be certified"
    return ParityFailure(
        f"{verdict.op} ({backend}) {outcome}: {verdict.reason}\n"
        f"  case: {verdict.case}\n  call: {verdict.call}\n  To go on without it, pass {pins}"
    )


def certificate_folder() -> Path:
    return cache_folder() / "certificates"


def _path_for(entry: Entry) -> Path:
    key = {name: entry[name] for name in ("op", "signature", "environment")}
    return certificate_folder() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"


def _read(path: Path) -> Entry | None:
    """A cached entry that is damaged, or is for anything else, is checked afresh."""
    try:
        entry = json.loads(path.read_text(encoding="utf-8"))
        own, *hostile = (verdict["status"] for verdict in entry["verdicts"])
        return entry if _path_for(entry) == path and own == "pass" and {*hostile} <= {"pass", "inconclusive"} else None
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None


def cached_entries() -> list[Entry | None]:
    """None stands for a damaged one."""
    return [_read(path) for path in sorted(certificate_folder().glob("*.json"))]


def certify(
    spec: OpSpec,
    template: Template,
    function: Callable[..., Any],
    device: torch.device,
    environment: dict[str, str],
    choice: str,
    pin_as: str = "--ops {}",
) -> tuple[Entry, bool]:
    """(the certificate's entry for this call, whether it came from the cache). Raises `ParityFailure`."""
    key = {"op": spec.name, "signature": describe(template, spec.ragged), "environment": environment}
    if entry := _read(path := _path_for(key)):
        return entry, True

    own = Case("the run's own shapes", "K11", template)
    verdicts = []
    for case in (own, *spec.hostile(template)):
        try:
            verdict = judge(spec, case, function, device)
        except torch.OutOfMemoryError:
            reason = "the fp64 reference does not fit in memory at this shape; try a smaller micro-batch"
            verdict = Verdict(spec.name, case.name, case.kinds, describe(case.template), "inconclusive", reason)
            raise _refuse(verdict, environment["backend"], choice, pin_as) from None
        if verdict.status == "fail" or (case is own and verdict.status != "pass"):
            raise _refuse(verdict, environment["backend"], choice, pin_as)
        verdicts.append(verdict)

    entry = {**key, "verdicts": [as_json(verdict) for verdict in verdicts]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps(entry))
    except OSError as error:
        warnings.warn(f"certificates cannot be cached ({error}): set TWINOPS_CACHE to another folder", stacklevel=1)
    return entry, False


def write_certificate(path: Path, entries: list[Entry], ops: dict[str, str]) -> None:
    """A resumed run keeps the entries of its earlier steps, which may be for another machine."""
    try:
        earlier = list(json.loads(path.read_text(encoding="utf-8"))["calls"])
    except (OSError, ValueError, LookupError, TypeError):
        earlier = []
    calls = earlier + [entry for entry in json.loads(json.dumps(entries)) if entry not in earlier]
    certificate = {"format": CERTIFICATE_FORMAT, "version": CERTIFICATE_VERSION, "ops": ops, "calls": calls}
    write_atomically(path, json.dumps(certificate, indent=1) + "\n")
