"""`twinops bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from twinops.cli.options import chosen, require_writable
from twinops.errors import UsageError
from twinops.files import write_atomically


def bench(
    workloads: Annotated[list[str] | None, Argument(metavar="[WORKLOAD]...", help="Or an op. By default, all.")] = None,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the figures here.")] = None,
) -> None:
    """Time twinops beside the peers that are installed, on this GPU."""
    import torch

    from twinops.bench.measure import ceilings
    from twinops.bench.workloads import WORKLOADS, contenders, time_workload
    from twinops.fast.backends import TRITON
    from twinops.ops import OP_NAMES
    from twinops.parity.environment import describe_environment

    known = [*WORKLOADS, *OP_NAMES]
    names = sorted(chosen("workload", workloads or list(WORKLOADS), known), key=known.index)
    require_writable("--json", json_path)
    if not torch.cuda.is_available():
        raise UsageError("bench times GPU kernels, and torch sees no CUDA device")
    console, environment = Console(), describe_environment(torch.device("cuda"), TRITON)
    facts = {"format": "twinops-bench", "version": 1, "environment": environment, "ceilings": ceilings()}
    rows: list[dict[str, Any]] = []
    for name in names:
        for contender in contenders(name):
            try:
                with console.status(f"{name}: {contender}"):
                    rows.append({"workload": name, "contender": contender, **time_workload(name, contender)[1]})
            except ImportError as error:
                # FastVideo's wheel pins one version of torch, though its Triton kernels run on others.
                wanted = "--no-deps fastvideo-kernel" if contender == "FastVideo" else '".[peers]"'
                console.print(Text(f"{name}: left out {contender} ({error}); pip install {wanted} adds it"))
            except torch.OutOfMemoryError:
                console.print(Text(f"{name}: left out {contender}, which does not fit in this GPU's memory"))
            if json_path is not None:
                write_atomically(json_path, json.dumps(facts | {"rows": rows}, indent=1) + "\n")
    console.print(Text(f"{environment['device']}, torch {environment['torch']}, triton {environment['triton']}"))
    console.print(_table(rows))


def _table(rows: list[dict[str, Any]]) -> Table:
    from twinops.bench.workloads import OURS, find_workload

    headers = "workload", "", "kernel\nms", "wall\nms", "peak\nMiB", "time\n/ ours", "floor\n/ time"
    table = Table(*(Column(header, overflow="fold") for header in headers), box=None, pad_edge=False)
    ours = {row["workload"]: row for row in rows if row["contender"] == OURS}
    for row in rows:
        name, metric = row["workload"], find_workload(row["workload"]).metric
        ratio = f"{row[metric] / ours[name][metric]:.2f}" if name in ours else ""
        kernel = "" if row["kernel_ms"] is None else f"{row['kernel_ms']:.3f}"
        figures = kernel, f"{row['wall_ms']:.3f}", f"{row['peak_mib']:,.0f}", ratio
        table.add_row(
            name, row["contender"], *figures, f"{row['floor_ms'] / row[metric]:.0%}" if "floor_ms" in row else ""
        )
    table.caption = "Ratios are of kernel time for ops, and of wall time for steps."
    return table
