"""What a tokenizer has beside its vocabulary: special tokens, chat templates and other settings for transformers.

transformers reads them from up to five places. They are gathered here into one tokenizer_config.json.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from twinops.errors import UsageError
from twinops.files import read_text
from twinops.models.weights import CONFIG, read_json_object

SETTINGS = "tokenizer_config.json"
FORMAT_VERSION = 1
# Marks settings as those that the tokenizer came with. The first release stored only the end and start tokens.
KEPT = "twinops_keeps_settings"

# A model's own class may rebuild the tokenizer by rules of its own. This one runs tokenizer.json, as training does.
_PLAIN_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_OF_THE_ORIGINAL = ("tokenizer_class", "auto_map", "init_inputs", "name_or_path", "is_local", "local_files_only")
# The special tokens that a model's own class has without their being named, such as GPT-2's, BERT's and RoBERTa's.
_CLASS_DEFAULTS = {
    "bos_token": ("<s>", "<|endoftext|>"),
    "unk_token": ("<unk>", "[UNK]", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]"),
    "cls_token": ("[CLS]",),
    "sep_token": ("[SEP]",),
    "mask_token": ("<mask>", "[MASK]"),
}


def read_settings(folder: Path, special_tokens: Collection[str]) -> dict[str, Any]:
    """Return the settings of the tokenizer in `folder`, whose tokenizer.json has these special tokens."""
    given = optional_json(folder / SETTINGS)
    if (version := given.get("twinops_format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UsageError(f"{folder / SETTINGS} has format {version!r}, which this release cannot read: upgrade")
    named = {role: spelling(token) for role, token in optional_json(folder / "special_tokens_map.json").items()}
    # As in transformers, the older file counts only where tokenizer_config.json does not list the added tokens.
    settings = dict(given) if "added_tokens_decoder" in given else given | named
    settings["eos_token"] = spelling(given.get("eos_token")) or named.get("eos_token")
    if templates := _template_files(folder):
        by_name = [{"name": name, "template": text} for name, text in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else by_name

    own_class = given.get("tokenizer_class") or optional_json(folder / CONFIG).get("model_type")
    if own_class and own_class not in _PLAIN_CLASSES:
        for role, usual in _CLASS_DEFAULTS.items():
            if found := [token for token in usual if token in special_tokens]:
                settings.setdefault(role, found[0])
    if "twinops_kind" not in given:
        settings[KEPT] = True
    elif KEPT not in given:  # the first release forced this on, which breaks up the special tokens of a chat
        settings.pop("split_special_tokens", None)
    return {key: value for key, value in settings.items() if key not in _OF_THE_ORIGINAL and not key.endswith("_file")}


def stored_settings(settings: dict[str, Any], kind: str) -> dict[str, Any]:
    """Return the content of the tokenizer_config.json that both twinops and transformers read."""
    defaults = {"tokenizer_class": _PLAIN_CLASSES[0], "clean_up_tokenization_spaces": False}
    return defaults | settings | {"twinops_format": FORMAT_VERSION, "twinops_kind": kind}


def named_tokens(settings: dict[str, Any]) -> list[str]:
    """Return the tokens that the settings name. transformers adds those that tokenizer.json lacks."""
    tokens = [value for key, value in settings.items() if key.endswith("_token")]
    for key in ("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or ()
        tokens += listed.values() if isinstance(listed, dict) else listed
    return sorted({text for text in spelling(tokens) if isinstance(text, str)})


def spelling(token: Any) -> Any:
    """Return the text of a special token, or of a list of them, which may be stored as objects with flags."""
    if isinstance(token, list):
        return [spelling(one) for one in token]
    return token.get("content", token) if isinstance(token, dict) else token


def optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _template_files(folder: Path) -> dict[str, str]:
    others = sorted(folder.glob("additional_chat_templates/[!.]*.jinja"))
    paths = {"default": folder / "chat_template.jinja"} | {path.stem: path for path in others}
    return {name: read_text(path) for name, path in paths.items() if path.is_file()}
