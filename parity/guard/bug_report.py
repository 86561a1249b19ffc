"""A capture as a bug report: a page to paste, and a script that shows the fault without twinops."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import torch
from jinja2 import Environment, StrictUndefined
from torch import Tensor

from twinops.fast.backends import COMPILED, UNCOMPILED
from twinops.files import write_atomically
from twinops.outside import OutsideKernel, is_outside
from twinops.parity.guard.capture import Capture, fails_alone, write_tensors
from twinops.parity.judge.axes import Arguments, Axis, Cuts, shrink
from twinops.parity.judge.cases import describe
from twinops.parity.judge.foreign import ForeignKernel, autocast_dtype
from twinops.parity.judge.tolerance import BLOCK
from twinops.parity.judge.trial import Trial, default_autograd
from twinops.parity.judge.verdicts import Verdict
from twinops.terminal import printable

_SECONDS_TO_SHRINK = 10.0
# Other sizes would make a kernel compile and tune anew, or could crash it, and the run is waiting.
_CUT_IN_A_RUN = ("batch", "rows", "tokens", "queries")
_FACTS = ("device", "driver", "cuda", "rocm", "torch", "triton", "twinops")
_CPU = torch.device("cpu")


def write_bug_report(path: Path, capture: Capture, function: Callable[..., Any], device: torch.device) -> Path:
    """Shrink a run's capture briefly, write its report beside `path`, and return the report's folder."""
    capture = capture.with_upstream()
    environment, verdict = capture.facts.get("environment", {}), capture.judge(function, device)

    def leading_axes(arguments: Arguments) -> dict[str, Axis]:
        return {name: axis for name, axis in capture.spec.axes(arguments).items() if name in _CUT_IN_A_RUN}

    def fails(cuts: Cuts) -> bool:
        return capture.cut(cuts).judge(function, device).symptom == verdict.symptom

    small, backend = capture, environment.get("backend", "")
    can_shrink = fails_alone(verdict) and backend != COMPILED
    if can_shrink and (cuts := shrink(leading_axes, capture.arguments | capture.upstream, fails, _SECONDS_TO_SHRINK)):
        small = capture.cut(cuts)
        verdict = small.judge(function, device)
    return BugReport(capture, small, verdict, function, backend, device, environment).write(path)


class _Code(NamedTuple):
    """An expression, among values that go into the script by their repr."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True)
class BugReport:
    whole: Capture
    small: Capture
    verdict: Verdict  # on the small call
    function: Callable[..., Any]
    backend: str
    device: torch.device
    environment: dict[str, str]

    def write(self, beside: Path) -> Path:
        """Write report.md, reproduce.py and call.safetensors into a folder named after a capture, and return it."""
        (folder := beside.with_name(f"{beside.stem}-report")).mkdir(exist_ok=True)
        small = self.small.to(_CPU)
        given = {name: x for name, x in (small.arguments | small.upstream).items() if isinstance(x, Tensor)}
        # Each tensor's whole buffer is stored, so that the script can give it its strides again.
        stored = {name: x.as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,)) for name, x in given.items()}
        write_tensors(folder / "call.safetensors", stored | self._expectations())
        write_atomically(folder / "reproduce.py", script := self._script(given))
        write_atomically(folder / "report.md", self._page(script))
        return folder

    @property
    def _source(self) -> str:
        if is_outside(self.backend):
            return self.backend
        bundle = f"{self.backend}." * (self.backend in (COMPILED, UNCOMPILED))
        return f"twinops.fast:{bundle}{self.whole.op}"

    def _expectations(self) -> dict[str, Tensor]:
        """Return each result's fp64 truth in fp32, and the error that it may have in all and in each block."""
        here = self.small.to(self.device)
        options = here.trial_options(strict=not is_outside(self.backend))
        with default_autograd(self.device):
            trial = Trial(here.spec, here.case, self.function, self.device, options)
            trial.compute_truth()
        expected = {f"expected.{name}": x.float() for name, x in trial.truth.items()}
        return expected | {f"allowed.{name}": limits for name, limits in trial.limits().items()}

    def _script(self, tensors: dict[str, Tensor]) -> str:
        call, function = self.small.arguments, self.function
        plain = function.function if isinstance(function, OutsideKernel) else function
        kernel = function if isinstance(function, ForeignKernel) else ForeignKernel.of(self.whole.op, plain, "")
        swaps = {name: f".transpose{dims}" for name, dims in kernel.swaps(call).items()}
        if isinstance(function, OutsideKernel):  # which passes on only what the function takes
            call = {name: x for name, x in call.items() if name in kernel.names.values() and x is not None}
        values = {
            name: _Code(f"t[{name!r}]{swaps.get(name, '')}") if name in tensors else x for name, x in call.items()
        }
        args, kwargs = kernel.arrange(values)
        module, _, attribute = self._source.rpartition(":")
        is_file = module.endswith(".py")
        jinja = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
        jinja.filters["literal"] = ascii
        return jinja.from_string(
            files("twinops.parity.guard").joinpath("reproduce.py.jinja").read_text("utf-8")
        ).render(
            source=f"{Path(module).stem}:{attribute}" if is_file else self._source if module else "MODULE:FUNCTION",
            folder=str(Path(module).parent) if is_file else ".",
            device=self.device.type,
            layouts={name: (tuple(x.shape), x.stride()) for name, x in tensors.items()},
            learning=[name for name in call if name in tensors and tensors[name].is_floating_point()],
            autocast=autocast_dtype(self.small.arguments),
            args=args,
            kwargs=kwargs,
            outputs={name: swaps.get(name, "") for name in self.small.spec.outputs(self.small.case.template)},
            unordered=self.small.spec.unordered,
            block=BLOCK,
        )

    def _page(self, script: str) -> str:
        whole, small = (describe(one.case.template) for one in (self.whole, self.small))
        place = ", ".join(f"{key} {self.whole.facts[key]}" for key in ("step", "layer") if key in self.whole.facts)
        facts = {"kernel": self._source, "fault": self.verdict.reason, "call": small}
        facts |= {"shrunk from": whole * (whole != small), "seen at": place, **_versions_of(self._source)}
        facts |= {key: self.environment.get(key, "") for key in _FACTS}
        lines = "".join(f"{key}: {' '.join(printable(text).split())}\n" for key, text in facts.items() if text)
        return (
            "A kernel's results differ from an fp64 reference by more than rounding explains. "
            f"Tensors are named and laid out as in twinops' reference.\n\n{_fenced(lines, 'text')}\n"
            + "It went wrong in a training run, and not when it was run alone: the script may need many tries.\n\n"
            * (not fails_alone(self.verdict))
            + "Save this beside the attached `call.safetensors`, which holds real activations, "
            + "and run it from a folder in which the kernel can be imported.\n\n"
            + _fenced(script, "python")
        )


def _versions_of(source: str) -> dict[str, str]:
    """Return the version of each installed distribution that provides the kernel's package."""
    versions = {}
    for name in metadata.packages_distributions().get(re.split("[.:]", source)[0], ()):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _fenced(text: str, language: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}{language}\n{text}{fence}\n"
