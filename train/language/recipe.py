"""Next-token prediction on packed text: the recipe, how its run is planned, and how its data is prepared."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops import models
from twinops.errors import UsageError
from twinops.models.folders import read_config
from twinops.models.language import LanguageConfig, LanguageModel, build_language_model
from twinops.models.weights import open_weights
from twinops.ops import Ops
from twinops.terminal import say
from twinops.train.checkpoint.checkpoints import MANIFEST, Checkpoint
from twinops.train.config import TrainConfig
from twinops.train.host_memory import require_host_memory
from twinops.train.language.data import PackedText, TextBatch, Tokenizer, load_tokenizer, open_tokenizer
from twinops.train.language.data import prepare as prepare_text
from twinops.train.language.data.corpus import is_prepared
from twinops.train.language.data.encoding import Encoded, encode_on_all_cores, read_ahead
from twinops.train.language.data.opening import as_first_released
from twinops.train.language.data.preparing import EncodeEach
from twinops.train.language.data.tokenizer import TOKENIZER
from twinops.train.language.exporting import read_generation_config, with_token_ids, write_generation_config
from twinops.train.language.loading import model_folder, with_new_model
from twinops.train.language.text import RunText
from twinops.train.parallel.layout import Layout
from twinops.train.parallel.parallelize import Materializer, init_layer_by_layer, parallelize
from twinops.train.parallel.ranks import Ranks, distributed_map
from twinops.train.parallel.shards import gather_tensors
from twinops.train.recipe import (
    Batch,
    Capabilities,
    Objective,
    Parts,
    Plan,
    Preparation,
    Progress,
    Recipe,
    Resumed,
    ValidationSet,
)
from twinops.train.settings import override, to_table

__all__ = ["LanguageModelRecipe"]

_BATCHES_A_RANK = 4


class LanguageModelRecipe(Recipe):
    """Trains any model of `LANGUAGE_MODELS` to predict the next token."""

    capabilities = Capabilities(sharding=True, sequence_parallel=True, cuda_graphs=True, compile_ahead=True)
    model: LanguageModel

    def __init__(self, config: TrainConfig, *, resumed: Path | None = None) -> None:
        """Open the data. `resumed` is the checkpoint that the run goes on from, or branches from."""
        self.config, self._data = config, RunText(config, _trained_on(resumed, config) if resumed else None)
        self.text = self._data.sources[0].text
        self.corpus = self.text.corpus
        self._generation = read_generation_config(resumed) if resumed else {}
        self._longest = getattr(read_config(resumed), "max_position_embeddings", 0) if resumed else 0
        self._prompt_ids = self.corpus.tokenizer.encode(config.sample.prompt)
        if config.sample.tokens and not self._prompt_ids:
            raise UsageError("sample.prompt is empty: give some text, or set sample.tokens to 0")
        if config.sample.tokens and max(self._prompt_ids) >= config.model.vocab_size:
            raise UsageError(
                f"sample.prompt has token id {max(self._prompt_ids)}, "
                f"beyond the model's vocabulary of {config.model.vocab_size}"
            )

    @property
    def fingerprint(self) -> str:
        return self._data.fingerprint

    def _has_fingerprint(self, fingerprint: str) -> bool:
        if fingerprint == self.fingerprint:
            return True
        data = self.config.data.path
        return data is not None and as_first_released(data, self.corpus.tokenizer, fingerprint) is not None

    @property
    def _place(self) -> Mapping[str, Any]:
        return self._data.place

    def _continue_from(self, progress: Progress) -> list[str]:
        return self._data.continue_from(progress)

    def describe(self) -> str:
        return self._data.describe()

    def build(self, ops: Ops, device: torch.device, *, resuming: bool) -> Parts:
        start = None if self.config.start_from is None or resuming else model_folder(self.config.start_from)
        if device.type == "cpu" or self.config.parallel.offload:
            self._require_host_memory()
        if self._mesh.layout.shards_weights:
            self.model = self._build_sharded(ops, start, device)
        else:
            with device:  # a CPU takes seconds to draw a large model's weights
                self.model = build_language_model(self.config.model, ops)
            if start is not None:
                self.model.load_state_dict(models.load(start).state_dict())
        if start is not None:
            self._generation = read_generation_config(start)
            with suppress(UsageError):  # it has no tokenizer that can be read, and so one was given
                if self._mesh.ranks.is_main and load_tokenizer(start).fingerprint != self.corpus.tokenizer.fingerprint:
                    say(f"note: the data's tokenizer is not that of {start}, whose weights may know other ids")
        # Only now, since a pad token would have stopped the gradient of its embedding.
        self.model.config = self._config_as_trained()
        self.model.set_sequence_group(self._mesh.sequence)
        objective = Objective("model", self.model, self.config.optimizer, self.model.no_weight_decay())
        return Parts([objective], saved={"model": self.model}, blocks=list(self.model.blocks))

    def _require_host_memory(self) -> None:
        with torch.device("meta"):
            count = sum(x.numel() for x in build_language_model(self.config.model).parameters())
        copies = 3 if self.config.optimizer.name == "muon" else 4  # weights, gradients and the optimizer's moments
        require_host_memory(4 * copies * count // self._mesh.layout.shard, f"training {count:,} parameters")

    def _build_sharded(self, ops: Ops, start: Path | None, device: torch.device) -> LanguageModel:
        from torch.distributed.fsdp import register_fsdp_forward_method

        build = partial(build_language_model, self.config.model, ops)
        with torch.device("meta"):
            model = build()
        parallelize(model, self._mesh, list(model.blocks))
        register_fsdp_forward_method(model, "loss")
        with Materializer(model, self._mesh, device) as materializer:
            if start is None:
                init_layer_by_layer(build, device, materializer.load)
            elif (start / MANIFEST).is_file():  # a checkpoint's shards are read one tensor at a time
                for name, stored in open_weights(start).items():
                    materializer.load(name, stored.read())
            else:
                for name, x in models.load(start).state_dict().items():
                    materializer.load(name, x)
        return model

    def batch(self, step: int, samples: range) -> Batch:
        return _as_batch(self._data.batch(samples))

    def loss(self, objective: str, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.model.loss(tensors["input_ids"], tensors["labels"], cu_seqlens=tensors["cu_seqlens"])

    def validation_batches(self, samples: int, batch_size: int) -> Iterator[Batch]:
        return _held_out(self.text, samples, batch_size) if len(self._data.sources) == 1 else iter(())

    def validation_sets(self) -> dict[str, ValidationSet]:
        data = self._data
        mixed = data.sources if len(data.sources) > 1 else []
        held_out = {one.name: ValidationSet(partial(_held_out, one.text), data.share_of(one)) for one in mixed}
        return held_out | {one.name: ValidationSet(partial(_spread, one.text)) for one in data.validation_sets}

    def save_extras(self, folder: Path) -> None:
        """Write the configs and the tokenizer, so that a checkpoint is also a model folder."""
        config = self._config_as_trained()
        settings = config.to_dict() | {"dtype": "float32"}
        (folder / "config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
        write_generation_config(folder, self._generation, config)
        self.corpus.tokenizer.save(folder)

    def _config_as_trained(self) -> LanguageConfig:
        config: Any = with_token_ids(self.config.model, self.corpus.tokenizer)
        length = max(self.config.data.sequence_length, self._longest)
        is_longer = length > getattr(config, "max_position_embeddings", length)
        return replace(config, max_position_embeddings=length) if is_longer else config

    def sample(self, checked: Callable[[], AbstractContextManager[None]]) -> str | None:
        if not self.config.sample.tokens:
            return None
        on_gpu = next(self.model.parameters()).is_cuda
        if on_gpu and self._mesh.layout == Layout():
            with checked():  # on blocks that are neither compiled nor checkpointed
                return self._continue_prompt(self.model.state_dict(), self.model.ops)
        # On a CPU, compiling the ops for the shapes of decoding takes longer than sampling on the references.
        # With a layout, rank 0 samples alone and on the CPU, since ranks that drew different tokens would diverge.
        weights = dict(gather_tensors(self.model.state_dict(), self._mesh.ranks))
        if not self._mesh.ranks.is_main:
            return ""
        return self._continue_prompt(weights, Ops())

    def _continue_prompt(self, weights: Mapping[str, Tensor], ops: Ops) -> str:
        with torch.device("meta"):
            model = build_language_model(self.config.model, ops)
        model.load_state_dict(weights, assign=True)
        settings, tokenizer = self.config.sample, self.corpus.tokenizer
        new_ids = models.generate(
            model,
            self._prompt_ids,
            max_new_tokens=settings.tokens,
            temperature=settings.temperature,
            top_k=settings.top_k,
            seed=self.config.seed,
            eos_id=tokenizer.eos_id,
            vocab_size=tokenizer.vocab_size,
        )
        return tokenizer.decode(self._prompt_ids + new_ids)


def _trained_on(checkpoint: Path, config: TrainConfig) -> str | None:
    """Return the fingerprint that the data should have, unless this is a branch onto other data."""
    progress = Checkpoint.read(checkpoint).progress
    is_other = checkpoint == config.branch_from and progress.config["data"]["path"] != to_table(config.data.path)
    return None if is_other else progress.data_fingerprint


def _held_out(text: PackedText, samples: int, batch_size: int) -> Iterator[Batch]:
    rows = range(min(samples, text.validation_rows))
    for first in rows[::batch_size]:
        yield _as_batch(text.validation_batch(rows[first : first + batch_size], batch_size))


def _spread(text: PackedText, samples: int, batch_size: int) -> Iterator[Batch]:
    """Yield evenly spaced rows of a validation set, since its files may be sorted by topic."""
    count = min(samples, text.training_rows)
    rows = [place * text.training_rows // count for place in range(count)]
    for first in range(0, count, batch_size):
        yield _as_batch(text._pack(rows[first : first + batch_size], batch_size))


def _as_batch(text: TextBatch) -> Batch:
    tensors = {"input_ids": text.input_ids, "labels": text.labels, "cu_seqlens": text.cu_seqlens}
    return Batch(tensors, weight=text.tokens, tokens=text.tokens, ragged=("cu_seqlens",))


def defaults(settings: Mapping[str, Any]) -> TrainConfig:
    return TrainConfig()


def with_flags(config: TrainConfig, flags: Mapping[str, Any]) -> TrainConfig:
    """Return `config` under a command's settings, which may change the model that a config.json describes."""
    flags = dict(flags)
    if "model" in flags:
        config = with_new_model(override(config, {"start_from": flags.pop("start_from", config.start_from)}))
    return override(config, flags)


