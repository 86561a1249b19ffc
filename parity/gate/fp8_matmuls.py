"""Judge an FP8 matmul and its gradients at each shape, before its first use.

Truth is the fp64 product of operands that were rounded to FP8 here. So the one tolerance rule allows no more than its
floor, one roundoff of e4m3, where a truth without that rounding would allow a quarter of the result.
"""

from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import torch
from torch import Tensor

from twinops.parity.check.report import as_json
from twinops.parity.environment import describe_environment
from twinops.parity.gate.certificate import OWN_CASE, Entry, ParityFailure
from twinops.parity.judge.cases import describe
from twinops.parity.judge.fault_kinds import FaultKind
from twinops.parity.judge.tolerance import Score, block_energy, roundoff, score
from twinops.parity.judge.verdicts import Verdict

Matmul = Callable[[Tensor, Tensor], Tensor]

_NAME = "FP8Linear"
_VALUES, _GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return, in fp64, `x` as FP8 holds it when its largest magnitude is scaled to that of `dtype`."""
    most = torch.finfo(dtype).max
    scale = (most / x.abs().max().double()).float()
    return (x.float() * scale).clamp(-most, most).to(dtype).double() / scale


class FP8Check:
    """Call it with a function for x @ weight.T, and its operands. A new shape is judged, and added to `entries`."""

    def __init__(self, entries: list[Entry], *, gradients: bool, log: Callable[[str], None] | None = None) -> None:
        self._entries, self._gradients, self._log = entries, gradients, log
        self._passed: set[Hashable] = set()

    def __call__(self, matmul: Matmul, x: Tensor, weight: Tensor) -> None:
        if (key := (x.shape, x.dtype, weight.shape, weight.dtype)) in self._passed:
            return
        # On a thread of its own, since a checkpoint around the caller would save the check's matmuls as the block's.
        with ThreadPoolExecutor(1) as pool:
            scores = pool.submit(self._scores, matmul, x, weight).result()
        call = describe({"x": x, "weight": weight})
        if wrong := [one for one in scores if one.status != "pass"]:
            reason = f"{wrong[0].explain()} (torch {torch.__version__}, torchao {version('torchao')})"
            raise ParityFailure(f"an FP8 matmul is wrong for {call}: {reason}\n  To go on, pass --precision bf16")
        self._passed.add(key)
        environment = describe_environment(x.device, "uncompiled") | {"torchao": version("torchao")}
        verdict = Verdict(_NAME, OWN_CASE, FaultKind.PRECISION, call, "pass", "", scores)
        facts = {"block": _NAME, "signature": call, "environment": environment}
        self._entries.append(facts | {"verdicts": [as_json(verdict) | {"builds": []}]})
        if self._log:
            self._log(f"checked an FP8 matmul of {call}, share of the bound used: {max(x.used for x in scores):.0%}")

    def _scores(self, matmul: Matmul, like_x: Tensor, like_weight: Tensor) -> tuple[Score, ...]:
        device, generator = like_x.device, torch.Generator(like_x.device).manual_seed(0)

        def draw(like: Tensor, size: float) -> Tensor:
            return (size * torch.randn(like.shape, device=device, generator=generator)).to(like.dtype)

        # The sizes are far apart, so that a scale which is left out or swapped shows.
        x, weight = draw(like_x, 30.0).requires_grad_(), draw(like_weight, 0.02).requires_grad_()
        with torch.set_grad_enabled(self._gradients):
            y = matmul(x, weight)
        x8, weight8 = (rounded(one.detach(), _VALUES) for one in (x, weight))
        scores = [_score("y", y, x8 @ weight8.T)]
        if self._gradients:
            dx, dweight = torch.autograd.grad(y, (x, weight), dy := draw(y, 1e-6))
            dy8 = rounded(dy, _GRADIENTS)
            scores += [_score("dx", dx, dy8 @ weight8), _score("dweight", dweight, dy8.T @ x8)]
        return tuple(scores)


def _score(name: str, result: Tensor, truth: Tensor) -> Score:
    return score(name, result.detach(), truth, block_energy(truth).zero_(), roundoff(_VALUES))
