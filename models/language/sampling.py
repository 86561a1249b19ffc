"""Pick each row's next token on the device, from its logits and one uniform draw."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from twinops.models._settings import require, require_integer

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
