import gc

import pytest
import torch

# Torch's tracers make millions of small objects, and by default each 700 start a collection.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
