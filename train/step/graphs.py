"""A micro-batch's forward and backward passes as one CUDA graph, so that a slow host cannot hold the GPU back."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from twinops._compat import foreach_add_, has_gradient_hooks, has_hooks, maybe_mark_dynamic
from twinops.train.recipe import Batch

# From a batch's tensors on the device and the step's weight. It adds to each `.grad`, and returns the loss.
Passes = Callable[[Mapping[str, Tensor], Tensor], Tensor]


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: dict[str, Tensor]
    weight: Tensor
    loss: Tensor
    gradients: list[Tensor | None]


class GraphedPasses:
    """Holds one graph. A batch that does not fit it runs as usual, and the next one like it is recorded.

    A ragged tensor must be offsets, which mean the same with their last value repeated. So one graph serves all
    lengths up to the longest so far.
    """

    def __init__(self, module: nn.Module, parameters: Sequence[Tensor], device: torch.device) -> None:
        self._modules, self._parameters, self._device = list(module.modules()), parameters, device
        self._recording: _Recording | None = None
        self._known: Hashable = None
        self._lengths: dict[str, int] = {}
        self.replays = 0

    def release(self) -> None:
        """Give the graph's memory back, for other work. The next batch records it again."""
        self._recording = None

    def forget(self) -> None:
        """The next batch runs as usual, and the one after it is recorded."""
        self._recording = self._known = None

    def takes(self, batch: Batch, ops: Hashable) -> bool:
        """False if the batch has to run as usual: it compiles, or a hook has to be called."""
        lengths = {name: max(len(batch.tensors[name]), self._lengths.get(name, 0)) for name in batch.ragged}
        state = tuple((x.data_ptr(), x.requires_grad) for x in self._parameters), self._modules[0].training
        known, self._known = self._known, (batch.shapes, tuple(lengths.items()), state, ops)
        self._lengths = lengths
        if known == self._known and not self._has_hooks():
            return True
        self.release()
        return False

    def run(self, batch: Batch, weight: float, passes: Passes) -> Tensor:
        """As `passes` would, bit for bit. The loss and the gradients are overwritten by the next call."""
        recording = self._recording = self._recording or self._record(batch, passes)
        for name, x in batch.tensors.items():
            recording.inputs[name][: len(x)].copy_(x, non_blocking=True)
            if name in batch.ragged:
                recording.inputs[name][len(x) :] = x[-1].item()
        recording.weight.fill_(weight)
        pairs = [(x, new) for x, new in zip(self._parameters, recording.gradients, strict=True) if new is not None]
        earlier = [(new, x.grad.clone() if x.grad is new else x.grad) for x, new in pairs if x.grad is not None]
        recording.graph.replay()
        if earlier:
            foreach_add_(*map(list, zip(*earlier, strict=True)))
        for x, new in pairs:
            x.grad = new
        self.replays += 1
        return recording.loss

    def _record(self, batch: Batch, passes: Passes) -> _Recording:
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
            return _Recording(graph, inputs, weight, loss, [x.grad for x in self._parameters])
        finally:
            for x, gradient in zip(self._parameters, before, strict=True):
                x.grad = gradient

    def _has_hooks(self) -> bool:
        return any(map(has_hooks, self._modules)) or any(map(has_gradient_hooks, self._parameters))
