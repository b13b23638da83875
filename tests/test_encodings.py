"""Distances, walks and hop counts equal their definitions, dense or local."""

from functools import partial

import pytest
import torch
from deep_twins import walks
from helpers import Observer, assert_same_values_and_gradients, random_batch
from local_twins import distances, within
from torch.testing import assert_close

from pyg_univgnn import (
    GraphTensor,
    einsum,
    hop_counts,
    pair_distances,
    set_backend,
    walk_probabilities,
)
from pyg_univgnn.nn import using_batch

SIZES = [9, 0, 1, 4]


def adjacency(data, hops=None):
    given = None, data.edge_index, None, data.batch, data.num_graphs
    return GraphTensor.from_pyg(*given, edge_weight=data.edge_weight, hops=hops)


def kept(graph, hops):
    return 1 if hops is None else within(graph, hops)


@pytest.mark.parametrize("hops", [None, 1, 2])
def test_distances_and_their_gradients(hops):
    data = random_batch(SIZES)
    pos, local = data.x.requires_grad_(), {"edge_index": data.edge_index, "hops": hops}
    actual = pair_distances(pos, data.batch, **(local if hops else {}))
    parts = zip(pos.split(SIZES), data.to_data_list(), strict=True)
    expected = [(p[:, None] - p).norm(dim=2, keepdim=True) * kept(g, hops) for p, g in parts]
    assert actual.hops == hops
    assert_same_values_and_gradients(actual.to_list(), expected, [pos])


def test_distances_have_second_derivatives_and_none_is_nan_where_points_coincide():
    pos = torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda pos: pair_distances(pos, None).values, [pos])
    (first,) = torch.autograd.grad(
        pair_distances(pos[[0, 0, 1]], None).values.sum(), pos, create_graph=True
    )
    assert torch.autograd.grad(first.square().sum(), pos)[0].isfinite().all()


def test_distances_far_from_the_origin_in_half_precision_and_of_nan():
    far = torch.tensor([[1e4, 0], [1e4, 0.5]])
    assert pair_distances(far, None).values.flatten().tolist() == [0, 0.5, 0.5, 0]
    assert pair_distances(torch.tensor([0, 1000.0]).half(), None).values.max() == 1000
    assert pair_distances(torch.tensor([0, torch.nan]), None).values.isnan().sum() == 3


@pytest.mark.parametrize(
    ("steps", "hops"), [(1, None), (2, 1), (3, 2), (4, 2), (5, 3), (6, 3), (7, None), (19, None)]
)
def test_walks_are_powers_of_the_transition_matrix(steps, hops):
    data = random_batch([30, *SIZES])
    data.edge_weight.requires_grad_()
    expected = [walks(graph, steps) * kept(graph, hops) for graph in data.to_data_list()]
    actual = walk_probabilities(adjacency(data, hops), steps).to_list()
    joined = ([torch.cat([each.flatten() for each in side])] for side in (actual, expected))
    assert_same_values_and_gradients(*joined, [data.edge_weight])


@pytest.mark.parametrize("small", [1e-5, 1e-9, 1e-11])
def test_the_weight_of_a_nodes_only_edge_has_no_gradient_however_small(small):
    weight = torch.tensor([small, 1, 1, 1], requires_grad=True)
    path = GraphTensor.from_pyg(
        None, torch.tensor([[0, 1, 1, 2], [1, 0, 2, 1]]), edge_weight=weight
    )
    (walk_probabilities(path, 3).values * torch.randn(9, 3)).sum().backward()
    assert weight.grad[0].abs() < 1e-3 < weight.grad[1].abs()


@pytest.mark.parametrize("hops", [None, 2, 3])
@pytest.mark.parametrize("most", [1, 2, 5])
def test_hop_counts_are_shortest_paths(most, hops):
    data = random_batch([40, *SIZES])
    expected = [
        (distances(g.edge_index, g.num_nodes)[..., None] == torch.arange(most + 1)) * kept(g, hops)
        for g in data.to_data_list()
    ]
    assert_close(hop_counts(adjacency(data, hops), most).to_list(), expected, check_dtype=False)


def test_long_paths_among_many_neither_overflow_nor_vanish():
    layer = torch.arange(4 * 70) // 4
    edge_index = (layer[:, None] + 1 == layer).nonzero().T
    counts = hop_counts(GraphTensor.from_pyg(None, edge_index), 69).to_list()[0]
    assert counts[0, 4:].argmax(1).equal(layer[4:])
    assert counts.sum(2).eq(1).all()


def test_bad_arguments_are_named():
    data = random_batch([5])
    with pytest.raises(ValueError, match=r"^steps is 5.*hops=3"):
        walk_probabilities(adjacency(data, 2), 5)
    with pytest.raises(ValueError, match=r"^edge_index and hops"):
        pair_distances(data.x, hops=2)
    with pytest.raises(ValueError, match=r"^pos has shape"):
        pair_distances(data.x[None])
    for function, name in (walk_probabilities, "steps"), (hop_counts, "most"):
        with pytest.raises(ValueError, match=f"^{name} is 0"):
            function(adjacency(data), 0)
        with pytest.raises(ValueError, match=r"^adjacency has order 2 and 4 channels"):
            function(GraphTensor.from_pyg(data.x, data.edge_index), 2)
        with pytest.raises(TypeError, match="expected a GraphTensor"):
            function(data.edge_index, 2)


def test_dense_distances_need_batch_to_be_stated():
    data = random_batch([3, 4])
    with pytest.raises(ValueError, match=r"^batch is left out"):
        pair_distances(data.x)
    assert pair_distances(data.x, None).sizes.tolist() == [7]
    with using_batch(data.batch):
        assert pair_distances(data.x).sizes.tolist() == [3, 4]
    near = partial(pair_distances, data.x, edge_index=data.edge_index, hops=2)
    assert_close(near().values, near(batch=data.batch).values)


class Dtypes(Observer):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def observe(self, operation, args, kwargs, result):
        self.seen.add(getattr(result, "dtype", None))


@pytest.mark.parametrize("hops", [None, 2])
def test_single_precision_stays_so_since_mps_has_no_other(hops):
    data = random_batch([3, 4])
    weight = data.edge_weight.float().requires_grad_()
    with set_backend("torch"), Dtypes() as dtypes:
        a = GraphTensor.from_pyg(
            None, data.edge_index, None, data.batch, edge_weight=weight, hops=hops
        )
        walks = walk_probabilities(a, 3)
        einsum("ij,jk,kl,lm,mn->i", *[walks] * 5, aggr="mean").values.sum().backward()
    assert torch.float32 in dtypes.seen and torch.float64 not in dtypes.seen
