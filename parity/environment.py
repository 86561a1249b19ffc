"""Everything but the call that a verdict depends on."""

import hashlib
import platform
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from twinops import __version__
from twinops.fast.backends import INTERPRETING, TRITON
from twinops.fast.launch import table_for


@cache
def source_hash() -> str:
    digest = hashlib.sha256()
    for package in ("reference", "fast", "parity"):
        folder = Path(import_module(f"twinops.{package}").__path__[0])
        for path in sorted(folder.rglob("*.py")):
            digest.update(f"{package}/{path.relative_to(folder).as_posix()}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def describe_environment(device: torch.device, backend: str) -> dict[str, str]:
    facts = {"twinops": __version__, "source": source_hash(), "torch": str(torch.__version__), "backend": backend}
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        facts["device"] = f"{torch.cuda.get_device_name(device)}, sm_{major}{minor}"
        facts["fp32_products"] = torch.backends.cuda.matmul.fp32_precision
    else:
        facts["device"] = f"{device.type}, {platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    # Inductor writes Triton on a GPU, so the compiled form depends on it too.
    if (backend == TRITON or device.type == "cuda") and find_spec("triton"):
        facts["triton"] = import_module("triton").__version__ + (", interpreted" if INTERPRETING else "")
    if backend == TRITON:
        facts["launch_table"] = hashlib.sha256(repr(table_for(device)).encode()).hexdigest()
    return facts
