"""What the attention ops may compile and allocate."""

import pytest
import torch
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from twinops import fast, reference
from twinops.fast.frame_causal import library as frame_causal
from twinops.models import GatedDeltaNet, GatedDeltaNetConfig
from twinops.ops import Ops
from twinops.parity import Gate, ParityFailure

GRID = (5, 9, 10)
RAMP = [0.03 * step for step in range(2, 31, 4)]


def inputs():
    return torch.randn(3, 1, 450, 2, 16, generator=torch.Generator().manual_seed(0)).requires_grad_()


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("name", "values", "dynamic", "graphs"),
    [
        ("sparsity", [torch.tensor(value, dtype=torch.float64) for value in RAMP], False, 1),
        # Dynamo takes a Python number for a constant until it has seen it change.
        ("sparsity", RAMP, None, 2),
        pytest.param("top_k", range(17, 2, -2), None, 2, marks=pytest.mark.slow),
    ],
)
def test_a_ramp_recompiles_no_model_and_needs_no_new_certificate(name, values, dynamic, graphs):
    gate, qkv = Gate("fast", "cpu"), inputs()

    def model(qkv, value, ops=gate.ops):
        return ops.video_sparse_attention(*qkv, grid=GRID, **{name: value})

    with gate.admitting():
        model(qkv, values[0])
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for step, value in enumerate(values):
        with torch.compiler.set_stance("default" if step < graphs else "fail_on_recompile"):
            output = compiled(qkv, value)
        results = output, model(qkv, value, reference)
        torch.testing.assert_close(*((o, torch.autograd.grad(o.sum(), qkv)) for o in results))
    with pytest.raises(ParityFailure, match="no certificate"):
        gate.ops.video_sparse_attention(*qkv, grid=[9, 5, 10], **{name: values[0]})


@pytest.mark.slow
def test_a_ramp_compiles_no_new_step():
    qkv, graphs = inputs(), []
    for sparsity in RAMP:
        fast.compiled.video_sparse_attention(*qkv, grid=GRID, sparsity=sparsity).sum().backward()
        graphs.append(counters["stats"]["unique_graphs"])
    assert graphs[0] > 0 and len(set(graphs)) == 1


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "twinops":  # a mode is off inside the ops that it sees
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args)
        result = op(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("frame", [1, 64, 2048])
def test_frame_causal_holds_one_slice_of_scores(frame, monkeypatch):
    monkeypatch.setattr(frame_causal, "_SCORES_AT_ONCE", 2**18)
    q = torch.randn(2, 2048, 1, 8, requires_grad=True)
    with LargestTensor() as largest:
        fast.uncompiled.frame_causal_attention(q, q, q, tokens_per_frame=frame).sum().backward()
    assert largest.elements == 2**18


@pytest.mark.parametrize(
    ("options", "keys"), [({}, 1024), ({"window": 65}, 192), ({"cu_seqlens": torch.arange(0, 1025, 256)}, 256)]
)
def test_causal_attention_holds_one_slice_of_scores(options, keys):
    q = torch.randn(1, 1024, 1, 8, requires_grad=True)
    with LargestTensor() as largest:
        fast.causal_attention(q, q, q, **options).sum().backward()
    assert largest.elements == 128 * keys


@pytest.mark.parametrize("window", [None, 9])
def test_a_packed_softmax_layer_builds_no_dense_mask(window):
    attention = {"layers": [0], "num_heads": 2, "num_kv_heads": 1, "window_size": window}
    config = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "intermediate_size": 16, "attn": attention}
    model = GatedDeltaNet(GatedDeltaNetConfig.from_dict(config), Ops(causal_attention=fast.causal_attention))
    ids = torch.zeros(1, 1024, dtype=torch.int64)
    with LargestTensor() as largest:
        model.loss(ids, ids, cu_seqlens=None if window else torch.tensor([0, 1000, 1024])).backward()
    assert largest.elements <= 2 * 128 * 1024


@pytest.mark.gpu
def test_a_whole_hunyuan_clip_takes_under_three_gib():
    q, k, v, do = (torch.randn(1, 131_040, 1, 512, device="cuda").bfloat16().requires_grad_() for _ in range(4))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(fast.frame_causal_attention(q, k, v, tokens_per_frame=6240), (q, k, v), do)
    assert torch.cuda.max_memory_allocated() - before < 3 * 2**30
    assert all(gradient.isfinite().all() for gradient in gradients)
