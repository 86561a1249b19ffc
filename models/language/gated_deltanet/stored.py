"""From the tensors in fla's files, old or new, to the model's state dict."""

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.models.language.gated_deltanet.config import GatedDeltaNetConfig

# Old files hold these, and nothing computed with them.
_UNUSED = (".attn.D", ".attn.rotary.inv_freq")


def to_state_dict(stored: dict[str, Tensor], config: GatedDeltaNetConfig) -> dict[str, Tensor]:
    state = {name: tensor for name, tensor in stored.items() if not name.endswith(_UNUSED)}
    for layer in range(config.num_hidden_layers):
        gate, up = (f"model.layers.{layer}.mlp.{name}_proj.weight" for name in ("gate", "up"))
        if up not in state and gate in state and state[gate].shape[:1] == (2 * config.mlp_size,):
            state[gate], state[up] = (half.clone() for half in state[gate].chunk(2))
    if config.tie_word_embeddings and "lm_head.weight" in state:
        head = state.pop("lm_head.weight")
        if not torch.equal(state.setdefault("model.embeddings.weight", head), head):
            raise UsageError("tie_word_embeddings is true, but lm_head.weight differs from model.embeddings.weight")
    return state
