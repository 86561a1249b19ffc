"""What is timed: forward plus backward of single ops in bf16, and whole steps of models."""

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from math import isfinite, prod
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import torch

from twinops import fast
from twinops.bench import attention_peers, peers
from twinops.bench.measure import OURS, Built, Run, ceilings, measure, release_memory
from twinops.bench.video import StudentClip, VideoStep
from twinops.cli.settings import settings_from
from twinops.errors import RunError
from twinops.parity import SPECS, Case, FaultKind, Gate, TensorSpec
from twinops.parity.judge.cases import Initializer, Template
from twinops.parity.judge.trial import Trial
from twinops.train import LanguageModelRecipe, Trainer

# A peer that is further than this from our result is not doing the same work.
_MOST_DIFFERENCE = 0.05
_GPU = torch.device("cuda")


@dataclass(frozen=True)
class OpWorkload:
    op: str
    template: Template
    peers: Mapping[str, Callable[[], peers.Op]]
    constants: tuple[str, ...] = ()
    calls: int = 40
    times_its_certificate: bool = False
    fills: Mapping[str, Initializer] = field(default_factory=dict)
    least: Mapping[str, float] = field(default_factory=dict)  # the bytes or flops that no implementation can avoid
    in_a_row = 1
    metric = "kernel_ms"

    def build(self, contender: str) -> Built:
        """Return one call of a contender, ready to time."""
        ours = getattr(fast, self.op)
        function = ours if contender == OURS else self.peers[contender]()
        trial = Trial(SPECS[self.op], Case("benchmark", "", self.template, self.fills), function, _GPU)
        for name in self.constants:
            del trial.inputs[name]
            trial.options[name] = trial.tensors.pop(name)
        given = {name: trial.tensors[name] for name in trial.inputs} | trial.options
        choices = function.choices(**given) if hasattr(function, "choices") else {}
        difference = _difference(trial.run(trial.tensors), trial.run(trial.tensors, ours, **choices))
        if not isfinite(difference):
            raise RunError(f"{contender}'s results on {self.op}, or those of twinops beside them, are not finite")
        if difference > _MOST_DIFFERENCE:
            raise RunError(f"{contender} is {difference:.0%} away from twinops on {self.op}, so it cannot be compared")
        facts = {"difference": difference, **_floor(self.least)}
        if contender == OURS and self.times_its_certificate:
            with TemporaryDirectory() as empty, patch.dict(os.environ, TWINOPS_CACHE=empty):
                gate = Gate("fast", _GPU)
                with gate.admitting():
                    getattr(gate.ops, self.op)(**given)
            facts["certificate_seconds"] = gate.seconds
        return Built(partial(trial.run, trial.tensors), release_memory(), facts)


@dataclass(frozen=True)
class StepWorkload:
    """A training step: fp32 weights, bf16 autocast, clipping and fused AdamW. Memory includes their state."""

    preset: str
    assignments: tuple[str, ...] = ()  # as for --set
    peers = ("fla", "fla+FlashQLA")
    calls = 5
    in_a_row = 4  # as in training, the host may start a step before the GPU has ended the last
    metric = "wall_ms"

    def build(self, contender: str) -> Built:
        in_use, config = release_memory(), settings_from(self.preset, {"device": "cuda"}, list(self.assignments), None)
        recipe = LanguageModelRecipe(config)
        if contender != OURS:
            return Built(_fla_step(recipe, contender), in_use, {})
        trainer = Trainer(config, recipe)
        trainer.admit()
        tokens = config.batch_size * config.data.sequence_length
        floor = _floor({"flops": 6 * tokens * sum(x.numel() for x in recipe.model.parameters())})
        return Built(trainer.step, in_use, {"certificate_seconds": trainer.gate.seconds, **floor})


Workload = OpWorkload | StepWorkload | VideoStep | StudentClip


def _floor(least: Mapping[str, float]) -> dict[str, float]:
    return {"floor_ms": max(1000 * amount / ceilings()[name] for name, amount in least.items())} if least else {}


def _difference(theirs: Mapping[str, torch.Tensor], ours: Mapping[str, torch.Tensor]) -> float:
    errors = [(theirs[name].float() - x).norm() / x.float().norm() for name, x in ours.items()]
    return torch.stack(errors).max().item()


def _fla_step(recipe: LanguageModelRecipe, contender: str) -> Run:
    scan = peers.fla_delta_rule() if contender == "fla" else peers.flash_qla_for_fla()
    from fla.layers import gated_deltanet
    from fla.models import GatedDeltaNetConfig, GatedDeltaNetForCausalLM

    config = recipe.config
    with _GPU:
        model = GatedDeltaNetForCausalLM(GatedDeltaNetConfig(**asdict(config.model), use_cache=False)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    ids = recipe.batch(1, range(config.batch_size)).tensors["input_ids"].to(_GPU)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16), patch.object(gated_deltanet, "chunk_gated_delta_rule", scan):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def _bf16(*shape: int) -> TensorSpec:
    return TensorSpec(shape, torch.bfloat16)


