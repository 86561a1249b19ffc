"""The device that a `--device` flag names."""

import re

import torch

from twinops.errors import UsageError


def pick_device(name: str) -> torch.device:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", name):
        raise UsageError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, found = int(name.partition(":")[2] or 0), torch.cuda.device_count()
    if index >= found:
        raise UsageError(f"device is {name}, but torch sees {found} CUDA devices: use --device auto")
    return torch.device("cuda", index)
