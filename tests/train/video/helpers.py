import json

import torch

from twinops.train.reporting.clips import write_mp4
from twinops.train.video.clips import moving_shapes
from twinops.train.video.config import Size


def assert_near(ours, theirs, name="", bound=1e-4):
    assert ours.shape == theirs.shape and (ours - theirs).norm() <= bound * theirs.norm(), name


def assert_same_model(ours, got, theirs, wanted):
    """Compare the outputs and every gradient. One that is zero but for rounding is held to the largest."""
    assert_near(got, wanted)
    upstream = torch.randn_like(wanted)
    got.backward(upstream)
    wanted.backward(upstream)
    mine, truth = (
        {n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in m.named_parameters()} for m in (ours, theirs)
    )
    assert {name for name in mine if "to_gate_compress" not in name} == truth.keys()
    floor = 1e-7 * max(x.norm() for x in truth.values())
    for name, gradient in truth.items():
        assert (mine[name] - gradient).norm() <= 1e-3 * gradient.norm() + floor, name


def write_clips(folder, count=2, size=(9, 32, 32), captions=True):
    """Write the built-in shapes as 0.mp4, 1.mp4 and so on, at 8 frames a second."""
    for number, clip in enumerate((moving_shapes() * count)[:count]):
        write_mp4(folder / f"{number}.mp4", clip.read([Size(*size)], 8.0), 8.0)
        if captions:
            (folder / f"{number}.txt").write_text(clip.caption)
    return folder


def metrics(run):
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return [{key: x for key, x in row.items() if "second" not in key} for row in rows]


def settings(*assignments):
    return [word for one in assignments for word in ("--set", one)]
