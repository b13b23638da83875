"""The drop-in layers on bipartite and heterogeneous graphs, and inside PyG's tools."""

from copy import deepcopy

import pytest
import torch
from torch.nn import LayerNorm, Linear, Module, ModuleList
from torch.testing import assert_close
from torch_geometric import explain, nn
from torch_geometric.data import HeteroData
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn.models.basic_gnn import BasicGNN
from torch_geometric.utils import get_embeddings
from wrapped import (
    SPARSE_WARNINGS,
    Stack,
    adjacency,
    assert_differs,
    beside,
    correction,
    same,
    some_edges,
    trained,
    wrap,
)

from pyg_univgnn.nn import KroneckerConv, WithPairs

pytestmark = pytest.mark.filterwarnings(
    SPARSE_WARNINGS, "ignore:Converting a tensor with requires_grad"
)

LAYERS = {
    "wrapped": lambda width=4, **options: WithPairs(nn.GraphConv(width, 4), **options),
    "kronecker": lambda width=4, **options: KroneckerConv(width, 4, **options),
}
both = pytest.mark.parametrize("kind", LAYERS)


def build(kind, *args, **options):
    return trained(LAYERS[kind](*args, **options))


class Zero(Module):
    def forward(self, x, edge_index):
        return torch.zeros(len(x[1]), 4)


def shop(item_width=6):
    data = HeteroData()
    data["user"].x, data["item"].x = torch.randn(9, 4), torch.randn(5, item_width)
    data["user", "buys", "item"].edge_index = some_edges(9, 5, 20)
    data["item", "suits", "user"].edge_index = some_edges(5, 9, 15)
    data["user", "knows", "user"].edge_index = some_edges(9, 9, 20)
    return data


# Bipartite graphs.


@both
@pytest.mark.parametrize("has_targets", [True, False])
def test_two_hops_close_the_cycles_of_four(kind, has_targets):
    """Each of four users has two of four items, in two rings of four or in one of eight."""
    users, sides = torch.arange(4).repeat(2), (torch.ones(4, 4), None)
    sides = (sides[0], 2 * sides[0]) if has_targets else sides
    items = [0, 1, 2, 3, 1, 0, 3, 2], [0, 1, 2, 3, 1, 2, 3, 0]
    rings = [torch.stack([users, torch.tensor(each)]) for each in items]
    near, far = build(kind, hops=1), build(kind)
    same(*(near(sides, edges) for edges in rings))
    assert_differs(*(far(sides, edges) for edges in rings))


@both
@pytest.mark.parametrize("widths", [(4, 4), (4, 6)])
def test_each_side_is_relabelled_alone(kind, widths):
    layer, edges, weight = build(kind, widths), some_edges(9, 5), torch.rand(30)
    sides = torch.randn(9, widths[0]), torch.randn(5, widths[1])
    first, second = torch.randperm(9), torch.randperm(5)
    renamed = torch.stack([first.argsort()[edges[0]], second.argsort()[edges[1]]])
    expected = layer(sides, edges, weight)[second]
    same(layer((sides[0][first], sides[1][second]), renamed, weight), expected)


@both
def test_each_way_to_count_the_targets(kind):
    layer, x, edges = build(kind), torch.randn(9, 4), some_edges(9, 5)
    expected = layer((x, torch.zeros(7, 4)), edges)
    same(layer((x, None), edges, size=(9, 7)), expected)
    same(layer((x, None), edges, None, (None, 7)), expected)
    same(layer([x, None], adjacency(edges, size=(9, 7))), expected)
    same(layer((x, None), edges)[:7], expected)  # As many as there are sources.
    same(layer((x, x), edges), layer(x, edges))


@both
@pytest.mark.parametrize("counts", [(9, 5), (0, 5), (9, 0), (0, 0)])
def test_a_relation_without_edges_gives_every_weight_a_gradient(kind, counts):
    layer, sides = build(kind), tuple(torch.randn(count, 4) for count in counts)
    out = layer(sides, torch.empty(2, 0, dtype=torch.long))
    out.sum().backward()
    assert out.shape == (counts[1], 4) and out.isfinite().all()
    assert all(weight.grad.isfinite().all() for weight in layer.parameters())


