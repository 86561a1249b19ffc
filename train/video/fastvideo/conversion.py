"""Convert FastVideo's fine-tuning and distillation flags to settings. Absent flags have its defaults."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from twinops.errors import UsageError
from twinops.models.hub import is_hub_name
from twinops.models.video.folders import Description, is_diffusers_folder, transformer_folder
from twinops.train.checkpoint.storage import FORMAT_VERSION
from twinops.train.parallel.layout import Layout
from twinops.train.presets import PRESETS
from twinops.train.settings import nest, override
from twinops.train.video.fastvideo.script import BACKEND, gap_in

Value = TypeVar("Value")

_SWITCHES = dict.fromkeys(("true", "1", "yes"), True) | dict.fromkeys(("false", "0", "no"), False)

_VSA = "VIDEO_SPARSE_ATTN"
_DENSE = ("FLASH_ATTN", "TORCH_SDPA")
_OTHER_METHODS = re.compile("self_forcing|ode_|ode\\b|causal|consistency|anyflow|preprocess|_rl_|nft")
_UNREAD = "FastVideo's trainers do not read it either"
_NO_EFFECT = {
    **dict.fromkeys(("num_euler_timesteps", "not_apply_cfg_solver", "multi_phased_distill_schedule"), _UNREAD),
    "checkpoints_total_limit": f"{_UNREAD}; twinops keeps as many as checkpoint.keep says",
    "train_sp_batch_size": "a sequence group's batch is --train_batch_size",
    "dataloader_num_workers": "the next batch is read while the GPU works",
    "wandb_run_name": "a run is named after its folder",
    **dict.fromkeys(("allow_tf32", "master_weight_type"), "training is bf16 on fp32 weights"),
    **dict.fromkeys(("log_visualization", "visualization_steps"), "only validation clips are sampled"),
    **dict.fromkeys(("cache_dir", "logging_dir", "master_port"), "twinops has no such setting"),
}
_DISTILLING = (
    *("real_score_model_path", "fake_score_model_path", "dmd_denoising_steps", "generator_update_interval"),
    *("real_score_guidance_scale", "min_timestep_ratio", "max_timestep_ratio", "simulate_generator_forward"),
    *("warp_denoising_step", "fake_score_learning_rate", "fake_score_lr_scheduler", "fake_score_betas"),
)
_PREVIEWS = "validation_dataset_file", "validation_steps", "validation_sampling_steps", "validation_guidance_scale"
_SIGMA_FLAGS = "weighting_scheme", "logit_mean", "logit_std", "mode_scale"
_SPARSE = "vsa_sparsity", "vsa_decay_rate", "vsa_decay_interval_steps"


class Flags:
    """A command's flags, named in lower case with `_`. `problems` collects refusals, so that all are shown at once."""

    def __init__(self, words: Sequence[str]) -> None:
        entry = next((n for n, word in enumerate(words) if _is_entry_point(word)), None)
        launcher, own = (words[:entry], words[entry + 1 :]) if entry is not None else ((), words)
        self.entry_point = "" if entry is None else re.split(r"[/\\]", words[entry])[-1].lower()
        self.backend = next(
            (word.partition("=")[2] for word in reversed(words) if word.startswith(f"{BACKEND}=")), None
        )
        self.problems: list[str] = []
        self.left = _parsed([word for word in own if not word.startswith(f"{BACKEND}=")], strict=True)
        self.given, self._launcher = set(self.left), _parsed(launcher, strict=False)

    @property
    def launched(self) -> int | None:
        """The number of ranks that torchrun starts, if the command says."""
        nodes, each = (
            self._launcher.get(name, default)[:1] for name, default in (("nnodes", ["1"]), ("nproc_per_node", []))
        )
        counts = [int(word) for word in nodes + each if re.fullmatch("[1-9][0-9]{0,5}", word)]
        return math.prod(counts) if len(counts) == 2 else None

    def take(self, name: str, read: Callable[[str], Value], default: Value) -> Value:
        if (values := self.left.pop(name, None)) is None:
            return default
        try:
            if why := next(filter(None, map(gap_in, values)), None):
                raise ValueError(f"its value is not known, since {why}")
            if len(values) != 1 and (values or read is not switch):
                raise ValueError(f"it takes one value, and has {len(values)}")
            return read(values[0] if values else "true")
        except ValueError as error:
            self.refuse(name, str(error))
            return default

    def refuse(self, name: str, why: str) -> None:
        self.problems.append(f"--{name}: {why}")


def _is_entry_point(word: str) -> bool:
    return re.fullmatch(r"[^-].*\.py|fastvideo(\.\w+)+", word) is not None