def plan(config: TrainConfig, resumed: Resumed | None) -> Plan:
    """Take the model's sizes and the tokenizer from the starting model, or from the resumed run."""
    config = with_new_model(config)
    tokenizer = config.data.tokenizer
    if resumed is not None:
        # The checkpoint stands in for a starting model and a tokenizer that may be gone by now.
        stored = resumed.config
        if config.start_from is not None and stored.start_from is None and not Path(config.start_from).exists():
            raise UsageError(f"{config.start_from} does not exist. The checkpoint has the model: leave out --model")
        if config.start_from is not None and config.start_from == stored.start_from:
            config = replace(config, model=stored.model)
        if tokenizer == stored.data.tokenizer and (tokenizer or stored.start_from or config.branch_from):
            tokenizer = str(resumed.checkpoint)
    elif config.start_from is not None:
        folder = model_folder(config.start_from)
        config = replace(config, model=read_config(folder))
        if tokenizer is None and (folder / TOKENIZER).is_file():
            tokenizer = str(folder.absolute())
        elif tokenizer is None and not any(map(is_prepared, config.data._paths)):
            _require_no_other_tokenizer(folder)
    with_tokenizer = replace(config, data=replace(config.data, tokenizer=tokenizer))
    checkpoint = None if resumed is None else resumed.checkpoint
    return Plan(config, partial(LanguageModelRecipe, with_tokenizer, resumed=checkpoint))


def _require_no_other_tokenizer(folder: Path) -> None:
    """Raise if the model has a tokenizer in a form that is not read, since the text would be given to it as bytes."""
    for name in ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"):
        if (folder / name).is_file():
            raise UsageError(
                f"{folder} has its tokenizer as {name}, and only a {TOKENIZER} is read: give one with --tokenizer, "
                "or load and save the tokenizer with transformers, which writes one"
            )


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
