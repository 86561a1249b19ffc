"""Pipelines as their publishers save them, on the hub and in an export."""

import json
import shutil

import av
import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.models.hubs import Hub
from tests.train.video.helpers import metrics, settings, write_clips
from tests.train.video.pipelines import hunyuan15_pipeline, hunyuan_pipeline, perturbed, wan_pipeline
from twinops.errors import UsageError
from twinops.models import HunyuanConfig
from twinops.train.video.encoders import EncoderOptions
from twinops.train.video.families import FAMILIES, GUIDANCE
from twinops.train.video.generating import encoders_for, sampling_for
from twinops.train.video.latents import LatentSet
from twinops.train.video.stored import StoredModel

CPU = EncoderOptions(torch.device("cpu"))
SIZE = ["--frames", 5, "--height", 32, "--width", 32]
QUICK = [*SIZE, *settings("ops=reference", "validation.every=0", "logging.tensorboard=false")]
TEXT = "A cat  walks on the grass, 3 times."


def succeeds(result):
    assert result.status == 0, result.out + result.err
    return result.out


def read(path):
    return json.loads(path.read_text())


def update(path, **changes):
    path.write_text(json.dumps(read(path) | changes))


@pytest.fixture(scope="module")
def saved_wan(tmp_path_factory):
    wan_pipeline().save_pretrained(folder := tmp_path_factory.mktemp("wan"))
    return folder


@pytest.fixture
def wan(saved_wan, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red circle\n")
    return shutil.copytree(saved_wan, tmp_path / "wan")


def generated(twinops, monkeypatch, model, *more):
    written = []
    monkeypatch.setattr("twinops.train.reporting.clips.write_mp4", lambda path, frames, fps: written.append(frames))
    succeeds(twinops("generate", "--model", model, "--prompt", "a red circle", *SIZE, *more))
    return written[0].float()


def own_sampling(folder):
    stored = StoredModel.open(str(folder))
    return sampling_for(stored, encoders_for(stored, None, CPU), {})


def test_hunyuans_tokenizer_gives_its_files_ids_here_and_in_an_export(twinops, tmp_path):
    hunyuan_pipeline().save_pretrained(folder := tmp_path / "hunyuan")
    own, special = Tokenizer(models.BPE()), ["<|begin_of_text|>", "<|end_of_text|>", "<unk>", "<pad>"]
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    own.train_from_iterator([TEXT], trainers.BpeTrainer(special_tokens=special, show_progress=False))
    own.post_processor = processors.TemplateProcessing(f"{special[0]} $A", special_tokens=[(special[0], 0)])
    own.save(str(folder / "tokenizer/tokenizer.json"))
    config = dict(zip(("bos_token", "eos_token", "unk_token", "pad_token"), special, strict=True))
    config |= {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True, "padding_side": "right"}
    (folder / "tokenizer/tokenizer_config.json").write_text(json.dumps(config))
    update(folder / "model_index.json", tokenizer=["transformers", "LlamaTokenizerFast"])

    succeeds(twinops("export", "--model", folder, "--out", "out", "--pipeline"))
    ids = own.encode(TEXT).ids
    for tokenizer in (
        FAMILIES["hunyuan"].encoders(str(folder), CPU).part("tokenizer"),
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out").tokenizer,
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out/tokenizer"),
    ):
        assert tokenizer(TEXT, padding="max_length", max_length=len(ids) + 2).input_ids == [*ids, 3, 3]


@pytest.mark.parametrize("scale, seen", [(1, 1000), (6, 6016), (3.5, 3504), (7, 7008)])
def test_embedded_guidance_is_rounded_as_in_published_runs(scale, seen):
    conditions = {"text_embedding": torch.zeros(1, 4, 8), "text_embedding_length": torch.tensor([4])}
    conditions |= {"text_embedding_2": torch.zeros(1, 1, 8), GUIDANCE: torch.tensor([float(scale)])}
    assert FAMILIES["hunyuan"].inputs(HunyuanConfig(), torch.zeros(1), conditions)["guidance"].tolist() == [seen]


def test_a_vae_with_patches_gives_the_asked_size(wan, twinops, tmp_path):
    patched = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2, "scale_factor_spatial": 16}
    diffusers.AutoencoderKLWan.from_config(read(wan / "vae/config.json") | patched, **patched).save_pretrained(
        wan / "vae"
    )
    succeeds(twinops("generate", "--model", wan, "--prompt", "a", "--steps", 1, *SIZE, "--out", "a.mp4"))
    with av.open("a.mp4") as file:
        assert [(frame.height, frame.width) for frame in file.decode()] == [(32, 32)] * 5
    prepare = ["prepare", "wan-tiny", "--model", wan, "--data", write_clips(tmp_path / "raw", 1), *SIZE]
    assert "try 32 or 64" in twinops(*prepare, "--height", 48, "--out", "odd").err
    succeeds(twinops(*prepare, "--out", "data"))
    assert LatentSet(tmp_path / "data").rows[0].shape("vae_latent") == (4, 2, 2, 2)


