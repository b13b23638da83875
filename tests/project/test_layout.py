"""Imports point one way, and only one place knows the back ends by name."""

import ast
import re
from pathlib import Path

import pytest

import pyg_univgnn
from pyg_univgnn.nn.base import PyGModule

ROOT = Path(pyg_univgnn.__file__).parent
LAYERS = ["_algebra", "_batch", "_kernels", "_ops", "_tensor", "tensor", "functional"]
LAYERS += ["_pair_arguments", "_recompute", "graph_input", "nn"]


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


@pytest.mark.parametrize("folder", ["conv", "models"])
def test_a_model_imports_only_public_names_and_its_base_class(folder):
    allowed = {("pyg_univgnn.nn.base", "PyGModule")}
    for module in pyg_univgnn, pyg_univgnn.nn:
        allowed |= {(module.__name__, name) for name in module.__all__}
    used = set()
    for path in (ROOT / "nn" / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                home = "." * getattr(node, "level", 0) + (getattr(node, "module", None) or "")
                used |= {(home or alias.name, alias.name) for alias in node.names}
    ours = {(home, name) for home, name in used if home.startswith((".", "pyg_univgnn"))}
    assert len(ours) > 5 and ours - allowed == set()


def test_every_model_has_the_one_base_class():
    modules = [getattr(pyg_univgnn.nn, name) for name in pyg_univgnn.nn.__all__]
    models = [m for m in modules if m.__module__.split(".")[-2] in ("conv", "models")]
    assert {m.__bases__ for m in models if m is not pyg_univgnn.nn.LayerState} == {(PyGModule,)}


def test_no_module_asks_whether_it_is_traced():
    asking = ("is_traced", "is_symbolic", "is_exporting")
    assert [pair for pair in imports() if pair[0][0] == "nn" and pair[1][-1] in asking] == []


def test_only_the_migrations_know_of_old_versions():
    paths = [path for path in ROOT.rglob("*.py") if "_migrate" not in path.parts]
    old = re.compile(r"versions? 0\.\d|(earlier|older?) (version|pickle|release)", re.IGNORECASE)
    assert [path.name for path in paths if old.search(path.read_text("utf-8"))] == []
