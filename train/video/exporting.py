"""Export a video model for diffusers, and say where diffusers will not sample it as it was trained."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import require_unused, staged_folder
from twinops.models.hub import PIPELINE_INDEX, absolute
from twinops.models.video.base import GATE, TransformerConfig
from twinops.models.video.experts import LOW
from twinops.models.video.folders import EXPERTS, assemble
from twinops.models.video.single_file import SUFFIX
from twinops.models.video.vae import load_vae
from twinops.models.weights import CONFIG, DIFFUSERS_WEIGHTS, prefix_errors, read_json_object, write_weights
from twinops.ops import Ops
from twinops.terminal import say
from twinops.train.settings import override, to_table
from twinops.train.video.adapters import KOHYA, LoraAdapter, trained_experts, write_adapter
from twinops.train.video.encoders import BASE_SCHEDULER, SCHEDULER_CONFIG, TINY, EncoderOptions, PipelineEncoders
from twinops.train.video.families import family_of
from twinops.train.video.generating import encoders_for, sampling_for
from twinops.train.video.noise import TIMESTEPS, sigmas_of
from twinops.train.video.sampling import Sampling
from twinops.train.video.stored import LORA, SECOND, StoredModel, WeightSource, empty_model
from twinops.train.video.table import IMAGE

_CAUSAL_PIPELINE = "WanCausalDMDPipeline"  # FastVideo's
_IMAGE_PARTS = ("image_encoder", "image_processor", "feature_extractor")
_NOT_THE_EMA = "these are the plain weights: --weights ema exports the run's EMA"
_NOTICEABLE = 0.05  # rounding error, as a share of a LoRA's update


def export_model(
    stored: StoredModel,
    out: Path,
    *,
    dtype: torch.dtype | None = None,
    ema: bool = False,
    base: str | None = None,
    pipeline: bool = False,
    encoders: str | None = None,
    other_expert: str | None = None,
) -> None:
    """Write the transformer as a diffusers folder, or with `pipeline` a whole pipeline around it.

    Two experts get a folder each, under an index. A run of one expert gives that one, unless the other is asked for.
    """
    require_unused(out)
    config = stored.description.config
    is_alone = stored.holds_one_expert and not pipeline and other_expert is None
    sources = [WeightSource(stored, ema, base)] if is_alone else stored.sources(ema=ema, base=base, other=other_expert)
    place = stored.encoders if not encoders else TINY if encoders == TINY else absolute(encoders)
    left_out = LORA, LORA + SECOND, "encoders", "commits", *(() if is_alone else (EXPERTS,))
    notes = {key: x for key, x in stored.description.notes.items() if key not in left_out}
    if pipeline or place != stored.encoders:  # they stand for the run's own encoders
        notes.pop("made_by", None)
    parts = None
    if pipeline:
        opened = None if place in (None, TINY) else encoders_for(stored, place, EncoderOptions(torch.device("cpu")))
        if not isinstance(opened, PipelineEncoders):
            raise UsageError(f"--pipeline needs pretrained encoders, and {stored.place} names none: give --encoders")
        parts = opened
        # The export gets diffusers' class, and so must itself record what FastWan's class stands for.
        if "sampling" not in notes and (own := sampling_for(stored, parts, {})).timesteps:
            notes |= {"sampling": to_table(own), "lacks_sparsity": stored.lacks_sparsity}
    else:
        notes["encoders"] = place
        if place and place in stored.commits:
            notes["commits"] = {place: stored.commits[place]}
    with prefix_errors(stored.folder):
        sampling = override(Sampling(), notes["sampling"]) if "sampling" in notes else None

    lacks = list(dict.fromkeys(lack for source in sources for lack in _attention_lacks(source.stored)))
    scheduler, is_causal = None, stored.description.attention.is_causal
    if is_causal:
        sampling = None  # diffusers cannot sample it, with any arguments
    elif parts is not None and sampling is not None:
        scheduler = _scheduler(parts, sampling, lacks)
    elif sampling is not None:
        lacks.append(_scheduler_needs(sampling))
    arguments = {} if sampling is None else _arguments(config, sampling)
    notes["diffusers"] = {"lacks": lacks, "arguments": arguments}

    names = ["transformer", f"transformer{SECOND}"][: len(sources)]
    index: dict[str, Any] = {name: ["diffusers", stored.description.class_name] for name in names}
    index |= {"_class_name": _CAUSAL_PIPELINE} if is_causal else {}
    index |= family_of(config).pipeline_settings(config) | ({"boundary_ratio": stored.boundary} if names[1:] else {})
    has_index = pipeline or len(sources) > 1
    with staged_folder(out, last=PIPELINE_INDEX if has_index else CONFIG) as stage:
        for name, source in zip(names, sources, strict=True):
            (folder := stage / name if has_index else stage).mkdir(exist_ok=True)
            _write_transformer(source, folder, dtype, notes)
        if parts is not None:
            _write_pipeline(stage, parts, config, index, scheduler, sampling and parts.guider(sampling.guidance))
        elif has_index:
            _write_json(stage / PIPELINE_INDEX, index)
    if stored.has_ema and not ema:
        say(_NOT_THE_EMA)
    for lack in lacks:
        say(lack)
    if arguments:
        shown = (f"{key}={x!r}" if len(repr(x)) < 40 else f"{key}=<see {CONFIG}>" for key, x in arguments.items())
        say(f"to sample as the run did, call diffusers' pipeline with {', '.join(shown)}")


def _write_transformer(source: WeightSource, folder: Path, dtype: torch.dtype | None, notes: Mapping[str, Any]) -> None:
    description, rounded = source.stored.description, _rounded_weights(*source, dtype)
    with prefix_errors(source.stored.folder):
        weights = assemble(description.config, rounded, Ops(), description.attention).state_dict()
    _require_finite(weights)
    write_weights(weights, folder, DIFFUSERS_WEIGHTS)
    replace(description, notes=notes).write(folder)


def _rounded_weights(stored: StoredModel, ema: bool, base: str | None, dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Return the weights in `dtype`, and say if that blurs a merged LoRA, whose update may be far smaller than they."""
    factors = {} if dtype is None else stored.lora_factors(ema=ema)
    weights, error, update = {}, 0.0, 0.0
    for name, x in stored.each_weight(ema=ema, base=base):
        weights[name] = x.to(dtype or x.dtype)
        if (layer := name.removesuffix(".weight")) in factors:
            up, down = factors[layer]
            error += float((weights[name] - x).square().sum())
            update += float(((up.T @ up) * (down @ down.T)).sum())  # the squared norm of up @ down
    if error > _NOTICEABLE**2 * update > 0:
        say(f"rounding to {dtype} errs by {(error / update) ** 0.5:.0%} of the LoRA's update: fp32 keeps it whole")
    return weights


