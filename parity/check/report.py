"""Report a check's verdicts as a table, as JSON and as an HTML page."""

import io
import json
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined
from rich.console import Console
from rich.table import Table
from rich.text import Text

from twinops.files import write_atomically
from twinops.parity.judge.fault_kinds import kind_names
from twinops.parity.judge.verdicts import Verdict
from twinops.terminal import printable

REPORT_VERSION = 1
_STATUSES = ("pass", "fail", "inconclusive", "skipped")
_SHOWN_PER_OP = 5
_FAILURES_IN_FULL = 40


def as_json(verdict: Verdict) -> dict[str, Any]:
    """Return a verdict as reports and certificates store it. An error that is not finite becomes null."""
    fields = asdict(verdict)
    fields["scores"] = [
        {key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in score.items()}
        for score in fields["scores"]
    ]
    del fields["heat"], fields["symptom"], fields["used"]
    return {key: value for key, value in fields.items() if value or key not in ("notes", "shrunk", "command")}


def _count(verdicts: Sequence[Verdict]) -> dict[str, int]:
    """Return the number of verdicts of each status."""
    counts: Counter[str] = Counter(verdict.status for verdict in verdicts)
    return {status: counts[status] for status in _STATUSES}


def _is_judged(verdicts: Sequence[Verdict]) -> bool:
    return any(verdict.status in ("pass", "fail") for verdict in verdicts)


def safe_text(text: str, style: str = "") -> Text:
    """Return a user's text for rich to print, with no markup and no control characters."""
    return Text(printable(text), style)


@dataclass(frozen=True)
class Report:
    """The verdicts of a check. `required_dtypes` are those that were asked for by name."""

    verdicts: tuple[Verdict, ...]
    environment: dict[str, str]
    required_dtypes: tuple[str, ...] = ()

    @property
    def counts(self) -> dict[str, int]:
        return _count(self.verdicts)

    @property
    def failures(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.status == "fail"]

    @property
    def unjudged(self) -> list[str]:
        """Return each op and dtype in which no case passed or failed, as in "rms_norm in bf16"."""
        return [f"{op} in {dtype}" for (op, dtype), group in self._by_op_and_dtype().items() if not _is_judged(group)]

    @property
    def passed(self) -> bool:
        """Return whether nothing failed, and each op passed a case, and one in each dtype that was asked for.

        By default a function may decline a whole dtype, as kernels for 16 bits do fp32. `unjudged` then lists it.
        """
        groups = self._by_op_and_dtype()
        judged = {key for key, group in groups.items() if _is_judged(group)}
        required = {(op, dtype) for op, dtype in groups if dtype in self.required_dtypes}
        every_op = {op for op, _ in judged} == {op for op, _ in groups}
        return bool(judged) and every_op and required <= judged and not self.failures

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        self.show(Console(file=(text := io.StringIO()), width=120))
        return text.getvalue()

    def write_json(self, path: Path | str) -> None:
        """Write every verdict and score as JSON."""
        header = {"format": "twinops-check", "version": REPORT_VERSION, "environment": self.environment}
        body = {"counts": self.counts, "verdicts": [as_json(verdict) for verdict in self.verdicts]}
        write_atomically(Path(path), json.dumps(header | body, indent=1) + "\n")

    def write_html(self, path: Path | str) -> None:
        """Write the report as one HTML page, which loads nothing and runs no script."""
        write_atomically(Path(path), _render_page(self))

    def show(self, console: Console) -> None:
        """Print a table of counts, then the skips, notes, inconclusive cases and failures."""

        def say(text: str, style: str = "") -> None:
            console.print(safe_text(text, style), soft_wrap=True)

        console.print(self._table())
        for reason, times in Counter(one.reason for one in self.verdicts if one.status == "skipped").most_common(12):
            say(f"skipped {times}: {reason}")
        for (op, note), times in Counter((one.op, note) for one in self.verdicts for note in one.notes).most_common(8):
            say(f"note on {op}, in {times} of its cases: {note}")
        unsure = defaultdict(list)
        for verdict in (one for one in self.verdicts if one.status == "inconclusive"):
            unsure[verdict.op, verdict.reason].append(verdict.case)
        for (op, reason), (case, *others) in unsure.items():
            say(f"inconclusive: {op} ({case}{f', and {len(others)} more' * bool(others)}): {reason}", "yellow")
        for op in dict.fromkeys(verdict.op for verdict in self.failures):
            failures = sorted((one for one in self.failures if one.op == op), key=lambda one: not one.shrunk)
            for verdict in failures[:_SHOWN_PER_OP]:
                say(f"fail: {op} ({verdict.case}): {verdict.reason}", "red")
                say(f"  call: {verdict.call}" + (f"\n  shrunk: {verdict.shrunk}" if verdict.shrunk else ""))
                say(f"  reproduce: {verdict.command}")
            if rest := failures[_SHOWN_PER_OP:]:
                say(f"and {len(rest)} more failures of {op}, which --json and --html list", "red")
        if self.unjudged:
            say(f"not judged, since no case passed or failed: {', '.join(self.unjudged)}", "yellow")
        totals = ", ".join(f"{number} {status}" for status, number in self.counts.items())
        backends = Counter(one.backend for one in self.verdicts if one.backend and one.status != "skipped")
        say(totals + f" ({', '.join(f'{number} {name}' for name, number in backends.items())})" * bool(backends))

    def _by_op_and_dtype(self) -> dict[tuple[str, str], list[Verdict]]:
        groups = defaultdict(list)
        for verdict in self.verdicts:
            groups[verdict.op, verdict.case.partition(",")[0]].append(verdict)
        return groups

    def _table(self) -> Table:
        table = Table("op", "dtype", "pass", "fail", "inconcl.", "skipped", "allowance used", box=None)
        for (op, dtype), group in self._by_op_and_dtype().items():
            counts = _count(group)
            judged = [score for verdict in group for score in verdict.scores if score.status != "inconclusive"]
            closest = max(judged, key=lambda score: score.used, default=None)
            cells = (
                op,
                dtype,
                *map(str, counts.values()),
                "" if closest is None else f"{closest.share} {closest.tensor}",
            )
            table.add_row(*map(safe_text, cells), style="red" if counts["fail"] else None)
        return table


