"""Small models and pipelines with random weights, as diffusers and transformers save them."""

import diffusers
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

WORDS = [
    "<pad>",
    "</s>",
    "<unk>",
    "a",
    "red",
    "green",
    "blue",
    "circle",
    "square",
    "moves",
    "left",
    "right",
    "&",
    "blur",
]
WAN = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "in_channels": 4,
    "out_channels": 4,
    "text_dim": 16,
    "freq_dim": 16,
    "ffn_dim": 48,
    "num_layers": 2,
}
WAN_I2V = WAN | {"in_channels": 12, "image_dim": 8, "added_kv_proj_dim": 32}


def perturbed(model, seed=0):
    """Move every weight off 0 and 1, where a forgotten one would not show."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def wan_transformer(settings=WAN, seed=0):
    torch.manual_seed(seed)
    return perturbed(diffusers.WanTransformer3DModel(**settings))


def word_tokenizer(**settings):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>", **settings)


def wan_pipeline(image=False):
    torch.manual_seed(1)
    text = transformers.UMT5Config(vocab_size=len(WORDS), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    statistics = {"latents_mean": [0.3, -0.2, 0.1, 0.0], "latents_std": [0.5, 1.5, 2.0, 0.8]}
    parts = {
        "tokenizer": word_tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel(text).eval(),
        "vae": diffusers.AutoencoderKLWan(base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, **statistics).eval(),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        "transformer": wan_transformer(WAN_I2V if image else WAN),
    }
    if not image:
        return diffusers.WanPipeline(**parts)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(image_size=16, patch_size=8, **sizes)).eval()
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    return diffusers.WanImageToVideoPipeline(image_encoder=clip, image_processor=processor, **parts)


# Wan 2.2's published configs, with every key. The VAE's statistics are left out here.
TI2V_5B = {
    "added_kv_proj_dim": None,
    "attention_head_dim": 128,
    "cross_attn_norm": True,
    "eps": 1e-06,
    "ffn_dim": 14336,
    "freq_dim": 256,
    "image_dim": None,
    "in_channels": 48,
    "num_attention_heads": 24,
    "num_layers": 30,
    "out_channels": 48,
    "patch_size": [1, 2, 2],
    "pos_embed_seq_len": None,
    "qk_norm": "rms_norm_across_heads",
    "rope_max_seq_len": 1024,
    "text_dim": 4096,
}
T2V_A14B = TI2V_5B | {
    "ffn_dim": 13824,
    "in_channels": 16,
    "num_attention_heads": 40,
    "num_layers": 40,
    "out_channels": 16,
}
I2V_A14B = T2V_A14B | {"in_channels": 36}
TI2V_VAE = {
    "attn_scales": [],
    "base_dim": 160,
    "clip_output": False,
    "decoder_base_dim": 256,
    "dim_mult": [1, 2, 4, 4],
    "dropout": 0.0,
    "in_channels": 12,
    "is_residual": True,
    "num_res_blocks": 2,
    "out_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "scale_factor_temporal": 4,
    "temperal_downsample": [False, True, True],
    "z_dim": 48,
}
_NARROW = {key: WAN[key] for key in WAN if "channels" not in key}


def wan22_pipeline(kind):
    """Return `ti2v`, `t2v` or `i2v`, with the published channels and keys, and narrow layers."""
    parts = {name: x for name, x in wan_pipeline().components.items() if x is not None}
    if kind == "ti2v":
        statistics = {"latents_mean": torch.randn(48).tolist(), "latents_std": (torch.rand(48) + 0.5).tolist()}
        vae = diffusers.AutoencoderKLWan.from_config(
            TI2V_VAE | statistics | {"base_dim": 4, "decoder_base_dim": 6, "num_res_blocks": 1}
        )
        parts |= {"vae": vae.eval(), "transformer": wan_transformer(TI2V_5B | _NARROW)}
        return diffusers.WanPipeline(**parts, expand_timesteps=True)
    parts["vae"] = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1).eval()
    settings = (T2V_A14B if kind == "t2v" else I2V_A14B) | _NARROW
    parts |= {"transformer": wan_transformer(settings), "transformer_2": wan_transformer(settings, seed=1)}
    if kind == "t2v":
        return diffusers.WanPipeline(**parts, boundary_ratio=0.875)
    return diffusers.WanImageToVideoPipeline(**parts, boundary_ratio=0.9)


_JOINT = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "rope_axes_dim": (4, 6, 6),
    "out_channels": 4,
    "num_layers": 2,
    "num_refiner_layers": 1,
    "text_embed_dim": 16,
}
HUNYUAN = _JOINT | {"in_channels": 4, "num_single_layers": 2, "pooled_projection_dim": 8}
HUNYUAN15 = _JOINT | {"in_channels": 9, "text_embed_2_dim": 8, "image_embed_dim": 8, "target_size": 32}
_SMALL = {"intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}


def hunyuan_transformer(settings=HUNYUAN):
    torch.manual_seed(0)
    version_15 = "image_embed_dim" in settings
    kind = diffusers.HunyuanVideo15Transformer3DModel if version_15 else diffusers.HunyuanVideoTransformer3DModel
    return perturbed(kind(**settings))


def hunyuan_vae(version_15):
    torch.manual_seed(2)
    sizes = {"latent_channels": 4, "layers_per_block": 1, "spatial_compression_ratio": 8, "scaling_factor": 0.7}
    if version_15:
        return perturbed(diffusers.AutoencoderKLHunyuanVideo15(block_out_channels=(8, 8, 16, 16), **sizes))
    return perturbed(diffusers.AutoencoderKLHunyuanVideo(block_out_channels=(8, 8, 8, 8), norm_num_groups=4, **sizes))


def letter_tokenizer(**settings):
    """A template takes more of its tokens than the pipelines drop, so that the caption is left."""
    letters = Tokenizer(models.WordLevel({chr(n): n for n in range(128)}, unk_token="?"))
    letters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]{1,3}"), "isolated")
    letters.add_tokens(WORDS[3:])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="\0", **settings)


def hunyuan_pipeline():
    torch.manual_seed(1)
    llama = transformers.LlamaConfig(vocab_size=160, hidden_size=16, **_SMALL)
    clip = transformers.CLIPTextConfig(vocab_size=len(WORDS), hidden_size=8, bos_token_id=2, eos_token_id=1, **_SMALL)
    return diffusers.HunyuanVideoPipeline(
        text_encoder=transformers.LlamaModel(llama).eval(),
        tokenizer=letter_tokenizer(),
        text_encoder_2=transformers.CLIPTextModel(clip).eval(),
        tokenizer_2=word_tokenizer(),
        transformer=hunyuan_transformer(),
        vae=hunyuan_vae(False),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
    )


def hunyuan15_pipeline(image=False):
    torch.manual_seed(1)
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e6}
    tokens = {"vocab_size": 160, "bos_token_id": 1, "eos_token_id": 2}
    qwen = transformers.Qwen2_5_VLTextConfig(
        hidden_size=16, num_key_value_heads=2, rope_parameters=rope, **tokens, **_SMALL
    )
    glyphs = transformers.T5Config(vocab_size=259, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    parts = {
        "text_encoder": transformers.Qwen2_5_VLTextModel(qwen).eval(),
        "tokenizer": letter_tokenizer(
            chat_template="{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}"
        ),
        "text_encoder_2": transformers.T5EncoderModel(glyphs).eval(),
        "tokenizer_2": transformers.ByT5Tokenizer(extra_ids=0),
        "transformer": hunyuan_transformer(HUNYUAN15),
        "vae": hunyuan_vae(True),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=3.0),
    }
    if not image:
        return diffusers.HunyuanVideo15Pipeline(**parts)
    siglip = transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(hidden_size=8, image_size=16, patch_size=8, **_SMALL)
    )
    processor = transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16})
    return diffusers.HunyuanVideo15ImageToVideoPipeline(
        image_encoder=siglip.eval(), feature_extractor=processor, **parts
    )


PIPELINES = {
    "wan-tiny": wan_pipeline,
    "wan-i2v-tiny": lambda: wan_pipeline(image=True),
    "hunyuan-tiny": hunyuan_pipeline,
    "hunyuan15-tiny": hunyuan15_pipeline,
    "hunyuan15-i2v-tiny": lambda: hunyuan15_pipeline(image=True),
}
