"""`twinops bench`."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from twinops.cli.options import chosen, require_writable
from twinops.errors import RunError, UsageError
from twinops.files import write_atomically

_EXTRA = '".[peers]"'
_INSTALL = {
    "FastVideo": "--no-deps fastvideo-kernel",  # its wheel pins one torch, though its Triton kernels run on others
    "FastVideo CUDA": "fastvideo-kernel",
    "diffusers+FastVideo": '".[video]" && pip install --no-deps fastvideo-kernel',
    "FlashQLA": "flash-qla",
    "fla+FlashQLA": f"{_EXTRA} flash-qla",
    "cuDNN": '"nvidia-cudnn-frontend>=1.35"',
}


def bench(
    workloads: Annotated[list[str] | None, Argument(metavar="[WORKLOAD]...", help="Or an op. By default, all.")] = None,
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Write the figures here.")] = None,
    peers: Annotated[list[str] | None, Option("--peer", metavar="NAME", help="Only this peer; repeatable.")] = None,
) -> None:
    """Time twinops beside the peers that are installed, on this GPU."""
    import torch

    from twinops.bench.measure import OURS, ceilings
    from twinops.bench.workloads import VARIANTS, WORKLOADS, contenders, find_workload, time_workload
    from twinops.fast.backends import TRITON
    from twinops.ops import OP_NAMES
    from twinops.parity.environment import describe_environment

    known = [*WORKLOADS, *VARIANTS, *OP_NAMES]
    names = sorted(chosen("workload", workloads or list(WORKLOADS), known), key=known.index)
    names.sort(key=lambda name: find_workload(name).metric != "wall_ms")  # after the profiler, every launch is slower
    offered = dict.fromkeys(one for name in names for one in contenders(name))
    wanted = {OURS, *chosen("peer", peers, offered)}
    require_writable("--json", json_path)
    if not torch.cuda.is_available():
        raise UsageError("bench times GPU kernels, and torch sees no CUDA device")
    console, environment = Console(), describe_environment(torch.device("cuda"), TRITON)
    facts = {"format": "twinops-bench", "version": 1, "environment": environment, "ceilings": ceilings()}
    rows: list[dict[str, Any]] = []
    left_out: list[dict[str, str]] = []
    for name, contender in [(x, one) for x in names for one in contenders(x) if one in wanted]:
        try:
            with console.status(f"{name}: {contender}"):
                rows.append({"workload": name, "contender": contender, **time_workload(name, contender)[1]})
        except Exception as error:
            if contender == OURS and not isinstance(error, torch.OutOfMemoryError):
                raise
            left_out.append({"workload": name, "contender": contender, "reason": _reason(contender, error)})
            console.print(Text(f"{name}: left out {contender}: {left_out[-1]['reason']}"))
        if json_path is not None:
            write_atomically(json_path, json.dumps(facts | {"rows": rows, "left_out": left_out}, indent=1) + "\n")
    console.print(Text(f"{environment['device']}, torch {environment['torch']}, triton {environment['triton']}"))
    console.print(_table(rows))


def _reason(contender: str, error: Exception) -> str:
    """Return why a contender gave no figures. One peer's failure must not cost the others theirs."""
    import torch

    from twinops.bench.peers import Unsupported

    if isinstance(error, ImportError):
        return f"{error}; pip install {_INSTALL.get(contender, _EXTRA)} adds it"
    if isinstance(error, torch.OutOfMemoryError):
        return "it does not fit in this GPU's memory"
    return str(error) if isinstance(error, Unsupported | RunError) else f"it raised {type(error).__name__}: {error}"


def _table(rows: list[dict[str, Any]]) -> Table:
    from twinops.bench.measure import OURS
    from twinops.bench.workloads import find_workload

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
