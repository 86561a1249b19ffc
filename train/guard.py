"""The old place of `BadStepPolicy`, from which tests/train/parallel/test_together.py still imports it."""

from twinops.train.loop import BadStepPolicy

Guard = BadStepPolicy
