"""The public checks accept sound modules, and reject each kind of broken one."""

import pytest
import torch
from helpers import random_batch, random_dense, random_graph, randomise
from subjects import build, every_kind, plain_graph
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GIN, DirGNNConv, global_mean_pool
from torch_geometric.utils import to_dense_batch

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import EquivariantLinear, UniversalLayer, using_batch
from pyg_univgnn.testing import assert_batch_independent, assert_equivariant

both_checks = pytest.mark.parametrize("check", [assert_equivariant, assert_batch_independent])


@pytest.fixture
def data():
    return random_batch([4, 0, 6, 3])


@both_checks
@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_our_modules_pass(check, kind, dtype, data):
    module, state = build(kind, edge_dim=2).to(dtype), torch.get_rng_state()
    check(module, data)
    assert torch.equal(state, torch.get_rng_state())


@both_checks
@pytest.mark.parametrize("out_order", range(4))
def test_layers_on_graph_tensors_pass(check, out_order):
    layer = randomise(UniversalLayer(2, 3, 2, in_order=3, out_order=out_order))
    check(layer, GraphTensor.from_list(random_dense([3, 0, 4], 3, 2)))


@both_checks
def test_pygs_models_and_functions_of_the_whole_batch_pass(check, data):
    check(GIN(3, 4, 2).double(), data)
    check(lambda batch: global_mean_pool(batch.x, batch.batch, batch.num_graphs), data)
    graphs = [
        Data(
            pos=torch.randn(n, 2), face=torch.randint(n, (3, 2)), edge_index=torch.ones(2, 0).long()
        )
        for n in (5, 7)
    ]
    check(lambda pos, face: torch.zeros_like(pos).index_add(0, face[0], pos[face[1]]), graphs)


def first_node_of_each_graph(x, ptr):
    return x[ptr[:-1].clamp(max=len(x) - 1)]


def upper_triangle(tensor):
    parts = [graph.movedim(-1, 0).triu().movedim(0, -1) for graph in tensor.to_list()]
    return GraphTensor.from_list(parts)


NOT_EQUIVARIANT = {
    "node ids as features": lambda x: x + 1e-6 * torch.arange(len(x)).unsqueeze(1),
    "the first node": first_node_of_each_graph,
    "edge order": lambda edge_attr: edge_attr.cumsum(0),
    "one direction of each edge": lambda edge_index: edge_index[0] < edge_index[1],
    "an upper triangle": lambda x, edge_index, batch: upper_triangle(
        GraphTensor.from_pyg(x, edge_index, batch=batch)
    ),
}


@pytest.mark.parametrize("fault", NOT_EQUIVARIANT)
def test_a_dependence_on_order_is_rejected(fault, data):
    with pytest.raises(AssertionError, match=r"not equivariant.*graph \d differs by"):
        assert_equivariant(NOT_EQUIVARIANT[fault], data)


def test_a_broken_layer_on_graph_tensors_is_rejected():
    tensor, linear = GraphTensor.from_list(random_dense([2, 3], 2, 1)), EquivariantLinear(1, 1)
    with pytest.raises(AssertionError, match="not equivariant"):
        assert_equivariant(lambda t: upper_triangle(linear.double()(t)), tensor)
    with pytest.raises(AssertionError, match="batch-mates"):
        assert_batch_independent(lambda t: t.with_values(t.values.softmax(0)), tensor)


BATCH_DEPENDENT = {
    "batch statistics": lambda x: x - x.mean(0),
    "padding in a mean": lambda x, batch: to_dense_batch(x, batch)[0].mean(1),
    "the number of graphs": lambda x, batch_size: x / batch_size,
}


@pytest.mark.parametrize("fault", BATCH_DEPENDENT)
def test_a_dependence_on_batch_mates_is_rejected(fault):
    data = random_batch([4, 6])
    assert_equivariant(BATCH_DEPENDENT[fault], data)
    with pytest.raises(AssertionError, match=r"depends on batch-mates.*graph 0 differs by"):
        assert_batch_independent(BATCH_DEPENDENT[fault], data)


