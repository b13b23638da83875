import pytest
import torch
import twins
from helpers import assert_same_values_and_gradients, call, random_graph, randomise
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_univgnn.nn import UniversalGNN


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("level", ["graph", "node", "edge", "pair"])
def test_equals_its_twin_at_every_level(level, order):
    model = randomise(UniversalGNN(3, 4, 2, order=order, level=level, edge_dim=2))
    graphs = [random_graph(n) for n in (4, 1, 0, 2, 0)]
    expected = [twins.universal_gnn(model, graph, torch.sigmoid) for graph in graphs]
    actual = call(model, Batch.from_data_list(graphs))
    if level == "pair":
        actual = actual.to_list()
    else:
        actual, expected = [actual], [torch.vstack(expected)]
    assert_same_values_and_gradients(actual, expected, list(model.parameters()))


def test_order_3_tells_two_triangles_from_a_hexagon_and_order_2_does_not():
    triangles, hexagon = [1, 2, 0, 4, 5, 3], [1, 2, 3, 4, 5, 0]
    edges = torch.tensor([list(range(12)), triangles + [6 + node for node in hexagon]])
    edges, batch = torch.cat([edges, edges.flip(0)], dim=1), torch.arange(12) // 6

    def gap(order):
        model = UniversalGNN(0, 16, 8, order=order, level="graph", act="cos").double()
        return model(None, edges, batch=batch).diff(dim=0).abs().max()

    assert gap(2) < 1e-12
    assert gap(3) > 1e-4


def test_takes_its_arguments_in_the_order_of_pygs_models():
    model = randomise(UniversalGNN(3, 4, 2, level="graph", edge_dim=2))
    data = Batch.from_data_list([random_graph(3), random_graph(0)])
    out = model(data.x, data.edge_index, data.edge_weight, data.edge_attr, data.batch, 2)
    assert_close(out, call(model, data))


def test_unknown_level_is_refused():
    with pytest.raises(ValueError, match=r"^level is 'link'"):
        UniversalGNN(1, 2, 1, level="link")
