"""Parquet files of latents: their index, reading and checking rows, and the seeded order of their samples."""

import posixpath
import unicodedata
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from itertools import cycle, groupby, islice, pairwise
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor

from twinops.errors import UsageError
from twinops.files import fingerprint_files
from twinops.models.weights import prefix_errors
from twinops.train.recipe import Batch
from twinops.train.video import table
from twinops.train.video.clips import files_under
from twinops.train.video.cutting import clip_of
from twinops.train.video.manifest import MANIFEST, VERSION, VERSION_1_KEY, Chunk, mendable, read_manifest
from twinops.train.video.table import LAYOUTS, TEXT, Shape

# Samples are shuffled among the row groups that fit in a window, and twice that much is held in memory.
WINDOW_BYTES = 2**30

_READ_AT_ONCE_BYTES = 2**28


@dataclass(frozen=True, slots=True)
class RowGroup:
    path: Path
    number: int
    bytes: int


@dataclass(frozen=True, slots=True)
class Row:
    group: RowGroup
    offset: int
    id: str
    caption: str
    tensors: Mapping[str, tuple[Shape, torch.dtype]]
    checksum: int | None = None

    def __str__(self) -> str:
        return f"{self.group.path}, row {self.id!r}"

    def shape(self, column: str) -> Shape | None:
        return self.tensors[column][0] if column in self.tensors else None

    @property
    def is_still(self) -> bool:
        return (shape := self.shape(table.LATENT)) is not None and shape[1] == 1

    def shares_clip_with(self, other: "Row") -> bool:
        """Return whether both were cut from one clip. Rows that were not cut may have any ids."""
        return clip_of(other.id) == clip_of(self.id) != self.id


