"""An op that a program chooses reaches each call that it reached in the first release, fused since or not.

`python -m tests.models.test_chosen_ops > tests/stored/calls.json` records the calls of a release.
"""

import json
import tempfile
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import diffusers
import pytest
import torch

from twinops import models
from twinops.ops import OP_NAMES, Ops
from twinops.parity import Gate

LANGUAGE = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_heads": 2, "head_dim": 8}
LANGUAGE |= {"intermediate_size": 48, "attn": {"layers": [1], "num_heads": 4}}
VIDEO = {"num_attention_heads": 2, "attention_head_dim": 16, "in_channels": 4, "out_channels": 4, "num_layers": 1}
JOINT = VIDEO | {"num_refiner_layers": 1, "text_embed_dim": 16, "rope_axes_dim": (4, 6, 6)}
SLIDING = {"kind": "sliding", "tile": (1, 2, 2), "window": (1, 2, 2)}


def language(ops, **changes):
    model = models.GatedDeltaNet(models.GatedDeltaNetConfig.from_dict(LANGUAGE | changes), ops)
    ids = torch.arange(6)[None]
    return model.loss(ids, ids)


def decoding(ops):
    model = models.GatedDeltaNet(models.GatedDeltaNetConfig.from_dict(LANGUAGE | {"initializer_range": 0.3}), ops)
    return torch.tensor(models.generate(model, [1, 2, 3], max_new_tokens=8, temperature=0))


def video(kind, config, attention, ops, **inputs):
    model = kind(config, ops, models.VideoAttention(**attention))
    return model(torch.randn(1, 4, 2, 4, 4), torch.tensor([500.0]), torch.randn(1, 3, 16), **inputs)


def wan(attention, ops):
    return video(models.WanTransformer, models.WanConfig(**VIDEO, text_dim=16, ffn_dim=24), attention, ops)


def hunyuan(attention, ops):
    config = models.HunyuanConfig(**JOINT, num_single_layers=1, pooled_projection_dim=8, guidance_embeds=False)
    inputs = {"encoder_attention_mask": torch.ones(1, 3), "pooled_projections": torch.randn(1, 8)}
    return video(models.HunyuanTransformer, config, attention, ops, **inputs)


def hunyuan15(attention, ops):
    config = models.Hunyuan15Config(**JOINT, text_embed_2_dim=8, image_embed_dim=8)
    inputs = {"encoder_attention_mask": torch.ones(1, 3), "encoder_attention_mask_2": torch.ones(1, 2)}
    inputs |= {"encoder_hidden_states_2": torch.randn(1, 2, 8), "image_embeds": torch.randn(1, 2, 8)}
    return video(models.Hunyuan15Transformer, config, attention, ops, **inputs)


def vae(kind, settings, ops):
    with tempfile.TemporaryDirectory() as folder:
        kind(latent_channels=4, layers_per_block=1, **settings).save_pretrained(folder)
        return models.load(Path(folder), ops)(torch.randn(1, 3, 5, 16, 16)).sample


USES = {
    "gated_deltanet": language,
    "gated_deltanet, no gate": partial(language, use_gate=False),
    "gated_deltanet, sigmoid gate": partial(language, output_gate_activation="sigmoid"),
    "generate": decoding,
    **{
        f"{model.__name__}, {attention['kind']}": partial(model, attention)
        for model in (wan, hunyuan, hunyuan15)
        for attention in ({"kind": "dense"}, {"kind": "vsa", "sparsity": 0.5}, SLIDING)
    },
    "hunyuan's vae": partial(vae, diffusers.AutoencoderKLHunyuanVideo, {"block_out_channels": (32,) * 4}),
    "hunyuan15's vae": partial(vae, diffusers.AutoencoderKLHunyuanVideo15, {"block_out_channels": (8,) * 5}),
}


@torch.no_grad()
def run(use, ops):
    torch.manual_seed(0)
    return USES[use](ops)


