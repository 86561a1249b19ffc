"""A micro-batch's forward and backward passes as one CUDA graph, so that a slow host cannot hold the GPU back."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from twinops._compat import foreach_add_, has_gradient_hooks, has_hooks, maybe_mark_dynamic
from twinops.train.recipe import Batch

# Takes a batch's tensors on the device and the step's weight, adds to each `.grad`, and returns the loss.
Passes = Callable[[Mapping[str, Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class _CapturedGraph:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    weight: Tensor
    loss: Tensor
    gradients: list[Tensor | None]


class GraphedPasses:
    """Holds one CUDA graph. A batch that does not fit it runs without, and the next one like it is captured.

    A ragged tensor must be offsets, which mean the same with their last value repeated. So one graph serves all
    lengths up to the longest so far.
    """

    def __init__(self, module: nn.Module, parameters: Sequence[Tensor], device: torch.device) -> None:
        self._modules, self._parameters, self._device = list(module.modules()), parameters, device
        self._captured: _CapturedGraph | None = None
        self._known: Hashable = None
        self._lengths: dict[str, int] = {}
        self.replays = 0

    def release(self) -> None:
        """Free the graph's memory for other work. The next batch captures it again."""
        self._captured = None

    def forget(self) -> None:
        """Drop the graph, so that the next batch runs without it and the one after is captured."""
        self._captured = self._known = None

    def takes(self, batch: Batch, ops: Hashable) -> bool:
        """Return whether the graph can run `batch`: not if it may need compiling, or if a hook has to be called."""
        lengths = {name: max(len(batch.tensors[name]), self._lengths.get(name, 0)) for name in batch.ragged}
        state = tuple((x.data_ptr(), x.requires_grad) for x in self._parameters), self._modules[0].training
        known, self._known = self._known, (batch.shapes, tuple(lengths.items()), state, ops)
        self._lengths = lengths
        if known == self._known and not self._has_hooks():
            return True
        self.release()
        return False

    def run(self, batch: Batch, weight: float, passes: Passes) -> Tensor:
        """Replay `passes`, bit for bit. The next call overwrites the loss and the gradients."""
        captured = self._captured = self._captured or self._capture(batch, passes)
        for name, x in batch.tensors.items():
            captured.inputs[name][: len(x)].copy_(x, non_blocking=True)
            if name in batch.ragged:
                captured.inputs[name][len(x) :] = x[-1].item()
        captured.weight.fill_(weight)
        pairs = [(x, new) for x, new in zip(self._parameters, captured.gradients, strict=True) if new is not None]
        earlier = [(new, x.grad.clone() if x.grad is new else x.grad) for x, new in pairs if x.grad is not None]
        captured.graph.replay()
        if earlier:
            foreach_add_(*map(list, zip(*earlier, strict=True)))
        for x, new in pairs:
            x.grad = new
        self.replays += 1
        return captured.loss

    def _capture(self, batch: Batch, passes: Passes) -> _CapturedGraph:
        inputs = {}
        for name, x in batch.tensors.items():
            inputs[name] = x.new_zeros(self._lengths.get(name, len(x)), *x.shape[1:], device=self._device)
            if name in batch.ragged:
                maybe_mark_dynamic(inputs[name], 0)
        graph, weight = torch.cuda.CUDAGraph(), torch.ones((), device=self._device)
        before = [x.grad for x in self._parameters]
        try:
            for x in self._parameters:
                x.grad = None
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                loss = passes(inputs, weight)
            return _CapturedGraph(graph, inputs, weight, loss, [x.grad for x in self._parameters])
        finally:
            for x, gradient in zip(self._parameters, before, strict=True):
                x.grad = gradient

    def _has_hooks(self) -> bool:
        return any(map(has_hooks, self._modules)) or any(map(has_gradient_hooks, self._parameters))