class LatentSet:
    """The rows of a parquet file, or of all those under a folder. What `prepare` wrote is held to its records."""

    def __init__(self, path: Path) -> None:
        found = files_under(path, [".parquet", MANIFEST]) if path.is_dir() else [path]
        self.path, self.files = path, [one for one in found if not one.name.lower().endswith(MANIFEST)]
        self.manifests = {one.parent: read_manifest(one.parent) or {} for one in found if one.name == MANIFEST}
        self.chunks: dict[Path, Chunk] = {}
        self.version_1: set[Path] = set()  # folders
        self._verified = False
        self._kinds: dict[Any, Mapping[str, tuple[Shape, torch.dtype]]] = {}
        self._cache: OrderedDict[RowGroup, Any] = OrderedDict()
        for folder, manifest in self.manifests.items():
            self._require_listed_files(folder, manifest)
        self.rows = [
            row for folder, files in groupby(self.files, lambda x: x.parent) for row in self._rows(folder, files)
        ]
        if not self.rows:
            raise UsageError(f"{path} holds no samples")
        if sum(group.bytes for group in {row.group for row in self.rows}) <= _READ_AT_ONCE_BYTES:
            self.verify()  # damage is then refused before the first step

    def verify(self) -> None:
        """Read every row, and so check it."""
        if not self._verified:
            for row in self.rows:
                self.read(row)
        self._verified = True

    def _require_listed_files(self, folder: Path, manifest: Mapping[str, Any]) -> None:
        if not manifest["complete"]:
            with mendable(folder):
                raise UsageError(f"{folder} is not finished: `twinops prepare` was stopped, or is still at work")
        if manifest["format_version"] < VERSION:
            return
        listed, present = {folder / name for name in manifest["chunks"]}, {x for x in self.files if folder in x.parents}
        if below := sorted(path for path in present if path.parent != folder):
            raise UsageError(f"{below[0]} is not one of the chunks that were prepared: move it out of {folder}")
        with mendable(folder):
            if missing := sorted(listed - present):
                raise UsageError(f"{missing[0]} is missing")
            if added := sorted(present - listed):
                raise UsageError(f"{added[0]} is not one of the chunks that were prepared")

    def _rows(self, folder: Path, files: Iterable[Path]) -> list[Row]:
        """Return the rows of a folder's files. A manifest gives their order, so that mending does not change it."""
        manifest, rows = self.manifests.get(folder, {}), list[Row]()
        with mendable(folder):
            for path in files:
                rows += self._index(path)
                found = self.chunks[path].checksum if path in self.chunks else None
                if manifest.get("chunks", {}).get(path.name, found) != found:
                    raise UsageError(f"{path} is not the chunk that was prepared under that name")
        places = {name: place for place, name in enumerate(manifest.get("samples", ()))}
        return sorted(rows, key=lambda row: places.get(row.id, 0))

    @property
    def fingerprint(self) -> str:
        return fingerprint_files(self.files)

    @property
    def widths(self) -> dict[str, int]:
        """The channels or the width of each tensor in the first row."""
        return {column: table.width_of(column, shape) for column, (shape, _) in self.rows[0].tensors.items()}

    def require_widths(self, widths: Mapping[str, int], optional: tuple[str, ...] = ()) -> None:
        for row in {id(row.tensors): row for row in reversed(self.rows)}.values():
            for column, needed in widths.items():
                if (shape := row.shape(column)) is None and column not in optional:
                    raise UsageError(f"{row} has no {column}, which this run needs: prepare the clips with its preset")
                if shape is not None and table.width_of(column, shape) != needed:
                    raise UsageError(
                        f"{row}: {column} is {list(shape)}, but the model takes a width of {needed}: "
                        "prepare the clips with the same --model"
                    )

    def read(self, row: Row) -> dict[str, Tensor]:
        """Return a row's tensors, in fp32."""
        with mendable(row.group.path.parent):
            group = self._group(row.group)
            with prefix_errors(row):
                cells: dict[str, Any] = {"id": row.id, "caption": row.caption}
                for column, (shape, dtype) in row.tensors.items():
                    cells[f"{column}_bytes"] = group[f"{column}_bytes"][row.offset].as_py()
                    cells |= {f"{column}_shape": shape, f"{column}_dtype": str(dtype).removeprefix("torch.")}
                if row.checksum is not None and row.checksum != table.row_checksum(cells):
                    raise UsageError("its content does not match its checksum")
                return {name: table.decode(name, cells[f"{name}_bytes"], *kind) for name, kind in row.tensors.items()}

    def _group(self, group: RowGroup) -> Any:
        if group not in self._cache:
            room = 2 * WINDOW_BYTES - group.bytes - sum(one.bytes for one in self._cache)
            while self._cache and (room < 0 or len(self._cache) >= 4096):
                room += self._cache.popitem(last=False)[0].bytes
            with table.open_parquet(group.path) as file:
                columns = [f"{column}_bytes" for column in _tensor_columns(file)]
                self._cache[group] = file.read_row_group(group.number, columns)
        self._cache.move_to_end(group)
        return self._cache[group]

    def _index(self, path: Path) -> Iterator[Row]:
        with table.open_parquet(path) as file:
            names, columns = file.schema_arrow.names, _tensor_columns(file)
            small = [f"{column}_{part}" for column in columns for part in ("shape", "dtype")]
            if missing := sorted({f"{TEXT}_bytes", *small} - {*names}):
                raise UsageError(f"{path} is not in FastVideo's schema: it has no column {missing[0]}")
            listed = file.read([*small, *({"id", "caption"} & {*names})]).to_pylist()
            stored = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
            metadata = file.schema_arrow.metadata or {}
        if VERSION_1_KEY in metadata:
            self.version_1.add(path.parent)
        if chunk := Chunk.from_footer(path, metadata):
            self.chunks[path] = chunk
        is_whole = len(listed) == sum(facts.num_rows for facts in stored)
        if not is_whole or (chunk and [record.get("id") for record in listed] != list(chunk.samples)):
            raise UsageError(f"{path} does not hold the rows that its footer lists")
        records = enumerate(listed)
        for number, facts in enumerate(stored):
            group = RowGroup(path, number, facts.total_byte_size)
            if group.bytes > table.MAX_GROUP_BYTES:
                raise UsageError(f"{path} has a row group over the limit of {table.MAX_GROUP_BYTES >> 30} GiB")
            for offset in range(facts.num_rows):
                index, record = next(records)
                name = str(record.get("id") or index)
                with prefix_errors(f"{path}, row {name!r}"):
                    caption, tensors = str(record.get("caption") or ""), self._tensors_of(record, columns)
                yield Row(group, offset, name, caption, tensors, chunk.samples[name].checksum if chunk else None)

    def _tensors_of(self, record: Mapping[str, Any], columns: list[str]) -> Mapping[str, tuple[Shape, torch.dtype]]:
        """Return each tensor's shape and dtype. Like rows share one dict, so that a large index stays small."""
        tensors = {
            column: (table.stored_shape(column, shape), table.stored_dtype(column, record[f"{column}_dtype"]))
            for column in columns
            if (shape := record[f"{column}_shape"])
        }
        return self._kinds.setdefault(tuple(tensors.items()), tensors)


def holds_embeddings(path: Path) -> bool:
    if path.is_dir():
        return True
    if path.suffix.lower() != ".parquet":
        return False
    with table.open_parquet(path) as file:
        return TEXT in _tensor_columns(file)


def _tensor_columns(file: Any) -> list[str]:
    return [column for column in LAYOUTS if f"{column}_bytes" in file.schema_arrow.names]


