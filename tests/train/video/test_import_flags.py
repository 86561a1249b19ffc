import math
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import metrics
from twinops.train import ParallelConfig, resolve
from twinops.train.optim.schedule import learning_rate
from twinops.train.video.fastvideo.script import read_command

MODEL = "--model_path Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
SELF_FORCING = f"wan_self_forcing_distillation_pipeline.py {MODEL}"
SCRIPT = r"""#!/bin/bash
#SBATCH --nodes=2
set -e
touch was-run; $(touch was-run)
export WANDB_API_KEY=not-for-copying HF_TOKEN='not-for-copying'
export FASTVIDEO_ATTENTION_BACKEND=VIDEO_SPARSE_ATTN
hosts=( $(scontrol show hostnames) )
GPUS=8
export BASE="Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
DATA="${DATA:-$HOME/clips é}"
sizes=(
  --num_latent_t 20 --num_height 448 --num-width=832 --num_frames 77  # as prepared
  # --lora_training True
)
sizes+=(--train_batch_size 2 --gradient_accumulation_steps 3)
layout=(--num_gpus $((GPUS * SLURM_JOB_NUM_NODES)) --sp_size 4 --tp_size 4
  --hsdp_replicate_dim 2 --hsdp_shard_dim $GPUS)
echo "starting with --model_path $BASE"
srun torchrun --nnodes $SLURM_JOB_NUM_NODES --nproc_per_node $GPUS --rdzv_endpoint="${hosts[0]}:29500" \
  fastvideo/training/wan_distillation_pipeline.py "${sizes[@]}" "${layout[@]}" \
  --model_path $BASE --pretrained_model_name_or_path "$BASE" --data_path "$DATA/latents" \
  --dmd_denoising_steps '1000,757,522' --real_score_guidance_scale 3.5 --VSA_sparsity 0.8 --flow_shift 8 \
  --log_validation --validation_dataset_file "$(dirname "$0")/prompts.json" --validation_steps 200.0 \
  --wandb_run_name "$(date)-$HF_TOKEN" --checkpoints_total_limit 3 --inference_mode False \
  --output_dir "runs/it's one" --learning_rate 2e-6 --max_train_steps 4000 "$@" 2>&1 | tee log
"""


@pytest.mark.parametrize(
    "saved", [lambda text: text.encode(), lambda text: text.replace("\n", "\r\n").encode("utf-16")]
)
def test_a_script_is_read_and_never_run(twinops, tmp_path, saved):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/go.sh").write_bytes(saved(SCRIPT))
    result = twinops("import-flags", "scripts/go.sh", "--out", "go.toml")
    config = resolve("go.toml")
    assert (config.recipe, config.batch_size, config.micro_batch_size, config.lora.rank) == ("dmd", 24, 2, 0)
    assert config.parallel == ParallelConfig(replicate=2, shard=8, sequence=4)
    assert (config.distill.guidance, config.distill.min_noise, config.distill.simulate) == (4.5, 0.2, False)
    assert (config.attention.sparsity, config.ramp.rate, config.flow.shift, config.validation.every) == (0.8, 0, 8, 200)
    assert (config.data.path, config.data.width, config.data.latent_frames) == (
        Path.home() / "clips é/latents",
        832,
        20,
    )
    assert config.sample.prompts == tmp_path / "scripts/prompts.json" and not (tmp_path / "was-run").exists()
    assert all(
        f"--{name}:" in result.err.partition("no effect:")[2]
        for name in ("tp_size", "wandb_run_name", "checkpoints_total_limit")
    )
    command = shlex.split(result.err.rpartition("to train: ")[2])
    assert command[:5] == ["torchrun", "--nnodes", "2", "--nproc-per-node", "8"] and command[-1] == "runs/it's one"
    assert "not-for-copying" not in result.out + result.err + Path("go.toml").read_text()
    assert "is never overwritten" in twinops("import-flags", "scripts/go.sh", "--out", "go.toml").err


