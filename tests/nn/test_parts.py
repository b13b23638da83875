"""A user's modules take the place of ours, and our parts make a user's model."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import call, random_batch, randomise
from subjects import construct, every_kind, rows, run
from torch.nn import Identity, Linear, Module, Sigmoid
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import SoftmaxAggregation

from pyg_univgnn import einsum, graph_norm, nn, set_limits
from pyg_univgnn.nn import GraphInput, KroneckerGNN

OPTIONS = [
    {},
    {"hops": 2},
    {"hops": 2, "level": "graph", "ckpt_grad": True},
    {"level": "edge", "jk": "max"},
    {"level": "pair", "node_channels": 6},
    {"hops": 2, "level": "link"},
]
any_model = pytest.mark.parametrize("options", OPTIONS, ids=str)


def model_and_call(options, width=4):
    model = randomise(KroneckerGNN(3, width, 4, 2, edge_dim=2, **options))
    more = {"edge_label_index": torch.tensor([[0, 5], [0, 5]])} if model.level == "link" else {}
    data = random_batch([5, 4])
    return model.eval(), lambda module: rows(call(module, data, **more))


class Then(Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second
        self.reads_all_layers = getattr(first, "reads_all_layers", False)

    def forward(self, *inputs):
        return self.second(self.first(*inputs))


class Square(Module):
    def __init__(self, width):
        super().__init__()
        self.lin = Linear(width, width, dtype=torch.float64)

    def forward(self, pairs):
        return pairs + torch.tanh(self.lin(pairs @ pairs))


@any_model
def test_a_users_block_is_run_and_trained(options):
    model, output = model_and_call(options)
    model.blocks[0] = Identity()
    without = output(model)
    model.blocks[0] = block = Square(4)
    out = output(model)
    out.square().sum().backward()
    assert not out.allclose(without) and block.lin.weight.grad.abs().sum() > 0
    for weight in block.parameters():
        torch.nn.init.zeros_(weight)
    assert_close(output(model), without)


@any_model
def test_the_last_layer_can_be_replaced(options):
    model, output = model_and_call(options)
    before = output(model)
    last = "links" if model.level == "link" else "lin_out"
    setattr(model, last, Then(getattr(model, last), Sigmoid()))
    assert_close(output(model), before.sigmoid())


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_block_that_cuts_the_gradient_or_returns_rows_is_an_error():
    model, output = model_and_call({})
    model.blocks[1].forward = partial(checkpoint, model.blocks[1].forward, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        output(model)
    model.blocks[1].forward = lambda pairs: pairs.values
    with pytest.raises(TypeError, match="returned a Tensor, expected a GraphTensor"):
        output(model)


class Diagonal(Module):
    def forward(self, graph, pairs, nodes):
        return einsum("ii->i", pairs[-1]).values


class EachLayer(Module):
    reads_all_layers = True

    def forward(self, graph, pairs, nodes):
        return torch.cat([state.values for state in nodes], dim=1)


@pytest.mark.parametrize("ckpt_grad", [False, True])
def test_a_users_head_gets_the_states(ckpt_grad):
    model, data = KroneckerGNN(3, 4, 4, edge_dim=2, hops=2, ckpt_grad=ckpt_grad), random_batch([5])
    _, states = call(model.double(), data, return_states=True)
    model.head, model.lin_out = Diagonal(), Identity()
    assert_close(call(model, data), einsum("ii->i", states[-1].pairs).values)
    model.head = EachLayer()
    assert_close(call(model, data), torch.cat([state.nodes[:, 8:] for state in states], dim=1))


@any_model
def test_any_head_can_be_wrapped_saved_and_reset(options):
    model, output = model_and_call(options)
    model.lin_out, name = Identity(), "links" if model.level == "link" else "head"
    before = output(model)
    setattr(model, name, Then(getattr(model, name), Sigmoid()))
    model.load_state_dict(model.state_dict())
    assert_close(output(model), before.sigmoid())
    model.reset_parameters()
    assert not output(model).allclose(before.sigmoid())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@every_kind
def test_dynamic_quantisation(kind):
    model, data = construct(kind, edge_dim=2, width=16).eval(), random_batch([5, 4])
    quantised = torch.ao.quantization.quantize_dynamic(model, {Linear}, torch.qint8)
    assert Linear not in map(type, quantised.modules())
    exact = run(model, data)
    assert (run(quantised, data) - exact).norm() < 0.1 * exact.norm()


def test_the_manuals_model_is_the_default_one():
    page = (Path(__file__).parents[2] / "docs" / "parts.md").read_text()
    code, namespace = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    assert len(code.splitlines()) <= 30
    exec(code, namespace)
    models, data = [], random_batch([5, 0, 4])
    for build in namespace["Rebuilt"], KroneckerGNN:
        torch.manual_seed(0)
        models.append(build(3, 16, 3, 2).double())
    assert_close(*(model(data.x, data.edge_index, batch=data.batch) for model in models))


@pytest.mark.parametrize("hops", [None, 2])
def test_scatter_writes_nodes_and_edges_to_their_pairs(hops):
    edge_index, x = torch.tensor([[0, 0, 1], [1, 1, 2]]), torch.tensor([[1.0], [2], [3]])
    graph = GraphInput.from_pyg(x, edge_index, hops=hops)
    pairs = graph.scatter(diagonal=x, edges=10 * x, reverse=100 * x)
    expected = torch.tensor([[1.0, 30, 0], [300, 2, 30], [0, 300, 3]])
    assert_close(pairs.to_list()[0].squeeze(2), expected)
    assert graph.at_edges(pairs).flatten().tolist() == [30, 30, 30]
    again = graph.scatter(diagonal=x, onto=pairs.clone())
    assert_close(again.to_list()[0].squeeze(2), expected + x.flatten().diag())


def test_what_a_graph_input_returns_may_be_overwritten():
    edge_index, model = torch.tensor([[0, 1], [1, 2]]), KroneckerGNN(0, 4, 1, hops=1)
    before, graph = model(None, edge_index), GraphInput.from_pyg(None, edge_index, hops=1)
    for values in graph.gcn_matrix().values, graph.one_hot_hops().values, graph.row_lengths():
        values.zero_()
    assert model(None, edge_index).equal(before)


def test_a_graph_input_refuses_tensors_on_other_pairs():
    edge_index = torch.tensor([[0, 1], [1, 2]])
    local, dense = (GraphInput.from_pyg(None, edge_index, hops=hops) for hops in (1, None))
    with pytest.raises(ValueError, match="local"):
        local.at_edges(dense.to_tensor())
    with pytest.raises(ValueError, match="local"):
        local.scatter(edges=torch.ones(2, 1), onto=dense.to_tensor())
    with pytest.raises(ValueError, match="graphs"):
        dense.on_pairs(GraphInput.from_pyg(None, edge_index[:, :1]).to_tensor())
    with pytest.raises(ValueError, match="node"):
        dense.on_nodes(torch.ones(2, 4))


@pytest.mark.parametrize("hops", [None, 2])
def test_the_parts_keep_to_the_size_limit(hops):
    star = torch.stack([torch.zeros(199).long(), torch.arange(1, 200)])
    graph = GraphInput.from_pyg(torch.ones(200, 512), star, hops=hops)
    for build in graph.to_tensor, partial(nn.PairEncoder(512, None, 512), graph):
        with set_limits(memory=1e7), pytest.raises(ValueError, match="limit on memory"):
            build()


def test_a_model_may_lose_its_last_blocks():
    data = random_batch([5])
    deep, shallow = (KroneckerGNN(3, 4, n, edge_dim=2, hops=2, level="edge") for n in (3, 1))
    shallow.load_state_dict(deep.state_dict(), strict=False)
    deep.blocks = deep.blocks[:1]
    assert_close(call(deep, data), call(shallow, data))


def test_lazy_parts_take_their_widths_from_the_first_call():
    data = random_batch([5])
    graph = GraphInput.from_pyg(data.x.float(), data.edge_index, data.edge_attr.float(), None)
    encoder, features = nn.PairEncoder(-1, -1, 4), nn.PairFeatures(-1, 4, walk_length=2)
    graph_norm(encoder(graph) + features(graph))
    widths = [layer.weight.size(1) for layer in (encoder.nodes, encoder.edges, features.ends)]
    assert widths == [4, 3, 4]


def test_a_part_of_a_users_model_saves_its_options():
    saved = nn.GraphHead(4, readout=["sum", "mean"], act="silu", rows="sum").state_dict()
    (head := nn.GraphHead(4)).load_state_dict(saved)
    assert (type(head.act), head.rows, len(head.readout.aggrs)) == (torch.nn.SiLU, "sum", 2)
    with pytest.raises(RuntimeError, match="saved with rows='sum'"):
        nn.GraphHead(4, rows="mean").load_state_dict(saved)


@pytest.mark.parametrize(
    "text",
    [
        "KroneckerGNN(4, 16, 2, 16)",
        "KroneckerGNN(-1, 16, 2, 3, hops=2)",
        "KroneckerGNN(4, 16, 2, 3, order=4, edge_dim=2, dropout=0.5, act=ReLU(), state_order=3)",
        "KroneckerGNN(4, 16, 2, 3, hops=2, node_channels=0, product='edges', norm='layer')",
        "KroneckerGNN(4, 8, 2, 3, gated=False, pair_dim=2, walk_length=4, jk='cat')",
        "KroneckerGNN(4, 8, 2, 3, level='graph', walk_length=0, readout='sum', ckpt_grad=True)",
        "KroneckerGNN(Categories([3, 2]), 8, 2, 3, edge_dim=Categories([4]), graph_dim=2)",
        "KroneckerGNN(4, 16, 2, 3, level='graph', readout=[SoftmaxAggregation(t=2.0)])",
        "KroneckerGNN(4, 16, 2, 3, level='edge')",
        "KroneckerConv(4, 8)",
        "KroneckerConv(4, 8, hops=1, edge_dim=3, pair_channels=4, act=SiLU())",
        "UniversalConv(4, 8, hidden_channels=4, order=3)",
        "UniversalGNN(4, (8, 2), 2, order=(2, 3), aggr='sum', basis='orbit')",
        "IGN(4, 8, 2, 1, level='graph', mlp_channels=(3,))",
        "PPGN(4, 8, 2, 1, level='pair', edge_dim=1)",
    ],
)
def test_repr_is_the_call_that_builds_the_module(text):
    names = vars(nn) | {"SiLU": torch.nn.SiLU, "ReLU": torch.nn.ReLU}
    names |= {"SoftmaxAggregation": SoftmaxAggregation}
    assert repr(eval(text, names)) == text


def test_repr_shows_what_loaded_weights_changed():
    model = KroneckerGNN(4, 16, 2)
    model.load_state_dict(KroneckerGNN(4, 16, 2, gated=False, norm="pair").state_dict())
    assert repr(model) == "KroneckerGNN(4, 16, 2, 16, gated=False, norm='pair')"
