"""One record drives every user of an op."""

from math import prod

import pytest
import torch

from twinops import fast, reference
from twinops.bench.workloads import find_workload
from twinops.fast.op import OPS
from twinops.ops import OP_NAMES, Ops
from twinops.parity import SPECS, Gate, TensorSpec


def test_every_table_has_the_recorded_ops(twinops):
    assert list(OPS) == list(OP_NAMES) == list(SPECS) == list(Gate("fast", "cpu").backends)
    assert set(fast.__all__) - set(OPS) == {"compiled", "default", "uncompiled"}
    assert set(OPS) <= set(twinops("doctor").out.split())


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_a_record_names_its_ops_parts(op):
    assert op.reference is getattr(reference, op.name) is getattr(Ops(), op.name) is SPECS[op.name].reference
    assert getattr(Ops.parse("fast"), op.name).__wrapped__ is op.entry
    assert ("triton" in op.kernel_backends) != op.native


@pytest.mark.parametrize("op", OP_NAMES)
def test_bench_has_a_workload_for_every_op(op):
    workload = find_workload(op)
    tensors = [x for x in workload.template.values() if isinstance(x, TensorSpec)]
    assert workload.op == op and tensors[0].dtype == torch.bfloat16
    assert max(prod(x.shape) for x in tensors) >= (256 if op == "causal_conv1d_step" else 2**16)  # decoding is small
