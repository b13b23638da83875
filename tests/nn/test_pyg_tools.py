"""PyG's explainers, heterogeneous models, summaries and collation."""

import warnings
from functools import partial

import pytest
import torch
from helpers import apply, random_graph
from subjects import (
    DENSE,
    KINDS,
    NODE_LEVEL,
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
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.data.hypergraph_data import HyperGraphData
from torch_geometric.explain import Explainer, GNNExplainer, GraphMaskExplainer, PGExplainer
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import (
    HeteroConv,
    MessagePassing,
    Sequential,
    summary,
    to_hetero,
    to_hetero_with_bases,
)
from torch_geometric.utils import get_embeddings

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import (
    EquivariantLinear,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)


@every_kind
@pytest.mark.parametrize("logits", [False, True])
def test_an_edge_mask_scales_the_edges(kind, logits):
    module, graph = build(kind, edge_dim=2), random_graph(4)
    mask = torch.nn.Parameter(torch.rand(graph.num_edges))
    scale, scaled = (mask.sigmoid() if logits else mask).double(), graph.clone()
    scaled.edge_weight, scaled.edge_attr = (
        graph.edge_weight * scale,
        graph.edge_attr * scale[:, None],
    )
    set_masks(module, mask, graph.edge_index, apply_sigmoid=logits)
    masked, expected = run(module, graph), right_output(module, [scaled])
    clear_masks(module)
    assert_close(masked, expected)
    assert_close(*(torch.autograd.grad(out.sum(), mask) for out in (masked, expected)))
    assert_close(run(module, graph), right_output(module, [graph]))


@pytest.mark.parametrize(
    "kind", ["conv-3", "node", "graph", "deep-4-graph", "ppgn-graph", "local-conv", "local-4-graph"]
)
def test_gnn_explainer_finds_the_edge_that_matters(kind):
    module, graphs = construct(kind, out_channels=1), [plain_graph(5), plain_graph(4)]
    data = Batch.from_data_list(graphs)
    weight = torch.zeros(data.num_edges)
    weight[2] = 1
    explainer = Explainer(
        module,
        GNNExplainer(epochs=3),
        explanation_type="model",
        edge_mask_type="object",
        model_config={"mode": "regression", "task_level": level_of(kind)},
    )
    given = {"edge_weight": weight} | ({} if kind == "local-conv" else {"batch": data.batch})
    explanation = explainer(data.x.float(), data.edge_index, **given)
    assert explanation.edge_mask.nonzero().flatten().tolist() == [2]
    assert "_edge_mask" not in module.state_dict()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if level_of(kind) == "graph"])
def test_pg_explainer_learns_a_mask_for_a_graph_level_model(kind):
    module, data = construct(kind, out_channels=1), Batch.from_data_list([plain_graph(5)] * 2)
    explainer = Explainer(
        module,
        PGExplainer(epochs=2),
        explanation_type="phenomenon",
        edge_mask_type="object",
        model_config={"mode": "regression", "task_level": "graph"},
    )
    given = {"target": torch.ones(2, 1), "batch": data.batch}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")  # PyG's own.
        for epoch in range(2):
            explainer.algorithm.train(epoch, module, data.x.float(), data.edge_index, **given)
    first, second = explainer(data.x.float(), data.edge_index, **given).edge_mask.view(2, 6)
    assert_close(first, second)
    assert len(first.unique()) > 1


@pytest.mark.parametrize(
    "make",
    [
        *(partial(build, kind) for kind in KINDS if level_of(kind) != "node"),
        lambda: UniversalGNN(3, (2, 2, 2), 1, order=(0, 1, 2), level="graph", aggr="max"),
    ],
)
def test_pyg_gets_node_embeddings_at_every_level_and_other_hooks_the_output(make):
    module, graphs, seen = make().double(), [plain_graph(5), plain_graph(3)], []
    data, nodes = Batch.from_data_list(graphs), torch.tensor([6, 0, 3, 7, 1, 5, 4, 2])
    module.register_forward_hook(lambda module, inputs, out: seen.append(out))
    alone = torch.cat([get_embeddings(module, g.x, g.edge_index)[-1] for g in graphs])
    (states,) = get_embeddings(
        module, data.x[nodes], nodes.argsort()[data.edge_index], batch=data.batch[nodes]
    )
    assert_close(states, alone[nodes])
    assert len(states.unique(dim=0)) == 8
    assert_close(rows(seen[0]), rows(module(graphs[0].x, graphs[0].edge_index)))