def _attention_lacks(stored: StoredModel) -> list[str]:
    if (attention := stored.description.attention).kind == "dense":
        return []
    if attention.is_causal:
        return [
            f"diffusers has no causal Wan, so this is FastVideo's {stored.description.class_name}: sample it with "
            "`twinops generate`. Loaded as a WanTransformer3DModel, it would wrongly attend to whole clips"
        ]
    sparsity = "" if stored.lacks_sparsity else f" at a sparsity of {attention.sparsity:g}"
    trained = f"VSA{sparsity}" if attention.gated else "sliding-tile attention (STA)"
    gates = sum(GATE in name for name in empty_model(stored.description.config, attention).state_dict())
    return [
        f"diffusers lacks the sparse attention that this model was trained with, {trained}. It attends densely"
        + f" and drops the {gates} {GATE} tensors" * bool(gates)
        + ", so its clips will differ: sample with `twinops generate`, or train with --attention dense"
    ]


def _scheduler_needs(sampling: Sampling) -> str:
    if sampling.timesteps is None:
        return (
            f"a transformer's folder has no scheduler: give diffusers' a shift of {sampling.shift}, or use --pipeline"
        )
    return (
        f"a transformer's folder has no scheduler, and this student needs fresh noise between the timesteps "
        f"{_listed(sampling.timesteps)}: use --pipeline"
    )


