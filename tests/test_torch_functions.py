"""Torch's functions on a ``GraphTensor`` equal the same functions on each graph's own tensor."""

import numpy as np
import pytest
import torch
from helpers import random_batch, random_dense
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch_geometric.data import Batch, Data
from torch_geometric.nn import summary
from traced import needs_compiler, quiet

from pyg_univgnn import GraphTensor, einsum, fused, row_norm, widen
from pyg_univgnn._tensor import dispatch

SIZES = [3, 0, 1, 4]
VECTOR = torch.linspace(1, 2, 6, dtype=torch.float64)

EXPRESSIONS = {
    "slice": lambda a, b: a[..., 1:5:2],
    "list": lambda a, b: a[..., [4, 0, 0]],
    "mask": lambda a, b: a[..., VECTOR > 1.5],
    "ids": lambda a, b: a[..., torch.tensor([5, 1])],
    "powers": lambda a, b: abs(a) ** b + 2**a + a**2,
    "vector first": lambda a, b: VECTOR * a - VECTOR / b + (VECTOR - a) + VECTOR**a,
    "maximum": lambda a, b: torch.maximum(a, other=b[..., :1]),
    "activations": lambda a, b: F.gelu(a, approximate="tanh") + F.silu(b) * F.elu(a),
    "log sigmoid": lambda a, b: F.logsigmoid(a),
    "methods": lambda a, b: a.sigmoid().clamp(min=0.3).lerp(b, 0.2),
    "special": lambda a, b: torch.special.erf(a),
    "where": lambda a, b: torch.where(a.gt(0), a, b) + a.where(b.lt(a), 2.0),
    "in place": lambda a, b: a.clone().mul_(b).relu_(),
    "linear": lambda a, b: F.linear(a, VECTOR.outer(VECTOR)[:2], bias=VECTOR[:2]),
    "layer norm": lambda a, b: F.layer_norm(a, [6], VECTOR),
    "cat": lambda a, b: torch.cat([a, b[..., :2]], dim=-1),
    "softmax": lambda a, b: a.softmax(-1) + F.normalize(b, dim=-1),
    "chunks": lambda a, b: a.chunk(2, dim=-1)[1] * torch.split(b, 3, -1)[0] + F.glu(a),
    "reductions": lambda a, b: a.sum(-1, keepdim=True) * b + torch.norm(b, dim=-1, keepdim=True),
}


def operands(order):
    dense = [[t.requires_grad_() for t in random_dense(SIZES, order, 6)] for _ in range(2)]
    return dense, [GraphTensor.from_list(tensors, SIZES) for tensors in dense]


@pytest.mark.parametrize("order", [0, 1, 2, 3])
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_expressions(name, order):
    dense, tensors = operands(order)
    found = []
    for outs in EXPRESSIONS[name](*tensors).to_list(), list(map(EXPRESSIONS[name], *dense)):
        loss = sum(out.sin().sum() for out in outs)
        found.append([*outs, *torch.autograd.grad(loss, dense[0])])
    assert_close(*found)


def test_every_listed_name_is_one_of_torchs():
    homes = torch, F, torch.Tensor, torch.special, torch.linalg
    functions = [getattr(home, name) for home in homes for name in dir(home) if name[0] != "_"]
    names = {dispatch._name_of(f) for f in functions if callable(f) and not isinstance(f, type)}
    assert dispatch.ENTRYWISE | dispatch.ON_CHANNELS | set(dispatch.ALONG_AN_AXIS) <= names


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), nn.LayerNorm(4), nn.GELU()),
        lambda: nn.Sequential(nn.PReLU(6), nn.GroupNorm(2, 6), nn.RMSNorm(6), nn.Softmax(-1)),
        lambda: nn.Sequential(nn.Dropout(), nn.Threshold(0.1, 2), nn.Softsign(), nn.ReLU6()),
    ],
)
def test_modules(build):
    module, (a, _), outs = build().double(), operands(2)[1], []
    for run in module, lambda t: t.apply(module):
        torch.manual_seed(0)
        outs.append(run(a).values)
    assert_close(*outs)


def test_one_channel_is_kept_as_an_axis():
    a, _ = operands(2)[1]
    assert_close(a[..., -1].values, a.values[:, -1:])
    assert_close(a[..., np.int64(2)].values, a.values[:, 2:3])
    assert_close(a.mean(dim=-1).values, a.values.mean(1, keepdim=True))
    assert (a.channels, a[..., 0].channels) == (6, 1)


