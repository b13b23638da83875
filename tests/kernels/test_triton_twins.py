"""Triton's kernels equal their definitions: on a CUDA device, or under ``TRITON_INTERPRET=1``."""

import random
from collections import Counter
from copy import deepcopy
from functools import partial
from itertools import combinations
from math import inf, nan

import numpy as np
import pytest
import torch
import twins
from deep_twins import ask_for
from device_cases import repair_interpreter
from helpers import Observer, random_dense, random_graph, randomise
from local_twins import within
from subjects import right_output, run
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from pyg_univgnn import GraphTensor, einsum, set_backend
from pyg_univgnn._algebra.contraction import plan_einsum
from pyg_univgnn._algebra.local import plan_local
from pyg_univgnn._algebra.plan import plan_hidden
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._kernels.triton import OLDEST, grid, hidden, local_product
from pyg_univgnn._kernels.triton import product as dense_product
from pyg_univgnn._ops.hidden import pool_hidden
from pyg_univgnn.nn import (
    PPGN,
    KroneckerConv,
    KroneckerGNN,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
)

triton = pytest.importorskip("triton", OLDEST)
DEVICE = torch.device("cpu" if triton.knobs.runtime.interpret else "cuda")
if DEVICE.type == "cuda" and not torch.cuda.is_available():
    pytest.skip("needs a CUDA device, or TRITON_INTERPRET=1", allow_module_level=True)

PRODUCTS = ["ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ij"]
RANKS = [(1, 1), (1, 2), (2, 0), (2, 1), (2, 2)]
acts = pytest.mark.parametrize("act", [torch.sigmoid, torch.relu], ids=["sigmoid", "relu"])


class Accesses:
    """What a device would punish: an address outside the arguments, or with several writers."""

    def __init__(self, monkeypatch):
        from triton.runtime.interpreter import InterpreterBuilder

        for name, mask, writes in (
            ("create_masked_load", 0, False),
            ("create_masked_store", 1, True),
        ):
            method = self.watched(getattr(InterpreterBuilder, name), mask, writes)
            monkeypatch.setattr(InterpreterBuilder, name, method)

    def watched(self, method, mask, writes):
        def watch(builder, pointers, *args):
            addresses = pointers.data[np.broadcast_to(args[mask].data != 0, pointers.data.shape)]
            (self.written if writes else self.read).append(addresses.ravel())
            return method(builder, pointers, *args)

        return watch

    def check(self, launch, tensors):
        self.read, self.written = [np.empty(0, np.uint64)], [np.empty(0, np.uint64)]
        with np.errstate(all="ignore"):  # A device does not warn of infinity or NaN.
            launch()
        read, written = np.concatenate(self.read), np.concatenate(self.written)
        assert len(np.unique(written)) == len(written)
        assert not np.isin(read, written).any()
        outside = np.union1d(read, written)
        for each in filter(torch.numel, tensors):
            last = sum((n - 1) * step for n, step in zip(each.shape, each.stride(), strict=True))
            end = each.data_ptr() + last * each.element_size()
            outside = outside[(outside < each.data_ptr()) | (outside > end)]
        assert not len(outside)


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """Counts them by kernel. An entry that a launch leaves out becomes NaN."""
    seen, accesses = Counter(), Accesses(monkeypatch) if DEVICE.type == "cpu" else None
    repair_interpreter(monkeypatch)

    def launch(name, tasks, channels, out, *args, **fixed):
        def start():
            grid.launch(name, tasks, channels, out.fill_(nan), *args, **fixed)

        seen.update([name])
        tensors = [out, *filter(torch.is_tensor, args)]
        assert {each.dtype for each in tensors if each.is_floating_point()} == {torch.float32}
        accesses.check(start, tensors) if accesses else start()

    for module in dense_product, local_product, hidden:
        monkeypatch.setattr(module, "launch", launch)
    with set_backend("triton"):
        yield seen


def eighths(*shape):
    """They add exactly, so both paths see the same side of ReLU's corner."""
    return torch.randint(-16, 17, shape).double() / 8


