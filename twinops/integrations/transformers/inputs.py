"""Turn a transformers call's cache, padding and packing into the state and the rows that the model takes.

Each row's real tokens are moved to its front. No layer looks ahead, so the padding behind them needs no mask.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.modeling_outputs import CausalLMOutputWithPast

from twinops.errors import UsageError, require_known
from twinops.models.language.mixers import Cache
from twinops.patching.marks import OFFSETS, Marks, agreed_starts

# Keywords that transformers' trainers, collators and tokenizers pass to any model. They tell this one nothing new.
_WITHOUT_EFFECT = "cache_position", "max_length_k", "max_length_q", "num_items_in_batch", "token_type_ids"
_ONLY = {"output_attentions": False, "output_router_logits": False, "is_causal": True}
_MARKS = "attention_mask", "position_ids", "seq_idx", *OFFSETS
_OTHERS = "input_ids", "inputs_embeds", "labels", "shift_labels", "logits_to_keep", "skip_logits"
_KEYWORDS = *_MARKS, *_OTHERS, "cache", "past_key_values", "use_cache", "output_hidden_states", "return_dict"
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


def check_keywords(keywords: Mapping[str, Any]) -> None:
    """Refuse what the model would ignore. A misspelt mark would join packed documents."""
    for key, value in keywords.items():
        if value is None or key in _WITHOUT_EFFECT:
            continue
        if key not in _ONLY:
            require_known("argument", key, _KEYWORDS)
        elif value != _ONLY[key]:
            raise UsageError(f"{key}={value!r} is not supported by twinops' models")


def given_tokens(input_ids: Tensor | None, inputs_embeds: Tensor | None, width: int) -> Tensor:
    """Return the ids [B, T] or the embeddings [B, T, width], whichever the call has."""
    if input_ids is not None and inputs_embeds is None:
        if input_ids.ndim != 2 or input_ids.numel() == 0:
            raise UsageError(f"input_ids must have shape [B, T] and hold a token, not {list(input_ids.shape)}")
        return input_ids
    if input_ids is not None or inputs_embeds is None:
        raise UsageError("give either input_ids or inputs_embeds")
    if inputs_embeds.shape[2:] != (width,) or inputs_embeds.numel() == 0:
        raise UsageError(f"inputs_embeds must have shape [B, T, {width}], not {list(inputs_embeds.shape)}")
    return inputs_embeds


class Rows:
    """The padding and the documents of one call on `tokens`, [B, T, ...].

    `real` [B, T] flags the tokens that are not padding, and `padding` [B] counts the others. `cu_seqlens` has the
    documents' offsets after `to_front`, and `marks` names the arguments that gave them. Each is None or empty where
    the call has no padding, or no packing.
    """

    def __init__(self, stack: nn.Module, call: Mapping[str, Any], tokens: Tensor, cache: RecurrentCache | None) -> None:
        _check_shapes(call, tokens, cache)
        read = Marks(stack, {**call, "cache": cache}, tokens)
        marks = {name: starts for name, starts in read.starts.items() if starts.any()}
        starts = agreed_starts(marks) if marks else torch.zeros_like(read.follows)
        # [B, T - 1] flags of the tokens that an earlier one in their document predicts.
        self.predicted = read.follows & ~starts
        self.marks, self.real = list(marks), None if read.real.all() else read.real
        self.padding = None if self.real is None else (~self.real).sum(1)
        self.cu_seqlens: Tensor | None = None
        if marks:
            first = self.to_front(pad(starts, (1, 0)))
            first[:, 0] = True
            self.cu_seqlens = pad(first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        if (positions := call.get("position_ids")) is not None:
            skips = positions.diff().to(tokens.device) != 1
            if (skips & self.predicted & read.real[:, :-1]).any():
                raise UsageError("position_ids skip or repeat inside a document, and the model counts its own")

    def to_front(self, x: Tensor) -> Tensor:
        """Return x [B, T, ...] with each row's real tokens first, and zeros behind them."""
        if self.real is None:
            return x
        order = self.real.argsort(dim=1, descending=True, stable=True)
        return _take(x, order, self.real.gather(1, order))

    def to_places(self, x: Tensor) -> Tensor:
        """Undo `to_front`. Padding repeats the real token before it, and is zero where there is none."""
        if self.real is None:
            return x
        count = self.real.cumsum(1).to(x.device)
        return _take(x, (count - 1).clamp(min=0), count > 0)


def _take(x: Tensor, index: Tensor, kept: Tensor) -> Tensor:
    taken = x[torch.arange(len(x), device=x.device)[:, None], index]
    return taken.masked_fill(~kept.view(*kept.shape, *[1] * (x.ndim - 2)), 0)


def _check_shapes(call: Mapping[str, Any], tokens: Tensor, cache: RecurrentCache | None) -> None:
    (rows, length), past = tokens.shape[:2], 0 if cache is None else cache.get_seq_length()
    if cache is not None and past and cache.rows != rows:
        raise UsageError(f"the cache has {cache.rows} rows and the call has {rows}: use cache.batch_repeat_interleave")
    if (positions := call.get("position_ids")) is not None and positions.shape not in ((rows, length), (1, length)):
        raise UsageError(f"position_ids must have the tokens' shape, [{rows}, {length}], not {list(positions.shape)}")
    if (mask := call.get("attention_mask")) is None:
        return
    if not isinstance(mask, Tensor) or mask.shape not in ((rows, length), (rows, past + length)):
        raise UsageError(
            f"attention_mask must have shape [{rows}, {past + length}], not {list(getattr(mask, 'shape', ()))}. "
            "To keep packed documents apart, pass position_ids"
        )
    if cache is not None and mask.shape[1] > length:
        hidden = (mask[:, :past] == 0).sum(1).to(tokens.device)
        if (hidden != (0 if cache.state.padding is None else cache.state.padding)).any():
            raise UsageError("attention_mask marks other tokens as padding than it did when the cache read them")
