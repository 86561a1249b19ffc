"""Split a corpus into rows, and shuffle the rows into batches that keep documents apart."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.train.language.data.corpus import Corpus

IGNORED = -100
MIN_SEGMENTS = 64

_ROUNDS = 8


@dataclass(frozen=True)
class TextBatch:
    input_ids: Tensor  # [B, T] int64
    labels: Tensor  # [B, T] int64: the next token, or -100 where that lies in another document or in padding
    cu_seqlens: Tensor  # [2^n + 1] int32: where rows and documents start among the B * T tokens, then B * T repeated
    tokens: int  # the labels that count


class PackedText:
    """A corpus as rows: row r starts at token r * sequence_length. The last rows are held out for validation."""

    def __init__(self, corpus: Corpus, *, sequence_length: int, seed: int, validation_share: float) -> None:
        if sequence_length < 1:
            raise UsageError(f"sequence_length must be at least 1, got {sequence_length}")
        if not 0 <= validation_share < 1:
            raise UsageError(f"validation_share must be at least 0 and below 1, got {validation_share}")
        self.corpus, self.sequence_length, self.seed = corpus, sequence_length, seed
        # The very last token predicts nothing, so it earns no row of its own.
        rows = max(1, -(-(corpus.tokens - 1) // sequence_length))
        self.validation_rows = min(int(rows * validation_share), rows - 1)
        self.training_rows = rows - self.validation_rows

    def batch(self, samples: Sequence[int]) -> TextBatch:
        """Return the rows of these sample numbers, which count up through the run. Each epoch has a new order."""
        return self._pack([self.training_row(sample) for sample in samples], len(samples))

    def training_row(self, sample: int) -> int:
        if sample < 0:
            raise IndexError(f"sample numbers start at 0, got {sample}")
        epoch, place = divmod(int(sample), self.training_rows)
        return shuffled(place, self.training_rows, f"{self.seed} {epoch}")

    def validation_batch(self, rows: Sequence[int], pad_to: int) -> TextBatch:
        """Return these validation rows, then rows with no labels up to `pad_to`, so that the shape never changes."""
        if not all(0 <= row < self.validation_rows for row in rows):
            raise IndexError(f"there are {self.validation_rows} validation rows, got {list(rows)}")
        if len(rows) > pad_to:
            raise ValueError(f"{len(rows)} rows do not fit in pad_to = {pad_to}")
        return self._pack([self.training_rows + row for row in rows], pad_to)

    def _pack(self, rows: list[int], height: int) -> TextBatch:
        return pack([(self.corpus, row) for row in rows], height, self.sequence_length, self.corpus.tokenizer.eos_id)


def pack(rows: Sequence[tuple[Corpus, int]], height: int, length: int, eos_id: int) -> TextBatch:
    """Return a batch of these rows, each of its own corpus, and then of rows with no labels up to `height`."""
    input_ids = np.full((height, length), eos_id, np.int64)
    labels = np.full((height, length), IGNORED, np.int64)
    is_start = np.zeros((height, length), bool)
    is_start[:, 0] = True
    for place, (corpus, row) in enumerate(rows):
        # One token more than the row, which is the label of its last.
        ids, is_last = corpus.read(row * length, min((row + 1) * length + 1, corpus.tokens))
        input_ids[place, : len(ids)] = ids[:length]
        labels[place, : len(ids) - 1] = np.where(is_last[:-1], IGNORED, ids[1:])
        is_start[place, 1 : len(ids) + 1] = is_last[: length - 1]

    starts = np.flatnonzero(is_start)
    segments = max(MIN_SEGMENTS, 1 << (len(starts) - 1).bit_length())
    cu_seqlens = np.full(segments + 1, height * length, np.int32)
    cu_seqlens[: len(starts)] = starts
    counted = int((labels != IGNORED).sum())
    return TextBatch(torch.from_numpy(input_ids), torch.from_numpy(labels), torch.from_numpy(cu_seqlens), counted)


def shuffled(index: int, size: int, key: str) -> int:
    """Return where `index` goes under the permutation of range(size) that `key` picks.

    It is computed and not stored, so it takes any size and is the same in every release of every library.
    A Feistel network permutes the numbers of 2 * half bits; one that lands past `size` goes through again.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    mask = (1 << half) - 1
    while True:
        left, right = index >> half, index & mask
        for turn in range(_ROUNDS):
            noise = int.from_bytes(blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest(), "little")
            left, right = right, left ^ (noise & mask)
        index = left << half | right
        if index < size:
            return index
