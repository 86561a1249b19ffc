"""The flags that lay a run out over ranks, and how a command behaves under torchrun."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

from typer import Option

from twinops import launcher


def option(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Many ranks")


Replicate = Annotated[int | None, option("Copies of the weights. By default, the ranks that are left.")]
Shard = Annotated[int | None, option("Ranks over which FSDP shards each copy.")]
SequenceParallel = Annotated[int | None, option("Ranks that share each sample's tokens.")]
TensorParallel = Annotated[int | None, option("Ranks that share each layer of a video transformer.")]
Offload = Annotated[bool | None, option("Keep sharded weights and the optimizer on the CPU.", "--offload/--no-offload")]

SIZES = tuple(f"parallel.{key}" for key in ("replicate", "shard", "sequence", "tensor"))


def layout_flags(*sizes: int | None, offload: bool | None) -> dict[str, Any]:
    return dict(zip(SIZES, sizes, strict=True)) | {"parallel.offload": offload}


def on_rank_0_alone(command: Callable[..., None]) -> Callable[..., None]:
    """Make a command a no-op on torchrun's other ranks, which would only repeat or overwrite its output."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        # Some clusters set RANK in every shell, where a check that did nothing would seem to pass.
        if not (launcher.rank() and "LOCAL_RANK" in os.environ):
            command(*args, **kwargs)

    return run