def assert_twins(actual, expected, inputs, tolerance=1e-5, spoil=lambda direction: direction):
    """In values and gradients, to a share of each tensor's largest entry."""
    directions, results = [spoil(eighths(*each.shape)) for each in expected], []
    for outputs, leaves in zip((actual, expected), inputs, strict=True):
        given = [direction.to(out) for direction, out in zip(directions, outputs, strict=True)]
        grads = torch.autograd.grad(outputs, leaves, given, materialize_grads=True)
        results.append([each.detach().cpu().double() for each in (*outputs, *grads)])
    for ours, right in zip(*results, strict=True):
        largest = max(right.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        assert_close(ours, right, rtol=0, atol=tolerance * max(largest, 1), equal_nan=True)


def sparse_graph(n):
    return random_graph(n).edge_subgraph(torch.arange(n))


def pairs_of(graphs, hops=None):
    data = Batch.from_data_list(graphs).to(DEVICE)
    options = {"batch": data.batch, "batch_size": len(graphs), "hops": hops}
    return GraphTensor.from_pyg(None, data.edge_index, **options)


def assert_einsum(equation, graphs, hops, widths, arrange=lambda values: values):
    pairs = pairs_of(graphs, hops)
    leaves = [torch.randn(len(pairs.values), c, device=DEVICE, requires_grad=True) for c in widths]
    actual = einsum(equation, *(pairs.with_values(arrange(each)) for each in leaves)).to_list()
    operands, expected = [pairs.with_values(each).to_list() for each in leaves], []
    for graph, *own in zip(graphs, *operands, strict=True):
        out = twins.einsum(equation, [each.cpu().double() for each in own], graph.num_nodes)
        expected.append(out * within(graph, hops) if hops and out.dim() == 3 else out)
    assert_twins(actual, expected, [leaves, leaves])


@pytest.mark.parametrize("equation", PRODUCTS)
@pytest.mark.parametrize("channels", [1, 32, 35])
def test_dense_product(channels, equation, launches):
    graphs = [sparse_graph(n) for n in (9, 0, 1, 8, 3, 3)]
    assert_einsum(equation, graphs, None, [channels] * 2)
    assert launches == {"product": 3}


@pytest.mark.parametrize("seed", range(8))
def test_local_product(seed, launches):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    graphs = [sparse_graph(n) for n in (rng.randint(5, 12), 0, 1, 3)]
    assert_einsum(PRODUCTS[seed % 4], graphs, 1 + seed // 4, [(1, 32, 35)[seed % 3]] * 2)
    assert launches == {"local_product": 3}


@pytest.mark.parametrize("hubs", [[0], [20], [3, 11]], ids=str)
def test_local_product_of_long_and_short_rows(hubs):
    edges = torch.cartesian_prod(torch.tensor(hubs), torch.arange(21)).T
    assert_einsum("ik,kj->ij", [Data(edge_index=edges, num_nodes=21)], 1, [2, 2])


def test_local_product_under_a_cap():
    spokes = torch.cartesian_prod(torch.tensor([0, 9]), torch.arange(12))
    edges = torch.cat([spokes, torch.arange(1, 12).unfold(0, 2, 1)]).T.to(DEVICE)
    pairs = GraphTensor.from_pyg(None, edges, batch=None, hops=2, max_degree=4)
    a = pairs.with_values(torch.randn(len(pairs.values), 2, device=DEVICE))
    (dense,) = a.to_list()
    expected = torch.einsum("ikc,kjc->ijc", dense, dense)[tuple(a.support()[0])]
    assert_close((a @ a).values, expected)


@pytest.mark.parametrize("seed", range(6))
def test_sums_over_triangles(seed, launches):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = ["".join(rng.sample(side, 2)) for side in rng.sample(["ij", "ik", "kj"], 3)]
    equation, graphs = f"{','.join(sides)}->{rng.choice('ijk')}", map(sparse_graph, (7, 0, 1))
    assert_einsum(equation, list(graphs), 1 + seed % 2, [(1, 5, 35)[seed % 3]] * 3)
    assert launches == {"local_product": 4}


@pytest.mark.parametrize("hops", [None, 2])
@pytest.mark.parametrize("widths", [(3, 3), (1, 3), (3, 1)], ids=str)
def test_factors_of_one_channel_or_with_channels_first(widths, hops):
    graphs = [sparse_graph(n) for n in (2, 5)]
    assert_einsum("ik,kj->ij", graphs, hops, widths, lambda x: x.T.contiguous().T)


@pytest.mark.parametrize("hops", [None, 1])
@pytest.mark.parametrize(("sizes", "channels"), [([0], 2), ([0, 0], 2), ([3], 0)], ids=str)
def test_products_of_nothing(sizes, channels, hops):
    assert_einsum("ik,kj->ij", list(map(sparse_graph, sizes)), hops, [channels] * 2)


@pytest.mark.parametrize("hops", [None, 1])
def test_more_programs_than_a_grid_holds(hops, monkeypatch):
    monkeypatch.setattr(grid, "MAX_PROGRAMS", 3)
    assert_einsum("ik,kj->ij", [sparse_graph(17 if hops is None else 5)], hops, [33, 33])


@pytest.mark.parametrize("hops", [None, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_factors_are_summed_in_single_precision(dtype, hops, launches):
    pairs = pairs_of([Data(edge_index=torch.ones(3, 3).nonzero().T, num_nodes=3)], hops)
    terms = torch.tensor([4096, 1, -4096], dtype=dtype, device=DEVICE).repeat(3).unsqueeze(1)
    out = einsum("ik,kj->ij", *map(pairs.with_values, (terms, torch.ones_like(terms)))).values
    assert_close(out, torch.ones_like(terms))
    assert launches.total() == 1


@pytest.mark.parametrize("value", [nan, inf])
def test_a_local_product_reads_only_its_own_terms(value):
    pairs = pairs_of([sparse_graph(9)], 1)
    a, b = torch.randn(2, len(pairs.values), 8, device=DEVICE)
    factors = [pairs.with_values(x.masked_fill(x > 1.5, value)) for x in (a, b)]
    with set_backend("torch"):
        expected = einsum("ik,kj->ij", *factors).values
    assert 0 < expected.isfinite().sum() < expected.numel()
    assert_close(einsum("ik,kj->ij", *factors).values, expected, equal_nan=True)


def hidden_twin(plan, out_order, n, pieces, act, aggr):
    """One graph's pooled forms of each rank, from its stored cube."""
    nodes, cube = torch.cartesian_prod(*[torch.arange(n)] * 3).T, 0
    forms = plan.broadcast.forms(plan.in_rank)
    for (pattern, kept), piece in zip(forms, pieces.chunk(len(forms), -1), strict=True):
        tied = torch.ones(n**3, 1, dtype=torch.bool)
        for a, b in combinations(range(3), 2):
            tied &= (nodes[a] == nodes[b]).unsqueeze(1) | (pattern[a] != pattern[b])
        cube = cube + piece[tuple(nodes[pattern.index(block)] for block in kept)].where(tied, 0)
    cube = act(cube).unflatten(0, (n, n, n))

    def pool(pattern, kept):
        inputs, output = ("".join("ijk"[block] for block in each) for each in (pattern, kept))
        count = max(n, 1) ** (len(set(pattern)) - len(kept)) if aggr == "mean" else 1
        rows = torch.einsum(f"{inputs}c->{output}c", cube) / count
        return rows.reshape(n ** len(kept), cube.size(-1))

    return [torch.cat([pool(*f) for f in plan.pool.forms(r)], 1) for r in range(out_order + 1)]


def assert_hidden(ranks, act, aggr, sizes, channels, spoil=(lambda x: x,) * 2):
    orders = ranks[0], 3, ranks[1]
    plan, packing = plan_hidden(*orders), Packing(torch.tensor(sizes), DEVICE)
    rows = [n**plan.in_rank for n in sizes]
    right = spoil[0](eighths(sum(rows), len(plan.broadcast.forms(plan.in_rank)) * channels))
    ours, right = right.to(DEVICE, torch.float32).requires_grad_(), right.requires_grad_()
    graphs = [
        hidden_twin(plan, ranks[1], n, each.unflatten(0, [n] * plan.in_rank), act, aggr)
        for n, each in zip(sizes, right.split(rows), strict=True)
    ]
    expected = [torch.cat(level) for level in zip(*graphs, strict=True)]
    actual = pool_hidden(orders, packing, act, ours, aggr)
    assert_twins(actual, expected, [[ours], [right]], spoil=spoil[1])


@acts
@pytest.mark.parametrize("ranks", RANKS, ids=str)
def test_hidden_tensor(ranks, act, launches):
    assert_hidden(
        ranks,
        act,
        "sum" if act is torch.relu else "mean",
        [0, 1, 5] if act is torch.relu else [2, 3],
        3,
    )
    assert launches == {"hidden": 2}


@pytest.mark.parametrize("seed", range(5))
def test_hidden_tensors_of_any_width_and_number_of_parts(seed, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    monkeypatch.setattr(hidden, "ENOUGH_PROGRAMS", (1, 1, 1, 1, 20)[seed])
    act, aggr = rng.choice([torch.relu, torch.sigmoid]), ("mean", "sum")[seed % 2]
    assert_hidden(RANKS[seed], act, aggr, [(6, 5, 4, 5, 9)[seed]], (33, 32, 35, 1, 2)[seed])


@acts
@pytest.mark.parametrize("where", [0, 1], ids=["input", "gradient"])
def test_non_finite_entries_reach_the_same_outputs(where, act):
    def spoil(x):
        for value in nan, inf, -inf:
            x[torch.rand(x.shape) < 0.005] = value
        return x

    assert_hidden((2, 2), act, "sum", [1, 3], 32, [spoil, lambda x: x][:: 1 - 2 * where])


def test_sigmoid_saturates():
    assert_hidden((2, 1), torch.sigmoid, "sum", [3], 32, (lambda x: x * 64, lambda x: x))


def test_hidden_tensor_of_empty_graphs():
    assert_hidden((2, 2), torch.relu, "mean", [0, 0], 2)


@pytest.mark.parametrize(("in_order", "out_order"), [(0, 1), *RANKS])
def test_whole_layers(in_order, out_order, launches):
    options = {"in_order": in_order, "order": 3, "out_order": out_order}
    options["aggr"] = "sum" if out_order == 1 else "mean"
    layer, sizes = randomise(UniversalLayer(2, 3, 2, **options)), [3, 1]
    dense = random_dense(sizes, in_order, 2)
    expected = [
        twins.universal_layer(layer, *x, torch.sigmoid) for x in zip(dense, sizes, strict=True)
    ]
    ours = deepcopy(layer).to(DEVICE, torch.float32)
    x = GraphTensor.from_list([each.to(DEVICE, torch.float32) for each in dense], sizes)
    leaves = [[*dense, *each.parameters()] for each in (ours, layer)]
    assert_twins(ours(x).to_list(), expected, leaves, 1e-4)
    assert launches == {"hidden": 2}


MODELS = {
    "node": (
        partial(ask_for, UniversalGNN, 3, 3, 2, order=3, level="node", act="sigmoid"),
        "hidden",
    ),
    "conv": (partial(ask_for, UniversalConv, 3, 2, 3, order=3, act="sigmoid"), "hidden"),
    "dense": (partial(ask_for, KroneckerGNN, 3, 4, 2, 2, act="sigmoid"), "product"),
    "ppgn": (partial(ask_for, PPGN, 3, 4, 2, 2), "product"),
    "local": (partial(ask_for, KroneckerGNN, 3, 4, 2, 2, hops=2, act="sigmoid"), "local_product"),
    "local-conv": (partial(ask_for, KroneckerConv, 3, 2, act="sigmoid"), "local_product"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_whole_models(kind, launches):
    build, kernel = MODELS[kind]
    model, graphs = randomise(build(edge_dim=2)), [sparse_graph(n) for n in (4, 0, 1)]
    ours, data = deepcopy(model).to(DEVICE, torch.float32), Batch.from_data_list(graphs).to(DEVICE)
    data.edge_weight.requires_grad_()  # Otherwise Numba counts the paths, on a CPU.
    leaves = [list(each.parameters()) for each in (ours, model)]
    assert_twins([run(ours, data)], [right_output(model, graphs)], leaves, 1e-4)
    assert set(launches) == {kernel}


@pytest.mark.parametrize("kind", ["node", "dense", "local", "local-conv"])
def test_autocast_reaches_no_kernel(kind, launches):
    model, data = MODELS[kind][0](edge_dim=2).to(DEVICE), sparse_graph(3).to(DEVICE)
    data.edge_weight.requires_grad_()  # As above.
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with set_backend("torch"):
            expected = run(model, data)
        actual = run(model, data)
    assert_twins([actual], [expected], [list(model.parameters())] * 2, 0.03)
    assert set(launches) == {MODELS[kind][1]}


@pytest.mark.parametrize("hops", [None, 1])
def test_second_derivatives(hops):
    pairs, results = pairs_of([sparse_graph(4)], hops), []
    values = torch.randn(len(pairs.values), 2, device=DEVICE, requires_grad=True)
    for x in pairs.with_values(values), pairs.with_values(values.double()):
        out = einsum("ij,ik,kj->i", x, x, x).values.sum()
        results.append(torch.autograd.grad(out, values, create_graph=True))
    assert_twins(*results, [[values]] * 2)


class Operations(Observer):
    """Counts them, and refuses those that make the host wait for a device."""

    WAITS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
    count = 0

    def observe(self, operation, args, kwargs, result):
        self.count += 1
        assert operation is not torch.ops.aten.lift_fresh.default
        assert "output_size" in kwargs or not self.WAITS & set(operation.tags), operation


@pytest.mark.parametrize("kernel", ["product", "local_product", "hidden"])
def test_the_hosts_work_does_not_depend_on_the_graphs(kernel, monkeypatch):
    """Even on a new batch, whose table of tiles is not yet built."""
    counts, seen = set(), []
    for module in dense_product, local_product, hidden:
        monkeypatch.setattr(module, "launch", lambda name, *_, **__: seen.append(name))
    for sizes in [6, 6], list(range(30)):
        pairs = pairs_of(list(map(sparse_graph, sizes)), 2 if kernel == "local_product" else None)
        values, layout = pairs.values.repeat(1, 6), Layout(torch.tensor(sizes), DEVICE)
        with Operations() as operations:
            if kernel == "product":
                dense_product.run(*plan_einsum("ik,kj->ij").steps, layout, [values] * 2)
            elif kernel == "local_product":
                local_product.run(*plan_local("ik,kj->ij"), pairs._support, [values] * 2)
            else:
                given = plan_hidden(2, 3, 2), layout, "relu", True, values[:0, :0], values
                hidden.gradient(*given, *hidden.run(*given))
        counts.add(operations.count)
    assert len(counts) == 1
    assert seen == [kernel] * (4 if kernel == "hidden" else 2)