class BatchOrder:
    """Orders each epoch's rows into batches of one bucket each. A bucket's last batch is filled with repeats."""

    def __init__(self, rows: Sequence[Row], bucket_of: Callable[[Row], Hashable], batch_size: int, seed: int) -> None:
        self._rows, self._batch_size, self._seed = rows, batch_size, seed
        self._buckets = [bucket_of(row) for row in rows]
        self.steps_per_epoch = sum(-(-count // batch_size) for count in Counter(self._buckets).values())
        self._plan: tuple[int, list[list[int]]] = (-1, [])

    def row(self, sample: int) -> Row:
        """Return the row of `sample`, which is numbered from the start of the run."""
        step, place = divmod(sample, self._batch_size)
        epoch, batch = divmod(step, self.steps_per_epoch)
        if self._plan[0] != epoch:
            self._plan = epoch, self._batches(epoch)
        return self._rows[self._plan[1][batch][place]]

    def _batches(self, epoch: int) -> list[list[int]]:
        batches = []
        members: dict[Hashable, list[int]] = defaultdict(list)
        for index in self._shuffled(epoch):
            (bucket := members[self._buckets[index]]).append(index)
            if len(bucket) % self._batch_size == 0:
                batches.append(bucket[-self._batch_size :])
        for bucket in members.values():
            if left := len(bucket) % self._batch_size:
                batches.append([*bucket[-left:], *islice(cycle(bucket), self._batch_size - left)])
        return batches

    def _shuffled(self, epoch: int) -> Iterator[int]:
        """Yield row indices: row groups in a random order, and rows at random within each window of them."""

        def rank(index: int, what: str = "row") -> bytes:
            return blake2b(f"{self._seed} {epoch} {what} {index}".encode(), digest_size=8).digest()

        groups: dict[RowGroup, list[int]] = defaultdict(list)
        for index, row in enumerate(self._rows):
            groups[row.group].append(index)
        window, size = list[int](), 0
        for group, indices in sorted(groups.items(), key=lambda item: rank(item[1][0], "group")):
            if size + group.bytes > WINDOW_BYTES:
                yield from sorted(window, key=rank)
                window, size = [], 0
            window += indices
            size += group.bytes
        yield from sorted(window, key=rank)


def split_rows(rows: list[Row], share: float) -> tuple[list[Row], list[Row]]:
    """Return the rows to train on, and the last `share` of the rows, which are held out. No clip is in both."""
    wanted = len(rows) - int(share * len(rows))
    ends = [end for end, (a, b) in enumerate(pairwise(rows), 1) if not b.shares_clip_with(a)]
    ends.append(len(rows))
    kept = max((end for end in ends if end <= wanted), default=ends[0])
    return rows[:kept], rows[kept:]


def with_repeats(rows: list[Row], stored: LatentSet, repeats: Sequence[str]) -> list[Row]:
    """Return each row as many times as `data.repeats` says for the deepest folder that holds it."""
    if not repeats:
        return rows

    def cleaned(path: str) -> PurePosixPath:
        return PurePosixPath(posixpath.normpath(unicodedata.normalize("NFC", path.replace("\\", "/"))))

    def folders_of(row: Row) -> Sequence[PurePosixPath]:
        above = row.group.path.parent.relative_to(stored.path) if stored.path.is_dir() else Path()
        return cleaned((above / row.id).as_posix()).parents

    known, times = {folder for row in stored.rows for folder in folders_of(row)}, dict[PurePosixPath, int]()
    for name, _, count in (entry.rpartition("=") for entry in repeats):
        if (folder := cleaned(name.strip())) in times:
            raise UsageError(f"--repeats names {folder} twice")
        if folder not in known:
            names = sorted(map(str, known))
            choices = ", ".join(names[:12]) + ", ..." * (len(names) > 12)
            raise UsageError(f"--repeats names {folder}, which holds no sample. The folders in the data are: {choices}")
        times[folder] = int(count)
    return [row for row in rows for _ in range(next((times[x] for x in folders_of(row) if x in times), 1))]


def held_out_batches(
    rows: Sequence[Row],
    bucket_of: Callable[[Row], Hashable],
    batch_size: int,
    assemble: Callable[[list[int], list[Row]], Batch],
) -> Iterator[Batch]:
    """Yield full batches, since a smaller one would need its own certificate. A repeated sample's `share` is 0."""
    buckets = defaultdict(list)
    for number, row in enumerate(rows):
        buckets[bucket_of(row)].append(number)
    for numbers in buckets.values():
        for first in range(0, len(numbers), batch_size):
            real = numbers[first : first + batch_size]
            filled = real + real[:1] * (batch_size - len(real))
            batch = assemble(filled, [rows[number] for number in filled])
            batch.tensors["share"][len(real) :] = 0
            yield replace(batch, weight=len(real))
