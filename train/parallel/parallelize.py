"""Shard a model that is on the meta device over the ranks, and then load each rank's shards."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from twinops.train.parallel.layout import REPLICATE, SHARD, TENSOR, Mesh
from twinops.train.parallel.shards import box_of, is_sharded_along, local
from twinops.train.step import execution

TensorSink = Callable[[str, Tensor], None]


def parallelize(
    model: nn.Module,
    mesh: Mesh,
    blocks: Sequence[nn.Module],
    roots: Sequence[nn.Module] | None = None,
    *,
    tensor_plan: Mapping[str, str] | None = None,
    fp32_layers: Collection[nn.Module] = (),
) -> None:
    """Apply tensor parallelism and FSDP, as the mesh's layout says.

    `roots` are the modules that the loss calls, if that is not `model` itself. `tensor_plan` maps the end of a linear
    layer's name in a block to a style of `_apply_tensor_plan`. `fp32_layers` opt out of autocast.
    """
    if mesh.layout.tensor > 1:
        assert tensor_plan, "tensor parallelism needs the model's plan"
        for block in blocks:
            _apply_tensor_plan(block, tensor_plan, mesh.devices[TENSOR])
    if mesh.layout.fsdp:
        _apply_fsdp(mesh, blocks, roots or [model], fp32_layers)


def _apply_tensor_plan(block: nn.Module, tensor_plan: Mapping[str, str], devices: DeviceMesh) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module

    styles: dict[str, Callable[[], ParallelStyle]] = {
        "colwise": ColwiseParallel,
        "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
        "rowwise": RowwiseParallel,
        "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
    }
    plan: dict[str, ParallelStyle] = {}
    for name, layer in block.named_modules():
        for style in (style for end, style in tensor_plan.items() if name.endswith(end)):
            # Under LoRA, only the factor on the sharded side is sharded too.
            factor = "lora_B" if style.startswith("colwise") else "lora_A"
            targets = [name] if isinstance(layer, nn.Linear) else [f"{name}.base_layer", f"{name}.{factor}.default"]
            plan |= {target: styles[style]() for target in targets}
    parallelize_module(block, devices, plan, src_data_rank=None)


def _apply_fsdp(
    mesh: Mesh, blocks: Sequence[nn.Module], roots: Sequence[nn.Module], fp32_layers: Collection[nn.Module]
) -> None:
    """Shard the matrices. A block's are all-gathered in the autocast dtype, and the others in fp32.

    FSDP gives a unit one dtype, which would round norm weights and decay rates. So small tensors stay replicated.
    """
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

    # No model here changes a block's output in place, which is what this warns against.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
    layout = mesh.layout
    devices = mesh.devices[REPLICATE, SHARD] if layout.replicate > 1 else mesh.devices[SHARD]
    offload = CPUOffloadPolicy(pin_memory=devices.device_type == "cuda") if layout.offload else OffloadPolicy()
    in_compute_dtype = MixedPrecisionPolicy(
        execution.compute_dtype(devices.device_type), torch.float32, cast_forward_inputs=False
    )
    replicated = {x for block in blocks for x in block.parameters()} - autocast_weights(blocks, fp32_layers)
    replicated |= {x for root in roots for x in root.parameters() if x.ndim < 2}
    for unit in (*blocks, *roots):
        # FSDP would keep a root's weights gathered, and so stale, after a pass without gradients.
        sharded = fully_shard(
            unit,
            mesh=devices,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False) if unit in roots else in_compute_dtype,
            offload_policy=offload,
            ignored_params=replicated,
        )
        # Each rank's loss is already its share of the step's, so gradients are summed and not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
    for root in roots:
        root.register_forward_pre_hook(_hide_host_scalars, with_kwargs=True, prepend=True)
        root.register_forward_pre_hook(_show_host_scalars, with_kwargs=True)


class _HostScalar:
    """Hides a CPU scalar from FSDP, which moves a root's tensor arguments to the GPU. VSA reads one on the host."""

    def __init__(self, scalar: Tensor) -> None:
        self.scalar = scalar


def _hide_host_scalars(root: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    hidden = {name: _HostScalar(x) for name, x in kwargs.items() if isinstance(x, Tensor) and x.is_cpu and not x.ndim}
    return args, kwargs | hidden


def _show_host_scalars(root: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, {name: x.scalar if isinstance(x, _HostScalar) else x for name, x in kwargs.items()}


def autocast_weights(blocks: Iterable[nn.Module], fp32_layers: Collection[nn.Module]) -> set[Tensor]:
    """Return the weights in `blocks` that autocast rounds to the compute dtype."""
    layers = (layer for block in blocks for layer in block.modules() if layer not in fp32_layers)
    return {layer.weight for layer in layers if isinstance(layer, nn.Linear | nn.Conv3d)}


class Materializer(AbstractContextManager["Materializer"]):
    """Allocates a sharded model's parameters. On exit, every one must have been given its value."""

    def __init__(self, model: nn.Module, mesh: Mesh, device: torch.device) -> None:
        assert not any(True for _ in model.buffers()), "a buffer would lose its value"
        model.to_empty(device="cpu" if mesh.layout.offload else device)
        for layer in model.modules() if mesh.layout.offload else ():
            for name, x in layer.named_parameters(recurse=False):
                if not is_sharded_along(x, SHARD):
                    setattr(layer, name, nn.Parameter(x.detach().to(device), x.requires_grad))
        self.parameters = dict(model.named_parameters())
        self._empty = set(self.parameters)

    def __exit__(self, kind: object, *_: object) -> None:
        assert kind is not None or not self._empty, f"{min(self._empty)} was given no value"

    def load(self, name: str, whole: Tensor) -> None:
        """Copy this rank's shard of `whole` into a parameter. Of a memory-mapped tensor, no more is read."""
        parameter = self.parameters[name]
        local(parameter).copy_(whole.detach()[box_of(parameter).slices])
        self._empty.discard(name)


def init_layer_by_layer(build: Callable[[], nn.Module], device: torch.device, take: TensorSink) -> None:
    """Draw the same weights as `build` on `device`, but pass each layer's to `take` and free them once it is built."""
    made: list[nn.Parameter] = []

    def release(layer: nn.Module | None) -> None:
        for x in () if layer is None else layer.parameters():
            if (name := waiting.pop(x, None)) is not None:
                take(name, x)
                x.data = x.new_empty(0)

    with torch.device("meta"), register_module_parameter_registration_hook(lambda _, __, x: made.append(x)):
        names = {x: name for name, x in build().named_parameters()}
    upcoming, waiting = (names[x] for x in made), dict[nn.Parameter, str]()
    with (
        device,
        register_module_parameter_registration_hook(lambda _, __, x: waiting.update({x: next(upcoming)})),
        register_module_module_registration_hook(lambda _, __, layer: release(layer)),
    ):
        release(build())
