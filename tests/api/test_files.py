"""Files as people save them, and files that state sizes beyond the limits."""

import json
import struct
import unicodedata

import av
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.train.video.helpers import write_clips
from twinops import models
from twinops.errors import UsageError
from twinops.train import resolve
from twinops.train.video import table
from twinops.train.video.clips import find_clips
from twinops.train.video.config import Size
from twinops.train.video.encoders import EncoderOptions, PipelineEncoders
from twinops.train.video.families import FAMILIES
from twinops.train.video.media import read_clip
from twinops.train.video.prompts import Prompt, read_prompts

savings = st.tuples(
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be"]), st.sampled_from(["\n", "\r\n", "\r", "\n\n"])
)
cases = st.sampled_from([str.lower, str.upper, str.title])
quotes = st.sampled_from(["", '"'])


def save(path, text, saving):
    path.write_bytes(text.replace("\n", saving[1]).encode(saving[0]))
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (root := tmp_path_factory.mktemp("saved")).joinpath("my clips", unicodedata.normalize("NFD", "été")).mkdir(
        parents=True
    )
    return root


@given(savings, cases, quotes, st.sampled_from("/\\"))
def test_a_config(folder, saving, case, quote, slash):
    text = f"""{case("preset")} = "wan-tiny"\n{case("steps")} = {quote}12{quote}\ncompile = {quote}true{quote}\n"""
    text += f"""[{case("optimizer")}]\nlr = {quote}3e-4{quote}\nbetas = [{quote}0.5{quote}, 0.75]\n"""
    text += f"""[data]\npath = '{folder}{slash}my clips{slash}été'\n"""
    config = resolve(str(save(folder / case("run.toml"), text, saving)))
    assert (config.steps, config.compile, config.optimizer.lr, config.optimizer.betas) == (12, True, 3e-4, (0.5, 0.75))
    assert config.data.path.is_dir() and config.family == "wan"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('data.path = "data\\new"', "put a path with backslashes in single quotes"),
        ('data.path = "C:\\Users\\me"', "put a path with backslashes in single quotes"),
        ('start_from = "runs\\first"', "put a path with backslashes in single quotes"),
        ('optimizer.lr = "0,001"', "optimizer.lr must be a number, not '0,001'"),
        ('steps = "1.000"', "steps must be a whole number"),
        ("steps = 1\nSteps = 2", "steps is set twice"),
        ("optimizer.Weight-Decay = 0", "did you mean optimizer.weight_decay"),
        ("batch_size = 1_000_000_000_000", "at most 16,777,216"),
        ('preset = "wan-tiny"\nmodel.num_layers = 100000', "from 1 to 1024"),
        ('preset = "wan-tiny"\ndata.buckets = [[99999, 9999, 9999]]', "at most 2,147,483,648 pixels"),
        ("x = " + "[" * 10_000, "nests keys or lists more than 16 deep"),
        ("x = " + "[" * 100_000, "has thousands of keys or values"),
        ("#" * 2**24 + "\n", "over the limit of 16 MiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_config_that_is_ambiguous_or_too_large(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(UsageError, match=message):
        resolve(str(tmp_path / "run.toml"))


@given(savings, cases, quotes, st.sampled_from(["csv", "json", "jsonl"]), st.booleans())
def test_prompts(folder, saving, case, quote, suffix, other_form):
    keys, values = (
        map(case, ["caption", "height", "image_path"]),
        ['"un café; noir"', f"{quote}4.8E+02{quote}", '"my clips\\\\été"'],
    )
    if suffix == "csv":
        text = "\n".join((";" if other_form else ",").join(cells) for cells in (keys, values, values))
    else:
        record = "{" + ", ".join(f'"{key}": {value}' for key, value in zip(keys, values, strict=True)) + "}"
        text = f"{record}\n{record}\n" if other_form else f'{{"{case("data")}": [\n{record},\n{record}]}}'
    image = folder / "my clips" / unicodedata.normalize("NFD", "été")
    assert (
        read_prompts(save(folder / case(f"p.{suffix}"), text, saving))
        == [Prompt("un café; noir", image, {"height": 480})] * 2
    )


def test_captions_in_other_letter_case(tmp_path):
    write_clips(tmp_path, 1, captions=False)
    (tmp_path / "0.mp4").rename(tmp_path / "~Été 1.MP4")
    (tmp_path / unicodedata.normalize("NFD", "~Été 1.Txt")).write_text("beside")
    assert [(clip.caption, clip.problem) for clip in find_clips(tmp_path)] == [("beside", None)]
    (tmp_path / "Videos2Caption.JSON").write_text(json.dumps([{"Path": ".\\~Été 1.MP4", "CAP": ["listed"]}]))
    assert [(clip.caption, clip.problem) for clip in find_clips(tmp_path)] == [("listed", None)]


def test_a_grey_clip_of_odd_size(tmp_path):
    with av.open(str(tmp_path / "grey.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 8, width=33, height=17, pix_fmt="gray")
        for level in (30, 120, 210):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((17, 33), level, np.uint8), format="gray")))
        file.mux(stream.encode())
    frames = read_clip(tmp_path / "grey.mkv", [Size(3, 8, 8)], 8.0)
    assert frames.shape == (3, 8, 8, 3) and [x.unique().tolist() for x in frames] == [[30], [120], [210]]


def safetensors(header, length=None):
    text = json.dumps(header).encode()
    return struct.pack("<Q", length or len(text)) + text


@pytest.mark.parametrize(
    ("settings", "weights", "message"),
    [
        ({"num_layers": 2**23}, b"", "num_layers must be a whole number from 1 to 1024"),
        ({"_class_name": "AutoencoderKLHunyuanVideo", "layers_per_block": 10**6}, safetensors({}), "from 1 to 32"),
        ({}, safetensors({}, 2**40), "is truncated or is not a safetensors file"),
        ({}, safetensors({"x": {"dtype": "F32", "shape": [2**20] * 2, "data_offsets": [0, 2**42]}}), "is truncated"),
    ],
)
def test_a_model_folder_that_states_huge_sizes(tmp_path, settings, weights, message):
    (tmp_path / "config.json").write_text(json.dumps({"_class_name": "WanTransformer3DModel"} | settings))
    (tmp_path / "diffusion_pytorch_model.safetensors").write_bytes(weights)
    with pytest.raises(UsageError, match=message):
        models.load(tmp_path)


@pytest.mark.parametrize("shape", [[2**20, 2**20], [0, 2**40]])
def test_a_row_that_states_a_huge_tensor(shape):
    with pytest.raises(UsageError, match="over the limit of 2,147,483,648 elements"):
        table.stored_shape(table.TEXT, shape)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("AutoModel", {"auto_map": {"AutoModel": "mine.Model"}}),
        ("UMT5EncoderModel", {"_attn_implementation": "some/kernel"}),
    ],
)
def test_a_pipeline_that_names_code_is_refused(tmp_path, kind, settings):
    (tmp_path / "text_encoder").mkdir()
    (tmp_path / "text_encoder/config.json").write_text(json.dumps(settings))
    (tmp_path / "model_index.json").write_text(json.dumps({"text_encoder": ["transformers", kind]}))
    encoders = FAMILIES["wan"].pretrained.__new__(FAMILIES["wan"].pretrained)
    PipelineEncoders.__init__(encoders, str(tmp_path), EncoderOptions(torch.device("cpu"), "reference"))
    with pytest.raises(UsageError, match="names code to run"):
        encoders.text_encoder("text_encoder")
