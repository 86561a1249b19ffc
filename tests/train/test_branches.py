import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests.train.language.helpers import sentencepiece_like
from tests.train.video.helpers import metrics, settings
from twinops.errors import UsageError
from twinops.train import LanguageModelRecipe, branch_config, load_trained, train
from twinops.train.language.data import PackedText

STEP_2, STEP_4 = (f"parent/checkpoints/step-{step:08d}" for step in (2, 4))
STABLE = "--schedule", "wsd", "--warmup-steps", 1, "--decay-steps", 0


@pytest.fixture
def run(twinops):
    def succeed(*words):
        result = twinops("train", *words)
        assert result.status == 0, result.out + result.err
        return result.out

    return succeed


@pytest.fixture
def parent(run, config_file):
    return lambda *words: run(config_file, "--out", "parent", "--set", "checkpoint.keep_every=2", *words)


@pytest.fixture
def rows_read(monkeypatch):
    """The rows that are trained on, as (source, row). A batch that is made twice counts once."""
    batches, row_of, batch_of = {}, PackedText.training_row, LanguageModelRecipe.batch

    def batch(self, step, samples):
        found = []
        with monkeypatch.context() as patch:
            patch.setattr(
                PackedText,
                "training_row",
                lambda text, sample: found.append((text.corpus.tokens, row_of(text, sample))) or found[-1][1],
            )
            made = batch_of(self, step, samples)
        batches.update(zip([(step, sample) for sample in samples], found, strict=True))
        return made

    def take(last_step):
        rows = [row for (step, _), row in sorted(batches.items()) if step <= last_step]
        batches.clear()
        return rows

    monkeypatch.setattr(LanguageModelRecipe, "batch", batch)
    return take


def state(run):
    return {path.name: load_file(path) for path in max(Path(run, "checkpoints").iterdir()).glob("*.safetensors")}


def assert_same_end(branch, unbroken, after):
    assert metrics(Path(branch)) == [row for row in metrics(Path(unbroken)) if row["step"] > after] != []
    assert_close(state(branch), state(unbroken), atol=0, rtol=0)


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def other_text(name="other.jsonl"):
    Path(name).write_text("".join(json.dumps({"text": f"{n} xyz " * (2 + n % 7)}) + "\n" for n in range(70)))
    return name


@pytest.mark.parametrize("flags", [[], ["--optimizer", "muon"], ["--data", "text.jsonl", "--data", "other.jsonl"]])
def test_a_branch_that_changes_nothing_equals_the_unbroken_run(flags, parent, run):
    other_text()
    parent(*flags)
    before = files("parent")
    out = run("--branch-from", STEP_2, "--out", "branch")
    assert "branching after step 2" in out and "changed" not in out and "note" not in out
    assert_same_end("branch", "parent", after=2)
    assert files("parent") == before


def test_a_cool_down_equals_a_run_that_planned_it(parent, run, config_file):
    parent(*STABLE)
    out = run("--branch-from", STEP_4, "--out", "branch", "--steps", 7, "--decay-steps", 3)
    assert "changed optimizer.decay_steps from 0 to 3" in out and "jumps" not in out
    run(config_file, "--out", "planned", *STABLE[:4], "--steps", 7, "--decay-steps", 3)
    assert_same_end("branch", "planned", after=4)


def test_a_branch_may_end_before_its_parent(parent, run):
    parent(*STABLE)
    run("--branch-from", STEP_2, "--out", "branch", "--steps", 4, "--decay-steps", 2, "--lr", 0.5)
    assert [row["lr"] for row in metrics(Path("branch"))] == pytest.approx([0.275, 0.05])


def test_a_branch_says_when_its_rate_jumps(parent, run):
    parent("--lr", 0.01)
    assert "jumps from 0.001 at step 6 to 0.00" in run("--branch-from", "parent", "--out", "branch", "--steps", 12)


def test_a_copy_of_a_checkpoint_is_enough(parent, run):
    parent()
    shutil.copytree(STEP_2, "copy")
    Path("parent").rename("unbroken")
    run("--branch-from", "copy", "--out", "branch")
    assert_same_end("branch", "unbroken", after=2)