def test_node_embeddings_follow_what_a_subclass_passes_on():
    class Encoded(UniversalGNN):
        def forward(self, x, edge_index, batch):
            return super().forward(10 * x[:, :2], edge_index, batch=batch)

    data = Batch.from_data_list([plain_graph(4), plain_graph(3)])
    module, plain = Encoded(2, 4, 1, level="graph"), UniversalGNN(2, 4, 1, level="graph")
    plain.load_state_dict(module.state_dict())
    states = get_embeddings(module, data.x, data.edge_index, data.batch)
    module(data.x, data.edge_index, data.batch)  # The hook is gone, and appends no more.
    assert_close(
        states, get_embeddings(plain, 10 * data.x[:, :2], data.edge_index, batch=data.batch)
    )


def test_an_edge_mask_scales_the_edges_of_every_signal():
    module, graph = build("conv-3", edge_dim=2), random_graph(4)
    set_masks(module, torch.rand(graph.num_edges), graph.edge_index)
    assert_close(run(module, graph, x=graph.x.expand(2, 4, 3))[1], run(module, graph))


class Wrapper(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, edge_index, batch):
        return apply(self.layer, x, edge_index, batch=batch)


def two_relations(n):
    data, graph = HeteroData(), plain_graph(n)
    data["atom"].x = graph.x
    data["atom", "bond", "atom"].edge_index = graph.edge_index
    data["atom", "near", "atom"].edge_index = graph.edge_index[:, 1:].flip(0)
    return data


@node_level
@pytest.mark.parametrize("in_channels", [3, -1, (-1, -1)], ids=str)
def test_to_hetero_adds_up_the_relations(kind, in_channels):
    graphs = [two_relations(4), two_relations(3)]
    data = Batch.from_data_list(graphs)
    model = to_hetero(Wrapper(construct(kind, in_channels).double()), data.metadata())
    out = model(data.x_dict, data.edge_index_dict, data.batch_dict)["atom"]
    expected = sum(
        right_output(
            model.layer["__".join(relation)],
            [Data(graph["atom"].x, graph[relation].edge_index) for graph in graphs],
        )
        for relation in data.edge_types
    )
    assert_close(out, expected)
    convs = {relation: model.layer["__".join(relation)] for relation in data.edge_types}
    batches = {"batch_dict": data.batch_dict} if kind in DENSE else {}
    out = HeteroConv(convs)(data.x_dict, data.edge_index_dict, **batches)
    assert_close(out["atom"], expected)
    first, second = (layer.parameters() for layer in model.layer.values())
    assert not all(map(torch.equal, first, second))


@pytest.mark.parametrize("kind", [kind for kind in NODE_LEVEL if kind != "local-conv"])
def test_bipartite_relations_are_refused(kind):
    data = two_relations(3)
    data["ring"].x = torch.randn(1, 3)
    data["atom", "of", "ring"].edge_index = torch.tensor([[0], [0]])
    data = Batch.from_data_list([data])
    with pytest.raises(TypeError, match="bipartite"):
        to_hetero(Wrapper(build(kind)), data.metadata())(
            data.x_dict, data.edge_index_dict, data.batch_dict
        )
    with pytest.raises(TypeError, match="bipartite"):
        HeteroConv({relation: build(kind) for relation in data.edge_types})(
            data.x_dict, data.edge_index_dict
        )


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make",
    [
        *(partial(construct, kind) for kind in KINDS),
        *(partial(layer, 2, 2, 2) for layer in (UniversalLayer, KroneckerLayer)),
        partial(EquivariantLinear, 2, 2),
    ],
)
def test_tools_that_cannot_work_say_what_to_use(make):
    module, metadata = make(), two_relations(3).metadata()
    with pytest.raises(TypeError, match=r"torch.fx.*to_hetero.*module of your own"):
        to_hetero(module, metadata)
    with pytest.raises(TypeError, match="is_leaf_module"):
        torch.fx.symbolic_trace(module)
    for scripted in (module, Wrapper(module)):
        with pytest.raises(TypeError, match=f"{type(module).__name__}.*torch.compile.*state_dict"):
            torch.jit.script(scripted)


