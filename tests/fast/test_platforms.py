"""What cards and systems that the kernels do not fit get, on mocks of them."""

import mmap
import os
from types import SimpleNamespace

import pytest
import torch

from twinops import fast, parity
from twinops.devices import compute_dtype
from twinops.errors import UsageError
from twinops.fast import backends
from twinops.fast.common import configs, library
from twinops.ops import Ops
from twinops.parity import Gate, environment
from twinops.parity.judge import probes

GPU, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(autouse=True)
def fresh_caches():
    cached = [backends.older_architecture, backends._has_cpp_compiler, backends._warn_once, configs._capability]
    for function in cached:
        function.cache_clear()
    yield
    for function in cached:
        function.cache_clear()


@pytest.fixture
def card(monkeypatch):
    def install(capability, hip=None, triton=True):
        answers = {
            "is_available": True,
            "device_count": 1,
            "get_device_capability": capability,
            "get_device_name": "A card",
            "get_device_properties": SimpleNamespace(gcnArchName="gfx90a"),
            "mem_get_info": (2**34, 2**34),
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *args, answer=answer: answer)
        monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 90000)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(backends, "_has_triton", lambda: triton)
        monkeypatch.setattr(environment, "driver_version", lambda: pytest.fail("asked NVML") if hip else "580")

    return install


CARDS = [
    ({"capability": (7, 0)}, "uncompiled", "this card is sm_70"),
    ({"capability": (7, 5)}, "uncompiled", "this card is sm_75"),
    ({"capability": (9, 0), "hip": "7.0"}, "compiled", "this is AMD's"),
    ({"capability": (9, 4), "hip": "7.0"}, "compiled", "this is AMD's"),
    ({"capability": (9, 0), "hip": "7.0", "triton": False}, "uncompiled", "Triton is not installed"),
    ({"capability": (8, 9), "triton": False}, "uncompiled", "Triton is not installed"),
]


@pytest.mark.parametrize(("facts", "backend", "reason"), CARDS)
def test_an_unfit_card_gets_another_backend_and_is_told(card, twinops, monkeypatch, tmp_path, facts, backend, reason):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))  # doctor lists other tests' certificates
    card(**facts)
    with pytest.warns(UserWarning, match=f"{reason}.*run {backend} on cuda"):
        assert fast.default.backend(GPU) == backend
    shown = " ".join(twinops("doctor", "--ops", "fast,rotary=triton").out.split())
    assert f"rms_norm {backend}, since" in shown and reason in shown and "launch table" not in shown
    assert "rotary triton, which cannot run" in shown
    on_card = SimpleNamespace(device=GPU, dtype=torch.float16)
    with pytest.raises(ValueError, match=f"{reason}.*rotary=compiled"):
        Ops.parse("rotary=triton").rotary.__self__.dispatch("rotary", on_card)


@pytest.mark.parametrize(("capability", "tuned"), [((8, 0), False), ((9, 0), True), ((12, 0), False)])
def test_a_fit_card_gets_the_kernels_without_a_word(card, recwarn, capability, tuned):
    card(capability)
    assert (fast.default.backend(GPU), fast.compiled.backend(GPU)) == ("triton", "compiled") and not recwarn
    assert configs.is_tuned(GPU) == tuned and compute_dtype("cuda") == torch.bfloat16


def test_an_amd_card_is_not_taken_for_hopper(card):
    card((9, 0), hip="7.0")
    facts = environment.describe_environment(GPU, "compiled")
    assert (facts["device"], facts["rocm"]) == ("A card, gfx90a", "7.0") and not {"ptxas", "cuda"} & facts.keys()
    assert configs.launch_settings(GPU) == configs.launch_settings(CPU) and compute_dtype("cuda") == torch.bfloat16


@pytest.mark.parametrize(("facts", "mixed"), [((7, 5, None), False), ((9, 4, "7.0"), False), ((8, 0, None), True)])
def test_a_matmul_mixes_dtypes_only_where_the_card_can(card, facts, mixed):
    card(facts[:2], facts[2])
    assert library._on_tensor_cores(SimpleNamespace(is_cuda=True, device=GPU, element_size=lambda: 2)) == mixed


def test_a_card_without_bf16_computes_in_fp32(card):
    card((7, 5))
    assert compute_dtype("cuda") == torch.float32


def test_apples_gpu_runs_the_ops_but_not_their_checks(twinops, monkeypatch):
    with pytest.warns(UserWarning, match="uncompiled on mps"):
        assert fast.default.backend(torch.device("mps")) == "uncompiled"
    with pytest.raises(UsageError, match="fp64, which mps lacks"):
        Gate("fast", "mps", on_first_use=True).ops.rms_norm(torch.ones(4))
    assert "lacks the fp64" in twinops("doctor", "--device", "mps").err
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert "Apple's GPU is not used" in twinops("doctor").out


@pytest.mark.parametrize(("system", "compiler"), [("win32", "cl"), ("darwin", "clang++"), ("linux", "g++")])
def test_only_the_compiler_that_inductor_calls_counts(monkeypatch, system, compiler):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(backends, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(backends, "shutil", SimpleNamespace(which=lambda name: None if name == compiler else name))
    assert backends.why_no_compiler(CPU) == f"no C++ compiler was found ({compiler})"


def test_a_check_runs_without_fork(monkeypatch, uncompiled):
    for module, name in [(os, "fork"), (os, "killpg"), (os, "sched_getaffinity"), (mmap, "MAP_PRIVATE")]:
        monkeypatch.delattr(module, name, raising=False)
    with pytest.warns(UserWarning, match="the cases run in this process"):
        report = parity.check("rms_norm", shape=(2, 3, 16), dtypes=["fp32"], quick=True, device="cpu")
    assert {verdict.status for verdict in report.verdicts} - {"skipped"} == {"pass"}
    with pytest.raises(probes.SkipCase, match="Windows"):
        probes._untouched(4, torch.ones(1))
