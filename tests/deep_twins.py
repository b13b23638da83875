"""Slow twins of the deep models, on one graph. They share no code with the package."""

import torch
from torch.nn.functional import layer_norm, linear
from twins import adjacency, dense_input, extremes
from twins import linear as equivariant_linear


def dense(layer, values):
    return linear(values, layer.weight, layer.bias)


def standard_scores(pairs, eps=0.02):
    centred = pairs - pairs.mean((0, 1))
    return centred / (centred.square().mean((0, 1)) + eps).sqrt()


def kronecker_block(block, pairs, act):
    n, eye = len(pairs), torch.eye(len(pairs))[..., None]
    scores = standard_scores(pairs)
    hidden = dense(block.lin_pair, scores)
    for k, formula in [(3, "ikc,kjc->ijc"), (4, "ikc,ilc,kjc,ljc,klc->ijc")][: len(block.factors)]:
        factors = [act(dense(layer, scores)) for layer in block.factors[str(k)]]
        product = torch.einsum(formula, *factors) / n ** ((k - 2) / 2)
        hidden = hidden + dense(block.lin_products[str(k)], standard_scores(product))
    pairs = pairs + dense(block.lin_out, act(hidden))
    nodes = layer_norm(pairs.diagonal().T, pairs.shape[2:])
    pairs = pairs + eye * dense(block.node_out, act(dense(block.node_in, nodes)))
    return pairs


def kronecker_gnn(model, data, act):
    n, eye = data.num_nodes, torch.eye(data.num_nodes)[..., None]
    features = torch.cat([data.edge_weight[:, None], data.edge_attr], dim=1)
    edges = dense(model.embedding.edges, adjacency(n, data.edge_index, features))
    along, against = edges.split(model.hidden_channels, dim=2)
    nodes = dense(model.embedding.nodes, torch.cat([data.x.new_ones(n, 1), data.x], dim=1))
    pairs = along + against.transpose(0, 1) + eye * nodes

    for block in model.blocks if n else ():
        pairs = kronecker_block(block, pairs, act)

    rows = pairs[tuple(data.edge_index)] if model.level == "edge" else pairs
    if model.level in ("node", "graph"):
        rows = act(dense(model.lin_nodes, torch.cat([pairs.diagonal().T, pairs.mean(1)], dim=1)))
    rows = rows.sum(0) if model.level == "graph" else rows
    return dense(model.lin_out, act(dense(model.lin_hidden, rows)))


def maxima(level, pairs, edge_index):
    if level in ("edge", "pair"):
        return pairs[tuple(edge_index)] if level == "edge" else pairs
    eye = torch.eye(len(pairs))
    parts = torch.stack([eye, 1 - eye]).unsqueeze(1)
    parts = parts * eye.unsqueeze(2) if level == "node" else parts
    return torch.cat(list(extremes(parts.flatten(2), pairs.flatten(0, 1), "max")), dim=1)


def ign(model, data, _):
    pairs = dense_input(data)
    for layer in model.layers:
        pairs = equivariant_linear(layer, pairs, data.num_nodes).relu()
    rows, (first, _, second, _, last) = maxima(model.level, pairs, data.edge_index), model.head
    return dense(last, dense(second, dense(first, rows).relu()).relu())


def ppgn(model, data, _):
    pairs, out = dense_input(data), 0
    for block, head in zip(model.blocks, model.heads, strict=True):
        a, b = (dense(mlp[2], dense(mlp[0], pairs).relu()).relu() for mlp in block.factors)
        pairs = dense(block.skip, torch.cat([pairs, torch.einsum("ikc,kjc->ijc", a, b)], dim=2))
        out = out + dense(head, maxima(model.level, pairs, data.edge_index))
    return out
