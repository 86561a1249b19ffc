"""The guard in training loops that are not ours."""

from twinops.integrations.hugging_face import guard_accelerator, guard_trainer

__all__ = ["guard_accelerator", "guard_trainer"]
