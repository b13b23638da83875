"""With its defaults and plain Adam, ``KroneckerGNN`` learns quickly, at any scale of targets."""

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader
from torch_geometric.utils import to_dense_adj, to_undirected

from pyg_univgnn.nn import Categories, KroneckerGNN

pytestmark = pytest.mark.slow


def two_rings(n=12):
    """Return a graph of degree 4 or less, whose targets are the triangles at each node."""
    rings = [torch.stack([order, order.roll(1)]) for order in (torch.arange(n), torch.randperm(n))]
    edge_index = to_undirected(torch.cat(rings, dim=1))
    triangles = to_dense_adj(edge_index)[0].matrix_power(3).diagonal() / 2
    return Data(torch.ones(n, 1), edge_index, y=triangles[:, None])


def error_over_variance(model, graphs, rate, epochs):
    """Train on all but the first 32 graphs, and return the error on those."""

    def error(data):
        out = model(data.x, data.edge_index, batch=data.batch, graph_attr=data.get("t"))
        return (out - data.y).square().mean()

    loader = DataLoader(graphs[32:], batch_size=16, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(loader))
    for data in (data for _ in range(epochs) for data in loader):
        optimizer.zero_grad()
        error(data).backward()
        optimizer.step()
        schedule.step()
    held_out = Batch.from_data_list(graphs[:32])
    return error(held_out).item() / held_out.y.var().item()


@pytest.mark.parametrize("hops", [None, 2])
@pytest.mark.parametrize(("scale", "shift", "rate"), [(1, 0, 1e-3), (10, 0, 3e-3), (1, 10, 1e-2)])
def test_triangles(hops, scale, shift, rate):
    graphs = [two_rings() for _ in range(192)]
    graphs = [graph.update({"y": scale * graph.y + shift}) for graph in graphs]
    assert error_over_variance(KroneckerGNN(1, 32, 2, 1, hops=hops), graphs, rate, 35) < 0.05


def test_neighbours_of_one_kind_among_many_categories():
    graphs = [two_rings() for _ in range(352)]
    for graph in graphs:
        graph.x = torch.randint(3, (12, 1))
        graph.y = (graph.x[graph.edge_index].sum(0) == 0).sum().view(1, 1).float()
    model = KroneckerGNN(Categories(200), 32, 2, 1, hops=2, level="graph")
    assert error_over_variance(model, graphs, 1e-3, 12) < 0.1


def test_a_time_step_up_to_a_thousand():
    graphs = [two_rings().update({"t": t}) for t in torch.randint(1000, (352,)).tolist()]
    graphs = [graph.update({"y": graph.y * graph.t / 1000}) for graph in graphs]
    model = KroneckerGNN(1, 32, 2, 1, graph_dim=1)
    assert error_over_variance(model, graphs, 3e-3, 20) < 0.05


def test_a_high_rate_on_graphs_whose_targets_are_far_from_zero():
    graphs = [two_rings() for _ in range(352)]
    for graph in graphs:
        graph.x = torch.randint(3, (12, 1))
        graph.y = 10 + (graph.x[graph.edge_index].sum(0) == 0).sum().view(1, 1) / 4
    model = KroneckerGNN(Categories(3), 32, 4, 1, hops=2, level="graph")
    assert error_over_variance(model, graphs, 1e-2, 16) < 0.1
