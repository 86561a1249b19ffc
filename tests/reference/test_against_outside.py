"""The references against implementations that other people wrote."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.gptj.modeling_gptj import apply_rotary_pos_emb as gptj_rotary
from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from tests.api.language_models import require_model_type
from twinops import reference


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_function(ours, theirs, *inputs, **tolerance):
    """In value, and in gradients under one random upstream gradient."""
    results = []
    for function in (ours, theirs):
        leaves = [x.clone().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        generator = torch.Generator().manual_seed(1)
        upstream = [torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in outputs]
        results.append([*outputs, *torch.autograd.grad(outputs, leaves, upstream)])
    assert_close(*results, **tolerance)


def doubles(*shapes):
    return [torch.randn(shape, dtype=torch.float64) for shape in shapes]


def test_norms_match_torch():
    x, other, weight = doubles((3, 5, 24), (3, 5, 24), (24,))
    norm = lambda x, weight: F.rms_norm(x, (24,), weight, 1e-6)  # noqa: E731
    assert_same_function(reference.rms_norm, norm, x * 1e-3, weight)
    assert_same_function(reference.add_rms_norm, lambda x, r, w: (norm(x + r, w), x + r), x, other, weight)
    assert_same_function(reference.gated_rms_norm, lambda x, z, w: norm(x, w) * F.silu(z), x, other, weight)
    sigmoid_gated = lambda x, z, w: reference.gated_rms_norm(x, z, w, activation="sigmoid")  # noqa: E731
    assert_same_function(sigmoid_gated, lambda x, z, w: norm(x, w) * z.sigmoid(), x, other, weight)


def test_the_modulated_layer_norm_matches_torch():
    def theirs(x, scale, shift, update, gate):
        total = x + gate[:, None] * update
        return torch.stack(
            [F.layer_norm(one, (24,), *rest, 1e-6) for one, *rest in zip(total, scale, shift, strict=True)]
        ), total

    inputs = doubles((3, 5, 24), (3, 24), (3, 24), (3, 5, 24), (3, 24))
    assert_same_function(reference.modulated_layer_norm, theirs, *inputs)


def test_the_norm_with_rotary_matches_a_complex_product():
    def theirs(x, weight, cos, sin):
        pairs = F.rms_norm(x.flatten(2), (24,), weight, 1e-6).view(2, 5, 3, 4, 2)
        return torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin)[:, None]).flatten(3)

    assert_same_function(reference.rms_norm_rotary, theirs, *doubles((2, 5, 3, 8), (24,), (5, 4), (5, 4)))


@pytest.mark.parametrize(
    ("module", "options"),
    [(LlamaRMSNorm, {"round_before_weight": True}), (qwen.Qwen3NextRMSNorm, {"weight_offset": 1})],
)
def test_norm_options_round_as_the_models_do(module, options):
    norm, x = module(64).bfloat16(), torch.randn(50, 64).bfloat16()
    torch.nn.init.normal_(norm.weight)
    assert torch.equal(reference.rms_norm(x, norm.weight, **options), norm(x))


def test_partial_rotary_with_per_sample_positions_matches_transformers():
    x, positions = torch.randn(2, 9, 3, 32), torch.randint(100, (2, 9))
    theirs = LlamaRotaryEmbedding(LlamaConfig(head_dim=16))(x, positions)
    expected = qwen.apply_rotary_pos_emb(x, x, *theirs, unsqueeze_dim=2)[0]
    assert_close(reference.rotary(x, *reference.rotary_tables(positions, 16)), expected, atol=1e-4, rtol=0)


def test_interleaved_rotary_matches_gptj():
    x, (cos, sin) = torch.randn(2, 9, 3, 32), reference.rotary_tables(torch.arange(9), 32)
    ours = lambda x: reference.rotary(x, cos, sin, interleaved=True)  # noqa: E731
    assert_same_function(ours, lambda x: gptj_rotary(x, sin[None], cos[None]), x)


def test_video_tables_give_each_axis_its_own_band():
    cos, sin = reference.video_rotary_tables((2, 3, 4), (4, 2, 6), theta=256)
    angles = torch.tensor([1, 1 / 16, 2, 3, 3 * 256 ** (-1 / 3), 3 * 256 ** (-2 / 3)])
    assert_close((cos[-1], sin[-1]), (angles.cos(), angles.sin()))
    assert sin[1, :3].eq(0).all() and sin[1, 3:].ne(0).all()


def test_rotary_tables_refuse_positions_that_have_been_rounded():
    with pytest.raises(ValueError, match="pass integers"):
        reference.rotary_tables(torch.arange(300).bfloat16(), 8)


def test_convolution_matches_torch():
    def theirs(x, weight, bias):
        return F.silu(F.conv1d(x.mT, weight[:, None], bias, padding=3, groups=6)[..., :11].mT)

    ours = lambda *inputs: reference.causal_conv1d(*inputs, activation="silu")  # noqa: E731
    assert_same_function(ours, theirs, *doubles((2, 11, 6), (6, 4), (6,)))


@pytest.mark.parametrize("logits_at_once", [2**26, 100])
def test_loss_matches_torch(logits_at_once, monkeypatch):
    monkeypatch.setattr(inspect.getmodule(reference.linear_cross_entropy), "_LOGITS_AT_ONCE", logits_at_once)
    labels = torch.tensor([[0, 29, -100, 4, 4], [-100, 7, 8, 9, 1]])
    assert_same_function(
        lambda x, weight: reference.linear_cross_entropy(x, weight, labels),
        lambda x, weight: F.cross_entropy((x @ weight.T).flatten(0, 1), labels.flatten(), reduction="sum"),
        *doubles((2, 5, 8), (30, 8)),
    )


@pytest.mark.parametrize("theirs", [qwen.torch_recurrent_gated_delta_rule, qwen.torch_chunk_gated_delta_rule])
@pytest.mark.parametrize("states_kept", [2**27, 1])
def test_scan_matches_transformers(theirs, states_kept, monkeypatch):
    monkeypatch.setattr("twinops.reference._common._STATE_ELEMENTS_KEPT", states_kept)

    def called(function, repeats):
        def call(q, k, v, g, beta, state):
            q, k = (x.repeat_interleave(repeats, dim=2) for x in (q, k))
            options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
            return function(q, k, v, g=g, beta=beta, **options)

        return call

    q, k, v = torch.randn(2, 70, 2, 12), torch.randn(2, 70, 2, 12), torch.randn(2, 70, 4, 20)
    gates = -torch.rand(2, 70, 4) / 20, torch.rand(2, 70, 4)
    ours, state = called(reference.gated_delta_rule, 1), torch.randn(2, 4, 12, 20)
    assert_same_function(ours, called(theirs, 2), q, k, v, *gates, state, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["recurrent_kimi_delta_attention", "chunk_kimi_delta_attention"])
@pytest.mark.parametrize("lower_bound", [None, -5.0])
def test_kimi_delta_attention_matches_transformers(name, lower_bound):
    require_model_type("kimi_linear")
    from transformers.models.kimi_linear import modeling_kimi_linear as kimi

    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}

    def ours(q, k, v, g, beta, state, a_log, bias):
        gate = {"A_log": a_log, "dt_bias": bias, "lower_bound": lower_bound}
        return reference.kimi_delta_attention(q, k, v, g, beta, initial_state=state, **gate, **options)

    def theirs(q, k, v, g, beta, state, a_log, bias):
        x, rate = g + bias.view(4, 12), a_log.exp()[:, None]
        g = -rate * F.softplus(x) if lower_bound is None else lower_bound * (rate * x).sigmoid()
        q, k = (x.repeat_interleave(2, dim=2) for x in (q, k))
        return getattr(kimi, name)(q, k, v, g=g, beta=beta, initial_state=state, **options)

    q, k, v, g = (torch.randn(2, 70, *sizes) for sizes in ((2, 12), (2, 12), (4, 20), (4, 12)))
    rest = torch.rand(2, 70, 4), torch.randn(2, 4, 12, 20), torch.rand(4), torch.randn(48) - 4
    assert_same_function(ours, theirs, q, k, v, g, *rest, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("widths", [(3, 70), (70, 1, 5, 70, 64, 65)])
def test_shared_projections_match_one_fused_layer(widths):
    def fused(x, *weights):
        return torch.einsum("btd,nd->btn", x, torch.cat(weights)).split(widths, -1)

    assert_same_function(reference.shared_projections, fused, *doubles((2, 5, 9), *((width, 9) for width in widths)))


def test_shared_projections_round_as_autocast_does():
    x, weights = torch.randn(2, 5, 9).bfloat16(), torch.randn(2, 7, 9)
    layers = torch.autocast("cpu", torch.bfloat16)(lambda x, *weights: tuple(F.linear(x, one) for one in weights))
    assert_same_function(reference.shared_projections, layers, x, *weights, rtol=0, atol=0)


def test_the_mlp_matches_llamas():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaMLP

    mlp = LlamaMLP(LlamaConfig(hidden_size=8, intermediate_size=13, num_attention_heads=1))

    def theirs(x, *weights):
        names = "gate_proj.weight", "up_proj.weight", "down_proj.weight"
        return torch.func.functional_call(mlp, dict(zip(names, weights, strict=True)), x)

    assert_same_function(reference.swiglu_mlp, theirs, *doubles((2, 5, 8), (13, 8), (13, 8), (8, 13)))


def test_the_gelu_mlp_matches_diffusers_in_slices_of_rows(monkeypatch):
    from diffusers.models.attention import FeedForward

    monkeypatch.setattr(inspect.getmodule(reference.gelu_mlp), "_ROWS", 4)
    mlp = FeedForward(8, inner_dim=13, activation_fn="gelu-approximate")

    def theirs(x, *parameters):
        return torch.func.functional_call(mlp, dict(zip(mlp.state_dict(), parameters, strict=True)), x)

    assert_same_function(reference.gelu_mlp, theirs, *doubles((2, 5, 8), (13, 8), (13,), (8, 13), (8,)))
