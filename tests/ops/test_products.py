"""The products over listed pairs, beside dense matrices."""

import pytest
import torch
from helpers import call, random_graph
from local_twins import distances
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_univgnn import GraphTensor, edge_product, product_at, set_limits
from pyg_univgnn import _kernels as backends
from pyg_univgnn._kernels import numba, reference

cases = pytest.mark.parametrize(
    ("hops", "widths"), [(1, (3, 3)), (2, (16, 16)), (2, (1, 20)), (3, (32, 1))]
)


@pytest.fixture(params=["reference", "numba"])
def backend(request, monkeypatch):
    if request.param == "reference":
        monkeypatch.setattr(backends, "FASTER", [])
    monkeypatch.setattr(reference.local_product, "ENTRIES", 200)
    monkeypatch.setattr(numba.local_terms, "ENTRIES_PER_THREAD", 1)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


def factors(hops, widths, dtype=torch.float32, sizes=(14, 0, 1, 9)):
    """Two local tensors, and each as one matrix over the whole batch."""
    data = Batch.from_data_list([random_graph(n).edge_subgraph(torch.arange(n)) for n in sizes])
    x, n = call(GraphTensor.from_pyg, data, hops=hops), data.num_nodes
    values = [torch.randn(len(x.values), w, dtype=dtype, requires_grad=True) for w in widths]
    whole = [v.new_zeros(n, n, v.size(1)).index_put(tuple(x.support()[0]), v) for v in values]
    return [x.with_values(each) for each in values], whole, data


def matmul(a, b):
    return (a.unsqueeze(2) * b).sum(1)


def same(actual, expected, leaves):
    weights = torch.randn_like(expected)
    found, wanted = (torch.autograd.grad(out, leaves, weights) for out in (actual, expected))
    assert_close([actual, *found], [expected, *wanted], rtol=1e-4, atol=1e-4)


@cases
def test_product_at_is_the_unmasked_product(backend, hops, widths):
    (a, b), whole, data = factors(hops, widths)
    index = (data.batch[:, None] == data.batch).nonzero().T
    index = index[:, torch.randint(index.size(1), (400,))]
    same(product_at(a, b, index), matmul(*whole)[tuple(index)], [a.values, b.values])
    assert_close(product_at(a.to_dense(), b.to_dense(), index), product_at(a, b, index))
    assert product_at(a, b, index[:, :0]).shape == (0, max(widths))


@cases
def test_edge_product_passes_through_neighbours_of_either_end(backend, hops, widths):
    (a, b), (left, right), data = factors(hops, widths)
    near = (distances(data.edge_index, data.num_nodes) <= 1).unsqueeze(2)
    expected = matmul(left * near, right) + matmul(left, right * near)
    same(edge_product(a, b).values, expected[tuple(a.support()[0])], [a.values, b.values])


def test_second_derivatives():
    (a, b), _, _ = factors(2, (2, 2), torch.float64, sizes=[6])
    index = torch.randint(6, (2, 9))

    def both(left, right):
        left, right = a.with_values(left), a.with_values(right)
        return product_at(left, right, index), edge_product(left, right).values

    assert torch.autograd.gradgradcheck(both, (a.values, b.values), fast_mode=True)


def test_a_hub_costs_the_square_of_its_degree():
    star = torch.stack([torch.zeros(300).long(), 1 + torch.arange(300)])
    a = GraphTensor.from_pyg(None, torch.cat([star, star.flip(0)], 1), hops=2)
    with set_limits(work=200 * 300**2):
        assert edge_product(a, a).at(torch.tensor([[1, 0], [2, 0]])).flatten().tolist() == [2, 600]
        with pytest.raises(ValueError, match="largest degree of 300"):
            a @ a
    with set_limits(work=300**2), pytest.raises(ValueError, match="edge_product on 301 nodes"):
        edge_product(a, a)


def test_errors_name_their_cause():
    (a, b), _, _ = factors(2, (2, 3))
    with pytest.raises(ValueError, match="channels"):
        edge_product(a, b)
    with pytest.raises(ValueError, match="hops="):
        edge_product(a.to_dense(), a.to_dense())
    with pytest.raises(ValueError, match="contains node 24"):
        product_at(a, a, torch.tensor([[0], [24]]))
    with pytest.raises(ValueError, match="nodes of one graph"):
        product_at(a, a, torch.tensor([[0], [23]]))
