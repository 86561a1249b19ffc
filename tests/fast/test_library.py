"""The torch.library ops: their schemas, their fakes and their autograd."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.parity.cases import families
from twinops import fast, reference
from twinops.parity import SPECS
from twinops.parity.judge.trial import Trial

BACKENDS = [
    pytest.param(fast.uncompiled, torch.device("cpu"), id="cpu"),
    pytest.param(fast.default, torch.device("cuda"), id="cuda", marks=pytest.mark.gpu),
]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "twinops":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def first_trial(op, ops, device):
    return Trial(SPECS[op], families([op], [torch.bfloat16])[0].cases[0], getattr(ops, op), device)


@pytest.mark.parametrize(("ops", "device"), BACKENDS)
@pytest.mark.parametrize("op", [op for op in SPECS if not op.startswith(("dense", "block_causal"))])  # SDPA alone
def test_schemas_and_fakes_match_the_real_ops(op, ops, device):
    trial = first_trial(op, ops, device)
    with Recorder() as recorder:
        trial.run(trial.tensors)
    assert recorder.calls
    for called, args in recorder.calls:
        args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)
        torch.library.opcheck(called, args, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize(("ops", "device"), BACKENDS)
def test_a_loss_on_the_second_output_alone(ops, device):
    x, residual = (torch.randn(3, 8, device=device, requires_grad=True) for _ in range(2))
    ops.add_rms_norm(x, residual)[1].sum().backward()
    assert x.grad.eq(1).all() and residual.grad.eq(1).all()
    assert x.grad.data_ptr() != residual.grad.data_ptr()

    zeros, state = torch.zeros(1, 5, 1, 16, device=device), torch.ones(1, 1, 16, 16, device=device, requires_grad=True)
    gates = zeros[..., 0], zeros[..., 0]
    ops.gated_delta_rule(zeros, zeros, zeros, *gates, initial_state=state, output_final_state=True)[1].sum().backward()
    assert state.grad.eq(1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("op", SPECS)
def test_the_host_never_waits(op):
    chosen = families([op], [torch.bfloat16])[:3]
    assert chosen
    for family in chosen:
        trial = Trial(SPECS[op], family.cases[0], getattr(fast, op), torch.device("cuda"))
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = trial.run(trial.tensors)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert results.keys() == trial.expected.keys()


@pytest.mark.parametrize("trained", [(0,), (1,), ()])
def test_the_loss_with_a_frozen_input(trained):
    inputs, labels = [torch.randn(6, 4), torch.randn(9, 4)], torch.arange(6)
    leaves = [inputs[index].requires_grad_() for index in trained]
    losses = [ops.linear_cross_entropy(*inputs, labels) for ops in (fast.uncompiled, reference)]
    torch.testing.assert_close(*((loss, leaves and torch.autograd.grad(3 * loss, leaves)) for loss in losses))
