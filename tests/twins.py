"""Slow twins, written from the definitions. They share no code with the package."""

from functools import cache
from itertools import combinations, pairwise, permutations, product
from math import inf, prod

import torch
from torch.nn.functional import pad


@cache
def growth_strings(length):
    """Every string in which no digit exceeds all those before it by more than one, sorted."""
    return [
        string
        for string in product(*(range(place + 1) for place in range(length)))
        if all(digit <= max(string[:place], default=-1) + 1 for place, digit in enumerate(string))
    ]


def operator_matrix(string, in_order, n, basis="diagram", aggr="sum"):
    """The full ``[n^out_order, n^in_order]`` matrix of one operator."""
    tuples = all_tuples(n, len(string))
    member = torch.ones(len(tuples), dtype=torch.bool)
    for a, b in combinations(range(len(string)), 2):
        if string[a] == string[b]:
            member &= tuples[:, a] == tuples[:, b]
        elif basis == "orbit":
            member &= tuples[:, a] != tuples[:, b]
    matrix = member.double().view(n**in_order, n ** (len(string) - in_order)).t()
    summed = set(string[:in_order]) - set(string[in_order:])
    return matrix / max(n, 1) ** len(summed) if aggr == "mean" else matrix


@cache
def all_tuples(n, length):
    tuples = list(product(range(n), repeat=length))
    return torch.tensor(tuples, dtype=torch.long).view(len(tuples), length)


@cache
def operator_matrices(in_order, out_order, n, basis, aggr):
    strings = growth_strings(in_order + out_order)
    return torch.stack([operator_matrix(string, in_order, n, basis, aggr) for string in strings])


def extremes(matrices, entries, aggr):
    """The extreme of the entries that each row of each matrix would sum; zero if there are none."""
    sign, members = {"max": 1, "min": -1}[aggr], matrices.bool().unsqueeze(-1)
    candidates = pad(torch.where(members, sign * entries, -inf), (0, 0, 0, 1), value=-inf)
    return torch.where(members.any(2), sign * candidates.amax(2), 0)


def apply_operators(weight, dense, n, out_order, basis, aggr):
    in_order, entries = dense.dim() - 1, dense.reshape(-1, dense.size(-1))
    matrices = operator_matrices(in_order, out_order, n, basis, aggr).to(dense.dtype)
    pooled = extremes(matrices, entries, aggr) if aggr in ("max", "min") else matrices @ entries
    rows = torch.einsum("poc,pcd->od", pooled, weight)
    return rows.reshape(*[n] * out_order, weight.size(-1))


def bias_tensor(bias, n, order, basis):
    return apply_operators(bias.unsqueeze(1), bias.new_ones(1), n, order, basis, "sum")


def linear(layer, dense, n):
    out = apply_operators(layer.weight, dense, n, layer.out_order, layer.basis, layer.aggr)
    if layer.bias is None:
        return out
    return out + bias_tensor(layer.bias, n, layer.out_order, layer.basis)


def universal_layer(layer, dense, n, act):
    basis = next(iter(layer.lift.values())).basis
    return bias_tensor(layer.bias, n, layer.out_order, basis) + sum(
        linear(layer.project[k], act(linear(layer.lift[k], dense, n)), n) for k in layer.lift
    )


def kronecker_layer(layer, dense, n, act):
    """Forms the outer product."""
    outer = dense.new_ones(layer.hidden_channels)
    for lift in layer.lift:
        factor = act(linear(lift, dense, n))
        outer = outer.view(*outer.shape[:-1], *[1] * lift.out_order, outer.size(-1)) * factor
    return linear(layer.project, outer, n) + bias_tensor(layer.bias, n, layer.out_order, "diagram")


def clique(sides, factors):
    """The sum, over all nodes but the first two, of the product of the ``[n, n, C]`` factors."""
    letters = ",".join("".join("ijklm"[node] for node in side) + "c" for side in sides)
    return torch.einsum(f"{letters}->ijc", *factors)


def edit_distance(a, b, node_cost):
    """Tries every relabelling."""
    n, order, added = max(len(a), len(b)), a.dim(), abs(len(a) - len(b))
    a, b = (pad(tensor.double(), (0, n - len(tensor)) * order) for tensor in (a, b))
    relabellings = torch.tensor(list(permutations(range(n))), dtype=torch.long)
    relabelled = b[relabellings[:, all_tuples(n, order)].unbind(2)]
    return node_cost * added + (a.flatten() - relabelled).abs().sum(1).min().item()


def adjacency(n, edge_index, features):
    dense = features.new_zeros(n, n, features.size(1))
    for (source, target), row in zip(edge_index.t().tolist(), features, strict=True):
        dense[source, target] = dense[source, target] + row
    return dense


def universal_conv(conv, data, act):
    """The formula in the docstring, on one graph."""
    n, order, weight = data.num_nodes, conv.order, data.edge_weight[:, None]
    edges = adjacency(n, data.edge_index, torch.cat([weight, data.edge_attr], dim=1))
    lifted = linear(conv.lift_nodes, data.x, n) if conv.in_channels else 0
    hidden = act(linear(conv.lift_edges, edges, n) + lifted)
    sums = []
    for steps in range(1, max(order, 2)):
        total = hidden.new_zeros(n, hidden.size(-1))
        for walk in product(range(n), repeat=steps + 1):
            entry = (walk[:1] * (order - len(walk)) + walk)[:order]
            total[walk[-1]] += prod(edges[u, v, 0] for u, v in pairwise(walk)) * hidden[entry]
        sums.append(total)
    root = conv.lin_root(data.x) if conv.in_channels else 0
    local = root + conv.lin_walks(torch.cat(sums, dim=1))
    return (linear(conv.project, hidden, n) + local) / 4


def dense_input(data):
    n, features = data.num_nodes, torch.cat([data.edge_weight[:, None], data.edge_attr], dim=1)
    channels = adjacency(n, data.edge_index, features), torch.eye(n)[..., None] * data.x
    return torch.cat(channels, dim=2)


def universal_gnn(model, data, act):
    """The model's whole output tensor on one graph."""
    out = universal_layer(model.layer, dense_input(data), data.num_nodes, act)
    return out[tuple(data.edge_index)] if model.level == "edge" else out


def einsum(equation, tensors, n, mean=False):
    """On one graph's ``[n, ..., n, C]`` tensors. Identity matrices tie the output's axes."""
    inputs, output = equation.split("->")
    places, eye = "ABCDEFGH"[: len(output)], torch.eye(n, dtype=tensors[0].dtype)
    subscripts = [each + "Z" for each in inputs.split(",")]
    subscripts += [letter + place for letter, place in zip(output, places, strict=True)]
    out = torch.einsum(f"{','.join(subscripts)}->{places}Z", *tensors, *[eye] * len(output))
    return out / max(n, 1) ** len(set(inputs) - set(output + ",")) if mean else out
