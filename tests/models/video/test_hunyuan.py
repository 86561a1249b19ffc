import diffusers
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import assert_near, assert_same_model
from tests.train.video.pipelines import HUNYUAN, HUNYUAN15, hunyuan_transformer, perturbed
from twinops import models
from twinops.models import VideoAttention
from twinops.models.video.folders import build
from twinops.ops import Ops
from twinops.train import resolve


def inputs_for(settings, image=True, lengths=(7, 3)):
    torch.manual_seed(3)
    inputs = {
        "hidden_states": torch.randn(2, settings["in_channels"], 2, 6, 10),
        "timestep": torch.tensor([522.0, 999.0]),
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": (torch.arange(7) < torch.tensor(lengths)[:, None]).long(),
    }
    if "pooled_projection_dim" in settings:
        return inputs | {"pooled_projections": torch.randn(2, 8), "guidance": torch.tensor([1000.0, 2500.0])}
    glyph_mask = (torch.arange(5) < torch.tensor([[0], [4]])).long()
    glyphs = {"encoder_hidden_states_2": torch.randn(2, 5, 8), "encoder_attention_mask_2": glyph_mask}
    return inputs | glyphs | {"image_embeds": torch.randn(2, 3, 8) * image}


@pytest.fixture(scope="module", params=[HUNYUAN, HUNYUAN15], ids=["hunyuan", "hunyuan15"])
def saved(request, tmp_path_factory):
    hunyuan_transformer(request.param).save_pretrained(folder := tmp_path_factory.mktemp("hunyuan"))
    return request.param, folder


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize(
    "ops, attention", [("reference", VideoAttention()), ("fast", VideoAttention(kind="vsa"))], ids=["dense", "vsa"]
)
@pytest.mark.parametrize(
    "settings, image",
    [
        (HUNYUAN, False),
        (HUNYUAN | {"guidance_embeds": False, "patch_size_t": 2, "mlp_ratio": 1.5}, False),
        (HUNYUAN15, False),
        (HUNYUAN15 | {"patch_size": 2}, True),
    ],
    ids=["hunyuan", "odd", "t2v", "i2v"],
)
def test_outputs_and_gradients_match_diffusers(settings, image, ops, attention, tmp_path):
    theirs = hunyuan_transformer(settings)
    theirs.save_pretrained(tmp_path)
    ours, inputs = models.load(tmp_path, Ops.parse(ops), attention=attention), inputs_for(settings, image)
    assert_same_model(ours, ours(**inputs), theirs, theirs(**inputs).sample)


@given(st.tuples(st.integers(0, 7), st.integers(0, 7)), st.sampled_from(["dense", "vsa", "sliding"]))
def test_padding_and_other_samples_change_nothing(saved, lengths, kind):
    settings, folder = saved
    model = perturbed(models.load(folder, attention=VideoAttention(kind=kind, sparsity=0.5, window=(1, 1, 1))))
    inputs, kept = inputs_for(settings, lengths=lengths), max(1, lengths[1])
    alone = {name: x[1:, :kept] if x.shape[1:2] == (7,) else x[1:] for name, x in inputs.items()}
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].where(
        inputs["encoder_attention_mask"][..., None] > 0, torch.nan
    )
    with torch.no_grad():
        assert_near(model(**inputs)[1:], model(**alone))


def test_no_image_is_an_image_of_zeros(tmp_path):
    hunyuan_transformer(HUNYUAN15).save_pretrained(tmp_path)
    model, inputs = models.load(tmp_path), inputs_for(HUNYUAN15, image=False)
    assert_near(model(**inputs | {"image_embeds": None}), model(**inputs))


def test_diffusers_opens_what_is_saved(saved, tmp_path):
    settings, folder = saved
    ours, inputs = perturbed(models.load(folder), seed=4), inputs_for(settings)
    models.save(ours, tmp_path)
    theirs = getattr(diffusers, ours.config.class_name).from_pretrained(tmp_path)
    assert_near(ours(**inputs), theirs(**inputs).sample)


@pytest.mark.parametrize(
    "preset, billions",
    [("wan-1.3b", 1.4), ("wan-14b", 14.3), ("wan-i2v-14b", 16.4), ("hunyuan", 12.8), ("hunyuan15", 8.3)],
)
def test_published_sizes_have_diffusers_tensors(preset, billions):
    config = resolve(preset).model
    with torch.device("meta"):
        ours, theirs = build(config, Ops()), getattr(diffusers, config.class_name)(**config.to_dict())
    assert {n: x.shape for n, x in ours.state_dict().items()} == {n: x.shape for n, x in theirs.state_dict().items()}
    assert round(sum(x.numel() for x in ours.parameters()) / 1e9, 1) == billions
