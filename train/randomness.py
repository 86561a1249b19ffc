"""Randomness as a function of the seed, the step and the sample, so that a checkpoint needs no generator state."""

import hashlib

import torch

__all__ = ["sample_generator"]


def _derive_seed(*key: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest(), "little") >> 1


def sample_generator(seed: int, step: int, sample: int, purpose: str) -> torch.Generator:
    """Return a CPU generator whose draws do not depend on how the batch is split, or on what else has been drawn."""
    return torch.Generator().manual_seed(_derive_seed(seed, step, sample, purpose))


def seed_default_generators(device: torch.device, *key: int | str) -> None:
    """Seed torch's default generators from `key`, for what takes no generator: initialisation and dropout."""
    seed = _derive_seed(*key)
    # torch.manual_seed would also queue work for every backend that is not in use, on each call.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
