import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
SHARED = {"errors", "extras", "files", "devices", "launcher", "__version__"}
MAY_IMPORT = {
    "reference": set(),
    "fast": {"reference"},
    "parity": {"reference", "fast", "ops"} | SHARED,
    "models": {"ops"} | SHARED,
    "train": {"models", "parity", "ops"} | SHARED,
}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        yield from (name.split(".")[1] for name in names if name.startswith("twinops."))


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        assert set(imported_parts(path)) <= MAY_IMPORT[package] | {package, "_compat"}, path


def test_the_fast_ops_need_only_torch():
    blocked = ["rich", "typer", "safetensors", "tensorboard", "filelock", "triton"]
    script = (
        f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
        "import torch; from twinops import fast\n"
        "print(fast.uncompiled.rms_norm(torch.full((4,), 3.0), eps=0.0).tolist())"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "[1.0, 1.0, 1.0, 1.0]", result.stderr