def test_fine_tuning_keeps_its_meaning_with_either_spelling(twinops):
    flags = f"{MODEL} --flow_shift 5 --training_cfg_rate 0.1 --VSA_sparsity 0.9 --VSA_decay_rate 0.03 --lora_training"
    flags += " --VSA_decay_interval_steps 30 --lr_scheduler cosine --lr_warmup_steps 50 --max_train_steps 1000"
    flags += " --use_ema True"
    result = twinops("import-flags", *flags.split())
    assert twinops("import-flags", *(word.replace("_", "-") for word in flags.split())).out == result.out
    Path("run.toml").write_text(result.out)
    config = resolve("run.toml")
    assert (config.recipe, config.flow.shift, config.sample.shift, config.flow.caption_dropout) == ("flow", 1, 5, 0.1)
    assert (config.attention.sparsity, config.ramp.rate, config.ramp.every, config.lora.rank) == (0.9, 0.03, 30, 32)
    assert (config.optimizer.warmup_steps, config.optimizer.final_lr_share, config.ema.decay) == (50, 0, 0)
    dense = twinops("import-flags", "FASTVIDEO_ATTENTION_BACKEND=FLASH_ATTN", *flags.split())
    assert 'kind = "dense"' in dense.out and "--vsa_sparsity: attention is dense" in dense.err


def imported(twinops, *words):
    result = twinops("import-flags", *words)
    assert result.status == 0, result.err
    Path("imported.toml").write_text(result.out)
    return resolve("imported.toml"), result.err


def test_variables_flags_and_drops_after_a_script_override_it(twinops):
    Path("go.sh").write_text(
        f"export FASTVIDEO_ATTENTION_BACKEND=ATTN_QAT_TRAIN\nGPUS=8\nLR=$(cat lr)\nMORE=$(cat more)\n"
        f"torchrun --nproc_per_node $GPUS train.py {MODEL} --data_path $DATA/x --learning_rate $LR --seed 1 $MORE "
        "--resume-from-checkpoint old --odd 1\n"
    )
    words = ["GPUS=2", "go.sh", "DATA=clips", "MORE=", "--learning-rate", "0.5", "--seed=2"]
    assert "--odd: twinops has nothing like it" in twinops("import-flags", *words).err
    drops = ["--drop", "resume_from_checkpoint", "--drop=--odd", "--drop", "FASTVIDEO_ATTENTION_BACKEND"]
    config, said = imported(twinops, *words, *drops)
    assert (config.batch_size, config.optimizer.lr, config.seed, config.attention.kind) == (2, 0.5, 2, "dense")
    assert config.data.path.parts[-2:] == ("clips", "x") and "dropped:\n  resume_from_checkpoint\n  --odd" in said
    assert "--drop seeds: there is no such" in twinops("import-flags", *words, "--drop", "seeds").err
    assert "go.sh has no variable GPU" in twinops("import-flags", "GPU=1", *words).err
    assert "'extra' belongs to no flag" in twinops("import-flags", *words[:4], "extra").err


def test_a_folder_named_after_the_date_is_left_to_the_user(twinops):
    Path("go.sh").write_text(f'python wan_distillation_pipeline.py {MODEL} --mode distillation --output_dir "$(date)"')
    config, said = imported(twinops, "go.sh")
    assert config.recipe == "dmd" and said.endswith("train FILE.toml\n") and "--output_dir: line 1 computes it" in said
    assert imported(twinops, "go.sh", "--output_dir", "mine")[1].endswith("train FILE.toml --out mine\n")


@pytest.mark.parametrize(
    ("model", "preset", "shift", "is_chinese"),
    [
        ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", "wan-1.3b-dmd", 3, False),
        ("Wan-AI/Wan2.1-T2V-14B-Diffusers", "wan-14b-dmd", 5, False),
        ("Wan-AI/Wan2.1-I2V-14B-480P-Diffusers", "wan-14b-dmd", 3, False),
        ("weizhou03/Wan2.1-Fun-1.3B-InP-Diffusers", "wan-1.3b-dmd", 3, True),
        ("FastVideo/FastWan2.1-T2V-1.3B-Diffusers", "wan-1.3b-dmd", 8, False),
        ("FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers", "wan22-5b-dmd", 5, True),
        ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", "wan22-a14b-dmd", 12, True),
        ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", "wan22-i2v-a14b", 5, True),
    ],
)
def test_a_model_has_the_defaults_of_fastvideos_registry(twinops, model, preset, shift, is_chinese):
    config, _ = imported(twinops, "--model_path", model, "--mode", "distillation")
    assert f'preset = "{preset}"' in Path("imported.toml").read_text()
    assert (config.flow.shift, not config.negative_prompt.isascii(), config.lora.rank) == (shift, is_chinese, 0)


