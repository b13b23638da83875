"""The branch on pairs equals its dense twin, from Numba's kernel and from torch's operations."""

import weakref
from copy import deepcopy

import pytest
import torch
from deep_twins import Weights, activation
from helpers import assert_same_values_and_gradients, awake, random_graph
from path_twins import branch as twin
from torch.nn.utils import parametrizations
from torch.testing import assert_close
from torch_geometric.data import Batch, Data

from pyg_univgnn import set_backend
from pyg_univgnn._kernels.numba import branch as kernel
from pyg_univgnn.nn import GraphInput, PairBranch


def build(in_channels=3, out_channels=4, dtype=torch.float64, **options):
    return awake(PairBranch(in_channels, out_channels, edge_dim=2, **options)).to(dtype)


def leaves_of(branch, graph, names=("x", "edge_attr")):
    return [*(graph[name].requires_grad_() for name in names), *branch.parameters()]


def run(branch, graph, max_degree=None):
    given = {"edge_weight": graph.edge_weight, "hops": branch.hops, "max_degree": max_degree}
    dtype = branch.lin_paths.weight.dtype
    return branch(
        GraphInput.from_pyg(graph.x, graph.edge_index, graph.edge_attr, dtype=dtype, **given)
    )


def right(branch, graph, max_degree=None, act="relu"):
    weights = Weights({name: weight.double() for name, weight in branch.named_parameters()})
    return twin(weights, graph, branch.hops, max_degree, activation(act))


def assert_near(actual, expected, leaves, tolerance=1e-4):
    """In the values and in each gradient, to a share of the largest entry."""
    direction = torch.randn_like(expected)
    results = (
        [out, *torch.autograd.grad(out, leaves, direction.to(out), materialize_grads=True)]
        for out in (actual, expected)
    )
    for found, wanted in zip(*results, strict=True):
        scale = wanted.abs().max().item() if wanted.numel() else 0
        assert_close(found, wanted, rtol=0, atol=tolerance * scale, check_dtype=False)


@pytest.fixture
def kernel_calls(monkeypatch):
    calls = []

    def noting(name):
        function = getattr(kernel, name)
        return lambda *args: calls.append(name) or function(*args)

    for name in "run", "gradient":
        monkeypatch.setattr(kernel, name, noting(name))
    return calls


@pytest.mark.parametrize(("hops", "max_degree"), [(1, None), (2, None), (2, 3), (3, 4)])
@pytest.mark.parametrize("act", ["relu", "sigmoid"])
def test_torchs_operations_equal_the_twin(hops, max_degree, act):
    branch, graph = build(hops=hops, act=act, pair_channels=5), random_graph(12)
    leaves = leaves_of(branch, graph, ("x", "edge_attr", "edge_weight"))
    outputs = run(branch, graph, max_degree), right(branch, graph, max_degree, act)
    assert_same_values_and_gradients(outputs[:1], outputs[1:], leaves)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("in_channels", "out_channels", "nodes", "options"),
    [
        (3, 4, 12, {}),
        (0, 1, 12, {"hops": 1}),
        (16, 32, 12, {"hops": 3, "pair_channels": 32}),
        (48, 16, 12, {}),  # It narrows.
        (150, 160, 140, {}),  # The kernel splits sums this long.
        (3, 4, 1, {}),
        (3, 4, 0, {}),
    ],
    ids=str,
)
def test_float32_equals_the_twin(in_channels, out_channels, nodes, options, backend, kernel_calls):
    branch = build(in_channels, out_channels, torch.float32, **options)
    graph = random_graph(nodes, in_channels)
    leaves = leaves_of(branch, graph)
    with set_backend(backend):
        assert_near(run(branch, graph, 4), right(branch, graph, 4), leaves)
    assert kernel_calls == (["run", "gradient"] if backend == "auto" else [])


@pytest.mark.parametrize("threads", [1, 3, 8])
def test_threads_and_blocks_may_cut_anywhere(threads, monkeypatch, kernel_calls):
    """A hub's pairs span several blocks and shares, and some of its edges are parallel."""
    monkeypatch.setattr(kernel, "ENTRIES_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    spokes = torch.stack([torch.arange(300), torch.full((300,), 70)])
    edge_index = torch.cat([spokes, spokes[:, :9], torch.randint(300, (2, 400))], dim=1)
    x, edge_attr = (torch.randn(shape, dtype=torch.float64) for shape in [(300, 19), (709, 2)])
    graph = Data(x, edge_index, edge_attr, edge_weight=torch.ones(709, dtype=torch.float64))
    branch = build(19, 21, torch.float32, pair_channels=32)
    leaves = leaves_of(branch, graph)
    with set_backend("torch"):  # The dense twin would take a minute here.
        expected = run(branch, graph, 16)
    assert_near(run(branch, graph, 16), expected, leaves)
    assert kernel_calls == ["run", "gradient"]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("scale", [0, 1e-3, 0.1, 0.3, 1e4])
def test_features_of_any_size(scale, backend):
    branch, graph = build(dtype=torch.float32), random_graph(12)
    graph.x = graph.x * scale
    graph.x[::3] = 0
    leaves = leaves_of(branch, graph)
    with set_backend(backend):
        assert_near(run(branch, graph), right(branch, graph), leaves, 1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_an_untrained_branch_is_zero_and_can_learn(backend):
    branch, graph = PairBranch(3, 4, edge_dim=2), random_graph(12)
    graph.x[0] = 0
    with set_backend(backend):
        out = run(branch, graph)
        assert not out.any()
        assert_near(out, right(branch, graph), [branch.lin_out.weight])
        run(branch, graph).sum().backward()
    assert branch.lin_out.weight.grad.abs().max() > 0.1


def test_the_kernel_has_second_derivatives(kernel_calls):
    branch, graph = build(dtype=torch.float32), random_graph(8)
    leaves = leaves_of(branch, graph)
    actual, expected = (
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(out.sin().sum(), leaves, create_graph=True)]
        )
        for out in (run(branch, graph), right(branch, graph))
    )
    assert_near(actual, expected, leaves)
    assert kernel_calls[0] == "run"


