"""Features of pairs, and energies and forces from coordinates."""

from math import inf

import pytest
import torch
from deep_twins import ask_for
from helpers import assert_same_values_and_gradients, call, random_batch, random_dense, randomise
from subjects import right_output, run
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, einsum, pair_distances, set_limits
from pyg_univgnn.nn import KroneckerGNN, using_batch

SIZES = [7, 0, 1, 4, 0]
NO_EDGES = torch.empty(2, 0, dtype=torch.long)


def build(in_channels=3, **options):
    return randomise(
        ask_for(KroneckerGNN, in_channels, 4, 2, 2, **{"pair_dim": 5, "act": "tanh"} | options)
    )


def features(sizes=SIZES):
    return GraphTensor.from_list(random_dense(sizes, 2, 5))


@pytest.mark.parametrize("level", ["graph", "node", "pair"])
@pytest.mark.parametrize("kept", [None, 1, 2, 3])
@pytest.mark.parametrize("hops", [None, 2])
def test_equals_its_twin_however_either_keeps_its_pairs(hops, kept, level):
    model, data = build(hops=hops, level=level, edge_dim=2, walk_length=2), random_batch(SIZES)
    pairs = GraphTensor.from_pyg(None, data.edge_index, None, data.batch, len(SIZES), hops=kept)
    values = torch.randn(len(pairs.values), 5, dtype=torch.float64, requires_grad=True)
    pair_attr, graphs = pairs.with_values(values), data.to_data_list()
    for graph, dense in zip(graphs, pair_attr.to_list(), strict=True):
        graph.pair_attr = dense
    if kept and kept < (hops or inf):
        pair_attr = pair_attr.to_dense()
    out, inputs = run(model, data, pair_attr=pair_attr), [values, *model.parameters()]
    assert_same_values_and_gradients([out], [right_output(model, graphs)], inputs)


@pytest.mark.parametrize("hops", [None, 2])
def test_links_read_it(hops):
    model, data = build(hops=hops, level="link", edge_dim=2).eval(), random_batch([6])
    graph, pair_attr, asked = data[0], features([6]), torch.ones(6, 6).nonzero().T
    (graph.pair_attr,) = pair_attr.to_list()
    out = call(model, data, pair_attr=pair_attr, edge_label_index=asked)
    assert_close(out, right_output(model, [graph]))


@pytest.mark.parametrize("edge_dim", [None, 2])
@pytest.mark.parametrize("channels", [0, 3])
def test_it_can_stand_for_the_edges_and_the_batch(channels, edge_dim):
    model, pair_attr = build(channels, level="graph", edge_dim=edge_dim), features()
    x = torch.randn(sum(SIZES), 3) if channels else None
    expected = model(x, NO_EDGES, None, None, pair_attr.batch, 5, pair_attr=pair_attr)
    assert expected.shape == (5, 2)
    assert_close(model(x, pair_attr=pair_attr), expected)
    assert_close(model(x, NO_EDGES, batch=pair_attr.batch, pair_attr=pair_attr), expected)
    with using_batch(pair_attr.batch):
        assert_close(model(x, NO_EDGES, pair_attr=pair_attr), expected)
    assert_close(model(x, pair_attr=pair_attr.to(torch.float32)), expected, atol=1e-5, rtol=0)


def test_nodes_may_come_in_any_order():
    model, data, order = build(pair_dim=1), random_batch(SIZES), torch.randperm(sum(SIZES))
    out, moved = (
        model(data.x[rows], pair_attr=pair_distances(data.x[rows], data.batch[rows]))
        for rows in (order.sort().values, order)
    )
    assert_close(moved, out[order])


