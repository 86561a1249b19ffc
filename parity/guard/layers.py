"""Find the module at fault in a pass, whether or not it calls an op that has a reference."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.autograd.graph import Node

from twinops._compat import tree_leaves
from twinops.parity.guard.gradients import stored_values
from twinops.parity.guard.tracing import is_recomputing

_TOP_LEVEL = "the top level"


def max_abs(x: Tensor) -> float:
    """Return the largest magnitude in `x`, or infinity if it holds a NaN."""
    x = stored_values(x.detach())
    size = x.abs().max().item() if x.numel() else 0.0
    return math.inf if math.isnan(size) else float(size)


def floating_tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_floating_point()]


def is_mask(x: Tensor) -> bool:
    """Return whether `x` holds only 0 and minus infinity, as an attention mask does by design."""
    x = stored_values(x.detach())
    return bool((x.isneginf() | (x == 0)).all())


def _is_finite(values: Any) -> bool:
    return all(max_abs(x) < math.inf or is_mask(x) for x in floating_tensors(values))


class LayerFault(NamedTuple):
    layer: str
    direction: str
    value: str  # the first that is not finite


class LayerSearch:
    """Watches each module's outputs, and each autograd node that its own code made.

    `gains` has, for each module, the most by which one of its nodes multiplied the size of a gradient.
    """

    def __init__(self) -> None:
        self.fault: LayerFault | None = None
        self.gains: dict[str, float] = {}
        self._running, self._is_spoilt, self._is_innermost = [_TOP_LEVEL], False, False

    @contextmanager
    def watching(self, layers: Mapping[str, nn.Module], roots: Iterable[nn.Module]) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in [*layers.items(), *((_TOP_LEVEL, root) for root in roots)]:
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._began, name), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(self._ended, with_kwargs=True, always_call=True))
            yield

    def _began(self, name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        self._claim((args, kwargs))
        self._running.append(name)

    def _ended(self, module: nn.Module, *inputs_and_output: Any) -> None:
        *inputs, output = inputs_and_output
        self._claim(output)
        name = self._running.pop() if len(self._running) > 1 else _TOP_LEVEL
        if self._is_spoilt or is_recomputing() or _is_finite(output):
            return
        self._is_spoilt, caller = True, self._running[-1]
        if _is_finite(inputs):
            spoilt = [its for its, x in module.named_parameters(recurse=False) if max_abs(x) == math.inf]
            weight = f", whose {spoilt[0]} is not finite" if spoilt else ""
            self.fault = LayerFault(name, "forward", f"the output of {name}{weight}")
        else:
            self.fault = LayerFault(caller, "forward", f"the input that {caller} gives to {name}")

    def _claim(self, values: Any) -> None:
        """Give the running module those nodes behind `values` that no module has yet."""
        nodes: list[Node | None] = [x.grad_fn for x in floating_tensors(values)]
        while nodes:
            node: Any = nodes.pop()
            if node is not None and node.next_functions and id(self) not in node.metadata:
                node.metadata[id(self)] = True
                node.register_prehook(self._node_began)
                node.register_hook(partial(self._node_ran, self._running[-1], node.name()))
                nodes += [parent for parent, _ in node.next_functions]

    def _node_began(self, _given: Any) -> None:
        self._is_innermost = True

    def _node_ran(self, layer: str, node: str, made: Any, given: Any) -> None:
        # The node of a reentrant checkpoint runs a whole backward pass, whose own nodes have been looked at.
        is_innermost, self._is_innermost = self._is_innermost, False
        if self._is_spoilt:
            return
        before, after = (max(map(max_abs, floating_tensors(xs)), default=0.0) for xs in (given, made))
        if after < math.inf and is_innermost:
            self.gains[layer] = max(self.gains.get(layer, 0.0), after / before if before else 0.0)
        elif before < after == math.inf:
            self.fault, self._is_spoilt = LayerFault(layer, "backward", f"a gradient from {node} in {layer}"), True
