import inspect
import os
import subprocess
import sys

import pytest
import torch

from twinops import fast, reference
from twinops.errors import UsageError
from twinops.fast.backends import runs_gluon
from twinops.fast.op import FastOps
from twinops.ops import OP_NAMES, Ops, describe_choice, parse_choice
from twinops.parity import SPECS

x3, x4, gate = torch.ones(1, 6, 4), torch.ones(1, 6, 2, 4), torch.ones(1, 6, 2)
scan = (x4, x4, x4, gate, gate)
BAD_CALLS = [
    ("rms_norm", (x3, torch.ones(5)), {}, "weight must have shape"),
    ("rms_norm", (x3.long(),), {}, "x must be a floating-point"),
    ("add_rms_norm", (x3, x3[:, :1]), {}, "residual must have shape"),
    ("gated_rms_norm", (x3, x3[0]), {}, "gate must have shape"),
    ("modulated_layer_norm", (x3, x3[0], x3[:, 0]), {}, "scale must have shape"),
    ("modulated_layer_norm", (x3, x3[:, 0], x3[:, 0]), {"gate": x3[:, 0]}, "update, which is not given"),
    ("rms_norm_rotary", (x4, torch.ones(4), gate[0], gate[0]), {}, "weight must have shape"),
    ("rms_norm_rotary", (x4, torch.ones(8), x3[0], x3[0]), {}, "cos must have shape"),
    ("rotary", (x4, x3[0], x3[0]), {}, "pass one copy"),
    ("rotary", (x4, gate[0, :5], gate[0, :5]), {}, "cos must have shape"),
    ("causal_conv1d", (x3, torch.ones(4, 1, 3)), {}, "weight must have shape"),
    ("causal_conv1d", (x3, torch.ones(4, 3)), {"activation": "relu"}, "activation must be"),
    ("causal_conv1d", (x3, torch.ones(4, 3)), {"cu_seqlens": torch.tensor([0, 7])}, "cu_seqlens must not"),
    ("causal_conv1d_step", (x3, torch.ones(1, 4, 1), torch.ones(4, 3)), {}, "state must hold"),
    ("linear_cross_entropy", (x3, torch.ones(3, 4), torch.full((1, 6), 3)), {}, "labels must be"),
    ("swiglu_mlp", (x3, x3[0], x3[0, :2], x3[0].T), {}, "up_weight must have shape"),
    ("swiglu_mlp", (x3, x3[0], x3[0], x3[0]), {}, "down_weight must have shape"),
    ("gelu_mlp", (x3, x3[0], x3[0, 0], x3[0].T, x3[0, 0]), {}, "up_bias must have shape"),
    ("gelu_mlp", (x3, x3[0], x3[0, :, 0], x3[0], x3[0, 0]), {}, "down_weight must have shape"),
    ("shared_projections", (x3, x3[0], gate[0]), {}, "weight1 must have shape"),
    ("shared_projections", (x3, x3[0], x3[0].long()), {}, "weight1 must be a floating-point"),
    ("shared_projections", (x3, x3[0], None), {}, "weight1 must be a tensor, got None"),
    ("shared_projections", (x3, x3[0], x3[0]), {"weight3": x3[0]}, "no None between"),
    ("causal_attention", (x4[:, :, :1], x4, x4), {}, "must be a multiple of the 2 of k and v"),
    ("causal_attention", (x4[:, :2], x4, x4), {}, "k must have shape"),
    ("causal_attention", (x4, x4, x4), {"window": 0}, "window must be a whole number, at least 1"),
    ("causal_attention", (x4, x4, x4), {"cu_seqlens": torch.tensor([0, 4, 2])}, "must not decrease"),
    ("causal_attention", (x4, x4, x4), {"cu_seqlens": torch.tensor([6])}, "N \\+ 1 offsets"),
    ("block_causal_attention", (x4, x4[:, :2], x4[:, :2]), {"block_size": 2}, "the 6 queries' own keys"),
    ("block_causal_attention", (x4, x4, x4), {"block_size": 0}, "block_size must be a whole number"),
    ("block_causal_attention", (x4, x4, x4), {"block_size": 2, "sink": -1}, "sink must be a whole number"),
    ("block_causal_attention", (x4, x4, x4), {"block_size": 2, "window": 2, "sink": 1}, "the sink and a block"),
    ("dense_attention", (x4, x4, x4.half()), {}, "cast them to one dtype"),
    ("dense_attention", (x4, x4[:, :0], x4[:, :0]), {}, "k must have a key"),
    ("dense_attention", (x4, x4, x4, torch.ones(1, 1, 6, 6)), {}, "mask must be bool"),
    ("dense_attention", (x4, x4, x4, torch.ones(6, 6).bool()), {}, "mask must have shape"),
    ("dense_attention", (x4, x4, x4, torch.ones(1, 1, 6, 6).bool()), {"causal": True}, "not both"),
    ("dense_attention", (x4[:, :2], x4, x4), {"causal": True}, "as many keys as queries"),
    ("gated_delta_rule", (x4, x4, x4.half(), gate, gate), {}, "share one dtype"),
    ("gated_delta_rule", (x4, x4, x4[:, :, :1], gate, gate), {}, "multiple of the 2"),
    ("gated_delta_rule", scan, {"cu_seqlens": torch.tensor([0, 4, 2])}, "cu_seqlens must not"),
    ("gated_delta_rule", scan, {"initial_state": torch.ones(2, 2, 4, 4)}, "initial_state must have shape"),
]