@pytest.mark.parametrize(
    "options", [{}, {"gated": True, "norm": "pair", "ckpt_grad": True}], ids=str
)
def test_energies_are_invariant_and_forces_are_their_derivatives(options):
    model, data = build(pair_dim=1, level="graph", **options), random_batch([4, 1, 3])
    pos = torch.randn(8, 3, dtype=torch.float64, requires_grad=True)

    def energies(pos):
        return model(data.x, pair_attr=pair_distances(pos, data.batch))

    def forces(pos):
        return -torch.autograd.grad(energies(pos).sum(), pos, create_graph=True)[0]

    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64)).Q
    assert_close(energies(pos @ turn + 5), energies(pos))
    assert_close(forces(pos @ turn + 5), forces(pos) @ turn)
    assert forces(pos).abs().max() > 1e-3
    assert torch.autograd.gradcheck(energies, [pos])
    assert torch.autograd.gradcheck(forces, [pos])


def test_its_gradient_counts_towards_the_size_limit():
    model, pair_attr, x = build().requires_grad_(False), features([60]), torch.ones(60, 3)
    with set_limits(memory=model.estimate_cost(60).memory):
        model(x, pair_attr=pair_attr.detach())
        with pytest.raises(ValueError, match="set_limits"):
            model(x, pair_attr=pair_attr)


def test_a_batch_that_it_lacks_too_is_refused_and_one_that_it_has_is_taken():
    model, x, salt = build(pair_dim=1), torch.randn(4, 3), torch.tensor([[0, 2], [1, 3]])
    stated = pair_distances(x, torch.zeros(4, dtype=torch.long))
    for lacking in (
        GraphTensor.from_list(stated.to_list()),
        einsum("i->ij", GraphTensor.from_set(x[:, 0])),
    ):
        with pytest.raises(ValueError, match=r"^batch is left out"):
            model(x, salt, pair_attr=lacking)
    assert_close(model(x, salt, pair_attr=stated), model(x, salt, batch=None, pair_attr=stated))


@pytest.mark.parametrize("transform", [lambda f: f, torch.func.grad])
@pytest.mark.parametrize(("hops", "kept", "edges"), [(None, 3, 5), (3, 2, 5), (2, 2, 4), (1, 3, 4)])
def test_pairs_that_it_lacks_are_not_read_as_zero(hops, kept, edges, transform):
    path, model = torch.stack([torch.arange(5), torch.arange(1, 6)]), build(hops=hops, pair_dim=1)

    def total(x):
        distances = pair_distances(x, edge_index=path[:, :edges], hops=kept)
        return model(x, path, pair_attr=distances).sum()

    with pytest.raises(ValueError, match=f"^pair_attr is local, with hops={kept}.*to_dense"):
        transform(total)(torch.randn(6, 3))


def test_a_local_model_says_that_it_needs_edges():
    model, x = build(hops=2), torch.ones(3, 3)
    with pytest.warns(UserWarning, match="only the diagonal of pair_attr"):
        model(x, NO_EDGES, pair_attr=features([3]))
    model(x, NO_EDGES, pair_attr=features([1, 1, 1]))
    with pytest.raises(TypeError, match=r"^edge_index is None"):
        model(x, pair_attr=features([3]))


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({}, {"pair_attr": None}, "^pair_dim is 5"),
        ({}, {"pair_attr": torch.ones(3, 3, 5)}, "^pair_attr is a Tensor"),
        ({}, {"pair_attr": GraphTensor.from_set(torch.ones(3, 5))}, "^pair_attr has order 1"),
        ({"pair_dim": 4}, {}, "^pair_attr has 5 channels.*pair_dim=5"),
        ({"pair_dim": None}, {}, "^pair_attr has 5 channels.*pair_dim=5"),
        ({}, {"batch": torch.tensor([0, 0, 1])}, "pair_attr"),
        ({}, {"batch": torch.tensor([0, 0, 0]), "batch_size": 2}, "pair_attr"),
        ({}, {"pair_attr": features([1, 2]), "batch_size": 3}, "pair_attr"),
        ({}, {"x": torch.ones(4, 3)}, "pair_attr"),
        ({}, {"x": torch.ones(2, 3, 3)}, "pair_attr has no axis for signals"),
    ],
)
def test_bad_input_is_named(options, changes, message):
    given = {"x": torch.ones(3, 3), "edge_index": NO_EDGES, "pair_attr": features([3])}
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)(**given | changes)
