"""What FastVideo's two trainers read alike. A setting that is not given has FastVideo's default."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar

from twinops.errors import UsageError
from twinops.models.weights import DIFFUSERS_WEIGHTS, WEIGHTS
from twinops.train.checkpoint.storage import FORMAT_VERSION
from twinops.train.parallel.layout import Layout
from twinops.train.presets import PRESETS
from twinops.train.settings import nest, override
from twinops.train.video.fastvideo.catalogue import DEFAULT_TARGETS, Model
from twinops.train.video.fastvideo.flags import Flags, count, counts, names, number, numbers, switch, whole
from twinops.train.video.fastvideo.script import BACKEND, gap_in

VSA = "VIDEO_SPARSE_ATTN"
DENSE = "FLASH_ATTN", "TORCH_SDPA"
SIGMA_FLAGS = "weighting_scheme", "logit_mean", "logit_std", "mode_scale"
CAUSAL = "self-forcing", "ode"
CAUSAL_FRAMES = 21  # the most that FastVideo's causal Wan sees without a window
UNREAD = "FastVideo does not read it either"

_SCHEDULES = "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_min_lr"
_FRAMES_IN_A_LATENT = 4
_ONE_FOLDER = "a run reads one folder, recursively and once an epoch: give one that holds them all"


@dataclass(frozen=True)
class Imported:
    table: dict[str, Any]  # the TOML file
    ranks: int
    out: str | None
    converted: list[str]
    no_effect: list[str]
    clips: str | None = None  # what to prepare, if the command does not train


class Conversion:
    """Turns flags into `settings`. Its methods take names without their section, which `key` adds."""

    NO_EFFECT: ClassVar[Mapping[str, str]] = {}
    model: Model

    def __init__(self, flags: Flags) -> None:
        self.flags, self.settings = flags, dict[str, Any]()
        self.converted, self.no_effect, self._known = list[str](), list[str](), set[str]()

    def result(self) -> Imported:
        raise NotImplementedError

    def key(self, name: str) -> str:
        return name

    def has(self, name: str) -> bool:
        return self.key(name) in self.flags.left

    def take(self, name: str, read: Callable[[str], Any], default: Any = None) -> Any:
        self._known.add(self.key(name))
        return self.flags.take(self.key(name), read, default)

    def copy(self, name: str, key: str, read: Callable[[str], Any], default: Any = None) -> Any:
        if (value := self.take(name, read, default)) is not None:
            self.settings[key] = value
        return value

    def note(self, name: str, difference: str) -> None:
        self.converted.append(f"--{self.key(name)}: {difference}")

    def refuse(self, name: str, why: str) -> None:
        self.flags.refuse(self.key(name), why)

    def require(self, name: str, read: Callable[[str], Any], wanted: Any, why: str) -> None:
        """Refuse any value but `wanted`, which is also FastVideo's default."""
        if self.take(name, read, wanted) != wanted:
            self.refuse(name, why)

    def ignore(self, names: Sequence[str], why: str) -> None:
        for key in map(self.key, names):
            self._known.add(key)
            if given := self.flags.under(key):
                self.flags.drop(key)
                self.no_effect.append(f"--{given[0] if len(given) == 1 else key}: {why}")

    def stop(self, problem: str) -> UsageError:
        return UsageError("\n  ".join([problem, *self.flags.problems]))

    def table(self, preset: str, ranks: int) -> dict[str, Any]:
        """Return the TOML file's content, or else raise with all that was refused and all that nothing has taken."""
        for name, why in self.NO_EFFECT.items():
            self.ignore([name], why)
        for name in self.flags.left:
            similar = sorted(one for one in self._known if one.endswith(f".{name}"))
            similar += get_close_matches(name, self._known, 1, 0.8)
            nearest = "".join(f" (did you mean --{one}?)" for one in similar[:1])
            self.flags.refuse(name, f"twinops has nothing like it{nearest}")
        if self.flags.problems:
            raise self.stop("these cannot be honoured. Give each another value after the file, or --drop it:")
        table = nest(self.settings)
        Layout.of(override(PRESETS[preset], table), ranks)
        return {"format_version": FORMAT_VERSION, "preset": preset, **table}

    def open_model(self, place: str, hint: str) -> None:
        self.model, self.settings["start_from"] = Model.at(place, hint), place
        if negative := self.model.negative_prompt:
            self.settings["negative_prompt"] = negative