def _scheduler(parts: PipelineEncoders, sampling: Sampling, lacks: list[str]) -> dict[str, Any]:
    """Return the config of the run's scheduler. Where diffusers cannot take a student's steps, add that to `lacks`."""
    usual = json.loads(parts.scheduler(sampling.shift).to_json_string())
    if sampling.timesteps is None:
        return usual
    sigmas = torch.tensor(sigmas_of(sampling.timesteps, sampling.shift))
    kind = import_extra("diffusers", "a pipeline", "video").FlowMatchEulerDiscreteScheduler
    # A config holds no list of steps, only the last one and a rule that spaces the others.
    last = float(sigmas[-1]) if len(sigmas) > 1 else None
    options = [
        kind(shift=sampling.shift or 1.0, stochastic_sampling=True, shift_terminal=last, use_karras_sigmas=karras)
        for karras in (False, True)
    ]
    for option in options:
        parts.start(option, len(sigmas), torch.device("cpu"))
    nearest = min(options, key=lambda option: float((option.sigmas[:-1] - sigmas).abs().max()))
    if (nearest.sigmas[:-1] - sigmas).abs().max() > 1 / TIMESTEPS:
        lacks.append(
            f"diffusers' scheduler cannot hold the student's timesteps, {_listed(sampling.timesteps)}, and takes "
            f"{_listed(nearest.timesteps.tolist())}: `twinops generate` takes the student's own"
        )
    return json.loads(nearest.to_json_string()) | {BASE_SCHEDULER: usual}


def _listed(timesteps: Any) -> str:
    return ", ".join(f"{timestep:.0f}" for timestep in timesteps)


def _arguments(config: TransformerConfig, sampling: Sampling) -> dict[str, Any]:
    """Return the settings that diffusers' pipelines take with each call, and keep in no file."""
    steps = sampling.steps if sampling.timesteps is None else len(sampling.timesteps)
    guidance = family_of(config).guidance_arguments(sampling.guidance, sampling.embedded_guidance)
    guidance |= {} if sampling.guidance_2 is None else {"guidance_scale_2": sampling.guidance_2}
    negative = {"negative_prompt": sampling.negative_prompt} if sampling.guided else {}
    size = family_of(config).size_arguments(config, sampling.size)
    return {**size, "num_inference_steps": steps, **guidance, **negative}


