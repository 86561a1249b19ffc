"""LoRA files under diffusers', ComfyUI's or kohya's names: read, merge and write them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path, replacing
from twinops.models import VideoAttention
from twinops.models.video.base import GATE, TransformerConfig
from twinops.models.video.experts import HIGH, LOW
from twinops.models.video.single_file import SUFFIX, is_single_file
from twinops.models.weights import CONFIG, prefix_errors, read_json_object, reading_safetensors
from twinops.train.checkpoint.checkpoints import MANIFEST
from twinops.train.video.config import VideoConfig
from twinops.train.video.families import family_of
from twinops.train.video.stored import BOTH, EMA_WEIGHTS, LORA, SECOND, StoredModel, empty_model

DIFFUSERS, COMFYUI, KOHYA = FORMATS = "diffusers", "comfyui", "kohya"
FORMAT_VERSION = 1

Factors = Mapping[str, tuple[Tensor, Tensor]]  # by layer: `up` and `down`, whose product is added to its weight

_NOTES, _PEFT_SETTINGS = "twinops.adapter", "lora_adapter_metadata"  # keys of the header
_PREFIX = r"(?:base_model\.model\.)?(?:transformer\.|(?:model\.)?diffusion_model\.|lora_unet_+)?"
_PARTS = {
    **dict.fromkeys(("lora_A.weight", "lora_A.default.weight", "lora_down.weight"), "down"),
    **dict.fromkeys(("lora_B.weight", "lora_B.default.weight", "lora_up.weight"), "up"),
    **{part: part for part in ("alpha", "lora_B.bias", "diff", "diff_b")},
}
_KEY = re.compile(rf"{_PREFIX}(.+)\.({'|'.join(map(re.escape, _PARTS))})")


@dataclass(frozen=True)
class LoraAdapter:
    """What a LoRA adds to one transformer, under diffusers' names and with alpha applied."""

    place: str
    factors: Factors
    offsets: Mapping[str, Tensor] = field(default_factory=dict)  # whole differences, by the tensor's name
    expert: str | None = None  # the one that it was trained for, if it says
    is_causal: bool = False  # whether it says that it was trained with causal attention

    def scaled(self, scale: float) -> "LoraAdapter":
        factors = {layer: (scale * up, down) for layer, (up, down) in self.factors.items()}
        return replace(self, factors=factors, offsets={name: scale * x for name, x in self.offsets.items()})


def parse_scaled(text: str) -> tuple[str, float]:
    """Split FILE:SCALE. A name that exists keeps its colon."""
    place, colon, number = text.rpartition(":")
    if not colon or find_path(text).exists():
        return text, 1.0
    try:
        scale = float(number)
    except ValueError:
        scale = math.nan
    if not (place and math.isfinite(scale)):
        raise UsageError(f"{text} does not exist, and is not FILE:SCALE with a number, such as style{SUFFIX}:0.8")
    return place, scale


def adapters_for(
    experts: Sequence[str | None],
    config: TransformerConfig,
    attention: VideoAttention,
    first: Sequence[tuple[str, float]],
    second: Sequence[tuple[str, float]] = (),
) -> list[list[LoraAdapter]]:
    """Return the adapters of each of `experts`, which is [None] for one transformer.

    Those of `second` are the low-noise expert's. One of `first` goes where it says, or else to the first of `experts`.
    """
    if second and LOW not in experts:
        raise UsageError("--lora-2 is for the low-noise one of two experts, and there is none here: use --lora")
    chosen: dict[str | None, list[LoraAdapter]] = {expert: [] for expert in experts}
    for (place, scale), wanted in [*((one, None) for one in first), *((one, LOW) for one in second)]:
        found = open_adapters(place, config, attention)
        if found[0].is_causal and not attention.is_causal:
            raise UsageError(
                f"{place} is a causal model's LoRA, and {attention.kind} attention would show each frame the later "
                "ones: give its run as --model"
            )
        if None in chosen and len(found) > 1:
            raise UsageError(f"{place} has a LoRA for each of two experts, and the model is one transformer")
        fitting = [one for one in found if None in chosen or one.expert in (None, *([wanted] if wanted else experts))]
        if not fitting:
            raise UsageError(f"{place} is for the {found[0].expert}-noise expert, and not the {wanted or experts[0]}")
        for one in fitting:
            chosen[None if None in chosen else wanted or one.expert or experts[0]].append(one.scaled(scale))
    return list(chosen.values())


