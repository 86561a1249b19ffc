import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.train.parallel import plants
from tests.train.parallel.ranks import DEVICES, on_ranks, succeed
from twinops.train import LanguageModelRecipe, OptimizerConfig, ParallelConfig, Trainer
from twinops.train.optim import muon
from twinops.train.parallel.layout import Mesh
from twinops.train.parallel.shards import local

shapes = st.tuples(st.integers(1, 24), st.integers(1, 24))


def with_muon(config, **changes):
    config = replace(config, optimizer=replace(config.optimizer, name="muon"), **changes)
    return Trainer(config, LanguageModelRecipe(config))


@given(shapes, st.sampled_from(["original", "match_rms_adamw"]), st.sampled_from([0.0, 0.6, 0.95]))
def test_on_one_rank_it_gives_torchs_bits(shape, scale, momentum):
    torch.manual_seed(0)
    ours = torch.nn.Parameter(torch.randn(shape))
    theirs, config = copy.deepcopy(ours), OptimizerConfig(name="muon", muon_scale=scale, momentum=momentum)
    optimizer = muon.Muon({"x": ours}, {"x"}, config, Mesh(), ours.device)
    oracle = torch.optim.Muon([theirs], lr=0.02, weight_decay=0.1, momentum=momentum, adjust_lr_fn=scale)
    for _ in range(4):
        ours.grad = torch.full(shape, torch.nan)
        optimizer.step(0.02, skip=torch.ones(()))
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        optimizer.step(0.02, skip=torch.zeros(()))
        oracle.step()
        assert torch.equal(ours, theirs)


def test_it_has_the_blocks_matrices_and_adamw_the_rest(config):
    trainer = with_muon(config)
    trainer.step()
    kinds = {key.rpartition(".")[0]: key.rpartition(".")[2] for key in trainer.optimizers[0].state()}
    for name, x in trainer.recipe.model.named_parameters():
        assert (kinds[name] == "momentum_buffer") == (x.ndim == 2 and ".layers." in name), name


@given(st.lists(shapes, min_size=1, max_size=40), st.integers(1, 9))
def test_owners_are_balanced_and_each_matrix_is_in_one_bucket(sizes, ranks):
    matrices = {
        str(n): torch.empty(600 * rows, 600 * columns, device="meta") for n, (rows, columns) in enumerate(sizes)
    }
    owners = muon.assign_owners({name: x.shape for name, x in matrices.items()}, ranks)
    costs = {name: muon.newton_schulz_cost(x.shape) for name, x in matrices.items()}
    loads = [sum(costs[name] for name in costs if owners[name] == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(costs.values())
    held = [
        (name, rank)
        for one in muon.plan_buckets(matrices, owners, ranks)
        for rank, its in enumerate(one)
        for name in its
    ]
    assert sorted(held) == sorted(owners.items())


def overlapped_and_not(config):
    plants.tiny_buckets()
    weights = []
    for overlap in (True, False):
        trainer = with_muon(
            config, batch_size=6, micro_batch_size=1, steps=10, parallel=ParallelConfig(overlap=overlap)
        )
        for _ in range(10):
            assert trainer.step().applied
            assert bool(trainer.optimizers[0].muon._replicated._in_flight) == overlap
        weights.append(trainer.recipe.model.state_dict())
    assert_close(*weights, atol=0, rtol=0)
    for other in trainer.ranks.all_gather(weights[0]):
        assert_close(other, weights[0], atol=0, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_overlap_changes_no_bit_in_ten_steps_with_accumulation(config, device):
    succeed(on_ranks(3, overlapped_and_not, replace(config, device=device), device=device))


def counting(config, layout, exchanges):
    trainer, calls = with_muon(config, parallel=layout), Counter()

    def counted(owner, name):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **options: calls.update([name]) or original(*args, **options))

    for owner, name in ((muon, "orthogonalize"), (muon, "_all_gather"), (dist, "all_to_all_single")):
        counted(owner, name)
    trainer.step()
    trainer.settle()
    optimizer, by_rank = trainer.optimizers[0].muon, trainer.ranks.all_gather(calls.pop("orthogonalize"))
    assert sum(by_rank) == len(optimizer.matrices) and min(by_rank) > 0 and calls == exchanges
    kept = sum(trainer.ranks.all_gather(sum(local(one["momentum_buffer"]).numel() for one in optimizer.state.values())))
    assert kept == (layout.replicate or 1) * sum(x.numel() for x in optimizer.matrices.values())


@pytest.mark.parametrize(
    ("layout", "exchanges"),
    [(ParallelConfig(), {"_all_gather": 1}), (ParallelConfig(replicate=2, shard=2), {"all_to_all_single": 2})],
)
def test_each_matrix_is_orthogonalised_once_in_few_exchanges(config, layout, exchanges):
    succeed(on_ranks(4, counting, config, layout, exchanges))
