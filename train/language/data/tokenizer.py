"""Tokenizers: bytes, which is the default and needs no library, or Hugging Face's by name, file or folder.

Beside its vocabulary, a tokenizer has special tokens, chat templates and other settings for transformers, which reads
them from up to five places. They are gathered here into one tokenizer_config.json.
"""

import hashlib
import json
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from twinops.errors import UsageError
from twinops.extras import import_extra
from twinops.files import find_path, read_text, write_atomically
from twinops.models import hub
from twinops.models.weights import CONFIG, read_json_object

END_MARKS = ("<|endoftext|>", "<|end_of_text|>")
_USUAL_EOS = (*END_MARKS, "</s>", "<eos>", "[EOS]", "[SEP]")

MAX_BYTES = 2**28

TOKENIZER = "tokenizer.json"

_EOS = END_MARKS[0]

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


class StoredTokenizer(Tokenizer):
    """A tokenizer that is stored as a tokenizer.json, with the settings that transformers needs beside it."""

    name: str  # what `open_tokenizer` takes, from any working directory
    settings: dict[str, Any]
    special_tokens: dict[str, int]
    unk_id: int | None = None
    released_fingerprint: str  # under which the first release cached its corpora

    @abstractmethod
    def id_of(self, token: str) -> int | None:
        """Return the id of a whole token, if it is in the vocabulary."""

    @abstractmethod
    def token_of(self, number: int) -> str:
        """Return how the vocabulary spells an id."""

    def token_id(self, role: str) -> int | None:
        """Return the id of the special token with a role such as "pad_token", if there is one."""
        token = spelling(self.settings.get(role))
        return self.id_of(token) if isinstance(token, str) else None

    @property
    def has_lost_settings(self) -> bool:
        """Whether the first release stored it, and so without any chat template or pad token that it had."""
        return KEPT not in self.settings

    def _write(self, folder: Path, definition: str, kind: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / TOKENIZER, definition + "\n")
        write_atomically(folder / SETTINGS, json.dumps(stored_settings(self.settings, kind), indent=2) + "\n")


def open_tokenizer(name: str = "bytes") -> StoredTokenizer:
    """Open "bytes", a tokenizer.json, a folder that holds one, or `name[@revision]` on the Hugging Face hub."""
    if name == "bytes":
        return ByteTokenizer()
    path, repository = find_path(name), name.partition("@")[0]
    if name and path.is_dir():
        return load_tokenizer(path)
    if path.is_file():
        return _from_file(path)
    if not name or name.lower().endswith(".json") or name.startswith(("/", ".", "~")) or repository.count("/") > 1:
        raise UsageError(f"the tokenizer {name!r} does not exist")
    folder = hub.download(name, (CONFIG, *hub.TOKENIZER_FILES))
    if not (folder / TOKENIZER).is_file():
        raise UsageError(f"{name} on the Hugging Face hub has no {TOKENIZER}")
    tokenizer = load_tokenizer(folder)
    tokenizer.name = f"{repository}@{folder.name}"  # the hub's cache names a folder after its commit
    return tokenizer


def load_tokenizer(folder: str | Path) -> StoredTokenizer:
    """Load the tokenizer in a prepared folder, a run folder or a model folder."""
    if not (Path(folder) / TOKENIZER).is_file():
        raise UsageError(f"{folder} has no {TOKENIZER}")
    return _from_file(Path(folder) / TOKENIZER)


def _from_file(path: Path) -> StoredTokenizer:
    if path.name == TOKENIZER and optional_json(path.with_name(SETTINGS)).get("twinops_kind") == "bytes":
        # transformers keeps that key when it saves the tokenizer again, perhaps with more tokens.
        added, settings = optional_json(path).get("added_tokens"), read_settings(path.parent, [_EOS])
        if spelling(added) == [_EOS] and settings["eos_token"] == _EOS:
            tokenizer = ByteTokenizer()
            tokenizer.settings |= settings
            return tokenizer
    return HuggingFaceTokenizer(path)


