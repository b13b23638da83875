"""Local tensors give the dense result, masked to their support."""

import pickle
import random

import pytest
import torch
from helpers import (
    OperationLog,
    assert_same_values_and_gradients,
    call,
    forget_batches,
    random_graph,
)
from local_twins import distances, within
from torch.testing import assert_close
from torch_geometric.data import Batch
from torch_geometric.utils import grid

from pyg_univgnn import (
    GraphTensor,
    cat,
    edge_product,
    einsum,
    graph_norm,
    max_readout,
    set_limits,
    update_diagonal,
)
from pyg_univgnn import _kernels as backends
from pyg_univgnn._algebra.local import as_triangle
from pyg_univgnn._kernels import numba, reference
from pyg_univgnn._ops import support as support_op
from pyg_univgnn.nn import EquivariantLinear, KroneckerLayer, UniversalLayer


@pytest.fixture(params=["reference", "numba"])
def backend(request, monkeypatch):
    """In parts so small that every loop over them takes several turns."""
    if request.param == "reference":
        monkeypatch.setattr(backends, "FASTER", [])
    forget_batches(monkeypatch)
    monkeypatch.setattr(reference.support, "CANDIDATES", 7)
    monkeypatch.setattr(reference.local_product, "ENTRIES", 2000)
    monkeypatch.setattr(numba.support, "STEPS", 7)
    monkeypatch.setattr(numba.local_terms, "ENTRIES_PER_THREAD", 1)


def sparse_graph(n):
    return random_graph(n).edge_subgraph(torch.arange(n))


def local_batch(sizes, hops):
    graphs = [sparse_graph(n) for n in sizes]
    data = Batch.from_data_list(graphs)
    return call(GraphTensor.from_pyg, data, hops=hops), [within(g, hops) for g in graphs], data


def masked(tensors, masks):
    return [each * mask for each, mask in zip(tensors, masks, strict=True)]


def like(x, order, channels, dtype=torch.float64):
    """Random, and on the support of ``x``."""
    shaped = einsum(f"ij->{'ij'[:order]}", x)
    values = torch.randn(len(shaped.values), channels, dtype=dtype, requires_grad=True)
    return shaped.with_values(values)


def star(degree):
    return torch.stack([torch.zeros(degree).long(), 1 + torch.arange(degree)])


@pytest.mark.parametrize("hops", [1, 2, 3, 10**9])
@pytest.mark.parametrize("n", [0, 1, 2, 9, 30])
def test_the_support_is_the_pairs_within_reach(backend, n, hops):
    graph = sparse_graph(n)
    x = GraphTensor.from_pyg(graph.x, graph.edge_index, hops=hops)
    (index, distance), far = x.support(), distances(graph.edge_index, n)
    assert index.equal((far <= hops).nonzero().T)
    assert distance.equal(far[far <= hops].long())
    assert x._support.degree.equal((far == 1).sum(1))
    assert x.hops == hops


@pytest.mark.parametrize("hops", [1, 2])
def test_from_pyg_is_the_dense_tensor(backend, hops):
    x, _, data = local_batch([5, 0, 9, 1, 0], hops)
    dense = call(GraphTensor.from_pyg, data)
    assert_close(x.to_list(), dense.to_list())
    assert_close(x.to_padded(), dense.to_padded())
    assert_close(x.to_dense().values, dense.values)
    assert x.to_dense().hops is dense.hops is None


def random_equation(rng):
    letters = "ijklm"[: rng.randint(1, 5)]
    *inputs, output = (
        "".join(rng.choices(letters, k=rng.choice([0, 1, 2, 2, 2, 2])))
        for _ in range(rng.randint(2, 6))
    )
    return f"{','.join(inputs)}->{output}"


NAMED = [
    *("ik,kj->ij", "ki,kj->ij", "ik,jk->ij", "ki,jk->ji", "ij,jk,ki->i", "ij,jk,kl->il"),
    *("ik,il,kj,lj,kl->ij", "ij,jk,kl,li->", "ik,k,kj,ik->ij", "ij,kl->ik", "ij->kk", "ji->i"),
    *("ij,ij,jk->i", "ij,jk,kj->i", "ii,ij,jk->i", "ij,jk,ki->l"),
]


