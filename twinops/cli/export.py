"""`twinops export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from twinops.cli.options import chosen
from twinops.errors import UsageError


def export(
    model: Annotated[Path, Option(help="A run, a checkpoint or a model folder.")],
    out: Annotated[Path, Option(help="A new or empty folder.")],
    dtype: Annotated[str | None, Option(help="fp32, bf16 or fp16. By default, as stored.")] = None,
) -> None:
    """Write weights, config and tokenizer as a folder that fla and transformers load."""
    from twinops import models
    from twinops.models.folders import CONFIG
    from twinops.parity.plan import DTYPES
    from twinops.train.data import load_tokenizer
    from twinops.train.data.byte_tokenizer import TOKENIZER
    from twinops.train.data.staging import staged_folder
    from twinops.train.runs import model_folder

    folder = model_folder(model.expanduser())
    network = models.load(folder)
    if dtype is not None:
        chosen("dtype", [dtype], DTYPES)
        for name, parameter in network.to(DTYPES[dtype]).named_parameters():
            if not parameter.isfinite().all():
                raise UsageError(f"{name} is not finite in {dtype}: export in another --dtype")
    with staged_folder(out.expanduser(), last=CONFIG) as stage:
        models.save(network, stage)
        if (folder / TOKENIZER).is_file():
            load_tokenizer(folder).save(stage)
    print(f"exported {folder} to {out}")
