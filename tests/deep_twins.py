"""Slow twins of the deep models, on one graph. They share no code with the package."""

import itertools

import torch
from local_twins import distances, within
from torch.nn.functional import layer_norm, linear
from twins import adjacency, dense_input, extremes
from twins import linear as equivariant_linear


def dense(layer, values):
    return linear(values, layer.weight, layer.bias)


def standard_scores(pairs, eps=0.02, mask=None):
    kept = pairs.flatten(0, 1) if mask is None else pairs[mask[..., 0]]
    return (pairs - kept.mean(0)) / ((kept - kept.mean(0)).square().mean(0) + eps).sqrt()


def normalised(values, eps=1e-5):
    return layer_norm(values, values.shape[-1:], eps=eps)


def with_one(x):
    return torch.cat([x.new_ones(len(x), 1), x], dim=1)


def kronecker_block(block, pairs, act, mask=None, near=None, weight=1):
    """Off the ``mask``, entries are read as zeros, and those of the result mean nothing."""
    n, eye = len(pairs), torch.eye(len(pairs))[..., None]
    mask = torch.ones(n, n, 1, dtype=torch.bool) if mask is None else mask
    scores = standard_scores(pairs, mask=mask) if block.norm == "graph" else normalised(pairs, 0.02)
    own, hidden = dense(block.lin_pair, scores), 0
    for k, formula in [(3, "ikc,kjc->ijc"), (4, "ikc,ilc,kjc,ljc,klc->ijc")][: len(block.factors)]:
        factors = [dense(layer, scores) for layer in block.factors[str(k)]]
        factors = [(each if block.gated else act(each)) * mask * weight for each in factors]
        product = torch.einsum(formula, *factors)
        if block.product == "edges":
            a, b = factors
            product = torch.einsum(formula, a * near, b) + torch.einsum(formula, a, b * near)
        if block.norm == "graph":
            product = standard_scores(product / (int(mask.sum()) / n) ** ((k - 2) / 2), mask=mask)
        elif block.norm == "layer":
            product = normalised(product, 0.02)
        elif k == 4:
            product = product / mask.sum(1, keepdim=True)
        hidden = hidden + dense(block.lin_products[str(k)], product)
    pairs = pairs + dense(block.lin_out, act(own) * hidden if block.gated else act(own + hidden))
    nodes = normalised(pairs.diagonal().T)
    return pairs + eye * dense(block.node_out, act(dense(block.node_in, nodes)))


def tuple_block(block, state, act):
    k, n, axes = state.dim() - 1, len(state), list(range(state.dim() - 1))

    def norm(values):
        if block.norm == "graph":
            return standard_scores(values.flatten(1, k - 1)).view_as(values)
        return normalised(values, 0.02)

    z, operands = norm(state), []
    for place, layer in enumerate(block.factors[str(k + 1)]):
        factor = dense(layer, z) if block.gated else act(dense(layer, z))
        operands += [factor, [*axes[:place], k, *axes[place + 1 :], k + 1]]
    sums = torch.einsum(*operands, [*axes, k + 1])
    sums = sums if block.norm == "pair" else norm(sums / n**0.5 if block.norm == "graph" else sums)
    own, hidden = dense(block.lin_pair, z), dense(block.lin_products[str(k + 1)], sums)
    state = state + dense(block.lin_out, act(own) * hidden if block.gated else act(own + hidden))
    diagonal = (torch.arange(n),) * k
    update = dense(block.node_out, act(dense(block.node_in, normalised(state[diagonal]))))
    return state.index_put(diagonal, update, accumulate=True)


def tuple_states(model, pairs, act):
    """The pairs after each layer."""
    n, k = len(pairs), model.state_order
    if not n:
        return [pairs] * model.num_layers
    maps = list(zip(model.tuples.lins, itertools.combinations(range(k), 2), strict=True))
    tuples = itertools.product(range(n), repeat=k)
    entries = [sum(dense(lin, pairs[t[a], t[b]]) for lin, (a, b) in maps) for t in tuples]
    state, states = torch.stack(entries).view(*[n] * k, -1), []
    i, j = torch.arange(n)[:, None], torch.arange(n)
    for block in model.blocks:
        state = tuple_block(block, state, act)
        states.append(state[(i, *[j] * (k - 1))] + state.flatten(2, -2).mean(2))
    return states


