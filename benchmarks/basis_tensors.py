"""Keriven and Peyré's way: store each basis operator whole, for each size, and contract with it.

A map from order k to order l holds Bell(k + l) tensors of n^(k + l) entries, so only small graphs
fit. It borrows the weights of our layers, and graphs of one size go through together.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from pyg_univgnn import Basis
from pyg_univgnn.nn import EquivariantLinear, UniversalLayer

Layer = EquivariantLinear | UniversalLayer


def basis_tensors(in_order: int, out_order: int, n: int, like: Tensor) -> Tensor:
    """``[operators, n^out_order, n^in_order]``, with the means of ``aggr="mean"``."""
    basis, positions = Basis(in_order, out_order), in_order + out_order
    nodes = torch.arange(n, device=like.device)
    axes = [nodes.view(n, *[1] * (positions - 1 - place)) for place in range(positions)]
    tensors = like.new_ones(len(basis), *[n] * positions)
    for tensor, operator in zip(tensors, basis, strict=True):
        blocks = operator.outputs + operator.inputs
        for axis, block in zip(axes, blocks, strict=True):
            tensor *= axis == axes[blocks.index(block)]
        tensor /= n ** len(set(operator.inputs) - set(operator.outputs))
    return tensors.view(len(basis), n**out_order, n**in_order)


def stored_entries(layer: Layer, sizes: Iterable[int]) -> int:
    orders = [
        (each.in_order, each.out_order)
        for each in layer.modules()
        if isinstance(each, EquivariantLinear)
    ]
    return sum(len(Basis(*each)) * n ** sum(each) for each in orders for n in set(sizes))


class StoredBases:
    """Builds the tensors of a size when it first meets it, so that they count as its memory."""

    def __init__(self, layer: Layer) -> None:
        self.layer, self.bases = layer, {}

    def __call__(self, x: Tensor) -> Tensor:
        """From ``[graphs, n, n, C]`` to ``[graphs, entries, C]``."""
        return self._layer(x.flatten(1, 2).transpose(0, 1), x.size(1)).transpose(0, 1)

    def _layer(self, x: Tensor, n: int) -> Tensor:
        """Tensors are ``[entries, graphs, channels]``."""
        if isinstance(self.layer, EquivariantLinear):
            return self._affine(self.layer, self.layer.bias, x, n)
        (lift,), (project,) = self.layer.lift.values(), self.layer.project.values()
        hidden = self.layer.act(self._affine(lift, lift.bias, x, n))
        return self._affine(project, self.layer.bias, hidden, n)

    def _affine(self, linear: EquivariantLinear, bias: Tensor, x: Tensor, n: int) -> Tensor:
        operators = self._basis(linear.in_order, linear.out_order, n, x)
        offsets = self._basis(0, linear.out_order, n, x).squeeze(2).T @ bias
        images = torch.einsum("poi,ibc->pobc", operators, x)
        return torch.einsum("pobc,pcd->obd", images, linear.weight) + offsets.unsqueeze(1)

    def _basis(self, in_order: int, out_order: int, n: int, like: Tensor) -> Tensor:
        if (key := (in_order, out_order, n)) not in self.bases:
            self.bases[key] = basis_tensors(*key, like)
        return self.bases[key]
