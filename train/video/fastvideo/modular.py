"""Convert the YAML configs of FastVideo's modular trainer, which is its fastvideo/train/."""

import re
from typing import Any

from twinops.errors import UsageError
from twinops.train.video.fastvideo.conversion import (
    CAUSAL,
    CAUSAL_FRAMES,
    SIGMA_FLAGS,
    UNREAD,
    VSA,
    Imported,
    TrainingConversion,
)
from twinops.train.video.fastvideo.flags import Flags, count, names, number, numbers, switch, whole
from twinops.train.video.noise import TIMESTEPS, shift_sigma

_SECTIONS = {
    "training": ("dit_precision",),
    "training.distributed": ("num_gpus", "sp_size", "tp_size", "hsdp_replicate_dim", "hsdp_shard_dim"),
    "training.data": (
        *("data_path", "train_batch_size", "training_cfg_rate", "seed"),
        *("num_frames", "num_height", "num_width", "num_latent_t"),
    ),
    "training.optimizer": (
        *("learning_rate", "betas", "weight_decay"),
        *("lr_scheduler", "lr_warmup_steps", "min_lr_ratio", "lr_num_cycles", "lr_power"),
    ),
    "training.loop": ("max_train_steps", "gradient_accumulation_steps"),
    "training.checkpoint": ("output_dir",),
    "training.model": (*SIGMA_FLAGS, "precondition_outputs", "enable_gradient_checkpointing_type"),
    "method": ("fake_score_learning_rate", "fake_score_betas", "fake_score_lr_scheduler"),
}
_KEYS = {name: f"{section}.{name}" for section, names in _SECTIONS.items() for name in names}
_RECIPES = {"FineTuneMethod": "flow", "DMD2Method": "dmd", "SelfForcingMethod": "self-forcing", "KDCausalMethod": "ode"}
_MODEL_SHIFTS = {"WanModel": 3.0, "WanCausalModel": 3.0, "HunyuanModel": 7.0}
_CALLBACKS = {"GradNormClipCallback": "grad_clip", "EMACallback": "ema", "ValidationCallback": "validation"}
_ROLLOUTS = dict.fromkeys(("simulate", "sim"), True) | dict.fromkeys(("data_latent", "data", "vae_latent"), False)
_STUDENT = "models.student"
_NO_SETTING = "twinops has no such setting"


