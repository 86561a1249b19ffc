"""The spec of `dense_attention`."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy import s_
from torch import Tensor

from twinops import reference
from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments, Axis, along
from twinops.parity.judge.cases import Case, DynamicSize, Template, TensorSpec, batch_and_tokens, sizes_of
from twinops.parity.judge.fault_kinds import (
    BROADCAST,
    EMPTY,
    LEAK,
    MISCOMPILE,
    PRECISION,
    RAGGED,
    STALE_CACHE,
    STRIDES,
    WRONG_PATH,
)
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.attention import (
    attention_spec,
    flash_slack,
    head_axes,
    large_logits_case,
    no_leak_between_samples,
    qkv,
    queries_and_keys,
    scores_work,
    value_cases,
    width_axis,
)
from twinops.parity.specs.common import calling_cases, full_size_case, guarded, memory_case, race_case

# Decoding has a new number of keys for each token.
_MAX_CACHED_KEYS = 2**20


def _mask(batch: int, heads: int, queries: int, keys: int) -> Tensor:
    """Return a padding mask if `queries` is 1, and otherwise a sliding window. Samples and heads differ."""
    key, turn = torch.arange(keys), torch.arange(batch)[:, None] + 2 * torch.arange(heads)
    seen = (keys * (2 + turn % 5) // 7).clamp(min=2)[..., None, None]
    if queries == 1:
        return key < seen
    last = ((torch.arange(1, queries + 1) * keys - 1) // max(1, queries))[:, None]
    return (key <= last) & (key > last - seen)


def _with_a_new_mask(template: Template) -> Template:
    """Return the template with a mask that fits its tensors, and broadcasts along the same dims as before."""
    if (mask := template.get("mask")) is None:
        return template
    batch, queries, heads, _ = template["q"].shape
    samples, by_head, rows = (size if mask.shape[axis] > 1 else 1 for axis, size in enumerate((batch, heads, queries)))
    return {**template, "mask": _mask(samples, by_head, rows, template["k"].shape[1])}


def _resized(template: Template, batch: int, queries: int, keys: int, heads: int) -> Template:
    others = {name: template[name].leading(batch, keys, heads) for name in "kv"}
    return _with_a_new_mask({**template, "q": template["q"].leading(batch, queries, heads), **others})


def _free(template: Template) -> list[DynamicSize]:
    if template.get("causal"):
        return batch_and_tokens(template, *"qkv")
    batch, queries, keys = queries_and_keys(template)
    return [batch, queries, keys._replace(longest=_MAX_CACHED_KEYS) if template["q"].shape[1] == 1 else keys]


def _setting(arguments: Mapping[str, Any]) -> str:
    """Name the dims along which the mask varies, since SDPA builds another plan for each way of broadcasting."""
    if (mask := arguments.get("mask")) is None:
        return ""
    axes = [name for name, size in zip(("sample", "head", "query"), mask.shape, strict=False) if size > 1]
    return f"a mask by {', '.join([*axes, 'key'])}"


def _settle(trial: Trial) -> None:
    """Replace a mask under which no query sees two keys: dq and dk would be zero, and so go unchecked."""
    mask = trial.options.get("mask")
    if mask is not None and not trial.live and not bool((mask.count_nonzero(-1) > 1).any()):
        trial.options["mask"] = torch.ones_like(mask)


def _slack(trial: Trial) -> dict[str, Tensor]:
    """Return `flash_slack`, unless there is one key: dq and dk are then zero, and any slack would swamp them."""
    return {} if trial.tensors["k"].shape[1] == 1 else flash_slack(trial)


def _other_upstream_strides(trial: Trial) -> None:
    """Check a second backward with other strides: cuDNN keeps the plan, and strides, of a shape's first one."""
    heads_first = trial.tensors["do"].transpose(1, 2).contiguous().transpose(1, 2)
    trial.require_right(trial.run(trial.tensors | {"do": heads_first}), "in a second backward with other strides")