class HuggingFaceTokenizer(StoredTokenizer):
    def __init__(self, path: Path) -> None:
        library = import_extra("tokenizers", f"the tokenizer {path}")
        if not library.__version__.startswith("0."):  # 1.0 has another interface
            raise UsageError(f'tokenizers {library.__version__} is not supported: run pip install "tokenizers<1"')
        text = read_text(path, MAX_BYTES)
        try:
            self._inner = inner = library.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise UsageError(f"{path} cannot be read as a Hugging Face tokenizer: {_first_line(error)}") from error
        self.name = str(path.absolute())
        added = inner.get_added_tokens_decoder().items()
        self.special_tokens = {token.content: number for number, token in added if token.special}
        self.settings = read_settings(path.parent, self.special_tokens)
        if padding := inner.padding:
            self.settings = {"pad_token": padding["pad_token"], "padding_side": padding["direction"]} | self.settings
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # "<|endoftext|>" in a user's text stays text

        self.eos_id = self._find_eos(path)
        self.fingerprint = self.released_fingerprint = self._hash()
        if getattr(inner.model, "dropout", None):  # BPE would skip merges at random, with no seed
            inner.model.dropout = None
            self.fingerprint = self._hash()
        self.vocab_size = max(inner.get_vocab().values()) + 1
        probe = inner.encode("a")
        self.bos_id = probe.ids[0] if probe.special_tokens_mask[:2] == [1, 0] else None
        ids = {"eos_token": self.eos_id, "bos_token": self.bos_id}
        self.settings |= {role: inner.id_to_token(token) for role, token in ids.items() if token is not None}
        if isinstance(inner.model, library.models.Unigram):
            self.unk_id = json.loads(text)["model"].get("unk_id")
        elif inner.model.unk_token is not None:
            self.unk_id = inner.token_to_id(inner.model.unk_token)

    def encode(self, text: str) -> list[int]:
        return ([] if self.bos_id is None else [self.bos_id]) + self.encode_pieces([text])[0]

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        return list(self.encode_lazily(texts))

    def encode_lazily(self, texts: list[str]) -> Iterator[list[int]]:
        """Yield what `encode_pieces` returns. Making the lists holds the GIL, and for less long if each is dropped."""
        try:
            encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        except Exception as error:  # as for an unknown character, where the vocabulary lacks its unknown token
            raise UsageError(f"the tokenizer {self.name} cannot encode the text: {_first_line(error)}") from error
        return (encoding.ids for encoding in encodings)

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids))

    def id_of(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    def token_of(self, number: int) -> str:
        return self._inner.id_to_token(number)

    def save(self, folder: Path) -> None:
        self._write(folder, self._inner.to_str(), "tokenizers")

    def _hash(self) -> str:
        return hashlib.sha256(f"{self.eos_id} {self._inner.to_str()}".encode()).hexdigest()

    def _find_eos(self, path: Path) -> int:
        named = self.settings["eos_token"]
        # Special ones first: RoBERTa ends with </s>, and has <|endoftext|> as an ordinary word.
        for text in [str(named)] if named else sorted(_USUAL_EOS, key=lambda text: text not in self.special_tokens):
            if (token := self._inner.token_to_id(text)) is not None:
                return token
        found = f"no token {named!r}" if named else "no token that is known to end a document"
        raise UsageError(f'{path} has {found}: name one as "eos_token" in a {SETTINGS} beside it')


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


class ByteTokenizer(StoredTokenizer):
    """Ids 0 to 255 are the bytes of UTF-8, and 256 ends a document."""

    vocab_size = 257
    eos_id = 256
    bos_id: int | None = None
    name = fingerprint = released_fingerprint = "bytes"

    def __init__(self) -> None:
        self.special_tokens = {_EOS: self.eos_id}
        self.settings = {"eos_token": _EOS, KEPT: True}

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def encode_pieces(self, texts: list[str]) -> list[list[int]]:
        return [self.encode(text) for text in texts]

    def decode(self, ids: Sequence[int]) -> str:
        # 0xFF never occurs in UTF-8, so an id that is no byte shows as a replacement character.
        return bytes(min(token, 0xFF) for token in ids if token != self.eos_id).decode(errors="replace")

    def id_of(self, token: str) -> int | None:
        return self.special_tokens.get(token)

    def token_of(self, number: int) -> str:
        return _EOS if number == self.eos_id else chr(number)

    def save(self, folder: Path) -> None:
        self._write(folder, json.dumps(self._as_byte_level_bpe()), "bytes")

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
