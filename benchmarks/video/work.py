"""The arithmetic that a step of Wan needs, with all weights trained. Recomputation does not count."""

import time

import torch
from torch import nn


class CountedWork:
    def __init__(self, blocks):
        self.steps, self._flops = [], 0.0  # (flops, seconds) for each
        for block in blocks:
            if hasattr(block, "attn2"):
                block.register_forward_pre_hook(self._count)

    def timed(self, step):
        self._flops, began = 0.0, time.monotonic()
        step()
        self.steps.append((self._flops, time.monotonic() - began))

    def _count(self, block, arguments):
        x, text, _, _, layout, *cached = arguments
        batch, tokens, width = x.shape
        on_text = (block.attn2.to_k, block.attn2.to_v)
        layers = [layer for layer in block.modules() if isinstance(layer, nn.Linear)]
        linear = sum(2 * layer.weight.numel() * (text.shape[1] if layer in on_text else tokens) for layer in layers)
        keys = tokens * (1 - float(layout.sparsity) if block.attention.kind == "vsa" else 1) + text.shape[1]
        if block.attention.is_causal:  # a block sees itself and the earlier ones, up to the window
            one, frames = block.attention, layout.grid[0]
            before = sum(k.shape[1] for spans in cached for k, _ in spans) * frames / tokens
            seen = (before + min(frames, (n // one.block_frames + 1) * one.block_frames) for n in range(frames))
            keys = sum(min(one.window_frames, count) for count in seen) * tokens / frames**2 + text.shape[1]
        attention = 4 * tokens * keys * width
        self._flops += batch * (3 * linear + 3.5 * attention if torch.is_grad_enabled() else linear + attention)
