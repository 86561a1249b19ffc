"""The layout of an op's folder, and its launch table."""

import ast
from pathlib import Path

import pytest
import torch

from twinops.fast.common import configs
from twinops.fast.op import OPS

FAST = Path(__file__).parents[2] / "fast"
FOLDERS = sorted({op.entry.__module__.rpartition(".")[2] for op in OPS.values()})
CPU = torch.device("cpu")


def bound_names(source):
    """Yield the names that a module's imports, assignments and definitions bind."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name


@pytest.mark.parametrize("folder", FOLDERS)
def test_an_entry_point_binds_no_backends_name(folder):
    """Importing the folder's torch.py or triton.py would overwrite it."""
    names = set(bound_names((FAST / folder / "__init__.py").read_text()))
    assert "Op" in names and not names & {"torch", "triton"}


@pytest.mark.parametrize("source", ["import torch", "import torch.nn", "from . import torch", "torch = None"])
def test_each_way_to_bind_a_name_is_seen(source):
    assert list(bound_names(source)) == ["torch"]


def test_every_op_with_kernels_has_a_launch_table():
    with_kernels = {op.entry.__module__.rpartition(".")[2] for op in OPS.values() if "triton" in op.kernel_backends}
    assert set(configs.launch_tables()) == with_kernels | {"fp8"} and len(with_kernels) >= 7


def test_an_untuned_gpu_gets_the_conservative_entries(monkeypatch):
    tables, conservative = configs.launch_tables(), configs.launch_settings(CPU)
    monkeypatch.setattr(configs, "_capability", lambda device: (9, 0))
    assert configs.is_tuned(CPU) and configs.launch_settings(CPU) != conservative
    assert configs.for_device(tables["norm"], CPU) is tables["norm"][configs.HOPPER]
    monkeypatch.setattr(configs, "TUNED", {})
    assert not configs.is_tuned(CPU) and configs.launch_settings(CPU) == conservative


@pytest.mark.parametrize("folder", configs.launch_tables())
def test_the_launch_settings_show_a_change_to_any_table(folder, monkeypatch):
    before = configs.launch_settings(CPU)
    monkeypatch.setitem(configs.launch_tables()[folder], configs.CONSERVATIVE, configs.Tile(3, 5, 7))
    assert configs.launch_settings(CPU) != before


def test_a_size_gets_the_smallest_entry_that_serves_it():
    entries = {256: "large", 128: "small"}
    assert [configs.for_size(entries, size) for size in (1, 128, 129, 256)] == ["small", "small", "large", "large"]
