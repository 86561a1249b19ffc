"""Language models. A new one is a file with a config, a mixer and a `LanguageModel`, and a row in the table below."""

from twinops.errors import UsageError
from twinops.models.language.base import LanguageModel as LanguageModel
from twinops.models.language.config import LanguageConfig as LanguageConfig
from twinops.models.language.gated_deltanet import GatedDeltaNet
from twinops.models.language.kda import KDA
from twinops.ops import Ops

# By the `model_type` of Hugging Face's config.json.
LANGUAGE_MODELS: dict[str, type[LanguageModel]] = {
    "gated_deltanet": GatedDeltaNet,
    "kda": KDA,
}


def language_model_class(model_type: object) -> type[LanguageModel]:
    """Return the table's entry for `model_type`, or raise a `UsageError` that lists the entries."""
    if not isinstance(model_type, str) or model_type not in LANGUAGE_MODELS:
        raise UsageError(f"model_type {model_type!r} is not supported; twinops has {', '.join(LANGUAGE_MODELS)}")
    return LANGUAGE_MODELS[model_type]


def build_language_model(config: LanguageConfig, ops: Ops | None = None) -> LanguageModel:
    """Return a newly initialised model on torch's default device, by default on the reference ops."""
    return language_model_class(config.model_type)(config, ops or Ops())
