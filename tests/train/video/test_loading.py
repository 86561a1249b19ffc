from collections import Counter
from pathlib import Path

import pyarrow
import pyarrow.parquet as parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import metrics, settings
from twinops.errors import UsageError
from twinops.train.video import latents
from twinops.train.video.latents import BatchOrder, LatentSet, Row, RowGroup

QUICK = settings("ops=reference", "logging.tensorboard=false", "model.num_layers=1", "model.num_attention_heads=1")


def cells(name, x, label=None):
    data = x.contiguous().view(torch.uint8).numpy().tobytes()
    return {f"{name}_bytes": data, f"{name}_shape": list(x.shape), f"{name}_dtype": label or str(x.dtype)[6:]}


def fastvideo_row(number, dtype=torch.float32, shape=(16, 2, 4, 4), label=None):
    generator = torch.Generator().manual_seed(number)
    latent, text = torch.randn(shape, generator=generator), torch.randn(3 + number % 4, 12, generator=generator)
    absent = {"pil_image_bytes": b"", "pil_image_shape": [], "pil_image_dtype": ""}
    return {
        "id": f"clip-{number}",
        **cells("vae_latent", latent.to(dtype), label),
        **cells("text_embedding", text),
        **absent,
    }


def write(folder, rows, worker=0, **options):
    (folder / f"worker_{worker}").mkdir(parents=True, exist_ok=True)
    parquet.write_table(pyarrow.Table.from_pylist(rows), folder / f"worker_{worker}/data_chunk_0.parquet", **options)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("prefix", ["", "torch."])
def test_each_tensor_is_read_by_its_stored_dtype(dtype, prefix, tmp_path):
    data = LatentSet(write(tmp_path, [fastvideo_row(0), fastvideo_row(1, dtype, label=prefix + str(dtype)[6:])]))
    wanted = torch.randn(16, 2, 4, 4, generator=torch.Generator().manual_seed(1)).to(dtype).float()
    assert torch.equal(data.read(data.rows[1])["vae_latent"], wanted)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"vae_latent_dtype": "unknown"}, "vae_latent_dtype is 'unknown'"),
        ({"vae_latent_dtype": None}, "vae_latent_dtype is None"),
        ({"vae_latent_dtype": "float16"}, r"holds 2,048 bytes, but float16 \[16, 2, 4, 4\] takes 1,024"),
        ({"text_embedding_bytes": None}, "text_embedding_bytes holds 0 bytes"),
        ({"vae_latent_shape": [16, 32]}, r"must be \[C, T, H, W\]"),
        ({"vae_latent_shape": [16, -2, -4, 4]}, r"must be \[C, T, H, W\]"),
    ],
)
def test_a_bad_row_is_refused_by_name(change, message, tmp_path):
    with pytest.raises(UsageError, match=f"data_chunk_0.parquet, row 'clip-1': .*{message}"):
        LatentSet(write(tmp_path, [fastvideo_row(0), fastvideo_row(1) | change]))


def test_a_file_that_is_cut_short_is_named(tmp_path):
    path = write(tmp_path, [fastvideo_row(0)]) / "worker_0/data_chunk_0.parquet"
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UsageError, match=r"data_chunk_0\.parquet cannot be read as parquet"):
        LatentSet(tmp_path)


def test_a_large_set_is_streamed_and_each_row_group_is_read_once_an_epoch(tmp_path, monkeypatch):
    write(tmp_path, [fastvideo_row(n) for n in range(120)], row_group_size=4)
    monkeypatch.setattr(latents, "_READ_AT_ONCE_BYTES", 0)
    monkeypatch.setattr(latents, "WINDOW_BYTES", 35_000)
    reads, read = [], parquet.ParquetFile.read_row_group
    monkeypatch.setattr(parquet.ParquetFile, "read_row_group", lambda *call: reads.append(call[1]) or read(*call))
    data = LatentSet(tmp_path)
    assert not reads
    batches = BatchOrder(data.rows, lambda row: 0, 2, seed=0)
    for sample in range(120):
        data.read(batches.row(sample))
        assert sum(group.bytes for group in data._cache) <= 70_000
    assert sorted(reads) == list(range(30)) != reads


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(0, 9))
def test_an_epoch_has_every_row_in_full_batches_of_one_bucket(buckets, size, seed):
    rows = [Row(RowGroup(Path(), n // 3, 1), n % 3, str(n), str(bucket), {}) for n, bucket in enumerate(buckets)]
    unbroken, resumed = (BatchOrder(rows, lambda row: row.caption, size, seed) for _ in range(2))
    epoch = size * sum(-(-count // size) for count in Counter(buckets).values())
    taken = [unbroken.row(sample) for sample in range(2 * epoch)]
    for start in (0, epoch):
        assert {row.id for row in taken[start : start + epoch]} == {row.id for row in rows}
    for start in range(0, 2 * epoch, size):
        batch = taken[start : start + size]
        assert len({row.caption for row in batch}) == 1
        assert len({row.id for row in batch}) == min(size, buckets.count(int(batch[0].caption)))
    assert [resumed.row(sample) for sample in reversed(range(2 * epoch))] == taken[::-1]


@pytest.mark.parametrize("preset", ["wan-tiny", "wan-dmd-tiny", "hunyuan-tiny", "hunyuan15-tiny"])
def test_fastvideos_files_of_mixed_shapes_train(preset, twinops, tmp_path):
    write(tmp_path / "data", [fastvideo_row(n, torch.bfloat16) for n in range(3)])
    write(tmp_path / "data", [fastvideo_row(3, shape=(16, 1, 6, 10))], worker=1)
    result = twinops("train", preset, "--data", "data", "--out", "run", "--steps", 3, "--batch-size", 2, *QUICK)
    assert result.status == 0 and "the gradient is" not in result.out, result.out + result.err
    assert sorted(row["tokens"] for row in metrics(tmp_path / "run")) == [16, 16, 30]
    assert ("4 of 4 samples" in result.out and "no text_embedding_2" in result.out) == ("hunyuan" in preset)


def test_a_bad_row_that_is_met_late_stops_the_run_after_a_save(twinops, tmp_path, monkeypatch):
    monkeypatch.setattr(latents, "_READ_AT_ONCE_BYTES", 0)
    rows = [fastvideo_row(n) for n in range(4)]
    last = BatchOrder(LatentSet(write(tmp_path / "data", rows)).rows, lambda row: 0, 1, seed=0).row(3)
    rows[last.offset]["vae_latent_bytes"] = b"short"
    write(tmp_path / "data", rows)
    result = twinops("train", "wan-tiny", "--data", "data", "--out", "run", "--steps", 9, *QUICK)
    assert result.status == 2 and f"row '{last.id}': vae_latent_bytes holds 5 bytes" in result.err
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["step-00000003"]
