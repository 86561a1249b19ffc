"""The like-for-like peer of Wan: diffusers' model with compiled blocks and FastVideo's VSA."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from twinops.bench.attention_peers import FastVideoAttention
from twinops.bench.peers import torch_rotary
from twinops.models.video.attention import Grid, VideoAttention
from twinops.models.video.base import GATE, TransformerConfig
from twinops.parity.gate.compiled_blocks import compile_options
from twinops.train.video.networks import ATTENTION_LAYERS, trained_weights


class _SparseProcessor:
    """diffusers' attention processor, for self-attention by VSA. All but FastVideo's own call is compiled."""

    def __init__(self, grid: Grid, sparsity: float, device: torch.device) -> None:
        self._attend, self._rotary = FastVideoAttention().on_grid(grid, sparsity, device), torch_rotary()

    def __call__(self, attn: Any, x: Tensor, text: None, mask: None, rotary_emb: tuple[Tensor, Tensor]) -> Tensor:
        projected = attn.norm_q(attn.to_q(x)), attn.norm_k(attn.to_k(x)), attn.to_v(x), getattr(attn, GATE)(x)
        q, k, v, gate = (one.unflatten(2, (attn.heads, -1)) for one in projected)
        cos, sin = (table[0, :, 0, ::2] for table in rotary_emb)  # diffusers repeats each entry
        q, k = (self._rotary(one, cos, sin, True).to(v.dtype) for one in (q, k))
        return attn.to_out[0](self._attend(q, k, v, gate).flatten(2))


class DiffusersWan(nn.Module):
    """Takes our transformer's weights and stands in for it, so that both run under one loss and one sampler."""

    caches_text = False
    attention = VideoAttention(kind="vsa")  # the sampler asks whether it is causal

    def __init__(self, config: TransformerConfig, weights: Mapping[str, Tensor], grid: Grid, sparsity: float) -> None:
        from diffusers import WanTransformer3DModel

        super().__init__()
        self.config, self.device = config, next(iter(weights.values())).device
        self._frame = grid[1] * grid[2]
        settings = {key: x for key, x in config.to_dict().items() if key != "expand_timesteps"}
        with self.device:
            self.model: Any = WanTransformer3DModel.from_config(settings)  # type: ignore[no-untyped-call]
        processor = _SparseProcessor(grid, sparsity, self.device)
        for block in self.model.blocks:
            block.attn1.add_module(GATE, nn.Linear(config.width, config.width))
            block.attn1.set_processor(processor)
            block.compile(dynamic=False, options=compile_options())  # ours, since torch's own miscompile this block
        self.model.load_state_dict({name.replace(GATE, f"attn1.{GATE}"): x for name, x in weights.items()}, assign=True)
        self.kept = 0  # how many blocks, from the last, are not checkpointed
        self.model.enable_gradient_checkpointing(self._run_block)

    def add_lora(self, rank: int, alpha: float) -> None:
        """Train only peft's factors, in fp32, on the layers that have ours by default."""
        import peft

        config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(ATTENTION_LAYERS))  # type: ignore[arg-type]
        peft.inject_adapter_in_model(config, self.model)
        for parameter in trained_weights(self.model).values():
            parameter.data = parameter.data.float()

    def expert_at(self, timestep: float) -> None:
        return None

    def at(self, timestep: float) -> Self:
        return self

    def _run_block(self, block: Callable[..., Tensor], *args: Any) -> Any:
        is_kept = list(self.model.blocks)[::-1].index(block) < self.kept
        return block(*args) if is_kept else checkpoint(block, *args, use_reentrant=False)

    def forward(self, timestep: Tensor, sparsity: Any = None, **inputs: Tensor) -> Tensor:
        by_token = timestep if timestep.ndim == 1 else timestep.repeat_interleave(self._frame, 1)
        return self.model(timestep=by_token, **inputs).sample
