"""Ranks agree on what their blocks keep, and train as they do without a memory budget."""

from dataclasses import replace

import pytest

from tests.train.imitated_host import with_a_host, with_plan
from tests.train.parallel.ranks import on_ranks, succeed
from tests.train.test_memory_budget import between
from twinops.train import ParallelConfig, Trainer, resolve
from twinops.train.launch import plan
from twinops.train.step.budget import GIB
from twinops.train.video.config import LoraConfig


def choosing_alike(config_file, layout):
    def make(**changes):
        config, open_recipe = plan(replace(resolve(str(config_file)), parallel=layout, **changes))
        return Trainer(config, open_recipe())

    gib, plain = between(make, 0.4), make()
    # As when one rank's card has less free memory.
    budget_of_rank = int((gib, 100)[plain.ranks.rank > 0] * GIB)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("twinops.train.trainer.budget_in_bytes", lambda *_: budget_of_rank)
        trainer = make(memory_budget=100)
    assert [trainer.step().scalars for _ in range(2)] == [plain.step().scalars for _ in range(2)]
    [chosen] = set(trainer.ranks.all_gather(trainer._planner.plan))
    assert 0 < sum(chosen) < 4 * len(chosen)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "layout"),
    [
        ("lm-tiny", {}),
        ("lm-tiny", {"shard": 2, "sequence": 2}),
        ("wan-tiny", {"tensor": 2}),
        ("wan-dmd-tiny", {"shard": 2}),
    ],
)
def test_all_ranks_take_the_plan_that_fits_the_smallest_budget(small, preset, layout):
    succeed(on_ranks(2, choosing_alike, small(preset, 2), ParallelConfig(**layout)))


def offloading_alike(config_file, layout):
    def make(**changes):
        settings = replace(resolve(str(config_file)), parallel=layout, lora=LoraConfig(rank=2), **changes)
        config, open_recipe = plan(settings)
        return Trainer(config, open_recipe())

    with pytest.MonkeyPatch.context() as patch:
        host, plain, trainer = with_a_host(patch), make(), make(memory_budget=100)
        assert trainer.step() == plain.step()
        blocks = len(trainer.parts.blocks)
        assert [with_plan(trainer, (blocks, blocks)).step() for _ in range(2)] == [plain.step() for _ in range(2)]
        assert host.log and trainer._offloader._spare


@pytest.mark.slow
def test_ranks_that_share_a_clip_stream_their_weights_and_inputs(small):
    succeed(on_ranks(2, offloading_alike, small("wan-tiny", 2), ParallelConfig(sequence=2)))
