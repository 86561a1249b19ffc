"""The default tokenizer, which needs no library and no download."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from twinops.files import write_atomically

TOKENIZER = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
FORMAT_VERSION = 1

_EOS = "<|endoftext|>"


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
