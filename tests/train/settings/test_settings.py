import json
import pickle
from dataclasses import FrozenInstanceError, asdict, dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twinops.errors import UsageError
from twinops.models import AttentionConfig, GatedDeltaNetConfig, HunyuanConfig, VideoAttention, WanConfig
from twinops.models.language import LANGUAGE_MODELS, LanguageConfig
from twinops.train import LoopConfig, OptimizerConfig, TextConfig, TrainConfig, VideoConfig, resolve
from twinops.train.checkpoint.resume import allowed_changes
from twinops.train.presets import PRESETS
from twinops.train.settings import flatten, nest, override, parse_assignment, to_table, to_toml

KEYS = [
    (name, key)
    for name in ("lm-tiny", "wan-tiny", "hunyuan-tiny", "vae-tiny")
    for key in flatten(to_table(PRESETS[name]))
]


def assigned(config, *assignments):
    return override(config, nest(dict(map(parse_assignment, assignments))))


@pytest.mark.parametrize("preset", PRESETS)
def test_a_config_is_a_frozen_dataclass(preset):
    config = PRESETS[preset]
    for copy in (replace(config), pickle.loads(pickle.dumps(config)), override(config, to_table(config))):
        assert copy == config and hash(copy) == hash(config)
    assert list(asdict(config)) == [one.name for one in fields(config)] == list(to_table(config))
    with pytest.raises(FrozenInstanceError):
        config.steps = 1


@pytest.mark.parametrize(
    ("preset", "key", "text", "value"),
    [
        ("lm-tiny", "optimizer.lr", "1", 1.0),
        ("lm-tiny", "optimizer.lr", ".5", 0.5),
        ("lm-tiny", "optimizer.betas", '["0.5", 0]', (0.5, 0.0)),
        ("lm-tiny", "steps", "1_000", 1000),
        ("lm-tiny", "compile", "True", True),
        ("lm-tiny", "compile", "None", None),
        ("lm-tiny", "sample.prompt", "12", "12"),
        ("lm-tiny", "sample.prompt", "none", "none"),
        ("lm-tiny", "sample.prompt", '"a\\n"', "a\n"),
        ("lm-tiny", "data.path", "2024", Path("2024").absolute()),
        ("lm-tiny", "model.attn", "{ window_size = 8 }", (AttentionConfig((1,), 2, window_size=8),)),
        ("wan-tiny", "lora.targets", "to_v", ("to_v",)),
        ("wan-tiny", "distill.timesteps", "1000", (1000.0,)),
        ("wan-tiny", "attention.window", "[[1, 1, 1], [3, 3, 3]]", ((1, 1, 1), (3, 3, 3))),
    ],
)
def test_text_is_parsed_by_the_type_of_its_key(preset, key, text, value):
    found = assigned(PRESETS[preset], f"{key}={text}")
    for name in key.split("."):
        found = getattr(found, name)
    assert repr(found) == repr(value)


@pytest.mark.parametrize(
    ("preset", "assignment", "message"),
    [
        ("lm-tiny", "steps=true", "steps must be a whole number, not True"),
        ("lm-tiny", "steps=1e3", "steps must be a whole number, not 1000.0"),
        ("lm-tiny", "compile=1", "compile must be true or false, not 1"),
        ("lm-tiny", "optimizer.lr=nan", "optimizer.lr must be a finite number, at least 0, not nan"),
        ("lm-tiny", "optimizer.betas=[0.5]", "optimizer.betas must be a list of 2 values, each a number, not [0.5]"),
        ("lm-tiny", "guard.policy=retry", "guard.policy must be stop, skip or pin, not 'retry'"),
        ("lm-tiny", "device=cuda:01", "device must be auto, cpu, cuda or cuda:N, not 'cuda:01'"),
        ("lm-tiny", "optimizer=muon", "optimizer is a section: set a key in it, such as optimizer.name"),
        ("lm-tiny", "top_p=1", "unknown key 'top_p' (did you mean sample.top_k?)"),
        ("lm-tiny", "model.head_dim=0", "model.head_dim must be a whole number from 1 to 16777216, not 0"),
        ("lm-tiny", "model.attn.o_bias=1", "model.attn.o_bias must be true or false, not 1"),
        ("lm-tiny", "model.attn.layers=[3]", "model.attn.layers must be from 0 to 2, not 3"),
        ("lm-tiny", "model.pad_token_id=257", "model.pad_token_id must be below vocab_size (257), not 257"),
        ("lm-tiny", "model.model_type=llama", "unknown model.model_type 'llama'; choose from gated_deltanet"),
        ("wan-tiny", "model.in_channels=0", "model.in_channels must be a whole number from 1 to 16777216, not 0"),
        ("wan-tiny", "model.freq_dim=7", "model.freq_dim must be an even number from 2 to 16777216, not 7"),
        ("wan-tiny", "attention.sparsity=2", "attention.sparsity must be from 0 to 1, not 2.0"),
        (
            "wan-tiny",
            "distill.teacher=a\tb",
            "distill.teacher is 'a\\tb': put a path with backslashes in single quotes",
        ),
        ("vae-tiny", "start_from=", "start_from must be a folder or a name, not ''"),
    ],
)
def test_an_error_names_the_dotted_key_and_the_value(preset, assignment, message):
    with pytest.raises(UsageError) as raised:
        assigned(PRESETS[preset], assignment)
    assert str(raised.value).startswith(message)


@settings(max_examples=300)
@given(
    st.sampled_from(KEYS),
    st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5), st.lists, max_leaves=4),
)
def test_any_value_is_refused_in_one_line_or_survives_being_stored(place, value):
    preset, key = place
    try:
        config = override(PRESETS[preset], nest({key: value}))
    except UsageError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert override(PRESETS[preset], to_table(config)) == config


