"""Make a clip block by block with a causal model, in the same way for training and for sampling."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.video import VIDEO_MODELS
from twinops.models.video.base import TextCache, TransformerConfig, VideoTransformer
from twinops.models.video.cache import FrameCache
from twinops.train.video.families import Conditions, family_of
from twinops.train.video.noise import TIMESTEPS, add_noise

Result = TypeVar("Result")


def require_streamable(config: TransformerConfig) -> None:
    if not VIDEO_MODELS[config.family].causal_class:
        raise UsageError(f"{config.family} has no causal attention")
    if family_of(config).takes_image(config):
        raise UsageError("causal attention is for text-to-video, and this model is image-to-video")


class Rollout:
    """One batch of clips in the making. Finished blocks are cached as the model sees them at `context_noise`."""

    def __init__(
        self,
        model: VideoTransformer,
        conditions: Conditions,
        timesteps: Sequence[float],
        sigmas: Sequence[float],
        context_noise: float,
        text_cache: TextCache | None = None,
    ) -> None:
        self._model, self._conditions, self._context_noise = model, conditions, context_noise
        self._timesteps, self._sigmas, self._text_cache = timesteps, sigmas, text_cache
        self.cache = FrameCache()

    def denoise(self, noises: Sequence[Tensor]) -> Tensor:
        """Return the next block's clean prediction, after one step for each noise. Only the last has gradients."""
        x = noises[0]
        with torch.no_grad():
            for step, noise in enumerate(noises[1:]):
                x = add_noise(self._predict(x, step), noise, self._sigmas[step + 1])
        return self._predict(x, len(noises) - 1)

    @torch.no_grad()
    def keep(self, block: Tensor, noise: Tensor) -> None:
        """Put a finished block into the cache. No gradient passes from later blocks to it."""
        self._velocity(add_noise(block, noise, self._context_noise / TIMESTEPS), self._context_noise)
        self.cache.advance()

    def _predict(self, x: Tensor, step: int) -> Tensor:
        return x - self._sigmas[step] * self._velocity(x, self._timesteps[step])

    def _velocity(self, x: Tensor, timestep: float) -> Tensor:
        return self._call(x, torch.full((len(x),), float(timestep), device=x.device))

    def _call(self, x: Tensor, time: Tensor) -> Tensor:
        model = self._model
        inputs = family_of(model.config).inputs(model.config, x, self._conditions)
        return model(timestep=time, cache=self.cache, text_cache=self._text_cache, **inputs).to(x.dtype)

    def is_steady(self, frames: int) -> bool:
        """Return whether a block of this many frames has the shapes of the one before, as all later ones will."""
        attention, patch = self._model.attention, self._model.config.patch
        return frames == attention.block_frames * patch[0] and self.cache.frames >= attention.window_frames


class GraphedRollout(Rollout):
    """Samples with one CUDA graph for the steady calls, since a slow host cannot launch their kernels fast enough."""

    _is_warm = False  # a plain call has had the steady blocks compiled and checked
    _replay: Callable[[Tensor, Tensor], Tensor] | None = None

    def _call(self, x: Tensor, time: Tensor) -> Tensor:
        is_steady = self.is_steady(x.shape[2])
        if not (is_steady and self._is_warm):
            self._is_warm |= is_steady
            return super()._call(x, time)
        self._replay = self._replay or self._capture(x.clone(), time.clone())
        return self._replay(x, time)

    def _capture(self, given: Tensor, given_time: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        cache, call = self.cache, super()._call
        cache._hold_still(given.device)
        run, (velocity, spans) = _recorded(lambda: (call(given, given_time), cache._offered))

        def replay(x: Tensor, time: Tensor) -> Tensor:
            given.copy_(x)
            given_time.copy_(time)
            run()
            cache.offer(spans)
            return velocity

        return replay


def _recorded(work: Callable[[], Result]) -> tuple[Callable[[], None], Result]:
    """Return a function that runs the kernels of `work`, and the tensors that they write its result to."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        result = work()
    return graph.replay, result
