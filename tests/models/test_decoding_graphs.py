"""Decoding captures a CUDA graph only if no op of a step can wait for the GPU."""

from dataclasses import replace
from functools import wraps
from unittest.mock import Mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from twinops import fast, reference
from twinops.fast.common import dispatch
from twinops.models import KDA, Decoder, GatedDeltaNet, GatedDeltaNetConfig, KDAConfig, generate
from twinops.models.language.stepping import CAPTURABLE, Stepper
from twinops.ops import Ops
from twinops.parity import Gate
from twinops.parity.gate.first_use import FirstUse
from twinops.parity.guard.tracing import Taps

SIZES = {"hidden_size": 32, "num_heads": 2, "head_dim": 16, "num_hidden_layers": 2, "vocab_size": 50}
GREEDY = {"max_new_tokens": 4, "temperature": 0}


def hybrid(ops, **changes):
    torch.manual_seed(0)
    config = GatedDeltaNetConfig(**SIZES, initializer_range=0.3, attn={"layers": [1], "num_heads": 2}, **changes)
    return GatedDeltaNet(config, ops)


def waiting(op):
    """Return a user's function for an op, which reads a number on the host."""

    @wraps(getattr(reference, op))
    def function(*args, **kwargs):
        assert (*args, *kwargs.values())[0].isfinite().all().item()
        return getattr(reference, op)(*args, **kwargs)

    return function


rotary, scan = waiting("rotary"), waiting("gated_delta_rule")


def would_capture(model, monkeypatch):
    """Decode as if graphs could be had, and return whether the decoder asked for them."""
    monkeypatch.setattr(Stepper, "_capture", capture := Mock(return_value=[Mock(), Mock()]))
    decoder = Decoder(model)
    decoder._graphed = True
    decoder.generate([[1, 2, 3]], **GREEDY)
    return capture.called


@pytest.mark.parametrize("op", sorted(CAPTURABLE - {"kimi_delta_attention"}))
def test_a_users_function_that_a_step_calls_turns_the_graph_off(op, monkeypatch):
    options = {"use_gate": op != "rms_norm"}
    assert not would_capture(hybrid(Ops(**{op: waiting(op)}), **options), monkeypatch)
    assert would_capture(hybrid(Ops(**{op: getattr(fast.uncompiled, op)}), **options), monkeypatch)


def test_a_users_kimi_delta_attention_turns_it_off_too(monkeypatch):
    for function, expected in ((waiting("kimi_delta_attention"), False), (reference.kimi_delta_attention, True)):
        assert would_capture(KDA(KDAConfig(**SIZES), Ops(kimi_delta_attention=function)), monkeypatch) == expected


def test_a_users_function_that_no_step_calls_leaves_it_on(monkeypatch):
    unused = {op: waiting(op) for op in ("linear_cross_entropy", "swiglu_mlp", "dense_attention")}
    for ops in (Ops(**unused), Ops.parse(f"reference,gated_delta_rule={__name__}:scan")):
        assert would_capture(hybrid(ops), monkeypatch)


def test_one_of_our_ops_that_is_not_known_to_be_capturable_turns_it_off(monkeypatch):
    model = hybrid(Ops())
    mixer = type(model.blocks[1].attn)
    monkeypatch.setattr(mixer, "forward", lambda self, x, *_: self.ops.causal_attention(*[x[:, :, None]] * 3)[:, :, 0])
    assert not would_capture(model, monkeypatch)


@pytest.mark.parametrize(
    "serve",
    [
        Ops.parse,
        lambda choice: Gate(choice, "cpu").ops,
        lambda choice: FirstUse(choice).ops,
        lambda choice: Taps(Gate(choice, "cpu").ops).ops,
    ],
    ids=["parsed", "gate", "first use", "taps"],
)
def test_a_bundle_knows_the_users_functions_through_wrappers_and_replacements(serve):
    assert serve("fast").outside == serve("compiled,rotary=reference").outside == set()
    pinned = serve(f"fast,rotary={__name__}:rotary")
    assert pinned.outside == {"rotary"}
    assert replace(pinned, rms_norm=waiting("rms_norm")).outside == {"rotary", "rms_norm"}
    assert replace(pinned, rotary=fast.rotary).outside == set()


class Waits(TorchDispatchMode):
    """Collects the calls that on a GPU would read a value on the host, or copy one from it."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        if reads or op.overloadpacket.__name__ in ("lift_fresh", "item"):
            self.found.add(op)
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("functions", [reference, fast.uncompiled], ids=["reference", "fast"])
def test_no_capturable_op_reads_a_value_in_a_step(functions, monkeypatch):
    monkeypatch.setattr(dispatch, "_is_watched", lambda _: False)  # so that the mode sees into the library ops
    waits, called = Waits(), set()

    def watched(op):
        def function(*args, **kwargs):
            called.add(op)
            with waits:
                return getattr(functions, op)(*args, **kwargs)

        return function

    for unfused in ((), ("decode_delta_rule",)):
        ops = Ops(**{op: watched(op) for op in CAPTURABLE}, unfused=unfused)
        for model in (hybrid(ops, use_gate=False), KDA(KDAConfig(**SIZES), ops)):
            generate(model, [1], **GREEDY)
    assert called == CAPTURABLE and not waits.found
    with waits:
        rotary(torch.ones(1, 1, 1, 2), torch.ones(1, 1), torch.ones(1, 1))
    assert waits.found


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "graphs"),
    [
        (Ops, 2),
        (lambda: Ops.parse("reference,gated_delta_rule=fast"), 2),
        (lambda: Ops.parse("fast,gated_delta_rule=reference"), 2),
        (lambda: Ops.parse("fast,gated_delta_rule=compiled"), 2),
        (lambda: Ops(add_rms_norm=waiting("add_rms_norm")), 0),
        (lambda: Ops.parse(f"fast,rotary={__name__}:rotary"), 0),
        (lambda: Ops.parse(f"fast,gated_delta_rule={__name__}:scan"), 2),
    ],
    ids=["references", "our scan", "reference scan", "compiled scan", "a function", "a pin", "an uncalled pin"],
)
def test_on_a_gpu_a_function_that_waits_decodes_without_a_graph(make, graphs):
    model = hybrid(make()).cuda()
    decoder, eager = Decoder(model), Decoder(model, cuda_graph=False)
    assert decoder.generate([[1, 2, 3]], **GREEDY) == eager.generate([[1, 2, 3]], **GREEDY)
    assert len(decoder._idle[0]._graphs) == graphs
