"""One real call of an op, as a safetensors file that any machine can judge again."""

import inspect
import json
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from twinops._compat import tree_leaves
from twinops.errors import UsageError, require_version
from twinops.files import replacing
from twinops.ops import op_names
from twinops.outside import OUTSIDE, OutsideKernel
from twinops.parity.environment import is_our_own
from twinops.parity.judge.axes import Arguments, Cuts, apply_cuts
from twinops.parity.judge.cases import Case, OpSpec, describe, template_of, tensor_specs, tupled
from twinops.parity.judge.dialects import LIBRARIES
from twinops.parity.judge.foreign import ForeignKernel
from twinops.parity.judge.paging import with_paging
from twinops.parity.judge.probes import span_of, strided
from twinops.parity.judge.trial import Tensors, Trial, TrialOptions, judge, upstream_specs
from twinops.parity.judge.verdicts import Verdict
from twinops.parity.registry import find_spec
from twinops.reference._common import upcast

CAPTURE_FORMAT, CAPTURE_VERSION = "twinops-capture", 2
IN_THE_RUN, CANNOT_RUN = "in the run itself", "it cannot run here"
# A view whose strides span more than this many times its elements is read back contiguous.
_WIDEST_SPAN = 16
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Capture:
    op: str
    arguments: Arguments
    upstream: Tensors  # "d" + each output's name. One that is absent is drawn
    results: Tensors = field(default_factory=dict)  # the outputs and gradients that the run got, if they were kept
    facts: dict[str, Any] = field(default_factory=dict)  # layer, pass, step, environment and so on
    kernel: ForeignKernel | None = None  # if the model called it by itself. `arguments` then has its keywords too

    @property
    def spec(self) -> OpSpec:
        return find_spec(self.op) if self.kernel is None else self.kernel.spec

    @property
    def case(self) -> Case:
        return Case("the captured call", "", template_of(self.arguments, self.spec.ragged))

    def to(self, device: torch.device) -> "Capture":
        """Return a copy on `device` that keeps each tensor's strides."""

        def moved(values: dict[str, Any]) -> dict[str, Any]:
            return {
                name: _laid_out(x, x.stride(), device) if isinstance(x, Tensor) else x for name, x in values.items()
            }

        return replace(
            self, arguments=moved(self.arguments), upstream=moved(self.upstream), results=moved(self.results)
        )

    def with_upstream(self) -> "Capture":
        """Return the capture with drawn upstream gradients, as `judge` draws them, in place of absent ones."""
        if not (absent := upstream_specs(self.spec, self.case).keys() - self.upstream.keys()):
            return self
        drawn = self._drawn(self.to(_CPU).trial_options())
        upstream = self.upstream | {name: drawn[name] for name in absent}
        return replace(self, upstream=upstream, facts=self.facts | {"upstream": "drawn"})

    def redrawn(self) -> "Capture":
        """Return the call with its shapes, strides and options, on values that are drawn as for `twinops check`."""
        drawn = self._drawn(TrialOptions())
        arguments, upstream = (
            {name: _laid_out(drawn[name], x.stride(), _CPU) if name in drawn else x for name, x in values.items()}
            for values in (self.arguments, self.upstream)
        )
        return replace(self, arguments=arguments, upstream=upstream, results={}, facts=self.facts | {"values": "drawn"})

    def _drawn(self, options: TrialOptions) -> Tensors:
        return Trial(replace(self.spec, settle=None), self.case, self.spec.reference, _CPU, options).tensors

    def inputs_only(self) -> "Capture":
        return replace(self, results={})

    def cut(self, cuts: Cuts) -> "Capture":
        cut = apply_cuts(self.spec.axes, self.arguments | self.upstream, cuts)
        arguments, upstream = ({name: cut[name] for name in names} for names in (self.arguments, self.upstream))
        return replace(self, arguments=arguments, upstream=upstream, results={})

    def trial_options(self, *, strict: bool = True) -> TrialOptions:
        return TrialOptions(
            strict=strict and self.spec.strict,
            live=True,
            given={name: self.arguments[name] for name in tensor_specs(self.case.template)} | self.upstream,
        )

    def judge(self, function: Callable[..., Any], device: torch.device, *, strict: bool = True) -> Verdict:
        """Judge `function` on these inputs, and then the results that the run got."""
        if self.kernel is None:
            work = partial(self._judge, function, device, strict)
            return with_paging(work, device) if is_our_own(function) else work()
        try:
            verdict = self._judge(function, device, strict)
        except (ValueError, TypeError) as error:
            return Verdict(self.op, self.case.name, "", describe(self.case.template), "skipped", f"unjudged: {error}")
        if verdict.status != "skipped" and not verdict.symptom.startswith("raised "):
            return verdict
        # It ran in the model, so what it lacks here is a GPU, a library or a context. Its results can still be judged.
        then = self._judge(self._rounded_reference, device, strict)
        if then.status == "fail" and then.reason.startswith(IN_THE_RUN):
            return replace(then, notes=(f"{CANNOT_RUN}: {verdict.reason}",))
        return replace(verdict, status="skipped", reason=f"{CANNOT_RUN}: {verdict.reason}", symptom="")

    def _rounded_reference(self, **call: Any) -> list[Tensor]:
        wide = {name: upcast(x) if name in tensor_specs(self.case.template) else x for name, x in call.items()}
        outputs = tree_leaves(self.spec.reference(**wide))
        return [
            x.to(one.dtype) for x, one in zip(outputs, self.spec.outputs(self.case.template).values(), strict=False)
        ]

    def _judge(self, function: Callable[..., Any], device: torch.device, strict: bool) -> Verdict:
        here, is_served = self.to(device), type(function) is OutsideKernel  # judged as the gate judged it
        options = here.trial_options(strict=strict and not is_served)

        def as_in_the_run(trial: Trial) -> None:
            if all(trial.tensors[name] is x for name, x in options.given.items()):  # no near-tie was drawn again
                trial.require_right(here.results, IN_THE_RUN)

        return judge(self.spec, replace(self.case, probes=(as_in_the_run,)), function, device, options)

    def save(self, path: Path) -> None:
        whole = self.with_upstream()
        groups = {"argument": whole.arguments, "upstream": whole.upstream, "result": whole.results}
        tensors = {
            f"{group}.{name}": x for group, xs in groups.items() for name, x in xs.items() if isinstance(x, Tensor)
        }
        header = {
            "format": CAPTURE_FORMAT,
            # A reader of version 1 would take a kernel's own keywords for a damaged call.
            **({"version": 1} if self.kernel is None else {"version": 2, "kernel": self.kernel.source}),
            "op": self.op,
            "options": {name: x for name, x in self.arguments.items() if not isinstance(x, Tensor)},
            "strides": {key: x.stride() for key, x in tensors.items() if not x.is_contiguous()},
            "facts": whole.facts,
        }
        write_tensors(path, tensors, {"twinops": json.dumps(header)})

    @classmethod
    def load(cls, path: Path) -> "Capture":
        if not path.is_file():
            raise UsageError(
                f"{path} is a folder: give one capture in it" if path.is_dir() else f"{path} does not exist"
            )
        try:
            with safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {}).get("twinops", "{}"))
                _require_a_capture(path, header)
                if header["op"] not in op_names():
                    way_out = "give --impl a kernel whose module registers it"
                    raise UsageError(f"{path} is of the unknown op {header['op']!r}: {way_out}")
                groups: dict[str, Tensors] = {"argument": {}, "upstream": {}, "result": {}}
                for key in file.keys():  # noqa: SIM118
                    x, (group, _, name) = file.get_tensor(key), key.partition(".")
                    groups[group][name] = _laid_out(x, header["strides"].get(key, x.stride()), x.device)
            arguments = groups["argument"] | {name: tupled(value) for name, value in header["options"].items()}
            kernel = ForeignKernel(header["op"], str(header["kernel"])) if "kernel" in header else None
            signature = inspect.signature(find_spec(header["op"]).reference)
            ours = {name: x for name, x in arguments.items() if kernel is None or name in signature.parameters}
            arguments = signature.bind(**ours).arguments | arguments  # in the op's order
            capture = cls(header["op"], arguments, groups["upstream"], groups["result"], dict(header["facts"]), kernel)
            capture._require_whole()
        except UsageError:
            raise
        except (OSError, SafetensorError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
            cause = f"{type(error).__name__}: {error}"
            raise UsageError(f"{path} is damaged or cut short, or is no capture: {cause}") from error
        return capture

    def _require_whole(self) -> None:
        outputs, inputs = self.spec.outputs(self.case.template), tensor_specs(self.case.template)
        expected = outputs | {f"d{name}": slot for name, slot in (outputs | inputs).items()}
        for name, x in (self.upstream | self.results).items():
            if x.shape != expected[name].shape:
                raise ValueError(f"{name} has the shape {list(x.shape)}, which does not fit the call")


def fails_alone(verdict: Verdict) -> bool:
    """Return whether a capture's function failed here, and not only in the results that its run got."""
    return verdict.status == "fail" and not verdict.reason.startswith(IN_THE_RUN)


def how_to_replay(path: Path, backend: str) -> str:
    """Return the command that runs a saved capture on the backend that made it."""
    is_users = ":" in backend and backend not in LIBRARIES
    command = shlex.join(["twinops", "replay", str(path), *["--impl", backend] * is_users])
    unnamed = " --impl MODULE:FUNCTION, once an importable module defines the kernel and registers the op"
    return command + unnamed * (backend == OUTSIDE)


def _require_a_capture(path: Path, header: Any) -> None:
    if header.get("format") != CAPTURE_FORMAT:
        raise UsageError(f"{path} is a safetensors file, but not a capture: a run keeps those in its captures folder")
    require_version(path, header["version"], CAPTURE_VERSION)


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    stored = {key: x.detach().cpu().clone(memory_format=torch.contiguous_format) for key, x in tensors.items()}
    try:
        with replacing(path) as partial:
            save_file(stored, partial, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def _laid_out(x: Tensor, strides: tuple[int, ...], device: torch.device) -> Tensor:
    if not 0 < span_of(x.shape, strides) <= _WIDEST_SPAN * x.numel():
        return x.detach().to(device, copy=True).contiguous()
    return strided(x, strides, device)
