"""Input as people bring it gives the output of its tidy equivalent, by the definition."""

import warnings
from functools import partial

import pytest
import torch
from helpers import Observer, apply, assert_same_values_and_gradients, random_batch, random_graph
from subjects import (
    DENSE,
    KINDS,
    build,
    construct,
    every_kind,
    level_of,
    node_level,
    plain_graph,
    right_output,
    rows,
    run,
)
from torch.testing import assert_close
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphNorm, LayerNorm
from torch_geometric.transforms import ToSparseTensor

from pyg_univgnn import GraphTensor, set_limits
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN

pytestmark = [
    pytest.mark.filterwarnings("ignore:Sparse ... tensor support"),
    pytest.mark.filterwarnings("ignore:Sparse invariant checks"),
]

NO_EDGES = torch.empty(2, 0, dtype=torch.long)


def edgeless(n):
    return random_graph(n).edge_subgraph(torch.zeros(2 * n, dtype=torch.bool))


def with_isolated_last_nodes():
    graph = random_graph(2)
    graph.x = torch.randn(5, 3, dtype=torch.float64)
    return graph


def with_repeats_and_loops():
    graph = random_graph(3)
    graph.edge_index = torch.tensor([[0, 0, 0, 1, 1, 2], [1, 1, 1, 1, 1, 0]])
    return graph


ODD_BATCHES = {
    "no edges": lambda: [edgeless(3), edgeless(2)],
    "one node": lambda: [edgeless(1)],
    "isolated last nodes": lambda: [with_isolated_last_nodes(), with_isolated_last_nodes()],
    "repeats and loops": lambda: [with_repeats_and_loops(), random_graph(1)],
    "empty graphs": lambda: [random_graph(n) for n in (0, 3, 0, 2, 0)],
    "only empty graphs": lambda: [random_graph(0), random_graph(0)],
}


