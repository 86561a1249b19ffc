"""The named configs of video transformers and VAEs."""

from dataclasses import replace
from typing import Any

from twinops.models import Hunyuan15Config, HunyuanConfig, VideoAttention, WanConfig
from twinops.train.config import CheckpointConfig, OptimizerConfig, ValidationConfig
from twinops.train.video.config import (
    ClipConfig,
    DistillConfig,
    EmaConfig,
    ExpertConfig,
    FlowConfig,
    LoraConfig,
    PreviewConfig,
    RampConfig,
    VaeConfig,
    VaeSizes,
    VideoConfig,
)

# The negative prompt that Wan's authors publish with the model.
_WAN_NEGATIVE = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall "
    "gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, "
    "poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three "
    "legs, many people in the background, walking backwards"
)


def _constant_lr(lr: float) -> OptimizerConfig:
    return OptimizerConfig(lr=lr, betas=(0.9, 0.999), weight_decay=0.01, warmup_share=0.0, final_lr_share=1.0)


_TINY_WAN = WanConfig(
    num_attention_heads=2,
    attention_head_dim=64,
    in_channels=24,
    out_channels=24,
    text_dim=64,
    freq_dim=64,
    ffn_dim=256,
    num_layers=3,
)
_TINY = VideoConfig(
    steps=2000,
    batch_size=1,
    compile=False,
    optimizer=OptimizerConfig(lr=5e-3, betas=(0.8, 0.95), weight_decay=0.0, final_lr_share=0.0),
    checkpoint=CheckpointConfig(every=500),
    validation=ValidationConfig(every=500, samples=8),
    model=_TINY_WAN,
    attention=VideoAttention(kind="vsa", sparsity=0.5),
    ramp=RampConfig(rate=0.1, every=10),
    data=ClipConfig(frames=9, height=32, width=32, fps=8.0),
    flow=FlowConfig(shift=10.0),  # pixels show through more noise than latents do
    sample=PreviewConfig(steps=10, guidance=1.0),
)
_WAN = VideoConfig(
    start_from="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    negative_prompt=_WAN_NEGATIVE,
    steps=4000,
    batch_size=1,
    micro_batch_size=1,
    activation_checkpointing=True,
    optimizer=_constant_lr(1e-5),
    model=WanConfig(num_attention_heads=12, ffn_dim=8960, num_layers=30),
    attention=VideoAttention(kind="vsa", sparsity=0.8),
    data=ClipConfig(frames=77, height=448, width=832),
)
_WAN_14B = replace(
    _WAN,
    start_from="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    model=WanConfig(),
    attention=VideoAttention(kind="vsa", sparsity=0.9),
    optimizer=_constant_lr(1e-4),
    lora=LoraConfig(rank=32),
)
_WAN22_5B = replace(
    _WAN_14B,
    start_from="Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    model=WanConfig(
        num_attention_heads=24, in_channels=48, out_channels=48, ffn_dim=14336, num_layers=30, expand_timesteps=True
    ),
    attention=VideoAttention(kind="vsa", sparsity=0.8),
    data=ClipConfig(frames=121, height=704, width=1280, fps=24.0),
    flow=FlowConfig(shift=5.0, first_frame=0.5),
    sample=PreviewConfig(tile_vae=True),
)
_WAN22_A14B = replace(
    _WAN_14B,
    start_from="Wan-AI/Wan2.2-T2V-A14B-Diffusers",
    data=ClipConfig(frames=49, height=448, width=832),  # short, since both experts' weights are on the card
    flow=FlowConfig(shift=12.0),
    experts=ExpertConfig(boundary=0.875),
    sample=PreviewConfig(steps=40, guidance=4.0, guidance_2=3.0),
)
_FOUR_STEPS = DistillConfig(timesteps=(1000.0, 750.0, 500.0, 250.0), warp=True)
_TINY_CAUSAL = replace(
    _TINY,
    attention=VideoAttention(kind="causal", block_frames=2, window_frames=6),
    ramp=RampConfig(),
    distill=DistillConfig(timesteps=(1000.0, 100.0), warp=True, guidance=1.0, teacher_steps=10, noises_per_prompt=32),
)
_WAN_CAUSAL = replace(
    _WAN, attention=VideoAttention(kind="causal"), data=ClipConfig(), flow=FlowConfig(shift=5.0, caption_dropout=0.0)
)
_HUNYUAN = replace(
    _WAN_14B,
    family="hunyuan",
    start_from="hunyuanvideo-community/HunyuanVideo",
    negative_prompt="",
    model=HunyuanConfig(),
    attention=VideoAttention(kind="vsa", sparsity=0.8),
    data=ClipConfig(frames=61, height=480, width=832, fps=24.0),
    flow=FlowConfig(shift=7.0, caption_dropout=0.0),
    sample=PreviewConfig(guidance=1.0, embedded_guidance=6.0, tile_vae=True),
)
_HUNYUAN15 = replace(
    _HUNYUAN,
    family="hunyuan15",
    start_from="hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v",
    model=Hunyuan15Config(task_type="t2v"),
    flow=FlowConfig(shift=5.0),
    sample=PreviewConfig(guidance=6.0, tile_vae=True),
)
_TINY_JOINT: dict[str, Any] = {
    "num_attention_heads": 2,
    "attention_head_dim": 64,
    "rope_axes_dim": (16, 24, 24),
    "out_channels": 24,
    "patch_size": 2,
    "text_embed_dim": 64,
    "num_refiner_layers": 1,
    "mlp_ratio": 2.0,
}
_TINY_HUNYUAN = HunyuanConfig(
    **_TINY_JOINT, in_channels=24, num_layers=1, num_single_layers=2, pooled_projection_dim=64
)
_TINY_HUNYUAN15 = Hunyuan15Config(
    **_TINY_JOINT, in_channels=49, num_layers=3, text_embed_2_dim=64, image_embed_dim=48, task_type="t2v"
)