def _parsed(words: Sequence[str], *, strict: bool) -> dict[str, list[str]]:
    """Return each flag's values. A flag that is given twice has its last value, as under argparse."""
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in words:
        name, equals, value = word.partition("=")
        if re.fullmatch(r"--[A-Za-z][\w.-]*", name):
            flags[name[2:].replace("-", "_").lower()] = values = [value] * bool(equals)
        elif strict and (values is None or values) and (why := gap_in(word)):
            raise UsageError(f"the command has words that are not known, since {why}")
        elif values is not None:
            values.append(word)
        elif strict:
            raise UsageError("give a launch script, or FastVideo's flags, with or without the command before them")
    return flags


def switch(text: str) -> bool:
    if text.lower() not in _SWITCHES:
        raise ValueError(f"it must be true or false, not {text!r}")
    return _SWITCHES[text.lower()]


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise ValueError(f"it must be one number, not {text!r}")


def whole(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(f"it must be a whole number, not {text!r}")
    return int(text) if text.isdecimal() else int(value)


def count(text: str) -> int:
    if (value := whole(text)) < 1:
        raise ValueError(f"it must be at least 1, not {text!r}")
    return value


def numbers(text: str) -> list[float]:
    return [number(part) for part in text.strip("[]() ").replace(",", " ").split()]


@dataclass(frozen=True)
class Imported:
    table: dict[str, Any]  # the TOML file
    ranks: int
    out: str | None
    converted: list[str]
    no_effect: list[str]


def convert(words: Sequence[str]) -> Imported:
    return _Conversion(Flags(words)).result()


class _Conversion:
    def __init__(self, flags: Flags) -> None:
        self.flags, self.settings = flags, dict[str, Any]()
        self.converted, self.no_effect, self.known = list[str](), list[str](), set(_NO_EFFECT)
        if _OTHER_METHODS.search(flags.entry_point):
            raise UsageError(f"{flags.entry_point} is neither fine-tuning nor DMD, which are what twinops has")
        self.distils = "distill" in flags.entry_point if flags.entry_point else not flags.given.isdisjoint(_DISTILLING)

    def take(self, name: str, read: Callable[[str], Any], default: Any = None) -> Any:
        self.known.add(name)
        return self.flags.take(name, read, default)

    def copy(self, name: str, key: str, read: Callable[[str], Any], default: Any = None) -> Any:
        if (value := self.take(name, read, default)) is not None:
            self.settings[key] = value
        return value

    def ignore(self, names: Sequence[str], why: str) -> None:
        self.known.update(names)
        self.no_effect += [f"--{name}: {why}" for name in names if self.flags.left.pop(name, None) is not None]

    def result(self) -> Imported:
        preset = self._model()
        self._data()
        self._optimizer()
        ranks = self._ranks()
        self._attention()
        if self.distils:
            self._distillation(preset)
        else:
            self._fine_tuning(preset)
        self._validation()
        out = self._saving()
        for name, why in _NO_EFFECT.items():
            self.ignore([name], why)
        for name in self.flags.left:
            nearest = "".join(f" (did you mean --{one}?)" for one in get_close_matches(name, self.known, 1, 0.8))
            self.flags.refuse(name, f"twinops has nothing like it{nearest}")
        if self.flags.problems:
            raise UsageError("\n  ".join(["these cannot be honoured:", *self.flags.problems]))
        table = nest(self.settings)
        Layout.of(override(PRESETS[preset], table), ranks)
        return Imported(
            {"format_version": FORMAT_VERSION, "preset": preset, **table}, ranks, out, self.converted, self.no_effect
        )

    def _model(self) -> str:
        places = [self.take(name, str) for name in ("pretrained_model_name_or_path", "model_path")]
        if not (place := places[0] or places[1]):
            raise UsageError("\n  ".join(["the command names no model with --model_path", *self.flags.problems]))
        if places[1] not in (None, place):
            self.no_effect.append("--model_path: training starts from --pretrained_model_name_or_path")
        self.settings |= {"recipe": "dmd" if self.distils else "flow", "start_from": place}
        if self.take("inference_mode", switch):
            self.flags.refuse("inference_mode", "this is no training command: see `twinops generate`")
        if self.take("mixed_precision", str, "bf16") != "bf16":
            self.flags.refuse("mixed_precision", "on a GPU, twinops computes in bf16")
        if self.take("dit_precision", str, "fp32") != "fp32":
            self.converted.append("--dit_precision: the trained weights stay in fp32, which takes more memory")
        recomputed = self.take("enable_gradient_checkpointing_type", str)
        self.settings["activation_checkpointing"] = recomputed is not None
        if recomputed not in (None, "full"):
            self.converted.append("--enable_gradient_checkpointing_type: whole blocks are recomputed")
        self.settings["lora.rank"] = 0
        if self.take("lora_training", switch):
            self.copy("lora_rank", "lora.rank", count, 32)
            self.copy("lora_alpha", "lora.alpha", number)
        self.ignore(("lora_rank", "lora_alpha"), "--lora_training is off")
        return _preset(place, self.flags.entry_point, self.distils)

    def _data(self) -> None:
        self.copy("data_path", "data.path", str)
        for name, key in (
            ("frames", "frames"),
            ("height", "height"),
            ("width", "width"),
            ("latent_t", "latent_frames"),
        ):
            self.copy(f"num_{name}", f"data.{key}", count)
        self.copy("seed", "seed", whole, 42)

    def _optimizer(self) -> None:
        steps = self.copy("max_train_steps", "steps", count, 4000)
        self.copy("learning_rate", "optimizer.lr", number)
        self.copy("betas", "optimizer.betas", numbers, [0.9, 0.999])
        self.copy("weight_decay", "optimizer.weight_decay", number, 0.0)
        self.copy("max_grad_norm", "optimizer.clip_norm", number, 0.0)
        self.schedule = schedule = self.take("lr_scheduler", str, "constant")
        floors = {"constant": 1.0, "constant_with_warmup": 1.0, "cosine": 0.0}
        if schedule == "cosine_with_min_lr" and "min_lr_ratio" in self.flags.given:
            floors[schedule] = self.take("min_lr_ratio", number, 0.0)
        if schedule not in floors:
            self.flags.refuse(
                "lr_scheduler", f"it must be {', '.join(floors)}, or cosine_with_min_lr with --min_lr_ratio"
            )
        warmup = 0 if schedule == "constant" else self.take("lr_warmup_steps", whole, 10)
        self.settings |= {
            "optimizer.warmup_share": min(1.0, warmup / steps),
            "optimizer.final_lr_share": floors.get(schedule),
        }
        self.ignore(("lr_warmup_steps", "min_lr_ratio"), "the schedule does not use it")

    def _ranks(self) -> int:
        stated, sequence, tensor = (self.take(name, _size) for name in ("num_gpus", "sp_size", "tp_size"))
        replicate, shard = self.take("hsdp_replicate_dim", _size, 1) or 1, self.take("hsdp_shard_dim", _size)
        sequence, tensor = sequence or 1, tensor or 1
        ranks = self.flags.launched or max(stated or 1, replicate * (shard or 1), sequence)
        if stated not in (None, ranks):
            self.no_effect.append(f"--num_gpus: the rest of the command is for {ranks} ranks")
        if tensor > 1 and (shard is None or replicate * shard == ranks):
            self.no_effect.append(
                "--tp_size: HSDP already spans all ranks, so only FastVideo's text encoder was sharded"
            )
            tensor = 1
        shard = shard or max(1, ranks // replicate)
        self.settings |= {"parallel.replicate": replicate, "parallel.sequence": sequence, "parallel.tensor": tensor}
        self.settings |= {"parallel.shard": shard} if shard > 1 else {}
        self.copy("dist_timeout", "parallel.timeout", number)
        each, passes = (
            self.copy("train_batch_size", "micro_batch_size", count, 1),
            self.take("gradient_accumulation_steps", count, 1),
        )
        groups = max(1, ranks // sequence)
        self.settings["batch_size"] = each * groups * passes
        self.converted.append(
            f"--train_batch_size: the batch is global, and so {each} x {groups} groups x {passes} accumulated"
        )
        return ranks

    def _attention(self) -> None:
        backend = self.take("attention_backend", str) or self.flags.backend
        sparsity = self.take("vsa_sparsity", number, 0.0) if backend in (None, _VSA) else 0.0
        if backend is None and sparsity:
            self.converted.append(
                f"--vsa_sparsity: {BACKEND} is taken to be {_VSA}; under any other, attention was dense"
            )
        elif backend not in (None, _VSA, *_DENSE):
            why = gap_in(backend) or f"twinops has VSA and dense attention, and not {backend}"
            self.flags.problems.append(f"{BACKEND}: {why}")
        if not (sparsity or backend == _VSA):
            self.settings |= {"attention.kind": "dense", "attention.sparsity": 0.0}
            return self.ignore(_SPARSE, "attention is dense")
        rate, every = self.take("vsa_decay_rate", number, 0.01), self.take("vsa_decay_interval_steps", whole, 1)
        if rate > 0 and not (self.distils and every <= 1):
            self.settings |= {"ramp.rate": rate, "ramp.every": every}
            if (reached := round(rate * math.floor(sparsity / rate + 1e-9), 12)) != sparsity:
                self.converted.append(f"--vsa_sparsity: the ramp ends at {reached}, its last whole step")
                sparsity = reached
        self.settings |= {"attention.kind": "vsa", "attention.sparsity": sparsity}

    def _fine_tuning(self, preset: str) -> None:
        self.settings["flow.shift"] = 1.0
        self.copy("flow_shift", "sample.shift", number, _usual_shift(preset))
        self.converted.append(
            "--flow_shift: it is for validation clips alone, since FastVideo fine-tunes with a shift of 1"
        )
        self.copy("training_cfg_rate", "flow.caption_dropout", number, 0.0)
        self.copy("weighting_scheme", "flow.timesteps", str, "uniform")
        for name in _SIGMA_FLAGS[1:]:
            self.copy(name, f"flow.{name}", number)
        self.ignore(_DISTILLING, "the command fine-tunes, and does not distil")
        self.ignore(("ema_decay", "ema_start_step", "use_ema"), "FastVideo keeps an EMA only when it distils")

    def _distillation(self, preset: str) -> None:
        self.copy("flow_shift", "flow.shift", number, _usual_shift(preset))
        self.copy("real_score_model_path", "distill.teacher", str)
        self.copy("fake_score_model_path", "distill.critic", str)
        self.copy("dmd_denoising_steps", "distill.timesteps", numbers)
        self.copy("warp_denoising_step", "distill.warp", switch, False)
        self.copy("generator_update_interval", "distill.student_every", count, 5)
        self.copy("min_timestep_ratio", "distill.min_noise", number, 0.2)
        self.copy("max_timestep_ratio", "distill.max_noise", number, 0.98)
        self.copy("simulate_generator_forward", "distill.simulate", switch, False)
        self.settings["distill.guidance"] = guidance = 1 + self.take("real_score_guidance_scale", number, 3.5)
        self.converted.append(
            f"--real_score_guidance_scale: {guidance:g}, since guidance here counts from the negative prompt"
        )
        if rate := self.take("fake_score_learning_rate", number):
            self.settings["distill.critic_lr"] = rate
        for name, read, students in (
            ("lr_scheduler", str, self.schedule),
            ("betas", numbers, self.settings["optimizer.betas"]),
        ):
            if self.take(f"fake_score_{name}", read, students) != students:
                self.flags.refuse(f"fake_score_{name}", "the critic's must be the student's")
        if self.take("training_cfg_rate", number):
            self.flags.refuse("training_cfg_rate", "distillation here drops no captions")
        self.copy("ema_decay", "ema.decay", number, 0.999)
        self.copy("ema_start_step", "ema.start_step", whole)
        self.copy("use_ema", "sample.ema", switch)
        self.ignore(_SIGMA_FLAGS, "distillation draws its sigmas uniformly")
        self.ignore(_PREVIEWS[2:], "a student is sampled at its own steps, without guidance")

    def _validation(self) -> None:
        if not self.take("log_validation", switch):
            self.settings["validation.every"] = 0
            return self.ignore(_PREVIEWS, "--log_validation is off")
        self.copy("validation_dataset_file", "sample.prompts", str)
        self.copy("validation_steps", "validation.every", whole)
        self.copy("validation_sampling_steps", "sample.steps", count)
        self.copy("validation_guidance_scale", "sample.guidance", number)

    def _saving(self) -> str | None:
        self.copy("checkpointing_steps", "checkpoint.every", whole)
        self.copy("training_state_checkpointing_steps", "checkpoint.every", whole)
        self.copy("weight_only_checkpointing_steps", "checkpoint.snapshot_every", whole)
        self.copy("tracker_project_name", "logging.wandb_project", str)
        if self.take("resume_from_checkpoint", str):
            why = "FastVideo's optimizer state cannot be read: start from its exported weights with --model_path"
            self.flags.refuse("resume_from_checkpoint", why)
        return self.take("output_dir", str)


def _size(text: str) -> int | None:
    return None if text == "-1" else count(text)


def _usual_shift(preset: str) -> float:
    return PRESETS[preset.removesuffix("-dmd")].flow.shift  # type: ignore[union-attr]


def _preset(place: str, entry_point: str, distils: bool) -> str:
    """Choose the preset by the model's config if it is here, and otherwise by its name."""
    name = Path(place.partition("@")[0] if is_hub_name(place) else place).name
    if is_diffusers_folder(folder := Path(place).expanduser()):
        family = Description.read(transformer_folder(folder)).config.family
    elif re.search(r"wan.?2[._]?2|ltx|cosmos|kandinsky|longcat|matrix.?game|minimax", f"{name} {entry_point}".lower()):
        raise UsageError(f"{place} is not Wan 2.1, HunyuanVideo or HunyuanVideo-1.5, which are what twinops trains")
    elif found := re.search(r"hunyuan.*1[._]?5|hunyuan|wan", f"{name} {entry_point}".lower()):
        family = found[0] if found[0] in ("wan", "hunyuan") else "hunyuan15"
    else:
        raise UsageError(f"{place} is not here, and its name does not tell which model it is: run this where it is")
    return family if family != "wan" else ("wan-14b" if "14b" in place.lower() else "wan-1.3b") + "-dmd" * distils