def test_a_local_tensor_stays_on_its_pairs():
    data = random_batch([6, 5])
    local = GraphTensor.from_pyg(data.x, data.edge_index, batch=data.batch, hops=1)
    out = torch.cat([local[..., 0].exp(), row_norm(local)], dim=-1)
    assert out.hops == 1
    assert_close(out.values[:, 0], local.values[:, 0].exp())
    with pytest.raises(ValueError, match="local and dense"):
        torch.maximum(local, local.to_dense())


def test_row_norm_and_widen():
    a, _ = operands(2)[1]
    centred = a.values - a.values.mean(1, keepdim=True)
    assert_close(row_norm(a, 0.3).values, centred / (centred.square().mean(1, True) + 0.3).sqrt())
    assert widen(a) is a
    assert (widen(a.half()).dtype, row_norm(a.bfloat16()).dtype) == (torch.float32, torch.bfloat16)
    with pytest.raises(ValueError, match="eps is -1"):
        row_norm(a, -1)
    with pytest.raises(TypeError, match="expected a GraphTensor"):
        widen(a.values)


@pytest.mark.parametrize(
    "index",
    [0, slice(2), (0, 1), (slice(None), 0), ..., (..., None), (..., True), (..., 0, 0)],
    ids=str,
)
def test_an_index_of_nodes_is_refused(index):
    with pytest.raises(TypeError, match=r"t\.at\(index\)"):
        operands(2)[1][0][index]


@pytest.mark.parametrize(
    "function",
    [
        torch.sum,
        torch.max,
        lambda t: t.mean(),
        lambda t: t.softmax(0),
        lambda t: t.view(-1),
        lambda t: F.normalize(t),
        lambda t: F.layer_norm(t, (26, 6)),
        lambda t: torch.cat([t, t]),
        lambda t: torch.stack([t, t], dim=-1),
        nn.BatchNorm1d(6),
        nn.Dropout1d(),
    ],
)
def test_what_would_mix_entries_is_refused(function):
    with pytest.raises(TypeError, match=r"einsum.*graph_norm.*t\.apply"):
        function(operands(2)[1][0])


def test_operands_that_do_not_fit_are_refused():
    a, b = operands(2)[1]
    for run, error, message in [
        (lambda: torch.maximum(a, a.values), ValueError, "with_values"),
        (lambda: torch.maximum(a, einsum("ij->i", b)), ValueError, "one order"),
        (lambda: torch.maximum(a, b[..., :2]), ValueError, "equally many"),
        (lambda: torch.cat([a, a.values], dim=-1), TypeError, "operand 1 is a Tensor"),
        (lambda: F.linear(a, b), TypeError, "its input only"),
        (lambda: torch.exp(a, out=b.values), TypeError, "out="),
    ]:
        with pytest.raises(error, match=message):
            run()


def test_it_is_taken_neither_for_a_sequence_nor_for_a_tensor():
    a = GraphTensor.from_list([torch.ones(3, 3, 4)])
    assert not any(hasattr(a, name) for name in ("size", "shape", "dim", "__len__", "numpy"))
    with pytest.raises(TypeError, match="not iterable"):
        list(a)
    graph = Data(pairs=a, num_nodes=3)
    assert Batch.from_data_list([graph, graph])[1].pairs is a
    assert "GraphTensor(order=2" in repr(graph)
    pytest.importorskip("tabulate")
    assert "Linear" in summary(nn.Sequential(nn.Linear(4, 2)), a)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.GELU()).double()

    @fused
    def forward(self, x, edge_index, batch):
        a = self.mlp(GraphTensor.from_pyg(x, edge_index, batch=batch, batch_size=2))
        b = row_norm(widen(a.cos()))
        # On rows whose number depends on data, torch compiles no gradient of logsigmoid. Nor can it
        # follow a mask, or an operator between a tensor and another object.
        names = [
            name for name in EXPRESSIONS if name not in ("log sigmoid", "mask", "vector first")
        ]
        return einsum("ij->i", torch.cat([EXPRESSIONS[k](a, b) for k in names], dim=-1)).values


@needs_compiler
@quiet
@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_they_are_traced_whole(tracer):
    module, data = Everything(), random_batch([4, 3])
    arguments = data.x, data.edge_index, data.batch
    if tracer == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(module, arguments).module()
    assert_close(traced(*arguments), module(*arguments))
