"""Oversized input is priced and refused before anything is allocated for it."""

from contextlib import nullcontext
from functools import partial
from math import inf

import pytest
import torch
from helpers import OperationLog, random_batch, random_dense, random_graph
from subjects import build, construct, dense_kind, every_kind, rows, run
from torch.testing import assert_close
from torch_geometric.data import Batch

from pyg_univgnn import Cost, GraphTensor, set_limits
from pyg_univgnn._algebra.cost import format_bytes, format_count
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerConv,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

HUGE = 200_000


def path(n):
    return torch.stack([torch.arange(n - 1), torch.arange(1, n)])


def refusal(attempt, most_entries):
    with OperationLog() as log, pytest.raises(ValueError, match=r"set_limits\(") as error:
        attempt()
    assert log.largest <= most_entries
    return str(error.value)


@dense_kind
def test_a_huge_graph(kind):
    module, x, edge_index = construct(kind), torch.ones(HUGE, 3), path(HUGE)
    message = refusal(lambda: module(x, edge_index), 3 * HUGE)
    needed = module.estimate_cost(HUGE, edge_index)
    assert message.startswith(f"{module} on one graph of 200000 nodes needs about {needed}, ")
    for part in ("memory is 16 GB", "pass batch", "subgraphs", "set_limits(memory=..."):
        assert part in message


@pytest.mark.parametrize(
    "make", [lambda: UniversalConv(0, 1, 1, order=6), lambda: UniversalGNN(0, 1, 1, order=6)]
)
def test_an_order_too_high_for_the_graph(make):
    module = make()
    message = refusal(lambda: module(None, path(100), batch=torch.zeros(100).long()), 200)
    assert "100 nodes" in message
    assert "limit on work is 2e+11. You can lower the order" in message


def test_entries_of_a_high_order_count_for_more():
    assert UniversalGNN(1, 4, 1, order=6).estimate_cost(50).work > 2e11


@pytest.mark.parametrize("order", [9, 20, 10**12])
@pytest.mark.parametrize("make", [UniversalConv, UniversalGNN, UniversalLayer])
def test_an_order_too_high_for_any_graph(make, order):
    with pytest.raises(ValueError, match=rf"10 nodes needs 10\^{order} entries.*Lower the order"):
        make(1, 1, 1, order=order)


def test_weights_too_large_to_hold():
    assert "203 operators" in refusal(lambda: EquivariantLinear(10**5, 10**5, out_order=4), 0)


def test_parallel_edges_that_make_too_many_walks():
    conv, edge_index = UniversalConv(0, 1, order=5), torch.zeros(2, 10**5, dtype=torch.long)
    assert "limit on work" in refusal(lambda: conv(None, edge_index), edge_index.numel())


def nodes(*sizes):
    return GraphTensor.from_list([torch.ones(n, 1) for n in sizes])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: GraphTensor.from_pyg(None, path(HUGE)), "200000 nodes"),
        (lambda: GraphTensor.from_sparse(path(900).t(), torch.ones(2)), "order 899.*900 nodes"),
        (lambda: EquivariantLinear(1, 1, in_order=1)(nodes(HUGE, 5)), "200005 nodes in 2 graphs"),
        (lambda: UniversalLayer(1, 1, 1, in_order=1, order=3)(nodes(HUGE)), "200000 nodes"),
        (
            lambda: KroneckerLayer(1, 1, 1, in_order=1)(nodes(HUGE)),
            r"orders=\(2, 2\).*200000 nodes",
        ),
        (lambda: GraphTensor.from_hyperedges(None, path(HUGE)), "200000 nodes"),
        (lambda: nodes(HUGE, *[0] * 20_000).to_padded(), "to_list"),
        (lambda: UniversalConv(0, 1)(None, torch.tensor([[0], [10**12]])), "1000000000001 nodes"),
        (lambda: UniversalConv(0, 1)(None, torch.tensor([[0], [10**8]])), "nodes in edge_index"),
        (lambda: GraphTensor.from_pyg(None, path(2), None, torch.full((2,), 10**12)), "from 0"),
        (
            lambda: GraphTensor.from_pyg(None, path(2), None, torch.zeros(2).long(), 10**12),
            "from 0",
        ),
    ],
)
def test_every_other_way_to_ask_for_too_much(attempt, message):
    with OperationLog() as log, pytest.raises(ValueError, match=message):
        attempt()
    assert log.largest <= 3 * HUGE


def test_a_second_derivative_is_priced_when_it_is_asked_for():
    model, x = UniversalGNN(1, 64, 1, order=3), torch.ones(40, 1, requires_grad=True)
    with set_limits(memory=model.estimate_cost(40).memory):
        out = model(x, path(40)).sum()
        torch.autograd.grad(out, x, retain_graph=True)
        with pytest.raises(ValueError, match=r"create_graph=True.*40 nodes"):
            torch.autograd.grad(out, x, create_graph=True)


@every_kind
@pytest.mark.parametrize("name", ["memory", "work"])
def test_the_estimate_is_exactly_what_meets_the_limit(kind, name):
    module, data = build(kind, edge_dim=2), random_batch([5, 0, 3])
    needed = getattr(module.estimate_cost(data.ptr.diff(), data.edge_index), name)
    with set_limits(**{name: needed}):
        out = run(module, data)
        with set_limits(**{name: needed - 1}), pytest.raises(ValueError, match="BudgetBatchSamp"):
            run(module, data)
    assert_close(out, run(module, data))


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("width", "depth"), [(1, 1), (16, 1), (20, 2), (64, 1), (64, 2)])
@pytest.mark.parametrize(
    "make",
    [
        IGN,
        PPGN,
        KroneckerGNN,
        partial(KroneckerGNN, ckpt_grad=True, level="pair"),
        partial(KroneckerGNN, order=4, state_order=3),
        partial(KroneckerGNN, hops=2, product="edges", walk_length=3),
        lambda in_channels, width, depth: KroneckerConv(in_channels, 1, pair_channels=width),
    ],
)
def test_no_part_of_a_model_needs_more_than_the_whole(make, width, depth, grad):
    model, x, edges = make(2, width, depth), torch.ones(20, 2, requires_grad=True), path(20)
    cost = model.estimate_cost(20, edges, grad=grad)
    with torch.set_grad_enabled(grad), set_limits(memory=cost.memory, work=cost.work):
        assert rows(model(x, edges)).isfinite().all()


