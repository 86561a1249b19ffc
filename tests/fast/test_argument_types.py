"""Every argument of every op is named when its type, dtype or device is wrong, whatever serves the op."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
from torch import Tensor

from twinops import fast, nn, reference
from twinops.fast.op import FastOps
from twinops.ops import OP_NAMES
from twinops.outside import OutsideKernel
from twinops.parity import Gate
from twinops.parity.gate.certificate import Certifier

X3, X4, GATE, WEIGHT = torch.ones(1, 8, 4), torch.ones(1, 8, 2, 4), torch.zeros(1, 8, 2), torch.ones(4)
OFFSETS, QKV = torch.tensor([0, 8]), {"q": X4, "k": X4, "v": X4}
VIDEO = {"grid": (2, 2, 2), "tile": (2, 2, 2), "text_lengths": torch.tensor([0])}
INDICES = torch.zeros(1, 1, 1, 1, dtype=torch.int64)
# A valid call of each op, with every tensor that it can take.
CALLS = {
    "rms_norm": {"x": X3, "weight": WEIGHT},
    "add_rms_norm": {"x": X3, "residual": X3, "weight": WEIGHT},
    "gated_rms_norm": {"x": X3, "gate": X3, "weight": WEIGHT},
    "rotary": {"x": X4, "cos": GATE, "sin": GATE},
    "modulated_layer_norm": {"x": X3, "update": X3} | dict.fromkeys(("scale", "shift", "gate"), X3[:, 0]),
    "rms_norm_rotary": {"x": X4, "weight": torch.ones(8), "cos": GATE[0], "sin": GATE[0]},
    "causal_conv1d": {"x": X3, "weight": torch.ones(4, 3), "bias": WEIGHT, "cu_seqlens": OFFSETS},
    "causal_conv1d_step": {"x": X3, "state": torch.ones(1, 4, 2), "weight": torch.ones(4, 3), "bias": WEIGHT},
    "linear_cross_entropy": {"x": X3, "weight": X3[0], "labels": torch.zeros(1, 8, dtype=torch.int64)},
    "gated_delta_rule": QKV | {"g": GATE, "beta": GATE, "initial_state": torch.ones(1, 2, 4, 4), "cu_seqlens": OFFSETS},
    "kimi_delta_attention": QKV
    | {"g": X4, "beta": GATE, "initial_state": torch.ones(1, 2, 4, 4), "cu_seqlens": OFFSETS}
    | {"A_log": torch.ones(2), "dt_bias": torch.ones(8)},
    "block_sparse_attention": QKV | {"block_mask": INDICES, "key_lengths": OFFSETS[1:], "block_counts": INDICES[0]},
    "select_tiles": {"q": X4, "k": X4, "top_k": 1} | VIDEO,
    "video_sparse_attention": QKV | {"gate": X4, "selection": INDICES} | VIDEO,
    "sliding_tile_attention": QKV | {"window": (1, 1, 1)} | VIDEO,
    "frame_causal_attention": QKV | {"tokens_per_frame": 4},
    "causal_attention": QKV | {"window": 3, "cu_seqlens": OFFSETS},
    "block_causal_attention": QKV | {"block_size": 2, "window": 4},
    "dense_attention": QKV | {"mask": torch.ones(1, 1, 8, 8, dtype=torch.bool)},
    "shared_projections": {"x": X3} | {f"weight{number}": X3[0] for number in range(6)},
    "swiglu_mlp": {"x": X3, "gate_weight": X3[0], "up_weight": X3[0], "down_weight": X3[0].T},
    "gelu_mlp": {"x": X3, "up_weight": X3[0], "up_bias": torch.ones(8), "down_weight": X3[0].T, "down_bias": WEIGHT},
    "decode_linear": {"x": X3, "weight": X3[0], "bias": torch.ones(8)},
    "decode_delta_rule": dict.fromkeys("qkv", X4[:, 0])
    | {"a": GATE[:, 0], "b": GATE[:, 0], "A_log": GATE[0, 0], "dt_bias": GATE[0, 0], "state": torch.ones(1, 2, 4, 4)}
    | {"conv_state": torch.ones(1, 24, 3), "conv_weight": torch.ones(24, 3)},
    "decode_attention": {"q": X4[:, 0], "k": X4, "v": X4, "lengths": OFFSETS[1:]},
}
SERVERS = {
    "reference": lambda op: getattr(reference, op),
    "compiled": lambda op: getattr(fast.compiled, op),
    "triton": lambda op: getattr(FastOps(lambda device: "triton"), op),
    "gate": lambda op: getattr(Gate("fast", "cpu", on_first_use=True).ops, op),
    "nn": nn.Op,
}


@pytest.fixture(autouse=True)
def nothing_is_certified(monkeypatch):
    monkeypatch.setattr(Certifier, "certify", lambda *args, **kwargs: pytest.fail("a wrong call was being certified"))


def wrong_types(parameter):
    """Return values that the parameter cannot take."""
    annotation = str(parameter.annotation)
    values = [np.ones(3), {}] + [None] * ("None" not in annotation) + ["1"] * ("str" not in annotation)
    values += [[0, 8]] * ("Sequence" not in annotation) + [1.5] * ("float" not in annotation)
    return values + [True] * ("bool" not in annotation) + [torch.ones(2)] * ("Tensor" not in annotation)


@pytest.mark.parametrize("op", OP_NAMES)
def test_the_valid_calls_are_valid(op):
    torch.testing.assert_close(getattr(fast.uncompiled, op)(**CALLS[op]), getattr(reference, op)(**CALLS[op]))


@pytest.mark.parametrize("server", [*SERVERS, "outside"])
@pytest.mark.parametrize("op", OP_NAMES)
def test_a_wrong_type_is_named(op, server):
    definition = getattr(reference, op)
    function = OutsideKernel(op, definition, definition.__wrapped__) if server == "outside" else SERVERS[server](op)
    for name, parameter in inspect.signature(definition).parameters.items():
        for value in wrong_types(parameter):
            with pytest.raises(TypeError, match=f"^{name} must be .*, got"):
                function(**CALLS[op] | {name: value})


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize("op", OP_NAMES)
def test_a_wrong_dtype_or_device_is_named(op, server):
    function, tensors = SERVERS[server](op), {name: x for name, x in CALLS[op].items() if isinstance(x, Tensor)}
    for number, (name, x) in enumerate(tensors.items()):
        dtypes = [torch.int64, torch.float8_e4m3fn] if x.is_floating_point() else [torch.float32]
        for where in [*dtypes, torch.complex64] + ["meta"] * bool(number):  # the first tensor sets the device
            with pytest.raises(ValueError, match=f"^{name} (must|is)"):
                function(**CALLS[op] | {name: x.to(where)})


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (partial(nn.RMSNorm(4), X3.numpy()), "x"),
        (partial(nn.RMSNorm, 4.0), "width"),
        (partial(nn.RMSNorm, 4, None), "eps"),
        (partial(nn.RMSNorm, 4, weight_offset="1"), "weight_offset"),
        (partial(nn.RMSNorm, 4, ops=["fast"]), "ops"),
        (partial(nn.Rotary, 4, "10000"), "theta"),
        (partial(nn.Rotary(4), X4.tolist()), "x"),
        (partial(nn.Rotary(4), X4, [0, 1]), "positions"),
        (partial(nn.CausalConv1d, 4, 3.0), "taps"),
        (partial(nn.CausalConv1d(4), X3, [0, 8]), "cu_seqlens"),
        (partial(nn.VideoSparseAttention, 0.5, 4), "tile"),
        (partial(nn.VideoSparseAttention(0.5), X4, X4, X4, grid=(2.0, 2, 2)), "grid"),
        (partial(reference.rotary_tables, OFFSETS, 4.0), "width"),
        (partial(reference.video_rotary_tables, (2, 2, 2.5), (2, 2, 2)), "grid"),
        (partial(reference.rms_norm, X3, eps=float("nan")), "eps"),
    ],
)
def test_modules_and_tables_name_the_argument(call, name):
    with pytest.raises(ValueError, match=f"^{name} must"):
        call()


def test_numpys_scalars_and_whole_numbers_serve_as_numbers():
    wanted = reference.rms_norm(X3, WEIGHT, 0.5, weight_offset=1.0)
    for ops in (reference, fast.uncompiled):
        torch.testing.assert_close(ops.rms_norm(X3, WEIGHT, np.float32(0.5), weight_offset=1), wanted)


def test_a_compiled_call_is_one_graph_and_is_checked_too():
    def call(x, eps):
        return fast.uncompiled.rms_norm(x, eps=eps)

    whole = torch.compile(call, backend="eager", fullgraph=True, dynamic=True)
    for eps in (0.5, 1):
        torch.testing.assert_close(whole(X3, eps), reference.rms_norm(X3, eps=eps))
    with pytest.raises(TypeError, match="eps must be a number, got None"):
        torch.compile(call, backend="eager")(X3, None)


def test_ops_do_not_share_dynamos_limit_of_graphs():
    with torch._dynamo.config.patch(recompile_limit=1):
        for op in ("add_rms_norm", "gated_rms_norm"):
            compiled = torch.compile(getattr(reference, op), backend="eager", fullgraph=True)
            torch.testing.assert_close(compiled(**CALLS[op]), getattr(reference, op)(**CALLS[op]))


def test_a_scalar_tensor_serves_as_a_number_unless_its_gradient_would_be_lost():
    wanted, learned = reference.rms_norm(X3, WEIGHT, 0.5), torch.tensor(0.5, requires_grad=True)
    for ops in (reference, fast.uncompiled):
        torch.testing.assert_close(ops.rms_norm(X3, WEIGHT, torch.tensor(0.5), round_before_weight=np.False_), wanted)
    assert reference.rms_norm(X3, WEIGHT, learned).requires_grad
    with pytest.raises(TypeError, match="eps must be a number, got Tensor"):
        fast.uncompiled.rms_norm(X3, WEIGHT, learned)
