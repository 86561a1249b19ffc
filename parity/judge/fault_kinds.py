"""The kinds of silent fault that cases aim at."""

from enum import StrEnum


class FaultKind(StrEnum):
    """A kind of silent fault. Its value is the code that reports store, and `RAGGED | EMPTY` is a `Case.kinds`."""

    MAGNITUDE = "K1"  # error that grows with the inputs
    GATE_VALUES = "K2"  # gates that hide or break a term
    RAGGED = "K3"  # ragged tails and padded lanes
    EMPTY = "K4"  # empty segments and fully masked rows
    BROADCAST = "K5"  # sizes or values assumed to be uniform
    STRIDES = "K6"  # an assumed memory layout
    ALIASING = "K7"  # overwritten or shared inputs
    STRAY_MEMORY = "K8"  # unwritten outputs and stray accesses
    OFFSET_OVERFLOW = "K9"  # 32-bit offsets and launch limits
    STALE_CACHE = "K10"  # first-call effects and stale caches
    MISCOMPILE = "K11"  # wrong in one launch configuration, GPU or version
    RACE = "K12"  # results that do not repeat
    PRECISION = "K13"  # precision lost in sums and casts
    LEAK = "K14"  # information that crosses a boundary
    RECOMPUTE = "K15"  # wrong under torch.compile or checkpointing
    WRONG_PATH = "K16"  # the wrong path runs, or both share a mistake

    def __or__(self, other: str) -> str:
        return f"{self} {other}"

    def __ror__(self, other: str) -> str:
        return f"{other} {self}"


# Exported like `re.MULTILINE`, to keep the tables of cases short.
MAGNITUDE = FaultKind.MAGNITUDE
GATE_VALUES = FaultKind.GATE_VALUES
RAGGED = FaultKind.RAGGED
EMPTY = FaultKind.EMPTY
BROADCAST = FaultKind.BROADCAST
STRIDES = FaultKind.STRIDES
ALIASING = FaultKind.ALIASING
STRAY_MEMORY = FaultKind.STRAY_MEMORY
OFFSET_OVERFLOW = FaultKind.OFFSET_OVERFLOW
STALE_CACHE = FaultKind.STALE_CACHE
MISCOMPILE = FaultKind.MISCOMPILE
RACE = FaultKind.RACE
PRECISION = FaultKind.PRECISION
LEAK = FaultKind.LEAK
RECOMPUTE = FaultKind.RECOMPUTE
WRONG_PATH = FaultKind.WRONG_PATH


def kind_names(kinds: str) -> str:
    """Return `Case.kinds` for people to read, such as "ragged, stray memory". A user's own text is kept as it is."""
    names = {kind.value: kind.name.lower().replace("_", " ") for kind in FaultKind}
    words = kinds.split()
    return ", ".join(names.get(word, word) for word in words) if names.keys() & words else kinds