def test_a_narrow_tensor_is_not_refused_for_tables_that_it_does_not_have():
    with set_limits(memory=3 * 4 * 1000**2):
        assert GraphTensor.from_pyg(None, path(1000)).values.shape == (1000**2, 1)


def test_a_plain_call_lasts():
    layer = EquivariantLinear(1, 1, in_order=1)
    with set_limits(work=inf):
        set_limits(work=layer.estimate_cost(3).work)
        layer(nodes(3))
        with pytest.raises(ValueError, match="4 nodes"):
            layer(nodes(4))
    layer(nodes(4))


@pytest.mark.parametrize("limit", [0, -1, torch.nan, "16 GB"])
def test_a_limit_is_a_positive_number(limit):
    with pytest.raises((TypeError, ValueError), match=r"^memory is"):
        set_limits(memory=limit)


@pytest.mark.parametrize(
    ("order", "width", "sizes"),
    [(2, 64, [2708]), (3, 32, [100] * 400), (3, 128, [620] + [40] * 127), (4, 64, [198])],
)
def test_the_default_limits_admit_real_use(order, width, sizes):
    cost = UniversalConv(width, width, order=order).estimate_cost(sizes)
    assert cost.memory < 16e9
    assert cost.work < 2e11


@every_kind
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, nullcontext])
def test_a_call_that_records_nothing_is_priced_without_a_backward_pass(kind, mode):
    module, data = build(kind, edge_dim=2), random_batch([15, 3])
    sizes, expected = (data.ptr.diff(), data.edge_index), run(module, data)
    needed = module.estimate_cost(*sizes, grad=False)
    with set_limits(memory=needed.memory):
        with pytest.raises(ValueError, match="set_limits"):
            run(module, data)
        module.requires_grad_(mode is not nullcontext)
        with mode():
            assert module.estimate_cost(*sizes) == needed
            assert_close(run(module, data), expected)
        for name in ("x", "edge_attr", "edge_weight"):
            with pytest.raises(ValueError, match="set_limits"):
                run(module, data, **{name: data[name].clone().requires_grad_()})


@pytest.mark.parametrize(
    "layer", [EquivariantLinear(2, 2), UniversalLayer(2, 4, 2, order=3), KroneckerLayer(2, 4, 2)]
)
def test_so_is_one_on_a_graph_tensor(layer):
    x = GraphTensor.from_list(random_dense([15], 2, 2, torch.float32))
    with set_limits(memory=layer.requires_grad_(False).estimate_cost(15).memory):
        with torch.no_grad():
            out = layer(x).values
        assert_close(layer(x.with_values(x.values.detach())).values, out)
        with pytest.raises(ValueError, match="set_limits"):
            layer(x)


@pytest.mark.parametrize("kind", ["conv-3", "graph", "deep-3-edge"])
def test_signals_are_priced_as_copies_of_the_graphs(kind):
    module, graphs = build(kind, edge_dim=2), [random_graph(n) for n in (0, 5, 0)]
    data, copies = Batch.from_data_list(graphs), Batch.from_data_list(3 * graphs)
    needed = module.estimate_cost(copies.ptr.diff(), copies.edge_index).memory
    with set_limits(memory=needed):
        run(module, data, x=data.x.expand(3, 5, 3))
    with set_limits(memory=needed - 1), pytest.raises(ValueError, match="15 nodes in 9 graphs"):
        run(module, data, x=data.x.expand(3, 5, 3))


def test_sizes_come_in_any_form_and_costs_add():
    conv = UniversalConv(2, 2)
    assert conv.estimate_cost(torch.tensor([3, 5])) == conv.estimate_cost(3) + conv.estimate_cost(
        [5]
    )
    assert sum(map(conv.estimate_cost, [3, 5])) == conv.estimate_cost([5, 3])
    assert conv.estimate_cost([]) == Cost()
    with pytest.raises(ValueError, match="sizes is -3"):
        conv.estimate_cost([-3])


def test_figures_are_short():
    assert [format_bytes(count) for count in (12, 999_999, 16e9)] == ["12 bytes", "1 MB", "16 GB"]
    assert format_count(1234 * 10**400) == "1.23e+403"


def test_a_model_whose_blocks_were_wrapped_or_removed_is_priced_as_it_stands():
    class Wrapped(torch.nn.Module):
        def __init__(self, block):
            super().__init__()
            self.block = block

        def forward(self, *arguments):
            return self.block(*arguments)

    deep, ign, x = KroneckerGNN(1, 4, 2), IGN(1, 4, 2), torch.ones(5, 1)
    cost, out = deep.estimate_cost(5), deep(x, path(5))
    deep.blocks[0] = Wrapped(deep.blocks[0])
    assert deep.estimate_cost(5) == cost
    assert_close(deep(x, path(5)), out)
    del ign.layers[1]
    assert ign.estimate_cost(5) == IGN(1, 4, 1).estimate_cost(5)
