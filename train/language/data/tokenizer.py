"""Tokenizers: bytes, which is the default and needs no library, or Hugging Face's by name, file or folder."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path, read_text, write_atomically
from twinops.models.weights import read_json_object

_USUAL_EOS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

MAX_BYTES = 2**28

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
FORMAT_VERSION = 1

_EOS = "<|endoftext|>"


class Tokenizer(Protocol):
    vocab_size: int
    eos_id: int
    bos_id: int | None  # what every document starts with, if anything
    fingerprint: str  # equal for tokenizers that give the same ids

    def encode(self, text: str) -> list[int]:
        """Encode the start of a document: `bos_id` if there is one, then the text. No `eos_id` is added."""

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        """Encode several texts at once, with no special tokens added."""

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text, without special tokens."""

    def save(self, folder: Path) -> None:
        """Write what `load_tokenizer` reads."""


def open_tokenizer(name: str = "bytes") -> Tokenizer:
    """Open "bytes", a tokenizer.json, a folder that holds one, or a name on the Hugging Face hub."""
    if name == "bytes":
        return ByteTokenizer()
    path = find_path(name)
    if name and path.is_dir():
        return load_tokenizer(path)
    if path.is_file():
        return _from_file(path)
    if not name or name.lower().endswith(".json") or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise UsageError(f"the tokenizer {name!r} does not exist")
    return _from_file(_download(name))


def load_tokenizer(folder: str | Path) -> Tokenizer:
    """Load the tokenizer in a prepared folder, a run folder or a model folder."""
    if not (Path(folder) / TOKENIZER).is_file():
        raise UsageError(f"{folder} has no {TOKENIZER}")
    return _from_file(Path(folder) / TOKENIZER)


class HuggingFaceTokenizer:
    def __init__(self, path: Path, settings: dict[str, Any]) -> None:
        library = import_extra("tokenizers", f"the tokenizer {path}")
        if not library.__version__.startswith("0."):  # 1.0 has another interface
            raise UsageError(f'tokenizers {library.__version__} is not supported: run pip install "tokenizers<1"')
        text = read_text(path, MAX_BYTES)
        try:
            self._inner = library.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"{path} cannot be read as a Hugging Face tokenizer: {_first_line(error)}") from error
        self._inner.no_padding()
        self._inner.no_truncation()
        self._inner.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text

        self.eos_id = self._find_eos(path, settings)
        self.vocab_size: int = max(self._inner.get_vocab().values()) + 1
        probe = self._inner.encode("a")
        self.bos_id: int | None = probe.ids[0] if probe.special_tokens_mask[:2] == [1, 0] else None
        self.fingerprint = hashlib.sha256(f"{self.eos_id} {self._inner.to_str()}".encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        return ([] if self.bos_id is None else [self.bos_id]) + self.encode_pieces([text])[0]

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def save(self, folder: Path) -> None:
        ids = {"eos_token": self.eos_id, "bos_token": self.bos_id}
        spellings = {role: self._inner.id_to_token(token) for role, token in ids.items() if token is not None}
        write_tokenizer(folder, self._inner.to_str(), kind="tokenizers", **spellings)

    def _find_eos(self, path: Path, settings: dict[str, Any]) -> int:
        named = settings.get("eos_token") or _optional_json(path.with_name("special_tokens_map.json")).get("eos_token")
        if isinstance(named, dict):
            named = named.get("content")
        for spelling in [str(named)] if named else _USUAL_EOS:
            if (token := self._inner.token_to_id(spelling)) is not None:
                return token
        found = f"no token {named!r}" if named else "no token that is known to end a document"
        raise UsageError(f'{path} has {found}: name one as "eos_token" in a {SETTINGS} beside it')


def _from_file(path: Path) -> Tokenizer:
    settings = _optional_json(path.with_name(SETTINGS))
    if (version := settings.get("twinops_format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise UsageError(f"{path.with_name(SETTINGS)} has format {version!r}, which this release cannot read: upgrade")
    if settings.get("twinops_kind") == "bytes" and path.name == TOKENIZER:
        return ByteTokenizer()
    return HuggingFaceTokenizer(path, settings)


def _download(name: str) -> Path:
    hub = import_extra("huggingface_hub", f"the tokenizer {name}")
    errors = import_extra("huggingface_hub.errors", f"the tokenizer {name}")
    try:
        path = Path(hub.hf_hub_download(name, TOKENIZER))
        for optional in (SETTINGS, "special_tokens_map.json"):
            with suppress(errors.EntryNotFoundError):
                hub.hf_hub_download(name, optional)
    except Exception as error:  # which errors come depends on the hub client's HTTP library
        raise UsageError(
            f"the tokenizer {name!r} is not bytes or a path, and the Hugging Face hub did not give its {TOKENIZER}: "
            + _first_line(error)
        ) from error
    return path


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class ByteTokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size = 257
    eos_id = 256
    bos_id: int | None = None
    fingerprint = "bytes"

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        # 0xFF never occurs in UTF-8, so an id that is no byte shows as a replacement character.
        return bytes(min(token, 0xFF) for token in ids if token != self.eos_id).decode(errors="replace")

    def save(self, folder: Path) -> None:
        write_tokenizer(folder, json.dumps(self._as_byte_level_bpe()), kind="bytes", eos_token=_EOS)

    def _as_byte_level_bpe(self) -> dict[str, Any]:
        """Return the same ids in Hugging Face's format, so that an exported model works with AutoTokenizer."""
        # That format spells a visible Latin-1 byte as itself, and numbers the other bytes from U+0100.
        invisible = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
        vocab = {chr(256 + invisible.index(byte) if byte in invisible else byte): byte for byte in range(256)}
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return {
            "version": "1.0",
            "added_tokens": [{"id": self.eos_id, "content": _EOS, "special": True, **flags}],
            "pre_tokenizer": byte_level,
            "decoder": byte_level,
            "model": {"type": "BPE", "vocab": vocab, "merges": []},
        }


def write_tokenizer(folder: Path, definition: str, *, kind: str, **special_tokens: str) -> None:
    """Write the two files that both twinops and transformers read."""
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "twinops_format": FORMAT_VERSION,
        "twinops_kind": kind,
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / TOKENIZER, definition + "\n")
    write_atomically(folder / SETTINGS, json.dumps(settings | special_tokens, indent=2) + "\n")
