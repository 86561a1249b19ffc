"""Time decoding on a GPU, beside fla and the floor that memory traffic sets.

    python -m benchmarks.decode [--peer] [--profile] [--batches 64 1] [--json FILE]

A rate counts the new tokens of all rows, between a short run and a long one, so it leaves out the reading of prompts.
"whole" is the long run from its call to its return. The floor is one read of the weights in bf16, and one read and one
write of the fp32 states, at the rate of a large copy. The weights are random, and no token ends a row.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from twinops.bench.peers import import_fla
from twinops.models import Decoder, GatedDeltaNetConfig
from twinops.models.language import LanguageModel, build_language_model
from twinops.parity import Gate
from twinops.train import resolve

Row = dict[str, Any]

_SHORT = 16
_SAMPLERS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 40": {"temperature": 0.8, "top_k": 40},
    "top-p 0.9": {"top_p": 0.9},
}


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def timed(generate: Callable[[int], object], batch: int, tokens: int) -> Row:
    """Time `generate`, which takes the number of new tokens. Each length counts with the better of two runs."""
    first = seconds(lambda: generate(_SHORT))
    short, long = (min(seconds(lambda n=n: generate(n)) for _ in range(2)) for n in (_SHORT, tokens))  # type: ignore[misc]
    rates = {"tokens_per_second": batch * (tokens - _SHORT) / (long - short), "whole": batch * tokens / long}
    return {"batch": batch, **{name: round(rate) for name, rate in rates.items()}, "first_call_s": round(first, 2)}


def prompts_for(batch: int, vocabulary: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(vocabulary, (32 - n % 25,), generator=generator).tolist() for n in range(batch)]


def floors(model: LanguageModel, batches: list[int]) -> Iterator[Row]:
    source, target = torch.empty(2, 2**30, dtype=torch.uint8, device="cuda")
    bandwidth = 20 * len(source) / min(seconds(lambda: [target.copy_(source) for _ in range(10)]) for _ in range(3))
    config: Any = model.config
    untouched = 0 if config.tie_word_embeddings else model.model.embeddings.weight.numel()
    weights = 2 * (sum(x.numel() for x in model.parameters()) - untouched)
    states = 2 * 4 * config.num_hidden_layers * config.value_heads * config.head_dim * config.value_size
    for batch in batches:
        rate = round(batch * bandwidth / (weights + batch * states))
        yield {"who": "floor", "batch": batch, "tokens_per_second": rate, "TB/s": round(bandwidth / 1e12, 2)}


def ours(model: LanguageModel, batches: list[int], tokens: int, profile: bool) -> Iterator[Row]:
    decoder, prompts = Decoder(model, dtype=torch.bfloat16, batch_size=max(batches)), dict[int, list[list[int]]]()
    for batch in batches:
        prompts[batch] = prompts_for(batch, model.config.vocab_size)
        for name, options in _SAMPLERS.items():

            def generate(count: int, batch: int = batch, options: Any = options) -> object:
                return decoder.generate(prompts[batch], max_new_tokens=count, **options)

            yield {"who": f"twinops, {name}", **timed(generate, batch, tokens)}
        if profile:
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
                generate(_SHORT)
            for kernel in sorted(profiler.key_averages(), key=lambda one: -one.device_time_total)[:10]:
                yield {"kernel": kernel.key[:60], "calls": kernel.count, "us": round(kernel.device_time, 2)}
    some, greedy = prompts[max(batches)], {"max_new_tokens": 64, "temperature": 0}
    together = decoder.generate(some, **greedy)[::9]
    same = sum(decoder.generate([some[one.prompt]], **greedy)[0].ids == one.ids for one in together)
    yield {"who": "twinops, greedy", "equal_alone": f"{same} of {len(together)}"}


@torch.no_grad()
def fla(config: GatedDeltaNetConfig, batches: list[int]) -> Iterator[Row]:
    """Time fla's model in bf16, in a loop over its cache. Its `generate` adds transformers' work to each step."""
    import_fla()
    from fla.models import GatedDeltaNetConfig as Config
    from fla.models import GatedDeltaNetForCausalLM

    settings = {key: x for key, x in config.to_dict().items() if key not in ("model_type", "architectures")}
    with torch.device("cuda"):
        model = GatedDeltaNetForCausalLM(Config(**settings)).bfloat16().eval()
    for batch in batches:

        def generate(count: int, batch: int = batch) -> None:
            ids, cache = torch.ones(batch, 1, dtype=torch.int64, device="cuda"), None
            for _ in range(count):
                output = model(input_ids=ids, past_key_values=cache, use_cache=True)
                ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values

        yield {"who": "fla, greedy", **timed(generate, batch, 3 * _SHORT)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="gdn-370m")
    parser.add_argument("--batches", type=int, nargs="+", default=[64, 1])
    parser.add_argument("--tokens", type=int, default=256, help="new tokens in the long run")
    parser.add_argument("--peer", action="store_true", help="also time fla")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA device")
    config, rows = resolve(arguments.preset).model, list[Row]()

    def report(found: Iterator[Row] | list[Row]) -> None:
        for row in found:
            print(json.dumps(row), flush=True)
            rows.append(row)
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1) + "\n")

    gate = Gate("fast", "cuda")
    with torch.device("cuda"):
        model = build_language_model(config, gate.ops)
    report([{"device": torch.cuda.get_device_name(), "torch": torch.__version__}, *floors(model, arguments.batches)])
    with gate.admitting(ranges=True):
        report(ours(model, arguments.batches, arguments.tokens, arguments.profile))
    report([{"certificates": len(gate.entries), "certifying_s": round(gate.seconds, 1)}])
    if arguments.peer:
        report(fla(config, arguments.batches))


if __name__ == "__main__":
    main()
