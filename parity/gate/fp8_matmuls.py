"""Judge FP8 layers and their gradients at each shape, before their first use.

Truth is the layers in fp64, on operands that were rounded to FP8 here. So the one tolerance rule allows no more than
its floor, one roundoff of e4m3, where a truth without that rounding would allow a quarter of the result. That could
still hide a slightly wrong GELU, so each cast that our kernels make on the way is also judged, far more finely.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from twinops._compat import TorchDispatchMode
from twinops.fast.backends import TRITON, runs_gluon
from twinops.fast.builds import recording_builds
from twinops.fast.fp8.library import GRADIENTS, VALUES, Cast
from twinops.fast.op import library_op
from twinops.ops import FAST
from twinops.parity.check.report import as_json
from twinops.parity.environment import describe_environment
from twinops.parity.gate.certificate import OWN_CASE, Entry, ParityFailure
from twinops.parity.judge.cases import describe
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.tolerance import Score, block_energy, roundoff, score
from twinops.parity.judge.verdicts import Verdict

Layers = Callable[..., Sequence[Tensor]]  # with the signature of `fp8_layers`
Named = dict[str, Any]  # x, and then each layer's weight and its bias or None

_NAME = "FP8Linear"
_CAST_UNIT = roundoff(torch.float16)  # far above fp32's errors, and far below a step of FP8
_ROWS = 2048  # of a cast at a time, since all of them in fp64 take gigabytes
_X_SIZE, _DY_SIZE = 30.0, 1e-6  # far apart, so that a scale which is left out or swapped shows


def runs_fp8_kernels(choice: str, device: torch.device) -> bool:
    """Return whether FP8 layers take our kernels under this `--ops`, and not torchao's layer.

    They are for Hopper. On sm_89 Triton rounds to FP8 twice, by way of fp16.
    """
    return all("=" in part or part.strip() == FAST for part in choice.split(",")) and runs_gluon(device)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, in fp64, `x` as FP8 holds it when its largest magnitude is scaled to that of `dtype`."""
    most = torch.finfo(dtype).max
    scale = (most / x.abs().max().double()).float()
    return (x.float() * scale).clamp_(-most, most).to(dtype).double().div_(scale)


