"""Programs written against a release keep working.

`python -m tests.test_public_surface > tests/stored/surface.json` records the surface of a new release.
"""

import dataclasses
import inspect
import json
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
import typer.main

import twinops
from twinops.cli import app
from twinops.ops import OP_NAMES
from twinops.train.presets import PRESETS

RECORD = Path(__file__).parent / "stored" / "surface.json"
EXPORTED_BUNDLES = "twinops.fast:default", "twinops.fast:compiled", "twinops.fast:uncompiled"


def parameters(function):
    """Each as name, name=default, or with a * before it if it goes by keyword alone."""

    def text(one):
        plain = isinstance(one.default, bool | int | float | str | tuple | None)
        default = "" if one.default is one.empty else f"={one.default!r}" if plain else "=..."
        marks = {one.KEYWORD_ONLY: "*", one.VAR_POSITIONAL: "...", one.VAR_KEYWORD: "**"}
        return marks.get(one.kind, "") + one.name + default

    try:
        return [text(one) for one in inspect.signature(function).parameters.values()]
    except ValueError:  # an exception's, which is written in C
        return []


def own_members(kind):
    owners = [base for base in kind.__mro__ if base.__module__.startswith("twinops")]
    return sorted({name for base in owners for name in vars(base) if not name.startswith("_")})


def describe(path, value):
    """Yield (path, parameters or None) for a public name and for its public members."""
    yield path, parameters(value) if inspect.isclass(value) or inspect.isroutine(value) else None
    if inspect.isclass(value) or path in EXPORTED_BUNDLES:
        for name in own_members(value if inspect.isclass(value) else type(value)):
            member = getattr(value, name)
            yield f"{path}.{name}", parameters(member) if inspect.isroutine(member) and callable(member) else None


def exported():
    names = [one.name for one in pkgutil.walk_packages(twinops.__path__, "twinops.") if "__main__" not in one.name]
    for module in map(import_module, ["twinops", *names]):
        for name in getattr(module, "__all__", ()):
            yield f"{module.__name__}:{name}", getattr(module, name)


def flags():
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(x for one in it.params for x in (*one.opts, *one.secondary_opts)) for name, it in commands.items()
    }


def config_keys(config):
    for field in dataclasses.fields(config):
        inner = config_keys(value) if dataclasses.is_dataclass(value := getattr(config, field.name)) else None
        yield from [field.name] if inner is None else (f"{field.name}.{key}" for key in inner)


def record():
    first = {}
    names = {}
    for path, value in exported():  # a class that two modules export is described once
        is_first = first.setdefault(id(value), path) == path
        names |= dict(describe(path, value)) if is_first else {path: None}
    presets = {name: list(config_keys(config)) for name, config in PRESETS.items()}
    return {"names": names, "flags": flags(), "presets": presets, "ops": list(OP_NAMES)}


def lines(table):
    rows = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
    return "{\n" + ",\n".join(rows) + "\n }"


if __name__ == "__main__":
    parts = (f' "{key}": {lines(x) if isinstance(x, dict) else json.dumps(x)}' for key, x in record().items())
    print("{\n" + ",\n".join(parts) + "\n}")
    raise SystemExit

RELEASED = json.loads(RECORD.read_text())
MODULES = sorted({path.partition(":")[0] for path in RELEASED["names"]})


def takes_the_same_calls(now, then):
    by_place = [[one for one in found if one[0] not in "*."] for found in (now, then)]
    # A parameter may gain a default, and one that went by keyword may now go by place too.
    names = {one.lstrip("*"): one for one in now} | {one.lstrip("*").partition("=")[0]: one for one in now}
    added = [
        one for one in now if one.lstrip("*").partition("=")[0] not in {x.lstrip("*").partition("=")[0] for x in then}
    ]
    return (
        all(new.partition("=")[0] == old.partition("=")[0] for new, old in zip(*by_place, strict=False))
        and len(by_place[0]) >= len(by_place[1])
        and all(one.lstrip("*") in names for one in then)
        and all("=" in one or one.startswith(("**", "...")) for one in added)
    )


@pytest.mark.parametrize(
    ("now", "holds"),
    [
        (["x", "eps=1", "*fast=True", "*new=0"], True),
        (["x=None", "eps=1", "fast=True"], True),
        (["x", "eps=2", "*fast=True"], False),
        (["eps=1", "x", "*fast=True"], False),
        (["x", "*eps=1", "*fast=True"], False),
        (["x", "eps=1"], False),
        (["x", "eps=1", "*fast=True", "*needed"], False),
    ],
)
def test_what_counts_as_a_break(now, holds):
    assert takes_the_same_calls(now, ["x", "eps=1", "*fast=True"]) == holds


@pytest.mark.parametrize("module", MODULES)
def test_every_released_name_takes_the_calls_that_it_did(module):
    for path, then in RELEASED["names"].items():
        if path.partition(":")[0] == module:
            value = pkgutil.resolve_name(path)
            assert then is None or takes_the_same_calls(parameters(value), then), (path, parameters(value), then)


def test_every_released_flag_and_op_is_there():
    now = flags()
    assert {name: sorted({*then} - {*now[name]}) for name, then in RELEASED["flags"].items()} == {
        name: [] for name in RELEASED["flags"]
    }
    assert list(OP_NAMES[: len(RELEASED["ops"])]) == RELEASED["ops"]


@pytest.mark.parametrize("preset", RELEASED["presets"])
def test_every_released_config_key_is_there(preset):
    assert {*RELEASED["presets"][preset]} - {*config_keys(PRESETS[preset])} == set()