@pytest.mark.parametrize("weight", [0.0, 1.0, -1.0, -0.5, 1e-20, -1e30])
@pytest.mark.parametrize("learns", [False, True])
def test_extreme_edge_weights(weight, learns):
    branch, graph = build(dtype=torch.float32), random_graph(8)
    graph.edge_weight = torch.full_like(graph.edge_weight, weight)
    leaves = leaves_of(branch, graph, ["edge_weight"] if learns else [])
    assert_close(out := run(branch, graph), right(branch, graph).float(), rtol=1e-4, atol=1e-4)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), leaves))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mode", ["autocast", "cast"])
@pytest.mark.parametrize("scale", [1, 100])
def test_half_precision_on_a_dense_graph(scale, mode, dtype):
    """The counts of paths, and the bound of the larger features, are past the range of float16."""
    branch, graph = build(dtype=dtype if mode == "cast" else torch.float32), random_graph(50)
    graph.edge_index = torch.ones(50, 50).nonzero().T
    graph.edge_weight, graph.edge_attr = torch.ones(2500).double(), torch.randn(2500, 2).double()
    graph.x = scale * graph.x
    with torch.autocast("cpu", dtype, enabled=mode == "autocast"):
        out = run(branch, graph)
    expected = right(branch, graph)
    assert (out - expected).norm() < 0.03 * expected.norm()
    gradients = torch.autograd.grad(out.mean(), list(branch.parameters()))
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["x", "edge_attr", "edge_weight"])
@pytest.mark.parametrize("value", [1e3, torch.nan, torch.inf])
def test_the_other_graphs_of_a_batch_do_not_move(value, name, dtype):
    branch, graphs = build(dtype=dtype), [random_graph(n) for n in (7, 30, 5)]
    graphs[1][name].fill_(value)
    out = run(branch, Batch.from_data_list(graphs), max_degree=4)
    alone = torch.cat([run(branch, graph, max_degree=4) for graph in graphs[::2]])
    assert_close(torch.cat([out[:7], out[-5:]]), alone)


@pytest.mark.parametrize("in_channels", [3, -1])
def test_it_takes_none_of_torchs_random_numbers_and_follows_their_seed(in_channels):
    def weights(seed):
        torch.manual_seed(seed)
        state, branch = torch.get_rng_state(), PairBranch(in_channels, 4, edge_dim=2)
        run(branch, graph).sum().backward()
        branch.reset_parameters()
        assert torch.get_rng_state().equal(state)
        return branch.lin_nodes.weight, branch.lin_paths.weight, branch.lin_edges.weight

    graph = random_graph(5)
    assert_close(weights(1), weights(1))
    assert not any(map(torch.allclose, weights(1), weights(2)))


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("lin_nodes.weight", (16, 9)),
        ("lin_nodes.weight", (32, 3)),
        ("lin_paths.weight", (16, 9)),
        ("lin_paths.weight", (32, 7)),
        ("lin_edges.weight", (16, 1)),
        ("lin_out.weight", (1, 4)),
    ],
    ids=str,
)
def test_a_weight_of_another_shape_never_reaches_the_kernel(name, shape, kernel_calls):
    branch = build(dtype=torch.float32)
    branch.get_parameter(name).data = torch.randn(shape)
    with pytest.raises((RuntimeError, ValueError)):
        run(branch, random_graph(8))
    assert not kernel_calls


def test_a_kept_loss_holds_no_features_after_the_backward_pass():
    branch, graph = build(dtype=torch.float32), random_graph(8)
    graph.x, graph.edge_attr = graph.x.float(), graph.edge_attr.float()
    features = [weakref.ref(graph[name].untyped_storage()) for name in ("x", "edge_attr")]
    (loss := run(branch, graph).sum()).backward()
    del graph.x, graph.edge_attr
    assert loss.grad_fn is not None and [each() is None for each in features] == [True, True]


def test_a_map_may_be_parametrised():
    branch, graph = build(dtype=torch.float32), random_graph(8)
    normed = deepcopy(branch)
    for layer in normed.children():
        if hasattr(layer, "weight"):
            parametrizations.weight_norm(layer)
    assert_close(out := run(normed, graph), run(branch, graph))
    assert all(grad.any() for grad in torch.autograd.grad(out.sum(), list(normed.parameters())))
