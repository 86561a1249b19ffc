"""The manual's examples run as they are printed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from twinops.ops import REGISTERED
from twinops.train import resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PACKAGES = ("twinops", "reference", "fast", "parity", "models", "train")
FOLDERS = "|".join((*PACKAGES, "tests", "benchmarks", "docs", r"\.ci"))
NOT_YET_WRITTEN = {"fast/rotary/gluon.py"}  # the example of a new backend
RUN_IN_ORDER = {"transformers"}  # by tests/api/test_transformers_libraries.py, on an export


def examples(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    pages = [page for page in PAGES if page.stem not in RUN_IN_ORDER]
    return [pytest.param(text, id=page.stem) for page in pages for text in pattern.findall(page.read_text("utf-8"))]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("code", examples("python"))
def test_python(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with patch.dict(REGISTERED):  # an example adds to it
        exec(code, {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        "check swiglu --form uncompiled --quick --jobs 1",
        "train lm-tiny --set model.model_type=plain_delta --ops reference --steps 2 --out run",
        "train line.toml --steps 2 --out run",
    ],
    ids=["an op", "a model", "a recipe"],
)
def test_the_steps_that_add(tmp_path, command):
    """Write the page's files into a copy of the source, and use what they add there."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, symlinks=True)
    listings = "".join(re.findall(r"```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.DOTALL))
    _, *parts = re.split(r"^# (\S+\.py)\n", listings, flags=re.MULTILINE)
    for name, code in zip(parts[::2], parts[1::2], strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(code)
    (tmp_path / "line.toml").write_text('recipe = "line"\nslope = 3.0\n')
    command = [sys.executable, "-m", "twinops", *command.split()]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("text", examples("toml"))
def test_toml(text, tmp_path):
    (tmp_path / "example.toml").write_text(text)
    assert resolve(str(tmp_path / "example.toml")) != resolve("gdn-370m")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = (page.parent / name if name else page).read_text("utf-8", "replace")
        anchors = {heading.replace(" ", "-") for heading in re.findall(r"^#+ (.+)$", target.lower(), re.MULTILINE)}
        assert not anchor or anchor in anchors, f"{name}#{anchor}"


def test_cited_paths_and_modules_exist():
    text = "".join(page.read_text("utf-8") for page in PAGES)
    paths = set(re.findall(rf"[` ]((?:{FOLDERS})/[\w./-]*)`", text)) - NOT_YET_WRITTEN
    modules = {name.replace(".", "/") + ".py" for name in re.findall(r"python -m ((?:tests|benchmarks)[\w.]+)", text)}
    assert "fast/op.py" in paths and "benchmarks/tune.py" in modules
    assert sorted(path for path in paths | modules if not (ROOT / path).exists()) == []
