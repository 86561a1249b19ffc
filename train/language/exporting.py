"""Write a language model as a folder that tells fla and transformers how it was trained."""

import json
from collections.abc import Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from twinops import models
from twinops.errors import UsageError
from twinops.files import staged_folder, write_atomically
from twinops.models.language import LanguageConfig
from twinops.models.weights import CONFIG
from twinops.terminal import say
from twinops.train.language.data.tokenizer import (
    SETTINGS,
    TOKENIZER,
    StoredTokenizer,
    load_tokenizer,
    named_tokens,
    open_tokenizer,
    optional_json,
)

GENERATION_CONFIG = "generation_config.json"

_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")


def with_token_ids(config: LanguageConfig, tokenizer: StoredTokenizer) -> LanguageConfig:
    """Return `config` with the tokenizer's start, end and pad tokens. If it has no pad token, the config's stays."""
    ids = {key: tokenizer.token_id(key.removesuffix("_id")) for key in _ID_KEYS}
    if ids["pad_token_id"] is None:
        del ids["pad_token_id"]
    names = {field.name for field in fields(config)} & ids.keys()
    # The model may have no row for a token that its data never held.
    return replace(config, **{key: ids[key] if (ids[key] or 0) < config.vocab_size else None for key in names})


def read_generation_config(folder: Path) -> dict[str, Any]:
    return optional_json(folder / GENERATION_CONFIG)


def write_generation_config(folder: Path, inherited: dict[str, Any], config: LanguageConfig) -> None:
    """Write the generation_config.json of a starting model that had one, with the token ids of `config`.

    transformers prefers it to config.json. A list of end tokens that has the true one is kept: a chat ends on any.
    """
    if inherited:
        ids = {key: getattr(config, key, None) for key in _ID_KEYS}
        if isinstance(ends := inherited.get("eos_token_id"), list) and config.eos_token_id in ends:
            ids["eos_token_id"] = ends
        write_atomically(folder / GENERATION_CONFIG, json.dumps(inherited | ids, indent=2) + "\n")


def export_language_model(folder: Path, out: Path, dtype: torch.dtype | None, tokenizer_name: str | None) -> None:
    """Export the model in `folder`, and say what was corrected and what its readers will not get."""
    tokenizer, generation = _tokenizer_of(folder, tokenizer_name), read_generation_config(folder)
    model = models.load(folder)
    if dtype is not None:
        for name, parameter in model.to(dtype).named_parameters():
            if not parameter.isfinite().all():
                raise UsageError(f"{name} is not finite in {dtype}: export in another --dtype")
    stored = model.config
    if tokenizer is not None:
        if tokenizer_name is not None and tokenizer.eos_id >= stored.vocab_size:
            raise UsageError(
                f"{tokenizer_name} is not the tokenizer of the model in {folder}: its end token, {tokenizer.eos_id}, "
                f"is beyond the model's vocabulary of {stored.vocab_size}"
            )
        model.config = with_token_ids(stored, tokenizer)
    with staged_folder(out, last=CONFIG) as stage:
        models.save(model, stage)
        if tokenizer is not None:
            write_generation_config(stage, generation, model.config)
            tokenizer.save(stage)
        elif generation:
            write_atomically(stage / GENERATION_CONFIG, json.dumps(generation, indent=2) + "\n")

    for key in _ID_KEYS:
        if (before := getattr(stored, key, None)) != (now := getattr(model.config, key, None)):
            say(f"note: {key} was {json.dumps(before)}, and is now the tokenizer's: {json.dumps(now)}")
    if tokenizer is None:
        say(f"note: {folder} has no {TOKENIZER}, so the export has no tokenizer: --tokenizer adds one")
    else:
        for note in _notes_on(tokenizer, stored.vocab_size):
            say(f"note: {note}")
    if ignored := stored._ignored_by_fla():
        say(f"note: fla ignores {', '.join(ignored)}, and will compute another model. twinops loads it as trained")


def _notes_on(tokenizer: StoredTokenizer, model_vocab_size: int) -> Iterator[str]:
    if tokenizer.has_lost_settings:
        yield (
            "an earlier release stored this tokenizer without any chat template or pad token that it had. "
            "To restore them, run twinops export again with --tokenizer and the original"
        )
    if tokenizer.vocab_size > model_vocab_size:
        yield f"the tokenizer has {tokenizer.vocab_size:,} ids, and the model takes only the first {model_vocab_size:,}"
    if new := [token for token in named_tokens(tokenizer.settings) if tokenizer.id_of(token) is None]:
        yield (
            f"{SETTINGS} names tokens that {TOKENIZER} lacks, such as {new[0]}. "
            "transformers gives them new ids, which training with twinops has not used"
        )


def _tokenizer_of(folder: Path, name: str | None) -> StoredTokenizer | None:
    own = load_tokenizer(folder) if (folder / TOKENIZER).is_file() else None
    if name is None:
        return own
    given = open_tokenizer(name)
    if own is not None:
        if given.fingerprint != own.fingerprint:
            raise UsageError(f"the model in {folder} has another vocabulary or end token than the tokenizer {name}")
        given.settings = own.settings | given.settings
    return given