@every_kind
@pytest.mark.parametrize("case", ODD_BATCHES)
def test_odd_graphs(kind, case):
    module, graphs = build(kind, edge_dim=2), ODD_BATCHES[case]()
    out = run(module, Batch.from_data_list(graphs))
    assert_close(out, right_output(module, graphs))
    gradients = torch.autograd.grad(out.sum(), list(module.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@node_level
@pytest.mark.parametrize("norm", [GraphNorm, LayerNorm])
def test_normalising_odd_graphs_stays_finite(kind, norm):
    module, norm = build(kind, edge_dim=2), norm(3).double()
    graphs = [edgeless(1), edgeless(3), with_isolated_last_nodes()]
    data = Batch.from_data_list(graphs)
    assert_same_values_and_gradients(
        [norm(run(module, data), data.batch)],
        [norm(right_output(module, graphs), data.batch)],
        list(module.parameters()),
        tolerance=1e-7,
    )


@every_kind
def test_unsorted_batch_with_unused_ids_keeps_the_callers_order(kind):
    module, graphs = build(kind, edge_dim=2), [random_graph(n) for n in (0, 3, 0, 2, 0)]
    data = Batch.from_data_list(graphs)
    # The graphs interleave, and each one's nodes keep their order.
    nodes = torch.tensor([3, 0, 1, 4, 2])
    edge_index = nodes.argsort()[data.edge_index]
    out = run(module, data, x=data.x[nodes], edge_index=edge_index, batch=data.batch[nodes].int())
    expected = right_output(module, graphs)
    assert_close(out, expected[nodes] if level_of(kind) == "node" else expected)


@every_kind
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["x", "edge_attr", "edge_weight"])
def test_poison_stays_in_its_graph(kind, name, poison):
    module, graphs = build(kind, edge_dim=2), [random_graph(n) for n in (4, 2, 4)]
    graphs[2][name][0] = poison
    expected = right_output(module, graphs[:2])
    assert_close(run(module, Batch.from_data_list(graphs))[: len(expected)], expected)


@every_kind
@pytest.mark.parametrize("x", [None, torch.empty(5, 0)])
def test_no_node_features(kind, x):
    module, edge_index = build(kind, 0), torch.tensor([[0, 3], [1, 2]])
    graphs = [Data(edge_index=edge_index[:, :1], num_nodes=2)]
    graphs.append(Data(edge_index=edge_index[:, 1:] - 2, num_nodes=3))
    if kind == "local-conv" and x is None:  # It takes no batch to tell of the last node.
        edge_index = EdgeIndex(edge_index, sparse_size=(5, 5))
    out = apply(module, x, edge_index, batch=torch.tensor([0, 0, 1, 1, 1]))
    assert_close(rows(out), right_output(module, graphs))


@every_kind
def test_an_edge_index_or_a_matrix_tells_of_isolated_last_nodes(kind):
    module, edge_index = build(kind, 0), torch.tensor([[0], [1]])
    expected = right_output(module, [Data(edge_index=edge_index, num_nodes=4)])
    adj_t = torch.sparse_coo_tensor(edge_index.flip(0), torch.ones(1), (4, 4))
    for edges in (EdgeIndex(edge_index, sparse_size=(4, 4)), adj_t):
        assert_close(rows(module(None, edges)), expected)


@every_kind
@pytest.mark.parametrize("edge_attr", [None, torch.tensor([])])
@pytest.mark.parametrize(
    "edge_index", [torch.tensor([]).long(), torch.tensor([[], []]), NO_EDGES.T]
)
def test_empty_lists_of_edges(kind, edge_index, edge_attr):
    module, graph = build(kind, edge_dim=2), edgeless(2)
    out = module(graph.x, edge_index, edge_attr=edge_attr)
    assert_close(rows(out), right_output(module, [graph]))


def as_adj_t(data, values, layout):
    size = (data.num_nodes, data.num_nodes, *values.shape[1:])
    matrix = torch.sparse_coo_tensor(data.edge_index.flip(0), values, size)
    return matrix if layout == "uncoalesced" else matrix.coalesce().to_sparse(layout=layout)


@pytest.mark.parametrize(
    "kind", ["conv-2", "conv-3", "node", "graph", "pair", "deep-4-pair", "local-conv"]
)
@pytest.mark.parametrize(
    "layout", ["uncoalesced", torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]
)
def test_adj_t_is_the_transpose_and_holds_the_weights(kind, layout):
    module, graphs = build(kind), [with_repeats_and_loops(), random_graph(4)]
    for graph in graphs:
        graph.edge_attr = None
    data = Batch.from_data_list(graphs)
    adj_t = as_adj_t(data, data.edge_weight, layout)
    out = apply(module, data.x, adj_t, batch=data.batch)
    assert_close(rows(out), right_output(module, graphs))
    assert layout != "uncoalesced" or not adj_t.is_coalesced()


@pytest.mark.parametrize("kind", ["conv-3", "graph", "deep-4-graph", "local-conv"])
@pytest.mark.parametrize("layout", ["uncoalesced", torch.sparse_coo, torch.sparse_csr])
def test_gradients_reach_the_values_of_adj_t(kind, layout):
    module, graph = build(kind), with_repeats_and_loops()
    graph.edge_attr, weight = None, graph.edge_weight.requires_grad_()
    out = module(graph.x, as_adj_t(graph, weight, layout))
    assert_same_values_and_gradients([out], [right_output(module, [graph])], [weight])


@every_kind
def test_edge_attr_and_edge_outputs_follow_the_stored_entries(kind):
    module, graph = build(kind, edge_dim=2), with_repeats_and_loops()
    adj_t = as_adj_t(graph, graph.edge_weight, "uncoalesced")
    out = module(graph.x, adj_t, edge_attr=graph.edge_attr)
    assert_close(rows(out), right_output(module, [graph]))


@pytest.mark.parametrize("kind", ["conv-3", "graph", "deep-4-graph", "local-conv"])
@pytest.mark.parametrize("edge_dim", [1, 2])
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("attr", [None, "edge_weight", "edge_attr"])
def test_batches_of_pygs_transform(kind, attr, keep, edge_dim):
    module, graphs = build(kind, edge_dim=edge_dim), [plain_graph(4), plain_graph(3)]
    for graph in graphs:
        graph.edge_weight = torch.randn(graph.num_edges, dtype=torch.float64)
        graph.edge_attr = torch.randn(graph.num_edges, edge_dim, dtype=torch.float64)
    transform = ToSparseTensor(attr, remove_edge_index=not keep)
    data = Batch.from_data_list([transform(graph) for graph in graphs])
    if (attr, keep, edge_dim) == ("edge_attr", True, 1):
        data.edge_attr = None  # Beside it, values of one channel would be the weights.
    assert_close(run(module, data, edge_index=data.adj_t), right_output(module, graphs))


@pytest.mark.parametrize("name", ["edge_weight", "edge_attr"])
def test_values_of_adj_t_that_contradict_an_argument_are_refused(name):
    graph = random_graph(3)
    with pytest.raises(ValueError, match=f"^{name} differs from the values"):
        run(
            build("conv-2", edge_dim=2),
            graph,
            edge_index=as_adj_t(graph, 2 * graph[name], "uncoalesced"),
        )


@pytest.mark.parametrize("kind", ["conv-3", "graph", "deep-4-graph"])
@pytest.mark.parametrize("weighted", [False, True])
def test_adj_t_of_torch_sparse(kind, weighted):
    sparse = pytest.importorskip("torch_sparse")
    module, graph = build(kind), with_repeats_and_loops()
    graph.edge_attr, weight = None, graph.edge_weight.requires_grad_() if weighted else None
    graph.edge_weight = weight
    adj_t = sparse.SparseTensor.from_edge_index(graph.edge_index, weight, (3, 3)).t()
    inputs = [weight] if weighted else list(module.parameters())
    out = module(graph.x, adj_t)
    assert_same_values_and_gradients([out], [right_output(module, [graph])], inputs)


def test_from_pyg_reads_adj_t():
    adjacency = torch.tensor([[0.0, 2, 0], [0, 0, 3], [0, 0, 0]])
    (dense,) = GraphTensor.from_pyg(None, adjacency.t().to_sparse_csr()).to_list()
    assert torch.equal(dense[..., 0], adjacency)
    with pytest.raises(TypeError, match=r"^edge_index has layout .*to_sparse_coo"):
        GraphTensor.from_pyg(None, adjacency.to_sparse_bsr((1, 1)))


@pytest.mark.parametrize("kind", [*DENSE, "local-4-graph"])
def test_batch_left_out_is_refused_and_none_is_one_graph(kind):
    module, data = build(kind), Batch.from_data_list([plain_graph(3), plain_graph(3)])
    with pytest.raises(ValueError, match=r"batch=data\.batch.*using_batch"):
        module(data.x, data.edge_index)
    out = module(data.x, data.edge_index, batch=None)
    assert_close(rows(out), right_output(module, [Data(data.x, data.edge_index)]))


@pytest.mark.parametrize(
    "edges", [[[0, 1], [1, 2]], [[0, 1], [2, 3]], [[3], [4]], [[0, 4], [0, 4]], [[], []]]
)
def test_one_graph_gets_no_warning(edges):
    conv = build("conv-2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        conv(torch.randn(4, 3), torch.tensor([[0, 2], [1, 3]]), batch_size=1)
        conv(torch.randn(5, 3), torch.tensor(edges))
    assert not caught


@every_kind
@pytest.mark.parametrize("with_x", [False, True])
@pytest.mark.parametrize("edges", [[[0], [1]], [[0, 1, 2, 3, 2], [1, 0, 3, 2, 2]]])
def test_batch_in_the_third_place_is_refused(kind, edges, with_x):
    x, batch = torch.randn(5, 3) if with_x else None, torch.tensor([0, 0, 1, 1, 1])
    with pytest.raises(TypeError, match="no batch" if kind == "local-conv" else "batch=batch"):
        build(kind, 3 * with_x)(x, torch.tensor(edges), batch)


@every_kind
@pytest.mark.parametrize("weights", [[1, 1, 1], [0, 2, 1]])
def test_integer_weights_are_not_taken_for_batch(kind, weights):
    module, graph = build(kind), plain_graph(3).edge_subgraph(torch.arange(3))
    out = module(graph.x, graph.edge_index, edge_weight=torch.tensor(weights))
    graph.edge_weight = torch.tensor(weights, dtype=torch.float64)
    assert_close(rows(out), right_output(module, [graph]))


@pytest.mark.parametrize("name", ["x", "edge_attr", "edge_weight"])
def test_an_argument_on_another_device_is_named(name):
    graph = random_graph(3)
    with pytest.raises(ValueError, match=f"^{name} is on meta, but edge_index is on cpu"):
        run(build("conv-2", edge_dim=2), graph, **{name: graph[name].to("meta")})


@every_kind
@pytest.mark.parametrize("dtype", [torch.long, torch.int8, torch.bool])
def test_integer_features_are_cast(kind, dtype):
    module, graphs = build(kind, edge_dim=2), [random_graph(4), random_graph(3)]
    for graph in graphs:
        graph.apply(lambda features: (2 * features).to(dtype).double(), "x", "edge_attr")
    data = Batch.from_data_list(graphs)
    out = run(module, data, x=data.x.to(dtype), edge_attr=data.edge_attr.to(dtype))
    assert_close(out, right_output(module, graphs))


@every_kind
@pytest.mark.parametrize("types", [[0, 0, 0], [1, 1, 1], [0, 2, 1], [False] * 3])
def test_integer_edge_types_are_not_taken_for_batch(kind, types):
    module, graph = build(kind, edge_dim=1), plain_graph(3).edge_subgraph(torch.arange(3))
    out = module(graph.x, graph.edge_index, edge_attr=torch.tensor(types))
    graph.edge_attr = torch.tensor(types, dtype=torch.float64).unsqueeze(1)
    assert_close(rows(out), right_output(module, [graph]))


@pytest.mark.parametrize("first", [0, 1])
def test_batch_is_not_taken_for_as_many_edge_types(first):
    x, edge_index = torch.randn(4, 3), torch.tensor([[0, 1, 2, 3], [1, 0, 3, 2]])
    with pytest.raises(TypeError, match="batch=batch"):
        build("conv-2", edge_dim=1)(x, edge_index, first + torch.tensor([0, 0, 1, 1]))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if level_of(kind) != "pair"])
