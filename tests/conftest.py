import gc
import os
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
import torch

import pyg_univgnn
from pyg_univgnn import set_limits

# The processes that tests start must find this package too, even if it is not installed.
_paths = str(Path(pyg_univgnn.__file__).parents[1]), os.environ.get("PYTHONPATH")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))

# Torch's tracers make millions of small objects, and by default each 700 start a collection.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run one case of each test but the slow")


def pytest_collection_modifyitems(config, items):
    """The test's name chooses its case, so that tests with the same cases run different ones."""
    if not config.getoption("quick"):
        return
    tests = defaultdict(list)
    for item in items:
        if not item.get_closest_marker("slow"):
            tests[item.path, item.originalname].append(item)
    chosen = [cases[zlib.crc32(name.encode()) % len(cases)] for (_, name), cases in tests.items()]
    config.hook.pytest_deselected(items=list(set(items) - set(chosen)))
    items[:] = chosen


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fixed_memory_limit():
    """What a test expects to be refused must not be tried on a larger machine."""
    with set_limits(memory=16e9):
        yield
