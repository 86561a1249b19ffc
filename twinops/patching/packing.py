"""Keep packed documents apart in a model with delta-rule layers, however the caller marked them.

Each kind of layer in transformers reads a mark of its own, and runs across documents without it: attention reads
`position_ids` (and only with no mask and no cache), the scan `cu_seq_lens_q`, and a convolution `seq_idx`. So the
documents are read from any mark once, where the call enters the stack of layers, and all marks are passed on.
"""

import dis
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from twinops._compat import assert_async
from twinops.errors import UsageError
from twinops.patching.changes import Change, globals_read, with_forward
from twinops.patching.delta_rule import is_mixer, is_served
from twinops.patching.fla import is_from_fla
from twinops.patching.marks import OFFSETS, Marks, agreed_starts


def find_stacks(model: nn.Module) -> Iterator[tuple[str, nn.Module, dict[str, nn.Module]]]:
    """Yield each innermost module that takes tokens and their positions, with its name and its delta-rule layers."""
    modules = dict(model.named_modules())
    unclaimed = {name: module for name, module in modules.items() if is_mixer(module)}
    for name, module in reversed(modules.items()):
        inside = [one for one in unclaimed if not name or one.startswith(f"{name}.")]
        names = inspect.signature(forward := type(module).forward).parameters if inside else {}
        if "inputs_embeds" in names and ("position_ids" in names or is_from_fla(forward)):
            yield name, module, {one: unclaimed.pop(one) for one in inside}


def keep_documents_apart(
    stack: nn.Module, mixers: Mapping[str, nn.Module], served: Mapping[nn.Module, Collection[str]]
) -> Change:
    """Return a change that completes the marks of a packed call, or refuses it if some layer would ignore them."""
    own = type(stack).forward
    names = list(inspect.signature(own).parameters)[1:]
    if is_from_fla(own):
        return with_forward(stack, [], _with_offsets(own, names))
    needs = {_mark_needed(mixer, served.get(mixer, ())): name for name, mixer in reversed(list(mixers.items()))}
    for name, layer in _other_convolutions(stack, mixers.values()):
        if "causal_conv1d" not in served.get(layer, ()):
            needs["seq_idx" if _passes_keywords_on(layer) else None] = name
    masks = {name for name in globals_read(own) if name.startswith("create_") and name.endswith("_mask")}
    in_one_row = "create_compression_mask" in masks  # the attention of Qwen4 and GLM
    if masks == {"create_recurrent_attention_mask"}:  # GLM's attention knows only padding in transformers 5.17
        needs[None] = type(stack).__name__

    @wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False)) | kwargs
        return own(self, **_with_all_marks(self, call, needs, in_one_row=in_one_row))

    return with_forward(stack, [], forward)


def _with_offsets(own: Any, names: list[str]) -> Any:
    """Return the forward of one of fla's models, whose layers all read `cu_seqlens` and no other mark."""

    @wraps(own)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        call = dict(zip(names, args, strict=False)) | kwargs
        if call.get("cu_seqlens") is None:  # with it, fla keeps a cached state for each document
            call = _with_all_marks(self, call, {}, in_one_row=True)
            call |= {"cu_seqlens": call["cu_seq_lens_q"]} if call.get("seq_idx") is not None else {}
        return own(self, **call)

    return forward


