"""A language model's settings as a transformers config."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from twinops.models.folders import mark_folder, parse_config
from twinops.models.language import LanguageConfig, language_model_class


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
