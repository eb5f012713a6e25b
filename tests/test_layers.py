"""Imports point one way, as docs/architecture.md lays out."""

import ast
import graphlib
from pathlib import Path

import pytest

import pymc_laplace

ROOT = Path(pymc_laplace.__file__).parent
# A layer may import those before it. What is not listed is a user function, and comes last.
LAYERS = [
    {"errors", "parallel", "truncated"},
    {"inference"},
    {"backend", "compat"},
    {"graph"},
    {"data"},
    {"results", "models"},
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


IMPORTS = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts): set(imports(path))
    for path in sorted(ROOT.rglob("*.py"))
}


def layer(module):
    part = module.split(".")[1]
    return next((i for i, names in enumerate(LAYERS) if part in names), len(LAYERS))


@pytest.mark.parametrize("module", IMPORTS)
def test_a_module_imports_nothing_from_a_later_layer(module):
    assert [name for name in IMPORTS[module] & IMPORTS.keys() if layer(name) > layer(module)] == []


def test_there_is_no_cycle():
    own = {module: names & IMPORTS.keys() for module, names in IMPORTS.items()}
    assert len(list(graphlib.TopologicalSorter(own).static_order())) == len(own)


def test_inference_never_sees_a_model():
    names = set().union(*(names for module, names in IMPORTS.items() if layer(module) <= 1))
    assert not {name.split(".")[0] for name in names} & {"pymc", "pytensor", "xarray", "pandas"}
