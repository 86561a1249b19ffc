"""How `twinops bench` calls the scan's peers, and what it says of those that give no figures."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from twinops import reference
from twinops.bench import measure, peers, workloads
from twinops.errors import RunError
from twinops.parity import SPECS, Case
from twinops.parity.judge.trial import Trial


def flash_qla(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, **options):
    return reference.gated_delta_rule(q, k, v, g, beta, **options)


def cudnn_on_hopper(q, k, v, g, beta, cu_seqlens, *, use_qk_l2norm_in_kernel):
    """Refuse what the engine `gdn_hopper_cuda` of nvidia-cudnn-frontend 1.35 does."""
    assert q.ndim == 3 and q.shape == k.shape == v.shape and not use_qk_l2norm_in_kernel
    assert (q.dtype, g.dtype, beta.dtype, cu_seqlens.dtype) == (torch.bfloat16, *[torch.float32] * 2, torch.int32)
    return reference.gated_delta_rule(*(x[None] for x in (q, k, v, g, beta)), cu_seqlens=cu_seqlens)[0][0], None


def cudnn_kda_on_hopper(q, k, v, g, beta, cu_seqlens):
    """Refuse what the backward of the engine `kda_hopper_cuda` does."""
    assert q.ndim == 3 and (q.dtype, g.dtype, beta.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    return reference.kimi_delta_attention(*(x[None] for x in (q, k, v, g, beta)), cu_seqlens=cu_seqlens)[0][0], None


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_qla", SimpleNamespace(chunk_gated_delta_rule=flash_qla))
    monkeypatch.setitem(sys.modules, "cudnn", SimpleNamespace(cudnnGraphNotSupportedError=NotImplementedError))
    scans = SimpleNamespace(gated_delta_net=cudnn_on_hopper, kimi_delta_attention=cudnn_kda_on_hopper)
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention", scans)
    monkeypatch.setitem(sys.modules, "cudnn.linear_attention.ops.kda", scans)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with torch.compiler.set_stance("force_eager"):
        yield


def small_trial(name, peer):
    """Return a workload's call on six tokens a row."""
    workload = workloads.find_workload(name)
    template = dict(workload.template)
    template |= {x: template[x].leading(min(2, template[x].shape[0]), 6) for x in ("q", "k", "v", "g", "beta")}
    template |= {"cu_seqlens": torch.tensor([0, 2, 6], dtype=torch.int32)} if "cu_seqlens" in template else {}
    return Trial(SPECS[workload.op], Case(name, "", template), workload.peers[peer](), torch.device("cpu"))


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("peer", ["FlashQLA", "cuDNN"])
@pytest.mark.parametrize(
    "name", ["scan-16x2048", "scan-grouped", "scan-packed", *(x for x in workloads.VARIANTS if "scan" in x)]
)
def test_a_peer_is_given_our_work(name, peer):
    trial = small_trial(name, peer)
    assert trial.options["use_qk_l2norm_in_kernel"] == (not name.endswith("-nonorm"))
    assert workloads._difference(trial.run(trial.tensors), trial.run_reference(trial.tensors)) < 0.01


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("name", ["kda-16x2048", "kda-1x32768-bounded", "kda-packed"])
def test_cudnn_is_given_kdas_work(name):
    trial = small_trial(name, "cuDNN")
    assert workloads._difference(trial.run(trial.tensors), trial.run_reference(trial.tensors)) < 0.02


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("peer", ["FlashQLA", "cuDNN"])
def test_wide_heads_are_refused_with_the_reason(peer):
    trial = small_trial("scan-256x512", peer)
    with pytest.raises(peers.Unsupported, match="only keys and values of 128, not 256 and 512"):
        trial.run(trial.tensors)


