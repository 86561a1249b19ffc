"""Draw a file of `twinops bench`, and print its ops as a table: `python -m benchmarks.chart FIGURES.json CHART.png`."""

import json
import sys
from pathlib import Path
from typing import NamedTuple


class Result(NamedTuple):
    workload: str
    ours: dict
    peer: dict  # the fastest

    @property
    def ratio(self):
        return milliseconds(self.peer) / milliseconds(self.ours)

    @property
    def line(self):
        ours, peer = self.ours, self.peer
        floor = f"{ours['floor_ms'] / milliseconds(ours):.0%}" if "floor_ms" in ours else ""
        times = short(milliseconds(ours)), f"{peer['contender']}, {short(milliseconds(peer))}"
        wall = [f"{ours['wall_ms']:.1f} / {peer['wall_ms']:.1f}"] if ours["wall_ms"] else []
        memory = f"{ours['peak_mib']:,.0f} / {peer['peak_mib']:,.0f}"
        return f"| `{self.workload}` | {' | '.join([*times, f'{self.ratio:.2f}', floor, memory, *wall])} |"


def milliseconds(row):
    return row["kernel_ms"] or row["wall_ms"]


def short(number):
    return f"{number:#.3g}" if number < 100 else f"{number:,.0f}"


def results(report):
    for ours in (row for row in report["rows"] if row["contender"] == "twinops"):
        if peers := [row for row in report["rows"] if row["workload"] == ours["workload"] and row is not ours]:
            yield Result(ours["workload"], ours, min(peers, key=milliseconds))


def table_of_ops(report):
    return [one.line for one in results(report) if one.ours["kernel_ms"]]


def draw(report, path):
    from matplotlib.figure import Figure

    shown = list(results(report))
    axes = Figure(figsize=(8, 1 + 0.27 * len(shown)), layout="constrained").subplots()
    bars = axes.barh([one.workload for one in shown], [one.ratio for one in shown], color="#3a7ca5")
    axes.bar_label(bars, [f"{one.ratio:.2f}  {one.peer['contender']}" for one in shown], padding=4, fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.2, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(title=report["environment"]["device"], xlabel="The fastest peer's time over twinops'")
    axes.figure.savefig(path, dpi=110)


if __name__ == "__main__":
    figures = json.loads(Path(sys.argv[1]).read_text())
    draw(figures, sys.argv[2])
    print(*table_of_ops(figures), sep="\n")
