"""The solvers that `--scheduler` names, as diffusers sets them up for flow matching."""

from typing import Any

import torch

from twinops.extras import import_extra
from twinops.train.video.encoders import Encoders

_MULTISTEP = {"unipc": "UniPCMultistepScheduler", "dpm++": "DPMSolverMultistepScheduler"}
SCHEDULERS = ("euler", *_MULTISTEP)


def started_scheduler(
    encoders: Encoders, name: str | None, shift: float | None, steps: int, device: torch.device
) -> Any:
    """Return a scheduler that is ready for its first step. Without a `name` or a `shift`, the pipeline's holds."""
    scheduler, diffusers = encoders.scheduler(shift), import_extra("diffusers", "sampling", "video")
    shift = scheduler.config.get("flow_shift") or scheduler.config.get("shift", 1.0)
    if name in _MULTISTEP:
        kind = getattr(diffusers, _MULTISTEP[name])
        scheduler = kind(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)
        scheduler.set_timesteps(steps, device=device)
    else:
        scheduler = scheduler if name is None else diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
        encoders.start(scheduler, steps, device)
    scheduler.set_begin_index(0)
    return scheduler
