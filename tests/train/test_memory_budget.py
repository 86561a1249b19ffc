"""`memory_budget` chooses what blocks keep: within the budget, as much as fits, and with the same results."""

import json
import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.test_graphs import on_gpu  # noqa: F401
from tests.train.test_recomputing import partitioned  # noqa: F401
from tests.train.video.test_recipes import DMD, gradients
from tests.train.video.test_recipes import trainer_for as video_trainer
from twinops.cli.settings import settings_from
from twinops.errors import UsageError
from twinops.train import LanguageModelRecipe, Trainer, resolve
from twinops.train.step import budget
from twinops.train.step.budget import GIB, LiveBytes, bytes_of, plans_for

CPU = torch.device("cpu")
LARGER = "data.frames=9", "data.width=32"  # so that activations outweigh gradients


def language_trainer(config, **changes):
    config = replace(config, **changes)
    return Trainer(config, LanguageModelRecipe(config))


def between(make, share):
    """Return the GiB that lie this share of the way from the leanest plan to the fastest."""
    (trainer := make(memory_budget=100)).accumulate_gradients()
    least, most = trainer._planner._peaks[0], trainer._planner.peak
    assert least < most and set(trainer._planner.plan) == {4}
    return (least + share * (most - least)) / GIB


def real_peak(trainer):
    """Return the bytes of a whole step's tensors, once the optimizer has its state."""
    trainer.step()
    state = [x for one in trainer.optimizers for x in one.state().values() if x.ndim]
    with LiveBytes(CPU) as live:
        trainer.accumulate_gradients()
    return live.peak + bytes_of([*trainer.recipe.model.parameters(), *state], CPU)


def test_live_bytes_follow_storages_and_not_views():
    before = torch.ones(100)
    with LiveBytes(CPU) as live:
        view = (before.add_(1)[:50] + 1)[:2]
        assert live.now == 200
        kept = view.double()
        del view
    assert (live.now, live.peak) == (kept.nbytes, 216)


@given(st.integers(1, 70))
def test_each_plan_keeps_one_thing_more_and_compiles_at_most_two_graphs(blocks):
    plans = plans_for(blocks)
    assert list(map(sum, plans)) == list(range(4 * blocks + 1))
    assert all(max(one) - min(one) <= 1 for one in plans)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    ("micro_batch_size", "optimizer"), [(4, "adamw"), pytest.param(2, "muon", marks=pytest.mark.slow)]
)
def test_a_step_takes_what_the_plan_says_and_no_more_than_the_budget(config, micro_batch_size, optimizer):
    config = replace(config, model=replace(config.model, num_hidden_layers=4), ops="fast")
    config = replace(config, micro_batch_size=micro_batch_size, optimizer=replace(config.optimizer, name=optimizer))
    make, plans = partial(language_trainer, config), set()
    for gib in between(make, torch.tensor([0, 0.3, 0.7], dtype=torch.float64)).tolist():
        peak = real_peak(trainer := make(memory_budget=gib))
        planner = trainer._planner
        assert 0.95 * planner.peak <= peak <= 1.01 * planner.peak and planner.peak <= planner.budget
        plans.add(planner.plan)
    assert len(plans) == 3


