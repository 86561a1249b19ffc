"""Cases that every op has."""

from collections.abc import Mapping
from math import prod
from typing import Literal

import torch

from twinops.parity.judge import probes
from twinops.parity.judge.axes import Arguments
from twinops.parity.judge.cases import Case, Initializer, Template, repeated, tensor_specs
from twinops.parity.judge.fault_kinds import FaultKind

GIB = 2**30


def plain_calling_cases(template: Template) -> list[Case]:
    """The ways of calling an op that take no time to compile."""
    widest = max(slot.dtype.itemsize for slot in tensor_specs(template).values())
    return [
        Case("layouts", FaultKind.STRIDES | FaultKind.ALIASING, template, probes=(probes.layouts,)),
        Case(
            "huge strides",
            FaultKind.OFFSET_OVERFLOW,
            template,
            probes=(probes.huge_strides,),
            gpu_bytes=(2 * widest + 1) * GIB,
        ),
        Case("20 repeats", FaultKind.STALE_CACHE | FaultKind.RACE, template, probes=(probes.repeats(20),)),
        Case("no fallback", FaultKind.WRONG_PATH, template, probes=(probes.no_fallback,)),
        Case("recomputed", FaultKind.PRECISION | FaultKind.RECOMPUTE, template, probes=(probes.recomputed,)),
    ]


def compiled_case(template: Template, name: str = "compiled") -> Case:
    return Case(name, FaultKind.RECOMPUTE, template, probes=(probes.compiled,))


def calling_cases(
    template: Template, other_length: Template, fills: Mapping[str, Initializer], *expand: str
) -> list[Case]:
    """The ways of calling an op. `expand` names the tensors that are tried with a stride of 0."""
    return [
        *plain_calling_cases(template),
        *stride_cases(template, fills, *expand),
        compiled_case(template),
        compiled_case(other_length, "compiled at another length"),
    ]


def stride_cases(template: Template, fills: Mapping[str, Initializer], *names: str) -> list[Case]:
    return [
        Case(
            f"{name} with stride 0",
            FaultKind.STRIDES,
            template,
            {name: repeated(fills[name]) if name in fills else repeated()},
        )
        for name in names
    ]


def many_rows_case(template: Template, *batched: str) -> Case:
    """A grid's second and third axes end at 65,535. `template` must be tiny."""
    copies = 66_000 // template[batched[0]].shape[0]
    return Case(
        "over 65,535 samples",
        FaultKind.OFFSET_OVERFLOW,
        template,
        probes=(probes.far_from_the_start(copies, *batched),),
    )


def rms(x: torch.Tensor) -> float:
    return x.double().square().mean().sqrt().item() if x.numel() else 0.0


def guarded(name: str, kinds: str, template: Template) -> Case:
    return Case(name, kinds, template, {}, (probes.guard_bands,))


def memory_case(template: Template) -> Case:
    return Case(
        "memory and repeats",
        FaultKind.RAGGED | FaultKind.STRIDES | FaultKind.ALIASING | FaultKind.STRAY_MEMORY | FaultKind.STALE_CACHE,
        template,
        {},
        (probes.guard_bands, probes.fused_layout, probes.repeats()),
    )


def race_case(template: Template) -> Case:
    """`template` must be large enough to fill a GPU."""
    return Case(
        "20 repeats on a full GPU",
        FaultKind.MISCOMPILE | FaultKind.RACE,
        template,
        probes=(probes.repeats(20),),
        needs_gpu=True,
    )


def far_cases(template: Template, tensors: int, *batched: str, elements: int = 2**31) -> list[Case]:
    """Past `elements` in the largest batched argument, with room for `tensors` of that size.

    Offsets are computed alike in every precision, so only the smallest runs.
    """
    if all(slot.dtype != torch.bfloat16 for slot in tensor_specs(template).values()):
        return []
    copies = elements // max(prod(slot.shape) for name, slot in tensor_specs(template).items() if name in batched) + 2
    probe = probes.far_from_the_start(copies, *batched)
    name = f"over 2^{elements.bit_length() - 1} elements"
    return [
        Case(
            name,
            FaultKind.OFFSET_OVERFLOW,
            template,
            probes=(probe,),
            needs_gpu=True,
            gpu_bytes=tensors * elements * 2 + GIB,
        )
    ]


def offsets(template: Template, *values: int) -> torch.Tensor:
    """Offsets in the dtype that the call has."""
    return torch.tensor(values, dtype=template["cu_seqlens"].dtype)


def with_segments(template: Template, tokens: int, segments: int) -> Template:
    """With `tokens` cut at random places. Where each segment has a state, their number stays."""
    if template.get("cu_seqlens") is None:
        return template
    if template.get("initial_state") is not None:
        segments = template["initial_state"].shape[0]
    cuts = torch.randint(tokens + 1, (segments - 1,), generator=torch.Generator().manual_seed(0))
    return {**template, "cu_seqlens": offsets(template, 0, *cuts.sort().values.tolist(), tokens)}


def packing_variations(template: Template, tokens: int) -> list[Case]:
    """A run's first row may be one document, and a later one hundreds."""
    if template.get("cu_seqlens") is None:
        return []
    counts = {"one segment": 1, "many segments": tokens // 100 + 2}
    return [
        Case(name, FaultKind.RAGGED | FaultKind.LEAK, with_segments(template, tokens, count))
        for name, count in counts.items()
    ]


def cut_offsets(arguments: Arguments, start: int, stop: int) -> Arguments:
    """Segments that a cut empties go, unless they have states."""
    if (bounds := arguments.get("cu_seqlens")) is None:
        return {}
    moved = (bounds - start).clamp(0, stop - start)
    if arguments.get("initial_state") is not None or arguments.get("output_final_state"):
        return {"cu_seqlens": moved}
    emptied = (moved.diff() == 0) & ((bounds.diff() > 0) | (bounds[1:] <= start) | (bounds[:-1] >= stop))
    kept = torch.cat([moved[:1], moved[1:][~emptied]])
    return {"cu_seqlens": kept if len(kept) > 1 else moved[:2]}


# name, kinds, tokens, offsets, scope
PACKINGS: tuple[tuple[str, str, int, tuple[int, ...], Literal["core", "house"]], ...] = (
    ("ragged segments", FaultKind.RAGGED | FaultKind.LEAK, 203, (0, 1, 3, 66, 131, 203), "core"),
    ("empty segments", FaultKind.EMPTY, 128, (0, 0, 64, 64, 128, 128), "core"),
    ("tokens after the last segment", FaultKind.EMPTY | FaultKind.STRAY_MEMORY, 128, (0, 30, 100), "core"),
    ("tokens in no segment", FaultKind.EMPTY | FaultKind.STRAY_MEMORY, 203, (5, 100), "house"),
    ("only empty segments", FaultKind.EMPTY, 70, (0, 0, 0), "house"),
)
