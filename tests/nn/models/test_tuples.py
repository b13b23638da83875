"""A state on triples, or on longer tuples, equals its definition."""

from itertools import permutations

import pytest
import torch
from deep_twins import ask_for
from helpers import (
    LiveBytes,
    assert_same_values_and_gradients,
    packing_of,
    random_graph,
    randomise,
    shares_of,
)
from subjects import right_output, run
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_univgnn import GraphTensor, pair_distances
from pyg_univgnn._kernels.numba import product, shares
from pyg_univgnn._ops.contract import contract
from pyg_univgnn.nn import KroneckerBlock, KroneckerGNN

TRIPLES = {"order": 4, "state_order": 3}


@pytest.mark.parametrize(
    "options",
    [
        *({"level": level} for level in ("graph", "node", "edge", "pair")),
        {"norm": "pair", "walk_length": 2},
        {"norm": "layer", "gated": True, "jk": "cat"},
        {"ckpt_grad": True, "level": "graph"},
        {"order": 5, "state_order": 4},
    ],
    ids=str,
)
def test_equals_its_twin(options):
    model = randomise(
        ask_for(KroneckerGNN, 3, 4, 2, 2, edge_dim=2, act="tanh", **TRIPLES | options)
    )
    graphs = [random_graph(n) for n in (4, 0, 1, 3, 4, 2)]
    out = run(model, Batch.from_data_list(graphs))
    assert_same_values_and_gradients([out], [right_output(model, graphs)], list(model.parameters()))


@pytest.mark.parametrize("width", [16, 20])
def test_single_precision_equals_the_twin(width):
    model = ask_for(KroneckerGNN, 3, width, 2, 2, edge_dim=2, act="tanh", **TRIPLES)
    graphs, found = [random_graph(n) for n in (7, 0, 1, 4)], []
    for compute in (
        lambda: run(model, Batch.from_data_list(graphs)),
        lambda: right_output(model.double(), graphs),
    ):
        out = compute()
        found.append([out, *torch.autograd.grad(out.square().sum(), list(model.parameters()))])
    assert_close(*found, rtol=1e-3, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("threads", "channels"), [(1, 16), (5, 3), (2, 35)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_the_compiled_product_equals_its_twin(
    dtype, tolerance, threads, channels, seed, monkeypatch
):
    torch.manual_seed(seed)
    monkeypatch.setattr(shares, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    calls, packing = (
        shares_of(monkeypatch, product, "tetrahedra"),
        packing_of([0, 1, 2, 7, 13]),
    )
    faces = [
        "".join(list(permutations(each))[torch.randint(6, ())]) for each in ("ljk", "ilk", "ijl")
    ]
    factors = [
        torch.randn(packing.num_rows(3), channels, dtype=dtype, requires_grad=True) for _ in faces
    ]
    blocks = zip(*(packing.layout.blocks(each, 3) for each in factors), strict=True)
    equation = f"{','.join(f'g{each}c' for each in faces)}->gijkc"
    expected = torch.cat([torch.einsum(equation, *own).flatten(0, 3) for own in blocks])
    out = contract(f"{','.join(faces)}->ijk", packing, factors)
    assert_same_values_and_gradients([out], [expected], factors, tolerance)
    assert len(calls) == 4 * threads


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_product_of_no_channels_has_none(dtype):
    a = torch.ones(27, 0, dtype=dtype)
    assert_close(contract("ljk,ilk,ijl->ijk", packing_of([3]), [a, a, a]), a)


def test_memory_is_cubic():
    model, peaks = KroneckerGNN(3, 4, 2, edge_dim=2, **TRIPLES), []
    for n in 15, 30:
        with LiveBytes() as allocated:
            run(model, random_graph(n)).sum().backward()
        peaks.append(allocated.peak)
    assert peaks[1] < 9 * peaks[0]


def test_links_and_states_are_read_from_pairs():
    index = torch.tensor([[0, 1, 2], [1, 2, 3]])
    model = KroneckerGNN(0, 4, 2, 1, level="link", **TRIPLES).eval()
    out, states = model(None, index, edge_label_index=index.flip(0), return_states=True)
    assert (out.shape, states[0].pairs.order, states[1].nodes.shape) == ((3, 1), 2, (4, 8))


def test_the_block_takes_triples():
    block, x = KroneckerBlock(4, **TRIPLES), GraphTensor.from_list([torch.randn(3, 3, 3, 4)])
    assert block(x).order == 3
    with pytest.raises(ValueError, match="x has order 2, expected 3"):
        block(GraphTensor.from_list([torch.randn(3, 3, 4)]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 3}, r"order=state_order \+ 1"),
        ({"order": 2, "state_order": 1}, "state_order"),
        ({"hops": 2}, "only a state on pairs"),
        ({"node_channels": 8}, "only a state on pairs"),
    ],
    ids=str,
)
def test_refused_options(options, message):
    with pytest.raises(ValueError, match=message):
        KroneckerGNN(3, 4, 2, **TRIPLES | options)


def test_refused_input():
    model = KroneckerGNN(0, 16, 4, norm="layer", **TRIPLES)
    with pytest.raises(ValueError, match="pair_weight needs 2"):
        model(None, torch.tensor([[0], [1]]), pair_weight=pair_distances(torch.randn(2, 3), None))
    with pytest.raises(ValueError, match="limit on memory"):
        model(None, torch.tensor([[0], [1999]]), batch=torch.zeros(2000, dtype=torch.long))