def _other_convolutions(stack: nn.Module, mixers: Iterable[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the layers that convolve over tokens and are no part of a mixer, such as Qwen4's n-gram layer."""
    inside = {one for mixer in mixers for one in mixer.modules()}
    for name, layer in stack.named_modules():
        convolves = any(isinstance(one, nn.Conv1d) and one.kernel_size != (1,) for one in layer.children())
        if convolves and layer not in inside:
            yield name or type(stack).__name__, layer


def _passes_keywords_on(layer: nn.Module) -> bool:
    """Return whether the layer's forward has a call like `f(x, **kwargs)`."""
    return any(one.opname == "DICT_MERGE" for one in dis.get_instructions(inspect.unwrap(type(layer).forward)))


def _mark_needed(mixer: nn.Module, served: Collection[str]) -> str | None:
    """Return the keyword that a layer's own scan needs from the caller: "" for none, and None if none reaches it."""
    code = inspect.unwrap(type(mixer).forward).__code__
    if not (_passes_keywords_on(mixer) or "cu_seq_lens_q" in code.co_consts):
        return None
    if is_served(served):
        return ""
    return "cu_seq_lens_q" if "cu_seq_lens_q" in code.co_consts else "cu_seqlens"


def _with_all_marks(
    stack: Any, call: dict[str, Any], needs: Mapping[str | None, str], *, in_one_row: bool
) -> dict[str, Any]:
    tokens = call["input_ids"] if call.get("input_ids") is not None else call.get("inputs_embeds")
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.shape[1] < 2:
        return call
    read = Marks(stack, call, tokens)
    rows, real, cache, marks = len(tokens), read.real, read.cache, read.starts
    offsets = next((call[key] for key in OFFSETS if key in marks), None)
    if "cu_seqlens" not in needs:  # the layers pass that keyword themselves
        call.pop("cu_seqlens", None)
    if torch.compiler.is_compiling():  # which cannot branch on a tensor, nor find the offsets
        if offsets is None:
            for starts in marks.values():
                assert_async(~starts.any(), "under torch.compile, packed documents need cu_seq_lens_q")
            return call | {"seq_idx": None} if "seq_idx" in call else call
    elif not (marks := {name: starts for name, starts in marks.items() if starts.any()}):
        if offsets is not None and cache is not None and cache.get_seq_length():
            _refuse_what_would_leak(call, needs, ["cu_seq_lens_q"], has_cache=True)
        return {key: value for key, value in call.items() if key != "seq_idx"}
    starts = agreed_starts(marks)
    _refuse_what_would_leak(call, needs, marks, has_cache=cache is not None)
    if in_one_row and rows > 1:
        raise UsageError(f"{type(stack).__name__} takes packed documents in one row, and not in {rows}")
    if not torch.compiler.is_compiling():
        _refuse_gaps(call.get("position_ids"), real, within=read.follows & ~starts)

    # A stretch of padding becomes a document, since attention ignores the positions where it has a mask.
    starts = pad(starts | (real[:, 1:] != real[:, :-1]), (1, 0), value=True)
    documents = (starts.cumsum(1) - 1).int()
    if not torch.compiler.is_compiling():
        offsets = pad(starts.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
        vars(documents)["offsets"] = offsets  # for a convolution that is given seq_idx alone, as in transformers 5.12
        longest = int(offsets.diff().max())
        call |= {"max_length_q": longest, "max_length_k": longest}
    if "cu_seqlens" in call:
        call["cu_seqlens"] = offsets
    mask = call.get("attention_mask")
    return call | {
        "attention_mask": None if getattr(mask, "ndim", None) == 2 else mask,
        "position_ids": _positions(call.get("position_ids"), starts),
        "seq_idx": documents,
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "use_cache": False,
    }


def _refuse_what_would_leak(
    call: Mapping[str, Any], needs: Mapping[str | None, str], marks: Collection[str], *, has_cache: bool
) -> None:
    packed = (
        f"{' and '.join(marks)} mark packed documents" if len(marks) > 1 else f"{min(marks)} marks packed documents"
    )
    if has_cache or call.get("use_cache"):
        raise UsageError(f"{packed}, and a cache would join them: pass use_cache=False, or give each its own row")
    mask = call.get("attention_mask")
    if mask is not None and getattr(mask, "ndim", None) != 2 and "attention_mask" not in marks:
        raise UsageError(f"{packed}, and attention_mask does not keep them apart: leave it out")
    for need, layer in needs.items():
        if need is None:
            raise UsageError(f"{packed}, and this version of {layer} takes no offsets: upgrade transformers")
        if need and call.get(need) is None:
            raise UsageError(
                f"{packed}, and {layer} keeps a kernel of its own, which would run across them: "
                f"give each its own row, or install {'causal-conv1d' if need == 'seq_idx' else 'fla'} and pass {need}"
            )


def _refuse_gaps(positions: Tensor | None, real: Tensor, within: Tensor) -> None:
    """Refuse what attention would take for the end of a document, at the tokens that are flagged as `within` one."""
    if (within & ~real[:, :-1]).any():
        raise UsageError("attention_mask has padding inside a packed document: move it to the document's end")
    if positions is None or (positions.ndim == 3 and len(positions) > 1):  # those of images are passed on as they are
        return
    if (within & (positions.reshape(-1, real.shape[1]).diff().to(real.device) != 1)).any():
        raise UsageError("position_ids skip or repeat inside a packed document: give each document its own row")


def _positions(given: Tensor | None, starts: Tensor) -> Tensor:
    """Return positions that restart at `starts`, which is how attention finds the documents."""
    index = torch.arange(starts.shape[1], device=starts.device)
    counted = index - (index * starts).cummax(1).values
    if given is None:
        return counted
    if given.ndim == 3 and len(given) > 1:
        return torch.cat([counted[None].to(given), given[-3:].expand(-1, len(starts), -1)])
    given = given.reshape(-1, starts.shape[1]).to(starts.device)
    return torch.where(((given.diff() != 1) == starts[:, 1:]).all(1, keepdim=True), given, counted)
