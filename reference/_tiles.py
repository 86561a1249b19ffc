"""The former home of `tile_of_each_token`, which parity and the benchmarks still import from here."""

from twinops.reference._attention import tile_of_each_token as tile_of_each_token
