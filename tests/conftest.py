import gc
import os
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


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fixed_memory_limit():
    """What a test expects to be refused must not be tried on a larger machine."""
    with set_limits(memory=16e9):
        yield
