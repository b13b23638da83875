"""``torch.compile`` gives the eager result, and keeps its code when the sizes change."""

import gc
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import traced
from helpers import awake, random_batch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch_geometric.nn import DirGNNConv, global_add_pool
from torch_geometric.utils import to_torch_csr_tensor
from traced import MODULES, arguments, assert_same, every_module, needs_compiler, quiet

from pyg_univgnn import GraphTensor, einsum, pair_distances, set_limits
from pyg_univgnn.nn import (
    EquivariantLinear,
    KroneckerConv,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
    using_batch,
)

BATCHES = [[4, 6], [7, 3, 9], [5, 1, 8, 2], [11, 0, 3, 3, 6], [12, 13], [2, 2, 2, 9, 4, 5]]
TEN_BATCHES = [*BATCHES, [9], [1, 0, 0, 0, 5], [14, 2], [3] * 7]

pytestmark = [quiet, pytest.mark.slow]


class Convs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = UniversalConv(3, 4, order=3), UniversalConv(4, 2)

    def forward(self, x, edge_index, batch, batch_size):
        x = self.first(x, edge_index, batch=batch).tanh()
        return global_add_pool(self.second(x, edge_index, batch=batch), batch, batch_size)


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = EquivariantLinear(4, 5, aggr="max"), torch.nn.LayerNorm(5)
        self.layer = UniversalLayer(5, 4, 2, order=3, out_order=2)

    def forward(self, x, edge_index, batch, batch_size):
        pairs = self.linear(GraphTensor.from_pyg(x, edge_index, None, batch, batch_size))
        return self.layer(pairs.with_values(self.norm(pairs.values))).at(edge_index).tanh()


class Hypergraphs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = KroneckerLayer(4, 3, 2, in_order=1, orders=(2, 1), out_order=1)

    def forward(self, x, edge_index, batch, batch_size):
        marked = GraphTensor.from_hyperedges(x, edge_index[:1], None, batch, batch_size)
        return self.layer(marked).values.tanh()


class Directed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = DirGNNConv(UniversalConv(3, 2))

    def forward(self, x, edge_index, batch, batch_size):
        with using_batch(batch, batch_size):
            return self.conv(x, edge_index).tanh()


def model():
    return UniversalGNN(3, 4, 2, order=3, level="graph")


def deep_model():
    return KroneckerGNN(3, 16, 2, 2, order=4)


def step(module, data):
    out = module(data.x.float(), data.edge_index, batch=data.batch, batch_size=data.num_graphs)
    return [out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))]


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("build", [Convs, Layers, Hypergraphs, Directed, model, deep_model])
def test_new_sizes_are_not_compiled_again(build, dynamic):
    module, counter = build(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, backend=counter, dynamic=dynamic)
    # By default, torch takes sizes to be fixed until it has seen them change once.
    warm_up = 1 if dynamic else 2
    for place, sizes in enumerate(BATCHES):
        data = random_batch(sizes)
        with torch._dynamo.config.patch(error_on_recompile=place >= warm_up):
            assert_close(step(compiled, data), step(module, data))
    assert counter.op_count > 0 or (build in (model, deep_model) and needs_compiler.args[0])


@pytest.mark.skipif(not shutil.which("g++"), reason="torch needs a C++ compiler")
def test_the_default_compiler_gives_the_eager_result(monkeypatch):
    # Or torch builds and runs a program for each vector unit that the CPU says it has.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", True)
    module = Convs()
    compiled = torch.compile(module, dynamic=True, fullgraph=not needs_compiler.args[0])
    for sizes in BATCHES[:3]:
        data = random_batch(sizes)
        assert_close(step(compiled, data), step(module, data), rtol=1e-4, atol=1e-4)