@pytest.mark.parametrize("ops", [reference, fast.uncompiled], ids=["reference", "fast"])
@pytest.mark.parametrize(("op", "args", "options", "message"), BAD_CALLS)
def test_bad_input_names_the_argument(ops, op, args, options, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, op)(*args, **options)


@pytest.mark.parametrize("op", OP_NAMES)
def test_twins_share_a_signature_and_a_spec(op):
    assert inspect.signature(getattr(fast, op)) == inspect.signature(getattr(reference, op))
    assert SPECS[op].reference is getattr(reference, op)


def test_what_the_kernels_cannot_take_names_the_way_out():
    kernels, wide = FastOps(lambda device_type: "triton"), torch.ones(1, 6, 2, 257)
    with pytest.raises(ValueError, match=r"float64.*--ops fast,rms_norm=compiled"):
        kernels.rms_norm(x3.double())
    with pytest.raises(ValueError, match=r"key size up to 256, got 257.*gated_delta_rule=compiled"):
        kernels.gated_delta_rule(wide, wide, *scan[2:])


def test_without_a_compiler_the_ops_run_and_say_so():
    script = (
        "import torch, twinops.fast as f; x = torch.ones(2); print(f.default.backend(x.device), f.rms_norm(x, eps=0.))"
    )
    environment = os.environ | {"CXX": "no-such-compiler"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout.strip() == "uncompiled tensor([1., 1.])"
    assert "no C++ compiler was found" in result.stderr


def test_a_choice_pins_single_ops():
    ops = Ops.parse("compiled, rotary = reference")
    assert (ops.rotary, ops.rms_norm) == (reference.rotary, fast.compiled.rms_norm)
    with pytest.raises(UsageError, match="did you mean rotary"):
        parse_choice("fast,rotery=reference")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("choice", "backend"), [("fast", "torch"), ("compiled", "torch"), ("reference", "reference")])
def test_ops_on_pytorchs_kernels_say_so(choice, backend, device):
    backends = describe_choice(choice, torch.device(device))
    native = "block_causal_attention", "causal_attention", "dense_attention"
    assert [backends.pop(op) for op in native] == [backend] * 3
    on_hopper = choice == "fast" and runs_gluon(torch.device(device))
    assert backends.pop("shared_projections") == ("gluon" if on_hopper else backend)
    assert "torch" not in backends.values()
