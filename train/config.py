"""Every setting of a run. `LoopConfig` is what the loop reads; `TrainConfig` adds what the recipe reads."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path

from twinops.errors import UsageError
from twinops.models import GatedDeltaNetConfig
from twinops.models._settings import MAX_SIZE
from twinops.ops import parse_choice

__all__ = [
    "CheckpointConfig",
    "GuardConfig",
    "LoggingConfig",
    "LoopConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "SampleConfig",
    "TextConfig",
    "TrainConfig",
    "ValidationConfig",
]


def require(holds: bool, key: str, wanted: str, value: object) -> None:
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}")


def at_least(lowest: int, key: str, value: float) -> None:
    require(lowest <= value < math.inf, key, f"a finite number, at least {lowest}", value)


def within(lowest: int, highest: int, key: str, value: int) -> None:
    at_least(lowest, key, value)
    require(value <= highest, key, f"at most {highest:,}", value)


def above_zero(key: str, value: float | None) -> None:
    require(value is None or 0 < value < math.inf, key, "a finite number above 0", value)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    name: str = "adamw"
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    warmup_share: float = 0.05
    final_lr_share: float = 0.1
    clip_norm: float = 1.0  # 0 turns clipping off
    momentum: float = 0.95  # Muon's
    muon_scale: str = "match_rms_adamw"  # so that one learning rate suits both optimizers; or "original"

    def __post_init__(self) -> None:
        require(self.name in ("adamw", "muon"), "optimizer.name", "adamw or muon", self.name)
        require(0 <= self.momentum < 1, "optimizer.momentum", "at least 0 and below 1", self.momentum)
        scale = self.muon_scale
        require(scale in ("match_rms_adamw", "original"), "optimizer.muon_scale", "match_rms_adamw or original", scale)
        at_least(0, "optimizer.lr", self.lr)
        require(all(0 <= beta < 1 for beta in self.betas), "optimizer.betas", "at least 0 and below 1", self.betas)
        above_zero("optimizer.eps", self.eps)
        at_least(0, "optimizer.weight_decay", self.weight_decay)
        require(0 <= self.warmup_share <= 1, "optimizer.warmup_share", "from 0 to 1", self.warmup_share)
        require(0 <= self.final_lr_share <= 1, "optimizer.final_lr_share", "from 0 to 1", self.final_lr_share)
        at_least(0, "optimizer.clip_norm", self.clip_norm)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    every: int = 500  # 0 saves only at the end and on a signal
    keep: int = 3
    snapshot_every: int = 0  # weights alone, which are all kept; 0 for none

    def __post_init__(self) -> None:
        at_least(0, "checkpoint.every", self.every)
        at_least(1, "checkpoint.keep", self.keep)
        at_least(0, "checkpoint.snapshot_every", self.snapshot_every)


@dataclass(frozen=True, kw_only=True)
class ValidationConfig:
    every: int = 500  # 0 turns validation off
    samples: int = 64

    def __post_init__(self) -> None:
        at_least(0, "validation.every", self.every)
        at_least(1, "validation.samples", self.samples)


@dataclass(frozen=True, kw_only=True)
class LoggingConfig:
    every: int = 10  # steps between printed lines, when the output is not a terminal
    tensorboard: bool = True
    wandb_project: str | None = None

    def __post_init__(self) -> None:
        at_least(1, "logging.every", self.every)
        require(self.wandb_project != "", "logging.wandb_project", "a name", self.wandb_project)


@dataclass(frozen=True, kw_only=True)
class GuardConfig:
    policy: str = "skip"
    spike_factor: float = 50.0  # over the median of recent gradient norms; 0 turns it off
    audit_every: int | None = None  # None audits within a share of the run's time, and 0 never
    captures: int = 5  # the most that a run keeps

    def __post_init__(self) -> None:
        require(self.policy in ("stop", "skip", "pin"), "guard.policy", "stop, skip or pin", self.policy)
        factor = self.spike_factor
        require(factor == 0 or 1 < factor < math.inf, "guard.spike_factor", "0, or a finite number above 1", factor)
        at_least(0, "guard.audit_every", self.audit_every or 0)
        at_least(0, "guard.captures", self.captures)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig:
    replicate: int | None = None  # None takes the ranks that are left
    shard: int | None = None  # None leaves FSDP out
    sequence: int = 1
    tensor: int = 1
    offload: bool = False
    overlap: bool = True  # of exchanges with computing
    timeout: float = 600.0  # seconds for which a rank waits for another

    def __post_init__(self) -> None:
        for key in ("replicate", "shard", "sequence", "tensor"):
            at_least(1, f"parallel.{key}", 1 if (size := getattr(self, key)) is None else size)
        require(1 <= self.timeout <= 1e6, "parallel.timeout", "from 1 to 1000000 seconds", self.timeout)

    @property
    def fsdp(self) -> bool:
        return self.shard is not None or self.offload


@dataclass(frozen=True, kw_only=True)
class LoopConfig:
    steps: int = 1000
    batch_size: int = 16
    micro_batch_size: int | None = None  # an upper bound; None takes the batch in one piece
    seed: int = 0
    ops: str = "fast"
    device: str = "auto"
    compile: bool | None = None  # None compiles on a GPU, unless an op is pinned to its reference
    activation_checkpointing: bool = False
    keep_attention: float = 0.0  # the share of checkpointed blocks that keep their self-attention's result
    recompute_ops: bool = False  # without checkpointing: blocks keep little but their matrix products' results
    max_skipped_in_a_row: int = 10
    optimizer: OptimizerConfig = field(default_factory=OptimizerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    guard: GuardConfig = field(default_factory=GuardConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        at_least(1, "steps", self.steps)
        within(1, MAX_SIZE, "batch_size", self.batch_size)
        if self.micro_batch_size is not None:
            at_least(1, "micro_batch_size", self.micro_batch_size)
        require(0 <= self.seed < 2**63, "seed", "at least 0 and below 2**63", self.seed)
        known_device = re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", self.device) is not None
        require(known_device, "device", "auto, cpu, cuda or cuda:N", self.device)
        require(0 <= self.keep_attention <= 1, "keep_attention", "from 0 to 1", self.keep_attention)
        at_least(0, "max_skipped_in_a_row", self.max_skipped_in_a_row)
        parse_choice(self.ops)

    @property
    def model_parts(self) -> tuple[int, int]:
        """What the sequence-parallel and the tensor-parallel size must divide. Every size divides 0."""
        return 1, 1


@dataclass(frozen=True, kw_only=True)
class TextConfig:
    path: Path | None = None  # None is Python's own reference manual
    tokenizer: str | None = None
    sequence_length: int = 2048
    validation_share: float = 0.01

    def __post_init__(self) -> None:
        within(2, MAX_SIZE, "data.sequence_length", self.sequence_length)
        share = self.validation_share
        require(0 <= share < 1, "data.validation_share", "at least 0 and below 1", share)


@dataclass(frozen=True, kw_only=True)
class SampleConfig:
    prompt: str = "The "
    tokens: int = 0
    temperature: float = 0.8
    top_k: int = 40

    def __post_init__(self) -> None:
        at_least(0, "sample.tokens", self.tokens)
        at_least(0, "sample.temperature", self.temperature)
        at_least(1, "sample.top_k", self.top_k)


@dataclass(frozen=True, kw_only=True)
class TrainConfig(LoopConfig):
    start_from: Path | None = None  # its weights are the start, and its sizes replace `model`
    model: GatedDeltaNetConfig = field(default_factory=GatedDeltaNetConfig)
    data: TextConfig = field(default_factory=TextConfig)
    sample: SampleConfig = field(default_factory=SampleConfig)
    cuda_graphs: bool = False  # with compiled blocks, in one process
    keep_scans: float = 0.0  # under recompute_ops, the share of blocks that also keep their scan's results

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.keep_scans <= 1, "keep_scans", "from 0 to 1", self.keep_scans)

    @property
    def model_parts(self) -> tuple[int, int]:
        return 0, 1
