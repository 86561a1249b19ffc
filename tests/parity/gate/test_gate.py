import json
import shutil
import subprocess
from functools import partial
from importlib import import_module
from unittest.mock import Mock

import pytest
import torch

from twinops import fast, reference
from twinops.parity import Gate, ParityFailure, environment

pytestmark = pytest.mark.usefixtures("uncompiled", "empty_cache")
X, WEIGHT = torch.randn(5, 3, 16), torch.randn(16)


def admitted(*args, choice="fast"):
    gate = Gate(choice, "cpu")
    with gate.admitting():
        gate.ops.rms_norm(*args)
    return gate


def test_only_certified_calls_get_through():
    gate = admitted(X, WEIGHT)
    torch.testing.assert_close(gate.ops.rms_norm(X, weight=WEIGHT, eps=1e-6), reference.rms_norm(X, WEIGHT))
    for call in ((X[:4], WEIGHT), (X.half(), WEIGHT), (X,), (X, WEIGHT, 1e-5)):
        with pytest.raises(ParityFailure, match="has no certificate"):
            gate.ops.rms_norm(*call)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_graph_cannot_serve_an_unchecked_shape(dynamic):
    gate = admitted(X, WEIGHT)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: gate.ops.rms_norm(x, WEIGHT), backend="aot_eager", fullgraph=True, dynamic=dynamic
    )
    torch.testing.assert_close(compiled(X), reference.rms_norm(X, WEIGHT))
    with pytest.raises(RuntimeError, match="no certificate"):
        compiled(X[:4])
    with gate.admitting():
        compiled(X[:4])
    assert compiled(X[:4]).shape == (4, 3, 16)


def test_a_graph_that_was_compiled_for_one_gate_does_not_serve_another():
    torch.compiler.reset()
    compiled = torch.compile(lambda ops: ops.rms_norm(X, WEIGHT), backend="eager", fullgraph=True)
    compiled(admitted(X, WEIGHT).ops)
    with pytest.raises(RuntimeError, match="no certificate"):
        compiled(Gate("fast", "cpu").ops)


def test_offsets_are_not_part_of_a_signature(judged):
    gate, x, weight = Gate("fast", "cpu"), torch.randn(1, 20, 4), torch.randn(4, 3)
    with gate.admitting():
        gate.ops.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 20]))
    assert gate.ops.causal_conv1d(x, weight, cu_seqlens=torch.tensor([0, 3, 9]))[:, 9:].eq(0).all()
    assert judged[0].template["x"].shape == (1, 20, 4)
    assert "empty segments" in [case.name for case in judged]


def test_the_cache_holds_until_anything_changes(judged, monkeypatch):
    admitted(X, WEIGHT)
    once = len(judged)
    admitted(X, WEIGHT)
    assert len(judged) == once > 1
    changes = [
        (environment, "source_hash", lambda: "edited"),
        (environment, "__version__", "99.0"),
        (torch, "__version__", "2.99.0"),
        (torch.backends.cpu, "get_cpu_capability", lambda: "another device"),
    ]
    for times, change in enumerate(changes, 2):
        monkeypatch.setattr(*change)
        admitted(X, WEIGHT)
        assert len(judged) == times * once


