"""Notice text that a tokenizer takes in another way than its author may have meant."""

import re
from collections.abc import Sequence
from functools import cache

import numpy as np

from twinops.train.language.data.encoding import Encoded
from twinops.train.language.data.readers import TextPiece
from twinops.train.language.data.tokenizer import END_MARKS, HuggingFaceTokenizer, StoredTokenizer
from twinops.train.reporting.account import Account


class Oddities:
    """Enters in an account the documents with written special tokens, unknown tokens, or characters that vanish."""

    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._tokenizer = tokenizer
        marks = sorted({*END_MARKS, *tokenizer.special_tokens}, key=lambda mark: (-len(mark), mark))
        self._marks = re.compile("|".join(map(re.escape, marks)))
        # Unigram has its special tokens among its pieces, and so finds them in any text.
        self._is_recognised = cache(
            lambda mark: tokenizer.special_tokens.get(mark) in tokenizer.encode_pieces([mark])[0]
        )
        self._may_drop = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.unk_id is None
        self._tried: set[str] = set()
        self._dropped: set[str] = set()
        self._kept_ascii = bytes(code for code in range(128) if chr(code).isspace())
        self.in_document: dict[str, str] = {}  # an example for each remark on the document that has yet to end

    def look_at(self, pieces: Sequence[TextPiece], encoded: Encoded, account: Account) -> None:
        note = self.in_document.setdefault
        for piece, unknown in zip(pieces, self._unknown_counts(encoded), strict=True):
            for mark in self._marks.findall(piece.context + piece.text):
                fate = "that token" if self._is_recognised(mark) else "plain text"
                note(f"with a written end mark or special token, which is read as {fate} and ends no document", mark)
            if unknown:
                account.noticed("unknown token", "for text that the tokenizer lacks", piece.where, unknown)
            if self._may_drop and (dropped := self._dropped_from(piece.text)):
                note("with characters that the tokenizer drops", ascii(min(dropped)))
            if self.in_document and piece.ends_document:
                for remark, example in self.in_document.items():
                    account.noticed("document", remark, f"{example} in {piece.where}")
                self.in_document.clear()

    def _unknown_counts(self, encoded: Encoded) -> list[int]:
        unknown = self._tokenizer.unk_id
        places = np.flatnonzero(encoded.ids == unknown) if unknown is not None else np.empty(0, np.int64)
        return np.diff(np.searchsorted(places, np.cumsum(encoded.lengths)), prepend=0).tolist()

    def _dropped_from(self, text: str) -> set[str]:
        """Return the characters that leave no trace in the ids, as under a BPE model with no unknown token."""
        characters = set(text.encode().translate(None, self._kept_ascii).decode())  # far faster than a set of all
        if new := [one for one in characters - self._tried if not one.isspace()]:
            encoded = self._tokenizer.encode_pieces([f"a{one}a" for one in ("", *new)])
            without, *decoded = map(self._tokenizer.decode, encoded)
            self._dropped.update(one for one, back in zip(new, decoded, strict=True) if back == without)
            self._tried.update(new)
            self._kept_ascii += "".join(one for one in new if one.isascii() and one not in self._dropped).encode()
        return characters & self._dropped
