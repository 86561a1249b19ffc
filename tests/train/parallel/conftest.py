import os
from pathlib import Path

import pytest

# 27 video tokens and 3 heads, which 2 and 4 ranks do not divide.
SMALL_VIDEO = """
preset = "PRESET"
steps = 6
batch_size = 2
device = "cpu"
ops = "reference"
logging = { tensorboard = false }
validation = { every = 0 }
data = { frames = 5, height = 12, width = 12 }
attention = { tile = [2, 2, 2] }
ramp = { rate = 0.0 }
sample = { steps = 2 }
"""
WAN = "model = { num_attention_heads = HEADS, attention_head_dim = 8, ffn_dim = 36, freq_dim = 8, num_layers = 2 }"
JOINT = "model = { num_attention_heads = HEADS, attention_head_dim = 8, rope_axes_dim = [4, 2, 2], num_layers = 2 }"


@pytest.fixture(autouse=True)
def in_a_fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)  # for a bare checkout


@pytest.fixture
def small(tmp_path, config_file):
    """Return a function that writes a small config file for a preset."""

    def write(preset, heads=3):
        if preset in ("lm-tiny", "vae-tiny"):
            return config_file if preset == "lm-tiny" else _vae(tmp_path)
        model = (WAN if preset.startswith("wan") else JOINT).replace("HEADS", str(heads))
        if preset == "wan-i2v-tiny":
            model = model.replace(" }", f", added_kv_proj_dim = {8 * heads} }}")
        (path := tmp_path / f"{preset}.toml").write_text(SMALL_VIDEO.replace("PRESET", preset) + model)
        return path

    return write


def _vae(folder):
    settings = 'preset = "vae-tiny"\nops = "reference"\ndevice = "cpu"\ndata = { frames = 5, height = 16, width = 16 }'
    (folder / "vae.toml").write_text(settings)
    return folder / "vae.toml"
