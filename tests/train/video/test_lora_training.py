"""`train` on LoRA files and single files."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.train.video.helpers import metrics, settings
from tests.train.video.lora_files import QUICK, block_layers, write_lora, write_single_file
from tests.train.video.pipelines import T2V_A14B, wan22_pipeline, wan_pipeline, wan_transformer
from tests.train.video.test_recipes import trainer_for
from tests.train.video.test_single_files import NARROW, SMALL
from twinops.train.launch import stored_config
from twinops.train.video.stored import StoredModel

PROMPT = ["--prompt", "a red circle"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "more", [[], settings("parallel.shard=1"), settings("recipe=dmd")], ids=["whole", "sharded", "dmd"]
)
def test_training_starts_from_the_files_model_and_does_not_copy_the_base(succeeds, more):
    wan_pipeline().save_pretrained("pipeline")
    write_single_file(model := wan_transformer(SMALL), "wan.safetensors")
    layers = [layer for layer in block_layers(model) if "ffn" in layer or layer.startswith("blocks.1.attn1")]
    factors = write_lora("a", model, "kohya", 1.0, layers=layers, rank=lambda layer: 2 + ("ffn" in layer))
    flags = ["--model", "wan.safetensors", "--encoders", "pipeline", "--lora", "a.safetensors", *QUICK, *more]
    succeeds("train", "wan-14b-lora", *flags, *settings("lora.alpha=6"), "--steps", 1, "--lr", 0, "--out", "run")
    stored = StoredModel.open("run")
    got = {layer: up @ down for layer, (up, down) in stored.lora_factors().items()}
    torch.testing.assert_close(got, {layer: up @ down / len(down) for layer, (up, down) in factors.items()})
    assert not list(stored.folder.glob("base*")) and stored_config(Path("run")).lora.rank == 3


@pytest.mark.slow
def test_a_run_from_a_file_resumes_without_it(succeeds):
    (pipeline := wan_pipeline()).save_pretrained("base")
    write_lora("a", pipeline.transformer, "comfyui")
    words = "train", "wan-14b-lora", "--model", "base", "--lora", "a.safetensors", *QUICK, "--steps", 3, "--lr", 0.01
    succeeds(*words, "--checkpoint-every", 1, "--out", "whole")
    Path("a.safetensors").unlink()
    for name, again in ("same", (*words, "--checkpoint-every", 1)), ("bare", ("train",)):
        shutil.copytree("whole", name)
        shutil.rmtree(f"{name}/checkpoints/step-00000003")
        assert "resuming after step 2" in succeeds(*again, "--resume", "--out", name)
        assert metrics(Path(name))[-1]["loss"] == metrics(Path("whole"))[-1]["loss"]
        torch.testing.assert_close(*(StoredModel.open(run).lora_factors() for run in (name, "whole")), rtol=0, atol=0)


@pytest.mark.slow
def test_each_expert_goes_on_from_its_own_lora(succeeds):
    (pipeline := wan22_pipeline("t2v")).save_pretrained("base")
    wanted = {name: write_lora(name, pipeline.transformer, "diffusers", seed=len(name)) for name in ("high", "low")}
    words = "train", "wan22-a14b-lora", "--model", "base", *QUICK, "--steps", 1, "--lr", 0
    succeeds(*words, "--lora", "high.safetensors", "--lora-2", "low.safetensors", "--out", "files")
    succeeds(*words, "--lora", "files", "--out", "both")
    succeeds(*words, "--lora", "both", *settings("experts.train=low"), "--out", "one")
    for run, expert in ("both", "high"), ("both", "low"), ("one", "low"):
        torch.testing.assert_close(StoredModel.open(run, expert=expert).lora_factors(), wanted[expert])


@pytest.mark.slow
def test_a_single_file_is_one_expert(succeeds, twinops):
    wan22_pipeline("t2v").save_pretrained("pipeline")
    for seed, name in enumerate(("high", "low")):
        write_single_file(wan_transformer(T2V_A14B | NARROW, seed), f"{name}.safetensors")
    words = "train", "wan22-a14b-lora", "--model", "low.safetensors", "--encoders", "pipeline", *QUICK, "--steps", 1
    assert "experts.train=high or low" in twinops(*words, "--out", "run").err
    succeeds(*words, *settings("experts.train=low"), "--out", "run")
    succeeds("train", "--resume", "--steps", 2, "--out", "run")
    assert "--other-expert" in twinops("generate", "--model", "run", *PROMPT).err
    succeeds("generate", "--model", "run", "--other-expert", "high.safetensors", *PROMPT, "--steps", 2)


@pytest.mark.parametrize(
    "flags, error",
    [
        (["--lora", "a.safetensors", "--lora-rank", 8], "lora.rank comes from"),
        (["--lora", "a.safetensors", "--model", "none"], "give it as --model"),
        (["--lora", "a.safetensors", "--lora", "b.safetensors"], "given 2 times"),
        (["--lora", "b.safetensors"], "for `generate` only"),
        (["--lora-2", "a.safetensors"], "two experts"),
        (["--lora", "c.safetensors"], "does not exist"),
    ],
)
def test_train_refuses_a_lora_that_it_cannot_go_on_from(twinops, flags, error):
    (model := wan_transformer()).save_pretrained("base")
    write_lora("a", model, "comfyui")
    save_file(load_file("a.safetensors") | {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(48)}, "b.safetensors")
    assert error in twinops("train", "wan-14b-lora", "--model", "base", *flags, "--out", "run").err
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("alpha", [2, 3])
def test_the_lora_layer_is_pefts(alpha):
    layer = trainer_for("wan-tiny", "lora.rank=2", f"lora.alpha={alpha}").recipe.model.blocks[0].attn1.to_q
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    x, pefts = torch.randn(5, layer.in_features, requires_grad=True), type(layer).__base__.forward
    leaves = [x, *(one for one in layer.parameters() if one.requires_grad)]
    ours, theirs = ((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in (layer(x), pefts(layer, x)))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-4)
    layer.enable_adapters(False)
    assert torch.equal(layer(x), layer.base_layer(x))