def test_self_forcing_has_the_defaults_of_fastvideos_script(twinops):
    flags = "--dfake_gen_update_ratio 4 --generator_update_interval 9 --num_frame_per_block 1 --betas 0,0.999"
    config, _ = imported(twinops, *SELF_FORCING.split(), *flags.split(), "--VSA_sparsity", 0.9)
    distill, attention = config.distill, config.attention
    assert (config.recipe, attention.kind, attention.block_frames, attention.sparsity) == (
        "self-forcing",
        "causal",
        1,
        0,
    )
    assert (distill.student_every, distill.same_step, distill.simulate, distill.guidance) == (4, False, True, 4.5)
    assert (config.optimizer.betas, distill.critic_betas, distill.critic_lr) == ((0, 0.999), (0.9, 0.999), None)


def test_ode_initialisation_remakes_the_trajectories_of_fastvideos_preprocessing(twinops):
    flags = "ode_causal_pipeline.py --model_path a/SFWan2.1-T2V-1.3B-Diffusers --num_latent_t 21 --num_frames 77"
    flags += f" --warp_denoising_step --training_cfg_rate 0.1 --real_score_model_path {MODEL.split()[1]}"
    config, _ = imported(twinops, *flags.split())
    distill = config.distill
    assert (config.recipe, config.flow.shift, config.data.frames, config.ema.decay) == ("ode", 5, 81, 0)
    assert (distill.timesteps, distill.warp, distill.caption_dropout) == ((1000, 750, 500, 250), True, 0.1)
    assert (distill.guidance, distill.teacher_steps) == (6, 48) and config.negative_prompt.isascii()


def test_ti2v_is_given_no_first_frame(twinops):
    assert imported(twinops, "--model_path", "Wan-AI/Wan2.2-TI2V-5B-Diffusers")[0].flow.first_frame == 0


def test_other_weights_are_the_students_alone(twinops):
    flags = f"{MODEL} --mode distillation --init_weights_from_safetensors tuned/transformer/model.safetensors"
    config, _ = imported(twinops, *flags.split())
    assert config.start_from.endswith("tuned/transformer")
    assert config.encoders == config.distill.teacher == config.distill.critic == MODEL.split()[1]


@pytest.mark.parametrize(
    ("name", "share"),
    [
        ("constant_with_warmup", lambda progress: 1),
        ("linear", lambda progress: 1 - progress),
        ("cosine", lambda progress: math.cos(math.pi * progress / 2) ** 2),
        ("cosine_with_min_lr", lambda progress: max(0.5, math.cos(math.pi * progress / 2) ** 2)),
    ],
)
def test_a_schedule_has_fastvideos_rates(twinops, name, share):
    flags = f"{MODEL} --learning_rate 1 --max_train_steps 14 --lr_warmup_steps 4 --lr_scheduler {name}"
    optimizer = imported(twinops, *flags.split())[0].optimizer
    wanted = [step / 4 for step in range(1, 4)] + [share(step / 10) for step in range(11)]
    assert [learning_rate(optimizer, step, 14) for step in range(1, 15)] == pytest.approx(wanted)


def test_the_ramp_ends_where_floor_division_ends_it(twinops):
    config, said = imported(twinops, *f"{MODEL} --VSA_sparsity 0.6 --VSA_decay_rate 0.02".split())
    assert config.attention.sparsity == 0.58 and "the ramp ends at 0.58" in said