@both
def test_signals_on_one_side_or_both(kind):
    layer, edges = build(kind), some_edges(9, 5)
    sources, targets = torch.randn(3, 9, 4), torch.randn(5, 4)
    expected = torch.stack([layer((x, targets), edges) for x in sources])
    same(layer((sources, targets), edges), expected)
    same(layer((sources, targets.expand(3, 5, 4)), edges), expected)


@pytest.mark.parametrize("num_targets", [5, 9])
@pytest.mark.parametrize("width", [0, 4])
def test_two_sets_of_positions_make_a_graph_bipartite(width, num_targets):
    """``PointNet++`` calls its layer so."""
    layer = WithPairs(nn.PointNetConv(Linear(width + 3, 4), add_self_loops=False))
    x, edges = torch.randn(9, width), some_edges(9, num_targets)
    arguments = x if width else None, (torch.randn(9, 3), torch.randn(num_targets, 3)), edges
    layer(*arguments)
    other, sides = beside(layer, Zero()), (x, torch.zeros(num_targets, width))
    same(correction(trained(layer), *arguments), other(sides, edges))


def test_sides_of_ids_or_of_nothing():
    layer, edges = WithPairs(nn.RGCNConv((9, 5), 4, 2)), (some_edges(9, 5), torch.arange(30) % 2)
    ids = torch.arange(9), torch.arange(5)
    layer(ids, *edges)
    assert_differs(trained(layer)(ids, *edges), layer.conv(ids, *edges))
    same(layer((None, ids[1]), *edges), layer(ids, *edges))


def test_a_rectangular_matrix_makes_a_graph_bipartite():
    layer, x, edges = wrap(nn.GCNConv(4, 4, normalize=False)), torch.randn(9, 4), some_edges(9, 5)
    matrix = adjacency(edges, size=(9, 5))
    other = beside(layer, nn.SAGEConv(4, 4))
    same(correction(layer, x, matrix), correction(other, (x, None), edges, (9, 5)))


def test_bad_sides_are_refused():
    x, edges = torch.randn(9, 4), some_edges(9, 5)
    with pytest.raises(ValueError, match=r"GCNConv.*bipartite"):
        wrap(nn.GCNConv(4, 4))((x, x[:5]), edges)
    with pytest.raises(ValueError, match="a node that x lacks"):
        build("kronecker")((x, x[:4]), edges)
    with pytest.raises(ValueError, match="disagree on the number of target"):
        build("kronecker")((x, x[:5]), edges, size=(9, 6))


# Heterogeneous graphs.


