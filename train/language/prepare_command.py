"""What `twinops prepare` does for a language model's config."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import islice

from twinops.errors import UsageError
from twinops.terminal import say
from twinops.train.config import TrainConfig
from twinops.train.language.data import Tokenizer, open_tokenizer
from twinops.train.language.data import prepare as prepare_text
from twinops.train.language.data.encoding import Encoded, encode_on_all_cores, read_ahead
from twinops.train.language.data.preparing import EncodeEach
from twinops.train.parallel.ranks import Ranks, distributed_map
from twinops.train.recipe import Preparation

_BATCHES_A_RANK = 4


def prepare(config: TrainConfig, asked: Preparation) -> None:
    """Tokenise text into a folder, on all ranks, and say what it holds."""
    if asked.model is not None or asked.offload_text_encoder:
        raise UsageError(f"{'--offload-text-encoder' if asked.model is None else '--model'} is for a video preset")
    data, ranks = config.data, asked.ranks
    tokenizer = open_tokenizer(data.tokenizer or "bytes")
    with ranks.together(patient=True), _on_all_ranks(tokenizer, ranks) as encode_each:
        if ranks.is_main:
            raw, out = asked.data.expanduser(), asked.out.expanduser()
            corpus = prepare_text(
                raw, out, tokenizer, encode_each=encode_each, format=data.format, text_column=data.text_column
            )
    if not ranks.is_main:
        return
    say(f"prepared {corpus.documents:,} documents, {corpus.tokens:,} tokens, in {asked.out}")
    if asked.config_name is not None:
        try:
            corpus.require_vocabulary(config.model.vocab_size)
        except UsageError as error:
            raise UsageError(f"{asked.out} is whole, but does not fit {asked.config_name}: {error}") from error


@contextmanager
def _on_all_ranks(tokenizer: Tokenizer, ranks: Ranks) -> Iterator[EncodeEach | None]:
    """Yield what shares the batches out among the ranks, while rank 0 reads their next ones."""
    if ranks.size == 1:
        yield None
        return

    def encode_share(share: list[list[str]]) -> list[Encoded]:
        return list(encode_on_all_cores(tokenizer, share))

    with distributed_map(encode_share, ranks) as mapped:

        def encode_each(batches: Iterable[list[str]]) -> Iterator[Encoded]:
            batches = iter(batches)
            with closing(read_ahead(iter(lambda: list(islice(batches, _BATCHES_A_RANK)), []), ranks.size)) as shares:
                for encoded in mapped(shares):
                    yield from encoded

        yield encode_each
