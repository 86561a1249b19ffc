"""Time and memory of `prepare` and the loaders, on a data set and on ten times as much: `python -m benchmarks.data`.

Each part runs in a process of its own. Memory is the peak of its anonymous pages, since mapped files are only cache.
"""

import json
import random
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from twinops.train import resolve
from twinops.train.language import data as text
from twinops.train.reporting.clips import write_mp4
from twinops.train.video.clips import moving_shapes
from twinops.train.video.config import Size
from twinops.train.video.inputs import Inputs
from twinops.train.video.latents import BatchOrder, LatentSet

TEXT_BYTES, CLIPS, SIZE = 50 * 10**6, 1000, Size(9, 96, 96)


def write_inputs(folder: Path, times: int) -> None:
    draws, words = random.Random(0), re.findall(r"\w+", Path(json.__file__).read_text())
    with (folder / "text.jsonl").open("w") as file:
        while file.tell() < times * TEXT_BYTES:
            file.write(json.dumps({"text": " ".join(draws.choices(words, k=draws.randint(50, 1000)))}) + "\n")
    write_mp4(folder / "one.mp4", moving_shapes()[0].read([SIZE], 8.0), 8.0)
    (folder / "clips").mkdir()
    for number in range(times * CLIPS):
        (folder / f"clips/{number}.mp4").hardlink_to(folder / "one.mp4")
        (folder / f"clips/{number}.txt").write_text(" ".join(draws.choices(words, k=12)))


def prepare_text(folder: Path) -> None:
    text.prepare(folder / "text.jsonl", folder / "corpus", text.open_tokenizer())


def read_an_epoch_of_text(folder: Path) -> None:
    rows = text.PackedText(text.open_corpus(folder / "corpus"), sequence_length=2048, seed=0, validation_share=0)
    for first in range(0, rows.training_rows, 16):
        rows.batch(range(first, first + 16))


def prepare_clips(folder: Path) -> None:
    config = resolve("wan-tiny")
    Inputs(replace(config, data=replace(config.data, path=folder / "clips", **SIZE._asdict()))).prepare(
        folder / "latents"
    )


def read_an_epoch_of_latents(folder: Path) -> None:
    stored = LatentSet(folder / "latents")
    order = BatchOrder(stored.rows, lambda _: 0, 1, 0)
    for sample in range(len(stored.rows)):
        stored.read(order.row(sample))


def measure(part, folder: Path) -> tuple[float, float]:
    """Run `part`, and return its seconds and its peak MiB."""
    peak, began = [0], time.monotonic()

    def watch() -> None:
        while True:
            peak[0] = max(peak[0], int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]))
            time.sleep(0.05)

    threading.Thread(target=watch, daemon=True).start()
    with redirect_stdout(sys.stderr):
        part(folder)
    return time.monotonic() - began, peak[0] / 1024


def main() -> None:
    for times in (1, 10):
        with tempfile.TemporaryDirectory() as name:
            write_inputs(Path(name), times)
            for part in (prepare_text, read_an_epoch_of_text, prepare_clips, read_an_epoch_of_latents):
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    seconds, memory = process.submit(measure, part, Path(name)).result()
                print(f"x{times} {part.__name__}: {seconds:.1f} s, {memory:.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
