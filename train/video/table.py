"""FastVideo's parquet schema, in which a tensor X is the columns X_bytes, X_shape and X_dtype."""

import json
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.extras import import_extra

LATENT, TEXT, IMAGE, FIRST_FRAME = "vae_latent", "text_embedding", "clip_feature", "first_frame_latent"
TEXT_2 = "text_embedding_2"  # a second text encoder's, for which FastVideo has no column
LAYOUTS = {LATENT: "CTHW", TEXT: "LD", TEXT_2: "LD", IMAGE: "LD", FIRST_FRAME: "CTHW"}

MAX_ELEMENTS, MAX_GROUP_BYTES = 2**31, 2**35

Shape = tuple[int, ...]

_DTYPES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "float64")}
_FACTS = {"file_name": "string", "caption": "string", "media_type": "string"}
_FACTS |= {"width": "int64", "height": "int64", "num_frames": "int64", "duration_sec": "float64", "fps": "float64"}


def parquet() -> Any:
    return import_extra("pyarrow.parquet", "reading parquet", "video")


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Yield the file, and name it in any error of reading it."""
    arrow = import_extra("pyarrow", "reading parquet", "video")
    try:
        with parquet().ParquetFile(path, page_checksum_verification=True) as file:
            yield file
    except (arrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} cannot be read as parquet: {str(error).splitlines()[0]}") from error


def read_footer(path: Path) -> dict[bytes, bytes]:
    with open_parquet(path) as file:
        return file.schema_arrow.metadata or {}


def width_of(column: str, shape: Shape) -> int:
    return shape[0] if LAYOUTS[column].startswith("C") else shape[-1]


def stored_dtype(column: str, name: object) -> torch.dtype:
    if (dtype := _DTYPES.get(str(name).removeprefix("torch."))) is None:
        raise UsageError(f"{column}_dtype is {name!r}, which is none of {', '.join(_DTYPES)}")
    return dtype


def stored_shape(column: str, shape: Sequence[Any]) -> Shape:
    layout = LAYOUTS[column]
    if len(shape) != len(layout) or not all(
        type(n) is int and n >= (axis != "L") for n, axis in zip(shape, layout, strict=True)
    ):
        raise UsageError(f"{column}_shape is {list(shape)}, and must be [{', '.join(layout)}]")
    if prod(max(1, n) for n in shape) > MAX_ELEMENTS:
        raise UsageError(f"{column}_shape is {list(shape)}, which is over the limit of {MAX_ELEMENTS:,} elements")
    return tuple(shape)


def decode(column: str, data: bytes | None, shape: Shape, dtype: torch.dtype) -> Tensor:
    found, needed = len(data or b""), prod(shape) * dtype.itemsize
    if found != needed:
        name = str(dtype).removeprefix("torch.")
        raise UsageError(f"{column}_bytes holds {found:,} bytes, but {name} {list(shape)} takes {needed:,}")
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).float() if data else torch.zeros(shape)


def encode(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the cells of `tensors`, in fp32, since FastVideo reads every tensor as that."""
    cells: dict[str, Any] = {}
    for column in LAYOUTS:
        if (x := tensors.get(column)) is not None:
            data = x.detach().float().cpu().numpy().tobytes()
            cells |= {f"{column}_bytes": data, f"{column}_shape": list(x.shape), f"{column}_dtype": "float32"}
    if FIRST_FRAME in tensors:
        cells |= {"pil_image_bytes": b"", "pil_image_shape": [], "pil_image_dtype": ""}
    return cells


def row_checksum(cells: Mapping[str, Any]) -> int:
    """Return a CRC-32 of a row's id, caption and tensors."""
    columns = [column for column in LAYOUTS if cells.get(f"{column}_shape")]
    facts = [(column, cells[f"{column}_shape"], cells[f"{column}_dtype"]) for column in columns]
    checksum = zlib.crc32(json.dumps([cells["id"], cells["caption"], facts]).encode())
    for column in columns:
        checksum = zlib.crc32(cells[f"{column}_bytes"] or b"", checksum)
    return checksum


def split_pooled(text: Tensor, width: int) -> dict[str, Tensor]:
    """Split off the pooled vector that FastVideo pads with zeros and stores as row 0. Return {} if there is none.

    Its script for HunyuanVideo does so, and its general one stores tokens alone. No token ends in so many zeros.
    """
    if len(text) and text.shape[1] > width and text[0, :width].any() and not text[0, width:].any():
        return {TEXT: text[1:], TEXT_2: text[:1, :width]}
    return {}


def write_rows(path: Path, rows: Sequence[Mapping[str, Any]], metadata: Mapping[str, str]) -> None:
    """Write a parquet file with one row group for each row, so that a row can be read alone."""
    arrow = import_extra("pyarrow", "writing parquet", "video")
    kinds = {
        "bytes": arrow.binary(),
        "shape": arrow.list_(arrow.int64()),
        "dtype": arrow.string(),
        "id": arrow.string(),
    }
    types = {
        name: arrow.type_for_alias(_FACTS[name]) if name in _FACTS else kinds[name.rpartition("_")[2]]
        for name in rows[0]
    }
    table = arrow.Table.from_pylist(rows, arrow.schema(types, metadata))
    parquet().write_table(
        table, path, row_group_size=1, compression="zstd", use_dictionary=False, write_statistics=False
    )
