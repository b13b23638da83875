"""The torch kernels as a device runs them: padded size classes, and masked tuples."""

from collections import Counter
from functools import partial

import pytest
import torch
from helpers import (
    LiveBytes,
    assert_same_values_and_gradients,
    call,
    random_batch,
    random_dense,
    randomise,
)
from subjects import build, right_output, run
from torch.testing import assert_close

from benchmarks.estimates import prepare
from pyg_univgnn import GraphTensor, einsum, set_backend
from pyg_univgnn._algebra.cost import Census
from pyg_univgnn._kernels.reference import local_product, padding, tiles, walks
from pyg_univgnn.nn import KroneckerConv, KroneckerGNN, UniversalConv, UniversalLayer

KINDS = ["conv-3", "graph", "pair", "deep-4-graph", "local-conv", "local-4-graph"]


@pytest.fixture(autouse=True)
def as_device():
    with set_backend("torch"):
        yield


@pytest.mark.parametrize("seed", range(20))
def test_classes_cover_the_graphs_with_bounded_waste(seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(tiles, "DEVICE_TILE_ENTRIES", tile := 2 ** (8 + seed))
    sizes, order = (torch.rand(40) ** 4 * 60).long().tolist(), 2 + seed % 3
    groups = sorted(Counter(sizes).items())
    classes = padding.size_classes(Census(groups), order, 3, "cuda")
    assert [group for each in reversed(classes) for group in each.groups] == groups
    for each in classes:
        real = 3 * sum(count * n**order for n, count in each.groups)
        assert 0 <= 3 * each.count * each.n**order - real <= min(tile, tile / 16 + 8 * real)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("tile", [150, 2**25])
@pytest.mark.parametrize(
    "equation",
    ["ik,kj->ij", "ki,jk->ij", "ik,il,kj,lj,kl->ij", "ijk,kl->ijl", "ij,ik,il,jk,kl,lj->"],
)
def test_padded_products_equal_einsum(equation, tile, seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(tiles, "DEVICE_TILE_ENTRIES", tile)
    sizes, (inputs, output) = torch.randint(6, (6,)).tolist(), equation.split("->")
    dense = [random_dense(sizes, len(each), 2) for each in inputs.split(",")]
    with_channels = f"{inputs.replace(',', 'c,')}c->{output}c"
    assert_same_values_and_gradients(
        einsum(equation, *map(GraphTensor.from_list, dense)).to_list(),
        [torch.einsum(with_channels, *graph) for graph in zip(*dense, strict=True)],
        [tensor for each in dense for tensor in each],
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kept", [0, 2**21])
@pytest.mark.parametrize(
    "equation",
    [
        *("ik,kj->ij", "ki,jk->ji", "ik,kl,lj->ij", "ik,il,kj,lj,kl->ij", "ij,jk,kl,li->i"),
        *("ij,ik,il,jk,kl,lj->i", "ik,kl,lm,mj,km->ij"),
    ],
)
def test_masked_local_products_equal_einsum(equation, kept, seed, monkeypatch):
    torch.manual_seed(seed)
    monkeypatch.setattr(local_product, "KEPT", kept)
    monkeypatch.setattr(local_product, "DEVICE_ENTRIES", 20_000)
    pairs = call(GraphTensor.from_pyg, random_batch([7, 0, 1, 4]), hops=1)
    (inputs, output), count = equation.split("->"), len(pairs.values)
    values = [torch.randn(count, 2).double().requires_grad_() for _ in inputs.split(",")]
    operands = list(map(pairs.with_values, values))
    masks = pairs.with_values(torch.ones(count, 1)).to_list()
    expected = [
        torch.einsum(f"{inputs.replace(',', 'c,')}c->{output}c", *graph)
        * (mask if output[1:] else 1)
        for mask, *graph in zip(masks, *(each.to_list() for each in operands), strict=True)
    ]
    assert_same_values_and_gradients(einsum(equation, *operands).to_list(), expected, values)


@pytest.mark.parametrize("kind", KINDS)
def test_modules_equal_their_twins(kind):
    module, data = build(kind, edge_dim=2), random_batch([4, 1, 3, 4])
    expected = right_output(module, data.to_data_list())
    assert_same_values_and_gradients([run(module, data)], [expected], list(module.parameters()))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("kind", [*KINDS[:2], *KINDS[3:]])
def test_one_graph_never_reaches_another(kind, poison):
    module, data = build(kind, edge_dim=2), random_batch([4, 6, 2, 5])
    found = []
    for value in (0.0, poison):
        x = data.x.masked_fill((data.batch % 2 == 0).unsqueeze(1), value).requires_grad_()
        out = run(module, data, x=x)
        (grad,) = torch.autograd.grad(out.sum(), x)
        found.append(
            [out[data.batch % 2 == 1] if "conv" in kind else out[1::2], grad[data.batch % 2 == 1]]
        )
    assert not out.isfinite().all() or poison == torch.inf
    assert_close(*found)


@pytest.mark.parametrize("aggr", ["sum", "max", "min"])
@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_padding_is_never_pooled(aggr, out_order):
    layer = randomise(UniversalLayer(2, 3, 2, order=3, out_order=out_order, aggr=aggr, act="cos"))
    dense = random_dense([3, 0, 5, 1], 2, 2)
    alone = [layer(GraphTensor.from_list([each])).to_list()[0] for each in dense]
    assert_same_values_and_gradients(layer(GraphTensor.from_list(dense)).to_list(), alone, dense)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    ("make", "largest"),
    [
        (partial(UniversalLayer, 8, 16, 8, order=3, out_order=1), 24),
        (partial(UniversalLayer, 8, 8, 8, order=3, out_order=2, aggr="max"), 24),
        (partial(UniversalConv, 8, 16, order=3), 24),
        (partial(KroneckerGNN, 8, 16, 1), 60),
        (partial(KroneckerGNN, 8, 16, 2, order=4), 30),
        (partial(KroneckerGNN, 8, 16, 2, hops=2), 60),
        (partial(KroneckerGNN, 8, 16, 2, hops=1, order=4), 60),
        (partial(KroneckerGNN, 8, 16, 2, 1, hops=2, level="link"), 60),
        (partial(KroneckerConv, 8, 8), 60),
    ],
)
def test_the_estimate_covers_the_padding(make, largest, grad, monkeypatch):
    """A footprint leaves out scratch memory of a fixed size, so that is made small here."""
    monkeypatch.setattr(tiles, "DEVICE_TILE_ENTRIES", 2**13)
    monkeypatch.setattr(local_product, "DEVICE_ENTRIES", 2**13)
    monkeypatch.setattr(local_product, "KEPT", 0)
    monkeypatch.setattr(walks, "MIN_CHUNK", 1)
    step, estimate = prepare(make(), [largest, *range(2, largest // 2, 2)], grad, degree=2)
    with LiveBytes() as allocated:
        step()
    assert 0.8 <= estimate / allocated.peak <= 3
