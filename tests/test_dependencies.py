"""pyproject.toml declares each library that the source or the tests import, with a lowest version."""

import re
import sys
import tomllib

from tests.test_layout import ROOT, imported_names

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIREMENTS = PROJECT["dependencies"] + [x for extra in PROJECT["optional-dependencies"].values() for x in extra]
DISTRIBUTIONS = {"PIL": "pillow", "yaml": "pyyaml", "skimage": "scikit-image", "fla": "flash-linear-attention"}
# These peers need a CUDA toolkit or pin torch. The benchmark leaves out a missing one, and names its install command.
NOT_DECLARED = {"twinops", "tests", "benchmarks", "fastvideo_kernel", "flash_qla", "cudnn", *sys.stdlib_module_names}


def test_every_import_is_declared():
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in REQUIREMENTS}
    modules = set()
    for folder in ("reference", "fast", "parity", "models", "train", "twinops", "tests", "benchmarks"):
        for path in (ROOT / folder).rglob("*.py"):
            modules |= {name.partition(".")[0] for name in imported_names(path)}
            modules |= set(re.findall(r'import_extra\(\s*"(\w+)', path.read_text()))
    assert {DISTRIBUTIONS.get(module, module.replace("_", "-")) for module in modules - NOT_DECLARED} <= declared


def test_every_requirement_has_a_lowest_version():
    assert [x for x in REQUIREMENTS if ">=" not in x and not x.startswith("twinops[")] == []