def test_a_vae_that_compresses_otherwise_than_its_config_says_is_refused(tmp_path):
    hunyuan_pipeline().save_pretrained(tmp_path)
    encoders = FAMILIES["hunyuan"].encoders(str(tmp_path), CPU)
    encoders.space = FAMILIES["hunyuan15"].published_space()
    with pytest.raises(UsageError, match="factors of 4 and 16"):
        encoders.encode_video(torch.zeros(3, 1, 16, 16))


@pytest.mark.parametrize(
    "file, changes, message",
    [
        ("model_index.json", {"boundary_ratio": 0.875}, "needs a transformer_2"),
        ("scheduler/scheduler_config.json", {"use_flow_sigmas": False}, "not set up for flow matching"),
        ("scheduler/scheduler_config.json", {"use_dynamic_shifting": True}, "give --shift"),
        ("text_encoder/config.json", {"num_layers": 2}, "the weights lack encoder.block.1"),
    ],
)
def test_keys_that_change_the_model_are_not_ignored(file, changes, message, wan, twinops):
    update(wan / file, **changes)
    result = twinops("generate", "--model", wan, "--prompt", "a", "--steps", 1, *SIZE)
    assert result.status == 2 and message in result.err


def test_a_tokenizer_without_a_vocabulary_is_refused(wan):
    (wan / "tokenizer/tokenizer.json").unlink()
    update(wan / "model_index.json", tokenizer=["transformers", "T5TokenizerFast"])
    with pytest.raises(UsageError, match=r"it has no spiece\.model or tokenizer\.json"):
        FAMILIES["wan"].encoders(str(wan), CPU).encode_text("a")


def test_a_cut_caption_is_noted_once(wan, capsys):
    encoders = FAMILIES["wan"].encoders(str(wan), CPU)
    assert [len(encoders.encode_text("a " * n)["text_embedding"]) for n in (5, 600, 700)] == [6, 512, 512]
    assert capsys.readouterr().out.count("only the first 512 tokens") == 1


def test_fastwan_is_sampled_as_a_student_and_so_is_its_export(wan, twinops, tmp_path):
    update(wan / "model_index.json", _class_name="WanDMDPipeline")
    succeeds(twinops("export", "--model", wan, "--out", "out", "--pipeline"))
    for sampling in map(own_sampling, (wan, tmp_path / "out")):
        assert (sampling.timesteps, sampling.shift, sampling.guidance) == ((1000, 757, 522), 8, 1)
    assert read(tmp_path / "out/model_index.json")["_class_name"] == "WanPipeline"


@pytest.mark.slow
def test_hunyuan15s_guider_and_size_are_read_and_its_task_survives_other_encoders(twinops, tmp_path):
    hunyuan15_pipeline().save_pretrained(folder := tmp_path / "t2v")
    update(folder / "guider/guider_config.json", use_original_formulation=True)
    update(folder / "transformer/config.json", target_size=960, task_type="t2v")
    assert (own_sampling(folder).guidance, own_sampling(folder).size) == (4, (121, 720, 1280))
    hunyuan15_pipeline(image=True).save_pretrained(tmp_path / "i2v")
    succeeds(twinops("export", "--model", folder, "--out", "out", "--pipeline", "--encoders", "i2v"))
    assert StoredModel.open("out").description.config.task_type == "t2v"
    assert type(diffusers.DiffusionPipeline.from_pretrained("out")) is diffusers.HunyuanVideo15Pipeline