@pytest.mark.parametrize("signals", [(1,), (3,), (2, 2)], ids=str)
@pytest.mark.parametrize("own_edges", [False, True])
def test_several_signals_on_the_same_graphs(kind, signals, own_edges):
    module, data = build(kind, edge_dim=2), random_batch([0, 3, 0, 2])
    x = torch.randn(*signals, 5, 3, dtype=torch.float64, requires_grad=True)
    edge_attr = data.edge_attr + torch.randn(*signals, 1, 1) if own_edges else data.edge_attr
    each = zip(x.flatten(0, -3), edge_attr.expand(*signals, -1, -1).flatten(0, -3), strict=True)
    expected = torch.stack([run(module, data, x=one, edge_attr=attr) for one, attr in each])
    assert_same_values_and_gradients(
        [run(module, data, x=x, edge_attr=edge_attr)],
        [expected.unflatten(0, signals)],
        [x, *module.parameters()],
    )


def test_pairs_have_no_axis_for_signals():
    graph = plain_graph(3)
    with pytest.raises(ValueError, match="once for each, or build it with level='edge'"):
        build("pair")(graph.x[None], graph.edge_index)


@every_kind
@pytest.mark.parametrize("in_channels", [(-1, -1), (3, 3), [3, 3], (-1, 3)], ids=str)
def test_a_pair_of_equal_widths_is_one_width(kind, in_channels):
    module, graph = construct(kind, in_channels).double(), plain_graph(4)
    takes_two_sides = kind == "local-conv"  # Then a lazy side may have another width.
    assert module.in_channels == (min if takes_two_sides else max)(in_channels)
    out = module((graph.x, graph.x), graph.edge_index)
    assert_close(rows(out), right_output(module, [graph]))
    if not takes_two_sides:
        with pytest.raises(ValueError, match=r"^in_channels is \(3, 4\).*bipartite"):
            construct(kind, (3, 4))


