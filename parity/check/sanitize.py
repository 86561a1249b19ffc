"""Run a check under NVIDIA's compute-sanitizer, which sees stray accesses that change no result."""

import os
import shutil
import subprocess
import sys
from collections.abc import Sequence

from twinops.errors import RunError, UsageError
from twinops.terminal import say

_FOUND_ERRORS = 86  # no status that a check has


def run_sanitized(words: Sequence[str]) -> int:
    """Run `twinops check` with these arguments under memcheck. Return its exit status, or 1 for a stray access."""
    if (program := shutil.which("compute-sanitizer")) is None:
        raise UsageError("--sanitize needs compute-sanitizer on the PATH: it comes with the CUDA toolkit")
    # Libraries probe the driver with calls that fail, which are no faults.
    flags = ["--tool=memcheck", f"--error-exitcode={_FOUND_ERRORS}", "--report-api-errors=no"]
    command = [program, *flags, sys.executable, "-m", "twinops", "check", "--in-process", *words]
    # In the caching allocator's large blocks, a stray access would look valid.
    status = subprocess.run(command, env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}).returncode
    if status == _FOUND_ERRORS:
        say("fail: compute-sanitizer found errors, which it lists above")
        return 1
    if status not in (0, 1, 2):
        raise RunError(f"compute-sanitizer ended with status {status} before the check did: see its output above")
    return status
