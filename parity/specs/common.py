"""Cases and helpers that the specs of many ops share."""

from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import Literal, NamedTuple

import torch
from numpy import s_

from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.cases import Case, Initializer, Probe, Template, plus, repeated, tensor_specs, times
from twinops.parity.judge.fault_kinds import (
    ALIASING,
    EMPTY,
    LEAK,
    MAGNITUDE,
    MISCOMPILE,
    OFFSET_OVERFLOW,
    PRECISION,
    RACE,
    RAGGED,
    RECOMPUTE,
    STALE_CACHE,
    STRAY_MEMORY,
    STRIDES,
    WRONG_PATH,
)

GIB = 2**30


def calling_cases(
    template: Template, other_length: Template | None, initializers: Mapping[str, Initializer], *expand: str
) -> list[Case]:
    """Return the cases for every way of calling an op. `expand` names the tensors to try with a stride of 0."""
    cases = [*eager_calling_cases(template), *stride_cases(template, initializers, *expand), compiled_case(template)]
    return cases if other_length is None else [*cases, compiled_case(other_length, "compiled at another length")]


def eager_calling_cases(template: Template) -> list[Case]:
    """Return the cases for other layouts, repeats, fallbacks and checkpointing. None needs torch.compile."""
    widest = max(tensor.dtype.itemsize for tensor in tensor_specs(template).values())
    return [
        Case("layouts", STRIDES | ALIASING, template, probes=(probes.layouts,)),
        Case(
            "huge strides", OFFSET_OVERFLOW, template, probes=(probes.huge_strides,), gpu_bytes=(2 * widest + 1) * GIB
        ),
        Case("20 repeats", STALE_CACHE | RACE, template, probes=(probes.repeats(20),)),
        Case("no fallback", WRONG_PATH, template, probes=(probes.no_fallback,)),
        Case("recomputed", PRECISION | RECOMPUTE, template, probes=(probes.recomputed,)),
    ]


def compiled_case(template: Template, name: str = "compiled") -> Case:
    return Case(name, RECOMPUTE, template, probes=(probes.compiled,))


def stride_cases(template: Template, initializers: Mapping[str, Initializer], *names: str) -> list[Case]:
    """Return a case for each named tensor, in which it is expanded with a stride of 0."""
    fills = {name: repeated(initializers[name]) if name in initializers else repeated() for name in names}
    return [Case(f"{name} with stride 0", STRIDES, template, fills={name: fills[name]}) for name in names]


def scale_cases(template: Template, kinds: str, scales: Iterable[float], names: Collection[str] = ("x",)) -> list[Case]:
    """Return a case for each scale, at which the named tensors are drawn."""
    return [Case(f"scale {scale:g}", kinds, template, fills=dict.fromkeys(names, times(scale))) for scale in scales]


def beyond_fp16_case(template: Template) -> Case:
    """Return a norm's case in which the squares of x, near 300^2, are beyond fp16."""
    return Case("squares beyond fp16", MAGNITUDE | PRECISION, template, fills={"x": times(300), "dy": times(16)})


def long_sum_case(template: Template, names: Collection[str] = ("x", "dy")) -> Case:
    """Return a case in which the terms of a weight's gradient do not cancel. `template` must have many rows."""
    return Case("a long sum", PRECISION, template, fills=dict.fromkeys(names, plus(2)))


def rounded_once_case(template: Template) -> Case:
    return Case("rounded once", PRECISION, template, probes=(probes.rounds_like_reference,))


def samples_apart(inputs: Iterable[str], results: Iterable[str]) -> Probe:
    """Return a probe that requires the first sample's `results` not to depend on the other samples' `inputs`."""
    return probes.isolated("when other samples changed", dict.fromkeys(inputs, s_[1:]), dict.fromkeys(results, s_[:1]))


def first_channel(value: float, initializer: Initializer = lambda noise: noise) -> Initializer:
    """Return `initializer`, but with `value` in the first channel."""
    return lambda noise: torch.cat([torch.full_like(noise[..., :1], value), initializer(noise)[..., 1:]], dim=-1)


def many_rows_case(template: Template, *batched: str) -> Case:
    """Return a case with more samples than a launch grid's second or third axis holds. `template` must be tiny."""
    copies = 66_000 // template[batched[0]].shape[0]
    return Case(
        "over 65,535 samples", OFFSET_OVERFLOW, template, probes=(probes.last_of_many_copies(copies, *batched),)
    )


def many_heads_case(template: Template, copies: int, *batched: str) -> Case:
    """Return a GPU case that repeats the batch until it has more (sample, head) pairs than a launch grid's axis."""
    probe = probes.last_of_many_copies(copies, *batched)
    return Case("over 65,535 heads", OFFSET_OVERFLOW, template, probes=(probe,), needs_gpu=True, gpu_bytes=4 * GIB)


