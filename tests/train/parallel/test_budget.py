"""The manual's figures for traffic come from formulas. These are the bytes that a small run does hand over."""

from collections import Counter
from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.ranks import Budget
from tests.train.parallel import plants
from tests.train.parallel.ranks import on_ranks, succeed
from twinops.train import ParallelConfig, Trainer, resolve
from twinops.train.launch import plan


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if "c10d" in op.namespace:
            tensors = [x for x in tree_leaves(args) if hasattr(x, "is_floating_point") and x.is_floating_point()]
            self.bytes[op._opname] += max((x.nbytes for x in tensors), default=0)
        return op(*args, **(kwargs or {}))


def counting(config_file):
    plants.in_bf16()
    layout = ParallelConfig(replicate=2, shard=2, sequence=2)
    config, open_recipe = plan(replace(resolve(str(config_file)), parallel=layout, activation_checkpointing=True))
    trainer = Trainer(config, open_recipe())
    trainer.step()
    with Traffic() as traffic:
        trainer.accumulate_gradients()
    budget, sent = Budget(trainer.recipe.model.config, (3, 3, 3), trainer.execution.layout), traffic.bytes
    assert sent["all_to_all_single"] / 2 == budget.in_sequence_group, sent
    assert (sent["_allgather_base_"] + sent["_reduce_scatter_base_"]) / 2 == pytest.approx(
        budget.in_shard_group, rel=0.01
    ), sent
    _, _, whole = budget.counts
    assert sent["allreduce_"] + 2 * whole == pytest.approx(budget.between_replicas, rel=0.01), sent


@pytest.mark.slow
def test_the_formulas_give_the_bytes_of_a_real_step(small):
    succeed(on_ranks(4, counting, small("wan-tiny")))
