"""The settings of a run. `LoopConfig` is what the loop reads; `TrainConfig` adds what a language model needs.

A field declares its constraints, and whether a resumed run may change it. It may if that leaves the maths as it is, up
to rounding. Data and video models may move, since their fingerprints are compared instead. A branch may change more.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field

from twinops.errors import UsageError
from twinops.models import GatedDeltaNetConfig
from twinops.models._settings import MAX_SIZE, Satisfies, Settings, one_of
from twinops.models.language import LanguageConfig
from twinops.ops import parse_choice
from twinops.train.settings import Clears, Mark

__all__ = [
    "CheckpointConfig",
    "GuardConfig",
    "LoggingConfig",
    "LoopConfig",
    "OptimizerConfig",
    "ParallelConfig",
    "SampleConfig",
    "SourceConfig",
    "TextConfig",
    "TrainConfig",
    "ValidationConfig",
]

# From Python, any kind of number will do, such as NumPy's, steps=1e5 or False. A table is held to the declared type.
_FINITE = Satisfies("a finite number", lambda x: -math.inf < x < math.inf)
Integer = Annotated[int, _FINITE, AfterValidator(lambda x: int(x) if x == int(x) else x)]
Number = Annotated[float, _FINITE, AfterValidator(lambda x: int(x) if isinstance(x, bool) else x)]
Switch = Annotated[bool, Satisfies("true or false", (False, True).__contains__), AfterValidator(bool)]

Natural = Annotated[Integer, Field(ge=0, description="a finite number, at least 0")]
Count = Annotated[Integer, Field(ge=1, description="a finite number, at least 1")]
NonNegative = Annotated[Number, Field(ge=0, description="a finite number, at least 0")]
Positive = Annotated[Number, Field(gt=0, description="a finite number above 0")]
Share = Annotated[Number, Field(ge=0, le=1, description="from 0 to 1")]
BelowOne = Annotated[Number, Field(ge=0, lt=1, description="at least 0 and below 1")]

_BatchSize = Annotated[Integer, Field(ge=1, le=MAX_SIZE, description=f"at least 1 and at most {MAX_SIZE:,}")]
_Length = Annotated[Integer, Field(ge=2, le=MAX_SIZE, description=f"at least 2 and at most {MAX_SIZE:,}")]
_Device = Annotated[
    str, Field(strict=True, pattern=r"^(auto|cpu|cuda(:[1-9]?[0-9])?)$", description="auto, cpu, cuda or cuda:N")
]
_Seed = Annotated[Integer, Field(ge=0, lt=2**63, description="at least 0 and below 2**63")]
_TextFormat = Annotated[str, one_of("text", "jsonl", "parquet", "arrow")]
_Name = Annotated[str, Satisfies("a name", lambda name: isinstance(name, str) and name != "")]
_WSD_KEYS = "decay_steps", "decay_share", "decay_shape"
_Schedule = Annotated[str, one_of("cosine", "wsd"), *(Clears(key, when="cosine") for key in _WSD_KEYS)]
_SpikeFactor = Annotated[
    float,
    Satisfies("0, or a finite number above 1", lambda x: _FINITE.test(x) and (x == 0 or x > 1)),
    AfterValidator(float),
]
FREE = "free"
_Budget = Annotated[
    float | str | None,
    Satisfies(f"a number of GiB above 0, {FREE} or none", lambda x: x in (None, FREE) or 0 < _as_gib(x) < math.inf),
    AfterValidator(lambda x: x if x in (None, FREE) else _as_gib(x)),
]
_BY_HAND = Clears("memory_budget")
_KEPT_BY_HAND = {"activation_checkpointing", "keep_attention", "recompute_ops", "keep_scans"}


def _as_gib(value: float | str) -> float:
    """Return a budget's number. It is text when it comes from the command line."""
    return float(value.lower().removesuffix("gib")) if isinstance(value, str) else float(value)


def require_one_way_to_keep(config: "LoopConfig", given: Iterable[str], budget_as: str = "memory_budget") -> None:
    """Refuse a config whose budget would overrule one of the `given` keys."""
    if config.memory_budget is not None and (by_hand := _KEPT_BY_HAND & {key.lower() for key in given}):
        raise UsageError(f"{budget_as} and {min(by_hand)} both say what the blocks keep: give only one")


