"""The manual's examples run as they are printed."""

import re
from pathlib import Path

import pytest

from twinops.train import resolve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(language):
    pattern = re.compile(rf"```{language}\n(.*?)```", re.DOTALL)
    return [pytest.param(text, id=page.stem) for page in PAGES for text in pattern.findall(page.read_text("utf-8"))]


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("code", examples("python"))
def test_python(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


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
