"""Turn a stream of token ids into text, which ends before the first stop string."""

from collections.abc import Callable, Sequence

Decode = Callable[[list[int]], str]


class TextStream:
    """The text that follows a prompt. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on the one before it, as a leading space does. So new ids are decoded after others.
        self._context, self._unread, self._held = list(prompt), list[int](), ""
        self.has_stopped = False

    def add(self, ids: Sequence[int], *, is_last: bool) -> str:
        """Return the text that is certain once these ids have come."""
        self._unread += ids
        new = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if found := [at for stop in self._stop if (at := (self._held + new).find(stop)) >= 0]:
            self.has_stopped = True
            return (self._held + new)[: min(found)]
        if new.endswith("\ufffd") and not is_last:
            return ""
        self._context, self._unread = self._unread if self._decode(self._unread) else self._context + self._unread, []
        text = self._held + new
        starts = (n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - (0 if is_last else max(starts, default=0))
        self._held = text[certain:]
        return text[:certain]
