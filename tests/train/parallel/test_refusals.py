import shlex
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.train.parallel.ranks import command
from twinops.cli.options import SIZES
from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.train import ParallelConfig, resolve
from twinops.train.parallel.layout import FLAGS, Layout, fit_layout, min_world_size

sizes = st.integers(1, 8)
layouts = st.builds(ParallelConfig, replicate=st.none() | sizes, shard=st.none() | sizes, sequence=sizes, tensor=sizes)
KEYS = {flag: f"parallel.{key}" for key, flag in FLAGS.items()} | {"--batch-size": "batch_size"}


@settings(max_examples=300)
@given(st.sampled_from(["lm-tiny", "wan-1.3b", "vae-tiny"]), layouts, st.integers(1, 24), st.integers(1, 9))
def test_every_way_out_that_is_named_works(preset, layout, world, batch):
    try:
        found = Layout.of(replace(resolve(preset), parallel=layout, batch_size=batch), world)
    except UsageError as error:
        for way in str(error).partition("This would work: ")[2].split(", or "):
            words = shlex.split(way)
            flags = {KEYS[flag]: int(size) for flag, size in zip(words[::2], words[1::2], strict=True)}
            assert flags.keys() & set(SIZES)
            assert Layout.of(settings_from(preset, {"batch_size": batch} | flags, [], None), world).world == world
    else:
        assert found.world == world and batch % found.data_groups == 0 and world % min_world_size(layout) == 0


@pytest.mark.parametrize(("world", "shard", "sequence"), [(8, 8, 4), (4, 4, 4), (6, 6, 6), (16, 8, 8), (1, None, 1)])
def test_a_resumed_run_gets_the_nearest_layout(world, shard, sequence):
    config = replace(resolve("wan-14b"), batch_size=2, parallel=ParallelConfig(shard=8, sequence=4))
    assert fit_layout(config, world) == ParallelConfig(shard=shard, sequence=sequence)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicate 2 --shard 2", "--replicate 2 x --shard 2 does not multiply to the 3 ranks that were started"),
        (
            "",
            "a batch of 4 does not divide among 3 data-parallel groups. This would work: --replicate 3 --batch-size 6",
        ),
        ("--set parallel.shrad=2", "did you mean parallel.shard?"),
    ],
)
def test_a_refusal_is_told_once_and_leaves_nothing(config_file, tmp_path, flags, message):
    ends = command(3, "train", config_file, "--out", "run", *flags.split())
    assert [one.status for one in ends] == [2] * 3 and message in ends[0].err and ends[0].err.count("\n") == 1
    assert not (ends[1].err or ends[2].err or (tmp_path / "run").exists())


def test_one_process_refuses_a_layout_and_a_broken_environment(twinops, config_file, monkeypatch):
    assert "torchrun starts more" in twinops("train", config_file, "--shard", 2).err
    assert "this model has no tensor parallelism" in twinops("train", config_file, "--tensor-parallel", 2).err
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.delenv("RANK", raising=False)
    assert "RANK is not set: start it with torchrun" in twinops("train", config_file).err


def test_a_command_for_one_rank_is_left_out_only_under_torchrun(twinops, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    assert "torch" in twinops("doctor").out
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert twinops("doctor").out == ""