def test_a_container_that_drops_batch_is_rejected():
    conv, graphs = DirGNNConv(build("conv-2")).double(), [plain_graph(4), plain_graph(3)]
    with pytest.raises(ValueError, match="using_batch"):
        assert_batch_independent(conv, graphs)

    def supplied(x, edge_index, batch):
        with using_batch(batch):
            return conv(x, edge_index)

    assert_batch_independent(supplied, graphs)


@both_checks
@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x * torch.nan, AssertionError, "NaN"),
        (lambda x: torch.dropout(x, 0.5, True), AssertionError, r"random \(call eval"),
        (lambda x: x[:, :0], ValueError, "empty"),
        (lambda x: x[1:], ValueError, "12 rows, for 4 graphs, 13 nodes, 26 edges"),
        (lambda x: (x, x), TypeError, "returned a tuple"),
    ],
)
def test_an_output_that_cannot_be_judged_never_passes(check, function, error, message, data):
    with pytest.raises(error, match=message):
        check(function, data)


def test_data_that_can_show_nothing_is_refused():
    with pytest.raises(ValueError, match="nothing to relabel"):
        assert_equivariant(lambda x: x, random_batch([1, 1]))
    with pytest.raises(ValueError, match="batch-mate"):
        assert_batch_independent(lambda x: x, random_graph(5))


@both_checks
def test_level_settles_equal_counts(check):
    rings = Batch.from_data_list([plain_graph(n).edge_subgraph(torch.arange(n)) for n in (3, 4)])
    with pytest.raises(ValueError, match="level="):
        check(build("edge"), rings)
    check(build("edge"), rings, level="edge")
    check(build("node"), rings, level="node")


@both_checks
@pytest.mark.parametrize(
    "disguise", [lambda out: out - 11_000, lambda out: torch.cat([out, out * 0 - 1e9], dim=1)]
)
def test_large_outputs_do_not_hide_a_fault(check, disguise, data):
    check(lambda x: disguise(x.float()), data)
    with pytest.raises(AssertionError, match="differs by"):
        check(lambda x: disguise(x.float() + 0.3 * x.float().roll(1, 0)), data)


@both_checks
@pytest.mark.parametrize("key", ["edge_index", "new"])
def test_a_batch_changed_since_collation_is_refused(check, key, data):
    data[key] = torch.cat([data.edge_index, data.edge_index], dim=1)
    with pytest.raises(ValueError, match=f"^data.{key} was changed"):
        check(lambda x: x, data)


@both_checks
def test_attributes_are_told_apart_by_all_the_graphs(check):
    graphs = [plain_graph(3).edge_subgraph(torch.arange(3)), plain_graph(4)]
    for graph in graphs:
        graph.update({"bond": torch.randn(graph.num_edges), "u": torch.randn(3), "root_index": 1})

    def function(x, edge_index, bond, u, root_index, x_batch):
        summed = torch.zeros(len(x)).index_add(0, edge_index[1], bond)
        return summed + u.view(-1, 3)[x_batch, 0] + x[root_index, 0][x_batch].float()

    check(function, Batch.from_data_list(graphs, follow_batch=["x"]), level="node")


def forces(x, edge_index):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(x[edge_index].prod(0).sum(), x)[0]


CONV = build("conv-2")
CALLING_STYLES = {
    "absent features": lambda x, edge_index, edge_attr, batch: CONV(
        x, edge_index, edge_attr, batch
    ),
    "a batch with options": lambda batch, scale=2: scale * batch.x,
    "other keywords": lambda x, edge_index, **options: CONV(x, edge_index, **options),
    "squeezed": lambda data: global_mean_pool(data.x, data.batch).squeeze(),
    "gradients": forces,
}


@both_checks
@pytest.mark.parametrize("style", CALLING_STYLES)
def test_ways_to_be_called(check, style):
    check(CALLING_STYLES[style], [plain_graph(3), plain_graph(4)])


def test_names_that_the_batch_lacks_get_a_hint(data):
    with pytest.raises(TypeError, match=r"takes \(h, adj\).*wrap it"):
        assert_equivariant(lambda h, adj: h, data)
