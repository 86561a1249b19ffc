"""A check's verdicts as one HTML page that loads nothing and runs no script."""

import math
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from twinops.parity.judge.verdicts import Verdict

_FAILURES_IN_FULL = 40


def _colour(used: float) -> str:
    """Pale within the allowance, and from orange to dark red for 1 to 1,000 times it. Black is not finite."""
    if not math.isfinite(used):
        return "#000"
    if used <= 1:
        return f"hsl(205 60% {96 - 22 * used:.0f}%)"
    beyond = min(1.0, math.log10(used) / 3)
    return f"hsl({32 - 32 * beyond:.0f} 95% {58 - 26 * beyond:.0f}%)"


def _bar(used: float) -> float:
    """A bar's length in per cent, on a log scale from a hundredth of the allowance to a hundred times it."""
    return round(min(100.0, max(1.0, 50 + 25 * math.log10(used))), 1) if used > 0 else 0.0


def render_page(verdicts: Sequence[Verdict], environment: dict[str, str], counts: dict[str, int]) -> str:
    grids: dict[str, dict[str, dict[str, tuple[int, Verdict]]]] = defaultdict(lambda: defaultdict(dict))
    for number, verdict in enumerate(verdicts):
        dtype, _, case = verdict.case.partition(", ")
        grids[verdict.op][case][dtype] = number, verdict
    failures = [(number, verdict) for number, verdict in enumerate(verdicts) if verdict.status == "fail"]
    failures = sorted(failures, key=lambda pair: not pair[1].shrunk)[:_FAILURES_IN_FULL]
    jinja = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    jinja.filters.update(colour=_colour, bar=_bar)
    page = jinja.from_string(files("twinops.parity.check").joinpath("page.html").read_text("utf-8")).render(
        environment=environment,
        counts=counts,
        grids=grids,
        dtypes=list(dict.fromkeys(verdict.case.partition(", ")[0] for verdict in verdicts)),
        failures=failures,
        shown=max(1, sum(bool(verdict.shrunk) for _, verdict in failures)),
        in_full={number for number, _ in failures},
    )
    return page.encode("utf-8", "replace").decode("utf-8")
