import json
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}
KERNELS = {"prepare_chunks", "scan_forward", "scan_reverse", "chunk_gradients", "join_gradients", "one_token"}
KERNELS |= {"_norm_forward", "_norm_backward", "_rotate", "_convolve", "_tap_gradients", "_row_losses"}


@pytest.mark.parametrize("architecture", SHARED_KIB)
def test_every_table_entry_compiles_and_fits(architecture):
    command = [sys.executable, "-m", "tests.fast.offline", str(architecture)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} >= KERNELS
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_KIB[architecture] * 1024] == []
