"""Pick the device that a `--device` flag names, and the dtype to compute in there."""

import re

import torch

from twinops import launcher
from twinops.errors import UsageError
from twinops.reference._common import gpu_capacity as gpu_capacity


def pick_device(name: str) -> torch.device:
    if name.startswith("mps"):
        raise UsageError("device is mps, which lacks the fp64 that twinops checks its ops in: use --device cpu")
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise UsageError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    named, found = name.partition(":")[2], torch.cuda.device_count()
    if named and launcher.local_rank():
        raise UsageError(f"device is {name}, but each rank of a node needs a GPU of its own: use --device auto")
    index = int(named or launcher.local_rank())
    if index >= found > 0 and not named:
        raise UsageError(f"this node has more ranks than its {found} GPUs: use --nproc-per-node {found}")
    if index >= found:
        raise UsageError(f"device is {name}, but torch sees {found} CUDA devices: use --device auto")
    return torch.device("cuda", index)


def compute_dtype(device_type: str) -> torch.dtype:
    """Return bf16 on a GPU that has bf16 matmuls, and fp32 elsewhere. Of several GPUs, it asks the current one."""
    is_old = device_type == "cuda" and torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    return torch.bfloat16 if device_type == "cuda" and not is_old else torch.float32
