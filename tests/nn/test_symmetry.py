"""Seeded property tests: equivariance, and independence from batch-mates."""

from functools import partial

import pytest
import torch
from helpers import call, random_batch, random_dense, random_graph, randomise
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import (
    EquivariantLinear,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

SEEDS = range(12)
LEVELS = ["graph", "node", "edge", "pair"]


def draw(low, high, count=()):
    return torch.randint(low, high + 1, count).tolist()


def random_layer(kind):
    in_order, out_order = draw(1, 3), draw(0, 3)
    aggr, basis = [("mean", "diagram"), ("sum", "diagram"), ("sum", "orbit")][draw(0, 2)]
    if kind == "kronecker":
        options = {"orders": draw(0, 2, (draw(1, 2),)), "out_order": out_order, "aggr": aggr}
        return randomise(KroneckerLayer(2, 3, 2, in_order=in_order, **options))
    build = partial(EquivariantLinear, 2, 3)
    if kind == "universal":
        build = partial(UniversalLayer, 2, 3, 2, order=draw(1, 4))
    return randomise(build(in_order=in_order, out_order=out_order, aggr=aggr, basis=basis))


def random_module(level):
    if level == "conv":
        return randomise(UniversalConv(3, 4, order=draw(1, 4), edge_dim=2))
    return randomise(UniversalGNN(3, 4, 2, order=draw(1, 4), level=level, edge_dim=2))


def relabel(dense, permutation):
    for axis in range(dense.dim() - 1):
        dense = dense.index_select(axis, permutation)
    return dense


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["linear", "universal", "kronecker"])
def test_layers_are_equivariant(kind, seed):
    torch.manual_seed(seed)
    layer, sizes = random_layer(kind), draw(0, 7, (4,))
    tensors = random_dense(sizes, layer.in_order, 2)
    permutations = [torch.randperm(n) for n in sizes]
    assert_close(
        layer(GraphTensor.from_list(list(map(relabel, tensors, permutations)))).to_list(),
        list(map(relabel, layer(GraphTensor.from_list(tensors)).to_list(), permutations)),
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("kind", ["linear", "universal", "kronecker"])
def test_layers_ignore_batch_mates(kind, seed):
    torch.manual_seed(seed)
    layer = random_layer(kind)
    tensors = random_dense(draw(0, 7, (4,)), layer.in_order, 2)
    poisoned = [torch.full_like(tensor, torch.nan) for tensor in tensors]
    assert_close(
        layer(GraphTensor.from_list(poisoned + tensors)).to_list()[4:],
        [layer(GraphTensor.from_list([tensor])).to_list()[0] for tensor in tensors],
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("level", ["conv", *LEVELS])
def test_modules_follow_a_relabelling_of_nodes_and_edges(level, seed):
    torch.manual_seed(seed)
    module, data = random_module(level), random_batch(draw(0, 7, (4,)))
    # Across the whole batch, which leaves `batch` unsorted.
    nodes, edges = torch.randperm(data.num_nodes), torch.randperm(data.num_edges)
    new_ids = nodes.argsort()
    before = call(module, data)
    after = call(
        module,
        data,
        x=data.x[nodes],
        batch=data.batch[nodes],
        edge_index=new_ids[data.edge_index[:, edges]],
        edge_attr=data.edge_attr[edges],
        edge_weight=data.edge_weight[edges],
    )
    if level == "pair":
        pairs = (data.batch[:, None] == data.batch).nonzero().t()
        assert_close(after.at(new_ids[pairs]), before.at(pairs))
    else:
        assert_close(after, before[{"graph": slice(None), "edge": edges}.get(level, nodes)])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("level", ["conv", *LEVELS])
def test_modules_ignore_batch_mates(level, seed):
    torch.manual_seed(seed)
    module, graphs = random_module(level), [random_graph(n) for n in draw(0, 7, (4,))]
    poisoned = graphs[0].clone().apply(lambda t: t * torch.nan, "x", "edge_weight")

    def rows(graphs):
        out = call(module, Batch.from_data_list(graphs))
        return torch.cat([t.flatten(0, 1) for t in out.to_list()]) if level == "pair" else out

    alone = torch.cat([rows([graph]) for graph in graphs])
    assert_close(rows([*graphs, poisoned])[: len(alone)], alone)
