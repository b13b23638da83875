"""Slow twins of the deep models, on one graph. They share no code with the package.

A twin takes the arguments that a test asked for, and resolves the documented defaults itself. It
reads nothing from the module under test but its weights, by name. So a module that ignores an
option differs from its twin.
"""

import itertools
from dataclasses import KW_ONLY, dataclass

import torch
from local_twins import distances, within
from path_twins import branch
from torch.nn.functional import layer_norm, linear
from torch_geometric.nn import MultiAggregation
from twins import adjacency, apply_operators, bias_tensor, dense_input, extremes

# Where each part of KroneckerGNN keeps its weights.
PARTS = {
    "embedding": "embedding",
    "lin_hops": "lin_hops",
    "features": "features",
    "tuples": "tuples",
    "blocks": "blocks",
    "wide_path": "wide_path",
    "jk": "head.jk",
    "lin_nodes": "head.lin_nodes",
    "lin_hidden": "head.lin_hidden",
    "lin_out": "lin_out",
    "links": "links",
}


def ask_for(module_class, *args, **kwargs):
    """Returns a new module, with a note of its arguments. Copies of the module keep the note."""
    module = module_class(*args, **kwargs)
    module.asked_for = args, kwargs
    return module


def twin_of(module):
    """Returns the twin of a module that ``ask_for`` built."""
    args, kwargs = module.asked_for
    weights = Weights(dict(module.named_parameters(remove_duplicate=False)))
    return DEEP_TWINS[type(module).__name__](weights, *args, **kwargs)


@dataclass
class Weights:
    """The parameters whose names start with ``prefix``. A call applies them as a ``Linear``."""

    parameters: dict
    prefix: str = ""

    def __getitem__(self, name):
        return Weights(self.parameters, f"{self.prefix}{name}.")

    def tensor(self, name):
        return self.parameters[self.prefix + name]

    def __call__(self, values):
        return linear(values, self.tensor("weight"), self.parameters.get(self.prefix + "bias"))


def activation(act):
    if not isinstance(act, str):
        return act
    return getattr(torch, act, None) or getattr(torch.nn.functional, act)


def standard_scores(pairs, eps=0.02, mask=None):
    kept = pairs.flatten(0, 1) if mask is None else pairs[mask[..., 0]]
    return (pairs - kept.mean(0)) / ((kept - kept.mean(0)).square().mean(0) + eps).sqrt()


def normalised(values, eps=1e-5):
    return layer_norm(values, values.shape[-1:], eps=eps)


def with_one(x):
    return torch.cat([x.new_ones(len(x), 1), x], dim=1)


def edge_matrix(layer, data):
    features = torch.cat([data.edge_weight[:, None], data.edge_attr], dim=1)
    return layer(adjacency(data.num_nodes, data.edge_index, features))


def hop_counts(layer, data, hops, max_degree=None):
    counts = distances(data.edge_index, data.num_nodes, max_degree).clamp(max=hops).long()
    return layer.tensor("weight").T[counts]


def ends(nodes):
    first, second = nodes.chunk(2, dim=1)
    return first[:, None] + second


def read_rows(pairs, mask):
    if mask is None:
        return torch.cat([pairs.diagonal().T, pairs.mean(1)], dim=1)
    sums = (pairs * mask).sum(1) / mask.sum(1).double().sqrt()
    return normalised(torch.cat([pairs.diagonal().T, sums], dim=1))


def gcn_matrix(data):
    received = adjacency(data.num_nodes, data.edge_index, data.edge_weight[:, None])[..., 0].T
    degrees = 1 + received.sum(1).abs()
    return (received + torch.eye(data.num_nodes)) / degrees.outer(degrees).sqrt()


def mean_squares(x):
    width = 1 + x.size(1)
    return x.square().sum(1, keepdim=True) / width + width**-2


def strength(x):
    return 1 / (1 + (0.06 / mean_squares(x)) ** 4)


def node_update(weights, from_nodes, rows, x, act):
    update = weights["lin_out"](act(from_nodes + weights["lin_pairs"](rows)))
    return 0.2 * mean_squares(x).sqrt() * update.tanh() + 0.8 * update * strength(x)