def first_adapters(config: VideoConfig, boundary: float | None) -> dict[str | None, list[LoraAdapter]]:
    """Return the adapter, if any, that each trained transformer starts from, by its expert."""
    first, second = ([(place, 1.0)] if place else [] for place in (config.lora.start_from, config.lora.start_from_2))
    if not (first or second):
        return {}
    if config.start_from is None:
        raise UsageError("--lora needs the model that it was trained on: give it as --model")
    trained = config.experts.train
    experts: Sequence[str | None] = [None] if boundary is None else [HIGH, LOW] if trained == BOTH else [trained]
    found = dict(zip(experts, adapters_for(experts, config.model, config.attention, first, second), strict=True))
    if any(own[1:] for own in found.values()):
        raise UsageError("--lora and --lora-2 both have a LoRA for the low-noise expert, and it can go on from one")
    return found


def say_which_lack_one(
    experts: Sequence[str | None], adapters: Sequence[Sequence[LoraAdapter]], say: Callable[[str], None]
) -> None:
    """Name an expert that has no adapter while the other has."""
    for expert, own in zip(experts, adapters, strict=True):
        if not own and any(adapters):
            flag = "--lora-2" if expert == LOW else "--lora"
            say(f"no LoRA file is given for the {expert}-noise expert: {flag} names one")


def open_adapters(place: str, config: TransformerConfig, attention: VideoAttention) -> list[LoraAdapter]:
    """Read a LoRA file, or the LoRA of each expert that a run trained. A tensor with no place in the model raises."""
    if not (path := find_path(place)).exists():
        raise UsageError(f"{place} does not exist")
    shapes = {name: x.shape for name, x in empty_model(config, attention).state_dict().items()}
    if path.is_dir():
        runs = [(one, False) for one in trained_experts(StoredModel.open(str(path)))]
    elif not is_single_file(path):
        raise UsageError(f"{place} is not a {SUFFIX} file. A pickle could run code, and is never opened")
    elif path.stem.removesuffix(SECOND) in (LORA, EMA_WEIGHTS) and _is_in_a_run(path):  # its alpha is in config.json
        stored = StoredModel.open(str(path.parent), expert=LOW if path.stem.endswith(SECOND) else None)
        runs = [(_with_lora(stored), path.stem.startswith(EMA_WEIGHTS))]
    else:
        return [_read_file(path, config, shapes)]
    found = []
    for stored, ema in runs:
        with prefix_errors(place):
            tensors = _named(stored.lora_factors(ema=ema), config, DIFFUSERS)
            placed = _placed(tensors, config, shapes, _scales({}))
        found.append(LoraAdapter(place, *placed, stored.expert, stored.description.attention.is_causal))
    return found


def _is_in_a_run(path: Path) -> bool:
    config = path.with_name(CONFIG)
    return path.with_name(MANIFEST).is_file() or (config.is_file() and "_twinops" in read_json_object(config))


def trained_experts(stored: StoredModel) -> list[StoredModel]:
    """Return the transformer that a LoRA run trained, or its two."""
    is_alone = _with_lora(stored).expert is None or stored.holds_one_expert
    return [stored] if is_alone else [source.stored for source in stored.sources()]


def _with_lora(stored: StoredModel) -> StoredModel:
    if LORA not in stored.description.notes:
        raise UsageError(f"{stored.place} holds whole weights, and no LoRA: train one with --lora-rank")
    return stored


