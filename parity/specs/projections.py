"""The spec of `shared_projections`."""

from functools import partial
from typing import Any

import torch

from twinops import reference
from twinops.fast.projections.torch import NARROW
from twinops.parity.judge.axes import Arguments, Axis, along, leading
from twinops.parity.judge.cases import (
    Case,
    Initializer,
    OpSpec,
    Template,
    TensorSpec,
    leading_sizes,
    optional,
    tensor_specs,
    times,
)
from twinops.parity.judge.fault_kinds import BROADCAST, EMPTY, LEAK, MAGNITUDE, MISCOMPILE, RAGGED, WRONG_PATH
from twinops.parity.judge.trial import Trial
from twinops.parity.specs.common import (
    calling_cases,
    guarded,
    huge_tensor_cases,
    long_sum_case,
    many_rows_case,
    memory_case,
    race_case,
    samples_apart,
    scale_cases,
)

_WEIGHTS = tuple(f"weight{n}" for n in range(6))
_OUTPUTS = tuple(f"y{n}" for n in range(6))
_UPSTREAM = tuple(f"d{name}" for name in _OUTPUTS)


def resized(template: Template, *leading: int) -> dict[str, Any]:
    """Return the template with the same weights, for x [*leading, D]."""
    return {**template, "x": TensorSpec((*leading, template["x"].shape[-1]), template["x"].dtype)}


def _outputs(template: Template) -> dict[str, TensorSpec]:
    x, given = template["x"], tensor_specs(template)
    pairs = zip(_OUTPUTS, _WEIGHTS, strict=True)
    return {y: TensorSpec((*x.shape[:-1], given[weight].shape[0]), x.dtype) for y, weight in pairs if weight in given}


def _initializers(template: Template) -> dict[str, Initializer]:
    return dict.fromkeys(_WEIGHTS, times(template["x"].shape[-1] ** -0.5))


def frozen_inputs(trial: Trial) -> None:
    """Check with some inputs frozen: the backward pass skips their work, and no signature says which they are."""

    def call(frozen: list[str], **arguments: Any) -> Any:
        return trial.function(**{name: x.detach() if name in frozen else x for name, x in arguments.items()})

    weights = [name for name in trial.inputs if name != "x"]
    for frozen in (["x"], weights, ["x", *weights[::2]], weights[1::2]):
        results = trial.run(trial.tensors, partial(call, frozen))
        wanted = {name: x for name, x in results.items() if name.removeprefix("d") not in frozen}
        trial.require_right(wanted, f"with {', '.join(frozen)} frozen")
    _, outputs = trial.forward(partial(call, list(trial.inputs)), trial.tensors)
    trial.require_right(outputs, "with every input frozen")


def _hostile(template: Template) -> list[Case]:
    small = resized(template, 67)
    return [
        *scale_cases(small, MAGNITUDE | RAGGED, (1e-3, 32)),
        Case("frozen inputs", WRONG_PATH, small, probes=(frozen_inputs,)),
        memory_case(small),
    ]


def _call(dtype: torch.dtype, shape: tuple[int, ...], *widths: int, stored: torch.dtype | None = None) -> Template:
    weights = (TensorSpec((width, shape[-1]), stored or dtype) for width in widths)
    return {"x": TensorSpec(shape, dtype), **dict(zip(_WEIGHTS, weights, strict=False))}


def _families(dtype: torch.dtype) -> dict[str, list[Case]]:
    call = partial(_call, dtype)
    usual, mixer = call((2, 7, 40), 72, 5), (72, 72, 136, 3, 3, 136)
    whole = call((2, 7, 40), 72, 136, 8)
    autocast = call((19, 40), *mixer, stored=torch.float32)
    apart = samples_apart(("x", *_UPSTREAM), (*_OUTPUTS, "dx"))
    return {
        "two weights": [
            *_hostile(usual),
            *calling_cases(usual, resized(usual, 2, 11), {}, "x", "dy0"),
            Case("a batch of 2", BROADCAST | LEAK, usual, probes=(apart,)),
            long_sum_case(resized(usual, 3001), ("x", *_UPSTREAM)),
            guarded("one row", RAGGED | BROADCAST, resized(usual, 1)),
            *optional(Case("one vector", BROADCAST, resized(usual))),
            Case("no rows", EMPTY, resized(usual, 2, 0)),
            *(
                guarded(f"widths of {a} and {b}", RAGGED | MISCOMPILE, call((19, 40), a, b))
                for a, b in ((1, NARROW), (NARROW, NARROW + 1), (NARROW + 1, 259))
            ),
        ],
        "six weights": _hostile(call((19, 40), *mixer)),
        "widths that TMA reads": [
            *_hostile(whole),
            *calling_cases(whole, resized(whole, 2, 11), {}, "x", "dy0"),
            *(guarded(f"{n} rows", RAGGED, call((n, 264), 72, 200, 128, 72, 80, 88)) for n in (1, 129)),
        ],
        "fp32 weights": [] if dtype == torch.float32 else optional(*_hostile(autocast)),
        "large": [
            many_rows_case(call((3, 16), 72, 5), "x", *_OUTPUTS),
            race_case(call((8192, 1024), 1024, 1024, 2048, 8, 8, 2048)),
            *huge_tensor_cases(call((64, 1024), 128, 8), 4, "x", *_OUTPUTS),
        ],
    }


def _axes(arguments: Arguments) -> dict[str, Axis]:
    return leading(arguments, "x", *_UPSTREAM) | {"width": along(arguments, dict.fromkeys(("x", *_WEIGHTS), -1))}


def _shaped(dtype: torch.dtype, shape: tuple[int, ...]) -> Template:
    if not 4 <= len(shape) <= 2 + len(_WEIGHTS):
        raise ValueError(f"it takes rows,D and the widths of 2 to {len(_WEIGHTS)} outputs")
    return _call(dtype, shape[:2], *shape[2:])


SHARED_PROJECTIONS = OpSpec(
    "shared_projections",
    reference.shared_projections,
    outputs=_outputs,
    fills=_initializers,
    hostile=_hostile,
    families=_families,
    axes=_axes,
    shaped=_shaped,
    narrowed=_WEIGHTS,
    free=lambda template: leading_sizes(template, "x"),
)
