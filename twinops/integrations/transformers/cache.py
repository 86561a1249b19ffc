"""The decoding state as a transformers cache."""

from dataclasses import fields
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from twinops.errors import UsageError
from twinops.models.language.mixers import Cache

# The name under which `generate` passes the cache on, and reads it from an output. transformers has changed it.
CACHE_KEY = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"

CANNOT_GO_BACK = "a recurrent state cannot give back the tokens that it has read"


class RecurrentCache(transformers.Cache):
    """The convolution, scan and key-value states of a twinops model. Each call that is given it extends it."""

    is_croppable = False

    def __init__(self) -> None:
        super().__init__(layers=[])
        self.reset()

    def __len__(self) -> int:
        return len(self.state.layers)

    def __repr__(self) -> str:
        return f"RecurrentCache(rows={self.rows}, tokens={self.state.tokens})"

    def reset(self) -> None:
        self.state, self.rows = Cache(), 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Return the number of tokens in a row so far, with its padding."""
        return self.state.tokens

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.state.tokens:
            rows = torch.as_tensor(indices)
            rows = torch.arange(self.rows, device=rows.device)[rows]  # which also reads a boolean mask
            self.state.select(rows)
            self.rows = len(rows)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(self.rows).repeat_interleave(repeats))

    def crop(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(f"the cache cannot be cropped: {CANNOT_GO_BACK}. Keep a copy.deepcopy of it to return to")


def given_cache(cache: Any, past_key_values: Any) -> RecurrentCache | None:
    """Return the cache of a call, under either of its names."""
    if cache is not None and past_key_values is not None:
        raise UsageError("give either cache or past_key_values")
    cache = past_key_values if cache is None else cache
    if not (cache is None or isinstance(cache, RecurrentCache)):
        raise UsageError(
            f"a {type(cache).__name__} cannot hold this model's state: pass none, the one that a call returned, "
            "or a twinops.integrations.transformers.RecurrentCache"
        )
    return cache