@pytest.mark.parametrize(
    ("preset", "assignments"),
    [
        ("wan-tiny", ()),
        pytest.param(
            "wan-dmd-tiny", (*DMD, "lora.rank=2", "batch_size=2", "micro_batch_size=1"), marks=pytest.mark.slow
        ),
        *(pytest.param(one, (), marks=pytest.mark.slow) for one in ("hunyuan-tiny", "wan22-experts-tiny")),
        pytest.param(
            "wan-self-forcing-tiny", ("model.num_layers=1", "distill.student_every=1"), marks=pytest.mark.slow
        ),
    ],
)
def test_a_video_models_gradients_are_the_same_under_every_plan(preset, assignments):
    expected = gradients(video_trainer(preset, *assignments))
    trainer = video_trainer(preset, *assignments, "memory_budget=100")
    assert all(map(torch.equal, gradients(trainer), expected))
    blocks = len(trainer.parts.blocks)
    for trainer._planner.plan in plans_for(blocks)[blocks // 2 :: blocks]:
        assert all(map(torch.equal, gradients(trainer), expected))


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled", "partitioned")
@pytest.mark.parametrize("preset", ["lm-tiny", "wan-tiny"])
def test_compiled_blocks_are_checked_before_the_memory_fills(config, preset, monkeypatch):
    def make(**changes):
        if preset == "lm-tiny":
            return language_trainer(config, model=replace(config.model, attn=None), ops="fast", **changes)
        return video_trainer(preset, *LARGER, "ops=fast", *(f"{key}={json.dumps(x)}" for key, x in changes.items()))

    expected = gradients(make())
    trainer = make(memory_budget=between(make, 0.95), compile=True)
    checked, accumulate = [], trainer._accumulate
    monkeypatch.setattr(
        trainer, "_accumulate", lambda step: checked.append(len(trainer.compile_check.entries)) or accumulate(step)
    )
    torch.testing.assert_close(gradients(trainer), expected, atol=1e-6, rtol=1e-4)
    assert checked == [len(trainer.compile_check.entries)] == [len(set(trainer._planner.plan))] == [2]


@pytest.mark.slow
def test_the_plan_fits_the_largest_clip_so_far():
    def make(*sizes, memory_budget):
        return video_trainer("wan-tiny", *LARGER, *sizes, f"memory_budget={memory_budget}")

    gib = between(make, 0.5)
    trainer = make("data.buckets=[[1,8,8]]", memory_budget=gib)
    plans = [trainer.step() and sum(trainer._planner.plan) for _ in range(8)]
    assert len(trainer._fitted) == 2 and plans == sorted(plans, reverse=True) and 0 < plans[-1] < 12
    assert max(real_peak(trainer) for _ in range(4)) <= 1.01 * gib * GIB


def test_a_run_says_its_plan_and_resumes_under_another(twinops, config_file, config, tmp_path):
    def losses(name):
        return [json.loads(line)["loss"] for line in (tmp_path / name / "metrics.jsonl").read_text().splitlines()]

    train, tight = partial(twinops, "train", config_file), between(partial(language_trainer, config), 0)
    assert "memory:" not in train("--out", tmp_path / "plain").out
    first = train("--out", tmp_path / "run", "--memory-budget", "2GiB", "--audit-every", 2)
    assert re.search(
        r"memory: about \S+ GiB a step, within the budget of 2 GiB.* everything in 2", " ".join(first.out.split())
    )
    for step in sorted((tmp_path / "run/checkpoints").iterdir())[1:]:
        step.rename(tmp_path / step.name)
    second = twinops("train", "--out", tmp_path / "run", "--resume", "--memory-budget", tight)
    assert "resuming after step 4" in second.out and "everything in 2" not in " ".join(second.out.split())
    assert losses("run") == losses("plain")


def test_a_budget_that_nothing_fits_is_refused(config):
    with pytest.raises(UsageError, match=r"is 1e-06 GiB, but a step takes about .* lower --micro-batch-size"):
        language_trainer(config, memory_budget=1e-6).step()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "give a --memory-budget, or lower"), (["--memory-budget", 1], r"give a --memory-budget below 0\.0")],
)
def test_running_out_of_memory_names_the_setting(twinops, config_file, tmp_path, monkeypatch, flags, advice):
    def run_out(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trainer, "_accumulate", run_out)
    result = twinops("train", config_file, "--out", tmp_path / "run", *flags)
    assert result.status == 1 and re.search(f"out of memory: {advice}", result.err)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "lots", "true", ""])
def test_a_budget_must_be_a_size(value):
    with pytest.raises(UsageError, match="memory_budget must be a number of GiB above 0, free or none"):
        settings_from(None, {}, [f"memory_budget={value}"], None)


@pytest.mark.parametrize(
    "key", ["activation_checkpointing=false", "keep_attention=0", "recompute_ops=true", "keep_scans=1"]
)
def test_saying_what_to_keep_takes_the_place_of_the_default_budget(tmp_path, key):
    settings = partial(settings_from, resumed=None, memory_budget="free")
    (file := tmp_path / "run.toml").write_text(f'preset = "gdn-370m"\n{key}')
    assert settings("gdn-370m", {}, []).memory_budget == "free"
    assert settings("gdn-370m", {}, [key]) == settings(str(file), {}, []) == resolve(str(file))
    assert settings(str(file), {"memory_budget": "40"}, []).memory_budget == 40
    with pytest.raises(UsageError, match=f"--memory-budget and {key.partition('=')[0]} both"):
        settings("gdn-370m", {"memory_budget": "40"}, [key])


@pytest.mark.parametrize(("free", "cap", "expected"), [(77.5, 80, 68), (20, 80, 11), (3, 80, 0), (77.5, 24, 17)])
def test_free_memory_includes_the_allocators_cache_and_leaves_a_margin(monkeypatch, free, cap, expected):
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: cap / 80)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 * GIB))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (int(free * GIB), 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 3 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 2 * GIB)
    assert budget.budget_in_bytes("free", torch.device("cuda")) == expected * GIB


def test_a_budget_of_the_whole_card_leaves_a_tenth_for_the_allocator(config, monkeypatch):
    (trainer := language_trainer(config, memory_budget=100)).accumulate_gradients()
    planner, card = trainer._planner, trainer._planner.peak
    monkeypatch.setattr(budget, "gpu_capacity", lambda device: card)
    planner._execution = replace(planner._execution, device=torch.device("cuda"))
    planner.choose()
    assert planner.peak == max(peak for peak in planner._peaks if peak <= 0.9 * card)


@pytest.mark.gpu
def test_the_allocator_stays_near_the_budget(on_gpu):  # noqa: F811
    make = partial(language_trainer, on_gpu, batch_size=256, micro_batch_size=256)
    gib = between(partial(make, compile=False), 0.6)
    trainer = make(memory_budget=gib, cuda_graphs=True)
    assert trainer.step().applied
    held = [*trainer.recipe.model.parameters(), *trainer.optimizers[0].state().values()]
    others = torch.cuda.memory_allocated() - bytes_of(held, trainer.device)
    torch.cuda.reset_peak_memory_stats()
    assert all(trainer.step().applied for _ in range(3)) and trainer.graphs.replays
    peak = (torch.cuda.max_memory_allocated() - others) / GIB
    assert 0.6 * gib < peak < gib + 0.15, trainer._planner.describe()  # a capture has cuBLAS workspaces of its own
    assert budget.budget_in_bytes("free", trainer.device) < torch.cuda.mem_get_info()[1]