def _read_file(path: Path, config: TransformerConfig, shapes: Mapping[str, torch.Size]) -> LoraAdapter:
    with reading_safetensors(path), safe_open(path, "pt") as file:
        header, tensors = file.metadata() or {}, load_file(path)
    with prefix_errors(path):
        notes, settings = _json_in(header, _NOTES), _json_in(header, _PEFT_SETTINGS)
        if (version := notes.get("format", FORMAT_VERSION)) != FORMAT_VERSION:
            raise UsageError(f"format {version!r} is unknown to this release, which reads {FORMAT_VERSION}: upgrade")
        if notes.get("expert") not in (None, HIGH, LOW):
            raise UsageError(f"{_NOTES} in its header is damaged")
        if not settings and path.stem == "adapter_model" and (beside := path.with_name("adapter_config.json")).exists():
            settings = read_json_object(beside)
        scale_of = _scales({key.removeprefix("transformer."): x for key, x in settings.items()})
        placed = _placed(tensors, config, shapes, scale_of)
    return LoraAdapter(str(path), *placed, notes.get("expert"), bool(notes.get("causal")))


def _json_in(header: Mapping[str, str], key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(header.get(key, "{}")))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{key} in its header is damaged") from error


def _scales(settings: Mapping[str, Any]) -> Callable[[str, int], float]:
    """Return the function that gives a layer's scale from its name and rank, under the keys of peft's config."""

    def scale_of(layer: str, rank: int) -> float:
        if not settings:
            return 1.0
        peft, by_layer = import_extra("peft", "LoRA", "video"), settings.get("alpha_pattern") or {}
        try:
            usual = settings.get("lora_alpha", peft.LoraConfig.lora_alpha)
            alpha = float(by_layer.get(peft.utils.other.get_pattern_key(list(by_layer), layer), usual))
        except (ValueError, TypeError, AttributeError, re.error) as error:
            raise UsageError(f"its lora_alpha or alpha_pattern is damaged: {error}") from error
        return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)

    return scale_of


def _placed(
    tensors: Mapping[str, Tensor],
    config: TransformerConfig,
    shapes: Mapping[str, torch.Size],
    scale_of: Callable[[str, int], float],
) -> tuple[Factors, dict[str, Tensor]]:
    """Return a file's factors and offsets, checked against the model's `shapes`."""
    factors, offsets = {}, dict[str, Tensor]()
    for layer, parts in _by_layer(tensors, config, shapes).items():
        weight, bias = f"{layer}.weight" if f"{layer}.weight" in shapes else layer, f"{layer}.bias"
        added = [(weight, parts.pop("diff", None)), (bias, parts.pop("diff_b", None))]
        if parts:
            if not {"up", "down"} <= parts.keys():
                raise UsageError(f"{layer} lacks one of its two factors")
            up, down, shape = parts["up"], parts["down"], shapes[weight]
            fits = min(up.ndim, down.ndim) > 1 and up.numel() > 0 and up.flatten(1).shape == (shape[0], len(down))
            if not fits or weight == layer or down.shape[1:].numel() != shape[1:].numel():
                raise UsageError(
                    f"the factors of {layer} are {list(up.shape)} and {list(down.shape)}, and its weight is "
                    f"{list(shape)}: is the LoRA for a model of another size?"
                )
            if "alpha" in parts and parts["alpha"].numel() != 1:
                raise UsageError(f"the alpha of {layer} is not one number")
            scale = float(parts["alpha"]) / len(down) if "alpha" in parts else scale_of(layer, len(down))
            factors[layer] = scale * up.flatten(1), down.flatten(1)
            added += [(bias, scale * parts["lora_B.bias"])] if "lora_B.bias" in parts else []
        for name, x in added:
            if x is not None:
                if x.shape != shapes.get(name):
                    raise UsageError(f"a difference of {list(x.shape)} has no place in the model's {name}")
                offsets[name] = x + offsets.get(name, 0)
    return factors, offsets


