"""One certificate covers a range of sizes, and what lies outside it or needs a new build is checked first."""

import gc
import json
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

import twinops
from tests.api.test_patch import language_model
from tests.parity.gate.helpers import with_gradient
from twinops import fast, reference
from twinops.fast.builds import report_build
from twinops.fast.norm import torch as norm
from twinops.parity import SPECS, Case, Gate, ParityFailure
from twinops.parity.gate import certificate
from twinops.parity.gate.ranges import covers, edge_cases, family_of, ranges_around
from twinops.parity.judge.cases import tensor_specs
from twinops.parity.judge.trial import Trial

pytestmark = pytest.mark.usefixtures("empty_cache")
quick = pytest.mark.usefixtures("uncompiled")
WEIGHT = torch.randn(8)


def call(gate, tokens, batch=2):
    x = torch.randn(batch, tokens, 8, requires_grad=True)
    gate.ops.rms_norm(x, WEIGHT).sum().backward()


def plant(monkeypatch, is_wrong):
    sound = fast.rms_norm

    def faulty(x, *rest, **options):
        return sound(with_gradient(x, lambda dx: dx * (1 + is_wrong(x.shape[1]) / 100)), *rest, **options)

    monkeypatch.setattr(fast, "rms_norm", faulty)
    return Gate("fast", "cpu", on_first_use=True)


@pytest.mark.slow
def test_40_new_lengths_cost_a_patched_model_no_more_than_8_certificates_an_op(tmp_path, judged):
    """With the compiler on, whose own thresholds can ask for new builds."""
    draws, said = random.Random(0), []
    for is_warm in (False, True):
        judged.clear()
        patch = twinops.patch(model := language_model("qwen3_5_text"), log=said.append)
        for length in sorted([50, 4000, *draws.sample(range(51, 4000), 38)])[:: 8 if is_warm else 1]:
            model(torch.randint(3, 50, (1, length)), use_cache=False).logits.sum().backward()
        assert bool(judged) != is_warm
    patch.write_certificate(tmp_path / "certificate.json")
    counts = Counter(line.split()[1].partition("(")[0] for line in said if line.startswith("certified"))
    assert counts.keys() == {"rms_norm", "gated_rms_norm", "rotary", "causal_conv1d", "gated_delta_rule", "swiglu_mlp"}
    assert max(counts.values()) <= 8, counts
    assert all(call["range"] for call in json.loads((tmp_path / "certificate.json").read_text())["calls"])


@quick
def test_a_certificate_states_its_range_and_has_checked_the_edges(judged):
    said = []
    call(gate := Gate("fast", "cpu", on_first_use=True, log=said.append), 300)
    (entry,) = gate.entries
    assert entry["range"] == {"batch": [1, 2], "tokens": [257, 1024]} and "tokens 257 to 1024" in said[0]
    shapes = [case.template["x"].shape[:2] for case in judged]
    assert shapes[0] == (2, 300) and shapes[-3:] == [(2, 1024), (2, 1023), (1, 257)]
    judged.clear()
    for tokens, batch in ((257, 1), (1024, 2), (777, 1)):
        call(gate, tokens, batch)
    assert judged == []
    for tokens, batch in ((256, 2), (1025, 2), (300, 3)):
        call(gate, tokens, batch)
        assert judged[0].template["x"].shape[:2] == (batch, tokens) and len(judged) <= 4  # the hostile cases are known
        judged.clear()


@quick
@pytest.mark.parametrize("is_wrong", [lambda n: n > 900, lambda n: n % 64 == 63, lambda n: n % 64 == 1 and n > 99])
def test_a_fault_at_a_ragged_edge_is_caught_before_a_call_meets_it(monkeypatch, is_wrong):
    with pytest.raises(ParityFailure, match="case: the range's edge"):
        call(plant(monkeypatch, is_wrong), 300)


@quick
@pytest.mark.parametrize("size", [3001, 4099, 29120])
def test_a_fault_at_one_large_size_is_caught(monkeypatch, size):
    gate = plant(monkeypatch, lambda tokens: tokens == size)
    for tokens in (50, 700, *([size - 1, size + 1] if size > 4096 else [])):
        call(gate, tokens)
    with pytest.raises(ParityFailure, match=rf"own shapes\n  call: x=fp32\[2, {size}, 8\]"):
        call(gate, size)


@quick
def test_a_trainers_shape_is_checked_itself_though_a_range_holds_it(monkeypatch):
    call(gate := plant(monkeypatch, lambda tokens: tokens == 100), 50)
    with pytest.raises(ParityFailure, match="own shapes"), gate.admitting():
        gate.ops.rms_norm(torch.randn(2, 100, 8), WEIGHT)


