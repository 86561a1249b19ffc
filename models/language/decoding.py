"""Continue prompts, many at a time: which prompt has which row, what each row is fed, and when it ends."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from random import Random
from typing import Any, Literal, NamedTuple

import torch

from twinops._compat import has_any_global_hook, has_hooks
from twinops.errors import RunError
from twinops.models._settings import require, require_integer
from twinops.models.language.base import LanguageModel
from twinops.models.language.stepping import NOT_FINITE, SAMPLED, Stepper, TokenSampler, for_decoding
from twinops.models.layers import compute_dtype

Finish = Literal["length", "eos", "stop"]

# On a GPU, the steps that are queued between two looks at their samples.
_STEPS_AT_ONCE = 16
# On a GPU, a prompt up to this length is fed through the steps, beside the other rows. An eager pass for each prompt
# would keep them all waiting. The choice follows the prompt alone, so its result does too.
_LONGEST_FED = 256


class Completion(NamedTuple):
    """What follows the prompt with the number `prompt`, or in a stream a part of that. Only the last has a `finish`."""

    prompt: int
    ids: list[int]
    text: str
    finish: Finish | None


class TextStream:
    """The text that follows a prompt. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._decode, self._stop = decode, stop
        # A token's text depends on the one before it, as a leading space does. So new ids are decoded after others.
        self._context, self._unread, self._held = list(prompt), list[int](), ""
        self.has_stopped = False

    def add(self, ids: Sequence[int], *, is_last: bool) -> str:
        """Return the text that is certain once these ids have come."""
        self._unread += ids
        new = self._decode(self._context + self._unread)[len(self._decode(self._context)) :]
        if found := [at for stop in self._stop if (at := (self._held + new).find(stop)) >= 0]:
            self.has_stopped = True
            return (self._held + new)[: min(found)]
        if new.endswith("\ufffd") and not is_last:
            return ""
        self._context, self._unread = self._unread if self._decode(self._unread) else self._context + self._unread, []
        text = self._held + new
        starts = (n for stop in self._stop for n in range(1, len(stop)) if text.endswith(stop[:n]))
        certain = len(text) - (0 if is_last else max(starts, default=0))
        self._held = text[certain:]
        return text[:certain]


class _Request:
    """One prompt on its way through a row."""

    def __init__(
        self, number: int, ids: list[int], new_tokens: int, seed: int, eos_id: int | None, text: TextStream | None
    ) -> None:
        self.number, self.ids, self.position = number, ids, 0
        self.end = len(ids) + new_tokens - 1  # the last new token is not read
        self.finish: Finish | None = None
        self._random, self._eos_id, self._text = Random(seed), eos_id, text

    @property
    def needs_steps(self) -> bool:
        return self.finish is None and self.position < self.end

    def feed(self) -> tuple[int, float]:
        """Return the next step's input token and draw."""
        self.position += 1
        token = self.ids[self.position - 1] if self.position <= len(self.ids) else SAMPLED
        return token, self._random.random() if self.position >= len(self.ids) else 0.0

    def take(self, samples: Sequence[int], first: int) -> Completion | None:
        """Return what is new in the samples of the steps from position `first` on."""
        ids, text = list[int](), ""
        for position, token in enumerate(samples, first):
            if self.finish is not None or position < len(self.ids) - 1:
                continue
            if token == NOT_FINITE:
                raise RunError("the model gave logits that are not finite, so nothing can be sampled")
            self.finish = "eos" if token == self._eos_id else "length" if position == self.end - 1 else None
            ids += (kept := [] if self.finish == "eos" else [token])
            if self._text is not None:
                text += self._text.add(kept, is_last=self.finish is not None)
                self.finish = "stop" if self._text.has_stopped else self.finish
            if self.finish is not None:
                return Completion(self.number, ids, text, self.finish)
        return Completion(self.number, ids, text, None) if ids else None


class _Reader(NamedTuple):
    """A request that waits for the samples of some queued steps."""

    row: int
    request: _Request
    first: int  # its position at the first of the steps