class TrainingConversion(Conversion):
    def imported(self, ranks: int) -> Imported:
        out, preset = self.flags.left.get(self.key("output_dir"), []), self.model.preset
        if why := next(filter(None, map(gap_in, out)), None):
            self.ignore(["output_dir"], f"{why}: give `twinops train` an --out")
        if self.settings["recipe"] != "flow":
            self.ignore((*SIGMA_FLAGS, "precondition_outputs"), "it is for fine-tuning")
            preset += "-dmd" * (f"{preset}-dmd" in PRESETS)
        if preset == "hunyuan":
            self.settings["flow.embedded_guidance"] = 6.0  # FastVideo's model takes this when it is given none
        if preset.startswith("wan22-5b"):
            self.settings["flow.first_frame"] = 0.0  # FastVideo's trainers give it no image
        if not self.settings.get("ema.decay"):
            self.settings |= {"ema.decay": 0.0, "sample.ema": False}
        folder = self.take("output_dir", str)
        return Imported(self.table(preset, ranks), ranks, folder, self.converted, self.no_effect)

    def other_weights(self, name: str) -> str | None:
        """Return the model folder of the weights that replace a pipeline's."""
        if (given := self.take(name, str)) is None:
            return None
        path = Path(given)
        if path.name in (WEIGHTS, DIFFUSERS_WEIGHTS):
            path = path.parent
        elif path.suffix == ".safetensors":
            self.refuse(name, f"save it as {WEIGHTS} in a folder of its own, beside the transformer's config.json")
            return None
        self.note(name, f"the weights are read from {path}, which must also have the transformer's config.json")
        return str(path)

    def student_weights(self, name: str) -> None:
        if folder := self.other_weights(name):
            self.settings |= {"encoders": self.settings["start_from"], "start_from": folder}

    def memory(self, recomputed: str | None) -> None:
        if self.take("dit_precision", str, "fp32") != "fp32":
            self.note("dit_precision", "the trained weights stay in fp32, which takes more memory")
        self.settings["activation_checkpointing"] = recomputed is not None
        if recomputed not in (None, "full"):
            self.note("enable_gradient_checkpointing_type", "whole blocks are recomputed")

    def lora_targets(self, name: str) -> list[str]:
        given = self.take(name, names, [])
        layers = self.model.lora_layers(given or DEFAULT_TARGETS)
        unmatched = [target for target in given if not self.model.lora_layers([target])]
        if numbered := [target for target in unmatched if re.search(r"(^|\.)\d", target)]:
            self.refuse(name, f"{numbered[0]} chooses blocks by number: set lora.targets in the config instead")
        elif lacking := [layer for layer, ours in layers.items() if not ours]:
            self.refuse(name, f"it takes in {lacking[0]}, and only attention and feed-forward layers are converted")
        elif given and not layers:
            self.refuse(name, "it names no layer that is known here")
        elif unmatched:
            self.no_effect.append(f"--{self.key(name)}: FastVideo adapts no layer named {' or '.join(unmatched)}")
        if any(len(ours) > 1 for ours in layers.values()):
            self.note(name, "q, k and v get a pair of factors each, where FastVideo's fused layer has one")
        return [target for ours in layers.values() for target in ours]

    def data(self, seed: int) -> None:
        if len([word for key in self.flags.under(self.key("data_path")) for word in self.flags.left[key]]) > 1:
            self.refuse("data_path", _ONE_FOLDER)
            self.flags.drop(self.key("data_path"))
        self.copy("data_path", "data.path", _one_folder)
        for name, key in (("frames",) * 2, ("height",) * 2, ("width",) * 2, ("latent_t", "latent_frames")):
            self.copy(f"num_{name}", f"data.{key}", count)
        self.copy("seed", "seed", whole, seed)

    def optimizer(self, warmup: int) -> str:
        """Convert AdamW's settings and the schedule, and return the schedule's name."""
        steps = self.copy("max_train_steps", "steps", count, 4000)
        self.copy("learning_rate", "optimizer.lr", number)
        self.copy("betas", "optimizer.betas", numbers, [0.9, 0.999])
        self.copy("weight_decay", "optimizer.weight_decay", number, 0.0)
        if (schedule := self.take("lr_scheduler", str, "constant")) not in _SCHEDULES:
            self.refuse("lr_scheduler", f"it must be one of {', '.join(_SCHEDULES)}")
        warmup = 0 if schedule == "constant" else self.take("lr_warmup_steps", whole, warmup)
        self.settings |= {"optimizer.warmup_steps": warmup, "optimizer.final_lr_share": float("constant" in schedule)}
        if schedule == "linear":
            self.settings |= {"optimizer.schedule": "wsd", "optimizer.decay_steps": max(0, steps - warmup)}
        if schedule == "cosine_with_min_lr":
            self.copy("min_lr_ratio", "optimizer.final_lr_share", number, 0.5)
            self.settings["optimizer.clamp_at_floor"] = True
        self.ignore(("lr_warmup_steps", "min_lr_ratio", "lr_num_cycles", "lr_power"), "the schedule does not use it")
        return schedule

    def ranks(self, *, sequence_over_all: bool) -> int:
        stated, sequence, tensor = (self.take(name, _size) for name in ("num_gpus", "sp_size", "tp_size"))
        replicate, shard = self.take("hsdp_replicate_dim", _size, 1) or 1, self.take("hsdp_shard_dim", _size)
        if sequence is None and sequence_over_all and (sequence := stated or 1) > 1:
            self.note("sp_size", f"{sequence}, since FastVideo's default is num_gpus")
        sequence, tensor = sequence or 1, tensor or 1
        ranks = self.flags.launched or max(stated or 1, replicate * (shard or 1), sequence)
        if stated not in (None, ranks):
            self.no_effect.append(f"--{self.key('num_gpus')}: the rest of the command is for {ranks} ranks")
        if tensor > 1 and (shard is None or replicate * shard == ranks):
            why = "HSDP already spans all ranks, so only FastVideo's text encoder was sharded"
            self.no_effect.append(f"--{self.key('tp_size')}: {why}")
            tensor = 1
        shard = shard or max(1, ranks // replicate)
        self.settings |= {"parallel.replicate": replicate, "parallel.sequence": sequence, "parallel.tensor": tensor}
        self.settings |= {"parallel.shard": shard} if shard > 1 else {}
        each = self.copy("train_batch_size", "micro_batch_size", count, 1)
        passes, groups = self.take("gradient_accumulation_steps", count, 1), max(1, ranks // sequence)
        self.settings["batch_size"] = each * groups * passes
        self.note("train_batch_size", f"the batch is global, and so {each} x {groups} groups x {passes} accumulated")
        return ranks

    def require_backend(self, backend: str | None, name: str = BACKEND) -> None:
        if backend not in (None, "", VSA, *DENSE):
            why = gap_in(backend or "") or f"twinops has VSA and dense attention, and not {backend}"
            self.flags.problems.append(f"{name if name == BACKEND else '--' + name}: {why}")

    def fine_tuning(self, mode_scale: float) -> None:
        self.copy("training_cfg_rate", "flow.caption_dropout", number, 0.0)
        self.copy("precondition_outputs", "flow.precondition_outputs", switch)
        scheme = self.take("weighting_scheme", str, "uniform")
        if scheme in ("sigma_sqrt", "cosmap"):
            self.note("weighting_scheme", f"uniform, since FastVideo draws {scheme} so and weights no loss")
            scheme = "uniform"
        self.settings["flow.timesteps"] = scheme
        for name, default in (("logit_mean", 0.0), ("logit_std", 1.0), ("mode_scale", mode_scale)):
            self.copy(name, f"flow.{name}", number, default if scheme == "mode" and name == "mode_scale" else None)

    def distillation(self, schedule: str, *, simulates: bool) -> None:
        """Convert the critic's optimizer and the student's inputs. `schedule` is the student's."""
        if rate := self.take("fake_score_learning_rate", number):
            self.settings["distill.critic_lr"] = rate
        if (betas := self.take("fake_score_betas", numbers, [0.9, 0.999])) != self.settings["optimizer.betas"]:
            self.settings["distill.critic_betas"] = betas
        if not self.has(name := "fake_score_lr_scheduler") and schedule != "constant":
            self.note(name, f"the critic has the student's {schedule}, where FastVideo's would be constant")
        self.require(name, str, schedule, f"the critic's must be the student's, {schedule}")
        self.copy("training_cfg_rate", "distill.caption_dropout", number, 0.0)
        self.settings["distill.simulate"] = simulates
        if simulates:
            self.generated_size()

    def require_constant(self, schedule: str) -> None:
        """Refuse a schedule that FastVideo would advance for the student only when it updates it."""
        if (every := self.settings["distill.student_every"]) > 1 and schedule != "constant":
            why = f"FastVideo's student would go through it {every} times as slowly as the critic"
            self.refuse("lr_scheduler", f"{why}, so it must be constant")

    def causal_attention(self, block: int, window: int = CAUSAL_FRAMES, sink: int = 0) -> None:
        self.settings |= {"attention.kind": "causal", "attention.sparsity": 0.0, "attention.block_frames": block}
        self.settings |= {"attention.window_frames": window, "attention.sink_frames": sink}

    def generated_size(self) -> None:
        """Give the clips that start from noise the length that FastVideo gives them."""
        if latents := self.settings.get("data.latent_frames"):
            frames = _FRAMES_IN_A_LATENT * (latents - 1) + 1
            if self.settings.get("data.frames", frames) != frames:
                self.note("num_frames", f"{frames}, since FastVideo generates num_latent_t latent frames")
            self.settings["data.frames"] = frames
        self.note("num_height", "the size is for samples of text alone: one that has a latent keeps that latent's size")

    def preview_steps(self, name: str, default: int | None = None) -> None:
        if steps := self.take(name, counts, default and [default]):
            self.settings["sample.steps"] = max(steps)
            if len(steps) > 1:
                self.note(name, f"each prompt is sampled once, in {max(steps)} steps")


def _size(text: str) -> int | None:
    return None if text == "-1" else count(text)


def _one_folder(text: str) -> str:
    if "," in text or re.search(r":\d+$", text):
        raise ValueError(_ONE_FOLDER)
    return text
