"""Integer categories, a vector for each graph, and symmetric outputs."""

import pytest
import torch
from helpers import call, random_batch, randomise
from subjects import rows
from torch.nn.functional import one_hot
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import MLP, PositionalEncoding
from torch_geometric.utils import from_smiles
from traced import needs_compiler, quiet

from pyg_univgnn import set_limits
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    Categories,
    KroneckerConv,
    KroneckerGNN,
    SumMeanMax,
    Symmetric,
    UniversalGNN,
)
from pyg_univgnn.tensor import GraphTensor

any_hops = pytest.mark.parametrize("hops", [None, 2])
EDGES = torch.tensor([[0, 1], [1, 2]])


def with_weights_of(source, target):
    target.double().load_state_dict(source.state_dict(), strict=False)
    return target


@pytest.mark.parametrize("dtype", [torch.long, torch.uint8, torch.float32, torch.float64])
@pytest.mark.parametrize("leading", [(), (2,)])
def test_categories_are_one_hot_columns(dtype, leading):
    sizes = 3, 1, 200, 100
    ids = torch.stack([torch.randint(size, (*leading, 9)) for size in sizes], dim=-1)
    expected = torch.cat([one_hot(ids[..., k], size) for k, size in enumerate(sizes)], dim=-1)
    assert Categories(sizes)(ids.to(dtype)).equal(expected.float())


def test_the_forms_of_sizes_and_of_ids():
    ids = torch.tensor([2, 0])
    for sizes in 3, [3], ids.max() + 1, ids[:1] + 1:
        assert Categories(sizes)(ids).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert Categories([3, 2])(torch.empty(0)).shape == (0, 5)


@pytest.mark.parametrize("wrong", [-1, 2, 0.5, torch.nan, torch.inf])
def test_an_id_that_is_no_category_is_named(wrong):
    with pytest.raises(ValueError, match=rf"got {wrong}\S* in column 1, expected .* 0 to 1"):
        Categories([5, 2])(torch.tensor([[4, 1], [3, wrong]]))


def test_what_else_categories_refuses():
    with pytest.raises(ValueError, match="2 columns of ids, but got 7"):
        Categories([5, 2])(torch.zeros(3, 7))
    with set_limits(memory=2**20), pytest.raises(Exception, match=r"torch\.nn\.Embedding"):
        Categories(10**6)(torch.arange(10**6))
    for sizes in [], [3, 0], 2.5:
        with pytest.raises((TypeError, ValueError), match="sizes"):
            Categories(sizes)


@pytest.mark.parametrize("model", [KroneckerGNN, IGN, PPGN, UniversalGNN])
def test_a_model_reads_what_from_smiles_gives(model):
    pytest.importorskip("rdkit")
    data = Batch.from_data_list(list(map(from_smiles, ["C", "C[C@H](N)C(=O)[O-]", "c1ccccc1"])))
    atoms, bonds = Categories.of_atoms(), Categories.of_bonds()
    ours = randomise(model(atoms, 4, 2, edge_dim=bonds, level="graph"))
    plain = model(atoms.out_channels, 4, 2, edge_dim=bonds.out_channels, level="graph")
    glued = {"x": atoms(data.x), "edge_attr": bonds(data.edge_attr)}
    assert call(ours, data).equal(call(with_weights_of(ours, plain), data, **glued))


def test_an_encoder_with_weights_trains_and_is_saved_and_reset():
    def build():
        return KroneckerGNN(MLP([3, 5], norm=None), 4, 1, edge_dim=MLP([2, 6], norm=None)).double()

    model, other, data = build(), build(), random_batch([4, 3])
    call(model, data).sum().backward()
    assert all(weight.grad.any() for weight in model.encoder_of_edge_attr.parameters())
    other.load_state_dict(model.state_dict())
    assert call(other, data).equal(call(model, data))
    other.reset_parameters()
    assert not other.encoder_of_x.lins[0].weight.equal(model.encoder_of_x.lins[0].weight)


def test_what_is_no_encoder():
    with pytest.raises(TypeError, match="in_channels is a Embedding, expected an integer, or a"):
        KroneckerGNN(torch.nn.Embedding(3, 4), 4, 1)
    with pytest.raises(TypeError, match="in_channels is Categories"):
        KroneckerConv(Categories(3), 4)


@any_hops
@pytest.mark.parametrize("level", ["graph", "node", "edge", "pair", "link"])
@pytest.mark.parametrize("in_channels", [3, -1])
def test_each_node_reads_its_graphs_vector(hops, level, in_channels):
    options = {"edge_dim": 2, "hops": hops, "level": level}
    data = random_batch([4, 0, 0, 0, 3, 0])
    more = {"edge_label_index": torch.tensor([[0, 4], [3, 6]])} if level == "link" else {}
    plain, vectors = randomise(KroneckerGNN(5, 4, 2, **options)).eval(), torch.randn(6, 2).double()
    ours = with_weights_of(plain, KroneckerGNN(in_channels, 4, 2, graph_dim=2, **options)).eval()
    joined = torch.cat([data.x, vectors.requires_grad_().asinh()[data.batch]], dim=1)
    outputs = call(ours, data, graph_attr=vectors, **more), call(plain, data, x=joined, **more)
    assert_close(*map(rows, outputs))
    assert_close(*(torch.autograd.grad(rows(out).sum(), vectors) for out in outputs))
    assert ours.in_channels == 3


