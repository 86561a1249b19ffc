"""A stack of Qwen3-Next layers with and without `twinops.patch`, on a GPU: `python -m benchmarks.patched`.

It has the 80B model's widths, three delta-rule layers and a softmax one, and a dense MLP as wide as the experts that a
token meets. Unpatched, transformers uses fla's kernels where they are installed, and otherwise plain PyTorch.
"""

import copy
from importlib.util import find_spec

import torch
import transformers

import twinops
from twinops.bench.measure import measure, release_memory

BATCH, TOKENS = 4, 2048


def layer_stack(**changes) -> torch.nn.Module:
    sizes = {"vocab_size": 256, "num_hidden_layers": 4, "mlp_only_layers": [0, 1, 2, 3], "intermediate_size": 5632}
    torch.manual_seed(0)
    return transformers.Qwen3NextModel(transformers.Qwen3NextConfig(**sizes | changes)).bfloat16()


def step(model: torch.nn.Module, ids: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    hidden = model(ids, use_cache=False).last_hidden_state
    hidden.backward(torch.randn(hidden.shape, device=ids.device, generator=torch.Generator(ids.device).manual_seed(0)))
    return hidden.detach()


def difference(ours: torch.nn.Module, theirs: torch.nn.Module, ids: torch.Tensor) -> str:
    pairs = [
        [step(model, ids).float(), torch.cat([x.grad.flatten() for x in model.parameters()]).float()]
        for model in (ours, theirs)
    ]
    output, gradient = ((got - wanted).norm() / wanted.norm() for got, wanted in zip(*pairs, strict=True))
    return f"the output differs by {output:.2%}, and the gradients by {gradient:.2%}"


def main() -> None:
    own, ids = layer_stack().cuda(), torch.randint(256, (BATCH, TOKENS), device="cuda")
    twinops.patch(patched := copy.deepcopy(own))
    print(
        torch.cuda.get_device_name(),
        f"transformers {transformers.__version__}, with{'out' * (not find_spec('fla'))} fla",
    )
    print(difference(patched, own, ids))
    for name, model in (("unpatched", own), ("patched", patched)):
        print(name, measure(lambda model=model: step(model, ids), 12, beyond=release_memory(), profiled=True))


if __name__ == "__main__":
    main()
