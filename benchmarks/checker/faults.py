"""Print which planted faults `twinops check` and `allclose` catch: `python -m benchmarks.checker.faults`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import logsigmoid, normalize

from benchmarks.checker import attention_faults, kda_faults, row_faults, scan_faults  # noqa: F401
from benchmarks.checker.planting import PLANTED, Op, Planted, good
from twinops.parity import SPECS, Case, FaultKind, Verdict
from twinops.parity.check.api import Options, choose_steps, subject_for
from twinops.parity.judge.fault_kinds import kind_names
from twinops.parity.judge.outside import Adapter
from twinops.parity.judge.trial import Trial, TrialOptions

CPU = torch.device("cpu")
FAULTS = sorted(PLANTED, key=lambda fault: list(FaultKind).index(fault.kind))
# The usual test: round shapes, and tolerances that sound code passes.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
_SHAPES = {
    "causal_conv1d": (2, 256, 64),
    "causal_conv1d_step": (2, 64),
    "linear_cross_entropy": (256, 64, 512),
    "frame_causal_attention": (2, 4, 64, 4, 64),
    **dict.fromkeys(("video_sparse_attention", "select_tiles", "sliding_tile_attention"), (2, 8, 8, 8, 4, 64)),
}


def _usual_case(op: str, dtype: torch.dtype) -> Case:
    template: dict[str, Any] = dict(SPECS[op].shaped(dtype, _SHAPES.get(op, (2, 256, 4, 64))))
    initializers = dict.fromkeys(("q", "k", "v", "gate", "do"), lambda noise: noise)
    if op in ("gated_delta_rule", "kimi_delta_attention"):
        initializers |= {"g": logsigmoid, "k": lambda noise: normalize(noise, dim=-1)}
    if op == "block_sparse_attention":
        template["block_mask"] = torch.rand(2, 4, 4, 4, generator=torch.Generator().manual_seed(0)).argsort(-1) < 2
    return Case("randn", "", template, fills=initializers)


def allclose_rejects(op: str, function: Op) -> bool:
    """Return whether `allclose` on `randn` rejects the function, in a dtype in which it accepts the correct op."""
    return any(_is_close(op, getattr(good, op), dtype) and not _is_close(op, function, dtype) for dtype in _TOLERANCES)


def _is_close(op: str, function: Op, dtype: torch.dtype) -> bool:
    """Compare outputs and all gradients with the reference's by `allclose`, after one warm-up call."""
    trial, tolerance = Trial(SPECS[op], _usual_case(op, dtype), Adapter(SPECS[op], function), CPU), _TOLERANCES[dtype]
    expected = trial.run_reference(trial.tensors)
    results = [trial.run({name: x.clone() for name, x in trial.tensors.items()}) for _ in range(2)][1]
    return all(torch.allclose(x.float(), expected[name].float(), tolerance, tolerance) for name, x in results.items())


def failures(fault: Planted, kind: FaultKind | None = None, seed: int = 0) -> Iterator[Verdict]:
    """Yield the failures of the default check, in order. With `kind`, only the cases that aim at it run."""
    subject = subject_for(fault.op, fault.function, None, device=CPU, strict=False)
    steps = (step for step in choose_steps(subject, Options()) if not step.skip)
    verdicts = (
        subject.judge(step, TrialOptions(seed)) for step in steps if not kind or kind in step.case.kinds.split()
    )
    return (verdict for verdict in verdicts if verdict.status == "fail")


def main() -> None:
    print("| Kind | Op | Fault | `allclose` | `twinops check`, first on |\n|---|---|---|---|---|")
    caught = [0, 0]
    for fault in FAULTS:
        first, close = next(failures(fault), None), allclose_rejects(fault.op, fault.function)
        caught = [caught[0] + close, caught[1] + (first is not None)]
        found = "caught" if close else "missed", first.case if first else "**missed**"
        print("|", " | ".join((kind_names(fault.kind), f"`{fault.op}`", fault.description, *found)), "|", flush=True)
    print(f"\nOf {len(FAULTS)} faults, allclose catches {caught[0]} and twinops {caught[1]}.")


if __name__ == "__main__":
    main()
