"""Refuse work that cannot fit in the host's memory. Linux would grant the memory, and kill the process on its use."""

import re
from contextlib import suppress
from pathlib import Path

from twinops.errors import RunError

_MEMINFO, _CONTAINER_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


def require_host_memory(needed: int, work: str) -> None:
    """Raise if `needed` bytes are more than all of the host's memory and swap, where the system says what it has."""
    if not _MEMINFO.exists():
        return
    sizes = {key: int(kib) << 10 for key, kib in re.findall(r"(\w+): +(\d+) kB", _MEMINFO.read_text())}
    memory = sizes["MemTotal"]
    with suppress(OSError, ValueError):  # no container, or "max"
        memory = min(memory, int(_CONTAINER_LIMIT.read_text()))
    if needed > (total := memory + sizes.get("SwapTotal", 0)):
        raise RunError(
            f"the host would run out of memory: {work} takes at least {needed / 2**30:,.1f} GiB, "
            f"and it has {total / 2**30:,.1f}. Use a smaller model, or --shard it over more hosts"
        )
