"""Graphs with no nodes, such as the gaps in ``batch`` make, cost only their rows of output."""

import pytest
import torch
from helpers import (
    OperationLog,
    apply,
    assert_same_values_and_gradients,
    random_batch,
    random_dense,
    randomise,
)
from subjects import build, every_kind, level_of, run
from torch.testing import assert_close

from pyg_univgnn import GraphTensor, set_limits
from pyg_univgnn.nn import EquivariantLinear, KroneckerLayer, UniversalLayer

IDS = torch.tensor([0, 7, 10**6])
LAYERS = {
    "linear": lambda **orders: EquivariantLinear(3, 2, **orders),
    "maxima": lambda **orders: EquivariantLinear(3, 2, aggr="max", **orders),
    "universal": lambda **orders: UniversalLayer(3, 4, 2, order=3, **orders),
    "kronecker": lambda **orders: KroneckerLayer(3, 4, 2, orders=(2, 1), **orders),
}


def with_gaps(rows):
    """From the rows of three graphs and an empty one, those of all the ids."""
    return rows[torch.full((10**6 + 1,), 3).index_put((IDS,), torch.arange(3))]


@every_kind
def test_modules_on_pygs_arguments(kind):
    module, data = build(kind, edge_dim=2), random_batch([4, 5, 3, 0])
    expected, is_graph = run(module, data), level_of(kind) == "graph"
    expected = with_gaps(expected) if is_graph else expected
    with OperationLog() as log:
        out = apply(
            module,
            **{name: data[name] for name in ("x", "edge_index", "edge_attr", "edge_weight")},
            batch=IDS[data.batch],
        )
    assert log.largest <= (expected.numel() if is_graph else 10**5)
    if level_of(kind) == "pair":
        out, expected = torch.cat([out.to_list()[i].flatten(0, 1) for i in IDS]), expected
    assert_same_values_and_gradients([out], [expected], list(module.parameters()), 1e-7)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("out_order", [0, 1, 2])
def test_layers_on_graph_tensors(name, out_order):
    layer, data = randomise(LAYERS[name](out_order=out_order)), random_batch([4, 5, 3], channels=2)
    expected = layer(GraphTensor.from_pyg(data.x, data.edge_index, None, data.batch, 4)).values
    expected = expected if out_order else with_gaps(expected)
    with OperationLog() as log:
        out = layer(GraphTensor.from_pyg(data.x, data.edge_index, None, IDS[data.batch]))
    assert log.largest <= max(expected.numel(), 10**5)
    assert_close(out.values, expected)
    assert_close(out.sizes, with_gaps(torch.tensor([4, 5, 3, 0])))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("out_order", [0, 2])
def test_empty_graphs_keep_their_own_values_at_order_0(name, out_order):
    layer, sizes = randomise(LAYERS[name](in_order=0, out_order=out_order)), [0, 2, 0, 0, 1]
    values = random_dense(sizes, 0, 3)
    alone = [layer(GraphTensor.from_list([v], [n])) for v, n in zip(values, sizes, strict=True)]
    together = layer(GraphTensor.from_list(values, sizes))
    assert_same_values_and_gradients(together.to_list(), [a.to_list()[0] for a in alone], values)


@pytest.mark.parametrize(
    "make",
    [
        lambda batch: GraphTensor.from_set(torch.ones(6), batch),
        lambda batch: GraphTensor.from_sparse(torch.tensor([[0], [1]]), torch.ones(1), batch),
        lambda batch: GraphTensor.from_hyperedges(None, torch.tensor([[0], [1]]), None, batch),
        lambda batch: GraphTensor.from_incidence(
            None, torch.tensor([[0, 1], [0, 0]]), None, batch, order=2
        ),
    ],
)
def test_every_way_to_build_a_tensor(make):
    with OperationLog() as log:
        x = make(IDS.repeat_interleave(2))
    assert log.largest < 100
    assert_close([x.to_list()[i] for i in IDS], make(torch.arange(6) // 2).to_list())
    assert f"graphs={10**6 + 1}," in repr(x)


@pytest.mark.parametrize("kind", ["graph", "deep-4-graph", "ign-graph", "ppgn-graph"])
def test_the_rows_of_output_are_priced_and_batch_is_named(kind):
    module, data = build(kind, 3, 100, edge_dim=2), random_batch([4, 5, 3])
    with set_limits(memory=5e8), OperationLog() as log:
        with pytest.raises(ValueError, match=r"1000001 graphs.*in batch from 0 without gaps"):
            run(module, data, batch=IDS[data.batch], batch_size=None)
        assert log.largest < 1000
