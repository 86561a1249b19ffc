"""The library ops of a decoding step. Decoding takes no gradients, so each one's backward is its reference's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from twinops import reference
from twinops.fast.backends import running
from twinops.fast.common.dispatch import custom_op


class _Destinations(threading.local):
    buffers: tuple[Tensor | None, Tensor | None] = None, None


_destinations = _Destinations()


@contextmanager
def states_written_to(state: Tensor | None, conv_state: Tensor | None) -> Iterator[None]:
    """Have the fast `decode_delta_rule` return its new states in this memory, on this thread.

    A CUDA graph then alternates between two buffers: it copies no state, and the op still writes to no input.
    """
    before, _destinations.buffers = _destinations.buffers, (state, conv_state)
    try:
        yield
    finally:
        _destinations.buffers = before


def _destination(buffer: Tensor | None, fresh: Tensor, inputs: tuple[Tensor | None, ...]) -> Tensor:
    if buffer is None:
        return fresh
    is_laid_out = buffer.is_contiguous() and buffer.data_ptr() % 16 == 0
    if (buffer.shape, buffer.dtype, buffer.device) != (fresh.shape, fresh.dtype, fresh.device) or not is_laid_out:
        raise ValueError(f"a destination must be contiguous and aligned, {fresh.dtype} {list(fresh.shape)}")
    if any(x is not None and x.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr() for x in inputs):
        raise ValueError("a destination must share no memory with an input")
    return buffer.detach()


@custom_op("decode_linear")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool, backend: str) -> Tensor:
    y = _allocate_linear(x, weight, bias, swiglu, backend)
    if y.numel():
        with running(backend, "decoding", x) as module:
            module.linear(x.reshape(-1, x.shape[-1]), weight, bias, swiglu, y.view(-1, y.shape[-1]))
    return y


@linear.register_fake
def _allocate_linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool, backend: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0] // (2 if swiglu else 1))


@custom_op("decode_delta_rule")
def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    a: Tensor,
    b: Tensor,
    A_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    conv_state: Tensor | None,
    conv_weight: Tensor | None,
    max_beta: float,
    backend: str,
) -> list[Tensor]:
    inputs = q, k, v, a, b, A_log, dt_bias, state, conv_state, conv_weight
    o, *states = _allocate_delta_rule(*inputs)
    if o.numel():
        states = [_destination(*pair, inputs) for pair in zip(_destinations.buffers, states, strict=True)]
        with running(backend, "decoding", q) as module:
            module.delta_rule(*inputs, max_beta, o, *states)
    return [o, *states]


@delta_rule.register_fake
def _allocate_delta_rule(*arguments: Any) -> list[Tensor]:
    v, state, conv_state = arguments[2], *arguments[7:9]
    return [
        v.new_empty(v.shape),
        v.new_empty(state.shape, dtype=torch.promote_types(v.dtype, torch.float32)),
        v.new_empty(0) if conv_state is None else conv_state.new_empty(conv_state.shape),
    ]


@custom_op("decode_attention")
def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, backend: str) -> Tensor:
    o = _allocate_attention(q)
    if o.numel():
        with running(backend, "decoding", q) as module:
            module.attention(q, k, v, lengths, o)
    return o


@attention.register_fake
def _allocate_attention(q: Tensor, *_: Any) -> Tensor:
    return q.new_empty(q.shape)


def _differentiate_by_reference(op: Any, definition: Callable[..., Any], *options: str) -> None:
    """Register the backward of an op whose arguments are the reference's tensors, its `options`, and a backend."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        count = len(inputs) - len(options) - 1
        ctx.save_for_backward(*inputs[:count])
        ctx.options = dict(zip(options, inputs[count:-1], strict=True))

    def differentiate(ctx: Any, upstream: Tensor | list[Tensor]) -> tuple[Tensor | None, ...]:
        saved = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
        inputs = [x.detach().requires_grad_() if is_wanted else x for x, is_wanted in saved]
        with torch.enable_grad():  # on contiguous tensors, since cuBLAS takes no stride beyond 32 bits
            outputs = definition(*(None if x is None else x.contiguous() for x in inputs), **ctx.options)
        pairs = [(outputs, upstream)] if isinstance(upstream, Tensor) else zip(outputs, upstream, strict=True)
        ys, dys = zip(*((y, dy.contiguous()) for y, dy in pairs if y is not None and y.requires_grad), strict=True)
        leaves = [x for x, is_wanted in zip(inputs, ctx.needs_input_grad, strict=False) if is_wanted]
        found = iter(torch.autograd.grad(ys, leaves, dys))
        return tuple(next(found) if is_wanted else None for is_wanted in ctx.needs_input_grad)

    op.register_autograd(differentiate, setup_context=save)


_differentiate_by_reference(linear, reference.decode_linear, "swiglu")
_differentiate_by_reference(delta_rule, reference.decode_delta_rule, "max_beta")
_differentiate_by_reference(attention, reference.decode_attention)
