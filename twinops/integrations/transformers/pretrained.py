"""Configure, initialise and load a twinops model as transformers does its own."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from twinops.errors import UsageError
from twinops.models.folders import mark_folder, parse_config
from twinops.models.language import LanguageConfig, language_model_class
from twinops.models.weights import WEIGHTS, tensor_files


class TwinopsConfig(PreTrainedConfig):
    """Has the keys and defaults of the model's own config, which checks them when a model is built."""

    keys_to_ignore_at_inference = ["past_key_values", "cache"]  # noqa: RUF012
    # TRL reads this, and checkpoints and the first release's exports have none.
    auto_map: ClassVar[dict[str, str]] = {}

    def __init__(self, **settings: Any) -> None:
        own = language_model_class(self.model_type).config_type
        defaults = {field.name: field.default for field in fields(own)} | {"use_cache": True}
        for key, default in defaults.items():
            setattr(self, key, settings.pop(key, default))
        super().__init__(**settings)

    def to_twinops(self) -> LanguageConfig:
        """Return the checked settings. An unknown key or an unimplemented feature is an error."""
        of_transformers = {*PreTrainedConfig().to_dict(), "quantization_config"} - {"model_type"}
        return parse_config({key: value for key, value in self.to_dict().items() if key not in of_transformers})

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        self.update(mark_folder(Path(save_directory), self.model_type))
        super().save_pretrained(save_directory, push_to_hub, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Do nothing, or `save_pretrained` would copy twinops' source into the folder."""


class TwinopsPreTrainedModel(PreTrainedModel):
    config: TwinopsConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["DecoderLayer"]  # noqa: RUF012
    _supports_sdpa = True  # which is what `dense_attention` runs
    _is_stateful = True

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        own = list(module.parameters(recurse=False))
        loaded = [x for x in own if getattr(x, "_is_hf_initialized", False)]
        if len(loaded) == len(own):
            return
        kept = [x.clone() for x in loaded]  # a layer's `reset_parameters` draws all of its own
        if type(module) in (nn.Linear, nn.Embedding):  # the new rows of `resize_token_embeddings`
            nn.init.normal_(own[0], std=self.config.initializer_range)
        else:
            module.reset_parameters()  # type: ignore[operator]
        for x, before in zip(loaded, kept, strict=True):
            x.copy_(before)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load as transformers does."""
        if (folder := pretrained_model_name_or_path) is not None:
            files = tensor_files(Path(folder, kwargs.get("subfolder") or ""), Path(WEIGHTS).stem)
            if files and files[0].name != WEIGHTS:
                raise UsageError(f"{folder} has the shards of several ranks: join them with twinops export")
        return super().from_pretrained(folder, *args, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Do nothing, or `save_pretrained` would copy twinops' source into the folder."""
