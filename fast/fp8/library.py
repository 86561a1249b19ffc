"""The library op of a cast to FP8, and the layers that are built on it, on rows [R, D].

The matmuls stay outside the op, where the compiler and the checkpoint policies see aten's. They take both operands with
the summed axis last, so the backward needs each one transposed too.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from twinops._compat import scaled_mm
from twinops.fast.backends import TRITON, running

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2


class Cast(NamedTuple):
    """Values [R, C] in FP8."""

    data: Tensor
    scale: Tensor  # by which the data are multiplied to give the values
    transposed: Any = None  # [C, R], padded with zeros to a multiple of 16
    sums: Any = None  # of the values over the rows, before rounding. A gradient that is transposed has them


def _launch(x: Tensor | None, up: Tensor | None, is_gradient: bool, transposed: bool) -> list[Tensor]:
    with running(TRITON, "fp8", like := _either(x, up)) as module:
        return module.cast(like, x, up, GRADIENTS if is_gradient else VALUES, transposed, transposed and is_gradient)


def _allocate(x: Tensor | None, up: Tensor | None, is_gradient: bool, transposed: bool) -> list[Tensor]:
    like, dtype = _either(x, up), GRADIENTS if is_gradient else VALUES
    rows, width = like.shape
    fields = [like.new_empty(rows, width, dtype=dtype), like.new_empty((), dtype=torch.float32)]
    if transposed:
        fields.append(like.new_empty(width, (rows + 15) // 16 * 16, dtype=dtype))
    if transposed and is_gradient:
        fields.append(like.new_empty(width, dtype=torch.float32))
    return fields


# Not a `custom_op`, whose wrappers take longer than the launches: a block makes some thirty casts.
torch.library.define("twinops::fp8_cast", "(Tensor? x, Tensor? up, bool is_gradient, bool transposed) -> Tensor[]")
torch.library.impl("twinops::fp8_cast", "default", _launch)
torch.library.register_fake("twinops::fp8_cast", _allocate)


def _cast(x: Tensor | None, up: Tensor | None = None, *, is_gradient: bool = False, transposed: bool) -> Cast:
    """Cast x, or gelu(up), or x * gelu'(up)."""
    return Cast(*torch.ops.twinops.fp8_cast.default(x, up, is_gradient, transposed))


def _either(x: Tensor | None, up: Tensor | None) -> Tensor:
    like = up if x is None else x
    assert like is not None
    return like


def _forward(x: Cast, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, keeps: bool) -> list[Tensor]:
    """Return x @ weight.T + bias, and then what `_backward` takes of the operands."""
    w = _cast(weight, transposed=keeps)
    bias = None if bias is None else bias.to(dtype)
    is_late = dtype == torch.float32  # cuBLASLt adds no bias to that
    y = scaled_mm(x.data, w.data.T, x.scale, w.scale, None if is_late else bias, None, dtype, True)
    return [y + bias if is_late and bias is not None else y, x.transposed, x.scale, w.transposed, w.scale]


def _backward(dy: Tensor, up: Tensor | None, saved: Sequence[Tensor], wanted: Sequence[bool], trains: bool) -> Any:
    """Return those that are `wanted` of (dx, dweight, dbias). With `up`, dy is the gradient of its GELU."""
    x_transposed, x_scale, w_transposed, w_scale = saved
    d = _cast(dy, up, is_gradient=True, transposed=trains)
    return (
        scaled_mm(d.data, w_transposed.T, d.scale, w_scale, None, None, dy.dtype) if wanted[0] else None,
        scaled_mm(d.transposed, x_transposed.T, d.scale, x_scale, None, None, torch.float32) if wanted[1] else None,
        d.sums if wanted[2] else None,
    )


def _run(gelu: bool, keeps: bool, trains: bool, x: Tensor, *parameters: Any) -> tuple[tuple[Tensor, ...], list[Tensor]]:
    """Return the outputs, and four tensors of each layer for the backward. An MLP's `up` comes after those."""
    ys: list[Tensor] = []
    operand, saved = _cast(x, transposed=trains), []
    for at in range(0, len(parameters), 2):
        if gelu and at:
            operand = _cast(None, ys[0], transposed=trains)
        y, *kept = _forward(operand, parameters[at], parameters[at + 1], x.dtype, keeps)
        ys.append(y)
        saved += kept
    return ((ys[1],), [*saved, ys[0]]) if gelu else (tuple(ys), saved)


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gelu: bool, trains: bool, *operands: Any) -> tuple[Tensor, ...]:
        ys, saved = _run(gelu, True, trains, *operands)
        ctx.gelu, ctx.trains = gelu, trains
        ctx.save_for_backward(*saved)
        return ys

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        if ctx.gelu:
            dhidden, *dsecond = _backward(dys[0], None, saved[4:8], (True, *wanted[3:]), ctx.trains)
            return None, None, *_backward(dhidden, saved[8], saved[:4], wanted, ctx.trains), *dsecond
        dx, dparameters = None, []
        for n, dy in enumerate(dys):
            term, *own = _backward(dy, None, saved[4 * n : 4 * n + 4], (wanted[0], *wanted[2 * n + 1 :]), ctx.trains)
            dx = term if dx is None else dx + term
            dparameters += own
        return None, None, dx, *dparameters


def fp8_layers(x: Tensor, parameters: Sequence[Tensor | None], gelu: bool) -> tuple[Tensor, ...]:
    """Return x @ weight.T + bias for each weight and bias in `parameters`. With `gelu`, two such pairs are an MLP.

    The kernels' builds differ only by whether a call has no gradients, that of x alone, or any of a parameter.
    """
    trains = any(one is not None and one.requires_grad for one in parameters)
    if torch.is_grad_enabled() and (trains or x.requires_grad):
        return _Layers.apply(gelu, trains, x, *parameters)
    return _run(gelu, False, False, x, *parameters)[0]
