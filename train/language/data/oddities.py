"""Notice text that a tokenizer takes in another way than its author may have meant."""

import re
from functools import cache

from twinops.train.language.data.readers import Piece
from twinops.train.language.data.tokenizer import END_MARKS, HuggingFaceTokenizer, StoredTokenizer
from twinops.train.reporting.account import Account


class Oddities:
    """Enters in an account the documents with written special tokens, unknown tokens, or characters that vanish."""

    def __init__(self, tokenizer: StoredTokenizer, account: Account) -> None:
        self._tokenizer, self._account = tokenizer, account
        marks = sorted({*END_MARKS, *tokenizer.special_tokens}, key=lambda mark: (-len(mark), mark))
        self._marks = re.compile("|".join(map(re.escape, marks)))
        # Unigram has its special tokens among its pieces, and so finds them in any text.
        self._is_recognised = cache(
            lambda mark: tokenizer.special_tokens.get(mark) in tokenizer.encode_pieces([mark])[0]
        )
        self._may_drop = isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.unk_id is None
        self._tried: set[str] = set()
        self._dropped: set[str] = set()
        self._in_document: dict[str, str] = {}  # an example for each remark

    def look_at(self, piece: Piece, ids: list[int]) -> None:
        note, unknown = self._in_document.setdefault, self._tokenizer.unk_id
        for mark in self._marks.findall(piece.context + piece.text):
            fate = "that token" if self._is_recognised(mark) else "plain text"
            note(f"with a written end mark or special token, which is read as {fate} and ends no document", mark)
        if unknown is not None and (count := ids.count(unknown)):
            self._account.noticed("unknown token", "for text that the tokenizer lacks", piece.where, count)
        if self._may_drop and (dropped := self._dropped_from(piece.text)):
            note("with characters that the tokenizer drops", ascii(min(dropped)))
        if piece.ends_document:
            for remark, example in self._in_document.items():
                self._account.noticed("document", remark, f"{example} in {piece.where}")
            self._in_document.clear()

    def _dropped_from(self, text: str) -> set[str]:
        """Return the characters that leave no trace in the ids, as under a BPE model with no unknown token."""
        characters = set(text)
        if new := [one for one in characters - self._tried if not one.isspace()]:
            encoded = self._tokenizer.encode_pieces([f"a{one}a" for one in ("", *new)])
            without, *decoded = map(self._tokenizer.decode, encoded)
            self._dropped.update(one for one, back in zip(new, decoded, strict=True) if back == without)
            self._tried.update(new)
        return characters & self._dropped
