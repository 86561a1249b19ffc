"""What became of each input of `prepare`: what was read as what, and what was left out and why."""

from collections import Counter, defaultdict
from collections.abc import Iterator

_EXAMPLES = 3


class Account:
    """Counts inputs by their fate, and keeps the first few of each as examples, so that its memory stays flat."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str, str]] = Counter()
        self._examples: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)

    def read(self, unit: str, kind: str, example: object, count: int = 1) -> None:
        """Record `read("file", "JSON Lines", path)`, which shows as "read 2 files as JSON Lines: a.jsonl, b.jsonl"."""
        self._add("read", unit, f" as {kind}", example, count)

    def skipped(self, unit: str, reason: str, example: object, count: int = 1) -> None:
        """Record `skipped("clip", "no caption", path)`, which shows as "skipped 1 clip (no caption): a.mp4"."""
        self._add("skipped", unit, f" ({reason})", example, count)

    def noticed(self, unit: str, remark: str, example: object, count: int = 1) -> None:
        """Record what was used, but perhaps not as meant. It shows as "note: 2 documents `remark`: a.txt, b.txt"."""
        self._add("note:", unit, f" {remark}", example, count)

    def lines(self) -> Iterator[str]:
        """Yield a line for each fate: first what was read, then what was skipped, then the notes."""
        for key in sorted(self._counts, key=lambda key: ("read", "skipped", "note:").index(key[0])):
            (verb, unit, detail), count, examples = key, self._counts[key], self._examples[key]
            shown = ", ".join([*examples[:_EXAMPLES], *["..."] * (len(examples) > _EXAMPLES)])
            yield f"{verb} {count:,} {unit}{'s' * (count != 1)}{detail}: {shown}"

    def _add(self, verb: str, unit: str, detail: str, example: object, count: int) -> None:
        if count:
            self._counts[verb, unit, detail] += count
            if len(examples := self._examples[verb, unit, detail]) <= _EXAMPLES and str(example) not in examples:
                examples.append(str(example))