def full_size_case(name: str, template: Template) -> Case:
    """Return a GPU case at the sizes of a real model."""
    return Case(name, RAGGED | MISCOMPILE | PRECISION, template, needs_gpu=True)


def rms(x: torch.Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def guarded(name: str, kinds: str, template: Template) -> Case:
    """Return a case that also checks for stray reads and writes."""
    return Case(name, kinds, template, probes=(probes.guard_bands,))


def memory_case(template: Template) -> Case:
    """Return one case that checks stray accesses, slices of fused buffers and repeated calls."""
    return Case(
        "memory and repeats",
        RAGGED | STRIDES | ALIASING | STRAY_MEMORY | STALE_CACHE,
        template,
        probes=(probes.guard_bands, probes.fused_layout, probes.repeats()),
    )


def race_case(template: Template) -> Case:
    """Return a GPU case that looks for races. `template` must be large enough to fill a GPU."""
    return Case("20 repeats on a full GPU", MISCOMPILE | RACE, template, probes=(probes.repeats(20),), needs_gpu=True)


def huge_tensor_cases(template: Template, tensors: int, *batched: str, elements: int = 2**31) -> list[Case]:
    """Return a GPU case whose largest batched argument passes `elements`, and that needs `tensors` of that size.

    Offsets are computed alike in every dtype, so there is a case only in bf16.
    """
    if all(tensor.dtype != torch.bfloat16 for tensor in tensor_specs(template).values()):
        return []
    copies = (
        elements // max(prod(tensor.shape) for name, tensor in tensor_specs(template).items() if name in batched) + 2
    )
    probe = probes.last_of_many_copies(copies, *batched)
    name = f"over 2^{elements.bit_length() - 1} elements"
    return [
        Case(name, OFFSET_OVERFLOW, template, probes=(probe,), needs_gpu=True, gpu_bytes=tensors * elements * 2 + GIB)
    ]


def offsets(template: Template, *values: int) -> torch.Tensor:
    """Return `values` as a cu_seqlens tensor, in the template's dtype for it."""
    return torch.tensor(values, dtype=template["cu_seqlens"].dtype)


def with_segments(template: Template, tokens: int, segments: int) -> Template:
    """Return the template with `tokens` split into random segments. If each has a state, their number stays."""
    if template.get("cu_seqlens") is None:
        return template
    if template.get("initial_state") is not None:
        segments = template["initial_state"].shape[0]
    cuts = torch.randint(tokens + 1, (segments - 1,), generator=torch.Generator().manual_seed(0))
    return {**template, "cu_seqlens": offsets(template, 0, *cuts.sort().values.tolist(), tokens)}


def packing_variations(template: Template, tokens: int) -> list[Case]:
    """Return cases with one segment and with many: a run's first row may be one document, and a later one hundreds."""
    if template.get("cu_seqlens") is None:
        return []
    counts = {"one segment": 1, "many segments": tokens // 100 + 2}
    return [Case(name, RAGGED | LEAK, with_segments(template, tokens, count)) for name, count in counts.items()]


def cut_offsets(arguments: Arguments, start: int, stop: int) -> Arguments:
    """Return the cu_seqlens of a cut along tokens. Segments that it empties are dropped, unless they have states."""
    if (bounds := arguments.get("cu_seqlens")) is None:
        return {}
    moved = (bounds - start).clamp(0, stop - start)
    if arguments.get("initial_state") is not None or arguments.get("output_final_state"):
        return {"cu_seqlens": moved}
    emptied = (moved.diff() == 0) & ((bounds.diff() > 0) | (bounds[1:] <= start) | (bounds[:-1] >= stop))
    kept = torch.cat([moved[:1], moved[1:][~emptied]])
    return {"cu_seqlens": kept if len(kept) > 1 else moved[:2]}


class Packing(NamedTuple):
    """One way to pack segments into a row of `tokens`."""

    name: str
    kinds: str
    tokens: int
    bounds: tuple[int, ...]
    scope: Literal["core", "house"] = "core"


PACKINGS = (
    Packing("ragged segments", RAGGED | LEAK, tokens=203, bounds=(0, 1, 3, 66, 131, 203)),
    Packing("empty segments", EMPTY, tokens=128, bounds=(0, 0, 64, 64, 128, 128)),
    Packing("tokens after the last segment", EMPTY | STRAY_MEMORY, tokens=128, bounds=(0, 30, 100)),
    Packing("tokens in no segment", EMPTY | STRAY_MEMORY, tokens=203, bounds=(5, 100), scope="house"),
    Packing("only empty segments", EMPTY, tokens=70, bounds=(0, 0, 0), scope="house"),
)
