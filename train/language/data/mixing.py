"""Interleave the rows of several sources by weight. The order is a function of the sample's number alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from typing import Any, Self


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