class ModularConversion(TrainingConversion):
    NO_EFFECT = {  # noqa: RUF012
        "training.data.dataloader_num_workers": "the next batch is read while the GPU works",
        "training.data.preprocessed_data_type": "the data's columns say what it holds",
        "training.tracker.run_name": "a run is named after its folder",
        "training.tracker.entity": "set WANDB_ENTITY",
        "training.model.moba_config": "attention is not V-MoBA",
        **dict.fromkeys(("training.vsa.decay_rate", "training.vsa.decay_interval_steps", "method.attn_kind"), UNREAD),
        **dict.fromkeys(("training.distributed.pin_cpu_memory", "training.vsa.cache_tile_buf"), _NO_SETTING),
    }

    def __init__(self, flags: Flags) -> None:
        super().__init__(flags)
        # Under `training`, FastVideo takes 0 and false for the default.
        for key in flags.under("training"):
            if re.fullmatch(r"0+(\.0*)?|false", " ".join(flags.left[key]), re.IGNORECASE):
                del flags.left[key]
                if key.endswith(("min_lr_ratio", "logit_std", "mode_scale")):
                    self.no_effect.append(f"--{key}: FastVideo takes its default for 0")

    def key(self, name: str) -> str:
        return _KEYS.get(name, name)

    def result(self) -> Imported:
        own_shift = self._student()
        recipe, shift = self.settings["recipe"], self.take("pipeline.flow_shift", number, self.model.shift)
        self.data(seed=0)
        schedule = self.optimizer(warmup=0)
        ranks = self.ranks(sequence_over_all=True)
        self._attention()
        if recipe == "flow":
            self.settings |= {"flow.shift": own_shift, "sample.shift": shift}
            if shift != own_shift:
                why = f"it is for validation clips alone, since FastVideo trains with {_STUDENT}.flow_shift"
                self.note("pipeline.flow_shift", f"{why}, which is {own_shift:g}")
            self.fine_tuning(mode_scale=1.0)
        elif recipe == "ode":
            self._ode(shift)
        elif recipe == "self-forcing":
            self._self_forcing()
            self._distillation(schedule, shift, shift)
        else:
            self._distillation(schedule, own_shift, shift)
        self._callbacks()
        self._saving()
        return self.imported(ranks)

    def _class(self, section: str) -> str:
        return self.take(f"{section}._target_", str, "").rpartition(".")[2]

    def _student(self) -> float:
        """Convert the method's name and the trained model, and return the shift of that model's own scheduler."""
        kind, method, place = self._class(_STUDENT), self._class("method"), self.take(f"{_STUDENT}.init_from", str)
        if kind and kind not in _MODEL_SHIFTS:
            raise UsageError(f"{kind} is not Wan 2.1 or 2.2, HunyuanVideo or HunyuanVideo-1.5, which twinops trains")
        if not (kind and method and place):
            raise self.stop(f"the config needs method._target_, {_STUDENT}._target_ and {_STUDENT}.init_from")
        if method not in _RECIPES:
            raise UsageError(f"twinops has no method like {method}: it has {', '.join(_RECIPES)}")
        self.settings["recipe"] = _RECIPES[method]
        if (is_causal := kind == "WanCausalModel") != (_RECIPES[method] in CAUSAL):
            self.refuse(f"{_STUDENT}._target_", f"{method} is {'not ' * is_causal}for a causal model")
        self.open_model(place, kind)
        if kind == "HunyuanModel":
            self.note(f"{_STUDENT}._target_", "the text's padding is masked, where FastVideo's trainer attends to it")
        if self.model.has_experts:
            self.refuse(f"{_STUDENT}.init_from", "FastVideo would train its high-noise expert alone, at every sigma")
        self.copy("training.model_path", "encoders", str)
        self.student_weights(f"{_STUDENT}.transformer_override_safetensor")
        self.require(f"{_STUDENT}.trainable", switch, True, "the student is trained")
        self.require(f"{_STUDENT}.disable_custom_init_weights", switch, False, "it is for a teacher or a critic")
        shared = self.take("enable_gradient_checkpointing_type", str)
        self.memory(self.take(f"{_STUDENT}.enable_gradient_checkpointing_type", str, shared))
        self.settings |= self._lora(_STUDENT)
        return self.take(f"{_STUDENT}.flow_shift", number, _MODEL_SHIFTS[kind])

    def _lora(self, role: str) -> dict[str, Any]:
        if not self.take(f"{role}.lora.enable", switch):
            self.ignore([f"{role}.lora"], "lora.enable is off")
            return {"lora.rank": 0}
        if not self.has(f"{role}.lora.rank"):
            self.refuse(f"{role}.lora.rank", "LoRA needs it")
        rank = self.take(f"{role}.lora.rank", count, 1)
        alpha = int(self.take(f"{role}.lora.alpha", number, rank))
        return {
            "lora.rank": rank,
            "lora.alpha": alpha,
            "lora.targets": self.lora_targets(f"{role}.lora.target_modules"),
        }

    def _attention(self) -> None:
        sparsity, name = self.take("training.vsa.sparsity", number, 0.0), f"{_STUDENT}.attention_backend"
        if backend := self.take(name, str.upper):
            self.require_backend(backend, name)
        elif backend := self.flags.backend:
            self.require_backend(backend)
        elif sparsity:
            backend = VSA
        elif re.search("turbodiffusion|turbowan", self.model.name):  # for which FastVideo chooses this one
            self.require_backend("SLA_ATTN", name)
        if self.settings["recipe"] in CAUSAL:
            self.no_effect += ["--training.vsa.sparsity: FastVideo's causal Wan has no VSA either"] * bool(sparsity)
            return
        if backend == VSA and not self.model.preset.startswith("wan"):
            self.refuse("training.vsa.sparsity", "FastVideo has no VSA for this model")
        if sparsity and backend != VSA:
            self.no_effect.append("--training.vsa.sparsity: attention is dense")
        kind, sparsity = ("vsa", sparsity) if backend == VSA else ("dense", 0.0)
        self.settings |= {"attention.kind": kind, "attention.sparsity": sparsity}

    def _causal_model(self, block: int) -> None:
        window = self.take("pipeline.dit_config.local_attn_size", whole, -1)
        sink = self.take("pipeline.dit_config.sink_size", whole, 0)
        if window == -1:
            window, sink = max(CAUSAL_FRAMES, self.settings.get("data.latent_frames", 0)), 0
        self.causal_attention(block, window, sink)

    def _self_forcing(self) -> None:
        self._causal_model(block := self.take("method.chunk_size", count, 3))
        if rest := self.settings.get("data.latent_frames", 0) % block:
            self.note("num_latent_t", f"the {rest} frames left over are a last block, where FastVideo's join the first")
        self.copy("method.same_step_across_blocks", "distill.same_step", switch, False)
        self.copy("method.context_noise", "distill.context_noise", number, 0.0)
        self.copy("method.start_gradient_frame", "distill.first_gradient_frame", whole, 0)
        self.require("method.student_sample_type", str.lower, "sde", "each step adds fresh noise, as under sde")
        self.require("method.last_step_only", switch, False, "each of the student's steps is trained")
        self.require("method.enable_gradient_in_rollout", switch, True, "the student would learn nothing")
        self.ignore(("method.min_timestep_ratio", "method.max_timestep_ratio"), "FastVideo reads it only in DMD")
        self.ignore([f"{_STUDENT}.num_frames_per_block"], "a rollout's blocks have method.chunk_size")

    def _ode(self, shift: float) -> None:
        self._causal_model(block := self.take(f"{_STUDENT}.num_frames_per_block", count, 3))
        if self.take("method.num_frames_per_block", count, 3) != block:
            self.refuse("method.num_frames_per_block", f"it must be the student's, {block}")
        self.settings |= {"flow.shift": shift, "distill.teacher": self._other_model("teacher", trainable=False)}
        if not (timesteps := self.take("method.t_list", numbers, [])[:-1]):
            self.refuse("method.t_list", "the method needs the student's timesteps, and then 0")
        self.require("method.student_sample_steps", count, len(timesteps), "it must be one less than t_list is long")
        self.settings |= {"distill.timesteps": timesteps, "distill.warp": False, "distill.guidance": 1.0}
        self.copy("method.teacher_inference_steps", "distill.teacher_steps", count, 48)
        self.require("training_cfg_rate", number, 0.0, "every trajectory is made with its caption")
        self.note("method._target_", "a block may also be clean, as the cache will be, and the loss is not halved")
        self.generated_size()
        self.ignore(["method.teacher_guidance_scale"], "FastVideo never guides its teacher; distill.guidance would")
        self.ignore(["method.teacher_path_cache"], "the trajectories are made anew, in distill.trajectories")

    def _other_model(self, role: str, *, trainable: bool) -> str | None:
        """Return where a teacher or a critic starts from."""
        section = f"models.{role}"
        kind, place = self._class(section), self.take(f"{section}.init_from", str)
        if place is None:
            self.refuse(f"{section}.init_from", "the method needs it")
        elif kind != ("HunyuanModel" if self.model.preset == "hunyuan" else "WanModel"):
            self.refuse(f"{section}._target_", f"the {role} is of the student's family, and is not causal")
        elif "a14b" in place.lower():
            self.refuse(f"{section}.init_from", "FastVideo would use its high-noise expert alone, at every sigma")
        self.require(f"{section}.trainable", switch, trainable, f"a {role} is {'trained' if trainable else 'frozen'}")
        self.require_backend(self.take(name := f"{section}.attention_backend", str.upper), name)
        self.ignore([f"{section}.flow_shift"], "all the models have the student's table of sigmas")
        self.ignore([f"{section}.enable_gradient_checkpointing_type"], "the student's holds for all")
        weights = f"{section}.transformer_override_safetensor"
        if self.take(f"{section}.disable_custom_init_weights", switch):
            self.ignore([weights], "disable_custom_init_weights is on")
        return self.other_weights(weights) or place

    def _distillation(self, schedule: str, own_shift: float, shift: float) -> None:
        self.settings["distill.teacher"] = self._other_model("teacher", trainable=False)
        self.settings["distill.critic"] = self._other_model("critic", trainable=True)
        if not self._lora("models.critic").items() <= self.settings.items():
            self.refuse("models.critic.lora", "student and critic have the same LoRA, or none")
        self.settings["distill.student_every"] = max(1, self.take("method.generator_update_interval", whole, 1))
        self.require_constant(schedule)
        timesteps = self.take("method.dmd_denoising_steps", numbers, [])
        warps = self.take("method.warp_denoising_step", switch, False)
        if not timesteps:
            self.refuse("method.dmd_denoising_steps", "the method needs it")
        if warps and own_shift != shift:
            timesteps, warps = [TIMESTEPS * shift_sigma(t / TIMESTEPS, own_shift) for t in timesteps], False
            self.note("method.warp_denoising_step", f"done here, since FastVideo warps by {_STUDENT}.flow_shift")
        self.settings |= {"flow.shift": shift, "distill.timesteps": timesteps, "distill.warp": warps}
        self.settings["distill.min_noise"] = self.take("method.min_timestep_ratio", number) or 1 / TIMESTEPS
        self.copy("method.max_timestep_ratio", "distill.max_noise", number, 1.0)
        self.copy("method.real_score_guidance_scale", "distill.guidance", number, 1.0)
        self._negative_text()
        if (simulates := _ROLLOUTS.get(self.take("method.rollout_mode", str.lower))) is None:
            self.refuse("method.rollout_mode", "it must be simulate or data_latent")
        self.distillation(schedule, simulates=bool(simulates))

    def _negative_text(self) -> None:
        policy = self.take(name := "method.cfg_uncond.text", str.lower, "negative_prompt")
        if policy == "zero":
            self.settings["distill.zero_negative"] = True
        elif policy == "keep":
            self.settings["distill.guidance"] = 1.0
            self.note(name, "no guidance, since both of the teacher's passes would have the same text")
        elif policy != "negative_prompt":
            self.refuse(name, "it must be negative_prompt, zero or keep")
        self.ignore(["method.cfg_uncond"], "text is the only condition")

    def _callbacks(self) -> None:
        self.settings |= {"optimizer.clip_norm": 0.0, "validation.every": 0}
        seen = set[str]()
        for name in dict.fromkeys(key.split(".")[1] for key in self.flags.under("callbacks") if "." in key):
            self.take(section := f"callbacks.{name}", str)
            kind = _CALLBACKS.get(target, "") if (target := self._class(section)) else name
            if kind not in _CALLBACKS.values() or kind in seen:
                self.refuse(section, f"twinops has one each of {', '.join(_CALLBACKS.values())}")
                self.ignore([section], "")
            elif kind == "grad_clip":
                self.settings["optimizer.clip_norm"] = max(0.0, self.take(f"{section}.max_grad_norm", number, 1.0))
                self.ignore([f"{section}.log_grad_norms"], "the norm is always logged")
            elif kind == "ema":
                self._ema(section)
            else:
                self._validation(section)
            seen.add(kind)

    def _ema(self, section: str) -> None:
        decay = self.take(f"{section}.decay", number, 0.9999)
        if (every := self.settings.get("distill.student_every", 1)) > 1 and 0 < decay < 1:
            decay = round(decay**every, 12)
            why = f"FastVideo updates the EMA on every step, and twinops with the student, once in {every}"
            self.note(f"{section}.decay", f"{decay:.6g}, since {why}")
        self.settings |= {"ema.decay": decay, "sample.ema": True}
        self.copy(f"{section}.start_iter", "ema.start_step", whole)

    def _validation(self, section: str) -> None:
        if self.copy(f"{section}.every_steps", "validation.every", whole, 100):
            self.copy(f"{section}.dataset_file", "sample.prompts", str)
        if self.settings["validation.every"] and self.settings["recipe"] == "flow":
            self.preview_steps(f"{section}.sampling_steps", 40)
            self.copy(f"{section}.guidance_scale", "sample.guidance", number)
        # None of the rest changes what is learned.
        self.ignore(self.flags.under(section), "validation clips are sampled as `twinops generate` would")

    def _saving(self) -> None:
        section = "training.checkpoint"
        every = self.copy(f"{section}.training_state_checkpointing_steps", "checkpoint.every", whole, 0)
        if self.copy(f"{section}.checkpoints_total_limit", "checkpoint.keep", count) is None:
            self.settings["checkpoint.keep_every"] = every
        resumed = self.take(name := f"{section}.resume_from_checkpoint", str)
        if resumed and resumed.lower() == "latest":
            self.note(name, "the run starts at step 0, since FastVideo's checkpoints cannot be read; --resume goes on")
        elif resumed:
            self.refuse(name, "FastVideo's optimizer state cannot be read: start from its exported weights")
        if "wandb" in self.take("training.tracker.trackers", names, ["wandb"]):
            self.copy("training.tracker.project_name", "logging.wandb_project", str)
        self.ignore(["training.tracker.project_name"], "Weights & Biases is not among the trackers")
