"""Advance a fixed number of rows by one token at a time, and sample it on the device. Each step is a CUDA graph."""

import copy
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from twinops._compat import children_of, replace_children
from twinops.models._settings import require, require_integer
from twinops.models.language.base import LanguageModel, SwiGLU
from twinops.models.language.mixers import Cache, StaticLayerCache
from twinops.models.layers import DecodeLinear, is_plain_linear, is_unwrapped
from twinops.ops import Ops

SAMPLED = -1  # in place of an input token: the row's last sample
# The ops whose references and fast forms, as a step calls them, never wait for the GPU.
CAPTURABLE = frozenset({
    "decode_linear", "decode_delta_rule", "decode_attention", "rms_norm", "add_rms_norm", "gated_rms_norm", "rotary",
    "causal_conv1d_step", "gated_delta_rule", "kimi_delta_attention",
})  # fmt: skip
NOT_FINITE = -1  # in place of a token


@dataclass(frozen=True)
class TokenSampler:
    temperature: float
    top_k: int | None
    top_p: float
    vocab_size: int | None

    def __post_init__(self) -> None:
        temperature = self.temperature
        require(math.isfinite(temperature) and temperature >= 0, f"temperature must be 0 or more, got {temperature}")
        require(0 < self.top_p <= 1, f"top_p must be above 0 and at most 1, got {self.top_p}")
        for name, limit in (("top_k", self.top_k), ("vocab_size", self.vocab_size)):
            if limit is not None:
                require_integer(name, limit)

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Return tokens [B] for logits [B, vocabulary] and fp64 draws [B] from [0, 1). The host does not wait."""
        logits = logits[:, : self.vocab_size]
        is_greedy = self.temperature == 0 or self.top_k == 1
        tokens = logits.argmax(1) if is_greedy else self._sample(logits, draws[:, None])[:, 0]
        return tokens.masked_fill(~logits.isfinite().all(1), NOT_FINITE)

    def _sample(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Invert the cumulative distribution of the fewest likeliest tokens that hold `top_p` of the top k's mass."""
        ids = None
        if self.top_k is not None and self.top_k < logits.shape[1]:
            logits, ids = logits.topk(self.top_k)
        elif self.top_p < 1:
            logits, ids = logits.sort(stable=True, descending=True)
        logits = logits.double()
        # A GPU multiplies by the reciprocal, which must be finite.
        mass = ((logits - logits.amax(1, keepdim=True)) / max(self.temperature, 1e-300)).exp().cumsum(1)
        last = torch.searchsorted(mass, self.top_p * mass[:, -1:]).clamp(max=mass.shape[1] - 1)
        chosen = torch.searchsorted(mass, draws * mass.gather(1, last), right=True).minimum(last)
        return chosen if ids is None else ids.gather(1, chosen)


class _WatchedOps:
    """A module's `Ops`, which adds to `uncapturable` each op that is taken from it and may wait for the GPU."""

    def __init__(self, ops: Ops, uncapturable: set[str]) -> None:
        self._ops, self._uncapturable = ops, uncapturable

    def __getattr__(self, name: str) -> Any:
        ops = object.__getattribute__(self, "_ops")  # which a copy lacks at first
        if name in ops.by_name and (name in ops.outside or name not in CAPTURABLE):
            self._uncapturable.add(name)
        return getattr(ops, name)


class _DecodeSwiGLU(nn.Module):
    def __init__(self, gate_proj: nn.Module, up_proj: nn.Module, down_proj: nn.Module) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = gate_proj, up_proj, down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_proj(x, self.up_proj, swiglu=True))


def for_decoding(model: LanguageModel, dtype: torch.dtype, uncapturable: set[str]) -> LanguageModel:
    """Return a twin for steps of one token, whose linear layers are `DecodeLinear`. It shares all else.

    As it runs, it adds to `uncapturable` the ops that it calls and that a CUDA graph may not be able to hold.
    """
    ops = cast(Ops, _WatchedOps(model.ops, uncapturable))
    twin = _twin(model, ops, dtype, uncapturable)
    twin.lm_head = DecodeLinear(model._head(), None, ops, dtype)
    return twin


def _twin(module: Any, ops: Ops, dtype: torch.dtype, uncapturable: set[str]) -> Any:
    if module is None:
        return None
    if is_plain_linear(module):
        return DecodeLinear(module.weight, module.bias, ops, dtype)
    children = {name: _twin(child, ops, dtype, uncapturable) for name, child in children_of(module).items()}
    if type(module) is SwiGLU and is_unwrapped(module) and all(map(is_plain_linear, module.children())):
        return _DecodeSwiGLU(**children)
    twin = copy.copy(module)
    replace_children(twin, children)
    vars(twin).update({name: _WatchedOps(x, uncapturable) for name, x in vars(twin).items() if isinstance(x, Ops)})
    return twin