def require(holds: bool, key: str, wanted: str, value: object) -> None:
    """Check a rule that spans several fields, with an error worded like that of a field's own constraint."""
    if not holds:
        raise UsageError(f"{key} must be {wanted}, not {value!r}")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Settings, section="optimizer"):
    name: Annotated[str, one_of("adamw", "adamw8bit", "muon"), Mark.FIXED] = "adamw"
    lr: NonNegative = 1e-3
    betas: Annotated[tuple[BelowOne, BelowOne], Field(description="two numbers, at least 0 and below 1")] = (0.9, 0.95)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.1
    schedule: _Schedule = "cosine"  # wsd: warm-up, stable, decay
    schedule_start: Natural = 0  # the step after which it begins, for a branch that warms up again
    warmup_share: Annotated[Share, Clears("warmup_steps")] = 0.05
    warmup_steps: Natural | None = None  # in place of the share
    decay_share: Annotated[Share, Clears("decay_steps")] = 0.2
    decay_steps: Natural | None = None
    decay_shape: Annotated[str, one_of("linear", "cosine", "1-sqrt")] = "linear"
    final_lr_share: Share = 0.1
    clamp_at_floor: Switch = False  # the decay heads for 0, and stops where it meets the floor
    clip_norm: NonNegative = 1.0  # 0 turns clipping off
    momentum: BelowOne = 0.95  # Muon's
    # With the default, one learning rate suits both optimizers.
    muon_scale: Annotated[str, one_of("match_rms_adamw", "original")] = "match_rms_adamw"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schedule == "cosine":
            for key in _WSD_KEYS:
                if getattr(self, key) != (default := getattr(OptimizerConfig, key)):
                    raise UsageError(
                        f"optimizer.{key} is for --schedule wsd. The cosine decays from the end of the warm-up, "
                        f"and needs it left at {'none' if default is None else default}"
                    )
        elif self.warmup_steps is None and self.decay_steps is None:
            shares = self.warmup_share + self.decay_share
            require(shares <= 1, "optimizer.warmup_share plus decay_share", "at most 1", shares)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Settings, section="checkpoint"):
    every: Natural = 500  # 0 saves only at the end and on a signal
    keep: Count = 3
    keep_every: Natural = 0  # steps between checkpoints that are never dropped, to branch from; 0 for none
    snapshot_every: Natural = 0  # steps between copies of the weights alone, which are all kept; 0 for none


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Settings, section="validation"):
    every: Natural = 500  # 0 turns validation off
    samples: Count = 64


@dataclass(frozen=True, kw_only=True)
class LoggingConfig(Settings, section="logging"):
    every: Count = 10  # steps between printed lines, when the output is not a terminal
    tensorboard: Switch = True
    wandb_project: Annotated[str | None, Satisfies("a name", lambda name: name != "")] = None


@dataclass(frozen=True, kw_only=True)
class GuardConfig(Settings, section="guard"):
    policy: Annotated[str, one_of("stop", "skip", "pin")] = "skip"
    spike_factor: _SpikeFactor = 50.0  # times the median of recent gradient norms; 0 turns it off
    audit_every: Natural | None = None  # None audits within a share of the run's time, and 0 never
    captures: Natural = 5  # the most that a run keeps


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Settings, section="parallel"):
    replicate: Count | None = None  # None takes the ranks that are left
    shard: Count | None = None  # None leaves FSDP out
    sequence: Count = 1
    tensor: Count = 1
    offload: Switch = False
    overlap: Switch = True  # of communication with compute
    timeout: Annotated[Number, Field(ge=1, le=1e6, description="from 1 to 1000000 seconds")] = 600.0  # of a collective

    @property
    def fsdp(self) -> bool:
        return self.shard is not None or self.offload


@dataclass(frozen=True, kw_only=True)
class LoopConfig(Settings):
    steps: Annotated[Count, Mark.MAY_GROW, Mark.MAY_BRANCH] = 1000
    batch_size: _BatchSize = 16
    micro_batch_size: Annotated[Count | None, Mark.MAY_CHANGE] = None  # an upper bound; None is the batch
    seed: _Seed = 0
    branch_from: Annotated[Path | None, Mark.MAY_BRANCH] = None  # a checkpoint of another run, to go on from
    ops: Annotated[str, Mark.MAY_CHANGE] = "fast"
    device: Annotated[_Device, Mark.MAY_CHANGE] = "auto"
    # None compiles on a GPU, unless an op is pinned to its reference.
    compile: Annotated[Switch | None, Mark.MAY_CHANGE] = None
    precision: Annotated[str, one_of("bf16", "fp8"), Mark.MAY_CHANGE] = "bf16"  # of the blocks' large matmuls
    # GiB on each device, which choose what the blocks keep. None, and FREE on a CPU, leave that to the next three.
    memory_budget: Annotated[_Budget, Mark.MAY_CHANGE] = None
    activation_checkpointing: Annotated[Switch, Mark.MAY_CHANGE, _BY_HAND] = False
    # The share of checkpointed blocks that keep their self-attention's output.
    keep_attention: Annotated[Share, Mark.MAY_CHANGE, _BY_HAND] = 0.0
    # Without activation checkpointing: blocks keep little but the outputs of their matmuls.
    recompute_ops: Annotated[Switch, Mark.MAY_CHANGE, _BY_HAND] = False
    max_skipped_in_a_row: Annotated[Natural, Mark.MAY_CHANGE] = 10
    optimizer: Annotated[OptimizerConfig, Mark.MAY_BRANCH] = field(default_factory=OptimizerConfig)
    checkpoint: Annotated[CheckpointConfig, Mark.MAY_CHANGE] = field(default_factory=CheckpointConfig)
    validation: Annotated[ValidationConfig, Mark.MAY_CHANGE] = field(default_factory=ValidationConfig)
    guard: Annotated[GuardConfig, Mark.MAY_CHANGE] = field(default_factory=GuardConfig)
    logging: Annotated[LoggingConfig, Mark.MAY_CHANGE] = field(default_factory=LoggingConfig)
    parallel: Annotated[ParallelConfig, Mark.MAY_CHANGE] = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        parse_choice(self.ops)
        for one in fields(self):
            if is_dataclass(one.default_factory) and not is_dataclass(value := getattr(self, one.name)):
                raise UsageError(f"{one.name} is a section, and must be a config object, not {value!r}")

    @property
    def model_parts(self) -> tuple[int, int]:
        """The numbers that the sequence-parallel and the tensor-parallel size must divide. 0 allows any size."""
        return 1, 1


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Settings):
    """Raw or prepared text: one source of a mixture, or a validation set."""

    path: Path | None = None
    weight: NonNegative | None = None  # of its rows in the mixture; None is its size
    name: _Name | None = None  # in the logs; None takes it from the path
    format: _TextFormat | None = None  # None is the one in `data`
    text_column: _Name | None = None


