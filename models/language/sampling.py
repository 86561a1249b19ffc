"""Continue a prompt, one token at a time."""

import math

import torch
from torch import Tensor

from twinops.errors import RunError
from twinops.models._settings import require, require_integer
from twinops.models.language.base import LanguageModel


@torch.no_grad()
def generate(
    model: LanguageModel,
    prompt_ids: list[int],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    eos_id: int | None = None,
    vocab_size: int | None = None,
) -> list[int]:
    """Return the new ids, up to but not including `eos_id`. A temperature of 0 is greedy.

    `vocab_size` keeps samples to the ids that a tokenizer knows, where the model has spare rows.
    """
    require_integer("max_new_tokens", max_new_tokens, least=0)
    require(math.isfinite(temperature) and temperature >= 0, f"temperature must be 0 or more, got {temperature}")
    require_integer("seed", seed, least=0, most=2**64 - 1)
    for name, limit in (("top_k", top_k), ("vocab_size", vocab_size)):
        if limit is not None:
            require_integer(name, limit)
    require(len(prompt_ids) > 0, "the prompt is empty: give some text to continue")
    rows = model.config.vocab_size
    for token in (min(prompt_ids), max(prompt_ids)):
        require(0 <= token < rows, f"the prompt has token id {token}, outside the model's vocabulary of {rows}")

    device = next(model.parameters()).device
    generator = torch.Generator().manual_seed(seed)
    cache, unread = model.new_cache(), prompt_ids
    new_ids: list[int] = []
    while len(new_ids) < max_new_tokens:
        logits = model.next_logits(torch.tensor([unread], device=device), cache)[0, :vocab_size]
        token = _sample(logits.cpu().double(), temperature, top_k, generator)
        if token == eos_id:
            break
        new_ids.append(token)
        unread = [token]
    return new_ids


def _sample(logits: Tensor, temperature: float, top_k: int | None, generator: torch.Generator) -> int:
    if not logits.isfinite().all():
        raise RunError("the model gave logits that are not finite, so nothing can be sampled")
    if temperature == 0:
        return int(logits.argmax())
    ids = torch.arange(len(logits))
    if top_k is not None and top_k < len(logits):
        logits, ids = logits.topk(top_k)
    probabilities = ((logits - logits.max()) / temperature).softmax(0)
    return int(ids[torch.multinomial(probabilities, 1, generator=generator)])
