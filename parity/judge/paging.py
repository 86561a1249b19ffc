"""Run a check that does not fit on the GPU, by moving the tensors that it has not used for longest to the host."""

import gc
import traceback
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage

from twinops._compat import TorchDispatchMode, tree_leaves

Result = TypeVar("Result")

_SMALLEST = 2**20  # bytes that are worth moving
# Of the bytes that could move, the share that does on each failure. A failed allocation waits for the device.
_SHARE = 0.125


def with_paging(
    work: Callable[[], Result],
    device: torch.device,
    *,
    at_once: bool = False,
    leaner: Callable[[], Result] | None = None,
) -> Result:
    """Return `work()`. If it runs out of memory, run it or a `leaner` form again with paging, which changes no value.

    Its kernels must be ops that the dispatcher sees. `at_once` is for work that cannot be repeated.
    """
    if not at_once:
        try:
            return work()
        except torch.OutOfMemoryError:
            pass
        gc.collect()
        work = leaner or work
    pager = _Pager(device)
    try:
        with pager:
            return work()
    except Exception as error:
        traceback.clear_frames(error.__traceback__)
        raise
    finally:
        pager.restore()


class _Pager(TorchDispatchMode):
    """When an op runs out of memory, frees the storage of older results in place, and fills it again on their next use.

    Only tensors that were made under it move, so nothing outside sees an address change.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._present = weakref.WeakKeyDictionary[UntypedStorage, None]()  # the least recently used first
        self._away = weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage]()
        # Host memory to use again, by size. The first write to new pages takes longer than the copy itself.
        self._spare = defaultdict[int, list[UntypedStorage]](list)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = self._storages((args, kwargs))
        for storage in given:
            if storage in self._away:
                self._making_room(partial(self._bring_back, storage), given)
            elif storage in self._present:
                self._present[storage] = self._present.pop(storage)
        result = self._making_room(partial(op, *args, **(kwargs or {})), given)
        for storage in self._storages(result) - given:
            if storage.nbytes() >= _SMALLEST and storage.resizable():
                self._present[storage] = None
        return result

    def _storages(self, values: Any) -> set[UntypedStorage]:
        tensors = (x for x in tree_leaves(values) if type(x) in (Tensor, torch.nn.Parameter))
        dense = (
            x.untyped_storage() for x in tensors if x.layout == torch.strided and x.device.type == self._device.type
        )
        return {*dense, *(x for x in tree_leaves(values) if isinstance(x, UntypedStorage))}

    def _making_room(self, allocate: Callable[[], Result], in_use: set[UntypedStorage]) -> Result:
        while True:
            try:
                return allocate()
            except torch.OutOfMemoryError:
                if not (idle := [storage for storage in self._present if storage not in in_use]):
                    raise
            self._move_out(idle, _SHARE * sum(storage.nbytes() for storage in idle))

    def _move_out(self, storages: Iterable[UntypedStorage], wanted: float) -> None:
        for storage in storages:
            spare = self._spare[storage.nbytes()]
            self._away[storage] = (spare.pop() if spare else UntypedStorage(storage.nbytes(), device="cpu")).copy_(
                storage
            )
            del self._present[storage]
            wanted -= storage.nbytes()
            storage.resize_(0)
            if wanted <= 0:
                return

    def _bring_back(self, storage: UntypedStorage) -> None:
        storage.resize_(self._away[storage].nbytes())
        storage.copy_(copy := self._away.pop(storage))
        self._spare[copy.nbytes()].append(copy)
        self._present[storage] = None

    def restore(self) -> None:
        """Bring back the tensors that outlive the work."""
        if self._away:
            gc.collect()
        for storage in list(self._away):
            self._bring_back(storage)
