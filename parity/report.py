"""Verdicts as a table for people and as JSON for programs."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from twinops.parity.trial import Verdict

REPORT_VERSION = 1
_STATUSES = ("pass", "fail", "inconclusive", "skipped")


def as_json(verdict: Verdict) -> dict[str, Any]:
    """JSON has no infinity, so an error that is not finite is null."""
    fields = asdict(verdict)
    fields["scores"] = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in score.items()}
        for score in fields["scores"]
    ]
    return fields


def count(verdicts: Sequence[Verdict]) -> dict[str, int]:
    counts: Counter[str] = Counter(verdict.status for verdict in verdicts)
    return {status: counts[status] for status in _STATUSES}


def report(verdicts: Sequence[Verdict], environment: dict[str, str]) -> dict[str, Any]:
    return {
        "format": "twinops-check",
        "version": REPORT_VERSION,
        "environment": environment,
        "counts": count(verdicts),
        "verdicts": [as_json(verdict) for verdict in verdicts],
    }


def show(verdicts: Sequence[Verdict], console: Console) -> None:
    rows = defaultdict(list)
    for verdict in verdicts:
        rows[verdict.op, verdict.case.partition(",")[0]].append(verdict)
    table = Table("op", "dtype", "pass", "fail", "inconcl.", "skipped", "allowance used", box=None)
    for (op, dtype), group in rows.items():
        counts = count(group)
        judged = [score for verdict in group for score in verdict.scores if score.status != "inconclusive"]
        closest = max(judged, key=lambda score: score.used, default=None)
        used = "" if closest is None else f"{closest.used:.0%} {closest.tensor}"
        table.add_row(op, dtype, *map(str, counts.values()), used, style="red" if counts["fail"] else None)
    console.print(table)

    for reason, times in Counter(verdict.reason for verdict in verdicts if verdict.status == "skipped").items():
        console.print(Text(f"skipped {times}: {reason}"))
    for status, style in (("inconclusive", "yellow"), ("fail", "red")):
        for verdict in verdicts:
            if verdict.status == status:
                line = f"{status}: {verdict.op} ({verdict.case}): {verdict.reason}"
                console.print(Text(f"{line}\n  {verdict.call}" if status == "fail" else line, style), soft_wrap=True)
    totals = ", ".join(f"{number} {status}" for status, number in count(verdicts).items())
    backends = Counter(verdict.backend for verdict in verdicts if verdict.backend)
    console.print(Text(f"{totals} ({', '.join(f'{number} {backend}' for backend, number in backends.items())})"))
