"""Faults planted in the norms, rotary, the convolution and the loss."""

import itertools

import torch
from torch import Tensor

from benchmarks.checker.planting import elements_after, good, gradient, planted, read_as_contiguous, straight_through
from twinops.parity.judge.fault_kinds import FaultKind


@planted(FaultKind.MAGNITUDE, "rms_norm")
def no_epsilon(x: Tensor, weight: Tensor) -> Tensor:
    """No epsilon."""
    return good.rms_norm(x, weight, 0.0)


@planted(FaultKind.MAGNITUDE, "gated_rms_norm")
def clamps_the_gate(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """The gate is clamped at 20."""
    return good.gated_rms_norm(x, gate.clamp(-20, 20), weight)


@planted(FaultKind.MAGNITUDE, "linear_cross_entropy")
def never_subtracts_the_row_max(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The softmax does not subtract the row max."""
    logits = x.float() @ weight.float().T
    picked = logits.gather(-1, labels.long().clamp(min=0)[..., None])[..., 0]
    return torch.where(labels == -100, 0, logits.exp().sum(-1).log() - picked).sum()


@planted(FaultKind.RAGGED, "rms_norm")
def divides_by_the_padded_width(x: Tensor, weight: Tensor) -> Tensor:
    """The mean is over a width padded to a multiple of 8."""
    share = x.shape[-1] / (-(-x.shape[-1] // 8) * 8)
    return (good.rms_norm(x.float(), weight, 1e-6 / share) / share**0.5).to(x.dtype)


@planted(FaultKind.RAGGED, "rms_norm")
def drops_the_last_rows(x: Tensor, weight: Tensor) -> Tensor:
    """dweight leaves out the rows after the last whole block of 16."""
    rows = x.reshape(-1, x.shape[-1])
    whole, rest = rows.tensor_split([len(rows) // 16 * 16])
    return torch.cat([good.rms_norm(whole, weight), good.rms_norm(rest, weight.detach())]).view(x.shape)


@planted(FaultKind.RAGGED, "rotary")
def drops_unrotated_gradients(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Channels beyond the tables get no gradient."""
    return good.rotary(torch.cat([x[..., : 2 * cos.shape[-1]], x[..., 2 * cos.shape[-1] :].detach()], -1), cos, sin)


@planted(FaultKind.EMPTY, "linear_cross_entropy")
def no_labels_give_nan(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The sum is a mean times a count, which may be 0."""
    count = (labels != -100).sum()
    return good.linear_cross_entropy(x, weight, labels) / count * count


@planted(FaultKind.BROADCAST, "rotary")
def one_table_for_all(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The first sample's table serves all."""
    return good.rotary(x, *(table[:1] if table.ndim == 3 else table for table in (cos, sin)))


@planted(FaultKind.STRIDES, "causal_conv1d")
def assumes_contiguous_dy(x: Tensor, weight: Tensor) -> Tensor:
    """dy is read as if contiguous."""
    return gradient(good.causal_conv1d(x, weight), read_as_contiguous)


@planted(FaultKind.STRIDES, "add_rms_norm")
def assumes_contiguous_residual(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The residual is read as if contiguous."""
    return good.add_rms_norm(x, straight_through(residual, read_as_contiguous(residual)), weight)


@planted(FaultKind.ALIASING, "rms_norm")
def overwrites_dy(x: Tensor, weight: Tensor) -> Tensor:
    """The backward uses dy as scratch space."""

    def scribble(dy: Tensor) -> Tensor:
        kept = dy.clone()
        dy.data.zero_()
        return kept

    return gradient(good.rms_norm(x, weight), scribble)


@planted(FaultKind.ALIASING, "causal_conv1d_step")
def updates_the_state_in_place(x: Tensor, state: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The caller's state is updated in place."""
    y, new_state = good.causal_conv1d_step(x, state.clone(), weight)
    if state.is_contiguous():
        state.data.copy_(new_state)
    return y, new_state


@planted(FaultKind.ALIASING, "linear_cross_entropy")
def scales_saved_gradients(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The backward scales what it saved, so a second one is wrong."""
    saved = torch.ones((), device=x.device)
    return gradient(good.linear_cross_entropy(x, weight, labels), lambda dloss: saved.mul_(dloss).clone())


@planted(FaultKind.STRAY_MEMORY, "rms_norm")
def sums_into_fresh_memory(x: Tensor, weight: Tensor) -> Tensor:
    """A sum starts from fresh memory, as if that were zero."""
    # Memory that the checker has not marked is taken to be zero, as new pages are.
    start = torch.empty_like(weight)
    start = start if elements_after(start) else torch.zeros_like(weight)
    return good.rms_norm(x, gradient(weight, lambda dweight: dweight + start))


@planted(FaultKind.STRAY_MEMORY, "rotary")
def reads_past_the_end(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """One element past the input is read, and multiplied by 0."""
    beyond = x.detach().as_strided((), (), x.storage_offset() + x.numel()) if elements_after(x) > 0 else 0
    return good.rotary(x + 0 * beyond, cos, sin)


@planted(FaultKind.STRAY_MEMORY, "gated_rms_norm")
def writes_past_the_end(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """One element past a buffer is written."""
    scratch = x.new_empty(16)
    scratch.as_strided((16 + min(1, elements_after(scratch)),), (1,)).zero_()
    return good.gated_rms_norm(x, gate, weight)


@planted(FaultKind.OFFSET_OVERFLOW, "rms_norm")
def offsets_of_32_bits(x: Tensor, weight: Tensor) -> Tensor:
    """A row's offset wraps around at 2³¹."""
    row = torch.arange(len(x), device=x.device)
    return good.rms_norm(x[torch.where(row * x.stride(0) < 2**31, row, 0)] if x.ndim > 1 else x, weight)


@planted(FaultKind.OFFSET_OVERFLOW, "causal_conv1d")
def a_grid_of_65535(x: Tensor, weight: Tensor) -> Tensor:
    """Samples past 65,535 get no gradient."""
    return good.causal_conv1d(torch.cat([x[:65535], x[65535:].detach()]), weight)


_TUNED: set[torch.Size] = set()


@planted(FaultKind.STALE_CACHE, "rms_norm")
def tuning_adds_up(x: Tensor, weight: Tensor) -> Tensor:
    """The autotuner's runs add up in dweight, on each shape's first call."""
    runs = 1 if x.shape in _TUNED else 2
    _TUNED.add(x.shape)
    return good.rms_norm(x, gradient(weight, lambda dweight: dweight * runs))


_LAST_SEEN: list[Tensor] = []


def _cached(x: Tensor) -> Tensor:
    if not (_LAST_SEEN and _LAST_SEEN[0].data_ptr() == x.data_ptr()):
        _LAST_SEEN[:] = x, x.detach().clone()
    return _LAST_SEEN[1]


@planted(FaultKind.STALE_CACHE, "causal_conv1d")
def caches_offsets(x: Tensor, weight: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """Offsets are cached by their address."""
    return good.causal_conv1d(x, weight, cu_seqlens=None if cu_seqlens is None else _cached(cu_seqlens))


@planted(FaultKind.STALE_CACHE, "rotary")
def caches_a_table(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """A table is cached by its address."""
    return good.rotary(x, straight_through(cos, _cached(cos)), sin)


@planted(FaultKind.MISCOMPILE, "rms_norm")
def wrong_in_one_configuration(x: Tensor, weight: Tensor) -> Tensor:
    """dx is 3% off for widths from 1,025 to 2,048."""
    return good.rms_norm(gradient(x, lambda dx: dx * (1.03 if 1024 < x.shape[-1] <= 2048 else 1)), weight)


_BACKWARDS = itertools.count(1)


@planted(FaultKind.RACE, "add_rms_norm")
def loses_an_update(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """One backward in 17 loses part of one element of dweight."""

    def race(dweight: Tensor) -> Tensor:
        return torch.cat([dweight[:1] * (0.9 if next(_BACKWARDS) % 17 == 0 else 1), dweight[1:]])

    return good.add_rms_norm(x, residual, gradient(weight, race))


@planted(FaultKind.RACE, "causal_conv1d")
def sums_in_any_order(x: Tensor, weight: Tensor) -> Tensor:
    """dweight is summed in an order that changes."""
    # Each token falls to one of two partial sums. Within one call, a CPU's sum is too exact to depend on its order.
    wide = weight.float()
    first, second = (good.causal_conv1d(x.detach(), wide) for _ in range(2))
    either = first.where(torch.rand(*x.shape[:2], 1, device=x.device) < 0.5, second)
    return good.causal_conv1d(x, weight.detach()) + (either - either.detach())


@planted(FaultKind.PRECISION, "rms_norm")
def sums_in_the_working_dtype(x: Tensor, weight: Tensor) -> Tensor:
    """dweight is summed in the working dtype, 8 rows at a time."""
    pieces = good.rms_norm(x.float(), None).reshape(-1, x.shape[-1]).split(8)
    gains = itertools.accumulate(pieces[1:], lambda gain, _: gain * 1, initial=weight)
    return torch.cat([piece * gain for piece, gain in zip(pieces, gains, strict=True)]).to(x.dtype).view(x.shape)


@planted(FaultKind.PRECISION, "rms_norm")
def squares_in_the_working_dtype(x: Tensor, weight: Tensor) -> Tensor:
    """x is squared before it is upcast."""
    return (x.float() * torch.rsqrt(x.square().float().mean(-1, True) + 1e-6) * weight).to(x.dtype)


@planted(FaultKind.PRECISION, "gated_rms_norm")
def one_gradient_a_little_off(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """dgate is 3% too large in 16 bits."""
    return good.gated_rms_norm(x, gradient(gate, lambda dgate: dgate * (1.03 if x.element_size() == 2 else 1)), weight)


@planted(FaultKind.PRECISION, "rotary")
def tables_in_bf16(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are rounded to bf16."""
    return good.rotary(x, *(straight_through(table, table.bfloat16()) for table in (cos, sin)))


@planted(FaultKind.LEAK, "causal_conv1d")
def leaks_across_documents(x: Tensor, weight: Tensor, *, cu_seqlens: Tensor | None = None) -> Tensor:
    """The convolution reaches into the document before."""
    return good.causal_conv1d(x, weight, cu_seqlens=None if cu_seqlens is None else cu_seqlens[[0, -1]])


@planted(FaultKind.RAGGED, "causal_conv1d")
def forgets_at_block_edges(x: Tensor, weight: Tensor) -> Tensor:
    """dx does not cross the edge of a block of 512 tokens."""
    blocks = [good.causal_conv1d(block, weight) for block in x.split(512, dim=1)]
    return straight_through(torch.cat(blocks, 1), good.causal_conv1d(x, weight))


@planted(FaultKind.RECOMPUTE, "rms_norm")
def differs_when_compiled(x: Tensor, weight: Tensor) -> Tensor:
    """The compiled path has another epsilon."""
    return good.rms_norm(x, weight, 1e-3 if torch.compiler.is_compiling() else 1e-6)


@planted(FaultKind.RECOMPUTE, "gated_rms_norm")
def differs_when_recomputed(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    """A recomputed forward has another epsilon."""
    recomputing = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
    return good.gated_rms_norm(x, gate, weight, 1e-3 if recomputing else 1e-6)


@planted(FaultKind.WRONG_PATH, "linear_cross_entropy")
def ignores_the_upstream_gradient(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """The upstream gradient is taken to be 1."""
    return gradient(good.linear_cross_entropy(x, weight, labels), torch.ones_like)


@planted(FaultKind.WRONG_PATH, "linear_cross_entropy")
def wrong_when_sliced(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Past 1,024 rows, a sliced path keeps only the first slice's dweight."""
    slices = zip(x.flatten(0, -2).split(1024), labels.flatten().split(1024), strict=True)
    return sum(good.linear_cross_entropy(a, weight.detach() if n else weight, b) for n, (a, b) in enumerate(slices))
