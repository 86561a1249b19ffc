"""`twinops generate`."""

from pathlib import Path
from typing import Annotated

from typer import Option


def generate(
    model: Annotated[Path, Option(help="A run, a checkpoint or a model folder.")],
    prompt: Annotated[str, Option(help="The text to continue.")],
    tokens: Annotated[int, Option(min=0, help="The most tokens to add.")] = 200,
    temperature: Annotated[float, Option(min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(min=1, help="Sample among this many tokens.")] = 40,
    seed: Annotated[int, Option(min=0)] = 0,
    tokenizer: Annotated[str | None, Option(help="For a model folder that has none.")] = None,
    ops: Annotated[str | None, Option(help="By default fast on a GPU, and reference on a CPU.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Continue a prompt."""
    from twinops import models
    from twinops.devices import pick_device
    from twinops.errors import UsageError
    from twinops.parity import Gate
    from twinops.train.data import load_tokenizer, open_tokenizer
    from twinops.train.display import Display
    from twinops.train.runs import model_folder

    where, folder = pick_device(device), model_folder(model.expanduser())
    # On a CPU, compiling the ops takes longer than sampling on the references.
    gate = Gate(ops or ("fast" if where.type == "cuda" else "reference"), where)
    network = models.load(folder, gate.ops).to(where)
    words = load_tokenizer(folder) if tokenizer is None else open_tokenizer(tokenizer)
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise UsageError("--prompt has bytes that are not text in this terminal's encoding") from error
    prompt_ids = words.encode(prompt)
    with gate.admitting():
        new_ids = models.generate(
            network,
            prompt_ids,
            max_new_tokens=tokens,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            eos_id=words.eos_id,
            vocab_size=words.vocab_size,
        )
    Display().say(words.decode(prompt_ids + new_ids))
