import shutil
from dataclasses import replace
from functools import partial
from itertools import accumulate, product
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.testing import assert_close

from tests.train.parallel import plants
from tests.train.parallel.ranks import DEVICES, command, on_ranks, succeed
from tests.train.video.helpers import metrics, settings
from twinops import models
from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.models.weights import Box, StoredTensor, open_tensors
from twinops.train import ParallelConfig, Trainer, resolve
from twinops.train.checkpoint.checkpoints import Checkpoint, save_checkpoint
from twinops.train.launch import plan
from twinops.train.parallel.layout import FLAGS
from twinops.train.parallel.parallelize import Materializer
from twinops.train.parallel.shards import count_shards, local

CONSTANT = settings("optimizer.final_lr_share=1", "optimizer.warmup_share=0")


def tensors(run, step, name):
    return {key: x.read() for key, x in open_tensors(Path(run, f"checkpoints/step-{step:08d}"), name).items()}


def everything(run, step):
    names = {path.stem for path in Path(run, f"checkpoints/step-{step:08d}").iterdir() if path.suffix != ".json"}
    return {name: tensors(run, step, name) for name in names}


def assert_same_metrics(run, other, bound):
    for ours, theirs in zip(metrics(Path(run)), metrics(Path(other)), strict=True):
        assert ours == pytest.approx(theirs, rel=bound)