@any_hops
def test_the_forms_of_graph_attr(hops):
    model = randomise(KroneckerGNN(3, 4, 1, edge_dim=2, hops=hops, graph_dim=2))
    data, vectors = random_batch([4, 3]), torch.tensor([[1, 900], [0, 5]])
    expected = call(model, data, graph_attr=vectors.double())
    for changes in {"graph_attr": vectors.flatten()}, {"x": data.x.to_sparse()}:
        assert_close(call(model, data, **{"graph_attr": vectors} | changes), expected)
    x, both = torch.stack([data.x] * 2), torch.stack([vectors + 1, vectors])
    assert_close(call(model, data, x=x, graph_attr=vectors), torch.stack([expected] * 2))
    first, second = call(model, data, x=x, graph_attr=both)
    assert_close(second, expected)
    assert not first.allclose(expected)


@pytest.mark.parametrize(
    "graph_dim", [1, PositionalEncoding(4), MLP([1, 4]), Categories(800)], ids=str
)
def test_a_number_in_each_data_works_alone_and_collated(graph_dim):
    model = KroneckerGNN(0, 4, 1, level="graph", graph_dim=graph_dim)
    graphs = [Data(edge_index=EDGES, num_nodes=3, t=t) for t in (3, 700)]

    def predict(data):
        return model(None, data.edge_index, batch=data.batch, graph_attr=data.t)

    together = predict(Batch.from_data_list(graphs))
    assert_close(together, torch.cat(list(map(predict, graphs))))
    assert not together[0].allclose(together[1])


def test_an_encoder_gets_a_row_for_each_graph_of_a_collated_vector():
    model = KroneckerGNN(3, 4, 1, edge_dim=2, graph_dim=MLP([2, 4])).double()
    data, vectors = random_batch([4, 3, 1]), torch.randn(3, 2)
    assert call(model, data, graph_attr=vectors.flatten()).equal(
        call(model, data, graph_attr=vectors)
    )


@pytest.mark.slow
@needs_compiler
@quiet
@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_categories_and_graph_attr_are_exported(shape):
    model, data = KroneckerGNN(Categories(3), 4, 1, hops=2, graph_dim=1), random_batch([4, 3])
    arguments = torch.randint(3, (7,)), data.edge_index
    keywords = {"batch": data.batch, "graph_attr": torch.randn(shape)}
    program = torch.export.export(model, arguments, keywords).module()
    assert_close(program(*arguments, **keywords), model(*arguments, **keywords))


def test_what_graph_attr_refuses():
    model = KroneckerGNN(0, 4, 1, hops=2, graph_dim=1)
    with pytest.raises(TypeError, match="graph_dim is 1, so pass graph_attr="):
        model(None, EDGES)
    with pytest.raises(ValueError, match=r"\[2, 1\], expected \[1, 1\].*pass batch="):
        model(None, EDGES, graph_attr=torch.ones(2))
    with pytest.raises(TypeError, match="build the model with graph_dim="):
        KroneckerGNN(0, 4, 1)(None, EDGES, graph_attr=1.0)


@any_hops
@pytest.mark.parametrize("jk", [None, "cat"])
def test_symmetric_is_the_mean_of_both_directions(hops, jk):
    options, data = {"edge_dim": 2, "hops": hops, "jk": jk}, random_batch([5, 0, 4])
    pairs = randomise(KroneckerGNN(3, 4, 2, 2, level="pair", **options))
    edges = with_weights_of(pairs, KroneckerGNN(3, 4, 2, 2, level="edge", **options))
    directed = call(pairs, data)
    for model in pairs, edges:
        model.head = Symmetric(model.head)
    means = [(graph + graph.transpose(0, 1)) / 2 for graph in directed.to_list()]
    assert_close(call(pairs, data).to_list(), means)
    both = directed.at(data.edge_index) + directed.at(data.edge_index.flip(0))
    assert_close(call(edges, data), both / 2)
    plain = KroneckerGNN(3, 4, 2, 2, level="pair", **options).double()
    plain.load_state_dict(pairs.state_dict())
    assert call(plain, data).values.equal(directed.values)


def test_symmetric_holds_with_dropout_and_takes_only_a_head_on_pairs():
    model = KroneckerGNN(2, 16, 2, level="edge", dropout=0.5)
    model.head = Symmetric(model.head)
    assert_close(*model(torch.randn(2, 2), torch.tensor([[0, 1], [1, 0]])))
    with pytest.raises(TypeError, match="head is a NodeHead"):
        Symmetric(KroneckerGNN(2, 4, 1).head)


def test_sum_mean_max_of_interleaved_and_empty_graphs():
    x = torch.tensor([[-1.0], [0], [-3], [-2]], requires_grad=True)
    out = SumMeanMax(1)(GraphTensor.from_set(x, torch.tensor([2, 0, 2, 0]), 4))
    assert out.tolist() == [[-0.5, -1, 0], [0, 0, 0], [-1, -2, -1], [0, 0, 0]]
    assert torch.autograd.grad(out[:, 2].sum(), x)[0].flatten().tolist() == [1, 1, 0, 0]