def edge_matrix(layer, data):
    features = torch.cat([data.edge_weight[:, None], data.edge_attr], dim=1)
    return dense(layer, adjacency(data.num_nodes, data.edge_index, features))


def hop_counts(layer, data, hops):
    return layer.weight.T[distances(data.edge_index, data.num_nodes).clamp(max=hops).long()]


def ends(nodes):
    first, second = nodes.chunk(2, dim=1)
    return first[:, None] + second


def read_rows(pairs, mask):
    if mask is None:
        return torch.cat([pairs.diagonal().T, pairs.mean(1)], dim=1)
    sums = (pairs * mask).sum(1) / mask.sum(1).double().sqrt()
    return normalised(torch.cat([pairs.diagonal().T, sums], dim=1))


def model_rows(model, data, pairs, mask):
    if model.blocks[0].norm != "layer":
        return read_rows(pairs, mask)
    terms = pairs * data.get("pair_weight", 1) * (1 if mask is None else mask)
    return torch.cat([pairs.diagonal().T, terms.sum(1) / 4], dim=1)


def gcn_matrix(data):
    received = adjacency(data.num_nodes, data.edge_index, data.edge_weight[:, None])[..., 0].T
    degrees = 1 + received.sum(1).abs()
    return (received + torch.eye(data.num_nodes)) / degrees.outer(degrees).sqrt()


def node_update(module, own, rows, x, act):
    update = dense(module.lin_out, act(own + dense(module.lin_pairs, rows))).tanh()
    width = 1 + x.size(1)
    return update * (x.square().sum(1, keepdim=True) / width + width**-2).sqrt()


def kronecker_conv(conv, data, act):
    x, mask = with_one(data.x), within(data, conv.hops)
    own, nodes, messages = dense(conv.lin_nodes, x).split(conv.lin_nodes.widths, dim=1)
    z = nodes + hop_counts(conv.lin_hops, data, conv.hops)
    z = act(z + edge_matrix(conv.lin_edges, data).transpose(0, 1)) * mask
    sums = torch.einsum("ijc,ikc,kjc->ic", z, z, dense(conv.lin_factor, z) * mask)
    update = node_update(conv.node_update, own, normalised(sums, 16), data.x, act)
    return gcn_matrix(data) @ messages + update + conv.bias


def walks(data, steps):
    sizes = adjacency(data.num_nodes, data.edge_index, data.edge_weight[:, None])[..., 0].abs()
    step = sizes / (sizes.sum(1, keepdim=True) + (sizes == 0).all(1, keepdim=True))
    return torch.stack([step.matrix_power(t + 1) for t in range(steps)], dim=2)


def pair_features(model, data):
    features, steps = model.features, model.walk_length
    pairs = ends(dense(features.ends, with_one(data.x)))
    if model.pair_dim:
        pairs = pairs + dense(features.given, data.pair_attr)
    if steps:
        pairs = pairs + dense(features.walks, walks(data, steps))
    if steps and not model.hops:
        counts = distances(data.edge_index, data.num_nodes)[..., None] == torch.arange(steps + 1)
        pairs = pairs + dense(features.hops, counts.double())
    return pairs


