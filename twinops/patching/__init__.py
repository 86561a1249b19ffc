"""`twinops.patch`: certified fast ops in one instance of a transformers, fla or diffusers model."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from twinops.errors import UsageError, require_known
from twinops.models.video.attention import VideoAttention
from twinops.ops import OP_NAMES, Ops
from twinops.parity.gate.first_use import FirstUse
from twinops.patching import delta_rule, fla, loss, mlp, norms, packing, rotary, video
from twinops.patching.changes import Change, Unpatchable

__all__ = ["Patch", "patch"]

_ABSENT = object()
_MARK = "_twinops_patched"
_FORWARDS = "forward", "_old_forward"


class _Replaced(NamedTuple):
    """One attribute that a patch has set on a module."""

    module_name: str
    module: nn.Module
    key: str
    before: Any
    ours: Any


class Patch:
    """What `patch` did. `replaced` lists the modules that now use each op, and `left` says why others were skipped.

    As a context manager, it is undone on leaving.
    """

    def __init__(self, model: nn.Module, serving: FirstUse, changes: list[Change], left: dict[str, str]) -> None:
        self._kind, self._serving, self.left = type(model).__name__, serving, left
        self.replaced: dict[str, list[str]] = {}
        self._before: list[_Replaced] = []
        names = {module: name for name, module in model.named_modules()}
        for change in changes:
            for op in change.ops:
                self.replaced.setdefault(op, []).append(names[change.module])
            for key, value in {**change.attributes, _MARK: True}.items():
                before = vars(change.module).get(key, _ABSENT)
                self._before.append(_Replaced(names[change.module] or self._kind, change.module, key, before, value))
                vars(change.module)[key] = value

    def undo(self) -> None:
        """Restore the instance, and keep what other libraries have put into it since."""
        wrapped = []
        while self._before:
            name, module, key, before, ours = self._before.pop()
            # accelerate moves a forward behind its hook, and back when the hook is removed.
            places = _FORWARDS if key in _FORWARDS else (key,)
            place = next((one for one in places if vars(module).get(one) is ours), None)
            if place is None:
                wrapped += [name] * (key in _FORWARDS and "forward" in vars(module))
            elif before is not _ABSENT:
                vars(module)[place] = before
            elif place == "_old_forward":
                vars(module)[place] = type(module).forward.__get__(module)
            else:
                del vars(module)[place]
        if wrapped:
            why = "something else has wrapped its forward since, and may still call the patch"
            warnings.warn(f"undo {_reasons(dict.fromkeys(wrapped, why))[0].strip()}", stacklevel=2)

    def write_certificate(self, path: str | Path) -> None:
        """Write the verdicts on the calls so far."""
        self._serving.write(Path(path))

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        counts = ", ".join(f"{op} in {len(names)}" for op, names in self.replaced.items())
        return "\n".join([f"twinops patched {self._kind}, by modules: {counts}", *_reasons(self.left)])


def patch(
    model: nn.Module,
    *,
    ops: str = "fast",
    sparsity: float | None = None,
    tile: tuple[int, int, int] = (4, 4, 4),
    leave: Collection[str] = (),
    log: Callable[[str], None] | None = print,
    skip_logits: bool = False,
) -> Patch:
    """Put twinops' ops into this instance. Its classes, other instances and its state dict stay as they are.

    `ops` is as for `--ops`. `sparsity` turns on VSA in a Wan transformer. Ops in `leave` keep the model's own code.
    With `skip_logits`, a call with labels in training mode returns the loss and no logits.
    """
    if not isinstance(model, nn.Module):
        hint = ": for a pipeline, give its transformer or its vae" * hasattr(model, "components")
        raise UsageError(f"patch takes a torch.nn.Module, not a {type(model).__name__}{hint}")
    if not (log is None or callable(log)):
        raise UsageError(f"log must be a function such as print, or None, not {log!r}")
    if not isinstance(skip_logits, bool):
        raise UsageError(f"skip_logits must be True or False, not {skip_logits!r}")
    leave = [leave] if isinstance(leave, str) else leave
    if not isinstance(leave, Collection) or not all(isinstance(op, str) for op in leave):
        raise UsageError(f'leave must be names of ops, such as ["rotary"], not {leave!r}')
    for op in leave:
        require_known("op", op, OP_NAMES, "leave: ")
    if any(_MARK in vars(module) for module in model.modules()):
        raise UsageError(f"this {type(model).__name__} is patched already: undo that first")
    attention = VideoAttention() if sparsity is None else VideoAttention(kind="vsa", sparsity=sparsity, tile=tile)
    serving, changes, left = FirstUse(ops, log), list[Change](), {}
    finders: list[Callable[[nn.Module, Ops, Collection[str]], Iterator[Change]]] = [
        norms.changes,
        rotary.changes,
        delta_rule.changes,
        fla.changes,
        partial(video.changes, attention=attention),
        partial(mlp.changes, experts=mlp.listed_modules(model)),
        partial(loss.changes, skip_logits=skip_logits),
    ]
    for name, module in model.named_modules():
        for find in finders:
            try:
                changes += find(module, serving.ops, set(OP_NAMES) - set(leave))
            except Unpatchable as why:
                left[name or type(model).__name__] = str(why)
    for is_asked, op, purpose in (
        (attention.gated, "video_sparse_attention", "sparsity is for diffusers' Wan transformer"),
        (skip_logits, "linear_cross_entropy", "skip_logits is for a language model's loss"),
    ):
        if is_asked and not any(op in change.ops for change in changes):
            raise UsageError("\n".join([f"{purpose}, and {type(model).__name__} has none to patch", *_reasons(left)]))
    if not changes:
        known = "delta rules, Llama's RMSNorm, rotary and MLP, causal-LM losses, and diffusers' Wan and Hunyuan VAEs"
        raise UsageError(
            "\n".join([f"patch finds nothing to replace in {type(model).__name__}; it knows {known}", *_reasons(left)])
        )
    served = {change.module: change.ops for change in changes if change.ops}
    for name, stack, mixers in packing.find_stacks(model):
        try:
            changes.append(packing.keep_documents_apart(stack, mixers, served))
        except Unpatchable as why:
            left[name or type(model).__name__] = f"{why}, so packed documents are not looked for"
    done = Patch(model, serving, changes, left)
    if log is not None:
        log(str(done))
    return done


def _reasons(left: dict[str, str]) -> list[str]:
    names = defaultdict(list)
    for name, why in left.items():
        names[why].append(name)
    return [f"  left {its[0]}{f' and {len(its) - 1} more' * (len(its) > 1)}: {why}" for why, its in names.items()]
