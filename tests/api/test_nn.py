import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

from twinops import nn, reference

pytestmark = pytest.mark.usefixtures("uncompiled")
torch.manual_seed(0)
Q, K, V = torch.randn(3, 2, 64, 2, 16)
X, GATES, LABELS = Q.flatten(2), torch.rand(2, 64, 2), torch.randint(5, (2, 64))
MASK, HEAD, GRID, TILE = torch.ones(1, 1, 1, 1, dtype=torch.bool), torch.randn(5, 32), {"grid": (4, 4, 4)}, (2, 2, 2)
TABLES = reference.rotary_tables(torch.arange(64), 8, 100.0)

# (the module, its arguments, its keywords, what it should give)
CASES = [
    (nn.Op("rms_norm", eps=0.5), [X], {}, lambda m: reference.rms_norm(X, eps=0.5)),
    (nn.RMSNorm(32, weight_offset=1.0), [X], {}, lambda m: torch.nn.functional.rms_norm(X, [32], eps=1e-6)),
    (nn.AddRMSNorm(32), [X, X], {}, lambda m: reference.add_rms_norm(X, X)),
    (nn.GatedRMSNorm(32, 1e-3), [X, -X], {}, lambda m: reference.gated_rms_norm(X, -X, eps=1e-3)),
    (nn.Rotary(8, 100.0, interleaved=True), [Q], {}, lambda m: reference.rotary(Q, *TABLES, interleaved=True)),
    (
        nn.CausalConv1d(32, 3, bias=True),
        [X],
        {},
        lambda m: torch.conv1d(X.mT, m.weight, m.bias, 1, 2, 1, 32).mT[:, :64],
    ),
    (
        nn.LinearCrossEntropy(3),
        [X, HEAD, LABELS],
        {},
        lambda m: reference.linear_cross_entropy(X, HEAD, LABELS, ignore_index=3),
    ),
    (
        nn.GatedDeltaRule(use_qk_l2norm_in_kernel=True),
        [Q, K, V, -GATES, GATES],
        {},
        lambda m: reference.gated_delta_rule(Q, K, V, -GATES, GATES, use_qk_l2norm_in_kernel=True),
    ),
    (
        nn.BlockSparseAttention(scale=0.1),
        [Q, K, V, MASK],
        {},
        lambda m: reference.block_sparse_attention(Q, K, V, MASK, scale=0.1),
    ),
    (
        nn.VideoSparseAttention(0.5, TILE),
        [Q, K, V],
        GRID,
        lambda m: reference.video_sparse_attention(Q, K, V, **GRID, sparsity=0.5, tile=TILE),
    ),
    (
        nn.SlidingTileAttention((1, 1, 3), TILE),
        [Q, K, V],
        GRID,
        lambda m: reference.sliding_tile_attention(Q, K, V, **GRID, window=(1, 1, 3), tile=TILE),
    ),
    (
        nn.FrameCausalAttention(),
        [Q, K, V],
        {"tokens_per_frame": 16},
        lambda m: reference.frame_causal_attention(Q, K, V, tokens_per_frame=16),
    ),
]


def test_every_module_has_a_case():
    assert sorted(type(case[0]).__name__ for case in CASES) == nn.__all__


@pytest.mark.parametrize(("module", "args", "options", "wanted"), CASES, ids=[type(case[0]).__name__ for case in CASES])
def test_a_module_gives_its_op_after_copying_and_pickling(module, args, options, wanted):
    twin = pickle.loads(pickle.dumps(copy.deepcopy(module)))
    assert_close(twin(*args, **options), wanted(module), atol=2e-5, rtol=1e-4)


def test_a_convolution_decodes_as_it_reads():
    conv = nn.CausalConv1d(32, activation="silu", ops="reference")
    first, state = conv.step(X[:, :60], torch.zeros(2, 32, 3))
    assert_close(torch.cat([first, conv.step(X[:, 60:], state)[0]], 1), conv(X))
