"""Wan under its authors' tensor names, as ComfyUI and musubi-tuner keep it: in one file, with no config."""

from collections.abc import Iterable, Iterator, Mapping
from math import prod
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.models.video.attention import VideoAttention
from twinops.models.video.folders import Description, assemble
from twinops.models.video.wan import WanConfig
from twinops.models.weights import prefix_errors, reading_safetensors
from twinops.ops import Ops

SUFFIX = ".safetensors"

_HEAD_DIM = 128  # no tensor's shape shows it, and every published Wan has it
_TI2V_CHANNELS = 48
# What ComfyUI stores beside FP8 weights: their scales, and what serves only its own FP8 matmuls.
_SCALES = ".scale_weight", ".weight_scale"
_FOR_FP8_MATMULS = "scaled_fp8", ".scale_input", ".input_scale", ".comfy_quant"
_FP8 = torch.float8_e4m3fn, torch.float8_e5m2

_IN_A_BLOCK = (
    *(f"{kind}_attn.{name}" for kind in ("self", "cross") for name in ("q", "k", "v", "o", "norm_q", "norm_k")),
    *("cross_attn.k_img", "cross_attn.v_img", "cross_attn.norm_k_img", "ffn.0", "ffn.2", "norm3", "modulation"),
)
_AROUND_THE_BLOCKS = (
    *("patch_embedding", "text_embedding.0", "text_embedding.2", "time_embedding.0", "time_embedding.2"),
    *("time_projection.1", "head.head", "head.modulation", *(f"img_emb.proj.{n}" for n in (0, 1, 3, 4))),
)


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX and path.is_file()


def original_layers(config: WanConfig) -> dict[str, str]:
    """Return the original name of each layer, by diffusers' name."""
    layers = [*_AROUND_THE_BLOCKS, *(f"blocks.{n}.{name}" for n in range(config.num_layers) for name in _IN_A_BLOCK)]
    # diffusers' LoRA converters drop some tensors without a word, and need others, so only its names are taken.
    return {name[:-1]: original[:-1] for name, original in _renamed(f"{layer}." for layer in layers).items()}


def _renamed(names: Iterable[str]) -> dict[str, str]:
    converters = import_extra("diffusers.loaders.single_file_utils", "Wan's original names", "video")
    return converters.convert_wan_transformer_to_diffusers({name: name for name in names})


def describe_file(path: Path) -> Description:
    """Return the model that the shapes in the file imply. Raise unless each tensor has its place in it."""
    tensors = _open(path)
    weights = {name: _weight(name, tensors, "meta") for name in tensors if not name.endswith(_SCALES)}
    with prefix_errors(path):
        for name in tensors.keys() - weights.keys():
            if tensors[name].numel() != 1 or f"{name.rpartition('.')[0]}.weight" not in weights:
                raise UsageError(f"{name} is not one scale for a whole weight: such quantisation is not supported")
        try:
            config = _config(weights)
        except (KeyError, ValueError, IndexError, ZeroDivisionError) as error:
            raise UsageError(f"this is not a whole Wan transformer ({error!r})") from error
        model = assemble(config, weights, Ops(), attention := VideoAttention())
        for name in sorted(weights.keys() - model.state_dict().keys()):
            raise UsageError(f"{name} has no place in a Wan with dense attention")
    return Description(config, attention, {})


def file_weights(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under diffusers' names. FP8 ones come in bf16, with their scales applied."""
    tensors = _open(path)
    return ((name, _weight(name, tensors, "cpu")) for name in tensors if not name.endswith(_SCALES))


def _open(path: Path) -> dict[str, Tensor]:
    with reading_safetensors(path):
        stored = {
            name.removeprefix("model.").removeprefix("diffusion_model."): x for name, x in load_file(path).items()
        }
    if any("lora" in name for name in stored):
        raise UsageError(f"{path} is a LoRA: give it as --lora, and its base as --model")
    if "head.modulation" not in stored:
        raise UsageError(
            f"{path} is not a whole Wan transformer under its original names, since it has no head.modulation. "
            "For any other model, give the folder that has its config.json"
        )
    if foreign := [name for name in stored if name.startswith(("motion_encoder", "face_adapter", "vace_"))]:
        raise UsageError(f"{path} has {foreign[0]}: Wan's VACE and Animate models are not supported")
    return {name: stored[old] for name, old in _renamed(stored).items() if not name.endswith(_FOR_FP8_MATMULS)}


def _weight(name: str, tensors: Mapping[str, Tensor], device: str) -> Tensor:
    x = tensors[name].to(device)
    dtype = torch.bfloat16 if x.dtype in _FP8 else x.dtype
    for ending in _SCALES:
        if (scale := tensors.get(name.removesuffix(".weight") + ending)) is not None and device != "meta":
            x = x.float() * scale.float().reshape(())
    return x.to(dtype)


def _config(weights: Mapping[str, Tensor]) -> WanConfig:
    width, inputs, *patch = weights["patch_embedding.weight"].shape
    if width % _HEAD_DIM:
        raise UsageError(f"its width of {width} does not divide into Wan's heads of {_HEAD_DIM}")
    outputs = len(weights["proj_out.weight"]) // prod(patch)
    image = weights.get("condition_embedder.image_embedder.norm1.weight")
    settings = {
        "num_attention_heads": width // _HEAD_DIM,
        "attention_head_dim": _HEAD_DIM,
        "in_channels": inputs,
        "out_channels": outputs,
        "patch_size": patch,
        "text_dim": weights["condition_embedder.text_embedder.linear_1.weight"].shape[1],
        "freq_dim": weights["condition_embedder.time_embedder.linear_1.weight"].shape[1],
        "ffn_dim": len(weights["blocks.0.ffn.net.0.proj.weight"]),
        "num_layers": len({name.split(".")[1] for name in weights if name.startswith("blocks.")}),
        "image_dim": None if image is None else len(image),
        "added_kv_proj_dim": None if image is None else width,
        "expand_timesteps": inputs == outputs == _TI2V_CHANNELS,
    }
    return WanConfig.from_dict(settings)
