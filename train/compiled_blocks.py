"""The gate covers the ops. This covers the code that the compiler writes around them."""

import math
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from twinops.parity import ParityFailure
from twinops.train.parallel.pieces import local
from twinops.train.parallel.ranks import ALONE, Ranks
from twinops.train.recomputing import Forward

# Two roundings of one block differ by about 1%, and by more where VSA then picks other tiles. Miscompiles are far off.
_BOUND = 0.25
# A gradient that is zero but for rounding is measured against this share of the block's largest.
_FLOOR = 1e-3


class CompileCheck:
    """The first time that a kind of block runs compiled on some shapes, it is compared with its eager self."""

    def __init__(self, ranks: Ranks = ALONE) -> None:
        self.worst = 0.0  # the largest relative difference so far
        self._shapes: Hashable | None = None
        self._kinds: dict[nn.Module, int] = {}
        self._passed: set[Hashable] = set()
        # Blocks may exchange tensors, so with several ranks nothing is decided before `conclude`.
        self._ranks, self._pending = ranks, dict[Hashable, bool]()
        self._failure: ParityFailure | None = None

    def conclude(self) -> None:
        """On all ranks, after a step's passes."""
        pending, failure, self._pending, self._failure = self._pending, self._failure, {}, None
        unsure, failed = self._ranks.largest([not all(pending.values()), failure is not None])
        if failed:
            with self._ranks.together():
                if failure is not None:
                    raise failure
        if not unsure:
            self._passed |= pending.keys()

    @contextmanager
    def watching(self, shapes: Hashable | None) -> Iterator[None]:
        """For the passes of a batch of these shapes. With None, nothing is checked."""
        self._shapes = shapes
        try:
            yield
        finally:
            self._shapes = None

    def around(self, compiled: Forward, eager: Forward) -> Forward:
        def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if self._shapes is not None:
                learning = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
                key = self._shapes, self._kind(block), compiled, torch.is_grad_enabled(), learning
                if key not in self._passed and key not in self._pending:
                    shown = self._compare(block, args, partial(compiled, **kwargs), partial(eager, **kwargs))
                    if self._ranks.size > 1:
                        self._pending[key] = shown
                    elif self._failure is not None:
                        self.conclude()
                    elif shown:
                        self._passed.add(key)
            return compiled(block, *args, **kwargs)

        return forward

    def _kind(self, block: nn.Module) -> int:
        if block not in self._kinds:
            parameters = tuple((name, x.shape, x.dtype, x.requires_grad) for name, x in block.named_parameters())
            self._kinds[block] = hash((type(block), parameters))
        return self._kinds[block]

    def _compare(self, block: nn.Module, args: tuple[Any, ...], compiled: Forward, eager: Forward) -> bool:
        """False if the inputs can show nothing."""
        wanted = _results(block, args, eager)
        norms = {name: float(x.norm(dtype=torch.float32)) for name, x in wanted.items()}
        found = _results(block, args, compiled)
        if not torch.tensor(list(norms.values())).isfinite().all():
            return False
        largest = max((norm for name, norm in norms.items() if "gradient" in name), default=0.0)
        for name, x in found.items():
            scale = norms[name] + _FLOOR * largest * ("gradient" in name)
            error = float((x - wanted.pop(name)).norm(dtype=torch.float32)) / (scale or 1.0)
            if not error <= _BOUND:
                how = f"off by {error:.3g} times its size" if math.isfinite(error) else "not finite"
                self._failure = self._failure or ParityFailure(
                    f"torch.compile made a wrong {type(block).__name__.strip('_')}: {name} is {how}, "
                    f"unlike in the same block uncompiled (torch {torch.__version__})\n"
                    "  To go on without it, pass --no-compile"
                )
                break
            self.worst = max(self.worst, error)
        return True


def _results(block: nn.Module, args: tuple[Any, ...], forward: Forward) -> dict[str, Tensor]:
    """Outputs, and gradients under a seeded upstream. No `.grad` is touched."""
    args = tuple(x.detach().requires_grad_() if isinstance(x, Tensor) and x.requires_grad else x for x in args)
    outputs = [x for x in tree_leaves(forward(block, *args)) if isinstance(x, Tensor)]
    results = {f"output {number}": x.detach() for number, x in enumerate(outputs)}
    named = dict(block.named_parameters()) | {f"input {number}": x for number, x in enumerate(args)}
    leaves = {f"the gradient of {name}": x for name, x in named.items() if isinstance(x, Tensor) and x.requires_grad}
    if not (outputs := [x for x in outputs if x.requires_grad]):
        return results
    generator = torch.Generator(device := outputs[0].device).manual_seed(0)
    upstream = [torch.randn(x.shape, dtype=x.dtype, device=device, generator=generator) for x in outputs]
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
    return results | dict(zip(leaves, map(local, gradients), strict=True))