PRESETS: dict[str, VideoConfig] = {
    "wan-tiny": _TINY,
    "wan-i2v-tiny": replace(_TINY, model=replace(_TINY_WAN, in_channels=50, image_dim=48, added_kv_proj_dim=128)),
    "wan-dmd-tiny": replace(
        _TINY,
        recipe="dmd",
        steps=600,
        optimizer=OptimizerConfig(lr=3e-4, weight_decay=0.0),
        ramp=RampConfig(),
        distill=DistillConfig(timesteps=(1000.0,), student_every=2, guidance=1.0, critic_lr=1e-3),
        ema=EmaConfig(decay=0.9),
    ),
    "wan-1.3b": replace(_WAN, keep_attention=0.55),
    "wan-1.3b-dmd": replace(
        _WAN, recipe="dmd", optimizer=_constant_lr(2e-6), flow=FlowConfig(shift=8.0), ema=EmaConfig(decay=0.999)
    ),
    "wan-14b": _WAN_14B,
    "wan-i2v-14b": replace(
        _WAN_14B,
        start_from="Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        model=WanConfig(in_channels=36, image_dim=1280, added_kv_proj_dim=5120),
    ),
    "wan-14b-dmd": replace(
        _WAN_14B, recipe="dmd", optimizer=_constant_lr(2e-5), flow=FlowConfig(shift=8.0), ema=EmaConfig(decay=0.999)
    ),
    "wan22-ti2v-tiny": replace(
        _TINY, model=replace(_TINY_WAN, expand_timesteps=True), flow=replace(_TINY.flow, first_frame=0.5)
    ),
    "wan22-experts-tiny": replace(_TINY, experts=ExpertConfig(boundary=0.875)),
    "wan22-5b": _WAN22_5B,
    "wan22-5b-dmd": replace(
        _WAN22_5B, recipe="dmd", optimizer=_constant_lr(2e-5), flow=FlowConfig(shift=5.0), ema=EmaConfig(decay=0.999)
    ),
    "wan22-a14b": _WAN22_A14B,
    "wan22-i2v-a14b": replace(
        _WAN22_A14B,
        start_from="Wan-AI/Wan2.2-I2V-A14B-Diffusers",
        model=WanConfig(in_channels=36),
        flow=FlowConfig(shift=5.0),
        experts=ExpertConfig(boundary=0.9),
        sample=PreviewConfig(steps=40, guidance=3.5),
    ),
    "wan22-a14b-dmd": replace(
        _WAN22_A14B,
        recipe="dmd",
        data=ClipConfig(frames=33, height=448, width=832),  # shorter still, for the critics' factors and the EMA
        optimizer=_constant_lr(2e-5),
        distill=replace(_FOUR_STEPS, guidance=4.0),
        ema=EmaConfig(decay=0.999),
    ),
    "wan-ode-tiny": replace(
        _TINY_CAUSAL, recipe="ode", steps=600, optimizer=OptimizerConfig(lr=2e-3, weight_decay=0.0)
    ),
    "wan-self-forcing-tiny": replace(
        _TINY_CAUSAL,
        recipe="self-forcing",
        steps=400,
        optimizer=OptimizerConfig(lr=1e-4, weight_decay=0.0),
        distill=replace(_TINY_CAUSAL.distill, student_every=2, critic_lr=1e-3),
        ema=EmaConfig(decay=0.9),
    ),
    "wan-1.3b-ode": replace(_WAN_CAUSAL, recipe="ode", distill=replace(_FOUR_STEPS, guidance=6.0)),
    "wan-1.3b-self-forcing": replace(
        _WAN_CAUSAL,
        recipe="self-forcing",
        optimizer=replace(_constant_lr(2e-6), betas=(0.0, 0.999)),
        distill=replace(_FOUR_STEPS, guidance=4.0, teacher=_WAN_14B.start_from, critic=_WAN.start_from, critic_lr=4e-7),
        ema=EmaConfig(decay=0.99, start_step=200),
    ),
    "hunyuan-tiny": replace(_TINY, family="hunyuan", model=_TINY_HUNYUAN),
    "hunyuan15-tiny": replace(_TINY, family="hunyuan15", model=_TINY_HUNYUAN15),
    "hunyuan15-i2v-tiny": replace(_TINY, family="hunyuan15", model=replace(_TINY_HUNYUAN15, task_type="i2v")),
    "hunyuan": _HUNYUAN,
    "hunyuan15": _HUNYUAN15,
    "hunyuan15-i2v": replace(
        _HUNYUAN15, start_from="hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v", model=Hunyuan15Config()
    ),
}


