"""The examples in the README, the docs and the docstrings run."""

import doctest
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page, "exec"), namespace)


def test_docstring_examples():
    modules = pkgutil.walk_packages(pyg_univgnn.__path__, "pyg_univgnn.")
    modules = [m for m in modules if not m.name.endswith("_kernel")]  # Those need Triton.
    results = [doctest.testmod(import_module(m.name), extraglobs={"torch": torch}) for m in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
