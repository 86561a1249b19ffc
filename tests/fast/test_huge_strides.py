"""cuBLAS takes strides of 32 bits, so the ops that call torch's matmuls must never hand it a larger one."""

from contextlib import nullcontext

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from twinops import fast, reference
from twinops.fast.common import dispatch
from twinops.fast.common.library import for_blas
from twinops.parity.judge.probes import _untouched

STRIDE = 2**31 + 256
# Each op's inputs: a shape, or integers. Only an axis of two is spread, which takes 8 GiB of addresses.
CALLS = {
    "decode_linear": [(2, 2), (2, 2), (2,)],
    "decode_attention": [(2, 2, 2), (2, 2, 1, 2), (2, 2, 1, 2), [2, 1]],
    "decode_delta_rule": [*[(2, 2, 2)] * 3, (2, 2), (2, 2), (2,), (2,), (2, 2, 2, 2)],
    "swiglu_mlp": [(2, 2)] * 4,
    "gelu_mlp": [(2, 2), (2, 2), (2,), (2, 2), (2,)],
    "shared_projections": [(2, 2), (65, 2), (2, 2)],
    "linear_cross_entropy": [(2, 2), (2, 2), [1, 0]],
}


class AsCublas(TorchDispatchMode):
    """Refuses the matmuls that cuBLAS does."""

    matmuls = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__.rstrip("_")
        if name in ("matmul", "linear", "einsum"):
            with self:
                return op.decompose(*args, **(kwargs or {}))
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            self.matmuls += 1
            assert all(max(x.stride()[-2:]) < 2**31 for x in args if torch.is_tensor(x) and x.ndim > 1), op
        return op(*args, **(kwargs or {}))


def spread(x, axis):
    first = x.movedim(axis, 0).contiguous()
    backing = _untouched(STRIDE + first[0].numel(), x)
    return backing.as_strided(first.shape, (STRIDE, *first.stride()[1:])).copy_(first).movedim(0, axis)


def with_one_spread(tensors):
    for n, x in enumerate(tensors):
        for axis in range(x.ndim if x.ndim > 1 else 0):
            if x.shape[axis] == 2:
                yield [*tensors[:n], spread(x, axis), *tensors[n + 1 :]]


def outputs_of(function, inputs):
    result = function(*inputs)
    return [y for y in (result if isinstance(result, tuple) else [result]) if y is not None]


def with_gradients(function, inputs, upstream):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = outputs_of(function, inputs)
    return [*outputs, *torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", CALLS)
def test_any_input_or_gradient_may_have_a_stride_beyond_32_bits(op, device, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(dispatch, "_is_watched", lambda _: False)  # so that the mode sees into the library ops
    inputs = [(torch.randn(one) if isinstance(one, tuple) else torch.tensor(one)).to(device) for one in CALLS[op]]
    upstream = [torch.randn_like(y) for y in outputs_of(getattr(reference, op), inputs)]
    for ops in [fast.uncompiled, fast.default] if device == "cuda" else [fast.uncompiled]:
        expected = with_gradients(getattr(ops, op), inputs, upstream)
        with AsCublas() if device == "cpu" else nullcontext() as mode:
            for tensors in with_one_spread(inputs + upstream):
                found = with_gradients(getattr(ops, op), tensors[: len(inputs)], tensors[len(inputs) :])
                torch.testing.assert_close(found, expected)
        assert mode is None or mode.matmuls


def test_only_a_stride_beyond_32_bits_costs_a_copy_and_also_when_compiled():
    wide = torch.randn(2, 8)
    for function in (for_blas, torch.compile(for_blas, backend="eager", fullgraph=True, dynamic=True)):
        assert all(function(x).data_ptr() == x.data_ptr() for x in (wide, wide[:, :4], wide.T))
        assert function(spread(wide, 0)).stride() == (8, 1)
