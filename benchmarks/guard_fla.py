"""Guard fla's own Gated DeltaNet, untouched, in a plain loop. Any other result than these two exits with 1.

1. Sound steps on real text, with frequent audits, raise no alarm.
2. A NaN that is planted in the scan's backward pass on one step is named, and its capture replays in a new process.

`python -m benchmarks.guard_fla FOLDER` needs fla 0.6 and a GPU. With `--tiny`, it runs on a CPU under
TRITON_INTERPRET=1, where a step takes over a second: for a first try, add `--steps 2 --fault-at 2`.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM
from fla.ops.common import chunk_delta_h
from fla.ops.gated_delta_rule import chunk
from torch import Tensor, nn
from triton.runtime.autotuner import Autotuner

import twinops
from twinops import cli
from twinops.bench.peers import import_fla

FULL = {"hidden_size": 512, "num_heads": 4, "head_dim": 128, "num_hidden_layers": 4}, (4, 1024)
TINY = {"hidden_size": 32, "num_heads": 1, "head_dim": 32, "num_hidden_layers": 1}, (1, 24)
OPS = ["causal_conv1d", "gated_delta_rule", "gated_rms_norm", "rms_norm", "add_rms_norm", "linear_cross_entropy"]


@contextmanager
def faulty_scan() -> Iterator[None]:
    """Make the scan's backward pass leave a NaN in each sample's last dv, below the function that the model calls."""
    sound = chunk.chunk_gated_delta_rule_bwd

    def faulty(*args: Any, **kwargs: Any) -> Any:
        dq, dk, dv, *rest = sound(*args, **kwargs)
        dv[:, -1, 0, 0] = torch.nan
        return dq, dk, dv, *rest

    with patch.object(chunk, "chunk_gated_delta_rule_bwd", faulty):
        yield


def passes(model: nn.Module, tokens: Tensor) -> Tensor:
    # Triton's interpreter multiplies bf16 wrongly.
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    return loss


def train(folder: Path, steps: int, *, tiny: bool, audit_every: int, fault_at: int = 0) -> tuple[list[Any], list[str]]:
    """Return each step's outcome, and what the guard printed."""
    torch.manual_seed(0)
    (sizes, (batch, length)), device = TINY if tiny else FULL, "cuda" if torch.cuda.is_available() else "cpu"
    config = GatedDeltaNetConfig(
        vocab_size=256, expand_v=1, use_cache=False, fuse_cross_entropy=False, fuse_linear_cross_entropy=True, **sizes
    )
    model = GatedDeltaNetForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    text, outcomes, said = torch.tensor(list("".join(topics.values()).encode())), [], []

    def log(line: str) -> None:
        said.append(line)
        print(line, flush=True)

    guard = twinops.Guard(model, folder, audit_every=audit_every, log=log)
    for step in range(1, steps + 1):
        tokens = text[torch.randint(len(text) - length, (batch, 1)) + torch.arange(length)].to(device)
        with faulty_scan() if step == fault_at else nullcontext():
            outcomes.append(guard.run(partial(passes, model, tokens)))
        if outcomes[-1].ok:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
    return outcomes, said


def report(holds: bool, claim: str) -> bool:
    print(f"{'holds' if holds else 'FAILS'}: {claim}", flush=True)
    return holds


def sound_steps(folder: Path, steps: int, tiny: bool) -> list[bool]:
    began = time.monotonic()
    outcomes, said = train(folder, steps, tiny=tiny, audit_every=min(steps, 50))
    print(f"the loss went from {outcomes[0].loss:.3f} to {outcomes[-1].loss:.3f}, in {time.monotonic() - began:.0f} s")
    passed = {op for line in said for op in re.findall(r"(\w+) \d+%", line)}
    # In bf16, rounding swamps these two sums over all tokens. The scan's other results are judged.
    if any("gated_delta_rule inconclusive (rounding alone swamps dA_log, ddt_bias)" in line for line in said):
        passed.add("gated_delta_rule")
    return [
        report(all(outcomes) and not (folder / "incidents.jsonl").exists(), f"{steps} sound steps raise no alarm"),
        report(passed >= {*OPS}, f"audits passed {', '.join(OPS)}, leaving aside dA_log and ddt_bias"),
    ]


def replay(fla: str, capture: Path) -> subprocess.CompletedProcess[str]:
    """Replay in a new process. Each smaller shape would make fla tune its kernels again, so nothing is shrunk."""
    words = [sys.executable, "-m", "benchmarks.guard_fla", fla, "replay", str(capture), "--no-shrink"]
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, check=False)
    print(done.stdout, end="", flush=True)
    return done


def planted_fault(folder: Path, fault_at: int, tiny: bool) -> list[bool]:
    outcomes, _ = train(folder, fault_at + 1, tiny=tiny, audit_every=0, fault_at=fault_at)
    bad = outcomes.pop(fault_at - 1)
    layer = f"model.layers.{(TINY if tiny else FULL)[0]['num_hidden_layers'] - 1}.attn"  # the first to run backward
    is_named = (bad.cause, bad.op, bad.layer) == ("kernel", "gated_delta_rule", layer)
    held = [report(all(outcomes), "the other steps are ok"), report(is_named, f"step {fault_at} names {layer}'s scan")]
    if bad.capture is None:
        return [*held, report(False, "the call is captured")]
    faulty, mended = replay("faulty", bad.capture), replay("sound", bad.capture)
    return [
        *held,
        report(faulty.returncode == 1 and "\nreproduced, the kernel: dv" in faulty.stdout, "the capture replays"),
        report(mended.returncode == 0 and "in the run itself, dv" in mended.stdout, "sound fla does not reproduce it"),
    ]


def skip_tuning() -> None:
    """Give each of fla's kernels its first setting. Tuning takes minutes, and the interpreter cannot time a kernel."""
    prune = Autotuner.prune_configs
    Autotuner.prune_configs, Autotuner._bench = lambda *given: prune(*given)[:1], lambda *_, **__: [0.0]


def fit_to_the_interpreter() -> None:
    """In Triton's interpreter, loop indices are plain ints, which fla casts."""

    class Index(int):
        def to(self, dtype: Any) -> int:
            return int(self)

    chunk_delta_h.range = lambda *bounds: map(Index, range(*bounds))


def main() -> None:
    import_fla()
    skip_tuning()
    if not torch.cuda.is_available():
        fit_to_the_interpreter()
    if sys.argv[2:3] == ["replay"]:  # `twinops replay`, on the "faulty" or the "sound" library
        with faulty_scan() if sys.argv.pop(1) == "faulty" else nullcontext():
            return cli.main()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the evidence")
    parser.add_argument("--steps", type=int, default=300, help="sound steps")
    parser.add_argument("--fault-at", type=int, default=20, help="the step with the fault")
    parser.add_argument("--tiny", action="store_true", help="one small layer, and 24 tokens")
    given = parser.parse_args()
    if min(given.steps, given.fault_at) < 1:
        parser.error("--steps and --fault-at must be at least 1")
    if not (torch.cuda.is_available() or (given.tiny and os.environ.get("TRITON_INTERPRET") == "1")):
        parser.error("torch sees no GPU: on a CPU, set TRITON_INTERPRET=1 and add --tiny")
    if given.folder.exists():
        parser.error(f"{given.folder} exists, and its incidents would count as this run's")
    held = sound_steps(given.folder / "sound", given.steps, given.tiny)
    held += planted_fault(given.folder / "faulty", given.fault_at, given.tiny)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
