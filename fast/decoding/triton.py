"""The kernels of a decoding step. One build serves every batch, and no sum is split among programs.

    _decode_linear       y = x W^T + bias, or silu(x G^T + bias) * (x U^T + bias) for W = [G; U]

    _decode_delta_rule   q, k, v = silu(sum(window * taps)), and q and k get an L2 norm
                         S' = exp(-exp(A_log) softplus(a + dt_bias)) S
                         S  = S' + max_beta sigmoid(b) k (v - S'^T k)^T
                         o  = K^-1/2 S^T q

    _decode_attention    o = softmax(D^-1/2 q K^T) V over a row's first `length` keys, by an online softmax

A step is bound by launches and by memory latency, so each kernel issues its loads before it needs the first of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from twinops.fast.common.configs import for_device
from twinops.fast.common.kernels import load_tile, sigmoid, store_tile
from twinops.fast.common.launching import Kernel, aligned, aligned_or_none, as_rows, ceil_div, next_power_of_2
from twinops.fast.decoding.configs import TABLE, WIDE
from twinops.reference.gated_delta_rule import L2_NORM_EPS

_ROWS = 16  # the fewest that a tensor core takes
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + a @ b. fp32 stays off the tensor cores, whose truncation adds up over a long sum."""
    if tl.float32 == b.dtype:  # noqa: SIM108
        acc = tl.dot(a, b, acc, input_precision="ieee")
    else:
        acc = tl.dot(a.to(b.dtype), b, acc)
    return acc


