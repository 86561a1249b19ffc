"""Guard a training loop: audit live op calls, find the cause of a bad step, and save the evidence.

It needs a `TappedModel`, and a `TrainingStep` that can run its forward and backward passes again:

    finding = auditor.audit(step, ops) or investigate(step, last_sound_step)

The trainer builds those from its recipe, and `twinops.Guard` from a closure. What to do about a finding (skip the step,
stop, or pin the op) is left to the loop.
"""
