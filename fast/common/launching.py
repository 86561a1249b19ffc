"""Every kernel is launched through `Kernel`, which reports the build that ran."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from twinops._compat import AsyncCompileMode, FutureKernel
from twinops.fast.builds import build_name, report_build


class _Ahead(threading.local):
    builds: dict[int, Any] | None = None


_ahead = _Ahead()


class Kernel:
    """Decorates a `triton.jit` function that the host launches."""

    def __init__(self, function: Any) -> None:
        self.function, self._name = function, function.fn.__name__

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*arguments: Any, **options: Any) -> None:
            compiled = self.function.run(*arguments, grid=grid, warmup=_ahead.builds is not None, **options)
            if _ahead.builds is not None:
                _ahead.builds[id(compiled)] = compiled
            else:
                # The hash is Triton's cache key: source, specialisation, options, compiler and assembler.
                report_build(build_name(self._name, "interpreted" if compiled is None else compiled.hash))

        return launch


@contextmanager
def compiling_ahead(device: torch.device) -> Iterator[None]:
    """A build that fails to compile raises when it is launched in earnest."""

    def load(compiled: Any) -> None:
        with torch.cuda.device(device):
            (compiled.result() if isinstance(compiled, FutureKernel) else compiled)[1, 1, 1]

    _ahead.builds = builds = dict[int, Any]()
    try:
        with (
            ThreadPoolExecutor() as compilers,
            ThreadPoolExecutor() as loaders,
            AsyncCompileMode(compilers, ignore_errors=True),
        ):
            yield
            for compiled in builds.values():  # Triton 3.6 calls the C compiler for each
                loaders.submit(load, compiled)
    finally:
        _ahead.builds = None
