"""What `twinops prepare` does for a language model's config."""

from twinops.errors import UsageError
from twinops.terminal import say
from twinops.train.config import TrainConfig
from twinops.train.language.data import open_tokenizer
from twinops.train.language.data import prepare as prepare_text
from twinops.train.parallel.ranks import distributed_map
from twinops.train.recipe import Preparation


def prepare(config: TrainConfig, asked: Preparation) -> None:
    """Tokenise text into a folder, on all ranks, and say what it holds."""
    if asked.model is not None or asked.offload_text_encoder:
        raise UsageError(f"{'--offload-text-encoder' if asked.model is None else '--model'} is for a video preset")
    tokenizer, ranks = open_tokenizer(config.data.tokenizer or "bytes"), asked.ranks
    with ranks.together(patient=True), distributed_map(tokenizer.encode_pieces, ranks) as encode_each:
        if ranks.is_main:
            raw, out = asked.data.expanduser(), asked.out.expanduser()
            corpus = prepare_text(
                raw,
                out,
                tokenizer,
                encode_each=encode_each,
                format=config.data.format,
                text_column=config.data.text_column,
            )
    if not ranks.is_main:
        return
    say(f"prepared {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {asked.out}")
    if asked.config_name is not None:
        try:
            corpus.require_vocabulary(config.model.vocab_size)
        except UsageError as error:
            raise UsageError(f"{asked.out} is whole, but does not fit {asked.config_name}: {error}") from error
