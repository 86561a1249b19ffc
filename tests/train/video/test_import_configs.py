"""`import-flags` on the YAML of FastVideo's modular trainer, and on its preprocessing commands."""

import json
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import metrics, write_clips
from tests.train.video.pipelines import wan_pipeline
from tests.train.video.test_import_flags import MODEL, imported
from tests.train.video.test_recipes import trainer_for
from twinops.errors import UsageError
from twinops.models import VideoAttention
from twinops.train import ParallelConfig
from twinops.train.settings import flatten
from twinops.train.video.config import EmaConfig
from twinops.train.video.fastvideo.sources import convert
from twinops.train.video.networks import EMA

WAN = MODEL.split()[1]
PREPROCESSING = (
    f"torchrun --nproc_per_node=1 fastvideo/pipelines/preprocess/v1_preprocess.py {MODEL} --data_merge_path merge.txt "
    "--max_height 32 --max_width 48 --num_frames 5 --train_fps 8 --output_dir=done/ --samples_per_file 8\n"
)


def config_of(method, place=WAN, **settings):
    model = {"_target_": "fastvideo.train.models.wan.WanModel", "init_from": place}
    config = {
        "models": {"student": model},
        "method": {"_target_": f"fastvideo.train.methods.{method}", **settings},
        "training": {"data": {"data_path": "data"}, "optimizer": {"learning_rate": "1e-5"}},
    }
    if method in ("SelfForcingMethod", "KDCausalMethod"):
        config["models"]["student"] = model | {"_target_": "fastvideo.train.models.wan.WanCausalModel"}
    if method == "KDCausalMethod":
        config["models"]["teacher"] = model | {"trainable": False}
        config["method"]["t_list"] = [1000, 937, 625, 0]
    elif method != "FineTuneMethod":
        config["models"] |= {"teacher": model | {"trainable": False}, "critic": dict(model)}
        config["method"] = {"rollout_mode": "simulate", "dmd_denoising_steps": [1000, 750, 250]} | config["method"]
    return config


def saved(method="FineTuneMethod", place=WAN, **settings):
    Path("run.yaml").write_text(yaml.safe_dump(config_of(method, place, **settings)))
    return "run.yaml"


