"""The refinement equals its definition, and each model separates just what it allows."""

import random
from collections import Counter
from itertools import combinations, product

import networkx as nx
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, global_add_pool

from pyg_univgnn import set_limits
from pyg_univgnn.nn import KroneckerGNN
from pyg_univgnn.testing import cheapest_model, count_confused, separable
from pyg_univgnn.testing.separation import MODELS

OPTIONS = [*MODELS.values(), {"hops": 1}, {"hops": 1, "order": 4}]


def as_data(graph):
    graph = nx.convert_node_labels_to_integers(graph).to_directed()
    index = torch.tensor(list(graph.edges), dtype=torch.long).view(-1, 2).T
    return Data(torch.ones(len(graph), 1), torch.randperm(len(graph))[index])


def rings(*lengths):
    return as_data(nx.disjoint_union_all(map(nx.cycle_graph, lengths)))


def circulant(side, *steps):
    cells = product(product(range(side), repeat=2), steps)
    return as_data(nx.Graph(((r, c), ((r + a) % side, (c + b) % side)) for (r, c), (a, b) in cells))


def coloured_furer(base, twisted):
    """Each node becomes its even sets of edges, and two sets are joined if they agree."""
    sets = [(v, s) for v in base for k in (0, 2, 4) for s in combinations(base[v], k)]
    twist = set(next(iter(base.edges))) if twisted else None
    edges = [
        (a, b)
        for (a, (u, s)), (b, (v, t)) in product(enumerate(sets), repeat=2)
        if v in base[u] and ((v in s) == (u in t)) != ({u, v} == twist)
    ]
    return Data(torch.eye(len(base))[[v for v, _ in sets]], torch.tensor(edges).T)


LADDER = [
    (as_data(nx.path_graph(6)), as_data(nx.star_graph(5))),
    (rings(6), rings(3, 3)),
    (rings(14), rings(7, 7)),
    (rings(20), rings(10, 10)),
    (circulant(4, (0, 1), (1, 0), (1, 1)), circulant(4, (0, 1), (0, 2), (1, 0), (2, 0))),
]


@pytest.mark.parametrize("place", range(len(LADDER)))
def test_each_model_is_the_cheapest_for_some_pair(place):
    assert cheapest_model(*LADDER[place]) == list(MODELS)[place]


def test_a_state_on_triples_separates_up_to_tree_width_three():
    """Its test has four pebbles, which lose on the complete graph of five nodes."""
    wheel, complete = (
        [coloured_furer(base, twisted) for twisted in (False, True)]
        for base in (nx.wheel_graph(5), nx.complete_graph(5))
    )
    assert cheapest_model(*wheel) == list(MODELS)[-1]
    assert cheapest_model(*complete) is None


def by_definition(graphs, order=3, state_order=2, hops=None):
    """Each graph's multiset of colours, which are numbered jointly."""
    states, nets = [], []
    for data in graphs:
        net, x = nx.DiGraph(data.edge_index.T.tolist()), list(map(tuple, data.x.tolist()))
        net.add_nodes_from(range(data.num_nodes))
        far = dict(nx.all_pairs_shortest_path_length(net.to_undirected(), hops or 0))
        tuples = product(net, repeat=1 if order == 2 else state_order)
        describe = lambda i, j: (net.has_edge(i, j), far[i].get(j), x[i] * (i == j))  # noqa: B023, E731
        states.append(
            {
                t: x[t[0]] if order == 2 else tuple(describe(*p) for p in product(t, t))
                for t in tuples
                if not hops or t[1] in far[t[0]]
            }
        )
        nets.append(net)

    def seen(net, state, t):
        if order == 2:
            return [[(state[j,],) for j in net.predecessors(t[0])]]
        sums = [[[(*t[:p], k, *t[p + 1 :]) for p in range(len(t))] for k in net]]
        if order > state_order + 1:
            i, j = t
            sums.append([[(i, k), (i, m), (k, j), (m, j), (k, m)] for k in net for m in net])
        return [[tuple(map(state.get, s)) for s in own if set(s) <= state.keys()] for own in sums]

    classes = 0
    while True:
        numbers = {}
        for place, (net, state) in enumerate(zip(nets, states, strict=True)):
            new = {
                t: (c, *(frozenset(Counter(s).items()) for s in seen(net, state, t)))
                for t, c in state.items()
            }
            states[place] = {t: numbers.setdefault(c, len(numbers)) for t, c in new.items()}
        if classes == (classes := len(numbers)):
            return [Counter(state.values()) for state in states]


