"""Text in, batches out: tokenizers, prepared corpora, and packing into rows."""

from twinops.train.language.data.corpus import Corpus
from twinops.train.language.data.opening import open_corpus
from twinops.train.language.data.packing import PackedText, TextBatch
from twinops.train.language.data.preparing import prepare
from twinops.train.language.data.tokenizer import Tokenizer, load_tokenizer, open_tokenizer

__all__ = [
    "Corpus",
    "PackedText",
    "TextBatch",
    "Tokenizer",
    "load_tokenizer",
    "open_corpus",
    "open_tokenizer",
    "prepare",
]