def _scan(
    batch: int, tokens: int, heads: tuple[int, int] = (8, 8), sizes: tuple[int, int] = (128, 128), **options: Any
) -> OpWorkload:
    keys, values = (_bf16(batch, tokens, count, size) for count, size in zip(heads, sizes, strict=True))
    gates = TensorSpec((batch, tokens, heads[1]), torch.float32)
    template = {"q": keys, "k": keys, "v": values, "g": gates, "beta": gates, "use_qk_l2norm_in_kernel": True}
    least = {"bytes": 2 * (6 * prod(keys.shape) + 5 * prod(values.shape))}
    others = {"fla": peers.fla_delta_rule, "FlashQLA": peers.flash_qla_delta_rule, "cuDNN": peers.cudnn_delta_rule}
    return OpWorkload("gated_delta_rule", template | options, others, least=least)


def _kda(batch: int, tokens: int, **options: Any) -> OpWorkload:
    """Return Kimi delta attention on 8 heads of 128, with a raw gate as a layer gives it."""
    heads = _bf16(batch, tokens, 8, 128)
    shapes = {"beta": heads.shape[:3], "A_log": (8,), "dt_bias": (8 * 128,)}
    template = dict.fromkeys("qkvg", heads) | {name: TensorSpec(x, torch.float32) for name, x in shapes.items()}
    options |= {"use_qk_l2norm_in_kernel": True}
    least = {"bytes": 2 * 14 * prod(heads.shape)}
    others = {"fla": peers.fla_kda, "cuDNN": peers.cudnn_kda}
    return OpWorkload("kimi_delta_attention", template | options, others, least=least)


