"""The product along a clique's sides, against ``einsum`` on each graph."""

from itertools import combinations

import pytest
import torch
import twins
from helpers import assert_quadratic_memory, assert_same_values_and_gradients, packing_of, shares_of
from torch.testing import assert_close

from pyg_univgnn._kernels.numba import cliques, product, shares
from pyg_univgnn._kernels.reference import tiles
from pyg_univgnn._ops.contract import contract

SIZES = [0, 1, 2, 5, 5, 6]


def random_case(order, sizes, channels, dtype=torch.float64):
    """The sides come in any order and either direction."""
    packing, sides = packing_of(sizes), list(combinations(range(order), 2))[1:]
    sides = [
        sides[place][:: 1 if torch.rand(()) < 0.5 else -1] for place in torch.randperm(len(sides))
    ]
    shape = packing.num_rows(2), channels
    return packing, sides, [torch.randn(shape, dtype=dtype, requires_grad=True) for _ in sides]


def clique_product(packing, sides, factors):
    inputs = ("".join("ijklm"[node] for node in side) for side in sides)
    return contract(f"{','.join(inputs)}->ij", packing, factors)


def by_definition(packing, sides, factors):
    blocks = zip(*(packing.layout.blocks(factor, 2) for factor in factors), strict=True)
    graphs = (graph for block in blocks for graph in zip(*block, strict=True))
    return torch.cat([twins.clique(sides, graph).flatten(0, 1) for graph in graphs])


@pytest.mark.parametrize("order", [3, 4, 5])
@pytest.mark.parametrize("tile", [1, 60, 400, 2**20])
def test_equals_its_twin_in_chunks_of_any_size(order, tile, monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", tile)
    case = random_case(order, SIZES, 3)
    assert_same_values_and_gradients([clique_product(*case)], [by_definition(*case)], case[2])


@pytest.mark.parametrize("order", [3, 4])
def test_second_derivatives(order):
    packing, sides, factors = random_case(order, [2, 3], 1)
    assert torch.autograd.gradgradcheck(lambda *each: clique_product(packing, sides, each), factors)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("channels", [1, 5, 8, 16, 35])
@pytest.mark.parametrize("threads", [1, 5])
@pytest.mark.parametrize("order", [3, 4])
def test_the_compiled_product_equals_its_twin(order, threads, channels, seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(shares, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    loop = (product, "triangles") if order == 3 else (cliques, "cliques")
    calls = shares_of(monkeypatch, *loop)
    case = random_case(order, [*SIZES, 8, 11], channels, torch.float32)
    exact = by_definition(*case[:2], [each.double() for each in case[2]]).float()
    assert_same_values_and_gradients([clique_product(*case)], [exact], case[2], 1e-5)
    at_once = order == 4 and threads == 1  # With more, the largest graph would hold them up.
    assert len(calls) == (1 if at_once else len(case[1]) + 1) * threads


@pytest.mark.parametrize("channels", [3, 19])
def test_threads_share_the_graphs_for_all_five_gradients(channels, monkeypatch):
    monkeypatch.setattr(shares, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    calls = shares_of(monkeypatch, cliques, "clique_gradients")
    packing, sides, factors = random_case(4, [0, 1, 6, 6, 7, 7, 7, 7], channels, torch.float32)
    given = packing, sides, [factors[0], factors[0], factors[1].T.contiguous().T, *factors[2:4]]
    actual, expected = clique_product(*given), by_definition(*given)
    assert_same_values_and_gradients([actual], [expected], factors[:4], 1e-5)
    assert len(calls) == 3


def test_a_compiled_product_has_second_derivatives_and_frozen_factors():
    case, found = random_case(4, [2, 4], 3, torch.float32), []
    for compute in clique_product, by_definition:
        grads = torch.autograd.grad(compute(*case).sum(), case[2], create_graph=True)
        frozen = compute(*case[:2], [case[2][0].detach(), *case[2][1:]])
        loss = sum(each.square().sum() for each in (*grads, frozen))
        found.append(torch.autograd.grad(loss, case[2]))
    assert_close(*found, rtol=1e-4, atol=1e-3)


def test_large_graphs_go_to_blas(monkeypatch):
    monkeypatch.setattr(product, "triangles", None)
    case = random_case(3, [3, product.MAX_NODES + 1], 2, torch.float32)
    assert_close(clique_product(*case), by_definition(*case), rtol=1e-4, atol=1e-4)


def test_order_4_takes_quadratic_memory(monkeypatch):
    monkeypatch.setattr(tiles, "CPU_TILE_ENTRIES", 100)
    assert_quadratic_memory(lambda n: clique_product(*random_case(4, [n], 2)), 10)
