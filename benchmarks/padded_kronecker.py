"""``KroneckerGNN`` as one would write it for cuBLAS: padded tensors, masks and batched products.

It borrows the model's weights, and has the options that the cases use: graph outputs, and the
defaults for all but ``hops`` and ``order``. A local model is a dense one with a finer mask.
"""

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, pad
from torch_geometric.data import Batch
from torch_geometric.utils import to_dense_batch

from pyg_univgnn.nn import KroneckerBlock, KroneckerGNN

EPS = 0.02


def kronecker_gnn(model: KroneckerGNN, data: Batch) -> Tensor:
    x, present = to_dense_batch(data.x, data.batch, batch_size=data.num_graphs)
    present, is_local = present.unsqueeze(2).to(x.dtype), model.hops is not None
    sizes, graph = present.sum(1, keepdim=True), data.batch[data.edge_index[0]]
    edges = graph, *(data.edge_index - data.ptr[graph])
    pairs = _embed(model, data, x, edges)
    adjacency = x.new_zeros(pairs.shape[:3]).index_put_(edges, x.new_ones(()), accumulate=True)
    if is_local:
        counts = _hop_counts(adjacency, present, model.hops)
        pairs, mask = pairs + model.lin_hops(counts), counts.sum(3, keepdim=True)
    else:
        pairs = pairs + model.features.hops(_hop_counts(adjacency, present, model.walk_length))
        mask = present.unsqueeze(1) * present.unsqueeze(2)
    sources, targets = model.features.ends(x.flatten(0, 1)).view(*x.shape[:2], -1).chunk(2, 2)
    walks = model.features.walks(_walks(adjacency, model.walk_length))
    pairs = pairs + sources.unsqueeze(2) + targets.unsqueeze(1) + walks

    for block in model.blocks:
        pairs = _block(block, pairs, mask, sizes)
    head = model.head
    nodes = model.act(head.lin_nodes(_read_rows(pairs, mask, is_local)) * head.pace)
    sums, maxima = (nodes * present).sum(1), nodes.where(present > 0, -torch.inf).amax(1)
    pooled = torch.cat([sums / 4, sums / sizes.squeeze(1), maxima], dim=1)
    return model.lin_out(model.act(head.lin_hidden(pooled) * head.pace))


def _embed(model: KroneckerGNN, data: Batch, x: Tensor, edges: tuple[Tensor, ...]) -> Tensor:
    (graph, source, target), n = edges, x.size(1)
    features = x.new_empty(len(graph), 0) if data.edge_attr is None else data.edge_attr
    along, against = model.embedding.edges(pad(features, (1, 0), value=1)).chunk(2, dim=1)
    rows = x.new_zeros(len(x) * n * n, model.hidden_channels)
    rows = rows.index_add_(0, (graph * n + source) * n + target, along)
    rows = rows.index_add_(0, (graph * n + target) * n + source, against)
    nodes = model.embedding.nodes(pad(x, (1, 0), value=1))
    return _add_to_diagonal(rows.view(len(x), n, n, -1), nodes)


def _block(block: KroneckerBlock, pairs: Tensor, mask: Tensor, sizes: Tensor) -> Tensor:
    """Off the mask, the state is finite and means nothing."""
    by_graph, terms = block.norm == "graph", []
    z = _scores(pairs * mask, mask, sizes, EPS) if by_graph else _normalise(pairs, EPS)
    for k, linears in block.factors.items():
        factors = [lin(z) * mask for lin in linears]
        product = _product(*(each.permute(0, 3, 1, 2).contiguous() for each in factors))
        product = product.permute(0, 2, 3, 1).contiguous()
        if by_graph:
            product = _scores(product, mask, sizes, EPS * sizes.unsqueeze(3) ** (int(k) - 2))
        terms.append(block.lin_products[k](product))
    hidden = block.act(block.lin_pair(z) * block.pace) * sum(terms[1:], terms[0])
    pairs = pairs + block.lin_out(hidden)
    nodes = _normalise(_diagonal(pairs))
    return _add_to_diagonal(pairs, block.node_out(block.act(block.node_in(nodes) * block.pace)))


def _product(*factors: Tensor) -> Tensor:
    """Of ``[B, C, n, n]``. Order 4 holds n³ entries, and sums over k by a matrix product."""
    if len(factors) == 2:
        return factors[0] @ factors[1]
    ik, il, kj, lj, kl = factors
    ijk, ijl = (a.unsqueeze(3) * b.mT.unsqueeze(2) for a, b in ((ik, kj), (il, lj)))
    return ((ijk.flatten(2, 3) @ kl).view_as(ijl) * ijl).sum(4)


def _scores(masked: Tensor, mask: Tensor, sizes: Tensor, eps: Tensor | float) -> Tensor:
    count = sizes.square().unsqueeze(3)
    centred = torch.addcmul(masked, masked.sum((1, 2), keepdim=True) / count, mask, value=-1)
    return centred * (centred.square().sum((1, 2), keepdim=True) / count + eps).rsqrt()


def _read_rows(pairs: Tensor, mask: Tensor, is_local: bool) -> Tensor:
    sums, lengths = (pairs * mask).sum(2), mask.sum(2).clamp(min=1)
    rows = torch.cat([_diagonal(pairs), sums / (lengths.sqrt() if is_local else lengths)], dim=2)
    return _normalise(rows) if is_local else rows


def _hop_counts(adjacency: Tensor, present: Tensor, hops: int) -> Tensor:
    """One-hot, and zero for the pairs that are further apart."""
    within, either_way = [torch.diag_embed(present.squeeze(2))], adjacency + adjacency.mT
    for _ in range(hops):
        within.append(torch.baddbmm(within[-1], within[-1], either_way).clamp(max=1))
    return pad(torch.stack(within, dim=3), (1, 0)).diff()


def _walks(adjacency: Tensor, steps: int) -> Tensor:
    powers = [adjacency / adjacency.sum(2, keepdim=True).clamp(min=1)]
    for _ in range(steps - 1):
        powers.append(powers[-1] @ powers[0])
    return torch.stack(powers, dim=3)


def _normalise(x: Tensor, eps: float = 1e-5) -> Tensor:
    return layer_norm(x, x.shape[-1:], eps=eps)


def _diagonal(pairs: Tensor) -> Tensor:
    return pairs.diagonal(dim1=1, dim2=2).mT


def _add_to_diagonal(pairs: Tensor, nodes: Tensor) -> Tensor:
    return pairs.diagonal_scatter((_diagonal(pairs) + nodes).mT, dim1=1, dim2=2)