@pytest.mark.parametrize("device", DEVICES)
def test_a_run_moves_between_world_sizes_and_follows_one_process(twinops, config_file, device):
    on = partial(command, device=device)
    start = ["train", config_file, "--batch-size", 12, "--validate-every", 2, *CONSTANT]
    succeed(on(1, *start, "--out", "alone", "--steps", 10))
    succeed(on(1, *start, "--out", "run", "--steps", 2))
    again = ["train", "--out", "run", "--resume", "--steps"]
    succeed(on(4, *again, 4, "--replicate", 2, "--shard", 2))
    assert "changed parallel.shard from 2 to 3" in succeed(on(3, *again, 6))
    out = succeed(on(2, *again, 8, "--sequence-parallel", 2, "--shard", 2, "--set", "sample.tokens=5"))
    assert "sample:" in out and twinops("generate", "--model", "run", "--prompt", "ab", "--tokens", 2).status == 0
    Path("bare.toml").write_text(config_file.read_text().partition("model =")[0])
    assert "they agree" in succeed(on(2, "compare", "bare.toml", "--model", "run", "--shard", 2, "--steps", 1))
    succeed(on(1, *again, 10))
    assert_same_metrics("run", "alone", 1e-5)
    assert_close(everything("run", 10), everything("alone", 10), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "first", "second"),
    [
        ("lm-tiny", "--optimizer muon", "--shard 4"),
        ("wan-dmd-tiny", "--optimizer muon --shard 2 --tensor-parallel 2", "--sequence-parallel 2"),
        ("wan-dmd-tiny", "--lora-rank 3 --sequence-parallel 4 --shard 4", "--tensor-parallel 2 --shard 2"),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_another_layout_resumes_with_all_of_the_state(small, preset, first, second, device):
    start = ["train", small(preset, 2), "--checkpoint-every", 2, "--steps", 4, *CONSTANT, *first.split()]
    succeed(command(4, *start, "--out", "unbroken", device=device))
    for run in ("same", "other"):
        shutil.copytree("unbroken", run)
        shutil.rmtree(f"{run}/checkpoints/step-00000004")
    succeed(command(4, "train", "--out", "same", "--resume", device=device))
    assert_close(everything("same", 4), everything("unbroken", 4), atol=0, rtol=0)
    succeed(on_ranks(4, save_again, second, device=device))
    assert_close(everything("again", 2), everything("unbroken", 2), atol=0, rtol=0)


def save_again(flags):
    words, keys = flags.split(), {flag: f"parallel.{key}" for key, flag in FLAGS.items()}
    layout = {keys[flag]: int(size) for flag, size in zip(words[::2], words[1::2], strict=True)}
    config, open_recipe = plan(settings_from(None, layout, [], Path("other")), Path("other"))
    trainer = Trainer(config, open_recipe(), resuming=True)
    Checkpoint.open(Path("other/checkpoints/step-00000002")).restore(trainer)
    save_checkpoint(trainer, Path("again/checkpoints"))
    stepped = trainer.step().scalars
    assert stepped["loss"] == pytest.approx(metrics(Path("unbroken"))[2]["loss"], rel=1e-5)


@pytest.mark.slow
def test_a_sharded_run_previews_exports_and_starts_another(twinops, small):
    words = ["train", small("wan-tiny", 2), "--steps", 3, "--validate-every", 3, "--snapshot-every", 3]
    words += settings("ema.decay=0.5", "sample.ema=true")
    assert twinops(*words, "--out", "alone").status == 0
    succeed(command(4, *words, "--out", "run", "--shard", 2, "--tensor-parallel", 2))
    assert Path("run/clips/step-00000003-0.mp4").is_file()
    assert {path.suffix for path in Path("run/checkpoints").rglob("*") if path.is_file()} == {".json", ".safetensors"}
    for weights in ("ema", "plain"):
        for run in ("run/snapshots/step-00000003", "alone"):
            assert twinops("export", "--model", run, "--out", f"{run[:3]}-{weights}", "--weights", weights).status == 0
        assert_close(*(models.load(f"{run}-{weights}").state_dict() for run in ("run", "alo")), atol=2e-4, rtol=0)
    Path("bare.toml").write_text(words[1].read_text().rpartition("\n")[0])
    lora = ["--model", "run", "--set", "lora.rank=2", "--shard", 3, "--sequence-parallel", 3]
    assert "they agree" in succeed(command(3, "compare", "bare.toml", *lora))


def holding_little(config_file):
    made, held, take = [], [], Materializer.load

    def measuring(self, name, whole):
        held.append(
            sum(x.numel() for x in made if x.ndim == 2 and not x.is_meta and x.stride(0) and count_shards(x) == 1)
        )
        take(self, name, whole)

    Materializer.load = measuring
    register_module_parameter_registration_hook(lambda _, __, x: made.append(x))
    config, open_recipe = plan(replace(resolve(str(config_file)), parallel=ParallelConfig(shard=2)))
    recipe = Trainer(config, open_recipe()).recipe
    for model in (recipe.model, recipe.critic, recipe.teacher):
        matrices = [x for x in model.parameters() if x.ndim == 2]
        assert 2 * sum(local(x).numel() for x in matrices) == (whole := sum(x.numel() for x in matrices))
    assert 0 < max(held) < whole / 4


def test_no_rank_holds_a_whole_model_or_teacher(small):
    succeed(on_ranks(2, holding_little, small("wan-dmd-tiny", 2)))


@pytest.mark.parametrize(
    ("deed", "message"), [(plants.die, "has lost another rank"), (plants.fill_the_disk, "No space")]
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_rank_that_fails_inside_a_checkpoint_costs_only_that_one(config_file, deed, message, device):
    plant = partial(plants.before, "twinops.train.parallel.shards.save_file", 4, 1, deed)
    ends = command(2, "train", config_file, "--shard", 2, "--out", "run", plant=plant, device=device)
    assert ends[0].status == 1 and message in ends[0].err, ends
    assert [path.name for path in Path("run/checkpoints").glob("step-*")] == ["step-00000002"]
    succeed(command(1, "train", "--out", "run", "--resume", device=device))
    succeed(command(1, "train", config_file, "--out", "alone", device=device))
    assert_same_metrics("run", "alone", 1e-5)


@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), max_size=3), st.randoms())
def test_any_box_is_read_from_any_grid_of_shards(cuts, draws):
    whole = torch.arange(torch.Size(map(sum, cuts)).numel()).view([sum(along) for along in cuts])
    cells = product(*(zip(accumulate(along, initial=0), along, strict=False) for along in cuts))
    boxes = [Box(tuple(at for at, _ in cell), tuple(size for _, size in cell)) for cell in cells]
    stored = StoredTensor(whole.dtype, {box: whole[box.slices] for box in boxes})
    offsets = tuple(draws.randint(0, length) for length in whole.shape)
    wanted = Box(offsets, tuple(draws.randint(0, length - at) for length, at in zip(whole.shape, offsets, strict=True)))
    assert stored.is_whole and stored.read().equal(whole) and stored.read(wanted).equal(whole[wanted.slices])
    if len(boxes) > 1:
        del stored.boxes[boxes[0]]
        assert not stored.is_whole


@pytest.mark.parametrize(
    "header", ["{", '{"x": {"saved_offsets": [-1]}}', '{"x": {"saved_offsets": [99999999999]}}', "[]"]
)
def test_a_shard_with_a_wrong_header_is_named(header):
    Path("model").mkdir()
    save_file({"x": torch.ones(2)}, "model/shard-1.safetensors", {"DCP_SHARDING_INFO": header})
    with pytest.raises(UsageError, match="is damaged"):
        open_tensors(Path(), "model")
