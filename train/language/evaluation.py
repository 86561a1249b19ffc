"""Score a language model on text: loss, perplexity and bits per byte, and the loss by position."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear

from twinops.models.language import LanguageModel
from twinops.train.language.data import Corpus
from twinops.train.language.data.tokenizer import StoredTokenizer
from twinops.train.step.execution import autocast_on

_READ_TOKENS = 2**16
_LOGITS_AT_ONCE = 2**26
_NARROWEST = 16  # of a batch, and of the first range of positions


class DocumentPart(NamedTuple):
    """Part of one document. Each id but the first is predicted from those before it."""

    ids: np.ndarray
    starts_document: bool
    ends_document: bool


@dataclass
class TextScore:
    """Sums over a text. Index i of the arrays is for the tokens that were predicted from i + 1 others."""

    nats: np.ndarray
    counts: np.ndarray
    text_nats: float = 0.0  # without the end marks, which have no bytes
    bytes: int = 0
    documents: int = 0

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def loss(self) -> float:
        return float(self.nats.sum()) / self.tokens

    @property
    def bits_per_byte(self) -> float | None:
        return self.text_nats / math.log(2) / self.bytes if self.bytes else None

    def by_position(self) -> Iterator[dict[str, Any]]:
        """Yield the loss over ranges of positions, from 1, that double in length. Leave out those with no token."""
        first = 0
        while first < len(self.counts):
            last = min(max(_NARROWEST, 2 * first), len(self.counts))
            if tokens := int(self.counts[first:last].sum()):
                loss = float(self.nats[first:last].sum()) / tokens
                yield {"first": first + 1, "last": last, "tokens": tokens, "loss": loss, "perplexity": perplexity(loss)}
            first = last


def perplexity(loss: float) -> float:
    return math.exp(loss) if loss < 709 else math.inf


def score(
    model: LanguageModel,
    corpus: Corpus,
    *,
    sequence_length: int,
    batch_size: int,
    tokens: int,
    advance: Callable[[int], None] = lambda tokens: None,
) -> TextScore:
    """Score the first `tokens` of a corpus. `advance` is told how many of them each batch has dealt with.

    Each document starts a row, so a token's position is the length of its context, and no score depends on the
    order of the documents.
    """
    total = TextScore(np.zeros(sequence_length), np.zeros(sequence_length, np.int64))
    bytes_of = cache(partial(_bytes_of, corpus.tokenizer))
    for width, rows in _batches(_rows(corpus, sequence_length, tokens), sequence_length, batch_size):
        for row, losses in zip(rows, _losses(model, rows, width), strict=True):
            count = len(row.ids) - 1
            total.nats[:count] += losses[:count]
            total.counts[:count] += 1
            text = row.ids[1 : len(row.ids) - row.ends_document].tolist()
            total.text_nats += float(losses[: len(text)].sum())
            opens = row.starts_document and corpus.tokenizer.bos_id is not None
            total.bytes += sum(bytes_of(token, opens and not at) for at, token in enumerate(text))
            total.documents += row.starts_document
        advance(sum(len(row.ids) - 1 + row.starts_document for row in rows))
    return total


def _rows(corpus: Corpus, length: int, tokens: int) -> Iterator[DocumentPart]:
    """Cut each document into rows that predict up to `length` tokens. A row's last token is the next one's first."""
    at, is_start = 0, True
    while at < tokens - 1:
        ids, is_last = corpus.read(at, min(at + max(_READ_TOKENS, length + 1), tokens))
        ends, first = np.flatnonzero(is_last), 0
        while first < len(ids) - 1:
            following = int(np.searchsorted(ends, first))
            last = min(first + length, int(ends[following]) if following < len(ends) else tokens - 1 - at)
            if last >= len(ids):
                break
            if last > first:
                yield DocumentPart(ids[first : last + 1], is_start, bool(is_last[last]))
            is_start = bool(is_last[last])
            first = last + is_start
        at += first


def _batches(rows: Iterable[DocumentPart], length: int, batch_size: int) -> Iterator[tuple[int, list[DocumentPart]]]:
    """Group rows of like lengths, with the width to pad them to."""
    waiting: dict[int, list[DocumentPart]] = defaultdict(list)
    for row in rows:
        width = min(length, max(_NARROWEST, 1 << (len(row.ids) - 2).bit_length()))
        waiting[width].append(row)
        if len(waiting[width]) == batch_size * length // width:
            yield width, waiting.pop(width)
    yield from waiting.items()


@torch.no_grad()
def _losses(model: LanguageModel, rows: list[DocumentPart], width: int) -> np.ndarray:
    """Return each token's loss [rows, width]. The padding comes last, so no token sees it."""
    padded = np.zeros((len(rows), width + 1), np.int64)
    for place, row in enumerate(rows):
        padded[place, : len(row.ids)] = row.ids
    head = model._head()
    ids = torch.from_numpy(padded).to(head.device)
    with autocast_on(head.device):
        hidden = model.model(ids[:, :-1].contiguous()).flatten(0, 1)
        size = max(1, _LOGITS_AT_ONCE // len(head))
        chunks = zip(hidden.split(size), ids[:, 1:].flatten().split(size), strict=True)
        losses: list[Tensor] = [cross_entropy(linear(x, head).float(), y, reduction="none") for x, y in chunks]
    return torch.cat(losses).view(len(rows), width).double().cpu().numpy()


def _bytes_of(tokenizer: StoredTokenizer, token: int, is_first: bool) -> int:
    """Return how many bytes of UTF-8 a token stands for. A decoder may drop the space that starts the first."""
    before = [] if is_first else tokenizer.encode_pieces(["a"])[0]
    text, spelling = tokenizer.decode([*before, token])[len(tokenizer.decode(before)) :], tokenizer.token_of(token)
    if "\ufffd" not in text or "\ufffd" in spelling:
        return len(text.encode())
    # Part of a character: one fallback byte, or a byte-level token, which spells each byte as one character.
    return 1 if re.fullmatch("<0x[0-9A-F]{2}>", spelling) else len(spelling)
