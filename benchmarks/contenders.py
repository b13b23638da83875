"""One forward and backward pass of our layers, of their rivals, and of the floors."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module
from torch_geometric.data import Batch

from benchmarks import padded
from benchmarks.measure import Contender
from pyg_univgnn import Basis, GraphTensor
from pyg_univgnn.nn import EquivariantLinear, UniversalLayer

PELICAN_OPERATORS = (
    *("ij->ij", "ij->ji", "ii->ii", "ii->ij", "ii->ji", "ij->jj", "ij->ii", "ij->jk"),
    *("ij->kj", "ij->ik", "ij->ki", "ii->jk", "ii->jj", "ij->kl", "ij->kk"),
)
"""In the order of pelican-lite's weights."""

IN_CACHE_ENTRIES = 2**20
"""The fastest for each entry, of the powers of two up to it, and so the hardest floor."""


def packed(layer: Module, graphs: Sequence[Tensor]) -> Contender:
    x = GraphTensor.from_list(graphs)
    x.values.requires_grad_()
    sizes = x.sizes

    def comparable(result: list[Tensor]) -> list[Tensor]:
        with torch.no_grad():
            tensors = layer(x).with_values(result[0]), x.with_values(result[1])
        return [_rows(tensor.to_list(), sizes.tolist()) for tensor in tensors] + result[2:]

    return Contender(_step(lambda: layer(x).values, [x.values, *layer.parameters()]), comparable)


def stored(layer: EquivariantLinear | UniversalLayer, graphs: Sequence[Tensor]) -> Contender:
    x, mask = GraphTensor.from_list(graphs).to_padded()
    x.requires_grad_()
    sizes = list(map(len, graphs))

    def forward() -> Tensor:
        if isinstance(layer, UniversalLayer):
            return padded.universal(layer, x, mask)
        return padded.masked(padded.linear(layer, x, mask, layer.bias), mask)

    step = _step(forward, [x, *layer.parameters()])
    return Contender(step, lambda result: [_rows(each, sizes) for each in result[:2]] + result[2:])


def pelican(layer: EquivariantLinear, graphs: Sequence[Tensor]) -> Contender:
    """Zeroes the weights of the trace in ``layer`` too: pelican-lite divides it by n², not n."""
    from pelican.layers import Aggregator2to2

    peer = Aggregator2to2(layer.in_channels, layer.out_channels)
    names = list(map(str, Basis(2, 2)))
    with torch.no_grad():
        layer.weight[[names.index("ii->jk"), names.index("ii->jj")]] = 0
        weight = layer.weight[list(map(names.index, PELICAN_OPERATORS))].permute(2, 1, 0)
        peer.coeffs_direct.copy_(weight.reshape_as(peer.coeffs_direct))
    batch = torch.repeat_interleave(torch.tensor(list(map(len, graphs))))
    pairs = (batch.unsqueeze(1) == batch).nonzero().T.contiguous()
    x = _rows(graphs, list(map(len, graphs))).requires_grad_()
    step = _step(lambda: peer(x, pairs, batch), [x, *peer.parameters()])
    return Contender(step, lambda result: result[:2])


def row_wise(module: Module, sizes: Iterable[int], channels: int) -> Contender:
    """A plain module on as many rows as the graphs have pairs of nodes."""
    x = torch.randn(sum(n**2 for n in sizes), channels, requires_grad=True)
    return Contender(_step(lambda: module(x), [x, *module.parameters()]))


def sigmoid_pass(entries: int) -> Contender:
    """``torch.sigmoid``, forward only, on one buffer that stays in the cache."""
    source, target = torch.randn(2, IN_CACHE_ENTRIES)

    def step() -> list[Tensor]:
        for _ in range(entries // IN_CACHE_ENTRIES):
            torch.sigmoid(source, out=target)
        return [target]

    return Contender(step)


def fresh_batches(
    model: Module,
    batches: Sequence[Batch],
    forward: Callable[[Batch], Tensor] | None = None,
) -> Contender:
    """Only the latest batch's tables are kept, so each of several batches builds its own."""
    forward = forward or (lambda data: model(data.x, data.edge_index, batch=data.batch))
    steps = [_step(lambda data=data: forward(data), list(model.parameters())) for data in batches]
    return Contender(lambda: [tensor for step in steps for tensor in step()], list)


def forget_tables() -> None:
    """Only the latest batch's are kept, so those of a single node displace them."""
    GraphTensor.from_pyg(None, torch.zeros(2, 1, dtype=torch.long), hops=1)


def _step(forward: Callable[[], Tensor], leaves: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
    def step() -> list[Tensor]:
        out = forward()
        # The gradient of half the squared output costs nothing, and suits every layout.
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach())]

    return step


def _rows(tensors: Iterable[Tensor], sizes: Sequence[int]) -> Tensor:
    """Each graph's entries in row-major order, without any padding."""
    cropped = (t[(slice(n),) * (t.dim() - 1)] for t, n in zip(tensors, sizes, strict=True))
    return torch.cat([tensor.reshape(-1, tensor.size(-1)) for tensor in cropped])
