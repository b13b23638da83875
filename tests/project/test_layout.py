"""Imports point one way, and only one place knows the back ends by name."""

import ast
from pathlib import Path

import pytest

import pyg_univgnn

ROOT = Path(pyg_univgnn.__file__).parent
LAYERS = ["_algebra", "_batch", "_kernels", "_ops", "_tensor", "tensor", "functional", "nn"]


def imports():
    for path in ROOT.rglob("*.py"):
        source = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pyg_univgnn."):
                yield from ((source, (*node.module.split(".")[1:], n.name)) for n in node.names)


def test_each_folder_imports_only_those_before_it():
    inside = [(source, target) for source, target in imports() if source[0] in LAYERS]
    inside = [(source, target) for source, target in inside if target[0] != "_migrate"]  # Hooks.
    assert len(inside) > 100
    assert [pair for pair in inside if LAYERS.index(pair[1][0]) > LAYERS.index(pair[0][0])] == []


def test_layers_reach_the_back_ends_only_through_operators():
    users = {
        source[0]
        for source, target in imports()
        if target[0] == "_kernels" and target[1] != "pointwise"
    }
    assert users == {"_kernels", "_ops", "__init__"}  # The last is for set_backend.


@pytest.mark.parametrize("name", ["numba", "triton"])
def test_nothing_outside_the_back_ends_names_a_faster_one(name):
    users = {source[0] for source, target in imports() if target[:2] == ("_kernels", name)}
    assert users == {"_kernels"}
