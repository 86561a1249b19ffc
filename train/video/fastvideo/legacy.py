"""Convert the flags of FastVideo's scripts: the older trainers in its fastvideo/training/, and preprocessing."""

import re
from pathlib import Path

from twinops.errors import UsageError
from twinops.train.video.fastvideo.catalogue import Model
from twinops.train.video.fastvideo.conversion import (
    CAUSAL,
    CAUSAL_FRAMES,
    UNREAD,
    VSA,
    Conversion,
    Imported,
    TrainingConversion,
)
from twinops.train.video.fastvideo.flags import Flags, count, number, numbers, switch, whole
from twinops.train.video.fastvideo.script import BACKEND

_OTHER_METHODS = re.compile("ode_|ode\\b|causal|consistency|anyflow|_rl_|nft")
_DISTILLING = (
    *("real_score_model_path", "fake_score_model_path", "dmd_denoising_steps", "generator_update_interval"),
    *("real_score_guidance_scale", "min_timestep_ratio", "max_timestep_ratio", "simulate_generator_forward"),
    *("warp_denoising_step", "fake_score_learning_rate", "fake_score_lr_scheduler", "fake_score_betas"),
)
_PREVIEWS = "validation_dataset_file", "validation_steps", "validation_sampling_steps", "validation_guidance_scale"
_EMA = "ema_decay", "ema_start_step", "use_ema"
_SPARSE = "vsa_sparsity", "vsa_decay_rate", "vsa_decay_interval_steps"

_TASKS = "t2v", "i2v", "text_only", "ode_trajectory"
_SHARED = "model_path", "mode", "workload_type"


