"""The file in a model folder that transformers runs under `trust_remote_code=True`. It only imports twinops."""

from pathlib import Path

from twinops.files import write_atomically
from twinops.models.language import language_model_class

MODULE = "modeling_twinops"


def class_names(model_type: str) -> dict[str, str]:
    """Return the names of a model's transformers classes, by their auto class. For Gated DeltaNet they are fla's."""
    name = language_model_class(model_type).__name__
    return {"AutoConfig": f"{name}Config", "AutoModel": f"{name}Model", "AutoModelForCausalLM": f"{name}ForCausalLM"}


def write_remote_code(folder: Path, model_type: str) -> dict[str, str]:
    """Write the file, and return the `auto_map` that points to it."""
    names = class_names(model_type)
    code = f"from twinops.integrations.transformers import {', '.join(names.values())}\n"
    write_atomically(folder / f"{MODULE}.py", f'"""This model runs on the twinops package."""\n\n{code}')
    return {auto: f"{MODULE}.{name}" for auto, name in names.items()}