@every_kind
@pytest.mark.parametrize("edge_dim", [None, 0])
def test_the_call_of_gcn_conv(kind, edge_dim):
    module, graph = build(kind, edge_dim=edge_dim), plain_graph(4)
    graph.edge_weight = torch.randn(5, dtype=torch.float64, requires_grad=True)
    out = rows(module(graph.x, graph.edge_index, graph.edge_weight))
    assert_same_values_and_gradients([out], [right_output(module, [graph])], [graph.edge_weight])


@pytest.mark.parametrize("third", [torch.arange(5), torch.ones(5, 1)])
def test_what_may_be_features_is_not_taken_for_weights(third):
    graph = plain_graph(4)
    with pytest.raises(ValueError, match=r"edge_weight=.*edge_dim=1"):
        build("conv-2")(graph.x, graph.edge_index, third)


@every_kind
def test_the_batch_size_of_a_neighbor_loader(kind):
    # Its seeds come first, and edges point from later nodes towards them.
    module, edge_index = build(kind), torch.tensor([[2, 3, 4, 5], [0, 0, 1, 2]])
    graph = Data(torch.randn(6, 3, dtype=torch.float64), edge_index)
    out = apply(module, graph.x, edge_index, batch=None, batch_size=2)
    assert_close(rows(out), right_output(module, [graph]))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support", "ignore:Sparse CSC tensor support")
