"""Copy tensors between the device and pinned host memory, on streams that run beside the compute."""

import mmap
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from twinops.errors import RunError

Wait = Callable[[], None]  # makes the compute wait for a copy. The host goes on

_PINNED = weakref.WeakSet[torch.UntypedStorage]()


def has_host(device: torch.device) -> bool:
    """Return whether moving a tensor to the host frees any memory on `device`."""
    return device.type == "cuda"


def is_on_host(x: Tensor, device: torch.device) -> bool:
    return x.device.type != device.type or x.untyped_storage() in _PINNED


def pinned(size: int, device: torch.device) -> Tensor:
    """Return `size` bytes of pinned memory. torch's allocator would round up to a power of two, and never free them."""
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = torch.frombuffer(pages, dtype=torch.uint8)
    if device.type == "cuda":
        if status := int(torch.cuda.cudart().cudaHostRegister(x.data_ptr(), size, 0)):
            raise RunError(f"the host cannot pin more memory to offload to (CUDA error {status}): free some of its RAM")
        weakref.finalize(x.untyped_storage(), _unpin, x.data_ptr(), device, pages).atexit = False
    _PINNED.add(x.untyped_storage())
    return x


def _unpin(address: int, device: torch.device, pages: mmap.mmap) -> None:
    """Unpin `pages`, which stay mapped until this returns."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


def pinned_copy(x: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    return pinned(x.numel() * dtype.itemsize, device).view(dtype).view(x.shape).copy_(x if x.is_cpu else x.to(dtype))


class Lane:
    """A stream for copies in one direction.

    Device memory is allocated and freed on the compute stream. So a copy starts after the compute that is queued by
    then, which may still use that memory, and its owner must call the `Wait` before it reads or frees either side.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def start(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Wait:
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        copied = self._stream.record_event()
        return lambda: torch.cuda.current_stream(self._device).wait_event(copied)
