"""`twinops doctor`."""

import platform
from collections import defaultdict
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

from typer import Option

from twinops.terminal import say


def doctor(
    ops: Annotated[str, Option(help="As for train.")] = "fast",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Show the device, the versions, what would run each op, and the cached certificates."""
    import torch

    from twinops.devices import pick_device
    from twinops.fast.backends import why_no_kernels, why_no_pin
    from twinops.fast.common.configs import is_tuned
    from twinops.ops import Ops, describe_backend, describe_choice
    from twinops.parity.environment import describe_environment
    from twinops.parity.gate.certificate import Entry, cached_entries, certificate_folder, describe_entry

    Ops.parse(ops)  # refuses a kernel that cannot be imported, or cannot serve its op
    where = pick_device(device)
    backends, facts = describe_choice(ops, where), describe_environment(where, "reference")
    obstacle = why_no_kernels(where)
    say(f"device: {facts['device']}")
    if where.type == "cuda":
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(where))
        runtime = f"ROCm {facts['rocm']}" if "rocm" in facts else f"driver {facts['driver']}, CUDA {facts['cuda']}"
        say(f"  {free:.0f} of {total:.0f} GiB free, {runtime}")
        if not obstacle:
            say(f"  launch table: {'tuned' if is_tuned(where) else 'conservative'}")
    elif device == "auto" and torch.backends.mps.is_available():
        say("  Apple's GPU is not used, since it lacks the fp64 that the checks need")
    say(f"versions: twinops {facts['twinops']} (source {facts['source'][:12]}), Python {platform.python_version()}")
    say(f"  torch {facts['torch']}, triton {_version('triton')}")
    say(f"ops, under --ops {ops}:")
    for op, backend in backends.items():
        refusal = f", which cannot run, since {reason}" if (reason := why_no_pin(backend, where)) else ""
        say(f"  {op:<24}{describe_backend(backend, where)}{refusal}")

    groups: dict[str, list[Entry | None]] = defaultdict(list)
    for entry in cached_entries():
        if entry is None:
            groups["damaged, and so checked afresh"].append(entry)
            continue
        then, now = entry["environment"], describe_environment(where, backends.get(entry["op"], "reference"))
        changed = [key for key in now | then if then.get(key) != now.get(key)]
        groups[f"for another {' and '.join(changed)}".replace("_", " ") if changed else ""].append(entry)
    valid = groups.pop("", [])
    say(f"certificates in {certificate_folder()}: {len(valid)} that hold here")
    for line in sorted(f"  {describe_entry(entry)}" for entry in valid if entry):
        say(line)
    for reason, entries in groups.items():
        say(f"  and {len(entries)} {reason}")


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