def _by_layer(
    tensors: Mapping[str, Tensor], config: TransformerConfig, shapes: Mapping[str, torch.Size]
) -> dict[str, dict[str, Tensor]]:
    """Group a file's tensors by diffusers' name of their layer, in fp32."""
    own = {name.removesuffix(".weight") for name in shapes if not name.endswith(".bias")}
    original = family_of(config).original_layers(config)
    # kohya's names have underscores for dots, which cannot be undone, so all names are compared in that form.
    layers = {name.replace(".", "_"): layer for layer in own for name in (layer, original.get(layer, layer))}
    grouped, homeless = defaultdict[str, dict[str, Tensor]](dict), []
    for key, x in sorted(tensors.items()):
        if not (match := _KEY.fullmatch(key)) or not (layer := layers.get(match[1].replace(".", "_"))):
            homeless.append(key)
        elif (part := _PARTS[match[2]]) in grouped[layer]:
            raise UsageError(f"{key} is there twice, under two names")
        elif (part != "alpha" and not x.is_floating_point()) or not x.float().isfinite().all():
            raise UsageError(f"{key} must hold finite floating-point numbers")
        else:
            grouped[layer][part] = x.float()
    if homeless:
        more = f" and {len(homeless) - 1:,} more" * (len(homeless) > 1)
        why = "is it a plain LoRA, and for this model?"
        if GATE in homeless[0]:
            why = "it was trained with VSA, so add --attention vsa and its --sparsity"
        raise UsageError(f"the model has no place for {homeless[0]}{more}: {why}")
    if not grouped:
        raise UsageError("it holds no tensors")
    return grouped


def merge(weights: dict[str, Tensor], adapters: Sequence[LoraAdapter], dtypes: Mapping[str, torch.dtype]) -> None:
    """Add the adapters to `weights`. Each sum is taken in fp32, and rounded once to its entry of `dtypes`."""
    for name in {name for one in adapters for name in (*one.offsets, *(f"{layer}.weight" for layer in one.factors))}:
        if name not in weights:
            raise UsageError(f"a LoRA changes {name}, which this expert lacks: add --attention vsa and its --sparsity")
        total, layer = weights[name].to(torch.float32, copy=True), name.removesuffix(".weight")
        for one in adapters:
            if layer in one.factors:
                total.view(len(total), -1).addmm_(*one.factors[layer])
            if name in one.offsets:
                total += one.offsets[name]
        weights[name] = total.to(dtypes[name])


def write_adapter(
    adapter: LoraAdapter, config: TransformerConfig, path: Path, file_format: str, dtype: torch.dtype | None
) -> None:
    """Write the factors with a scale of 1, so that a reader that knows no alpha gets them right."""
    tensors = _named(adapter.factors, config, file_format)
    tensors = {name: (x.to(dtype or x.dtype) if x.ndim else x).contiguous() for name, x in tensors.items()}
    for name, x in tensors.items():
        if not x.isfinite().all():
            raise UsageError(f"{name} is not finite in {x.dtype}")
    notes = json.dumps({"format": FORMAT_VERSION, "expert": adapter.expert, "causal": adapter.is_causal})
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as partial:
        save_file(tensors, partial, metadata={"format": "pt", _NOTES: notes})


def _named(factors: Factors, config: TransformerConfig, file_format: str) -> dict[str, Tensor]:
    original = {} if file_format == DIFFUSERS else family_of(config).original_layers(config)
    if file_format != DIFFUSERS and not original:
        raise UsageError(f"--format {file_format} is for Wan: a {config.family} LoRA has only diffusers' names")
    tensors: dict[str, Tensor] = {}
    for layer, (up, down) in factors.items():
        if file_format == KOHYA:
            name = f"lora_unet_{original[layer].replace('.', '_')}"
            alpha = torch.tensor(float(len(down)))
            tensors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": alpha}
        else:
            name = f"diffusion_model.{original[layer]}" if file_format == COMFYUI else f"transformer.{layer}"
            tensors |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
    return tensors