class LegacyConversion(TrainingConversion):
    NO_EFFECT = {  # noqa: RUF012
        **dict.fromkeys(("num_euler_timesteps", "not_apply_cfg_solver", "multi_phased_distill_schedule"), UNREAD),
        "validation_preprocessed_path": UNREAD,
        "checkpoints_total_limit": f"{UNREAD}; twinops keeps as many as checkpoint.keep says",
        "train_sp_batch_size": "a sequence group's batch is --train_batch_size",
        "dataloader_num_workers": "the next batch is read while the GPU works",
        "wandb_run_name": "a run is named after its folder",
        "workload_type": "the model says whether it takes an image",
        "vae_precision": "training reads latents, and the VAE only decodes validation clips",
        **dict.fromkeys(("allow_tf32", "master_weight_type"), "training is bf16 on fp32 weights"),
        **dict.fromkeys(("log_visualization", "visualization_steps"), "only validation clips are sampled"),
        **dict.fromkeys(("cache_dir", "logging_dir", "master_port"), "twinops has no such setting"),
        **dict.fromkeys(("vsa_cache_tile_buf", "pin_cpu_memory"), "twinops has no such setting"),
    }

    def result(self) -> Imported:
        self._model()
        self.settings["recipe"] = recipe = self._recipe()
        self.student_weights("init_weights_from_safetensors")
        self.require("mixed_precision", str, "bf16", "on a GPU, twinops computes in bf16")
        self.memory(self.take("enable_gradient_checkpointing_type", str))
        self._lora()
        self.data(seed=42)
        schedule = self.optimizer(warmup=10)
        self.copy("max_grad_norm", "optimizer.clip_norm", number, 0.0)
        ranks = self.ranks(sequence_over_all=False)
        self.copy("dist_timeout", "parallel.timeout", number)
        if recipe in CAUSAL:
            self._causal_model()
        else:
            self._attention(distils=recipe == "dmd")
        if recipe == "flow":
            self._fine_tuning()
        elif recipe == "ode":
            self._ode()
        else:
            self._distillation(schedule)
        self._validation()
        self._saving()
        return self.imported(ranks)

    def _model(self) -> None:
        places = [self.take(name, str) for name in ("pretrained_model_name_or_path", "model_path")]
        if not (place := places[0] or places[1]):
            raise self.stop("the command names no model with --model_path")
        if places[1] not in (None, place):
            self.no_effect.append("--model_path: training starts from --pretrained_model_name_or_path")
        self.open_model(place, self.flags.entry_point)
        if self.model.has_experts:
            self.note("model_path", "each expert trains on its own range of noise, which is not so in FastVideo")

    def _recipe(self) -> str:
        entry_point, mode = self.flags.entry_point, self.take("mode", str, "").lower()
        if self.take("inference_mode", switch):
            self.refuse("inference_mode", "this is no training command: see `twinops generate`")
        if mode not in ("", "finetuning", "distillation"):
            self.refuse("mode", "a training command has finetuning or distillation")
        if "self_forcing" in entry_point or "ode_causal" in entry_point:
            return "self-forcing" if "self_forcing" in entry_point else "ode"
        if _OTHER_METHODS.search(entry_point):
            raise UsageError(f"{entry_point} is not fine-tuning, DMD, Self-Forcing or its ODE initialisation")
        distils = "distill" in (entry_point or mode) if entry_point or mode else any(map(self.has, _DISTILLING))
        return "dmd" if distils else "flow"

    def _lora(self) -> None:
        self.settings["lora.rank"] = 0
        if self.take("lora_training", switch):
            self.copy("lora_rank", "lora.rank", count, 32)
            self.copy("lora_alpha", "lora.alpha", number)
            self.settings["lora.targets"] = self.lora_targets("lora_target_modules")
        self.ignore(("lora_rank", "lora_alpha", "lora_target_modules"), "--lora_training is off")

    def _attention(self, *, distils: bool) -> None:
        backend = self.take("attention_backend", str) or self.flags.backend or None
        sparsity = self.take("vsa_sparsity", number, 0.0) if backend in (None, VSA) else 0.0
        if backend is None and sparsity:
            self.note("vsa_sparsity", f"{BACKEND} is taken to be {VSA}; under any other, attention was dense")
        self.require_backend(backend)
        if not (sparsity or backend == VSA):
            self.settings |= {"attention.kind": "dense", "attention.sparsity": 0.0}
            return self.ignore(_SPARSE, "attention is dense")
        rate, every = self.take("vsa_decay_rate", number, 0.01), self.take("vsa_decay_interval_steps", whole, 1)
        if rate > 0 and not (distils and every <= 1):
            self.settings |= {"ramp.rate": rate, "ramp.every": every}
            # Floats' own floor division, as in FastVideo, under which 0.6 // 0.02 is 29.
            if (reached := round(rate * (sparsity // rate), 12)) != sparsity:
                self.note("vsa_sparsity", f"the ramp ends at {reached}, its last whole step")
                sparsity = reached
        self.settings |= {"attention.kind": "vsa", "attention.sparsity": sparsity}

    def _causal_model(self) -> None:
        self.require("override_transformer_cls_name", str, "CausalWanTransformer3DModel", "the student is causal")
        if not self.model.preset.startswith("wan") or self.model.has_experts:
            self.refuse("model_path", "a causal student is one Wan transformer")
        self.require_backend(self.take("attention_backend", str) or self.flags.backend)
        self.ignore(_SPARSE, "FastVideo's causal Wan has no VSA either")
        self.causal_attention(self.take("num_frame_per_block", count, 3))

    def _ode(self) -> None:
        self.copy("flow_shift", "flow.shift", number, self.model.shift)
        if teacher := self.copy("real_score_model_path", "distill.teacher", str):
            self.settings.pop("negative_prompt", None)
            if negative := Model.at(teacher, "wan").negative_prompt:
                self.settings["negative_prompt"] = negative
        else:
            self.refuse("real_score_model_path", "the trajectories are made anew: name the model that made FastVideo's")
        # As FastVideo's preprocessing and its trainer fix them.
        self.settings |= {"distill.teacher_steps": 48, "distill.guidance": 6.0}
        self.settings |= {"distill.timesteps": [1000.0, 750.0, 500.0, 250.0], "distill.warp": True}
        self.note("data_path", "only its text is read, and the teacher makes the trajectories before the first step")
        self.require("warp_denoising_step", switch, True, "FastVideo needs it too")
        self.copy("training_cfg_rate", "distill.caption_dropout", number, 0.0)
        self.generated_size()
        self.ignore(_DISTILLING, "FastVideo's ODE initialisation does not train by it either")
        self.ignore(_EMA, "FastVideo keeps no EMA here either")

    def _self_forcing(self, schedule: str) -> None:
        self.copy("dfake_gen_update_ratio", "distill.student_every", count, 5)
        self.require_constant(schedule)
        self.copy("same_step_across_blocks", "distill.same_step", switch, False)
        self.copy("context_noise", "distill.context_noise", number, 0.0)
        self.require("last_step_only", switch, False, "each of the student's steps is trained")
        self.require("independent_first_frame", switch, False, "the first block is as long as the others")
        if self.settings.get("data.latent_frames", CAUSAL_FRAMES) != CAUSAL_FRAMES:
            why = f"FastVideo would draw a length from {CAUSAL_FRAMES} up, and score only its end"
            self.refuse("num_latent_t", f"{why}, so it must be {CAUSAL_FRAMES}")
        self.ignore(("generator_update_interval", "simulate_generator_forward"), UNREAD)
        self.ignore(("enable_gradient_masking", "gradient_mask_last_n_frames"), UNREAD)

    def _fine_tuning(self) -> None:
        self.settings["flow.shift"] = 1.0
        self.copy("flow_shift", "sample.shift", number, self.model.shift)
        self.note("flow_shift", "it is for validation clips alone, since FastVideo fine-tunes with a shift of 1")
        self.fine_tuning(mode_scale=1.29)
        self.ignore(_DISTILLING, "the command fine-tunes, and does not distil")
        self.ignore(_EMA, "FastVideo keeps an EMA only when it distils")

    def _distillation(self, schedule: str) -> None:
        self.copy("flow_shift", "flow.shift", number, self.model.shift)
        pipeline = self.settings.get("encoders")  # set if the student has other weights, which are for it alone
        self.copy("real_score_model_path", "distill.teacher", str, pipeline)
        self.copy("fake_score_model_path", "distill.critic", str, pipeline)
        self.copy("dmd_denoising_steps", "distill.timesteps", numbers)
        self.copy("warp_denoising_step", "distill.warp", switch, False)
        if forces := self.settings["recipe"] == "self-forcing":
            self._self_forcing(schedule)
        else:
            self.copy("generator_update_interval", "distill.student_every", count, 5)
        self.settings["distill.min_noise"] = self.take("min_timestep_ratio", number, 0.2) or 0.001
        self.copy("max_timestep_ratio", "distill.max_noise", number, 0.98)
        self.settings["distill.guidance"] = guidance = 1 + self.take("real_score_guidance_scale", number, 3.5)
        self.note("real_score_guidance_scale", f"{guidance:g}, since guidance here counts from the negative prompt")
        self.distillation(schedule, simulates=forces or self.take("simulate_generator_forward", switch, False))
        self.copy("ema_decay", "ema.decay", number, 0.999)
        self.copy("ema_start_step", "ema.start_step", whole)
        self.copy("use_ema", "sample.ema", switch)

    def _validation(self) -> None:
        if self.settings["recipe"] != "flow":
            self.ignore(_PREVIEWS[2:], "a student is sampled at its own steps, without guidance")
        if not self.take("log_validation", switch):
            self.settings["validation.every"] = 0
            return self.ignore(_PREVIEWS, "--log_validation is off")
        self.copy("validation_dataset_file", "sample.prompts", str)
        self.copy("validation_steps", "validation.every", whole)
        self.preview_steps("validation_sampling_steps")
        self.copy("validation_guidance_scale", "sample.guidance", number)

    def _saving(self) -> None:
        self.copy("checkpointing_steps", "checkpoint.every", whole)
        self.copy("training_state_checkpointing_steps", "checkpoint.every", whole)
        self.copy("weight_only_checkpointing_steps", "checkpoint.snapshot_every", whole)
        self.copy("tracker_project_name", "logging.wandb_project", str)
        why = "FastVideo's optimizer state cannot be read: start from its exported weights with --model_path"
        self.require("resume_from_checkpoint", str, "", why)


class PreprocessingConversion(Conversion):
    NO_EFFECT = {  # noqa: RUF012
        **dict.fromkeys(("preprocess_video_batch_size", "dataloader_num_workers"), "clips are encoded one by one"),
        **dict.fromkeys(("samples_per_file", "flush_frequency"), "twinops sizes its own chunks"),
        **dict.fromkeys(("model_type", "validation_dataset_file", "num_latent_t", "cache_dir"), UNREAD),
        "text_max_length": "the text encoder's own limit holds",
        "video_loader_type": "FFmpeg decodes",
        "seed": "nothing is drawn",
        "flow_shift": "it is for trajectories",
    }

    def __init__(self, flags: Flags) -> None:
        super().__init__(flags)
        self._is_workflow = bool(flags.under("preprocess"))

    def key(self, name: str) -> str:
        return f"preprocess.{name}" if self._is_workflow and name not in _SHARED else name

    def result(self) -> Imported:
        if not (place := self.take("model_path", str)):
            raise self.stop("the command names no model with --model_path")
        self.open_model(place, self.flags.entry_point)
        self.require("mode", str.lower, "preprocess", "a preprocessing command has preprocess")
        if self._is_workflow:
            task = self.take(task_name := "workload_type", str.lower, "t2v")
            if self.take("dataset_type", str.lower, "hf") != "merged":
                self.refuse("dataset_type", "it must be merged: download the clips, and name their folder")
            clips, out = self._path("dataset_path"), self._path("dataset_output_dir") / "training_dataset"
        else:
            task = self.take(task_name := "preprocess_task", str.lower, "t2v")
            clips, out = self._path("data_merge_path"), self._path("output_dir") / "combined_parquet_dataset"
        if task not in _TASKS:
            self.refuse(task_name, f"it must be one of {', '.join(_TASKS)}")
        if task == "ode_trajectory":
            self.note(task_name, "only the text is encoded, since the ode recipe makes its own trajectories")
        self._clips(has_clips=task in ("t2v", "i2v"))
        table = self.table(self.model.preset, 1)
        return Imported(table, self.flags.launched or 1, str(out), self.converted, self.no_effect, str(clips))

    def _path(self, name: str) -> Path:
        if not self.has(name):
            self.refuse(name, "the command needs it")
        return Path(self.take(name, str, ""))

    def _clips(self, *, has_clips: bool) -> None:
        for name, key, default in (("num_frames", "frames", 163), ("max_height", "height", 480)):
            self.copy(name, f"data.{key}", count, default)
        self.copy("max_width", "data.width", count, 848)
        fps = self.copy("train_fps", "data.fps", number, 30.0)
        self.require("training_cfg_rate", number, 0.0, "captions are dropped in training, by flow.caption_dropout")
        self.require("do_temporal_sample", switch, False, "a clip is taken from its start")
        self.require("drop_short_ratio", number, 1.0, "every clip that is too short is skipped")
        lengths = self.take("video_length_tolerance_range", number, 2.0) * self.take("speed_factor", number, 1.0)
        if has_clips and fps > 0:
            seconds = lengths * self.settings["data.frames"] / fps
            why = f"a clip of over {seconds:.3g} seconds is taken from its start, where FastVideo skips it"
            self.note("video_length_tolerance_range", why)
