"""`twinops.integrations.fla` against fla's documented maths, written out token by token."""

import inspect
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize, softplus
from torch.testing import assert_close

from twinops import fast
from twinops.integrations import fla
from twinops.parity import ParityFailure

pytestmark = pytest.mark.usefixtures("uncompiled")

USUAL = "scale initial_state output_final_state use_qk_l2norm_in_kernel"
BETA = "use_beta_sigmoid_in_kernel allow_neg_eigval"
# Those of fla 0.6.2.
PARAMETERS = {
    "chunk_gated_delta_rule": f"q k v g beta {USUAL} {BETA} state_v_first cu_seqlens cu_seqlens_cpu chunk_indices "
    "cp_context return_intermediate_states disable_recompute use_graph max_num_seqs",
    "chunk_kda": f"q k v g beta {USUAL} use_gate_in_kernel {BETA} safe_gate lower_bound disable_recompute "
    "return_intermediate_states state_v_first cu_seqlens cu_seqlens_cpu cp_context use_graph max_num_seqs",
    "fused_recurrent_gated_delta_rule": f"q k v g gk gv beta {USUAL} use_gate_in_kernel A_log dt_bias {BETA} "
    "state_v_first cu_seqlens",
    "fused_recurrent_kda": f"q k v g beta A_log dt_bias {USUAL} use_gate_in_kernel {BETA} lower_bound state_v_first "
    "cu_seqlens",
}
GDN, KDA, GDN_STEP, KDA_STEP = PARAMETERS


def plain_call(name, tokens=7):
    torch.manual_seed(0)
    q, k = normalize(torch.randn(2, 1, tokens, 2, 8), dim=-1)
    g = -torch.rand(1, tokens, 4, *[8] * ("kda" in name))
    return {"q": q, "k": k, "v": torch.randn(1, tokens, 4, 6), "g": g, "beta": torch.rand(1, tokens, 4)}


def by_hand(q, k, v, g=None, beta=None, gk=None, **call):
    g = torch.zeros(v.shape[:3]) if g is None else g
    g = g if g.ndim == 4 else g[..., None]
    if call.get("use_gate_in_kernel"):
        x = g + call["dt_bias"].view(4, -1) if "dt_bias" in call else g
        rate = call.get("A_log", torch.zeros(4)).exp().view(4, 1)
        g = call["lower_bound"] * (rate * x).sigmoid() if "lower_bound" in call else -rate * softplus(x)
    g, beta = g if gk is None else g + gk, torch.ones(v.shape[:3]) if beta is None else beta
    if call.get("use_beta_sigmoid_in_kernel"):
        beta = beta.sigmoid() * (1 + call.get("allow_neg_eigval", False))
    q, k = (x.repeat_interleave(2, 2) for x in (q, k))
    if call.get("use_qk_l2norm_in_kernel"):
        q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    turned = (lambda x: x.mT) if call.get("state_v_first") else (lambda x: x)
    outputs, states = [], []
    for n, span in enumerate(pairwise(call.get("cu_seqlens", [0, v.shape[1]]))):
        state = turned(call["initial_state"][n]) if "initial_state" in call else torch.zeros(4, 8, 6)
        for t in range(*span):
            state = state * g[0, t].exp()[..., None]
            error = v[0, t] - torch.einsum("hk,hkv->hv", k[0, t], state)
            state = state + torch.einsum("h,hk,hv->hkv", beta[0, t], k[0, t], error)
            outputs.append(torch.einsum("hk,hkv->hv", q[0, t], state) * call.get("scale", 8**-0.5))
        states.append(turned(state))
    return torch.stack(outputs)[None], torch.stack(states)


