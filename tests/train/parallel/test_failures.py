"""A slow rank is waited for, and a rank that fails costs no step where the state can still be saved."""

import time
import tracemalloc
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.train.parallel import plants
from tests.train.parallel.ranks import command, on_ranks, succeed
from tests.train.parallel.test_checkpoints import everything, tensors
from twinops import launcher
from twinops.models.weights import Box
from twinops.train import resolve, train
from twinops.train.parallel import shards
from twinops.train.parallel.ranks import ALONE, Ranks

SLOW = {  # what is slow, on its first call, and on which rank
    "twinops.train.launch.plan": 1,
    "twinops.train.checkpoint.checkpoints.Checkpoint.restore": 1,
    "twinops.train.trainer.Trainer._loss": 1,  # where the gate compiles
    "twinops.train.trainer.Trainer._passes": 0,  # where blocks compile
    "twinops.train.step.batches.Batches._pinned": 1,
    "twinops.parity.Gate.write": 0,
    "twinops.train.reporting.metrics.Metrics.write": 0,
    "twinops.train.reporting.metrics.Metrics.flush_to_disk": 0,
    "twinops.train.parallel.shards.save_file": 1,
}
TIMEOUT = timedelta(seconds=3)


def resume_slowly(config_file):
    config = replace(resolve(str(config_file)), steps=4)
    config = replace(config, parallel=replace(config.parallel, shard=2))
    train(replace(config, steps=2), "run")
    ranks = Ranks.join()
    ranks.timeout = TIMEOUT  # only now, since a start on a busy machine may take longer
    ranks.set_timeout(TIMEOUT)
    for target, rank in SLOW.items():
        plants.before(target, 1, rank, partial(time.sleep, TIMEOUT.seconds + 1))
    assert train(config, "run", resume=True).steps_done == 4


@pytest.mark.slow
def test_a_rank_that_fetches_loads_compiles_reads_logs_or_saves_slowly_is_waited_for(config_file):
    succeed(on_ranks(2, resume_slowly, config_file))


def failing(target, ranks, deed):
    if launcher.rank() in ranks:
        plants.before(target, 4 if "Metrics" not in target else 3, launcher.rank(), deed)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "ranks", "layout", "step"),
    [
        ("reporting.metrics.Metrics.write", [0], "--shard", 3),
        ("trainer.Trainer._passes", [1], "--replicate", 3),
        ("trainer.Trainer._passes", [0, 1], "--replicate", 3),
        ("trainer.Trainer._passes", [0, 1], "--shard", 3),
        ("trainer.Trainer._passes", [1], "--shard", 2),
    ],
)
def test_an_error_saves_unless_ranks_with_shards_are_still_in_the_step(
    twinops, config_file, target, ranks, layout, step
):
    plant = partial(failing, f"twinops.train.{target}", ranks, plants.fail)
    ends = command(2, "train", config_file, layout, 2, "--out", "run", plant=plant)
    said = "".join(one.err for one in ends)
    assert all(one.status == 1 for one in ends) and "a bug of its own" in said
    assert said.count("saved step 3" if step == 3 else "could not be saved") == 1, said
    assert max(Path("run/checkpoints").glob("step-*")).name == f"step-{step:08d}"
    assert twinops("train", "--out", "run", "--resume").status == 0
    assert twinops("train", config_file, "--out", "alone").status == 0
    assert_close(everything("run", 6), everything("alone", 6))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_reads_the_shards(config_file):
    succeed(command(2, "train", config_file, "--shard", 2, "--steps", 1, "--out", "run"))
    ours = tensors("run", 1, "model")
    theirs = {name: torch.zeros_like(x) for name, x in ours.items()}
    dcp.load(theirs, storage_reader=dcp.HuggingFaceStorageReader("run/checkpoints/step-00000001/model"))
    assert_close(theirs, ours, atol=0, rtol=0)


def test_shards_on_the_host_are_written_from_where_they_are(monkeypatch):
    share = {f"w{number}": torch.ones(2**20) for number in range(4)}
    monkeypatch.setattr(shards, "save_file", write := Mock(wraps=shards.save_file))
    tracemalloc.start()  # it sees Python's bytes, and not torch's tensors
    try:
        shards.save_shards(share, Path("model"), ALONE)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    assert [x.data_ptr() for x in write.call_args.args[0].values()] == [x.data_ptr() for x in share.values()]


boxes = st.builds(Box, st.tuples(st.integers(0, 1)), st.tuples(st.integers(0, 2)))


@given(st.lists(st.dictionaries(st.sampled_from("abc"), boxes), min_size=1, max_size=4))
def test_each_shard_is_written_once_by_a_rank_that_holds_it(held):
    written = [(name, held[rank][name]) for rank, names in enumerate(shards.assign_writers(held)) for name in names]
    assert sorted(written) == sorted({item for own in held for item in own.items()})