@quick
@pytest.mark.parametrize("step", ["forward", "backward"])
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("error", [0.0, 0.01])
def test_a_new_build_inside_a_range_is_checked_at_its_own_shape(monkeypatch, judged, step, compiled, error):
    sound, gate = getattr(norm, step), Gate("fast", "cpu", on_first_use=True)

    def with_a_special_build(x, *rest):
        is_special, (first, *others) = len(x) % 50 == 0, sound(x, *rest)
        report_build(f"{step} {is_special}")
        return first * (1 + error * is_special), *others

    monkeypatch.setattr(norm, step, with_a_special_build)
    call(gate, 51)
    judged.clear()
    torch.compiler.reset()
    run = torch.compile(call, backend="aot_eager") if compiled else call
    if error:
        with pytest.raises(ParityFailure, match=r"own shapes\n  call: x=fp32\[2, 75, 8\]"):
            run(gate, 75)
        return
    for tokens in (75, 100):
        run(gate, tokens)
    assert [case.template["x"].shape[1] for case in judged if "own" in case.name] == [75]
    assert [f"{step} True" in certificate.proved_builds(entry) for entry in gate.entries] == [False, True]


@quick
def test_a_build_that_no_check_launches_is_refused(monkeypatch):
    sound = norm.forward
    monkeypatch.setattr(norm, "forward", lambda x, *rest: report_build(f"kernel {x.sum() == 0}") or sound(x, *rest))
    with pytest.raises(
        ParityFailure, match="launches the build kernel True, and its check at the same shapes does not"
    ):
        Gate("fast", "cpu", on_first_use=True).ops.rms_norm(torch.zeros(2, 5, 8))


@quick
def test_a_range_that_does_not_fit_in_memory_ends_at_its_call(monkeypatch):
    def is_wrong(tokens):
        if tokens > 600:
            raise torch.OutOfMemoryError
        return False

    call(gate := plant(monkeypatch, is_wrong), 300)
    assert gate.entries[0]["range"]["tokens"] == [257, 300]


@quick
def test_decoding_needs_no_certificate_for_each_token():
    gate = Gate("fast", "cpu")
    with gate.admitting(ranges=True):
        for keys in range(5, 300):
            k = torch.randn(1, keys, 2, 8)
            gate.ops.dense_attention(k[:, :1], k, k, torch.ones(1, 1, 1, keys, dtype=torch.bool))
    assert [entry["range"]["keys"] for entry in gate.entries] == [[2, 256], [257, 1024]]


@quick
def test_no_large_mask_is_kept_and_another_backend_of_sdpa_is_checked_all_the_same():
    gate, q = Gate("fast", "cpu", on_first_use=True), torch.randn(1, 300, 1, 8)
    mask = torch.ones(1, 1, 300, 300, dtype=torch.bool).tril()
    gate.ops.dense_attention(q, q, q, mask)
    gc.collect()
    alive = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape == mask.shape and not x.is_meta]
    assert len(alive) == 1
    with sdpa_kernel(SDPBackend.MATH):
        gate.ops.dense_attention(q, q, q, mask)
    assert [certificate.proved_builds(entry) for entry in gate.entries] == [{"sdpa flash_attention"}, {"sdpa math"}]


@quick
def test_a_compiled_caller_takes_any_number_of_new_lengths():
    gate = Gate("fast", "cpu", on_first_use=True)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: gate.ops.rms_norm(2 * x, WEIGHT), backend="eager")
    for tokens in (*range(5, 17), 5, 16, 300):
        x = torch.randn(2, tokens, 8)
        torch.testing.assert_close(compiled(x), reference.rms_norm(2 * x, WEIGHT))
    assert [entry["range"]["tokens"] for entry in gate.entries] == [[2, 256], [257, 1024]]


TEMPLATES = [
    (op, case.template)
    for op, spec in SPECS.items()
    for cases in spec.families(torch.float32).values()
    for case in cases
    if not case.needs_gpu and max(torch.Size(x.shape).numel() for x in tensor_specs(case.template).values()) < 20_000
    if next(ranges_around(spec, case.template), None)
]


@pytest.mark.parametrize("op", dict(TEMPLATES))
@given(data=st.data())
def test_a_range_holds_its_call_and_its_edges_are_valid_calls_of_the_same_family(op, data):
    spec, template = SPECS[op], data.draw(st.sampled_from([one for name, one in TEMPLATES if name == op]))
    family, sizes = family_of(spec, template)
    *_, narrowest = ranges = list(ranges_around(spec, template))
    assert all(covers(one, sizes) for one in ranges)
    largest, *_ = edges = edge_cases(spec, template, narrowest)
    assert family_of(spec, largest.template) == (family, sizes)
    for edge in edges:
        Trial(spec, Case("edge", "", edge.template), getattr(reference, op), torch.device("cpu")).first_call()