@node_level
def test_the_ways_round_work(kind):
    module, data = build(kind), two_relations(3)
    with pytest.raises(TypeError, match="use to_hetero"):
        to_hetero_with_bases(Wrapper(module), data.metadata(), num_bases=2)

    model = to_hetero(
        Sequential("x, edge_index", [(module, "x, edge_index -> x")]), data.metadata()
    )
    expected = sum(
        right_output(layer, [Data(data["atom"].x, data[relation].edge_index)])
        for relation, layer in zip(data.edge_types, model.module_0.values(), strict=True)
    )
    assert_close(model(data.x_dict, data.edge_index_dict)["atom"], expected)

    tracer, graph = torch.fx.Tracer(), plain_graph(3)
    tracer.is_leaf_module = lambda leaf, name: leaf is module
    traced = torch.fx.GraphModule(Wrapper(module), tracer.trace(Wrapper(module)))
    assert_close(traced(graph.x, graph.edge_index, None), right_output(module, [graph]))


def test_to_hetero_takes_graph_tensors_inside_a_message_passing():
    class Conv(MessagePassing):
        def __init__(self):
            super().__init__()
            self.linear = EquivariantLinear(4, 2, out_order=1).double()

        def forward(self, x, edge_index, batch):
            return self.linear(GraphTensor.from_pyg(x, edge_index, batch=batch)).values

    data = Batch.from_data_list([two_relations(4), two_relations(3)])
    with pytest.raises(TypeError, match="inside a subclass of MessagePassing"):
        to_hetero(Conv(), data.metadata())
    model, atoms = to_hetero(Wrapper(Conv()), data.metadata()), data["atom"]
    each = zip(model.layer.values(), data.edge_stores, strict=True)
    expected = sum(conv(atoms.x, edges.edge_index, atoms.batch) for conv, edges in each)
    assert_close(model(data.x_dict, data.edge_index_dict, data.batch_dict)["atom"], expected)


@every_kind
@pytest.mark.parametrize("leaf", ["MessagePassing", None])
def test_summary_counts_the_parameters(kind, leaf):
    pytest.importorskip("tabulate")
    module, data = Wrapper(build(kind)), Batch.from_data_list([plain_graph(4), plain_graph(3)])
    table = summary(module, data.x, data.edge_index, data.batch, leaf_module=leaf)
    (line,) = [line for line in table.splitlines() if type(module.layer).__name__ in line]
    assert "[7, 3], [2, 9]" in line
    assert f"{sum(parameter.numel() for parameter in module.parameters()):,}" in line


def test_summary_of_layers_on_graph_tensors():
    pytest.importorskip("tabulate")
    layers = torch.nn.Sequential(EquivariantLinear(1, 2), UniversalLayer(2, 3, 1, order=3))
    table = summary(layers, GraphTensor.from_list([torch.ones(3, 3, 1)]))
    assert table.count("EquivariantLinear") == 3


def test_hyperedges_collate():
    indices = [torch.tensor([[0], [1], [2]]), torch.tensor([[1, 0], [0, 1], [1, 1]])]
    sizes, dense = (3, 2), []
    for n, index in zip(sizes, indices, strict=True):
        dense.append(torch.zeros(n, n, n, 1).index_put(tuple(index), torch.ones(1)))
    data = Batch.from_data_list(
        [Data(triple_index=index, num_nodes=n) for n, index in zip(sizes, indices, strict=True)]
    )
    tensor = GraphTensor.from_sparse(data.triple_index, torch.ones(3), data.batch)
    assert_close(tensor.to_list(), dense)


def test_an_incidence_list_that_crosses_graphs_is_refused():
    incidence = torch.tensor([[0, 1, 2], [0, 0, 0]])
    data = Batch.from_data_list([HyperGraphData(torch.ones(3, 1), incidence)] * 2)
    with pytest.raises(ValueError, match=r"^edge_index.* one graph"):
        UniversalConv(1, 2)(data.x, data.edge_index, batch=data.batch)


@node_level
def test_graph_mask_is_refused_and_the_module_still_runs(kind):
    module, data = build(kind), plain_graph(5)
    before = module(data.x, data.edge_index)
    config = {"mode": "multiclass_classification", "task_level": "node", "return_type": "raw"}
    algorithm = GraphMaskExplainer(1, epochs=1, log=False)
    explainer = Explainer(module, algorithm, "model", config, "attributes", "object")
    with pytest.raises(TypeError, match="no messages for GraphMaskExplainer"):
        explainer(data.x, data.edge_index, index=0)
    assert_close(module(data.x, data.edge_index), before)
