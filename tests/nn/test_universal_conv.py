import sys

import pytest
import torch
import twins
from helpers import (
    assert_quadratic_memory,
    assert_same_values_and_gradients,
    call,
    random_batch,
    random_graph,
    randomise,
    run_python,
)
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import SimpleConv
from torch_geometric.utils import erdos_renyi_graph

from pyg_univgnn import Basis
from pyg_univgnn._kernels.reference import walks
from pyg_univgnn.nn import UniversalConv


def zeroed(conv):
    for parameter in conv.double().parameters():
        parameter.requires_grad_(False).zero_()
    return conv


def place(name, in_order, out_order):
    return list(map(str, Basis(in_order, out_order))).index(name)


@pytest.mark.parametrize("min_chunk", [1, walks.MIN_CHUNK])
@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_equals_its_twin(order, min_chunk, monkeypatch):
    monkeypatch.setattr(walks, "MIN_CHUNK", min_chunk)
    conv = randomise(UniversalConv(3, 2, 4, order=order, edge_dim=2, act="tanh"))
    graphs = [random_graph(n) for n in (4, 1, 0, 2, 3)]
    inputs = [t.requires_grad_() for g in graphs for t in (g.x, g.edge_attr, g.edge_weight)]
    assert_same_values_and_gradients(
        [call(conv, Batch.from_data_list(graphs))],
        [torch.cat([twins.universal_conv(conv, graph, torch.tanh) for graph in graphs])],
        [*inputs, *conv.parameters()],
    )


def test_contains_message_passing_over_incoming_edges():
    data, conv = random_batch([5, 3]), zeroed(UniversalConv(3, 3, 3))
    conv.lift_nodes.weight[place("i->ij", 1, 2)] = torch.eye(3)
    conv.lin_walks.weight.copy_(4 * torch.eye(3))
    expected = SimpleConv()(data.x.relu(), data.edge_index, data.edge_weight)
    assert_close(call(conv, data, edge_attr=None), expected)


@pytest.mark.parametrize("order", [3, 4])
def test_one_hidden_channel_counts_closed_walks_exactly(order):
    edge_index = erdos_renyi_graph(12, 0.5)
    conv = zeroed(UniversalConv(0, 1, 1, order=order))
    conv.lift_edges.weight[place({3: "ij->ikj", 4: "ij->iklj"}[order], 2, order)] = 1
    conv.lin_walks.weight[0, -1] = 4
    adjacency = twins.adjacency(12, edge_index, torch.ones(edge_index.size(1), 1).double())[..., 0]
    assert_close(conv(None, edge_index)[:, 0], adjacency.matrix_power(order).diagonal())


def test_memory_grows_with_the_square_of_the_size_on_complete_graphs(monkeypatch):
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    conv = UniversalConv(0, 2, order=3)
    assert_quadratic_memory(lambda n: conv(None, torch.ones(n, n).nonzero().t()), 45)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak resident size")
@pytest.mark.slow
def test_the_process_reuses_the_memory_of_finished_chunks():
    script = """
import resource, torch
from pyg_univgnn.nn import UniversalConv
conv = UniversalConv(0, 32, order=3)
for n in (40, 170):
    conv(None, torch.ones(n, n).nonzero().t()).sum().backward()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""
    before, after = map(int, run_python(script).split())
    assert after - before < 170**3 * 32 * 4 / 2


def test_weights_changed_before_the_backward_pass_do_not_reach_it(monkeypatch):
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    conv, edge_index = UniversalConv(0, 2, order=3), torch.ones(4, 4).nonzero().t()
    weight = torch.rand(16)
    out, parameters = conv(None, edge_index, edge_weight=weight).sum(), list(conv.parameters())
    expected = torch.autograd.grad(out, parameters, retain_graph=True)
    weight.mul_(2)
    assert_close(torch.autograd.grad(out, parameters), expected)


def test_half_precision_holds_an_output_whose_sums_it_cannot():
    conv, edge_index = zeroed(UniversalConv(0, 1, 1, order=3)).float(), torch.ones(9, 9).nonzero()
    conv.lift_edges.bias[-1] = 2**13
    conv.lin_walks.weight[0, -1] = 2**-5
    with torch.autocast("cpu", torch.float16):
        assert_close(conv(None, edge_index.t()), torch.full((9, 1), 81 * 2.0**6).half())


@pytest.mark.parametrize("num_nodes", [0, 1, 3])
@pytest.mark.parametrize("order", [2, 3])
def test_every_parameter_has_a_gradient_without_edges(order, num_nodes):
    conv = UniversalConv(2, 3, order=order)
    out = conv(torch.randn(num_nodes, 2), torch.empty(2, 0, dtype=torch.long))
    out.sum().backward()
    assert out.shape == (num_nodes, 3)
    assert all(parameter.grad.isfinite().all() for parameter in conv.parameters())


def test_second_derivatives(monkeypatch):
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    data = random_batch([3, 2], channels=1)
    conv = randomise(UniversalConv(1, 1, 2, order=3, act="tanh"))
    assert torch.autograd.gradgradcheck(
        lambda x, weight: call(conv, data, x=x, edge_weight=weight, edge_attr=None),
        [data.x.requires_grad_(), data.edge_weight.requires_grad_()],
    )