@pytest.mark.parametrize(
    ("config_type", "name", "value"),
    [
        (LoopConfig, "steps", 1e3),
        (LoopConfig, "seed", 2**63 - 1),
        (LoopConfig, "batch_size", np.int64(4)),
        (OptimizerConfig, "lr", np.float32(0.5)),
        (OptimizerConfig, "betas", [0.5, 0]),
        (TextConfig, "path", "corpus"),
        (VideoConfig, "start_from", Path("run")),
        (GatedDeltaNetConfig, "expand_v", 1),
    ],
)
def test_a_value_from_python_keeps_its_value(config_type, name, value):
    assert getattr(config_type(**{name: value}), name) == value


@pytest.mark.parametrize("value", ["1", float("nan"), float("inf"), -1, None])
@pytest.mark.parametrize(
    ("config_type", "key"),
    [
        (LoopConfig, "steps"),
        (OptimizerConfig, "optimizer.lr"),
        (GatedDeltaNetConfig, "norm_eps"),
        (WanConfig, "in_channels"),
        (HunyuanConfig, "num_layers"),
        (VideoAttention, "attention.sparsity"),
    ],
)
def test_a_constructor_refuses_what_is_no_number_in_range(config_type, key, value):
    with pytest.raises(UsageError, match=f"^{key} must be .*, not {value!r}$"):
        config_type(**{key.rpartition(".")[2]: value})


@pytest.mark.parametrize(("config_type", "key"), [(GatedDeltaNetConfig, "norm_eps"), (WanConfig, "in_channels")])
def test_a_models_config_takes_no_flag_for_a_number(config_type, key):
    with pytest.raises(UsageError, match=f"^{key} must be .*, not True$"):
        config_type(**{key: True})


def test_false_from_python_turns_a_number_off_and_reads_back():
    base = PRESETS["lm-tiny"]
    config = replace(
        base,
        optimizer=replace(base.optimizer, clip_norm=False),
        guard=replace(base.guard, spike_factor=False),
        checkpoint=replace(base.checkpoint, every=False),
    )
    assert (config.optimizer.clip_norm, config.guard.spike_factor, config.checkpoint.every) == (0, 0, 0)
    assert override(TrainConfig(), json.loads(json.dumps(to_table(config)))) == config


def test_a_users_subclass_keeps_the_constraints_and_may_hold_anything():
    @dataclass(frozen=True)
    class Mine(LoopConfig):
        helper: "NotImported" = None  # noqa: F821
        width: int = None
        steps: int = 7

    config = Mine(helper=print, seed=3)
    assert (config.helper, config.width, config.steps) == (print, None, 7)
    assert cloudpickle.loads(cloudpickle.dumps(config)) == config
    with pytest.raises(UsageError, match="steps must be"):
        replace(config, steps=0)


def test_a_users_subclass_takes_overrides():
    mine = make_dataclass("Mine", [("sizes", tuple[int, ...], field(default=()))], bases=(LoopConfig,), frozen=True)
    assert assigned(mine(), "sizes=[1, 2]", "optimizer.lr=1") == mine((1, 2), optimizer=OptimizerConfig(lr=1))


@dataclass(frozen=True)
class OtherConfig(LanguageConfig):
    model_type = "other"

    hidden_size: int = 8
    state_size: int = 4

    def __post_init__(self):
        """It is never built, so it needs none of the fields that its base checks."""


@pytest.fixture
def other_model(monkeypatch):
    monkeypatch.setitem(LANGUAGE_MODELS, "other", SimpleNamespace(config_type=OtherConfig))


@pytest.mark.usefixtures("other_model")
def test_model_type_chooses_the_models_config(tmp_path):
    config = assigned(PRESETS["lm-tiny"], "model.state_size=6", "model.model_type=other")
    assert config.model == OtherConfig(hidden_size=96, state_size=6)
    assert assigned(config, "model.hidden_size=2").model == OtherConfig(2, 6)
    assert assigned(config, "model.Model_Type=other") == config
    with pytest.raises(UsageError, match=r"unknown key 'model\.num_heads'"):
        assigned(config, "model.num_heads=2")

    table = to_table(config)
    assert table["model"] == {"model_type": "other", "hidden_size": 96, "state_size": 6}
    (tmp_path / "config.toml").write_text(to_toml(table))
    assert override(TrainConfig(), table) == resolve(str(tmp_path / "config.toml")) == config
    assert allowed_changes(table, config) == []
    with pytest.raises(UsageError, match=r"cannot change .*model\.model_type"):
        allowed_changes(to_table(PRESETS["lm-tiny"]), config)


def test_gated_deltanets_table_has_no_model_type():
    config = PRESETS["lm-tiny"]
    assert "model_type" not in to_table(config)["model"]
    assert assigned(config, "model.model_type=gated_deltanet") == config


@pytest.mark.parametrize("number", [1e4, np.int64(10_000)])
def test_a_whole_number_from_python_is_stored_so_that_it_reads_back(number):
    config = replace(PRESETS["lm-tiny"], steps=number, compile=0)
    assert (type(config.steps), config.compile) == (int, False)
    assert override(TrainConfig(), json.loads(json.dumps(to_table(config)))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"compile": "false"}, "compile must be true or false, not 'false'"),
        ({"activation_checkpointing": "false"}, "activation_checkpointing must be true or false"),
        ({"optimizer": {"lr": 1e-3}}, "optimizer is a section"),
        ({"ops": {"rotary": "fast"}}, "ops must be text"),
    ],
)
def test_a_wrong_type_from_python_is_refused_by_name(changes, message):
    with pytest.raises(UsageError, match=message):
        replace(PRESETS["lm-tiny"], **changes)
