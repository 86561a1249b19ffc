"""A shuffle that is computed, not stored: any size, no state, and the same in every release of every library."""

from hashlib import blake2b

_ROUNDS = 8


def shuffled(index: int, size: int, key: str) -> int:
    """Where `index` goes under the permutation of range(size) that `key` picks.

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