class Stepper:
    """The rows' states and the step that advances them. A row takes a new prompt whenever its last one is done."""

    def __init__(
        self,
        model: LanguageModel,
        twin: LanguageModel,
        dtype: torch.dtype,
        rows: int,
        sampler: TokenSampler,
        graphed: bool,
        uncapturable: set[str],
    ) -> None:
        self._model, self._twin, self._dtype, self._sampler, self._graphed = model, twin, dtype, sampler, graphed
        self._uncapturable = uncapturable  # the twin adds to it
        self.rows, self._device, self._capacity = rows, next(model.parameters()).device, 0
        self._layers = [StaticLayerCache() for _ in model.blocks]
        self._graphs: list[torch.cuda.CUDAGraph] = []  # the next one to replay first
        self._is_warm = False  # an eager step has had these very calls certified, and their kernels loaded
        with self._computing():
            self._inputs = torch.zeros(2, rows, dtype=torch.float64, device=self._device)  # tokens and draws
            self._samples = torch.zeros(rows, dtype=torch.int64, device=self._device)
            self._positions = torch.zeros(rows, 1, dtype=torch.int64, device=self._device)
            self._step()  # allocates the states

    def use(self, sampler: TokenSampler) -> None:
        if sampler != self._sampler:
            self._sampler, self._graphs, self._is_warm = sampler, [], False

    def reserve(self, needed: int, most: int) -> None:
        """Make room for rows of `needed` tokens, and for some way towards `most`."""
        if needed > self._capacity:
            self._capacity = -(-min(most, 2 * needed + 512) // 256) * 256
            with self._computing():
                if sum(layer.reserve(self._capacity) for layer in self._layers):
                    self._graphs, self._is_warm = [], False

    def start(self, prefixes: dict[int, Sequence[int]]) -> None:
        """Empty these rows. Each reads its prefix, if it has one, alone: no padding or neighbour can then change it."""
        with self._computing():
            rows = torch.tensor(list(prefixes), device=self._device)
            for state in (self._positions, *(x for layer in self._layers for x in layer.tensors.values())):
                state.index_fill_(0, rows, 0)
            for row, prefix in prefixes.items():
                if prefix:
                    read = self._model.new_cache()
                    self._model.model(torch.tensor([prefix], device=self._device), None, read)
                    self._positions[row] = len(prefix)
                    for layer, state_read in zip(self._layers, read.layers, strict=True):
                        layer.load(row, state_read, len(prefix))

    def run(self, inputs: list[tuple[Sequence[int], Sequence[float]]]) -> Tensor:
        """Queue a step for each pair of the rows' input tokens and draws. Return the samples, [steps, rows]."""
        with self._computing():
            samples = self._samples.new_empty(len(inputs), self.rows)
            steps = torch.tensor(inputs, dtype=torch.float64, device=self._device)
            for given, sample in zip(steps, samples, strict=True):
                self._inputs.copy_(given)
                if self._graphed and self._is_warm and not self._uncapturable:
                    self._graphs = self._graphs or self._capture()
                    self._graphs[0].replay()
                    self._graphs.reverse()
                else:
                    self._step()
                    self._is_warm = True
                self._flip()
                sample.copy_(self._samples)
        return samples

    def _step(self) -> None:
        given, draws = self._inputs[0].long(), self._inputs[1]
        tokens = torch.where(given == SAMPLED, self._samples.clamp(min=0), given)
        logits = self._twin.next_logits(tokens[:, None], Cache(layers=[*self._layers], positions=self._positions))
        self._samples.copy_(self._sampler.pick(logits, draws))
        self._positions.add_(1)

    def _flip(self) -> None:
        for layer in self._layers:
            layer.flip()

    def _capture(self) -> list[torch.cuda.CUDAGraph]:
        """Return a graph for each direction between the states' two buffers. Capturing runs nothing."""
        graphs = [torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()]
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        for graph in graphs:
            with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                self._step()
            self._flip()
        return graphs

    @contextmanager
    def _computing(self) -> Iterator[None]:
        """Set the modes for each call, since the caller's code runs between two of them."""
        is_mixed = self._dtype.itemsize == 2 and self._dtype != next(self._model.parameters()).dtype
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext(),
            torch.autocast(self._device.type, self._dtype if is_mixed else None, is_mixed, cache_enabled=False),
        ):
            yield