def _for_other_tools(config: VideoConfig) -> VideoConfig:
    """Return a LoRA with the attention that diffusers and ComfyUI have, on the layers that musubi-tuner trains."""
    targets = "to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"
    for_image = ("add_k_proj", "add_v_proj") if config.model.to_dict()["added_kv_proj_dim"] else ()
    lora = LoraConfig(rank=32, targets=tuple(f"blocks.*.{name}" for name in (*targets, *for_image)))
    return replace(config, attention=VideoAttention(), optimizer=_constant_lr(1e-4), lora=lora)


PRESETS["wan-1.3b-lora"] = _for_other_tools(_WAN)
PRESETS |= {
    f"{name}-lora": _for_other_tools(PRESETS[name])
    for name in ("wan-14b", "wan-i2v-14b", "wan22-5b", "wan22-a14b", "wan22-i2v-a14b")
}
VAE_PRESETS = {
    "vae-tiny": VaeConfig(
        steps=300,
        batch_size=2,
        compile=False,
        optimizer=OptimizerConfig(lr=3e-3, weight_decay=0.0),
        checkpoint=CheckpointConfig(every=100),
        validation=ValidationConfig(every=100, samples=8),
        model=VaeSizes(channels=(8, 16, 32, 32), latent_channels=8, layers_per_block=1, norm_groups=4),
        data=ClipConfig(frames=5, height=32, width=32, fps=8.0),
    ),
}
