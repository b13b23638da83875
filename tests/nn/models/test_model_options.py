"""What users of PyG's ``GIN`` expect of ``KroneckerGNN``, and its gated blocks and walks."""

import pytest
import torch
from deep_twins import ask_for, read_rows, twin_of
from helpers import (
    LiveBytes,
    assert_same_values_and_gradients,
    call,
    random_batch,
    random_graph,
    randomise,
)
from subjects import right_output, run
from torch.func import functional_call
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.nn import aggr

from benchmarks.estimates import prepare
from pyg_univgnn import _recompute as recompute
from pyg_univgnn import set_limits
from pyg_univgnn._kernels import memory
from pyg_univgnn.nn import KroneckerGNN

SIZES = 7, 0, 1, 4
SHAPES = [{}, {"hops": 2}, {"hops": 1, "node_channels": 0}, {"node_channels": 3}]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)


def build(layers=3, **options):
    return randomise(
        ask_for(KroneckerGNN, 3, 4, layers, 2, edge_dim=2, **{"act": "tanh"} | options)
    )


def assert_equals_twin(model):
    graphs = [random_graph(n) for n in SIZES]
    out = run(model, Batch.from_data_list(graphs))
    assert_same_values_and_gradients([out], [right_output(model, graphs)], list(model.parameters()))


@every_shape
@pytest.mark.parametrize(
    "options",
    [
        {"act": "relu"},
        {"gated": True},
        {"gated": True, "order": 4, "norm": "pair"},
        {"norm": "layer", "level": "graph"},
        {"pace": 0.5},
        {"walk_length": 1},
        {"walk_length": 5, "level": "edge"},
        {"level": "graph", "readout": "mean"},
        {"level": "graph", "readout": ["sum"]},
        {"level": "graph", "readout": aggr.MultiAggregation(["sum", "mean"])},
        {"level": "graph", "readout": ["sum", aggr.MaxAggregation()]},
    ],
    ids=str,
)
def test_equals_its_twin(options, shape):
    assert_equals_twin(build(**options, **shape))


@every_shape
@pytest.mark.parametrize("level", ["graph", "node", "edge", "pair"])
@pytest.mark.parametrize("jk", ["last", "cat", "max", "lstm"])
def test_jumping_knowledge_equals_its_twin(jk, level, shape):
    assert_equals_twin(build(jk=jk, level=level, **shape))


@pytest.mark.parametrize(
    "make",
    [
        lambda: "std",
        lambda: "softmax",
        lambda: aggr.Set2Set(8, 2),
        lambda: aggr.SortAggregation(k=3),
        lambda: aggr.AttentionalAggregation(torch.nn.Linear(8, 1), torch.nn.Linear(8, 5)),
        lambda: aggr.MultiAggregation(["min", "var"]),
        lambda: aggr.SetTransformerAggregation(8),
    ],
)
def test_any_aggregation_reads_each_graph_alone_in_any_order(make):
    model, data = build(level="graph", readout=make()), random_batch([5, 1, 3])
    order = torch.randperm(9)
    moved = {"x": data.x[order], "edge_index": order.argsort()[data.edge_index]}
    expected = torch.cat([call(model, graph) for graph in data.to_data_list()])
    assert_close(call(model, data, **moved, batch=data.batch[order]), expected)


@every_shape
@pytest.mark.parametrize("level", ["graph", "pair", "link"])
def test_states_are_those_of_each_layer(level, shape):
    model, data = build(level=level, **shape).eval(), random_batch([5, 1, 3])
    asked = {"edge_label_index": data.edge_index} if level == "link" else {}
    out, states = call(model, data, return_states=True, **asked)
    assert_close(out, call(model, data, **asked)) if level != "pair" else out.to_list()
    assert len(states) == 3
    twin = twin_of(model)
    for place, graph in enumerate(data.to_data_list()):
        mask = twin.mask(graph)
        twins = twin.states(graph)
        for state, (pairs, wide) in zip(states, twins, strict=True):
            nodes = torch.cat([read_rows(pairs, mask), wide], dim=1)
            assert_close(state.nodes[data.batch == place], nodes)
            assert_close(state.pairs.to_list()[place], pairs if mask is None else pairs * mask)