def test_an_imported_command_trains(twinops):
    small = ["--frames", 3, "--height", 8, "--width", 8]
    assert (
        twinops(
            "train", "wan-tiny", *small, "--steps", 1, "--ops", "reference", "--validate-every", 0, "--out", "a"
        ).status
        == 0
    )
    assert twinops("export", "--model", "a", "--out", "base").status == 0
    flags = "--model_path base --num_frames 3 --num_height 8 --num_width 8 --max_train_steps 2 --output_dir b"
    result = twinops("import-flags", *flags.split(), "--gradient_accumulation_steps", 2, "--out", "b.toml")
    assert twinops(*shlex.split(result.err.rpartition("to train: twinops ")[2]), "--ops", "reference").status == 0
    assert [row["tokens"] for row in metrics(Path("b"))] == [16, 16]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"python train.py {MODEL} --mixed_precision fp16 --lr_scheduler polynomial", "--mixed_precision: on a GPU"),
        (f"python train.py {MODEL} --resume_from_checkpoint old", "optimizer state cannot be read"),
        (f"python train.py {MODEL} --learning_rat 1", "did you mean --learning_rate?"),
        (f"python train.py {MODEL} --learning_rate 4,8", "must be one number"),
        (f"python train.py {MODEL} --data_path a,b:2", "a run reads one folder"),
        (f"python train.py {MODEL} --mode inference", "--mode: a training command"),
        (f"python train.py {MODEL} --init_weights_from_safetensors ode.safetensors", "in a folder of its own"),
        (f"python train.py {MODEL} --lora_training --lora_target_modules blocks.3.", "chooses blocks by number"),
        (f"go() {{ LR=${{1:-1}}; python train.py {MODEL} --learning_rate $LR; }}\ngo 2", "a function's argument"),
        (f"LR=1\nfor n in 1 2; do python train.py {MODEL} --learning_rate $LR; LR=2; done", "$LR is set on line 2"),
        (f"LR=1\nset_up() {{ LR=2; }}\npython train.py {MODEL} --learning_rate $LR", "$LR is set on line 2"),
        (f"python train.py {MODEL} --num_gpus 4 --sp_size 3", "This would work"),
        (
            f"python train.py {MODEL} --data_path $NOWHERE",
            "--data_path: its value is not known, since $NOWHERE is not set",
        ),
        (f"export MY_KEY=hush\nB=$MY_KEY\npython train.py {MODEL} --data_path s3://$B", "$MY_KEY may be a secret"),
        (f"LR=1\nif true; then LR=2; fi\npython train.py {MODEL} --learning_rate $LR", "$LR is set on line 2"),
        (f"python train.py {MODEL} $MORE", "words that are not known, since $MORE is not set"),
        (f"FASTVIDEO_ATTENTION_BACKEND=VMOBA_ATTN python train.py {MODEL}", "and not VMOBA_ATTN"),
        (f"python wan_consistency_pipeline.py {MODEL}", "is not fine-tuning, DMD"),
        (f"python {SELF_FORCING} --num_latent_t 42", "so it must be 21"),
        (f"python {SELF_FORCING} --last_step_only", "each of the student's steps"),
        (f"python {SELF_FORCING} --lr_scheduler cosine", "5 times as slowly"),
        (f"python ode_causal_pipeline.py {MODEL}", "name the model that made FastVideo's"),
        ("python train.py --model_path FastVideo/LTX2-Distilled-Diffusers", "is not Wan 2.1"),
        ("python train.py --model_path me/wan2.2-tuned", "which Wan 2.2 it is"),
        (f"python a.py {MODEL}\npython b.py {MODEL}", "training commands on lines 1 and 2"),
        ("ls\nflags=(\n", "is not valid shell"),
        ("A=xx\n" + "A=$A$A\n" * 60, "over the limit"),
    ],
)
def test_what_cannot_be_honoured_is_refused(twinops, command, message):
    Path("go.sh").write_text(command + "\n")
    result = twinops("import-flags", "go.sh", "--out", "go.toml")
    assert result.status == 2 and message in result.err and "hush" not in result.err and not Path("go.toml").exists()


PARTS = [
    "-x",
    "é/y",
    "'a  b'",
    '"$A"',
    "$A",
    "${A}z",
    '"p $N q"',
    '" $A "',
    '"${L[@]}"',
    "${L[@]}",
    '"${L[*]}"',
    "${L[1]}",
]
PARTS += ['""', "$E", '"$E"', "$((N * 2 + 1))", '"${U:-d e}"', "${N:-4}", r"\ ", r'"\$A \" \n"', ".3", "="]


@given(st.lists(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("".join), min_size=1, max_size=4))
def test_words_are_those_that_bash_makes(tmp_path_factory, words):
    script = tmp_path_factory.getbasetemp() / "words.sh"
    start = "A='one two'; N=7; E=\nL=(u 'v w')\nshow() { printf '%s\\0' \"$@\"; }\n"
    script.write_text(f"{start}show --model_path {' '.join(words)} end\n")
    wanted = subprocess.run(["bash", script], capture_output=True, text=True, check=True).stdout.split("\0")[:-1]
    assert read_command(script)[1:] == wanted
