import pytest

from tests.train.imitated_host import with_a_host
from twinops.train import resolve

SMALL_RUN = """
steps = 6
batch_size = 4
device = "cpu"
ops = "reference"
checkpoint = { every = 2, keep = 2 }
validation = { every = 3, samples = 4 }
logging = { tensorboard = false }
sample = { tokens = 0 }
data = { path = "TEXT", sequence_length = 16, validation_share = 0.1 }
model = { hidden_size = 16, num_hidden_layers = 2, head_dim = 8, intermediate_size = 24 }
"""


@pytest.fixture
def config_file(tmp_path):
    """Short documents of unequal length, so that micro-batches count unequal numbers of tokens."""
    text = tmp_path / "text.jsonl"
    text.write_text("".join(f'{{"text": "{"ab cd " * (1 + n * n % 5)}{n}"}}\n' for n in range(60)))
    (tmp_path / "small.toml").write_text(SMALL_RUN.replace("TEXT", str(text)))
    return tmp_path / "small.toml"


@pytest.fixture
def succeeds(twinops):
    """Runs a command that must succeed, and returns its output on one line."""

    def run(*words):
        result = twinops(*words)
        assert result.status == 0, result.out + result.err
        return " ".join(result.out.split())

    return run


@pytest.fixture
def config(config_file):
    return resolve(str(config_file))


@pytest.fixture
def host(monkeypatch):
    yield (seen := with_a_host(monkeypatch))
    assert seen.in_flight == 0