LORA = """\
# As people write it: an anchor, a float with no point, a null, and a callback that has only its name.
base: &base {}
models:
  student:
    _target_: fastvideo.train.models.wan.WanModel
    init_from: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
    lora: {enable: true, rank: 16, alpha: 32, target_modules: [to_q, to_out]}
method:
  _target_: fastvideo.train.methods.fine_tuning.finetune.FineTuneMethod
training:
  distributed: {num_gpus: 4}
  data: {data_path: données, train_batch_size: 2, training_cfg_rate: 0.0, num_latent_t: 20}
  optimizer: {learning_rate: 1e-5, betas: "0.0, 0.99", lr_scheduler: cosine_with_min_lr, min_lr_ratio: 0}
  loop: {max_train_steps: 10, gradient_accumulation_steps: 5}
  checkpoint: {output_dir: out, training_state_checkpointing_steps: 5, resume_from_checkpoint: null}
  model: {weighting_scheme: mode, precondition_outputs: true}
  vsa: {sparsity: 0.8}
callbacks:
  grad_clip: *base
  previews: {_target_: fastvideo.train.callbacks.validation.ValidationCallback, dataset_file: prompts.json}
pipeline: {flow_shift: 8}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_fine_tuning_has_the_defaults_of_fastvideos_trainer(twinops, encoding):
    Path("run.yaml").write_bytes(LORA.replace("\n", "\r\n").encode(encoding))
    config, said = imported(twinops, "run.yaml")
    assert (config.lora.rank, config.lora.alpha, config.data.path.name, config.seed) == (16, 32, "données", 0)
    assert config.parallel == ParallelConfig(replicate=1, shard=4, sequence=4) and config.batch_size == 10
    assert (config.flow.shift, config.sample.shift, config.flow.caption_dropout) == (3, 8, 0)
    assert (config.flow.timesteps, config.flow.mode_scale, config.flow.precondition_outputs) == ("mode", 1, True)
    assert (config.attention.kind, config.attention.sparsity, config.ramp.rate) == ("vsa", 0.8, 0)
    optimizer = config.optimizer
    assert (optimizer.lr, optimizer.betas, optimizer.weight_decay, optimizer.clip_norm) == (1e-5, (0, 0.99), 0, 1)
    assert (optimizer.warmup_steps, optimizer.final_lr_share, optimizer.clamp_at_floor) == (0, 0.5, True)
    assert (config.validation.every, config.sample.steps, config.checkpoint.keep_every) == (100, 40, 5)
    assert not config.activation_checkpointing and "min_lr_ratio: FastVideo takes its default for 0" in said


def test_flags_and_drops_override_a_config_and_a_wrapper_script_passes_them_on(twinops):
    Path("repo/configs").mkdir(parents=True)
    Path("repo/configs/run.yaml").write_text(LORA)
    Path("repo/configs/go.sh").write_text(
        'ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"\nexport FASTVIDEO_ATTENTION_BACKEND=FLASH_ATTN\n'
        'bash "$ROOT/run.sh" configs/run.yaml --training.data.data_path "$ROOT/data" --training.distributed.sp_size 1\n'
    )
    overrides = ["--training.optimizer.betas", "[0.5, 0.6]", "--callbacks.grad_clip", "null"]
    config, _ = imported(twinops, "repo/configs/go.sh", *overrides, "--drop", "models.student.lora")
    assert (config.optimizer.betas, config.optimizer.clip_norm, config.lora.rank) == ((0.5, 0.6), 0, 0)
    assert (config.data.path, config.batch_size, config.attention.kind) == (Path("repo/data").absolute(), 40, "dense")
    command = "torchrun --nproc_per_node 8 -m fastvideo.train.entrypoint.train --config repo/configs/run.yaml"
    assert imported(twinops, *command.split())[0].batch_size == 20


def test_dmd_has_the_defaults_of_fastvideos_trainer(twinops):
    sizes = ["--training.data.num_frames", 81, "--training.data.num_latent_t", 20]
    config, _ = imported(twinops, saved("DMD2Method", cfg_uncond={"text": "zero"}), *sizes)
    distill = config.distill
    assert (distill.student_every, distill.guidance, distill.min_noise, distill.max_noise) == (1, 1, 0.001, 1)
    assert (distill.simulate, distill.zero_negative, distill.warp, config.ema.decay) == (True, True, False, 0)
    assert (config.data.frames, config.optimizer.clip_norm, config.validation.every) == (77, 0, 0)


def test_timesteps_are_warped_by_the_students_shift_and_scores_by_the_pipelines(twinops):
    config, _ = imported(twinops, saved("DMD2Method", warp_denoising_step=True), "--pipeline.flow_shift", 8)
    assert (config.distill.timesteps, config.distill.warp, config.flow.shift) == ((1000, 900, 500), False, 8)


def test_self_forcing_has_the_defaults_of_fastvideos_trainer(twinops):
    config = saved("SelfForcingMethod", warp_denoising_step=True, min_timestep_ratio=0.2, start_gradient_frame=3)
    flags = "--pipeline.flow_shift 5 --pipeline.dit_config.local_attn_size 9 --pipeline.dit_config.sink_size 1"
    config, said = imported(twinops, config, *flags.split(), "--training.data.num_latent_t", 20)
    distill = config.distill
    assert config.attention == VideoAttention(kind="causal", block_frames=3, window_frames=9, sink_frames=1)
    assert (config.recipe, config.flow.shift, distill.warp, distill.same_step) == ("self-forcing", 5, True, False)
    assert (distill.min_noise, distill.first_gradient_frame) == (0.001, 3) and "the 2 frames left over" in said


def test_the_teacher_of_ode_initialisation_is_unguided_as_fastvideos_is(twinops):
    config, said = imported(twinops, saved("KDCausalMethod", teacher_guidance_scale=3.5, teacher_inference_steps=8))
    distill = config.distill
    assert (config.recipe, distill.timesteps, distill.warp, distill.teacher_steps) == (
        "ode",
        (1000, 937, 625),
        False,
        8,
    )
    assert distill.guidance == 1 and "teacher_guidance_scale: FastVideo never guides" in said


def test_the_ema_of_a_student_is_that_of_one_updated_on_every_step(twinops):
    config, _ = imported(twinops, saved("DMD2Method", generator_update_interval=3), "--callbacks.ema.decay", 0.9)
    model, weights = torch.nn.Linear(1, 1, bias=False), [2.0, -1.0, 5.0]
    average, wanted = EMA(model, EmaConfig(decay=config.ema.decay)), model.weight.item()
    for number, weight in enumerate(weights, 1):
        model.weight.data.fill_(weight)
        average.update(3 * number)
        for _ in range(3):
            wanted = 0.9 * wanted + 0.1 * weight
    assert config.sample.ema and average.weights["weight"].item() == pytest.approx(wanted, abs=1e-6)


def layers(block, names):
    return {f"{block}.{name}" for name in names.split()}


@pytest.mark.parametrize(
    ("place", "preset", "targets", "wanted"),
    [
        (WAN, "wan-tiny", "[to_q,ffn]", layers("blocks.0", "attn1.to_q attn2.to_q ffn.net.0.proj ffn.net.2")),
        (
            "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
            "wan-i2v-tiny",
            "[k_proj,gate,attn2.to_out]",
            layers("blocks.0", "attn2.add_k_proj to_gate_compress attn2.to_out.0"),
        ),
        (
            "hunyuanvideo-community/HunyuanVideo",
            "hunyuan-tiny",
            "[txt_attn_qkv,img_attn_proj,self_attn_qkv,linear2,txt_mlp.fc_out]",
            layers("transformer_blocks.0.attn", "add_q_proj add_k_proj add_v_proj to_out.0")
            | {"single_transformer_blocks.0.proj_out", "transformer_blocks.0.ff_context.net.2"},
        ),
    ],
)
def test_lora_is_on_the_layers_that_fastvideo_adapts(twinops, place, preset, targets, wanted):
    section, kind = "--models.student", "HunyuanModel" if "hunyuan" in place else "WanModel"
    flags = f"{section}._target_ {kind} {section}.lora.enable true {section}.lora.rank 2 {section}.lora.target_modules"
    config, _ = imported(twinops, saved(place=place), *flags.split(), targets)
    model = trainer_for(preset, "lora.rank=2", f"lora.targets={list(config.lora.targets)}").recipe.model
    adapted = {name.partition(".lora_")[0] for name, x in model.named_parameters() if x.requires_grad}
    assert {name for name in adapted if "blocks.1" not in name and "blocks.2" not in name} == wanted
    assert config.flow.embedded_guidance == (6 if "hunyuan" in place else 1)


@pytest.mark.parametrize(
    ("method", "flags", "message"),
    [
        ("AnyFlowMethod", "", "no method like AnyFlowMethod"),
        ("FineTuneMethod", "--models.student._target_ LTX2Model", "LTX2Model is not Wan"),
        ("FineTuneMethod", "--models.student._target_ WanCausalModel", "is not for a causal model"),
        ("SelfForcingMethod", "--models.student._target_ WanModel", "is for a causal model"),
        ("SelfForcingMethod", "--method.student_sample_type ode", "adds fresh noise"),
        ("SelfForcingMethod", "--models.critic._target_ WanCausalModel", "is not causal"),
        ("KDCausalMethod", "--method.num_frames_per_block 2", "the student's, 3"),
        ("KDCausalMethod", "--method.student_sample_steps 4", "one less than t_list"),
        ("FineTuneMethod", "--drop models", "the config needs"),
        ("FineTuneMethod", "--models.student.init_from a/Wan2.2-T2V-A14B-Diffusers", "high-noise expert alone"),
        ("FineTuneMethod", "--models.student.init_from a/TurboWan2.1-T2V-1.3B-Diffusers", "and not SLA_ATTN"),
        ("FineTuneMethod", "--models.student.attention_backend ATTN_QAT_TRAIN", "and not ATTN_QAT_TRAIN"),
        ("FineTuneMethod", "--models.student.lora.enable true", "lora.rank: LoRA needs it"),
        ("FineTuneMethod", "--output_dir a", "did you mean --training.checkpoint.output_dir?"),
        ("FineTuneMethod", "--training.data.data_path.a 1 --training.data.data_path.b 2", "reads one folder"),
        ("FineTuneMethod", "--training.checkpoint.resume_from_checkpoint old", "optimizer state cannot be read"),
        ("FineTuneMethod", "--callbacks.mine._target_ my.Callback", "--callbacks.mine: twinops has one each"),
        ("FineTuneMethod", "DATA=a", "only a script has any"),
        ("DMD2Method", "--models.student.lora.enable true --models.student.lora.rank 4", "the same LoRA, or none"),
        ("DMD2Method", "--method.generator_update_interval 5 --training.optimizer.lr_scheduler cosine", "as slowly"),
        ("DMD2Method", "--method.fake_score_lr_scheduler cosine", "the critic's must be the student's"),
        ("DMD2Method", "--drop method.rollout_mode", "simulate or data_latent"),
        ("DMD2Method", "--drop models.teacher", "teacher.init_from: the method needs it"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(twinops, method, flags, message):
    result = twinops("import-flags", saved(method), *flags.split())
    assert result.status == 2 and message in result.err and not result.out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: [hush\n", "line 2 is not valid YAML"),
        ("method: !!python/object/apply:os.mkdir [was-run]", "is not valid YAML"),
        ("method: 2026-13-45", "is not valid YAML"),
        ("- method", "is no config of FastVideo's trainer"),
        ("method: &a {b: *a}", "is nested too deeply"),
        ("method: &a0 {}\n" + "".join(f"k{n}: &a{n + 1} {{x: *a{n}, y: *a{n}}}\n" for n in range(40)), "over 10,000"),
    ],
    ids=["broken", "code", "date", "list", "cycle", "aliases"],
)
def test_a_file_that_is_no_config_is_refused(twinops, text, message):
    Path("run.yaml").write_text(text)
    result = twinops("import-flags", "run.yaml")
    assert result.status == 2 and message in result.err and "hush" not in result.err and not Path("was-run").exists()


VALUES = st.sampled_from([None, True, False, 0, -1, 3, 0.5, 1e400, "", "x", "a\0b", [], [1, 2], [[1]], {"a": 1}])


@given(st.sampled_from(sorted(flatten(yaml.safe_load(LORA)) | flatten(config_of("DMD2Method")))), VALUES, st.booleans())
def test_any_value_converts_or_is_refused(tmp_path_factory, key, value, distils):
    config = table = config_of("DMD2Method") if distils else yaml.safe_load(LORA)
    *sections, name = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
    table[name] = value
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_text(yaml.safe_dump(config))
    try:
        assert convert([str(path)]).table["recipe"] == ("dmd" if distils else "flow")
    except UsageError as error:
        assert str(error)


def test_the_newer_preprocessing_command_becomes_one_for_prepare(twinops):
    flags = "--mode preprocess --workload-type t2v --preprocess.dataset-path clips --preprocess.dataset_output_dir done"
    words = (
        f"torchrun --nproc_per_node 2 -m fastvideo.pipelines.preprocess.v1_preprocessing_new {MODEL} {flags}".split()
    )
    assert "dataset_type: it must be merged" in twinops("import-flags", *words).err
    words += ["--preprocess.dataset_type", "merged", "--preprocess.num_frames", "77"]
    assert twinops("import-flags", *words).out == (
        f"torchrun --nproc-per-node 2 -m twinops prepare wan-1.3b --model {WAN} --frames 77 --height 480 --width 848 "
        "--fps 30 --data clips --out done/training_dataset\n"
    )
    assert " prepare p.toml --data clips " in twinops("import-flags", *words, "--out", "p.toml").out
    assert "taken from its start" in twinops("import-flags", *words, "--preprocess.do_temporal_sample").err


@pytest.mark.slow
def test_imported_commands_prepare_and_then_train(twinops):
    wan_pipeline().save_pretrained("base")
    write_clips(Path("clips"), 2, (9, 32, 48), captions=False)
    Path("list.json").write_text(json.dumps([{"path": one.name, "cap": ["a cat"]} for one in Path("clips").iterdir()]))
    Path("merge.txt").write_text("clips,list.json\n")
    Path("preprocess.sh").write_text(PREPROCESSING)
    command = shlex.split(twinops("import-flags", "preprocess.sh", "--model_path", "base").out)
    assert "prepared 2 samples" in twinops(*command[1:]).out
    flags = "--training.data.data_path done/combined_parquet_dataset --training.loop.max_train_steps 2"
    for method, settings, norm in (
        ("DMD2Method", {"rollout_mode": "data_latent", "real_score_guidance_scale": 3}, "student/grad_norm"),
        ("SelfForcingMethod", {"chunk_size": 1, "real_score_guidance_scale": 3}, "student/grad_norm"),
        ("KDCausalMethod", {"teacher_inference_steps": 2}, "grad_norm"),
    ):
        imported(twinops, saved(method, "base", **settings), *flags.split())
        result = twinops("train", "imported.toml", "--out", method, "--ops", "reference")
        assert result.status == 0 and [row[norm] > 0 for row in metrics(Path(method))] == [True, True], result.err


@pytest.mark.parametrize(
    ("name", "text"), [("t2v.yaml", "method:\n  chunk_size: 3\n"), ("t2v.sh", "torchrun train.py\n")]
)
def test_training_on_one_of_fastvideos_files_names_the_command_that_converts_it(twinops, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert "`twinops import-flags` converts" in twinops("train", name).err
