"""Time `prepare` beside the tokenizer's own batch calls, and measure its memory at two sizes.

`python -m benchmarks.prepare rate [TOKENIZER]` alternates the three on the same documents. `prepare` reads them from a
.jsonl.zst and writes its folder, and the tokenizer is handed them in memory and has its results dropped.
`python -m benchmarks.prepare memory [TOKENIZER]` prepares one file of each format, and one ten times as large.

The text is Python's standard library, in documents of about the lengths of web pages. Each run has its own process.
"""

import json
import random
import re
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import tokenizers

from twinops.train.language.data import open_tokenizer, prepare
from twinops.train.language.data.encoding import usable_cores
from twinops.train.language.data.readers import ZSTD_MODULE

RATE_BYTES, MEMORY_BYTES, ROUNDS = 20 * 10**6, 10 * 10**6, 5
BATCH = 1000  # documents, as in `datasets.map`


def documents(size: int) -> Iterator[str]:
    library, draws = Path(sysconfig.get_path("stdlib")), random.Random(0)
    paths = sorted(path for path in library.rglob("*.py") if not {"site-packages", "test"} & set(path.parts))
    for path in cycle(paths):
        rest = " ".join(path.read_text("utf-8", "replace").split())  # prose has no indentation
        while rest:
            length = 200 + int(draws.lognormvariate(7.9, 1))
            yield (text := rest[:length])
            rest = rest[length:].lstrip()
            if (size := size - len(text.encode())) <= 0:
                return


def write(path: Path, size: int) -> None:
    """Write the case that is hardest on memory: one row group, one record batch, or one document."""
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": list(documents(size))}), path, row_group_size=size)
    elif path.suffix == ".arrow":
        table = pa.table({"text": list(documents(size))})
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table)
    elif path.suffix == ".txt":
        path.write_text("\n".join(documents(size)), "utf-8")
    else:
        with import_module(ZSTD_MODULE).open(path, "wt") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(size))


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Return the seconds by the clock, and the CPU seconds of all threads."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def time_prepare(raw: Path, name: str) -> tuple[float, float]:
    tokenizer = open_tokenizer(name)
    with tempfile.TemporaryDirectory(dir=raw.parent) as out, redirect_stdout(StringIO()):
        return timed(lambda: prepare(raw, Path(out), tokenizer))


def time_tokenizer(folder: Path, method: str) -> tuple[float, float]:
    encode = getattr(tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), method)
    texts = list(documents(RATE_BYTES))

    def encode_all() -> None:
        for start in range(0, len(texts), BATCH):
            encode(texts[start : start + BATCH], add_special_tokens=False)

    return timed(encode_all)


def peak_mib(raw: Path, name: str) -> float:
    time_prepare(raw, name)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def apart(work: Callable[..., Any], *arguments: object) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(work, *arguments).result()


def rate(folder: Path) -> None:
    write(raw := folder / "text.jsonl.zst", RATE_BYTES)
    runs: dict[str, list[tuple[float, float]]] = {"prepare": [], "encode_batch": [], "encode_batch_fast": []}
    for _ in range(ROUNDS):
        for name, times in runs.items():
            times.append(
                apart(time_prepare, raw, str(folder)) if name == "prepare" else apart(time_tokenizer, folder, name)
            )
            print(f"{name}: {times[-1][0]:.2f} s, {times[-1][1]:.2f} s of CPU", file=sys.stderr)
    print(f"{RATE_BYTES / 1e6:.0f} MB on {usable_cores()} cores, medians of {ROUNDS} rounds")
    for name, times in runs.items():
        for clock, unit in enumerate(("second", "CPU second")):
            shares = [its[clock] / ours[clock] for its, ours in zip(times, runs["prepare"], strict=True)]
            share = f"; prepare has {median(shares):.0%} of that ({min(shares):.0%} to {max(shares):.0%})"
            speed = RATE_BYTES / 1e6 / median(its[clock] for its in times)
            print(f"{name}: {speed:.2f} MB a {unit}{share * (name != 'prepare')}")


def memory(folder: Path) -> None:
    for name in ("text.jsonl.zst", "text.parquet", "text.arrow", "text.txt"):
        for size in (MEMORY_BYTES, 10 * MEMORY_BYTES):
            write(folder / name, size)
            print(f"{name}, {size / 1e6:.0f} MB: {apart(peak_mib, folder / name, str(folder)):.0f} MiB", flush=True)
        (folder / name).unlink()


def main(part: str = "rate", tokenizer: str = "openai-community/gpt2") -> None:
    with tempfile.TemporaryDirectory() as name:
        open_tokenizer(tokenizer).save(Path(name))
        {"rate": rate, "memory": memory}[part](Path(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