class FP8Check:
    """Call it with a function like `fp8_layers`, and its arguments. New shapes are judged, and added to `entries`."""

    def __init__(
        self,
        entries: list[Entry],
        *,
        gradients: bool,
        on_kernels: bool = False,
        log: Callable[[str], None] | None = None,
    ) -> None:
        self._entries, self._gradients, self.on_kernels, self._log = entries, gradients, on_kernels, log
        self._passed: set[Hashable] = set()

    def __call__(self, layers: Layers, x: Tensor, parameters: Sequence[Tensor | None], gelu: bool) -> None:
        key = self.on_kernels, gelu, *(None if one is None else (one.shape, one.dtype) for one in (x, *parameters))
        if key in self._passed:
            return
        named: Named = {"x": x} | {_nth(("weight", "bias")[n % 2], n // 2): one for n, one in enumerate(parameters)}
        casts = _JudgingCasts()
        # On a thread of its own, since a checkpoint around the caller would save the check's matmuls as the block's.
        with ThreadPoolExecutor(1) as pool:
            every = pool.submit(list, self._scores(layers, named, gelu, casts)).result()
        scores = tuple(max((s for s in every if s.tensor == name), key=lambda s: s.used) for name in _names(every))
        call = describe({name: one for name, one in named.items() if one is not None}) + ", with GELU" * gelu
        environment = describe_environment(x.device, TRITON if casts.builds else "uncompiled")
        environment["torchao"] = version("torchao")
        if wrong := [one for one in scores if one.status != "pass"]:
            used = ", ".join(
                f"{one} {environment[one]}" for one in ("torch", "triton", "torchao") if one in environment
            )
            way_out = "--ops compiled or " * self.on_kernels + "--precision bf16"
            reason = f"{wrong[0].explain()} ({used})\n  To go on, pass {way_out}"
            raise ParityFailure(f"an FP8 matmul is wrong for {call}: {reason}")
        self._passed.add(key)
        verdict = Verdict(_NAME, OWN_CASE, FaultKind.PRECISION, call, "pass", "", scores)
        facts = {"block": _NAME, "signature": call, "environment": environment}
        self._entries.append(facts | {"verdicts": [as_json(verdict) | {"builds": sorted(casts.builds)}]})
        if self._log:
            self._log(f"checked an FP8 matmul of {call}, share of the bound used: {max(x.used for x in scores):.0%}")

    def _scores(self, layers: Layers, like: Named, gelu: bool, casts: "_JudgingCasts") -> Iterator[Score]:
        named = _drawn(like, gelu)
        trained = [name for name, one in named.items() if one is not None] if self._gradients else []
        doubled = {name: None if one is None else one.double() for name, one in named.items()}
        truth = _results(partial(_exact_layers, like["x"].dtype), doubled, gelu, trained)
        del doubled
        # Frozen weights and passes without gradients have builds of their own, and the first pass has none.
        for wanted in (trained, ["x"], []) if trained and self.on_kernels else (trained,):
            with casts:
                found = _results(layers, named, gelu, wanted)
            yield from casts.scores
            yield from (_score(name, one, truth[name], roundoff(VALUES)) for name, one in found.items())


def _nth(name: str, number: int) -> str:
    return f"{name}{number + 1}" if number else name


def _names(scores: Sequence[Score]) -> list[str]:
    return list(dict.fromkeys(one.tensor for one in scores))


def _drawn(like: Named, gelu: bool) -> Named:
    """Return random operands. Layer n has outputs of about the size n, and so GELU's inputs lie where it bends."""
    generator, (_, *parameters), sizes = torch.Generator(like["x"].device).manual_seed(0), like.values(), [_X_SIZE]
    for n, weight in enumerate(parameters[::2], 1):
        sizes += n / (1.0 if gelu and n == 2 else _X_SIZE) / weight.shape[1] ** 0.5, n / 2
    return {
        name: None if one is None else (size * _noise(one, generator)).to(one.dtype)
        for (name, one), size in zip(like.items(), sizes, strict=True)
    }


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.randn(like.shape, device=like.device, generator=generator)


def _results(layers: Layers, named: Named, gelu: bool, wanted: Sequence[str]) -> dict[str, Tensor]:
    """Return the outputs, and the `wanted` gradients under an upstream that is the same in every dtype."""
    named = {name: one.detach().requires_grad_() if name in wanted else one for name, one in named.items()}
    x, *parameters = named.values()
    with torch.set_grad_enabled(bool(wanted)):
        ys = layers(x, parameters, gelu)
    results = {_nth("y", n): y.detach() for n, y in enumerate(ys)}
    if wanted:
        generator = torch.Generator(x.device).manual_seed(1)
        dys = [(n * _DY_SIZE * _noise(y, generator)).bfloat16().to(y.dtype) for n, y in enumerate(ys, 1)]
        gradients = torch.autograd.grad(ys, [named[name] for name in wanted], dys)
        results |= {f"d{name}": one for name, one in zip(wanted, gradients, strict=True)}
    return results


class _Rounding(torch.autograd.Function):
    """Rounds a tensor with one function, and its gradient with another."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, of_value: Callable[..., Tensor], of_gradient: Callable[..., Tensor]) -> Tensor:
        ctx.of_gradient = of_gradient
        return of_value(x)

    @staticmethod
    def backward(ctx: Any, dx: Tensor) -> tuple[Tensor, None, None]:
        return ctx.of_gradient(dx), None, None


def _exact_layers(dtype: torch.dtype, x: Tensor, parameters: Sequence[Any], gelu: bool) -> list[Tensor]:
    """Return `fp8_layers` in fp64, rounded only where the recipe rounds. Between two layers, tensors have `dtype`."""
    as_is, as_value, as_gradient = Tensor.detach, partial(rounded, dtype=VALUES), partial(rounded, dtype=GRADIENTS)

    def stored(one: Tensor) -> Tensor:
        return one.to(dtype).double()

    def linear(x8: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _Rounding.apply(x8 @ _Rounding.apply(weight, as_value, as_is).T, as_is, as_gradient)
        return y if bias is None else y + bias

    x = _Rounding.apply(x, as_value, as_is)
    if not gelu:
        return [linear(x, *parameters[at : at + 2]) for at in range(0, len(parameters), 2)]
    up = _Rounding.apply(linear(x, *parameters[:2]), stored, as_is)
    return [linear(_Rounding.apply(functional.gelu(up, approximate="tanh"), as_value, stored), *parameters[2:])]


class _JudgingCasts(TorchDispatchMode):
    """Scores each cast that our kernels make in here, also in a backward pass, and collects their builds."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Score] = []
        self.builds: set[str] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is not library_op("fp8_cast"):
            return op(*args, **(kwargs or {}))
        with recording_builds() as builds:
            cast = op(*args)
        self.builds |= builds
        self.scores += _cast_scores(Cast(*cast), *args[:2])
        return cast


def _cast_scores(cast: Cast, x: Any, up: Any) -> Iterator[Score]:
    """Score a cast. An element's error is how much further it is from the truth than the nearest FP8 number."""
    what = "a cast" if up is None else "GELU's cast" if x is None else "the cast of GELU's gradient"
    dtype, scale, largest, sums = cast.data.dtype, cast.scale.double(), [], []
    layouts = {"data": cast.data} | ({} if cast.transposed is None else {"transposed data": cast.transposed.T})
    for first in range(0, len(cast.data), _ROWS):
        rows = slice(first, first + _ROWS)
        exact = _exact_values(*(None if one is None else one[rows].double() for one in (x, up)))
        largest.append(exact.abs().max())
        sums.append(exact.sum(0))
        for name, found in layouts.items():
            truth = functional.pad(exact / scale, (0, 0, 0, len(found[rows]) - len(exact)))
            nearest = truth.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype).double()
            excess = (found[rows].double() - truth).abs() - (nearest - truth).abs()
            yield _score(f"the {name} of {what}", truth + excess, truth, _CAST_UNIT)
    yield _score(f"the scale of {what}", scale, torch.stack(largest).max() / torch.finfo(dtype).max, _CAST_UNIT)
    if cast.sums is not None:
        yield _score(f"the sums of {what}", cast.sums, torch.stack(sums).sum(0), _CAST_UNIT)


def _exact_values(x: Any, up: Any) -> Tensor:
    if up is None:
        return x
    if x is None:
        return functional.gelu(up, approximate="tanh")
    return torch.ops.aten.gelu_backward(x, up, approximate="tanh")


def _score(name: str, result: Tensor, truth: Tensor, unit: float) -> Score:
    return score(name, result, truth, block_energy(truth).zero_(), unit)
