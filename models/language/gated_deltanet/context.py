"""The earlier path of `TokenLayout`, which tests/models/test_gated_deltanet.py imports."""

from twinops.models.language.mixers import TokenLayout as TokenLayout
