"""Patch transformers' layers: the scan and convolution of Qwen3-Next and Qwen3.5, and Llama-style rotary."""

import inspect
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from twinops._compat import assert_async
from twinops.errors import UsageError
from twinops.models.video.attention import VideoAttention
from twinops.ops import Ops, rotary_tables
from twinops.patching.changes import Change, Declined, globals_read, rebound, with_forward

_MIXERS = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_ROTATE = "apply_rotary_pos_emb"
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


class _Kernel(NamedTuple):
    op: str
    global_name: str  # in transformers' module
    attribute: str  # on the layer, in older versions
    ours: Callable[..., Any]


def changes(module: nn.Module, ops: Ops, _attention: VideoAttention, wanted: Collection[str]) -> Iterator[Change]:
    if any(kind.__name__ in _MIXERS for kind in type(module).__mro__):
        yield from _mixer(module, ops, wanted)
    elif "rotary" in wanted and (own := globals_read(type(module).forward).get(_ROTATE)) is not None:
        _require_llama_rotary(own)
        yield with_forward(module, ["rotary"], rebound(type(module).forward, {_ROTATE: _rotation(ops)}))


def _mixer(module: Any, ops: Ops, wanted: Collection[str]) -> Iterator[Change]:
    if module.activation not in _ACTIVATIONS:
        raise Declined(f"its convolution's activation is {module.activation}")
    known = [
        _Kernel("gated_delta_rule", "torch_chunk_gated_delta_rule", "chunk_gated_delta_rule", _scan),
        _Kernel("gated_delta_rule", "torch_recurrent_gated_delta_rule", "recurrent_gated_delta_rule", _scan),
        _Kernel("causal_conv1d", "causal_conv1d_fn", "causal_conv1d_fn", _convolve),
        _Kernel("causal_conv1d_step", "causal_conv1d_update", "causal_conv1d_update", _convolve_step),
    ]
    if not (kernels := [kernel for kernel in known if kernel.op in wanted]):
        return
    served = list(dict.fromkeys(kernel.op for kernel in kernels))
    if all(kernel.attribute in vars(module) for kernel in kernels):
        yield Change(module, served, {kernel.attribute: partial(kernel.ours, ops) for kernel in kernels})
    elif globals_read(type(module).forward).keys() >= {kernel.global_name for kernel in kernels}:
        replacements = {kernel.global_name: partial(kernel.ours, ops) for kernel in kernels}
        yield with_forward(module, served, rebound(type(module).forward, replacements))
    else:
        raise Declined("this version of transformers calls its kernels in an unknown way")


def _scan(
    ops: Ops, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **given: Any
) -> tuple[Tensor, Tensor | None]:
    """Run the gated delta rule, dropping the model's other keywords, which transformers passes on."""
    known = "scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens"
    return ops.gated_delta_rule(q, k, v, g, beta, **{key: given[key] for key in known if key in given})


def _convolve(
    ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **given: Any
) -> Tensor:
    """Run the causal convolution on transformers' layout, [B, C, T]."""
    offsets = given.get("cu_seq_lens_q")
    if offsets is None and given.get("seq_idx") is not None:
        raise UsageError("packed sequences need cu_seq_lens_q beside seq_idx, or the scan would run across them")
    if offsets is not None:  # a cache puts earlier tokens in front, which the offsets know nothing of
        assert_async(offsets[-1] == x.shape[-1], "cu_seq_lens_q must cover the input: pass use_cache=False")
    return ops.causal_conv1d(x.mT, weight, bias, activation=_ACTIVATIONS[activation], cu_seqlens=offsets).mT


def _convolve_step(
    ops: Ops, x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    y, new_state = ops.causal_conv1d_step(x.mT, state, weight, bias, activation=_ACTIVATIONS[activation])
    state.copy_(new_state)  # the cache is written in place
    return y.mT


def _rotation(ops: Ops) -> Callable[..., tuple[Tensor, Tensor]]:
    tables_checked = False

    def rotate(
        q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, position_ids: Any = None, unsqueeze_dim: int = 1
    ) -> tuple[Tensor, Tensor]:
        nonlocal tables_checked
        half = cos.shape[-1] // 2
        # The comparison waits for the GPU, so it is done once.
        if not (tables_checked or torch.compiler.is_compiling()):
            tables_checked = sin[..., :half].equal(sin[..., half:])
            if not tables_checked:
                raise UsageError("this model's rotary tables are not Llama's: patch it with leave=[\"rotary\"]")
        if q.ndim != 4 or cos.ndim != 3:
            raise UsageError("this model's rotary shapes are not Llama's: patch it with leave=[\"rotary\"]")
        cos, sin, heads = cos[..., :half], sin[..., :half], unsqueeze_dim % 4
        q, k = (ops.rotary(x.transpose(heads, 2), cos, sin).transpose(heads, 2) for x in (q, k))
        return q, k

    return rotate


def _require_llama_rotary(rotate: Callable[..., Any]) -> None:
    """Decline unless `rotate` computes Llama's rotary. Some models of the same code pair other channels."""
    names = [name for name in inspect.signature(rotate).parameters if name != "position_ids"]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        q, k = torch.randn(2, 1, 3, 5, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        cos, sin = (table.repeat(1, 1, 2) for table in rotary_tables(torch.arange(5), 8))
        try:
            same = all(
                map(torch.allclose, rotate(q, k, cos, sin), _rotation(Ops())(q, k, cos, sin), (1e-4,) * 2, (1e-5,) * 2)
            )
        except Exception:
            same = False
    if names != ["q", "k", "cos", "sin", "unsqueeze_dim"] or not same:
        raise Declined("its rotary embedding is not Llama's")
