"""Initialise and load a twinops model as transformers does its own."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from twinops.errors import UsageError
from twinops.integrations.transformers.config import TwinopsConfig
from twinops.models.weights import WEIGHTS, tensor_files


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