def test_the_source_hash_follows_a_kernels_text(tmp_path, monkeypatch):
    copy = shutil.copytree(fast.__path__[0], tmp_path / "fast", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(fast, "__path__", [str(copy)])
    assert environment.source_hash.__wrapped__() == environment.source_hash()
    with (copy / "norm/triton.py").open("a") as file:
        file.write(" ")
    assert environment.source_hash.__wrapped__() != environment.source_hash()


def test_a_triton_version_is_part_of_a_kernels_environment(monkeypatch):
    before = environment.describe_environment(torch.device("cpu"), "triton")
    monkeypatch.setattr("triton.__version__", "9.9.9")
    assert environment.describe_environment(torch.device("cpu"), "triton") != before


def program(path, version):
    path.write_text(f"#!/bin/sh\necho {path.name} version {version}")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(("backend", "variable"), [("compiled", "CXX"), ("triton", "TRITON_PTXAS_PATH")])
def test_the_cpp_compiler_and_ptxas_are_part_of_the_environment(monkeypatch, tmp_path, backend, variable):
    key, seen = "c++_compiler" if backend == "compiled" else "ptxas", []
    for version in ("release 12.8, V12.8.61", "release 12.8, V12.8.93"):
        monkeypatch.setenv(variable, program(tmp_path / f"tool-{len(seen)}", version))
        seen.append(environment.describe_environment(torch.device("cpu"), backend)[key])
    assert "12.8.61" in seen[0] and "12.8.93" in seen[1]


@pytest.mark.parametrize(
    ("variable", "matters"),
    [
        *((name, True) for name in ("TRITON_F32_DEFAULT", "DISABLE_LLVM_OPT", "PTXAS_OPTIONS", "TORCHDYNAMO_DISABLE")),
        *((name, False) for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_COMPILE_THREADS", "EDITOR")),
    ],
)
def test_the_compilers_variables_are_part_of_the_environment_but_not_their_values(monkeypatch, variable, matters):
    seen = []
    for value in ("secret-1", "secret-2"):
        monkeypatch.setenv(variable, value)
        seen.append(environment.describe_environment(torch.device("cpu"), "triton"))
    assert (seen[0] != seen[1]) == matters and "secret" not in str(seen)


@pytest.mark.gpu
def test_the_driver_is_part_of_a_gpus_environment():
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    version = subprocess.run(query, capture_output=True, text=True, check=True).stdout.split()[0]
    assert environment.describe_environment(torch.device("cuda"), "torch")["driver"] == version


@pytest.mark.parametrize("compiled", [False, True])
def test_a_new_window_is_checked_when_it_comes(judged, compiled):
    gate, q = Gate("fast", "cpu"), torch.randn(2, 60, 2, 8)

    def call(window):
        return gate.ops.sliding_tile_attention(q, q, q, grid=(3, 4, 5), tile=(1, 2, 2), window=window)

    with gate.admitting():
        call((1, 1, 1))
    judged.clear()
    torch.compiler.reset()
    for window in ([3, 1, 3], [[3, 1, 3]]):
        (torch.compile(call, backend="eager", fullgraph=True) if compiled else call)(window)
    assert [entry["setting"] for entry in gate.entries] == ["window [1, 1, 1]", "window [3, 1, 3]"]
    assert judged[0].template["window"] == (3, 1, 3)


def test_another_kind_of_mask_is_another_call():
    gate, q = Gate("fast", "cpu", on_first_use=True), torch.randn(2, 60, 2, 8)
    for rows in (1, 60):
        gate.ops.dense_attention(q, q, q, torch.ones(2, 1, rows, 60, dtype=torch.bool))
    assert [entry["setting"] for entry in gate.entries] == ["a mask by sample, key", "a mask by sample, query, key"]


def test_a_graph_break_inside_an_op_leaves_other_calls_ungated():
    gate, q = Gate("fast", "cpu", on_first_use=True), torch.randn(1, 60, 2, 8)

    def call(window):
        return gate.ops.sliding_tile_attention(q, q, q, grid=(3, 4, 5), tile=(1, 2, 2), window=window)

    wanted = call(torch.tensor([1, 1, 3]))
    torch.compiler.reset()
    assert torch.compile(call, backend="eager")(torch.tensor([1, 1, 3])).equal(wanted)
    fast.dense_attention(q, q, q)
    assert gate.certified_ops == ["sliding_tile_attention"] and len(gate.entries) == 1


@pytest.mark.parametrize(
    ("place", "replacement"),
    [
        ("twinops.fast.projections.torch._Matmuls.backward", staticmethod(lambda ctx, *upstream: None)),
        ("twinops.fast.projections.torch._matmuls", torch.no_grad()(lambda *operands: None)),
        ("twinops.fast.projections.torch._summed_matmuls._op._backward_fn", lambda ctx, upstream: None),
        ("twinops.fast.projections.torch._summed_matmuls._body", lambda ctx, upstream: None),
        ("twinops.fast.norm.torch.silu_slope", partial(lambda x, slope: None, slope=1)),
        ("twinops.fast.conv.torch.pad", Mock()),
    ],
)
def test_a_replaced_part_keeps_an_op_from_the_cache(monkeypatch, place, replacement):
    import_module("twinops.fast.delta_rule.triton")
    assert environment.is_our_own(fast.shared_projections)
    monkeypatch.setattr(place, replacement)
    assert not environment.is_our_own(fast.shared_projections)


def test_a_fault_in_packings_that_the_first_call_did_not_have_is_caught(monkeypatch):
    def faulty(x, weight, *rest, cu_seqlens, **options):
        return fast.uncompiled.causal_conv1d(
            x, weight, cu_seqlens=cu_seqlens[[0, -1]] if len(cu_seqlens) > 9 else cu_seqlens
        )

    monkeypatch.setattr(fast, "causal_conv1d", faulty)
    gate = Gate("fast", "cpu")
    with pytest.raises(ParityFailure, match="case: many segments"), gate.admitting():
        gate.ops.causal_conv1d(torch.randn(1, 2000, 4), torch.randn(4, 3), cu_seqlens=torch.tensor([0, 2000]))


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:100],
        lambda text: b"\xff\0" * 50,
        lambda text: b"[" * 100_000,
        lambda text: b"null",
        lambda text: text.replace(b"fp32[5, 3, 16]", b"fp32[5, 3, 17]"),
        lambda text: b'"fail"'.join(text.rsplit(b'"pass", "reason"', 1)).replace(b'"fail":', b'"fail", "reason":'),
    ],
)
def test_a_damaged_certificate_is_a_miss(judged, tmp_path, damage, twinops):
    admitted(X, WEIGHT)
    once, (path,) = len(judged), (tmp_path / "cache/certificates").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert "0 that hold here\n  and 1 damaged" in twinops("doctor", "--device", "cpu").out
    admitted(X, WEIGHT)
    assert len(judged) == 2 * once


