import gc

import pytest
import torch

from pyg_univgnn import set_limits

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
