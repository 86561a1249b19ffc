import os
import sys
import tempfile
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

from twinops.cli import main

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

# transformers' plain PyTorch code is an oracle here. Where fla is installed, it would hand the work to fla's kernels.
sys.modules["fla"] = None

# Hugging Face's libraries read these on import. They then report no usage, and leave the user's cache alone.
_SCRATCH = tempfile.TemporaryDirectory(prefix="twinops-tests-")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
os.environ.update(HF_DATASETS_CACHE=f"{_SCRATCH.name}/datasets", HF_MODULES_CACHE=f"{_SCRATCH.name}/modules")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """Keep certificates and prepared data out of the user's cache."""
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path_factory.getbasetemp() / "twinops-cache"))


@pytest.fixture
def uncompiled(monkeypatch):
    """Run the fast ops as on a machine with no C++ compiler, which saves a test the compiling."""
    monkeypatch.setattr("twinops.fast.backends._has_cpp_compiler", lambda: False)


@pytest.fixture
def twinops(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, in a fresh folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["twinops", *map(str, words)])
        with pytest.raises(SystemExit) as exit_:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(status=exit_.value.code, out=printed.out, err=printed.err)

    return run
