import errno

import pytest

from tests.models.hubs import Hub
from twinops.errors import UsageError
from twinops.models.hub import absolute, commits_of, is_hub_name, locate


def folder_of(path, names, text=""):
    for name in names:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(text)
    return path


def test_a_language_model_comes_with_its_tokenizer_and_without_other_formats(tmp_path, monkeypatch):
    wanted = {"config.json", "model.safetensors", "generation_config.json", "tokenizer.json", "tokenizer_config.json"}
    wanted |= {"special_tokens_map.json", "chat_template.jinja", "additional_chat_templates/tools.jinja", "merges.txt"}
    others = {"pytorch_model.bin", "onnx/tokenizer.json", "onnx/model.onnx", "modeling.py", "tokenizer/vocab.json"}
    Hub(tmp_path, monkeypatch).push("someone/lm", folder_of(tmp_path / "lm", wanted | others))
    folder = locate("someone/lm")
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()} == wanted


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_name_may_have_a_revision(tmp_path, monkeypatch, revision):
    hub, name = Hub(tmp_path, monkeypatch), f"someone/lm@{revision}"
    old = hub.push("someone/lm", folder_of(tmp_path / "lm", ["config.json"], "old"), revision)
    hub.push("someone/lm", folder_of(tmp_path / "lm", ["config.json"], "new"))
    folders = [locate(name), locate(f"someone/lm@{old}"), locate("someone/lm", commit=old), locate("someone/lm")]
    assert [(folder / "config.json").read_text() for folder in folders] == ["old", "old", "old", "new"]
    assert absolute(name) == name and commits_of(name, folders[0]) == {name: old}
    monkeypatch.chdir(folder_of(tmp_path, ["someone/file"]))
    assert not is_hub_name(name) and commits_of(name, folders[0]) == {}


@pytest.mark.parametrize(
    "error, cause, reason",
    [
        (OSError("401 Client Error.\n\nCannot access gated repo.\nPlease log in."), None, "gated repo. Please log in"),
        (OSError("404 Client Error.\n\nRevision Not Found for url"), None, "Revision Not Found"),
        (OSError("An error happened"), ConnectionError("Name or service not known"), "Name or service not known"),
        (OSError(errno.ENOSPC, "No space left on device"), None, "No space left on device"),
    ],
)
def test_an_error_of_the_hub_keeps_its_reason_on_one_line(monkeypatch, error, cause, reason):
    def fail(*_, **__):
        raise error from cause

    monkeypatch.setattr("huggingface_hub.snapshot_download", fail)
    with pytest.raises(UsageError, match=reason) as raised:
        locate("someone/lm")
    assert "\n" not in str(raised.value)
