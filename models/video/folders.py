"""Read and write diffusers' transformer folders. twinops adds one key to `config.json`, which diffusers ignores."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import write_atomically
from twinops.models.hub import PIPELINE_INDEX
from twinops.models.video import VIDEO_MODELS
from twinops.models.video.attention import VideoAttention
from twinops.models.video.base import GATE, TransformerConfig, VideoTransformer
from twinops.models.weights import CONFIG, check_weights, open_weights, prefix_errors, read_json_object, read_weights
from twinops.ops import Ops

FORMAT_VERSION = 1
EXPERTS, EXPERTS_VERSION = "experts", 2  # a reader that missed this note would run one expert at every timestep

_NOTES = "_twinops"
# FastVideo's keys for causal attention, and ours.
_CAUSAL_KEYS = {"num_frames_per_block": "block_frames", "local_attn_size": "window_frames", "sink_size": "sink_frames"}


def build(config: TransformerConfig, ops: Ops, attention: VideoAttention | None = None) -> VideoTransformer:
    return VIDEO_MODELS[config.family].transformer_type(config, ops, attention)


def transformer_folder(folder: Path) -> Path:
    return folder / "transformer" if (folder / PIPELINE_INDEX).is_file() else folder


def is_diffusers_folder(folder: Path) -> bool:
    path = folder / CONFIG
    return (folder / PIPELINE_INDEX).is_file() or (path.is_file() and "_class_name" in read_json_object(path))


def _is_in_causal_pipeline(folder: Path) -> bool:
    """Return whether the pipeline's class is a causal one. The model's tensors and config may not show that."""
    index = folder.absolute().parent / PIPELINE_INDEX
    is_part = folder.absolute().name.startswith("transformer") and index.is_file()
    return is_part and "Causal" in str(read_json_object(index).get("_class_name"))


def _causal_attention(settings: dict[str, Any]) -> VideoAttention:
    """Take FastVideo's keys out of a config. Its window of -1 is no limit but its cache's, which is our default."""
    given = {own: settings.pop(key) for key, own in _CAUSAL_KEYS.items() if key in settings}
    return VideoAttention(kind="causal", **{key: x for key, x in given.items() if (key, x) != ("window_frames", -1)})


def require_causality_kept(stored: VideoAttention, chosen: VideoAttention) -> None:
    if stored.is_causal and not chosen.is_causal:
        raise UsageError(f"this model is causal, and {chosen.kind} attention would show each frame the later ones")


@dataclass(frozen=True)
class Description:
    """A folder's `config.json`. `notes` are the trainer's: the encoders, and how to sample."""

    config: TransformerConfig
    attention: VideoAttention
    notes: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Description":
        settings = read_json_object(folder / CONFIG)
        known = {row.config_type.class_name: row.config_type for row in VIDEO_MODELS.values()}
        causal = {row.causal_class: row.config_type for row in VIDEO_MODELS.values() if row.causal_class}
        known |= causal
        with prefix_errors(folder / CONFIG):
            if (name := str(settings.get("_class_name"))).startswith("Autoencoder"):
                raise UsageError("this is a VAE, where a transformer is needed")
            if name not in known:
                raise UsageError(f"_class_name {name!r} is not supported; twinops has {', '.join(known)}")
            by_blocks = _causal_attention(settings) if name in causal or _is_in_causal_pipeline(folder) else None
            config, notes = known[name].from_dict(settings), settings.get(_NOTES)
            if notes is not None:
                if not (isinstance(notes, dict) and isinstance(notes.get("attention"), dict)):
                    raise UsageError(f"{_NOTES} is damaged")
                if (version := notes.pop("format", None)) not in (FORMAT_VERSION, EXPERTS_VERSION):
                    raise UsageError(
                        f"format {version!r} is unknown to this release, which reads up to {EXPERTS_VERSION}: upgrade"
                    )
                if EXPERTS in notes and not _is_experts_note(notes[EXPERTS]):
                    raise UsageError(f"{_NOTES}.{EXPERTS} is damaged")
                own = VideoAttention.from_dict(notes.pop("attention"))
                return cls(config, by_blocks or own, notes)
        if by_blocks is not None:
            return cls(config, by_blocks, {})
        # FastWan's files show by their gates that they are for VSA, and do not say at which sparsity.
        return cls(config, VideoAttention(kind="vsa" if any(GATE in n for n in open_weights(folder)) else "dense"), {})

    @property
    def class_name(self) -> str:
        """The transformer's class. A causal one has FastVideo's, so that no pipeline of diffusers samples it whole."""
        causal = VIDEO_MODELS[self.config.family].causal_class
        return causal if causal and self.attention.is_causal else self.config.class_name

    @property
    def commits(self) -> dict[str, str]:
        """The commit at which the trainer opened the encoders, by their hub name."""
        return dict(self.notes.get("commits", {}))

    def write(self, folder: Path) -> None:
        version = EXPERTS_VERSION if EXPERTS in self.notes else FORMAT_VERSION
        notes = {"format": version, "attention": self.attention.to_dict(), **self.notes}
        causal = {key: getattr(self.attention, own) for key, own in _CAUSAL_KEYS.items() if self.attention.is_causal}
        settings = {"_class_name": self.class_name, **self.config.to_dict(), **causal, _NOTES: notes}
        write_atomically(folder / CONFIG, json.dumps(settings, indent=2) + "\n")


def _is_experts_note(note: object) -> bool:
    match note:
        case {
            "holds": "both" | "high" | "low",
            "boundary": int(boundary) | float(boundary),
            "other": None | {"place": str(), "fingerprint": str()},
        }:
            return 0 < boundary <= 1
    return False


def write_description(model: VideoTransformer, folder: Path) -> None:
    """Write the model's `config.json`, keeping the notes of any that is there."""
    notes = Description.read(folder).notes if (folder / CONFIG).exists() else {}
    Description(model.config, model.attention, notes).write(folder)


def assemble(
    config: TransformerConfig, weights: Mapping[str, Tensor], ops: Ops, attention: VideoAttention
) -> VideoTransformer:
    """Build a model on these tensors, without a copy. VSA gets zeros for missing gates; other attention drops gates."""
    with torch.device("meta"):
        model = build(config, ops, attention)
    expected, left_out = model.state_dict(), model.unused + (GATE,) * (not attention.gated)
    state = {name: x for name, x in weights.items() if not any(word in name for word in left_out)}
    if (like := state.get("proj_out.weight")) is not None and not any(GATE in name for name in state):
        state |= {name: like.new_zeros(x.shape) for name, x in expected.items() if GATE in name}
    check_weights(state, expected, one_dtype=False)
    model.load_state_dict(state, assign=True)
    return model


def load_transformer(folder: Path, ops: Ops, attention: VideoAttention | None) -> VideoTransformer:
    folder = transformer_folder(folder)
    description = Description.read(folder)
    if "lora" in description.notes:
        raise UsageError(f"{folder} holds LoRA factors: merge them with `twinops export`")
    if description.notes.get(EXPERTS, {}).get("holds") == "both":
        raise UsageError(f"{folder} holds two experts: `twinops export` writes a folder for each")
    require_causality_kept(description.attention, attention or description.attention)
    weights = read_weights(folder)
    with prefix_errors(folder):
        return assemble(description.config, weights, ops, attention or description.attention).eval()
