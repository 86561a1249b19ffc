"""The named video configs."""

from dataclasses import replace

from twinops.models import VideoAttention, WanConfig
from twinops.train.config import CheckpointConfig, OptimizerConfig, ValidationConfig
from twinops.train.video.config import (
    ClipConfig,
    DistillConfig,
    EmaConfig,
    FlowConfig,
    LoraConfig,
    PreviewConfig,
    RampConfig,
    VideoConfig,
)

# The one that Wan's authors publish with the model.
_WAN_NEGATIVE = (
    "Bright tones, overexposed, static, blurred details, subtitles, style, works, paintings, images, static, overall "
    "gray, worst quality, low quality, JPEG compression residue, ugly, incomplete, extra fingers, poorly drawn hands, "
    "poorly drawn faces, deformed, disfigured, misshapen limbs, fused fingers, still picture, messy background, three "
    "legs, many people in the background, walking backwards"
)


def _constant(lr: float) -> OptimizerConfig:
    return OptimizerConfig(lr=lr, betas=(0.9, 0.999), weight_decay=0.01, warmup_share=0.0, final_lr_share=1.0)


_TINY_WAN = WanConfig(
    num_attention_heads=4,
    attention_head_dim=32,
    in_channels=24,
    out_channels=24,
    text_dim=64,
    freq_dim=64,
    ffn_dim=384,
    num_layers=3,
)
_TINY = VideoConfig(
    steps=600,
    batch_size=2,
    compile=False,
    optimizer=OptimizerConfig(lr=4e-3, weight_decay=0.0),
    checkpoint=CheckpointConfig(every=200),
    validation=ValidationConfig(every=200, samples=8),
    model=_TINY_WAN,
    attention=VideoAttention(kind="vsa", sparsity=0.5),
    ramp=RampConfig(rate=0.1, every=10),
    data=ClipConfig(frames=9, height=32, width=32, fps=8.0),
    flow=FlowConfig(shift=3.0),
    sample=PreviewConfig(steps=20, guidance=1.0),
)
_WAN = VideoConfig(
    start_from="Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    negative_prompt=_WAN_NEGATIVE,
    steps=4000,
    batch_size=1,
    micro_batch_size=1,
    activation_checkpointing=True,
    optimizer=_constant(1e-5),
    model=WanConfig(num_attention_heads=12, ffn_dim=8960, num_layers=30),
    attention=VideoAttention(kind="vsa", sparsity=0.8),
    data=ClipConfig(frames=77, height=448, width=832),
)
_WAN_14B = replace(
    _WAN,
    start_from="Wan-AI/Wan2.1-T2V-14B-Diffusers",
    model=WanConfig(),
    attention=VideoAttention(kind="vsa", sparsity=0.9),
    optimizer=_constant(1e-4),
    lora=LoraConfig(rank=32),
)

PRESETS = {
    "wan-tiny": _TINY,
    "wan-i2v-tiny": replace(_TINY, model=replace(_TINY_WAN, in_channels=50, image_dim=48, added_kv_proj_dim=128)),
    "wan-dmd-tiny": replace(
        _TINY,
        recipe="dmd",
        steps=300,
        optimizer=OptimizerConfig(lr=1e-4, weight_decay=0.0),
        ramp=RampConfig(),
        distill=DistillConfig(timesteps=(1000.0, 750.0), student_every=2, guidance=1.0, critic_lr=5e-4),
        ema=EmaConfig(decay=0.9),
    ),
    "wan-1.3b": _WAN,
    "wan-1.3b-dmd": replace(
        _WAN, recipe="dmd", optimizer=_constant(2e-6), flow=FlowConfig(shift=8.0), ema=EmaConfig(decay=0.999)
    ),
    "wan-14b": _WAN_14B,
    "wan-i2v-14b": replace(
        _WAN_14B,
        start_from="Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
        model=WanConfig(in_channels=36, image_dim=1280, added_kv_proj_dim=5120),
    ),
    "wan-14b-dmd": replace(
        _WAN_14B, recipe="dmd", optimizer=_constant(2e-5), flow=FlowConfig(shift=8.0), ema=EmaConfig(decay=0.999)
    ),
}
