"""Measure what the guard costs.

`python -m benchmarks.guard PRESET DATA STEPS` times the trainer's audits on real activations.
`python -m benchmarks.guard loop [STEPS]` times what `twinops.Guard` adds to a sound step of transformers' Llama.
"""

import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

import twinops
from twinops.parity.guard.audit import Auditor
from twinops.parity.guard.investigation import investigate
from twinops.train import GuardConfig, LanguageModelRecipe, Trainer, resolve


def main(preset: str, data: str, steps: str) -> None:
    config = replace(resolve(preset), steps=int(steps), guard=GuardConfig())
    config = replace(config, data=replace(config.data, path=Path(data)))
    trainer = Trainer(config, LanguageModelRecipe(config), log=print)
    seconds = []
    for _ in range(config.steps):
        began, result = time.monotonic(), trainer.step()
        seconds.append(time.monotonic() - began)
        if result.problem or result.silent:
            print(result)
    step, auditor = median(seconds), Auditor(print, seed=config.seed)
    print(f"a step takes {step:.3f} s; the loss is {result.scalars['loss']:.2f}")
    audited = trainer.for_guard(config.steps + 1, micro_batches=1)
    for seed in range(3):
        for op in trainer.gate.certified_ops:
            began, finding = time.monotonic(), auditor.judge(audited, [op], seed)
            taken = time.monotonic() - began
            print(f"  {taken:.2f} s, or {taken / step:.1f} steps", finding or "")
    began = time.monotonic()
    investigate(trainer.for_guard(config.steps + 1), trainer.for_guard(trainer.last_applied))
    print(f"tracing a step and the one before takes {time.monotonic() - began:.1f} s")


def loop(steps: str = "10") -> None:
    """Time the closure from inside and `run` from outside: two separate runs would differ by more than the cost."""
    from transformers import LlamaConfig, LlamaForCausalLM

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    width, layers, tokens = (256, 4, (8, 256)) if device.type == "cpu" else (1024, 24, (8, 2048))
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // 64}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=layers, use_cache=False, **sizes)).to(
        device
    )
    optimizer, inside, added = torch.optim.AdamW(model.parameters()), [], []

    def closure() -> torch.Tensor:
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type != "cpu"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.get_device_module(device).synchronize()
        inside.append(time.perf_counter() - began)
        return loss

    with tempfile.TemporaryDirectory() as folder:
        guard = twinops.Guard(model, folder)
        for _ in range(int(steps) + 1):
            batch, calls, began = torch.randint(8192, tokens, device=device), len(inside), time.perf_counter()
            assert guard.run(closure).ok
            added.append(time.perf_counter() - began - inside[calls])
            optimizer.step()
            optimizer.zero_grad()
    passes, cost = median(inside), median(added[1:])
    print(f"{model.num_parameters() / 1e6:.1f} M weights, {batch.numel()} tokens, on {device.type}")
    print(f"the passes take {passes * 1e3:.0f} ms, and the guard adds {cost * 1e3:.2f} ms, or {cost / passes:.2%}")
    print(f"tracing the first step adds {added[0]:.2f} s, once")


if __name__ == "__main__":
    loop(*sys.argv[2:]) if sys.argv[1:2] == ["loop"] else main(*sys.argv[1:])
