"""Text in, batches out: tokenizers, prepared corpora, and packing into rows."""

from twinops.train.data.cache import open_corpus
from twinops.train.data.corpus import Corpus
from twinops.train.data.packing import PackedText, TextBatch
from twinops.train.data.preparing import prepare
from twinops.train.data.tokenizer import Tokenizer, load_tokenizer, open_tokenizer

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
