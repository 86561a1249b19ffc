"""`prepare` and `generate` on several ranks give what one process gives."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.train.parallel import plants
from tests.train.parallel.ranks import command, succeed
from tests.train.video.helpers import write_clips
from twinops.train.language.data import preparing
from twinops.train.video import generating
from twinops.train.video.latents import LatentSet


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def small_batches():
    preparing.BATCH_PIECES = 7


def test_text_is_prepared_to_the_same_bytes(twinops, config):
    assert twinops("prepare", "--data", config.data.path, "--out", "alone").status == 0
    words = ["prepare", "--data", config.data.path, "--out", "shared"]
    assert succeed(command(3, *words, plant=small_batches)).count("prepared 60 documents") == 1
    assert contents("shared") == contents("alone")
    ends = command(2, *words)
    assert [one.status for one in ends] == [2, 2] and "is not empty" in ends[0].err and not ends[1].err


def rows(folder):
    stored = LatentSet(Path(folder))
    return [(row.id, row.caption, {name: x.tolist() for name, x in stored.read(row).items()}) for row in stored.rows]


def test_clips_are_shared_out_and_a_killed_rank_loses_only_its_own(twinops, small):
    write_clips(Path("clips"), 7)
    Path("clips/5.mp4").write_bytes(b"not a video")
    words = ["prepare", small("wan-tiny"), "--data", "clips", "--out"]
    assert twinops(*words, "alone").status == 0
    out = succeed(command(3, *words, "shared"))
    assert "prepared 6 samples" in out and out.count("skipped: ") == 1 and rows("shared") == rows("alone")
    assert len(list(Path("shared").glob("*.parquet"))) == 3

    killed = command(
        2,
        *words,
        "again",
        plant=partial(plants.before, "twinops.train.video.chunk_files.ChunkWriter._flush", 1, 1, plants.die),
    )
    assert killed[0].status == 1 and "has lost another rank" in killed[0].err
    succeed(command(3, *words, "again"))
    assert sorted(rows("again")) == rows("alone")


def keeping_latents(name):
    decode = generating.decode

    def keeping(encoders, latent):
        torch.save(latent, f"{name}-{float(latent.sum()):.1f}.pt")
        return decode(encoders, latent)

    generating.decode = keeping


def test_groups_of_ranks_share_the_prompts_and_each_clips_tokens(twinops, small):
    assert twinops("train", small("hunyuan-tiny"), "--steps", 2, "--out", "run").status == 0
    Path("prompts.txt").write_text("a red circle\na blue square\na green cross\n")
    words = ["generate", "--model", "run", "--prompts", "prompts.txt", "--out"]
    succeed(command(1, *words, "alone", plant=partial(keeping_latents, "alone")))
    out = succeed(command(4, *words, "shared", "--sequence-parallel", 2, plant=partial(keeping_latents, "shared")))
    assert out.splitlines() == [f"wrote shared/clip-{n}.mp4" for n in range(3)] and len(contents("shared")) == 3
    alone, shared = ([torch.load(path) for path in sorted(Path().glob(f"{name}-*.pt"))] for name in ("alone", "shared"))
    assert len(alone) == 3
    torch.testing.assert_close(shared, alone)
    assert "This would work: --sequence-parallel 3" in command(3, *words, "no", "--sequence-parallel", 2)[0].err


def keeping_streams(name):
    decode_blocks = generating.decode_blocks

    def keeping(encoders, blocks):
        torch.save(kept := list(blocks), f"{name}.pt")
        return decode_blocks(encoders, kept)

    generating.decode_blocks = keeping


@pytest.mark.slow
def test_ranks_share_each_block_of_a_stream(twinops, small):
    assert twinops("train", small("wan-ode-tiny", 3), "--steps", 1, "--out", "run").status == 0
    words = ["generate", "--model", "run", "--prompt", "a red circle", "--frames", 21, "--sink-frames", 1, "--out"]
    for ranks, name in ((1, "alone"), (2, "shared")):
        succeed(command(ranks, *words, f"{name}.mp4", plant=partial(keeping_streams, name)))
    alone = torch.load("alone.pt")
    assert len(alone) == 6 and Path("shared.mp4").is_file()
    torch.testing.assert_close(torch.load("shared.pt"), alone)
