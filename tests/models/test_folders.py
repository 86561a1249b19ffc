import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from twinops import models
from twinops.errors import UsageError

IDS = torch.arange(12).view(1, 12)


@pytest.fixture
def folder(build, tmp_path):
    models.save(build(), tmp_path)
    return tmp_path


def edit_config(folder, encoding="utf-8", **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), encoding=encoding)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tied", [False, True])
def test_a_saved_model_loads_whole_in_its_dtype(build, tmp_path, dtype, tied):
    model = build(tie_word_embeddings=tied).to(dtype)
    models.save(model, tmp_path)
    loaded = models.load(tmp_path)
    assert loaded.config == model.config
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_stored_names_are_flas(folder):
    layer = {name.removeprefix("model.layers.0.") for name in load_file(folder / "model.safetensors") if ".0." in name}
    assert layer == {
        *(f"attn.{x}_proj.weight" for x in "qkvabgo"),
        *(f"attn.{x}_conv1d.weight" for x in "qkv"),
        *(f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")),
        *("attn.A_log", "attn.dt_bias", "attn.o_norm.weight", "attn_norm.weight", "mlp_norm.weight"),
    }


def test_an_old_sharded_folder_saved_on_windows_loads(build, folder):
    state = load_file(folder / "model.safetensors")
    for layer in range(3):
        gate, up = (f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up"))
        state[gate] = torch.cat([state[gate], state.pop(up)])
    state["model.layers.0.attn.D"] = torch.ones(4)
    shards = {name: f"part-{place % 2}.safetensors" for place, name in enumerate(state)}
    for shard in set(shards.values()):
        save_file({name: x.clone() for name, x in state.items() if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    edit_config(folder, "utf-8-sig", norm_first=False, expand_k=1, attn_mode="chunk", torch_dtype="float32")
    assert torch.equal(models.load(folder)(IDS), build()(IDS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hiden_size": 3}, "unknown model setting 'hiden_size' .did you mean hidden_size"),
        ({"norm_first": True}, "norm_first = True is not implemented"),
        ({"model_type": "llama"}, "model_type 'llama' is not supported"),
        ({"vocab_size": 51}, r"is \[50, 32\], but config.json calls for \[51, 32\]"),
        ({"num_hidden_layers": 4}, "the weights lack model.layers.3"),
        ({"tie_word_embeddings": True}, "lm_head.weight differs"),
        ({"twinops_format": 2}, "format 2 is unknown"),
    ],
)
def test_a_config_that_does_not_fit_names_the_cause(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(UsageError, match=message):
        models.load(folder)


def test_cut_and_pickled_weights_are_refused(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UsageError, match="truncated"):
        models.load(folder)
    weights.rename(folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="is a pickle"):
        models.load(folder)


def test_another_model_is_not_overwritten(build, folder):
    with pytest.raises(UsageError, match="already holds a different model"):
        models.save(build(vocab_size=60), folder)
    assert models.load(folder).config.vocab_size == 50