def kronecker_states(model, data, act, mask):
    """Of the pairs and the wide path, after each layer."""
    eye, path = torch.eye(data.num_nodes)[..., None], getattr(model, "wide_path", None)
    along, against = edge_matrix(model.embedding.edges, data).split(model.hidden_channels, dim=2)
    pairs = along + against.transpose(0, 1) + eye * dense(model.embedding.nodes, with_one(data.x))
    if model.hops:
        pairs = pairs + hop_counts(model.lin_hops, data, model.hops)
    if model.pair_dim or model.walk_length:
        pairs = pairs + pair_features(model, data)
    if model.state_order > 2:
        return [(each, data.x[:, :0]) for each in tuple_states(model, pairs, act)]
    states, near = [], within(data, 1) if model.hops else None
    first = nodes = act(dense(path.lin_in, with_one(data.x))) if path else data.x[:, :0]
    for t, block in enumerate(model.blocks):
        if path:
            pairs = pairs + dense(path.lin_ends[t], nodes)
        if data.num_nodes:
            pairs = kronecker_block(block, pairs, act, mask, near, data.get("pair_weight", 1))
        if path:
            own, rows = dense(path.lin_own[t], nodes), model_rows(model, data, pairs, mask)
            update = node_update(path.updates[t], own, rows, data.x, act)
            nodes = 0.9 * gcn_matrix(data) @ nodes + 0.1 * first + update
        states.append((pairs, nodes))
    if path and model.level in ("edge", "pair", "link"):
        pairs = pairs + ends(dense(path.lin_last, nodes))
    return [*states[:-1], (pairs, nodes)]


def jump(model, layers):
    if model.jk_mode == "lstm":
        return model.jk([each.flatten(0, -2) for each in layers]).view_as(layers[0])
    joined = {"cat": torch.cat(layers, dim=-1), "max": torch.stack(layers).amax(0)}
    return joined.get(model.jk_mode, layers[-1])


def pool(model, nodes):
    if not hasattr(model, "readout"):
        return nodes.sum(0)
    ways = {
        "SumAggregation": lambda: nodes.sum(0) / 4,
        "MeanAggregation": lambda: 4 * nodes.sum(0) / max(len(nodes), 1),
        "MaxAggregation": lambda: 4 * nodes.amax(0) if len(nodes) else nodes.sum(0),
    }
    return torch.cat([ways[type(aggr).__name__]() for aggr in model.readout.aggrs])


def kronecker_gnn(model, data, act):
    mask = within(data, model.hops) if model.hops else None
    states = kronecker_states(model, data, act, mask)
    if model.level == "node" and model.node_channels:
        return dense(model.lin_out, jump(model, [nodes for _, nodes in states]))
    if model.level in ("node", "graph"):
        layers = [
            torch.cat([model_rows(model, data, pairs, mask), nodes], 1) for pairs, nodes in states
        ]
        rows = act(dense(model.lin_nodes, jump(model, layers)))
        rows = pool(model, rows) if model.level == "graph" else rows
    else:
        rows = jump(model, [normalised(pairs) if model.hops else pairs for pairs, _ in states])
    out = dense(model.lin_out, act(dense(model.lin_hidden, rows)))
    if model.level == "pair" and model.hops:
        return out * mask
    return out[tuple(data.edge_index)] if model.level == "edge" else out


def all_links(model, data, act):
    """The answer for each pair of nodes."""
    mask, head = within(data, model.hops) if model.hops else None, model.links
    pairs, wide = kronecker_states(model, data, act, mask)[-1]
    features, matrix = dense(head.likeness.lin, with_one(data.x)), gcn_matrix(data)
    mixed = sum(s * matrix.matrix_power(t) for t, s in enumerate(head.likeness.shares)) @ features
    directions = mixed / (mixed.square().sum(1, keepdim=True) + 1e-8).sqrt()
    cosines, z = (directions @ directions.T)[..., None] * bool(data.x.size(1)), normalised(pairs)
    rows = [z if mask is None else z * mask, wide[:, None] * wide, cosines]
    if model.hops:
        a, b = (act(dense(head.lin_factors, z)) * mask).chunk(2, dim=2)
        rows.append(normalised(torch.einsum("ikc,kjc->ijc", a, b), 16))
    nodes = dense(head.lin_ends, torch.cat([read_rows(pairs, mask), wide], dim=1))
    hidden = act(dense(head.scorer.lin_pair, torch.cat(rows, dim=2)) + ends(nodes))
    out = dense(head.scorer.lin_out, act(dense(head.scorer.lin_hidden, hidden)))
    return out + 8 * data.x.size(1) / (data.x.size(1) + 16) * cosines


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
