"""Objects that a release pickled, such as those in a cached data set, still open whole."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from pyg_univgnn import GraphTensor
from pyg_univgnn.loader import BudgetBatchSampler
from pyg_univgnn.nn import EquivariantLinear


@pytest.fixture
def pickled():
    return torch.load(Path(__file__).parent / "pickled/0.4.0.pt", weights_only=False)


def test_graph_tensors(pickled):
    x, edge_index = torch.tensor([1.0, 2, 3]), torch.tensor([[0], [2]])
    built = {
        "graphs": GraphTensor.from_list(list(torch.arange(5.0).view(5, 1)), [0, 1, 0, 2, 0]),
        "pairs": GraphTensor.from_pyg(x, edge_index, None, torch.tensor([3, 1, 3]), 5),
    }
    for name, new in built.items():
        old, layer = pickled[name], EquivariantLinear(-1, 2, in_order=new.order, out_order=0)
        assert_close(*([t.sizes, t.to_list(), t.to_padded(), layer(t).values] for t in (old, new)))


def test_a_sampler(pickled):
    samplers = pickled["sampler"], BudgetBatchSampler(list(range(12)), 100, shuffle=True)
    old, new = ([list(sampler) for _ in range(2)] for sampler in samplers)
    assert old == new