@every_kind
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_sparse_features(kind, layout):
    module, data = build(kind, edge_dim=2), random_batch([5, 0, 3])
    x = data.x.requires_grad_()
    sparse, dense = (run(module, data, x=t) for t in (x.relu().to_sparse(layout=layout), x.relu()))
    assert_same_values_and_gradients([sparse], [dense], [x, *module.parameters()])


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: KroneckerConv(-1, 4),
        lambda: KroneckerGNN(-1, 4, 1, hops=1, walk_length=2, node_channels=4),
    ],
)
def test_wide_sparse_features_are_never_made_dense(make, autocast, dtype):
    x, module = torch.eye(1000, dtype=dtype).to_sparse(), make()
    edges = torch.randint(1000, (2, 500))
    with torch.autocast("cpu", enabled=autocast):
        with DenseSizes() as sizes:
            (out := module(x, edges)).sum().backward()
        assert_close(out, module(x.to_dense(), edges), atol=0.05 if autocast else 1e-5, rtol=0.02)
    assert sizes.largest < 200_000


@pytest.mark.parametrize("make", [KroneckerConv, partial(KroneckerGNN, num_layers=1, hops=1)])
def test_sparse_features_are_priced_by_their_entries(make):
    n = 20_000
    x = torch.sparse_coo_tensor(torch.arange(n).expand(2, -1), torch.ones(n), check_invariants=True)
    with set_limits(memory=n * n):
        make(n, 2)(x, torch.randint(n, (2, 100))).sum().backward()


class DenseSizes(Observer):
    largest = 0

    def observe(self, operation, args, kwargs, result):
        if (
            isinstance(result, torch.Tensor)
            and result.layout == torch.strided
            and not result.is_meta
        ):
            self.largest = max(self.largest, result.numel())


def test_a_dense_model_refuses_sparse_features_whose_copy_would_not_fit():
    with set_limits(memory=1e6), pytest.raises(ValueError, match="a dense copy of x"):
        build("conv-2", 1000)(torch.eye(1000).to_sparse(), torch.tensor([[0], [1]]))