@pytest.mark.usefixtures("libraries")
def test_flas_fused_gates_are_applied_before_flash_qla(monkeypatch):
    def gate(g, A_log, dt_bias):
        return -A_log.exp() * torch.nn.functional.softplus(g + dt_bias)

    monkeypatch.setattr(peers, "import_fla", lambda: None)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule.gate", SimpleNamespace(fused_gdn_gate=gate))
    (q, k, v), (g, beta), (A_log, dt_bias) = torch.randn(3, 1, 5, 2, 128), torch.randn(2, 1, 5, 2), torch.randn(2, 2)
    fused = dict.fromkeys(("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "use_gate_in_kernel"), True)
    found = peers.flash_qla_for_fla()(
        q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, allow_neg_eigval=False, cu_seqlens=None, **fused
    )
    gates = gate(g, A_log, dt_bias), beta.sigmoid()
    assert_close(found, reference.gated_delta_rule(q, k, v, *gates, use_qk_l2norm_in_kernel=True))


@pytest.mark.usefixtures("libraries")
@pytest.mark.parametrize("name", ["vsa-20x28x52", "blocks-91-of-455"])
def test_fastvideos_triton_kernels_never_stand_in_for_its_cuda_ones(monkeypatch, name):
    contenders = workloads.find_workload(name).peers
    monkeypatch.setenv("FASTVIDEO_VSA_TRITON", "")
    monkeypatch.setitem(sys.modules, "fastvideo_kernel", SimpleNamespace())
    with pytest.raises(peers.Unsupported, match="its extension does not load"):
        contenders["FastVideo CUDA"]()
    monkeypatch.setitem(sys.modules, "fastvideo_kernel._C.fastvideo_kernel_ops", SimpleNamespace())
    for contender, forces_triton in (("FastVideo", "1"), ("FastVideo CUDA", "0")):
        contenders[contender]()
        assert os.environ["FASTVIDEO_VSA_TRITON"] == forces_triton
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (8, 0))
    with pytest.raises(peers.Unsupported, match="for Hopper"):
        contenders["FastVideo CUDA"]()


@pytest.fixture
def failures(monkeypatch):
    """Stand in for the GPU. A contender that is entered in the result raises its error."""
    errors = {}

    def time_workload(name, contender):
        if contender in errors:
            raise errors[contender]
        return None, {"kernel_ms": 1.0, "wall_ms": 2.0, "peak_mib": 3.0}

    facts = dict.fromkeys(("device", "torch", "triton"), "x")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(measure, "ceilings", dict)
    monkeypatch.setattr("twinops.parity.environment.describe_environment", lambda *_: facts)
    monkeypatch.setattr(workloads, "time_workload", time_workload)
    return errors


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (ImportError("no flash_qla"), "no flash_qla; pip install flash-qla adds it"),
        (peers.Unsupported("too wide"), "too wide"),
        (RunError("9% away"), "9% away"),
        (torch.OutOfMemoryError(), "it does not fit in this GPU's memory"),
        (OSError("no nvcc"), "it raised OSError: no nvcc"),
    ],
)
def test_a_peer_that_fails_is_left_out_with_its_reason(twinops, tmp_path, failures, error, reason):
    failures["FlashQLA"] = error
    result = twinops("bench", "scan-packed-nonorm", "--json", tmp_path / "figures.json")
    report = json.loads((tmp_path / "figures.json").read_text())
    assert result.status == 0 and "left out FlashQLA" in result.out
    assert [row["contender"] for row in report["rows"]] == ["twinops", "fla", "cuDNN"]
    assert report["left_out"] == [{"workload": "scan-packed-nonorm", "contender": "FlashQLA", "reason": reason}]


def test_our_own_failure_is_not_left_out(twinops, failures):
    failures["twinops"] = RunError("wrong")
    assert twinops("bench", "scan-packed").status == 1


@pytest.mark.usefixtures("failures")
def test_only_the_named_peers_are_timed(twinops):
    printed = twinops("bench", "scan-packed", "--peer", "cuDNN").out
    assert "cuDNN" in printed and "twinops" in printed and "FlashQLA" not in printed
    assert "did you mean cuDNN" in twinops("bench", "scan-packed", "--peer", "cuDN").err
