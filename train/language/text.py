"""The text of a run: its sources and their mixture, its validation sets, and what is said of them at the start."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any, Self

from twinops.errors import UsageError
from twinops.train.config import SourceConfig, TrainConfig
from twinops.train.language.data import PackedText, TextBatch, load_tokenizer, open_corpus
from twinops.train.language.data.corpus import is_prepared
from twinops.train.language.data.packing import pack
from twinops.train.recipe import Progress


@dataclass(frozen=True)
class Mixture:
    """Says which source each sample comes from, and how many rows that source has given before it.

    Sources go by their fingerprints, so neither their names nor their order in a config changes anything. The first
    takes its share of the samples, evenly spaced, the second its share of those that are left, and so on. Each batch
    thus has the mixture's shares, to within a few rows.
    """

    shares: Mapping[str, Fraction]  # each above 0, with a sum of 1
    since: int = 0  # the first sample of this mixture, which is later than 0 in a branch that changed it
    before: Mapping[str, int] = field(default_factory=dict)  # the rows that each source had given by then

    @classmethod
    def of(cls, weights: Mapping[str, float]) -> Self:
        exact = {source: Fraction(str(weight)) for source, weight in weights.items() if weight}  # 0.7 is 7/10
        return cls({source: weight / sum(exact.values()) for source, weight in exact.items()})

    def draw(self, sample: int) -> tuple[str, int]:
        """Return the source of `sample`, and the number of rows that it has given before."""
        if (left := sample - self.since) < 0:
            raise IndexError(f"sample numbers start at {self.since}, got {sample}")
        for source, share in self._shares_of_the_rest:
            taken = _part(left, share)
            if _part(left + 1, share) > taken:
                return source, self.before.get(source, 0) + taken
            left -= taken
        raise AssertionError("the last source takes all that is left")

    def rows_read(self, samples: int) -> dict[str, int]:
        """Return how many rows each source has given to the run's first `samples`."""
        rows, left = dict(self.before), samples - self.since
        for source, share in self._shares_of_the_rest:
            rows[source] = rows.get(source, 0) + (taken := _part(left, share))
            left -= taken
        return rows

    def after(self, earlier: "Mixture", samples: int, rows_per_row: Fraction = Fraction(1)) -> "Mixture":
        """Return this mixture as it takes over from `earlier` after `samples`. Each source goes on where it was.

        `rows_per_row` is how many of the new rows one of the earlier ones makes.
        """
        if self.shares == earlier.shares and rows_per_row == 1:
            return earlier
        read = earlier.rows_read(samples)
        return Mixture(self.shares, samples, {source: int(rows * rows_per_row) for source, rows in read.items()})

    def to_record(self) -> dict[str, Any]:
        shares = {source: str(share) for source, share in sorted(self.shares.items())}
        return {"shares": shares, "since": self.since, "before": dict(sorted(self.before.items()))}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        shares = {source: Fraction(share) for source, share in record["shares"].items()}
        return cls(shares, record["since"], record["before"])

    @cached_property
    def _shares_of_the_rest(self) -> list[tuple[str, Fraction]]:
        """Each source's share of the samples that the earlier ones leave."""
        found, rest = [], Fraction(1)
        for source, share in sorted(self.shares.items()):
            found.append((source, share / rest))
            rest -= share
        return found


def _part(count: int, share: Fraction) -> int:
    """Return `count * share`, rounded half up."""
    return (2 * count * share.numerator + share.denominator) // (2 * share.denominator)


@dataclass(frozen=True)
class TextSource:
    name: str
    path: Path | None
    text: PackedText

    @property
    def fingerprint(self) -> str:
        return self.text.corpus.fingerprint


