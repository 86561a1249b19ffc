"""`twinops eval`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from twinops.cli import options
from twinops.errors import RunError, UsageError

if TYPE_CHECKING:
    from twinops.train.language.data import Corpus
    from twinops.train.language.evaluation import TextScore

FORMAT, FORMAT_VERSION = "twinops-eval", 1

_TOKENS_IN_A_BATCH = 2**14


def evaluate(
    model: Annotated[str, Option(help="A run, a checkpoint, a model folder or a Hugging Face name.")],
    data: Annotated[list[Path], Option(help="Raw or prepared text. Repeat it to score several, each by itself.")],
    sequence_length: Annotated[
        int | None, Option(min=1, max=2**24, help="The longest context; by default, max_position_embeddings.")
    ] = None,
    batch_size: Annotated[int | None, Option(min=1, help="Full rows in one pass; by default, 16,384 tokens.")] = None,
    max_tokens: Annotated[int | None, Option(min=2, help="Stop after this many tokens of each text.")] = None,
    tokenizer: Annotated[str | None, Option(help="For a model folder that has none.")] = None,
    data_format: options.Format = None,
    text_column: options.TextColumn = None,
    ops: Annotated[str | None, Option(help="By default fast on a GPU, and reference on a CPU.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    json_path: Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the scores here.")] = None,
) -> None:
    """Give a language model's loss, perplexity and bits per byte on text, and its loss by position."""
    import torch

    from twinops.devices import compute_dtype, pick_device
    from twinops.files import write_atomically, writing
    from twinops.models.folders import load_language_model, read_config
    from twinops.models.hub import locate
    from twinops.ops import describe_idle
    from twinops.parity import Gate
    from twinops.train.language.evaluation import score
    from twinops.train.language.loading import model_folder
    from twinops.train.reporting.display import Display

    _require_no_other_file(json_path)
    options.require_writable("--json", json_path)
    where, folder, display = pick_device(device), model_folder(locate(model)), Display()
    config = read_config(folder)
    choice = ops or ("fast" if where.type == "cuda" else "reference")
    gate = Gate(choice, where)
    corpora = _open_texts(data, folder, tokenizer, data_format, text_column)
    for corpus in corpora:
        corpus.require_vocabulary(config.vocab_size)
    length = sequence_length or getattr(config, "max_position_embeddings", 2048)
    rows = batch_size or max(1, _TOKENS_IN_A_BATCH // length)
    network = load_language_model(folder, gate.ops).to(where, torch.float32)  # as in training, whatever is stored
    dtype = str(compute_dtype(where.type)).removeprefix("torch.")
    display.say(f"model: {folder}, in {dtype} on {where}, with {choice} ops and rows of up to {length:,} tokens")

    results = []
    for path, corpus in zip(data, corpora, strict=True):
        tokens = min(corpus.tokens, max_tokens or corpus.tokens)
        try:
            with gate.admitting(ranges=True), display.counting("scoring", tokens) as advance:
                total = score(network, corpus, sequence_length=length, batch_size=rows, tokens=tokens, advance=advance)
        except torch.OutOfMemoryError as error:
            raise RunError(f"out of memory: lower --batch-size or --sequence-length ({error})") from error
        if not total.tokens:
            raise UsageError(f"{path} has no token to predict")
        if not math.isfinite(total.loss):
            raise RunError(f"the loss on {path} is not finite")
        results.append({"data": str(path), "fingerprint": corpus.fingerprint, **_figures(total)})
        display.say(_table(results[-1], f", the first of {corpus.documents:,}" * (tokens < corpus.tokens)))
    for line in describe_idle(choice, where, gate.called_ops):
        display.say(line)
    if json_path is not None:
        record = {"format": FORMAT, "version": FORMAT_VERSION, "model": str(folder), "ops": choice, "dtype": dtype}
        with writing(json_path):
            write_atomically(json_path, json.dumps(record | {"sequence_length": length, "results": results}) + "\n")


def _require_no_other_file(path: Path | None) -> None:
    """Refuse to replace a file that holds no scores. `--json held-out.jsonl` is an easy slip."""
    if path is not None and path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if start and FORMAT.encode() not in start:
            raise UsageError(f"--json names the file to write, and {path} holds something else: choose another name")


def _open_texts(
    paths: list[Path], model: Path, tokenizer: str | None, format: str | None, column: str | None
) -> list["Corpus"]:
    """Open each text with the model's tokenizer."""
    from twinops.files import find_path
    from twinops.train.language.data import load_tokenizer, open_corpus, open_tokenizer
    from twinops.train.language.data.tokenizer import TOKENIZER

    if not (model / TOKENIZER).is_file():
        if tokenizer is None:
            raise UsageError(f"{model} has no {TOKENIZER}: give the model's with --tokenizer")
    elif tokenizer is None:
        tokenizer = str(model.absolute())
    elif open_tokenizer(tokenizer).fingerprint != load_tokenizer(model).fingerprint:
        raise UsageError(f"the model in {model} has another vocabulary or end token than the tokenizer {tokenizer}")
    return [open_corpus(find_path(path), tokenizer, format=format, text_column=column or "text") for path in paths]


def _figures(total: "TextScore") -> dict[str, Any]:
    from twinops.train.language.evaluation import perplexity

    reached = total.counts > 0
    return {
        "documents": total.documents,
        "tokens": total.tokens,
        "bytes": total.bytes,
        "loss": total.loss,
        "perplexity": perplexity(total.loss),
        "bits_per_byte": total.bits_per_byte,
        "by_position": list(total.by_position()),
        "tokens_at": total.counts[reached].tolist(),
        "loss_at": (total.nats[reached] / total.counts[reached]).tolist(),
    }


def _table(result: dict[str, Any], of_all: str) -> str:
    bits = "" if result["bits_per_byte"] is None else f"  bits per byte {result['bits_per_byte']:.4f}"
    lines = [
        f"{result['data']}: {result['documents']:,} documents{of_all}; "
        f"{result['tokens']:,} tokens and {result['bytes']:,} bytes predicted",
        f"  loss {result['loss']:.4f}  perplexity {result['perplexity']:,.2f}{bits}",
        f"  {'position':>20} {'tokens':>14} {'loss':>9} {'perplexity':>12}",
    ]
    for one in result["by_position"]:
        positions = f"{one['first']:,} to {one['last']:,}"
        lines.append(f"  {positions:>20} {one['tokens']:>14,} {one['loss']:>9.4f} {one['perplexity']:>12,.2f}")
    return "\n".join(lines)
