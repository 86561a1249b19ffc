"""The manual's commands run, page by page, on cut-down presets and on stand-ins for the files that they name."""

import json
import os
import re
import shlex
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from tests.test_docs import PAGES, ROOT
from tests.train.language.test_new_models import FLAME
from tests.train.video.helpers import write_clips
from tests.train.video.lora_files import in_style, random_factors, write_single_file
from tests.train.video.pipelines import hunyuan_pipeline, wan22_pipeline, wan_pipeline, wan_transformer
from tests.train.video.test_import_configs import PREPROCESSING, config_of
from tests.train.video.test_import_flags import MODEL
from tests.train.video.test_single_files import SMALL
from twinops.train import TrainConfig, VaeConfig, train
from twinops.train.language.data import open_tokenizer, prepare
from twinops.train.parallel.layout import Layout
from twinops.train.presets import PRESETS
from twinops.train.settings import override

SMALLER = {"--frames": "5", "--height": "32", "--width": "32", "--tokens": "2"}
SMALLER |= {"--sequence-length": "8", "--resolutions": "32,48"}
WAN22 = {"wan22-5b": "ti2v", "wan22-a14b": "t2v"}  # the kind of pipeline that each starts from
KERNELS = "from twinops import reference\nscan, forward = reference.gated_delta_rule, reference.rms_norm\n"


def commands(page):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in blocks.splitlines() if re.search(r"(^|-m )twinops ", line)]


def cut_down(name, config):
    changes = {"steps": 2, "ops": "reference", "compile": False, "logging": {"tensorboard": False}}
    if isinstance(config, TrainConfig):
        return override(
            PRESETS["lm-tiny"], changes | {"batch_size": 2, "data": {"sequence_length": 8}, "sample": {"tokens": 0}}
        )
    changes |= {"data": {"frames": 5, "height": 32, "width": 32, "fps": 8}}
    if isinstance(config, VaeConfig):
        return override(config, changes | {"batch_size": 1})
    start = None if name.endswith("tiny") else WAN22.get(name, "pipeline")
    return override(config, changes | {"start_from": start, "sample": {"steps": 2}, "ema": {"decay": 0.5}})


def fewer_steps(words):
    """Count thousands of steps as single ones."""
    return [re.sub(r"(?<=\d)000$", "", word.replace("step-", "step-000")) for word in words]


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def records(path):
    write(path, (json.dumps({"text": f"Some text of {path}."}) + "\n") * 9)


def tokenizer(folder):
    folder.mkdir(parents=True, exist_ok=True)
    open_tokenizer().save(folder)


STAND_INS = {
    **dict.fromkeys(["fineweb-edu/", "sources/"], lambda path: write(path / "a.txt", "Some text. " * 40)),
    "corpus": lambda path: write(Path("a.txt"), "Some text. " * 40) or prepare(Path("a.txt"), path, open_tokenizer()),
    **dict.fromkeys(["web.jsonl", "code.jsonl", "held-out.jsonl"], records),
    "gated_deltanet_340M.json": lambda path: write(path, json.dumps(FLAME)),
    "./tokenizer.json": lambda path: tokenizer(path.parent),
    "google-t5/t5-small": tokenizer,
    "clips/": lambda path: write_clips(path, 1, (17, 32, 32)),
    "dataset/": lambda path: write_clips(path / "stills", 1, (17, 32, 32)),
    "latents": lambda path: write_clips(path, 1, (17, 32, 32)),
    "cat.png": lambda path: Image.new("RGB", (32, 32), "grey").save(path),
    "prompts.txt": lambda path: write(path, "a cat\n"),
    "my_kernels:scan": lambda _: write(Path("my_kernels.py"), KERNELS),
    "kernels/norm.py:forward": lambda _: write(Path("kernels/norm.py"), KERNELS),
    "finetune.sh": lambda path: write(path, f"python train.py {MODEL} --data_path $DATA --resume_from_checkpoint a\n"),
    "t2v_lora.yaml": lambda path: write(path, json.dumps(config_of("FineTuneMethod"))),
    "preprocess.sh": lambda path: write(path, PREPROCESSING),
    "fastwan/": lambda path: wan_pipeline().save_pretrained(path),
    "prompts.csv": lambda path: write(path, "prompt,seed,negative_prompt\na cat,7,blur\n"),
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": lambda path: wan_pipeline().save_pretrained(path),
    "Wan-AI/Wan2.2-T2V-A14B-Diffusers": lambda path: wan22_pipeline("t2v").save_pretrained(path),
    "wan2.1_t2v_14B_bf16.safetensors": lambda path: write_single_file(wan_transformer(SMALL).bfloat16(), path),
    "detail.safetensors": lambda path: save_file(in_style(random_factors(wan_transformer()), "kohya", 1.0), path),
    "hunyuan-pipeline/": lambda path: hunyuan_pipeline().save_pretrained(path),
    "runs/first": lambda path: train(PRESETS["lm-tiny"], path),
    "runs/tuned": lambda path: train(PRESETS["wan-1.3b"], path),
}


def check_the_layout(words, twinops, monkeypatch):
    """At full size. tests/train/parallel runs such layouts."""
    nodes = 8 if "--nnodes" in words else 1
    world = nodes * int(words[words.index("--nproc-per-node") + 1])
    done = SimpleNamespace(stopped_by=None)
    monkeypatch.setattr("twinops.train.launch.train", lambda config, *_, **__: Layout.of(config, world) and done)
    return twinops(*words[words.index("twinops") + 1 :])


@pytest.fixture
def forgetting_kernels():
    """Other tests have modules of these names."""
    yield
    for name in ("my_kernels", "norm"):
        sys.modules.pop(name, None)


@pytest.mark.slow
@pytest.mark.usefixtures("uncompiled", "forgetting_kernels")
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.stem)
def test_commands(page, twinops, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    if page.stem != "parallel":
        for name, config in {name: cut_down(name, config) for name, config in PRESETS.items()}.items():
            monkeypatch.setitem(PRESETS, name, config)
        wan_pipeline().save_pretrained("pipeline")
    if page.stem == "wan22":
        for kind in WAN22.values():
            wan22_pipeline(kind).save_pretrained(kind)
    for words in commands(page):
        if words[0] != "twinops":
            result = check_the_layout(words, twinops, monkeypatch)
        elif words[1] == "bench" and not torch.cuda.is_available():
            assert "GPU" in twinops(*words[1:]).err
            continue
        else:
            for before, word in pairwise(words):
                word = word.rpartition("=")[2]  # a kernel in a pin
                if word in STAND_INS and not Path(word).exists() and (before != "--out" or "--resume" in words):
                    STAND_INS[word](Path(word))
            words = [SMALLER.get(before, word) for before, word in pairwise(words)]
            if page.stem == "schedules":
                words = [*fewer_steps(words), "--checkpoint-every", "1"]
            if words[0] == "check":
                words += ["rms_norm"] * (len(words) == 1) + ["--dtype", "fp32", "--jobs", "1", "--case", "scale"]
            if "--timesteps" in words:
                words += ["--frames", "5", "--height", "32", "--width", "32"]
            if "--shard" in words:
                words += ["--steps", "1", "--ops", "reference"]
            result = twinops(*words)
        assert result.status == 0, (words, result)


def test_help_imports_no_torch():
    """Importing it takes seconds."""
    script = "import sys; sys.modules['torch'] = None; from twinops.cli import main; main()"
    for words in (["--help"], ["train", "--help"], ["import-flags", "--help"]):
        assert "Usage" in subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True).stdout
