"""What an earlier release wrote still opens. Never regenerate a folder here: a new format version adds its own.

v1/run trained four steps on v1/corpus, and then lost its last checkpoint. v1/model is the export of step 2.
v1/capture.safetensors is from an H200, where a planted fault made the scan's dv NaN wherever beta was over 0.6.
v2/run is v1/run's model under Muon, sharded over three ranks for four steps. It too has lost its last checkpoint.
v2/capture.safetensors is of fla 0.6.2's own layer under Triton's interpreter, with a NaN planted in its scan's dv.
v1/guarded has the calls of that layer.
v2/corpus is v1/text.jsonl with checksums and a record of its source.
v2/branch/run is a branch of v1/run onto a mixture, with smaller batches and a cool-down, less its last checkpoint.
v1/adamw8bit is that optimizer's state after two steps of a linear layer, for tests/train/test_adamw8bit.py.
v1/eval.json is v1/model's score on v1/text.jsonl.
v1/unfinished is a `prepare` of v1/text.jsonl in batches of five, killed before it entered the fourth in its journal.
v2/model is v1/model exported again, with the remote code that transformers runs.
v2/experts is a LoRA on two experts with random weights, after six steps, less its last checkpoint.
v2/causal is four steps of the recipe ode, less its last checkpoint, and the trajectories of its random teacher.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from twinops import models
from twinops.parity.guard.capture import Capture
from twinops.train import load_trained, resolve, train
from twinops.train.language.data import open_corpus
from twinops.train.launch import stored_config

V1 = Path(__file__).parent / "v1"
V2 = V1.with_name("v2")


def column(run, key):
    return [json.loads(line).get(key, 0) for line in (run / "metrics.jsonl").read_text().splitlines()]


def on_stored_corpus(config):
    return replace(config, data=replace(config.data, path=V1 / "corpus"))


@pytest.mark.parametrize("stored", [V1, V2])
def test_a_corpus_gives_its_text_back(stored):
    corpus = open_corpus(stored / "corpus")
    assert corpus.is_verified and corpus.has_checksums == (stored == V2)
    ids, is_last = corpus.read(0, corpus.tokens)
    texts = [json.loads(line)["text"] for line in (V1 / "text.jsonl").read_text().splitlines()]
    assert ids.tolist() == [token for text in texts for token in (*text.encode(), 256)]
    assert is_last.tolist() == (ids == 256).tolist()
    assert open_corpus(V1 / "text.jsonl").fingerprint == corpus.fingerprint


def test_an_unfinished_corpus_is_finished(twinops, tmp_path):
    out = shutil.copytree(V1 / "unfinished", tmp_path / "corpus")
    assert "going on after" in twinops("prepare", "--data", V1 / "text.jsonl", "--out", out).out
    for name in ("00000.tokens", "00000.ends", "00000.crc"):
        assert (out / name).read_bytes() == (V2 / "corpus" / name).read_bytes()


@pytest.mark.usefixtures("uncompiled")
def test_a_run_resumes_into_the_same_steps(tmp_path):
    run = shutil.copytree(V1 / "run", tmp_path / "run")
    assert train(on_stored_corpus(stored_config(run)), run, resume=True).steps_done == 4
    for key in ("step", "loss", "grad_norm", "lr", "validation_loss"):
        assert column(run, key) == pytest.approx(column(V1 / "run", key), rel=1e-5)
    earlier, now = (json.loads((path / "certificate.json").read_text())["calls"] for path in (V1 / "run", run))
    assert earlier and now[: len(earlier)] == earlier


def test_a_sharded_checkpoint_resumes_in_one_process(twinops, tmp_path):
    run = shutil.copytree(V2 / "run", tmp_path / "run")
    assert twinops("train", "--out", run, "--resume", "--data", V1 / "corpus").status == 0
    for key in ("step", "loss", "grad_norm", "lr"):
        assert column(run, key) == pytest.approx(column(V2 / "run", key), rel=1e-3)  # Muon works in bf16


@pytest.mark.parametrize(("stored", "bound"), [(V1, 1e-5), (V2, 1e-3)])
def test_a_branch_from_a_checkpoint_without_progress_takes_the_same_steps(stored, bound, twinops, tmp_path):
    words = "--branch-from", stored / "run", "--data", V1 / "corpus", "--ops", "reference"
    assert twinops("train", "--out", "branch", *words).status == 0
    for key in ("step", "loss", "grad_norm", "lr"):
        assert column(tmp_path / "branch", key) == pytest.approx(column(stored / "run", key)[2:], rel=bound)
    shutil.copytree(stored / "run/checkpoints/step-00000002", "copy")
    assert "put the checkpoint back" in twinops("train", "--out", "other", "--branch-from", "copy").err


def test_a_branch_on_a_mixture_resumes_into_the_same_steps(twinops, tmp_path):
    run = shutil.copytree(V2 / "branch/run", tmp_path / "run")
    data = "--data", V1 / "corpus", "--weight", 1, "--data", V2 / "branch/other.jsonl", "--weight", 2
    assert twinops("train", "--out", run, "--resume", *data).status == 0
    for key in ("step", "loss", "grad_norm", "lr", "validation_loss", "validation_loss/other"):
        assert column(run, key) == pytest.approx(column(V2 / "branch/run", key), rel=1e-5)


def test_a_causal_run_resumes_on_its_stored_trajectories(twinops, tmp_path):
    run, kept = (shutil.copytree(V2 / "causal" / name, tmp_path / name) for name in ("run", "trajectories"))
    resumed = twinops("train", "--out", run, "--resume", "--set", f"distill.trajectories={kept}")
    assert resumed.status == 0 and len(list(kept.iterdir())) == 3
    for key in ("step", "loss", "grad_norm"):
        assert column(run, key) == pytest.approx(column(V2 / "causal/run", key), rel=1e-4)
    stored = models.load(V2 / "causal/run/checkpoints/step-00000002").attention
    assert stored == models.VideoAttention(kind="causal", block_frames=2, window_frames=3, sink_frames=1)


def test_a_score_has_the_same_keys_and_figures(twinops, tmp_path):
    words = "--model", V1 / "model", "--data", V1 / "text.jsonl", "--sequence-length", 20, "--device", "cpu"
    assert twinops("eval", *words, "--json", "eval.json").status == 0
    earlier, now = (json.loads((folder / "eval.json").read_text()) for folder in (V1, tmp_path))
    [before], [after] = earlier["results"], now["results"]
    assert now.keys() >= earlier.keys() and after["by_position"] == list(map(pytest.approx, before["by_position"]))
    assert after["fingerprint"] == before["fingerprint"]
    for key in before.keys() - {"data", "fingerprint", "by_position"}:
        assert after[key] == pytest.approx(before[key], rel=1e-5)


def test_a_config_file_holds_the_settings_of_its_run():
    assert resolve(str(V1 / "run" / "config.toml")) == stored_config(V1 / "run")


def test_weights_give_the_same_logits():
    expected = torch.tensor([-0.06507857, -0.02297059, 0.07034867, 0.05338720, -0.04726244, 0.05980910])
    for model in (models.load(V1 / "model"), models.load(V2 / "model"), load_trained(V1 / "run")[0]):
        torch.testing.assert_close(model(torch.tensor([list(b"ab cd ab 7")]))[0, -1, 95:101], expected)


def test_a_capture_from_a_gpu_shows_its_fault_on_a_cpu(twinops):
    capture = Capture.load(V1 / "capture.safetensors")
    assert torch.equal(capture.results["dv"].isnan().any(-1), capture.arguments["beta"] > 0.6)
    replayed = twinops("replay", V1 / "capture.safetensors", "--device", "cpu", "--form", "uncompiled")
    assert "step 12, layer model.layers.0.attn, pass backward" in replayed.out and "NVIDIA H200" in replayed.out
    assert "both paths agree here, but in the run itself, dv [1, 64, 2, 32] is not finite" in replayed.out
