import pytest

from tests.train.conftest import config, config_file
from twinops.parity.gate import certificate

__all__ = ["config", "config_file"]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINOPS_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def judged(monkeypatch):
    """The cases that gates judge from now on."""
    cases, judge = [], certificate.judge
    monkeypatch.setattr(certificate, "judge", lambda spec, case, *rest: cases.append(case) or judge(spec, case, *rest))
    return cases
