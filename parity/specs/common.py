"""Cases that every op has."""

from collections.abc import Mapping
from math import prod

import torch

from twinops.parity import probes
from twinops.parity.cases import Case, Fill, Template, repeated, slots

GIB = 2**30


def calling_cases(template: Template, other_length: Template, fills: Mapping[str, Fill], *expand: str) -> list[Case]:
    """The ways of calling an op. `expand` names the tensors that are tried with a stride of 0."""
    return [
        Case("layouts", "K6 K7", template, probes=(probes.layouts,)),
        *(
            Case(
                f"{name} with stride 0", "K6", template, {name: repeated(fills[name]) if name in fills else repeated()}
            )
            for name in expand
        ),
        Case("no fallback", "K16", template, probes=(probes.no_fallback,)),
        Case("compiled and recomputed", "K13 K15", template, probes=(probes.transforms,)),
        Case("compiled at another length", "K15", other_length, probes=(probes.transforms,)),
    ]


def guarded(name: str, kinds: str, template: Template) -> Case:
    return Case(name, kinds, template, {}, (probes.guard_bands,))


def memory_case(template: Template) -> Case:
    return Case(
        "memory and repeats",
        "K3 K6 K7 K8 K10",
        template,
        {},
        (probes.guard_bands, probes.fused_layout, probes.repeats()),
    )


def race_case(template: Template) -> Case:
    """`template` must be large enough to fill a GPU."""
    return Case("20 repeats on a full GPU", "K11 K12", template, probes=(probes.repeats(20),), needs_gpu=True)


def far_cases(template: Template, tensors: int, *batched: str, elements: int = 2**31) -> list[Case]:
    """Past `elements` in the largest batched argument, with room for `tensors` of that size.

    Offsets are computed alike in every precision, so only the smallest runs.
    """
    if all(slot.dtype != torch.bfloat16 for slot in slots(template).values()):
        return []
    copies = elements // max(prod(slot.shape) for name, slot in slots(template).items() if name in batched) + 2
    probe = probes.far_from_the_start(copies, *batched)
    name = f"over 2^{elements.bit_length() - 1} elements"
    return [Case(name, "K9", template, probes=(probe,), needs_gpu=True, gpu_bytes=tensors * elements * 2 + GIB)]


def offsets(template: Template, *values: int) -> torch.Tensor:
    """Offsets in the dtype that the call has."""
    return torch.tensor(values, dtype=template["cu_seqlens"].dtype)


# name, kinds, tokens, offsets
PACKINGS = (
    ("ragged segments", "K3 K14", 203, (0, 1, 3, 66, 131, 203)),
    ("empty segments", "K4", 128, (0, 0, 64, 64, 128, 128)),
    ("tokens in no segment", "K4 K8", 203, (5, 100)),
    ("only empty segments", "K4", 70, (0, 0, 0)),
)
