"""Wan's files as other tools write them. The names are spelled out here, apart from the code under test."""

import re

import torch
from safetensors.torch import save_file

from tests.train.video.helpers import settings

SIZE = ["--frames", 5, "--height", 32, "--width", 32]
QUICK = [*SIZE, "--ops", "reference", "--no-compile", "--validate-every", 0, *settings("logging.tensorboard=false")]
_ORIGINAL = {
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"^proj_out": "head.head",
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"norm_added_k": "norm_k_img",
    r"condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"norm2": "norm3",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.time_proj": "time_projection.1",
}


def original(name):
    for pattern, replacement in _ORIGINAL.items():
        name = re.sub(pattern, replacement, name)
    return name


def write_single_file(model, path, prefix=""):
    save_file({prefix + original(name): x for name, x in model.state_dict().items()}, path)
    return path


def block_layers(model):
    return [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear) and name.startswith("blocks")]


def random_factors(model, layers=None, rank=3, seed=0):
    """Return `up` and `down` for each layer. `rank` may be a function of the layer's name."""
    generator, factors = torch.Generator().manual_seed(seed), {}
    for layer in layers or block_layers(model):
        (outputs, inputs), r = model.get_submodule(layer).weight.shape, rank(layer) if callable(rank) else rank
        factors[layer] = tuple(0.2 * torch.randn(shape, generator=generator) for shape in ((outputs, r), (r, inputs)))
    return factors


# The name of a layer, and what follows it for `down` and `up`.
STYLES = {
    "diffusers": (lambda layer: f"transformer.{layer}", "lora_A.weight", "lora_B.weight"),
    "peft": (lambda layer: f"base_model.model.{layer}", "lora_A.weight", "lora_B.weight"),
    "diffusion-pipe": (lambda layer: f"diffusion_model.{original(layer)}", "lora_A.weight", "lora_B.weight"),
    "comfyui": (lambda layer: f"diffusion_model.{original(layer)}", "lora_down.weight", "lora_up.weight"),
    "diffsynth": (original, "lora_A.default.weight", "lora_B.default.weight"),
    "kohya": (lambda layer: f"lora_unet_{original(layer).replace('.', '_')}", "lora_down.weight", "lora_up.weight"),
}


def in_style(factors, style, alpha=None):
    (name_of, down_name, up_name), tensors = STYLES[style], {}
    for layer, (up, down) in factors.items():
        tensors |= {f"{name_of(layer)}.{down_name}": down, f"{name_of(layer)}.{up_name}": up}
        tensors |= {} if alpha is None else {f"{name_of(layer)}.alpha": torch.tensor(alpha)}
    return tensors


@torch.no_grad()
def output(model):
    generator, config = torch.Generator().manual_seed(0), model.config
    x, text = (torch.randn(shape, generator=generator) for shape in ((1, config.in_channels, 2, 4, 4), (1, 8, 16)))
    image = torch.randn(1, 3, config.image_dim, generator=generator) if config.image_dim else None
    text = text if image is None else text.repeat(1, 64, 1)  # diffusers tells the image by the text's 512 tokens
    return model(x, torch.tensor([500.0]), text, image).sample


def write_lora(name, model, style, alpha=None, **options):
    save_file(in_style(factors := random_factors(model, **options), style, alpha), f"{name}.safetensors")
    return factors
