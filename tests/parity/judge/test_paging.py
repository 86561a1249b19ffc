"""A check that does not fit runs again with paging, and gives what it would have given."""

import weakref
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from twinops._compat import TorchDispatchMode, tree_leaves
from twinops.models import WanConfig
from twinops.models.video.attention import VideoLayout
from twinops.models.video.folders import build
from twinops.ops import Ops, video_rotary_tables
from twinops.parity.gate.block_trial import BlockTrial
from twinops.parity.guard.capture import Capture
from twinops.parity.guard.tracing import Taps
from twinops.parity.judge import paging
from twinops.parity.judge.paging import with_paging

CPU = torch.device("cpu")


class Card(TorchDispatchMode):
    """Raises as a full GPU does when a new tensor takes those made under it past `size` bytes, and on freed inputs."""

    def __init__(self, size=float("inf")):
        super().__init__()
        self.size, self.peak, self.refusals, self._storages = size, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and not x.is_meta]
        assert all(x.untyped_storage().nbytes() or not x.numel() for x in inputs)
        generator = (kwargs or {}).get("generator")
        state = generator and generator.get_state()
        result = op(*args, **(kwargs or {}))
        made = {x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor) and not x.is_meta}
        made = {x for x in made - {x.untyped_storage() for x in inputs} if x.nbytes()}
        if made and op is not torch.ops.aten.set_.source_Storage_storage_offset:
            if (total := sum(x.nbytes() for x in {*self._storages, *made})) > self.size:
                self.refusals += 1
                if generator:
                    generator.set_state(state)
                raise torch.OutOfMemoryError
            self._storages |= made
            self.peak = max(self.peak, total)
        return result


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(paging, "_SMALLEST", 1024)


def chain(x):
    y = x = x.clone().requires_grad_()
    for _ in range(20):
        y = (y.t().sin() * 2).t().add_(1)
    return y.detach(), *torch.autograd.grad(y.sum(), x)


@given(st.integers(7, 15))
def test_paging_changes_no_value_and_returns_whole_tensors(tensors):
    x = torch.rand(32, 32)
    with Card(tensors * x.nbytes) as card:
        found = with_paging(partial(chain, x), CPU, at_once=True)
    assert card.refusals and all(map(torch.equal, found, chain(x)))


def test_an_op_that_cannot_fit_still_runs_out():
    with Card(2 * 4096), pytest.raises(torch.OutOfMemoryError):
        with_paging(partial(chain, torch.rand(32, 32)), CPU)


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("fault", [1.0, 1.01])
def test_a_block_is_judged_against_fp64_in_half_the_memory(fault):
    config, taps = WanConfig(num_attention_heads=2, attention_head_dim=16, ffn_dim=64, num_layers=1), Taps(Ops())
    block, (cos, sin) = build(config, taps.ops).layers[0], video_rotary_tables((2, 4, 4), (8, 4, 4))
    x, text, modulation = torch.randn(4, 32, 32, requires_grad=True), torch.randn(4, 5, 32), torch.randn(4, 1, 6, 32)
    args = x, text, None, modulation, VideoLayout(grid=(2, 4, 4), cos=cos, sin=sin, sparsity=0.0)
    judge = partial(BlockTrial(block, args, {}, taps.served_by, Ops()).judge, lambda block, *args: fault * block(*args))
    with Card() as roomy:
        expected = judge()
    with Card(0.6 * roomy.peak) as card:
        verdict = judge()
    assert card.refusals and not verdict.stand_in and bool(verdict.failures) == (fault != 1)
    assert [one.error for one in verdict.scores] == [one.error for one in expected.scores]
    assert not any("forward" in vars(child) for child in block.children())


@pytest.mark.usefixtures("uncompiled")
def test_an_audit_gives_the_same_verdict_in_half_the_memory():
    q, k, v, do = torch.randn(4, 1, 16, 2, 64)
    capture = Capture("dense_attention", {"q": q, "k": k, "v": v}, {"do": do})
    judge = partial(capture.judge, Ops.parse("fast").dense_attention, CPU)
    with Card() as roomy:
        expected = judge()
    with Card(roomy.peak / 2) as card:
        assert judge() == expected and expected.status == "pass" and card.refusals


@pytest.mark.gpu
def test_a_real_cap_is_met_by_paging():
    x = torch.rand(4096, 4096, device="cuda")
    expected = chain(x)
    torch.cuda.empty_cache()
    before, total = torch.cuda.get_per_process_memory_fraction(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 10 * x.nbytes) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            chain(x)
        found = with_paging(partial(chain, x), x.device)
    finally:
        torch.cuda.set_per_process_memory_fraction(before)
    assert all(map(torch.equal, found, expected))