def _documents(tokens: int) -> torch.Tensor:
    """Return the offsets of documents whose lengths are log-uniform from 128 to 4,096."""
    lengths = 2 ** (7 + 5 * torch.rand(tokens // 128, generator=torch.Generator().manual_seed(0)))
    ends = lengths.int().cumsum(0)
    return torch.tensor([0, *ends[ends < tokens].tolist(), tokens], dtype=torch.int32)


def _norm(rows: int, width: int) -> OpWorkload:
    others = {"torch": peers.torch_rms_norm, "Liger": peers.liger_rms_norm, "torch.compile": peers.compiled_rms_norm}
    return OpWorkload(
        "rms_norm", {"x": _bf16(rows, width), "weight": _bf16(width)}, others, least={"bytes": 10 * rows * width}
    )


def _rotary(tokens: int, heads: int, width: int) -> OpWorkload:
    table = TensorSpec((tokens, width // 2), torch.float32)
    template = {"x": _bf16(1, tokens, heads, width), "cos": table, "sin": table, "interleaved": True}
    others = {"torch": peers.torch_rotary, "torch.compile": peers.compiled_rotary}
    return OpWorkload("rotary", template, others, constants=("cos", "sin"), least={"bytes": 8 * tokens * heads * width})


def _video(names: tuple[str, ...], grid: tuple[int, int, int], **options: Any) -> Template:
    return {**dict.fromkeys(names, _bf16(1, prod(grid), 12, 128)), "grid": grid, **options}


def _attention(pairs: float, width: int) -> dict[str, float]:
    """Return attention's FLOPs: two matmuls forward and five backward."""
    return {"flops": 7 * 2 * pairs * width}


def _like_video(grid: tuple[int, int, int], noise: torch.Tensor) -> torch.Tensor:
    """Make noise like video: half smooth, and half shared by all tokens, so that all choose some key tiles."""
    channels = noise.reshape(*grid, -1).permute(3, 0, 1, 2)
    smooth = torch.nn.functional.avg_pool3d(channels, 5, 1, 2, divisor_override=1) / 5**1.5
    return (smooth.permute(1, 2, 3, 0).contiguous().view(noise.shape) + noise[:, :1]) / 2**0.5


def _fastvideo(peer: Callable[..., peers.Op]) -> dict[str, Callable[[], peers.Op]]:
    return {"FastVideo": peer, "FastVideo CUDA": partial(peer, cuda=True)}


def _vsa(
    grid: tuple[int, int, int], sparsity: float = 0.8, *, certify: bool = False, smooth: bool = False
) -> OpWorkload:
    template = _video(("q", "k", "v", "gate"), grid, sparsity=sparsity)
    others = _fastvideo(attention_peers.FastVideoAttention)
    fills = dict.fromkeys("qk" if smooth else "", partial(_like_video, grid))
    least = _attention(prod(grid) ** 2 * (1 - sparsity), 12 * 128)
    return OpWorkload(
        "video_sparse_attention", template, others, calls=12, times_its_certificate=certify, fills=fills, least=least
    )


def _block_sparse(blocks: int, kept: int) -> OpWorkload:
    mask = torch.rand(1, 12, blocks, blocks, generator=torch.Generator().manual_seed(0)).argsort(-1) < kept
    template = {**dict.fromkeys("qkv", _bf16(1, 64 * blocks, 12, 128)), "block_mask": mask}
    return OpWorkload("block_sparse_attention", template, _fastvideo(attention_peers.fastvideo_block_sparse), calls=20)


def _frames(frames: int, frame: int, width: int) -> OpWorkload:
    template = {**dict.fromkeys("qkv", _bf16(1, frames * frame, 1, width)), "tokens_per_frame": frame}
    others = {"masked SDPA": attention_peers.masked_sdpa, "products": attention_peers.products_by_frame}
    least = _attention(frame**2 * frames * (frames + 1) / 2, width)
    return OpWorkload("frame_causal_attention", template, others, calls=12, least=least)


WORKLOADS: dict[str, Workload] = {
    "step-gdn-370m": StepWorkload("gdn-370m"),
    "scan-16x2048": _scan(16, 2048),
    "scan-1x32768": _scan(1, 32768),
    "scan-grouped": _scan(8, 4096, heads=(16, 32)),
    "scan-packed": _scan(1, 32768, cu_seqlens=_documents(32768)),
    "scan-256x512": _scan(16, 2048, heads=(6, 6), sizes=(256, 512)),
    "norm-16384x1024": _norm(16384, 1024),
    "norm-29120x1536": _norm(29120, 1536),
    "norm-29120x5120": _norm(29120, 5120),
    "norm-262144x128": _norm(262144, 128),
    "rotary-29120x12x128": _rotary(29120, 12, 128),
    "vsa-20x28x52": _vsa((20, 28, 52), certify=True),
    "vsa-21x30x52": _vsa((21, 30, 52)),
    "vsa-20x28x52-0.9": _vsa((20, 28, 52), 0.9),
    "vsa-21x45x80": _vsa((21, 45, 80)),
    "vsa-21x45x80-0.9": _vsa((21, 45, 80), 0.9),
    "vsa-20x28x52-smooth": _vsa((20, 28, 52), smooth=True),
    "select-20x28x52": OpWorkload("select_tiles", _video(("q", "k"), (20, 28, 52), sparsity=0.8), {}),
    "blocks-91-of-455": _block_sparse(455, 91),
    "sliding-18x48x80": OpWorkload(
        "sliding_tile_attention", _video(("q", "k", "v"), (18, 48, 80), window=(3, 3, 3), tile=(6, 8, 8)), {}, calls=12
    ),
    "frames-17x1024x512": _frames(17, 1024, 512),
    "frames-16x1560x1024": _frames(16, 1560, 1024),
}
# These run only when they are named. The -nonorm scans have keys of length 1 already, and so need no L2 norm.
VARIANTS: dict[str, Workload] = {
    f"{name}-nonorm": replace(scan, template={**scan.template, "use_qk_l2norm_in_kernel": False})
    for name in ("scan-16x2048", "scan-1x32768", "scan-grouped", "scan-packed")
    if isinstance(scan := WORKLOADS[name], OpWorkload)
}
VARIANTS |= {
    "step-wan-1.3b": VideoStep("wan-1.3b", ("activation_checkpointing=true", "keep_attention=0.55")),
    "step-wan-1.3b-free": VideoStep("wan-1.3b", ("memory_budget=free",)),
    "step-wan22-5b": VideoStep("wan22-5b", ("activation_checkpointing=true", "keep_attention=1")),
    "step-wan22-5b-free": VideoStep("wan22-5b", ("memory_budget=free",)),
    "step-wan-1.3b-fp8": VideoStep("wan-1.3b", ("memory_budget=free", "precision=fp8")),
    "sample-wan-1.3b-dmd": StudentClip("wan-1.3b-dmd"),
    "sample-wan-1.3b-dmd-fp8": StudentClip("wan-1.3b-dmd", ("precision=fp8",)),
    "sample-wan-1.3b-guided": StudentClip("wan-1.3b-dmd", guidance=5.0),
    "kda-16x2048": _kda(16, 2048),
    "kda-1x32768": _kda(1, 32768),
    "kda-16x2048-bounded": _kda(16, 2048, lower_bound=-5.0),
    "kda-1x32768-bounded": _kda(1, 32768, lower_bound=-5.0),
    "kda-packed": _kda(1, 32768, cu_seqlens=_documents(32768)),
}


def find_workload(name: str) -> Workload:
    """Return a listed workload. An op's name gives its spec's case that fills a GPU, or else its first case."""
    if listed := WORKLOADS.get(name) or VARIANTS.get(name):
        return listed
    cases = [case for family in SPECS[name].families(torch.bfloat16).values() for case in family]
    case = next((case for case in cases if case.needs_gpu and FaultKind.RACE in case.kinds.split()), cases[0])
    return OpWorkload(name, case.template, {}, fills=case.fills)


def contenders(workload: str) -> list[str]:
    return [OURS, *find_workload(workload).peers]


def time_workload(name: str, contender: str) -> tuple[Run, dict[str, Any]]:
    """Return one warm call and its figures. Raise ImportError or `Unsupported` if the contender cannot run."""
    workload = find_workload(name)
    run, in_use, facts = workload.build(contender)
    profiled = workload.metric == "kernel_ms"
    return run, asdict(
        measure(run, workload.calls, beyond=in_use, profiled=profiled, in_a_row=workload.in_a_row)
    ) | facts
