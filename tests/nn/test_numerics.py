"""Half precision, second derivatives and repeatable bits, on PyG's arguments."""

from copy import deepcopy
from functools import cache

import pytest
import torch
from helpers import assert_same_values_and_gradients, awake, random_batch, random_graph
from subjects import build, construct, every_kind, right_output, run
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import IGN, PPGN, KroneckerConv, KroneckerGNN, UniversalConv, UniversalGNN

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@halves
def test_parallel_edges_are_counted_in_single_precision(dtype):
    weight = torch.ones(4096, dtype=dtype)
    tensor = GraphTensor.from_pyg(None, torch.zeros(2, 4096, dtype=torch.long), edge_weight=weight)
    assert_close(tensor.values, torch.full((1, 1), 4096, dtype=dtype))


@cache
@torch.no_grad()
def around_a_hub(kind, n):
    """A module, a star and the exact output, which takes far longer than a test of it."""
    uncapped = {"max_degree": None} if kind.startswith("local") else {}
    module = awake(construct(kind, **uncapped)).double()
    star = torch.stack([torch.arange(n), torch.zeros(n, dtype=torch.long)])
    data = Data(torch.ones(n, 3).double(), torch.cat([star, star.flip(0)], dim=1))
    # A local product in float64 lists its tuples, and on a star is slower than the definition.
    is_local = kind.startswith("local")
    return module, data, right_output(module, [data]) if is_local else run(module, data)


@halves
@pytest.mark.parametrize("mode", ["autocast", "cast"])
@pytest.mark.parametrize(
    ("kind", "n"),
    [
        *[("conv-2", 600), ("conv-3", 70), ("graph", 70), ("deep-4-graph", 70)],
        *[("local-conv", 400), ("local-3-node", 400), ("local-4-graph", 30)],
    ],
)
def test_long_sums_keep_their_accuracy(kind, n, mode, dtype):
    """A bfloat16 sum of ones stops at 256, and a float16 sum at 2048."""
    module, data, expected = around_a_hub(kind, n)
    module = deepcopy(module)
    with torch.autocast("cpu", dtype, enabled=mode == "autocast"):
        out = run(module.to(dtype if mode == "cast" else torch.float32), data)
    assert out.dtype == dtype
    assert (out - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("mode", ["autocast", "cast"])
@pytest.mark.parametrize(("order", "n"), [(2, 400), (3, 60)])
@pytest.mark.parametrize("level", ["graph", "node", "edge"])
def test_sums_past_the_range_of_float16_give_an_output_within_it(level, order, n, mode):
    model = UniversalGNN(1, 4, 2, order=order, level=level, aggr="sum").requires_grad_(False)
    model.layer.project[str(order)].weight.mul_(1e-3)
    data = Data(torch.ones(n, 1), torch.stack([torch.arange(n), torch.arange(n).roll(1)]))
    expected = run(model.half().double(), data)
    with torch.autocast("cpu", torch.float16, enabled=mode == "autocast"):
        out = run(model.half() if mode == "cast" else model.float(), data)
    assert out.dtype == torch.float16
    assert (out - expected).norm() < 0.01 * expected.norm()


@every_kind
def test_a_gradient_penalty_trains_the_weights(kind):
    module, graph = build(kind, edge_dim=2), random_graph(4)
    inputs = [graph[name].requires_grad_() for name in ("x", "edge_attr", "edge_weight")]
    actual, expected = (
        torch.autograd.grad(out.square().sum(), inputs, create_graph=True)
        for out in (run(module, graph), right_output(module, [graph]))
    )
    assert_same_values_and_gradients(actual, expected, [*inputs, *module.parameters()])


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: UniversalConv(3, 16, edge_dim=2),
        lambda: UniversalConv(3, 16, order=3, edge_dim=2),
        lambda: UniversalGNN(3, 16, 2, order=3, level="edge", edge_dim=2),
        lambda: UniversalGNN(3, 4, 2, order=3, level="graph", edge_dim=2, aggr="max"),
        lambda: KroneckerGNN(3, 16, 2, 2, order=4, level="graph", edge_dim=2),
        lambda: KroneckerGNN(3, 16, 2, 2, hops=2, level="graph", edge_dim=2),
        lambda: awake(KroneckerConv(3, 16, edge_dim=2)),
        lambda: IGN(3, 4, 2, 2, edge_dim=2),
        lambda: PPGN(3, 16, 2, 2, edge_dim=2),
    ],
)
def test_deterministic_mode_gives_the_same_bits(make, deterministic):
    module, data = make(), random_batch([70, 0, 9, 30])

    def step():
        out = run(module, data)
        return [out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))]

    first = step()
    run(module, random_batch([2]))  # The index tables are built again.
    # This mode fills new memory with NaN, which equals nothing.
    assert all(map(torch.equal, first, step()))
