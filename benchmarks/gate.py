"""What the gate costs under dynamic padding, on a GPU: `python -m benchmarks.gate`.

The patched stack of `benchmarks.patched` takes 200 steps at random lengths, in a process with empty caches and then in
one with the caches that the first left. Each process takes the same steps twice.

cuDNN's attention is off: under transformers' softmax layer it builds a plan for each length, patched or not.
"""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

import twinops
from benchmarks.patched import BATCH, layer_stack, step
from twinops.parity import Gate

STEPS, SHORTEST, LONGEST = 200, 50, 4000
CACHES = "TWINOPS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"


class Stopwatch:
    """Adds up the time spent in some functions. One that calls another, on any thread, counts once."""

    def __init__(self) -> None:
        self.seconds, self._outermost = 0.0, threading.Lock()

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if not self._outermost.acquire(blocking=False):
                return function(*args, **kwargs)
            began = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - began
                self._outermost.release()

        return timed


def measure(seed: int) -> dict[str, Any]:
    """Checks and compiles are the time in the gate, and what launches take in the first round beyond the second."""
    from triton.runtime.jit import JITFunction

    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        model = layer_stack()
    patched, draws, watch = twinops.patch(model, log=None), random.Random(seed), Stopwatch()
    batches = [torch.randint(256, (BATCH, draws.randint(SHORTEST, LONGEST)), device="cuda") for _ in range(STEPS)]
    rounds = []
    with (
        patch.object(JITFunction, "run", watch.around(JITFunction.run)),
        patch.object(Gate, "_admit", watch.around(Gate._admit)),
        patch.object(Gate, "_prove", watch.around(Gate._prove)),
    ):
        for _ in range(2):
            began, watch.seconds = time.perf_counter(), 0.0
            for ids in batches:
                step(model, ids)
            torch.cuda.synchronize()
            rounds.append((time.perf_counter() - began, watch.seconds))
    (first, ours_first), (second, ours_second) = rounds
    return {
        "checks_and_compiles_s": round(ours_first - ours_second, 2),
        "first_round_s": round(first, 2),
        "second_round_s": round(second, 2),
        "certificates": Counter(entry["op"] for gate in patched._serving.gates for entry in gate.entries),
    }


def main() -> None:
    print(torch.cuda.get_device_name(), f"{STEPS} steps of {BATCH} x {SHORTEST} to {LONGEST:,} tokens", flush=True)
    with TemporaryDirectory() as folder:
        environment = os.environ | {name: os.path.join(folder, name) for name in CACHES}
        for seed, caches in enumerate(("empty", "warm")):  # the warm run has other lengths
            print(f"from {caches} caches: ", end="", flush=True)
            subprocess.run([sys.executable, "-m", "benchmarks.gate", str(seed)], env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(int(sys.argv[1]))))
    else:
        main()
