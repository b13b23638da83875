"""Weights of pairs, which fade a neighbour out with its distance."""

from math import inf

import pytest
import torch
from deep_twins import ask_for
from helpers import assert_same_values_and_gradients, call, random_batch, random_dense, randomise
from subjects import right_output, run
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, pair_distances
from pyg_univgnn.nn import KroneckerGNN

SIZES = [7, 0, 1, 4, 0]


def build(**options):
    return randomise(
        ask_for(KroneckerGNN, 3, 4, 2, 2, **{"norm": "layer", "act": "tanh"} | options)
    )


def ones(*shape):
    return GraphTensor.from_list([torch.ones(shape)])


@pytest.mark.parametrize("kept", [None, 1])
@pytest.mark.parametrize(
    "options",
    [
        {"level": "graph", "gated": True},
        {"level": "pair", "order": 4},
        {"node_channels": 3, "ckpt_grad": True},
        {"hops": 2, "level": "graph", "jk": "cat"},
        {"hops": 2, "product": "edges", "node_channels": 0},
        {"hops": 1, "order": 4, "gated": True},
    ],
    ids=str,
)
def test_equals_its_twin(options, kept):
    model, data = build(edge_dim=2, **options), random_batch(SIZES)
    pairs = GraphTensor.from_pyg(None, data.edge_index, None, data.batch, len(SIZES), hops=kept)
    values = torch.randn(len(pairs.values), 1, dtype=torch.float64, requires_grad=True)
    weight, graphs = pairs.with_values(values), data.to_data_list()
    for graph, dense in zip(graphs, weight.to_list(), strict=True):
        graph.pair_weight = dense
    if kept and kept < (model.hops or inf):
        with pytest.raises(ValueError, match=f"^pair_weight is local, with hops={kept}"):
            run(model, data, pair_weight=weight)
        weight = weight.to_dense()
    out, inputs = run(model, data, pair_weight=weight), [values, *model.parameters()]
    assert_same_values_and_gradients([out], [right_output(model, graphs)], inputs)


def test_weights_of_one_are_no_weights():
    model, data = build(edge_dim=2), random_batch([5])
    assert_close(call(model, data, pair_weight=ones(5, 5, 1)), call(model, data))


def test_weights_on_the_edges_alone_are_warned_of():
    edge_index = torch.tensor([[0, 1], [1, 0]])
    weight = GraphTensor.from_sparse(edge_index, torch.ones(2), torch.zeros(2, dtype=torch.long))
    with pytest.warns(UserWarning, match="0 on the whole diagonal"):
        build()(torch.ones(2, 3), edge_index, pair_weight=weight)


@pytest.mark.parametrize("options", [{}, {"order": 4}, {"node_channels": 3}], ids=str)
def test_parts_with_no_weight_or_edge_between_them_do_not_see_each_other(options):
    model, x = build(pair_dim=2, **options), torch.randn(7, 3, dtype=torch.float64)
    (attr,), (weight,) = (random_dense([7], 2, channels) for channels in (2, 1))
    is_first = torch.arange(7) < 4
    weight = weight * (is_first[:, None] == is_first)[..., None]

    def of_first(n):
        pairs = [GraphTensor.from_list([each[:n, :n]]) for each in (attr, weight)]
        return model(x[:n], pair_attr=pairs[0], pair_weight=pairs[1])

    assert_close(of_first(7)[:4], of_first(4))


@pytest.mark.parametrize("order", [3, 4])
def test_with_weights_that_end_at_a_cutoff_one_hop_has_no_jump_there(order):
    model = build(pair_dim=1, hops=1, node_channels=0, level="graph", order=order)
    x, near = torch.randn(4, 3, dtype=torch.float64), torch.rand(3, 3, dtype=torch.float64) / 2

    def energy_and_forces(distance, fade):
        pos = torch.cat([near, near[:1] + torch.eye(3)[:1] * distance]).requires_grad_()
        edge_index = (torch.cdist(pos, pos) < 2).fill_diagonal_(False).nonzero().T
        lengths = pair_distances(pos, edge_index=edge_index, hops=1)
        energy = model(x, edge_index, pair_attr=lengths, pair_weight=lengths.apply(fade))
        return torch.cat([energy.flatten(), torch.autograd.grad(energy.sum(), pos)[0].flatten()])

    def jump(fade):
        return (energy_and_forces(2 - 1e-6, fade) - energy_and_forces(2 + 1e-6, fade)).abs().max()

    assert (
        jump(lambda r: (r.clamp(max=2) * torch.pi / 4).cos().square())
        < 1e-3
        < jump(torch.ones_like) / 10
    )


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"norm": "pair"}, {}, "^pair_weight needs norm='layer'"),
        ({"level": "link"}, {"edge_label_index": torch.tensor([[0], [2]])}, "no pair_weight"),
        ({}, {"pair_weight": torch.ones(3, 3)}, "^pair_weight is a Tensor"),
        ({}, {"pair_weight": ones(3, 1)}, "^pair_weight has order 1"),
        ({}, {"pair_weight": ones(3, 3, 4)}, "^pair_weight has 4 channels"),
        ({}, {"pair_weight": ones(4, 4, 1)}, "the nodes and pair_weight"),
        (
            {},
            {"pair_weight": GraphTensor.from_list([torch.ones(1, 1, 1)] * 3)},
            "the nodes and pair_weight",
        ),
        ({}, {"x": torch.ones(2, 3, 3)}, "pair_weight has no axis for signals"),
    ],
)
def test_bad_input_is_named(options, changes, message):
    given = {"x": torch.ones(3, 3), "edge_index": torch.tensor([[0, 1], [1, 2]])}
    with pytest.raises((TypeError, ValueError), match=message):
        build(**options)(**given | {"pair_weight": ones(3, 3, 1)} | changes)
