import json
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Annotated

import pytest
import torch

from twinops.errors import UsageError
from twinops.train import Batch, LoggingConfig, LoopConfig, Objective, OptimizerConfig, Parts, Recipe, run_recipe
from twinops.train.checkpoint.resume import allowed_changes
from twinops.train.presets import PRESETS
from twinops.train.settings import Mark, flatten, to_table

LOOP = {"steps", "micro_batch_size", "ops", "device", "compile", "activation_checkpointing", "keep_attention"}
LOOP |= {"memory_budget", "precision"}
LOOP |= {"recompute_ops", "max_skipped_in_a_row", "checkpoint", "validation", "guard", "logging", "parallel"}
DATA = {"data.path", "data.format", "data.check_encoders"}
TEXT = {"data.path", "data.sources", "data.validation_sets", "data.tokenizer", "data.format", "data.text_column"}
DISTILL = {"distill.teacher", "distill.critic", "distill.trajectories"}
MAY_CHANGE = {
    "lm-tiny": LOOP | TEXT | {"sample", "cuda_graphs", "keep_scans"},
    "wan-tiny": LOOP | DATA | DISTILL | {"sample", "start_from", "encoders", "tile_vae", "frozen_weights"},
    "vae-tiny": LOOP | DATA,
}


def stored(config, without=None):
    table = json.loads(json.dumps(to_table(config)))
    if without:
        *sections, name = without.split(".")
        del reduce(dict.get, sections, table)[name]
    return table


@pytest.mark.parametrize("preset", MAY_CHANGE)
def test_exactly_the_documented_settings_may_change(preset):
    config = PRESETS[preset]
    for key in flatten(to_table(config)):
        *sections, name = key.split(".")
        reduce(dict.get, sections, table := stored(config))[name] = -7
        if {key, *sections} & MAY_CHANGE[preset]:
            (line,) = allowed_changes(table, config)
            assert line.startswith(f"{key} from -7 to ")
        else:
            with pytest.raises(UsageError, match=f"cannot change {key} from -7 to "):
                allowed_changes(table, config)


def test_steps_may_only_grow():
    (line,) = allowed_changes(stored(LoopConfig(steps=5)), LoopConfig(steps=6))
    assert line == "steps from 5 to 6, which stretches the learning-rate schedule"
    with pytest.raises(UsageError, match="cannot change steps from 5 to 4"):
        allowed_changes(stored(LoopConfig(steps=5)), LoopConfig(steps=4))


@pytest.mark.parametrize(
    ("preset", "key"),
    [
        ("lm-tiny", "seed"),
        ("lm-tiny", "guard"),
        ("lm-tiny", "optimizer.momentum"),
        ("lm-tiny", "model.conv_size"),
        ("wan-tiny", "lora"),
        ("hunyuan-tiny", "model.rope_theta"),
    ],
)
def test_a_missing_key_counts_as_its_default(preset, key):
    assert allowed_changes(stored(PRESETS[preset], without=key), PRESETS[preset]) == []


def test_a_missing_key_within_a_list_of_tables_counts_as_its_default():
    table = stored(config := PRESETS["lm-tiny"])
    del table["model"]["attn"][0]["rope_theta"]
    assert allowed_changes(table, config) == []


def test_a_missing_key_takes_the_default_of_its_section_over_that_of_its_class():
    with pytest.raises(UsageError, match=r"cannot change data\.frames from 17 to 5"):
        allowed_changes(stored(PRESETS["vae-tiny"], without="data.frames"), PRESETS["vae-tiny"])


@dataclass(frozen=True, kw_only=True)
class Noise:
    std: float = 0.5


@dataclass(frozen=True, kw_only=True)
class LaterNoise(Noise):
    clip: tuple[float, float] = (-1.0, 1.0)


@dataclass(frozen=True, kw_only=True)
class Mine(LoopConfig):
    steps: int = 2
    noise: Noise = field(default_factory=Noise)


@dataclass(frozen=True, kw_only=True)
class Later(Mine):
    noise: LaterNoise = field(default_factory=LaterNoise)
    dropout: float = 0.1
    workers: "Annotated[int, Mark.MAY_CHANGE]" = 1
    patience: Annotated[int, Mark.MAY_GROW] = 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dropout": 0.2}, "dropout from 0.1 to 0.2"),
        ({"noise": LaterNoise(clip=(0.0, 1.0))}, "noise.clip from [-1.0, 1.0] to [0.0, 1.0]"),
        ({"patience": 2}, "patience from 3 to 2"),
    ],
)
def test_a_new_field_may_not_leave_its_default(changes, message):
    with pytest.raises(UsageError) as raised:
        allowed_changes(stored(Mine()), Later(**changes))
    assert f"cannot change {message}:" in str(raised.value)


def test_a_new_field_says_that_it_may_change():
    assert allowed_changes(stored(Mine()), Later(workers=2, patience=4)) == [
        "workers from 1 to 2",
        "patience from 3 to 4",
    ]


class Regression(Recipe):
    fingerprint = "ones"

    def build(self, ops, device, *, resuming):
        self.model = torch.nn.Linear(2, 1)
        return Parts([Objective("model", self.model, OptimizerConfig())], saved={"model": self.model})

    def batch(self, step, samples):
        return Batch({"x": torch.ones(len(samples), 2)}, weight=len(samples), tokens=len(samples))

    def loss(self, objective, tensors):
        return self.model(tensors["x"]).square().sum()


def test_a_users_run_resumes_after_its_config_has_gained_fields(tmp_path, capsys):
    quick = {"batch_size": 1, "device": "cpu", "ops": "reference", "logging": LoggingConfig(tensorboard=False)}
    run_recipe(Mine(**quick), Regression, tmp_path)
    later = Later(steps=3, **quick)
    with pytest.raises(UsageError, match="cannot change dropout"):
        run_recipe(replace(later, dropout=0.0), Regression, tmp_path, resume=True)
    assert run_recipe(later, Regression, tmp_path, resume=True).steps_done == 3
    assert "resuming after step 2" in capsys.readouterr().out
    assert json.loads((tmp_path / "run.json").read_text())["config"] == stored(later)
