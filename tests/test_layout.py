import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    for path in (ROOT / package).rglob("*.py"):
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


def test_the_fast_ops_need_only_torch():
    blocked = ["rich", "typer", "safetensors", "tensorboard", "filelock", "triton"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
        "import torch; from twinops import fast\n"
        "print(fast.uncompiled.rms_norm(torch.full((4,), 3.0), eps=0.0).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "[1.0, 1.0, 1.0, 1.0]", result.stderr
