"""twinops' language models as transformers models. Importing this registers them with the auto classes.

Each row of `LANGUAGE_MODELS` has three classes here, such as `GatedDeltaNetConfig`, `GatedDeltaNetModel` and
`GatedDeltaNetForCausalLM`. The remote code in saved folders imports them by these names.
"""

import functools
from typing import Any

from twinops.extras import import_extra

_transformers = import_extra("transformers", __name__, "transformers")

from twinops.integrations.transformers.inputs import RecurrentCache  # noqa: E402
from twinops.integrations.transformers.modeling import TwinopsForCausalLM, TwinopsModel  # noqa: E402
from twinops.integrations.transformers.pretrained import TwinopsConfig  # noqa: E402
from twinops.models.folders import class_names  # noqa: E402
from twinops.models.language import LANGUAGE_MODELS  # noqa: E402

__all__ = ["GatedDeltaNetConfig", "GatedDeltaNetForCausalLM", "GatedDeltaNetModel", "RecurrentCache", "register"]


def register() -> None:
    """Make the auto classes load twinops' models. Call it again after importing fla, which takes the same names."""
    for model_type in LANGUAGE_MODELS:
        config, model, causal = _classes(model_type)
        _transformers.AutoConfig.register(model_type, config, exist_ok=True)
        _transformers.AutoModel.register(config, model, exist_ok=True)
        _transformers.AutoModelForCausalLM.register(config, causal, exist_ok=True)


@functools.cache
def _classes(model_type: str) -> tuple[type, type, type]:
    config_name, model_name, causal_name = class_names(model_type).values()

    def subclass(name: str, base: type, **attributes: Any) -> type:
        return type(name, (base,), {"__module__": __name__, "__doc__": base.__doc__, **attributes})

    # transformers makes each config class a dataclass, whose own methods would see none of the settings.
    methods = {"__init__": TwinopsConfig.__init__, "__eq__": _transformers.PreTrainedConfig.__eq__}
    config = subclass(config_name, TwinopsConfig, model_type=model_type, **methods)
    model = subclass(model_name, TwinopsModel, config_class=config)
    return config, model, subclass(causal_name, TwinopsForCausalLM, config_class=config, base_model_class=model)


def __getattr__(name: str) -> Any:
    for model_type in LANGUAGE_MODELS:
        for found in _classes(model_type):
            if found.__name__ == name:
                return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


register()
