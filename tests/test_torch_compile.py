"""``torch.compile`` gives the eager result, and keeps its code when the sizes change."""

import shutil

import pytest
import torch
from helpers import random_batch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close
from torch_geometric.nn import DirGNNConv, global_add_pool

from pyg_univgnn import GraphTensor
from pyg_univgnn.nn import (
    EquivariantLinear,
    KroneckerGNN,
    KroneckerLayer,
    UniversalConv,
    UniversalGNN,
    UniversalLayer,
    using_batch,
)

BATCHES = [[4, 6], [7, 3, 9], [5, 1, 8, 2], [11, 0, 3, 3, 6], [12, 13], [2, 2, 2, 9, 4, 5]]

# Torch's compiler warns about its own internals.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning:torch", "ignore::FutureWarning:torch", "ignore:The .grad attribute"
)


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
    assert counter.frame_count > 0 or build in (model, deep_model)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch needs a C++ compiler")
def test_the_default_compiler_gives_the_eager_result():
    module = Convs()
    compiled = torch.compile(module, dynamic=True)
    for sizes in BATCHES[:3]:
        data = random_batch(sizes)
        assert_close(step(compiled, data), step(module, data), rtol=1e-4, atol=1e-4)