def test_a_head_on_a_state_trains_the_layers_before_it():
    model = build()
    call(model, random_batch([5]), return_states=True)[1][1].nodes.sum().backward()
    assert [block.lin_out.weight.grad is not None for block in model.blocks] == [True, True, False]


def test_the_estimate_admits_walks_that_reach_past_the_pairs():
    model, data = build(hops=1, walk_length=8), random_batch([60])
    with torch.no_grad(), set_limits(memory=model.estimate_cost(60, data.edge_index).memory):
        assert call(model, data).shape == (60, 2)


def test_states_count_towards_the_size_limit():
    model, data = KroneckerGNN(3, 16, 12, edge_dim=2), random_batch([60])
    with torch.no_grad(), set_limits(memory=model.estimate_cost(60, data.edge_index).memory):
        call(model, data)
        with pytest.raises(ValueError, match="set_limits"):
            call(model, data, return_states=True)


@every_shape
def test_recomputed_blocks_give_the_same_first_and_second_derivatives(shape):
    model, data, results = build(5, dropout=0.3, act="prelu", **shape), random_batch(SIZES), []
    others = {name: weight * 2 for name, weight in model.named_parameters()}
    given = data.x.requires_grad_(), data.edge_index, None, data.edge_attr, data.batch
    for model.ckpt_grad in False, True:
        torch.manual_seed(0)
        out = functional_call(model, others, given)
        (first,) = torch.autograd.grad(out.square().sum(), data.x, create_graph=True)
        results.append([out, first, *torch.autograd.grad(first.square().sum(), others.values())])
    assert_close(*results)


@pytest.mark.parametrize("options", [{}, {"hops": 2}, {"gated": True, "norm": "pair"}], ids=str)
def test_recomputing_eight_blocks_takes_a_third_of_the_memory(options, monkeypatch):
    monkeypatch.setattr(memory, "LARGE", float("inf"))  # NumPy's blocks would go uncounted.
    # On the local pairs of 80 nodes, the weights' own gradients would be as large as the states.
    peaks, sizes = [], [800 if "hops" in options else 80]
    for ckpt_grad in False, True:
        torch.manual_seed(0)
        step, _ = prepare(KroneckerGNN(8, 32, 8, ckpt_grad=ckpt_grad, **options), sizes, True, 2)
        with LiveBytes() as allocated:
            step()
        peaks.append(allocated.peak)
    assert peaks[1] < peaks[0] / 3


@pytest.mark.parametrize(("n", "is_on", "calls"), [(91, True, 4), (90, True, 0), (91, False, 0)])
def test_freed_memory_is_given_back_before_each_large_layer(n, is_on, calls, monkeypatch):
    monkeypatch.setattr(recompute, "_malloc_trim", (trims := []).append)
    model = KroneckerGNN(1, 32, 2, ckpt_grad=is_on)
    model(torch.ones(n, 1), torch.tensor([[0], [1]])).sum().backward()
    assert len(trims) == calls


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("jk", {"jk": "sum"}),
        ("jk", {"jk": "cat", "level": "link"}),
        ("level", {"readout": "mean"}),
        ("readout", {"readout": "none such", "level": "graph"}),
        ("readout", {"readout": "set2set", "level": "graph"}),
        ("readout", {"readout": [], "level": "graph"}),
        ("readout", {"readout": 3, "level": "graph"}),
        ("readout", {"readout": aggr.Set2Set(3, 2), "level": "graph"}),
        ("norm", {"norm": "batch"}),
        ("norm", {"norm": "graph", "hops": 2}),
        ("walk_length", {"walk_length": -1}),
        ("pace", {"pace": 0}),
        ("pair_dim", {"pair_dim": -2}),
    ],
)
def test_bad_options_are_named(name, options):
    with pytest.raises(ValueError, match=f"^{name} is"):
        build(**options)
