"""The examples in the README, the docs and the docstrings run."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch

import pyg_univgnn

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    if "```python" in page.read_text()
]
OPTIONAL = "lightning", "matplotlib", "rdkit", "safetensors", "scipy", "tabulate"
"""The packages that a page may use, and that an environment may lack."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        try:
            exec(compile(block, page, "exec"), namespace)
        except ModuleNotFoundError as error:
            if error.name not in OPTIONAL:
                raise
            pytest.skip(f"needs {error.name}")


def public_names():
    for part in "", ".nn", ".transforms", ".loader", ".testing", ".datasets":
        module = import_module(f"pyg_univgnn{part}")
        found = (getattr(module, name) for name in module.__all__)
        yield from (each for each in found if not inspect.ismodule(each))


@pytest.mark.parametrize("name", list(public_names()), ids=lambda each: each.__name__)
def test_every_public_name_has_an_example(name):
    assert ">>> " in name.__doc__
    if inspect.isclass(name) and issubclass(name, torch.nn.Module):
        assert "Shapes:" in name.__doc__


def test_docstring_examples():
    modules = pkgutil.walk_packages(pyg_univgnn.__path__, "pyg_univgnn.")
    modules = [m for m in modules if not m.name.endswith("_kernel")]  # Those need Triton.
    names = {"torch": torch, "GraphTensor": pyg_univgnn.GraphTensor}
    results = [doctest.testmod(import_module(m.name), extraglobs=names) for m in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
