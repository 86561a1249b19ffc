import json
from collections import Counter
from fractions import Fraction
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.language.helpers import sentencepiece_like
from tests.train.parallel.ranks import command, succeed
from tests.train.video.helpers import metrics, settings
from twinops.train import LanguageModelRecipe, SourceConfig, load_trained, resolve
from twinops.train.language.text import Mixture, source_names
from twinops.train.settings import override

WEIGHTS = st.dictionaries(st.sampled_from("abcde"), st.sampled_from([0.001, 0.1, 0.3, 0.7, 1, 2, 50]), min_size=1)
MIXED = "--data", "web.jsonl", "--data", "code.jsonl", "--weight", 3, "--weight", 1


@pytest.fixture(autouse=True)
def texts(tmp_path, monkeypatch):
    """Each text has letters of its own, so that a row shows its source. With their end marks, they fill 16s."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
    for name, letters, count in (("web", "ab", 40), ("code", "xy", 20), ("held", "pq", 4)):
        documents = [f"{n:015b}".translate(str.maketrans("01", letters)) for n in range(count)]
        Path(f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))


def rows(config, samples, **data):
    batch = LanguageModelRecipe(override(config, {"data": data})).batch(1, samples)
    return [bytes(row[:-1]).decode() for row in batch.tensors["input_ids"].tolist()]


def sources(**weights):
    return [{"path": f"{name}.jsonl", "weight": weight} for name, weight in weights.items()]


@given(WEIGHTS, st.integers(1, 300))
def test_each_source_gives_its_rows_in_turn_and_at_its_share(weights, count):
    mixture, seen = Mixture.of(weights), Counter()
    for sample in range(count):
        source, row = mixture.draw(sample)
        assert row == seen[source]
        seen[source] += 1
    assert Counter(mixture.rows_read(count)) == seen
    for source, weight in weights.items():
        assert abs(seen[source] - count * weight / sum(weights.values())) <= len(weights) / 2


@given(WEIGHTS, WEIGHTS, st.integers(0, 100))
def test_a_new_mixture_skips_no_row_and_repeats_none(first, second, count):
    earlier = Mixture.of(first)
    later = Mixture.from_record(json.loads(json.dumps(Mixture.of(second).after(earlier, count).to_record())))
    drawn = [*map(earlier.draw, range(count)), *map(later.draw, range(count, count + 100))]
    for source in first | second:
        own = [row for one, row in drawn if one == source]
        assert own == list(range(len(own)))


def test_the_order_is_exact_far_into_a_run():
    mixture = Mixture.of({"a": 0.7, "b": 0.2, "c": 0.1})
    assert mixture.shares["a"] == Fraction(7, 10)
    assert mixture.rows_read(10**18) == {"a": 7 * 10**17, "b": 2 * 10**17, "c": 10**17}
    assert "".join(mixture.draw(10**18 + sample)[0] for sample in range(10)) == "abaaacaaba"


def test_a_source_in_a_mixture_keeps_the_order_that_it_has_alone(config):
    mixed = rows(config, range(96), sources=sources(web=3, code=1))
    assert [row for row in mixed if row[0] == "a"] == rows(config, range(72), path="web.jsonl")
    assert [row for row in mixed if row[0] == "x"] == rows(config, range(24), path="code.jsonl")
    assert rows(config, range(96), sources=sources(code=0.25, web=0.75)) == mixed
    assert rows(config, range(50, 60), sources=sources(web=3, code=1)) == mixed[50:60]
    assert rows(override(config, {"seed": 1}), range(96), sources=sources(web=3, code=1)) != mixed


def test_without_weights_an_epoch_reads_each_row_once(config):
    assert len(set(rows(config, range(36 + 18), sources=sources(web=None, code=None)))) == 36 + 18


def test_a_source_of_weight_0_is_not_read(config):
    assert rows(config, range(20), sources=sources(web=1, code=0)) == rows(config, range(20), path="web.jsonl")


def test_the_start_tells_each_sources_tokens_and_epochs(twinops, config_file):
    out = twinops("train", config_file, "--out", "run", *MIXED, "--validation-data", "held.jsonl").out
    assert "web: 75.0% of the rows, from 640 tokens (4 rows held out); the run reads 288 tokens, or 0.50 epochs" in out
    assert "code: 25.0% of the rows, from 320 tokens (2 rows held out); the run reads 96 tokens, or 0.33 epochs" in out
    assert "validation set held: 4 of its 4 rows are used" in out


def test_a_validation_set_in_a_sources_folder_is_named(twinops, config_file):
    Path("all").mkdir()
    for name in ("web.jsonl", "held.jsonl"):
        Path(name).rename(f"all/{name}")
    out = twinops("train", config_file, "--out", "run", "--data", "all", "--validation-data", "all/held.jsonl").out
    assert "note: held lies in the folder of all, so its text is part of both" in out


def test_each_validation_loss_is_that_of_its_own_text(twinops, config_file):
    twinops("train", config_file, "--out", "run", *MIXED, "--validation-data", "held.jsonl")
    (model, _), last = load_trained("run"), metrics(Path("run"))[-1]
    for name, count in (("web", 4), ("code", 2), ("held", 4)):
        lines = Path(f"{name}.jsonl").read_text().splitlines()[-count:]
        ids = torch.tensor([[*json.loads(line)["text"].encode(), 256] for line in lines])
        wanted = torch.nn.functional.cross_entropy(model(ids[:, :-1]).transpose(1, 2), ids[:, 1:]).item()
        assert last[f"validation_loss/{name}"] == pytest.approx(wanted, rel=1e-5)
    overall = 0.75 * last["validation_loss/web"] + 0.25 * last["validation_loss/code"]
    assert last["validation_loss"] == pytest.approx(overall)


def test_validation_sets_change_nothing_else(twinops, config_file):
    twinops("train", config_file, "--out", "plain")
    twinops("train", config_file, "--out", "run", "--validation-data", "held.jsonl")
    found = metrics(Path("run"))
    assert [row.pop("validation_loss/held", 0) > 0 for row in found] == [False, False, True] * 2
    assert found == metrics(Path("plain"))


def test_sources_have_their_own_columns_and_may_be_prepared(twinops, config_file, config):
    Path("stack.jsonl").write_text(Path("code.jsonl").read_text().replace('"text"', '"content"'))
    twinops("prepare", "--data", "web.jsonl", "--out", "web")
    given = [{"path": "web", "weight": 3}, {"path": "stack.jsonl", "weight": 1, "text_column": "content"}]
    assert rows(config, range(40), sources=given) == rows(config, range(40), sources=sources(web=3, code=1))


@pytest.mark.slow
def test_any_layout_reads_the_same_mixture_and_branches_from_another(twinops, config_file):
    start = "train", config_file, *MIXED, "--validation-data", "held.jsonl", "--batch-size", 6
    assert twinops(*start, "--out", "alone", "--micro-batch-size", 1).status == 0
    succeed(command(3, *start, "--out", "sharded", "--shard", 3))
    branch = "train", "--branch-from", "sharded/checkpoints/step-00000004"
    succeed(command(2, *branch, "--out", "branch", "--sequence-parallel", 2))
    alone = metrics(Path("alone"))
    for run, wanted in (("sharded", alone), ("branch", alone[4:])):
        for ours, theirs in zip(metrics(Path(run)), wanted, strict=True):
            assert ours == pytest.approx(theirs, rel=1e-5)


def test_a_resumed_run_may_move_its_sources_and_not_weigh_them_anew(twinops, config_file):
    twinops("train", config_file, "--out", "run", *MIXED)
    assert resolve("run/config.toml").data.sources[1] == SourceConfig(path=Path("code.jsonl").absolute(), weight=1)
    again = "train", "--out", "run", "--resume", "--steps", 7
    assert "weights of its sources" in twinops(*again, "--weight", 1, "--weight", 1).err
    Path("code.jsonl").rename("moved.jsonl")
    assert twinops(*again, "--data", "moved.jsonl", "--data", "web.jsonl", "--weight", 1, "--weight", 3).status == 0


def test_sources_are_named_by_as_much_of_their_paths_as_tells_them_apart():
    paths = "web/train", "code/train", "wiki.jsonl.zst", "books.txt", "books.md"
    found = source_names([*(SourceConfig(path=Path(path)) for path in paths), SourceConfig(path=Path("a"), name="b")])
    assert found == ["web/train", "code/train", "wiki", "books.txt", "books.md", "b"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (MIXED[:6], "give one --weight for each --data, in order: 2, and not 1"),
        ([*MIXED[:4], "--weight", 0, "--weight", 0], "above 0 for at least one"),
        ([*MIXED[:4], "--weight", -1, "--weight", 2], "at least 0"),
        ([*MIXED[:4], "--weight", "nan", "--weight", 2], "finite"),
        (["--data", "web.jsonl", "--data", "web.jsonl"], "names two sources"),
        (["--data", "web.jsonl", "--data", "copy.jsonl"], "web and copy are the same text"),
        (["--data", "web.jsonl", "--data", "gone.jsonl"], "gone.jsonl"),
        (["--data", "bytes", "--data", "pieces"], "another tokenizer"),
        (["--data", "bytes", "--validation-data", "pieces"], "another tokenizer"),
        (settings("data.sources=[{path='web.jsonl', weight=1}, {path='code.jsonl'}]"), "give all or none"),
        (settings("data.sources=[{weight=1}]"), "needs a path"),
        (settings("data.sources=[{path='web.jsonl', wieght=1}]"), "weight"),
    ],
)
def test_a_bad_mixture_is_refused(words, message, twinops, config_file):
    Path("copy.jsonl").write_text(Path("web.jsonl").read_text())
    sentencepiece_like().save("pieces.json")
    twinops("prepare", "--data", "code.jsonl", "--out", "bytes")
    twinops("prepare", "--data", "web.jsonl", "--out", "pieces", "--tokenizer", "pieces.json")
    result = twinops("train", config_file, "--out", "run", *words)
    assert result.status == 2 and message in result.err
    assert not Path("run/run.json").exists()