class RunText:
    """Opens all the text that a config names, with one tokenizer.

    `trained_on` is the fingerprint that a resumed run needs of a single source.
    """

    def __init__(self, config: TrainConfig, trained_on: str | None = None) -> None:
        self._config, data = config, config.data
        wanted, own_sets = data.sources or (SourceConfig(path=data.path),), data.validation_sets
        names = source_names([*wanted, *own_sets])
        # Raw text takes the tokenizer of the prepared text that it is mixed with.
        prepared = [str(path) for path in data._paths if is_prepared(path)]

        def opened(name: str, source: SourceConfig, share: float, trained_on: str | None = None) -> TextSource:
            is_raw = not (source.path and is_prepared(source.path))
            corpus = open_corpus(
                source.path,
                data.tokenizer or (prepared[0] if prepared and is_raw else None),
                format=source.format or data.format,
                text_column=source.text_column or data.text_column,
                trained_on=trained_on,
            )
            corpus.require_vocabulary(config.model.vocab_size)
            rows = PackedText(corpus, sequence_length=data.sequence_length, seed=config.seed, validation_share=share)
            return TextSource(name, source.path and Path(source.path).absolute(), rows)

        only = trained_on if len(wanted) == 1 else None
        self.sources = [opened(*one, data.validation_share, only) for one in zip(names, wanted, strict=False)]
        self.validation_sets = [opened(*one, 0.0) for one in zip(names[len(wanted) :], own_sets, strict=True)]
        self.tokenizer = self.sources[0].text.corpus.tokenizer
        self._require_alike()
        self._by_fingerprint = {one.fingerprint: one.text for one in self.sources}
        weights = [
            one.text.training_rows if given.weight is None else given.weight
            for one, given in zip(self.sources, wanted, strict=True)
        ]
        self.mixture = Mixture.of(dict(zip(self._by_fingerprint, weights, strict=True)))
        self._start = 0, 0  # the steps and the samples that were done when the run was opened

    def _require_alike(self) -> None:
        first, seen = self.sources[0], dict[str, TextSource]()
        for one in (*self.sources, *self.validation_sets):
            if one.text.corpus.tokenizer.fingerprint != self.tokenizer.fingerprint:
                raise UsageError(
                    f"{one.name} was prepared with another tokenizer than {first.name}: "
                    "prepare both with the same --tokenizer"
                )
        for one in self.sources:
            if (same := seen.setdefault(one.fingerprint, one)) is not one:
                raise UsageError(f"{same.name} and {one.name} are the same text: give it once, with a --weight")

    @property
    def fingerprint(self) -> str:
        """The only source's fingerprint, or else one of all the sources and their shares."""
        if len(shares := self.mixture.to_record()["shares"]) == 1:
            return next(iter(shares))
        return hashlib.sha256(json.dumps(shares).encode()).hexdigest()

    @property
    def place(self) -> Mapping[str, Any]:
        """The mixture, and what each path held, so that a later run can tell when one has changed."""
        texts = {str(one.path): one.fingerprint for one in (*self.sources, *self.validation_sets) if one.path}
        return self.mixture.to_record() | {"texts": texts}

    def share_of(self, source: TextSource) -> float:
        return float(self.mixture.shares.get(source.fingerprint, 0))

    def batch(self, samples: Sequence[int]) -> TextBatch:
        """Return the rows of these sample numbers, which count up through the run."""
        drawn = [(self._by_fingerprint[source], row) for source, row in map(self.mixture.draw, samples)]
        rows = [(text.corpus, text.training_row(row)) for text, row in drawn]
        return pack(rows, len(rows), self._config.data.sequence_length, self.tokenizer.eos_id)

    def continue_from(self, progress: Progress) -> list[str]:
        """Go on from a checkpoint's place in each source. Return notes on what a branch cannot keep."""
        if load_tokenizer(progress.checkpoint).fingerprint != self.tokenizer.fingerprint:
            raise UsageError(
                f"the data has another tokenizer than {progress.checkpoint}, whose weights know other ids: "
                "prepare it with that checkpoint as the --tokenizer"
            )
        place, length = progress.place, self._config.data.sequence_length
        earlier = Mixture.from_record(place) if place else Mixture.of({progress.data_fingerprint: 1})
        if not self._config.data._paths and self.fingerprint not in earlier.shares:
            raise UsageError(f"the config names no data, and {progress.checkpoint} was trained on some: give --data")
        length_was, seed_was = progress.config["data"]["sequence_length"], progress.config["seed"]
        self.mixture = self.mixture.after(earlier, progress.samples, Fraction(length_was, length))
        self._start = progress.step, progress.samples

        notes = []
        if (length_was, seed_was) != (length, self._config.seed):
            notes.append(
                "note: another seed or sequence length shuffles the rows anew, "
                "so text that was read before the branch may come again within its epoch"
            )
        held = place.get("texts") or {progress.config["data"]["path"]: progress.data_fingerprint}
        gone = earlier.shares.keys() - self._by_fingerprint.keys()
        effects = (self.sources, "is read from its beginning"), (self.validation_sets, "has another loss")
        for texts, effect in effects:
            for one in texts:
                was = held.get(str(one.path), one.fingerprint)
                if was != one.fingerprint and one.fingerprint not in held.values():
                    notes.append(f"note: {one.path} has changed since the checkpoint, so {one.name} {effect}")
                    gone.discard(was)
        if count := len(gone):
            notes.append(f"note: the branch no longer reads {count} of the checkpoint's {len(earlier.shares)} sources")
        return notes

    def describe(self) -> str:
        length, vocabulary = self._config.data.sequence_length, self.tokenizer.vocab_size
        if len(self.sources) == 1:
            [only], data = self.sources, self._config.data
            where = next(iter(data._paths), "Python's reference manual")
            lines = [
                f"{where}, {only.text.corpus.tokens:,} tokens from a vocabulary of {vocabulary:,}, "
                f"in rows of {length:,} ({only.text.validation_rows:,} held out); {self._reading_of(only)}"
            ]
        else:
            lines = [f"{len(self.sources)} sources from a vocabulary of {vocabulary:,}, in rows of {length:,}"]
            lines += [
                f"{one.name}: {self.share_of(one):.1%} of the rows, from {one.text.corpus.tokens:,} tokens "
                f"({one.text.validation_rows:,} rows held out); {self._reading_of(one)}"
                for one in self.sources
            ]
        return "\n  ".join([*lines, *self._describe_validation_sets(), *self._describe_overlaps()])

    def _reading_of(self, source: TextSource) -> str:
        config, (steps, samples) = self._config, self._start
        end = samples + max(0, config.steps - steps) * config.batch_size
        done, rows = (self.mixture.rows_read(at).get(source.fingerprint, 0) for at in (samples, end))
        tokens, epoch = rows * config.data.sequence_length, source.text.training_rows
        so_far = f", of which {_epochs(done / epoch)} are done" if samples else ""
        return f"the run reads {tokens:,} tokens, or {_epochs(rows / epoch)} epochs{so_far}"

    def _describe_validation_sets(self) -> Iterator[str]:
        for one in self.validation_sets:
            rows, used = one.text.training_rows, self._config.validation.samples * bool(self._config.validation.every)
            trained = ", which is also trained on" * (one.fingerprint in self.mixture.shares)
            yield f"validation set {one.name}: {min(rows, used):,} of its {rows:,} rows are used{trained}"

    def _describe_overlaps(self) -> Iterator[str]:
        texts = [*self.sources, *self.validation_sets]
        for inner, outer in permutations(texts, 2):
            is_inside = inner.path and outer.path in inner.path.parents and not is_prepared(inner.path)
            if is_inside and (self.share_of(inner) or self.share_of(outer)):
                yield f"note: {inner.name} lies in the folder of {outer.name}, so its text is part of both"


def _epochs(count: float) -> str:
    return f"{count:,.2f}" if count >= 0.1 else f"{count:.2g}"


def source_names(sources: Sequence[SourceConfig]) -> list[str]:
    """Return each source's own name, or else as much of the end of its path as tells it from the others."""
    tails = [[one.name] if one.name else _tails(one.path) for one in sources]
    names = []
    for own in tails:
        others = {tail for other in tails if other is not own for tail in other}
        names.append(next((tail for tail in own if tail not in others), own[-1]))
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{name} names two sources or validation sets: give it once, or give each a `name`")
    return names


def _tails(path: Path | None) -> list[str]:
    if path is None:
        return ["manual"]
    parts = path.absolute().parts
    stem = path.name if path.is_dir() else path.name.partition(".")[0]
    return [*filter(None, [stem]), *(Path(*parts[-count:]).as_posix() for count in range(1, len(parts) + 1))]
