"""The spec of `block_sparse_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from numpy import s_
from torch import Tensor

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along, narrowed
from twinops.parity.judge.cases import Case, Template, optional, sizes_of, strict_only
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    OFFSET_OVERFLOW,
    PRECISION,
    RAGGED,
    WRONG_PATH,
)
from twinops.parity.specs.attention import (
    BATCHED,
    RESULTS,
    attention_spec,
    head_axes,
    no_leak_between_samples,
    qkv,
    queries_and_keys,
    resized,
    scores_work,
    value_cases,
    width_axis,
)
from twinops.parity.specs.common import (
    calling_cases,
    guarded,
    huge_tensor_cases,
    many_heads_case,
    memory_case,
    race_case,
)


def _random_mask(*shape: int, kept: int | None = None) -> Tensor:
    """Return a block mask whose rows keep `kept` blocks, or else about half of them and at least one."""
    noise = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    rank = noise.argsort(-1).argsort(-1)
    return rank < kept if kept else (noise < 0.5) | (rank == 0)


def _masked(template: Template, mask: Tensor) -> dict[str, Any]:
    """Return the template with `mask`, as booleans or as indices, whichever it had. Indices are in falling order."""
    given, counts = template["block_mask"], template.get("block_counts")
    if given.dtype == torch.bool:
        return {**template, "block_mask": mask}
    indices = torch.where(mask, torch.arange(mask.shape[-1]), -1).sort(descending=True).values.to(given.dtype)
    if counts is None:
        return {**template, "block_mask": indices}
    return {
        **template,
        "block_mask": indices.masked_fill(indices < 0, 999),
        "block_counts": mask.sum(-1).to(counts.dtype),
    }


def _sized(template: Template, batch: int, heads: int, queries: int, keys: int) -> dict[str, Any]:
    """Return the template at these sizes, with a mask for each sample and head, and any key lengths from 1 to full."""
    block, key = template["block_size"], template["k"].leading(batch, keys, heads)
    rows, columns = -(-queries // block), -(-keys // block)
    sized = resized(template, batch, queries, heads, k=key, v=key)
    if (lengths := template.get("key_lengths")) is not None:
        pattern = torch.tensor([block, 1, max(1, block // 4), max(1, block - 1)], dtype=lengths.dtype)
        sized["key_lengths"] = pattern[torch.arange(columns) % 4]
    return _masked(sized, _random_mask(batch, heads, rows, columns))


def _hostile(template: Template) -> list[Case]:
    block = template["block_size"]
    short = block // 3 if template["q"].shape[1] % block or template["k"].shape[1] % block else 0
    small, several = (_sized(template, n, n, (5 - n) * block - short, 3 * block - short) for n in (1, 2))
    counts = _masked(small, torch.tensor([[[[0, 0, 1], [1, 1, 1], [0, 0, 0], [1, 1, 0]]]]).bool())
    unseen = _masked(small, torch.tensor([[[[1, 0, 0], [1, 0, 1], [1, 0, 1], [1, 0, 0]]]]).bool())
    middle = s_[:, block : 2 * block]
    apart = probes.isolated("when an unseen block changed", dict.fromkeys("kv", middle), dict.fromkeys(RESULTS, s_[:]))
    blind = probes.zero_at(s_[:, 2 * block : 3 * block], "o", "dq")
    return [
        Case("rows keep 1, 3, 0 and 2 blocks", EMPTY | BROADCAST, counts, probes=(blind,)),
        Case("keys that nobody sees", EMPTY | LEAK, unseen, probes=(apart, probes.zero_at(middle, "dk", "dv"))),
        Case("a mask for each sample and head", BROADCAST | LEAK, several, probes=(no_leak_between_samples(),)),
        *value_cases(small),
        memory_case(small),
    ]


def _at_own_size(template: Template, batch: int, heads: int) -> Template:
    return _sized(template, batch, heads, template["q"].shape[1], template["k"].shape[1])


def _variations(template: Template) -> list[Case]:
    half, block = _at_own_size(template, 1, 1), template["block_size"]
    one = _masked(half, _random_mask(1, 1, *(-(-template[name].shape[1] // block) for name in "qk"), kept=1))
    return [
        Case("half of the blocks", MISCOMPILE | WRONG_PATH, half),
        Case("one block in each row", MISCOMPILE | WRONG_PATH, one),
    ]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(
        batch: int, heads: int, queries: int, keys: int, head_dim: int = 32, block: int = 64, **options: Any
    ) -> Template:
        unsized = {**qkv(dtype, 1, 1, 1, head_dim), "block_mask": torch.tensor(True), "block_size": block, **options}
        return _sized(unsized, batch, heads, queries, keys)

    whole, ragged, integer = call(1, 4, 512, 512, 128), call(2, 3, 139, 203), torch.zeros((), dtype=torch.int32)
    tiny, usual = call(2, 2, 19, 23, block=16), call(1, 1, 139, 139, 128, key_lengths=integer)
    each_other = _masked(call(1, 2, 128, 128, 128), ~torch.eye(2, dtype=torch.bool)[None, None])
    bare, padding = call(2, 2, 70, 70), s_[:, 80:]
    unread = probes.isolated("when the padding changed", dict.fromkeys("kv", padding), dict.fromkeys(RESULTS, s_[:]))
    ignored = (unread, probes.zero_at(padding, "dk", "dv"), probes.guard_bands)
    indices = call(2, 2, 70, 203, block_mask=integer.long())
    counted = call(2, 2, 70, 203, block_mask=integer, block_counts=integer)

    def with_lengths(*lengths: int) -> Template:
        return {**each_other, "key_lengths": torch.tensor(lengths)}

    return {
        "heads of 32": [
            *_hostile(ragged),
            *(guarded(f"{n} tokens", RAGGED | WRONG_PATH, call(2, 1, n, n)) for n in (1, 2, 63, 65, 139)),
            guarded("one query", RAGGED | BROADCAST, call(1, 2, 1, 139)),
            guarded("one key", RAGGED | BROADCAST, call(1, 2, 139, 1)),
            Case("no queries", EMPTY, call(2, 1, 0, 70)),
            Case("no keys", EMPTY, call(2, 1, 70, 0)),
            guarded("an empty mask", EMPTY, _masked(ragged, torch.zeros(1, 1, 3, 4, dtype=torch.bool))),
            Case("every block", WRONG_PATH, _masked(call(1, 1, 139, 203), torch.ones(1, 1, 3, 4, dtype=torch.bool))),
            Case("a mask for each sample", BROADCAST, _masked(ragged, _random_mask(2, 1, 3, 4))),
            Case("a mask for each head", BROADCAST, _masked(ragged, _random_mask(1, 3, 3, 4))),
            Case("a scale", MAGNITUDE, call(1, 1, 139, 139, scale=0.3)),
            *strict_only(
                Case("a negative scale", MAGNITUDE, call(1, 1, 139, 139, scale=-0.3)),
                guarded("indices", EMPTY | BROADCAST, indices),
                guarded("indices and counts", EMPTY | BROADCAST, counted),
            ),
        ],
        "no options": [
            *calling_cases(bare, None, {}, "do"),
            Case("19 blocks", MISCOMPILE | PRECISION | WRONG_PATH, call(1, 1, 1216, 1216)),
        ],
        "blocks of 16": [
            *calling_cases(tiny, call(2, 2, 40, 35, block=16), {}, "q", "k", "do"),
            Case("over 512 key blocks", OFFSET_OVERFLOW | PRECISION, call(1, 1, 5, 8300, block=16)),
            many_heads_case(_masked(tiny, _random_mask(1, 2, 2, 2)), 17_000, *BATCHED),
        ],
        "heads of 128": [
            *(
                case.renamed("3 of 8 blocks")
                for case in value_cases(_masked(whole, _random_mask(1, 4, 8, 8, kept=3)))[2:4]
            ),
            race_case(call(1, 12, 4096, 4096, 128)),
        ],
        "short key blocks": [
            *_hostile(usual),
            Case("64 and 16 keys, each seen by the other", RAGGED, with_lengths(64, 16), probes=ignored),
            guarded("one key for each row", RAGGED | EMPTY, with_lengths(1, 1)),
            *optional(guarded("a block of no keys", EMPTY, with_lengths(0, 16))),
            race_case(call(1, 12, 4000, 4000, 128, key_lengths=integer)),
            *huge_tensor_cases(_masked(call(2, 8, 139, 139, 128), _random_mask(1, 8, 3, 3)), 10, *BATCHED),
        ],
        "other sizes": [
            *(guarded(f"heads of {n}", RAGGED | MISCOMPILE, call(1, 2, 75, 139, n)) for n in (40, 64, 96, 256)),
            *optional(
                *(guarded(f"blocks of {n}", RAGGED | MISCOMPILE, call(1, 1, 139, 300, block=n)) for n in (24, 100, 128))
            ),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    block = arguments.get("block_size", 64)

    def by_block(dims: dict[str, int]) -> Callable[[Arguments, int, int], Arguments]:
        return lambda call, start, stop: {
            name: narrowed(call[name], axis, start // block, -(-stop // block))
            for name, axis in dims.items()
            if call.get(name) is not None
        }

    axes = head_axes(arguments, "block_mask", "block_counts")
    axes["queries"] = along(arguments, {"q": 1, "do": 1}, by_block({"block_mask": 2, "block_counts": 2}), block)
    if arguments["block_mask"].dtype == torch.bool:
        axes["keys"] = along(arguments, {"k": 1, "v": 1}, by_block({"block_mask": 3, "key_lengths": 0}), block)
    return axes | width_axis(arguments)


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    batch, tokens, heads, _ = sizes_of(shape, "B", "T", "H", "D")
    bare = {**qkv(dtype, *shape), "block_mask": torch.tensor(True), "block_size": 64}
    return _sized(bare, batch, heads, tokens, tokens)


BLOCK_SPARSE_ATTENTION = attention_spec(
    "block_sparse_attention",
    reference.block_sparse_attention,
    hostile=_hostile,
    families=_families,
    ragged=("block_mask",),
    axes=_axes,
    shaped=_shaped,
    free=queries_and_keys,
    work=scores_work,
    refit=lambda template: _at_own_size(template, template["q"].shape[0], template["q"].shape[2]),
    variations=_variations,
)
