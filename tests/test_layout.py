import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from twinops.models.language import LanguageModel
from twinops.models.language.config import LanguageConfig
from twinops.models.video.base import TransformerConfig, VideoTransformer
from twinops.train import LoopConfig, Recipe
from twinops.train.video.families import Family

ROOT = Path(__file__).parent.parent
SHARED = {"errors", "extras", "files", "devices", "launcher", "signals", "terminal", "__version__"}
MAY_IMPORT = {
    "reference": set(),
    "fast": {"reference"},
    "parity": {"reference", "fast", "ops", "outside"} | SHARED,
    "models": {"ops"} | SHARED,
    "train": {"models", "parity", "ops", "outside"} | SHARED,
}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_parts(path):
    return (name.split(".")[1] for name in imported_names(path) if name.startswith("twinops."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    paths = list((ROOT / package).rglob("*.py"))
    assert paths
    for path in paths:
        assert set(imported_parts(path)) <= MAY_IMPORT[package] | {package, "_compat"}, path


@pytest.mark.parametrize(
    "pattern",
    ["loop.py", "trainer.py", "recipe.py", "launch.py", "presets.py", "step/*.py", "reporting/*.py", "parallel/*.py"],
)
def test_what_any_recipe_uses_imports_nothing_of_language_or_video(pattern):
    paths = list((ROOT / "train").glob(pattern))
    assert paths
    for path in paths:
        specific = [name for name in imported_names(path) if re.match(r"twinops\.train\.(language|video)\b", name)]
        assert specific == [], path


def nodes_in(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        yield from ((path.relative_to(ROOT).as_posix(), node) for node in ast.walk(ast.parse(path.read_text())))


def names_below(*kinds):
    return {name for kind in kinds for name in (kind.__name__, *names_below(*kind.__subclasses__()))}


def test_the_trainer_asks_no_model_or_recipe_for_its_class():
    kinds = names_below(LanguageModel, LanguageConfig, VideoTransformer, TransformerConfig, Family, Recipe, LoopConfig)
    asking = {
        path
        for path, node in nodes_in("train", "twinops/cli")
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass")
        if kinds.intersection(re.findall(r"\w+", ast.unparse(node.args[1])))
    }
    assert asking == {"train/video/fastvideo/catalogue.py"}  # which lists what FastVideo assumes of each model


def test_the_guard_knows_no_trainer():
    names = {node.id for _, node in nodes_in("parity") if isinstance(node, ast.Name)}
    assert "TrainingStep" in names and not {"Trainer", "trainer"} & names


def test_no_two_classes_share_a_name():
    """Private ones may, except in fast/, where one backend often extends another's."""
    places = defaultdict(list)
    for path, node in nodes_in("reference", "fast", "parity", "models", "train", "twinops"):
        if isinstance(node, ast.ClassDef) and (path.startswith("fast/") or not node.name.startswith("_")):
            places[node.name].append(path)
    assert places["Trainer"] == ["train/trainer.py"]
    assert sorted(places.pop("Op")) == ["fast/op.py", "twinops/nn.py"]  # the second is always written `nn.Op`
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_the_fast_ops_need_only_torch():
    blocked = ["rich", "typer", "safetensors", "tensorboard", "filelock", "triton"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
        "import torch; from twinops import fast\n"
        "print(fast.uncompiled.rms_norm(torch.full((4,), 3.0), eps=0.0).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "[1.0, 1.0, 1.0, 1.0]", result.stderr
