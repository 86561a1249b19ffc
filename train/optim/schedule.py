"""The learning rate of each step: a linear warm-up, and then a cosine, or a stable stretch and a decay (WSD)."""

import math
from collections.abc import Callable

from twinops.errors import UsageError
from twinops.train.config import OptimizerConfig

# The share of the way from the floor to the peak, as the decay goes from 0 to 1.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "1-sqrt": lambda progress: 1 - math.sqrt(progress),
}
_JUMP = 0.01  # of the rate


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """Return the rate of `step`, from 1, in a run of `steps`. It reaches its floor on the last step."""
    warm, stable = _phases(config, steps)
    if step <= warm and warm > config.schedule_start:
        return config.lr * (step - config.schedule_start) / (warm - config.schedule_start)
    if step <= stable:
        return config.lr
    progress = min(1.0, (step - stable) / max(1, steps - stable))
    floor, share = config.final_lr_share, _SHAPES[_shape(config)](progress)
    return config.lr * (max(floor, share) if config.clamp_at_floor else floor + (1 - floor) * share)


def _phases(config: OptimizerConfig, steps: int) -> tuple[int, int]:
    """Return the last step of the warm-up, and the last step before the decay."""
    length = steps - config.schedule_start
    warmup = round(config.warmup_share * length) if config.warmup_steps is None else config.warmup_steps
    if config.schedule == "cosine":
        warm = config.schedule_start + max(1, warmup)
        return warm, warm
    decay = round(config.decay_share * length) if config.decay_steps is None else config.decay_steps
    warm = config.schedule_start + warmup
    return warm, max(warm, steps - decay)


def _shape(config: OptimizerConfig) -> str:
    return "cosine" if config.schedule == "cosine" else config.decay_shape


def require_schedule_fits(config: OptimizerConfig, steps: int, steps_done: int) -> None:
    """Raise unless the schedule covers the steps that are left, and has room for a decay of the asked length."""
    if config.schedule_start > steps_done:
        raise UsageError(
            f"optimizer.schedule_start is {config.schedule_start}, and the run begins after step {steps_done}: "
            "it is for a branch, and at most the step of its checkpoint"
        )
    warm = _phases(config, steps)[0]
    if config.decay_steps is not None and config.decay_steps > max(0, steps - warm):
        raise UsageError(
            f"a decay of {config.decay_steps:,} steps does not fit between the end of the warm-up, at step {warm:,}, "
            f"and the run's, at step {steps:,}: lower --warmup-steps or --decay-steps, or raise --steps"
        )


def describe_schedule(config: OptimizerConfig, steps: int) -> str:
    warm, stable = _phases(config, steps)
    if warm > steps:
        return f"warm-up to {config.lr:.3g} at step {warm:,}, which is after the run's end"
    is_flat = stable == steps or config.final_lr_share == 1
    has_warmup = warm > config.schedule_start + 1
    phases = [f"warm-up to {config.lr:.3g} at step {warm:,}" if has_warmup else f"{config.lr:.3g}"]
    if is_flat or stable > warm:
        phases.append(f"stable to step {steps if is_flat else stable:,}")
    if not is_flat:
        when = "by" if config.clamp_at_floor else "at"
        phases.append(f"{_shape(config)} decay to {config.lr * config.final_lr_share:.3g} {when} step {steps:,}")
    return ", ".join(phases)


def describe_jump(before: float, config: OptimizerConfig, steps_done: int, steps: int) -> str | None:
    """Return a note if the schedule does not go on from `before`, which was the rate of the last step taken."""
    if math.isclose(learning_rate(config, steps_done, steps), before, rel_tol=_JUMP):
        return None
    after = learning_rate(config, steps_done + 1, steps)
    if math.isclose(after, before, rel_tol=_JUMP):
        return None
    factor = f" ({after / before:.2g} times)" if before else ""
    return (
        f"note: under the new schedule, the learning rate jumps from {before:.3g} at step {steps_done:,} "
        f"to {after:.3g} at step {steps_done + 1:,}{factor}"
    )
