"""Random inputs and comparisons that the tests share."""

import os
import subprocess
import sys
import weakref

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch_geometric.data import Batch, Data

from pyg_univgnn._batch import reading
from pyg_univgnn._batch.graphs import Graphs
from pyg_univgnn._batch.layout import Layout
from pyg_univgnn._batch.packing import Packing
from pyg_univgnn._batch.tables import Recent
from pyg_univgnn.nn import KroneckerConv, PairBranch


def random_dense(sizes, order, channels, dtype=torch.float64):
    return [torch.randn(*[n] * order, channels, dtype=dtype, requires_grad=True) for n in sizes]


def packing_of(sizes):
    return Packing(torch.tensor(sorted(sizes), dtype=torch.long), torch.device("cpu"))


def random_graph(n, channels=3, edge_dim=2):
    """Directed and weighted, with parallel edges and self-loops."""
    edges = 2 * n
    return Data(
        x=torch.randn(n, channels, dtype=torch.float64),
        edge_index=torch.randint(max(n, 1), (2, edges)),
        edge_attr=torch.randn(edges, edge_dim, dtype=torch.float64),
        edge_weight=torch.randn(edges, dtype=torch.float64),
    )


def random_batch(sizes, **options):
    return Batch.from_data_list([random_graph(n, **options) for n in sizes])


def call(module, data, **overrides):
    """Call a layer or model with everything that ``data`` holds."""
    names = "x", "edge_index", "edge_attr", "edge_weight", "batch"
    arguments = {name: getattr(data, name) for name in names}
    return apply(
        module, **arguments | {"batch_size": getattr(data, "num_graphs", None)} | overrides
    )


def apply(module, *args, **kwargs):
    """Call it, and leave out the graphs if it does not take them."""
    if isinstance(getattr(module, "module", module), KroneckerConv):
        kwargs = {name: value for name, value in kwargs.items() if not name.startswith("batch")}
    return module(*args, **kwargs)


def randomise(module, dtype=torch.float64):
    """Biases start at zero, where they would hide a fault."""
    module.to(dtype)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    # A pace would make these layers faint, and hide a fault in them too.
    for part in module.modules():
        for name, parameter in part.named_parameters() if hasattr(part, "pace") else ():
            if name.startswith(("lin_pair.", "node_in.", "lin_nodes.", "lin_hidden.")):
                parameter.data /= part.pace
    return module


def awake(module):
    """An untrained branch on pairs returns zeros, which would hide any fault in it."""
    for part in module.modules():
        if isinstance(part, PairBranch):
            torch.nn.init.normal_(part.lin_out.weight, std=0.3)
    return module


def assert_same_values_and_gradients(actual, expected, inputs, tolerance=1e-9):
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    directions = [torch.randn_like(output) for output in expected]
    gradients = [
        torch.autograd.grad(outputs, inputs, directions, materialize_grads=True)
        for outputs in (actual, expected)
    ]
    assert_close(*gradients, rtol=tolerance, atol=tolerance)


def assert_second_derivatives(layer, x):
    def function(values):
        return layer(x.with_values(values)).values

    # With create_graph the first derivative takes another path, which gradgradcheck would trust.
    first = [
        torch.autograd.grad(function(x.values).sum(), x.values, create_graph=create_graph)
        for create_graph in (False, True)
    ]
    assert_close(*first)
    assert torch.autograd.gradgradcheck(function, [x.values])


def run_interpreter(*arguments, **environment):
    """What Python prints in a new process."""
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_python(script, **environment):
    return run_interpreter("-c", script, **environment)


class Observer(TorchDispatchMode):
    """Sees each of torch's operations and its result."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.observe(operation, args, kwargs or {}, result)
        return result


class LiveBytes(Observer):
    """The most memory that the tensors made under it held at once."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def observe(self, operation, args, kwargs, result):
        given = [t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)]
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            if (storage := tensor.untyped_storage()) not in given:  # Or it is a view.
                self.live[storage] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))


class OperationLog(Observer):
    """Counts torch's operations, backward ones too, and notes the largest tensor that one makes."""

    count = 0
    largest = 0

    def observe(self, operation, args, kwargs, result):
        self.count += 1
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())


def assert_quadratic_memory(run, n):
    """Doubling n multiplies n² by 4, and a stored tensor of order 3 or more by at least 8."""

    def measure(size):
        saved = {}

        def note(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with OperationLog() as log:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                out = run(size)
            out.sum().backward()
        return log.largest, sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    for small, large in zip(measure(n), measure(2 * n), strict=True):
        assert large < 5 * small


def shares_of(monkeypatch, module, name):
    """A list with an entry for each share that this threaded loop runs."""
    shares, loop = [], getattr(module, name)

    def run(parallel_for, start, stop, *arguments):
        shares.extend(range(start, stop))
        return loop(parallel_for, start, stop, *arguments)

    monkeypatch.setattr(module, name, run)
    return shares


def forget_batches(monkeypatch):
    """Empty the caches of index tables for one test."""
    monkeypatch.setattr(Graphs, "_recent", Recent())
    Layout._last_small = None
    for name in "_recent_edges", "_recent_supports":
        monkeypatch.setattr(reading, name, Recent())


def through_safetensors(weights):
    library = pytest.importorskip("safetensors.torch")
    return library.load(library.save(weights))
