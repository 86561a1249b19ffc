"""Every kernel and compiled graph that a run launches is in its certificate, as the compilers report them."""

import json
import threading

import pytest
import torch
from torch._inductor.output_code import CompiledFxGraph

from tests.train.video.helpers import settings
from twinops.fast.builds import code_key
from twinops.train.presets import PRESETS

TINY = [name for name in PRESETS if name.endswith("-tiny")]
# With all their blocks compiled, the others would take a CPU ten minutes more.
COMPILED_ON_A_CPU = ["lm-tiny", "wan-dmd-tiny"]


@pytest.fixture
def launched(monkeypatch):
    """The keys of what runs outside the threads on which the gate checks."""
    keys = set()

    def record(key):
        if not threading.current_thread().name.startswith("twinops-check"):
            keys.add(key[:16])

    def spy_on(kind, method, key_of):
        original = getattr(kind, method)

        def spy(self, *args, **options):
            result = original(self, *args, **options)
            if (key := key_of(self, result, options)) is not None:
                record(key)
            return result

        monkeypatch.setattr(kind, method, spy)

    spy_on(CompiledFxGraph, "__call__", lambda graph, result, options: code_key(graph.source_code))
    if torch.cuda.is_available():
        from triton.runtime.jit import JITFunction

        monkeypatch.setattr("twinops.fast.common.launching.has_launch_hooks", lambda: True)  # so every launch calls it
        spy_on(JITFunction, "run", lambda kernel, compiled, options: None if options["warmup"] else compiled.hash)
    return keys


def proved(certificate):
    verdicts = [verdict for call in certificate["calls"] for verdict in call["verdicts"] if verdict["status"] == "pass"]
    verdicts += [verdict for block in certificate["blocks"] for verdict in block["verdicts"]]
    return {build.rpartition(" ")[2] for verdict in verdicts for build in verdict["builds"]}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("preset", TINY)
def test_training_validation_and_sampling_launch_only_what_a_verdict_saw(twinops, tmp_path, launched, preset, device):
    compiled = device == "cuda" or preset in COMPILED_ON_A_CPU
    changes = [
        "validation.every=2",
        "validation.samples=2",
        "logging.tensorboard=false",
        f"compile={str(compiled).lower()}",
    ]
    is_language = preset in ("lm-tiny", "kda-tiny")
    changes += ["sample.tokens=4"] if is_language else ["data.validation_share=0.4"]
    changes += ["sample.steps=2", "ramp.every=2", "ramp.rate=0.25"] * (not is_language and preset != "vae-tiny")
    result = twinops("train", preset, "--device", device, "--steps", 4, "--out", "run", *settings(*changes))
    assert result.status == 0, result.err
    assert "sample" in result.out and (
        "validation_loss" in result.out or PRESETS[preset].recipe in ("dmd", "self-forcing")
    )
    certificate = json.loads((tmp_path / "run/certificate.json").read_text())
    assert len(launched) >= 2 and launched <= proved(certificate) and bool(certificate["blocks"]) == compiled