def test_doctor_shows_what_would_run_and_what_is_certified(twinops, monkeypatch):
    admitted(X, WEIGHT)
    monkeypatch.setattr(torch, "__version__", "2.99.0")
    admitted(X[:2], WEIGHT)
    shown = " ".join(twinops("doctor", "--device", "cpu", "--ops", "fast,rotary=reference").out.split())
    for words in ("device: cpu", "torch 2.99.0", "rms_norm uncompiled", "rotary reference", "and 1 for another torch"):
        assert words in shown
    assert "1 that hold here rms_norm(x=fp32[2, 3, 16]" in shown


def test_a_fault_at_the_runs_own_shape_names_everything(monkeypatch, tmp_path):
    def faulty(x, weight, *args, **options):
        return reference.rms_norm(x, weight.detach() if x.shape == X.shape else weight, *args, **options)

    monkeypatch.setattr(fast, "rms_norm", faulty)
    monkeypatch.setattr(fast.default, "_choose", lambda device_type: "triton")
    with pytest.raises(ParityFailure) as failure:
        admitted(X, WEIGHT, choice="fast,rotary=reference")
    for words in (
        "rms_norm (triton) failed",
        "dweight [16] has a relative error of 1.00e+00",
        "x=fp32[5, 3, 16]",
        "--ops fast,rotary=reference,rms_norm=compiled or --ops fast,rotary=reference,rms_norm=reference",
    ):
        assert words in str(failure.value)
    assert not list(tmp_path.rglob("*.json"))


