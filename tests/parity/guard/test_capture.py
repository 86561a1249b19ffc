import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from tests.parity.cases import families
from twinops import fast
from twinops.parity import SPECS
from twinops.parity.guard.capture import Capture
from twinops.parity.judge.trial import Trial

CPU = torch.device("cpu")
LAYOUTS = [
    lambda x: x,
    lambda x: x.mT.contiguous().mT,
    lambda x: x[:1].expand(x.shape),
    lambda x: x.repeat(1, 3)[:, :6],
]


def small_capture(x=None):
    return Capture("rms_norm", {"x": torch.ones(4, 6) if x is None else x, "eps": 0.5}, {}, {}, {"layer": "a <b>"})


@given(st.sampled_from([torch.float32, torch.bfloat16, torch.float16]), st.sampled_from(LAYOUTS), st.floats(width=16))
def test_values_and_strides_come_back(tmp_path_factory, dtype, layout, value):
    x, path = layout(torch.arange(24.0).view(4, 6).mul(value).to(dtype)), tmp_path_factory.mktemp("one") / "capture"
    small_capture(x).save(path)
    loaded = Capture.load(path)
    torch.testing.assert_close(loaded.arguments["x"], x, atol=0, rtol=0, equal_nan=True, check_stride=True)
    assert loaded.arguments["eps"] == 0.5 and loaded.facts == {"layer": "a <b>", "upstream": "drawn"}


@pytest.mark.parametrize("op", SPECS)
def test_a_call_of_any_op_can_be_saved_and_judged_again(op, tmp_path):
    case = [case for family in families([op], [torch.bfloat16]) for case in family.cases if "memory" in case.name][-1]
    trial = Trial(SPECS[op], case, getattr(fast.uncompiled, op), CPU)
    upstream = {name: x for name, x in trial.tensors.items() if name not in trial.inputs}
    arguments = {name: trial.tensors[name] for name in trial.inputs} | trial.options
    Capture(op, arguments, upstream, trial.run(trial.tensors)).save(tmp_path / "capture")
    assert Capture.load(tmp_path / "capture").judge(trial.function, CPU).status == "pass"


def with_header(path, **changes):
    header = {"format": "twinops-capture", "version": 1, "op": "rms_norm", "options": {}, "strides": {}, "facts": {}}
    save_file({"argument.x": torch.ones(4, 6)}, path, {"twinops": json.dumps(header | changes)})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged or cut short"),
        (lambda path: path.write_bytes(b""), "damaged or cut short"),
        (lambda path: save_file({"weight": torch.ones(1)}, path), "not a capture"),
        (lambda path: with_header(path, version=3), "upgrade twinops"),
        (lambda path: with_header(path, op="absent"), "unknown op 'absent'"),
        (lambda path: with_header(path, options={"colour": 1}), "colour"),
        (lambda path: with_header(path, options={"eps": -1.0}), "no valid call of rms_norm: eps"),
        (lambda path: with_header(path, options={"weight_offset": "much", "weight": 1}), "rms_norm"),
        (lambda path: with_header(path, strides={"argument.x": [1]}), "damaged"),
    ],
)
def test_a_bad_file_gets_one_line(twinops, tmp_path, spoil, message):
    small_capture().save(path := tmp_path / "capture.safetensors")
    spoil(path)
    result = twinops("replay", path, "--form", "uncompiled")
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1
