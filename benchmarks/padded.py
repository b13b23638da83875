"""The way of research code: pad to the largest graph, mask, and store every tensor.

It borrows the weights of our layers. To be a fair rival, it too mixes channels while the tensors
are small, where published code stacks every operator's output at full size.
"""

from collections import defaultdict
from functools import reduce
from math import inf

import torch
from torch import Tensor
from torch_geometric.data import Batch
from torch_geometric.utils import to_dense_adj, to_dense_batch

from pyg_univgnn import Basis
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerLayer,
    UniversalGNN,
    UniversalLayer,
)

HiddenLayer = UniversalLayer | KroneckerLayer


def linear(
    layer: EquivariantLinear,
    x: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    weights: Tensor | None = None,
) -> Tensor:
    """``x`` is ``[B, n, ..., n, C]`` and zero outside ``mask [B, n]``. The result is not masked."""
    n, weights = x.size(1), layer.weight if weights is None else weights
    sizes = x.new_full([len(x)], n) if mask is None else mask.sum(1)
    pooled: dict[str, Tensor] = {}
    terms: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def add(outputs: str, kept: str, term: Tensor) -> None:
        outputs, kept = _rename(f"{outputs} {kept}").split(" ")
        terms[outputs][kept] = terms[outputs].get(kept, 0) + term

    for operator, weight in zip(Basis(layer.in_order, layer.out_order), weights, strict=True):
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


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return x
    inside = mask.new_ones(len(mask))
    for axis in range(x.dim() - 2):
        inside = inside.unsqueeze(-1) & mask.view(len(mask), *[1] * axis, -1)
    return x * inside.unsqueeze(-1)


def hidden_layer(
    layer: HiddenLayer, x: Tensor, mask: Tensor | None, part: slice = slice(None)
) -> Tensor:
    """What these hidden channels add to the output. The first brings the bias."""
    lifted = (
        linear(lift, x, mask, lift.bias[:, part], lift.weight[:, :, part])
        for lift in layer.lift.children()
    )
    hidden = reduce(_outer, [masked(layer.act(each), mask) for each in lifted])
    (project,) = [layer.project] if isinstance(layer, KroneckerLayer) else layer.project.values()
    bias = None if part.start else layer.bias
    return masked(linear(project, hidden, mask, bias, project.weight[:, part]), mask)


def universal_gnn(model: UniversalGNN, data: Batch) -> Tensor:
    """Like the next two, with graph outputs and no ``edge_attr``."""
    return hidden_layer(model.layer, *_dense(data))


def ign(model: IGN, data: Batch) -> Tensor:
    pairs, mask = _dense(data)
    for layer in model.layers:
        pairs = masked(linear(layer, pairs, mask, layer.bias).relu(), mask)
    return model.head(_maxima(pairs, mask))


def ppgn(model: PPGN, data: Batch) -> Tensor:
    (pairs, mask), out = _dense(data), 0
    for block, head in zip(model.blocks, model.heads, strict=True):
        a, b = (masked(mlp(pairs), mask).movedim(3, 1).contiguous() for mlp in block.factors)
        pairs = block.skip(torch.cat([pairs, (a @ b).movedim(1, 3)], dim=3))
        out = out + head(_maxima(pairs, mask))
    return out


def _dense(data: Batch) -> tuple[Tensor, Tensor]:
    x, mask = to_dense_batch(data.x, data.batch)
    adjacency = to_dense_adj(data.edge_index, data.batch).unsqueeze(-1)
    return torch.cat([adjacency, torch.diag_embed(x.mT, dim1=1, dim2=2)], dim=-1), mask


def _maxima(pairs: Tensor, mask: Tensor) -> Tensor:
    """On the diagonal and off it. The maximum of nothing is zero."""
    off = (mask.unsqueeze(1) & mask.unsqueeze(2)) ^ torch.diag_embed(mask)
    nodes = pairs.diagonal(dim1=1, dim2=2).mT.where(mask.unsqueeze(2), -inf).amax(1)
    others = pairs.where(off.unsqueeze(3), -inf).amax((1, 2))
    return torch.cat([nodes, others], dim=1).nan_to_num(neginf=0)


def _outer(a: Tensor, b: Tensor) -> Tensor:
    left, right = a.shape[1:-1], b.shape[1:-1]
    a = a.view(len(a), *left, *[1] * len(right), -1)
    return a * b.view(len(b), *[1] * len(left), *right, -1)


def _distinct(letters: str) -> str:
    return "".join(dict.fromkeys(letters))


def _rename(text: str) -> str:
    """Letters by first appearance, so that equal patterns are spelt alike."""
    letters = _distinct(text.replace(" ", ""))
    return text.translate(str.maketrans(letters, "ijklmnop"[: len(letters)]))
