"""The way of research code: pad to the largest graph, mask, and store every tensor.

It borrows the weights of our layers. To be a fair rival, it too mixes channels while the tensors
are small, where published code stacks every operator's output at full size.
"""

from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import to_dense_adj, to_dense_batch

from pyg_univgnn import Basis
from pyg_univgnn.nn import EquivariantLinear, UniversalGNN, UniversalLayer


def linear(layer: EquivariantLinear, x: Tensor, mask: Tensor, bias: Tensor | None) -> Tensor:
    """``x`` is ``[B, n, ..., n, C]`` and zero outside ``mask [B, n]``. The result is not masked."""
    sizes, n = mask.sum(1), mask.size(1)
    pooled: dict[str, Tensor] = {}
    terms: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add(outputs: str, kept: str, term: Tensor) -> None:
        outputs, kept = _rename(f"{outputs} {kept}").split(" ")
        terms[outputs][kept] = terms[outputs].get(kept, 0) + term

    for operator, weight in zip(Basis(layer.in_order, layer.out_order), layer.weight, strict=True):
        inputs, outputs = str(operator).split("->")
        source = "".join(letter for letter in _distinct(inputs) if letter in outputs)
        target = "".join(letter for letter in _distinct(outputs) if letter in inputs)
        if (pooling := f"B{inputs}C->B{source}C") not in pooled:
            count = sizes.pow(len(set(inputs)) - len(source)).view(-1, *[1] * len(source), 1)
            sums = torch.einsum(pooling, x)
            pooled[pooling] = sums if len(set(inputs)) == len(source) else sums / count
        add(outputs, target, torch.einsum(f"B{source}C->B{target}C", pooled[pooling] @ weight))
    if bias is not None:
        for operator, row in zip(Basis(0, layer.out_order), bias, strict=True):
            add(str(operator).split("->")[1], "", row.expand(len(x), -1))

    out = None
    for outputs in sorted(terms, key=lambda outputs: -len(set(outputs))):
        axes = _distinct(outputs)
        parts = [
            term.reshape(len(x), *[n if axis in kept else 1 for axis in axes], -1)
            for kept, term in sorted(terms[outputs].items(), key=lambda item: len(item[0]))
        ]
        total = reduce(torch.add, parts)
        if out is None:
            out = total.expand(len(x), *[n] * len(axes), -1).contiguous()
        else:
            torch.einsum(f"B{outputs}C->B{axes}C", out).add_(total)
    assert out is not None
    return out


def masked(x: Tensor, mask: Tensor) -> Tensor:
    inside = mask.new_ones(len(mask))
    for axis in range(x.dim() - 2):
        inside = inside.unsqueeze(-1) & mask.view(len(mask), *[1] * axis, -1)
    return x * inside.unsqueeze(-1)


def universal(layer: UniversalLayer, x: Tensor, mask: Tensor) -> Tensor:
    (lift,), (project,) = layer.lift.values(), layer.project.values()
    hidden = masked(layer.act(linear(lift, x, mask, lift.bias)), mask)
    return masked(linear(project, hidden, mask, layer.bias), mask)


def graph_model(model: UniversalGNN, data: Batch) -> Tensor:
    x, mask = to_dense_batch(data.x, data.batch)
    adjacency = to_dense_adj(data.edge_index, data.batch).unsqueeze(-1)
    dense = torch.cat([adjacency, torch.diag_embed(x.mT, dim1=1, dim2=2)], dim=-1)
    return universal(model.layer, dense, mask)


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _rename(text: str) -> str:
    """Letters by first appearance, so that equal patterns are spelt alike."""
    letters = _distinct(text.replace(" ", ""))
    return text.translate(str.maketrans(letters, "ijklmnop"[: len(letters)]))