def test_a_run_keeps_its_weights_and_encoders_when_the_hub_moves_on(wan, twinops, monkeypatch, tmp_path):
    hub = Hub(tmp_path / "hub", monkeypatch)
    hub.push("someone/wan", wan)
    train = [
        "train",
        "wan-tiny",
        "--model",
        "someone/wan",
        "--lora-rank",
        2,
        "--data",
        write_clips(tmp_path / "raw", 1),
    ]
    constant = settings("optimizer.final_lr_share=1", "optimizer.warmup_share=0", "sample.steps=1")
    for out, steps in (("whole", 2), ("stopped", 1)):
        succeeds(twinops(*train, *QUICK, *constant, "--steps", steps, "--out", out))
    wanted = generated(twinops, monkeypatch, "whole")

    changed = wan_pipeline()
    for part in (changed.transformer, changed.vae, changed.text_encoder):
        perturbed(part, seed=1)
    changed.save_pretrained(tmp_path / "changed")
    hub.push("someone/wan", tmp_path / "changed")
    succeeds(twinops("train", "--out", "stopped", "--resume", "--steps", 2))
    succeeds(twinops("export", "--model", "stopped", "--out", "out"))
    assert metrics(tmp_path / "stopped") == metrics(tmp_path / "whole")
    assert torch.equal(generated(twinops, monkeypatch, "stopped"), wanted)
    exported, moved = (
        generated(twinops, monkeypatch, "out", *more) for more in ([], ["--encoders", "someone/wan@main"])
    )
    assert (exported - wanted).abs().max() <= 1 < (moved - wanted).abs().mean()


def test_an_exported_student_has_its_sampler_and_says_what_diffusers_lacks(wan, twinops, monkeypatch, tmp_path):
    distil = ["train", "wan-dmd-tiny", "--model", wan, "--data", "prompts.txt", "--steps", 2, *QUICK]
    succeeds(twinops(*distil, *settings("flow.shift=8", "distill.timesteps=[1000,757,522]"), "--out", "run"))
    for out, flags, config in (("alone", [], "config.json"), ("whole", ["--pipeline"], "transformer/config.json")):
        said = succeeds(twinops("export", "--model", "run", "--out", out, *flags))
        assert all(
            words in said for words in ("VSA at a sparsity of 0.5", "4 to_gate_compress", "757", "--weights ema")
        )
        record = read(tmp_path / out / config)["_twinops"]["diffusers"]
        assert all(lack in said for lack in record["lacks"]) and len(record["lacks"]) == 2
        assert record["arguments"] == {
            "num_frames": 5,
            "height": 32,
            "width": 32,
            "num_inference_steps": 3,
            "guidance_scale": 1,
        }

    theirs = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "whole").scheduler
    theirs.set_timesteps(3)
    assert theirs.config.stochastic_sampling and theirs.config.shift == 8
    assert theirs.timesteps.round().tolist() == [1000, 728, 522] and "1000, 728, 522" in said
    for steps in ([], ["--steps", 2]):  # the export keeps the base's scheduler for many steps
        assert torch.equal(*(generated(twinops, monkeypatch, model, *steps) for model in ("run", "whole")))


@pytest.mark.slow
def test_diffusers_samples_a_dense_student_of_two_steps_alike(wan, twinops, monkeypatch, tmp_path):
    distil = ["train", "wan-dmd-tiny", "--model", wan, "--data", "prompts.txt", "--steps", 2, "--attention", "dense"]
    succeeds(twinops(*distil, *QUICK, *settings("flow.shift=3", "distill.timesteps=[1000,750]"), "--out", "run"))
    succeeds(twinops("export", "--model", "run", "--out", "out", "--pipeline"))
    record = read(tmp_path / "out/transformer/config.json")["_twinops"]["diffusers"]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out")
    torch.manual_seed(0)  # the pipeline gives its scheduler no generator
    theirs = pipeline("a red circle", output_type="pt", **record["arguments"])
    ours = generated(twinops, monkeypatch, "run")
    assert record["lacks"] == [] and (ours - theirs.frames[0].permute(0, 2, 3, 1) * 255).abs().max() < 0.6


@pytest.mark.slow
def test_an_export_says_when_rounding_blurs_a_lora(wan, twinops, tmp_path):
    weights = load_file(path := wan / "transformer/diffusion_pytorch_model.safetensors")
    save_file({name: x.bfloat16() for name, x in weights.items()}, path)
    train = ["train", "wan-tiny", "--model", wan, "--data", write_clips(tmp_path / "raw", 1), "--lora-rank", 2, *QUICK]
    for lr, is_blurred in ((1e-5, True), (0.5, False)):
        more = settings("optimizer.final_lr_share=1", "attention.kind=sliding")
        succeeds(twinops(*train, *more, "--steps", 1, "--lr", lr, "--out", f"run-{lr}"))
        said = succeeds(twinops("export", "--model", f"run-{lr}", "--out", f"out-{lr}", "--dtype", "bf16"))
        assert ("of the LoRA's update" in said) == is_blurred and "sliding-tile" in said and "shift of 10" in said