def calls_of(op, use, bundle):
    """Return how often each set of keywords reaches a function for `op`, and the model's result."""
    calls = Counter()

    def mine(*args, **kwargs):
        calls[" ".join(sorted(kwargs))] += 1
        return getattr(Ops(), op)(*args, **kwargs)

    return calls, run(use, bundle(**{op: mine}))


if __name__ == "__main__":
    found = {use: {op: calls for op in OP_NAMES if (calls := calls_of(op, use, Ops)[0])} for use in USES}
    print("{\n" + ",\n".join(f" {json.dumps(use)}: {json.dumps(calls)}" for use, calls in found.items()) + "\n}")
    raise SystemExit

STORED = Path(__file__).parents[1] / "stored"
RELEASED_OPS = json.loads((STORED / "surface.json").read_text())["ops"]
RELEASED_CALLS = json.loads((STORED / "calls.json").read_text())
BUNDLES = {
    "given": Ops,
    "replaced": partial(replace, Ops.parse("reference")),
    "replaced twice": lambda **mine: replace(replace(Gate("reference", "cpu").ops, **mine), gelu_mlp=Ops().gelu_mlp),
}


@pytest.mark.parametrize("use", USES)
def test_a_function_for_a_released_op_gets_the_calls_that_it_did(use):
    assert RELEASED_CALLS[use]
    wanted = run(use, Ops())
    for op in RELEASED_OPS:
        then = Counter(RELEASED_CALLS[use].get(op, {}))
        for name, bundle in BUNDLES.items() if then else [("given", Ops)]:
            now, result = calls_of(op, use, bundle)
            # Decoding takes two more passes: it allocates its states, and reads a prompt's last token as a step.
            assert now.keys() == then.keys() and (now >= then if use == "generate" else now == then), (op, name)
            torch.testing.assert_close(result, wanted)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("use", ["gated_deltanet, sigmoid gate", "generate", "wan, dense"])
def test_a_pin_of_a_released_op_is_reached(use):
    assert RELEASED_CALLS[use]
    for op in RELEASED_CALLS[use]:
        gate = Gate(f"reference,{op}=fast", "cpu", on_first_use=True)
        torch.testing.assert_close(run(use, gate.ops), run(use, Ops()), atol=1e-4, rtol=1e-4)
        assert gate.certified_ops == [op]


@pytest.mark.usefixtures("uncompiled")
def test_a_fused_op_that_is_pinned_to_its_reference_runs_no_fast_part():
    gate = Gate("reference,rotary=fast,rms_norm_rotary=reference", "cpu", on_first_use=True)
    run("wan, dense", gate.ops)
    assert gate.certified_ops == [] and "rms_norm_rotary" in gate.called_ops


def test_a_chosen_scan_decodes_kda_as_the_fused_op_does():
    def generated(ops):
        torch.manual_seed(0)
        model = models.KDA(models.KDAConfig.from_dict(LANGUAGE | {"initializer_range": 0.3}), ops)
        return models.generate(model, [1, 2, 3], max_new_tokens=8, temperature=0)

    scan = Mock(wraps=Ops().kimi_delta_attention)
    assert generated(Ops(kimi_delta_attention=scan)) == generated(Ops()) and scan.call_count >= 8


@pytest.mark.parametrize(
    ("ops", "unfused"),
    [
        (Ops(), ()),
        (Ops.parse("fast,rotary=fast,gelu_mlp=reference"), ()),
        (Ops.parse("fast,rotary=triton"), ()),
        (Ops.parse("fast,rotary=reference"), ("rms_norm_rotary",)),
        (Ops.parse("fast,rotary=reference,rms_norm_rotary=fast"), ()),
        (Ops.parse("fast,kimi_delta_attention=compiled"), ("decode_delta_rule",)),
        (Ops(abs), ("gated_rms_norm", "rms_norm_rotary")),
        (Ops(rotary=abs, rms_norm_rotary=abs), ()),
        (replace(Ops.parse("fast"), gelu_mlp=abs), ()),
        (replace(Ops(rotary=abs), rms_norm_rotary=abs), ()),
    ],
)
def test_an_op_stays_fused_unless_only_a_part_is_chosen(ops, unfused):
    assert ops.unfused == unfused