@pytest.mark.parametrize("seed", range(160))
def test_einsum_is_the_dense_one_masked(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    equation = NAMED[seed] if seed < len(NAMED) else random_equation(rng)
    inputs, output = equation.split("->")
    x, masks, _ = local_batch([7, 0, 1, 5, 0], rng.choice([1, 2]))
    channels, aggr = rng.choice([2, 16, 33]), rng.choice(["sum", "mean"])
    operands = [
        like(x, len(each), rng.choice([1, channels, channels]), torch.float32)
        for each in inputs.split(",")
    ]
    actual = einsum(equation, *operands, aggr=aggr).to_list()
    expected = einsum(equation, *(each.to_dense().to(torch.double) for each in operands), aggr=aggr)
    expected = masked(expected.to_list(), masks) if len(output) == 2 else expected.to_list()
    leaves = [each.values for each in operands]
    assert_same_values_and_gradients(actual, [each.float() for each in expected], leaves, 5e-4)


@pytest.mark.parametrize("seed", range(24))
def test_sums_over_triangles_in_any_spelling(backend, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    sides = ["".join(rng.sample(side, 2)) for side in rng.sample(["ij", "ik", "kj"], 3)]
    equation, channels = f"{','.join(sides)}->{rng.choice('ijk')}", rng.choice([1, 16, 33])
    x = local_batch([12, 0, 1, 5], rng.choice([1, 2]))[0]
    operands, threads = (
        [like(x, 2, channels, torch.float32) for _ in sides],
        torch.get_num_threads(),
    )
    assert as_triangle(equation)
    torch.set_num_threads(1 + seed % 4)
    try:
        actual = einsum(equation, *operands).values
        expected = einsum(equation, *(each.to_dense() for each in operands)).values
        assert_same_values_and_gradients([actual], [expected], [t.values for t in operands], 1e-4)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("equation", NAMED)
def test_second_derivatives(equation):
    x = local_batch([5, 3], 1)[0]
    operands = [like(x, len(each), 2) for each in equation.split("->")[0].split(",")]

    def function(*values):
        return einsum(equation, *map(GraphTensor.with_values, operands, values)).values

    assert torch.autograd.gradgradcheck(function, [t.values for t in operands], fast_mode=True)


def test_an_unsorted_batch_with_gaps(backend):
    batch, edge_index = torch.tensor([7, 2, 7, 2, 7, 7]), torch.tensor([[0, 2, 4, 1], [2, 4, 5, 3]])
    given = torch.randn(6, 2), edge_index, None, batch, 10
    x, dense = GraphTensor.from_pyg(*given, hops=3), GraphTensor.from_pyg(*given)
    for equation in ("ik,kj->ij", "ij,kl->", "ij,kk->l"):
        assert_close(*(einsum(equation, t, t, aggr="mean").to_list() for t in (x, dense)))


def test_poison_reaches_only_the_pairs_that_read_it(backend):
    x = GraphTensor.from_pyg(None, torch.tensor([[0, 1, 2], [1, 2, 3]]), hops=1)
    poisoned = x.with_values(x.values.index_fill(0, torch.tensor([-1]), torch.nan))
    bad = (poisoned @ poisoned).values.isnan().flatten()
    assert x.support()[0][:, bad].T.tolist() == [[2, 3], [3, 2], [3, 3]]


def test_arithmetic_and_reading():
    x, masks, data = local_batch([6, 0, 8], 2)
    a, b, scale = like(x, 2, 3), like(x, 2, 1), torch.randn(3).double()

    def formula(a, b):
        pairs = cat([(1 - a) * b / (2 + b * b) + scale, -a.detach()]).apply(torch.cos)
        return update_diagonal(pairs, torch.sin)

    actual, dense = formula(a, b), formula(a.to_dense(), b.to_dense())
    expected = masked(dense.to_list(), masks)
    assert_same_values_and_gradients(actual.to_list(), expected, [a.values, b.values])
    index = (data.batch[:, None] == data.batch).nonzero().T
    assert_close(formula(a, b).at(index), torch.cat([each.flatten(0, 1) for each in expected]))
    assert actual.at(index[:, :0]).shape == (0, 6)
    with pytest.raises(ValueError, match="one graph"):
        actual.at(torch.tensor([[0], [13]]))


def test_the_norm_is_over_the_stored_entries():
    x, masks, _ = local_batch([6, 0, 1, 8], 1)
    x, expected = like(x, 2, 3), []
    for dense, mask in zip(x.to_list(), masks, strict=True):
        if mask.any():
            variance, mean = torch.var_mean(dense[mask[..., 0]], 0, correction=0)
            dense = (dense - mean) / (variance + 0.1 * mask.sum() / len(mask)).sqrt()
        expected.append(dense * mask)
    actual = graph_norm(x, 0.1, summed=1).to_list()
    assert_same_values_and_gradients(actual, expected, [x.values], 1e-6)


def test_nodes_hand_their_support_on():
    x, _, data = local_batch([6, 8], 2)
    nodes, others = einsum("ii->i", x), GraphTensor.from_set(torch.ones(14), data.batch)
    for handed in (graph_norm(nodes), others * nodes, cat([others, nodes]), nodes.to(torch.half)):
        assert einsum("i->ij", handed).support()[0].equal(x.support()[0])
    assert (x @ others).hops == 2
    assert (x.to_dense() @ nodes).hops is einsum("i->ij", others).hops is None
    assert EquivariantLinear(6, 2, in_order=1).double()(nodes).hops is None


def test_separate_calls_copies_and_pytrees_are_on_the_same_pairs(monkeypatch):
    x, _, data = local_batch([6, 8], 2)
    forget_batches(monkeypatch)
    again, copy = call(GraphTensor.from_pyg, data, hops=2), pickle.loads(pickle.dumps(x))
    assert again._support is not x._support
    assert_close((x + again + copy).values, 3 * x.values)
    slopes = torch.func.grad(lambda t: einsum("ij,ij->", t, t).values.sum())(x)
    assert_close((slopes - 2 * x).values, torch.zeros_like(x.values))
    assert repr(slopes) == "GraphTensor(order=2, graphs=2, nodes=14, channels=6, hops=2)"


def test_equal_pairs_at_other_distances_are_refused():
    triangle = torch.tensor([[0, 1, 2], [1, 2, 0]])
    ring, path = (GraphTensor.from_pyg(None, e, hops=2) for e in (triangle, triangle[:, :2]))
    assert ring.support()[0].equal(path.support()[0])
    with pytest.raises(ValueError, match="different local pairs or distances"):
        edge_product(ring, path)


def test_what_cannot_work_says_so():
    x, _, data = local_batch([6, 8], 1)
    wider, dense = call(GraphTensor.from_pyg, data, hops=2), x.to_dense()
    refused = {
        "mix local and dense": [lambda: x + dense, lambda: dense @ x, lambda: cat([x, dense])],
        "different local pairs": [lambda: x * wider, lambda: x @ wider],
        "at most order 2": [lambda: einsum("ij,jk->ijk", x, x)],
        r"needs all pairs; pass x.to_dense": [
            lambda: max_readout(x, 0),
            lambda: EquivariantLinear(6, 2).double()(x),
            lambda: UniversalLayer(6, 2, 2).double()(x),
            lambda: KroneckerLayer(6, 2, 2).double()(x),
        ],
        "is dense": [dense.support],
        "hops is 0": [lambda: call(GraphTensor.from_pyg, data, hops=0)],
        r"expected \[\d+, channels\]": [lambda: x.with_values(dense.values)],
    }
    for message, calls in refused.items():
        for each in calls:
            with pytest.raises(ValueError, match=message):
                each()


def test_tables_are_built_once_a_batch(monkeypatch):
    builds, build = [], support_op._build
    monkeypatch.setattr(support_op, "_build", lambda *args: builds.append(args[2]) or build(*args))
    graph = sparse_graph(20)
    copies = [graph.edge_index.clone() for _ in range(4)]
    for hops, edge_index in zip((2, 3, 2, 3), copies, strict=True):
        GraphTensor.from_pyg(torch.randn(20, hops), edge_index, hops=hops)
    assert builds == [2, 3]
    graph.edge_index[0] = 0
    changed = GraphTensor.from_pyg(graph.x, graph.edge_index, hops=2)
    assert changed.support()[0].equal(within(graph, 2)[..., 0].nonzero().T)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_triples_times_channels_are_never_stored(dtype):
    x = like(GraphTensor.from_pyg(None, star(99), hops=2), 2, 128, dtype)
    with OperationLog() as log:
        (x @ x).values.sum().backward()
    assert log.largest <= 100**2 * 128


@pytest.mark.parametrize("faster", [[], backends.FASTER], ids=["reference", "numba"])
def test_a_hub_is_refused_before_its_pairs_are_stored(faster, monkeypatch):
    monkeypatch.setattr(backends, "FASTER", faster)
    message = r"at least 1e\+10 pairs .*degree of 100000.*lower hops.*NeighborLoader.*set_limits"
    with OperationLog() as log, pytest.raises(ValueError, match=message):
        GraphTensor.from_pyg(None, star(100_000), hops=2)
    assert log.largest < 10**6
    assert len(GraphTensor.from_pyg(None, star(100_000), hops=1).values) == 300_001


@pytest.mark.parametrize("faster", [[], backends.FASTER], ids=["reference", "numba"])
def test_too_many_hops_are_refused_before_all_are_counted(faster, monkeypatch):
    monkeypatch.setattr(backends, "FASTER", faster)
    with set_limits(memory=2e8), pytest.raises(ValueError, match=r"at least \S+e\+[67] pairs"):
        GraphTensor.from_pyg(None, torch.randint(30_000, (2, 90_000)), hops=20)


def test_the_limit_covers_the_product_and_a_dense_copy():
    x = GraphTensor.from_pyg(None, star(99), hops=2)
    with set_limits(work=1e6), pytest.raises(ValueError, match=r"einsum.* 1e\+4 pairs .* of 99"):
        x @ x
    mesh = GraphTensor.from_pyg(None, grid(300, 300)[0], hops=1)
    # This counts the closed walks of three steps. The grid is the Kronecker product of two paths
    # with self-loops, and each path has one such walk for a node and six for an edge.
    assert einsum("ij->", mesh @ mesh).values.item() == (300 + 6 * 299) ** 2
    with pytest.raises(ValueError, match="90000 nodes"):
        mesh.to_list()


def with_other_pairs(a):
    """Nodes that belong to no pairs, as they are the sum of those of two local tensors."""
    return einsum("ij->i", a) + einsum("ij->i", GraphTensor.from_pyg(None, star(3), hops=1))


def test_a_sum_over_a_large_graph_keeps_its_digits():
    x = GraphTensor.from_pyg(torch.full((300_000, 1), 0.1), star(1), hops=1)
    assert_close(einsum("ii->", x).values[0, 1], torch.tensor(30_000.0))


@pytest.mark.parametrize(
    "operation",
    [
        graph_norm,
        lambda a: einsum("ij->", a),
        lambda a: einsum("ij,kl->ij", a, a),
        lambda a: einsum("ij->i", a, aggr="mean"),
        GraphTensor.to_dense,
        GraphTensor.to_list,
        GraphTensor.to_padded,
        lambda a: a.sizes,
        lambda a: einsum("i->", with_other_pairs(a)),
        lambda a: graph_norm(pickle.loads(pickle.dumps(with_other_pairs(a)))),
        lambda a: EquivariantLinear(1, 1, in_order=1)(with_other_pairs(a)),
        lambda a: graph_norm(einsum("ij->i", a)),
        lambda a: EquivariantLinear(1, 1, in_order=1)(einsum("ij->i", a)),
    ],
)
def test_a_forgotten_batch_is_refused_only_where_it_matters(operation):
    edge_index = torch.tensor([[0, 2], [1, 3]])
    a = GraphTensor.from_pyg(None, edge_index, hops=2)
    einsum("ij->i", a @ a + a)
    for each in a @ a, pickle.loads(pickle.dumps(a)), a.to(torch.float32, copy=True):
        with pytest.raises(ValueError, match="batch is left out"):
            operation(each)
    for batch in None, torch.zeros(4).long():
        operation(GraphTensor.from_pyg(None, edge_index, batch=batch, hops=2))


def test_nodes_of_different_pairs_belong_to_neither():
    near, far = (einsum("ij->i", GraphTensor.from_pyg(None, star(3), hops=r)) for r in (1, 2))
    assert [each.hops for each in (near + far, far + near, far + far)] == [None, None, 2]