@both
def test_to_hetero_and_hetero_conv_add_up_the_relations(kind):
    data, expected = shop(), {"user": 0, "item": 0}
    model = nn.to_hetero(Stack(LAYERS[kind]((-1, -1))), data.metadata())
    model(data.x_dict, data.edge_index_dict)
    convs = dict(
        zip(data.edge_types, trained(model).convs.get_submodule("0").values(), strict=True)
    )
    for (source, _, target), conv in convs.items():
        x = data[source].x if source == target else (data[source].x, data[target].x)
        expected[target] += conv(x, data[source, target].edge_index)
    same(nn.HeteroConv(convs)(data.x_dict, data.edge_index_dict), expected)
    out = model(data.x_dict, data.edge_index_dict)
    same(out, {name: rows.tanh() for name, rows in expected.items()})
    sum(rows.sum() for rows in out.values()).backward()
    assert all(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("convert", ["to_hetero", "to_hetero_with_bases"])
def test_a_converted_model_starts_as_without_the_wrapper(convert):
    data, outputs = shop(item_width=4), []
    for around in lambda conv: conv, WithPairs:
        torch.manual_seed(1)
        model = Stack(around(nn.SAGEConv(4, 4)), around(nn.GraphConv(4, 4)))
        options = {} if convert == "to_hetero" else {"num_bases": 2}
        model = deepcopy(getattr(nn, convert)(model, data.metadata(), **options))
        outputs.append(model(data.x_dict, data.edge_index_dict))
    assert_close(*outputs, rtol=0, atol=0)
    assert_differs(trained(model)(data.x_dict, data.edge_index_dict)["item"], outputs[0]["item"])


@both
def test_to_hetero_needs_a_module_around_the_layer(kind):
    with pytest.raises(TypeError, match="module of your own"):
        nn.to_hetero(build(kind), shop().metadata())


# Explainers.


def explainer(model, algorithm, kind="model"):
    config = {"mode": "regression", "task_level": "node"}
    return explain.Explainer(model, algorithm, kind, config, edge_mask_type="object")


@pytest.mark.parametrize("targets", [9, 5])
def test_a_mask_weighs_the_edges_of_the_convolution_and_of_the_pairs(targets):
    layer, edges, mask = build("wrapped"), some_edges(9, targets), torch.rand(30)
    x = torch.randn(9, 4) if targets == 9 else (torch.randn(9, 4), torch.randn(5, 4))
    plain, weighted = layer(x, edges), layer(x, edges, mask)
    set_masks(layer, mask, edges, apply_sigmoid=False)
    same(layer(x, edges), weighted)
    clear_masks(layer)
    same(layer(x, edges), plain)

    layer.explain = False  # This keeps a layer out of an explanation.
    for left_out in layer, beside(layer, layer.conv):
        set_masks(left_out, mask, edges)
        same(left_out(x, edges), plain)


@pytest.mark.parametrize("conv", [nn.GCNConv, nn.GATConv, KroneckerConv])
def test_gnn_explainer_finds_the_far_edge_of_a_ring(conv):
    """No message takes edge (2, 3) to node 0, and an edge of another component does nothing."""
    ring = torch.tensor([[0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 0, 6]])
    edges, x = torch.cat([ring, ring.flip(0)], dim=1), torch.randn(7, 4)
    layer = trained(conv(4, 4) if conv is KroneckerConv else WithPairs(conv(4, 4)))
    before = layer(x, edges)
    mask = explainer(layer, explain.GNNExplainer(epochs=2))(x, edges, index=0).edge_mask
    assert mask[2] > 0 and mask[5] == 0
    assert layer(x, edges).equal(before)
    assert not any("mask" in name for name in layer.state_dict())


@both
def test_pg_explainer_reads_the_corrected_embeddings(kind):
    model, x, edges = Stack(build(kind), build(kind)), torch.randn(9, 4), some_edges()
    same(get_embeddings(model, x, edges)[-1].tanh(), model(x, edges))
    tool = explainer(model, explain.PGExplainer(epochs=1), "phenomenon")
    given = {"target": torch.randn(9, 4), "index": 0}
    tool.algorithm.train(0, model, x, edges, **given)
    assert len(tool(x, edges, **given).edge_mask.unique()) > 10


@both
@pytest.mark.parametrize("algorithm", ["GNNExplainer", "PGExplainer"])
@pytest.mark.skipif(
    not hasattr(explain.GNNExplainer, "_create_explanation"), reason="needs PyG 2.7"
)
def test_explainers_of_heterogeneous_models(kind, algorithm):
    class OfUsers(Module):
        def __init__(self):
            super().__init__()
            layers = nn.Sequential(
                "x, edge_index", [(build(kind), "x, edge_index -> x") for _ in range(2)]
            )
            self.inner = trained(nn.to_hetero(layers, data.metadata()))

        def forward(self, x, edge_index):
            return self.inner(x, edge_index)["user"]

    data = shop(item_width=4)
    reached = set.intersection(*(set(each.edge_index[1].tolist()) for each in data.edge_stores))
    given = {"target": torch.randn(9, 4), "index": min(reached)}
    tool = explainer(OfUsers(), getattr(explain, algorithm)(epochs=1), "phenomenon")
    if algorithm == "PGExplainer":
        tool.algorithm.train(0, tool.model, data.x_dict, data.edge_index_dict, **given)
    masks = tool(data.x_dict, data.edge_index_dict, **given).collect("edge_mask")
    assert [len(masks[relation]) for relation in data.edge_types] == [20, 15, 20]
    assert all(mask.any() for mask in masks.values())


def test_attention_explainer_reads_the_attention_once():
    conv, x, edges = nn.GATConv(4, 4), torch.randn(9, 4), some_edges()
    tools = (explainer(each, explain.AttentionExplainer("sum")) for each in (conv, wrap(conv)))
    same(*(tool(x, edges).edge_mask for tool in tools))


def test_graph_mask_explainer_is_refused():
    layer, x, edges = build("wrapped"), torch.randn(9, 4), some_edges()
    before, algorithm = layer(x, edges), explain.GraphMaskExplainer(1, epochs=1, log=False)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    with pytest.raises(TypeError, match="use GNNExplainer"):
        explain.Explainer(layer, algorithm, "model", config, "attributes", "object")(x, edges)
    assert layer(x, edges).equal(before)


# Containers and models.


def sage(convert):
    model = nn.GraphSAGE(4, 4, 2)
    model.convs = ModuleList(map(convert, model.convs))
    return model


class Subclass(BasicGNN):
    supports_edge_weight, supports_edge_attr = True, False

    def init_conv(self, in_channels, out_channels, around):
        return around(nn.GCNConv(in_channels, out_channels))


CONTAINERS = {
    "Sequential": lambda f: nn.Sequential("x, e", [(f(nn.GCNConv(4, 4)), "x, e -> x"), torch.tanh]),
    "GPSConv": lambda f: nn.GPSConv(4, f(nn.GCNConv(4, 4))),
    "DeepGCNLayer": lambda f: nn.DeepGCNLayer(f(nn.GENConv(4, 4)), LayerNorm(4), ckpt_grad=True),
    "DirGNNConv": lambda f: nn.DirGNNConv(f(nn.SAGEConv(4, 4))),
    "DirGNNConv-loops": lambda f: nn.DirGNNConv(f(nn.GCNConv(4, 4))),
    "AntiSymmetricConv": lambda f: nn.AntiSymmetricConv(4, f(nn.GCNConv(4, 4))),
    "BasicGNN": lambda f: Subclass(4, 4, 2, around=f, jk="cat"),
    "GraphSAGE": sage,
}


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
@pytest.mark.parametrize("name", CONTAINERS)
def test_a_container_starts_as_without_the_wrapper_and_trains_the_pairs(name):
    x, edges, outputs = torch.randn(9, 4, requires_grad=True), some_edges(), []
    for around in lambda conv: conv, WithPairs:
        torch.manual_seed(1)
        model = CONTAINERS[name](around)
        outputs.append(model(x, edges))
    assert outputs[0].equal(outputs[1])
    out = trained(model)(x, edges)
    assert_differs(out, outputs[0])
    out.backward(torch.randn_like(out))
    assert all(w.grad.any() for name, w in model.named_parameters() if "pairs" in name)


@pytest.mark.parametrize("convert", [wrap, lambda _: build("kronecker")], ids=list(LAYERS))
def test_one_hop_for_each_layer_is_refused(convert):
    """PyG promises the result of the whole sample or graph, which the pairs could not give."""
    model, x = sage(convert), torch.randn(4, 4)
    edges = torch.tensor([[1, 2, 3, 2], [0, 0, 1, 1]])
    counts = {"num_sampled_nodes_per_hop": [1, 2, 1], "num_sampled_edges_per_hop": [2, 2]}
    with pytest.raises(NotImplementedError, match="trim_to_layer gives each layer only one hop"):
        model(x, edges, **counts)
    with pytest.raises(NotImplementedError, match="inference gives each layer only one hop"):
        model.inference_per_layer(0, x, edges, 1)
    with torch.no_grad():
        assert model(x, edges[:, :3]).shape == (4, 4)


# Compilers.


class OnTwoSides(Module):
    def __init__(self, kind):
        super().__init__()
        self.first, self.second = build(kind, (4, 6)), build(kind)

    def forward(self, users, items, edges):
        items = self.first((users, items), edges)
        return self.second((items, None), edges.flip(0), size=(items.size(0), users.size(0)))


def two_sides(users, items, count):
    return torch.randn(users, 4), torch.randn(items, 6), some_edges(users, items, count)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")
@pytest.mark.parametrize(
    ("kind", "tool"), [("wrapped", "compile"), ("wrapped", "export"), ("kronecker", "export")]
)
def test_one_program_serves_bipartite_graphs_of_any_size(kind, tool):
    model, first = OnTwoSides(kind), two_sides(9, 7, 30)
    if tool == "export":
        users, items, edges = (torch.export.Dim(name, min=2) for name in ("u", "i", "e"))
        shapes = {0: users}, {0: items}, {1: edges}
        program = torch.export.export(model, first, dynamic_shapes=shapes).module()
    else:
        torch.compiler.reset()
        program = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    same(program(*first), model(*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for sizes in (8, 11, 25), (10, 10, 33):
            same(program(*(other := two_sides(*sizes))), model(*other))
