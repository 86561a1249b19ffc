"""Which settings may differ between a run and its continuation."""

import json
from collections.abc import Mapping
from typing import Any

from twinops.errors import UsageError
from twinops.train.settings import flatten

# These leave the maths as it is, up to rounding. Data and video models are held by their fingerprints instead.
_FREE = {
    "ops",
    "device",
    "compile",
    "cuda_graphs",
    "activation_checkpointing",
    "keep_attention",
    "keep_scans",
    "recompute_ops",
    "micro_batch_size",
    "max_skipped_in_a_row",
    "guard",
    "parallel",
    "checkpoint",
    "validation",
    "logging",
    "sample",
    "data.path",
    "data.tokenizer",
    "encoders",
    "tile_vae",
    "distill.teacher",
    "distill.critic",
}
# Settings that are newer than some runs, and that could not have changed them.
_NEWER = {"optimizer.momentum", "optimizer.muon_scale"}


def allowed_changes(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """A line for each setting that differs. Raises if any of them would make it another run."""
    before, after = flatten(stored), flatten(wanted)
    allowed, refused = [], []
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if old == new or (key not in before and (key in _NEWER or key.partition(".")[0] in _FREE)):
            continue
        change = f"{key} from {json.dumps(old, ensure_ascii=False)} to {json.dumps(new, ensure_ascii=False)}"
        if key == "steps" and after[key] > before[key]:
            allowed.append(f"{change}, which stretches the learning-rate schedule")
        elif key in _FREE or key.partition(".")[0] in _FREE or (key == "start_from" and "distill.teacher" in after):
            allowed.append(change)
        else:
            refused.append(change)
    if refused:
        raise UsageError(
            f"--resume cannot change {', '.join(refused)}: give only --out and --resume to keep the run's settings, "
            "or start a new run from its weights with --model"
        )
    return allowed