@needs_compiler
@every_module
def test_one_graph_serves_ten_batches(name):
    module, counter = MODULES[name](), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(module, backend=counter, fullgraph=True, dynamic=True)
    for sizes in TEN_BATCHES:
        given = arguments(sizes)
        assert_same(traced.step(compiled, given), traced.step(module, given))
    assert counter.frame_count == 1
    assert "pyg_univgnn.admit" in counter.graphs[0].code


def whole(module):
    return torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)


@needs_compiler
def test_gradients_reach_the_weights_of_edges():
    module, given = MODULES["local"](), arguments([4, 6])
    weight = torch.rand(20, requires_grad=True)
    outputs = (each(**given, edge_weight=weight).sum() for each in (whole(module), module))
    assert_same(*(torch.autograd.grad(out, weight) for out in outputs))


@needs_compiler
def test_compiled_code_checks_each_batch():
    compiled, given = whole(MODULES["ppgn"]()), arguments([4, 6])
    compiled(**given)
    with set_limits(memory=1e4), pytest.raises(ValueError, match="PPGN on 10 nodes in 2 graphs"):
        compiled(**given)
    given["edge_index"][:, 0] = torch.tensor([0, 9])
    with pytest.raises(ValueError, match="expected nodes of one graph"):
        compiled(**given)


@needs_compiler
def test_using_batch_reaches_compiled_code_from_inside_and_outside():
    module, given = MODULES["gelu"](), arguments([4, 6, 3])
    expected, batch, compiled = module(**given), given.pop("batch"), whole(module)
    with using_batch(batch):
        assert_close(compiled(**given), expected)
    with pytest.raises(ValueError, match=r"^batch is left out"):
        compiled(**given)
    assert_close(compiled(**given, batch=None), module(**given, batch=torch.zeros_like(batch)))
    directed, data = Directed(), random_batch([5, 3, 4])
    assert_close(step(whole(directed), data), step(directed, data))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_block_outlasts_a_cut_in_the_graph_also_in_a_checkpoint(reentrant):
    conv, batch = UniversalConv(3, 3), torch.tensor([0, 0, 1, 1])
    x, edge_index = torch.randn(4, 3, requires_grad=True), torch.tensor([[0, 2], [1, 3]])

    @torch.compile(backend="aot_eager")
    def function(x):
        with using_batch(batch):
            torch._dynamo.graph_break()
            return conv(x, edge_index.clone())

    checkpoint(function, x, use_reentrant=reentrant).square().sum().backward()
    expected = torch.autograd.grad(conv(x, edge_index, batch=batch).square().sum(), x)
    assert_close([x.grad], list(expected))


@needs_compiler
@pytest.mark.parametrize("compiles_checkpoint", [False, True])
def test_compiled_code_is_recomputed_with_the_batch_of_its_first_run(compiles_checkpoint):
    conv, batch = UniversalConv(3, 3), torch.tensor([0, 0, 1, 1])
    x, edge_index = torch.randn(4, 3, requires_grad=True), torch.tensor([[0, 2], [1, 3]])
    recomputed = partial(checkpoint, conv if compiles_checkpoint else whole(conv))

    def function(x, edge_index):
        return recomputed(x, edge_index, use_reentrant=False)

    with using_batch(batch):
        loss = (whole(function) if compiles_checkpoint else function)(x, edge_index).square().sum()
    with using_batch(torch.zeros_like(batch)):
        actual = torch.autograd.grad(loss, x)
    assert_close(actual, torch.autograd.grad(conv(x, edge_index, batch=batch).square().sum(), x))


@needs_compiler
@pytest.mark.parametrize(
    "function",
    [
        lambda x, edges: einsum("ij->", GraphTensor.from_pyg(x, edges, hops=1)).values,
        lambda x, edges: einsum("ij->i", GraphTensor.from_pyg(x, edges)).values,
        lambda x, edges: einsum("ij->i", pair_distances(x)).values,
    ],
)
def test_compiled_functions_refuse_a_forgotten_batch(function):
    data, compiled = random_batch([4, 6]), whole(function)
    with pytest.raises(ValueError, match=r"^batch is left out"):
        compiled(data.x, data.edge_index)
    with using_batch(data.batch):
        assert_close(compiled(data.x, data.edge_index), function(data.x, data.edge_index))


