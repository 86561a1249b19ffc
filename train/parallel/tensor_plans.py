"""Tensor parallelism for a video block: each rank has some heads, and a slice of each feed-forward layer."""

from collections.abc import Callable
from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

from twinops.models.video.base import GATE

_INTO_HEADS = ("to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj", GATE)
# By how a linear layer's name ends.
_PLAN: dict[tuple[str, ...], Callable[[], ParallelStyle]] = {
    (*_INTO_HEADS, "net.0.proj", "proj_mlp"): ColwiseParallel,
    ("to_out.0", "to_add_out", "net.2"): RowwiseParallel,
    ("proj_out",): partial(RowwiseParallel, input_layouts=Replicate()),  # its input is two slices, joined
    (".linear",): partial(ColwiseParallel, output_layouts=Replicate()),  # a modulation
}


def parallelize_block(block: nn.Module, devices: DeviceMesh) -> None:
    plan = {}
    for name, layer in block.named_modules():
        for style in (style for ends, style in _PLAN.items() if name.endswith(ends)):
            if isinstance(layer, nn.Linear):
                plan[name] = style()
            else:
                # Under LoRA, only the factor on the side that is cut is cut too.
                factor = "lora_B" if isinstance(style(), ColwiseParallel) else "lora_A"
                plan |= {f"{name}.base_layer": style(), f"{name}.{factor}.default": style()}
    parallelize_module(block, devices, plan, src_data_rank=None)