def test_a_fault_on_hostile_values_fails_too(monkeypatch):
    monkeypatch.setattr(fast, "rms_norm", lambda x, weight, eps, **_: fast.uncompiled.rms_norm(x, weight, 0.0))
    with pytest.raises(ParityFailure, match=r"case: scale 0\.001"):
        admitted(X, WEIGHT)


def test_an_inconclusive_call_is_not_certified(monkeypatch):
    monkeypatch.setattr(import_module("twinops.parity.judge.tolerance"), "SWAMPED", 1e-12)
    with pytest.raises(ParityFailure, match="could not be certified: rounding alone swamps"):
        admitted(X, WEIGHT)


def test_a_call_whose_first_draw_shows_nothing_is_drawn_again(monkeypatch):
    q = torch.randn(1, 2, 2, 16).bfloat16()  # a prompt of two tokens
    with monkeypatch.context() as patch, pytest.raises(ParityFailure, match="rounding alone swamps dq"):
        patch.setattr("twinops.parity.gate.certificate._FURTHER_DRAWS", ())
        Gate("fast", "cpu", on_first_use=True).ops.dense_attention(q, q, q, causal=True)
    with (gate := Gate("fast", "cpu")).admitting():
        gate.ops.dense_attention(q, q, q, causal=True)
    assert gate.entries[0]["verdicts"][0]["status"] == "pass"


def test_a_bad_call_gets_the_ops_own_error():
    with pytest.raises(ValueError, match="weight must have shape"):
        admitted(X, WEIGHT[:5])


def test_the_certificate_keeps_earlier_entries_once(tmp_path):
    path = tmp_path / "certificate.json"
    for x in (X, X[:2], X):
        admitted(x, WEIGHT).write(path)
    written = json.loads(path.read_text())
    assert (written["format"], written["version"]) == ("twinops-certificate", 1)
    assert [call["signature"][:16] for call in written["calls"]] == ["x=fp32[5, 3, 16]", "x=fp32[2, 3, 16]"]


def test_checking_leaves_the_global_generator_alone():
    before = torch.get_rng_state()
    admitted(X, WEIGHT)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_calls_as_models_make_them_are_certified(dtype):
    gate, q, lengths = Gate("fast", "cpu"), torch.randn(2, 70, 2, 8).to(dtype), torch.tensor([10, 4])
    video = {"grid": [3, 4, 5], "tile": [2, 2, 2], "text_lengths": lengths}
    indices = torch.tensor([[[[0, 1], [1, -1]]]])

    def calls(ops, window, selected):
        selection = ops.select_tiles(q, q, top_k=selected, **video)
        return [
            ops.video_sparse_attention(q, q, q, q.half(), selection=selection, **video),
            ops.sliding_tile_attention(q, q, q, window=window, **video),
            ops.block_sparse_attention(q, q, q, indices[..., :selected], key_lengths=lengths),
            ops.frame_causal_attention(q, q, q, tokens_per_frame=10),
        ]

    with gate.admitting():
        calls(gate.ops, [[1, 1, 3], [3, 1, 1]], 2)
    results = calls(gate.ops, (1, 3, 1), 1)
    torch.testing.assert_close(results, calls(fast, (1, 3, 1), 1), atol=0, rtol=0)
    if dtype == torch.float32:  # in bf16 the gate has judged them, and a bound on each element is not its rule
        torch.testing.assert_close(results, calls(reference, (1, 3, 1), 1))


def test_a_check_never_waits_for_autograds_threads(monkeypatch):
    """A new build can first be launched in a backward pass, whose thread then waits for the check."""
    threads, grad = [], torch.autograd.grad

    def noting(*args, **options):
        threads.append(torch.autograd.is_multithreading_enabled())
        return grad(*args, **options)

    monkeypatch.setattr(torch.autograd, "grad", noting)
    admitted(X, WEIGHT)
    assert threads and not any(threads)
