"""A second language model costs a config, a mixer and one row of the table."""

import json

import pytest
import torch
from torch import nn

from twinops import models
from twinops.errors import UsageError
from twinops.models.language import LANGUAGE_MODELS, LanguageModel, build_language_model
from twinops.models.language.mixers import ConvWeight, DeltaRuleMixer
from twinops.models.layers import Linear


class ChannelConfig(models.GatedDeltaNetConfig):
    model_type = "channel_decay"


class ChannelMixer(DeltaRuleMixer):
    """Has one decay for each channel, as KDA does, and hands their mean to the gated delta rule."""

    def __init__(self, config, ops):
        super().__init__(ops, key_heads=config.num_heads, key_size=config.head_dim, value_size=config.head_dim)
        width, channels = config.hidden_size, config.num_heads * config.head_dim
        self.in_proj = Linear(width, 4 * channels, 0.3)
        self.b_proj = Linear(width, config.num_heads, 0.3)
        self.q_conv1d, self.k_conv1d, self.v_conv1d = (ConvWeight(channels, 3, 0.5) for _ in range(3))
        self.o_proj = Linear(channels, width, 0.3)

    def forward(self, x, layout, cache=None):
        q, k, v, f = self.in_proj(x).chunk(4, -1)
        log_decay = -nn.functional.softplus(f).unflatten(-1, (self.key_heads, -1))
        qkv = self.convolve(q, k, v, layout, cache)
        o = self.scan(self._rule, qkv, layout, cache, log_decay=log_decay, beta=self.b_proj(x).sigmoid())
        return self.o_proj(o.reshape(*x.shape[:2], -1))

    def _rule(self, q, k, v, g, beta, **options):
        assert g.shape == k.shape
        return self.ops.gated_delta_rule(q, k, v, g.mean(-1), beta, **options)


class ChannelModel(LanguageModel):
    config_type = ChannelConfig
    mixer_type = ChannelMixer


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setitem(LANGUAGE_MODELS, "channel_decay", ChannelModel)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 8, "intermediate_size": 32}
    config = ChannelConfig.from_dict(sizes | {"vocab_size": 40, "attn": {"layers": [1], "num_heads": 2}})
    return build_language_model(config).double()


def test_each_row_is_under_the_model_type_of_its_config():
    assert [entry.config_type.model_type for entry in LANGUAGE_MODELS.values()] == list(LANGUAGE_MODELS)


def test_a_second_model_saves_loads_and_generates(model, tmp_path):
    models.save(model, tmp_path)
    loaded = models.load(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "channel_decay"
    assert type(loaded) is ChannelModel and loaded.config == model.config
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    ids = [3, 1, 4]
    for _ in range(6):  # without the cache
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert models.generate(loaded, ids[:3], max_new_tokens=6, temperature=0) == ids[3:]


def test_a_second_model_keeps_packed_documents_apart(model):
    ids = torch.randint(40, (2, 7))
    packed = model(ids, cu_seqlens=torch.tensor([0, 3, 7, 14]))
    apart = [model(document[None])[0] for document in ids.flatten().split([3, 4, 7])]
    torch.testing.assert_close(packed.flatten(0, 1), torch.cat(apart))


def test_a_model_without_a_row_is_refused_by_name():
    with pytest.raises(UsageError, match="'channel_decay' is not supported; twinops has gated_deltanet"):
        build_language_model(ChannelConfig())
