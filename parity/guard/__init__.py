"""Guard a training loop: audit live op calls, find the cause of a bad step, and save the evidence.

It needs a model whose ops are tapped, and a closure that runs a step's forward and backward passes again:

    taps = Taps(Ops.parse("fast"))
    model = TappedModel({"model": Model(taps.ops)}, taps, "fast", device)
    step = model.step(number, closure)
    finding = auditor.audit(step, ops) or investigate(step, last_sound_step)

What to do about a finding (skip the step, stop, or pin the op) is left to the loop.
"""
