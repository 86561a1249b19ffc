"""Small transformers models with weights that hide no fault."""

import pytest
import torch
import transformers
from packaging.version import Version

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "bos_token_id": 1, "eos_token_id": 2}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 16}
EXPERTS = {
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
MODELS = {"qwen3_next": HYBRID | EXPERTS, "qwen3_5_text": HYBRID, "qwen3_5_moe_text": HYBRID | EXPERTS}
MODELS |= {name: {} for name in ("llama", "qwen3", "gemma2", "olmo2")}
INDEXED = {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 8}
# An indexer with few heads scores many keys 0, and which of those it picks then follows the length of the row.
INDEXED |= {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
INDEXED |= {"indexer_compress_ratio": 2}
NGRAMS = {"ple_layer_ids": [1], "ngram_vocab_size_base": 50, "heads_per_ngram": 2}
WINDOWED = {"layer_types": [*HYBRID["layer_types"], "sliding_attention"], "num_hidden_layers": 3, "sliding_window": 4}
OTHER_HYBRIDS = {
    "qwen4_text": HYBRID | INDEXED,
    "qwen4_moe_text": HYBRID | EXPERTS | INDEXED | NGRAMS,
    "qwen4_exp_text": HYBRID | EXPERTS | INDEXED | NGRAMS,
    "olmo_hybrid": HYBRID,
    "lara_mini": HYBRID | EXPERTS | WINDOWED,
}
LATENT = {"layer_types": HYBRID["layer_types"], "kv_lora_rank": 16, "num_key_value_heads": 4}
LATENT |= {"mlp_layer_types": ["dense"] * 2, "linear_head_dim": 8, "linear_num_heads": 2}
GLM = {"layer_types": INDEXED["layer_types"], "q_lora_rank": 16, "qk_nope_head_dim": 16, "v_head_dim": 16, "hc_mult": 2}
GLM |= {"index_topk": 16, "index_head_dim": 16, "index_n_heads": 32, "index_kpool": 2, "hc_sinkhorn_iters": 3}
if "indexed_attention" not in transformers.configuration_utils.ALLOWED_LAYER_TYPES:  # as in 5.17
    GLM["layer_types"] = ["linear_attention", "deepseek_sparse_attention"]
    OTHER_HYBRIDS["qwen4_exp_text"]["layer_types"] = HYBRID["layer_types"]
KIMI = {"kimi_linear": LATENT, "bailing_hybrid": LATENT, "glm5_next_text": LATENT | GLM}
HYBRIDS = {name: sizes for name, sizes in MODELS.items() if sizes} | OTHER_HYBRIDS | KIMI
IDS = torch.randint(3, 50, (2, 11), generator=torch.Generator().manual_seed(0))


def shaken(model):
    """Norm weights and adapters start at values that would hide a fault."""
    with torch.no_grad():
        for x in model.parameters():
            x += 0.1 * torch.randn_like(x)
    return model


def require_model_type(name):
    if name not in transformers.CONFIG_MAPPING and Version(transformers.__version__) < Version("5.27"):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")


def language_model(name, **changes):
    require_model_type(name)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **SIZES | HYBRIDS.get(name, {}) | changes)
    if name == "glm5_next_text":  # it has a head only as a model for text and pictures
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        config = transformers.Glm5NextConfig(
            text_config=config, vision_config=vision | {"projection_intermediate_size": 8}
        )
        return shaken(transformers.Glm5NextForConditionalGeneration(config))
    return shaken(transformers.AutoModelForCausalLM.from_config(config))


def assert_same_gradients(ours, theirs, run):
    results = []
    for model in (ours, theirs):
        out = run(model)
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
        results.append(
            {"output": out.detach()} | {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
        )
    assert results[0].keys() == results[1].keys()
    floor = 1e-6 * max(x.norm() for x in results[1].values())
    for name, x in results[1].items():
        assert (results[0][name] - x).norm() <= 1e-4 * x.norm() + floor, name
