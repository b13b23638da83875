"""No CUDA graph replays one batch's tables for another. This has not run on a GPU."""

from copy import deepcopy

import pytest
import torch
from device_cases import (
    BUILDERS,
    DEVICE,
    batch_of,
    needs_cuda,
    needs_cuda_or_rehearsal,
    to_device,
)
from helpers import call, randomise
from traced import assert_same, needs_compiler, quiet

from pyg_univgnn import GraphTensor, einsum
from pyg_univgnn.nn import KroneckerGNN

REFUSAL = "cannot be captured in a CUDA graph"

pytestmark = [
    needs_cuda_or_rehearsal,
    quiet,
    pytest.mark.filterwarnings(
        "ignore:The CUDA Graph is empty", "ignore:TensorFloat32 tensor cores"
    ),
]


@needs_cuda
@pytest.mark.parametrize("prepare", [False, True], ids=["raw", "prepared"])
@pytest.mark.parametrize(
    "kind", ["conv-3", "KroneckerGNN-graph", "KroneckerConv", "WithPairs", "local-graph"]
)
def test_capturing_a_layer_is_refused(kind, prepare):
    module, data = BUILDERS[kind]().cuda(), to_device(batch_of([5, 3], prepare))
    expected = call(module, data)  # With its tables built, nothing else would stop a capture.
    with pytest.raises(RuntimeError, match=REFUSAL), torch.cuda.graph(torch.cuda.CUDAGraph()):
        call(module, data)
    assert_same([call(module, data)], [expected])


@needs_cuda
@pytest.mark.parametrize("hops", [None, 2])
@pytest.mark.parametrize("capture", ["graph", "make_graphed_callables"])
def test_capturing_a_function_is_refused(capture, hops):
    data = to_device(batch_of([5, 3]))
    pairs = GraphTensor.from_pyg(data.x.float(), data.edge_index, batch=data.batch, hops=hops)

    def square(values):
        return einsum("ik,kj->ij", *[pairs.with_values(values)] * 2).values

    square(values := pairs.values.requires_grad_())
    with pytest.raises(RuntimeError, match=REFUSAL):
        if capture == "graph":
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                square(values)
        else:
            torch.cuda.make_graphed_callables(square, (values,))


class BetweenLinears(torch.nn.Module):
    """It has work for a CUDA graph even where the compiler runs our model eagerly."""

    def __init__(self, hops):
        super().__init__()
        self.first, self.last = torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)
        self.gnn = KroneckerGNN(4, 4, 1, 4, hops=hops, act="tanh")

    def forward(self, x, edge_index, batch):
        return self.last(self.gnn(self.first(x).tanh(), edge_index, batch=batch).tanh())


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, pytest.param(True, marks=needs_compiler)])
@pytest.mark.parametrize("hops", [None, 2])
def test_reduce_overhead_follows_each_batch(hops, fullgraph):
    """The batches have tensors of the same shapes, so that the later steps are replays."""

    def step(module, data):
        out = module(data.x.float(), data.edge_index, data.batch)
        grads = torch.autograd.grad(out.square().sum(), list(module.parameters()))
        return [each.detach().to("cpu", copy=True) for each in (out, *grads)]

    torch.compiler.reset()
    model = randomise(BetweenLinears(hops), torch.float32)
    moved = deepcopy(model).to(DEVICE)
    compiled = torch.compile(moved, mode="reduce-overhead", fullgraph=fullgraph)
    for sizes in [[5, 7]] * 4 + [[7, 5]] * 2 + [[3, 9], [5, 7]]:
        data = batch_of(sizes)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(compiled, to_device(data)), step(model, data), 1e-3)
