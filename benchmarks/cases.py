"""What is compared, on which graphs, and the targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from torch.nn import Linear, ReLU, Sequential

from benchmarks import padded
from benchmarks.contenders import fresh_batches, packed, pelican, row_wise, sigmoid_pass, stored
from benchmarks.measure import Contender
from benchmarks.users_block import UsersBlock
from benchmarks.workloads import MEDIUM, PAPER, dense_graphs, molecules, proteins, sparse_batch
from examples.networks import ConvNet
from pyg_univgnn.nn import (
    IGN,
    PPGN,
    EquivariantLinear,
    KroneckerGNN,
    KroneckerLayer,
    UniversalGNN,
    UniversalLayer,
)

Contenders = dict[str, Contender]
Formula = Callable[[Mapping[str, float]], float]


class Target(NamedTuple):
    """A figure and its bound, from each contender's seconds in one round or from its peak MB."""

    text: str
    quantity: Literal["time", "memory"]
    figure: Formula
    relation: Literal["at most", "at least"]
    bound: Formula


class Case(NamedTuple):
    title: str
    build: Callable[[], Contenders]
    targets: Sequence[Target] = ()


def at_most(times: float, *others: str) -> Target:
    def figure(seconds: Mapping[str, float]) -> float:
        return seconds["ours"] / sum(seconds[name] for name in others)

    return Target(f"ours / {' + '.join(others)}", "time", figure, "at most", lambda _: times)


def faster(times: float, other: str) -> Target:
    return Target(
        f"{other} / ours", "time", lambda s: s[other] / s["ours"], "at least", lambda _: times
    )


def under(megabytes: float, name: str = "ours") -> Target:
    return Target(f"peak MB, {name}", "memory", lambda mb: mb[name], "at most", lambda _: megabytes)


GROWTH = [
    Target(
        f"growth in {quantity}",
        quantity,
        lambda value: value["ours, 10x"] / value["ours"],
        "at most",
        lambda value: max(1.5 * value["Linear + ReLU, 10x"] / value["Linear + ReLU"], 15),
    )
    for quantity in ("time", "memory")
]


def linear(sizes: Sequence[int], channels: int) -> Contenders:
    layer, graphs = EquivariantLinear(channels, channels), dense_graphs(sizes, channels)
    return {
        "ours": packed(layer, graphs),
        "padded": stored(layer, graphs),
        "pelican-lite": pelican(layer, graphs),
        "Linear": row_wise(Linear(channels, channels), sizes, channels),
    }


def hidden(sizes: Sequence[int], out_order: int = 0, act: str = "sigmoid") -> Contenders:
    layer = UniversalLayer(4, 32, 4, order=3, out_order=out_order, act=act)
    graphs = dense_graphs(sizes, 4)
    return {
        "ours": packed(layer, graphs),
        "padded": stored(layer, graphs),
        "sigmoid pass": sigmoid_pass(32 * sum(n**3 for n in sizes)),
    }


def single(n: int, order: int, width: int) -> Contenders:
    return {
        "ours": packed(UniversalLayer(4, width, 4, order=order), dense_graphs([n], 4)),
        "sigmoid pass": sigmoid_pass(width * n**order),
    }


def kronecker(n: int, width: int) -> Contenders:
    layer = KroneckerLayer(width, width, width, orders=(2, 2), out_order=2)
    return {"ours": packed(layer, dense_graphs([n], width))}


def _ours(order: int, sizes: Sequence[int]) -> Contender:
    """The layer of the other cases at this order, with nothing to agree with."""
    layer = EquivariantLinear(64, 64) if order == 2 else UniversalLayer(4, 32, 4, order=order)
    return Contender(packed(layer, dense_graphs(sizes, layer.in_channels)).step)


def tenfold(order: int) -> Contenders:
    sizes, width = molecules(100), 64 if order == 2 else 32
    plain = Sequential(Linear(width, width), ReLU())
    return {
        "ours": _ours(order, sizes),
        "ours, 10x": _ours(order, sizes * 10),
        "Linear + ReLU": row_wise(plain, sizes, width),
        "Linear + ReLU, 10x": row_wise(plain, sizes * 10, width),
    }


def outlier(order: int) -> Contenders:
    small = molecules(64)
    parts = {"ours": [*small, 200], "small alone": small, "large alone": [200]}
    return {name: _ours(order, sizes) for name, sizes in parts.items()}


def paper_model(draw: Callable[[int], Sequence[int]], order: int) -> Contenders:
    model = UniversalGNN(8, 32, 1, order=order, level="graph")
    batches = [sparse_batch(draw(seed), 8) for seed in range(4)]
    return {
        "ours": fresh_batches(model, batches),
        "padded": fresh_batches(model, batches, partial(padded.graph_model, model)),
    }


def conv_model(draw: Callable[[int], Sequence[int]]) -> Contenders:
    batches = [sparse_batch(draw(seed), 8) for seed in range(4)]
    orders = {"ours, order 2": 2, "ours, order 3": 3, "GINConv": None}
    return {
        name: Contender(fresh_batches(ConvNet(8, 32, 1, order, "graph"), batches).step)
        for name, order in orders.items()
    }