def small_graphs(seed):
    """Regular, so that few are easy: directed, with two kinds of nodes, or neither."""
    draw, graphs = random.Random(seed), []
    for _ in range(6):
        if seed % 2:
            steps = [draw.sample(range(6), 6) for _ in range(1 + seed // 2 % 2)]
            graph = nx.DiGraph((i, step[i]) for step in steps for i in range(6))
        else:
            graph = nx.random_regular_graph(2 + seed // 2 % 2, 8, seed=draw.randrange(999))
        graphs.append(as_data(graph))
        graphs[-1].x[0] += seed % 3 == 2
    return graphs


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_equals_the_definition(options, seed):
    graphs = small_graphs(seed)[:4]
    colours = by_definition(graphs, **options)
    for a, b in combinations(range(len(graphs)), 2):
        assert separable(graphs[a], graphs[b], **options) == (colours[a] != colours[b])


def outputs(options, graphs):
    data = Batch.from_data_list(graphs)
    x = data.x.double()
    if options.get("order") == 2:
        model = GIN(x.size(1), 32, 6, act="tanh").double()
        return global_add_pool(model(x, data.edge_index), data.batch)
    # On a very symmetric graph, some ReLU of five is zero in each of a few channels.
    act = "tanh" if options.get("order") == 4 and "state_order" not in options else "relu"
    model = KroneckerGNN(x.size(1), 16, 4, level="graph", act=act, **options).double()
    return model(x, data.edge_index, batch=data.batch)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
@torch.no_grad()
def test_a_model_separates_all_that_is_allowed_and_no_more(options):
    hard = [coloured_furer(nx.wheel_graph(5), twisted) for twisted in (False, True)]
    verdicts = set()
    for graphs in *map(small_graphs, range(4)), *LADDER, hard:
        outs = outputs(options, graphs)
        for a, b in combinations(range(len(graphs)), 2):
            gap = (outs[a] - outs[b]).norm() / outs[a].norm()
            verdicts.add(allowed := separable(graphs[a], graphs[b], **options))
            assert gap > 1e-9 if allowed else gap < 1e-12, (graphs[a], gap)
    assert verdicts == {False, True}


def test_counts_of_confused_graphs():
    graphs = [graph for pair in LADDER for graph in pair] + [rings(5), rings(5)]
    assert list(count_confused(graphs).values()) == [10, 8, 6, 4, 2, 2]
    counts = count_confused(Batch.from_data_list(graphs), up_to="KroneckerGNN(hops=2)")
    assert counts == {"message passing": 10, "KroneckerGNN(hops=2)": 8}
    assert set(count_confused([]).values()) == {0}


@pytest.mark.parametrize("options", MODELS.values(), ids=str)
def test_features_count_exactly(options):
    def path(**features):
        return Data(edge_index=torch.tensor([[0, 1], [1, 2]]), num_nodes=3, **features)

    ids = torch.tensor([0, 1, 2**40])
    assert separable(path(x=ids), path(x=ids + (ids > 1)), **options)
    assert not separable(path(x=torch.zeros(3, 1)), path(x=-torch.zeros(3, 1)), **options)
    for name in "edge_attr", "edge_weight":
        values = torch.tensor([1.0, 2.0])
        assert separable(path(**{name: values}), path(**{name: values.flip(0)}), **options)
    assert separable(Data(num_nodes=2), Data(num_nodes=3), **options)
    assert not separable(Data(num_nodes=0), Data(num_nodes=0), **options)


def test_the_order_of_parallel_edges_does_not_count():
    index, weights = torch.tensor([[0] * 3, [1] * 3]), torch.tensor([0.1, 0.2, 0.3], dtype=float)
    graphs = (
        Data(None, index, edge_weight=each, num_nodes=2) for each in (weights, weights.flip(0))
    )
    assert cheapest_model(*graphs) is None


def test_only_dense_models_confuse_an_edge_of_weight_zero_with_none():
    blank = Data(None, torch.tensor([[0], [1]]), edge_weight=torch.zeros(1), num_nodes=2)
    assert list(count_confused([blank, Data(num_nodes=2)]).values()) == [0, 0, 0, 2, 2, 2]


def test_many_nodes_cost_local_pairs_no_precision():
    graphs = (Data(edge_index=each.edge_index, num_nodes=2**19) for each in LADDER[-1])
    assert separable(*graphs, order=4, hops=1)


def test_refusals():
    ring = rings(30)
    with pytest.raises(TypeError, match="from_networkx"):
        separable(ring, nx.cycle_graph(3))
    with pytest.raises(TypeError, match="one graph"):
        separable(ring, Batch.from_data_list([ring, ring]))
    with pytest.raises(TypeError, match="one Data"):
        count_confused(ring)
    with pytest.raises(ValueError, match="adjacency matrix"):
        separable(ring, Data(x=ring.x, adj_t=torch.eye(30).to_sparse()))
    with pytest.raises(ValueError, match="hops"):
        separable(ring, ring, order=4, state_order=3, hops=2)
    with set_limits(memory=1e6), pytest.raises(ValueError, match="limit on memory"):
        separable(ring, ring, order=4, state_order=3)
    with set_limits(memory=1e6), pytest.raises(ValueError, match=r"passing': 2.*up_to.*memory"):
        count_confused([ring, ring])