def _require_sources(key: str, sources: object) -> tuple[SourceConfig, ...]:
    if not (isinstance(sources, list | tuple) and all(isinstance(one, SourceConfig) for one in sources)):
        raise UsageError(f"{key} must be a list of SourceConfig, not {sources!r}")
    if any(one.path is None for one in sources):
        raise UsageError(f"each of {key} needs a path")
    return tuple(replace(one, path=Path(one.path)) for one in sources)


@dataclass(frozen=True, kw_only=True)
class TextConfig(Settings, section="data"):
    path: Annotated[Path | None, Mark.MAY_CHANGE, Clears("sources")] = None  # None is Python's own reference manual
    sources: Annotated[tuple[SourceConfig, ...], Mark.MAY_CHANGE, Clears("path")] = ()  # a mixture, in place of `path`
    validation_sets: Annotated[tuple[SourceConfig, ...], Mark.MAY_CHANGE] = ()
    tokenizer: Annotated[str | None, Mark.PATH_OR_NAME, Mark.MAY_CHANGE] = None
    sequence_length: Annotated[_Length, Mark.MAY_BRANCH] = 2048
    validation_share: BelowOne = 0.01
    # Of raw files whose names do not say.
    format: Annotated[_TextFormat | None, Mark.MAY_CHANGE] = None
    text_column: Annotated[_Name, Mark.MAY_CHANGE] = "text"  # of JSON Lines, parquet and Arrow

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("sources", "validation_sets"):
            object.__setattr__(self, key, _require_sources(f"data.{key}", getattr(self, key)))
        if self.path is not None and self.sources:
            raise UsageError("data.path and data.sources are both set: put the path among the sources")
        weights = [one.weight for one in self.sources if one.weight is not None]
        if weights and len(weights) < len(self.sources):
            raise UsageError(f"only {len(weights)} of {len(self.sources)} data.sources have a weight: give all or none")
        require(not weights or any(weights), "data.sources' weights", "above 0 for at least one", weights)
        if any(one.weight is not None for one in self.validation_sets):
            raise UsageError("data.validation_sets take no weight: each has a loss of its own")

    @property
    def _paths(self) -> list[Path]:
        """The paths of the training text."""
        return [path for path in (self.path, *(one.path for one in self.sources)) if path is not None]


@dataclass(frozen=True, kw_only=True)
class SampleConfig(Settings, section="sample"):
    prompt: str = "The "
    tokens: Natural = 0
    temperature: NonNegative = 0.8
    top_k: Count = 40


@dataclass(frozen=True, kw_only=True)
class TrainConfig(LoopConfig):
    batch_size: Annotated[_BatchSize, Mark.MAY_BRANCH] = 16
    seed: Annotated[_Seed, Mark.MAY_BRANCH] = 0
    start_from: Path | None = None  # the initial weights, or a config.json alone. Its settings replace `model`
    model: LanguageConfig = field(default_factory=GatedDeltaNetConfig)  # in a table, `model_type` chooses its class
    data: TextConfig = field(default_factory=TextConfig)
    sample: Annotated[SampleConfig, Mark.MAY_CHANGE] = field(default_factory=SampleConfig)
    cuda_graphs: Annotated[Switch, Mark.MAY_CHANGE] = False  # needs compiled blocks, and one process
    # Under recompute_ops, the share of blocks that also keep their scan's outputs.
    keep_scans: Annotated[Share, Mark.MAY_CHANGE, _BY_HAND] = 0.0

    @property
    def model_parts(self) -> tuple[int, int]:
        return 0, 1