def deep_models(batch_sizes: Sequence[Sequence[int]]) -> Contenders:
    batches = [sparse_batch(sizes, 8) for sizes in batch_sizes]
    models = {
        **{f"KroneckerGNN, order {k}": partial(KroneckerGNN, order=k) for k in (3, 4)},
        "PPGN": PPGN,
        "IGN": IGN,
    }
    return {
        name: Contender(fresh_batches(model(8, 32, 4, 1, level="graph"), batches).step)
        for name, model in models.items()
    }


def recomputed(sizes: Sequence[int], **options: Any) -> Contenders:
    ours, plain = (KroneckerGNN(8, 32, 8, 1, ckpt_grad=on, **options) for on in (True, False))
    plain.load_state_dict(ours.state_dict())
    fresh_batches(ours, [sparse_batch([3], 8)]).step()  # torch imports much for a first checkpoint.
    batches = [sparse_batch(sizes, 8)]
    return {"ours": fresh_batches(ours, batches), "stored": fresh_batches(plain, batches)}


RECOMPUTED = [
    Target(
        "ours / stored", "memory", lambda mb: mb["ours"] / mb["stored"], "at most", lambda _: 1 / 3
    )
]


def ppgn_block(sizes: Sequence[int], width: int) -> Contenders:
    ours, users = PPGN(1, width, 2).blocks[1], UsersBlock(width)
    users.load_state_dict(ours.state_dict())
    graphs = dense_graphs(sizes, width)
    return {"ours": packed(ours, graphs), "a user's": packed(users, graphs)}


CASES = {
    "linear-molecules": Case(
        "2 → 2, 100 molecules, 64 channels",
        partial(linear, molecules(100), 64),
        [faster(15, "pelican-lite"), at_most(4, "Linear")],
    ),
    "linear-tiny": Case(
        "2 → 2, 32 graphs of 5 and 10 nodes, 64 channels",
        partial(linear, PAPER, 64),
        [faster(5, "pelican-lite")],
    ),
    "linear-proteins": Case("2 → 2, 32 proteins, 32 channels", partial(linear, proteins(32), 32)),
    "linear-single": Case("2 → 2, one graph of 300, 32 channels", partial(linear, [300], 32)),
    **{
        f"hidden-{level}": Case(
            f"order 3, 8 graphs of 50 to 90, {level} outputs",
            partial(hidden, MEDIUM, out_order),
            [at_most(4, "sigmoid pass")],
        )
        for out_order, level in enumerate(["graph", "node", "pair"])
    },
    "hidden-relu": Case(
        "order 3, the same 8, ReLU, node outputs", partial(hidden, MEDIUM, 1, "relu")
    ),
    "hidden-molecules": Case("order 3, 100 molecules", partial(hidden, molecules(100))),
    "single-3": Case("order 3, one graph of 260", partial(single, 260, 3, 32), [under(600)]),
    "single-4": Case(
        "order 4, one graph of 76, width 16", partial(single, 76, 4, 16), [under(600)]
    ),
    "kronecker": Case(
        "(2, 2) → 2, one graph of 100, width 8", partial(kronecker, 100, 8), [under(1000)]
    ),
    **{
        f"tenfold-{order}": Case(
            f"{name}, 100 and 1,000 molecules", partial(tenfold, order), GROWTH
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    **{
        f"outlier-{order}": Case(
            f"{name}, 64 molecules and a graph of 200",
            partial(outlier, order),
            [at_most(2.5, "small alone", "large alone")],
        )
        for order, name in [(2, "2 → 2"), (3, "order 3")]
    },
    "model-molecules": Case(
        "UniversalGNN, order 3, 4 batches of 32 molecules",
        partial(paper_model, partial(molecules, 32), 3),
    ),
    "model-proteins": Case(
        "UniversalGNN, order 2, 4 batches of 32 proteins",
        partial(paper_model, partial(proteins, 32), 2),
    ),
    "convs-molecules": Case(
        "three convolutions, 4 batches of 32 molecules", partial(conv_model, partial(molecules, 32))
    ),
    "convs-proteins": Case(
        "three convolutions, 4 batches of 32 proteins", partial(conv_model, partial(proteins, 32))
    ),
    "deep-molecules": Case(
        "four blocks, 4 batches of 32 molecules",
        partial(deep_models, [molecules(32, seed) for seed in range(4)]),
    ),
    "deep-single": Case("four blocks, one graph of 100", partial(deep_models, [[100]])),
    "recomputed-molecules": Case(
        "eight gated blocks, recomputed, 3 hops, 256 molecules",
        partial(recomputed, molecules(256), hops=3, gated=True, node_channels=0),
        RECOMPUTED,
    ),
    "recomputed-single": Case(
        "eight blocks, recomputed, one graph of 300", partial(recomputed, [300]), RECOMPUTED
    ),
    "block": Case(
        "PPGN's block, 32 molecules, 32 channels",
        partial(ppgn_block, molecules(32), 32),
        [
            Target(
                "a user's / ours",
                "time",
                lambda s: s["a user's"] / s["ours"],
                "at most",
                lambda _: 1.2,
            )
        ],
    ),
}
