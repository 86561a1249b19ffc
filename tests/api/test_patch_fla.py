"""`twinops.patch` on fla's layers: stand-ins with their names, and fla's own models where it is installed."""

import os
import subprocess
import sys
from importlib.metadata import packages_distributions
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import conv1d, silu
from torch.testing import assert_close

import twinops
from tests.parity.guard import libraries
from tests.parity.guard.libraries import chunk_gated_delta_rule, chunk_kda
from twinops.ops import Ops
from twinops.patching.fla import convolve


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.A_log, self.dt_bias = nn.Parameter(torch.randn(2)), nn.Parameter(torch.randn(16))

    def forward(self, x):
        gate = {"use_gate_in_kernel": True, "A_log": self.A_log, "dt_bias": self.dt_bias, "lower_bound": -5.0}
        o, state = chunk_kda(x, x, x, x, x[..., 0], None, None, True, True, state_v_first=True, **gate)
        return self.shared(o, state)

    def shared(self, x, state):
        options = {"initial_state": state, "use_beta_sigmoid_in_kernel": True, "use_qk_l2norm_in_kernel": True}
        return chunk_gated_delta_rule(q=x, k=x, v=x, g=-x[..., 0].abs(), beta=x[..., 1], **options)[0]


def test_flas_scans_are_replaced_in_each_method_that_calls_them(monkeypatch):
    torch.manual_seed(0)
    x, mixer = torch.rand(2, 9, 2, 8), Mixer()
    wanted = mixer(x)
    monkeypatch.setattr(chunk_kda, "__module__", "fla.ops.kda.chunk")
    monkeypatch.setattr(chunk_gated_delta_rule, "__module__", "fla.ops.gated_delta_rule.chunk")
    monkeypatch.setattr(libraries, "_scan", None)
    done = twinops.patch(mixer, ops="reference", log=None)
    assert done.replaced.keys() == {"gated_delta_rule", "kimi_delta_attention"} and not done.left
    assert_close(mixer(x), wanted)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=3), st.booleans(), st.booleans())
def test_the_convolution_continues_each_document_from_its_state(lengths, has_state, is_packed):
    torch.manual_seed(0)
    lengths = lengths if is_packed else lengths[:1]
    offsets, x = torch.tensor([0, *lengths]).cumsum(0), torch.randn(1, sum(lengths), 5)
    weight, bias, state = torch.randn(5, 4), torch.randn(5), has_state * torch.randn(len(lengths), 5, 4)
    inputs = [torch.cat([state[n], x[0, a:b].T], 1) for n, (a, b) in enumerate(pairwise(offsets))]
    y = torch.cat([silu(conv1d(one[:, 1:], weight[:, None], bias, groups=5)) for one in inputs], 1).T
    packing = {"cu_seqlens": offsets if is_packed else None}
    got = convolve(Ops(), x, weight, bias, x, state if has_state else None, True, "swish", **packing)
    assert_close(got, (y + x, torch.stack([one[:, -4:] for one in inputs])))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gated_deltanet", "kda", "bounded_kda"])
def test_flas_own_models_train_decode_and_pack_as_before(name):
    if "fla" not in packages_distributions():
        pytest.skip("needs the peers extra")
    environment = os.environ | ({} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"})
    words = [sys.executable, "-m", "tests.api.fla_models", name]
    done = subprocess.run(words, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