@Kernel
@triton.jit(do_not_specialize=["rows"])
def _decode_linear(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    outputs: tl.tensor,
    SWIGLU: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    row_blocks = tl.cdiv(rows, ROWS)  # neighbouring programs share their weights, which are then read from memory once
    row, first = tl.program_id(0) % row_blocks * ROWS, tl.program_id(0) // row_blocks * BLOCK_N
    x += row.to(tl.int64) * x_stride
    gate_weight = weight + first.to(tl.int64) * D
    up_weight = weight + (first + outputs).to(tl.int64) * D
    acc, up = tl.zeros((ROWS, BLOCK_N), tl.float32), tl.zeros((ROWS, BLOCK_N), tl.float32)
    for start in range(0, D, BLOCK_D):
        inputs = load_tile(x + start, x_stride, rows - row, D - start, ROWS, BLOCK_D)
        tile = load_tile(gate_weight + start, D, outputs - first, D - start, BLOCK_N, BLOCK_D)
        acc = _dot(inputs, tl.trans(tile), acc)
        if SWIGLU:
            up_tile = load_tile(up_weight + start, D, outputs - first, D - start, BLOCK_N, BLOCK_D)
            up = _dot(inputs, tl.trans(up_tile), up)
    if bias is not None:
        acc += load_tile(bias + first, 0, 1, outputs - first, 1, BLOCK_N).to(tl.float32)
        if SWIGLU:
            up += load_tile(bias + outputs + first, 0, 1, outputs - first, 1, BLOCK_N).to(tl.float32)
    if SWIGLU:
        acc *= sigmoid(acc) * up
    store_tile(y + row.to(tl.int64) * outputs + first, outputs, rows - row, outputs - first, acc)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, swiglu: bool, y: Tensor) -> None:
    (rows, outputs), width, config = y.shape, x.shape[1], for_device(TABLE, x.device)
    x, tile = as_rows(x), config.swiglu if swiglu else config.wide if outputs >= WIDE else config.narrow
    columns = min(tile.columns // (4 if x.dtype == torch.float32 else 1), next_power_of_2(width, at_least=16))
    _decode_linear[(ceil_div(rows, _ROWS) * ceil_div(outputs, tile.rows),)](
        x=x, weight=aligned(weight), bias=aligned_or_none(bias), y=y, x_stride=x.stride(0), rows=rows, outputs=outputs,
        SWIGLU=swiglu, D=width, ROWS=_ROWS, BLOCK_N=tile.rows, BLOCK_D=columns, num_warps=tile.warps,
        num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _load_channels(
    x: tl.tensor,
    conv_state: tl.tensor,
    conv_weight: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    W: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return `count` channels of x as [BLOCK, 1], and their W - 1 earlier inputs and W taps as [BLOCK, BLOCK_W]."""
    if conv_weight is None:
        earlier, taps = tl.zeros((BLOCK, 1), tl.float32), tl.full((BLOCK, 1), 1.0, tl.float32)
    else:
        earlier = load_tile(conv_state + first * W + 1, W, count, W - 1, BLOCK, BLOCK_W)
        taps = load_tile(conv_weight + first * W, W, count, W, BLOCK, BLOCK_W)
    return load_tile(x, 1, count, 1, BLOCK, 1), earlier, taps


@triton.jit
def _convolve(x: tl.tensor, earlier: tl.tensor, taps: tl.tensor, W: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the activated channels, and the window of their last W inputs."""
    window = tl.where(tl.arange(0, taps.shape[1])[None, :] == W - 1, x.to(tl.float32), earlier.to(tl.float32))
    y = tl.sum(window * taps.to(tl.float32), 1)
    return y * sigmoid(y), window


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)). The quotient undoes the rounding of 1 + small, as log1p does."""
    small = tl.exp(-tl.abs(x))
    kept = (1.0 + small) - 1.0
    return tl.maximum(x, 0.0) + small * tl.where(kept == 0.0, 1.0, tl.log(1.0 + small) / tl.maximum(kept, 1e-30))


@Kernel
@triton.jit(do_not_specialize=["a_stride", "b_stride"], do_not_specialize_on_alignment=["a_in", "b_in"])
def _decode_delta_rule(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    a_in: tl.tensor,
    b_in: tl.tensor,
    A_log: tl.tensor,
    dt_bias: tl.tensor,
    state_in: tl.tensor,
    conv_state: tl.tensor,
    conv_weight: tl.tensor,
    o: tl.tensor,
    new_state: tl.tensor,
    new_conv_state: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    a_stride: tl.tensor,
    b_stride: tl.tensor,
    max_beta: tl.tensor,
    scale: tl.tensor,
    BY_CHANNEL: tl.constexpr,
    H: tl.constexpr,
    HV: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    W: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_W: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    pair, channel = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK_V
    row, head = pair // HV, (pair % HV).to(tl.int32)
    q_at, v_at = head // (HV // H) * K, head * V + channel
    k_first, v_first = H * K + q_at, 2 * H * K + v_at  # among the convolution's channels
    if conv_weight is not None:
        conv_state += row * ((2 * H * K + HV * V) * W)
        new_conv_state += row * ((2 * H * K + HV * V) * W)

    q_in, k_in, v_in = q_in + row * q_stride + q_at, k_in + row * k_stride + q_at, v_in + row * v_stride + v_at
    q_new, q_earlier, q_taps = _load_channels(q_in, conv_state, conv_weight, q_at, K, W, BLOCK_K, BLOCK_W)
    k_new, k_earlier, k_taps = _load_channels(k_in, conv_state, conv_weight, k_first, K, W, BLOCK_K, BLOCK_W)
    v_new, v_earlier, v_taps = _load_channels(v_in, conv_state, conv_weight, v_first, V - channel, W, BLOCK_V, BLOCK_W)
    if BY_CHANNEL:
        a = load_tile(a_in + row * a_stride + head * K, 1, K, 1, BLOCK_K, 1).to(tl.float32)
        a += load_tile(dt_bias + head * K, 1, K, 1, BLOCK_K, 1).to(tl.float32)
    else:
        a = tl.load(a_in + row * a_stride + head).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    log_rate, b = tl.load(A_log + head).to(tl.float32), tl.load(b_in + row * b_stride + head).to(tl.float32)
    # As the last load, it keeps its layout. As the first, Triton moves it into that of the windows.
    state = load_tile(state_in + pair * (K * V) + channel, V, K, V - channel, BLOCK_K, BLOCK_V).to(tl.float32)

    q, q_window = _convolve(q_new, q_earlier, q_taps, W)
    k, k_window = _convolve(k_new, k_earlier, k_taps, W)
    v, v_window = _convolve(v_new, v_earlier, v_taps, W)
    q *= scale * tl.rsqrt(tl.sum(q * q) + _L2_NORM_EPS)
    k *= tl.rsqrt(tl.sum(k * k) + _L2_NORM_EPS)
    state *= tl.exp(-tl.exp(log_rate) * _softplus(a))
    error = v - tl.sum(state * k[:, None], 0)
    state += k[:, None] * (max_beta * sigmoid(b) * error)[None, :]
    store_tile(new_state + pair * (K * V) + channel, V, K, V - channel, state)
    store_tile(o + pair * V + channel, 0, 1, V - channel, tl.sum(state * q[:, None], 0, keep_dims=True))
    if conv_weight is not None:
        store_tile(new_conv_state + v_first * W, W, V - channel, W, v_window)
        if (channel == 0) & (head % (HV // H) == 0):  # one of the programs that share this q and k
            store_tile(new_conv_state + q_at * W, W, K, W, q_window)
            store_tile(new_conv_state + k_first * W, W, K, W, k_window)


def _with_dense_rows(x: Tensor) -> Tensor:
    """Return x [B, ...] with each row contiguous. Unlike `as_rows`, it copies no narrow slice of a projection."""
    return x if x[0].is_contiguous() else x.contiguous()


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
    o: Tensor,
    new_state: Tensor,
    new_conv_state: Tensor,
) -> None:
    (batch, heads, key_size, value_size), key_heads = state.shape, q.shape[1]
    q, k, v = (as_rows(x, 2) for x in (q, k, v))
    a, b = _with_dense_rows(a), _with_dense_rows(b)
    tile, taps = for_device(TABLE, q.device).state, 1 if conv_weight is None else conv_weight.shape[1]
    block_k = next_power_of_2(key_size, at_least=16)
    block_v = min(tile.rows * tile.columns // block_k, next_power_of_2(value_size, at_least=16))
    # Lanes hold copies of a sum, and store them to one address of shared memory. Fused, each lane would leave its own
    # product unrounded, and the copies would differ in the last bit.
    _decode_delta_rule[(batch * heads * ceil_div(value_size, block_v),)](
        q_in=q, k_in=k, v_in=v, a_in=a, b_in=b, A_log=aligned_or_none(A_log), dt_bias=aligned_or_none(dt_bias),
        state_in=aligned_or_none(state), conv_state=aligned_or_none(conv_state),
        conv_weight=aligned_or_none(conv_weight), o=o, new_state=new_state,
        new_conv_state=None if conv_state is None else new_conv_state, q_stride=q.stride(0), k_stride=k.stride(0),
        v_stride=v.stride(0), a_stride=a.stride(0), b_stride=b.stride(0), max_beta=float(max_beta),
        scale=key_size**-0.5, BY_CHANNEL=a.ndim == 3, H=key_heads, HV=heads, K=key_size, V=value_size, W=taps,
        BLOCK_K=block_k, BLOCK_V=block_v, BLOCK_W=next_power_of_2(taps), num_warps=tile.warps, enable_fp_fusion=False,
    )  # fmt: skip


@Kernel
@triton.jit(do_not_specialize=["capacity"])
def _decode_attention(
    q_in: tl.tensor,
    k_in: tl.tensor,
    v_in: tl.tensor,
    lengths: tl.tensor,
    o: tl.tensor,
    capacity: tl.tensor,
    scale: tl.tensor,
    HK: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Write o by online softmax over the cache. One program takes up to ROWS of the heads that share a key head."""
    pair, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * ROWS
    row, key_head = pair // HK, pair % HK
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), capacity).to(tl.int32)
    q = load_tile(q_in + (pair * GROUP + first) * D, D, GROUP - first, D, ROWS, BLOCK_D)
    row_max, total = tl.full((ROWS,), float("-inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    acc = tl.zeros((ROWS, BLOCK_D), tl.float32)
    for start in range(0, length, KEYS):
        at = ((row * capacity + start) * HK + key_head) * D
        k = load_tile(k_in + at, HK * D, length - start, D, KEYS, BLOCK_D)
        v = load_tile(v_in + at, HK * D, length - start, D, KEYS, BLOCK_D)
        scores = _dot(q, tl.trans(k), tl.zeros((ROWS, KEYS), tl.float32))
        scores = tl.where(tl.arange(0, KEYS)[None, :] < length - start, scores, float("-inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        weights, rescale = tl.exp((scores - new_max[:, None]) * scale), tl.exp((row_max - new_max) * scale)
        total = total * rescale + tl.sum(weights, 1)
        acc = _dot(weights, v, acc * rescale[:, None])
        row_max = new_max
    store_tile(o + (pair * GROUP + first) * D, D, GROUP - first, D, acc / tl.where(total == 0, 1.0, total)[:, None])


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, o: Tensor) -> None:
    (batch, capacity, key_heads, size), tile = k.shape, for_device(TABLE, q.device).keys
    group, block_d = q.shape[1] // key_heads, next_power_of_2(size, at_least=16)
    keys = min(tile.rows, tile.rows * tile.columns // block_d // (4 if q.dtype == torch.float32 else 1))
    _decode_attention[batch * key_heads, ceil_div(group, _ROWS)](
        q_in=aligned(q), k_in=aligned(k), v_in=aligned(v), lengths=aligned(lengths), o=o, capacity=capacity,
        scale=size**-0.5, HK=key_heads, GROUP=group, D=size, ROWS=_ROWS, KEYS=max(keys, 16), BLOCK_D=block_d,
        num_warps=tile.warps, num_stages=tile.stages if keys >= 16 else 1,
    )  # fmt: skip
