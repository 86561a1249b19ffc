"""A new video family costs a transformer with its row, and a family with its row."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from twinops import models
from twinops.models.video import VIDEO_MODELS, VideoModel
from twinops.train import resolve, train
from twinops.train.video.families import FAMILIES
from twinops.train.video.families.wan import Wan
from twinops.train.video.media import read_clip

ROOT = Path(__file__).parents[3]


class OtherConfig(models.WanConfig):
    family = "other"
    class_name = "OtherTransformer3DModel"


class OtherTransformer(models.WanTransformer):
    pass


class Other(Wan):
    config_type = OtherConfig


def test_both_tables_have_each_family_under_its_name():
    configs = {name: row.config_type for name, row in VIDEO_MODELS.items()}
    assert {name: family.config_type for name, family in FAMILIES.items()} == configs
    assert [config.family for config in configs.values()] == list(configs)


def test_a_new_family_trains_exports_loads_and_samples(twinops, monkeypatch, tmp_path):
    monkeypatch.setitem(VIDEO_MODELS, "other", VideoModel(OtherConfig, OtherTransformer, "AutoencoderKLOther"))
    monkeypatch.setitem(FAMILIES, "other", Other())
    tiny = resolve("wan-tiny")
    config = replace(
        tiny,
        family="other",
        model=OtherConfig(num_attention_heads=2, attention_head_dim=8, ffn_dim=16, freq_dim=8, num_layers=1),
        data=replace(tiny.data, frames=5, height=12, width=12),
        validation=replace(tiny.validation, every=0),
        logging=replace(tiny.logging, tensorboard=False),
        steps=1,
        ops="reference",
        device="cpu",
    )
    run, exported, clip = tmp_path / "run", tmp_path / "exported", tmp_path / "clip.mp4"
    train(config, run)
    assert twinops("export", "--model", run, "--out", exported).status == 0
    assert type(models.load(exported)) is OtherTransformer
    assert twinops("generate", "--model", exported, "--prompt", "a circle", "--steps", 2, "--out", clip).status == 0
    assert read_clip(clip, config.data.sizes, config.data.fps).shape == (5, 12, 12, 3)


@pytest.mark.parametrize("folder", ["parallel", "optim"])
def test_what_every_recipe_uses_imports_no_model(folder):
    specific = tuple(f"twinops.{top}.{kind}" for top in ("models", "train") for kind in ("language", "video"))
    imports = [
        (path.name, node.module)
        for path in (ROOT / "train" / folder).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.ImportFrom)
    ]
    assert imports
    assert [
        (name, module) for name, module in imports if module.startswith(specific) or module == "twinops.models"
    ] == []
