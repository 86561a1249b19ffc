import json
import sys
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from twinops import fast, models, reference
from twinops.parity.gate import certificate
from twinops.train import resolve


@pytest.mark.usefixtures("uncompiled")
def test_from_text_to_an_exported_model(twinops, config_file, tmp_path):
    assert "60 documents" in twinops("prepare", config_file, "--data", "text.jsonl", "--out", "data").out
    flags = ["--data", "data", "--out", "run", "--ops", "fast,rotary=reference", "--steps", 60, "--lr", 0.02]
    trained = twinops("train", config_file, *flags, "--set", "logging.tensorboard=true", "--set", "sample.tokens=5")
    assert trained.status == 0
    assert "ops (reference): rotary" in trained.out and "tokens/s" in trained.out and "sample:\nThe " in trained.out

    rows = [json.loads(line) for line in (tmp_path / "run/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == list(range(1, 61))
    assert rows[-1]["validation_loss"] < rows[0]["loss"] / 4
    logged = EventAccumulator("run/tensorboard").Reload().Scalars("loss")
    assert [event.value for event in logged] == pytest.approx([row["loss"] for row in rows])
    certified = {call["op"] for call in json.loads((tmp_path / "run/certificate.json").read_text())["calls"]}
    kernels = {"add_rms_norm", "gated_rms_norm", "causal_conv1d", "gated_delta_rule", "linear_cross_entropy"}
    assert certified == kernels | {"shared_projections", "swiglu_mlp", "causal_attention"}
    assert resolve("run/config.toml").optimizer.lr == 0.02

    assert twinops("export", "--model", "run", "--out", "model", "--dtype", "bf16").status == 0
    assert next(models.load("model").parameters()).dtype == torch.bfloat16
    for model, ops in (("run", "fast"), ("model", "reference")):
        flags = ["--model", model, "--ops", ops, "--temperature", 0, "--tokens", 2]
        assert twinops("generate", "--prompt", "ab c", *flags).out == "ab cd \n"
    assert twinops("generate", "--model", "run", "--prompt", "[red]x[/] :smile:").out.startswith("[red]x[/] :smile:")
    tuned = twinops("train", config_file, "--model", "model", "--out", "tuned", "--steps", 1)
    assert tuned.status == 0 and json.loads((tmp_path / "tuned/metrics.jsonl").read_text())["loss"] < 2


def test_a_wrong_gradient_stops_the_run_before_step_one(twinops, config_file, tmp_path, monkeypatch, uncompiled):
    def faulty(q, k, v, g, beta, **options):
        return reference.gated_delta_rule(q, k, v, g.detach(), beta, **options)

    monkeypatch.setattr(fast, "gated_delta_rule", faulty)
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))
    result = twinops("train", config_file, "--ops", "fast", "--out", "run")
    assert result.status == 1 and not (tmp_path / "run/metrics.jsonl").exists()
    assert "gated_delta_rule" in result.err and "dg [1, 64, 2] has a relative error of 1.00e+00" in result.err
    pin = result.err.split()[-2:]
    assert pin == ["--ops", "fast,gated_delta_rule=reference"]
    assert twinops("train", config_file, *pin, "--out", "run").status == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train lm-tony", "did you mean lm-tiny"),
        ("train missing.toml", "cannot read missing.toml"),
        ("train --data missing.txt", "missing.txt does not exist"),
        ("train --set optimizer.lr_=1", "unknown key 'optimizer.lr_' (did you mean optimizer.lr?)"),
        ("train --set model.vocab_size=100", "token id 256, beyond the model's vocabulary of 100"),
        ("train --set steps=many", "steps must be a whole number"),
        ("train --ops fast,rotary=slow", "unknown backend 'slow'"),
        ("train --resume", "--resume needs --out"),
        ("train --model nowhere", "nowhere does not exist"),
        ("prepare --data missing.txt --out data", "missing.txt does not exist"),
        ("generate --model nowhere --prompt x", "nowhere does not exist"),
        ("export --model . --out model", "is not a model folder"),
        ("check rms", "unknown op 'rms'"),
        ("check --dtype fp8", "unknown dtype 'fp8'"),
        ("check --json .", "is a folder"),
        ("check --impl kernels:f", "--impl needs exactly one OP"),
        ("check rotary --impl kernels", "must be MODULE:FUNCTION"),
        ("check rotary --impl absent:f", "No module named 'absent'"),
        ("check rotary --impl absent.py:f", "there is no file absent.py"),
        ("check rotary --impl math:absent", "math has no absent"),
        ("check rotary --impl math:pi", "is a float, not a function"),
        ("check rotary --impl textwrap:dedent", "takes no cos"),
        ("check rotary --shape 2,3", "it takes B,T,H,D"),
        ("check rotary --shape 2,0,1,8", "at least 1"),
        ("check rotary --shape big", "--shape must be sizes"),
        ("check rotary --case partal", "no case is named 'partal'"),
        ("check rotary --cut tokens=0:1", "--cut needs --case"),
        ("check rotary --timeout 0", "--timeout must be above 0"),
        ("replay missing.safetensors", "does not exist"),
        ("compare --ops reference", "run the same code"),
        ("doctor --ops quick", "unknown backend 'quick'"),
        ("train --on-bad-step retry", "stop, skip or pin"),
        ("train --spike-factor 0.5", "above 1"),
        ("train --audit-every -1", "at least 0"),
        ("bench scan", "unknown workload 'scan'"),
    ],
)
def test_bad_input_gets_one_line_before_any_checking(twinops, tmp_path, monkeypatch, words, message):
    monkeypatch.setattr(certificate, "judge", None)
    result = twinops(*words.split())
    assert result.status == 2 and message in result.err and result.err.count("\n") == 1
    assert list(tmp_path.iterdir()) == []


def test_a_config_saved_on_windows_reads_like_a_clean_one(config, config_file):
    text = config_file.read_text().replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        config_file.write_bytes(text.encode(encoding))
        assert resolve(str(config_file)) == config


def test_weights_and_biases_gets_each_step_of_one_run(twinops, config_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert 'pip install ".[wandb]"' in twinops("train", config_file, "--wandb", "demo").err
    monkeypatch.setitem(sys.modules, "wandb", wandb := Mock())
    twinops("train", config_file, "--out", "run", "--wandb", "demo")
    twinops("train", "--out", "run", "--resume", "--steps", 8)
    assert [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list] == list(range(1, 9))
    assert len({(call.kwargs["project"], call.kwargs["id"]) for call in wandb.init.call_args_list}) == 1


def test_an_empty_config_is_not_taken_for_the_default_preset(twinops, tmp_path):
    (tmp_path / "empty.toml").touch()
    result = twinops("train", "empty.toml")
    assert result.status == 2 and "empty.toml holds no settings" in result.err
