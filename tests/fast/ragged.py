"""Ragged calls of every kernel in bf16, forward and backward, for compute-sanitizer to watch."""

import re

import torch

from tests.parity.cases import families
from twinops import fast
from twinops.devices import pick_device
from twinops.fast.fp8.library import fp8_layers
from twinops.fast.op import OPS
from twinops.parity import SPECS
from twinops.parity.gate.fp8_matmuls import runs_fp8_kernels
from twinops.parity.judge.trial import Trial

RAGGED = "(tokens in no segment|text of every length|64 and 16 keys|blocks of 100|short tiles|in two slices"
RAGGED += (
    "|packed heads of 128: long|ragged grids: several|one token: no decay|(96|update|halves|decoding|words): memory"
)
RAGGED += "|grouped heads of 128: (long|tokens in no)|with no norm: cut along"
RAGGED += "|usual widths: 129 rows|other widths: 208"
RAGGED += "|(options|convolution|grouped heads): a row alone)"


def run_an_fp8_mlp(device):
    shapes = (75, 144), (272, 144), (272,), (144, 272), (144,)
    x, *parameters = [torch.randn(shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    (y,) = fp8_layers(x, parameters, gelu=True)
    assert all(one.isfinite().all() for one in torch.autograd.grad(y, [x, *parameters], torch.randn_like(y)))


if __name__ == "__main__":
    if runs_fp8_kernels("fast", device := pick_device("auto")):
        run_an_fp8_mlp(device)
    for op, spec in SPECS.items():
        if OPS[op].native:
            continue
        cases = [case for one in families([op], [torch.bfloat16]) for case in one.cases if re.search(RAGGED, case.name)]
        assert cases, op
        for case in cases:
            trial = Trial(spec, case, getattr(fast, op), device)
            assert all(x.isfinite().all() for x in trial.run(trial.tensors).values()), case.name
    print("ran every op")