@needs_compiler
def test_compiled_code_refuses_pair_attr_with_too_few_hops():
    model, x = KroneckerGNN(3, 4, 1, pair_dim=1, hops=2, node_channels=0), torch.randn(4, 3)
    compiled = whole(lambda x, e: model(x, e, pair_attr=pair_distances(x, edge_index=e, hops=1)))
    assert compiled(x, torch.tensor([[0, 2], [1, 3]])).shape == (4, 4)
    with pytest.raises(RuntimeError, match="pair_attr is local, with hops=1"):
        compiled(x, torch.tensor([[0, 1], [1, 2]]))


@pytest.mark.parametrize(
    "make", [lambda: awake(KroneckerConv(3, 4)), lambda: KroneckerGNN(3, 4, 1, hops=1)]
)
def test_sparse_features_cut_the_graph(make):
    module, data = make(), random_batch([6])
    compiled = torch.compile(module, backend="eager")
    assert_close(compiled(data.x.to_sparse(), data.edge_index), module(data.x, data.edge_index))


@needs_compiler
def test_graph_tensors_go_in_and_out():
    def function(a, b):
        return einsum("ik,kj->ij", a + b, a, aggr="mean")

    compiled = whole(function)
    for sizes in BATCHES[1:4]:
        a, b = (GraphTensor.from_list([torch.randn(n, n, 3) for n in sizes]) for _ in range(2))
        assert_close(compiled(a, b).to_list(), function(a, b).to_list())
    swapped = GraphTensor.from_list([torch.randn(n, n, 3) for n in reversed(sizes)])
    with pytest.raises(RuntimeError, match="different graphs"):
        compiled(a, swapped)


@needs_compiler
def test_each_activation_gets_its_own_code():
    given = arguments([4, 6])
    for slope in (0.1, 0.5):
        module = UniversalConv(3, 2, order=3, edge_dim=2, act=torch.nn.LeakyReLU(slope))
        assert_same(traced.step(whole(module), given), traced.step(module, given))


def test_a_lazy_module_settles_under_the_compiler():
    module, given = KroneckerGNN(-1, 4, 1, edge_dim=-1), arguments([4, 6])
    assert_close(torch.compile(module, backend="aot_eager")(**given), module(**given))


def test_forward_mode_inside_compiled_code_is_never_zero():
    a = GraphTensor.from_list([torch.randn(3, 3, 2)])

    def tangent(rows):
        with forward_ad.dual_level():
            x = a.with_values(forward_ad.make_dual(rows, rows))
            return forward_ad.unpack_dual((einsum("ij->ji", x) + x).values).tangent

    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.compile(tangent, backend="aot_eager")(a.values)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_code_that_ran_around_eager_layers_still_compiles():
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, z):
            ctx.save_for_backward(z)
            return z.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0].cos()

    module, data = (
        UniversalGNN(3, 2, 1, order=3, level="graph", act=Sine.apply),
        random_batch([4, 3]),
    )
    adj_t = to_torch_csr_tensor(data.edge_index.flip(0), size=7)

    def function(x):
        return module(x, adj_t, batch=data.batch).squeeze()

    compiled, x = torch.compile(function, backend="aot_eager"), data.x.float().requires_grad_()
    for _ in range(2):
        assert_close(*(torch.autograd.grad(each(x).sum(), x) for each in (compiled, function)))
        gc.collect()


def test_another_thread_runs_eagerly_during_a_compilation():
    module, given, results = MODULES["gelu"](), arguments([4, 6]), []

    def backend(graph, _):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(lambda: module(**given)).result())
        return graph

    torch.compile(lambda x: x.sin(), backend=backend)(torch.ones(2))
    assert_close(results, [module(**given)])
