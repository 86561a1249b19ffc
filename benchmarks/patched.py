"""Four layers of a patched hybrid, beside transformers with fla and Liger: `python -m benchmarks.patched`.

Each model has its published widths and vocabulary, three delta-rule layers and a softmax one, and dense MLPs as wide
as the experts that a token meets. A step is the forward pass with the loss, and the backward pass, in bf16.
"""

import argparse
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from types import MethodType

import torch
import transformers
from torch import Tensor, nn

import twinops
from twinops.bench.measure import kernel_times, measure, release_memory
from twinops.bench.peers import import_fla
from twinops.ops import OP_NAMES, Ops
from twinops.parity.gate.first_use import Host, hosted_by

BATCH = 4  # of `benchmarks.gate`, as are the next two functions
LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"], "use_cache": False}
# The config classes' defaults are the widths of Qwen3.5-9B and of Kimi-Linear-48B-A3B.
MODELS = {"qwen3_5_text": {}, "kimi_linear": {"mlp_layer_types": ["dense"] * 4}}
TINY = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "pad_token_id": 0, "bos_token_id": 1}
TINY |= {"eos_token_id": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "linear_num_heads": 1}
TINY |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_head_dim": 32}
TINY |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}


def layer_stack(**changes) -> nn.Module:
    """Return four Qwen3-Next layers at the 80B model's widths, with no head."""
    sizes = {"vocab_size": 256, "num_hidden_layers": 4, "mlp_only_layers": [0, 1, 2, 3], "intermediate_size": 5632}
    torch.manual_seed(0)
    return transformers.Qwen3NextModel(transformers.Qwen3NextConfig(**sizes | changes)).bfloat16()


def step(model: nn.Module, ids: Tensor) -> Tensor:
    model.zero_grad()
    hidden = model(ids, use_cache=False).last_hidden_state
    hidden.backward(torch.randn(hidden.shape, device=ids.device, generator=torch.Generator(ids.device).manual_seed(0)))
    return hidden.detach()


def with_liger(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """Return the loss of the model under Liger. It has no patch for Kimi Linear, which gets the same parts by hand."""
    from liger_kernel.transformers import LigerSwiGLUMLP, apply_liger_kernel_to_qwen3_5
    from liger_kernel.transformers.functional import liger_rms_norm
    from liger_kernel.transformers.model.loss_utils import LigerForCausalLMLoss

    if model.config.model_type != "kimi_linear":
        apply_liger_kernel_to_qwen3_5(model=model)
        return lambda ids: model(ids, labels=ids).loss
    for layer in model.model.layers:
        layer.mlp.forward = MethodType(LigerSwiGLUMLP.forward, layer.mlp)
    for norm in (one for one in model.modules() if type(one).__name__.endswith("RMSNorm")):
        norm.forward = MethodType(lambda self, x: liger_rms_norm(x, self.weight, self.variance_epsilon), norm)
    return lambda ids: LigerForCausalLMLoss(model.model(ids)[0], model.lm_head.weight, ids, model.config.hidden_size)


def contenders(name: str, given: argparse.Namespace, ids: Tensor) -> Iterator[tuple[str, nn.Module, Callable]]:
    """Yield (label, model, loss), all on one model. Liger comes last, since its patch cannot be undone."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **LAYERS | MODELS[name] | (TINY if given.tiny else {}))
    with ids.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="float32" if given.tiny else "bfloat16")
    model.train()

    def loss(ids: Tensor) -> Tensor:
        return model(ids, labels=ids).loss

    for skip_logits in (True, False) if given.logits else (True,):
        with twinops.patch(model, ops=given.ops, log=None, skip_logits=skip_logits):
            if not given.unchecked:
                with torch.no_grad():  # so that the checks have the activations' memory
                    loss(ids)
            yield "patched" if skip_logits else "patched, with logits", model, loss
    if not given.alone:
        yield "fla and Liger", model, with_liger(model)


def train_step(model: nn.Module, loss: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
    model.zero_grad()
    (value := loss(ids)).backward()
    return value.detach()


def compare(name: str, given: argparse.Namespace, device: str) -> None:
    shape = (2, 8) if given.tiny else (given.batch, given.tokens)
    ids = torch.randint(64 if given.tiny else 150_000, shape, generator=torch.Generator().manual_seed(0)).to(device)
    print(f"\n{name}, {shape[0]} x {shape[1]} tokens", flush=True)
    first, times = None, {}
    for label, model, loss in contenders(name, given, ids):
        run = partial(train_step, model, loss, ids)
        value = float(run())
        gradients = torch.cat([x.grad.flatten() for x in model.model.layers[0].parameters()]).float().cpu()
        first = gradients if first is None else first
        line = f"{label:30} loss {value:.4f}, layer 0's gradients {(gradients - first).norm() / first.norm():.2%} apart"
        if device == "cuda":
            release_memory()
            found = measure(run, 5, beyond=0, profiled=True)
            times[label] = found.wall_ms
            line += f", wall {found.wall_ms:.1f} ms, kernels {found.kernel_ms:.1f} ms, {found.peak_mib / 1024:.2f} GiB"
            for kernel, ms in list(kernel_times(run, 1).items())[: given.kernels]:
                line += f"\n    {ms:7.2f} ms  {kernel[:100]}"
        print(line, flush=True)
    if "fla and Liger" in times:
        print(f"patched is {times['fla and Liger'] / times['patched']:.2f} times as fast as fla and Liger")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=MODELS, help="by default, both")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--ops", default="fast")
    parser.add_argument("--kernels", type=int, default=0, help="list this many of the slowest kernels")
    parser.add_argument("--unchecked", action="store_true", help="go around the gate, which saves its time and memory")
    parser.add_argument("--tiny", action="store_true", help="small, and in fp32")
    parser.add_argument("--logits", action="store_true", help="also time the patch without skip_logits")
    parser.add_argument("--alone", action="store_true", help="without fla and Liger")
    given, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not given.tiny:
        parser.error("torch sees no GPU: for a dry run on a CPU, add --tiny --alone")
    if not given.alone:
        import_fla()  # before transformers looks for it
    warnings.filterwarnings("error", "the patched model uses its own loss")
    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    convolution = "causal-conv1d" if find_spec("causal_conv1d") else "PyTorch's convolution"
    print(f"{machine}, transformers {transformers.__version__} with {convolution}")
    unchecked = Host(Ops.parse(given.ops), device, dict.fromkeys(OP_NAMES, ("fast",)), lambda op, backend: None)
    with hosted_by(unchecked) if given.unchecked else nullcontext():
        for name in [given.model] if given.model else MODELS:
            compare(name, given, device)


if __name__ == "__main__":
    main()
