"""Standard scores within each graph, against the formula on each graph."""

import pytest
import torch
from deep_twins import standard_scores
from helpers import assert_same_values_and_gradients, packing_of
from torch.testing import assert_close

from pyg_univgnn._kernels.numba import scores
from pyg_univgnn._ops.norm import standardise

EPS = 0.1


def ours(packing, values):
    return standardise(packing, 2, values, EPS, summed=1)


def by_definition(packing, values):
    graphs = (graph for block in packing.layout.blocks(values, 2) for graph in block if len(graph))
    return torch.cat([standard_scores(g / len(g) ** 0.5, EPS).flatten(0, 1) for g in graphs])


def random_case(channels, dtype, sizes=(0, 1, 2, 5, 5, 11)):
    packing = packing_of(sizes)
    return packing, torch.randn(packing.num_rows(2), channels, dtype=dtype, requires_grad=True)


def test_equals_its_twin():
    case = random_case(3, torch.float64)
    assert_same_values_and_gradients([ours(*case)], [by_definition(*case)], [case[1]])


@pytest.mark.parametrize("channels", [16, 48])
@pytest.mark.parametrize("threads", [1, 3, 20])
def test_the_compiled_loops_equal_the_twin(channels, threads, monkeypatch):
    monkeypatch.setattr(scores, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    ran = set()
    for name in ("forward", "backward"):
        loop = getattr(scores, name)
        monkeypatch.setattr(scores, name, lambda *each, loop=loop: ran.add(loop) or loop(*each))
    case = random_case(channels, torch.float32)
    assert_same_values_and_gradients([ours(*case)], [by_definition(*case)], [case[1]], 1e-5)
    assert len(ran) == 2


@pytest.mark.parametrize(("channels", "dtype"), [(3, torch.float64), (16, torch.float32)])
def test_second_derivatives(channels, dtype):
    packing, values = random_case(channels, dtype)
    first = [
        torch.autograd.grad(each(packing, values).sin().sum(), values, create_graph=True)
        for each in (ours, by_definition)
    ]
    assert_same_values_and_gradients(*first, [values], 1e-4)


@pytest.mark.parametrize("channels", [3, 16])
def test_a_small_spread_around_a_large_mean_survives(channels):
    packing, values = random_case(channels, torch.float32, [300])
    values = 1000 + values
    assert_close(
        ours(packing, values).double(), by_definition(packing, values.double()), rtol=0, atol=1e-3
    )