def walks(data, steps, mask=None):
    """With a ``mask``, a walk counts if the ends of each half, quarter and so on are in it."""
    sizes = adjacency(data.num_nodes, data.edge_index, data.edge_weight[:, None])[..., 0].abs()
    step = sizes / (sizes.sum(1, keepdim=True) + (sizes == 0).all(1, keepdim=True))

    def power(t, of):
        if t == 1 or mask is None:
            return step.matrix_power(t)
        half = -(-of // 2)
        return power(t, half) if t <= half else power(t - half, half) @ power(half, half) * mask

    return torch.stack([power(t + 1, steps) for t in range(steps)], dim=2)


def lstm(weights, direction, sequence):
    """Returns the hidden state after each step of one direction of torch's ``LSTM``."""
    names = "weight_ih", "bias_ih", "weight_hh", "bias_hh"
    affine = [weights.tensor(f"{name}_{direction}") for name in names]
    hidden = cell = affine[2].new_zeros(affine[2].size(1))
    for values in sequence:
        gates = linear(values, *affine[:2]) + linear(hidden, *affine[2:])
        write, keep, candidate, read = gates.chunk(4, dim=-1)
        cell = keep.sigmoid() * cell + write.sigmoid() * candidate.tanh()
        hidden = read.sigmoid() * cell.tanh()
        yield hidden


def aggregation_names(readout):
    if isinstance(readout, MultiAggregation):
        readout = list(readout.aggrs)
    if isinstance(readout, list):
        return [name for part in readout for name in aggregation_names(part)]
    if isinstance(readout, str):
        return [readout]
    return [type(readout).__name__.removesuffix("Aggregation").lower()]


def maxima(level, pairs, edge_index):
    if level in ("edge", "pair"):
        return pairs[tuple(edge_index)] if level == "edge" else pairs
    eye = torch.eye(len(pairs))
    parts = torch.stack([eye, 1 - eye]).unsqueeze(1)
    parts = parts * eye.unsqueeze(2) if level == "node" else parts
    return torch.cat(list(extremes(parts.flatten(2), pairs.flatten(0, 1), "max")), dim=1)


@dataclass
class KroneckerBlockTwin:
    weights: Weights
    channels: int
    _: KW_ONLY
    order: int = 3
    act: object = "relu"
    norm: str = "graph"
    product: str = "pairs"
    gated: bool = False
    state_order: int = 2
    pace: float = 1

    def __post_init__(self):
        self.act = activation(self.act)

    def __call__(self, state, mask=None, near=None, weight=1):
        """Off the ``mask``, entries are read as zeros, and those of the result mean nothing."""
        if self.state_order > 2:
            return self.on_tuples(state)
        n = len(state)
        mask = torch.ones(n, n, 1, dtype=torch.bool) if mask is None else mask
        is_graph_norm = self.norm == "graph"
        scores = standard_scores(state, mask=mask) if is_graph_norm else normalised(state, 0.02)
        formulas, products = {3: "ikc,kjc->ijc", 4: "ikc,ilc,kjc,ljc,klc->ijc"}, {}
        for k in range(3, self.order + 1):
            count = len(formulas[k].split(","))
            factors = [factor * mask * weight for factor in self.factors(scores, k, count)]
            product = torch.einsum(formulas[k], *factors)
            if self.product == "edges":
                a, b = factors
                product = torch.einsum(formulas[k], a * near, b)
                product = product + torch.einsum(formulas[k], a, b * near)
            if is_graph_norm:
                terms = (int(mask.sum()) / n) ** (k - 2)
                product = standard_scores(product / terms**0.5, mask=mask)
            elif self.norm == "layer":
                product = normalised(product, 0.02)
            elif k == 4:
                product = product / mask.sum(1, keepdim=True)
            products[k] = product
        return self.update(state, scores, products)

    def on_tuples(self, state):
        k, axes = self.state_order, list(range(self.state_order))

        def norm(values):
            if self.norm == "graph":
                return standard_scores(values.flatten(1, k - 1)).view_as(values)
            return normalised(values, 0.02)

        scores, operands = norm(state), []
        for place, factor in enumerate(self.factors(scores, k + 1, k)):
            operands += [factor, [*axes[:place], k, *axes[place + 1 :], k + 1]]
        sums = torch.einsum(*operands, [*axes, k + 1])
        if self.norm != "pair":
            sums = norm(sums / len(state) ** 0.5 if self.norm == "graph" else sums)
        return self.update(state, scores, {k + 1: sums})

    def factors(self, scores, k, count):
        factors = [self.weights["factors"][k][place](scores) for place in range(count)]
        return factors if self.gated else [self.act(factor) for factor in factors]

    def update(self, state, scores, products):
        """Returns the state after the residual MLP on all entries, and the one on the diagonal."""
        weights, act = self.weights, self.act
        direct = self.pace * weights["lin_pair"](scores)
        mixed = sum(weights["lin_products"][k](product) for k, product in products.items())
        hidden = act(direct) * mixed if self.gated else act(direct + mixed)
        state = state + weights["lin_out"](hidden)
        diagonal = (torch.arange(len(state)),) * self.state_order
        hidden = act(self.pace * weights["node_in"](normalised(state[diagonal])))
        update = weights["node_out"](hidden)
        return state.index_put(diagonal, update, accumulate=True)


@dataclass(kw_only=True)
class WithBranchTwin:
    """The options of the branch on pairs."""

    hops: int = 2
    max_degree: int | None = 16
    edge_dim: int | None = None
    pair_channels: int = 16
    act: object = "relu"

    def correction(self, weights, data):
        return branch(weights["pairs"], data, self.hops, self.max_degree, activation(self.act))


@dataclass
class KroneckerConvTwin(WithBranchTwin):
    weights: Weights
    in_channels: int
    out_channels: int

    def __call__(self, data):
        """A node has one loop. If it came with some that have weights, it has their sum."""
        values = torch.stack([data.edge_weight, torch.ones_like(data.edge_weight)], dim=1)
        sums, counts = adjacency(data.num_nodes, data.edge_index, values).permute(2, 1, 0)
        loops = sums.where((counts > 0) & data.is_weighted, 1)
        received = loops.where(torch.eye(data.num_nodes, dtype=torch.bool), sums)
        scales = received.sum(1).abs().rsqrt()
        conv, x = self.weights["conv"], data.x if data.x.size(1) else with_one(data.x)
        passed = scales[:, None] * received * scales @ conv["lin"](x) + conv.tensor("bias")
        return passed + self.correction(self.weights, data)


@dataclass
class StackTwin:
    """The arguments that all deep models take."""

    weights: Weights
    in_channels: int
    hidden_channels: int
    num_layers: int
    out_channels: int | None = None
    _: KW_ONLY
    level: str = "node"
    edge_dim: int | None = None


@dataclass(kw_only=True)
class KroneckerGNNTwin(StackTwin):
    order: int = 3
    act: object = "silu"
    hops: int | None = None
    max_degree: object = "auto"
    node_channels: int | None = None
    product: str | None = None
    gated: bool = True
    norm: str | None = None
    pair_dim: int | None = None
    walk_length: int | None = None
    jk: str | None = None
    readout: object = None
    ckpt_grad: bool = False
    state_order: int = 2
    pace: float | None = None

    def __post_init__(self):
        self.act = activation(self.act)
        if self.max_degree == "auto":
            self.max_degree = None if self.level == "link" else 16
        if self.node_channels is None:
            is_wide = self.hops and self.level != "graph"
            self.node_channels = max(2 * self.hidden_channels, 64) if is_wide else 0
        if self.walk_length is None:
            steps = min(2 * self.hops, 8) if self.hops else 8
            self.walk_length = 0 if self.level == "link" or self.pair_dim else steps
        if self.pair_dim and self.readout is None:
            self.readout = "sum"
        if self.product is None:
            is_for_links = self.hops and self.level == "link" and self.order == 3
            self.product = "edges" if is_for_links else "pairs"
        if self.norm is None:
            self.norm = "pair" if self.hops else "graph"
        if self.pace is None:
            self.pace = 1 if self.norm == "graph" else 1 / 4

    def __call__(self, data):
        """Returns the output on one graph. For links, that is the answer for each pair of nodes."""
        states, mask, act = self.states(data), self.mask(data), self.act
        if self.level == "link":
            return self.links(data, *states[-1])
        if self.level == "node" and self.node_channels:
            wide = self.jump([nodes for _, nodes in states])
            return self.part("lin_out")(wide * (1 - strength(data.x) * (1 - self.pace**0.5)))
        if self.level in ("node", "graph"):
            layers = [torch.cat([self.rows(data, pairs), nodes], 1) for pairs, nodes in states]
            rows = act(self.part("lin_nodes")(self.jump(layers)) * self.pace)
            rows = self.pool(rows) if self.level == "graph" else rows
        else:
            rows = self.jump([normalised(pairs) if self.hops else pairs for pairs, _ in states])
        out = self.part("lin_out")(act(self.part("lin_hidden")(rows) * self.pace))
        if self.level == "pair" and self.hops:
            return out * mask
        return out[tuple(data.edge_index)] if self.level == "edge" else out

    def part(self, name):
        return self.weights[PARTS[name]]

    def mask(self, data):
        return within(data, self.hops, self.max_degree) if self.hops else None

    def blocks(self):
        names = "order", "act", "norm", "product", "gated", "state_order", "pace"
        options = {name: getattr(self, name) for name in names}
        return [
            KroneckerBlockTwin(self.part("blocks")[layer], self.hidden_channels, **options)
            for layer in range(self.num_layers)
        ]

    def first_pairs(self, data):
        embedding, features, steps = self.part("embedding"), self.part("features"), self.walk_length
        along, against = edge_matrix(embedding["edges"], data).split(self.hidden_channels, dim=2)
        diagonal = torch.eye(data.num_nodes)[..., None] * embedding["nodes"](with_one(data.x))
        pairs = along + against.transpose(0, 1) + diagonal
        if self.hops:
            pairs = pairs + hop_counts(self.part("lin_hops"), data, self.hops, self.max_degree)
        if self.pair_dim or steps:
            pairs = pairs + ends(features["ends"](with_one(data.x)))
        if self.pair_dim:
            pairs = pairs + features["given"](data.pair_attr)
        if steps:
            is_capped, reach = self.hops and self.max_degree, max(self.hops or 0, -(-steps // 2))
            mask = within(data, reach, self.max_degree)[..., 0] if is_capped else None
            pairs = pairs + features["walks"](walks(data, steps, mask))
        if steps and not self.hops:
            hops = distances(data.edge_index, data.num_nodes)[..., None]
            pairs = pairs + features["hops"]((hops == torch.arange(steps + 1)).double())
        return pairs

    def states(self, data):
        """Returns the pairs and the wide path after each layer."""
        pairs, nodes, path = self.first_pairs(data), data.x[:, :0], self.part("wide_path")
        if self.state_order > 2:
            return [(state, nodes) for state in self.pairs_of_tuples(pairs)]
        states, near = [], within(data, 1) if self.hops else None
        if self.node_channels:
            first = nodes = self.act(path["lin_in"](with_one(data.x)))
            assert nodes.size(1) == self.node_channels
        for layer, block in enumerate(self.blocks()):
            if self.node_channels:
                pairs = pairs + path["lin_ends"][layer](nodes).tanh() / 2
            if data.num_nodes:
                pairs = block(pairs, self.mask(data), near, data.get("pair_weight", 1))
            if self.node_channels:
                from_nodes, rows = path["lin_own"][layer](nodes), self.rows(data, pairs)
                update = node_update(path["updates"][layer], from_nodes, rows, data.x, self.act)
                nodes = 0.9 * gcn_matrix(data) @ nodes + 0.1 * first + update
            states.append((pairs, nodes))
        if self.node_channels and self.level in ("edge", "pair", "link"):
            states[-1] = pairs + ends(path["lin_last"](nodes)), nodes
        return states

    def pairs_of_tuples(self, pairs):
        """Returns the pairs that are read from the state on tuples after each layer."""
        n, k, maps = len(pairs), self.state_order, self.part("tuples")["lins"]
        if not n:
            return [pairs] * self.num_layers
        places = list(enumerate(itertools.combinations(range(k), 2)))
        entries = [
            sum(maps[number](pairs[nodes[a], nodes[b]]) for number, (a, b) in places)
            for nodes in itertools.product(range(n), repeat=k)
        ]
        state, states = torch.stack(entries).view(*[n] * k, -1), []
        i, j = torch.arange(n)[:, None], torch.arange(n)
        for block in self.blocks():
            state = block(state)
            states.append(state[(i, *[j] * (k - 1))] + state.flatten(2, -2).mean(2))
        return states

    def rows(self, data, pairs):
        """Returns what each node reads of the pairs."""
        mask = self.mask(data)
        if self.norm != "layer":
            return read_rows(pairs, mask)
        terms = pairs * data.get("pair_weight", 1) * (1 if mask is None else mask)
        return torch.cat([pairs.diagonal().T, terms.sum(1) / 4], dim=1)

    def jump(self, layers):
        if self.jk == "lstm":
            weights = self.part("jk")
            forwards = torch.stack(list(lstm(weights["lstm"], "l0", layers)))
            backwards = torch.stack(list(lstm(weights["lstm"], "l0_reverse", layers[::-1])))
            shares = weights["att"](torch.cat([forwards, backwards.flip(0)], dim=-1)).softmax(0)
            return (shares * torch.stack(layers)).sum(0)
        joined = {"cat": torch.cat(layers, dim=-1), "max": torch.stack(layers).amax(0)}
        return joined.get(self.jk, layers[-1])

    def pool(self, nodes):
        if self.readout in ("sum", "add"):
            return nodes.sum(0)
        if self.readout is None:
            others = (nodes.mean(0), nodes.amax(0)) if len(nodes) else (nodes.sum(0),) * 2
            return torch.cat([nodes.sum(0) / 4, *others])
        pooled = {
            "sum": nodes.sum(0) / 4,
            "mean": 4 * nodes.sum(0) / max(len(nodes), 1),
            "max": 4 * nodes.amax(0) if len(nodes) else nodes.sum(0),
        }
        return torch.cat([pooled[name] for name in aggregation_names(self.readout)])

    def links(self, data, pairs, wide):
        head, mask, act = self.part("links"), self.mask(data), self.act
        matrix, shares = gcn_matrix(data), head["likeness"].tensor("shares")
        smoothing = sum(share * matrix.matrix_power(t) for t, share in enumerate(shares))
        mixed = smoothing @ head["likeness"]["lin"](with_one(data.x))
        directions = mixed / (mixed.square().sum(1, keepdim=True) + 1e-8).sqrt()
        cosines = (directions @ directions.T)[..., None] * bool(data.x.size(1))
        z = normalised(pairs)
        rows = [z if mask is None else z * mask, wide[:, None] * wide, cosines]
        if self.hops:
            a, b = (act(head["lin_factors"](z)) * mask).chunk(2, dim=2)
            rows.append(normalised(torch.einsum("ikc,kjc->ijc", a, b), 16))
        nodes = head["lin_ends"](torch.cat([read_rows(pairs, mask), wide], dim=1))
        scorer = head["scorer"]
        hidden = act(scorer["lin_pair"](torch.cat(rows, dim=2)) + ends(nodes))
        out = scorer["lin_out"](act(scorer["lin_hidden"](hidden)))
        return out + 8 * data.x.size(1) / (data.x.size(1) + 16) * cosines


@dataclass(kw_only=True)
class IGNTwin(StackTwin):
    mlp_channels: tuple = (512, 256)

    def __call__(self, data):
        pairs, n, head = dense_input(data), data.num_nodes, self.weights["head"]
        for number in range(self.num_layers):
            layer = self.weights["layers"][number]
            pairs = apply_operators(layer.tensor("weight"), pairs, n, 2, "diagram", "mean")
            pairs = (pairs + bias_tensor(layer.tensor("bias"), n, 2, "diagram")).relu()
        rows = maxima(self.level, pairs, data.edge_index)
        for number, width in enumerate(self.mlp_channels):
            rows = head[2 * number](rows).relu()
            assert rows.size(-1) == width
        return head[2 * len(self.mlp_channels)](rows)


class PPGNTwin(StackTwin):
    def __call__(self, data):
        pairs, out = dense_input(data), 0
        for layer in range(self.num_layers):
            block = self.weights["blocks"][layer]
            mlps = block["factors"][0], block["factors"][1]
            a, b = (mlp[2](mlp[0](pairs).relu()).relu() for mlp in mlps)
            pairs = block["skip"](torch.cat([pairs, torch.einsum("ikc,kjc->ijc", a, b)], dim=2))
            out = out + self.weights["heads"][layer](maxima(self.level, pairs, data.edge_index))
        return out


DEEP_TWINS = {
    "KroneckerBlock": KroneckerBlockTwin,
    "KroneckerConv": KroneckerConvTwin,
    "KroneckerGNN": KroneckerGNNTwin,
    "IGN": IGNTwin,
    "PPGN": PPGNTwin,
}
