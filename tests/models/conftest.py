import pytest
import torch

from twinops.models import GatedDeltaNet, GatedDeltaNetConfig
from twinops.ops import Ops

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_heads": 2,
    "num_v_heads": 4,
    "head_dim": 8,
    "expand_v": 1.5,
    "intermediate_size": 48,
    "initializer_range": 0.2,
    "attn": {"layers": [1], "num_heads": 4, "num_kv_heads": 2},
}


@pytest.fixture(scope="session")
def build():
    def small_model(ops="reference", **changes):
        torch.manual_seed(0)
        model = GatedDeltaNet(GatedDeltaNetConfig.from_dict(SMALL | changes), Ops.parse(ops))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if "norm" in name:
                    parameter.uniform_(0.5, 1.5)
        return model

    return small_model
