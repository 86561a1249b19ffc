"""`twinops generate` for a language model: read the prompts, and print their completions as they come."""

import json
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twinops.cli import video_options as video
from twinops.cli.options import chosen
from twinops.errors import UsageError
from twinops.terminal import say

if TYPE_CHECKING:
    from twinops.models import Completion
    from twinops.parity import Gate

_PROMPT_KEYS = ("prompt", "text", "caption", "cap")


def continue_text(
    folder: Path,
    prompt: str | None,
    prompts: Path | None,
    gate: "Gate",
    device: Any,
    *,
    seed: int,
    as_json: bool,
    video_flags: dict[str, Any],
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int | None = None,
    top_p: float | None = None,
    stop: Sequence[str] = (),
    batch_size: int = 64,
    dtype: str | None = None,
    tokenizer: str | None = None,
) -> None:
    import torch

    from twinops import models
    from twinops.devices import compute_dtype
    from twinops.ops import describe_idle
    from twinops.parity.check.plan import DTYPES
    from twinops.train.language.data import load_tokenizer, open_tokenizer
    from twinops.train.reporting.display import Display

    network = models.load(folder, gate.ops)
    video.refuse(video_flags, "a video model")
    if (prompt is None) == (prompts is None):
        raise UsageError("give --prompt, the text to continue, or else --prompts, a file of them")
    precision = compute_dtype(device.type) if dtype is None else DTYPES[chosen("dtype", [dtype], DTYPES)[0]]
    texts = [prompt or ""] if prompts is None else _read_prompts(prompts.expanduser())
    words = load_tokenizer(folder) if tokenizer is None else open_tokenizer(tokenizer)
    prompt_ids, display = list(map(words.encode, texts)), Display()
    network.to(device, precision if precision == torch.float32 else None)
    parts = models.Decoder(network, dtype=precision, batch_size=batch_size).stream(
        prompt_ids,
        max_new_tokens=tokens,
        temperature=temperature,
        top_k=top_k or (40 if top_p is None else None),
        top_p=1.0 if top_p is None else top_p,
        seed=seed,
        eos_id=words.eos_id,
        vocab_size=words.vocab_size,
        decode=words.decode,
        stop=stop,
    )
    with gate.admitting(ranges=True):
        text, count, is_first = "", 0, True
        for part in _in_order(parts):
            if as_json:
                text, count = text + part.text, count + len(part.ids)
                if part.finish:
                    record = {"prompt": texts[part.prompt], "text": text, "tokens": count, "finish": part.finish}
                    display.write(json.dumps(record) + "\n")
                    text, count = "", 0
            else:
                start = "\n" * bool(part.prompt) + words.decode(prompt_ids[part.prompt]) if is_first else ""
                display.write(start + part.text + "\n" * (is_first := part.finish is not None))
    for line in describe_idle(gate.choice, device, gate.called_ops):
        say(line, error=True)


def _in_order(parts: Iterable["Completion"]) -> Iterator["Completion"]:
    """Yield the parts of the earliest unfinished prompt at once, and keep the others until their turn."""
    waiting, turn = defaultdict[int, deque["Completion"]](deque), 0
    for part in parts:
        waiting[part.prompt].append(part)
        while waiting[turn]:
            yield (earliest := waiting[turn].popleft())
            turn += earliest.finish is not None


def _read_prompts(path: Path) -> list[str]:
    """Read a prompt file. Unlike a caption, a prompt keeps the white space at its ends: the model continues that."""
    from twinops.train.reporting.account import Account
    from twinops.train.video.prompts import NoHeader, encodable, note_unused, read_rows

    account, texts = Account(), []
    try:
        rows = read_rows(path, None, account)
    except NoHeader:
        raise UsageError(f"{path} has no header with a column named prompt") from None
    for number, row in enumerate(rows, start=1):
        text = next((row[key] for key in _PROMPT_KEYS if row.get(key)), None) if isinstance(row, dict) else row
        if not (isinstance(text, str) and text):
            raise UsageError(f'{path}, prompt {number} has no text: give a string, or a record with one as "prompt"')
        texts.append(encodable(text))
    if not texts:
        raise UsageError(f"{path} holds no prompts")
    note_unused(path, rows, account, _PROMPT_KEYS)  # such as a system prompt, or a row's own temperature
    for line in account.lines():
        say(line, error=True)
    return texts
