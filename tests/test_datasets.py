from math import pi, sqrt

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import Constant
from torch_geometric.utils import to_networkx

from pyg_univgnn.datasets import KerivenPeyreDataset
from pyg_univgnn.nn import UniversalGNN

SHAPES = {
    "complete": nx.complete_graph,
    "star": lambda n: nx.star_graph(n - 1),
    "cycle": nx.cycle_graph,
    "path": nx.path_graph,
    "wheel": nx.wheel_graph,
}


def weights(dataset):
    return [graph.edge_weight.tolist() for graph in dataset]


@pytest.mark.parametrize("sizes", [(5, 10), (1, 2, 3, 4), (7, 15)], ids=str)
def test_graphs_and_targets_agree_with_networkx(sizes):
    by_node, by_graph = (
        KerivenPeyreDataset(100, sizes=sizes, target=target)
        for target in ("eccentricity", "diameter")
    )
    assert weights(by_node) == weights(by_graph)
    for place, (data, diameter) in enumerate(zip(by_node, by_graph, strict=True)):
        n, graph = sizes[place % len(sizes)], to_networkx(data, edge_attrs=["edge_weight"])
        shape = SHAPES[by_node.families[data.family]](n).to_directed()
        assert len(graph) == n
        assert sorted(graph.edges) == sorted((u, v) for u, v in shape.edges if u != v)
        assert all(graph[u][v] == graph[v][u] for u, v in graph.edges)
        expected = nx.eccentricity(graph, weight="edge_weight")
        np.testing.assert_allclose(data.y, [[expected[node]] for node in range(n)], rtol=1e-6)
        np.testing.assert_allclose(diameter.y, [[max(expected.values())]], rtol=1e-6)


def test_families_are_uniform_and_a_weight_is_two_draws():
    data = next(iter(DataLoader(KerivenPeyreDataset(2000), batch_size=2000)))
    assert data.family.bincount().tolist() == pytest.approx([400] * 5, abs=55)
    assert data.edge_weight.min() >= 0.02
    assert data.edge_weight.mean().item() == pytest.approx(2 * sqrt(2 / pi) + 0.02, abs=0.015)
    assert data.edge_weight.var().item() == pytest.approx(2 * (1 - 2 / pi), abs=0.025)


def test_the_seed_and_the_split_decide_the_graphs():
    states = torch.get_rng_state(), np.random.get_state()[1].copy()
    first = weights(KerivenPeyreDataset(9))
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert weights(KerivenPeyreDataset(20))[:9] == first
    others = [{"seed": 1}, {"seed": 2**40}, {"split": "val"}, {"split": "test"}, {"sizes": (7, 7)}]
    drawn = first + [
        each for options in others for each in weights(KerivenPeyreDataset(9, **options))
    ]
    assert len({each[0] for each in drawn}) == len(drawn)


def test_a_seed_gives_the_same_graphs_in_every_release():
    diameters = [graph.y.item() for graph in KerivenPeyreDataset(4)]
    assert diameters == pytest.approx([2.171366, 4.529058, 2.731479, 11.391545])


@pytest.mark.parametrize(("target", "level"), [("diameter", "graph"), ("eccentricity", "node")])
@pytest.mark.parametrize("num_graphs", [1, 7])
def test_targets_have_the_shape_of_a_models_output(num_graphs, target, level):
    dataset = KerivenPeyreDataset(num_graphs, target=target, transform=Constant()).shuffle()
    (data,) = DataLoader(dataset, batch_size=8)
    model = UniversalGNN(dataset.num_features, 4, 1, level=level)
    assert data.num_graphs == num_graphs
    assert model(data.x, data.edge_index, data.edge_weight, batch=data.batch).shape == data.y.shape


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_graphs": 0}, "num_graphs is 0"),
        ({"num_graphs": "data/"}, "num_graphs is 'data/'"),
        ({"sizes": ()}, "sizes is empty"),
        ({"sizes": (5, 0)}, "in sizes is 0"),
        ({"target": "radius"}, "target is 'radius'"),
        ({"split": "training"}, "split is 'training'"),
        ({"seed": -1}, "seed is -1"),
        ({"num_graphs": 1, "sizes": torch.tensor(3000)}, "lower num_graphs or sizes"),
        ({"num_graphs": 10**9}, "lower num_graphs or sizes"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        KerivenPeyreDataset(**options)