def _colour(used: float) -> str:
    """Return an error's colour: pale within tolerance, orange to dark red up to 1,000x, and black if not finite."""
    if not math.isfinite(used):
        return "#000"
    if used <= 1:
        return f"hsl(205 60% {96 - 22 * used:.0f}%)"
    beyond = min(1.0, math.log10(used) / 3)
    return f"hsl({32 - 32 * beyond:.0f} 95% {58 - 26 * beyond:.0f}%)"


def _bar(used: float) -> float:
    """Return a bar's length in per cent, on a log scale from 0.01 to 100 times the tolerance."""
    return round(min(100.0, max(1.0, 50 + 25 * math.log10(used))), 1) if used > 0 else 0.0


def _render_page(report: Report) -> str:
    verdicts = report.verdicts
    grids: dict[str, dict[str, dict[str, tuple[int, Verdict]]]] = defaultdict(lambda: defaultdict(dict))
    for number, verdict in enumerate(verdicts):
        dtype, _, case = verdict.case.partition(", ")
        grids[verdict.op][case][dtype] = number, verdict
    failures = [(number, verdict) for number, verdict in enumerate(verdicts) if verdict.status == "fail"]
    failures = sorted(failures, key=lambda pair: not pair[1].shrunk)[:_FAILURES_IN_FULL]
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters.update(colour=_colour, bar=_bar, kind_names=kind_names)
    page = jinja.from_string(files("twinops.parity.check").joinpath("page.html").read_text("utf-8")).render(
        environment=report.environment,
        counts=report.counts,
        unjudged=report.unjudged,
        grids=grids,
        dtypes=list(dict.fromkeys(verdict.case.partition(", ")[0] for verdict in verdicts)),
        failures=failures,
        shown=max(1, sum(bool(verdict.shrunk) for _, verdict in failures)),
        in_full={number for number, _ in failures},
    )
    return page.encode("utf-8", "replace").decode("utf-8")