def test_a_branch_takes_its_settings_from_a_file_or_from_python(parent, run):
    parent(*STABLE)
    Path("cool.toml").write_text(f'branch_from = "{STEP_4}"\noptimizer.decay_steps = 2\n')
    run("cool.toml", "--out", "by-file")
    config = branch_config(STEP_4)
    train(replace(config, optimizer=replace(config.optimizer, decay_steps=2)), "by-python")
    run("by-file/config.toml", "--out", "again")
    for other in ("by-python", "again"):
        assert_same_end(other, "by-file", after=4)
    assert metrics(Path("by-file"))[-1]["lr"] < metrics(Path("parent"))[-1]["lr"]


def test_each_source_goes_on_where_it_was(parent, run, rows_read, config_file):
    """Through a new mixture, a new batch size, and a branch of a branch that takes a source up again."""
    parent("--steps", 2)
    read = rows_read(2)
    mixed = "--data", other_text(), "--data", "text.jsonl", "--weight", 2, "--weight", 1
    out = run("--branch-from", "parent", "--out", "a", "--steps", 4, "--batch-size", 3, *mixed)
    assert "the run reads 160 tokens" in out and "the run reads 64 tokens" in out
    read += rows_read(4)
    out = run("--branch-from", "a", "--out", "b", "--steps", 5, "--data", "other.jsonl")
    assert "no longer reads 1 of the checkpoint's 2 sources" in out
    read += rows_read(5)
    run("--branch-from", "b", "--out", "c", "--steps", 7, "--data", "text.jsonl")
    read += rows_read(7)

    for name, count in (("text.jsonl", 8 + 2 + 6), ("other.jsonl", 4 + 3)):
        run(config_file, "--out", f"only-{name}", "--steps", 1, "--batch-size", count, "--data", name)
        alone = rows_read(1)
        assert [row for row in read if row[0] == alone[0][0]] == alone


def test_a_stopped_branch_resumes_without_its_parent(parent, run):
    parent()
    changes = "--steps", 8, "--batch-size", 3, "--data", "text.jsonl", "--data", other_text()
    run("--branch-from", STEP_4, "--out", "whole", *changes)
    shutil.copytree("whole", "stopped")
    shutil.rmtree("stopped/checkpoints/step-00000008")
    shutil.rmtree("parent")
    for words in ([], ["--branch-from", STEP_4, *changes]):  # the second is a job script that runs again
        assert "resuming after step 6" in run("--out", "stopped", "--resume", *words)
        assert_same_end("stopped", "whole", after=4)
        shutil.rmtree("stopped/checkpoints/step-00000008")


def test_a_branch_that_was_killed_before_its_first_checkpoint_starts_from_its_parent_again(parent, run):
    parent()
    run("--branch-from", STEP_4, "--out", "branch")
    shutil.rmtree("branch/checkpoints")
    Path("branch/metrics.jsonl").write_text(Path("branch/metrics.jsonl").read_text().splitlines(keepends=True)[0])
    assert "branching after step 4" in run("--out", "branch", "--resume")
    assert_same_end("branch", "parent", after=4)


def test_longer_rows_keep_the_count_of_tokens(parent, run):
    parent()
    out = run("--branch-from", "parent", "--out", "branch", "--steps", 7, "--sequence-length", 32)
    assert f"the run reads {6 * 4 * 16 + 4 * 32} tokens" in out and "shuffles the rows anew" in out


def test_shorter_rows_leave_the_model_its_longest_context(parent, run):
    parent("--sequence-length", 200, "--steps", 1)
    run("--branch-from", "parent", "--out", "branch", "--steps", 2, "--sequence-length", 16)
    assert load_trained("branch")[0].config.max_position_embeddings == 200


def test_a_branch_never_falls_back_to_a_presets_settings_or_text(parent, run, twinops):
    parent()
    Path("preset.toml").write_text('preset = "lm-tiny"')
    for name in ("lm-tiny", "preset.toml"):
        assert "leave the preset out" in twinops("train", name, "--branch-from", STEP_4, "--out", "branch").err
    config = branch_config(STEP_4)
    with pytest.raises(UsageError, match="the config names no data"):
        train(replace(config, data=replace(config.data, path=None)), "branch")
    Path("model.toml").write_text("model.hidden_size = 16")
    run("model.toml", "--branch-from", STEP_4, "--out", "branch")
    assert_same_end("branch", "parent", after=4)