def assert_right(name, call, ops):
    """Call by position wherever fla allows it, and compare results and gradients."""
    leaves = [x.requires_grad_() for x in call.values() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    names, call = PARAMETERS[name].split(), call | {"output_final_state": True}
    keywords = {key: x for key, x in call.items() if key not in names}
    ours, theirs = getattr(fla, name)(*map(call.get, names), **keywords, ops=ops), by_hand(**call)
    gradients = [torch.autograd.grad(o.sin().sum() + state.cos().sum(), leaves) for o, state in (ours, theirs)]
    assert_close((ours, gradients[0]), (theirs, gradients[1]), atol=3e-5, rtol=1e-4)


def layers_call(name):
    call = plain_call(name) | {"A_log": torch.randn(4), "dt_bias": torch.randn(32 if "kda" in name else 4)}
    flags = "use_gate_in_kernel", "use_qk_l2norm_in_kernel", "state_v_first", *BETA.split()
    return call | dict.fromkeys(flags, True) | {"initial_state": torch.randn(1, 4, 6, 8)}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_signature_is_flas(name):
    parameters = inspect.signature(getattr(fla, name)).parameters
    assert list(parameters) == [*PARAMETERS[name].split(), "kwargs"]
    assert {one.default for one in parameters.values()} == {None, False, inspect.Parameter.empty}


@pytest.mark.parametrize("name", PARAMETERS)
def test_the_call_of_flas_layer_runs_on_the_fast_op(name):
    assert_right(name, layers_call(name), "fast")


@pytest.mark.parametrize("name", PARAMETERS)
@given(data=st.data())
def test_any_mix_of_arguments_is_right(name, data):
    def maybe(**arguments):
        return arguments if data.draw(st.booleans()) else {}

    call, is_kda = plain_call(name), "kda" in name
    if raw := maybe(use_gate_in_kernel=True):
        call |= raw | {"g": 3 * torch.randn_like(call["g"])} | maybe(dt_bias=torch.randn(32 if is_kda else 4))
        call |= maybe(A_log=torch.randn(1, 1, 4, 1)) | maybe(lower_bound=-7.0) if is_kda else {"A_log": torch.randn(4)}
    else:
        call |= maybe(g=None)
    if name == GDN_STEP:
        call |= maybe(gk=-torch.rand(1, 7, 4, 8)) | maybe(beta=None)
    call |= maybe(use_beta_sigmoid_in_kernel=True, **maybe(allow_neg_eigval=True)) | maybe(scale=0.7)
    call |= maybe(use_qk_l2norm_in_kernel=True, k=3 * call["k"]) | maybe(cu_seqlens=torch.tensor([0, 2, 2, 7]))
    state = torch.randn(3 if "cu_seqlens" in call else 1, 4, 8, 6)
    call |= maybe(state_v_first=True)
    call |= maybe(initial_state=state.mT.contiguous() if "state_v_first" in call else state)
    assert_right(name, call, "reference")


@pytest.mark.parametrize(("name", "only"), [(GDN, {"chunk_indices": torch.zeros(2, 2)}), (KDA, {"safe_gate": True})])
def test_arguments_that_only_steer_flas_kernels_change_nothing(name, only):
    call = plain_call(name) | {"cu_seqlens": torch.tensor([0, 3, 7, 7]), "ops": "reference"}
    hints = {"chunk_size": 32, "disable_recompute": True, "use_graph": True, "max_num_seqs": 3} | only
    hints |= {"cu_seqlens_cpu": call["cu_seqlens"]} | ({"lower_bound": -5.0} if name == KDA else {})
    (o, state), (wanted, _) = getattr(fla, name)(**call, **hints), getattr(fla, name)(**call)
    assert o.equal(wanted) and state is None


@pytest.mark.parametrize("name", PARAMETERS)
def test_dtypes_may_differ_and_the_old_name_of_the_layout_works(name):
    call = plain_call(name) | {"output_final_state": True, "ops": "reference"}
    with pytest.warns(DeprecationWarning, match="state_v_first") as said:
        o, state = getattr(fla, name)(**call | {"v": call["v"].half()}, transpose_state_layout=True)
    assert o.dtype == (torch.float32 if "chunk" in name else torch.float16) and said[0].filename == __file__
    assert_close(state, getattr(fla, name)(**call)[1].mT, atol=2e-3, rtol=0)
    assert state.is_contiguous() if "chunk" in name else state.mT.is_contiguous()


REFUSED = [
    *((name, {key: True}) for name in (GDN, KDA) for key in ("cp_context", "return_intermediate_states")),
    *((name, {key: torch.ones(4)}) for name in PARAMETERS for key in ("A_log", "dt_bias", "a_later_keyword")),
    *((name, {"allow_neg_eigval": True}) for name in PARAMETERS),
    *((name, {"beta": torch.ones(1, 7, 4, 6)}) for name in PARAMETERS),
    *((name, {"A_log": torch.ones(3), "use_gate_in_kernel": True}) for name in PARAMETERS),
    *((name, {"use_gate_in_kernel": True, "g": None}) for name in PARAMETERS),
    *((name, {"initial_state": torch.ones(1, 4, 8, 6), "state_v_first": True}) for name in PARAMETERS),
    *((name, {"v": torch.ones(1, 7, 4, 6, dtype=torch.int64)}) for name in PARAMETERS),
    (GDN, {"head_first": True}),
    (GDN, {"chunk_size": 48}),
    (GDN, {"A_log": None, "use_gate_in_kernel": True}),
    (GDN, {"A_log": [0.0] * 4, "use_gate_in_kernel": True}),
    (GDN, {"cu_seqlens_cpu": torch.tensor([0, 7])}),
    (GDN, {"max_num_seqs": 1, "cu_seqlens": torch.tensor([0, 3, 7])}),
    (GDN, {"transpose_state_layout": False, "state_v_first": True}),
    (GDN_STEP, {"gv": torch.zeros(1, 7, 4, 6)}),
    (GDN_STEP, {"gk": torch.zeros(1, 7, 4, 6)}),
    (KDA, {"chunk_size": 16}),
    (KDA, {"lower_bound": -5.0}),
    (KDA, {"safe_gate": True, "use_gate_in_kernel": True}),
    (KDA_STEP, {"ssm_state_indices": torch.tensor([0])}),
]


def test_what_cannot_work_is_refused_by_name():
    for name, wrong in REFUSED:
        with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
            getattr(fla, name)(**plain_call(name) | wrong, ops="reference")


def test_a_wrong_kernel_is_refused(monkeypatch, tmp_path):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path))
    sound = fast.gated_delta_rule
    monkeypatch.setattr(fast, "gated_delta_rule", lambda q, k, *rest, **more: sound(q, k.detach(), *rest, **more))
    with pytest.raises(ParityFailure, match="gated_delta_rule"):
        fla.chunk_gated_delta_rule(**plain_call(GDN), ops="reference,gated_delta_rule=fast")


@pytest.mark.slow
@pytest.mark.parametrize("name", PARAMETERS)
def test_a_certified_call_compiles_whole(name):
    function, call = getattr(fla, name), layers_call(name) | {"output_final_state": True}
    wanted = function(**call)
    assert_close(torch.compile(function, backend="eager", fullgraph=True)(**call), wanted)