def _hostile(template: Template) -> list[Case]:
    """Return hard cases of one shape, since cuDNN builds a plan for each. Large logits need its 2,048 rows for a dq."""
    small = _resized(template, 4, 131, 131 if template["q"].shape[1] == template["k"].shape[1] else 77, 4)
    return [
        Case("a second backward with other strides", STRIDES | STALE_CACHE, small, probes=(_other_upstream_strides,)),
        *(large_logits_case(small, scale) for scale in (4, 16)),
        memory_case(small),
    ]


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    def call(batch: int, queries: int, keys: int, heads: int = 2, head_dim: int = 32, **options: Any) -> Template:
        others = qkv(dtype, batch, keys, heads, head_dim, names="kv")
        return {"q": TensorSpec((batch, queries, heads, head_dim), dtype), **others, **options}

    def masked(samples: int, by_head: int, rows: int) -> Template:
        return call(2, 37, 45, 3, mask=_mask(samples, by_head, rows, 45))

    causal, first, later, padding = call(2, 37, 37, causal=True), s_[:, :20], s_[:, 20:], s_[:, 30:]
    future = probes.isolated("when later tokens changed", dict.fromkeys("qkv", later), {"o": first, "dq": first})
    hidden = (
        probes.isolated("when hidden keys changed", dict.fromkeys("kv", padding), {"o": ..., "dq": ...}),
        probes.zero_at(padding, "dk", "dv"),
    )
    large = call(1, 4099, 4099, 4, 128), call(1, 29120, 512, 2, 128), call(2, 2048, 2048, 4, 64, causal=True)
    return {
        "no mask": [
            *_hostile(call(1, 5, 5)),
            *value_cases(call(1, 67, 67)),
            *calling_cases(call(2, 7, 5), call(2, 9, 6), {}, "q", "k", "do"),
            Case("a batch of 2", BROADCAST | LEAK, call(2, 37, 45, 3), probes=(no_leak_between_samples(),)),
            guarded("one query", RAGGED | BROADCAST, call(2, 1, 37)),
            guarded("two keys", RAGGED | WRONG_PATH, call(2, 37, 2)),
            guarded("1,100 keys", RAGGED | MISCOMPILE | PRECISION, call(1, 67, 1100, 1)),
            Case("no queries", EMPTY, call(2, 0, 5)),
        ],
        "causal": [*_hostile(causal), Case("the future", LEAK, causal, probes=(future,))],
        "padded keys": [*_hostile(masked(2, 1, 1)), Case("hidden keys", EMPTY | LEAK, masked(2, 1, 1), probes=hidden)],
        "windows": [
            *_hostile(masked(2, 1, 37)),
            guarded("one mask for all samples", BROADCAST, masked(1, 1, 37)),
            Case("a mask for each head", BROADCAST | STRIDES, masked(2, 3, 37), probes=(probes.layouts,)),
        ],
        "other heads": [guarded(f"width {n}", RAGGED | MISCOMPILE, call(2, 67, 67, 2, n)) for n in (20, 64, 128, 256)],
        "large": [
            race_case(call(2, 2048, 2048, 8, 128)),
            *(full_size_case(f"{one['q'].shape[1]} queries", one) for one in large),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    def with_a_key_each(cut: Arguments, start: int, stop: int) -> Arguments:
        mask = cut.get("mask")
        return {} if mask is None else {"mask": mask | ~mask.any(-1, keepdim=True)}

    if arguments.get("causal"):
        tokens = {"tokens": along(arguments, dict.fromkeys(("q", "k", "v", "do"), 1))}
    else:
        tokens = {
            "queries": along(arguments, {"q": 1, "do": 1, "mask": 2}),
            "keys": along(arguments, {"k": 1, "v": 1, "mask": 3}, with_a_key_each),
        }
    return head_axes(arguments, "mask") | tokens | width_axis(arguments)


DENSE_ATTENTION = attention_spec(
    "dense_attention",
    reference.dense_attention,
    hostile=_hostile,
    families=_families,
    settle=_settle,
    axes=_axes,
    shaped=lambda dtype, shape: qkv(dtype, *sizes_of(shape, "B", "T", "H", "D")),
    slack=_slack,
    strict=False,
    free=_free,
    work=scores_work,
    refit=_with_a_new_mask,
    setting=_setting,
)