class Decoder:
    """Continues up to `batch_size` prompts at a time. On a GPU, each step is a CUDA graph.

    Steps run without one if a module has a hook, or if they call an op of the user's, which may wait for the GPU.
    It computes in `dtype`: by default that of any autocast around this call, and else the model's own. It keeps a copy
    of the linear layers' weights, so make a new one after the model has changed.
    """

    def __init__(
        self, model: LanguageModel, *, dtype: torch.dtype | None = None, batch_size: int = 64, cuda_graph: bool = True
    ) -> None:
        require_integer("batch_size", batch_size)
        weight = next(model.parameters())
        dtype = dtype or compute_dtype(weight)
        is_autocast = dtype in (torch.bfloat16, torch.float16) and weight.dtype != torch.float64
        require(
            dtype == weight.dtype or is_autocast, f"to decode in {dtype}, first convert the model with .to({dtype})"
        )
        self._uncapturable = set[str]()  # filled by the eager steps before a capture
        self._model, self._twin = model, for_decoding(model, dtype, self._uncapturable)
        self._dtype, self._batch_size, self._on_gpu = dtype, batch_size, weight.is_cuda
        self._graphed = cuda_graph and weight.is_cuda
        self._graphed &= not (has_any_global_hook() or any(map(has_hooks, model.modules())))
        self._idle: list[Stepper] = []  # the last call's, with its graphs

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[Completion]:
        """Return each prompt's whole completion, in order. The options are those of `stream`."""
        parts: list[list[Completion]] = [[] for _ in prompts]
        for part in self.stream(prompts, **options):
            parts[part.prompt].append(part)
        return [
            own[-1]._replace(ids=[token for x in own for token in x.ids], text="".join(x.text for x in own))
            for own in parts
        ]

    def stream(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        max_new_tokens: int,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        eos_id: int | None = None,
        vocab_size: int | None = None,
        decode: Callable[[list[int]], str] | None = None,
        stop: str | Sequence[str] = (),
    ) -> Iterator[Completion]:
        """Yield the parts of the prompts' completions as they come. A temperature of 0 is greedy.

        Prompt n draws as it would alone with `seed` + n. `eos_id` ends a completion, and is left out of it.
        `vocab_size` keeps samples to the ids that a tokenizer knows, where the model has spare rows.
        With `decode`, a tokenizer's function from ids to text, parts have text. That ends before the first `stop`.
        """
        sampler, stop = (
            TokenSampler(temperature, top_k, top_p, vocab_size),
            [stop] if isinstance(stop, str) else list(stop),
        )
        require_integer("max_new_tokens", max_new_tokens, least=0)
        require_integer("seed", seed, least=0, most=2**64 - 1)
        require(all(isinstance(text, str) and text for text in stop), f"a stop string must be some text, got {stop}")
        require(decode is not None or not stop, "stop strings need `decode`, a tokenizer's function from ids to text")
        requests = []
        for number, prompt in enumerate(prompts):
            ids = self._checked(prompt, "the prompt" if len(prompts) == 1 else f"prompts[{number}]")
            text = None if decode is None else TextStream(decode, ids, stop)
            requests.append(_Request(number, ids, max_new_tokens, seed + number, eos_id, text))
        if not (max_new_tokens and requests):
            return (Completion(one.number, [], "", "length") for one in requests)
        return self._parts(deque(requests), sampler)

    def _checked(self, prompt: Any, name: str) -> list[int]:
        ids, rows = prompt.tolist() if hasattr(prompt, "tolist") else prompt, self._model.config.vocab_size
        is_ids = isinstance(ids, Sequence) and all(isinstance(token, Integral) for token in ids)
        require(is_ids, f"{name} must be a list of token ids, as a tokenizer's encode returns")
        require(len(ids) > 0, f"{name} is empty: give some text to continue")
        for token in (min(ids), max(ids)):
            require(0 <= token < rows, f"{name} has token id {token}, outside the model's vocabulary of {rows}")
        return list(map(int, ids))

    def _parts(self, waiting: deque[_Request], sampler: TokenSampler) -> Iterator[Completion]:
        count = min(len(waiting), self._batch_size)
        # It is taken, and not shared, since two streams may be read in turn.
        stepper, self._idle = next((one for one in self._idle if one.rows == count), None), []
        stepper = stepper or Stepper(
            self._model, self._twin, self._dtype, count, sampler, self._graphed, self._uncapturable
        )
        stepper.use(sampler)
        rows: list[_Request | None] = [None] * count
        queued = self._queue(stepper, rows, waiting)
        while queued is not None:
            samples, readers = queued[0].T.tolist(), queued[1]
            queued = self._queue(stepper, rows, waiting)  # so that the GPU works while the host reads
            yield from filter(None, (one.take(samples[row], first) for row, one, first in readers))
        self._idle = [stepper]

    def _queue(
        self, stepper: Stepper, rows: list[_Request | None], waiting: deque[_Request]
    ) -> tuple[torch.Tensor, list[_Reader]] | None:
        """Fill the free rows and start some steps. Return their samples, and who reads them."""
        prefixes: dict[int, Sequence[int]] = {}
        for row, request in enumerate(rows):
            if request is None or not request.needs_steps:
                rows[row] = request = waiting.popleft() if waiting else None
                if request is not None:
                    request.position = 0 if self._on_gpu and len(request.ids) <= _LONGEST_FED else len(request.ids) - 1
                    prefixes[row] = request.ids[: request.position]
        if not (readers := [_Reader(row, one, one.position) for row, one in enumerate(rows) if one is not None]):
            return None
        steps = min(_STEPS_AT_ONCE if self._on_gpu else 1, max(one.end - first for _, one, first in readers))
        needed = max(min(first + steps, one.end) for _, one, first in readers)
        stepper.reserve(needed, most=max(one.end for _, one, _ in readers))
        if prefixes:
            stepper.start(prefixes)
        fed = ([(0, 0.0) if one is None else one.feed() for one in rows] for _ in range(steps))
        return stepper.run([([token for token, _ in step], [draw for _, draw in step]) for step in fed]), readers


def generate(
    model: LanguageModel,
    prompt_ids: list[int],
    *,
    max_new_tokens: int,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
    eos_id: int | None = None,
    vocab_size: int | None = None,
    top_p: float = 1.0,
) -> list[int]:
    """Return the new ids of one prompt, as `Decoder.generate` does."""
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "eos_id": eos_id, "vocab_size": vocab_size}
    return Decoder(model).generate([prompt_ids], max_new_tokens=max_new_tokens, seed=seed, **options)[0].ids
