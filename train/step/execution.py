"""How a run executes: device, precision, micro-batch size, and what is wrapped around the model's blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import MethodType

import torch
from torch import nn

from twinops.devices import compute_dtype as compute_dtype  # the rest of training takes it from here
from twinops.devices import pick_device
from twinops.errors import UsageError
from twinops.models.fp8 import require_fp8
from twinops.ops import describe_backend, describe_choice, parse_choice
from twinops.parity.gate.compiled_blocks import CompileCheck
from twinops.train.config import FREE, LoopConfig
from twinops.train.optim import adamw8bit
from twinops.train.parallel.layout import Layout
from twinops.train.recipe import Recipe, capabilities_of
from twinops.train.settings import flatten, to_table
from twinops.train.step import offloading, recomputing
from twinops.train.step.recomputing import Forward


def autocast_on(device: torch.device) -> torch.autocast:
    is_bf16 = compute_dtype(device.type) == torch.bfloat16
    # A cached cast from a pass without gradients would detach its weight in a later pass with gradients.
    return torch.autocast(device.type, torch.bfloat16, enabled=is_bf16, cache_enabled=False)


@dataclass(frozen=True, kw_only=True)
class Execution:
    """The settings of a config, resolved for this machine and this number of ranks."""

    device: torch.device
    micro_batch_size: int
    compile: bool
    activation_checkpointing: bool
    layout: Layout
    keep_attention: float = 0.0
    recompute_ops: bool = False
    cuda_graphs: bool = False
    keep_scans: float = 0.0
    fp8: bool = False
    memory_budget: float | str | None = None  # if set, `MemoryPlanner` chooses what blocks keep, and `wrap` does not
    can_shard: bool = True  # neither the recipe nor another setting would refuse --shard and --offload

    @classmethod
    def plan(cls, config: LoopConfig, world: int = 1) -> "Execution":
        layout, device = Layout.of(config, world), pick_device(config.device)
        # A divisor of a data group's samples gives every micro-batch one shape, and so one compile and one certificate.
        samples = config.batch_size // layout.data_groups
        size = next(
            size for size in range(min(config.micro_batch_size or samples, samples), 0, -1) if samples % size == 0
        )
        compiled = should_compile(config.compile, config.ops, device)
        if fp8 := config.precision == "fp8":
            if layout.tensor > 1:
                raise UsageError(
                    "--precision fp8 does not work with --tensor-parallel: use --shard or --sequence-parallel"
                )
            require_fp8(device)
        # Only some configs have these two settings.
        wants_graphs, keep_scans = getattr(config, "cuda_graphs", False), getattr(config, "keep_scans", 0.0)
        can_graph = compiled and device.type == "cuda" and "triton" in describe_choice("fast", device).values()
        settings = flatten(to_table(config))
        is_8bit = any(key.endswith("optimizer.name") and name == adamw8bit.NAME for key, name in settings.items())
        return cls(
            device=device,
            micro_batch_size=size,
            compile=compiled,
            activation_checkpointing=config.activation_checkpointing,
            layout=layout,
            keep_attention=config.keep_attention,
            recompute_ops=config.recompute_ops,
            cuda_graphs=wants_graphs and can_graph and layout == Layout(),
            keep_scans=keep_scans,
            fp8=fp8,
            memory_budget=None if config.memory_budget == FREE and device.type != "cuda" else config.memory_budget,
            can_shard=not is_8bit and settings.get("frozen_weights") != "fp8",
        )

    def fitted_to(self, recipe: Recipe) -> "Execution":
        """Refuse a layout that `recipe` does not support, and drop CUDA graphs unless it supports them."""
        can, name = capabilities_of(recipe), type(recipe).__name__
        shards, splits_sequences = self.layout.shards_weights, self.layout.sequence > 1
        if (shards or splits_sequences) and not (can.sharding or can.sequence_parallel):
            raise UsageError(f"{name} is only data parallel: leave the layout out")
        if shards and not can.sharding:
            raise UsageError(f"{name} cannot shard its weights: leave out --shard, --offload and --tensor-parallel")
        if splits_sequences and not can.sequence_parallel:
            raise UsageError(f"{name} has no sequence parallelism: leave out --sequence-parallel")
        return replace(
            self, cuda_graphs=self.cuda_graphs and can.cuda_graphs, can_shard=self.can_shard and can.sharding
        )

    @property
    def can_offload(self) -> bool:
        """Whether a budget may move weights and inputs to the host. FSDP and CUDA graphs own theirs."""
        is_free = not (self.layout.shards_weights or self.cuda_graphs)
        return self.memory_budget is not None and is_free and offloading.has_host(self.device)

    def autocast(self) -> torch.autocast:
        return autocast_on(self.device)

    def wrap(self, blocks: Sequence[nn.Module], check: CompileCheck) -> None:
        """Checkpoint and compile each block. Only `forward` is replaced, so names, hooks and deep copies stay."""
        if not (self.compile or self.activation_checkpointing or self.recompute_ops):
            return
        share = self.keep_attention if self.activation_checkpointing else self.keep_scans
        forwards = [self._forward_of(keeps) for keeps in recomputing.spread(len(blocks), share)]
        wrapped = {forward: check.compile(forward) if self.compile else forward for forward in set(forwards)}
        for block, forward in zip(blocks, forwards, strict=True):
            block.forward = MethodType(wrapped[forward], block)

    def _forward_of(self, keeps: bool) -> Forward:
        if self.activation_checkpointing:
            return recomputing.keeping_attention if keeps else recomputing.keeping_inputs
        if self.recompute_ops:
            return recomputing.keeping_matmuls_and_scans if keeps else recomputing.keeping_matmuls
        return recomputing.keeping_all

    def ways_to_shrink(self) -> str:
        """Return the changes that make a step smaller, other than recomputing more."""
        layout = self.layout
        ways = ["lower --micro-batch-size"] * (self.micro_batch_size > 1) + ["shorten the samples"]
        if self.can_shard:
            ways += ["add --shard"] * (layout.world > 1 and not layout.fsdp)
            ways += ["add --offload"] * (self.device.type == "cuda" and not layout.offload)
        return ", or ".join(ways)

    def describe(self) -> str:
        on_gpu = self.device.type == "cuda"
        has_bf16 = compute_dtype(self.device.type) == torch.bfloat16
        precision = "bf16 on fp32 weights" if has_bf16 else "fp32, since the card has no bf16"
        facts = [f"{torch.cuda.get_device_name(self.device)}, {precision}" if on_gpu else "CPU, fp32"]
        facts += ["FP8 matmuls"] * self.fp8
        checkpoints = self.activation_checkpointing and self.memory_budget is None
        facts += ["compiled blocks"] * self.compile + ["activation checkpointing"] * checkpoints
        return ", ".join(facts + ["a CUDA graph"] * self.cuda_graphs)


def should_compile(wanted: bool | None, ops: str, device: torch.device) -> bool:
    """Resolve the `compile` setting. None compiles on a GPU, if the choice of ops allows it."""
    # References loop in Python and read offsets on the host, which a whole graph cannot hold.
    references = [op for op, backend in parse_choice(ops).items() if backend == "reference"]
    if wanted is None:
        return device.type == "cuda" and not references and _can_compile(ops, device)
    if wanted and references:
        raise UsageError(f"compile is on, but {references[0]} runs as its reference: give --ops fast, or --no-compile")
    if wanted and not _can_compile(ops, device):
        raise UsageError(f"compile is on, but the ops run {describe_backend('uncompiled', device)}: add --no-compile")
    return wanted


def _can_compile(ops: str, device: torch.device) -> bool:
    return "uncompiled" not in describe_choice(ops, device).values()
