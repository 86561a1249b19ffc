"""The published figures, as the manual and `twinops bench` show them."""

import json
from pathlib import Path

from rich.console import Console

from benchmarks.chart import table_of_ops
from twinops.bench.workloads import WORKLOADS
from twinops.cli.bench import _table

DOCS = Path(__file__).parents[1] / "docs"
REPORT = json.loads((DOCS / "performance.json").read_bytes())


def test_the_manuals_tables_of_ops_are_the_measured_ones():
    lines = set(table_of_ops(REPORT))
    assert lines and lines <= set((DOCS / "performance.md").read_text("utf-8").splitlines())


def test_every_workload_has_been_measured():
    assert {row["workload"] for row in REPORT["rows"]} >= WORKLOADS.keys()


def test_names_stay_whole_in_80_columns():
    rows, console = [row for row in REPORT["rows"] if row["kernel_ms"]], Console(width=80, record=True)
    console.print(_table([row | {"wall_ms": row["wall_ms"] or row["kernel_ms"]} for row in rows]))
    printed = [" ".join(line.split()) for line in console.export_text().splitlines()]
    assert rows
    for row in rows:
        assert any(line.startswith(f"{row['workload']} {row['contender']} ") for line in printed), row