def _write_pipeline(
    folder: Path,
    parts: PipelineEncoders,
    config: TransformerConfig,
    own: Mapping[str, Any],
    scheduler: dict[str, Any] | None,
    guider: Any,
) -> None:
    """Write all of a pipeline but its transformers, whose entries in the index are `own`.

    Without a `scheduler` or a `guider`, the encoders' is copied.
    """
    family = family_of(config)
    left_out = ["_name_or_path", f"transformer{SECOND}", "boundary_ratio"]
    if IMAGE not in family.widths(config):
        left_out += _IMAGE_PARTS
    index = {key: value for key, value in parts.index.items() if key not in left_out}
    index["_class_name"] = family.pipeline_class(config) or index.get("_class_name")
    index |= own
    for name in index.keys() & parts.pipeline_parts():
        shutil.copytree(parts.fetch(name), folder / name, copy_function=shutil.copyfile)
        # Under Llama's name, transformers 5 would rebuild HunyuanVideo's tokenizer as one that drops spaces.
        if str(index[name][1]).startswith("LlamaTokenizer") and (folder / name / "tokenizer.json").is_file():
            index[name] = ["transformers", "PreTrainedTokenizerFast"]
            if (path := folder / name / "tokenizer_config.json").is_file():
                _write_json(path, read_json_object(path) | {"tokenizer_class": index[name][1]})
    if scheduler is not None:
        _write_json(folder / "scheduler" / SCHEDULER_CONFIG, scheduler)
        index["scheduler"] = ["diffusers", scheduler["_class_name"]]
    if guider is not None:
        guider.save_pretrained(folder / "guider")
        index["guider"] = ["diffusers", type(guider).__name__]
    _write_json(folder / PIPELINE_INDEX, index)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def export_adapter(stored: StoredModel, out: Path, file_format: str, dtype: torch.dtype | None, *, ema: bool) -> None:
    """Write a run's LoRA alone, as one file for each transformer. An `out` without the suffix is their folder."""
    experts, config, attention = trained_experts(stored), stored.description.config, stored.description.attention
    if out.suffix.lower() != SUFFIX:
        require_unused(out)
        out /= f"pytorch_lora_weights{SUFFIX}"
    paths = [out.with_stem(f"{out.stem}_{one.expert}_noise") if experts[1:] else out for one in experts]
    for path in paths:
        if path.exists() or path.is_symlink():
            raise UsageError(f"{path} exists, and is never overwritten: choose another --out, or remove it")
    for one, path in zip(experts, paths, strict=True):
        trained = one.lora_factors(ema=ema)
        if not (factors := {layer: pair for layer, pair in trained.items() if GATE not in layer}):
            raise UsageError(f"{stored.place} trained only VSA's gates, which no other tool has")
        adapter = LoraAdapter(one.place, factors, expert=one.expert, is_causal=attention.is_causal)
        write_adapter(adapter, config, path, file_format, dtype)
        role = f" for the {one.expert}-noise expert" * (one.expert is not None)
        say(f"wrote {path}{role}" + ": diffusers takes it with load_into_transformer_2=True" * (one.expert == LOW))
    if attention.is_causal:
        say("warning: this LoRA is for a causal model. diffusers and ComfyUI would wrongly attend to whole clips")
    elif attention.kind != "dense":
        say(
            f"warning: this LoRA was trained with {attention.kind} attention. diffusers and ComfyUI attend densely"
            + f", and the factors of {len(trained) - len(factors)} gates are left out" * (len(trained) > len(factors))
            + ", so their clips will differ: train with --attention dense, or a preset that ends in -lora"
        )
    if stored.description.notes[LORA]["base"] is None:
        say("warning: this LoRA fits only its base, which is random or another run's: leave out --adapter to get both")
    if timesteps := stored.description.notes.get("sampling", {}).get("timesteps"):
        say(f"it is a student's: sample it without guidance, with fresh noise between {_listed(timesteps)}")
    if file_format == KOHYA and not _fills_the_blocks(config, factors):
        say("diffusers reads kohya's names only for a LoRA on all linear layers of the blocks: try --format comfyui")
    if stored.has_ema and not ema:
        say(_NOT_THE_EMA)


def _fills_the_blocks(config: TransformerConfig, factors: Mapping[str, Any]) -> bool:
    layers = empty_model(config).named_modules()
    return factors.keys() == {name for name, x in layers if isinstance(x, torch.nn.Linear) and "blocks." in name}


def export_vae(folder: Path, out: Path, dtype: torch.dtype | None = None) -> None:
    weights = {name: x.to(dtype or x.dtype) for name, x in load_vae(folder, Ops()).state_dict().items()}
    _require_finite(weights)
    with staged_folder(out, last=CONFIG) as stage:
        write_weights(weights, stage, DIFFUSERS_WEIGHTS)
        shutil.copyfile(folder / CONFIG, stage / CONFIG)


def _require_finite(weights: Mapping[str, Tensor]) -> None:
    for name, x in weights.items():
        if not x.isfinite().all():
            raise UsageError(
                f"{name} is not finite in {x.dtype}" + ": export in another --dtype" * (x.dtype == torch.float16)
            )