def test_text_that_has_changed_since_the_checkpoint_is_named(parent, run):
    parent("--data", "text.jsonl", "--data", other_text(), "--validation-data", other_text("held.jsonl"))
    for name in ("other.jsonl", "held.jsonl"):
        Path(name).write_text(Path(name).read_text() + json.dumps({"text": name}))
    out = run("--branch-from", STEP_4, "--out", "branch")
    assert "other.jsonl has changed since the checkpoint, so other is read from its beginning" in out
    assert "held.jsonl has changed since the checkpoint, so held has another loss" in out
    assert out.count("note:") == 2


def test_a_source_that_is_named_again_is_read_as_before(parent, run):
    Path("code.jsonl").write_text(Path(other_text()).read_text().replace('"text"', '"content"'))
    parent(*settings("data.sources=[{path='code.jsonl', text_column='content', name='py', weight=9}]"))
    assert "py: " in run("--branch-from", STEP_4, "--out", "branch", "--data", "text.jsonl", "--data", "code.jsonl")


@pytest.mark.usefixtures("uncompiled")
def test_compare_says_how_to_use_a_branchs_config(parent, run, twinops):
    parent()
    run("--branch-from", STEP_4, "--out", "branch")
    words = "compare", "branch/config.toml", "--ops", "reference", "--ops", "reference,rotary=fast", "--steps", 1
    assert twinops(*words, *twinops(*words).err.partition("add ")[2].split()).status == 0


def test_a_video_run_branches(run, twinops):
    flags = "--frames", 3, "--height", 8, "--width", 8, "--steps", 4, "--checkpoint-every", 2, "--validate-every", 0
    run("wan-tiny", "--out", "parent", *flags, *settings("ops=reference", "ema.decay=0.5", "sample.steps=1"))
    run("--branch-from", STEP_2, "--out", "branch")
    assert_same_end("branch", "parent", after=2)
    assert "cannot change batch_size" in twinops("train", "--branch-from", STEP_2, "--out", "b", "--batch-size", 2).err


def test_checkpoints_to_branch_from_outlive_the_others(run, config_file):
    run(config_file, "--out", "run", "--steps", 8, *settings("checkpoint.keep_every=3", "checkpoint.keep=1"))
    assert [int(path.name[5:]) for path in sorted(Path("run/checkpoints").iterdir())] == [3, 6, 8]


def test_what_a_branch_cannot_do_is_refused_and_leaves_no_run(parent, twinops):
    parent("--snapshot-every", 2)
    twinops("export", "--model", "parent", "--out", "exported")
    sentencepiece_like().save("other.json")
    shutil.copytree(STEP_2, "damaged")
    Path("damaged/progress.json").write_text(Path("damaged/progress.json").read_text().replace(": 8", ": 9"))
    before = files("parent")
    for words, message in [
        (["parent"], "a branch counts on from its checkpoint, so give a larger --steps"),
        ([STEP_2, "--optimizer", "muon"], "a branch cannot change optimizer.name"),
        ([STEP_2, "--set", "model.hidden_size=32"], "a branch cannot change model.hidden_size"),
        ([STEP_2, "--set", "data.validation_share=0.3"], "a branch cannot change data.validation_share"),
        ([STEP_2, "--tokenizer", "other.json"], "has another tokenizer than"),
        (["parent/snapshots/step-00000002"], "is a snapshot, with no optimizer state"),
        (["exported"], "For weights alone, use --model"),
        (["parent/checkpoints/step-00000003"], "its run has step-00000002, step-00000004, step-00000006"),
        (["damaged"], "progress.json does not match its checksum"),
    ]:
        result = twinops("train", "--out", "branch", "--branch-from", *words)
        assert result.status == 2 and message in result.err, (words, result.err)
        assert not Path("branch/run.json").exists()
    assert "already holds a run" in twinops("train", "--out", "parent", "--branch-from", STEP_2).err
    assert files("parent") == before


def test_resume_points_to_a_branch_for_what_only_a_branch_may_change(parent, twinops):
    parent()
    assert "--branch-from" in twinops("train", "--out", "parent", "--resume", "--lr", 0.5).err
    assert "--model" in twinops("train", "--out", "parent", "--resume", "--optimizer", "muon").err
