"""What FastVideo assumes of each model: its shift, its negative prompt, and the names that LoRA targets match."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from twinops.errors import UsageError
from twinops.models import WanConfig
from twinops.models.hub import is_hub_name
from twinops.models.video.base import GATE
from twinops.models.video.folders import Description, is_diffusers_folder, transformer_folder

DEFAULT_TARGETS = "q_proj", "k_proj", "v_proj", "o_proj", "to_q", "to_k", "to_v", "to_out", "to_qkv", GATE

_OTHERS = re.compile("ltx|cosmos|kandinsky|longcat|matrix.?game|minimax|gamecraft|lucy|vace|control")
# The negative prompt that Wan's authors publish in Chinese. The presets have their English one.
_CHINESE_NEGATIVE = (
    "色调艳丽,过曝,静态,细节模糊不清,字幕,风格,作品,画作,画面,静止,整体发灰,最差质量,低质量,JPEG压缩残留,丑陋的,残缺的,"
    "多余的手指,画得不好的手部,画得不好的脸部,畸形的,毁容的,形态畸形的肢体,手指融合,静止不动的画面,杂乱的背景,三条腿,"
    "背景人很多,倒着走"
).replace(",", "\N{FULLWIDTH COMMA}")
# The first that a preset's name and the model's match.
_SHIFTS = {
    "^hunyuan15.*720p.?t2v": 9.0,
    "^hunyuan15.*(720p|step.?distilled)": 7.0,
    "^hunyuan15": 5.0,
    "^hunyuan .*fasthunyuan": 17.0,
    "^hunyuan": 7.0,
    "^wan22-a14b": 12.0,
    "^wan22|sfwan": 5.0,
    "fastwan": 8.0,
    "720p|t2v.?14b": 5.0,
    "": 3.0,
}

# FastVideo's linear layers, with the targets that name the same weights here. No target here names those with none.
_WAN_LAYERS: dict[str, tuple[str, ...]] = {
    **{f"blocks.N.to_{x}": (f"attn1.to_{x}",) for x in "qkv"},
    "blocks.N.to_out": ("attn1.to_out.0",),
    f"blocks.N.{GATE}": (GATE,),
    **{f"blocks.N.attn2.to_{x}": (f"attn2.to_{x}",) for x in "qkv"},
    "blocks.N.attn2.to_out": ("attn2.to_out.0",),
    "blocks.N.ffn.fc_in": ("blocks.*.ffn.net.0.proj",),
    "blocks.N.ffn.fc_out": ("blocks.*.ffn.net.2",),
}
_WAN_IMAGE_LAYERS = {f"blocks.N.attn2.add_{x}_proj": (f"attn2.add_{x}_proj",) for x in "kv"}
_DOUBLE, _SINGLE = "transformer_blocks.*.", "single_transformer_blocks.*."
_HUNYUAN_LAYERS: dict[str, tuple[str, ...]] = {
    "double_blocks.N.img_attn_qkv": tuple(f"{_DOUBLE}to_{x}" for x in "qkv"),
    "double_blocks.N.txt_attn_qkv": tuple(f"{_DOUBLE}add_{x}_proj" for x in "qkv"),
    "double_blocks.N.img_attn_proj": (f"{_DOUBLE}to_out.0",),
    "double_blocks.N.txt_attn_proj": (f"{_DOUBLE}to_add_out",),
    "double_blocks.N.img_mlp.fc_in": (f"{_DOUBLE}ff.net.0.proj",),
    "double_blocks.N.img_mlp.fc_out": (f"{_DOUBLE}ff.net.2",),
    "double_blocks.N.txt_mlp.fc_in": (f"{_DOUBLE}ff_context.net.0.proj",),
    "double_blocks.N.txt_mlp.fc_out": (f"{_DOUBLE}ff_context.net.2",),
    "single_blocks.N.linear1": tuple(_SINGLE + name for name in ("to_q", "to_k", "to_v", "proj_mlp")),
    "single_blocks.N.linear2": (f"{_SINGLE}proj_out",),
    **dict.fromkeys(("double_blocks.N.img_mod.linear", "double_blocks.N.txt_mod.linear"), ()),
    **dict.fromkeys(("single_blocks.N.modulation.linear", "guidance_in.mlp.fc_in", "guidance_in.mlp.fc_out"), ()),
    **dict.fromkeys(("final_layer.linear", "final_layer.adaLN_modulation.linear"), ()),
}


@dataclass(frozen=True)
class Model:
    preset: str
    name: str  # in lower case
    reads_image: bool = False  # through keys and values of its own

    @classmethod
    def at(cls, place: str, hint: str) -> "Model":
        """Identify a model by its config if it is here, and otherwise by its name and the program's, in `hint`."""
        name = Path(place.partition("@")[0] if is_hub_name(place) else place).name.lower()
        if is_diffusers_folder(folder := Path(place).expanduser()):
            config = Description.read(transformer_folder(folder)).config
            if not isinstance(config, WanConfig):
                return cls(config.family, name)
            preset = {12: "wan-1.3b", 24: "wan22-5b", 40: "wan-14b"}.get(config.num_attention_heads, "wan-1.3b")
            if (folder / "transformer_2").is_dir():
                preset = "wan22-a14b" if config.in_channels == config.out_channels else "wan22-i2v-a14b"
            return cls(preset, name, config.added_kv_proj_dim is not None)
        if _OTHERS.search(text := f"{name} {hint}".lower()):
            raise UsageError(f"{place} is not Wan 2.1 or 2.2, HunyuanVideo or HunyuanVideo-1.5, which twinops trains")
        if not (found := re.search(r"hunyuan.*1[._]?5|hunyuan|wan", text)):
            raise UsageError(f"{place} is not here, and its name does not tell which model it is: run this where it is")
        if found[0] != "wan":
            return cls("hunyuan" if found[0] == "hunyuan" else "hunyuan15", name)
        if "ti2v" in name:
            return cls("wan22-5b", name)
        if "a14b" in name:
            return cls("wan22-i2v-a14b" if "i2v" in name else "wan22-a14b", name)
        if re.search(r"wan.?2[._]?2", name):
            raise UsageError(
                f"{place} is not here, and its name does not tell which Wan 2.2 it is: run this where it is"
            )
        return cls("wan-14b" if "14b" in place.lower() else "wan-1.3b", name, bool(re.search("i2v|inp|flf2v", text)))

    @property
    def has_experts(self) -> bool:
        return self.preset.endswith("a14b")

    @property
    def shift(self) -> float:
        """The shift of FastVideo's pipeline config."""
        return next(shift for pattern, shift in _SHIFTS.items() if re.search(pattern, f"{self.preset} {self.name}"))

    @property
    def negative_prompt(self) -> str | None:
        """FastVideo's negative prompt, where it is not the preset's."""
        return _CHINESE_NEGATIVE if re.search("^wan22|sfwan|fun.*inp", f"{self.preset} {self.name}") else None

    def lora_layers(self, targets: Sequence[str]) -> dict[str, tuple[str, ...]]:
        """Return the layers that FastVideo would adapt, which are those with a target anywhere in their name."""
        layers = _HUNYUAN_LAYERS if self.preset == "hunyuan" else {}
        if self.preset.startswith("wan"):
            layers = _WAN_LAYERS | (_WAN_IMAGE_LAYERS if self.reads_image else {})
        return {name: ours for name, ours in layers.items() if any(target in name for target in targets)}
